//! Tells whether the kernel may be about to kill a process for memory.
//!
//! If the victim's memory is not freed in time, the kernel kills a second process. A breakpoint can
//! cause that: its page is copied at the process's expense with the memory map locked, so the victim
//! cannot exit. So can a long read of the process's pages, which keeps them in use after it has exited.

use std::time::{Duration, Instant};

use super::MemoryLimits;

/// For the copies, and for what the job takes while they are made.
const LEAST_BYTES: u64 = 4 << 20;
/// A fast leak takes tens of milliseconds to use this up.
const AMPLE_BYTES: u64 = 64 << 20;
/// Under a small limit, one part in so many is ample too.
const AMPLE_PARTS: u64 = 8;
/// A kill at the limit makes room well within this time.
const PATIENCE: Duration = Duration::from_secs(1);
const BETWEEN_LOOKS: Duration = Duration::from_millis(10);

/// Waits briefly until the process has room for copies of so much of its code.
pub(crate) fn await_enough(pid: u32, copied_bytes: u64) -> Result<(), String> {
    let (limits, start) = (MemoryLimits::of(pid), Instant::now());
    let needed_bytes = LEAST_BYTES + copied_bytes;
    while let Some(room) = limits.headroom().filter(|room| room.bytes < needed_bytes) {
        if start.elapsed() > PATIENCE {
            return Err(format!(
                "process {pid} is within {:.1} MB of its memory limit, so a probe could get it \
                 killed; raise the limit",
                room.bytes as f64 / 1e6
            ));
        }
        std::thread::sleep(BETWEEN_LOOKS);
    }
    Ok(())
}

/// Whether a process that is growing stays clear of its limit for a moment.
pub(crate) fn is_ample(pid: u32) -> bool {
    (MemoryLimits::of(pid).headroom())
        .is_none_or(|room| room.bytes >= AMPLE_BYTES.min(room.limit_bytes / AMPLE_PARTS))
}
