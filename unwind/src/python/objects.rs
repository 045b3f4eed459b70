//! Reads a few facts from objects that were found by other means than a frame.
//!
//! Every object starts with the same header. Its size equals the offset `Layout::bytes_length`.

use std::sync::Arc;

use super::Layout;
use super::code::read_string;
use crate::Memory;

const USUAL_HEADER: u32 = 16;
/// A count of references above this is a pointer, which the allocator wrote when the object died.
const MOST_REFERENCES: u64 = 1 << 20;

pub struct Function {
    /// The qualified name.
    pub name: Arc<str>,
    pub module: Arc<str>,
    pub code: u64,
}

pub struct Objects<'a, M> {
    pub memory: &'a M,
    pub layout: &'a Layout,
}

impl Layout {
    /// Where an object holds the address of its type.
    pub fn object_type(&self) -> u64 {
        u64::from(self.bytes_length).wrapping_sub(8)
    }

    /// The offset in a code object of a byte that the evaluator reads once as a call begins.
    pub fn read_by_each_call(&self) -> u64 {
        /// `co_names`. The bytecode will not do: functions can share it, and loops can jump to its start.
        const NAMES: u32 = 64;
        u64::from(match self.minor {
            ..=10 => NAMES,
            // Each thread runs its own copy of the bytecode, which it finds through this field.
            _ if self.code_copies != 0 => self.code_copies,
            // The first instruction's argument, and not its opcode, which specialisation also writes.
            _ => self.code_bytecode + 1,
        })
    }
}

impl<M: Memory> Objects<'_, M> {
    /// The string to which a field of `object` points.
    pub fn string(&self, object: u64, field: u32) -> Option<Arc<str>> {
        read_string(self.memory, self.layout, self.field(object, field)?)
    }

    /// Freed memory keeps most of what it held, but not a count of references.
    pub fn is_alive(&self, object: u64) -> bool {
        if self.layout.bytes_length == USUAL_HEADER {
            // From 3.14, the upper half holds flags.
            let count = self.field(object, 0).unwrap_or(0);
            return (1..MOST_REFERENCES).contains(&count) || self.is_immortal(count);
        }
        // A free-threaded build counts its owner's references and the others' apart.
        let own = self.memory.value::<u32>(object.wrapping_add(12));
        own.is_some_and(|own| own != 0) || self.field(object, 16).is_some_and(|rest| rest >> 2 != 0)
    }

    fn is_immortal(&self, count: u64) -> bool {
        match self.layout.minor {
            ..=11 => false,
            12 | 13 => count == u64::from(u32::MAX),
            _ => count as u32 >= 1 << 31 && (count >> 32) as u16 == 0,
        }
    }

    /// None if `object` is anything but a plain function.
    pub fn function(&self, object: u64) -> Option<Function> {
        let header = self.layout.bytes_length;
        let class = self.field(object, header.wrapping_sub(8))?;
        let class_name: [u8; 9] = self.memory.value(self.field(class, header + 8)?)?;
        if class_name != *b"function\0" {
            return None;
        }
        let [name, module] = match self.layout.minor {
            ..=9 => [88, 72],
            _ => [24, 88],
        };
        Some(Function {
            name: self.string(object, header + name)?,
            module: self.string(object, header + module).unwrap_or_default(),
            code: self.code_of_function(object)?,
        })
    }

    /// `object` must be a plain function.
    pub fn code_of_function(&self, object: u64) -> Option<u64> {
        let offset = if self.layout.minor <= 9 { 0 } else { 32 };
        self.field(object, self.layout.bytes_length + offset)
    }

    pub(super) fn field(&self, object: u64, offset: u32) -> Option<u64> {
        self.memory.word(object.wrapping_add(offset.into()))
    }
}
