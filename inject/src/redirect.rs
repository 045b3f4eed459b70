//! Sends the calls that other modules make to a library's functions to functions of ours.
//!
//! No code is changed. The library's symbol table gets the new addresses, which covers `dlsym`, lazy
//! binding and modules that are loaded later. Modules that are bound already get them in their
//! global offset tables. Only an address that someone has taken from `dlsym` before is out of reach.

use std::ffi::{CStr, c_void};
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Release;

use libc::{Elf64_Phdr, Elf64_Rela, Elf64_Sym};

use crate::loader::{find_module, symbol_at};

const DT_PLTRELSZ: usize = 2;
const DT_RELA: usize = 7;
const DT_RELASZ: usize = 8;
const DT_JMPREL: usize = 23;
const DT_RELACOUNT: usize = 0x6fff_fff9;

pub struct Redirection<'a> {
    pub name: &'a CStr,
    /// What `dlsym` gives for the name.
    pub from: usize,
    pub to: usize,
}

/// Lasts for the life of the process. Whatever cannot be written is left as it is.
///
/// # Safety
/// Each `to` can be called in place of its `from`, and neither is ever unloaded.
pub unsafe fn redirect(redirections: &[Redirection]) {
    let symbols = Vec::from_iter(redirections.iter().filter_map(|redirection| {
        let value = symbol_value(redirection)?;
        Some((value, redirection.to.wrapping_sub(redirection.from)))
    }));
    for_each_module(|module| {
        for &(value, distance) in &symbols {
            if let Some(word) = module.word(value) {
                word.write(word.read().wrapping_add(distance));
            }
        }
    });
    // This waits for a `dlopen` in progress. Later ones bind to the new addresses, so no module is
    // written to below while the loader is still relocating it.
    // SAFETY: a null name stands for the main program, which is loaded.
    unsafe { libc::dlopen(std::ptr::null(), libc::RTLD_LAZY) };
    for_each_module(|module| {
        for slot in module.imports().filter_map(|slot| module.word(slot)) {
            let bound_to = slot.read();
            if let Some(redirection) = redirections.iter().find(|one| one.from == bound_to) {
                slot.write(redirection.to);
            }
        }
    });
}

/// The address of the value in the function's entry of its library's symbol table.
fn symbol_value(redirection: &Redirection) -> Option<usize> {
    let (name, symbol) = symbol_at(redirection.from as *const c_void)?;
    // SAFETY: the name is a C string in the library, which stays loaded.
    let is_found = unsafe { CStr::from_ptr(name) } == redirection.name;
    is_found.then(|| symbol as usize + std::mem::offset_of!(Elf64_Sym, st_value))
}

/// A module that the loader keeps from being unloaded.
struct Module<'a> {
    bias: usize,
    headers: &'a [Elf64_Phdr],
}

impl Module<'_> {
    fn segments(&self, kind: u32) -> impl Iterator<Item = (std::ops::Range<usize>, u32)> {
        let headers = self.headers.iter().filter(move |one| one.p_type == kind);
        headers.map(|header| {
            let start = self.bias.wrapping_add(header.p_vaddr as usize);
            (start..start + header.p_memsz as usize, header.p_flags)
        })
    }

    /// None unless the module has a readable word there.
    fn word(&self, address: usize) -> Option<Word<'_>> {
        let (_, flags) =
            (self.segments(libc::PT_LOAD)).find(|(span, _)| span.contains(&address))?;
        let is_usable = address.is_multiple_of(size_of::<usize>()) && flags & libc::PF_R != 0;
        is_usable.then_some(Word {
            module: self,
            address,
            flags,
        })
    }

    fn dynamic_entry(&self, tag: usize) -> Option<usize> {
        let (section, _) = self.segments(libc::PT_DYNAMIC).next()?;
        let read = |address| Some(self.word(address)?.read());
        let mut entries = (section.step_by(2 * size_of::<usize>()))
            .take_while(|&entry| read(entry).is_some_and(|tag| tag != 0));
        read(entries.find(|&entry| read(entry) == Some(tag))? + size_of::<usize>())
    }

    fn relocations(&self, start_tag: usize, bytes_tag: usize) -> Option<&[Elf64_Rela]> {
        let (start, bytes) = (
            self.dynamic_entry(start_tag)?,
            self.dynamic_entry(bytes_tag)?,
        );
        // glibc adds the bias to the entry only if the section is writable.
        let start = self
            .word(start)
            .or(self.word(start.wrapping_add(self.bias)))?
            .address;
        // SAFETY: this is a table that the loader has read, in a module that stays loaded.
        Some(unsafe { std::slice::from_raw_parts(start as _, bytes / size_of::<Elf64_Rela>()) })
    }

    /// The places where the loader puts the addresses of symbols.
    fn imports(&self) -> impl Iterator<Item = usize> {
        let calls = self.relocations(DT_JMPREL, DT_PLTRELSZ);
        // Most of a large library's relocations name no symbol, and those come first.
        let relative = self.dynamic_entry(DT_RELACOUNT).unwrap_or(0);
        let data = (self.relocations(DT_RELA, DT_RELASZ)).and_then(|all| all.get(relative..));
        (calls.into_iter().chain(data).flatten())
            .filter(|relocation| relocation.r_info >> 32 != 0)
            .map(|relocation| self.bias.wrapping_add(relocation.r_offset as usize))
    }
}

struct Word<'a> {
    module: &'a Module<'a>,
    address: usize,
    /// Those of its segment.
    flags: u32,
}

impl Word<'_> {
    fn read(&self) -> usize {
        // SAFETY: the word is aligned, readable and in a module that stays loaded.
        unsafe { (self.address as *const usize).read_volatile() }
    }

    fn write(&self, value: usize) {
        // SAFETY: `sysconf` has no preconditions.
        let page_bytes = unsafe { libc::sysconf(libc::_SC_PAGESIZE) } as usize;
        let page_of = |address: usize| address - address % page_bytes;
        let page = page_of(self.address);
        let is_read_only = self.flags & libc::PF_W == 0
            || (self.module.segments(libc::PT_GNU_RELRO))
                .any(|(span, _)| (page_of(span.start)..page_of(span.end)).contains(&page));
        // Before CUPTI 13 the symbol table shares its segment with code, which must stay executable.
        let protection = match self.flags & libc::PF_X {
            0 => libc::PROT_READ,
            _ => libc::PROT_READ | libc::PROT_EXEC,
        };
        // SAFETY: the page is the module's, and never has fewer rights than the loader gave it.
        let protect = |rights| unsafe { libc::mprotect(page as _, page_bytes, rights) } == 0;
        if is_read_only && !protect(protection | libc::PROT_WRITE) {
            return;
        }
        // SAFETY: the word is aligned and writable. Other threads see one address or the other.
        unsafe { AtomicUsize::from_ptr(self.address as _) }.store(value, Release);
        if is_read_only {
            protect(protection);
        }
    }
}

fn for_each_module(mut visit: impl FnMut(&Module)) {
    find_module(|module| {
        visit(&Module {
            bias: module.dlpi_addr as usize,
            // SAFETY: the loader gives this many headers.
            headers: unsafe {
                std::slice::from_raw_parts(module.dlpi_phdr, module.dlpi_phnum.into())
            },
        });
        None::<()>
    });
}
