//! What each of a recording's long steps did with its extra time, for a trigger to judge.

use profd_frameworks::cause::{Cause, Phase};
use profd_frameworks::labels::{names_checkpoint, names_evaluation};

use crate::aggregates::{Aggregates, Entry, Group, Pooling, Starved};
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

/// A step with half as much work again as the median one, and more than its batch explains.
pub struct LongStep {
    pub process: u32,
    pub number: u64,
    pub start_ns: u64,
    pub end_ns: u64,
    /// These two are without the time in which it had no work.
    pub busy_ns: u64,
    pub median_ns: u64,
    /// The extra time for which other programs had its CPU.
    pub starved_ns: f64,
    /// With the extra time of each.
    pub chores: Vec<(Chore, f64)>,
    /// Most of its extra time is a wait for other ranks.
    pub communicates: bool,
    /// What takes most of its extra time, such as `load (train.py:7) sleeps`, and where.
    pub doing: Option<(String, Option<Line>)>,
}

impl LongStep {
    pub fn extra_ns(&self) -> f64 {
        self.busy_ns.saturating_sub(self.median_ns) as f64
    }
}

pub fn find(recording: &Recording) -> Result<Vec<LongStep>, Error> {
    let aggregates = Aggregates::of(recording, Pooling::OutliersApart, &mut |_, _, _| {})?;
    let mut found = Vec::new();
    for blocking in BlockingTime::all(&aggregates) {
        let (stepper, sites) = (blocking.stepper, blocking.sites);
        let all = Group::of(&stepper.entries).only(|entry| entry.cause != Cause::NoWork);
        let usual = all.only(|entry| entry.bucket == USUAL);
        let periods = |bucket: usize| stepper.buckets[bucket].periods.max(1) as f64;
        for period in stepper.periods.iter().filter(|one| one.bucket > USUAL) {
            let own = all.only(|entry| entry.bucket == period.bucket);
            let extra_ns = |keep: &dyn Fn(&Entry) -> bool| {
                own.only(keep).ns / periods(period.bucket) - usual.only(keep).ns / periods(USUAL)
            };
            let place = |entry: &Entry| match entry.starved {
                Some(_) => (entry.cause, ""),
                None if entry.cause.is_plain_work() => {
                    (Cause::Python, sites[entry.site].function())
                }
                None => (entry.cause, sites[entry.site].function()),
            };
            let parts = (own.split(place).into_iter())
                .map(|(key, part)| (extra_ns(&|entry| place(entry) == key), part));
            let main = parts.max_by(|a, b| a.0.total_cmp(&b.0));
            let doing = main.and_then(|(_, part)| {
                let cause = part.main(|entry| entry.cause)?;
                let hotspot = Hotspot::main(&blocking, &part, cause);
                (cause != Cause::Unknown).then(|| (hotspot.sentence(), hotspot.site.line))
            });
            let chores = [Chore::Evaluation, Chore::Checkpoint].map(|chore| {
                let is_its = |entry: &Entry| Chore::of(entry, &sites[entry.site]) == Some(chore);
                (chore, extra_ns(&is_its))
            });
            let all_extra_ns = extra_ns(&|_| true);
            let communicates = |entry: &Entry| {
                let awaited =
                    (entry.culprit).and_then(|one| stepper.capture.process_of(one.thread));
                entry.cause == Cause::Communication
                    || entry.phase == Phase::Communication
                    || awaited
                        .is_some_and(|one| !one.only_woke && !stepper.processes.contains(&one.id))
            };
            found.push(LongStep {
                process: stepper.process.map_or(0, |process| process.id),
                number: period.number,
                start_ns: period.start_ns,
                end_ns: period.end_ns,
                busy_ns: period.busy_ns(),
                median_ns: stepper.median_ns,
                starved_ns: extra_ns(&|entry| entry.starved == Some(Starved::OtherPrograms)),
                chores: Vec::from_iter(
                    chores.into_iter().filter(|one| one.1 > all_extra_ns / 10.0),
                ),
                communicates: extra_ns(&communicates) > all_extra_ns / 2.0,
                doing,
            });
        }
    }
    Ok(found)
}
