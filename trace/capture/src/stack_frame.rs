//! A frame as a record holds it, outside the dictionaries.

use crate::codes::Coded;
use crate::model::Frame;
use crate::proto::StackFrame;
use crate::table::Cell::{Delta, Plain};

impl From<&Frame> for StackFrame {
    fn from(frame: &Frame) -> Self {
        let (Plain(kind) | Delta(kind)) = frame.kind.cell();
        Self {
            kind: kind as u32,
            function: frame.function.to_string(),
            file: frame.file.to_string(),
            line: frame.line,
            module: frame.module.to_string(),
            offset: frame.offset,
            inlined: frame.inlined,
        }
    }
}

impl From<&StackFrame> for Frame {
    fn from(frame: &StackFrame) -> Self {
        Self {
            kind: Coded::from_code(frame.kind.into()),
            function: frame.function.as_str().into(),
            file: frame.file.as_str().into(),
            line: frame.line,
            module: frame.module.as_str().into(),
            offset: frame.offset,
            inlined: frame.inlined,
        }
    }
}
