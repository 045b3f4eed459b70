//! One stretch of tracing: reads its ring, and turns the records into events.

mod intake;

use std::io;
use std::mem::take;
use std::os::fd::OwnedFd;
use std::sync::Arc;

use profd_capture::Counter;
use profd_capture::model::{Collective, EventRecord};
use profd_inject_abi::ring::Reader;
use rustc_hash::FxHashMap;

use super::LinkEvent;
use super::annotations::Annotations;
use super::batches::{BATCH_RECORDS, Batches};
use super::clock::Clock;
use super::correlation::Correlations;
use super::counts::Counts;
use super::event::{Range, Sink};
use super::join::Join;
use super::names::Names;
use super::problem::Problem;
use super::timing::Timing;

const RING_BYTES: usize = 16 << 20;
/// CUPTI's records come in any order, so the calls of this many are looked up together.
const LOOK_AHEAD: usize = 64;

/// Why no more records will come.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum End {
    /// Tracing was turned off, so nobody misses the work that was still running.
    Asked,
    /// The library has made a last flush, and said so.
    Unasked,
    BrokenOff,
}

pub(super) struct Window {
    pid: u32,
    ring: Reader,
    clock: Clock,
    names: Names,
    join: Join,
    batches: Batches,
    collectives: Annotations<Arc<Collective>>,
    awaited_events: Annotations<EventRecord>,
    /// NVTX ranges, by key.
    open_ranges: FxHashMap<u64, Range>,
    timing: Timing,
    counts: Counts,
    pub has_started: bool,
    pub correlations: Correlations,
    /// The library's latest watermark.
    pub watermark_ns: u64,
    /// Everything begun or launched before this has been delivered or counted.
    pub complete_ns: u64,
    /// The library has been told to stop.
    pub is_stopping: bool,
}

impl Window {
    /// Also returns the ring's descriptor, for the library.
    pub fn new(pid: u32, earlier: Correlations) -> io::Result<(Self, OwnedFd)> {
        let (ring, descriptor) = Reader::create(RING_BYTES)?;
        let window = Self {
            pid,
            ring,
            clock: Clock::new(),
            names: Names::default(),
            join: Join::default(),
            batches: Batches::default(),
            collectives: Annotations::default(),
            awaited_events: Annotations::default(),
            open_ranges: FxHashMap::default(),
            timing: Timing::default(),
            counts: Counts::default(),
            has_started: false,
            correlations: earlier.for_next_window(),
            watermark_ns: 0,
            complete_ns: 0,
            is_stopping: false,
        };
        Ok((window, descriptor))
    }

    /// Delivers a batch of records. Returns whether the ring may hold more.
    pub fn read(&mut self, sink: &mut Sink) -> Result<bool, Problem> {
        self.ring.fetch();
        self.read_fetched(sink)
    }

    fn read_fetched(&mut self, sink: &mut Sink) -> Result<bool, Problem> {
        let now_ns = self.clock.refresh();
        let mut taken = 0;
        while taken < BATCH_RECORDS {
            if taken % LOOK_AHEAD == 0 {
                for id in self.ring.correlations_ahead(LOOK_AHEAD) {
                    self.join.prefetch(self.correlations.nearest(id));
                }
            }
            match &self.ring.take() {
                Ok(Some(record)) => self.take_in(record, now_ns, sink)?,
                Ok(None) => break,
                Err(_) => return Err(Problem::Corrupt),
            }
            taken += 1;
        }
        let lost = self.ring.newly_lost().map_err(|_| Problem::Corrupt)?;
        if lost > 0 {
            self.join.last_loss_ns = now_ns;
        }
        self.counts.add(Counter::GpuRecordsLost, lost.into());
        self.complete_ns = self.join.advance(self.watermark_ns, now_ns);
        self.deliver(sink);
        Ok(taken == BATCH_RECORDS)
    }

    /// Delivers or counts whatever is known of the time before `time_ns`, and waits for no more.
    pub fn give_up_before(&mut self, time_ns: u64, sink: &mut Sink) {
        self.join.release_parked(time_ns);
        self.join.give_up_before(time_ns);
        self.deliver(sink);
    }

    /// Delivers the ranges that are open as if they ended at this time and began again.
    pub fn cut_ranges(&mut self, time_ns: u64, sink: &mut Sink) {
        for range in self
            .open_ranges
            .values_mut()
            .filter(|range| range.start_ns < time_ns)
        {
            self.join.ready.ranges.push(Range {
                end_ns: time_ns,
                ..range.clone()
            });
            range.start_ns = time_ns;
        }
        self.deliver(sink);
    }

    /// Delivers all that is left.
    pub fn finish(mut self, end: End, sink: &mut Sink) -> Result<Correlations, Problem> {
        // No more than the ring can hold, or a process that goes on writing would keep us here.
        let mut result = self.read(sink);
        while let Ok(true) = result {
            result = self.read_fetched(sink);
        }
        self.cut_ranges(profd_ebpf::monotonic_ns(), sink);
        self.join.release_parked(u64::MAX);
        if end != End::Asked {
            self.join.give_up_before(u64::MAX);
            // The last flush of an exit has the nodes that had not run, and they are counted.
            self.join.unconfirmed *= u64::from(end == End::BrokenOff);
        }
        self.deliver(sink);
        result.map(|_| self.correlations)
    }

    fn deliver(&mut self, sink: &mut Sink) {
        if !self.join.stacks.new.is_empty() {
            sink(LinkEvent::Stacks(take(&mut self.join.stacks.new)));
        }
        let (records, counts) = (&mut self.join.ready, &mut self.counts);
        (records.operations.iter_mut())
            .for_each(|operation| self.join.stacks.add_capture(operation));
        if records.len() > 0 {
            self.timing
                .check(records, profd_ebpf::monotonic_ns(), counts);
            sink(LinkEvent::Records(self.batches.lend(records)));
        }
        counts.add(
            Counter::GpuRecordsBeforeTracing,
            take(&mut self.join.from_before),
        );
        counts.add(
            Counter::GpuLaunchesWithoutRecord,
            take(&mut self.join.unanswered),
        );
        if self.join.unconfirmed > 0 {
            counts.add(
                Counter::GpuGraphsUnconfirmed,
                take(&mut self.join.unconfirmed),
            );
            sink(Problem::GraphUnconfirmed.event(self.pid));
        }
        counts.report(sink);
    }
}
