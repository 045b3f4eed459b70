//! More busy threads than the CPUs or the quota allow, and thread pools that spin.

use profd_frameworks::cause::Cause;

use crate::aggregates::{Group, Starved};
use crate::findings::blocking_time::{BlockingTime, MIN_GAIN};
use crate::findings::hotspot::Hotspot;
use crate::findings::{Analysis, Finding};
use crate::units::{self, whole_percent};

/// Threads that work in parallel always wait for each other somewhat. Up to these shares of the
/// step, that is ordinary.
const CROWDED: f64 = 0.2;
const SPINNING: f64 = 0.25;

pub struct Oversubscription;

impl Analysis for Oversubscription {
    fn examine_process(&self, blocking: &BlockingTime<'_>, findings: &mut Vec<Finding>) {
        let pool = blocking.own(|entry, _| entry.cause == Cause::ThreadPool);
        let crowded = crowded(blocking, &pool);
        let spinning = spinning(blocking, &pool).filter(|_| crowded.is_none());
        findings.extend(
            [throttled(blocking), crowded, spinning]
                .into_iter()
                .flatten(),
        );
    }
}

/// The job's CPU time in the steps, and how much of it thread pools spent spinning.
fn cpu_ns(blocking: &BlockingTime<'_>) -> (f64, f64) {
    let amounts = blocking.stepper.cpu.iter();
    amounts.fold((0.0, 0.0), |(all_ns, spun_ns), (&(_, site), amount)| {
        let spins = blocking.sites[site].cause == Cause::ThreadPool;
        (
            all_ns + amount.ns,
            spun_ns + if spins { amount.ns } else { 0.0 },
        )
    })
}

fn about(
    blocking: &BlockingTime<'_>,
    cause: Cause,
    group: &Group<'_>,
    headline: String,
) -> Finding {
    let hotspot = Hotspot::main(blocking, group, cause);
    let (all_ns, spun_ns) = cpu_ns(blocking);
    let mut evidence = vec![hotspot.largest_part()];
    if spun_ns > all_ns / 10.0 {
        let share = whole_percent(spun_ns, all_ns);
        evidence.push(format!(
            "Thread pools spend {share} of the job's CPU time spinning."
        ));
    }
    Finding {
        evidence,
        // It is one finding for all ranks, wherever it strikes each.
        function: String::new(),
        ..Finding::new(blocking, cause, group, &hotspot.site, headline)
    }
}

fn throttled(blocking: &BlockingTime<'_>) -> Option<Finding> {
    let group = blocking.starved(Starved::Quota);
    if group.ns < MIN_GAIN * blocking.total_ns {
        return None;
    }
    let cpus = cpu_ns(blocking).0 / blocking.stepper.total_ns().max(1.0);
    let headline =
        format!("The job is throttled by its cgroup's CPU quota, and gets about {cpus:.2} CPUs.");
    Some(about(blocking, Cause::Throttled, &group, headline))
}

fn crowded(blocking: &BlockingTime<'_>, pool: &Group<'_>) -> Option<Finding> {
    let ready = blocking.starved(Starved::OwnThreads);
    let (threads, cpus) = (blocking.stepper.contending_threads, blocking.stepper.cpus);
    // Other programs' load makes a few threads overlap that would otherwise take turns.
    let least_ns = blocking.total_ns
        / if threads > 2.0 * cpus as f64 {
            20.0
        } else {
            3.0
        };
    let whole_ns = (blocking.own_ns + ready.ns).max(least_ns);
    if ready.ns < CROWDED * whole_ns || threads < 1.25 * cpus as f64 {
        return None;
    }
    let group = Group::of(ready.entries.iter().chain(&pool.entries).copied());
    let headline = format!(
        "The job is oversubscribed: about {threads:.0} of its threads want to run at once on {}.",
        units::counted(cpus as u64, "CPU"),
    );
    Some(Finding {
        kind: "oversubscription",
        ..about(blocking, Cause::CpuWait, &group, headline)
    })
}

fn spinning(blocking: &BlockingTime<'_>, pool: &Group<'_>) -> Option<Finding> {
    if !blocking.exceeds(pool, SPINNING) {
        return None;
    }
    let headline = "The loop spins in a thread pool, waiting for the pool's other threads.";
    Some(about(blocking, Cause::ThreadPool, pool, headline.into()))
}
