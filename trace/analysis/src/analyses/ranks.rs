//! Which rank the others wait for, and what it does differently.

use std::collections::BTreeMap;

use itertools::Itertools;
use profd_capture::names;
use profd_frameworks::cause::{Cause, Phase};
use profd_frameworks::is_communication;

use crate::aggregates::{Aggregates, Entry, Group, Starved};
use crate::findings::blocking_time::{BlockingTime, MIN_GAIN};
use crate::findings::claim::{self, Claim};
use crate::findings::culprits::Culprits;
use crate::findings::hotspot::{Hotspot, NEARLY_ALL};
use crate::findings::{Analysis, Finding, Precedence};
use crate::replay::{Model, balance};
use crate::site::{NOWHERE, Site};
use crate::spread::standard_error;
use crate::units::{self, whole_percent};

/// Ranks are never quite even, so one in which nothing stands out must lag by this share of a step.
const UNEXPLAINED_LAG: f64 = 0.1;
/// Nor are a pipeline's stages, of which the slowest must lag by this share.
const UNEVEN_STAGE: f64 = 0.2;
/// A rank is as late as the latest if it is within this part of the way from that one to the median.
const AS_LATE: f64 = 0.25;
/// A lag is steady if it comes in this share of the steps, or if its mean is this many standard errors.
const STEADY_STEPS: f64 = 0.75;
const STEADY_ERRORS: f64 = 2.0;
/// Any rank has a slow step now and then. So a lag that is not steady must be in work on which the rank
/// spends this many times more than the others do.
const LACKED: f64 = 10.0;
/// A steady lag is looked for behind this many that are not.
const MOST_UNSTEADY: usize = 8;

/// Something on which one rank spends more of a step than the others do.
pub struct Difference {
    work_key: (Cause, String),
    site: Site,
    /// Of the line or the kernel.
    pub name: String,
    pub cause: Cause,
    pub text: String,
    evidence: Option<String>,
    pub step_ns: f64,
    others_step_ns: f64,
}

/// For each stepping process, what it spends most extra time on, compared with the others.
pub fn differences<'a>(aggregates: &'a Aggregates<'a>) -> Vec<Option<Difference>> {
    differences_among(&Vec::from_iter(&BlockingTime::all(aggregates)), 0.0)
}

/// Work counts only if its excess is `least_excess` times what the others spend on it.
fn differences_among<'a>(
    blocking_times: &[&BlockingTime<'a>],
    least_excess: f64,
) -> Vec<Option<Difference>> {
    let work_totals = Vec::from_iter(blocking_times.iter().copied().map(work_totals));
    let mut sums = BTreeMap::<WorkKey<'_>, f64>::new();
    for (key, (step_ns, _)) in work_totals.iter().flatten() {
        *sums.entry(*key).or_default() += step_ns;
    }
    let others = work_totals.len().saturating_sub(1).max(1) as f64;
    let largest =
        |(blocking, work_totals): (&BlockingTime<'a>, &BTreeMap<WorkKey<'a>, (f64, Group<'a>)>)| {
            let excesses = work_totals.iter().map(|(key, (step_ns, group))| {
                (
                    step_ns - (sums[key] - step_ns) / others,
                    *step_ns,
                    *key,
                    group,
                )
            });
            let excesses = excesses.filter(|one| one.0 >= least_excess * (one.1 - one.0));
            let (excess_ns, step_ns, (cause, name), group) =
                excesses.max_by(|a, b| a.0.total_cmp(&b.0))?;
            let work_key = (cause, name.to_owned());
            let activity = group.main(|entry| entry.cause);
            let followed = Culprits::of(blocking, &group.only(|entry| entry.culprit.is_some()));
            let own = Hotspot::main(blocking, group, activity.unwrap_or(Cause::Operator));
            let (hotspot, cause, text) = match (cause, activity, &followed.hotspot) {
                (_, None, _) => (&own, own.cause, format!("the kernel {name} runs")),
                (Cause::Throttled, ..) => {
                    (&own, cause, format!("the job {}", cause.wording().verb))
                }
                (Cause::Loader, _, Some(hotspot)) => (
                    hotspot,
                    cause,
                    format!("data is loaded, and {}", hotspot.sentence()),
                ),
                _ => (&own, own.cause, own.sentence()),
            };
            let site = &hotspot.site;
            (excess_ns > 0.0 && blocking_times.len() > 1).then_some(Difference {
                work_key,
                site: site.clone(),
                evidence: hotspot.evidence(),
                name: if activity.is_some() {
                    site.name()
                } else {
                    name
                }
                .to_owned(),
                cause,
                text,
                step_ns: excess_ns,
                others_step_ns: step_ns - excess_ns,
            })
        };
    blocking_times
        .iter()
        .copied()
        .zip(&work_totals)
        .map(largest)
        .collect()
}

type WorkKey<'a> = (Cause, &'a str);

