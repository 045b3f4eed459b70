//! Records as words.

use crate::{
    Collective, DeviceProperties, Expected, MarkerKind, PythonFrame, Record, Span, Stack,
    StallKind, Work,
};

const STARTED: u8 = 1;
const WATERMARK: u8 = 2;
const NAME: u8 = 3;
const LAUNCH: u8 = 4;
const CALL: u8 = 5;
const KERNEL: u8 = 6;
const COPY: u8 = 7;
const MEMSET: u8 = 8;
const STACK: u8 = 9;
const WITHDRAWAL: u8 = 10;
const SYNCHRONIZATION: u8 = 11;
const ALLOCATION: u8 = 12;
const DEVICE: u8 = 13;
const RANGE_START: u8 = 14;
const RANGE_END: u8 = 15;
const MARKER: u8 = 16;
const UNAVAILABLE: u8 = 17;
const AWAITED: u8 = 24;
const STALL: u8 = 25;
const COLLECTIVE: u8 = 26;
const BACKWARD_STACK: u8 = 30;
const GRAPH_NODE: u8 = 31;
const NODE_COLLECTIVE: u8 = 32;

impl Record<'_> {
    /// Calls `write` with the record's kind and two runs of words that together are its body.
    #[inline]
    pub(crate) fn encode<R>(&self, write: impl FnOnce(u8, &[u64], &[u64]) -> R) -> R {
        match *self {
            Self::Started {
                time_ns,
                from_first_call,
                can_finalize,
            } => {
                let flags = pair(from_first_call.into(), can_finalize.into());
                write(STARTED, &[time_ns, flags], &[])
            }
            Self::Watermark { time_ns } => write(WATERMARK, &[time_ns], &[]),
            Self::Name { id, ref text } => {
                let word = |chunk: &[u8]| {
                    chunk
                        .iter()
                        .rfold(0, |word, &byte| word << 8 | u64::from(byte))
                };
                let words: Vec<u64> = text.chunks(8).map(word).collect();
                write(NAME, &[id, text.len() as u64], &words)
            }
            Self::Stack(ref stack) => {
                let flags = pair(stack.native_is_cut.into(), stack.python_is_cut.into());
                let python = stack.python.iter().flat_map(|frame| {
                    [
                        frame.anchor,
                        frame.function,
                        frame.file,
                        frame.line.into(),
                        frame.first_local,
                    ]
                });
                let frames = stack.native.iter().flatten().copied().chain(python);
                let head = [
                    stack.id,
                    stack.time_ns,
                    stack.call,
                    flags,
                    stack.native.len() as u64,
                ];
                write(STACK, &head, &Vec::from_iter(frames))
            }
            Self::BackwardStack {
                id,
                forward,
                launch,
            } => write(BACKWARD_STACK, &[id, forward, launch], &[]),
            Self::GraphNode {
                node,
                stack,
                beginning,
            } => write(GRAPH_NODE, &[node, stack, beginning], &[]),
            Self::Launch {
                correlation,
                start_ns,
                stack,
                expected,
            } => write(
                LAUNCH,
                &[pair(correlation, expected as u32), start_ns, stack],
                &[],
            ),
            Self::Withdrawal { correlation } => write(WITHDRAWAL, &[correlation.into()], &[]),
            Self::Synchronization {
                correlation,
                span,
                kind,
                context,
                stream,
                event,
            } => {
                let ids = [pair(correlation, kind), context.into(), pair(stream, event)];
                write(SYNCHRONIZATION, &[span.start_ns, span.end_ns], &ids)
            }
            Self::Allocation {
                correlation,
                time_ns,
                is_release,
                device,
                memory,
                address,
                bytes,
            } => {
                let ids = [
                    pair(correlation, device),
                    pair(is_release.into(), memory.into()),
                ];
                write(ALLOCATION, &[time_ns, address, bytes], &ids)
            }
            Self::Unavailable { kind, result } => write(UNAVAILABLE, &[pair(kind, result)], &[]),
            Self::Device {
                index,
                name,
                properties,
            } => write(DEVICE, &[index.into(), name], &properties.encode()),
            Self::Awaited {
                correlation,
                stream,
                recorded_by,
            } => write(
                AWAITED,
                &[correlation.into(), pair(stream, recorded_by)],
                &[],
            ),
            Self::Stall {
                correlation,
                span,
                kind,
                tid,
            } => {
                let ids = [pair(correlation, tid), kind as u64];
                write(STALL, &[span.start_ns, span.end_ns], &ids)
            }
            Self::Collective {
                correlation,
                collective,
            } => write(COLLECTIVE, &[correlation.into()], &collective.encode()),
            Self::NodeCollective { node, collective } => {
                write(NODE_COLLECTIVE, &[node], &collective.encode())
            }
            Self::RangeStart {
                key,
                time_ns,
                tid,
                domain,
                name,
            } => write(RANGE_START, &[key, time_ns, tid.into(), domain, name], &[]),
            Self::RangeEnd { key, time_ns } => write(RANGE_END, &[key, time_ns], &[]),
            Self::Marker {
                kind,
                time_ns,
                domain,
                name,
            } => write(MARKER, &[kind as u64, time_ns, domain, name], &[]),
            Self::Call {
                correlation,
                span,
                tid,
                is_driver,
                name,
            } => {
                let ids = pair(correlation, tid);
                write(
                    CALL,
                    &[span.start_ns, span.end_ns, ids, is_driver.into(), name],
                    &[],
                )
            }
            Self::Operation {
                correlation,
                span,
                device,
                context,
                stream,
                graph,
                graph_node,
                work,
            } => {
                let common = [
                    span.start_ns,
                    span.end_ns,
                    pair(correlation, device),
                    pair(context, stream),
                    graph.into(),
                    graph_node,
                ];
                match work {
                    Work::Kernel {
                        name,
                        grid,
                        block,
                        registers_per_thread,
                        shared_memory_bytes,
                    } => {
                        let [x, y, z] = [0, 1, 2].map(|axis| pair(grid[axis], block[axis]));
                        let resources = pair(registers_per_thread, shared_memory_bytes);
                        write(KERNEL, &common, &[name, x, y, z, resources])
                    }
                    Work::Copy {
                        kind,
                        source,
                        destination,
                        bytes,
                        peers,
                    } => {
                        let kinds =
                            u32::from_le_bytes([kind, source, destination, peers.is_some().into()]);
                        let [from, to] = peers.unwrap_or_default();
                        write(COPY, &common, &[bytes, kinds.into(), pair(from, to)])
                    }
                    Work::Memset { bytes } => write(MEMSET, &common, &[bytes]),
                }
            }
        }
    }

    /// The id of a call or an operation, without decoding the rest.
    #[inline]
    pub(crate) fn correlation_in(kind: u8, words: &[u64]) -> Option<u32> {
        match (kind, words) {
            (CALL | KERNEL | COPY | MEMSET, &[_, _, ids, ..]) => Some(low(ids)),
            _ => None,
        }
    }

    #[inline(always)]
    pub(crate) fn decode(kind: u8, words: &[u64]) -> Option<Record<'static>> {
        Some(match (kind, words) {
            (STARTED, &[time_ns, flags]) => Record::Started {
                time_ns,
                from_first_call: low(flags) != 0,
                can_finalize: high(flags) != 0,
            },
            (WATERMARK, &[time_ns]) => Record::Watermark { time_ns },
            (NAME, &[id, length, ref text @ ..]) if length.div_ceil(8) == text.len() as u64 => {
                let bytes = text.iter().flat_map(|word| word.to_le_bytes());
                Record::Name {
                    id,
                    text: bytes.take(length as usize).collect(),
                }
            }
            (STACK, &[id, time_ns, call, flags, native_count, ref frames @ ..]) => {
                let (native, python) =
                    frames.split_at_checked((native_count as usize).checked_mul(2)?)?;
                let frame = |&[anchor, function, file, line, first_local]: &[u64; 5]| PythonFrame {
                    anchor,
                    function,
                    file,
                    line: low(line),
                    first_local,
                };
                Record::Stack(Stack {
                    id,
                    time_ns,
                    call,
                    native: native.as_chunks().0.into(),
                    native_is_cut: low(flags) != 0,
                    python: python.as_chunks().0.iter().map(frame).collect(),
                    python_is_cut: high(flags) != 0,
                })
            }
            (BACKWARD_STACK, &[id, forward, launch]) => Record::BackwardStack {
                id,
                forward,
                launch,
            },
            (GRAPH_NODE, &[node, stack, beginning]) => Record::GraphNode {
                node,
                stack,
                beginning,
            },
            (LAUNCH, &[ids, start_ns, stack]) => Record::Launch {
                correlation: low(ids),
                start_ns,
                stack,
                expected: *[Expected::Nothing, Expected::Operation, Expected::Graph]
                    .get(high(ids) as usize)?,
            },
            (WITHDRAWAL, &[ids]) => Record::Withdrawal {
                correlation: low(ids),
            },
            (SYNCHRONIZATION, &[start_ns, end_ns, ids, context, awaited]) => {
                Record::Synchronization {
                    correlation: low(ids),
                    span: Span { start_ns, end_ns },
                    kind: high(ids),
                    context: low(context),
                    stream: low(awaited),
                    event: high(awaited),
                }
            }
            (ALLOCATION, &[time_ns, address, bytes, ids, kinds]) => Record::Allocation {
                correlation: low(ids),
                time_ns,
                is_release: low(kinds) != 0,
                device: high(ids),
                memory: high(kinds) as u8,
                address,
                bytes,
            },
            (UNAVAILABLE, &[word]) => Record::Unavailable {
                kind: low(word),
                result: high(word),
            },
            (DEVICE, &[index, name, ref properties @ ..]) => Record::Device {
                index: low(index),
                name,
                properties: DeviceProperties::decode(properties.try_into().ok()?),
            },
            (AWAITED, &[correlation, record]) => Record::Awaited {
                correlation: low(correlation),
                stream: low(record),
                recorded_by: high(record),
            },
            (STALL, &[start_ns, end_ns, ids, kind]) => Record::Stall {
                correlation: low(ids),
                span: Span { start_ns, end_ns },
                kind: *[
                    StallKind::LaunchQueueFull,
                    StallKind::LazyLoading,
                    StallKind::Jit,
                ]
                .get(kind as usize)?,
                tid: high(ids),
            },
            (COLLECTIVE, &[correlation, ref collective @ ..]) => Record::Collective {
                correlation: low(correlation),
                collective: Collective::decode(collective.try_into().ok()?),
            },
            (NODE_COLLECTIVE, &[node, ref collective @ ..]) => Record::NodeCollective {
                node,
                collective: Collective::decode(collective.try_into().ok()?),
            },
            (RANGE_START, &[key, time_ns, tid, domain, name]) => Record::RangeStart {
                key,
                time_ns,
                tid: low(tid),
                domain,
                name,
            },
            (RANGE_END, &[key, time_ns]) => Record::RangeEnd { key, time_ns },
            (MARKER, &[kind, time_ns, domain, name]) => Record::Marker {
                kind: *[
                    MarkerKind::Range,
                    MarkerKind::Kernel,
                    MarkerKind::Graph,
                    MarkerKind::ProfilerRequest,
                    MarkerKind::ProfilerStart,
                    MarkerKind::ProfilerStop,
                ]
                .get(kind as usize)?,
                time_ns,
                domain,
                name,
            },
            (CALL, &[start_ns, end_ns, ids, is_driver, name]) => Record::Call {
                correlation: low(ids),
                span: Span { start_ns, end_ns },
                tid: high(ids),
                is_driver: is_driver != 0,
                name,
            },
            (
                _,
                &[
                    start_ns,
                    end_ns,
                    ids,
                    queue,
                    graph,
                    graph_node,
                    ref work @ ..,
                ],
            ) => Record::Operation {
                correlation: low(ids),
                span: Span { start_ns, end_ns },
                device: high(ids),
                context: low(queue),
                stream: high(queue),
                graph: low(graph),
                graph_node,
                work: Work::decode(kind, work)?,
            },
            _ => return None,
        })
    }
}

