//! Turns a library's records into the capture's events.

use std::ops;
use std::sync::Arc;

use profd_capture::Counter;
use profd_capture::model::{Allocation, Event, GpuWork, Range, Stack, Synchronization};

use crate::members::Member;
use crate::output::{Frames, GpuRun, Output, RunKind};
use crate::sources::gpu::{Operation, Records};
use crate::steps::{Assignment, StepAssigner};

/// Work on the GPU falls in the step of the call that launched it, however late it ran.
pub(super) fn write(
    records: &Arc<Records>,
    member: &mut Member,
    steps: &StepAssigner,
    output: &mut Output,
    wants_allocations: bool,
) {
    let (lineage, process) = (member.lineage.clone(), member.id());
    let mut assign = steps.assign_many(&lineage);
    // Only operations are counted when they are lost, as the other records serve to explain them.
    let (mut lost_operations, mut is_any_lost) = (0, false);

    let mut runs = Runs::of(records);
    for (index, op) in records.operations.iter().enumerate() {
        if let Some(assignment) = assign(op.launch_ns.unwrap_or(op.start_ns)) {
            member.declare(output);
            output.count(
                Counter::GpuCollectivesUnsized,
                is_unsized_collective(op).into(),
            );
            runs.add(index, RunKind::Operations { process }, assignment);
        }
    }
    for (index, call) in records.calls.iter().enumerate() {
        if let Some(assignment) = assign(call.place_ns) {
            let thread = member.inner_thread(output, call.tid);
            runs.add(index, RunKind::Calls { thread }, assignment);
        }
    }
    // However few of its records are kept, the whole batch stays in memory for them.
    let kept: usize = runs.all.iter().map(|(_, run)| run.indices.len()).sum();
    for (assignment, run) in runs.all {
        let bytes = records.bytes() * run.indices.len() / kept;
        let operations = run.operations().len() as u64;
        if output.gpu_run(assignment, run, bytes).is_err() {
            (lost_operations, is_any_lost) = (lost_operations + operations, true);
        }
    }
    for change in records.allocations.iter().filter(|_| wants_allocations) {
        let Some(assignment) = assign(change.time_ns) else {
            continue;
        };
        member.declare(output);
        let mut change = change.clone();
        let frames = change.stack.take().map_or(Frames::None, Frames::Launch);
        let build = move |place| {
            Event::Allocation(Allocation {
                process,
                time_ns: change.time_ns,
                is_release: change.is_release,
                device: change.device,
                memory: change.memory,
                address: change.address,
                bytes: change.bytes,
                stack: Stack::default(),
                details: Default::default(),
                place,
            })
        };
        is_any_lost |= output.event(assignment, frames, build).is_err();
    }
    for wait in &records.waits {
        let Some(assignment) = assign(wait.start_ns) else {
            continue;
        };
        let (thread, wait) = (member.inner_thread(output, wait.tid), wait.clone());
        let build = move |place| {
            Event::Synchronization(Synchronization {
                thread,
                start_ns: wait.start_ns,
                end_ns: wait.end_ns,
                kind: wait.kind,
                context: wait.context,
                stream: wait.stream,
                cuda_event: wait.cuda_event,
                awaited: wait.awaited,
                correlation: wait.correlation,
                place,
            })
        };
        is_any_lost |= output.event(assignment, Frames::None, build).is_err();
    }
    for range in &records.ranges {
        // A mark has no length.
        let span = range.start_ns..range.end_ns.max(range.start_ns.saturating_add(1));
        let Some(kept) = steps.assign_whole(&lineage, span) else {
            continue;
        };
        let (thread, range) = (member.inner_thread(output, range.tid), range.clone());
        let build = move |span: ops::Range<u64>, place| {
            Event::Range(Range {
                thread,
                start_ns: span.start,
                end_ns: span.end.min(range.end_ns),
                name: range.name,
                domain: range.domain,
                place,
            })
        };
        is_any_lost |= output.span(kept, Frames::None, build).is_err();
    }
    if is_any_lost {
        output.count_backlogged(Counter::GpuRecordsLost, lost_operations);
    }
}

/// The records of a batch that are kept.
struct Runs<'a> {
    records: &'a Arc<Records>,
    all: Vec<(Assignment, GpuRun)>,
}

impl<'a> Runs<'a> {
    fn of(records: &'a Arc<Records>) -> Self {
        let all = Vec::new();
        Self { records, all }
    }

    fn add(&mut self, index: usize, kind: RunKind, assignment: Assignment) {
        match self.all.last_mut() {
            Some((own, run))
                if (run.indices.end, run.kind, &*own) == (index, kind, &assignment) =>
            {
                run.indices.end += 1
            }
            _ => {
                let run = GpuRun {
                    records: Arc::clone(self.records),
                    indices: index..index + 1,
                    kind,
                };
                self.all.push((assignment, run));
            }
        }
    }
}

/// Whether this is a kernel of NCCL's whose bandwidth cannot be worked out.
fn is_unsized_collective(op: &Operation) -> bool {
    matches!(&op.work, GpuWork::Kernel { name, .. } if name.starts_with("nccl"))
        && (op.collective.as_ref()).is_none_or(|known| known.bytes.is_none() || known.size == 0)
}
