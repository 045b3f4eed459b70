//! Native and CPython stack walking as pure functions of registers and bytes.
//!
//! Nothing here does I/O or trusts what it reads: callers supply a [`Memory`], and every loop
//! over the target's data has a bound.

mod memory;
pub mod native;
pub mod python;
mod x86_64;

pub use memory::{Memory, StackCopy};
pub use x86_64::{
    Ends, Exit, RED_ZONE, Registers, can_probe, find_ends, find_resumption, interrupted_sp,
};