impl Work {
    fn decode(kind: u8, words: &[u64]) -> Option<Self> {
        Some(match (kind, words) {
            (KERNEL, &[name, x, y, z, resources]) => Self::Kernel {
                name,
                grid: [x, y, z].map(low),
                block: [x, y, z].map(high),
                registers_per_thread: low(resources),
                shared_memory_bytes: high(resources),
            },
            (COPY, &[bytes, kinds, peers]) => {
                let [kind, source, destination, has_peers] = low(kinds).to_le_bytes();
                Self::Copy {
                    kind,
                    source,
                    destination,
                    bytes,
                    peers: (has_peers != 0).then_some([low(peers), high(peers)]),
                }
            }
            (MEMSET, &[bytes]) => Self::Memset { bytes },
            _ => return None,
        })
    }
}

impl Collective {
    fn encode(self) -> [u64; 4] {
        let size = pair(self.size, self.bytes.is_some().into());
        [self.name, self.group, size, self.bytes.unwrap_or(0)]
    }

    fn decode([name, group, size, bytes]: [u64; 4]) -> Self {
        Self {
            name,
            group,
            size: low(size),
            bytes: (high(size) != 0).then_some(bytes),
        }
    }
}

impl DeviceProperties {
    fn encode(self) -> [u64; 7] {
        [
            (self.uuid >> 64) as u64,
            self.uuid as u64,
            pair(self.compute_major, self.compute_minor),
            self.multiprocessors.into(),
            pair(
                self.threads_per_multiprocessor,
                self.blocks_per_multiprocessor,
            ),
            pair(
                self.registers_per_multiprocessor,
                self.shared_bytes_per_multiprocessor,
            ),
            self.memory_bytes,
        ]
    }

    fn decode(words: [u64; 7]) -> Self {
        let [first, last, compute, count, tasks, storage, memory_bytes] = words;
        Self {
            uuid: u128::from(first) << 64 | u128::from(last),
            compute_major: low(compute),
            compute_minor: high(compute),
            multiprocessors: low(count),
            threads_per_multiprocessor: low(tasks),
            blocks_per_multiprocessor: high(tasks),
            registers_per_multiprocessor: low(storage),
            shared_bytes_per_multiprocessor: high(storage),
            memory_bytes,
        }
    }
}

fn pair(low: u32, high: u32) -> u64 {
    u64::from(low) | u64::from(high) << 32
}

fn low(word: u64) -> u32 {
    word as u32
}

fn high(word: u64) -> u32 {
    (word >> 32) as u32
}
