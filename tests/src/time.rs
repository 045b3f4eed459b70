//! Waiting and measuring on a machine that may be busy, or stand still for a moment.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::time::{Duration, Instant};

use nix::time::ClockId;

/// Only so that a hang fails its own test.
pub(crate) const PATIENCE: Duration = Duration::from_secs(100);
const ATTEMPTS: usize = 3;

/// The clock of captures, and of the workloads' logs.
pub fn now_ns() -> u64 {
    Duration::from(ClockId::CLOCK_MONOTONIC.now().unwrap()).as_nanos() as u64
}

/// Waits for something that is sure to come, however busy the machine is.
#[track_caller]
pub fn eventually(mut has_come: impl FnMut() -> bool) {
    let start = Instant::now();
    while !has_come() {
        let waited = start.elapsed();
        assert!(waited < PATIENCE, "it never came");
        std::thread::sleep((waited / 4).clamp(Duration::from_millis(5), Duration::from_millis(50)));
    }
}

/// Runs a check of measured times again if it fails. A virtual machine that stalls takes no samples
/// and stretches one step, which spoils one attempt, while a wrong measurement spoils them all.
/// Checks of what must be exact do not belong here, as that would hide races.
pub fn measured(mut check: impl FnMut()) {
    if !(1..ATTEMPTS).any(|_| catch_unwind(AssertUnwindSafe(&mut check)).is_ok()) {
        check();
    }
}
