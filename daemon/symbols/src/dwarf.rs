//! Source lines and inlined functions, for files that carry DWARF.
//!
//! A profile meets few of a library's compilation units, so each is read when it is first needed.

use std::ops::{Deref, Range};
use std::sync::{Arc, Mutex};

use gimli::{CloneStableDeref, EndianReader, LittleEndian, SectionId, StableDeref};
use object::LittleEndian as LE;
use object::elf::SHF_COMPRESSED;
use profd_unwind::Memory;
use rustc_hash::{FxHashMap, FxHashSet};

use crate::elf::{Elf, Section};
use crate::lock;

/// Of all sections together. Larger files get symbol names only.
const LARGEST_DWARF: u64 = 96 << 20;

type Bytes = EndianReader<LittleEndian, Shared>;
type Context = addr2line::Context<Bytes>;

/// Making an `Arc<[u8]>` would copy megabytes.
#[derive(Clone, Debug)]
struct Shared(Arc<Vec<u8>>);

impl Deref for Shared {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.0
    }
}

// SAFETY: the vector is never changed, so its bytes stay where they are when this moves.
unsafe impl StableDeref for Shared {}
// SAFETY: a clone has the same vector.
unsafe impl CloneStableDeref for Shared {}

fn shared(bytes: Vec<u8>) -> Bytes {
    Bytes::new(Shared(Arc::new(bytes)), LittleEndian)
}

/// A section that has a part for each unit. It stays in its file, unless it is compressed.
enum Parted {
    InFile { offset: u64, size: usize },
    Inflated(Bytes),
}

impl Parted {
    fn size(&self) -> usize {
        match self {
            Self::InFile { size, .. } => *size,
            Self::Inflated(bytes) => bytes.len(),
        }
    }

    fn bytes(&self, elf: &Elf, part: Range<usize>) -> Option<Bytes> {
        match self {
            _ if part.end > self.size() => None,
            Self::InFile { offset, .. } => {
                let offset = offset.wrapping_add(part.start as u64);
                elf.source.bytes(offset, part.len()).map(shared)
            }
            Self::Inflated(bytes) => Some(bytes.range(part)),
        }
    }

    fn whole(&self, elf: &Elf) -> Option<Bytes> {
        self.bytes(elf, 0..self.size())
    }

    /// Each part begins with its length.
    fn part_at(&self, elf: &Elf, start: usize) -> Option<Range<usize>> {
        let length = self.bytes(elf, start..start.checked_add(size_of::<u32>())?)?;
        let length = u32::from_le_bytes(*length.first_chunk()?) as usize;
        Some(start..start + size_of::<u32>() + length)
    }
}

pub(crate) struct Dwarf {
    /// Those that all units share.
    sections: gimli::DwarfSections<Bytes>,
    info: Parted,
    lines: Parted,
    /// Addresses, sorted, and where their unit is in `info`. Empty unless it covers every unit.
    index: Vec<(Range<u64>, Range<usize>)>,
    contexts: Mutex<Contexts>,
}

#[derive(Default)]
struct Contexts {
    /// By its offset. None for a unit that refers to others.
    of_units: FxHashMap<usize, Option<Context>>,
    /// The bytes of lines that those have read. Units that all name one part must not each get a copy.
    line_bytes: usize,
    whole: Option<Option<Context>>,
}

pub(crate) struct Scope {
    /// Mangled, or empty.
    pub function: String,
    pub file: String,
    pub line: u32,
}

impl Dwarf {
    pub fn load(elf: &Elf) -> Option<Self> {
        use SectionId::*;
        let (info, lines) = (elf.section(".debug_info")?, elf.section(".debug_line"));
        let size = |section: &Section| section.sh_size.get(LE);
        let is_plain = |section: &&Section| !section.sh_flags.get(LE).contains(SHF_COMPRESSED);
        let bytes = size(info).saturating_add(lines.filter(is_plain).map_or(0, size));
        let Some(mut budget) = LARGEST_DWARF.checked_sub(bytes) else {
            tracing::debug!(bytes, "too much DWARF to read source lines");
            return None;
        };
        let mut read = |section: Option<&Section>| {
            let bytes = section.map_or(Some(Vec::new()), |one| elf.contents(one, budget))?;
            budget -= bytes.len() as u64;
            Some(shared(bytes))
        };
        let sections = gimli::DwarfSections::load(|id| {
            let is_used = matches!(
                id,
                DebugAbbrev
                    | DebugAddr
                    | DebugLineStr
                    | DebugRanges
                    | DebugRngLists
                    | DebugStr
                    | DebugStrOffsets
            );
            read(elf.section(id.name()).filter(|_| is_used)).ok_or(())
        });
        let mut parted = |section: Option<&Section>| match section {
            Some(one) if is_plain(&one) => Some(Parted::InFile {
                offset: one.sh_offset.get(LE),
                size: size(one) as usize,
            }),
            _ => read(section).map(Parted::Inflated),
        };
        let mut dwarf = Self {
            sections: sections.ok()?,
            info: parted(Some(info))?,
            lines: parted(lines)?,
            index: Vec::new(),
            contexts: Mutex::default(),
        };
        let ranges = read(elf.section(".debug_aranges"))?;
        dwarf.index = dwarf.index_from(elf, ranges).unwrap_or_default();
        Some(dwarf)
    }

