//! profd's eBPF programs, and the code that loads them and decodes their events.
//!
//! The programs, in `bpf/`, only gather data. A [`KernelPrograms`] loads them, is told which processes to
//! watch, and returns their rare [`Event`]s. The frequent ones come through [`StackRings`]. [`Probes`] and [`Watchpoints`] add events
//! for calls of chosen native and Python functions. Unwinding and symbolization are the caller's.
//!
//! ```no_run
//! use profd_ebpf::{KernelPrograms, Watch, EventKind};
//!
//! let (mut programs, mut stacks) = KernelPrograms::load()?; // This needs root.
//! programs.watch(std::process::id(), Watch { stacks: true, ..Watch::default() })?;
//! programs.sample_every(Some(10_000_000))?;
//! let (_forks_and_mappings, until_ns) = programs.drain();
//! for ring in &mut stacks.rings {
//!     ring.read(until_ns, |event| {
//!         if let EventKind::Tick { stack, .. } = event.kind {
//!             println!("thread {} was in the kernel functions {:?}", event.tid, stack.kernel);
//!         }
//!         None
//!     });
//! }
//! # Ok::<(), profd_ebpf::Error>(())
//! ```

mod account;
mod arch;
mod bytes;
mod calls;
mod clues;
mod counters;
mod cpus;
mod decoder;
mod error;
mod event;
mod execs;
mod kernel_names;
mod kernel_types;
mod links;
mod memory;
mod object;
mod perf;
mod probes;
mod program;
mod programs;
mod records;
mod rings;
mod selinux;
pub mod support;
mod syscall;
mod watchpoint;

pub use account::Account;
pub use calls::{CallProgram, CallSite, MOST_ARGUMENTS, Reads, SITE_ID_BITS};
pub use counters::Counter;
pub use error::{Error, OPEN_FILES_ADVICE};
pub use event::{
    Autograd, AutogradPlaces, Batch, Call, Callers, Counts, Credentials, Event, EventKind,
    Identity, Mapping, MemoryEvent, PythonCall, Stack, SwitchOut, Tensor, Waker,
};
pub use execs::{Exec, Execs};
pub use memory::{
    ALLOCATOR_TAGS, AllocatorHook, AllocatorSite, MOST_SAMPLED_BLOCKS, MemoryChange, OomKill, Pool,
};
pub use perf::PerfEvent;
pub use probes::{MOST_SLOW_PROBES, Probe, ProbeKind, ProbeOwner, ProbeSet, Probes, Reach};
pub use programs::{KernelPrograms, Losses, Watch};
pub use rings::{StackRing, StackRings};
pub use watchpoint::{Watchpoint, Watchpoints};

/// The most time, in total, for which the threads of one [`Account`] are made to wait for probes.
pub const MOST_HELD_NS: u64 = records::MOST_HELD_NS;

/// The clock of every event.
pub fn monotonic_ns() -> u64 {
    let now = nix::time::ClockId::CLOCK_MONOTONIC.now();
    std::time::Duration::from(now.expect("Linux always has this clock")).as_nanos() as u64
}
