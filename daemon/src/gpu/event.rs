//! What a link reports. All times are `CLOCK_MONOTONIC`.

use std::sync::Arc;

use profd_trace::model::{Api, GpuWork};

#[derive(Clone, Debug, PartialEq)]
pub enum LinkEvent {
    Connected,
    /// From when tracing was really on. Comes once each time that tracing is turned on, unless a
    /// `Problem` says why it could not be.
    Started {
        time_ns: u64,
    },
    Records {
        calls: Vec<Call>,
        operations: Vec<Operation>,
    },
    /// An increase of a row of the `quality` view.
    Count {
        counter: &'static str,
        increase: u64,
    },
    Settled {
        through_ns: u64,
    },
    /// For the user: the cause, and what to do. Tracing goes on after the kinds
    /// `gpu_slowdown_may_remain` and `gpu_unsettled`, and is off after any other.
    Problem {
        kind: &'static str,
        text: String,
    },
    /// The last event. Everything left in the ring has been delivered, even if the process died.
    Closed,
}

/// A call into CUDA.
#[derive(Clone, Debug, PartialEq)]
pub struct Call {
    /// As the process sees it.
    pub tid: u32,
    pub start_ns: u64,
    pub end_ns: u64,
    pub api: Api,
    pub name: Arc<str>,
    pub correlation: u64,
}

/// A kernel, copy or memset.
#[derive(Clone, Debug, PartialEq)]
pub struct Operation {
    pub device: u32,
    pub context: u32,
    pub stream: u32,
    pub start_ns: u64,
    pub end_ns: u64,
    pub correlation: u64,
    pub work: GpuWork,
    /// The start of the call that launched it, if there is any record of that call.
    pub launch_ns: Option<u64>,
}

/// Where a link's events go.
pub(super) type Sink = dyn FnMut(LinkEvent) + Send;
