//! Calls and operations on their way to the encoder. A GPU makes so many that they are not copied:
//! the writer reads them from the batch in which their link put them.

use std::ops::Range;
use std::sync::Arc;

use profd_capture::model::StepPosition;
use profd_capture::{ApiCallRef, Encoder, GpuOpRef};

use crate::sources::gpu::{Operation, Records};

/// Neighbours in a batch that have one owner in the capture, and fall in one step.
pub(crate) struct GpuRun {
    pub records: Arc<Records>,
    pub indices: Range<usize>,
    pub kind: RunKind,
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum RunKind {
    Calls { thread: u32 },
    Operations { process: u32 },
}

impl GpuRun {
    /// Empty for a run of calls.
    pub fn operations(&self) -> &[Operation] {
        match self.kind {
            RunKind::Calls { .. } => &[],
            RunKind::Operations { .. } => &self.records.operations[self.indices.clone()],
        }
    }

    pub(super) fn encode(&self, place: StepPosition, encoder: &mut Encoder) {
        match self.kind {
            RunKind::Calls { thread } => {
                for call in &self.records.calls[self.indices.clone()] {
                    encoder.push_api_call(&ApiCallRef {
                        thread,
                        start_ns: call.start_ns,
                        end_ns: call.end_ns,
                        api: call.api,
                        name: &call.name,
                        correlation: call.correlation,
                        place,
                    });
                }
            }
            RunKind::Operations { process } => {
                for op in self.operations() {
                    let borrowed = GpuOpRef {
                        process,
                        device: op.device,
                        context: op.context,
                        stream: op.stream,
                        start_ns: op.start_ns,
                        end_ns: op.end_ns,
                        correlation: op.correlation,
                        work: &op.work,
                        graph: op.graph,
                        collective: op.collective.as_deref(),
                        place,
                    };
                    let stack = op.stack.as_ref().map(|stack| stack.symbolize());
                    encoder.push_gpu_op(&borrowed, stack);
                }
            }
        }
    }
}
