//! What each of a recording's long steps did with its extra time, for a trigger to judge.

use profd_capture::proto::Step;
use profd_frameworks::cause::{Cause, Phase};
use profd_frameworks::known::pytorch::NEW_EPOCH;
use profd_frameworks::labels::{names_checkpoint, names_evaluation};

use crate::aggregates::{Aggregates, Entry, Group, Period, Pooling, Starved};
use crate::findings::blocking_time::BlockingTime;
use crate::findings::hotspot::Hotspot;
use crate::site::{Line, Site};
use crate::{Error, Recording};

const USUAL: usize = 1;

/// Work that a healthy job does now and then.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Chore {
    Evaluation,
    Checkpoint,
    /// A data loader starts again.
    Epoch,
}

impl Chore {
    fn of(entry: &Entry, site: &Site) -> Option<Self> {
        let lines = [&site.line, &site.caller, &site.entry]
            .into_iter()
            .flatten();
        let is_named = |names: fn(&str) -> bool| {
            site.is_users && lines.clone().any(|line| names(line.bare_function()))
        };
        if entry.cause == Cause::Checkpoint || is_named(names_checkpoint) {
            return Some(Self::Checkpoint);
        }
        let evaluates = entry.phase == Phase::Evaluation || is_named(names_evaluation);
        evaluates.then_some(Self::Evaluation)
    }
}

/// A step with half as much work again as the median one, and more than its batch explains. A process's
/// only step is one too, and then all of its time is extra.
#[derive(Clone, Default)]
pub struct LongStep {
    pub process: u32,
    pub number: u64,
    pub start_ns: u64,
    pub end_ns: u64,
    /// These two are without the time in which it had no work.
    pub busy_ns: u64,
    pub median_ns: u64,
    /// The extra time for which other programs had its CPU.
    pub starved_ns: u64,
    /// With the extra time of each.
    pub chores: Vec<(Chore, u64)>,
    /// Most of its extra time is a wait for other ranks.
    pub communicates: bool,
    /// Most of it is what a job does as it starts.
    pub warms_up: bool,
    /// What takes most of its extra time, such as `load (train.py:7) sleeps`, and where.
    pub doing: Option<(String, Option<Line>)>,
}

impl LongStep {
    /// With nothing known of what it did.
    pub fn of(step: &Step, median_ns: u64) -> Self {
        Self {
            process: step.process,
            number: step.number,
            start_ns: step.start_ns,
            end_ns: step.end_ns,
            busy_ns: step.ns(),
            median_ns,
            ..Self::default()
        }
    }

    pub fn extra_ns(&self) -> u64 {
        self.busy_ns.saturating_sub(self.median_ns)
    }
}

pub fn find(recording: &Recording) -> Result<Vec<LongStep>, Error> {
    let aggregates = Aggregates::of(recording, Pooling::OutliersApart, &mut |_, _, _| {})?;
    let mut found = Vec::new();
    for blocking in BlockingTime::all(&aggregates) {
        let (periods, has_steps) = (&blocking.stepper.periods, blocking.stepper.has_steps);
        let long =
            (periods.iter()).filter(|one| has_steps && (one.bucket > USUAL || periods.len() == 1));
        found.extend(long.map(|period| describe(&blocking, period)));
    }
    Ok(found)
}

fn describe(blocking: &BlockingTime<'_>, period: &Period) -> LongStep {
    let (stepper, sites) = (blocking.stepper, blocking.sites);
    let periods = |bucket: usize| stepper.buckets[bucket].periods.max(1) as f64;
    let has_usual = period.bucket != USUAL;
    let all = Group::of(&stepper.entries).only(|entry| entry.cause != Cause::NoWork);
    let own = all.only(|entry| entry.bucket == period.bucket);
    let usual = all.only(|entry| has_usual && entry.bucket == USUAL);
    let extra_ns = |keep: &dyn Fn(&Entry) -> bool| {
        (own.only(keep).ns / periods(period.bucket) - usual.only(keep).ns / periods(USUAL)) as u64
    };
    let has_most = |keep: &dyn Fn(&Entry) -> bool| 2 * extra_ns(keep) > extra_ns(&|_| true);

    let place = |entry: &Entry| match entry.starved {
        Some(_) => (entry.cause, ""),
        None if entry.cause.is_plain_work() => (Cause::Python, sites[entry.site].function()),
        None => (entry.cause, sites[entry.site].function()),
    };
    let parts = own.split(place).into_iter();
    let main = parts.max_by_key(|(key, _)| extra_ns(&|entry| place(entry) == *key));
    let doing = main.and_then(|(_, part)| {
        let cause = part.main(|entry| entry.cause)?;
        let hotspot = Hotspot::main(blocking, &part, cause);
        (cause != Cause::Unknown).then(|| (hotspot.sentence(), hotspot.site.line))
    });

    let begins_epoch = (own.entries.iter()).any(|entry| sites[entry.site].tags.contains(NEW_EPOCH));
    let chore = |entry: &Entry| {
        let is_first_batch = begins_epoch && entry.phase == Phase::Data;
        Chore::of(entry, &sites[entry.site]).or(is_first_batch.then_some(Chore::Epoch))
    };
    let chores = [Chore::Evaluation, Chore::Checkpoint, Chore::Epoch]
        .map(|kind| (kind, extra_ns(&|entry| chore(entry) == Some(kind))));
    let least_ns = extra_ns(&|_| true) / 10;

    // A loop that runs ahead of its GPU waits, now and then, for the work of its earlier steps.
    let gpu_ns = |bucket: usize| {
        let work = stepper.gpu.iter().filter(|(key, _)| key.0 == bucket);
        let ns = work.map(|(_, amount)| amount.ns).sum::<f64>();
        (ns / periods(bucket) / stepper.devices.len().max(1) as f64) as u64
    };
    let drains_ns = match has_usual && gpu_ns(USUAL) > stepper.median_ns {
        true => extra_ns(&|entry| matches!(entry.cause, Cause::Sync | Cause::LaunchQueue))
            .saturating_sub(gpu_ns(period.bucket).saturating_sub(gpu_ns(USUAL))),
        false => 0,
    };
    LongStep {
        process: stepper.process.map_or(0, |process| process.id),
        number: period.number,
        start_ns: period.start_ns,
        end_ns: period.end_ns,
        busy_ns: period.busy_ns().saturating_sub(drains_ns),
        median_ns: if has_usual { stepper.median_ns } else { 0 },
        starved_ns: extra_ns(&|entry| entry.starved == Some(Starved::OtherPrograms)),
        chores: Vec::from_iter(chores.into_iter().filter(|one| one.1 > least_ns)),
        communicates: has_most(&|entry| {
            let awaited = (entry.culprit).and_then(|one| stepper.capture.process_of(one.thread));
            entry.cause == Cause::Communication
                || entry.phase == Phase::Communication
                || awaited.is_some_and(|one| !one.only_woke && !stepper.processes.contains(&one.id))
        }),
        warms_up: has_most(&|entry| {
            matches!(entry.cause, Cause::Compile | Cause::Import | Cause::Jit)
        }),
        doing,
    }
}
