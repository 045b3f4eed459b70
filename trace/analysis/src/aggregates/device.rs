//! Where one GPU's time went.

use std::collections::BTreeMap;

use profd_frameworks::cause::Cause;

use super::gpu_waits::GpuWaits;
use super::ledger::Entry;
use super::streams::AwaitedStream;

/// One GPU, as one process used it.
pub struct Device {
    /// The index of the stepping process that used it.
    pub(super) stepper: usize,
    pub(super) process: u32,
    /// The shortest time from a launch to its work.
    pub(super) latency_ns: u64,
    /// The steps from that of its first operation to that of its last take a third of all steps'
    /// time.
    pub is_in_use: bool,
    /// By bucket and class. With no steps, from its first operation to its last.
    pub parts: Vec<[f64; 4]>,
    /// What the idle time in `parts` is blamed on. `gaps` has that for every gap between two
    /// operations, in a step or not.
    pub idle: Vec<Entry>,
    pub gaps: Vec<Entry>,
    /// The streams that its work waited for while it was idle, and for how long.
    pub awaited: BTreeMap<AwaitedStream, u64>,
    pub waits: GpuWaits,
}

impl Device {
    pub(super) fn new(stepper: usize, process: u32) -> Self {
        Self {
            stepper,
            latency_ns: u64::MAX,
            is_in_use: false,
            parts: Vec::new(),
            idle: Vec::new(),
            process,
            gaps: Vec::new(),
            awaited: BTreeMap::new(),
            waits: GpuWaits::default(),
        }
    }

    /// The part of the steps' idle time in which it most likely ran nodes of CUDA graphs that are
    /// not recorded.
    pub fn graph_gaps_ns(&self) -> f64 {
        let in_steps = self.idle.iter().filter(|entry| entry.bucket > 0);
        in_steps
            .filter(|entry| entry.cause == Cause::GraphGap)
            .fold(0.0, |sum, entry| sum + entry.ns)
    }

    /// By class, within the steps.
    pub fn in_steps(&self) -> [f64; 4] {
        std::array::from_fn(|class| self.parts.iter().skip(1).map(|parts| parts[class]).sum())
    }
}
