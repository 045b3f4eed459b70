//! Walks a thread's Python frames. `ebpf/bpf/python.h` does the same for a running thread.

use bytemuck::{Pod, Zeroable};

use super::Layout;
use crate::Memory;

/// More than CPython's default recursion limit.
pub const MOST_FRAMES: usize = 1280;
const MOST_THREADS: usize = 4096;
/// Garbage can make each thread's chain as long as the limit.
const MOST_FRAMES_OF_ALL: usize = 64 * MOST_THREADS;
/// From 3.12, frames with this `owner` or a higher one mark an entry into the evaluator.
pub const FIRST_ENTRY_OWNER: u8 = 3;
/// From 3.14, the low bits of a frame's code pointer are tags.
pub const POINTER_TAGS: u64 = 3;

/// The eBPF programs write this struct too.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub struct Frame {
    /// Identifies the code object. 0 in a frame that only carries an anchor.
    pub code: u64,
    /// An address inside the native frame of the evaluator that runs this frame and its callees up
    /// to the previous anchor. 0 if this frame has no anchor.
    pub anchor: u64,
    /// Bytes into the bytecode. Negative before the first instruction.
    pub offset: i64,
    /// The address of its first local variable's value, which for a method is `self`. It may be
    /// anything in code that has no variables.
    pub first_local: u64,
    /// Where the frame itself is, which tells one coroutine from another.
    pub address: u64,
}

#[derive(Clone, Debug, Default)]
pub struct Chain {
    /// From the leaf towards the root.
    pub frames: Vec<Frame>,
    /// The chain was too long, or led to unreadable memory.
    pub broken: bool,
}

/// The frames of the thread whose `pthread_t` is `thread`. `Frame::code` is an address here.
pub fn walk(memory: &impl Memory, layout: &Layout, runtime: u64, thread: u64) -> Chain {
    let reader = Reader { memory, layout };
    let mut chain = Chain::default();
    if let Some(state) = reader.thread_state(runtime, thread) {
        chain.broken = reader.frames(state, &mut chain.frames).is_err();
    }
    chain
}

/// The `pthread_t` of each thread that has frames, with the address of its state.
pub fn thread_states(memory: &impl Memory, layout: &Layout, runtime: u64) -> Vec<(u64, u64)> {
    let reader = Reader { memory, layout };
    let states = reader
        .thread_states(runtime)
        .filter(|&state| reader.has_frames(state));
    states
        .filter_map(|state| Some((reader.field(state, layout.thread_id)?, state)))
        .collect()
}

/// The frames of each thread that has any, with the address of its state.
pub fn walk_all(memory: &impl Memory, layout: &Layout, runtime: u64) -> Vec<(u64, Chain)> {
    let walk = |state| {
        let mut chain = Chain::default();
        walk_state(memory, layout, state, &mut chain);
        (!chain.frames.is_empty()).then_some((state, chain))
    };
    let reader = Reader { memory, layout };
    let mut left = MOST_FRAMES_OF_ALL;
    let fits = |(_, chain): &(u64, Chain)| {
        left = left.saturating_sub(chain.frames.len());
        left > 0
    };
    // The newest thread is listed first, and the main one must not be the first to be left out.
    let oldest_first = Vec::from_iter(reader.thread_states(runtime))
        .into_iter()
        .rev();
    let mut chains = Vec::from_iter(oldest_first.filter_map(walk).take_while(fits));
    chains.reverse();
    chains
}

/// For each thread, its id in its own PID namespace and the addresses of its `count` outermost
/// frames. CPython keeps that id from 3.11.
pub fn outermost_frames(
    memory: &impl Memory,
    layout: &Layout,
    runtime: u64,
    count: usize,
) -> Vec<(u32, Vec<u64>)> {
    let reader = Reader { memory, layout };
    // Garbage can make each thread's chain as long as the limit.
    let mut left = 16 * MOST_FRAMES;
    let of_thread = |state: u64| {
        let caller = |&frame: &u64| reader.field(frame, layout.frame_previous);
        let frames = std::iter::successors(reader.current_frame(state), caller);
        let mut frames =
            Vec::from_iter(frames.take_while(|&at| at != 0).take(MOST_FRAMES.min(left)));
        left = left.checked_sub(frames.len()).filter(|&left| left > 0)?;
        frames.reverse();
        frames.truncate(count);
        Some((reader.field(state, layout.thread_id + 8)?, frames))
    };
    let states = reader.thread_states(runtime).filter(|_| layout.minor >= 11);
    states.filter_map(of_thread).collect()
}

