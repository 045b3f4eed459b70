//! Puts stacks into a capture's dictionary, and names only the frames that are new to it.

use std::ops::Range;
use std::sync::Arc;

use profd_capture::model::WaitState;
use profd_capture::{Encoder, FrameId, StackId};
use profd_symbols::Detail;
use profd_unwind::python::Code;
use rustc_hash::FxHashMap;

use super::RawStack;
use super::raw::RawFrame;

/// What a hash table of 65,536 buckets holds.
const MOST_PLACES: usize = 57_000;

/// A module's id and an address in it, or the address of a Python code object and an offset in it.
type Place = (u64, u64);

#[derive(Default)]
pub(crate) struct StackEncoder {
    /// The encoder's dictionary, in which all these ids hold.
    dictionary: u64,
    /// By [`Detail`]: where each place's frames are in `ids`.
    places: [FxHashMap<Place, Range<u32>>; 2],
    ids: Vec<FrameId>,
    /// Holding them keeps their addresses from being reused.
    codes: Vec<Arc<Code>>,
    /// Many waits share one stack. By its address.
    waits: FxHashMap<(usize, WaitState), (Arc<RawStack>, StackId)>,
    frames: Vec<FrameId>,
}

impl StackEncoder {
    pub fn of_wait(
        &mut self,
        encoder: &mut Encoder,
        stack: &Arc<RawStack>,
        state: WaitState,
    ) -> StackId {
        self.forget_stale(encoder);
        let key = (Arc::as_ptr(stack).addr(), state);
        if let Some(&(_, id)) = self.waits.get(&key) {
            return id;
        }
        let id = self.encode(encoder, stack, Detail::SourceLines, Some(state));
        if Arc::strong_count(stack) > 1 {
            self.waits.insert(key, (Arc::clone(stack), id));
        }
        id
    }

    pub fn of(&mut self, encoder: &mut Encoder, stack: &RawStack, detail: Detail) -> StackId {
        self.forget_stale(encoder);
        self.encode(encoder, stack, detail, None)
    }

    /// Call this now and then, as a stack keeps its files open.
    pub fn release_stacks(&mut self) {
        self.waits.clear();
    }

    fn forget_stale(&mut self, encoder: &Encoder) {
        let places: usize = self.places.iter().map(FxHashMap::len).sum();
        if self.dictionary != encoder.dictionary() || places > MOST_PLACES {
            *self = Self {
                dictionary: encoder.dictionary(),
                ..Self::default()
            };
        }
    }

    fn encode(
        &mut self,
        encoder: &mut Encoder,
        stack: &RawStack,
        detail: Detail,
        wait: Option<WaitState>,
    ) -> StackId {
        let (frames, ids) = (&mut self.frames, &mut self.ids);
        frames.clear();
        for frame in &stack.user {
            let (place, code) = match frame {
                RawFrame::Native { module, address } => {
                    ((stack.modules[*module].id, *address), None)
                }
                RawFrame::Python {
                    code,
                    offset,
                    cell: None,
                    ..
                } => (
                    (Arc::as_ptr(code).addr() as u64, *offset as u64),
                    Some(code),
                ),
                _ => {
                    frame.name(&stack.modules, detail, |named| {
                        frames.push(encoder.frame(named))
                    });
                    continue;
                }
            };
            let known = self.places[detail as usize]
                .entry(place)
                .or_insert_with(|| {
                    let start = ids.len() as u32;
                    frame.name(&stack.modules, detail, |named| {
                        ids.push(encoder.frame(named))
                    });
                    self.codes.extend(code.cloned());
                    start..ids.len() as u32
                });
            frames.extend(known.clone().map(|at| ids[at as usize]));
        }
        stack.name_ending(detail, wait, |named| frames.push(encoder.frame(named)));
        encoder.stack(frames)
    }
}
