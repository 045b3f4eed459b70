//! What the slowest requests did that the usual ones of their name did not.

use std::collections::BTreeMap;

use itertools::Itertools;
use profd_frameworks::cause::Cause;
use profd_frameworks::known::asgi::HAND_OFF;

use crate::aggregates::{Aggregates, Group};
use crate::findings::blocking_time::BlockingTime;
use crate::findings::hotspot::sentence;
use crate::findings::{Analysis, Finding};
use crate::replay::Gain;
use crate::requests::{Activity, MOST_PROFILES, Profile, RequestTimes, Served, Usual};
use crate::site::{Line, Site, Sites};
use crate::units::{duration, whole_percent};

/// Fewer requests of a name do not show what is usual.
const MIN_REQUESTS: usize = 8;
/// A slow request takes this many times the median, and this much longer.
const MIN_RATIO: u64 = 2;
const MIN_EXCESS_NS: u64 = 10_000_000;
/// Its cause has this share of its extra time.
const MAIN_PART: f64 = 0.4;
/// A function with less than this share of a usual request is one that they do not call.
const ABSENT: f64 = 0.05;
const BUSY_LOOP: f64 = 0.7;
const MAX_FINDINGS: usize = 2;
const MAX_MARKS: usize = 20;

pub struct SlowRequests;

/// Activities that have one fix: their cause, their function, and whether they are another task's.
type Kind<'a> = (Cause, &'a str, bool);

const QUEUED: Kind<'_> = (Cause::Await, "", false);

/// The slow requests of one name that have one cause.
#[derive(Default)]
struct Tail<'a> {
    requests: Vec<&'a Served<'a>>,
    excess_ns: f64,
    profile: Profile,
}

impl Analysis for SlowRequests {
    fn examine_server(
        &self,
        aggregates: &Aggregates<'_>,
        all: &[BlockingTime<'_>],
    ) -> Vec<Finding> {
        let mut findings = Vec::new();
        for times in &aggregates.requests {
            let own = all
                .iter()
                .find(|one| std::ptr::eq(one.stepper.capture, times.capture));
            let Some(blocking) = own.filter(|one| !one.stepper.trains) else {
                continue;
            };
            for ((name, kind), tail) in tails(&aggregates.sites, times) {
                findings.extend(describe(blocking, times, (name, kind == QUEUED), &tail));
            }
        }
        findings.sort_by(|a, b| b.cost().total_ns().total_cmp(&a.cost().total_ns()));
        let largest_ns = findings.first().map_or(0.0, |one| one.cost().total_ns());
        // Those that one call holds up are slow for the same reason as its own request.
        let mut seen = Vec::new();
        findings.retain(|one| {
            let is_new = !seen.contains(&one.function);
            seen.push(one.function.clone());
            is_new && one.cost().total_ns() >= largest_ns / 10.0
        });
        findings.truncate(MAX_FINDINGS);
        findings
    }
}

fn kind<'a>(sites: &'a Sites, activity: &Activity) -> Kind<'a> {
    let (cause, function) = match activity.cause {
        cause if cause.is_plain_work() => (Cause::Python, sites[activity.site].function()),
        // These strike wherever a thread happens to be.
        cause @ (Cause::Gc | Cause::Gil | Cause::CpuWait | Cause::Throttled) => (cause, ""),
        cause => (cause, sites[activity.site].function()),
    };
    (cause, function, activity.is_others)
}

fn by_kind<'a>(sites: &'a Sites, profile: &Profile) -> BTreeMap<Kind<'a>, f64> {
    let mut sums = BTreeMap::new();
    for (activity, (ns, _)) in profile {
        *sums.entry(kind(sites, activity)).or_default() += ns;
    }
    sums
}

