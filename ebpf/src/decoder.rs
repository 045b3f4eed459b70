//! Turns the programs' records into events.

use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;

use profd_unwind::python::{self, Chain, decode_string};
use profd_unwind::{Registers, StackCopy};
use rustc_hash::FxHashMap;

use crate::bytes::{split, text};
use crate::calls::SITE_ID_BITS;
use crate::event::{
    Autograd, Batch, Call, Callers, Counts, Credentials, Event, EventKind, Identity, MemoryEvent,
    PythonCall, Stack, SwitchOut, Tensor, Waker,
};
use crate::kernel_names::KernelNames;
use crate::memory::{MemoryChange, OomKill};
use crate::records::{self, Header};

pub(crate) struct Decoder {
    kernel_names: KernelNames,
    /// By thread: the time of a stack whose pieces are arriving, and those pieces.
    copies: FxHashMap<u32, (u64, StackCopy)>,
    /// A copy that has been unwound. To allocate one of this size for each stack is slow.
    pub spare: Option<StackCopy>,
    /// By thread: the time of a call whose records are arriving, with its tensors.
    calls: FxHashMap<u32, (u64, Vec<Tensor>)>,
    /// By thread: the time and the stack of an event about memory that is still to come.
    memory_stacks: FxHashMap<u32, (u64, Box<Stack>)>,
    /// The kernel reports a kill first, and then the victim's exit.
    last_oom_kill: Option<OomKill>,
}

fn identity(record: &records::Identity) -> Identity {
    Identity {
        inner_tid: record.inner_tid,
        name: text(&record.name),
    }
}

impl Decoder {
    pub(crate) fn new(kernel_names: KernelNames) -> Self {
        Self {
            kernel_names,
            copies: FxHashMap::default(),
            spare: None,
            calls: FxHashMap::default(),
            memory_stacks: FxHashMap::default(),
            last_oom_kill: None,
        }
    }

