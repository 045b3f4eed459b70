//! Uprobes. Attaching is slow and detaching slower, so this handle can go to another thread.

use std::os::fd::{BorrowedFd, OwnedFd};
use std::sync::Arc;

use crate::error::during;
use crate::kernel_types::KernelTypes;
use crate::links::UprobeProgram;
use crate::object::{Maps, Object};
use crate::records::{COOKIE_READS_CALLERS, COOKIE_READS_LABEL, COOKIE_READS_RAISED};
use crate::support::Version;
use crate::{CallProbes, Error};

pub(crate) const OBJECT: &[u8] = aya::include_bytes_aligned!(concat!(env!("OUT_DIR"), "/probes.o"));

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum ProbeKind {
    Plain,
    /// Also reports its [`crate::Callers`].
    Callers,
    /// Of those, only whether they have raised an exception.
    LabelEnd,
    /// Also reports the `std::string` that the function takes after its hidden result pointer,
    /// and the callers of an optimizer's or a loader's.
    Label,
    /// Holds threads of processes whose loads are watched. See [`Probes::can_hold`].
    Hold,
}

/// Detaches when dropped.
pub struct Probe {
    _link: OwnedFd,
    _toll: Option<OwnedFd>,
}

/// Counts the hits that one user's probes get in other users' processes.
#[derive(Clone)]
pub(crate) struct Toll {
    program: Arc<UprobeProgram>,
    payer: Option<u32>,
}

impl Toll {
    pub(crate) fn attach(
        &self,
        program: &UprobeProgram,
        file: BorrowedFd,
        offsets: &[u64],
        cookies: &[u64],
    ) -> std::io::Result<Probe> {
        let charge = |uid: u32| {
            self.program
                .attach(file, offsets, &vec![uid.into(); offsets.len()])
        };
        Ok(Probe {
            _toll: self.payer.map(charge).transpose()?,
            _link: program.attach(file, offsets, cookies)?,
        })
    }
}

#[derive(Clone)]
pub struct Probes {
    pub calls: CallProbes,
    probe: Arc<UprobeProgram>,
    hold: Option<Arc<UprobeProgram>>,
}

impl Probes {
    pub(crate) fn load(
        maps: &mut Maps,
        types: &KernelTypes,
        version: Version,
    ) -> Result<Self, Error> {
        let failed = during("load the uprobe programs");
        let object = Arc::new(Object::link(OBJECT, types, maps, &[]).map_err(&failed)?);
        let is_multi = version >= (6, 6, 0);
        let load = |name| UprobeProgram::load(&object, name, is_multi).map(Arc::new);
        let can_hold = version >= (6, 1, 0);
        let toll = Toll {
            program: load("toll").map_err(&failed)?,
            payer: None,
        };
        Ok(Self {
            probe: load("probe").map_err(&failed)?,
            hold: can_hold
                .then(|| load("hold"))
                .transpose()
                .map_err(&failed)?,
            calls: CallProbes::new(object, is_multi, can_hold, toll),
        })
    }

    /// Its probes count towards this user in [`crate::Collector::take_tolls`].
    pub fn charged_to(&self, payer: Option<u32>) -> Self {
        let mut probes = self.clone();
        probes.calls.toll.payer = payer;
        probes
    }

    /// A hold needs uprobe programs that may sleep.
    pub fn can_hold(&self) -> bool {
        self.hold.is_some()
    }

    /// Probes the instruction at `offset` in `file`. Events bear `id`, which has 61 bits.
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
        let (program, flags) = match kind {
            ProbeKind::Plain => (&self.probe, 0),
            ProbeKind::Callers => (&self.probe, COOKIE_READS_CALLERS),
            ProbeKind::LabelEnd => (&self.probe, COOKIE_READS_RAISED),
            ProbeKind::Label => (&self.probe, COOKIE_READS_LABEL | COOKIE_READS_CALLERS),
            ProbeKind::Hold => (self.hold.as_ref().expect("the caller asks `can_hold`"), 0),
        };
        let probe = self
            .calls
            .toll
            .attach(program, file, &[offset], &[flags | id]);
        probe.map_err(during("attach a uprobe"))
    }
}
