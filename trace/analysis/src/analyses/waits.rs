//! Follows a wait to the thread that ended it, and says what that one was doing.

use std::collections::BTreeSet;

use profd_frameworks::cause::Cause;

use super::event_loop::blocks_event_loop;
use crate::aggregates::{Entry, Group};
use crate::findings::blocking_time::{BlockingTime, MIN_GAIN};
use crate::findings::culprits::Culprits;
use crate::findings::hotspot::{Hotspot, finding_at_hotspot};
use crate::findings::{Analysis, Finding};

/// On a CPU, a loader's own batching and hand-over are ordinary up to this share of the job's time.
const ORDINARY_LOADER: f64 = 0.2;
const STALLS: [Cause; 8] = [
    Cause::Sleep,
    Cause::Lock,
    Cause::Queue,
    Cause::Pipe,
    Cause::ChildProcess,
    Cause::FileIo,
    Cause::Gil,
    Cause::Blocked,
];

pub struct Waits;

impl Analysis for Waits {
    fn examine_process(&self, blocking: &BlockingTime<'_>, findings: &mut Vec<Finding>) {
        findings.extend(loader(blocking));
        // A library's own await, as for a pool's thread that was not found, names nothing to change.
        let awaits = blocking.own(|entry, site| entry.cause == Cause::Await && site.is_users);
        let awaits = blocking.by_function(awaits, MIN_GAIN);
        findings.extend(
            awaits
                .iter()
                .map(|group| stall(blocking, Cause::Await, group)),
        );
        for cause in STALLS {
            let all = blocking.own(|entry, site| {
                entry.cause == cause && !blocks_event_loop(blocking, entry, site)
            });
            // The GIL is wanted everywhere, so only its holder is of interest.
            let groups = match cause {
                Cause::Gil => Vec::from_iter(blocking.exceeds(&all, MIN_GAIN).then_some(all)),
                _ => blocking.by_function(all, MIN_GAIN),
            };
            findings.extend(groups.iter().map(|group| stall(blocking, cause, group)));
        }
    }
}

fn stall(blocking: &BlockingTime<'_>, cause: Cause, group: &Group<'_>) -> Finding {
    let mut finding = finding_at_hotspot(blocking, cause, group);
    let followed = group.only(|entry| entry.is_wait);
    if followed.ns < group.ns / 3.0 {
        return finding;
    }
    let culprits = Culprits::of(blocking, &followed);
    let hotspot = Hotspot::main(blocking, group, cause);
    let waiter = match cause {
        Cause::Gil if blocking.device.is_some() => "the loop",
        Cause::Gil => "The loop",
        _ => hotspot.subject(),
    };
    let (lead_in, verb) = (blocking.lead_in(), cause.wording().verb);
    finding.headline = match &culprits.hotspot {
        Some(hotspot) => format!(
            "{lead_in}{waiter} {verb}, while in {} {}.",
            culprits.thread,
            hotspot.sentence()
        ),
        None => format!(
            "{lead_in}{waiter} {verb}, until it is woken by {}.",
            culprits.thread
        ),
    };
    if cause == Cause::Gil {
        finding.evidence.clear();
        culprits.point_at_culprit(&mut finding);
    }
    finding.evidence.extend(culprits.evidence);
    finding
}

/// The loader's time in the user's own code, such as a dataset's. The line of the loop is not that: it
/// only calls the loader.
fn in_users_code<'a>(blocking: &BlockingTime<'_>, loader: &Group<'a>) -> Group<'a> {
    let site_of = |entry: &Entry| &blocking.sites[entry.culprit.map_or(entry.site, |one| one.site)];
    let direct = (loader.entries.iter())
        .map(|entry| site_of(entry))
        .filter(|site| site.is_direct);
    let functions = BTreeSet::from_iter(direct.map(|site| site.function()));
    loader.only(|entry| {
        let site = site_of(entry);
        site.is_users && (entry.is_wait || functions.contains(site.function()))
    })
}

fn loader(blocking: &BlockingTime<'_>) -> Option<Finding> {
    let all = blocking.own(|entry, _| entry.cause == Cause::Loader);
    let is_ordinary = blocking.device.is_none()
        && !blocking.exceeds(&all, ORDINARY_LOADER)
        && !blocking.exceeds(&in_users_code(blocking, &all), MIN_GAIN);
    if is_ordinary || !blocking.exceeds(&all, MIN_GAIN) {
        return None;
    }
    let followed = all.only(|entry| entry.is_wait);
    let has_workers = followed.ns > all.ns / 2.0;
    let culprits = Culprits::of(blocking, if has_workers { &followed } else { &all });
    let site = blocking.main_site(if has_workers { &followed } else { &all }, |entry| {
        entry.site
    });
    let waiter = if blocking.device.is_some() {
        "GPU"
    } else {
        "loop"
    };
    // An imported trace does not hold the workers.
    let has_unseen_workers =
        blocking.stepper.has_loader_workers && blocking.stepper.capture.is_imported;
    let what = culprits.hotspot.as_ref().map(Hotspot::sentence);
    let headline = match (has_workers, what) {
        _ if has_unseen_workers => {
            format!("the {waiter} waits for the loader's workers, which this trace does not show")
        }
        (true, Some(what)) => format!("the {waiter} waits for the loader's workers, where {what}"),
        (true, None) => format!("the {waiter} waits for {}", culprits.thread),
        (false, Some(what)) if blocking.stepper.has_loader_workers => {
            format!("in the loader, {what}")
        }
        (false, Some(what)) => format!("the loop loads its data itself, and there {what}"),
        (false, None) => "the loop loads its data itself".into(),
    };
    let mut finding = Finding::new(
        blocking,
        Cause::Loader,
        &all,
        site,
        format!("The job is input-bound: {headline}."),
    );
    finding.kind = "input_bound";
    finding.evidence = Vec::from_iter(has_workers.then(|| format!("It waits at {}.", site.name())));
    if !has_workers && !blocking.stepper.has_loader_workers {
        finding.advice = "give the DataLoader workers (num_workers), make that code faster, or do its work ahead of time";
    }
    culprits.point_at_culprit(&mut finding);
    finding.evidence.extend(culprits.evidence);
    let restarts = all.only(|entry| blocking.sites[entry.site].cause == Cause::ChildProcess);
    if restarts.ns > all.ns / 5.0 {
        let cost = blocking.cost(restarts.ns);
        finding.remark(format!("Starting and ending workers takes {cost}."));
        finding.advice = "keep the workers between epochs (persistent_workers=True), and make the DataLoader once";
    }
    Some(finding)
}
