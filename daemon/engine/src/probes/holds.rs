//! The threads that wait for their probes. They spin meanwhile, and that is not the job's work.

use profd_ebpf::MOST_HELD_NS;
use rustc_hash::FxHashMap;

/// By thread: when its hold began. It lasts no longer than the limit, if the event of its end is lost.
#[derive(Default)]
pub(crate) struct Holds(FxHashMap<u32, u64>);

impl Holds {
    pub fn begin(&mut self, tid: u32, time_ns: u64) {
        self.0
            .retain(|_, start_ns| *start_ns + MOST_HELD_NS > time_ns);
        // Two sessions can each begin a hold at one instruction, and those end together.
        self.0.entry(tid).or_insert(time_ns);
    }

    /// Returns when it began.
    pub fn end(&mut self, tid: u32) -> Option<u64> {
        self.0.remove(&tid)
    }

    pub fn has(&self, tid: u32, time_ns: u64) -> bool {
        self.0
            .get(&tid)
            .is_some_and(|&start_ns| time_ns < start_ns + MOST_HELD_NS)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn holds_that_end_together_count_from_the_first() {
        let mut holds = Holds::default();
        holds.begin(1, 10);
        holds.begin(1, 20);
        assert_eq!([holds.end(1), holds.end(1)], [Some(10), None]);
        // The end of this one is lost.
        holds.begin(1, 30);
        holds.begin(1, 30 + MOST_HELD_NS);
        assert_eq!(holds.end(1), Some(30 + MOST_HELD_NS));
    }
}
