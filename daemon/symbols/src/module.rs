//! One mapped ELF file, with all that has been read of it.

use std::collections::BTreeSet;
use std::os::fd::BorrowedFd;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Once, OnceLock};

use profd_capture::model::Frame;
use profd_unwind::Memory;
use profd_unwind::native::{self, Rule, UnwindTable};

use crate::callers::calls_to;
use crate::elf::Elf;
use crate::file::PATIENCE;
use crate::functions::{Found, functions_among};
use crate::go::GoTable;
use crate::names::{Detail, ModuleFile, Names};
use crate::{CPython, Memo, Root, Symbol, Table, ThreadLocals};

/// One ELF file. Addresses here are the file's own, before it is relocated.
pub struct Module {
    pub id: u64,
    pub path: Arc<str>,
    pub python: Option<CPython>,
    /// It switches the stacks of Python coroutines, leaving other callers' frames above them.
    pub is_greenlet: bool,
    pub(crate) elf: Elf,
    /// The same file, for the unwinder, which waits only as long as the [`Modules`](crate::Modules)
    /// that opened it.
    elf_with_timeout: Elf,
    /// Where to look for its separate debug file.
    root: Option<Arc<Root>>,
    go: Option<GoTable>,
    unwind_table: OnceLock<Option<UnwindTable>>,
    rules: Memo<Option<Arc<Rule>>>,
    traced_rules: Memo<Option<Arc<Rule>>>,
    spins: Memo<bool>,
    names: OnceLock<Names>,
    /// By [`Detail`].
    frames: [Memo<Arc<[Frame]>>; 2],
    thread_locals: (Once, OnceLock<ThreadLocals>),
}

impl Module {
    pub(crate) fn new(elf: Elf, path: &str, root: Option<Arc<Root>>) -> Self {
        static NEXT_ID: AtomicU64 = AtomicU64::new(1);
        const SMALL_TABLE: u64 = 64 << 10;
        Self {
            id: NEXT_ID.fetch_add(1, Ordering::Relaxed),
            path: path.into(),
            python: CPython::find(&elf),
            is_greenlet: elf.table_size(Table::Dynamic) < SMALL_TABLE
                && !elf.search(Table::Dynamic, "PyInit__greenlet").is_empty(),
            go: GoTable::find(&elf),
            elf: elf.with_patience(PATIENCE),
            elf_with_timeout: elf,
            root,
            unwind_table: OnceLock::new(),
            rules: Memo::default(),
            traced_rules: Memo::default(),
            spins: Memo::default(),
            names: OnceLock::new(),
            frames: Default::default(),
            thread_locals: (Once::new(), OnceLock::new()),
        }
    }

    /// None until they have been read, which the first call starts on another thread.
    pub fn thread_locals(self: &Arc<Self>) -> Option<&ThreadLocals> {
        let (start, found) = &self.thread_locals;
        start.call_once(|| {
            let module = Arc::clone(self);
            let read = move || {
                module
                    .thread_locals
                    .1
                    .set(ThreadLocals::of(&module.elf))
                    .is_ok()
            };
            if std::thread::Builder::new()
                .name("symbols".into())
                .spawn(read)
                .is_err()
            {
                _ = found.set(ThreadLocals::default());
            }
        });
        found.get()
    }

    /// How to find the caller's frame at `address`, by the file's unwind data.
    pub fn rule(&self, address: u64) -> Option<Arc<Rule>> {
        self.rule_from(&self.elf_with_timeout, address)
    }

    fn rule_from(&self, elf: &Elf, address: u64) -> Option<Arc<Rule>> {
        self.rules.get(address, || {
            let go_rule = self.go.as_ref().and_then(|go| go.rule(elf, address));
            let rule = go_rule.or_else(|| {
                let table = self.unwind_table.get_or_init(|| elf.unwind_table());
                table.as_ref()?.rule(elf, address)
            });
            rule.map(Arc::new)
        })
    }

    /// The file's bytes, for a thread that must not wait long for a stalled file system.
    pub fn memory_with_timeout(&self) -> &impl Memory {
        &self.elf_with_timeout
    }

