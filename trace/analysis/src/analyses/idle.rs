//! Blames a GPU's idle time on what the thread that launched the next operation was doing.

use profd_frameworks::cause::Cause;
use profd_frameworks::is_communication;

use crate::aggregates::{COMMUNICATION, COPY, Device, Entry, Group, IDLE};
use crate::findings::blocking_time::{BlockingTime, MIN_GAIN};
use crate::findings::hotspot::{Hotspot, finding_at_hotspot};
use crate::findings::{Analysis, Finding, Precedence};
use crate::units::{self, whole_percent};

/// Launches and events always leave gaps. Up to this share of the job's own time, those are ordinary.
const SHARE: f64 = 0.1;
/// The share from which idle time that no other finding explains is one itself.
const UNEXPLAINED: f64 = 0.3;
/// Operations of this mean length are not too small to fill a GPU.
const LARGE_OPERATION_NS: f64 = 2e6;

/// The calls in which the launching thread can be held up.
const AT_A_CALL: [Cause; 5] = [
    Cause::Sync,
    Cause::CudaCall,
    Cause::LaunchQueue,
    Cause::LazyLoading,
    Cause::Jit,
];

pub struct IdleGpu;

impl Analysis for IdleGpu {
    fn examine_process(&self, blocking: &BlockingTime<'_>, findings: &mut Vec<Finding>) {
        let Some(device) = blocking.device else {
            return;
        };
        findings.extend(small_kernels(blocking));
        findings.extend(pageable_copies(blocking));
        for cause in AT_A_CALL {
            let groups =
                blocking.by_function(blocking.own(|entry, _| entry.cause == cause), MIN_GAIN);
            findings.extend(groups.iter().map(|group| at_a_call(blocking, cause, group)));
        }
        findings.extend(behind_event(blocking, device));
        findings.extend(behind_unrecorded_work(blocking));
        let explained_ns = blocking.steps * findings.iter().map(|one| one.step_ns).sum::<f64>();
        let has_finding =
            |entry: &Entry| findings.iter().any(|finding| finding.cause == entry.cause);
        let rest = blocking.own(|entry, _| !has_finding(entry) && entry.cause != Cause::GraphGap);
        let idle_ns = device.in_steps()[IDLE] - device.graph_gaps_ns();
        if rest.ns.min(idle_ns - explained_ns) >= UNEXPLAINED * blocking.own_ns {
            let largest = rest.largest(|entry| entry.cause);
            let cause = rest.main(|entry| entry.cause).unwrap_or(Cause::Unknown);
            let hotspot = Hotspot::main(blocking, &largest, cause);
            let site = &hotspot.site;
            let headline = match cause {
                Cause::Unknown => format!(
                    "The GPU idles before launches by {}, and no CPU sample says why.",
                    site.name()
                ),
                _ => format!(
                    "The GPU idles for many small reasons; the largest is that {}.",
                    hotspot.sentence()
                ),
            };
            let here = largest.only(|entry| blocking.sites[entry.site].name() == site.name());
            let mut finding = Finding::new(blocking, cause, &rest, site, headline);
            if here.ns < rest.ns {
                let share = whole_percent(here.ns, rest.ns);
                finding.remark(format!("That has {share} of this time."));
            }
            findings.push(Finding {
                kind: "gpu_idle",
                precedence: Precedence::Remainder,
                advice: "see `profctl report --view idle`",
                samples: None,
                ..finding
            });
        }
    }
}

fn at_a_call(blocking: &BlockingTime<'_>, cause: Cause, group: &Group<'_>) -> Finding {
    let mut finding = finding_at_hotspot(blocking, cause, group);
    let longest_ns = group
        .entries
        .iter()
        .map(|entry| entry.example.1)
        .max()
        .unwrap_or(0);
    if cause == Cause::CudaCall && !blocking.stepper.has_steps && longest_ns as f64 > group.ns / 2.0
    {
        let time = units::duration(longest_ns);
        finding.remark(format!(
            "One call takes {time}, as the first use of a library or a kernel can."
        ));
        finding.advice = "warm up before recording, and record a few steps";
    }
    finding
}

