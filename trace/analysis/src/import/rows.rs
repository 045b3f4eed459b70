//! Events as small rows of numbers, which are cheap to sort.

use std::cmp::Reverse;
use std::io;

use bytemuck::{Pod, Zeroable};
use profd_capture::model::{EventRecord, GraphNode};

use super::fields::COLLECTIVE_KEYS;
use crate::sorter::{Keyed, Sorted, Sorter};
use crate::spool::Spool;

/// The kinds of row. Of two with the same times, the lower kind is the outer one.
pub const PYTHON: u32 = 0;
pub const RANGE: u32 = 1;
pub const OPERATOR: u32 = 2;
pub const RUNTIME: u32 = 3;
pub const DRIVER: u32 = 4;
pub const KERNEL: u32 = 5;
pub const COPY: u32 = 6;
pub const MEMSET: u32 = 7;
pub const SYNC: u32 = 8;
pub const HOST_MEMORY: u32 = 9;
pub const DEVICE_MEMORY: u32 = 10;

/// The thread of GPU work whose launch is not in the trace.
pub const NO_THREAD: u32 = u32::MAX;

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct RawEvent {
    /// Where it sorts: its own span or, for GPU work, that of its launch.
    pub anchor: Span,
    pub span: Span,
    pub correlation: u64,
    /// Bytes, or an operator's sequence number.
    pub amount: i64,
    pub kind: u32,
    pub thread: u32,
    /// A text.
    pub name: u32,
    /// Of GPU work, its `Setting`. Of an operator or a label, its `OperatorDetail`. Of memory, its
    /// device.
    pub detail: u32,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Span {
    pub start_ns: i64,
    pub length_ns: u64,
}

/// What many GPU operations have in common.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Setting {
    pub device: u32,
    pub context: u32,
    pub stream: Option<u32>,
    pub grid: [u32; 3],
    pub block: [u32; 3],
    pub registers_per_thread: u32,
    pub shared_memory_bytes: u32,
    pub occupancy: Option<u32>,
    pub graph: Option<GraphNode>,
    pub peers: Option<[u32; 2]>,
    pub cuda_event: Option<u32>,
    pub awaited: Option<EventRecord>,
    pub collective: Option<CollectiveTexts>,
}

/// A text for each of `COLLECTIVE_KEYS`.
pub type CollectiveTexts = [u32; COLLECTIVE_KEYS.len()];

/// What many operators have in common, as texts.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct OperatorDetail {
    pub shapes: u32,
    pub types: u32,
    pub values: u32,
    pub callers: u32,
    pub collective: Option<CollectiveTexts>,
}

impl Keyed for RawEvent {
    type Key = (i64, Reverse<u64>, u64, u32);

    fn key(&self) -> Self::Key {
        let anchor = self.anchor;
        (
            anchor.start_ns,
            Reverse(anchor.length_ns),
            self.correlation,
            self.kind,
        )
    }
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(transparent)]
struct Work(RawEvent);

impl Keyed for Work {
    type Key = u64;

    fn key(&self) -> u64 {
        self.0.correlation
    }
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Launch {
    correlation: u64,
    span: Span,
    thread: u64,
}

impl Keyed for Launch {
    type Key = (u64, i64);

    fn key(&self) -> Self::Key {
        (self.correlation, self.span.start_ns)
    }
}

/// Takes rows in any order, and gives them back by time, with GPU work right after its launch.
pub struct Ordering {
    by_time: Sorter<RawEvent>,
    launches: Sorter<Launch>,
    work: Sorter<Work>,
}

impl Ordering {
    pub fn new(spool: &Spool) -> Self {
        Self {
            by_time: Sorter::new(spool),
            launches: Sorter::new(spool),
            work: Sorter::new(spool),
        }
    }

    pub fn push(&mut self, row: RawEvent) -> io::Result<()> {
        match row.kind {
            _ if row.correlation == 0 => {}
            KERNEL..=SYNC => return self.work.push(Work(row)),
            RUNTIME | DRIVER => self.launches.push(Launch {
                correlation: row.correlation,
                span: row.span,
                thread: row.thread.into(),
            })?,
            _ => {}
        }
        self.by_time.push(row)
    }

    pub fn finish(mut self) -> io::Result<Sorted<RawEvent>> {
        let (mut launches, mut work) = (self.launches.finish()?, self.work.finish()?);
        // Several, in a trace that was merged from several processes or windows.
        let mut candidates: Vec<Launch> = Vec::new();
        while let Some(Work(mut row)) = work.pop()? {
            if candidates
                .first()
                .is_some_and(|one| one.correlation != row.correlation)
            {
                candidates.clear();
            }
            while (launches.peek()).is_some_and(|next| next.correlation <= row.correlation) {
                candidates.extend(
                    launches
                        .pop()?
                        .filter(|one| one.correlation == row.correlation),
                );
            }
            // The last one before the work, but clocks differ, so the only one may come after it.
            let before = candidates.partition_point(|one| one.span.start_ns <= row.span.start_ns);
            if let Some(launch) = candidates.get(before.saturating_sub(1)) {
                (row.anchor, row.thread) = (launch.span, launch.thread as u32);
            }
            self.by_time.push(row)?;
        }
        self.by_time.finish()
    }
}
