//! Uprobes. Attaching is slow and detaching slower, so this handle can go to another thread.

use std::os::fd::{AsRawFd, BorrowedFd};
use std::sync::{Arc, Mutex, PoisonError};

use aya::Ebpf;
use aya::programs::UProbe;
use aya::programs::uprobe::{UProbeAttachPoint, UProbeLink, UProbeScope};

use crate::Error;
use crate::error::during;
use crate::records::COOKIE_READS_LABEL;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum ProbeKind {
    Plain,
    /// Also reports the `std::string` that the function takes after its hidden result pointer.
    Label,
    /// Holds threads of processes whose loads are watched. See [`Probes::can_hold`].
    Hold,
}

/// Detaches when dropped.
pub struct Probe {
    _link: UProbeLink,
}

#[derive(Clone)]
pub struct Probes {
    pub(crate) programs: Arc<Mutex<Ebpf>>,
    pub(crate) can_hold: bool,
}

impl Probes {
    /// A hold spins, so it needs a kernel that can preempt it and another CPU to release it.
    pub fn can_hold(&self) -> bool {
        self.can_hold
    }

    /// Probes the instruction at `offset` in `file`. Events bear `id`, which has 63 bits.
    ///
    /// The probe is in the file, for all processes, because one for a single process would miss
    /// its children. The program ignores processes that are not watched.
    pub fn attach(
        &self,
        file: BorrowedFd,
        offset: u64,
        kind: ProbeKind,
        id: u64,
    ) -> Result<Probe, Error> {
        let (name, flags) = match kind {
            ProbeKind::Plain => ("probe", 0),
            ProbeKind::Label => ("probe", COOKIE_READS_LABEL),
            ProbeKind::Hold => ("hold", 0),
        };
        let failed = during("attach a uprobe");
        let mut programs = self.programs.lock().unwrap_or_else(PoisonError::into_inner);
        let program: &mut UProbe = crate::collector::program(&mut programs, name);
        if program.fd().is_err() {
            program.load().map_err(&failed)?;
        }
        let point = UProbeAttachPoint {
            location: offset.into(),
            cookie: Some(flags | id),
        };
        let path = format!("/proc/self/fd/{}", file.as_raw_fd());
        let link = program
            .attach(point, path, UProbeScope::AllProcesses)
            .map_err(&failed)?;
        let link = program.take_link(link).map_err(&failed)?;
        Ok(Probe { _link: link })
    }
}
