//! Bounded caches.

use std::hash::Hash;
use std::sync::Mutex;

use rustc_hash::FxHashMap;

use crate::lock;

/// Answers in a young and an old generation. When the young one is full it replaces the old, so the
/// answers that are in use stay, and those that one sample asked for go.
/// The default size is what a hash table of 8,192 buckets holds.
pub struct Recent<K, T, const GENERATION: usize = 7168>([FxHashMap<K, T>; 2]);

impl<K, T, const GENERATION: usize> Default for Recent<K, T, GENERATION> {
    fn default() -> Self {
        Self(Default::default())
    }
}

impl<K: Copy + Eq + Hash, T: Clone, const GENERATION: usize> Recent<K, T, GENERATION> {
    #[inline]
    pub fn get(&mut self, key: K, compute: impl FnOnce() -> T) -> T {
        self.known(key, T::clone).unwrap_or_else(|| {
            let answer = compute();
            self.keep(key, answer.clone());
            answer
        })
    }

    /// What `read` makes of the answer. It is not cloned, as that can write to a count that threads share.
    #[inline]
    pub fn known<R>(&mut self, key: K, read: impl FnOnce(&T) -> R) -> Option<R> {
        if let Some(known) = self.0[0].get(&key) {
            return Some(read(known));
        }
        let known = self.0[1].remove(&key)?;
        let result = read(&known);
        self.keep(key, known);
        Some(result)
    }

    pub fn keep(&mut self, key: K, answer: T) {
        let [young, old] = &mut self.0;
        if young.len() >= GENERATION {
            *old = std::mem::take(young);
        }
        young.insert(key, answer);
    }
}

/// Answers by address, which threads share. None waits while another computes.
pub struct Memo<T>(Mutex<Recent<u64, T>>);

impl<T> Default for Memo<T> {
    fn default() -> Self {
        Self(Mutex::default())
    }
}

impl<T: Clone> Memo<T> {
    pub fn get(&self, address: u64, compute: impl FnOnce() -> T) -> T {
        let known = lock(&self.0).known(address, T::clone);
        known.unwrap_or_else(|| {
            let answer = compute();
            lock(&self.0).keep(address, answer.clone());
            answer
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_answer_in_use_stays_and_an_unused_one_goes() {
        let memo = Memo::default();
        assert_eq!(
            [0, 1].map(|address| memo.get(address, || "first")),
            ["first"; 2]
        );
        for address in 2..30_000 {
            memo.get(address, || "other");
            assert_eq!(memo.get(0, || "again"), "first");
        }
        assert_eq!(memo.get(1, || "again"), "again");
    }
}
