//! The engine's side of GPU tracing: preparing a job's environment, and the link to the injection
//! library in each of its processes.

mod annotations;
mod attach;
mod batches;
mod channel;
mod clock;
mod correlation;
mod counts;
mod drains;
mod earliest;
mod environment;
mod event;
#[cfg(test)]
mod fuzz;
mod graphs;
mod id_map;
mod join;
mod library;
mod link;
mod markers;
mod names;
mod problem;
mod stacks;
mod timing;
mod window;
mod work;
mod worker;

pub use attach::attach;
pub(crate) use environment::is_prepared;
pub use environment::{Environment, SessionHold, environment, stable_environment};
pub use event::{Allocation, Call, LinkEvent, Operation, Range, Records, Wait};
pub use library::share_with_containers;

pub use link::Link;
pub use markers::MarkerHit;
pub use profd_inject_abi::{MarkerKind, Markers};

pub use worker::GpuOptions;
