//! What a code object says of its function.

use std::sync::Arc;

use super::{Layout, lines};
use crate::Memory;

const LONGEST_STRING: u64 = 4096;
const LARGEST_LINE_TABLE: u64 = 4 << 20;

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Code {
    /// The qualified name, or the plain one before CPython 3.11.
    pub name: Arc<str>,
    pub file: Arc<str>,
    pub minor: u32,
    pub first_line: i32,
    pub line_table: Arc<[u8]>,
}

impl Code {
    /// Reads the code object at `address`.
    pub fn read(memory: &impl Memory, layout: &Layout, address: u64) -> Option<Self> {
        let field = |offset: u32| address.wrapping_add(offset.into());
        let string = |offset| read_string(memory, layout, memory.word(field(offset))?);
        let table = memory.word(field(layout.code_lines))?;
        let table_size = memory.word(table.wrapping_add(layout.bytes_length.into()))?;
        let table = memory.bytes(
            table.wrapping_add(layout.bytes_data.into()),
            table_size.min(LARGEST_LINE_TABLE) as usize,
        )?;
        Some(Self {
            name: string(layout.code_qualified_name)?,
            file: string(layout.code_file)?,
            minor: layout.minor,
            first_line: memory.value(field(layout.code_first_line))?,
            line_table: table.into(),
        })
    }

    /// The line being executed at `offset`. Code that the compiler added has no line of its own,
    /// and gets the function's first.
    pub fn line(&self, offset: i32) -> u32 {
        u32::try_from(offset)
            .ok()
            .and_then(|at| lines::line_at(self.minor, &self.line_table, self.first_line, at))
            .unwrap_or(self.first_line.max(0).unsigned_abs())
    }

    /// Whether this is the code that CPython 3.13 and later run around `__init__`, and hide from
    /// tracebacks.
    pub fn is_trampoline(&self) -> bool {
        &*self.name == "__init__" && &*self.file == "__init__"
    }
}

pub(super) fn read_string(memory: &impl Memory, layout: &Layout, address: u64) -> Option<Arc<str>> {
    let field = |offset: u32| address.wrapping_add(offset.into());
    let state = memory.value::<u32>(field(layout.string_state))? >> layout.string_kind_bit;
    let (width, is_compact, is_ascii) = (state & 7, state & 8 != 0, state & 16 != 0);
    let data = match (is_compact, is_ascii) {
        (true, true) => field(layout.string_ascii_data),
        (true, false) => field(layout.string_compact_data),
        // An instance of a subclass of `str` points to its characters.
        (false, _) => memory.word(field(layout.string_compact_data))?,
    };
    let length = memory.word(field(layout.string_length))?;
    let size = length.min(LONGEST_STRING) * u64::from(width);
    decode_string(width, &memory.bytes(data, size as usize)?)
}

/// The characters of a `str`, stored `width` bytes each.
pub fn decode_string(width: u32, bytes: &[u8]) -> Option<Arc<str>> {
    if !matches!(width, 1 | 2 | 4) {
        return None;
    }
    let text: String = bytes
        .chunks_exact(width as usize)
        .map(|unit| unit.iter().rfold(0, |code, &b| code << 8 | u32::from(b)))
        .map(|code| char::from_u32(code).unwrap_or(char::REPLACEMENT_CHARACTER))
        .collect();
    Some(text.into())
}
