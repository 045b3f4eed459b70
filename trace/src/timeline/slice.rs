//! What a slice says, in Kineto's vocabulary where it is a measurement.

use std::sync::Arc;

use crate::model::{Api, ApiCall, GpuOp, GpuWork, Range};
use crate::names;
use crate::proto::Step;

pub struct Slice {
    pub name: Arc<str>,
    pub category: &'static str,
    pub arguments: Vec<(&'static str, Argument)>,
    pub flow: Option<Flow>,
}

pub enum Argument {
    Number(u64),
    Flag(bool),
    Dimensions([u32; 3]),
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
        }
    }

    fn with(mut self, name: &'static str, number: impl Into<u64>) -> Self {
        self.arguments.push((name, Argument::Number(number.into())));
        self
    }

    pub(super) fn sampled(name: Arc<str>) -> Self {
        Self::new(name, "sampled_stack")
    }

    pub(super) fn step(step: &Step) -> Self {
        let name = format!("ProfilerStep#{}", step.number);
        let mut slice = Self::new(name.into(), "user_annotation").with("cycle", step.cycle);
        let partial = Argument::Flag(step.partial);
        slice.arguments.push(("partial", partial));
        slice
    }

    pub(super) fn range(range: &Range) -> Self {
        Self::new(range.name.clone(), "user_annotation")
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
            } => {
                let mut slice = Self::new(name, "kernel")
                    .with("registers per thread", registers_per_thread)
                    .with("shared memory", shared_memory_bytes);
                slice.arguments.push(("grid", Argument::Dimensions(grid)));
                slice.arguments.push(("block", Argument::Dimensions(block)));
                slice
            }
            GpuWork::Copy { bytes, .. } => Self::new(name, "gpu_memcpy").with("bytes", bytes),
            GpuWork::Memset { bytes } => Self::new(name, "gpu_memset").with("bytes", bytes),
        };
        slice.flow = flow.map(Flow::To);
        slice
            .with("device", op.device)
            .with("context", op.context)
            .with("stream", op.stream)
            .with("correlation", op.correlation)
    }
}
