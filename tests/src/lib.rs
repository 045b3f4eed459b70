//! What the end-to-end tests and the benchmarks share.

mod cgroup;
mod daemon;
mod job;
mod programs;
mod results;
pub mod standin;

pub use cgroup::Cgroup;
pub use daemon::Daemon;
pub use job::{Finished, Job};
pub use programs::{Scratch, cache, profctl, program, pythons, repository, torch_python, workload};
pub use results::{Folded, Results};
