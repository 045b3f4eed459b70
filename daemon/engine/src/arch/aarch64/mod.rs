//! arm64, with its standard calling convention, AAPCS64.

pub(crate) mod attach;

/// What the kernel puts in the place of a probed instruction: `brk 5`.
pub(crate) const BREAKPOINT: [u8; 4] = 0xd420_00a0_u32.to_le_bytes();
/// What a call pushes onto the stack.
pub(crate) const RETURN_ADDRESS_BYTES: u64 = 0;

/// The address of the global variable in which `code`, at `address`, stores its first argument.
pub(crate) fn global_stored_by(code: &[u8], address: u64) -> Option<u64> {
    let words = Vec::from_iter(
        code.as_chunks()
            .0
            .iter()
            .map(|&word| u32::from_le_bytes(word)),
    );
    // adrp xN, PAGE; str x0, [xN, OFFSET]
    let is_pair = |&[page, store]: &[u32; 2]| {
        page & 0x9f00_0000 == 0x9000_0000 && store & 0xffc0_03ff == 0xf900_0000 | (page & 31) << 5
    };
    let index = words.array_windows().position(is_pair)?;
    let (page, store) = (words[index], words[index + 1]);
    let pages = i64::from((page << 8).cast_signed() >> 13) << 2 | i64::from(page >> 29 & 3);
    // These are pages of 4 KiB, whatever size the kernel uses.
    let own_page = address.wrapping_add(4 * index as u64) & !0xfff;
    (own_page.checked_add_signed(pages << 12)?).checked_add(u64::from(store >> 10 & 0xfff) * 8)
}

/// Has the CPU fetch a value into its cache, and does not wait for it.
#[inline]
pub(crate) fn prefetch<T>(value: &T) {
    let address = std::ptr::from_ref(value);
    // SAFETY: the instruction is a hint, which changes no register and no memory.
    unsafe { std::arch::asm!("prfm pldl1keep, [{}]", in(reg) address, options(nostack, readonly)) }
}