/// The frame at `address`, whether or not a thread is running it. It has no anchor.
pub(super) fn read_frame(memory: &impl Memory, layout: &Layout, address: u64) -> Option<Frame> {
    let reader = Reader { memory, layout };
    let code = reader.field::<u64>(address, layout.frame_code)? & !POINTER_TAGS;
    Some(Frame {
        code,
        offset: reader.offset(address, code)?,
        address,
        ..Frame::zeroed()
    })
}

/// Refills `chain` from the `PyThreadState` at `state`.
pub fn walk_state(memory: &impl Memory, layout: &Layout, state: u64, chain: &mut Chain) {
    chain.frames.clear();
    chain.broken = Reader { memory, layout }
        .frames(state, &mut chain.frames)
        .is_err();
}

/// The chain of frames is too long, or leads to unreadable memory.
struct Broken;

struct Reader<'a, M> {
    memory: &'a M,
    layout: &'a Layout,
}

impl<M: Memory> Reader<'_, M> {
    fn field<T: Pod>(&self, object: u64, offset: u32) -> Option<T> {
        self.memory.value(object.wrapping_add(offset.into()))
    }

    fn list(&self, owner: u64, head: u32, next: u32) -> impl Iterator<Item = u64> {
        std::iter::successors(self.field(owner, head), move |&at| self.field(at, next))
            .take_while(|&address| address != 0)
    }

    fn thread_states(&self, runtime: u64) -> impl Iterator<Item = u64> {
        let layout = self.layout;
        self.list(
            runtime,
            layout.runtime_interpreters,
            layout.interpreter_next,
        )
        .take(MOST_THREADS)
        .flat_map(|owner| self.list(owner, layout.interpreter_threads, layout.thread_next))
        .take(MOST_THREADS)
    }

    fn thread_state(&self, runtime: u64, thread: u64) -> Option<u64> {
        // A state that is being prepared for a new thread briefly bears its creator's id.
        self.thread_states(runtime).find(|&state| {
            self.field(state, self.layout.thread_id) == Some(thread) && self.has_frames(state)
        })
    }

    fn has_frames(&self, state: u64) -> bool {
        self.current_frame(state).is_some_and(|frame| frame != 0)
    }

    fn current_frame(&self, state: u64) -> Option<u64> {
        let pointer = self.field(state, self.layout.thread_frame)?;
        match self.layout.minor {
            11 | 12 => self.field(pointer, self.layout.cframe_frame),
            _ => Some(pointer),
        }
    }

    fn frames(&self, state: u64, frames: &mut Vec<Frame>) -> Result<(), Broken> {
        let layout = self.layout;
        let mut cframe: u64 = self.field(state, layout.thread_frame).ok_or(Broken)?;
        let mut address = self.current_frame(state).ok_or(Broken)?;
        while address != 0 {
            if frames.len() >= MOST_FRAMES {
                return Err(Broken);
            }
            let role: u8 = self.field(address, layout.frame_role).ok_or(Broken)?;
            let mut frame = Frame {
                address,
                ..Frame::zeroed()
            };
            if layout.minor >= 12 && role >= FIRST_ENTRY_OWNER {
                frame.anchor = address;
            } else {
                let tagged: u64 = self.field(address, layout.frame_code).ok_or(Broken)?;
                frame.code = tagged & !POINTER_TAGS;
                frame.offset = self.offset(address, frame.code).ok_or(Broken)?;
                let tagged: u64 = self.field(address, layout.frame_locals).ok_or(Broken)?;
                frame.first_local = tagged & !POINTER_TAGS;
            }
            if layout.minor == 11 && role != 0 {
                frame.anchor = cframe;
                cframe = self.field(cframe, layout.cframe_previous).ok_or(Broken)?;
            }
            frames.push(frame);
            address = self.field(address, layout.frame_previous).ok_or(Broken)?;
        }
        Ok(())
    }

    fn offset(&self, frame: u64, code: u64) -> Option<i64> {
        let layout = self.layout;
        if layout.minor <= 10 {
            let index: i32 = self.field(frame, layout.frame_instruction)?;
            return Some(i64::from(index) * if layout.minor == 10 { 2 } else { 1 });
        }
        let mut bytecode = code.wrapping_add(layout.code_bytecode.into());
        if layout.frame_copy_index != 0 {
            let index: u32 = self.field(frame, layout.frame_copy_index)?;
            let copies: u64 = self.field(code, layout.code_copies)?;
            bytecode = self.field(copies.wrapping_add(8 * u64::from(index)), 8)?;
        }
        let instruction: u64 = self.field(frame, layout.frame_instruction)?;
        Some(instruction.wrapping_sub(bytecode) as i64)
    }
}
