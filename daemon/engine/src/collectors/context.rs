//! What a session lends to each of its parts while that handles an event.

use profd_capture::Counter;
use profd_capture::model::{Event, Metric, Reading};

use crate::members::{Member, Members};
use crate::output::{Frames, Output};
use crate::plan::Plan;
use crate::processes::ProcessKey;
use crate::steps::{Assignment, StepAssigner};

pub(crate) struct Context<'a> {
    pub plan: &'a Plan,
    pub members: &'a mut Members,
    /// None until the session's clock starts.
    pub steps: Option<&'a StepAssigner>,
    pub output: &'a mut Output,
}

impl Context<'_> {
    /// Where what a process did at this time falls. None if it is not kept.
    pub fn assign(&self, key: ProcessKey, time_ns: u64) -> Option<Assignment> {
        let member = self
            .members
            .by_key
            .get(&key)
            .filter(|member| member.is_recorded)?;
        self.steps?.assign(&member.lineage, time_ns)
    }

    /// The id in the capture of a member, which this declares.
    pub fn declare(&mut self, key: ProcessKey) -> Option<u32> {
        let member: &mut Member = self.members.by_key.get_mut(&key)?;
        member.declare(self.output);
        Some(member.id())
    }

    /// Writes a measurement of a member.
    pub fn write_reading(
        &mut self,
        key: ProcessKey,
        (time_ns, assignment): (u64, &Assignment),
        metric: Metric,
        value: u64,
    ) {
        let Some(process) = self.declare(key) else {
            return;
        };
        let build = move |place| {
            Event::Reading(Reading {
                process,
                time_ns,
                metric,
                value,
                place,
            })
        };
        if (self.output.event(assignment.clone(), Frames::None, build)).is_err() {
            self.output.count_backlogged(Counter::CallsLost, 1);
        }
    }

    /// When the active window that is open began.
    pub fn window_start(&self) -> Option<u64> {
        self.steps?.window_start()
    }
}
