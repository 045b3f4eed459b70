//! The reader's dictionary: turns indices back into strings and stacks.

use std::sync::Arc;

use rustc_hash::FxHashMap;

use crate::codes::Coded;
use crate::model::{Frame, FrameKind, Stack};
use crate::table::TableReader;
use crate::{Malformed, wire};

/// The limit on strings, on frames and on nodes in one dictionary.
pub const MAX_ENTRIES: usize = 1 << 20;
pub const MAX_TEXT_BYTES: usize = 64 << 20;
pub const MAX_DEPTH: usize = 4096;

/// Stands for whatever a lost chunk defined.
const LOST: &str = "[damaged]";

pub fn remark(text: &str) -> Frame {
    Frame::named(FrameKind::Synthetic, text.into())
}

/// The entries are in maps because a lost chunk leaves a hole in the indices.
#[derive(Default)]
pub struct Dictionary {
    id: u64,
    strings: FxHashMap<u64, Arc<str>>,
    text_bytes: usize,
    frames: FxHashMap<u64, Frame>,
    /// From a stack to its parent stack and its last frame.
    nodes: FxHashMap<u64, (u64, u64)>,
    stacks: FxHashMap<u64, Stack>,
    cached_frames: usize,
    most_cached_frames: usize,
}

impl Dictionary {
    pub fn caching(most_cached_frames: usize) -> Self {
        Self {
            most_cached_frames,
            ..Self::default()
        }
    }

    /// Moves the chunk's new entries into the dictionary.
    pub fn extend(&mut self, chunk: &mut wire::Chunk) -> Result<(), Malformed> {
        if chunk.dictionary != self.id {
            *self = Self {
                id: chunk.dictionary,
                ..Self::caching(self.most_cached_frames)
            };
        }
        for (index, text) in (chunk.first_string.into()..).zip(chunk.strings.drain(..)) {
            self.text_bytes += text.len();
            if self.text_bytes > MAX_TEXT_BYTES {
                return Err(Malformed);
            }
            insert(&mut self.strings, index, text.into())?;
        }
        let mut frames = TableReader::new(chunk.frames.take().unwrap_or_default())?;
        let mut index = chunk.first_frame.into();
        while let Some(mut row) = frames.next_row() {
            let frame = Frame {
                kind: FrameKind::from_code(row.u64()),
                function: self.string(row.u64()),
                file: self.string(row.u64()),
                line: row.u32(),
                module: self.string(row.u64()),
                offset: row.u64(),
                inlined: row.u64() != 0,
            };
            insert(&mut self.frames, index, frame)?;
            index += 1;
        }
        let mut nodes = TableReader::new(chunk.nodes.take().unwrap_or_default())?;
        let mut stack = chunk.first_node.into();
        while let Some(mut row) = nodes.next_row() {
            stack += 1;
            let (parent, frame) = (row.u64(), row.u64());
            if parent >= stack {
                return Err(Malformed);
            }
            insert(&mut self.nodes, stack, (parent, frame))?;
        }
        Ok(())
    }

    pub fn string(&self, index: u64) -> Arc<str> {
        self.strings
            .get(&index)
            .map_or_else(|| LOST.into(), Arc::clone)
    }

    pub fn stack(&mut self, index: u64) -> Result<Stack, Malformed> {
        if let Some(stack) = self.stacks.get(&index) {
            return Ok(stack.clone());
        }
        let mut frames = Vec::new();
        let mut rest = index;
        while rest != 0 {
            if frames.len() == MAX_DEPTH {
                return Err(Malformed);
            }
            let node = self.nodes.get(&rest);
            let frame = node.and_then(|(_, frame)| self.frames.get(frame));
            frames.push(frame.map_or_else(|| remark(LOST), Frame::clone));
            rest = node.map_or(0, |&(parent, _)| parent);
        }
        if self.cached_frames > self.most_cached_frames {
            self.stacks.clear();
            self.cached_frames = 0;
        }
        self.cached_frames += frames.len() + 1;
        let stack: Stack = frames.into_iter().rev().collect();
        self.stacks.insert(index, stack.clone());
        Ok(stack)
    }
}

fn insert<T>(entries: &mut FxHashMap<u64, T>, index: u64, entry: T) -> Result<(), Malformed> {
    if index > MAX_ENTRIES as u64 {
        return Err(Malformed);
    }
    entries.insert(index, entry);
    Ok(())
}
