//! The writer's dictionary: gives strings, frames and stacks their indices.

use std::hash::BuildHasher;
use std::sync::Arc;

use rustc_hash::{FxBuildHasher, FxHashMap};

use crate::codes::Coded;
use crate::dictionary::{MAX_DEPTH, MAX_ENTRIES, MAX_TEXT_BYTES, remark};
use crate::model::{Frame, FrameKind, Stack};
use crate::stack_cache::StackCache;
use crate::table::Cell::{Delta, Plain};
use crate::table::TableWriter;
use crate::wire;

const MAX_STRING_BYTES: usize = 128 << 10;
/// The most that a frame and its node take in a chunk.
const ENTRY_BYTES: usize = 48;
const OMITTED: &str = "[frames omitted]";
const MAX_RECENT_FRAMES: usize = 14_000;
const RECENT_NAMES: usize = 512;

type FrameAddresses = ([usize; 3], u64, u32, FrameKind, bool);

/// Holds for as long as the encoder's [dictionary](crate::Encoder::dictionary) does.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct FrameId(u32);

/// As [`FrameId`]. The default is the empty stack.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct StackId(pub(crate) u32);

#[derive(Default)]
pub struct Interner {
    strings: FxHashMap<Arc<str>, u32>,
    /// As `recent_frames`, for the names in events. An address decides its slot.
    recent_names: Vec<Option<(Arc<str>, u64)>>,
    text_bytes: usize,
    frames: FxHashMap<Frame, FrameId>,
    /// Recent frames by the addresses of their names, which spares hashing the names. Holding a
    /// frame keeps those addresses from being reused.
    recent_frames: FxHashMap<FrameAddresses, (Frame, FrameId)>,
    /// From (parent stack, frame) to a stack. Stack 0 is empty, and stack n ends in node n - 1.
    nodes: FxHashMap<(u32, FrameId), u32>,
    /// The frames of the last stack, each with the stack that ends in it. The next often starts alike.
    last: Vec<(FrameId, u32)>,
    stacks: StackCache<StackId>,
    unwritten: Unwritten,
}

/// The entries that no chunk holds yet.
#[derive(Default)]
struct Unwritten {
    first_string: u32,
    first_frame: u32,
    first_node: u32,
    strings: Vec<String>,
    frames: TableWriter,
    nodes: TableWriter,
    bytes: usize,
}

impl Interner {
    #[inline]
    pub fn name(&mut self, text: &Arc<str>) -> u64 {
        let slot = FxBuildHasher.hash_one(text.as_ptr().addr()) as usize % RECENT_NAMES;
        if let Some(Some((known, index))) = self.recent_names.get(slot)
            && Arc::ptr_eq(known, text)
        {
            return *index;
        }
        let index = self.string(text);
        self.recent_names.resize(RECENT_NAMES, None);
        self.recent_names[slot] = Some((Arc::clone(text), index));
        index
    }

    fn string(&mut self, text: &str) -> u64 {
        let mut text = &text[..text.floor_char_boundary(MAX_STRING_BYTES)];
        if let Some(&index) = self.strings.get(text) {
            return index.into();
        }
        // Only a single stack with tens of megabytes of names gets this far without a restart.
        if self.text_bytes > MAX_TEXT_BYTES / 2 {
            text = &text[..text.floor_char_boundary(256)];
        }
        let next = self.strings.len() as u32;
        let index = *self.strings.entry(text.into()).or_insert(next);
        if index == next {
            self.text_bytes += text.len();
            self.unwritten.bytes += text.len() + 4;
            self.unwritten.strings.push(text.to_owned());
        }
        index.into()
    }

    pub fn stack(&mut self, stack: &Stack) -> StackId {
        if stack.is_empty() {
            return StackId::default();
        }
        if let Some(&id) = self.stacks.known(stack) {
            return id;
        }
        let mut stacks = std::mem::take(&mut self.stacks);
        let id = *stacks.get(stack, || {
            let [root, leaf] = kept_ends(stack);
            let remark = (!leaf.is_empty()).then(|| remark(OMITTED));
            let frames = root.iter().chain(&remark).chain(leaf);
            let frames = Vec::from_iter(frames.map(|frame| self.frame(frame)));
            self.stack_of(&frames)
        });
        self.stacks = stacks;
        id
    }

