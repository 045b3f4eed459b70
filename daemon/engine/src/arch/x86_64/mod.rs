//! x86-64, with the System V calling convention.

pub(crate) mod attach;

/// What the kernel puts in the place of the start of a probed instruction.
pub(crate) const BREAKPOINT: [u8; 1] = [0xcc];
/// What a call pushes onto the stack.
pub(crate) const RETURN_ADDRESS_BYTES: u64 = 8;

/// The address of the global variable in which `code`, at `address`, stores its first argument.
pub(crate) fn global_stored_by(code: &[u8], address: u64) -> Option<u64> {
    /// `mov [rip + OFFSET], rdi`
    const STORE: [u8; 3] = [0x48, 0x89, 0x3d];
    let operand = code.windows(STORE.len()).position(|bytes| bytes == STORE)? + STORE.len();
    let offset = i32::from_le_bytes(*code[operand..].first_chunk()?);
    let next = address.wrapping_add(operand as u64 + 4);
    next.checked_add_signed(offset.into())
}

/// Has the CPU fetch a value into its cache, and does not wait for it.
#[inline]
pub(crate) fn prefetch<T>(value: &T) {
    use std::arch::x86_64::{_MM_HINT_T0, _mm_prefetch};
    // SAFETY: every x86-64 processor has SSE.
    unsafe { _mm_prefetch::<_MM_HINT_T0>(std::ptr::from_ref(value).cast()) }
}
