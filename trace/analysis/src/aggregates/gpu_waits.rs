//! The long calls in which a loop waits for its GPU, and what the GPU does meanwhile.

use std::collections::BTreeMap;

use super::spans::IDLE;
use crate::site::SiteId;

/// The index in `GpuWait::meanwhile` of the idle time that is inside the launches of CUDA graphs.
pub const IN_GRAPHS: usize = IDLE + 1;

/// A call that returns only when the GPU has got somewhere.
#[derive(Clone, Copy)]
pub struct BlockingCall {
    pub thread: u32,
    pub start_ns: u64,
    pub end_ns: u64,
    pub site: SiteId,
    /// The length of the copy that it makes, if it makes one.
    pub copy_ns: Option<u64>,
}

/// Sums over the calls at one site.
#[derive(Clone, Copy, Default)]
pub struct GpuWait {
    pub count: u64,
    pub ns: f64,
    pub copy_ns: Option<f64>,
    /// The GPU's time by class.
    pub meanwhile: [f64; IN_GRAPHS + 1],
}

#[derive(Default)]
pub struct GpuWaits {
    /// In order of time, and apart.
    calls: Vec<BlockingCall>,
    pub by_site: BTreeMap<SiteId, GpuWait>,
}

impl GpuWaits {
    /// Takes the calls of one thread.
    pub fn of(calls: impl Iterator<Item = BlockingCall>) -> Self {
        let mut calls = Vec::from_iter(calls);
        // The driver's call is inside the runtime's, and a copy may be known by its name too.
        calls.sort_by_key(|call| (call.start_ns, call.copy_ns.is_none()));
        calls.dedup_by(|next, last| next.start_ns < last.end_ns);
        let mut by_site = BTreeMap::<_, GpuWait>::new();
        for call in &calls {
            let wait = by_site.entry(call.site).or_default();
            wait.count += 1;
            wait.ns += (call.end_ns - call.start_ns) as f64;
            if let Some(ns) = call.copy_ns {
                *wait.copy_ns.get_or_insert(0.0) += ns as f64;
            }
        }
        Self { calls, by_site }
    }

    /// Notes what the GPU did between two times.
    pub fn spend(&mut self, class: usize, start_ns: u64, end_ns: u64) {
        let later = &self.calls[self.calls.partition_point(|call| call.end_ns <= start_ns)..];
        for call in later.iter().take_while(|call| call.start_ns < end_ns) {
            let ns = call
                .end_ns
                .min(end_ns)
                .saturating_sub(call.start_ns.max(start_ns));
            self.by_site.entry(call.site).or_default().meanwhile[class] += ns as f64;
        }
    }
}