fn tails<'a>(
    sites: &'a Sites,
    times: &'a RequestTimes<'a>,
) -> BTreeMap<(&'a str, Kind<'a>), Tail<'a>> {
    let (mut tails, mut usual_sums) = (BTreeMap::<_, Tail<'_>>::new(), BTreeMap::new());
    for served in &times.all {
        let (name, ns) = (&*served.request.name, served.request.ns());
        let Some((profile, usual)) = served.profile.as_ref().zip(times.usual.get(name)) else {
            continue;
        };
        if usual.of_name < MIN_REQUESTS
            || ns / MIN_RATIO < usual.median_ns
            || ns - usual.median_ns < MIN_EXCESS_NS
        {
            continue;
        }
        let usual_sums = usual_sums
            .entry(name)
            .or_insert_with(|| by_kind(sites, &usual.profile));
        let mut excesses = by_kind(sites, profile);
        for (kind, ns) in &mut excesses {
            *ns -= usual_sums.get(kind).unwrap_or(&0.0) / usual.count.max(1) as f64;
        }
        // A wait for a CPU is as long as other programs make it, and the summary says so elsewhere.
        let starved_ns = excesses
            .remove(&(Cause::CpuWait, "", false))
            .unwrap_or(0.0)
            .max(0.0);
        let extra_ns = (ns - usual.median_ns) as f64 - starved_ns;
        let least_ns = (MAIN_PART * extra_ns).max(MIN_EXCESS_NS.max(usual.median_ns) as f64 / 2.0);
        // On a busy event loop, any await lasts until the other tasks have had their turns. But a
        // request that later ones overtake is waiting for something else.
        let overtakes = |other: &Served<'_>| {
            let (own, other) = (served.request, other.request);
            other.thread == own.thread
                && other.start_ns > own.start_ns.saturating_add(usual.median_ns)
                && other.end_ns.saturating_add(usual.median_ns) < own.end_ns
        };
        let is_queued = served.loop_busy_share > BUSY_LOOP && !times.all.iter().any(overtakes);
        let merged = |kind: Kind<'a>| match kind {
            (Cause::Await, ..) if is_queued => QUEUED,
            _ => kind,
        };
        let excesses = (excesses.into_iter().map(|(kind, ns)| (merged(kind), ns)))
            .into_grouping_map()
            .sum();
        let main = (excesses.into_iter()).max_by(|a, b| a.1.total_cmp(&b.1).then(a.0.cmp(&b.0)));
        let is_slow = extra_ns >= MIN_EXCESS_NS.max(usual.median_ns) as f64;
        let Some((main, excess_ns)) = main.filter(|one| is_slow && one.1 >= least_ns) else {
            continue;
        };
        let tail = tails.entry((name, main)).or_default();
        tail.requests.push(served);
        tail.excess_ns += excess_ns.min(extra_ns);
        for (activity, amount) in profile
            .iter()
            .filter(|one| merged(kind(sites, one.0)) == main)
        {
            let sum = tail.profile.entry(*activity).or_default();
            *sum = (sum.0 + amount.0, sum.1 + amount.1);
        }
    }
    tails
}

/// Where a path first leaves the functions that usual requests run. It starts in the handler.
fn departure<'a>(times: &'a RequestTimes<'_>, usual: &Usual, path: usize) -> Option<&'a Line> {
    let whole_ns: f64 = usual.profile.values().map(|one| one.0).sum();
    times.paths[path].iter().skip(1).find(|line| {
        let runs_it = |one: &Activity| {
            times.paths[one.path]
                .iter()
                .any(|other| other.function == line.function)
        };
        let under = usual
            .profile
            .iter()
            .filter(|one| !one.0.is_others && runs_it(one.0));
        under.map(|one| one.1.0).sum::<f64>() <= ABSENT * whole_ns
    })
}

