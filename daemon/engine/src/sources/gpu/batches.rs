//! Takes back the batches of records that the sessions have finished with.
//!
//! New ones would each cost their page faults. And the counts of the names and stacks in them stay in
//! one CPU's cache, as only the link's thread changes them.

use std::collections::VecDeque;
use std::sync::Arc;

use super::Records;

/// Each batch wakes two threads, and a larger one would not stay in the CPU's cache.
pub(super) const BATCH_RECORDS: usize = 8192;
/// If a session is further behind than this, it frees its batches itself.
const MOST_LENT: usize = 16;
/// How many more are kept than the next batch needs.
const SPARES: usize = 4;

#[derive(Default)]
pub(super) struct Batches {
    lent: VecDeque<Arc<Records>>,
}

impl Batches {
    /// Leaves an empty batch in place of `full`.
    pub fn lend(&mut self, full: &mut Records) -> Arc<Records> {
        let is_back = |batch: &&Arc<Records>| Arc::strong_count(batch) == 1;
        let back = self.lent.iter().take_while(is_back).count();
        let spare = (self
            .lent
            .drain(..back.saturating_sub(SPARES).max(back.min(1))))
        .next_back();
        let mut empty = spare.and_then(Arc::into_inner).unwrap_or_default();
        empty.clear(BATCH_RECORDS);
        let batch = Arc::new(std::mem::replace(full, empty));
        if self.lent.len() == MOST_LENT {
            self.lent.pop_front();
        }
        self.lent.push_back(Arc::clone(&batch));
        batch
    }
}

#[cfg(test)]
mod tests {
    use super::super::Range;
    use super::*;

    #[test]
    fn a_batch_is_used_again_only_when_nobody_reads_it() {
        let (mut batches, mut records) = (Batches::default(), Records::default());
        let mut lend = |tid| {
            records.ranges.push(Range {
                tid,
                start_ns: 0,
                end_ns: 0,
                domain: Arc::default(),
                name: Arc::default(),
            });
            batches.lend(&mut records)
        };
        let tids = |batch: &Records| Vec::from_iter(batch.ranges.iter().map(|range| range.tid));
        let (first, second) = (lend(1), lend(2));
        let room = first.ranges.as_ptr();
        assert_eq!([tids(&first), tids(&second)], [[1], [2]]);
        drop(first);
        let (third, fourth) = (lend(3), lend(4));
        assert_eq!(
            [tids(&second), tids(&third), tids(&fourth)],
            [[2], [3], [4]]
        );
        assert_eq!(fourth.ranges.as_ptr(), room);

        let stalled = Vec::from_iter((0..100).map(&mut lend));
        drop((second, third, fourth, stalled));
        lend(5);
        assert_eq!(batches.lent.len(), SPARES + 1);
    }
}
