//! One process that fires the marker, with its own count and its own way through the schedule.

use std::ops::Range;

use profd_capture::model::{StepId, StepPosition};
use profd_capture::proto::Step;

use super::Lineage;
use super::timeline::Timeline;
use crate::steps::schedule::{Phase, Position};

pub(super) struct Stepper {
    pub lineage: Lineage,
    pub position: Position,
    pub timeline: Timeline,
    /// From its first boundary until it leaves the session.
    pub life: Range<u64>,
    /// The step it is in, and when that began.
    pub step: Option<(u64, u64)>,
    /// The program in which that step began.
    program: u32,
    /// The cycle in which all of that step so far has been kept.
    kept_in: Option<u32>,
    /// Of the steps from one seen boundary to the next: how many, and the shortest.
    measured: (u64, u64),
    pub first_kept: Option<Step>,
    is_paused: bool,
    /// Its last step has ended, and the next has not begun.
    pub is_between_steps: bool,
}

impl Stepper {
    /// `step_zero_ns` is when step 0 began, if it is already under way.
    pub fn new(
        lineage: Lineage,
        position: Position,
        now_ns: u64,
        step_zero_ns: Option<u64>,
    ) -> Self {
        Self {
            program: lineage.ids[0],
            lineage,
            timeline: Timeline::default(),
            life: now_ns..u64::MAX,
            step: step_zero_ns.map(|start_ns| (0, start_ns)),
            kept_in: position
                .active_cycle()
                .filter(|_| position.since_ns <= step_zero_ns),
            position,
            measured: (0, u64::MAX),
            first_kept: None,
            is_paused: false,
            is_between_steps: false,
        }
    }

    /// Returns the step that has ended, if it was kept.
    pub fn boundary(&mut self, process: &Lineage, time_ns: u64) -> Option<Step> {
        let ended = self.kept_step(time_ns, false);
        (self.program, self.lineage.rank) = (process.program, process.rank);
        if let Some((_, start_ns)) = self.step.filter(|_| time_ns > self.life.start) {
            self.measured = (self.measured.0 + 1, self.measured.1.min(time_ns - start_ns));
        }
        self.begin_step(time_ns);
        self.first_kept = self.first_kept.or(ended);
        ended
    }

    /// Begins the next step. This also counts a step whose boundary was missed.
    pub fn begin_step(&mut self, time_ns: u64) {
        self.step = Some((self.step.map_or(0, |(number, _)| number + 1), time_ns));
        // If the last step has ended already, the schedule has counted that.
        if !std::mem::take(&mut self.is_between_steps) || self.position.since_ns.is_none() {
            self.position.boundary(time_ns);
        }
        self.kept_in = self.active_cycle();
        self.mark(time_ns);
    }

    /// Ends the step without beginning the next. Returns it if it was kept.
    pub fn end_step(&mut self, time_ns: u64) -> Option<Step> {
        let ended = self.kept_step(time_ns, false);
        self.first_kept = self.first_kept.or(ended);
        self.position.boundary(time_ns);
        (self.is_between_steps, self.kept_in) = (true, None);
        self.mark(time_ns);
        ended
    }

    /// Either way, the step that it is in is not whole.
    pub fn set_paused(&mut self, is_paused: bool, time_ns: u64) {
        (self.is_paused, self.kept_in) = (is_paused, None);
        self.mark(time_ns);
    }

    pub fn active_cycle(&self) -> Option<u32> {
        self.position
            .active_cycle()
            .filter(|_| !self.is_paused && !self.is_between_steps)
    }

    pub fn expire(&mut self, time_ns: u64) {
        if self.is_live() && self.position.expire(time_ns) {
            self.kept_in = None;
            self.mark(time_ns);
        }
    }

    /// Returns what there is of the step that it was in, if that was being kept.
    pub fn end(&mut self, time_ns: u64) -> Option<Step> {
        let cut_short = self.kept_step(time_ns, true);
        self.life.end = self.life.end.min(time_ns);
        self.kept_in = None;
        self.timeline.set(time_ns, None);
        cut_short
    }

    pub fn is_live(&self) -> bool {
        self.life.end == u64::MAX
    }

    pub fn is_finished(&self) -> bool {
        !self.is_live() || self.position.phase == Phase::Done
    }

    pub fn has_one_measured_step(&self) -> bool {
        self.measured.0 == 1
    }

    pub fn wants_collectors(&self, now_ns: u64, lead_ns: u64) -> bool {
        let (count, shortest_ns) = self.measured;
        // A job's first steps are often far slower than the rest.
        let step_ns = if count < 2 {
            shortest_ns.min(lead_ns)
        } else {
            shortest_ns
        };
        self.is_live() && self.position.wants_collectors(now_ns, step_ns, lead_ns)
    }

    fn kept_step(&self, end_ns: u64, partial: bool) -> Option<Step> {
        let (number, start_ns) = self.step?;
        Some(Step {
            process: self.program,
            number,
            cycle: self.kept_in?,
            start_ns,
            end_ns,
            partial,
        })
    }

    fn mark(&mut self, time_ns: u64) {
        let process = self.program;
        let step = self.step.map(|(number, _)| StepId { process, number });
        let place = self
            .active_cycle()
            .map(|cycle| StepPosition { cycle, step });
        self.timeline.set(time_ns, place);
    }
}