fn work_key<'a>(blocking: &BlockingTime<'a>, entry: &Entry) -> WorkKey<'a> {
    match entry.cause {
        _ if entry.starved.is_some() => (Cause::Throttled, ""),
        cause if cause.is_plain_work() => (Cause::Python, blocking.sites[entry.site].function()),
        cause => (cause, ""),
    }
}

/// A stepping process's time in each step by function and by kernel, without its waits for others.
fn work_totals<'a>(blocking: &BlockingTime<'a>) -> BTreeMap<WorkKey<'a>, (f64, Group<'a>)> {
    let stepper = blocking.stepper;
    let is_own = |entry: &Entry| match entry.starved {
        Some(starved) => starved == Starved::Quota,
        None => entry.phase != Phase::Communication && entry.cause != Cause::Sync,
    };
    let parts = Group::of(&stepper.entries)
        .only(is_own)
        .split(|entry| work_key(blocking, entry));
    let parts = parts
        .into_iter()
        .map(|(key, group)| (key, (group.ns / stepper.steps(), group)));
    let mut work_totals = BTreeMap::from_iter(parts);
    for ((_, _, name), amount) in stepper
        .gpu
        .iter()
        .filter(|(key, _)| !is_communication(&key.2))
    {
        work_totals.entry((Cause::Operator, name)).or_default().0 += amount.ns / stepper.steps();
    }
    work_totals
}

pub struct Ranks;

impl Analysis for Ranks {
    fn examine_job(
        &self,
        model: &Model<'_>,
        blocking_times: &[BlockingTime<'_>],
    ) -> Vec<(usize, Finding)> {
        Vec::from_iter(straggler(model, blocking_times))
    }
}

/// A stepping process's blocking time by kind of work, without communication and other programs'
/// load.
fn blocking_by_work<'a>(blocking: &BlockingTime<'a>) -> BTreeMap<WorkKey<'a>, Vec<Entry>> {
    let mut blocking_by_work = BTreeMap::<_, Vec<_>>::new();
    for &entry in &blocking.entries {
        if entry.phase != Phase::Communication && entry.starved != Some(Starved::OtherPrograms) {
            let work_key = work_key(blocking, entry);
            blocking_by_work.entry(work_key).or_default().push(*entry);
        }
    }
    for ((_, _, name), entry) in blocking.stepper.gpu.keys().zip(blocking.gpu_work(|_| true)) {
        if !is_communication(name) {
            let work_key = (Cause::Operator, &**name);
            blocking_by_work.entry(work_key).or_default().push(entry);
        }
    }
    blocking_by_work
}

