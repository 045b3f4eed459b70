//! What a window does with each kind of record.

use profd_capture::Counter;
use profd_capture::model::{Api, EventRecord, GraphNode};
use profd_inject_abi::{Record, Span};

use super::Window;
use crate::sources::gpu::event::{Allocation, Call, LinkEvent, Operation, Range, Sink, Wait};
use crate::sources::gpu::problem::Problem;
use crate::sources::gpu::work::{
    describe, describe_collective, describe_device, memory_kind, stall_kind, sync_kind,
};

const MOST_OPEN_RANGES: usize = 100_000;

impl Window {
    #[inline(always)]
    pub(super) fn take_in(
        &mut self,
        record: &Record,
        now_ns: u64,
        sink: &mut Sink,
    ) -> Result<(), Problem> {
        match *record {
            Record::Marker { .. } => return Err(Problem::Corrupt),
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
            Record::Unavailable { kind, result } => {
                sink(Problem::Unavailable { kind, result }.event(self.pid))
            }
            Record::Watermark { time_ns } => {
                self.watermark_ns = self
                    .watermark_ns
                    .max(self.clock.monotonic(time_ns).min(now_ns));
            }
            Record::Name { id, ref text } => self
                .counts
                .add(Counter::GpuNamesLost, (!self.names.define(id, text)).into()),
            Record::Stack(ref stack) => {
                self.join
                    .stacks
                    .define(stack, self.clock.monotonic(stack.time_ns), &self.names)
            }
            Record::BackwardStack {
                id,
                forward,
                launch,
            } => self.join.stacks.define_backward(id, forward, launch),
            Record::GraphNode {
                node,
                stack,
                beginning,
            } => self.join.stacks.define_node(node, stack, beginning),
            Record::Device {
                index,
                name,
                properties,
            } => {
                let name = self.names.get(name);
                sink(LinkEvent::Device(describe_device(index, &name, properties)))
            }
            Record::Collective {
                correlation,
                collective,
            } => self.collectives.insert(
                self.correlations.widen(correlation),
                describe_collective(collective, &self.names).into(),
            ),
            Record::NodeCollective { node, collective } => {
                (self.join.stacks).describe_node(node, describe_collective(collective, &self.names))
            }
            Record::Awaited {
                correlation,
                stream,
                recorded_by,
            } => {
                let [waiting, correlation] =
                    [correlation, recorded_by].map(|id| self.correlations.widen(id));
                self.awaited_events.insert(
                    waiting,
                    EventRecord {
                        stream,
                        correlation,
                    },
                );
            }
            Record::RangeStart { .. } if self.open_ranges.len() >= MOST_OPEN_RANGES => {
                self.counts.add(Counter::RangesLost, 1)
            }
            Record::RangeStart {
                key,
                time_ns,
                tid,
                domain,
                name,
            } => {
                let start_ns = self.clock.monotonic(time_ns);
                let (domain, name) = (self.names.get(domain), self.names.get(name));
                self.open_ranges.insert(
                    key,
                    Range {
                        tid,
                        start_ns,
                        end_ns: start_ns,
                        domain,
                        name,
                    },
                );
            }
            Record::RangeEnd { key, time_ns } => {
                // If it is unknown, it began before the window.
                if let Some(range) = self.open_ranges.remove(&key) {
                    let end_ns = self.clock.monotonic(time_ns).max(range.start_ns);
                    self.join.ready.ranges.push(Range { end_ns, ..range });
                }
            }
            Record::Launch { correlation: 0, .. } => {}
            Record::Launch {
                correlation,
                start_ns,
                stack,
                expected,
            } => {
                let (correlation, stack) = (
                    self.correlations.widen(correlation),
                    self.join.stacks.slot(stack),
                );
                self.join
                    .launch(correlation, self.clock.monotonic(start_ns), stack, expected);
            }
            Record::Withdrawal { correlation } => {
                _ = self.join.withdraw(self.correlations.widen(correlation))
            }
            _ => self.take_activity(record, now_ns),
        }
        Ok(())
    }

