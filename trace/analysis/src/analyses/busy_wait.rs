//! Threads that spin while they wait: a loop that polls for its input, and pools between their tasks.

use profd_frameworks::cause::Cause;

use crate::aggregates::{Aggregates, Group};
use crate::findings::blocking_time::{BlockingTime, MIN_GAIN};
use crate::findings::hotspot::Hotspot;
use crate::findings::{Analysis, Finding};
use crate::site::Site;
use crate::units::{duration, whole_percent};

/// A spin's test lies within this many lines of the call that yields.
const NEAR_LINES: u32 = 3;
/// Pools may burn up to this share of one CPU between their tasks.
const ORDINARY_SPIN: f64 = 0.05;
const MIN_SAMPLES: u64 = 50;

pub struct BusyWaits;

impl Analysis for BusyWaits {
    fn examine_process(&self, blocking: &BlockingTime<'_>, findings: &mut Vec<Finding>) {
        let spins = blocking.own(|entry, _| entry.cause == Cause::BusyWait);
        let groups = blocking.by_function(spins, MIN_GAIN);
        findings.extend(groups.iter().map(|group| spin(blocking, group)));
    }

    fn examine_server(&self, _: &Aggregates<'_>, all: &[BlockingTime<'_>]) -> Vec<Finding> {
        let findings = all.iter().filter_map(idle_pool);
        Vec::from_iter(findings.max_by(|a, b| a.share.total_cmp(&b.share)))
    }
}

fn spin(blocking: &BlockingTime<'_>, yields: &Group<'_>) -> Finding {
    let site = Hotspot::main(blocking, yields, Cause::BusyWait).site;
    let number = |site: &Site| site.line.as_ref().map_or(0, |line| line.number);
    let tests = blocking.own(|entry, other| {
        matches!(entry.cause, Cause::Python | Cause::Native)
            && other.is_direct
            && other.function() == site.function()
            && number(other).abs_diff(number(&site)) <= NEAR_LINES
    });
    // More than the spin itself is other work.
    let tests = Some(tests.entries).filter(|_| tests.ns < 2.0 * yields.ns);
    let group = Group::of(
        yields
            .entries
            .iter()
            .copied()
            .chain(tests.into_iter().flatten()),
    );
    let capture = blocking.stepper.capture;
    let producer = blocking.stepper.spins.producer.and_then(|(id, site)| {
        let (thread, process) = capture.threads.get(&id).zip(capture.process_of(id))?;
        let who = match blocking
            .stepper
            .process
            .is_some_and(|own| own.pid == process.pid)
        {
            true => format!("thread {}", thread.tid),
            false => format!("process {} ({})", process.pid, process.name),
        };
        Some((who, &blocking.sites[site]))
    });
    let whom = producer.as_ref().map(|(who, _)| format!(" for {who}"));
    let (lead_in, whom) = (blocking.lead_in(), whom.unwrap_or_default());
    let headline = format!("{lead_in}{} spins while it waits{whom}.", site.name());
    let mut finding = Finding::new(blocking, Cause::BusyWait, &group, &site, headline);
    finding.remark(match producer {
        Some((_, there)) => format!(
            "That producer goes to sleep just as the spins end. It waits longest where {} {}.",
            there.name(),
            there.wait.wording().verb
        ),
        None => "A spin has no waker, and no recorded thread stands out as its producer.".into(),
    });
    finding
}

/// This makes no request slower, but takes the CPUs from all else on the machine.
fn idle_pool(blocking: &BlockingTime<'_>) -> Option<Finding> {
    let (stepper, spun) = (blocking.stepper, blocking.stepper.spins.of_pools);
    let share = spun.ns / stepper.total_ns().max(1.0);
    if stepper.trains || spun.count < MIN_SAMPLES || share < ORDINARY_SPIN {
        return None;
    }
    let in_pools = (stepper.cpu.iter()).map(|(key, amount)| (&blocking.sites[key.1], amount.ns));
    let in_pools = in_pools.filter(|(site, _)| site.cause == Cause::ThreadPool);
    let (site, _) =
        (in_pools.filter(|(site, _)| site.line.is_none())).max_by(|a, b| a.1.total_cmp(&b.1))?;
    let headline = format!("A thread pool spins between its tasks, in {}.", site.name());
    let all_ns: f64 = stepper.cpu.values().map(|amount| amount.ns).sum();
    Some(Finding {
        kind: Cause::BusyWait.wording().name,
        step_ns: spun.ns,
        steps: None,
        share,
        samples: Some(spun.count),
        examples: vec![spun.longest.0],
        evidence: vec![format!(
            "That burns {} of CPU time while the loop sleeps, which is {} of all that the job uses. It slows \
             only what shares these CPUs.",
            duration(spun.ns as u64),
            whole_percent(spun.ns, all_ns),
        )],
        advice: "let the pool sleep: OMP_WAIT_POLICY=PASSIVE or, in ONNX Runtime, session.intra_op.allow_spinning=0",
        ..Finding::new(
            blocking,
            Cause::ThreadPool,
            &Group::default(),
            site,
            headline,
        )
    })
}
