//! Searches files for a session's marker and probes them. Both are slow, so it has a thread.

use std::collections::HashMap;
use std::sync::{Arc, mpsc};
use std::thread::{self, JoinHandle};

use profd_ebpf::{Probe, ProbeKind, Probes};

use super::{Marker, ROWS, Rank, SymbolPattern, frameworks};
use crate::binary::{Module, Table};
use crate::calls::Tracer;

/// A pattern that matches more is surely too wide, and before Linux 6.6 each is slow to remove.
const MOST_PROBES: usize = 32;
/// The dynamic loader calls this once it has mapped libraries, before their code runs.
const LOADER_HOOK: &str = "_dl_debug_state";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Role {
    Function,
    LabelEnter,
    LabelExit,
    Hold,
    /// An index into [`ROWS`], and which of that row's functions it is.
    Framework {
        row: u8,
        function: u8,
    },
}

/// What a probe's events carry, so that they can be understood before its placing is reported.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct ProbeId(pub u64);

impl ProbeId {
    const SESSION_BITS: u32 = 19;
    const MODULE_BITS: u32 = 26;
    const PLAIN_ROLES: [Role; 4] = [
        Role::Function,
        Role::LabelEnter,
        Role::LabelExit,
        Role::Hold,
    ];

    fn new(session: u64, module: u64, role: Role) -> Self {
        let session = session % (1 << Self::SESSION_BITS);
        let module = module % (1 << Self::MODULE_BITS);
        let role = match role {
            Role::Framework { row, function } => [row + 1, function],
            _ => [
                0,
                Self::PLAIN_ROLES
                    .iter()
                    .take_while(|other| **other != role)
                    .count() as u8,
            ],
        };
        Self((module << Self::SESSION_BITS | session) << 16 | u64::from(u16::from_le_bytes(role)))
    }

    pub fn role(self) -> Role {
        match (self.0 as u16).to_le_bytes() {
            [0, index] => Self::PLAIN_ROLES[usize::from(index)],
            [row, function] => Role::Framework {
                row: row - 1,
                function,
            },
        }
    }

    pub fn is_of(self, session: u64, module: u64) -> bool {
        self.0 >> 16 == Self::new(session, module, Role::Function).0 >> 16
    }
}

pub(crate) struct Search {
    pub session: u64,
    pub module: Arc<Module>,
    /// None to look only for the dynamic loader.
    pub marker: Option<Marker>,
    pub holds_loads: bool,
    pub tracer: Option<Arc<Tracer>>,
}

/// The marker was found in a module, and probed unless there is a problem.
pub(crate) struct Probed {
    pub session: u64,
    pub module: u64,
    pub problem: Option<String>,
    /// The best marker that `auto` has in it.
    pub best: Option<Rank>,
    /// It is a framework's, but lacks some of what `auto` looks for there.
    pub unknown_release: Option<String>,
}

enum Request {
    Search(Search),
    /// A return address that a session's tracer should probe.
    Caller(u64, Arc<Tracer>, Arc<Module>, u64),
    Charge(u64, u32),
    Release(u64),
    Call(Box<dyn FnOnce() + Send>),
}

/// Dropping it waits until all probes are gone.
pub(crate) struct Prober {
    requests: Option<mpsc::Sender<Request>>,
    thread: Option<JoinHandle<()>>,
}

impl Prober {
    pub fn start(
        probes: Option<Probes>,
        report: impl Fn(Probed) + Send + 'static,
    ) -> std::io::Result<Self> {
        let (requests, queue) = mpsc::channel();
        let thread = thread::Builder::new().name("prober".into());
        Ok(Self {
            requests: Some(requests),
            thread: Some(thread.spawn(move || serve(probes.as_ref(), &queue, &report))?),
        })
    }

    pub fn search(&self, search: Search) {
        self.send(Request::Search(search));
    }

    pub fn watch_caller(
        &self,
        session: u64,
        tracer: Arc<Tracer>,
        module: Arc<Module>,
        address: u64,
    ) {
        self.send(Request::Caller(session, tracer, module, address));
    }

    /// Has what a session's probes cost other users counted against this one.
    pub fn charge(&self, session: u64, uid: u32) {
        self.send(Request::Charge(session, uid));
    }

    /// Removes a session's probes.
    pub fn release(&self, session: u64) {
        self.send(Request::Release(session));
    }

    /// Calls `then` once all that has been asked for so far is done.
    pub fn when_idle(&self, then: impl FnOnce() + Send + 'static) {
        self.send(Request::Call(Box::new(then)));
    }

    fn send(&self, request: Request) {
        let sent = self
            .requests
            .as_ref()
            .map(|requests| requests.send(request));
        assert!(matches!(sent, Some(Ok(()))), "the prober's thread has died");
    }
}

impl Drop for Prober {
    fn drop(&mut self) {
        self.requests = None;
        self.thread.take().map(JoinHandle::join);
    }
}

/// A session's probes. Keeping their modules open keeps the modules' ids, so that a file that is
/// unmapped and mapped again is not probed twice.
#[derive(Default)]
struct Placed {
    probes: Vec<(Probe, Arc<Module>, Role)>,
    of_calls: Vec<Probe>,
    payer: Option<u32>,
}

