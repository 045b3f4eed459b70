//! Symbol tables, streamed in blocks: libtorch's names alone are over 70 MB.

use memchr::{memchr, memmem, memrchr};
use object::LittleEndian as LE;
use object::elf::{self, Sym64};
use profd_unwind::Memory;

use crate::elf::{Elf, Section};

const BLOCK: usize = 24 << 13;
/// Of either half of a table. A file that claims more is cut off here.
pub(crate) const LARGEST_TABLE: u64 = 1 << 30;
const MOST_MATCHES: usize = 200_000;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Table {
    /// `.symtab`
    Full,
    /// `.dynsym`
    Dynamic,
}

#[derive(Clone, Copy, Debug)]
pub struct Symbol {
    pub address: u64,
    pub size: u64,
    pub is_code: bool,
    /// An IFUNC: the code there only chooses the function, once.
    pub is_resolver: bool,
    /// Its address is an offset in each thread's own storage.
    pub is_thread_local: bool,
}

impl Elf {
    /// The table's symbols and its names.
    pub(crate) fn table(&self, table: Table) -> Option<(&Section, &Section)> {
        let kind = match table {
            Table::Full => elf::SHT_SYMTAB,
            Table::Dynamic => elf::SHT_DYNSYM,
        };
        let symbols = self.sections.iter().find(|s| s.sh_type.get(LE) == kind)?;
        Some((
            symbols,
            self.sections.get(symbols.sh_link.get(LE) as usize)?,
        ))
    }

    /// How many bytes a search of the table reads.
    pub(crate) fn table_size(&self, table: Table) -> u64 {
        let size = |section: &Section| section.sh_size.get(LE);
        self.table(table).map_or(0, |(symbols, names)| {
            size(symbols).saturating_add(size(names))
        })
    }

    /// `visit` gets a block and its offset, and returns how much of the block it has used.
    pub(crate) fn stream(&self, section: &Section, mut visit: impl FnMut(&[u8], u32) -> usize) {
        let size = section.sh_size.get(LE).min(LARGEST_TABLE) as usize;
        let mut block = vec![0; BLOCK.min(size)];
        let mut done = 0;
        while done < size {
            let offset = section.sh_offset.get(LE).wrapping_add(done as u64);
            let length = self.source.read(offset, &mut block).min(size - done);
            match visit(&block[..length], done as u32) {
                0 => break,
                used => done += used,
            }
        }
    }

    /// Visits each defined symbol, with the offset of its name and its place in the table.
    pub(crate) fn each_symbol(&self, symbols: &Section, mut visit: impl FnMut(Symbol, u32, u32)) {
        self.stream(symbols, |block, offset| {
            let whole = block.len() - block.len() % size_of::<Sym64<LE>>();
            let entries: &[Sym64<LE>] =
                object::slice_from_all_bytes(&block[..whole]).unwrap_or(&[]);
            for (entry, place) in entries.iter().zip(offset / size_of::<Sym64<LE>>() as u32..) {
                let index = usize::from(entry.st_shndx.get(LE).0);
                let Some(section) = self.sections.get(index).filter(|_| index != 0) else {
                    continue;
                };
                let is_code = match entry.st_type() {
                    elf::STT_FUNC | elf::STT_GNU_IFUNC => true,
                    // Assembly often leaves out `.type`. Its local labels are not functions.
                    elf::STT_NOTYPE => {
                        section.sh_flags.get(LE).contains(elf::SHF_EXECINSTR)
                            && entry.st_bind() != elf::STB_LOCAL
                    }
                    _ => false,
                };
                let symbol = Symbol {
                    address: entry.st_value.get(LE),
                    size: entry.st_size.get(LE),
                    is_code,
                    is_resolver: entry.st_type() == elf::STT_GNU_IFUNC,
                    is_thread_local: entry.st_type() == elf::STT_TLS,
                };
                visit(symbol, entry.st_name.get(LE), place);
            }
            whole
        });
    }

    pub(crate) fn search(&self, table: Table, needle: &str) -> Vec<(Symbol, String)> {
        let finder = memmem::Finder::new(needle);
        let mut found = self.select(table, |block, take| each_containing(&finder, block, take));
        found.retain(|(_, name)| name.contains(needle));
        found
    }

    pub(crate) fn constants(&self, needle: &str) -> Vec<String> {
        let finder = memmem::Finder::new(needle);
        let found = self.section(".rodata").map(|section| {
            self.strings(section, |block, take| each_containing(&finder, block, take))
        });
        let found = found.into_iter().flatten();
        found
            .map(|(_, text)| String::from_utf8_lossy(&text).into_owned())
            .collect()
    }

    pub(crate) fn filter(
        &self,
        table: Table,
        mut keep: impl FnMut(&[u8]) -> bool,
    ) -> Vec<(Symbol, String)> {
        self.select(table, |block, take| {
            let mut start = 0;
            for end in memchr::memchr_iter(0, block) {
                if keep(&block[start..end]) {
                    take(start, &block[start..end]);
                }
                start = end + 1;
            }
        })
    }

    /// The strings that `pick` takes from blocks of whole ones, with their offsets.
    fn strings(
        &self,
        section: &Section,
        mut pick: impl FnMut(&[u8], &mut dyn FnMut(usize, &[u8])),
    ) -> Vec<(u32, Box<[u8]>)> {
        let mut strings = Vec::new();
        self.stream(section, |block, offset| {
            let whole = memrchr(0, block).map_or(block.len(), |nul| nul + 1);
            pick(&block[..whole], &mut |start, string| {
                strings.push((offset + start as u32, string.into()));
            });
            if strings.len() < MOST_MATCHES {
                whole
            } else {
                0
            }
        });
        strings
    }

    /// The symbols whose names `pick` takes.
    fn select(
        &self,
        table: Table,
        pick: impl FnMut(&[u8], &mut dyn FnMut(usize, &[u8])),
    ) -> Vec<(Symbol, String)> {
        let Some((symbols, names)) = self.table(table) else {
            return Vec::new();
        };
        let strings = self.strings(names, pick);
        let mut found = Vec::new();
        if !strings.is_empty() {
            // A linker may store a name as the end of a longer one.
            self.each_symbol(symbols, |symbol, name, _| {
                let before = strings.partition_point(|(start, _)| *start <= name);
                if let Some((start, string)) = strings[..before].last()
                    && let Some(name) = string.get((name - start) as usize..)
                    && !name.is_empty()
                    && found.len() < MOST_MATCHES
                {
                    found.push((symbol, String::from_utf8_lossy(name).into_owned()));
                }
            });
        }
        found
    }
}

fn each_containing(finder: &memmem::Finder, block: &[u8], take: &mut dyn FnMut(usize, &[u8])) {
    let mut from = 0;
    while from < block.len()
        && let Some(at) = finder.find(&block[from..])
    {
        let start = memrchr(0, &block[..from + at]).map_or(0, |nul| nul + 1);
        let end = memchr(0, &block[from + at..]).map_or(block.len(), |nul| from + at + nul);
        take(start, &block[start..end]);
        from = end + 1;
    }
}