    fn take_activity(&mut self, record: &Record, now_ns: u64) {
        match *record {
            Record::Call {
                correlation,
                span,
                tid,
                is_driver,
                name,
            } => {
                let correlation = self.correlations.widen(correlation);
                let Some(Span { start_ns, end_ns }) = self.timed(span) else {
                    return;
                };
                let place_ns = match correlation {
                    0 => start_ns,
                    _ => self.join.call(correlation, start_ns, tid),
                };
                let api = if is_driver { Api::Driver } else { Api::Runtime };
                self.join.ready.calls.push(Call {
                    tid,
                    start_ns,
                    end_ns,
                    api,
                    name: self.names.get(name),
                    correlation,
                    place_ns,
                });
            }
            Record::Operation {
                correlation,
                span,
                device,
                context,
                stream,
                graph,
                graph_node: node,
                work,
            } => {
                let correlation = self.correlations.widen(correlation);
                let Some(Span { start_ns, end_ns }) = self.timed(span) else {
                    self.join.answer(correlation, None, now_ns);
                    return;
                };
                let operation = Operation {
                    device,
                    context,
                    stream,
                    start_ns,
                    end_ns,
                    correlation,
                    work: describe(work, &self.names),
                    launch_ns: None,
                    graph: (graph != 0).then_some(GraphNode { graph, node }),
                    collective: (graph == 0)
                        .then(|| self.collectives.take(correlation))
                        .flatten(),
                    stack: None,
                };
                self.join.add_operation(operation, now_ns);
            }
            Record::Synchronization {
                correlation,
                span,
                kind,
                context,
                stream,
                event,
            } => {
                let correlation = self.correlations.widen(correlation);
                let Some(Span { start_ns, end_ns }) = self.timed(span) else {
                    return;
                };
                let [stream, cuda_event] = [stream, event].map(|id| (id != u32::MAX).then_some(id));
                let wait = Wait {
                    tid: 0,
                    start_ns,
                    end_ns,
                    kind: sync_kind(kind),
                    context,
                    stream,
                    cuda_event,
                    awaited: self.awaited_events.take(correlation),
                    correlation,
                };
                self.join.add_wait(wait, now_ns);
            }
            Record::Stall {
                correlation,
                span,
                kind,
                tid,
            } => {
                let correlation = self.correlations.widen(correlation);
                let Some(Span { start_ns, end_ns }) = self.timed(span) else {
                    return;
                };
                let wait = Wait {
                    tid,
                    start_ns,
                    end_ns,
                    kind: stall_kind(kind),
                    context: 0,
                    stream: None,
                    cuda_event: None,
                    awaited: None,
                    correlation,
                };
                self.join.add_wait(wait, now_ns);
            }
            Record::Allocation {
                correlation,
                time_ns,
                is_release,
                device,
                memory,
                address,
                bytes,
            } => {
                let correlation = self.correlations.widen(correlation);
                let instant = Span {
                    start_ns: time_ns,
                    end_ns: time_ns,
                };
                let Some(Span {
                    start_ns: time_ns, ..
                }) = self.timed(instant)
                else {
                    return;
                };
                let allocation = Allocation {
                    time_ns,
                    is_release,
                    device,
                    memory: memory_kind(memory),
                    address,
                    bytes,
                    stack: None,
                };
                self.join.add_allocation(correlation, allocation, now_ns);
            }
            _ => {}
        }
    }

    /// Moves a span to the monotonic clock with its length unchanged, or counts why it has none.
    fn timed(&mut self, span: Span) -> Option<Span> {
        if span.start_ns == 0 && span.end_ns == 0 {
            self.counts.add(Counter::GpuRecordsUntimed, 1);
            return None;
        }
        let start_ns = self.clock.monotonic(span.start_ns);
        let end_ns = (span.end_ns.checked_sub(span.start_ns))
            .and_then(|duration_ns| start_ns.checked_add(duration_ns))
            // A time before the machine booted has wrapped around.
            .filter(|&end_ns| i64::try_from(end_ns).is_ok());
        if end_ns.is_none() {
            self.counts.add(Counter::GpuRecordsMistimed, 1);
        }
        Some(Span {
            start_ns,
            end_ns: end_ns?,
        })
    }
}
