//! One stretch of tracing: reads its ring, and turns the records into events.

use std::io;
use std::mem::take;
use std::os::fd::OwnedFd;

use profd_inject_abi::ring::Reader;
use profd_inject_abi::{Record, Span};
use profd_trace::model::Api;

use super::clock::Clock;
use super::correlation::Correlations;
use super::event::Sink;
use super::join::Join;
use super::names::Names;
use super::problem::Problem;
use super::work::describe;
use super::{Call, LinkEvent, Operation};

const RING_BYTES: usize = 16 << 20;
const BATCH_RECORDS: usize = 8192;

/// Why no more records will come.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum End {
    /// Tracing was turned off, so nobody misses the work that was still running.
    Asked,
    Unasked,
}

pub(super) struct Window {
    pid: u32,
    ring: Reader,
    clock: Clock,
    names: Names,
    join: Join,
    calls: Vec<Call>,
    has_started: bool,
    untimed: u64,
    mistimed: u64,
    nameless: u64,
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
            calls: Vec::new(),
            has_started: false,
            untimed: 0,
            mistimed: 0,
            nameless: 0,
            correlations: earlier.for_next_window(),
            watermark_ns: 0,
            complete_ns: 0,
            is_stopping: false,
        };
        Ok((window, descriptor))
    }

    /// Delivers a batch of records. Returns whether the ring may hold more.
    pub fn read(&mut self, sink: &mut Sink) -> Result<bool, Problem> {
        let now_ns = self.clock.refresh();
        let mut taken = 0;
        while taken < BATCH_RECORDS
            && let Some(record) = self.ring.read().map_err(|_| Problem::Corrupt)?
        {
            self.take_in(record, now_ns, sink)?;
            taken += 1;
        }
        let lost = self.ring.newly_lost().map_err(|_| Problem::Corrupt)?;
        if lost > 0 {
            self.join.last_loss_ns = now_ns;
        }
        count(sink, "gpu_records_lost", lost.into());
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

    /// Delivers all that is left.
    pub fn finish(mut self, end: End, sink: &mut Sink) -> Result<Correlations, Problem> {
        // No more than the ring can hold, or a process that goes on writing would keep us here.
        let mut result = Ok(true);
        for _ in 0..=RING_BYTES / 16 / BATCH_RECORDS {
            if let Ok(true) = result {
                result = self.read(sink);
            }
        }
        self.join.release_parked(u64::MAX);
        if end == End::Unasked {
            self.join.give_up_before(u64::MAX);
        }
        self.deliver(sink);
        result.map(|_| self.correlations)
    }

    fn take_in(&mut self, record: Record, now_ns: u64, sink: &mut Sink) -> Result<(), Problem> {
        match record {
            Record::Started { .. } if self.has_started => return Err(Problem::Corrupt),
            Record::Started {
                time_ns,
                from_first_call,
                can_finalize,
            } => {
                self.has_started = true;
                self.join.began_late = !from_first_call;
                if !can_finalize {
                    sink(Problem::SlowdownMayRemain.event(self.pid));
                }
                sink(LinkEvent::Started {
                    time_ns: self.clock.monotonic(time_ns),
                });
            }
            Record::Watermark { time_ns } => {
                self.watermark_ns = self
                    .watermark_ns
                    .max(self.clock.monotonic(time_ns).min(now_ns));
            }
            Record::Name { id, text } => self.nameless += u64::from(!self.names.define(id, &text)),
            Record::Launch {
                correlation,
                start_ns,
            } => {
                if correlation != 0 {
                    self.join.launch(
                        self.correlations.widen(correlation),
                        self.clock.monotonic(start_ns),
                    );
                }
            }
            Record::Call {
                correlation,
                span,
                tid,
                is_driver,
                name,
            } => {
                let correlation = self.correlations.widen(correlation);
                if let Some(Span { start_ns, end_ns }) = self.timed(span) {
                    if correlation != 0 {
                        self.join.call(correlation, start_ns);
                    }
                    let api = if is_driver { Api::Driver } else { Api::Runtime };
                    self.calls.push(Call {
                        tid,
                        start_ns,
                        end_ns,
                        api,
                        name: self.names.get(name),
                        correlation,
                    });
                }
            }
            Record::Operation {
                correlation,
                span,
                device,
                context,
                stream,
                work,
            } => {
                let correlation = self.correlations.widen(correlation);
                match self.timed(span) {
                    Some(Span { start_ns, end_ns }) => {
                        let work = describe(work, &self.names);
                        let operation = Operation {
                            device,
                            context,
                            stream,
                            start_ns,
                            end_ns,
                            correlation,
                            work,
                            launch_ns: None,
                        };
                        self.join.operation(operation, now_ns);
                    }
                    None => self.join.answer(correlation),
                }
            }
        }
        Ok(())
    }

    /// Moves a span to the monotonic clock with its length unchanged, or counts why it has none.
    fn timed(&mut self, span: Span) -> Option<Span> {
        if span.start_ns == 0 && span.end_ns == 0 {
            self.untimed += 1;
            return None;
        }
        let start_ns = self.clock.monotonic(span.start_ns);
        let end_ns = (span.end_ns.checked_sub(span.start_ns))
            .and_then(|duration_ns| start_ns.checked_add(duration_ns))
            // A time before the machine booted has wrapped around.
            .filter(|&end_ns| i64::try_from(end_ns).is_ok());
        self.mistimed += u64::from(end_ns.is_none());
        Some(Span {
            start_ns,
            end_ns: end_ns?,
        })
    }

    fn deliver(&mut self, sink: &mut Sink) {
        if !self.calls.is_empty() || !self.join.ready.is_empty() {
            sink(LinkEvent::Records {
                calls: take(&mut self.calls),
                operations: take(&mut self.join.ready),
            });
        }
        count(sink, "gpu_records_untimed", take(&mut self.untimed));
        count(sink, "gpu_records_mistimed", take(&mut self.mistimed));
        count(
            sink,
            "gpu_records_before_tracing",
            take(&mut self.join.from_before),
        );
        count(
            sink,
            "gpu_launches_without_record",
            take(&mut self.join.unanswered),
        );
        count(sink, "gpu_names_lost", take(&mut self.nameless));
    }
}

fn count(sink: &mut Sink, counter: &'static str, increase: u64) {
    if increase > 0 {
        sink(LinkEvent::Count { counter, increase });
    }
}
