//! What a slice says, in Kineto's vocabulary where it is a measurement.

use std::sync::Arc;

use profd_capture::model::{
    Api, ApiCall, Call, CallKind, GpuOp, GpuWork, Range, SyncKind, Synchronization,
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
    /// Nested arrays of numbers, as JSON.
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

    pub(super) fn with_texts(self, texts: &[(&'static str, Arc<str>)]) -> Self {
        texts
            .iter()
            .fold(self, |slice, (name, text)| match text.parse::<u64>() {
                Ok(number) => slice.with(name, number),
                Err(_) => slice.with_argument(name, Argument::Text(text.clone())),
            })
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
        let mut slice = slice.with_some("Sequence number", call.sequence);
        if !call.shapes.is_empty() {
            slice = slice.with_argument("Input Dims", Argument::Shapes(call.shapes.clone()));
        }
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
        let name = match sync.kind {
            SyncKind::Context => "Context Sync",
            SyncKind::Stream => "Stream Sync",
            SyncKind::Event => "Event Sync",
            SyncKind::StreamWaitsForEvent => "Stream Wait Event",
            SyncKind::LaunchQueueFull => "Launch Queue Full",
            SyncKind::LazyLoading => "Lazy Loading",
            SyncKind::Jit => "JIT Compilation",
            SyncKind::Unknown => "Unknown Sync",
        };
        let slice = Self::new(name.into(), "cuda_sync").with("context", sync.context);
        // HolisticTraceAnalysis takes whatever has a `stream` for time that the GPU was busy.
        let slice = slice.with_some("sync stream", sync.stream);
        slice
            .with_some("event", sync.cuda_event)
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

    pub(super) fn gpu_op(op: &GpuOp, flow: Option<u64>) -> Self {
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
                .with_argument("block", Argument::Dimensions(block)),
            GpuWork::Copy { bytes, peers, .. } => Self::new(name, "gpu_memcpy")
                .with("bytes", bytes)
                .with_some("fromDevice", peers.map(|[from, _]| from))
                .with_some("toDevice", peers.map(|[_, to]| to)),
            GpuWork::Memset { bytes } => Self::new(name, "gpu_memset").with("bytes", bytes),
        };
        slice.flow = flow.map(Flow::To);
        slice
            .with("device", op.device)
            .with("context", op.context)
            .with("stream", op.stream)
            .with("correlation", op.correlation)
            .with_some("graph id", op.graph.map(|at| at.graph))
            .with_some("graph node id", op.graph.map(|at| at.node))
    }
}
