//! Long runs under stress. Only `make test-kills` and `make test-soak` run these.

mod kernel;
mod kills;
mod soak;

use std::time::{Duration, Instant};

/// A number from the environment, which `make` passes on from its command line.
fn setting(name: &str, default: u64) -> u64 {
    std::env::var(name).map_or(default, |text| text.parse().unwrap())
}

#[track_caller]
fn eventually(what: &str, mut is_so: impl FnMut() -> bool) {
    let start = Instant::now();
    while !is_so() {
        // Only turns a hang into a failure.
        assert!(start.elapsed() < Duration::from_secs(60), "never: {what}");
        std::thread::sleep(Duration::from_millis(10));
    }
}