fn behind_event(blocking: &BlockingTime<'_>, device: &Device) -> Option<Finding> {
    let group = blocking.own(|entry, _| entry.cause == Cause::StreamWait);
    let (awaited, _) = device.awaited.iter().max_by_key(|&(_, ns)| ns)?;
    let whose = match awaited.work {
        Some((device, COMMUNICATION)) => format!("which runs collectives on GPU {device}"),
        Some((device, COPY)) => format!("which runs copies on GPU {device}"),
        Some((device, _)) => format!("which computes on GPU {device}"),
        None => "which has no work on record".into(),
    };
    let site = blocking.main_site(&group, |entry| entry.site);
    let headline = format!(
        "The GPU idles while the work launched at {} waits for an event of stream {}, {whose}.",
        site.name(),
        awaited.stream
    );
    (blocking.exceeds(&group, SHARE))
        .then(|| Finding::new(blocking, Cause::StreamWait, &group, site, headline))
}

/// Launched work waits although the GPU seems idle, so the place of its launch says little.
fn behind_unrecorded_work(blocking: &BlockingTime<'_>) -> Option<Finding> {
    let group = blocking.own(|entry, _| entry.cause == Cause::Queued);
    let site = blocking.main_site(&group, |entry| entry.site);
    let headline = "The GPU seems to run work that is not in this recording: another process's, or kernels that were left out.";
    let place = match site.name() {
        "[unknown]" => String::new(),
        name => format!(", most of all at {name},"),
    };
    blocking.exceeds(&group, SHARE).then(|| Finding {
        evidence: vec![format!(
            "Launched work waits{place} although no recorded kernel, copy or event holds it up."
        )],
        is_tentative: true,
        ..Finding::new(blocking, Cause::Queued, &group, site, headline.into())
    })
}

fn small_kernels(blocking: &BlockingTime<'_>) -> Option<Finding> {
    // A collective's length is mostly that of its wait for other ranks.
    let work = blocking
        .stepper
        .gpu
        .iter()
        .filter(|(key, _)| !is_communication(&key.2));
    let (count, ns) = work.fold((0, 0.0), |sum, (_, one)| {
        (sum.0 + one.count, sum.1 + one.ns)
    });
    let mean_ns = ns / count.max(1) as f64;
    let group = blocking.own(|entry, site| {
        entry.cause == Cause::SmallKernels
            || entry.cause == Cause::SmallOperators && !site.is_direct
    });
    if mean_ns >= LARGE_OPERATION_NS {
        // The framework's own Python holds the launch up, as before the replay of a CUDA graph.
        let python = group.only(|entry| blocking.sites[entry.site].operators.is_empty());
        return (blocking.exceeds(&python, SHARE))
            .then(|| finding_at_hotspot(blocking, Cause::Python, &python));
    }
    // The gaps are measured, even where few samples fall in them.
    if group.ns < SHARE * blocking.own_ns {
        return None;
    }
    let placed = group.only(|entry| blocking.sites[entry.site].name() != "[unknown]");
    let site = blocking.main_site(&placed, |entry| entry.site);
    let here = group.only(|entry| blocking.sites[entry.site].name() == site.name());
    let headline = format!(
        "The GPU idles between kernels too small to fill it, most of all at {}.",
        site.name()
    );
    let each = if blocking.stepper.has_steps {
        "A step has"
    } else {
        "There are"
    };
    Some(Finding {
        evidence: vec![format!(
            "{each} {:.0} operations of {} on average. That place has {} of the gaps.",
            count as f64 / blocking.stepper.steps(),
            units::duration(mean_ns as u64),
            whole_percent(here.ns, group.ns),
        )],
        samples: None,
        is_tentative: false,
        ..Finding::new(blocking, Cause::SmallKernels, &group, site, headline)
    })
}

/// The copy itself counts too, as it holds up both the thread and its stream.
fn pageable_copies(blocking: &BlockingTime<'_>) -> Option<Finding> {
    let mut copies = blocking.gpu_work(|_| true);
    copies.retain(|copy| blocking.sites[copy.site].cause == Cause::PageableCopy);
    let idle = blocking.own(|entry, _| entry.cause == Cause::PageableCopy);
    let group = Group::of(copies.iter().chain(idle.entries.iter().copied()));
    if !blocking.exceeds(&group, MIN_GAIN) {
        return None;
    }
    let hotspot = Hotspot::main(blocking, &group, Cause::PageableCopy);
    let headline = format!(
        "{} copies to the GPU from pageable memory.",
        hotspot.subject()
    );
    let mut finding = Finding::new(
        blocking,
        Cause::PageableCopy,
        &group,
        &hotspot.site,
        headline,
    );
    finding.evidence.extend(hotspot.evidence());
    finding.remark(format!(
        "The copies take {}, and the GPU idles during the calls for {}.",
        blocking.cost(group.ns - idle.ns),
        blocking.cost(idle.ns),
    ));
    Some(finding)
}
