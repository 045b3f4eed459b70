//! What a slice says, in Kineto's vocabulary where it is a measurement.

use std::sync::Arc;

use profd_analysis::occupancy::Occupancy;
use profd_capture::model::{
    Api, ApiCall, Call, CallKind, Collective, GpuOp, GpuWork, Range, Request, Synchronization,
};
use profd_capture::names;
use profd_capture::proto::Step;

pub struct Slice {
    pub name: Arc<str>,
    pub category: &'static str,
    pub arguments: Vec<(&'static str, Argument)>,
    pub flow: Option<Flow>,
    /// The number of the step that it is, or is in.
    pub step: Option<u64>,
    /// `None` for a sampled slice, whose end is not known when it begins.
    pub end_ns: Option<u64>,
}

pub enum Argument {
    Number(u64),
    Flag(bool),
    Dimensions([u32; 3]),
    Text(Arc<str>),
    /// A list with an item for each of an operator's arguments, as JSON.
    Shapes(Arc<str>),
}

/// One end of an arrow from a launch to its work. The id is unique on the timeline.
#[derive(Clone, Copy)]
pub enum Flow {
    From(u64),
    To(u64),
}

impl Slice {
    fn new(name: Arc<str>, category: &'static str) -> Self {
        Self {
            name,
            category,
            arguments: Vec::new(),
            flow: None,
            step: None,
            end_ns: None,
        }
    }

    fn with_argument(mut self, name: &'static str, argument: Argument) -> Self {
        self.arguments.push((name, argument));
        self
    }

    fn with(self, name: &'static str, number: impl Into<u64>) -> Self {
        self.with_argument(name, Argument::Number(number.into()))
    }

    fn with_some(self, name: &'static str, number: Option<impl Into<u64>>) -> Self {
        match number {
            Some(number) => self.with(name, number),
            None => self,
        }
    }

    /// Leaves out an empty text.
    fn with_text(
        self,
        name: &'static str,
        text: &Arc<str>,
        kind: fn(Arc<str>) -> Argument,
    ) -> Self {
        match text.is_empty() {
            true => self,
            false => self.with_argument(name, kind(text.clone())),
        }
    }

    fn with_collective(self, collective: &Collective) -> Self {
        self.with_text("Collective name", &collective.name, Argument::Text)
            .with_some("In msg nelems", collective.elements[0])
            .with_some("Out msg nelems", collective.elements[1])
            .with_some("Group size", Some(collective.size).filter(|&size| size > 0))
            .with_text("dtype", &collective.element_type, Argument::Text)
            .with_text("Process Group Name", &collective.group, Argument::Text)
            .with_text("Process Group Ranks", &collective.ranks, Argument::Text)
            .with_some("Collective bytes", collective.bytes)
    }

    pub(super) fn sampled(name: Arc<str>) -> Self {
        Self::new(name, "sampled_stack")
    }

    /// A label that the job did not record, but that follows from its other events.
    pub fn derived(name: &str) -> Self {
        Self::new(name.into(), "user_annotation").with_argument("derived", Argument::Flag(true))
    }

    pub(super) fn step(step: &Step) -> Self {
        let name = format!("ProfilerStep#{}", step.number);
        let slice = Self::new(name.into(), "user_annotation").with("cycle", step.cycle);
        slice.with_argument("partial", Argument::Flag(step.partial))
    }

    pub(super) fn request(request: &Request, tid: u32) -> Self {
        let slice = Self::new(request.name.clone(), "request").with("thread", tid);
        slice.with_argument("partial", Argument::Flag(request.is_partial))
    }

    pub(super) fn range(range: &Range) -> Self {
        let name = match &*range.domain {
            "" => range.name.clone(),
            domain => format!("{domain}:{}", range.name).into(),
        };
        Self::new(name, "user_annotation")
    }

    pub(super) fn call(call: &Call) -> Self {
        let category = match call.kind {
            CallKind::Operator => "cpu_op",
            CallKind::Python => "python_function",
            CallKind::Function => "traced_function",
        };
        let slice = Self::new(call.name.clone(), category);
        let mut slice = slice
            .with_some("Sequence number", call.sequence)
            .with_text("Input Dims", &call.shapes, Argument::Shapes)
            .with_text("Input type", &call.types, Argument::Shapes)
            .with_text("Concrete Inputs", &call.values, Argument::Shapes);
        if call.is_cut {
            slice = slice.with_argument("did not return", Argument::Flag(true));
        }
        if !call.callers.is_empty() {
            let frames = call.callers.iter().rev().map(|frame| match &*frame.file {
                "" => frame.function.to_string(),
                file => format!("{file}({}): {}", frame.line, frame.function),
            });
            let text = Vec::from_iter(frames).join(";");
            slice = slice.with_argument("Call stack", Argument::Text(text.into()));
        }
        slice
    }

    pub(super) fn synchronization(sync: &Synchronization) -> Self {
        let name = names::sync(sync.kind);
        let slice = Self::new(name.into(), "cuda_sync").with("context", sync.context);
        // HolisticTraceAnalysis takes whatever has a `stream` for time that the GPU was busy.
        let slice = slice.with_some("sync stream", sync.stream);
        slice
            .with_some("event", sync.cuda_event)
            .with_some("wait_on_stream", sync.awaited.map(|record| record.stream))
            .with_some(
                "wait_on_cuda_event_record_corr_id",
                sync.awaited.map(|record| record.correlation),
            )
            .with("correlation", sync.correlation)
    }

    pub(super) fn api_call(call: &ApiCall, flow: Option<u64>) -> Self {
        let category = match call.api {
            Api::Runtime => "cuda_runtime",
            Api::Driver => "cuda_driver",
        };
        Self {
            flow: flow.map(Flow::From),
            ..Self::new(call.name.clone(), category).with("correlation", call.correlation)
        }
    }

    pub(super) fn gpu_op(op: &GpuOp, flow: Option<u64>, occupancy: Option<Occupancy>) -> Self {
        let name = names::gpu_work(&op.work);
        let mut slice = match op.work {
            GpuWork::Kernel {
                grid,
                block,
                registers_per_thread,
                shared_memory_bytes,
                ..
            } => Self::new(name, "kernel")
                .with("registers per thread", registers_per_thread)
                .with("shared memory", shared_memory_bytes)
                .with_argument("grid", Argument::Dimensions(grid))
                .with_argument("block", Argument::Dimensions(block))
                .with_some(
                    "est. achieved occupancy %",
                    occupancy.map(|one| one.estimated),
                ),
            GpuWork::Copy { bytes, peers, .. } => Self::new(name, "gpu_memcpy")
                .with("bytes", bytes)
                .with_some("fromDevice", peers.map(|[from, _]| from))
                .with_some("toDevice", peers.map(|[_, to]| to)),
            GpuWork::Memset { bytes } => Self::new(name, "gpu_memset").with("bytes", bytes),
        };
        slice.flow = flow.map(Flow::To);
        if let Some(collective) = &op.collective {
            slice = slice.with_collective(collective);
        }
        slice
            .with("device", op.device)
            .with("context", op.context)
            .with("stream", op.stream)
            .with("correlation", op.correlation)
            .with_some("graph id", op.graph.map(|at| at.graph))
            .with_some("graph node id", op.graph.map(|at| at.node))
    }
}
