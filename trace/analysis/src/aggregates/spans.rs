//! The rows that are sorted on disk, so that the sweep meets a capture in order of time.

use std::cmp::Reverse;

use bytemuck::{Pod, Zeroable};
use profd_capture::model::WaitState;

use crate::site::SiteId;
use crate::sorter::Keyed;

/// Of two that start together, the lower kind comes first.
pub const LIFE: u32 = 0;
pub const LABEL: u32 = 1;
pub const CALL: u32 = 2;
pub const WAIT: u32 = 3;
pub const GAP: u32 = 4;
/// A time in which a thread stands for a stepping process's loop.
pub const SHIFT: u32 = 5;
pub const SAMPLE: u32 = 6;
/// A time in which a stepping process has requests under way.
pub const SERVING: u32 = 7;

pub const NO_THREAD: u32 = u32::MAX;
pub const STATES: [WaitState; 4] = [
    WaitState::Blocked,
    WaitState::Runnable,
    WaitState::Gil,
    WaitState::Throttled,
];

/// The kinds of gap: the next operation was not launched yet, it was, or no record says.
pub const UNLAUNCHED: u32 = 0;
pub const QUEUED: u32 = 1;
pub const UNEXPLAINED: u32 = 2;
/// It was launched, and waits for an event of another stream, or for the nodes of a graph.
pub const BEHIND_EVENT: u32 = 3;
pub const IN_GRAPH: u32 = 4;
/// It was launched, and the gap is what it costs to start it.
pub const LAUNCHING: u32 = 5;

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Span {
    pub start_ns: u64,
    pub end_ns: u64,
    pub kind: u32,
    /// An index of the sweep's threads.
    pub thread: u32,
    pub site: SiteId,
    /// A wait's index in `STATES`, or the kind of a gap.
    pub state: u32,
    /// A wait's waker, the watcher of a gap or a shift, or the stepping process that serves.
    pub other: u32,
    /// A gap's whole length, of which this may be a part.
    pub gap_us: u32,
}

impl Span {
    pub fn new(kind: u32, thread: u32, (start_ns, end_ns): (u64, u64), site: SiteId) -> Self {
        Self {
            start_ns,
            end_ns,
            kind,
            thread,
            site,
            other: NO_THREAD,
            ..Self::zeroed()
        }
    }
}

impl Keyed for Span {
    type Key = (u64, u32, Reverse<u64>);

    fn key(&self) -> Self::Key {
        (self.start_ns, self.kind, Reverse(self.end_ns))
    }
}

/// The classes of GPU work. Where they overlap, the time goes to the first.
pub const COMPUTE: usize = 0;
pub const COMMUNICATION: usize = 1;
pub const COPY: usize = 2;
pub const IDLE: usize = 3;

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Work {
    pub start_ns: u64,
    pub end_ns: u64,
    pub launch_end_ns: u64,
    pub device: u32,
    pub class: u32,
    pub thread: u32,
    pub site: SiteId,
    pub cycle: u64,
    pub correlation: u64,
    pub stream: u32,
    /// The kind of a gap between its launch and its start.
    pub delay: u32,
}

impl Keyed for Work {
    type Key = (u32, u64);

    fn key(&self) -> Self::Key {
        (self.device, self.start_ns)
    }
}

/// A kernel that communicates or, for a job without them, a step's time in communication.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Collective {
    pub step: u64,
    /// A hash of the kernel's name and its process group, or 0.
    pub name: u64,
    /// A hash of the kernel's name and its message's size, which like groups have in common.
    pub kind: u64,
    pub stepper: u64,
    /// Rises with the order of the launches.
    pub order: u64,
    pub start_ns: u64,
    pub ns: u64,
    /// A kernel's index in `Meetings`, and its bytes if they are known.
    pub meeting: u64,
    pub bytes: u64,
    /// The number of ranks in its group, or 0 if that is not known.
    pub size: u64,
}

impl Keyed for Collective {
    type Key = (u64, u64, u64, u64, u64);

    fn key(&self) -> Self::Key {
        (
            self.step,
            self.name,
            self.stepper,
            self.order,
            self.start_ns,
        )
    }
}