    pub fn stack_of(&mut self, frames: &[FrameId]) -> StackId {
        if let [root, leaf @ [_, ..]] = kept_ends(frames) {
            let remark = self.frame(&remark(OMITTED));
            return self.stack_of(&[root, &[remark], leaf].concat());
        }
        let shared = self.last.iter().zip(frames);
        let shared = shared.take_while(|((old, _), new)| old == *new).count();
        self.last.truncate(shared);
        let mut parent = self.last.last().map_or(0, |&(_, node)| node);
        for &frame in &frames[shared..] {
            let next = self.nodes.len() as u32 + 1;
            let node = *self.nodes.entry((parent, frame)).or_insert(next);
            if node == next {
                let row = [Delta(parent.into()), Plain(frame.0.into())];
                self.unwritten.nodes.next_row().put(row);
                self.unwritten.bytes += ENTRY_BYTES;
            }
            self.last.push((frame, node));
            parent = node;
        }
        StackId(parent)
    }

    pub fn frame(&mut self, frame: &Frame) -> FrameId {
        let names = [&frame.function, &frame.file, &frame.module].map(|name| name.as_ptr().addr());
        let key = (names, frame.offset, frame.line, frame.kind, frame.inlined);
        if let Some(&(_, index)) = self.recent_frames.get(&key) {
            return index;
        }
        if self.recent_frames.len() == MAX_RECENT_FRAMES {
            self.recent_frames.clear();
        }
        let index = self.frame_by_names(frame);
        self.recent_frames.insert(key, (frame.clone(), index));
        index
    }

    fn frame_by_names(&mut self, frame: &Frame) -> FrameId {
        if let Some(&index) = self.frames.get(frame) {
            return index;
        }
        let row = [
            frame.kind.cell(),
            Delta(self.string(&frame.function)),
            Plain(self.string(&frame.file)),
            Plain(frame.line.into()),
            Plain(self.string(&frame.module)),
            Plain(frame.offset),
            Plain(frame.inlined.into()),
        ];
        self.unwritten.frames.next_row().put(row);
        let index = FrameId(self.frames.len() as u32);
        self.frames.insert(frame.clone(), index);
        index
    }

    pub fn unwritten_bytes(&self) -> usize {
        self.unwritten.bytes
    }

    /// True well before a reader's limits, so that one more event always fits.
    pub fn should_restart(&self) -> bool {
        let entries = self.strings.len() + self.frames.len() + self.nodes.len();
        entries > MAX_ENTRIES / 4 || self.text_bytes > MAX_TEXT_BYTES / 4
    }

    /// The entries made since the last call: a chunk with the strings, and the frames and nodes.
    pub fn take_unwritten(&mut self) -> (wire::Chunk, [TableWriter; 2]) {
        let next = Unwritten {
            first_string: self.strings.len() as u32,
            first_frame: self.frames.len() as u32,
            first_node: self.nodes.len() as u32,
            ..Unwritten::default()
        };
        let taken = std::mem::replace(&mut self.unwritten, next);
        let chunk = wire::Chunk {
            first_string: taken.first_string,
            first_frame: taken.first_frame,
            first_node: taken.first_node,
            strings: taken.strings,
            ..wire::Chunk::default()
        };
        (chunk, [taken.frames, taken.nodes])
    }
}

/// The root's end and the leaf's end of a stack that is too deep. Of any other, all and nothing.
fn kept_ends<T>(frames: &[T]) -> [&[T]; 2] {
    let kept = (MAX_DEPTH - 1) / 2;
    match frames.len() > MAX_DEPTH {
        true => [&frames[..kept], &frames[frames.len() - kept..]],
        false => [frames, &[]],
    }
}