fn describe(
    blocking: &BlockingTime<'_>,
    times: &RequestTimes<'_>,
    (name, is_queued): (&str, bool),
    tail: &Tail<'_>,
) -> Option<Finding> {
    let (&main, _) = tail
        .profile
        .iter()
        .max_by(|a, b| a.1.0.total_cmp(&b.1.0).then(a.0.cmp(b.0)))?;
    let (usual, leaf, count) = (
        &times.usual[name],
        &blocking.sites[main.site],
        tail.requests.len(),
    );
    let mean = |of: fn(&Served<'_>) -> f64| {
        tail.requests.iter().map(|one| of(one)).sum::<f64>() / count as f64
    };
    let (mean_ns, excess_ns) = (
        mean(|one| one.request.ns() as f64),
        tail.excess_ns / count as f64,
    );
    let is_handed_off = main.cause == Cause::Await
        && (times.paths[main.path].iter()).any(|line| line.bare_function() == HAND_OFF);
    let is_anywhere = is_queued || is_handed_off || kind(blocking.sites, &main).1.is_empty();
    let departure = departure(times, usual, main.path).filter(|_| !is_anywhere);
    let (take, them) = match count {
        1 => ("takes", "it"),
        _ => ("take", "them"),
    };
    let doing = sentence(leaf, main.cause);
    let what = match departure.filter(|line| *line.function != *leaf.function()) {
        _ if is_queued => "the extra time goes to waiting for a turn on the event loop".into(),
        _ if is_handed_off => {
            "the extra time is spent in the thread pool, or waiting for one of its threads".into()
        }
        Some(line) if main.is_others => format!(
            "another task holds the event loop in {}, where {doing}",
            line.label
        ),
        None if main.is_others => format!("another task holds the event loop, while {doing}"),
        Some(line) => format!("the extra time is under {}, where {doing}", line.label),
        None => format!("in {them}, {doing}"),
    };
    // Only the slowest have a profile, so more than those may be slow for this reason.
    let more = if count > MOST_PROFILES / 2 {
        " or more"
    } else {
        ""
    };
    let headline = format!(
        "{count}{more} of {} requests to {name} {take} {}, against a median of {}: {what}.",
        usual.of_name,
        duration(mean_ns as u64),
        duration(usual.median_ns),
    );
    let site = match departure {
        Some(line) => Site {
            line: Some(line.clone()),
            caller: times.paths[main.path]
                .iter()
                .take_while(|other| *other != line)
                .last()
                .cloned(),
            ..Site::default()
        },
        None if is_queued || is_handed_off => Site::default(),
        None => leaf.clone(),
    };
    let samples = Some(tail.profile.values().map(|one| one.1).sum()).filter(|&samples| samples > 0);
    let mut finding = Finding {
        kind: "slow_requests",
        function: match is_queued || is_handed_off {
            true => "",
            false => leaf.function(),
        }
        .into(),
        unit: "slow request",
        steps: Some(count as f64),
        step_ns: excess_ns,
        share: excess_ns / mean_ns,
        samples,
        is_tentative: samples.is_some_and(|samples| samples < 10),
        gain: Gain::measured(excess_ns, samples),
        examples: Vec::from_iter(
            tail.requests
                .iter()
                .take(MAX_MARKS)
                .map(|one| one.request.start_ns),
        ),
        ..Finding::new(blocking, main.cause, &Group::default(), &site, headline)
    };
    if is_handed_off && !is_queued {
        finding.advice = "see whether the pool is full, and what its threads run in `--view lines`";
        return Some(finding);
    }
    if is_queued {
        let share = whole_percent(mean(|one| one.loop_busy_share), 1.0);
        finding.remark(format!(
            "For {share} of their time the loop runs other tasks."
        ));
        finding.advice = "run more worker processes, or admit fewer requests at once";
        return Some(finding);
    }
    let usual_ns = by_kind(blocking.sites, &usual.profile)
        .get(&kind(blocking.sites, &main))
        .copied();
    finding.remark(match usual_ns.filter(|_| departure.is_none()) {
        Some(ns) => format!(
            "A usual request spends {} on that.",
            duration((ns / usual.count.max(1) as f64) as u64)
        ),
        None => "Usual requests do next to none of that.".into(),
    });
    if main.is_others {
        finding.advice = "move that call off the event loop, with asyncio.to_thread, or await an asynchronous form of it";
    }
    Some(finding)
}
