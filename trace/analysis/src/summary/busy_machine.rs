//! Waiting for a CPU that is no fault of the job's, and so is no finding.

use crate::aggregates::{Aggregates, Starved};
use crate::findings::Cost;
use crate::findings::blocking_time::BlockingTime;
use crate::units::whole_percent;

/// The share of a step from which it is worth saying.
const BUSY_MACHINE: f64 = 0.1;

pub struct BusyMachine {
    pub cost: Cost,
    pub text: String,
}

pub fn busy_machine(aggregates: &Aggregates<'_>) -> Option<BusyMachine> {
    let blocking_times = BlockingTime::all(aggregates);
    let shares = blocking_times
        .iter()
        .map(|one| (one.starved(Starved::OtherPrograms).ns / one.total_ns, one));
    let (share, blocking) = shares.max_by(|a, b| a.0.total_cmp(&b.0))?;
    let ns = share * blocking.total_ns;
    let who = if blocking_times.len() > 1 {
        blocking.stepper.title()
    } else {
        "the job".into()
    };
    let cost = Cost {
        step_ns: ns / blocking.steps,
        steps: blocking.count(),
        share,
        is_sampled: false,
    };
    (share >= BUSY_MACHINE).then(|| BusyMachine {
cost,
        text: format!(
            "For {} ({}), {who} waits for a CPU that other programs hold. No finding counts that time. \
             Try: give the job CPUs of its own.",
            blocking.cost(ns),
            whole_percent(share, 1.0),
        ),
    })
}
