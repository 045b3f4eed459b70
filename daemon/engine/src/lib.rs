//! The engine turns the kernel's and the GPU's events into captures.
//!
//! Give an [`Engine`] a [`Plan`], and it delivers the capture to your [`Sink`], chunk by chunk. The
//! daemon and `profctl` both do so. It knows nothing of gRPC, of files, or of reports.
//!
//! ```no_run
//! use std::sync::Arc;
//!
//! use profd_engine::{Caller, Engine, Plan, Scope, Sink, Update};
//!
//! struct Printer;
//!
//! impl Sink for Printer {
//!     fn deliver(&self, update: Update) {
//!         match update {
//!             Update::Chunk(bytes) => println!("{} bytes of the capture", bytes.len()),
//!             Update::Finished(finished) => println!("{:?}", finished.outcome),
//!             _ => {}
//!         }
//!     }
//! }
//!
//! async fn record_a_second(engine: &Engine, pid: u32) -> Result<(), profd_engine::Error> {
//!     let mut plan = Plan::new(Scope::Pids(vec![pid]));
//!     plan.duration_ns = profd_engine::SECOND;
//!     engine.record(1, plan, Caller::embedded(), Arc::new(Printer)).await
//! }
//! ```
//!
//! Events flow one way, through modules that each own their state:
//!
//! | Stage | Module | Thread |
//! |---|---|---|
//! | Read events | `sources` | the engine's, and one for each GPU link |
//! | Unwind what may be kept | `runtime/readers.rs`, `stacks` | the engine's, and one for each further ring that is filling up |
//! | Update the process table | `processes` | the engine's |
//! | Collect | `collectors` | the engine's |
//! | Assign steps | `steps` | the engine's |
//! | Symbolize, encode and deliver | `output` | one for each session |
//!
//! `runtime` is the loop that drives them, and `session` composes them for one recording. `probes`
//! places uprobes, on threads of its own.
//!
//! # Invariants
//!
//! 1. Events are handled in order of time, and none before its cause. So the process table needs no
//!    history: it shows each process as it was at the event being handled.
//! 2. A process is watched before /proc is read. Whatever changes later comes as an event, and an
//!    event that is older than the reading is ignored.
//! 3. A process is in the table only while some session has it. Its key names one program of one
//!    process: an exec gives it a new key, and no key is used again.
//! 4. A session's clock is advanced to an event's time before the session sees the event. An event is
//!    kept or dropped by its own time, and never by when it arrived.
//! 5. Only the session's `StepAssigner` says in which step an event falls, and only `session/steps.rs`
//!    moves it. It never moves past a firing that may yet be a boundary. Events after that firing are
//!    pending, and the output asks the assigner again once it has been decided.
//! 6. Each turn of the loop takes its messages before it drains the source. So the boundaries around a
//!    GPU record are known by the time that the record is handled.
//! 7. A session that has ended keeps nothing after its end. It finishes only when the GPU work that
//!    was launched before then has come or been counted as lost, or when its sink has gone.
//! 8. A process and a thread are declared in the capture before their samples, waits and calls.
//! 9. The engine's thread never waits for a sink, a symbol table or a probe, and waits only briefly
//!    for a file system. What it cannot pass on, it drops and counts.
//! 10. A caller's right to a process is checked when it joins by name or by a search, and again at each
//!     exec. Nothing of a new program reaches a session before that check.
//! 11. After the last session, nothing of the engine's is left in the kernel.

mod access;
mod arch;
mod collectors;
mod error;
mod members;
pub mod metrics;
mod output;
mod plan;
mod priority;
mod probes;
pub mod processes;
mod runtime;
mod session;
mod sink;
mod sources;
mod stacks;
mod steps;
mod survey;

pub use access::{Caller, Peer, Target, Tenant, check_rights};
pub use collectors::parse_perf_event;
pub use error::Error;
pub use output::header;
pub use plan::{CollectorOptions, Plan, Retention, Scope, WHOLE_MACHINE_HZ};
pub use probes::calls::TraceOptions;
pub use profd_symbols::{Detail, SymbolPattern, lock};
pub use runtime::{Control, Engine};
pub use sink::{Finished, Outcome, Progress, Sink, Update, Wish};
pub use sources::gpu;
pub use steps::{Marker, RequestMarker, schedule};
pub use survey::{Candidate, ancestors, survey};

/// Times are in nanoseconds throughout.
pub const MILLISECOND: u64 = 1_000_000;
pub const SECOND: u64 = 1000 * MILLISECOND;

/// The wall clock.
pub fn realtime_ns() -> u64 {
    let wall = std::time::UNIX_EPOCH.elapsed().unwrap_or_default();
    wall.as_nanos() as u64
}

/// glibc would raise these limits after the first large block, and each thread's arena would then
/// keep tens of megabytes that [`release_memory`] does not reach.
pub fn bound_spare_memory() {
    #[cfg(target_env = "gnu")]
    for limit in [libc::M_MMAP_THRESHOLD, libc::M_TRIM_THRESHOLD] {
        // SAFETY: it only sets a number, which glibc's own `free` also changes while other threads run.
        unsafe { libc::mallopt(limit, 512 << 10) };
    }
}

/// Hands free memory back to the kernel. The allocator would otherwise keep a session's peak for as
/// long as the daemon runs.
pub fn release_memory() {
    #[cfg(target_env = "gnu")]
    // SAFETY: it only hands free pages back.
    unsafe {
        libc::malloc_trim(0)
    };
}
