//! Where a file's thread-local variables are.

use object::LittleEndian as LE;
use object::elf::Rela64;
use profd_unwind::Memory;

use crate::Table;
use crate::arch::MODULE_ID_RELOCATION;
use crate::elf::Elf;

/// Only pointers and counters are of interest.
const LARGEST_VARIABLE: u64 = 16;
const MOST_VARIABLES: usize = 1 << 14;
const LONGEST_NAME: usize = 160;

#[derive(Default)]
pub struct ThreadLocals {
    /// The address of a word in which the loader puts the id of the file's storage.
    pub id_address: Option<u64>,
    /// Each small variable's mangled name, and its offset in that storage.
    pub variables: Vec<(String, u64)>,
}

impl ThreadLocals {
    pub(crate) fn of(elf: &Elf) -> Self {
        let mut found = Self::default();
        let (Some((symbols, names)), Some(relocations)) =
            (elf.table(Table::Full), elf.section(".rela.dyn"))
        else {
            return found;
        };
        elf.each_symbol(symbols, |symbol, name, _| {
            if symbol.is_thread_local
                && symbol.size <= LARGEST_VARIABLE
                && found.variables.len() < MOST_VARIABLES
            {
                let mut text = [0; LONGEST_NAME];
                (elf.source).read(names.sh_offset.get(LE).wrapping_add(name.into()), &mut text);
                let text = text.split(|&byte| byte == 0).next().unwrap_or_default();
                (found.variables).push((String::from_utf8_lossy(text).into(), symbol.address));
            }
        });
        elf.stream(relocations, |block, _| {
            let whole = block.len() - block.len() % size_of::<Rela64<LE>>();
            let entries: &[Rela64<LE>] =
                object::slice_from_all_bytes(&block[..whole]).unwrap_or(&[]);
            // With no symbol in its upper half, the entry is about the file itself.
            let own = (entries.iter()).find(|entry| entry.r_info.get(LE) == MODULE_ID_RELOCATION);
            found.id_address = own.map(|entry| entry.r_offset.get(LE));
            if own.is_some() { 0 } else { whole }
        });
        found
    }
}
