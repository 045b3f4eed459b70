//! All that the unwinder knows of the processor.

mod calls;
mod epilogue;
mod exits;

use std::ops::Range;

use crate::Memory;
pub(crate) use calls::{Call, call_before, leaves_by_jump, locals_before, through_stub};
pub(crate) use epilogue::trace_epilogue;
pub use exits::{Ends, Exit, can_probe, find_ends, find_resumption};

/// Leaf functions may use this many bytes under the stack pointer.
pub const RED_ZONE: u64 = 128;

/// Of the stack pointer at a call.
pub(crate) const STACK_ALIGNMENT: u64 = 16;

// DWARF register numbers, from the System V ABI.
pub(crate) const FP: u8 = 6;
pub(crate) const SP: u8 = 7;
pub(crate) const IP: u8 = 16;
pub(crate) const REGISTER_COUNT: usize = 17;
/// rbx, rbp and r12 to r15.
pub(crate) const CALLEE_SAVED: [u8; 6] = [3, FP, 12, 13, 14, 15];

/// The general registers of one frame. Most are unknown above the leaf.
#[derive(Clone, Copy, Debug, Default)]
pub struct Registers {
    values: [u64; REGISTER_COUNT],
    known: u32,
}

impl Registers {
    /// From the kernel's `struct pt_regs`.
    pub fn from_pt_regs(words: &[u64; 21]) -> Self {
        const INDEX_IN_PT_REGS: [usize; REGISTER_COUNT] =
            [10, 12, 11, 5, 13, 14, 4, 19, 9, 8, 7, 6, 3, 2, 1, 0, 16];
        Self {
            values: INDEX_IN_PT_REGS.map(|index| words[index]),
            known: (1 << REGISTER_COUNT) - 1,
        }
    }

    /// From rbx, rbp, r12 to r15, the stack pointer and the instruction pointer.
    pub fn from_saved(words: &[u64; 8]) -> Self {
        let mut registers = Self::default();
        for (register, &word) in CALLEE_SAVED.into_iter().chain([SP, IP]).zip(words) {
            registers.set(register, Some(word));
        }
        registers
    }

    pub fn ip(&self) -> u64 {
        self.values[usize::from(IP)]
    }

    pub fn sp(&self) -> u64 {
        self.values[usize::from(SP)]
    }

    /// As they were at a breakpoint that has just trapped, if that is what `kernel` handles. The CPU
    /// leaves the instruction pointer a byte further, until the kernel takes it back.
    pub fn before_breakpoint(mut self, kernel: &[impl AsRef<str>]) -> Option<Self> {
        self.set(IP, self.ip().checked_sub(1));
        let mut functions = kernel.iter().map(AsRef::as_ref);
        functions.any(|name| name == "asm_exc_int3").then_some(self)
    }

    /// The first argument of a call or system call that has just been made.
    pub fn first_argument(&self) -> Option<u64> {
        self.get(5)
    }

    pub(crate) fn get(&self, register: u8) -> Option<u64> {
        let value = *self.values.get(usize::from(register))?;
        (self.known & (1 << register) != 0).then_some(value)
    }

    pub(crate) fn set(&mut self, register: u8, value: Option<u64>) {
        self.values[usize::from(register)] = value.unwrap_or(0);
        self.known = self.known & !(1 << register) | u32::from(value.is_some()) << register;
    }

    /// What a caller can rely on if its callee saved nothing.
    pub(crate) fn preserved(&self) -> Self {
        let mask = CALLEE_SAVED.iter().fold(0, |mask, r| mask | 1 << r);
        Self {
            values: self.values,
            known: self.known & mask,
        }
    }
}

/// The stack pointer that the first signal frame in `range` has saved. The kernel puts that frame
/// under the floating-point state, to which it points.
pub fn interrupted_sp(stack: &impl Memory, range: Range<u64>) -> Option<u64> {
    const STATE_ALIGNMENT: u64 = 64;
    const STATE_TO_ITS_POINTER: u64 = 224;
    const STATE_TO_SAVED_SP: u64 = 288;
    let first = range.start.checked_add(STATE_TO_SAVED_SP)? & !(STATE_ALIGNMENT - 1);
    let mut states = (first..range.end).step_by(STATE_ALIGNMENT as usize);
    let state = states.find(|&at| stack.word(at - STATE_TO_ITS_POINTER) == Some(at))?;
    stack.word(state.checked_sub(STATE_TO_SAVED_SP)?)
}
