//! The records of the ring.
//!
//! All times are `CLOCK_REALTIME`. It is CUPTI's clock, and the only one that a process in a time
//! namespace shares with the engine.

use std::borrow::Cow;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Span {
    pub start_ns: u64,
    pub end_ns: u64,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Record<'a> {
    /// Everything launched from this time on is traced.
    Started {
        time_ns: u64,
        /// Tracing began inside `cuInit`, so nothing was launched before it.
        from_first_call: bool,
        /// This CUPTI can be finalized safely, which removes its cost after the window.
        can_finalize: bool,
    },
    /// Every call begun before this time has returned, and CUPTI has handed back every buffer
    /// that it held by then.
    Watermark {
        time_ns: u64,
    },
    /// Comes before the first record that uses `id`.
    Name {
        id: u64,
        text: Cow<'a, [u8]>,
    },
    /// Comes before the first `Launch` that uses its id.
    Stack(Stack),
    /// Defines the stack `id`: `launch`, in a node of the backward pass that `forward` made. Both of
    /// those have been sent.
    BackwardStack {
        id: u64,
        forward: u64,
        launch: u64,
    },
    /// The stack that captured a node of a graph, or 0 if that is not known any more. Comes before
    /// the node's first `Operation`.
    GraphNode {
        node: u64,
        stack: u64,
        /// The stack that began the capture, or 0.
        beginning: u64,
    },
    /// A call that launches work or allocates has begun. The calling thread writes this at once, so
    /// it is ahead of the `Call` and the `Operation`, which come whenever CUPTI delivers them.
    Launch {
        correlation: u32,
        start_ns: u64,
        /// 0 if none could be taken.
        stack: u64,
        expected: Expected,
    },
    /// That launch gives no work after all.
    Withdrawal {
        correlation: u32,
    },
    Call {
        correlation: u32,
        span: Span,
        tid: u32,
        is_driver: bool,
        name: u64,
    },
    Operation {
        correlation: u32,
        span: Span,
        device: u32,
        context: u32,
        stream: u32,
        /// 0 outside graphs.
        graph: u32,
        graph_node: u64,
        work: Work,
    },
    /// The kind is a `CUpti_ActivitySynchronizationType`. What does not apply is `u32::MAX`.
    Synchronization {
        correlation: u32,
        span: Span,
        kind: u32,
        context: u32,
        stream: u32,
        event: u32,
    },
    /// The call with this id waits for a CUDA event. This comes before its `Synchronization`.
    Awaited {
        correlation: u32,
        /// The stream on which the event was last recorded, and the call that did that.
        stream: u32,
        recorded_by: u32,
    },
    /// The driver held a call up. `tid` is 0 if CUPTI does not say.
    Stall {
        correlation: u32,
        span: Span,
        kind: StallKind,
        tid: u32,
    },
    /// What the kernel of this launch does. It replaces an earlier record with the same id.
    Collective {
        correlation: u32,
        collective: Collective,
    },
    /// The same for a node of a graph. It follows that node's `GraphNode`.
    NodeCollective {
        node: u64,
        collective: Collective,
    },
    /// `memory` is a `CUpti_ActivityMemoryKind`.
    Allocation {
        correlation: u32,
        time_ns: u64,
        is_release: bool,
        device: u32,
        memory: u8,
        address: u64,
        bytes: u64,
    },
    /// CUPTI refused a kind of activity that tracing can do without.
    Unavailable {
        kind: u32,
        result: u32,
    },
    Device {
        index: u32,
        name: u64,
        properties: DeviceProperties,
    },
    /// An NVTX range, which the `RangeEnd` with the same key ends. The default domain is 0.
    RangeStart {
        key: u64,
        time_ns: u64,
        tid: u32,
        domain: u64,
        name: u64,
    },
    RangeEnd {
        key: u64,
        time_ns: u64,
    },
    /// Goes into the ring of markers. A domain or name that does not apply is 0.
    Marker {
        kind: MarkerKind,
        time_ns: u64,
        domain: u64,
        name: u64,
    },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum StallKind {
    LaunchQueueFull,
    LazyLoading,
    Jit,
}

/// A number that is not known is 0.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Collective {
    /// The id of a name.
    pub name: u64,
    /// NCCL's hash of the communicator, which is the same on all its ranks.
    pub group: u64,
    pub size: u32,
    /// The larger of one rank's input and output.
    pub bytes: Option<u64>,
}

/// All are 0 if only the device's name is known.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct DeviceProperties {
    /// Its first byte is the highest.
    pub uuid: u128,
    pub compute_major: u32,
    pub compute_minor: u32,
    pub multiprocessors: u32,
    pub threads_per_multiprocessor: u32,
    pub blocks_per_multiprocessor: u32,
    pub registers_per_multiprocessor: u32,
    pub shared_bytes_per_multiprocessor: u32,
    pub memory_bytes: u64,
}

/// The work that a call is sure to give.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Expected {
    Nothing,
    Operation,
    /// Any number of operations.
    Graph,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum MarkerKind {
    Range,
    Kernel,
    Graph,
    /// The job is in `cudaProfilerStart`, and waits for `Command::Proceed`.
    ProfilerRequest,
    ProfilerStart,
    ProfilerStop,
}

/// Frames go from the leaf to the root.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Stack {
    pub id: u64,
    pub time_ns: u64,
    /// The id of the CUDA function's name, which is empty if the stack is not that of a launch.
    pub call: u64,
    /// An address inside each frame's call, and the frame's stack pointer.
    pub native: Vec<[u64; 2]>,
    pub native_is_cut: bool,
    pub python: Vec<PythonFrame>,
    pub python_is_cut: bool,
}

/// `function` and `file` are ids of names, or 0 in a frame that only carries an anchor.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PythonFrame {
    /// An address in the native frame of the evaluator, or 0.
    pub anchor: u64,
    pub function: u64,
    pub file: u64,
    pub line: u32,
    /// The address of its first variable's value, from which the engine names a layer.
    pub first_local: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Work {
    Kernel {
        name: u64,
        grid: [u32; 3],
        block: [u32; 3],
        registers_per_thread: u32,
        shared_memory_bytes: u32,
    },
    /// The kinds are CUPTI's `CUpti_ActivityMemcpyKind` and `CUpti_ActivityMemoryKind`.
    Copy {
        kind: u8,
        source: u8,
        destination: u8,
        bytes: u64,
        peers: Option<[u32; 2]>,
    },
    Memset {
        bytes: u64,
    },
}