fn serve(probes: Option<&Probes>, queue: &mpsc::Receiver<Request>, report: &dyn Fn(Probed)) {
    thread::scope(|scope| {
        let mut sessions: HashMap<u64, Placed> = HashMap::new();
        // The kernel waits for a grace period after each removal, and can wait for many at once.
        let remove = |placed: Placed| {
            for probe in placed
                .probes
                .into_iter()
                .map(|(probe, ..)| probe)
                .chain(placed.of_calls)
            {
                let _ = thread::Builder::new().spawn_scoped(scope, move || drop(probe));
            }
        };
        for request in queue {
            match request {
                Request::Search(search) => {
                    let placed = sessions.entry(search.session).or_default();
                    let probed = probes.and_then(|probes| {
                        placed.search(&probes.charged_to(placed.payer), &search)
                    });
                    probed.into_iter().for_each(report);
                }
                Request::Caller(session, tracer, module, address) => {
                    if let Some((probes, placed)) = probes.zip(sessions.get_mut(&session)) {
                        (placed.of_calls).extend(tracer.watch_caller(
                            &probes.charged_to(placed.payer).calls,
                            &module,
                            address,
                        ));
                    }
                }
                Request::Charge(session, uid) => {
                    sessions.entry(session).or_default().payer = Some(uid)
                }
                Request::Release(session) => sessions.remove(&session).into_iter().for_each(remove),
                Request::Call(call) => call(),
            }
        }
        sessions.into_values().for_each(remove);
    });
}

impl Placed {
    fn search(&mut self, probes: &Probes, search: &Search) -> Option<Probed> {
        let module = &search.module;
        let is_held =
            |(_, held, role): &(_, Arc<Module>, Role)| held.id == module.id && *role == Role::Hold;
        if search.holds_loads && probes.can_hold() && !self.probes.iter().any(is_held) {
            for address in SymbolPattern::new(LOADER_HOOK).find_in(module, &[Table::Dynamic]) {
                if let Err(problem) = self.attach(probes, search, address, Role::Hold) {
                    tracing::warn!(
                        "calls made just after a library loads may be missed: {problem}"
                    );
                }
            }
        }
        // Before the marker, which then fires first, so that a call is in the step that it opens.
        if let Some(tracer) = &search.tracer {
            self.of_calls.extend(tracer.search(&probes.calls, module));
        }
        let mut unknown_release = None;
        let sites = match search.marker.as_ref()? {
            Marker::Auto => {
                let sites = frameworks::sites(module);
                unknown_release = sites.problem;
                Ok(sites.addresses)
            }
            Marker::Label(_) => frameworks::label_sites(module),
            Marker::Symbol(pattern) => self.function_sites(pattern, module),
            Marker::Python(_) | Marker::Gpu(_) => return None,
        };
        if unknown_release.is_none() && sites.as_ref().is_ok_and(Vec::is_empty) {
            return None;
        }
        let rank = |(_, role): &(u64, Role)| match role {
            Role::LabelExit => Some(Rank::Update),
            Role::Framework { row, .. } => Some(ROWS[usize::from(*row)].rank),
            _ => None,
        };
        let best = sites.iter().flatten().filter_map(rank).max();
        let attached = sites.and_then(|sites| {
            let mut sites = sites.into_iter();
            sites.try_for_each(|(address, role)| self.attach(probes, search, address, role))
        });
        Some(Probed {
            session: search.session,
            module: module.id,
            best,
            unknown_release,
            problem: attached.err(),
        })
    }

    fn function_sites(
        &self,
        pattern: &SymbolPattern,
        module: &Module,
    ) -> Result<Vec<(u64, Role)>, String> {
        let addresses = pattern.find_in(module, &[Table::Full, Table::Dynamic]);
        let placed = self
            .probes
            .iter()
            .filter(|(.., role)| *role == Role::Function);
        let total = addresses.len() + placed.count();
        if total > MOST_PROBES {
            return Err(format!(
                "symbol:{pattern} matches {total} functions, counting those in {}, and a marker \
                 may match at most {MOST_PROBES}; name the one that is called once a step",
                module.path
            ));
        }
        if !addresses
            .iter()
            .all(|&address| profd_unwind::can_probe(module, address))
        {
            return Err(format!(
                "symbol:{pattern} matches a function in {} that begins with an instruction that \
                 the kernel cannot probe; name its caller instead",
                module.path
            ));
        }
        Ok(addresses
            .into_iter()
            .map(|address| (address, Role::Function))
            .collect())
    }

    fn attach(
        &mut self,
        probes: &Probes,
        search: &Search,
        address: u64,
        role: Role,
    ) -> Result<(), String> {
        let module = &search.module;
        let (file, offset) = (module.descriptor().zip(module.file_offset(address)))
            .ok_or_else(|| format!("the marker is in {}, where no probe can go", module.path))?;
        let kind = match role {
            Role::Function => ProbeKind::Plain,
            Role::Framework { .. } => ProbeKind::Callers,
            Role::LabelExit => ProbeKind::LabelEnd,
            Role::LabelEnter => ProbeKind::Label,
            Role::Hold => ProbeKind::Hold,
        };
        let id = ProbeId::new(search.session, module.id, role);
        let probe = probes.attach(file, offset, kind, id.0);
        let probe = probe.map_err(|error| format!("in {}: {error}", module.path))?;
        self.probes.push((probe, Arc::clone(module), role));
        Ok(())
    }
}