    /// None for a record that is only part of an event.
    pub(crate) fn decode(&mut self, bytes: &[u8]) -> Option<Event> {
        let (header, _) = split::<Header>(bytes)?;
        let flag = |flag: u32| header.flags & flag != 0;
        let kind = match header.kind {
            records::KIND_PIECE => {
                self.add_piece(bytemuck::try_from_bytes(bytes).ok()?);
                return None;
            }
            records::KIND_TICK => {
                let (record, frames) = split::<records::Stack>(bytes)?;
                EventKind::Tick {
                    identity: identity(&record.base.identity),
                    cpu: record.cpu,
                    weight_ns: record.weight_ns,
                    stack: self.stack(&record, frames),
                }
            }
            records::KIND_SWITCH_OUT | records::KIND_ASLEEP => {
                let (record, _) = split::<records::Switch>(bytes)?;
                let switch = SwitchOut {
                    identity: identity(&record.identity),
                    runnable: flag(records::FLAG_RUNNABLE),
                    throttled: flag(records::FLAG_THROTTLED),
                    site: record.site,
                    stack: split(bytes).map(|(record, frames)| self.stack(&record, frames)),
                };
                match header.kind {
                    records::KIND_ASLEEP => EventKind::Asleep(switch),
                    _ => EventKind::SwitchOut(switch),
                }
            }
            records::KIND_SWITCH_IN => EventKind::SwitchIn,
            records::KIND_WAKE => {
                let (record, _) = split::<records::Wake>(bytes)?;
                EventKind::Wake {
                    waker: (record.waker_tid != 0).then(|| Waker {
                        pid: record.waker_pid,
                        tid: record.waker_tid,
                        name: text(&record.waker_name),
                    }),
                    throttled: flag(records::FLAG_THROTTLED),
                }
            }
            records::KIND_CODE => {
                let (record, line_table) = split::<records::Code>(bytes)?;
                EventKind::Code {
                    id: record.id,
                    address: record.address,
                    code: code(&record, line_table).filter(|_| !flag(records::FLAG_INCOMPLETE)),
                }
            }
            records::KIND_FORK => {
                let (record, _) = split::<records::Fork>(bytes)?;
                EventKind::Fork {
                    child: record.child_pid,
                    child_inner_pid: record.child_inner_pid,
                    shares_memory: flag(records::FLAG_SHARES_MEMORY),
                }
            }
            records::KIND_EXEC => {
                let (records::Exec { uids, gids, .. }, _) = split(bytes)?;
                EventKind::Exec(Credentials { uids, gids })
            }
            records::KIND_EXIT => {
                let status = ExitStatus::from_raw(split::<records::Exit>(bytes)?.0.status as i32);
                // A process that is exiting anyway can be marked as a victim too.
                let is_victim =
                    flag(records::FLAG_OOM_VICTIM) && status.signal() == Some(libc::SIGKILL);
                EventKind::Exit {
                    last_thread: flag(records::FLAG_LAST_THREAD),
                    status: Some(status),
                    oom_kill: self.last_oom_kill.filter(|_| is_victim),
                }
            }
            records::KIND_OOM_KILL => {
                let (record, _) = split::<records::OomKill>(bytes)?;
                self.last_oom_kill = Some(OomKill::of(&self.kernel_names.of(&record.kernel)));
                return None;
            }
            records::KIND_MEMORY_STACK => {
                let (record, frames) = split::<records::Stack>(bytes)?;
                let stack = (header.time_ns, self.stack(&record, frames));
                self.memory_stacks.insert(header.tid, stack);
                return None;
            }
            records::KIND_MEMORY => {
                let (record, rest) = split::<records::Memory>(bytes)?;
                let (change, tag) = MemoryChange::of(&record, rest)?;
                let stack = self.memory_stacks.remove(&header.tid);
                EventKind::Memory(Box::new(MemoryEvent {
                    identity: identity(&record.identity),
                    change,
                    tag,
                    is_in_backward: flag(records::FLAG_IN_BACKWARD),
                    stack: stack.and_then(|(ns, stack)| (ns == header.time_ns).then_some(stack)),
                }))
            }
            records::KIND_PROBE => {
                let (record, _) = split::<records::Probe>(bytes)?;
                EventKind::Probe {
                    identity: identity(&record.identity),
                    id: record.cookie % records::COOKIE_READS_RAISED,
                    label: text(&record.label),
                    callers: Callers {
                        argument: record.argument,
                        site: record.site,
                        subject: record.subject,
                        has_raised: flag(records::FLAG_RAISED),
                        is_nested: flag(records::FLAG_NESTED),
                        batch: flag(records::FLAG_BATCH).then(|| batch(&record)),
                    },
                }
            }
            records::KIND_PYTHON_CALL => {
                let (record, _) = split::<records::PythonCall>(bytes)?;
                EventKind::PythonCall(PythonCall {
                    identity: identity(&record.identity),
                    code: record.code,
                    coroutine: flag(records::FLAG_COROUTINE).then_some(record.frame),
                    is_nested: flag(records::FLAG_NESTED),
                    arguments: record.arguments,
                })
            }
            records::KIND_PYTHON_RETURN => {
                let (record, _) = split::<records::PythonCall>(bytes)?;
                EventKind::PythonReturn {
                    code: record.code,
                    coroutine: flag(records::FLAG_COROUTINE).then_some(record.frame),
                }
            }
            records::KIND_TENSOR => {
                let (record, _) = split::<records::Tensor>(bytes)?;
                self.tensors_at(&header).push(Tensor {
                    slot: record.slot,
                    tag: record.tag,
                    address: record.address,
                    words: record.words,
                    sizes: record.sizes.get(..record.sizes_read as usize)?.to_vec(),
                });
                return None;
            }
            records::KIND_NODE_MADE => {
                let (record, frames) = split::<records::Stack>(bytes)?;
                EventKind::NodeMade {
                    identity: identity(&record.base.identity),
                    node: record.autograd.next.checked_sub(1)?,
                    python: Box::new(chain(&header, frames)),
                }
            }
            records::KIND_CALL => {
                let (record, _) = split::<records::Call>(bytes)?;
                EventKind::Call(Box::new(Call {
                    identity: identity(&record.identity),
                    id: record.cookie % (1 << SITE_ID_BITS),
                    sp: record.sp,
                    top: record.top,
                    flags: record.flags,
                    result: record.result,
                    value: record.value,
                    tensors: std::mem::take(self.tensors_at(&header)),
                }))
            }
            records::KIND_CALLER => {
                let (record, _) = split::<records::Call>(bytes)?;
                EventKind::NewCaller {
                    id: record.cookie % (1 << SITE_ID_BITS),
                    return_address: record.top,
                }
            }
            records::KIND_COUNTERS => {
                let (record, _) = split::<records::Counters>(bytes)?;
                EventKind::Counters(Box::new(Counts {
                    cpu: record.cpu as u32,
                    is_arrival: flag(records::FLAG_ARRIVAL),
                    is_departure: flag(records::FLAG_DEPARTURE),
                    values: record.values,
                }))
            }
            records::KIND_HOLD => {
                let (records::Hold { parent_pid, .. }, _) = split(bytes)?;
                EventKind::Hold {
                    parent: (parent_pid != 0).then_some(parent_pid),
                }
            }
            records::KIND_HOLD_ENDS => EventKind::HoldEnds,
            _ => return None,
        };
        Some(Event {
            time_ns: header.time_ns,
            pid: header.pid,
            tid: header.tid,
            kind,
        })
    }

