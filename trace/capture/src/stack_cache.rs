//! Does the work for a stack once, however many samples share it.

use std::sync::Arc;

use rustc_hash::FxHashMap;

use crate::model::Stack;

const MAX_HELD_FRAMES: usize = 1 << 18;
const FRAMES_BETWEEN_SWEEPS: usize = 1 << 13;

/// Remembers a value for each recent stack, by the stack's address.
pub struct StackCache<T> {
    /// Holding the stack keeps its address from being reused.
    values: FxHashMap<usize, (Stack, T)>,
    held_frames: usize,
    /// How many the last sweep left.
    swept_frames: usize,
}

impl<T> Default for StackCache<T> {
    fn default() -> Self {
        Self {
            values: FxHashMap::default(),
            held_frames: 0,
            swept_frames: 0,
        }
    }
}

impl<T> StackCache<T> {
    pub(crate) fn known(&self, stack: &Stack) -> Option<&T> {
        (self.values.get(&stack.as_ptr().addr())).map(|(_, value)| value)
    }

    pub fn get(&mut self, stack: &Stack, compute: impl FnOnce() -> T) -> &T {
        if self.held_frames > MAX_HELD_FRAMES {
            *self = Self::default();
        } else if self.held_frames > 2 * self.swept_frames + FRAMES_BETWEEN_SWEEPS {
            // A stack that nobody else holds cannot be asked for again.
            self.values
                .retain(|_, (stack, _)| Arc::strong_count(stack) > 1);
            self.held_frames = self.values.values().map(|(stack, _)| stack.len() + 1).sum();
            self.swept_frames = self.held_frames;
        }
        let entry = self.values.entry(stack.as_ptr().addr());
        let (_, value) = entry.or_insert_with(|| {
            self.held_frames += stack.len() + 1;
            (stack.clone(), compute())
        });
        value
    }
}
