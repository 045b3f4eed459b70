//! What the samples of page faults say of where a process's memory rose.
//!
//! The heap is sampled apart from the rest. So a sample can stand for 70 kB on one side and for many
//! megabytes on the other, and what stayed must be held against the rise before it says anything.

use super::evidence::Lines;

/// What would have had this many samples is hardly missed.
const TELLING_SAMPLES: f64 = 5.0;
/// Samples that stand for less of the rise are strays, which say nothing of it.
const TELLING_SHARE: f64 = 0.25;

#[derive(Default)]
pub(super) struct SampledPages {
    /// The part of the rise that came while pages were sampled.
    rise: f64,
    /// Those that stayed.
    pub lines: Lines,
    /// The part of them that CPython's allocator touched first, which hands them out again at once.
    pub reused_bytes: f64,
    /// The part that is in `malloc`'s main heap.
    heap_bytes: f64,
    /// Of all samples, whether they stayed or not: their number, and the heap's number and bytes.
    count: u64,
    heap_count: u64,
    heap_touched_bytes: f64,
}

impl SampledPages {
    pub fn of_rise(rise: f64) -> Self {
        Self {
            rise,
            ..Self::default()
        }
    }

    pub fn count(&mut self, bytes: u64, is_in_heap: bool, stays: bool) {
        self.count += 1;
        if is_in_heap {
            self.heap_count += 1;
            self.heap_touched_bytes += bytes as f64;
            self.heap_bytes += if stays { bytes as f64 } else { 0.0 };
        }
    }

    pub fn absorb(&mut self, other: &Self) {
        self.rise += other.rise;
        self.lines.absorb(&other.lines);
        self.reused_bytes += other.reused_bytes;
        self.heap_bytes += other.heap_bytes;
        self.count += other.count;
        self.heap_count += other.heap_count;
        self.heap_touched_bytes += other.heap_touched_bytes;
    }

    fn staying_bytes(&self) -> f64 {
        self.lines.bytes as f64 + self.lines.starting_bytes as f64
    }

    /// Whether enough of them stayed to say what the rise is made of.
    pub fn are_telling(&self) -> bool {
        self.staying_bytes() >= TELLING_SHARE * self.rise
    }

    /// The part of the rise that no sample shows is taken to be in the heap, where growth usually is,
    /// unless it could hardly have been missed there.
    pub fn heap_share(&self) -> f64 {
        let whole = self.staying_bytes().max(self.rise);
        let unseen = whole - self.staying_bytes();
        let is_heap_sparse =
            unseen * (self.heap_count as f64) < TELLING_SAMPLES * self.heap_touched_bytes;
        if self.count == 0 || is_heap_sparse {
            (self.heap_bytes + unseen) / whole
        } else if self.are_telling() {
            self.heap_bytes / self.staying_bytes()
        } else {
            self.heap_bytes / whole
        }
    }
}
