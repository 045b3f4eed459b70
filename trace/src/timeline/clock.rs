//! One clock for several captures: the monotonic clock of the host that booted first.

use crate::recording::{Capture, Recording};

/// Anchors of one host that are this close come from one boot, and so from one clock.
const SAME_BOOT_NS: u64 = 1_000_000_000;

pub struct Clock<'a> {
    captures: &'a [Capture],
    /// The wall clock at time 0.
    pub zero_realtime_ns: u64,
}

impl<'a> Clock<'a> {
    pub fn new(recording: &'a Recording) -> Self {
        let captures = &recording.captures;
        let boots = captures.iter().filter_map(|one| boot(captures, one));
        Self {
            captures,
            zero_realtime_ns: boots.min().unwrap_or(0),
        }
    }

    /// What to add to the capture's times.
    pub fn shift_ns(&self, capture: &Capture) -> u64 {
        boot(self.captures, capture).map_or(0, |boot| boot - self.zero_realtime_ns)
    }
}

fn boot(all: &[Capture], capture: &Capture) -> Option<u64> {
    let own = capture.boot_realtime_ns?;
    all.iter()
        .filter(|other| other.header.host == capture.header.host)
        .filter_map(|other| other.boot_realtime_ns)
        .find(|boot| boot.abs_diff(own) < SAME_BOOT_NS)
}
