//! What a reader must know of a GPU job although it is no finding: where the loop waits for a busy
//! GPU, and time in which the GPU only seems idle.

use itertools::Itertools;
use profd_frameworks::cause::Cause;

use crate::aggregates::gpu_waits::{GpuWait, IN_GRAPHS};
use crate::aggregates::{Aggregates, COMMUNICATION, COMPUTE, COPY, Group, IDLE};
use crate::findings::Cost;
use crate::findings::blocking_time::BlockingTime;
use crate::site::Site;
use crate::units::{self, whole_percent};

/// The share of a step from which each is worth saying.
const SHARE: f64 = 0.1;

pub struct GpuRemark {
    pub cause: Cause,
    pub cost: Cost,
    pub text: String,
}

/// Each for the stepping process that has most of it.
pub fn gpu_remarks(aggregates: &Aggregates<'_>) -> Vec<GpuRemark> {
    let blocking_times = BlockingTime::all(aggregates);
    let largest = |remark: fn(&BlockingTime<'_>) -> Option<GpuRemark>| {
        let all = blocking_times
            .iter()
            .filter_map(|one| Some((remark(one)?, one.stepper)));
        let (mut remark, stepper) = all.max_by(|a, b| a.0.cost.share.total_cmp(&b.0.cost.share))?;
        if blocking_times.len() > 1 {
            remark.text += &format!(" That is in {}.", stepper.title());
        }
        (remark.cost.share >= SHARE).then_some(remark)
    };
    [graph_gaps, longest_wait, full_queue]
        .into_iter()
        .filter_map(largest)
        .collect()
}

/// `words` is given the cost, as in `12.00 ms a step (40%)`.
fn remark(
    blocking: &BlockingTime<'_>,
    cause: Cause,
    ns: f64,
    words: impl FnOnce(String) -> String,
) -> GpuRemark {
    let stepper = blocking.stepper;
    let cost = Cost {
        step_ns: ns / stepper.steps(),
        steps: stepper.step_count(),
        share: ns / stepper.total_ns().max(1.0),
        is_sampled: false,
    };
    let (time, each) = (
        units::duration(cost.step_ns as u64),
        cost.steps.map_or("", |_| " a step"),
    );
    let text = words(format!("{time}{each} ({})", whole_percent(cost.share, 1.0)));
    GpuRemark { cause, cost, text }
}

fn graph_gaps(blocking: &BlockingTime<'_>) -> Option<GpuRemark> {
    Some(remark(
        blocking,
        Cause::GraphGap,
        blocking.device?.graph_gaps_ns(),
        |cost| {
            format!(
                "For {cost}, launched CUDA graphs show no work. Most likely the GPU runs kernels that \
             the recording lacks, so this is not counted as idle. Try: {}.",
                Cause::GraphGap.wording().advice
            )
        },
    ))
}

fn full_queue(blocking: &BlockingTime<'_>) -> Option<GpuRemark> {
    let waits =
        Group::of(&blocking.stepper.entries).only(|entry| entry.cause == Cause::LaunchQueue);
    blocking.device.map(|_| {
        remark(blocking, Cause::LaunchQueue, waits.ns, |cost| {
            format!("The loop waits for {cost} for room in the queue of launches, as it is far ahead of the GPU.")
        })
    })
}

fn longest_wait(blocking: &BlockingTime<'_>) -> Option<GpuRemark> {
    let waits = blocking.device?.waits.by_site.iter();
    let (&site, wait) = waits.max_by(|a, b| a.1.ns.total_cmp(&b.1.ns))?;
    let (site, steps) = (&blocking.sites[site], blocking.stepper.steps());
    let [one, several] = match (wait.copy_ns, site.cause) {
        (None, _) => ["synchronisation", "synchronisations"],
        (_, Cause::PageableCopy) => ["copy from pageable memory", "copies from pageable memory"],
        _ => ["copy to the host", "copies to the host"],
    };
    let calls = match (wait.count as f64 / steps).round() as u64 {
        ..=1 => format!("one {one}"),
        count => format!("{count} {several}"),
    };
    let copying = wait.copy_ns.map_or(String::new(), |ns| {
        let rest = if ns < wait.ns / 2.0 {
            ", and first waits for the work launched before it"
        } else {
            ""
        };
        format!(
            " The copying itself takes {}{rest}.",
            units::duration((ns / steps) as u64)
        )
    });
    Some(remark(blocking, site.cause, wait.ns, |cost| {
        format!(
            "The loop blocks for {cost} in {calls}, at {}.{copying}{}",
            place(site),
            meanwhile(wait)
        )
    }))
}

fn place(site: &Site) -> String {
    if let Some(line) = &site.line {
        return line.label.to_string();
    }
    let call = site
        .operators
        .first()
        .map_or(site.name(), |operator| operator);
    (site.label.as_ref()).map_or_else(|| call.into(), |label| format!("{call} in {label}"))
}

fn meanwhile(wait: &GpuWait) -> String {
    let ns = wait.meanwhile;
    let parts = [
        ("computes", ns[COMPUTE]),
        ("communicates", ns[COMMUNICATION]),
        ("copies", ns[COPY]),
        ("is in CUDA graphs that show no work", ns[IN_GRAPHS]),
        ("is idle", ns[IDLE] - ns[IN_GRAPHS]),
    ];
    let parts = parts.into_iter().filter(|part| part.1 >= 0.05 * wait.ns);
    let parts = (parts.sorted_by(|a, b| b.1.total_cmp(&a.1)))
        .map(|(verb, ns)| format!("{verb} ({})", whole_percent(ns, wait.ns)))
        .collect_vec();
    match &parts[..] {
        [] => String::new(),
        [only] => format!(" Meanwhile the GPU {only}."),
        [first @ .., last] => format!(" Meanwhile the GPU {} and {last}.", first.join(", ")),
    }
}
