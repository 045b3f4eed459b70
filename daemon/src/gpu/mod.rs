//! The engine's side of GPU tracing: preparing a job's environment, and the link to the injection
//! library in each of its processes.

mod channel;
mod clock;
mod correlation;
mod environment;
mod event;
mod join;
mod library;
mod link;
mod names;
mod problem;
mod window;
mod work;
mod worker;

pub use environment::{Environment, SessionHold, environment};
pub use event::{Call, LinkEvent, Operation};
pub use library::is_injection_library;
pub use link::Link;
