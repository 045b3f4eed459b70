//! Decides which of a session's events are kept, and in which step they fall. Nothing else does.
//!
//! A process that fires the marker follows its own [`Stepper`], and its descendants follow it.
//! Any other process is kept while anything in the session is.

mod position;
mod schedule_status;
mod stepper;
#[cfg(test)]
mod tests;
mod timeline;

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use profd_capture::model::{StepId, StepPosition};
use profd_capture::proto::{Step, Window, record::Kind};

pub(crate) use self::position::{Assignment, Lineage, PendingPosition};
use self::stepper::Stepper;
use self::timeline::Timeline;
use crate::SECOND;
use crate::steps::schedule::{Position, Schedule};

/// Where the count of steps starts.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Numbering {
    /// Step 0 is under way when a process starts, and the first marker ends it.
    ProcessStart,
    /// Step 0 begins at the first marker.
    FirstBoundary,
    /// As `FirstBoundary`, but the recording may have begun between two ranks' boundaries.
    MidRun,
    /// As `FirstBoundary`, but each step has an end of its own, and nothing outside a step is kept.
    Ranges,
}

pub(crate) struct StepAssigner {
    counts_steps: bool,
    numbering: Numbering,
    /// Where a process stands that has not fired the marker yet.
    newcomer: Position,
    steppers: BTreeMap<u32, Stepper>,
    /// A window is a stretch of time in which some process is in its active phase, and the session
    /// is not paused.
    windows: Timeline,
    pub next_deadline_ns: u64,
    /// A boundary may yet turn out to lie at this time or later, so the schedule goes no further.
    /// `u64::MAX` if none is pending.
    pub pending_from_ns: u64,
    is_finished: bool,
    /// None until the session is first paused.
    is_paused: Option<bool>,
    pub last_boundary_ns: Option<u64>,
    /// Steps and windows that have ended, for the capture.
    pub records: Vec<Kind>,
}

