//! The records of the ring, and their encoding as words.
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
    Watermark { time_ns: u64 },
    /// Comes before the first record that uses `id`.
    Name { id: u64, text: Cow<'a, [u8]> },
    /// A call that should give GPU work has succeeded. The calling thread writes this at once,
    /// whereas the `Call` and the `Operation` come whenever CUPTI delivers them.
    Launch { correlation: u32, start_ns: u64 },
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
        work: Work,
    },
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
    },
    Memset {
        bytes: u64,
    },
}

const STARTED: u8 = 1;
const WATERMARK: u8 = 2;
const NAME: u8 = 3;
const LAUNCH: u8 = 4;
const CALL: u8 = 5;
const KERNEL: u8 = 6;
const COPY: u8 = 7;
const MEMSET: u8 = 8;

impl Record<'_> {
    /// Calls `write` with the record's kind and two runs of words that together are its body.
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
            Self::Launch {
                correlation,
                start_ns,
            } => write(LAUNCH, &[correlation.into(), start_ns], &[]),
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
                work,
            } => {
                let common = [
                    span.start_ns,
                    span.end_ns,
                    pair(correlation, device),
                    pair(context, stream),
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
                    } => {
                        let kinds = u32::from_le_bytes([kind, source, destination, 0]);
                        write(COPY, &common, &[bytes, kinds.into()])
                    }
                    Work::Memset { bytes } => write(MEMSET, &common, &[bytes]),
                }
            }
        }
    }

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
            (LAUNCH, &[correlation, start_ns]) => Record::Launch {
                correlation: low(correlation),
                start_ns,
            },
            (CALL, &[start_ns, end_ns, ids, is_driver, name]) => Record::Call {
                correlation: low(ids),
                span: Span { start_ns, end_ns },
                tid: high(ids),
                is_driver: is_driver != 0,
                name,
            },
            (_, &[start_ns, end_ns, ids, queue, ref work @ ..]) => Record::Operation {
                correlation: low(ids),
                span: Span { start_ns, end_ns },
                device: high(ids),
                context: low(queue),
                stream: high(queue),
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
            (COPY, &[bytes, kinds]) => {
                let [kind, source, destination, _] = low(kinds).to_le_bytes();
                Self::Copy {
                    kind,
                    source,
                    destination,
                    bytes,
                }
            }
            (MEMSET, &[bytes]) => Self::Memset { bytes },
            _ => return None,
        })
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
