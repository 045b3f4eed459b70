//! A bounded cache of answers by address.

use std::sync::Mutex;

use rustc_hash::FxHashMap;

use crate::lock;

/// Answers by address, in a young and an old generation. When the young one is full it replaces the old,
/// so the answers that are in use stay, and those for an address that one sample hit go.
pub struct Memo<T>(Mutex<[FxHashMap<u64, T>; 2]>);

impl<T> Default for Memo<T> {
    fn default() -> Self {
        Self(Mutex::default())
    }
}

impl<T: Clone> Memo<T> {
    /// What a hash table of 8,192 buckets holds.
    const GENERATION: usize = 7168;

    pub fn get(&self, address: u64, compute: impl FnOnce() -> T) -> T {
        let known = {
            let [young, old] = &mut *lock(&self.0);
            if let Some(known) = young.get(&address) {
                return known.clone();
            }
            old.remove(&address)
        };
        let answer = known.unwrap_or_else(compute);
        let [young, old] = &mut *lock(&self.0);
        if young.len() >= Self::GENERATION {
            *old = std::mem::take(young);
        }
        young.insert(address, answer.clone());
        answer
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
        for address in 2..3 * Memo::<&str>::GENERATION as u64 {
            memo.get(address, || "other");
            assert_eq!(memo.get(0, || "again"), "first");
        }
        assert_eq!(memo.get(1, || "again"), "again");
    }
}
