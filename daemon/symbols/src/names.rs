//! Names an address from the best source that a file has.

use std::sync::{Arc, OnceLock};

use profd_capture::model::{Frame, FrameKind};

use crate::by_address::Functions;
use crate::dwarf::Dwarf;
use crate::elf::Elf;
use crate::go::GoTable;
use crate::symbols::Table;
use crate::{Root, debug_file, demangle};

/// How much symbolization finds out.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Detail {
    /// Function names alone.
    Symbols,
    /// Also source lines and inlined functions. DWARF takes tens of megabytes of memory a file.
    SourceLines,
}

/// The file in which addresses are named.
pub(crate) struct ModuleFile<'a> {
    pub elf: &'a Elf,
    pub path: &'a Arc<str>,
    pub go: Option<&'a GoTable>,
    pub is_python: bool,
}

pub(crate) struct Names {
    /// From a separate debug file or MiniDebugInfo, with the file that holds its names.
    separate: Option<(Elf, Option<Functions>)>,
    /// `separate` is a debug file, and so has the DWARF.
    has_debug_file: bool,
    own: Option<Functions>,
    /// Every function has a symbol, so one without a size ends where the next begins.
    is_complete: bool,
    dwarf: OnceLock<Option<Dwarf>>,
}

impl Names {
    pub fn load(module: &ModuleFile, root: Option<&Arc<Root>>) -> Self {
        let elf = module.elf;
        let full = Functions::read(elf, Table::Full);
        let has_dwarf = elf.section(".debug_info").is_some();
        let debug_file =
            (root.filter(|_| !has_dwarf)).and_then(|root| debug_file::find(elf, module.path, root));
        let has_debug_file = debug_file.is_some();
        let is_complete = full.is_some() || has_debug_file;
        let separate = debug_file.or_else(|| debug_file::embedded(elf));
        Self {
            separate: separate.map(|elf| {
                let table = Functions::read(&elf, Table::Full);
                (elf, table)
            }),
            has_debug_file,
            own: full.or_else(|| Functions::read(elf, Table::Dynamic)),
            is_complete,
            dwarf: OnceLock::new(),
        }
    }

    /// The function at `address`, and then those inlined into it there.
    pub fn frames(
        &self,
        module: &ModuleFile,
        address: u64,
        function_start: Option<u64>,
        detail: Detail,
    ) -> Vec<Frame> {
        let kind = match module.is_python {
            true => FrameKind::Interpreter,
            false => FrameKind::Native,
        };
        let mut frame = Frame::named(kind, Arc::default());
        frame.module = Arc::clone(module.path);
        let name = self.symbol(module, address, function_start);
        let debug_file = self.separate.as_ref().filter(|_| self.has_debug_file);
        let elf = debug_file.map_or(module.elf, |(elf, _)| elf);
        // Lines inside CPython tell its users nothing, and would cost tens of megabytes.
        let dwarf = (detail == Detail::SourceLines && !module.is_python)
            .then(|| self.dwarf.get_or_init(|| Dwarf::load(elf)));
        let scopes = (dwarf.into_iter().flatten()).flat_map(|dwarf| dwarf.scopes(elf, address));
        let mut frames: Vec<Frame> = (0..)
            .zip(scopes)
            .map(|(depth, scope)| Frame {
                function: match &name {
                    Some(name) if depth == 0 => Arc::clone(name),
                    _ => demangle(&scope.function).into(),
                },
                file: scope.file.into(),
                line: scope.line,
                inlined: depth > 0,
                ..frame.clone()
            })
            .filter(|frame| !frame.function.is_empty())
            .collect();
        if frames.is_empty() {
            match name {
                Some(name) => frame.function = name,
                // The start, where it is known, so that one function's samples add up.
                None => {
                    let start = function_start.unwrap_or(address);
                    frame.offset = module.elf.file_offset(start).unwrap_or(start);
                }
            }
            frames.push(frame);
        }
        frames
    }

    fn symbol(
        &self,
        module: &ModuleFile,
        address: u64,
        function_start: Option<u64>,
    ) -> Option<Arc<str>> {
        if let Some(name) = module.go.and_then(|go| go.name(module.elf, address)) {
            return Some(name.into());
        }
        let reaches = |start| function_start.map_or(self.is_complete, |known| known == start);
        let separate = self
            .separate
            .iter()
            .filter_map(|(elf, table)| Some((elf, table.as_ref()?)));
        let own = self.own.iter().map(|table| (module.elf, table));
        let mut tables = separate.chain(own);
        tables.find_map(|(elf, table)| table.name(elf, address, reaches))
    }
}
