//! Coroutines that no thread is running, and the calls of functions that can be suspended.
//!
//! From 3.11 a coroutine holds its frame. Before that, the two point to each other.

use super::frames::read_frame;
use super::{FIRST_ENTRY_OWNER, Frame, Layout, Objects, POINTER_TAGS};
use crate::Memory;

const MOST_AWAITS: usize = 64;
const MOST_LOCALS: u32 = 64;
/// `co_flags` of a generator, a coroutine and an asynchronous generator.
const GENERATOR: u32 = 0x20;
const ASYNCHRONOUS: u32 = 0x80 | 0x200;
/// A coroutine's state is this many bytes before its frame. `ebpf/bpf/requests.h` reads it too.
const STATE_BEFORE_FRAME: u64 = 5;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Progress {
    Suspended,
    Running,
    Finished,
}

pub struct Coroutines<'a, M> {
    pub memory: &'a M,
    pub layout: &'a Layout,
}

impl<M: Memory> Coroutines<'_, M> {
    fn field<T: bytemuck::Pod>(&self, object: u64, offset: u32) -> Option<T> {
        self.memory.value(object.wrapping_add(offset.into()))
    }

    fn flags(&self, code: u64) -> u32 {
        let offset = if self.layout.minor <= 10 { 20 } else { 32 };
        (self.field(code, self.layout.bytes_length + offset)).unwrap_or(0)
    }

    /// Whether the code is that of an `async def`.
    pub fn is_asynchronous(&self, code: u64) -> bool {
        self.flags(code) & ASYNCHRONOUS != 0
    }

    pub fn can_suspend(&self, code: u64) -> bool {
        self.flags(code) & (ASYNCHRONOUS | GENERATOR) != 0
    }

    /// The address of a byte that the evaluator reads once as a call of the code begins to run.
    pub fn read_by_each_call(&self, code: u64) -> u64 {
        let first = code.wrapping_add(self.layout.read_by_each_call());
        if self.layout.minor <= 10 || self.layout.code_copies != 0 || !self.can_suspend(code) {
            return first;
        }
        // The instructions before `_co_firsttraceable` only make the coroutine, in another frame.
        let index = self.field::<u8>(code, self.layout.code_bytecode.wrapping_sub(16));
        first.wrapping_add(2 * u64::from(index.unwrap_or(0)))
    }

    /// How far the coroutine has got that began with this frame and code. Its memory may be reused.
    pub fn progress(&self, frame: u64, code: u64) -> Progress {
        let own = self.field::<u64>(frame, self.layout.frame_code);
        let state = own
            .filter(|own| own & !POINTER_TAGS == code)
            .and_then(|_| self.state(frame));
        state.unwrap_or(Progress::Finished)
    }

    fn state(&self, frame: u64) -> Option<Progress> {
        let (is_suspended, is_running) = match self.layout.minor {
            ..=10 => {
                let is_alive = self.object_of(frame)? != 0;
                // In 3.10 a frame that has returned has an empty stack, but its `f_state` tells.
                let is_suspended = match self.layout.minor {
                    10 => self.field::<i8>(frame, self.layout.frame_instruction + 12)? < 0,
                    _ => self.top_of_stack(frame).is_some(),
                };
                // The evaluator is seen to begin a call just before it marks the frame as running.
                let has_begun = self.field::<i32>(frame, self.layout.frame_instruction)? >= 0;
                (is_alive && is_suspended && has_begun, is_alive)
            }
            minor => {
                let state: i8 = self.memory.value(frame.wrapping_sub(STATE_BEFORE_FRAME))?;
                let running = if minor >= 15 { 4 } else { 0 };
                (state < running, state == running)
            }
        };
        Some(match (is_suspended, is_running) {
            (true, _) => Progress::Suspended,
            (_, true) => Progress::Running,
            _ => Progress::Finished,
        })
    }

    /// How far into a coroutine its frame is, from 3.11.
    fn frame_offset(&self) -> u64 {
        u64::from(self.layout.bytes_length) + if self.layout.minor == 11 { 64 } else { 56 }
    }

    fn object_of(&self, frame: u64) -> Option<u64> {
        match self.layout.minor {
            ..=10 => self.field(frame, self.layout.frame_instruction - 8),
            _ => Some(frame.wrapping_sub(self.frame_offset())),
        }
    }

    fn frame_of(&self, coroutine: u64) -> Option<u64> {
        match self.layout.minor {
            ..=10 => self.field(coroutine, self.layout.bytes_length),
            _ => Some(coroutine.wrapping_add(self.frame_offset())),
        }
    }

    /// The address just above a suspended frame's values.
    fn top_of_stack(&self, frame: u64) -> Option<u64> {
        let above = |base: u64, count: u32| {
            let count = u64::try_from(self.field::<i32>(frame, count)?).ok()?;
            Some(base.wrapping_add(8 * count))
        };
        let after_instruction = self.layout.frame_instruction + 8;
        let top = match self.layout.minor {
            ..=9 => self.field(frame, 72),
            10 => above(self.field(frame, 64)?, 80),
            11..=13 => above(
                frame.wrapping_add(self.layout.frame_locals.into()),
                after_instruction,
            ),
            _ => self.field(frame, after_instruction),
        };
        top.filter(|&top| top != 0)
    }

    /// A suspended coroutine's frame, and then those of the coroutines that it awaits in turn. None
    /// if any of them turns out not to be suspended.
    pub fn awaits(&self, frame: u64) -> Option<Vec<Frame>> {
        let type_of = |object: u64| {
            self.memory
                .word(object.wrapping_add(self.layout.object_type()))
        };
        let class = self.object_of(frame).and_then(type_of)?;
        // From 3.15, an index lies above what is awaited.
        let depth = if self.layout.minor >= 15 { 16 } else { 8 };
        let (mut frames, mut next) = (Vec::new(), Some(frame));
        while let Some(frame) = next.filter(|_| frames.len() < MOST_AWAITS) {
            frames.push(read_frame(self.memory, self.layout, frame)?);
            let top = self.top_of_stack(frame)?.wrapping_sub(depth);
            let awaited = self.memory.word(top)? & !POINTER_TAGS;
            next = match type_of(awaited) == Some(class) {
                true => Some(self.frame_of(awaited)?),
                // What a coroutine is sent lands on its stack just before it is marked as running.
                false if frames.len() == 1 && self.is_none(awaited) => return None,
                false => None,
            };
            if self.state(frame)? != Progress::Suspended {
                return None;
            }
        }
        Some(frames)
    }

    fn is_none(&self, object: u64) -> bool {
        let (memory, layout) = (self.memory, self.layout);
        Objects { memory, layout }.class_name(object).as_deref() == Some("NoneType")
    }

    /// The addresses of a frame's variables, from 3.11.
    pub fn locals(&self, frame: u64) -> Vec<u64> {
        let read = || {
            let role: u8 = self.field(frame, self.layout.frame_role)?;
            if self.layout.minor <= 10 || self.layout.minor >= 12 && role >= FIRST_ENTRY_OWNER {
                return None;
            }
            let code = self.field::<u64>(frame, self.layout.frame_code)? & !POINTER_TAGS;
            let count: u32 = self.field(code, self.layout.code_first_line + 4)?;
            let start = frame.wrapping_add(self.layout.frame_locals.into());
            self.memory
                .bytes(start, 8 * count.min(MOST_LOCALS) as usize)
        };
        let bytes = read().unwrap_or_default();
        let words = bytes
            .as_chunks()
            .0
            .iter()
            .map(|word| u64::from_ne_bytes(*word));
        (words
            .map(|word| word & !POINTER_TAGS)
            .filter(|&word| word != 0))
        .collect()
    }
}
