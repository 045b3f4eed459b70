//! What a frame holds: its variables, the values on its stack, and its bytecode.

use std::sync::Arc;

use super::{Objects, POINTER_TAGS};
use crate::Memory;

const MOST_SLOTS: usize = 512;
const LARGEST_TABLE: u64 = 256 << 10;
const LONGEST_TEXT: usize = 80;

/// Fields of a frame up to 3.10.
const OLD_GLOBALS: u32 = 48;
const OLD_VALUE_STACK: u32 = 64;
/// A block is its kind, its handler and the depth of the value stack.
type Block = [u32; 3];
const MOST_BLOCKS: u32 = 20;

/// Fields of a code object, after the header that all objects have.
const OLD_BYTECODE: u32 = 32;
const OLD_NAMES: u32 = 48;
const OLD_VARIABLE_NAMES: [u32; 3] = [56, 72, 64];
const NAMES: u32 = 16;
const EXCEPTION_TABLE: u32 = 24;
const VARIABLE_NAMES: u32 = 80;

/// One frame of a thread that is asleep. Of one that runs, the answers may be out of date.
pub struct Variables<'a, M> {
    objects: &'a Objects<'a, M>,
    frame: u64,
    pub code: u64,
}

impl<'a, M: Memory> Variables<'a, M> {
    pub fn of(objects: &'a Objects<'a, M>, frame: u64) -> Option<Self> {
        let code = objects.field(frame, objects.layout.frame_code)? & !POINTER_TAGS;
        (objects.class_name(code)? == "code").then_some(Self {
            objects,
            frame,
            code,
        })
    }

    fn is_old(&self) -> bool {
        self.objects.layout.minor <= 10
    }

    /// In the order of their slots: plain variables, cells, and those of enclosing functions.
    fn variable_names(&self) -> Vec<u64> {
        let fields = match self.is_old() {
            true => &OLD_VARIABLE_NAMES[..],
            false => &[VARIABLE_NAMES],
        };
        let names =
            |&field| (self.objects).items(self.objects.member(self.code, field)?, MOST_SLOTS);
        fields.iter().map_while(names).flatten().collect()
    }

    /// An empty slot gives 0, and so does one that holds a small integer in place of a pointer.
    fn slots(&self, address: u64, count: usize) -> Vec<u64> {
        let words = self.objects.words(address, count.min(MOST_SLOTS));
        let pointer = |word: u64| match word & POINTER_TAGS {
            POINTER_TAGS => 0,
            _ => word & !POINTER_TAGS,
        };
        words.into_iter().flatten().map(pointer).collect()
    }

    fn first_slot(&self) -> u64 {
        (self.frame).wrapping_add(self.objects.layout.frame_locals.into())
    }

    /// The variables that have values.
    pub fn locals(&self) -> Vec<(Arc<str>, u64)> {
        let (objects, names) = (self.objects, self.variable_names());
        let values = self.slots(self.first_slot(), names.len());
        let variable = |(name, mut value)| {
            if objects.class_name(value)? == "cell" {
                value = objects.member(value, 0).filter(|&inner| inner != 0)?;
            }
            Some((objects.text(name)?, value))
        };
        names.into_iter().zip(values).filter_map(variable).collect()
    }

    /// The dict of its module.
    pub fn globals(&self) -> Option<u64> {
        let field = match self.objects.layout.minor {
            ..=10 => OLD_GLOBALS,
            11 => 8,
            _ => 24,
        };
        self.objects.field(self.frame, field)
    }

    fn value_stack(&self, depth: usize) -> Vec<u64> {
        let start = match self.is_old() {
            true => self.objects.field(self.frame, OLD_VALUE_STACK),
            false => Some((self.first_slot()).wrapping_add(8 * self.variable_names().len() as u64)),
        };
        start.map_or_else(Vec::new, |start| self.slots(start, depth))
    }

    /// All that its stack has room for. A running frame keeps the top in a register, so some are stale.
    pub fn all_values(&self) -> Vec<u64> {
        let first_line = self.objects.layout.code_first_line;
        let field = first_line.wrapping_sub(if self.is_old() { 8 } else { 4 });
        let size = (self.objects.memory).value::<u32>(self.code.wrapping_add(field.into()));
        self.value_stack(size.unwrap_or(0) as usize)
    }

