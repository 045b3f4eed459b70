//! What the library says of a call as it is made, kept until CUPTI's record of that call's effect comes.

use std::collections::BTreeMap;

/// Far more than can be under way. The oldest go first, as some calls never get a record.
const MOST_KEPT: usize = 1 << 17;

pub(super) struct Annotations<T>(BTreeMap<u64, T>);

impl<T> Default for Annotations<T> {
    fn default() -> Self {
        Self(BTreeMap::new())
    }
}

impl<T> Annotations<T> {
    pub fn insert(&mut self, correlation: u64, annotation: T) {
        self.0.insert(correlation, annotation);
        if self.0.len() > MOST_KEPT {
            self.0.pop_first();
        }
    }

    pub fn take(&mut self, correlation: u64) -> Option<T> {
        self.0.remove(&correlation)
    }
}
