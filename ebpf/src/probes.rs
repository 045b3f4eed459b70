//! Uprobes. Attaching is slow and detaching slower, so this handle can go to another thread.

use std::collections::HashMap;
use std::io;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::sync::{Arc, Mutex, PoisonError};

use crate::error::during;
use crate::kernel_types::KernelTypes;
use crate::links::{MultiSupport, UprobeProgram};
use crate::object::{Maps, Object};
use crate::records::{
    COOKIE_HAS_ACCOUNT, COOKIE_READS_CALLERS, COOKIE_READS_LABEL, COOKIE_READS_RAISED,
};
use crate::{Account, AllocatorSite, CallProgram, CallSite, Error};

pub(crate) const OBJECT: &[u8] = aya::include_bytes_aligned!(concat!(env!("OUT_DIR"), "/probes.o"));

/// Without `uprobe_multi`, each probe takes a tenth of a second to remove.
pub const MOST_SLOW_PROBES: usize = 256;

/// What a marker's probe reports.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum ProbeKind {
    Plain,
    /// Also reports the function's [`crate::Callers`].
    Callers,
    /// Also reports whether an exception is closing the label.
    LabelEnd,
    /// Also reports the `std::string` that the function takes as it returns an object,
    /// and its callers if that string is the label of an optimizer or a `DataLoader`.
    Label,
    /// Also reports the [`crate::Batch`] that llama.cpp's function takes.
    Batch,
}

#[derive(Clone, Copy)]
enum Program {
    Marker,
    Hold,
    Allocator,
    Call(CallProgram),
}

/// Instructions of one file that run the same program. It can be attached any number of times.
pub struct ProbeSet {
    program: Program,
    offsets: Vec<u64>,
    cookies: Vec<u64>,
}

impl ProbeSet {
    fn new(program: Program, sites: impl Iterator<Item = (u64, u64)>) -> Self {
        let (offsets, cookies) = sites.unzip();
        Self {
            program,
            offsets,
            cookies,
        }
    }

    /// Each site is an offset in the file, a kind, and the id of 61 bits that its events bear.
    pub fn of_markers(sites: &[(u64, ProbeKind, u64)]) -> Self {
        let sites = sites.iter().map(|&(offset, kind, id)| {
            let flags = match kind {
                ProbeKind::Plain => 0,
                ProbeKind::Callers => COOKIE_READS_CALLERS,
                ProbeKind::Batch => COOKIE_READS_CALLERS | COOKIE_READS_RAISED,
                ProbeKind::LabelEnd => COOKIE_READS_RAISED,
                ProbeKind::Label => COOKIE_READS_LABEL | COOKIE_READS_CALLERS,
            };
            (offset, flags | id)
        });
        Self::new(Program::Marker, sites)
    }

    /// Holds threads of processes whose loads are watched. See [`Probes::can_hold`].
    pub fn of_hold(offset: u64) -> Self {
        Self::new(Program::Hold, [(offset, 0)].into_iter())
    }

    pub fn of_calls(program: CallProgram, sites: &[CallSite]) -> Self {
        let sites = sites.iter().map(|site| (site.offset, site.cookie()));
        Self::new(Program::Call(program), sites)
    }

    pub fn of_allocators(sites: &[AllocatorSite]) -> Self {
        let sites = sites.iter().map(|site| (site.offset, site.cookie()));
        Self::new(Program::Allocator, sites)
    }

    pub fn count(&self) -> usize {
        self.offsets.len()
    }

    /// The size of the pages that hold a probe. A process gets its own copy of each.
    pub fn bytes_of_pages(&self, page_bytes: u64) -> u64 {
        let pages = self.offsets.iter().map(|offset| offset / page_bytes);
        std::collections::BTreeSet::from_iter(pages).len() as u64 * page_bytes
    }
}

/// Which processes get a probe's breakpoint.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reach {
    /// One process, through its execs and for as long as its main thread lives. A forked child
    /// has copies of the breakpoints, which report nothing. See [`Probes::can_single_out`].
    Process(u32),
    /// A process whose main thread has ended, for as long as this other thread of it lives. These
    /// probes are slow to remove.
    ProcessOfThread(u32),
    /// All processes that map the file. The programs ignore those that are not watched.
    File(Option<ProbeOwner>),
}

/// Whom [`crate::KernelPrograms::take_bystander_hits`] charges for the hits in bystanders.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ProbeOwner {
    pub uid: u32,
    /// Without an account, bystanders are the processes of other uids. With one, they are all that
    /// are not being probed: a uid does not tell the processes of root or of a container from others.
    pub account: Option<Account>,
}

impl ProbeOwner {
    fn cookie(self) -> u64 {
        let account = |account: Account| COOKIE_HAS_ACCOUNT | u64::from(account.0) << 32;
        u64::from(self.uid) | self.account.map_or(0, account)
    }

    pub(crate) fn from_cookie(cookie: u64) -> Self {
        let account = Account(((cookie & !COOKIE_HAS_ACCOUNT) >> 32) as u32);
        Self {
            uid: cookie as u32,
            account: (cookie & COOKIE_HAS_ACCOUNT != 0).then_some(account),
        }
    }
}

/// Detaches when dropped.
pub struct Probe {
    _link: OwnedFd,
}

#[derive(Clone)]
pub struct Probes {
    programs: Arc<Programs>,
    multi: MultiSupport,
    holding: Holding,
}

