//! The two most frequent events, for a writer whose names and work stay where they are.

use std::sync::Arc;

use crate::model::{Api, ApiCall, Collective, GpuOp, GpuWork, GraphNode, StepPosition};

/// As [`ApiCall`].
pub struct ApiCallRef<'a> {
    pub thread: u32,
    pub start_ns: u64,
    pub end_ns: u64,
    pub api: Api,
    pub name: &'a Arc<str>,
    pub correlation: u64,
    pub place: StepPosition,
}

/// As [`GpuOp`], without its stack.
pub struct GpuOpRef<'a> {
    pub process: u32,
    pub device: u32,
    pub context: u32,
    pub stream: u32,
    pub start_ns: u64,
    pub end_ns: u64,
    pub correlation: u64,
    pub work: &'a GpuWork,
    pub graph: Option<GraphNode>,
    pub collective: Option<&'a Collective>,
    pub place: StepPosition,
}

impl<'a> From<&'a ApiCall> for ApiCallRef<'a> {
    fn from(call: &'a ApiCall) -> Self {
        Self {
            thread: call.thread,
            start_ns: call.start_ns,
            end_ns: call.end_ns,
            api: call.api,
            name: &call.name,
            correlation: call.correlation,
            place: call.place,
        }
    }
}

impl<'a> From<&'a GpuOp> for GpuOpRef<'a> {
    fn from(op: &'a GpuOp) -> Self {
        Self {
            process: op.process,
            device: op.device,
            context: op.context,
            stream: op.stream,
            start_ns: op.start_ns,
            end_ns: op.end_ns,
            correlation: op.correlation,
            work: &op.work,
            graph: op.graph,
            collective: op.collective.as_deref(),
            place: op.place,
        }
    }
}
