//! The kernel programs as a source.

use std::io;
use std::os::fd::BorrowedFd;
use std::sync::Arc;

use profd_ebpf::{
    Account, Counter, Error, Event, KernelPrograms, Losses, PerfEvent, ProbeOwner, Probes, Watch,
    Watchpoints,
};
use profd_unwind::python::Layout;

use super::Source;

/// Defines each method as a call of the method of that name in [`KernelPrograms`].
macro_rules! forward {
    ($(fn $name:ident($this:ty $(, $argument:ident: $type:ty)*) $(-> $result:ty)?;)+) => {$(
        fn $name(self: $this $(, $argument: $type)*) $(-> $result)? {
            KernelPrograms::$name(self $(, $argument)*)
        }
    )+};
}

impl Source for KernelPrograms {
    forward! {
        fn drain(&mut Self) -> (Vec<Event>, u64);
        fn prepare(&mut Self, ways: Watch) -> Result<(), Error>;
        fn watch(&mut Self, pid: u32, watch: Watch) -> Result<(), Error>;
        fn change_watch(&mut Self, pid: u32, watch: Watch);
        fn is_watched(&Self, pid: u32) -> bool;
        fn unwatch(&mut Self, pid: u32);
        fn has_pending(&Self) -> bool;
        fn losses(&Self) -> Losses;
        fn holds_starts(&Self) -> bool;
        fn has_python(&Self, pid: u32) -> bool;
        fn time_held_ns(&Self, account: Account) -> u64;
        fn set_python(&mut Self, pid: u32, runtime: u64, layout: Layout, autograd: profd_ebpf::AutogradPlaces) -> Result<(), Error>;
        fn clear_python(&mut Self, pid: u32);
        fn sample_every(&mut Self, period_ns: Option<u64>) -> Result<(), Error>;
        fn follow_waits(&mut Self, follow: bool) -> Result<(), Error>;
        fn follow_faults(&mut Self, follow: bool) -> Result<(), Error>;
        fn follow_starts(&mut Self, follow: bool) -> Result<(), Error>;
        fn follow_counters(&mut Self, follow: bool) -> Result<(), Error>;
        fn open_counter(&mut Self, event: PerfEvent) -> io::Result<Arc<Counter>>;
        fn list_sleepers(&mut Self, complete: &mut dyn FnMut(&mut Event) -> bool) -> Result<(), Error>;
        fn release_holds(&mut Self, pid: u32, through_ns: u64);
        fn set_time_held(&mut Self, account: Account, held_ns: u64);
        fn set_probing(&mut Self, account: Account, is_probing: bool);
        fn take_bystander_hits(&mut Self) -> Vec<(ProbeOwner, u64)>;
        fn refresh_cpus(&mut Self) -> Result<(), Error>;
    }

    fn descriptors(&self) -> Vec<BorrowedFd<'_>> {
        KernelPrograms::descriptors(self).collect()
    }

    fn probes(&self) -> Option<Probes> {
        Some(KernelPrograms::probes(self))
    }

    fn watchpoints(&self) -> Option<Watchpoints> {
        Some(KernelPrograms::watchpoints(self))
    }
}
