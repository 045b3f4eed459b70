//! When a session ends, and why.

use super::markers::Markers;
use super::pending_boundaries::PendingBoundaries;
use crate::SECOND;
use crate::members::{Member, Members};
use crate::output::Output;
use crate::plan::Plan;
use crate::processes::ProcessKey;
use crate::steps::StepAssigner;

/// How long after the others' schedules a launched worker may still begin its own.
const GRACE_NS: u64 = 2 * SECOND;

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Reason {
    ScheduleDone,
    Duration,
    TargetExited,
    Stopped,
    /// A server's clients have gone quiet.
    TrafficStopped,
    /// As many triggers have fired as were asked for.
    TriggersDone,
    /// CUPTI has quit, or has been left to the job's own profiler.
    GpuTracingLost,
    /// With the process that was waited for.
    StepTimeout(String),
    Error(String),
}

impl Reason {
    pub(super) fn name(&self) -> &'static str {
        match self {
            Self::ScheduleDone => "schedule_done",
            Self::Duration => "duration",
            Self::TargetExited => "target_exited",
            Self::Stopped => "stopped",
            Self::TrafficStopped => "traffic_stopped",
            Self::TriggersDone => "triggers_done",
            Self::GpuTracingLost => "gpu_tracing_lost",
            Self::StepTimeout(_) => "step_timeout",
            Self::Error(_) => "error",
        }
    }

    /// For a sentence about a session that ended before its schedule did.
    pub(super) fn early_end(&self) -> &'static str {
        match self {
            Self::Duration => "--duration ran out",
            Self::TargetExited => "the target exited",
            Self::TrafficStopped => "the traffic stopped",
            Self::GpuTracingLost => "GPU tracing stopped",
            _ => "the recording was stopped",
        }
    }
}

pub(super) struct Ending {
    pub time_ns: u64,
    pub reason: Reason,
    /// Where in the schedule it came, such as "step 3 (wait)".
    pub position: String,
    pub had_window: bool,
}

impl Ending {
    /// Takes note of where the schedule stands, and tells the user if it was cut short.
    pub fn new(
        plan: &Plan,
        steps: &StepAssigner,
        output: &mut Output,
        time_ns: u64,
        reason: Reason,
    ) -> Self {
        let position = match steps.progress() {
            (position, Some(step)) => format!("step {step} ({})", position.phase.name()),
            (position, None) => format!("the {} phase", position.phase.name()),
        };
        let had_window = steps.has_had_window_before(time_ns);
        if matches!(
            reason,
            Reason::Duration | Reason::TargetExited | Reason::Stopped | Reason::TrafficStopped
        ) && (steps.needs_boundaries() || !steps.was_completed())
            && had_window
            && steps.last_boundary_ns.is_some()
            && plan.schedule.has_end()
        {
            output.note("schedule_cut_short", || {
                format!(
                    "{} in {position}, before the schedule was over",
                    reason.early_end()
                )
            });
        }
        Self {
            time_ns,
            reason,
            position,
            had_window,
        }
    }
}

/// A boundary has been owed for longer than `--step-timeout`.
pub(super) enum Overdue {
    /// It may be among the pending ones, which should be decided now.
    Pending,
    /// With the title of the process that owes it.
    From(String),
}

/// All that decides whether a session that has started is over.
pub(super) struct Completion<'a> {
    pub plan: &'a Plan,
    pub members: &'a Members,
    pub steps: &'a StepAssigner,
    pub pending: &'a PendingBoundaries,
    pub markers: &'a Markers,
}

impl Completion<'_> {
    /// None while the schedule goes on for some process, or has yet to begin for one.
    pub fn reason(&self, time_ns: u64) -> Option<Reason> {
        let is_over = self.steps.is_done()
            && (!self.plan.schedule.counts_steps()
                || self.yet_to_step().is_none() && !self.awaits_other_workers(time_ns));
        is_over.then(|| match self.steps.was_completed() {
            true => Reason::ScheduleDone,
            false => Reason::TargetExited,
        })
    }

    pub fn overdue(&self, now_ns: u64) -> Option<Overdue> {
        // Nothing can be said of a Python marker until it has been looked for.
        if !self.markers.is_ready && self.markers.python.is_some() {
            return None;
        }
        let is_overdue =
            |since_ns: u64| now_ns.saturating_sub(since_ns) > self.plan.step_timeout_ns;
        // A launched job may load and compile for long before its first step.
        let silence = (self.steps.longest_silence()).filter(|(since_ns, id)| {
            is_overdue(*since_ns) && (id.is_some() || !self.plan.is_launch())
        });
        let title = match silence {
            Some(_) if self.steps.pending_from_ns < now_ns => return Some(Overdue::Pending),
            Some((_, id)) => {
                let silent =
                    (self.members.by_key.values()).find(|one| Some(one.lineage.ids[0]) == id);
                silent.map_or_else(|| "the target".into(), Member::title)
            }
            None if self.steps.done_since().is_some_and(is_overdue) => self.yet_to_step()?.title(),
            None => return None,
        };
        Some(Overdue::From(title))
    }

    /// A rank, or a named process with the marker in it, that is slower to start than the rest.
    fn yet_to_step(&self) -> Option<&Member> {
        let is_awaited = |&(key, member): &(&ProcessKey, &Member)| {
            let is_expected = match member.lineage.rank {
                Some(rank) => !self.steps.has_rank(rank),
                None => member.is_root,
            };
            member.is_recorded
                && is_expected
                && self.is_apart(member)
                && (self.pending.has(*key) || self.markers.may_fire_in(member))
        };
        Some(self.members.by_key.iter().find(is_awaited)?.1)
    }

    /// Under `run`, one worker can be through its schedule before another has been searched.
    fn awaits_other_workers(&self, now_ns: u64) -> bool {
        let Some(watcher) = &self.markers.python else {
            return false;
        };
        self.plan.is_launch()
            && (self.steps.done_since()).is_some_and(|done_ns| now_ns < done_ns + GRACE_NS)
            && (self.members.by_key.values())
                .any(|member| watcher.has_match(member.pid()).is_some() && self.is_apart(member))
    }

    /// Whether neither the member, nor an ancestor or a descendant of it, has stepped.
    fn is_apart(&self, member: &Member) -> bool {
        !self.steps.is_led(&member.lineage) && !self.steps.has_stepper_under(member.lineage.ids[0])
    }
}
