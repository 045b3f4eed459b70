//! What a link reports. All times are `CLOCK_MONOTONIC`.

use std::sync::Arc;

use profd_capture::Counter;
use profd_capture::model::{
    Api, Collective, EventRecord, GpuWork, GraphNode, MemoryKind, SyncKind,
};
use profd_capture::proto::Device;

use crate::stacks::LaunchStack;

#[derive(Clone, Debug, PartialEq)]
pub enum LinkEvent {
    Connected,
    /// From when tracing was really on. Comes once each time that tracing is turned on, unless a
    /// `Problem` says why it could not be.
    Started {
        time_ns: u64,
    },
    /// Comes before the records that have these stacks, and soon after they were taken.
    Stacks(Vec<Arc<LaunchStack>>),
    Records(Arc<Records>),
    /// Its `process` is not filled in.
    Device(Device),
    /// An increase of a row of the `quality` view.
    Count {
        counter: Counter,
        increase: u64,
    },
    Settled {
        through_ns: u64,
    },
    /// The answer to [`Link::release`](super::Link::release).
    Released,
    /// For the user: the cause, and what to do. `docs/gpu.md` says after which kinds tracing goes on.
    Problem {
        kind: &'static str,
        text: String,
    },
    /// The last event. Everything left in the ring has been delivered, even if the process died.
    Closed,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Records {
    pub calls: Vec<Call>,
    pub operations: Vec<Operation>,
    pub waits: Vec<Wait>,
    pub allocations: Vec<Allocation>,
    pub ranges: Vec<Range>,
}

impl Records {
    pub(crate) fn len(&self) -> usize {
        self.calls.len()
            + self.operations.len()
            + self.waits.len()
            + self.allocations.len()
            + self.ranges.len()
    }

    pub(crate) fn bytes(&self) -> usize {
        size_of_val(&self.calls[..])
            + size_of_val(&self.operations[..])
            + size_of_val(&self.waits[..])
            + size_of_val(&self.allocations[..])
            + size_of_val(&self.ranges[..])
    }

    /// Keeps room for at most this many records of each kind.
    pub(super) fn clear(&mut self, room: usize) {
        fn clear<T>(list: &mut Vec<T>, room: usize) {
            list.clear();
            list.shrink_to(room);
        }
        clear(&mut self.calls, room);
        clear(&mut self.operations, room);
        clear(&mut self.waits, room);
        clear(&mut self.allocations, room);
        clear(&mut self.ranges, room);
    }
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
    /// The time that decides its step. If it is a marker, CUPTI's start may lie just before that.
    pub place_ns: u64,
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
    pub graph: Option<GraphNode>,
    pub collective: Option<Arc<Collective>>,
    pub stack: Option<Arc<LaunchStack>>,
}

/// A synchronisation, or a time for which the driver held a call up.
#[derive(Clone, Debug, PartialEq)]
pub struct Wait {
    pub tid: u32,
    pub start_ns: u64,
    pub end_ns: u64,
    pub kind: SyncKind,
    pub context: u32,
    pub stream: Option<u32>,
    pub cuda_event: Option<u32>,
    pub awaited: Option<EventRecord>,
    pub correlation: u64,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Allocation {
    pub time_ns: u64,
    pub is_release: bool,
    pub device: u32,
    pub memory: MemoryKind,
    pub address: u64,
    pub bytes: u64,
    pub stack: Option<Arc<LaunchStack>>,
}

/// An NVTX range or mark.
#[derive(Clone, Debug, PartialEq)]
pub struct Range {
    pub tid: u32,
    pub start_ns: u64,
    pub end_ns: u64,
    /// Empty for the default one.
    pub domain: Arc<str>,
    pub name: Arc<str>,
}

/// Where a link's events go.
pub(super) type Sink = dyn FnMut(LinkEvent) + Send;
