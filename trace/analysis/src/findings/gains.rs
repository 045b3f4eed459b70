//! Gives each finding its gain, by replaying the steps without the time that it claims.

use indexmap::IndexMap;
use profd_frameworks::cause::{Cause, Phase};
use profd_frameworks::operators::is_dense;
use rustc_hash::{FxBuildHasher, FxHashMap, FxHashSet};

use super::blocking_time::BlockingTime;
use super::claim::{self, Claim};
use super::finding::{Finding, Precedence};
use crate::IndexSet;
use crate::aggregates::{Entry, Group, OUTSIDE, Piece};
use crate::replay::{Gain, Model, Role, Scenario, Task};
use crate::site::{NOWHERE, Site};

/// A finding with this share of a line's time is about the whole line.
const MOST_OF_LINE: f64 = 1.0 / 3.0;
/// If the model holds less of a finding's time, it cannot say what that hides behind.
const LEAST_MODELLED: f64 = 0.2;
/// A shorter time between two calls is the overhead of making them.
const BETWEEN_CALLS_NS: f64 = 500e3;

/// The same finding in several stepping processes, the worst first, each with the process's index.
pub type Versions = Vec<(usize, Finding)>;

/// A fix changes the code of all ranks, so all versions get one gain.
pub fn assess(model: &Model<'_>, blocking_times: &[BlockingTime<'_>], versions: &mut Versions) {
    let cost_ns = versions[0].1.step_ns;
    let (gain, gpu_step_ns) = match blocking_times[versions[0].0].serves() {
        true => (Some(Gain::measured(cost_ns, versions[0].1.samples)), None),
        false => predict(model, blocking_times, versions).unzip(),
    };
    for (_, finding) in versions {
        finding.scenario = None;
        finding.gpu_step_ns = gpu_step_ns.unwrap_or(0.0);
        finding.gain = gain.unwrap_or(Gain {
            ns: cost_ns,
            low_ns: 0.0,
            high_ns: cost_ns,
        });
        if gain.is_none() {
            finding.remark("The replayed steps do not show this, so its cost stands for its gain.");
        }
    }
}

