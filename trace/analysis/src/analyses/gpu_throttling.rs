//! A GPU whose clock is held down, by heat or by power, while the steps wait for its kernels.

use itertools::Itertools;
use profd_capture::names;
use profd_capture::proto::Gpu;
use profd_frameworks::cause::Cause;

use crate::aggregates::{COMPUTE, Group, Piece};
use crate::findings::blocking_time::BlockingTime;
use crate::findings::{Analysis, Finding};
use crate::gpu_state::Throttle;
use crate::site::NOWHERE;
use crate::units;

const MIN_SHARE: f64 = 0.05;
/// With fewer steps at full speed, their length says too little.
const MIN_FREE_STEPS: usize = 3;

/// A step that has a reading of the GPU's clock.
#[derive(Clone, Copy)]
struct Step {
    number: u64,
    start_ns: u64,
    ns: u64,
    clock_mhz: f64,
    throttle: Option<Throttle>,
}

pub struct GpuThrottling;

impl Analysis for GpuThrottling {
    fn examine_process(&self, blocking: &BlockingTime<'_>, findings: &mut Vec<Finding>) {
        // Kernels are counted as a mean over the GPUs, so only the slowest GPU can claim them.
        let gpus = blocking.stepper.capture.gpus.values();
        let all = gpus.filter_map(|gpu| examine(blocking, gpu));
        findings.extend(all.max_by(|a, b| a.step_ns.total_cmp(&b.step_ns)));
    }
}

fn steps_on(blocking: &BlockingTime<'_>, gpu: &Gpu) -> Vec<Step> {
    let stepper = blocking.stepper;
    let steps = stepper.periods.iter().filter_map(|period| {
        let number = stepper.has_steps.then_some(period.number);
        let state = (stepper.capture.gpu_states).get(&(stepper.process?.id, gpu.index, number))?;
        Some(Step {
            number: period.number,
            start_ns: period.start_ns,
            ns: period.ns(),
            clock_mhz: state.clock_mhz.get()?,
            throttle: state.throttles().next(),
        })
    });
    steps.collect()
}

fn median(values: impl Iterator<Item = f64>) -> f64 {
    let sorted = Vec::from_iter(values.sorted_by(f64::total_cmp));
    sorted.get(sorted.len() / 2).copied().unwrap_or(0.0)
}

/// A busy GPU is built to run at its default power limit, and a set clock is someone's choice.
fn is_fault(throttle: Throttle, gpu: &Gpu) -> bool {
    match throttle {
        Throttle::Thermal | Throttle::PowerBrake | Throttle::HardwareSlowdown => true,
        Throttle::PowerCap => {
            (1..gpu.default_power_limit_milliwatts).contains(&gpu.power_limit_milliwatts)
        }
        Throttle::SyncBoost | Throttle::ClockSetting => false,
    }
}

fn examine(blocking: &BlockingTime<'_>, gpu: &Gpu) -> Option<Finding> {
    let steps = steps_on(blocking, gpu);
    let (held, free): (Vec<Step>, Vec<Step>) =
        (steps.iter()).partition(|step| step.throttle.is_some_and(|reason| is_fault(reason, gpu)));
    let reasons = held.iter().filter_map(|step| step.throttle).counts();
    let (reason, _) = (reasons.into_iter()).max_by_key(|&(reason, count)| (count, reason))?;
    let is_measured = free.len() >= MIN_FREE_STEPS;
    let full_mhz = match is_measured {
        true => median(free.iter().map(|step| step.clock_mhz)),
        false => gpu.max_clock_mhz.into(),
    };
    let held_mhz = median(held.iter().map(|step| step.clock_mhz));

    let mut kernels = blocking.gpu_work(|_| true);
    kernels.retain(|entry| matches!(entry.piece, Piece::Work { class: COMPUTE, .. }));
    let mut group = Group::of(&kernels);
    // A kernel that waits for memory gains less from a faster clock, so this is the most that is lost.
    let busy_ns = blocking.device?.in_steps()[COMPUTE];
    let slowness = |step: &Step| (full_mhz / step.clock_mhz.max(1.0)).max(1.0);
    let stretched: f64 = held.iter().map(slowness).sum();
    let mut lost_ns = busy_ns * (stretched - held.len() as f64) / (stretched + free.len() as f64);
    let [held_ns, free_ns] =
        [&held, &free].map(|some| median(some.iter().map(|step| step.ns as f64)));
    if is_measured {
        let held_steps = blocking.steps * held.len() as f64 / steps.len() as f64;
        lost_ns = lost_ns.min((held_ns - free_ns) * held_steps);
    }
    group.ns = group.ns.min(lost_ns);
    if group.ns < MIN_SHARE * blocking.total_ns {
        return None;
    }

    let (why, advice) = wording(reason, gpu);
    let when = match free.is_empty() {
        true => String::new(),
        false => {
            let word = if held.len() == 1 { "step" } else { "steps" };
            let numbers = names::number_ranges(held.iter().map(|step| step.number));
            format!(" in {word} {numbers}")
        }
    };
    let name = format!("GPU {} ({})", gpu.index, gpu.name);
    let headline =
        format!("{name} runs at {held_mhz:.0} MHz and not {full_mhz:.0}{when}, because {why}.");
    let site = &blocking.sites[NOWHERE];
    let mut finding = Finding::new(blocking, Cause::GpuThrottled, &group, site, headline);
    finding.remark(match is_measured {
        true => format!(
            "Those steps take {}, against {} for the others.",
            units::duration(held_ns as u64),
            units::duration(free_ns as u64),
        ),
        false => {
            "There are too few steps at full speed to compare with. The cost holds if kernels \
                  slow down with the clock, and is less for those that wait for memory."
                .into()
        }
    });
    (finding.name, finding.function) = (name.clone(), name);
    (finding.advice, finding.is_tentative) = (advice, !is_measured);
    finding.examples = vec![held[0].start_ns];
    Some(finding)
}

fn wording(reason: Throttle, gpu: &Gpu) -> (String, &'static str) {
    const POWER: &str =
        "have the machine's power supplies and cables checked, or move the job to another machine";
    match reason {
        Throttle::Thermal => (
            "it is too hot".into(),
            "have the machine's cooling checked, or move the job to another GPU",
        ),
        Throttle::PowerBrake => ("the machine has applied its power brake".into(), POWER),
        Throttle::PowerCap => (
            format!(
                "its power limit has been lowered from {} W to {} W",
                gpu.default_power_limit_milliwatts / 1000,
                gpu.power_limit_milliwatts / 1000,
            ),
            "raise the limit with nvidia-smi --power-limit, if the machine's power allows it",
        ),
        _ => (
            "its hardware has slowed it down".into(),
            Cause::GpuThrottled.wording().advice,
        ),
    }
}
