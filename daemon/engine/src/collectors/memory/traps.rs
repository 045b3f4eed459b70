//! The probes or watchpoints of one round of a search, which a thread of their own places and removes.

use std::sync::{Arc, OnceLock, mpsc};

use profd_ebpf::{Probes, Reach, Watchpoints};

use super::pools::growing_lists;
use crate::probes::allocators::{self, Family, Tag};
use crate::probes::{Usage, remove};
use crate::processes::{MemoryFile, Process, headroom};

#[derive(Clone)]
pub(crate) struct Means {
    pub session: u64,
    pub probes: Probes,
    pub watchpoints: Option<Watchpoints>,
}

/// Dropping one removes it.
type Trap = Box<dyn Send>;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Unplaced {
    /// The process lacks that allocator, or the kernel refused.
    NoTraps,
    NearLimit,
}

pub(super) struct Traps {
    /// When they were in place.
    pub placed_ns: Arc<OnceLock<Result<u64, Unplaced>>>,
    /// Dropping these removes those that see only allocations, and the rest.
    pub allocating: Option<mpsc::Sender<()>>,
    _freeing: mpsc::Sender<()>,
}

impl Traps {
    /// `place` gives those that see releases, and the others. Watchpoints change no process's code, and
    /// so need no `probed_pid`.
    fn hold(
        probed_pid: Option<u32>,
        place: impl FnOnce() -> Result<(Vec<Trap>, Vec<Trap>), Unplaced> + Send + 'static,
    ) -> Self {
        let ((allocating, allocating_ends), (_freeing, freeing_ends)) =
            (mpsc::channel(), mpsc::channel());
        let placed_ns = Arc::<OnceLock<_>>::default();
        let placed = Arc::clone(&placed_ns);
        let hold = move || {
            let traps = place();
            placed.get_or_init(|| {
                traps
                    .as_ref()
                    .map(|_| profd_ebpf::monotonic_ns())
                    .map_err(|&why| why)
            });
            if let Ok((freeing, allocating)) = traps {
                std::thread::scope(|scope| {
                    let _ = allocating_ends.recv();
                    remove(scope, probed_pid, allocating);
                    let _ = freeing_ends.recv();
                    remove(scope, probed_pid, freeing);
                });
            }
        };
        if std::thread::Builder::new()
            .name("memory".into())
            .spawn(hold)
            .is_err()
        {
            placed_ns.get_or_init(|| Err(Unplaced::NoTraps));
        }
        Self {
            placed_ns,
            allocating: Some(allocating),
            _freeing,
        }
    }

    /// One byte in `interval_bytes` is sampled.
    pub fn on_functions(
        means: &Means,
        process: &Process,
        families: &'static [Family],
        interval_bytes: u64,
    ) -> Self {
        let Means {
            session, probes, ..
        } = means.clone();
        let mut modules = Vec::from_iter(process.image.space.modules().cloned());
        modules.sort_by_key(|module| module.id);
        modules.dedup_by_key(|module| module.id);
        let pid = process.info.pid;
        let reach = match probes.can_single_out() {
            true => Reach::Process(pid),
            false => Reach::ProcessOfThread(pid),
        };
        Self::hold(Some(pid), move || {
            let tags = families.iter().map(|&family| Tag {
                family,
                is_of_search: true,
            });
            let sets = tags.flat_map(|tag| {
                let sites = move |module| {
                    allocators::sites(module, (session, tag), interval_bytes, Usage::Endings)
                };
                modules.iter().map(sites)
            });
            let sets = Vec::from_iter(sets);
            let attach = |half: usize| {
                let mut traps = Vec::new();
                for sites in sets.iter().filter_map(|halves| halves[half].as_ref()) {
                    let Some(file) = sites.module.descriptor() else {
                        continue;
                    };
                    if !headroom::is_ample(pid) {
                        return Err(Unplaced::NearLimit);
                    }
                    let links = probes.attach(&sites.set, file, reach).map_err(|error| {
                        tracing::debug!(%error, "cannot probe an allocator");
                        Unplaced::NoTraps
                    })?;
                    traps.extend(links.into_iter().map(|probe| Box::new(probe) as Trap));
                }
                (!traps.is_empty())
                    .then_some(traps)
                    .ok_or(Unplaced::NoTraps)
            };
            Ok((attach(0)?, attach(1)?))
        })
    }

    /// `pages` have lately been added to the process.
    pub fn on_pools(means: &Means, process: &Process, pages: Vec<u64>) -> Self {
        let (watchpoints, procfs, pid) =
            (means.watchpoints.clone(), process.procfs, process.info.pid);
        Self::hold(None, move || {
            let both = watchpoints.zip(MemoryFile::open(procfs, pid).ok());
            let (watchpoints, memory) = both.ok_or(Unplaced::NoTraps)?;
            // A thread without one could free unseen, so a list is watched in all or in none.
            let lists = growing_lists(&memory, &pages)
                .into_iter()
                .filter_map(|list| {
                    let opened = procfs
                        .tids(pid)
                        .map(|tid| watchpoints.open_for_pools(tid, list));
                    let living = opened.filter(|one| {
                        !one.as_ref()
                            .is_err_and(|error| error.raw_os_error() == Some(libc::ESRCH))
                    });
                    let all: Result<Vec<_>, _> = living.collect();
                    all.inspect_err(|error| tracing::debug!(%error, "cannot watch CPython's pools"))
                        .ok()
                });
            let traps = Vec::from_iter(lists.map(|all| Box::new(all) as Trap));
            (!traps.is_empty())
                .then_some((traps, Vec::new()))
                .ok_or(Unplaced::NoTraps)
        })
    }
}