/// Also gives the work of the GPU's busiest stream in a step.
fn predict(
    model: &Model<'_>,
    blocking_times: &[BlockingTime<'_>],
    versions: &Versions,
) -> Option<(Gain, f64)> {
    let modelled = || {
        versions
            .iter()
            .filter_map(|(at, one)| Some((model.member_of(*at)?, &blocking_times[*at], one)))
    };
    let (member, blocking, finding) = modelled().next()?;
    let claimed = finding
        .scenario
        .is_none()
        .then(|| without_claims(model, modelled()));
    let scenario = finding.scenario.as_deref().or(claimed.as_ref())?;
    let prediction = model.predict(scenario, finding.samples).swap_remove(member);
    let is_on_loop = finding.scenario.is_none() && blocking.device.is_none();
    let coverage = match model.members[member].window.pieces {
        1 => coverage(model, member, blocking, &finding.claims),
        // One piece of a step can hold any share of the cost, which only the loop's time can tell.
        _ if is_on_loop => prediction.from_loop_ns / finding.step_ns.max(1.0),
        _ => 0.0,
    };
    let removed_ns = blocking
        .device
        .map_or(prediction.from_loop_ns, |_| prediction.removed_ns);
    let is_shown = finding.scenario.is_some()
        || removed_ns.max(prediction.gain.ns) >= LEAST_MODELLED * coverage * finding.step_ns;
    let most_ns = prediction
        .replayed_ns
        .max(blocking.total_ns / blocking.steps);
    let gain = prediction.gain.times(
        coverage
            .recip()
            .min(most_ns / prediction.gain.high_ns.max(1.0)),
    );
    (is_shown && coverage >= LEAST_MODELLED).then_some((gain, prediction.gpu_ns))
}

/// How much of the claims' time a modelled step has, as a share of what a mean step has. The two
/// differ if the claims are on long steps, and only some steps are modelled.
fn coverage(
    model: &Model<'_>,
    member: usize,
    blocking: &BlockingTime<'_>,
    claims: &[Claim],
) -> f64 {
    let stepper = blocking.stepper;
    let periods = &stepper.periods[model.members[member].window.periods.clone()];
    let mut shares = vec![0.0; stepper.buckets.len()];
    for period in periods {
        let usual = stepper.buckets[period.bucket].periods as f64 / stepper.periods.len() as f64;
        shares[period.bucket] += 1.0 / periods.len() as f64 / usual;
    }
    shares[OUTSIDE] = 1.0;
    let covered = claims.iter().map(|one| one.ns * shares[one.entry.bucket]);
    covered.sum::<f64>() / claim::sum(claims).max(f64::MIN_POSITIVE)
}

/// The kinds of time that are told apart at one place.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Time<'a> {
    Thread,
    Gil,
    Ready,
    /// GPU work waits for something unknown.
    Delay,
    Work(&'a str),
}

/// A site without what the aggregates have added to its stack, since the model reads stacks anew.
fn place(site: &Site) -> Site {
    Site {
        cause: match site.cause {
            Cause::SmallOperators => Cause::Operator,
            Cause::Sync | Cause::PageableCopy => Cause::CudaCall,
            cause => cause,
        },
        phase: Phase::Other,
        ..site.clone()
    }
}

/// What a fix takes out.
#[derive(Default)]
struct Removal<'a> {
    places: IndexSet<Site>,
    /// By place, the share that goes.
    shares: FxHashMap<(usize, Time<'a>), f64>,
    /// The places of the waits for the GPU that go, by name.
    syncs: FxHashSet<&'a str>,
    /// The places whose overhead of launching goes, by name. The time between calls goes with it.
    launches: FxHashSet<&'a str>,
    frees_suppliers: bool,
    needs_cpus: bool,
}

impl<'a> Removal<'a> {
    fn add(&mut self, blocking: &BlockingTime<'a>, finding: &Finding) {
        let (sites, stepper) = (blocking.sites, blocking.stepper);
        let names = Vec::from_iter(stepper.gpu.keys().map(|key| &*key.2));
        let mut places = FxHashMap::default();
        let mut key = |entry: &Entry| {
            let time = match (entry.piece, entry.cause) {
                (Piece::Work { index, .. }, _) => Time::Work(names[index]),
                // The thread that it waits for has no CPU. That goes if the wait does.
                _ if entry.starved.is_some() && entry.is_wait => return None,
                _ if entry.starved.is_some() => Time::Ready,
                (_, Cause::Gil) => Time::Gil,
                (_, Cause::Queued | Cause::StreamWait | Cause::GraphGap) => Time::Delay,
                _ => Time::Thread,
            };
            let index = || self.places.insert_full(place(&sites[entry.site])).0;
            Some((*places.entry(entry.site).or_insert_with(index), time))
        };
        // By key, the time that is claimed and the time that there is.
        let mut sums = FxHashMap::<_, (f64, f64)>::default();
        let work = blocking.gpu_work(|_| true);
        let all = (blocking.entries.iter().copied().chain(&work)).map(|one| (one, 0.0, one.ns));
        let claims = finding.claims.iter().map(|one| (&one.entry, one.ns, 0.0));
        for (entry, claimed_ns, all_ns) in all.chain(claims) {
            if let Some(sum) = key(entry).map(|key| sums.entry(key).or_default()) {
                *sum = (sum.0 + claimed_ns, sum.1 + all_ns);
            }
        }
        let whole = with_the_same_fix(blocking, finding)
            .into_iter()
            .filter_map(key);
        sums.extend(whole.map(|key| (key, (1.0, 1.0))));
        for (key, (claimed_ns, all_ns)) in sums.into_iter().filter(|(_, sums)| sums.0 > 0.0) {
            let share = self.shares.entry(key).or_default();
            *share = share.max((claimed_ns / all_ns).min(1.0));
        }

        let claimed = |keep: fn(&Entry) -> bool| {
            claim::sum(finding.claims.iter().filter(|one| keep(&one.entry)))
        };
        let all_ns = claimed(|_| true);
        if finding.cause == Cause::SmallKernels {
            let places = finding.claims.iter().map(|one| &sites[one.entry.site]);
            self.launches.extend(places.map(Site::name));
        }
        let syncs = finding
            .claims
            .iter()
            .filter(|one| matches!(one.entry.cause, Cause::Sync | Cause::PageableCopy));
        self.syncs
            .extend(syncs.map(|one| sites[one.entry.site].name()));
        self.frees_suppliers |=
            claimed(|one| matches!(one.cause, Cause::Loader | Cause::Queue)) > all_ns / 2.0;
        self.needs_cpus |= claimed(|one| one.starved.is_some()) > all_ns / 3.0;
    }

    /// The share of a task that goes, but for what goes with the task before it. `place` is that of
    /// its site.
    fn share(&self, model: &Model<'a>, task: &Task, place: Option<usize>) -> f64 {
        let site = &model.sites[task.label.site];
        let of = |time| {
            place
                .and_then(|place| self.shares.get(&(place, time)))
                .copied()
                .unwrap_or(0.0)
        };
        let is_overhead = || match site.line {
            Some(_) => !site.cause.is_chore() && self.launches.contains(site.name()),
            None => site.operators.is_empty() && task.ns() < BETWEEN_CALLS_NS,
        };
        match task.role {
            Role::Instant | Role::HandOff => 0.0,
            Role::Work | Role::Transfer => of(Time::Work(&model.names[task.name as usize])),
            Role::Delay if task.is_unexplained => of(Time::Delay),
            Role::Delay if self.launches.contains(site.name()) => 1.0,
            Role::Delay => 0.0,
            Role::Gil => of(Time::Gil),
            Role::Ready => of(Time::Ready),
            // A short call may have no sample, and so no place.
            Role::Sync if task.label.site == NOWHERE && !self.syncs.is_empty() => 1.0,
            Role::Sync if self.syncs.contains(site.name()) => 1.0,
            Role::Run if !self.launches.is_empty() && is_overhead() => 1.0,
            _ => of(Time::Thread),
        }
    }
}

/// Each member loses what its own version of a finding claims. One that has no version runs the
/// same code, and loses what the first version claims, but no more time than that.
fn without_claims<'a>(
    model: &Model<'a>,
    versions: impl Iterator<Item = (usize, &'a BlockingTime<'a>, &'a Finding)>,
) -> Scenario {
    let mut by_member = IndexMap::<usize, Removal<'a>, FxBuildHasher>::default();
    for (member, blocking, finding) in versions {
        by_member.entry(member).or_default().add(blocking, finding);
    }
    let mut places = vec![Vec::new(); by_member.len()];
    for place in model.sites.all().map(place) {
        let all = places.iter_mut().zip(by_member.values());
        all.for_each(|(places, removal)| places.push(removal.places.get_index_of(&place)));
    }
    let (mut last_work, mut last) = (0.0, 0.0);
    let mut scenario = model.scenario(|task| {
        let at = (by_member.get_index_of(&model.lanes[task.lane as usize].member)).unwrap_or(0);
        let own = by_member[at].share(model, task, places[at][task.label.site as usize]);
        last = match task.role {
            // These interrupt what the thread was doing, and go with it.
            Role::Gil => own.max(last_work),
            Role::Ready => own.max(last),
            _ => {
                last_work = own;
                own
            }
        };
        (1.0 - last) as f32
    });
    let member_of = |task: &Task| model.lanes[task.lane as usize].member;
    let mut removed_ns = vec![0.0; model.members.len()];
    for (task, &kept) in model.graph.tasks.iter().zip(&scenario.kept) {
        removed_ns[member_of(task)] += task.ns() * f64::from(1.0 - kept);
    }
    let first_ns = by_member
        .first()
        .map_or(0.0, |(&first, _)| removed_ns[first]);
    for (task, kept) in model.graph.tasks.iter().zip(&mut scenario.kept) {
        let member = member_of(task);
        if removed_ns[member] > first_ns && !by_member.contains_key(&member) {
            *kept = 1.0 - (1.0 - *kept) * (first_ns / removed_ns[member]) as f32;
        }
    }
    scenario.frees_suppliers = by_member.values().any(|one| one.frees_suppliers);
    scenario.needs_cpus = by_member.values().any(|one| one.needs_cpus);
    scenario
}

/// Time of the loop that the finding does not claim, but that its fix takes out too: the rest of
/// its lines, and the part of a chore that was hidden behind the GPU.
fn with_the_same_fix<'a>(blocking: &BlockingTime<'a>, finding: &Finding) -> Vec<&'a Entry> {
    let sites = blocking.sites;
    let all = Group::of(&blocking.stepper.entries).only(|entry| entry.starved.is_none());
    let cause = finding.cause;
    if blocking.device.is_some()
        && (cause.is_chore() || matches!(cause, Cause::Loader | Cause::Evaluation))
    {
        let is_whole = finding.precedence != Precedence::OddStep;
        return all.only(|entry| is_whole && entry.cause == cause).entries;
    }
    let is_backward = finding.kind == "slow_backward";
    if !finding.is_about_a_line() && !is_backward {
        return Vec::new();
    }
    let line_of = |entry: &Entry| {
        sites[entry.site]
            .line
            .as_ref()
            .filter(|_| sites[entry.site].is_users)
    };
    let mut claimed = FxHashMap::<_, f64>::default();
    for claim in finding.claims.iter().filter(|_| !is_backward) {
        *claimed.entry(line_of(&claim.entry)).or_default() += claim.ns;
    }
    let lines = all.split(line_of).into_iter().filter(|(line, group)| {
        let is_origin = is_backward && *line == finding.line.as_ref();
        line.is_some()
            && (is_origin
                || claimed
                    .get(line)
                    .is_some_and(|&ns| ns >= MOST_OF_LINE * group.ns))
    });
    let is_aside = |entry: &&Entry| {
        let site = &sites[entry.site];
        matches!(entry.phase, Phase::Other | Phase::Forward)
            && (!site.is_in_model || site.is_direct)
            && !site.operators.iter().any(|operator| is_dense(operator))
    };
    lines
        .flat_map(|(_, group)| group.entries)
        .filter(is_aside)
        .collect()
}
