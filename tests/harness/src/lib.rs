//! What the end-to-end tests and the benchmarks share.

mod cgroup;
mod daemon;
mod iterations;
mod job;
mod probed;
pub mod processor;
mod programs;
mod results;
pub mod standin;
mod time;

pub use cgroup::Cgroup;
pub use daemon::Daemon;
pub use iterations::{assert_a_boundary_an_iteration, python_workload};
pub use job::{Finished, Job};
pub use probed::{
    has_hit_a_probe, in_probed_child, is_probed, linux_version, may_miss_first_calls,
};
pub use programs::{
    Scratch, cache, marked, profctl, program, pythons, repository, torch_python, workload,
};
pub use results::{Folded, Results};
pub use time::{Mistimed, Timing, eventually, measured, now_ns, time_in, time_near};

/// A seeded generator, so that a failure can be repeated.
pub fn next_random(state: &mut u64) -> u64 {
    *state = state
        .wrapping_mul(6364136223846793005)
        .wrapping_add(1442695040888963407);
    *state >> 33
}
