//! What profd's engine and its injection library say to each other.
//!
//! The library listens on a socket, over which an engine sends [`Command`]s and gets [`Reply`]s.
//! For each window of tracing the engine passes a new [`ring`], which the library fills with
//! [`Record`]s. A job keeps its library across upgrades of the engine, so a change to any layout
//! here either stays readable by both or raises [`VERSION`].
//!
//! ```
//! use std::os::fd::AsFd;
//! use profd_inject_abi::{Record, ring};
//!
//! let (mut engine, descriptor) = ring::Reader::create(1 << 20)?;
//! let library = ring::Writer::map(descriptor.as_fd())?; // This is normally in the job's process.
//! assert!(library.write(&Record::Watermark { time_ns: 7 }));
//! assert!(matches!(engine.read(), Ok(Some(Record::Watermark { time_ns: 7 }))));
//! # Ok::<(), std::io::Error>(())
//! ```

mod codec;
mod control;
mod record;
pub mod ring;

pub use control::{Command, MESSAGE_BYTES, Markers, Reply, Topic, VERSION, socket_name};
pub use record::{
    Collective, DeviceProperties, Expected, MarkerKind, PythonFrame, Record, Span, Stack,
    StallKind, Work,
};

/// The library's soname, by which it can be found again once it is loaded.
pub const SONAME: &std::ffi::CStr = c"libprofd_inject.so";

/// What `--attach` calls in a library that it has loaded.
pub const ATTACH_FUNCTION: &std::ffi::CStr = c"profd_attach";

/// Set by `profctl run` to the abstract name of a datagram socket that exists for as long as its
/// session does. While it exists, `cuInit` waits for the engine's first command.
pub const WAIT_VARIABLE: &str = "PROFD_WAIT_FOR_SESSION";
/// This variable holds options of `record`, with which the daemon records a job from its start.
pub const AUTOSTART_VARIABLE: &str = "PROFD_AUTOSTART";

/// If this variable is set, CUPTI is never finalized.
pub const KEEP_CUPTI_VARIABLE: &str = "PROFD_KEEP_CUPTI";
/// If this variable is `1`, XLA gets the NVTX domain without which it makes no ranges.
pub const XLA_RANGES_VARIABLE: &str = "PROFD_XLA_RANGES";
/// With 1, graphs are followed from the start of CUDA on. With 0, they are only while tracing is on.
pub const GRAPH_STACKS_VARIABLE: &str = "PROFD_GRAPH_STACKS";
/// If this variable is set, a release of CUPTI that is known to harm jobs is used all the same.
pub const TRUST_CUPTI_VARIABLE: &str = "PROFD_TRUST_CUPTI";
/// Names the libcupti to load into a process that has none.
pub const CUPTI_VARIABLE: &str = "PROFD_CUPTI";
