//! What a session that has ended tells its user.

use std::sync::Arc;
use std::time::Duration;

use profd_capture::model::{FrameKind, WaitState};
use profd_capture::proto::process_state::Halt;

use super::advice::why_no_boundary;
use super::ending::{Ending, Reason};
use super::markers::Evidence;
use crate::collectors::{Collectors, Context, halt};
use crate::output::{LateText, Output};
use crate::sink::Outcome;
use crate::stacks::RawStack;
use crate::steps::{Marker, StepAssigner};

/// Whether the results are whole and, if not, why.
pub(super) fn judge(
    context: &mut Context,
    ending: &Ending,
    collectors: &Collectors,
    evidence: &Evidence,
) -> (Outcome, Option<LateText>) {
    let (plan, totals) = (context.plan, context.output.totals);
    let has_stepped = (context.steps).is_some_and(|steps| steps.last_boundary_ns.is_some());
    let is_empty = totals.samples == 0 && totals.gpu_records == 0;
    let (outcome, cause): (_, LateText) = match ending.reason.clone() {
        Reason::Error(message) => (Outcome::Failed, Box::new(|| message)),
        _ if is_empty && let Some(why) = collectors.why_no_ebpf.clone() => (
            Outcome::Failed,
            Box::new(move || format!("there was no GPU work, and {why}")),
        ),
        _ if plan.is_dump => return (Outcome::Whole, None),
        _ if (plan.schedule.counts_steps() || plan.marker.is_profiler()) && !has_stepped => {
            let cause = why_no_boundary(plan, evidence);
            (
                Outcome::NoBoundary,
                Box::new(|| format!("no step boundary was seen: {}", cause())),
            )
        }
        Reason::StepTimeout(silent) => {
            let patience = Duration::from_nanos(plan.step_timeout_ns);
            let message = format!(
                "no step boundary came from {silent} for {patience:?}, with the recording in {}; if steps take that long, raise --step-timeout",
                ending.position
            );
            let outcome = match is_empty {
                true => Outcome::Empty,
                false => Outcome::Failed,
            };
            (outcome, Box::new(|| message))
        }
        _ if is_empty => (
            Outcome::Empty,
            why_empty(context, ending, collectors.waits.longest.clone()),
        ),
        _ => {
            if !has_stepped && !matches!(plan.marker, Marker::Auto | Marker::None) {
                (context.output).late_note("marker_not_seen", why_no_boundary(plan, evidence));
            }
            return (Outcome::Whole, None);
        }
    };
    (outcome, Some(cause))
}

/// Tells the user if the ranks cannot be compared with each other.
pub(super) fn note_ranks(steps: &StepAssigner, output: &mut Output) {
    if let Some([(rank, step), (other_rank, other)]) = steps.rank_mismatch() {
        output.note("rank_mismatch", || {
                format!(
                    "ranks kept different iterations: step {} of rank {rank} began {:.1} ms from step {} of rank {other_rank}; \
                     if they run in step, a --wait of 3 or more lets profd align them",
                    step.number,
                    step.start_ns.abs_diff(other.start_ns) as f64 / 1e6,
                    other.number,
                )
            });
    }
    if let Some((rank, count)) = steps.shared_rank() {
        output.note("rank_shared", || {
            format!(
                "{count} processes that step each have rank {rank}, so whatever goes by rank \
                     takes them together; tell them apart by pid, or give each its own RANK"
            )
        });
    }
}

fn why_empty(context: &Context, ending: &Ending, wait: Option<Arc<RawStack>>) -> LateText {
    let early = format!("{} in {}", ending.reason.early_end(), ending.position);
    let (had_window, hz) = (ending.had_window, context.plan.collectors.frequency_hz);
    let exited = ending.reason == Reason::TargetExited;

    let no_rank = !context.plan.ranks.is_empty() && !context.members.has_recorded_any;
    let is_gpu_only = !context.plan.collectors.cpu;
    let roots = context.members.by_key.values().filter(|one| one.is_root);
    let roots = Vec::from_iter(roots.map(|one| (one.procfs, one.pid())));
    let is_halted = move || (roots.iter()).any(|&(procfs, pid)| halt(procfs, pid) != Halt::None);
    Box::new(move || match wait {
        _ if no_rank => "nothing was kept: no process has a rank that --ranks names".into(),
        _ if !had_window => format!("nothing was kept: {early}, before anything was active"),
        _ if is_gpu_only => "no GPU work was recorded, and --gpu-only takes no CPU samples".into(),
        _ if is_halted() => "no CPU sample was taken: the target is stopped".into(),
        Some(wait) if !exited => {
            let stack = wait.symbolize_wait(WaitState::Blocked);
            let leaf = |kind| {
                stack
                    .iter()
                    .rfind(|f| f.kind == kind && !f.function.is_empty())
            };
            let place = match (leaf(FrameKind::Python), leaf(FrameKind::Native)) {
                (Some(frame), _) => {
                    format!("{} ({}:{})", frame.function, frame.file, frame.line)
                }
                (None, Some(frame)) => frame.function.to_string(),
                (None, None) => "code with no name".into(),
            };
            format!(
                "no CPU sample was taken: the target slept, longest in {place}; \
                     `profctl export --format folded --metric wall` shows where each thread waited"
            )
        }
        _ => format!(
            "no CPU sample was taken: the target used too little CPU time for {hz} Hz{}; \
                 record for longer, or raise --frequency",
            if exited { " before it exited" } else { "" }
        ),
    })
}
