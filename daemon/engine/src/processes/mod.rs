//! The processes that sessions watch, as they were at the moment of the event being handled.

pub(crate) mod autograd;
mod codes;
mod groups;
pub(crate) mod headroom;
mod memory;
mod memory_limits;
pub(crate) mod objects;
mod perf_map;
pub mod pods;
mod process;
pub mod procfs;
mod range_map;
pub(crate) mod rank;
pub(crate) mod sharing;
pub mod slurm;
mod space;
mod table;
pub(crate) mod tensors;

pub(crate) use codes::Codes;
pub use groups::{Group, GroupFinder};
pub(crate) use memory::{LiveMemory, MemoryFile, Unchanging};
pub use memory_limits::{MemoryLimits, MemoryUsage};
pub(crate) use perf_map::PerfMap;
pub use process::is_injection_library;
pub(crate) use process::{Process, ProcessInfo, ProcessKey, mapped_file};
pub use procfs::{PROC, Procfs};
pub(crate) use space::{AddressSpace, Backing};
pub(crate) use table::ProcessTable;
