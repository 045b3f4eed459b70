//! The profd daemon: the gRPC service around the engine, with its users' quotas and kept sessions.
//!
//! A call passes `grpc`, which finds out who is asking, and `service`, which decides what they may
//! do, before it reaches the engine. `profctl` uses this crate to run an engine in its own process:
//!
//! ```no_run
//! use profd_api::proto::RecordRequest;
//! use tokio_stream::StreamExt;
//!
//! async fn record(pid: u32) -> anyhow::Result<()> {
//!     let mut engine = profd::Embedded::start()?;
//!     let request = RecordRequest { pids: vec![pid], duration_ns: 1_000_000_000, ..Default::default() };
//!     let mut responses = engine.record(request).await?;
//!     while let Some(response) = responses.next().await {
//!         println!("{:?}", response?.kind);
//!     }
//!     Ok(())
//! }
//! ```
//!
//! Only the programs, the gRPC messages and the capture are stable. These Rust items are not.

mod always_on;
mod armed;
mod autostart;
mod buffer;
mod config;
pub mod daemon;
pub mod diagnosis;
mod embedded;
mod grpc;
mod metrics;
mod request;
mod service;
mod step_times;
mod wire;

pub use embedded::Embedded;
pub use profd_engine::{Candidate, ancestors, gpu, survey};
pub use request::plan;
use tracing_subscriber::EnvFilter;

/// Sends the log to standard error. `PROFD_LOG`, or else `RUST_LOG`, overrides `filter`.
pub fn start_log(filter: &str) {
    let filter = EnvFilter::try_from_env("PROFD_LOG")
        .or_else(|_| EnvFilter::try_from_default_env())
        .unwrap_or_else(|_| filter.into());
    tracing_subscriber::fmt()
        .with_env_filter(filter)
        .with_writer(std::io::stderr)
        .init();
}