/// Claims `lag_ns` of a straggler's time. It takes first what the straggler does more of than the
/// others, starting with the work that is `named`, and then an equal share of everything else. Lag
/// that other programs' load explains is not claimed.
fn claims_of_lag(
    blocking_times: &[BlockingTime<'_>],
    straggler: usize,
    named: Option<WorkKey<'_>>,
    lag_ns: f64,
) -> Vec<Claim> {
    let blocking = &blocking_times[straggler];
    let mut usual = BTreeMap::<WorkKey<'_>, f64>::new();
    for (_, other) in (blocking_times.iter().enumerate()).filter(|&(index, _)| index != straggler) {
        let scale = blocking.steps / other.steps / (blocking_times.len() - 1) as f64;
        for (work_key, entries) in blocking_by_work(other) {
            *usual.entry(work_key).or_default() += scale * Group::of(&entries).ns;
        }
    }
    let own = blocking_by_work(blocking);
    let mut parts = Vec::from_iter(own.iter().map(|(work_key, entries)| {
        let group = Group::of(entries);
        let excess_ns = group.ns - usual.get(work_key).copied().unwrap_or(0.0);
        (Some(*work_key) == named, excess_ns.max(0.0), group)
    }));
    parts.sort_by(|a, b| b.0.cmp(&a.0).then(b.1.total_cmp(&a.1)));
    let mut rest_ns = lag_ns;
    for (_, ns, _) in &mut parts {
        *ns = ns.min(rest_ns);
        rest_ns -= *ns;
    }
    let starved_ns = |one: &BlockingTime<'_>| one.starved(Starved::OtherPrograms).ns / one.steps;
    let least_starved_ns = blocking_times
        .iter()
        .map(starved_ns)
        .fold(f64::INFINITY, f64::min);
    let rest_ns = (rest_ns - blocking.steps * (starved_ns(blocking) - least_starved_ns)).max(0.0);
    let unclaimed_ns: f64 = parts.iter().map(|(_, ns, group)| group.ns - ns).sum();
    let share_of_rest = (rest_ns / unclaimed_ns.max(1.0)).min(1.0);
    let claims = parts.into_iter().flat_map(|(_, ns, group)| {
        let ns = ns + share_of_rest * (group.ns - ns);
        Claim::all(&Group { ns, ..group })
    });
    claims.collect()
}

/// The indices of the stepping processes, by the sets of them that can hold each other up.
pub(super) fn components(aggregates: &Aggregates<'_>) -> Vec<Vec<usize>> {
    let component = |&index: &usize| aggregates.arrivals[index].component;
    let components = (0..aggregates.arrivals.len()).into_group_map_by(component);
    BTreeMap::from_iter(components).into_values().collect()
}

/// The ranks that the others of their component wait for.
struct Late {
    /// The latest comes first, and the others are about as late.
    steppers: Vec<usize>,
    /// By how much, in a step.
    lag_ns: f64,
    /// It is more than a few steps in which one rank happened to be slow.
    is_steady: bool,
}

impl Late {
    /// `waits` gives two measures of how long a rank waits in a step, and the smaller lag counts.
    fn of(ranks: &[usize], waits: impl Fn(usize) -> [f64; 2]) -> Option<Self> {
        let mut all = Vec::from_iter(ranks.iter().map(|&index| (index, waits(index))));
        let sum =
            |all: &[(usize, [f64; 2])]| [0, 1].map(|at| all.iter().map(|one| one.1[at]).sum());
        let lag_ns = |own: [f64; 2], sums: [f64; 2], count: usize| {
            let [first, second] = [0, 1].map(|at| sums[at] / count as f64 - own[at]);
            first.min(second)
        };
        let (sums, count) = (sum(&all), all.len());
        all.sort_by(|a, b| lag_ns(b.1, sums, count).total_cmp(&lag_ns(a.1, sums, count)));
        let [first_ns, usual_ns] =
            [all.first()?, &all[count / 2]].map(|one| lag_ns(one.1, sums, count));
        let least_ns = first_ns - AS_LATE * (first_ns - usual_ns);
        let late = all.partition_point(|one| lag_ns(one.1, sums, count) > least_ns);
        let (late, others) = all.split_at(late.max(1));
        (!others.is_empty()).then(|| Self {
            steppers: Vec::from_iter(late.iter().map(|one| one.0)),
            lag_ns: lag_ns(late[0].1, sum(others), others.len()),
            is_steady: true,
        })
    }

    /// One that is late only because its own transfers take longer spends no less time in collectives.
    fn at_collectives(aggregates: &Aggregates<'_>, ranks: &[usize]) -> Option<Self> {
        let matched = (ranks.iter().copied()).filter(|&at| aggregates.arrivals[at].matched > 0);
        let matched = Vec::from_iter(matched);
        let late = Self::of(&matched, |index| {
            let arrivals = &aggregates.arrivals[index];
            [arrivals.waited_ns, arrivals.ns].map(|ns| ns / aggregates.steppers[index].steps())
        })?;
        let others = matched.iter().filter(|at| !late.steppers.contains(at));
        let lags_ns = lags_by_step(aggregates, late.steppers[0], others.copied());
        let (count, sum_ns) = (lags_ns.len() as f64, lags_ns.iter().sum::<f64>());
        let least_ns = MIN_GAIN * aggregates.steppers[late.steppers[0]].median_ns as f64;
        let late_steps = lags_ns.iter().filter(|&&ns| ns >= least_ns).count();
        let is_steady = late_steps as f64 >= STEADY_STEPS * count
            || sum_ns / count >= STEADY_ERRORS * standard_error(lags_ns.iter().copied());
        Some(Self { is_steady, ..late })
    }

    /// A pipeline's sends and receives cannot be matched, but its slowest stage computes longest.
    fn in_pipeline(blocking_times: &[BlockingTime<'_>], ranks: &[usize]) -> Option<Self> {
        let is_stage = |&at: &usize| {
            blocking_times[at].stepper.is_pipeline() && blocking_times[at].device.is_some()
        };
        let stages = Vec::from_iter(ranks.iter().copied().filter(is_stage));
        let late = Self::of(&stages, |index| {
            let blocking = &blocking_times[index];
            let work = blocking.gpu_work(|name| !is_communication(name));
            [-Group::of(&work).ns / blocking.steps; 2]
        })?;
        let blocking = &blocking_times[late.steppers[0]];
        (late.lag_ns > UNEVEN_STAGE * blocking.total_ns / blocking.steps).then_some(late)
    }
}

/// For each step that a rank shares with `others`, how much longer they wait than it does, on average.
fn lags_by_step(
    aggregates: &Aggregates<'_>,
    index: usize,
    others: impl Iterator<Item = usize>,
) -> Vec<f64> {
    let mut sums = BTreeMap::<u64, (f64, f64)>::new();
    for (step, ns) in others.flat_map(|at| &aggregates.arrivals[at].step_waits_ns) {
        let (sum_ns, count) = sums.entry(*step).or_default();
        (*sum_ns, *count) = (*sum_ns + ns, *count + 1.0);
    }
    let own = aggregates.arrivals[index].step_waits_ns.iter();
    own.filter_map(|(step, ns)| sums.get(step).map(|(sum_ns, count)| sum_ns / count - ns))
        .collect()
}

/// The largest lag counts. One that is not steady and gives no finding must not hide the next.
fn straggler(model: &Model<'_>, blocking_times: &[BlockingTime<'_>]) -> Option<(usize, Finding)> {
    let mut all = Vec::new();
    for mut ranks in components(model.aggregates) {
        all.extend(Late::in_pipeline(blocking_times, &ranks));
        for _ in 0..=MOST_UNSTEADY {
            let Some(late) = Late::at_collectives(model.aggregates, &ranks) else {
                break;
            };
            ranks.retain(|&at| !late.is_steady && at != late.steppers[0]);
            all.push(late);
        }
    }
    all.sort_by(|a, b| a.lag_ns.total_cmp(&b.lag_ns));
    let largest_first = all.into_iter().rev();
    let tried = largest_first.take_while_inclusive(|late| !late.is_steady);
    (tried.take(MOST_UNSTEADY + 1)).find_map(|late| finding(model, blocking_times, late))
}

fn finding(
    model: &Model<'_>,
    blocking_times: &[BlockingTime<'_>],
    late: Late,
) -> Option<(usize, Finding)> {
    let aggregates = model.aggregates;
    let Late {
        steppers,
        lag_ns,
        is_steady,
    } = late;
    let index = steppers[0];
    let (blocking, arrivals) = (&blocking_times[index], &aggregates.arrivals[index]);
    let step_ns = blocking.stepper.mean_step_ns();
    let others = (0..blocking_times.len()).filter(|at| !steppers.contains(at));
    let compared = [index]
        .into_iter()
        .chain(others.clone())
        .map(|at| &blocking_times[at]);
    let lacked = if is_steady { 0.0 } else { LACKED };
    let difference = differences_among(&Vec::from_iter(compared), lacked).swap_remove(0);
    let is_starved = |blocking: &BlockingTime<'_>| {
        blocking.starved(Starved::OtherPrograms).ns > UNEXPLAINED_LAG * blocking.total_ns
    };
    // Ranks on a busy machine take turns at being last, and do nothing differently. Programs that
    // take a rank's CPU also take its caches, so the same work can take it up to twice as long.
    let least_excess = if is_starved(blocking) { 1.0 } else { 0.3 };
    let is_own_doing = difference.as_ref().is_some_and(|one| {
        one.step_ns > MIN_GAIN * blocking.own_ns / blocking.steps
            && one.step_ns > least_excess * one.others_step_ns
    });
    // The stages of a pipeline wait for different lengths of time, even if they are even.
    let is_usual = blocking_times.iter().any(is_starved) || blocking.stepper.is_pipeline();
    let is_slight = lag_ns < UNEXPLAINED_LAG * step_ns;
    if lag_ns < MIN_GAIN * step_ns || !is_own_doing && (is_usual || is_slight || !is_steady) {
        return None;
    }
    let difference = difference.filter(|one| one.step_ns > 0.2 * lag_ns || is_own_doing);
    let title = blocking.stepper.title();
    let kernels_ns = |one: &BlockingTime<'_>| {
        Group::of(&one.gpu_work(|name| !is_communication(name))).ns / one.steps
    };
    let usual_ns = others.clone().map(|at| kernels_ns(&blocking_times[at]));
    let usual_ns = usual_ns.sum::<f64>() / others.count() as f64;
    let extra_ns = kernels_ns(blocking) - usual_ns;
    let headline = match &difference {
        None if usual_ns > 0.0 && extra_ns > lag_ns / 2.0 => format!(
            "The other ranks wait for {title}, a straggler whose kernels together run {} longer.",
            whole_percent(extra_ns, usual_ns)
        ),
        Some(one) => format!(
            "The other ranks wait for {title}, a straggler in which {}.",
            one.text
        ),
        None => format!(
            "The other ranks wait for {title}, a straggler in which nothing recorded stands out."
        ),
    };
    let (site, cause, named) = match &difference {
        Some(one) => (
            &one.site,
            one.cause,
            Some((one.work_key.0, &*one.work_key.1)),
        ),
        None => (&aggregates.sites[NOWHERE], Cause::Communication, None),
    };
    let claims = claims_of_lag(blocking_times, index, named, lag_ns * blocking.steps);
    let lag = Group {
        ns: claim::sum(&claims),
        ..Group::default()
    };
    let lag_ns = lag.ns / blocking.steps;
    let mut finding = Finding::new(blocking, cause, &lag, site, headline);
    finding.evidence.extend(difference.as_ref().map(|one| {
        let cost = blocking.cost(one.step_ns * blocking.steps);
        match one.step_ns < NEARLY_ALL * lag_ns {
            true => format!(
                "That takes {cost} more than in the others: {} of this time.",
                whole_percent(one.step_ns, lag_ns)
            ),
            false => format!("That takes {cost} more than in the others."),
        }
    }));
    (finding.evidence).extend(difference.as_ref().and_then(|one| one.evidence.clone()));
    let meetings = if blocking.device.is_some() {
        "collectives"
    } else {
        "steps"
    };
    let numbers = (steppers.iter()).filter_map(|&at| aggregates.steppers[at].rank());
    let ranks = Vec::from_iter(
        numbers
            .filter(|_| steppers.len() > 1)
            .map(u64::from)
            .sorted(),
    );
    if !ranks.is_empty() {
        let numbers = units::shorten(&names::number_ranges(ranks.iter().copied()), 40);
        finding.remark(format!(
            "Ranks {numbers} are about as late as each other, and the gain is that of fixing all."
        ));
    } else if arrivals.last > 0 {
        let (last, matched) = (arrivals.last, arrivals.matched);
        finding.remark(format!("It comes last in {last} of {matched} {meetings}."));
    }
    if blocking.stepper.is_pipeline() {
        finding.remark("It is the slowest stage of a pipeline.");
    }
    let has_groups = (blocking.stepper.collectives.values()).any(|one| one.0.is_some());
    let is_one_host = (aggregates.steppers.iter().map(|one| one.capture.host())).all_equal();
    if blocking.device.is_some() && !is_own_doing && !has_groups && !is_one_host {
        finding.is_tentative = true;
        finding.remark("No record names the process groups, so the others may be in a slower one.");
    }
    let finding = Finding {
        kind: "straggler",
        precedence: Precedence::Straggler,
        is_about_all_ranks: true,
        claims,
        rank: blocking.stepper.rank(),
        ranks,
        scenario: balance::as_fast_as_others(model, &steppers).map(std::sync::Arc::new),
        name: if site.line.is_some() {
            finding.name.clone()
        } else {
            title
        },
        advice: "spread that work evenly or take it out of the step, and check that rank's data and hardware; see --view ranks",
        examples: Vec::from_iter((arrivals.last > 0).then_some(arrivals.worst.0)),
        ..finding
    };
    Some((index, finding))
}