    /// Drops the pieces of stacks whose last record found no room in the ring.
    pub(crate) fn forget_before(&mut self, time_ns: u64) {
        self.copies.retain(|_, (taken_ns, _)| *taken_ns >= time_ns);
        self.calls.retain(|_, (taken_ns, ..)| *taken_ns >= time_ns);
        (self.memory_stacks).retain(|_, (taken_ns, _)| *taken_ns >= time_ns);
    }

    fn tensors_at(&mut self, header: &Header) -> &mut Vec<Tensor> {
        let call = self.calls.entry(header.tid).or_default();
        if call.0 != header.time_ns {
            *call = (header.time_ns, Vec::new());
        }
        &mut call.1
    }

    fn add_piece(&mut self, piece: &records::Piece) {
        let (time_ns, copy) = self.copies.entry(piece.header.tid).or_default();
        if *time_ns != piece.header.time_ns {
            (*time_ns, *copy) = (piece.header.time_ns, self.spare.take().unwrap_or_default());
            copy.clear();
        }
        copy.add(piece.address, &piece.bytes);
    }

    fn stack(&mut self, record: &records::Stack, python_frames: &[u8]) -> Box<Stack> {
        let header = &record.base.header;
        let copy = self.copies.remove(&header.tid);
        let copy = copy.filter(|(time_ns, _)| *time_ns == header.time_ns);
        let kernel = record.kernel.get(..record.kernel_frames as usize);
        Box::new(Stack {
            kernel: self.kernel_names.of(kernel.unwrap_or_default()),
            registers: (header.flags & records::FLAG_NO_USER_STACK == 0)
                .then(|| Registers::from_pt_regs(&record.registers)),
            initial_sp: record.initial_sp,
            thread_pointer: record.thread_pointer,
            copy: copy.unwrap_or_default().1,
            python: chain(header, python_frames),
            autograd: Autograd {
                counter: record.autograd.counter,
                next: record.autograd.next,
                node: record.autograd.node.checked_sub(1),
            },
        })
    }
}

/// The record's `site` is how many of the tokens' flags its label holds.
fn batch(record: &records::Probe) -> Batch {
    let (tokens, flags) = (
        record.subject,
        record.label.iter().take(record.site as usize),
    );
    let decoded = match flags.take_while(|&&is_wanted| is_wanted != 0).count() as u64 {
        // With no flags, only the last token has an output.
        0 => u64::from(tokens == 1),
        all if all == record.site => tokens,
        some => some,
    };
    Batch { tokens, decoded }
}

fn chain(header: &Header, frames: &[u8]) -> Chain {
    let frames = frames.chunks_exact(size_of::<python::Frame>());
    Chain {
        frames: frames.map(bytemuck::pod_read_unaligned).collect(),
        broken: header.flags & records::FLAG_PYTHON_BROKEN != 0,
    }
}

fn code(record: &records::Code, line_table: &[u8]) -> Option<python::Code> {
    let string =
        |text: &records::Text| decode_string(text.width, text.bytes.get(..text.size as usize)?);
    Some(python::Code {
        name: string(&record.name)?,
        file: string(&record.file)?,
        minor: record.minor,
        first_line: record.first_line,
        line_table: line_table.into(),
    })
}
