//! The threads that wait at a probe for the engine. They spin there, and that is not the job's work.

use profd_ebpf::LONGEST_HOLD_NS;
use rustc_hash::FxHashMap;

/// By thread: when its last hold began, and when it ends.
#[derive(Default)]
pub(super) struct Holds(FxHashMap<u32, std::ops::Range<u64>>);

impl Holds {
    pub fn begin(&mut self, tid: u32, time_ns: u64) {
        self.0.retain(|_, hold| hold.end > time_ns);
        self.0.insert(tid, time_ns..time_ns + LONGEST_HOLD_NS);
    }

    pub fn release(&mut self, through_ns: u64, now_ns: u64) {
        for hold in self.0.values_mut().filter(|hold| hold.start <= through_ns) {
            hold.end = hold.end.min(now_ns);
        }
    }

    pub fn has(&self, tid: u32, time_ns: u64) -> bool {
        self.0.get(&tid).is_some_and(|hold| hold.contains(&time_ns))
    }
}