    /// None if the table leaves out a unit, as it does those that Clang has compiled.
    fn index_from(&self, elf: &Elf, table: Bytes) -> Option<Vec<(Range<u64>, Range<usize>)>> {
        let (mut index, mut units) = (Vec::new(), FxHashSet::default());
        let mut headers = gimli::DebugAranges::from(table).headers();
        while let Some(header) = headers.next().ok()? {
            let unit = self.info.part_at(elf, header.debug_info_offset().0)?;
            units.insert(unit.clone());
            let mut entries = header.entries();
            while let Some(entry) = entries.next().ok()? {
                // The linker leaves the functions that it has dropped at address 0.
                let gimli::Range { begin, end } = entry.range();
                index.extend((begin != 0 && begin < end).then(|| (begin..end, unit.clone())));
            }
        }
        index.sort_by_key(|(addresses, _)| addresses.start);
        let covered: usize = units.iter().map(Range::len).sum();
        (covered == self.info.size()).then_some(index)
    }

    fn context(&self, info: Bytes, lines: Bytes) -> Option<Context> {
        let mut sections = self.sections.borrow(Bytes::clone);
        (sections.debug_info, sections.debug_line) = (info.into(), lines.into());
        Context::from_dwarf(sections).ok()
    }

    fn unit_context(
        &self,
        elf: &Elf,
        unit: Range<usize>,
        line_bytes: &mut usize,
    ) -> Option<Context> {
        let info = self.info.bytes(elf, unit)?;
        let header = gimli::DebugInfo::from(info.clone()).units().next().ok()??;
        let abbreviations = header.abbreviations(&self.sections.debug_abbrev).ok()?;
        let mut attributes = (1..)
            .map_while(|code| abbreviations.get(code))
            .flat_map(gimli::Abbreviation::attributes);
        // Such a reference counts from the start of the section, so it is lost in a part.
        if attributes.any(|attribute| attribute.form() == gimli::DW_FORM_ref_addr) {
            return None;
        }
        let mut root = header.entries_raw(&abbreviations, None).ok()?;
        for &attribute in root.read_abbreviation().ok()??.attributes() {
            let start = root.next_offset().0;
            let attribute = root.read_attribute(attribute).ok()?;
            if let gimli::AttributeValue::DebugLineRef(offset) = attribute.value() {
                // The unit's lines are read alone, so its reference to them becomes 0.
                let part = self.lines.part_at(elf, offset.0)?;
                *line_bytes =
                    Some(*line_bytes + part.len()).filter(|&all| all <= self.lines.size())?;
                let lines = self.lines.bytes(elf, part)?;
                let mut info = info.to_vec();
                info.get_mut(start..root.next_offset().0)?.fill(0);
                return self.context(shared(info), lines);
            }
        }
        self.context(info, shared(Vec::new()))
    }

    /// The functions that hold `address`, outermost first. `elf` is the file that it was loaded from.
    pub fn scopes(&self, elf: &Elf, address: u64) -> Vec<Scope> {
        let Contexts {
            of_units,
            line_bytes,
            whole,
        } = &mut *lock(&self.contexts);
        let before = self
            .index
            .partition_point(|(addresses, _)| addresses.start <= address);
        let of_unit = match self.index[..before].last() {
            Some((addresses, unit)) if addresses.contains(&address) => {
                let read = || self.unit_context(elf, unit.clone(), line_bytes);
                of_units.entry(unit.start).or_insert_with(read).as_ref()
            }
            _ if self.index.is_empty() => None,
            _ => return Vec::new(),
        };
        let read_whole = || self.context(self.info.whole(elf)?, self.lines.whole(elf)?);
        let context = of_unit.or_else(|| whole.get_or_insert_with(read_whole).as_ref());
        let frames = context.and_then(|context| context.find_frames(address).skip_all_loads().ok());
        let mut scopes = Vec::new();
        if let Some(mut frames) = frames {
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
