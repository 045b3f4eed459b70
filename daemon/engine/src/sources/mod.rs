//! Where events come from: the kernel programs, /proc where those may not be loaded, the injection
//! library in each CUDA process, NVML, and in tests a replay.

pub mod gpu;
mod kernel;
pub(crate) mod nvml;
mod polled;
#[cfg(test)]
pub(crate) mod replay;
mod source;

use profd_ebpf::KernelPrograms;

pub(crate) use self::source::Source;

/// Loads the kernel programs, or else falls back on /proc. GPU tracing needs no eBPF, and rented
/// GPUs often come in containers that forbid it.
pub(crate) fn load() -> Box<dyn Source> {
    match KernelPrograms::load() {
        Ok(programs) => Box::new(programs),
        Err(error) => Box::new(polled::Polled::new(error)),
    }
}
