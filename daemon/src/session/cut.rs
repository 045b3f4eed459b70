//! Decides which of a session's events are kept, and in which step they fall.
//!
//! A process that fires the marker follows its own [`Stepper`], and its descendants follow it.
//! Any other process is kept while anything in the session is.

use std::collections::BTreeMap;
use std::ops::Range;

use profd_trace::model::{Place, StepId};
use profd_trace::proto::{Step, Window, record::Kind};

use super::stepper::Stepper;
use super::timeline::Timeline;
use crate::SECOND;
use crate::schedule::{Phase, Position, Schedule};

/// A process, as far as the schedule is concerned.
#[derive(Clone, Debug, Default)]
pub(super) struct Lineage {
    /// Its own id in the capture, and then its ancestors'.
    pub ids: Vec<u32>,
    pub rank: Option<u32>,
    pub started_ns: u64,
}

/// Where the count of steps starts.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Numbering {
    /// Step 0 is under way when a process starts, and the first marker ends it.
    ProcessStart,
    FirstBoundary,
    /// The same, but the recording may have begun between two ranks' boundaries.
    MidRun,
}

pub(super) struct Cut {
    counts_steps: bool,
    numbering: Numbering,
    /// Where a process stands that has not fired the marker yet.
    newcomer: Position,
    steppers: BTreeMap<u32, Stepper>,
    windows: Timeline,
    next_deadline_ns: u64,
    is_finished: bool,
    pub last_boundary_ns: Option<u64>,
    /// Steps and windows that have ended, for the capture.
    pub records: Vec<Kind>,
}

impl Cut {
    pub fn new(schedule: Schedule, numbering: Numbering, start_ns: u64) -> Self {
        let mut newcomer = Position::start(schedule, start_ns);
        if numbering == Numbering::ProcessStart {
            newcomer.boundary(start_ns);
        }
        let mut cut = Self {
            counts_steps: schedule.counts_steps(),
            numbering,
            newcomer,
            steppers: BTreeMap::new(),
            windows: Timeline::default(),
            next_deadline_ns: 0,
            is_finished: false,
            last_boundary_ns: None,
            records: Vec::new(),
        };
        cut.changed(start_ns);
        cut
    }

    pub fn boundary(&mut self, process: &Lineage, time_ns: u64) {
        let step_zero_ns =
            (self.numbering == Numbering::ProcessStart).then_some(process.started_ns);
        let ranked = self
            .steppers
            .values()
            .filter(|stepper| stepper.lineage.rank.is_some());
        let first_rank_ns = ranked.map(|stepper| stepper.life.start).min();
        let id = process.ids[0];
        let stepper = self.steppers.entry(id).or_insert_with(|| {
            Stepper::new(
                process.clone(),
                self.newcomer.clone(),
                time_ns,
                step_zero_ns,
            )
        });
        let ended = stepper.boundary(time_ns);

        // A rank that first fired about a step after another had just missed a boundary.
        if self.numbering == Numbering::MidRun
            && stepper.has_one_measured_step()
            && (ended.is_none() && stepper.position.active_cycle().is_none())
            && let Some(first_rank_ns) = first_rank_ns.filter(|_| stepper.lineage.rank.is_some())
        {
            let (step_ns, lag_ns) = (
                time_ns - stepper.life.start,
                stepper.life.start - first_rank_ns,
            );
            if (step_ns / 2..step_ns + step_ns / 2).contains(&lag_ns) {
                stepper.begin_step(time_ns);
            }
        }
        self.records.extend(ended.map(Kind::Step));
        self.last_boundary_ns = Some(time_ns);
        self.changed(time_ns);
    }

    /// Ends the phases whose time is up.
    pub fn advance(&mut self, now_ns: u64) {
        while self.next_deadline_ns <= now_ns {
            let time_ns = self.next_deadline_ns;
            self.newcomer.expire(time_ns);
            self.steppers
                .values_mut()
                .for_each(|stepper| stepper.expire(time_ns));
            self.changed(time_ns);
        }
    }

    /// A process has gone. Returns the unfinished step that it was keeping.
    pub fn leave(&mut self, id: u32, time_ns: u64) -> Option<Step> {
        const REMEMBERED_NS: u64 = 60 * SECOND;
        let cut_short = self.steppers.get_mut(&id)?.end(time_ns);
        self.steppers
            .retain(|_, stepper| stepper.life.end.saturating_add(REMEMBERED_NS) > time_ns);
        self.changed(time_ns);
        cut_short
    }

    /// Keeps nothing from now on. Unfinished steps get no record, as their lengths mean nothing.
    pub fn finish(&mut self, time_ns: u64) {
        self.is_finished = true;
        for stepper in self.steppers.values_mut() {
            stepper.end(time_ns);
        }
        self.changed(time_ns);
    }

    /// Until something steps, or if the schedule counts only time, it speaks for the session.
    fn session_position(&self) -> Option<&Position> {
        let applies = !self.is_finished && (!self.counts_steps || self.last_boundary_ns.is_none());
        applies.then_some(&self.newcomer)
    }

