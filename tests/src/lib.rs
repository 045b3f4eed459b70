//! What the end-to-end tests and the benchmarks share.

mod daemon;
mod job;
mod programs;
mod results;
pub mod standin;

pub use daemon::Daemon;
pub use job::{Finished, Job};
pub use programs::{Scratch, cache, profctl, program, repository, torch_python, workload};
pub use results::{Folded, Results};
