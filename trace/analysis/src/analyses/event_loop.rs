//! Calls that hold an event loop up, so that none of its other tasks can run.

use std::collections::BTreeMap;

use profd_frameworks::cause::Cause;

use crate::aggregates::{Entry, Group};
use crate::findings::blocking_time::{BlockingTime, MIN_GAIN};
use crate::findings::culprits::Culprits;
use crate::findings::hotspot::Hotspot;
use crate::findings::{Analysis, Finding, Precedence};
use crate::requests::Hold;
use crate::site::Site;
use crate::units::{counted, duration, whole_percent};

pub const KIND: &str = "event_loop_blocked";

pub struct BlockedEventLoop;

/// A training loop that is a coroutine has no other tasks to keep waiting, nor has a batch job whose
/// event loop never sleeps.
pub fn blocks_event_loop(blocking: &BlockingTime<'_>, entry: &Entry, site: &Site) -> bool {
    use Cause::*;
    site.holds_event_loop()
        && !blocking.stepper.trains
        && (blocking.stepper.idle_ns() > 0.0 || !blocking.stepper.capture.requests.is_empty())
        && matches!(
            entry.cause,
            Sleep | Lock | Queue | Pipe | ChildProcess | FileIo | Blocked
        )
}

impl Analysis for BlockedEventLoop {
    fn examine_process(&self, blocking: &BlockingTime<'_>, findings: &mut Vec<Finding>) {
        let waits = blocking.own(|entry, site| blocks_event_loop(blocking, entry, site));
        for group in blocking.by_function(waits, MIN_GAIN) {
            findings.extend(describe(blocking, &group));
        }
        let function = |hold: &Hold| blocking.sites[hold.activity.site].function();
        let computing = holds(blocking).filter(|hold| hold.activity.cause.is_plain_work());
        let mut by_function = BTreeMap::<_, Vec<_>>::new();
        computing.for_each(|hold| by_function.entry(function(hold)).or_default().push(hold));
        for (function, holds) in by_function {
            let all = blocking.own(|entry, site| {
                entry.cause.is_plain_work()
                    && site.holds_event_loop()
                    && site.function() == function
            });
            let held_ns: f64 = holds
                .iter()
                .map(|hold| (hold.end_ns - hold.start_ns) as f64)
                .sum();
            let group = Group {
                ns: held_ns.min(all.ns),
                ..all
            };
            // To compute is no fault until somebody waits for the loop meanwhile.
            let with_victims = holds
                .iter()
                .filter(|hold| hold.delayed > 0 || hold.has_queue);
            if 4 * with_victims.count() >= holds.len() && blocking.exceeds(&group, MIN_GAIN) {
                findings.extend(describe(blocking, &group).map(|finding| Finding {
                    precedence: Precedence::OddStep,
                    advice: "move the work off the loop, with asyncio.to_thread, a process pool, or an endpoint that is a plain def",
                    ..finding
                }));
            }
        }
    }
}

fn holds<'a>(blocking: &BlockingTime<'a>) -> impl Iterator<Item = &'a Hold> {
    let times = blocking
        .requests
        .filter(|_| blocking.stepper.by_request.is_some());
    times.into_iter().flat_map(|times| &times.holds)
}

fn describe(blocking: &BlockingTime<'_>, group: &Group<'_>) -> Option<Finding> {
    let cause = group.main(|entry| entry.cause)?;
    let hotspot = Hotspot::main(blocking, group, cause);
    let headline = format!("The event loop is blocked while {}.", hotspot.sentence());
    let mut finding = Finding {
        kind: KIND,
        advice: "await an asynchronous form of the call, or move it off the loop with asyncio.to_thread",
        ..Finding::new(blocking, cause, group, &hotspot.site, headline)
    };
    finding.evidence.extend(hotspot.evidence());
    let own = holds(blocking)
        .filter(|hold| blocking.sites[hold.activity.site].function() == hotspot.site.function());
    let own = Vec::from_iter(own);
    let lengths = own.iter().map(|hold| hold.end_ns - hold.start_ns);
    let longest_ns = (group
        .entries
        .iter()
        .map(|entry| entry.example.1)
        .chain(lengths))
    .max()?;
    finding.remark(format!(
        "No other task runs for {} of the time, so that share of arriving requests is delayed, by up to {}.",
        whole_percent(group.ns, blocking.stepper.total_ns().max(group.ns)),
        duration(longest_ns),
    ));
    if let delayed @ 1.. = own.iter().map(|hold| hold.delayed).sum::<u64>() {
        let delay_ns = own
            .iter()
            .map(|hold| hold.delay_ns)
            .fold(0, u64::saturating_add);
        let (times, each) = (counted(delayed, "time"), duration(delay_ns / delayed));
        finding.remark(format!(
            "Requests that were under way waited for it {times}, for {each} on average."
        ));
    }
    let followed = group.only(|entry| entry.is_wait);
    if followed.ns > group.ns / 3.0 {
        let culprits = Culprits::of(blocking, &followed);
        let there = culprits
            .hotspot
            .map(|one| format!(", where {}", one.sentence()));
        let there = there.unwrap_or_default();
        finding.remark(format!("It waits for {}{there}.", culprits.thread));
    }
    Some(finding)
}