    fn positions(&self) -> impl Iterator<Item = &Position> {
        let live = self.steppers.values().filter(|stepper| stepper.is_live());
        live.map(|stepper| &stepper.position)
            .chain(self.session_position())
    }

    fn changed(&mut self, time_ns: u64) {
        let newcomer = (!self.is_finished).then_some(&self.newcomer);
        let deadlines = self
            .positions()
            .chain(newcomer)
            .filter_map(Position::deadline);
        self.next_deadline_ns = deadlines.min().unwrap_or(u64::MAX);

        let cycle = self.positions().filter_map(Position::active_cycle).max();
        let open = self.windows.open();
        if open.map(|(_, place)| place.cycle) != cycle {
            self.records.extend(open.map(|(start_ns, place)| {
                Kind::Window(Window {
                    cycle: place.cycle,
                    start_ns,
                    end_ns: time_ns,
                })
            }));
            self.windows
                .set(time_ns, cycle.map(|cycle| Place { cycle, step: None }));
        }
    }

    fn leader(&self, process: &Lineage) -> Option<&Stepper> {
        process.ids.iter().find_map(|id| self.steppers.get(id))
    }

    pub fn is_led(&self, process: &Lineage) -> bool {
        self.leader(process).is_some()
    }

    /// The parts of `range` that are kept for this process, none crossing a boundary.
    pub fn pieces(&self, process: &Lineage, range: Range<u64>) -> Vec<(Range<u64>, Place)> {
        let leader = self.leader(process);
        let led = leader.map_or(u64::MAX..u64::MAX, |leader| leader.life.clone());
        // It may yet turn out to be in its step 0. If it never steps, the label has no effect.
        let step_zero = (self.numbering == Numbering::ProcessStart).then(|| StepId {
            process: leader.map_or(process, |leader| &leader.lineage).ids[0],
            number: 0,
        });
        // With its step 0 not kept, a window that is open is some other process's.
        let keeps_early =
            leader.is_none() || !self.counts_steps || self.newcomer.active_cycle().is_some();
        let early = self.windows.pieces(range.start..range.end.min(led.start));
        let early = early.filter(|_| keeps_early).map(|(piece, place)| {
            (
                piece,
                Place {
                    step: step_zero,
                    ..place
                },
            )
        });
        let during = leader
            .into_iter()
            .flat_map(|leader| leader.timeline.pieces(range.clone()));
        let late = self.windows.pieces(range.start.max(led.end)..range.end);
        early.chain(during).chain(late).collect()
    }

    pub fn place(&self, process: &Lineage, time_ns: u64) -> Option<Place> {
        let instant = time_ns..time_ns.saturating_add(1);
        self.pieces(process, instant).pop().map(|(_, place)| place)
    }

    /// When the window that is open began.
    pub fn window_start(&self) -> Option<u64> {
        self.windows.open().map(|(start_ns, _)| start_ns)
    }

    pub fn wants_collectors(&self, now_ns: u64, lead_ns: u64) -> bool {
        let unmeasured = |position: &Position| position.wants_collectors(now_ns, lead_ns, lead_ns);
        self.session_position().is_some_and(unmeasured)
            || self
                .steppers
                .values()
                .any(|stepper| stepper.wants_collectors(now_ns, lead_ns))
    }

    /// Whether the schedule is over for all that have stepped.
    pub fn is_done(&self) -> bool {
        match self.session_position() {
            Some(position) => position.phase == Phase::Done,
            None => self.steppers.values().all(Stepper::is_finished),
        }
    }

    pub fn was_completed(&self) -> bool {
        let positions = self.steppers.values().map(|stepper| &stepper.position);
        positions
            .chain([&self.newcomer])
            .any(|position| position.phase == Phase::Done)
    }

    pub fn needs_boundaries(&self) -> bool {
        self.positions().any(Position::needs_boundaries)
    }

    /// Since when the process that has been silent longest has owed a boundary, and its id.
    pub fn longest_silence(&self) -> Option<(u64, Option<u32>)> {
        let owing = self
            .steppers
            .values()
            .filter(|stepper| stepper.is_live() && stepper.position.needs_boundaries());
        let silences = owing.map(|stepper| {
            let step_ns = stepper.step.map_or(0, |(_, start_ns)| start_ns);
            (
                step_ns.max(stepper.position.entered_ns),
                Some(stepper.lineage.ids[0]),
            )
        });
        let unstarted = self
            .session_position()
            .filter(|position| position.needs_boundaries());
        silences
            .chain(unstarted.map(|position| (position.entered_ns, None)))
            .min()
    }

    /// When the last process that has stepped finished its schedule, or left.
    pub fn done_since(&self) -> Option<u64> {
        let ends = self
            .steppers
            .values()
            .map(|stepper| match stepper.position.phase {
                Phase::Done => stepper.position.entered_ns,
                _ => stepper.life.end,
            });
        ends.max().filter(|_| self.is_done())
    }

