//! What the engine needs of a source of events.

use std::io;
use std::os::fd::BorrowedFd;
use std::sync::Arc;

use profd_ebpf::{
    Account, Counter, Error, Event, Losses, PerfEvent, ProbeOwner, Probes, Watch, Watchpoints,
};
use profd_unwind::python::Layout;

use super::gpu::{GpuOptions, Link, LinkEvent};

/// A stream of events about the watched processes, and its clock.
///
/// [`profd_ebpf::KernelPrograms`] documents the methods that it shares with this. The default bodies are
/// those of a source that has no kernel programs.
pub(crate) trait Source {
    /// The events up to a moment, in order of time, and that moment.
    fn drain(&mut self) -> (Vec<Event>, u64);
    fn watch(&mut self, pid: u32, watch: Watch) -> Result<(), Error>;
    fn change_watch(&mut self, pid: u32, watch: Watch);
    fn is_watched(&self, pid: u32) -> bool;
    fn unwatch(&mut self, pid: u32);

    fn now_ns(&self) -> u64 {
        profd_ebpf::monotonic_ns()
    }
    fn open_gpu_link(
        &mut self,
        pid: u32,
        options: GpuOptions,
        sink: Box<dyn FnMut(LinkEvent) + Send>,
    ) -> Link {
        Link::open(pid, options, sink)
    }
    /// Why the kernel programs could not be loaded, if that is so.
    fn why_no_ebpf(&self) -> Option<&Error> {
        None
    }
    fn prepare(&mut self, _ways: Watch) -> Result<(), Error> {
        Ok(())
    }
    fn descriptors(&self) -> Vec<BorrowedFd<'_>> {
        Vec::new()
    }
    fn has_pending(&self) -> bool {
        false
    }
    fn losses(&self) -> Losses {
        Losses::default()
    }
    fn probes(&self) -> Option<Probes> {
        None
    }
    fn watchpoints(&self) -> Option<Watchpoints> {
        None
    }
    fn holds_starts(&self) -> bool {
        false
    }
    fn has_python(&self, _pid: u32) -> bool {
        false
    }
    fn time_held_ns(&self, _: Account) -> u64 {
        0
    }
    fn set_python(
        &mut self,
        _pid: u32,
        _runtime: u64,
        _: Layout,
        _: profd_ebpf::AutogradPlaces,
    ) -> Result<(), Error> {
        Ok(())
    }
    fn clear_python(&mut self, _pid: u32) {}
    fn sample_every(&mut self, _period_ns: Option<u64>) -> Result<(), Error> {
        Ok(())
    }
    fn follow_waits(&mut self, _: bool) -> Result<(), Error> {
        Ok(())
    }
    fn follow_faults(&mut self, _: bool) -> Result<(), Error> {
        Ok(())
    }
    fn follow_starts(&mut self, _: bool) -> Result<(), Error> {
        Ok(())
    }
    fn follow_counters(&mut self, _: bool) -> Result<(), Error> {
        Ok(())
    }
    fn open_counter(&mut self, _: PerfEvent) -> io::Result<Arc<Counter>> {
        Err(io::Error::other("they need eBPF"))
    }
    fn list_sleepers(
        &mut self,
        _complete: &mut dyn FnMut(&mut Event) -> bool,
    ) -> Result<(), Error> {
        Ok(())
    }
    /// By owner: how often bystanders have hit their probes since the last call.
    fn take_bystander_hits(&mut self) -> Vec<(ProbeOwner, u64)> {
        Vec::new()
    }
    fn release_holds(&mut self, _pid: u32, _through_ns: u64) {}
    fn set_time_held(&mut self, _: Account, _held_ns: u64) {}
    fn set_probing(&mut self, _: Account, _is_probing: bool) {}
    fn refresh_cpus(&mut self) -> Result<(), Error> {
        Ok(())
    }
}