/// How the kernel lets a thread wait at a probe.
#[derive(Clone, Copy, PartialEq)]
enum Holding {
    Never,
    /// Inside the probe's program.
    InProgram,
    /// After the program, and with no lock taken.
    ByTurns,
}

/// Loads each program on first use.
struct Programs {
    object: Object,
    /// By name, and by whether it is for `uprobe_multi`.
    loaded: Mutex<HashMap<(&'static str, bool), Arc<UprobeProgram>>>,
}

impl Programs {
    fn get(&self, name: &'static str, is_multi: bool) -> Result<Arc<UprobeProgram>, Error> {
        let mut loaded = self.loaded.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(program) = loaded.get(&(name, is_multi)) {
            return Ok(Arc::clone(program));
        }
        let program = UprobeProgram::load(&self.object, name, is_multi);
        let program = Arc::new(program.map_err(during("load the uprobe programs"))?);
        loaded.insert((name, is_multi), Arc::clone(&program));
        Ok(program)
    }
}

impl Probes {
    pub(crate) fn load(maps: &mut Maps, types: &KernelTypes) -> Result<Self, Error> {
        let object = Object::link(OBJECT, types, maps, &[]);
        let mut object = object.map_err(during("load the uprobe programs"))?;
        let has_turns = object.link_work_scheduler(types).is_ok();
        let programs = Programs {
            object,
            loaded: Mutex::default(),
        };
        // Support is tested, not read from the version, because distributions backport these features.
        let multi = (programs.get("nothing", true))
            .map_or(MultiSupport::None, |program| program.multi_support());
        let is_multi = multi != MultiSupport::None;
        programs.get("probe", is_multi)?;
        let holding = if has_turns && programs.get("hold_by_turns", is_multi).is_ok() {
            Holding::ByTurns
        } else {
            match programs.get("hold", is_multi) {
                Ok(_) => Holding::InProgram,
                // Programs that sleep came before `uprobe_multi`, so here the failure is a fault.
                Err(error) if is_multi => return Err(error),
                Err(_) => Holding::Never,
            }
        };
        Ok(Self {
            programs: Arc::new(programs),
            multi,
            holding,
        })
    }

    /// Whether a thread can be made to wait at a probe. That needs uprobe programs that may sleep.
    pub fn can_hold(&self) -> bool {
        self.holding != Holding::Never
    }

    /// Whether many probes can be placed and removed at once, as from Linux 6.6.
    pub fn is_fast(&self) -> bool {
        self.multi != MultiSupport::None
    }

    /// Whether a probe can be for one process. If not, there is only [`Reach::File`].
    pub fn can_single_out(&self) -> bool {
        self.multi == MultiSupport::ForProcesses
    }

    /// Of two probes on one instruction, the later one runs first. A process that has gone gets none.
    pub fn attach(
        &self,
        set: &ProbeSet,
        file: BorrowedFd,
        reach: Reach,
    ) -> Result<Vec<Probe>, Error> {
        let name = match set.program {
            Program::Marker => "probe",
            Program::Hold if self.holding == Holding::ByTurns => "hold_by_turns",
            Program::Hold => "hold",
            Program::Call(CallProgram::Plain) => "call",
            Program::Allocator => "allocator",
            Program::Call(CallProgram::Callers) => match self.holding {
                Holding::Never => "report_caller",
                Holding::InProgram => "await_caller",
                Holding::ByTurns => "await_caller_by_turns",
            },
        };
        let mut probes = Vec::new();
        if let Reach::File(Some(probe_owner)) = reach {
            let cookies = vec![probe_owner.cookie(); set.count()];
            probes = self.link("count_bystander", &set.offsets, &cookies, file, reach)?;
        }
        probes.extend(self.link(name, &set.offsets, &set.cookies, file, reach)?);
        Ok(probes)
    }

    /// Dropping the result removes the set's breakpoints from every process that only inherited them
    /// by a fork. The kernel looks for such breakpoints whenever any probe is removed from them.
    pub fn prepare_sweep(&self, set: &ProbeSet, file: BorrowedFd) -> Result<Vec<Probe>, Error> {
        let own = Reach::Process(std::process::id());
        self.link("nothing", &set.offsets, &set.cookies, file, own)
    }

    fn link(
        &self,
        name: &'static str,
        offsets: &[u64],
        cookies: &[u64],
        file: BorrowedFd,
        reach: Reach,
    ) -> Result<Vec<Probe>, Error> {
        let failed = during("attach a uprobe");
        let (is_multi, task) = match reach {
            Reach::Process(pid) => (true, Some(pid)),
            Reach::ProcessOfThread(_) if offsets.len() > MOST_SLOW_PROBES => {
                return Err(failed(io::Error::other(format!(
                    "a process whose main thread has ended can have {MOST_SLOW_PROBES} at once; \
                     probe fewer functions"
                ))));
            }
            Reach::ProcessOfThread(tid) => (false, Some(tid)),
            Reach::File(_) => (self.is_fast(), None),
        };
        let program = self.programs.get(name, is_multi)?;
        let batch = if is_multi { offsets.len().max(1) } else { 1 };
        let batches = offsets.chunks(batch).zip(cookies.chunks(batch));
        let links = batches.map(|(offsets, cookies)| {
            let _link = program.attach(file, offsets, cookies, task)?;
            Ok(Probe { _link })
        });
        match links.collect::<io::Result<_>>() {
            Err(error) if error.raw_os_error() == Some(libc::ESRCH) => Ok(Vec::new()),
            links => links.map_err(failed),
        }
    }
}