    pub fn has_had_window(&self) -> bool {
        self.windows.pieces(0..u64::MAX).next().is_some()
    }

    pub fn has_stepper_under(&self, id: u32) -> bool {
        self.steppers
            .values()
            .any(|stepper| stepper.lineage.ids.contains(&id))
    }

    pub fn has_rank(&self, rank: u32) -> bool {
        self.steppers
            .values()
            .any(|stepper| stepper.lineage.rank == Some(rank))
    }

    /// The position of the process that is furthest behind, and its step.
    pub fn progress(&self) -> (&Position, Option<u64>) {
        let number = |stepper: &Stepper| stepper.step.map(|(number, _)| number);
        let steppers = self.steppers.values();
        let step_zero =
            (self.numbering == Numbering::ProcessStart && self.counts_steps).then_some(0);
        steppers
            .min_by_key(|stepper| (stepper.is_finished(), number(stepper)))
            .map_or((&self.newcomer, step_zero), |stepper| {
                (&stepper.position, number(stepper))
            })
    }

    /// Two ranks whose first kept steps are not the same iteration.
    pub fn rank_mismatch(&self) -> Option<[(u32, Step); 2]> {
        let mut firsts = self
            .steppers
            .values()
            .filter_map(|s| s.lineage.rank.zip(s.first_kept));
        let (rank, step) = firsts.next().filter(|_| self.counts_steps)?;
        let other = firsts.find(|(other_rank, other)| {
            let shared = step
                .end_ns
                .min(other.end_ns)
                .saturating_sub(step.start_ns.max(other.start_ns));
            let shorter = (step.end_ns - step.start_ns).min(other.end_ns - other.start_ns);
            *other_rank != rank && (other.number != step.number || shared < shorter / 2)
        })?;
        Some([(rank, step), other])
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::schedule::Amount::Steps;

    fn cut(wait: u64, active: u64, numbering: Numbering) -> Cut {
        let (wait, active) = (Steps(wait), Steps(active));
        Cut::new(
            Schedule {
                wait,
                active,
                ..Schedule::KEEP_ALL
            },
            numbering,
            0,
        )
    }

    fn process(ids: &[u32], rank: Option<u32>) -> Lineage {
        Lineage {
            ids: ids.into(),
            rank,
            started_ns: 0,
        }
    }

    fn steps(cut: &Cut) -> Vec<(u32, u64, u64, u64)> {
        let steps = cut.records.iter().filter_map(|record| match record {
            Kind::Step(step) => Some((step.process, step.number, step.start_ns, step.end_ns)),
            _ => None,
        });
        steps.collect()
    }

    #[test]
    fn a_workers_long_wait_is_cut_at_its_trainers_boundaries() {
        let mut cut = cut(1, 2, Numbering::FirstBoundary);
        for time_ns in [100, 200, 300, 400, 500] {
            cut.boundary(&process(&[1], None), time_ns);
        }
        let pieces = cut.pieces(&process(&[2, 1], None), 0..1000);
        let found: Vec<_> = pieces
            .into_iter()
            .map(|(at, place)| (at, place.step.unwrap().number))
            .collect();
        assert_eq!(found, [(200..300, 1), (300..400, 2)]);
        assert_eq!(steps(&cut), [(1, 1, 200, 300), (1, 2, 300, 400)]);
        assert!(cut.is_done());
    }

    #[test]
    fn step_zero_can_start_with_the_process() {
        let mut cut = cut(0, 2, Numbering::ProcessStart);
        let trainer = process(&[1], None);
        assert_eq!(
            cut.place(&trainer, 50).unwrap().step,
            Some(StepId {
                process: 1,
                number: 0
            })
        );
        cut.boundary(&trainer, 100);
        cut.boundary(&trainer, 130);
        assert_eq!(steps(&cut), [(1, 0, 0, 100), (1, 1, 100, 130)]);
        assert_eq!(cut.place(&trainer, 130), None);
    }

    /// Rank 1 fires 2 ns before rank 0, so a recording that starts at 99 misses its boundary.
    fn staggered_ranks(wait: u64) -> Cut {
        let mut cut = cut(wait, 1, Numbering::MidRun);
        let ranks = [process(&[10], Some(0)), process(&[11], Some(1))];
        cut.boundary(&ranks[0], 100);
        for time_ns in (200..900).step_by(100) {
            cut.boundary(&ranks[1], time_ns - 2);
            cut.boundary(&ranks[0], time_ns);
        }
        cut
    }

    #[test]
    fn ranks_keep_the_same_iteration_or_the_mismatch_is_found() {
        let aligned = staggered_ranks(3);
        assert_eq!(steps(&aligned), [(11, 3, 398, 498), (10, 3, 400, 500)]);
        assert!(aligned.rank_mismatch().is_none());
        assert!(staggered_ranks(0).rank_mismatch().is_some());
    }
}
