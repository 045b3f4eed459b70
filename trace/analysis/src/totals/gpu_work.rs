//! GPU time by kernel, and by kind of copy.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::sync::Arc;

use profd_capture::model::{Event, GpuWork};
use profd_capture::names;
use profd_frameworks::{KernelKind, kernels};

use super::timings::Timings;

#[derive(Default)]
pub struct GpuWorkTotals {
    pub kernels: Timings<Arc<str>>,
    /// With memsets.
    pub copies: Timings<Arc<str>>,
}

impl GpuWorkTotals {
    /// The time of each kind of kernel, longest first.
    pub fn kinds(&self) -> Vec<(KernelKind, u64)> {
        let mut sums = BTreeMap::<_, u64>::new();
        for (name, timing) in self.kernels.longest_first() {
            let sum = sums.entry(kernels::kind(name)).or_default();
            *sum = sum.saturating_add(timing.total_ns.0);
        }
        let mut sums = Vec::from_iter(sums);
        sums.sort_by_key(|&(_, ns)| Reverse(ns));
        sums
    }

    pub fn observe(&mut self, event: &Event) {
        let Event::GpuOp(op) = event else { return };
        let (name, ns) = (names::gpu_work(&op.work), op.end_ns - op.start_ns);
        match op.work {
            GpuWork::Kernel { .. } => _ = self.kernels.add(name, ns),
            GpuWork::Copy { bytes, .. } | GpuWork::Memset { bytes } => {
                self.copies.add(name, ns).bytes += bytes
            }
        }
    }
}