    /// A rule that is derived from the code itself, for where there is no unwind data.
    pub fn epilogue_rule(&self, address: u64) -> Option<Arc<Rule>> {
        let trace = || native::rule_from_epilogue(&self.elf_with_timeout, address).map(Arc::new);
        self.traced_rules.get(address, trace)
    }

    /// The function at `address`, and then those inlined into it there.
    pub fn frames(&self, address: u64, detail: Detail) -> Arc<[Frame]> {
        self.frames[detail as usize].get(address, || {
            let file = ModuleFile {
                elf: &self.elf,
                path: &self.path,
                go: self.go.as_ref(),
                is_python: self.python.is_some(),
            };
            let names = (self.names).get_or_init(|| Names::load(&file, self.root.as_ref()));
            let rule = self.rule_from(&self.elf, address);
            let function_start = rule.map(|rule| rule.function(address).start);
            names.frames(&file, address, function_start, detail).into()
        })
    }

    /// Whether a thread that was interrupted at `address` was in a spin loop.
    pub fn spins_at(&self, address: u64) -> bool {
        (self.spins).get(address, || profd_unwind::is_spinning(self, address))
    }

    /// Looks up one exported name, unless the table is too large to search without delay.
    pub fn export(&self, name: &str) -> Option<Symbol> {
        const LARGEST_TABLE: u64 = 16 << 20;
        if self.elf.table_size(Table::Dynamic) >= LARGEST_TABLE {
            tracing::debug!(path = &*self.path, name, "too many exports to search");
            return None;
        }
        let mut found = self
            .elf_with_timeout
            .search(Table::Dynamic, name)
            .into_iter();
        Some(found.find(|(_, whole)| whole == name)?.0)
    }

    /// The functions whose symbols hold `keyword` and pass `accept`.
    pub fn functions(
        &self,
        tables: &[Table],
        keyword: &str,
        accept: impl Fn(&str) -> bool,
    ) -> Vec<Found> {
        let symbols = tables.iter().flat_map(|table| self.search(*table, keyword));
        functions_among(&Vec::from_iter(symbols), accept)
    }

    /// The entry points of the functions that call the exported one at `function`, directly or through
    /// the linkage tables. It finds functions that have no symbol.
    pub fn callers_of(&self, function: u64) -> Vec<u64> {
        let table = self.unwind_table.get_or_init(|| self.elf.unwind_table());
        let calls = calls_to(&self.elf, function).into_iter();
        let starts = calls.filter_map(|call| table.as_ref()?.function_start(&self.elf, call));
        Vec::from_iter(BTreeSet::from_iter(starts))
    }

    /// The defined symbols whose names contain `needle`.
    pub fn search(&self, table: Table, needle: &str) -> Vec<(Symbol, String)> {
        self.elf.search(table, needle)
    }

    /// The defined symbols whose names `keep` accepts.
    pub fn filter(&self, table: Table, keep: impl FnMut(&[u8]) -> bool) -> Vec<(Symbol, String)> {
        self.elf.filter(table, keep)
    }

    /// The string constants that contain `needle`.
    pub fn constants(&self, needle: &str) -> Vec<String> {
        self.elf.constants(needle)
    }

    /// Where a probe of the instruction at `address` goes. This also brings it into the page cache,
    /// as the kernel would read it with our credentials, which a user's FUSE mount refuses.
    pub fn file_offset(&self, address: u64) -> Option<u64> {
        const COPIED_BY_KERNEL: usize = 16;
        self.read(address, &mut [0; COPIED_BY_KERNEL]);
        self.elf.file_offset(address)
    }

    /// What to add to the file's addresses, if executable memory at `start` maps `offset`.
    pub fn bias(&self, start: u64, offset: u64) -> Option<u64> {
        Some(start.wrapping_sub(self.elf.code_address(offset)?))
    }

    pub fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        self.elf.source.descriptor()
    }
}

impl Memory for Module {
    fn read(&self, address: u64, buffer: &mut [u8]) -> usize {
        self.elf.read(address, buffer)
    }
}
