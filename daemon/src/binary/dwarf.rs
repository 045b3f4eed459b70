//! Source lines and inlined functions, for files that carry DWARF.

use std::sync::{Arc, Mutex};

use gimli::{EndianArcSlice, LittleEndian, SectionId};

use super::elf::Elf;
use crate::lock;

/// Of all sections together, which are held in memory. Larger files get symbol names only.
const LARGEST_DWARF: u64 = 96 << 20;

pub(super) struct Dwarf(Mutex<addr2line::Context<EndianArcSlice<LittleEndian>>>);

pub(super) struct Scope {
    /// Mangled, or empty.
    pub function: String,
    pub file: String,
    pub line: u32,
}

impl Dwarf {
    pub fn load(elf: &Elf) -> Option<Self> {
        use SectionId::{
            DebugLoc, DebugLocLists, DebugMacinfo, DebugMacro, DebugNames, DebugTypes,
        };
        elf.section(".debug_info")?;
        let mut budget = LARGEST_DWARF;
        let sections = gimli::Dwarf::load(|id| {
            let is_used = !matches!(
                id,
                DebugLoc | DebugLocLists | DebugMacinfo | DebugMacro | DebugNames | DebugTypes
            );
            let bytes = match elf.section(id.name()).filter(|_| is_used) {
                Some(section) => elf.contents(section, budget).ok_or(())?,
                None => Vec::new(),
            };
            budget = budget.saturating_sub(bytes.len() as u64);
            Ok::<_, ()>(EndianArcSlice::new(Arc::from(bytes), LittleEndian))
        });
        let context = addr2line::Context::from_dwarf(sections.ok()?).ok()?;
        Some(Self(Mutex::new(context)))
    }

    /// The functions that hold `address`, outermost first.
    pub fn scopes(&self, address: u64) -> Vec<Scope> {
        let context = lock(&self.0);
        let mut scopes = Vec::new();
        if let Ok(mut frames) = context.find_frames(address).skip_all_loads() {
            while let Ok(Some(frame)) = frames.next() {
                let name = frame.function.as_ref().and_then(|f| f.raw_name().ok());
                let location = frame.location.as_ref();
                scopes.push(Scope {
                    function: name.unwrap_or_default().into_owned(),
                    file: location
                        .and_then(|at| at.file)
                        .unwrap_or_default()
                        .to_owned(),
                    line: location.and_then(|at| at.line).unwrap_or(0),
                });
            }
        }
        scopes.reverse();
        scopes
    }
}