impl StepAssigner {
    pub fn new(schedule: Schedule, numbering: Numbering, start_ns: u64) -> Self {
        let mut newcomer = Position::start(schedule, start_ns);
        if numbering == Numbering::ProcessStart {
            newcomer.boundary(start_ns);
        }
        let mut assigner = Self {
            counts_steps: schedule.counts_steps(),
            numbering,
            newcomer,
            steppers: BTreeMap::new(),
            windows: Timeline::default(),
            next_deadline_ns: 0,
            pending_from_ns: u64::MAX,
            is_finished: false,
            is_paused: None,
            last_boundary_ns: None,
            records: Vec::new(),
        };
        assigner.changed(start_ns);
        assigner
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
            let position = self.newcomer.clone();
            let mut stepper = Stepper::new(process.clone(), position, time_ns, step_zero_ns);
            if let Some(is_paused) = self.is_paused {
                stepper.set_paused(is_paused, time_ns);
            }
            stepper
        });
        let ended = stepper.boundary(process, time_ns);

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

    /// With [`Numbering::Ranges`], a process's step has ended.
    pub fn end_step(&mut self, id: u32, time_ns: u64) {
        if let Some(stepper) = (self.steppers.get_mut(&id)).filter(|one| !one.is_between_steps) {
            self.records
                .extend(stepper.end_step(time_ns).map(Kind::Step));
            self.changed(time_ns);
        }
    }

    /// Ends the phases whose time is up.
    pub fn advance(&mut self, now_ns: u64) {
        while self.next_deadline_ns <= now_ns.min(self.pending_from_ns) {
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

    /// The schedule goes on during a pause, but keeps nothing.
    pub fn set_paused(&mut self, is_paused: bool, time_ns: u64) {
        self.is_paused = Some(is_paused);
        for stepper in self.steppers.values_mut().filter(|one| one.is_live()) {
            stepper.set_paused(is_paused, time_ns);
        }
        self.changed(time_ns);
    }

    /// Keeps nothing from now on. Unfinished steps get no record, as their lengths mean nothing.
    pub fn finish(&mut self, time_ns: u64) {
        self.is_finished = true;
        for stepper in self.steppers.values_mut() {
            stepper.end(time_ns);
        }
        self.changed(time_ns);
    }

    /// The position of the session as a whole. It has one until something steps, or throughout if
    /// the schedule counts only time.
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

        let live = self.steppers.values().filter(|stepper| stepper.is_live());
        let session = (self.session_position()).filter(|_| self.numbering != Numbering::Ranges);
        let cycle = (live.filter_map(Stepper::active_cycle))
            .chain(session.and_then(Position::active_cycle))
            .max();
        let cycle = cycle.filter(|_| self.is_paused != Some(true));
        let open = self.windows.open();
        if open.map(|(_, place)| place.cycle) != cycle {
            self.records.extend(open.map(|(start_ns, place)| {
                Kind::Window(Window {
                    cycle: place.cycle,
                    start_ns,
                    end_ns: time_ns,
                })
            }));
            self.windows.set(
                time_ns,
                cycle.map(|cycle| StepPosition { cycle, step: None }),
            );
        }
    }

    /// The nearest of a process and its ancestors that fires the marker.
    fn leader(&self, ids: &[u32]) -> Option<&Stepper> {
        ids.iter().find_map(|id| self.steppers.get(id))
    }

    pub fn is_led(&self, process: &Lineage) -> bool {
        self.leader(&process.ids).is_some()
    }

    /// Where an event of this process at this time falls. None if it is not kept.
    pub fn assign(&self, process: &Lineage, time_ns: u64) -> Option<Assignment> {
        let instant = time_ns..time_ns.saturating_add(1);
        Some(self.split(process, instant).last()?.1)
    }

    /// As [`Self::assign`], and faster for many times in a row that lie in one step.
    pub fn assign_many(&self, process: &Lineage) -> impl FnMut(u64) -> Option<Assignment> {
        let mut latest: Option<(Range<u64>, StepPosition)> = None;
        move |time_ns| {
            let holds = |(piece, _): &(Range<u64>, StepPosition)| piece.contains(&time_ns);
            if !latest.as_ref().is_some_and(holds) {
                latest = self
                    .pieces(&process.ids, time_ns..self.pending_from_ns)
                    .next()
                    .filter(holds);
            }
            let known = latest.as_ref().map(|(_, place)| Assignment::Final(*place));
            known.or_else(|| self.assign(process, time_ns))
        }
    }

    /// The parts of `span` that are kept or may be, none crossing a boundary.
    pub fn split(
        &self,
        process: &Lineage,
        span: Range<u64>,
    ) -> impl Iterator<Item = (Range<u64>, Assignment)> {
        let rest = span.start.max(self.pending_from_ns)..span.end;
        let pending = (!rest.is_empty()).then(|| {
            let (ids, span) = (Arc::clone(&process.ids), rest.clone());
            (rest, Assignment::Pending(PendingPosition { ids, span }))
        });
        let decided = self.pieces(&process.ids, span.start..span.end.min(self.pending_from_ns));
        decided
            .map(|(piece, place)| (piece, Assignment::Final(place)))
            .chain(pending)
    }

    /// For a span that is not cut at boundaries. Returns the range from its first kept moment to its
    /// last, and the step in which that range begins.
    pub fn assign_whole(
        &self,
        process: &Lineage,
        span: Range<u64>,
    ) -> Option<(Range<u64>, Assignment)> {
        let mut pieces = self.split(process, span);
        let (first, assignment) = pieces.next()?;
        let end_ns = pieces.last().map_or(first.end, |(last, _)| last.end);
        Some((first.start..end_ns, assignment))
    }

    /// Whether all boundaries before the end of the pending span are known now.
    pub fn has_decided(&self, pending: &PendingPosition) -> bool {
        pending.span.end <= self.pending_from_ns
    }

    /// What is kept of a span that was pending, once [`Self::has_decided`] holds.
    pub fn resolve(
        &self,
        pending: &PendingPosition,
    ) -> impl Iterator<Item = (Range<u64>, StepPosition)> {
        self.pieces(&pending.ids, pending.span.clone())
    }

    /// The kept parts of a span in which no boundary is pending.
    fn pieces(
        &self,
        ids: &[u32],
        range: Range<u64>,
    ) -> impl Iterator<Item = (Range<u64>, StepPosition)> {
        let leader = self.leader(ids);
        let led = leader.map_or(u64::MAX..u64::MAX, |leader| leader.life.clone());
        // It may yet turn out to be in its step 0. If it never steps, the label has no effect.
        let step_zero = (self.numbering == Numbering::ProcessStart).then(|| StepId {
            process: leader.map_or(ids[0], |leader| leader.lineage.ids[0]),
            number: 0,
        });
        // With its step 0 not kept, a window that is open is some other process's.
        let keeps_early =
            leader.is_none() || !self.counts_steps || self.newcomer.active_cycle().is_some();
        let early = self.windows.pieces(range.start..range.end.min(led.start));
        let early = early
            .filter(move |_| keeps_early)
            .map(move |(piece, place)| {
                (
                    piece,
                    StepPosition {
                        step: step_zero,
                        ..place
                    },
                )
            });
        let late = self.windows.pieces(range.start.max(led.end)..range.end);
        let during = leader.map(|leader| leader.timeline.pieces(range));
        early.chain(during.into_iter().flatten()).chain(late)
    }

    /// When the window that is open began.
    pub fn window_start(&self) -> Option<u64> {
        self.windows.open().map(|(start_ns, _)| start_ns)
    }
}
