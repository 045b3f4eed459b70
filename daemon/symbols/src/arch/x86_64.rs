//! x86-64: how its ELF files are marked, and how its calls are encoded.

pub(crate) const MACHINE: object::elf::Machine = object::elf::EM_X86_64;
/// The end of the header of Go's table: the size of the shortest instruction, and of a pointer.
pub(crate) const GO_SIZES: [u8; 2] = [1, 8];

/// Opcodes: a direct call, and a call and a jump through a word in memory.
pub(crate) const CALL: u8 = 0xe8;
pub(crate) const CALL_THROUGH: [u8; 2] = [0xff, 0x15];
pub(crate) const JUMP_THROUGH: [u8; 2] = [0xff, 0x25];
/// The size of an entry of the procedure linkage table.
pub(crate) const STUB_BYTES: u64 = 16;

/// The address that is named by the instruction at `address`, whose `code` begins with `opcode`.
pub(crate) fn target(code: &[u8], opcode: &[u8], address: u64) -> Option<u64> {
    let distance = i32::from_le_bytes(*code.get(opcode.len()..)?.first_chunk()?);
    let next = address.wrapping_add(opcode.len() as u64 + 4);
    Some(next.wrapping_add_signed(distance.into()))
}

/// `R_X86_64_DTPMOD64`, by which the loader stores the id of a file's thread-local storage.
pub(crate) const MODULE_ID_RELOCATION: u64 = 16;