    /// The values that an exception at `offset` would leave on its stack. None of them is stale, and they
    /// include what each open `with` will call at its end.
    pub fn guarded_values(&self, offset: usize) -> Vec<u64> {
        let depth = match self.is_old() {
            true => self.depth_of_innermost_block(),
            false => {
                (self.bytes(EXCEPTION_TABLE)).and_then(|table| depth_of_handler(&table, offset))
            }
        };
        self.value_stack(depth.unwrap_or(0))
    }

    fn depth_of_innermost_block(&self) -> Option<usize> {
        let memory = self.objects.memory;
        let count_at =
            (self.frame).wrapping_add(u64::from(self.objects.layout.frame_instruction) + 8);
        let count =
            (memory.value::<u32>(count_at)).filter(|count| (1..=MOST_BLOCKS).contains(count))?;
        let innermost = u64::from(count - 1) * size_of::<Block>() as u64;
        let [_, _, depth] = memory.value::<Block>(count_at.wrapping_add(8 + innermost))?;
        Some(depth as usize)
    }

    /// The contents of a field of its code that is a `bytes`.
    fn bytes(&self, field: u32) -> Option<Vec<u8>> {
        let objects = self.objects;
        let bytes = objects.member(self.code, field)?;
        let length = (objects.member(bytes, 0)).filter(|&length| length <= LARGEST_TABLE)?;
        let start = bytes.wrapping_add(objects.layout.bytes_data.into());
        objects.memory.bytes(start, length as usize)
    }

    pub fn bytecode(&self) -> Option<Vec<u8>> {
        if self.is_old() {
            return self.bytes(OLD_BYTECODE);
        }
        let objects = self.objects;
        let words = (objects.member(self.code, 0)).filter(|&words| words <= LARGEST_TABLE / 2)?;
        let start = self.code.wrapping_add(objects.layout.code_bytecode.into());
        objects.memory.bytes(start, 2 * words as usize)
    }

    /// The globals and attributes that its code mentions.
    pub fn names(&self) -> Vec<Arc<str>> {
        let field = if self.is_old() { OLD_NAMES } else { NAMES };
        let tuple = self.objects.member(self.code, field);
        let names = tuple.and_then(|tuple| self.objects.items(tuple, MOST_SLOTS));
        let names = names.into_iter().flatten();
        names.filter_map(|name| self.objects.text(name)).collect()
    }

    /// A number, a bool, None or the start of a string as Python writes it, or else the object's type.
    pub fn describe(&self, object: u64) -> Option<String> {
        let objects = self.objects;
        let class = objects.class_name(object)?;
        let simple = match class.as_str() {
            "NoneType" => Some("None".into()),
            "bool" => (objects.integer(object))
                .map(|value| ["False", "True"][usize::from(value != 0)].into()),
            "int" => objects.integer(object).map(|value| value.to_string()),
            "float" => objects.number(object).map(|value| format!("{value:?}")),
            "str" => objects.text(object).map(|text| {
                let start = String::from_iter(text.chars().take(LONGEST_TEXT));
                let ellipsis = if start.len() < text.len() { "..." } else { "" };
                format!("{start:?}{ellipsis}")
            }),
            _ => None,
        };
        Some(simple.unwrap_or_else(|| format!("<{class}>")))
    }
}

/// From 3.11, each entry of the table is a start, a length, a handler, and a depth with a flag below it.
fn depth_of_handler(table: &[u8], offset: usize) -> Option<usize> {
    const GOES_ON: u8 = 64;
    let numbers = table
        .split_inclusive(|byte| byte & GOES_ON == 0)
        .map(|bytes| {
            (bytes.iter()).fold(0_u32, |number, byte| {
                number << 6 | u32::from(byte % GOES_ON)
            }) as usize
        });
    let numbers = Vec::from_iter(numbers);
    let mut entries = numbers.as_chunks().0.iter();
    let [.., depth] =
        entries.find(|&&[start, length, _, _]| (start..start + length).contains(&(offset / 2)))?;
    Some(depth >> 1)
}
