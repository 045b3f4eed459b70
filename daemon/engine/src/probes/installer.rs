//! Places a session's probes in one process or, where the kernel cannot single one out, in all.
//!
//! Each installer has a thread. Before Linux 6.12, probing an instruction waits for every thread that
//! is held there, so with one queue a held process could wait for work that waits for it.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, mpsc};
use std::thread::{self, Scope};
use std::time::{Duration, Instant};

use profd_ebpf::{Probe, Probes, Reach, monotonic_ns};
use profd_symbols::page_size;
use profd_unwind::Memory;

use super::removal::remove;
use super::request::{Guard, Need, ProbeGap, Report, Reporter, Sites, Usage};
use crate::arch::BREAKPOINT;
use crate::lock;
use crate::processes::{AddressSpace, LiveMemory, PROC, headroom};

/// How long the other threads get to follow the main one, before the process is taken to live on.
const EXIT_PATIENCE: Duration = Duration::from_millis(100);
/// A breakpoint that outlasts this is another session's.
const SWEEP_PATIENCE: Duration = Duration::from_millis(100);
const BETWEEN_LOOKS: Duration = Duration::from_micros(500);

/// Calls its function once the last installer has let go of it.
#[derive(Default)]
pub(super) struct Barrier(Mutex<Option<Box<dyn FnOnce() + Send>>>);

impl Barrier {
    pub fn new(then: impl FnOnce() + Send + 'static) -> Self {
        Self(Mutex::new(Some(Box::new(then))))
    }

    pub fn set(&self, then: impl FnOnce() + Send + 'static) {
        *lock(&self.0) = Some(Box::new(then));
    }
}

impl Drop for Barrier {
    fn drop(&mut self) {
        lock(&self.0).take().into_iter().for_each(|then| then());
    }
}

/// A child that is no target, and has copies of its parent's breakpoints.
pub(crate) struct Bystander {
    pub pid: u32,
    pub forked_ns: u64,
    pub space: AddressSpace,
}

pub(super) enum Job {
    Link(Vec<Arc<Sites>>, Need),
    Sweep(Bystander),
    ThreadEnded { tid: u32, time_ns: u64 },
    Pass(Arc<Barrier>),
}

/// Dropping it removes its probes, in the background.
pub(super) struct Installer {
    jobs: mpsc::Sender<Job>,
    is_over: Arc<AtomicBool>,
}

impl Installer {
    pub fn start<'scope>(
        scope: &'scope Scope<'scope, '_>,
        (probes, report): (&'scope Probes, &'scope Reporter),
        session: u64,
        reach: Reach,
    ) -> std::io::Result<Self> {
        let (jobs, queue) = mpsc::channel();
        let is_over = Arc::<AtomicBool>::default();
        let placed = Placed {
            scope,
            probes,
            report,
            session,
            reach,
            is_over: Arc::clone(&is_over),
            sets: Vec::new(),
            links: Vec::new(),
            swept_ns: 0,
            pid: None,
        };
        let thread = thread::Builder::new().name("probes".into());
        thread.spawn_scoped(scope, move || placed.serve(queue))?;
        Ok(Self { jobs, is_over })
    }

    pub fn send(&self, job: Job) {
        let _ = self.jobs.send(job);
    }
}

impl Drop for Installer {
    fn drop(&mut self) {
        self.is_over.store(true, Ordering::Relaxed);
    }
}

struct Placed<'scope, 'env> {
    scope: &'scope Scope<'scope, 'env>,
    probes: &'scope Probes,
    report: &'scope Reporter,
    session: u64,
    reach: Reach,
    is_over: Arc<AtomicBool>,
    /// In the order of their placing, each with its time.
    sets: Vec<(Arc<Sites>, u64)>,
    links: Vec<Probe>,
    /// Children that were forked up to this time have been swept.
    swept_ns: u64,
    /// The process for which probes were last placed.
    pid: Option<u32>,
}

impl<'scope> Placed<'scope, '_> {
    fn serve(mut self, queue: mpsc::Receiver<Job>) {
        let pid = match self.reach {
            Reach::Process(pid) => Some(pid),
            _ => None,
        };
        self.reach = pid.and_then(reach_of).unwrap_or(self.reach);
        for job in queue {
            match job {
                Job::Link(sets, need) => sets.into_iter().for_each(|sites| self.link(sites, need)),
                Job::Sweep(child) => self.sweep(&child),
                Job::ThreadEnded { tid, time_ns } => {
                    if let (Some(pid), Reach::Process(own) | Reach::ProcessOfThread(own)) =
                        (pid, self.reach)
                        && own == tid
                    {
                        self.move_to_live_thread(pid, time_ns);
                    }
                }
                Job::Pass(barrier) => drop(barrier),
            }
        }
        let links = std::mem::take(&mut self.links);
        remove(self.scope, self.pid, links);
    }

    fn is_over(&self) -> bool {
        self.is_over.load(Ordering::Relaxed)
    }

    fn link(&mut self, sites: Arc<Sites>, need: Need) {
        let known = (self.sets.iter()).find(|(other, _)| Arc::ptr_eq(other, &sites));
        let (placed_ns, problem) = match known {
            Some(&(_, placed_ns)) => (placed_ns, None),
            None => {
                let problem = self.attach(&sites, need.pid).err();
                let placed_ns = monotonic_ns();
                self.sets.push((Arc::clone(&sites), placed_ns));
                (placed_ns, problem)
            }
        };
        let gap = need.since_ns.unwrap_or(placed_ns)..placed_ns;
        let was_guarded = match need.guard {
            Guard::None => false,
            Guard::Loader => (self.sets.iter())
                .any(|(sites, placed_ns)| sites.usage == Usage::Loader && *placed_ns <= gap.start),
            Guard::Start => true,
        };
        if !gap.is_empty() || problem.is_some() {
            (self.report)(Report::ProbeGap(ProbeGap {
                session: self.session,
                sites,
                need,
                gap,
                was_guarded,
                problem,
            }));
        }
    }

    fn attach(&mut self, sites: &Sites, pid: u32) -> Result<(), String> {
        if let Some(file) = sites.module.descriptor().filter(|_| !self.is_over()) {
            headroom::await_enough(pid, sites.set.bytes_of_pages(page_size()))?;
            self.pid = Some(pid);
            let links = self.probes.attach(&sites.set, file, self.reach);
            let links = links.map_err(|error| format!("in {}: {error}", sites.module.path))?;
            self.links.extend(links);
        }
        Ok(())
    }

    /// The kernel knows the process by the thread that was named to it, which has ended.
    fn move_to_live_thread(&mut self, pid: u32, since_ns: u64) {
        wait_until(EXIT_PATIENCE, || self.is_over());
        let Some(reach) = reach_of(pid).filter(|_| !self.is_over()) else {
            return;
        };
        // First, or each hit would be reported twice.
        let links = std::mem::take(&mut self.links);
        for removal in remove(self.scope, self.pid, links) {
            let _ = removal.join();
        }
        self.reach = reach;
        let need = Need {
            since_ns: Some(since_ns),
            ..Need::ahead(pid)
        };
        for (sites, _) in std::mem::take(&mut self.sets) {
            self.link(sites, need);
        }
    }

    fn sweep(&mut self, child: &Bystander) {
        if child.forked_ns <= self.swept_ns || self.is_over() {
            return;
        }
        self.swept_ns = monotonic_ns();
        let (mut sweeps, mut last_addresses) = (Vec::new(), Vec::new());
        for (sites, _) in &self.sets {
            let address = child.space.address_of(sites.module.id, sites.last_address);
            let Some((file, address)) = sites.module.descriptor().zip(address) else {
                continue;
            };
            match self.probes.prepare_sweep(&sites.set, file) {
                Ok(links) => sweeps.extend(links),
                Err(error) => tracing::warn!("a child keeps its parent's breakpoints: {error}"),
            }
            last_addresses.push(address);
        }
        // The removals end only after the child's hold does, so their effect is watched instead.
        let patience = SWEEP_PATIENCE + 2 * Duration::from_nanos(monotonic_ns() - self.swept_ns);
        remove(self.scope, self.pid, sweeps);
        let is_clear = |&address: &u64| LiveMemory(child.pid).value(address) != Some(BREAKPOINT);
        wait_until(patience, || last_addresses.iter().all(is_clear));
    }
}

/// How to name the process to the kernel: by a thread that still has its memory. None if it is exiting.
fn reach_of(pid: u32) -> Option<Reach> {
    let has_memory = |tid: &u32| PROC.status_field(*tid, "VmSize:").is_some();
    match has_memory(&pid) {
        true => Some(Reach::Process(pid)),
        false => (PROC.tids(pid).find(has_memory)).map(Reach::ProcessOfThread),
    }
}

fn wait_until(patience: Duration, is_done: impl Fn() -> bool) {
    let start = Instant::now();
    while !is_done() && start.elapsed() < patience {
        thread::sleep(BETWEEN_LOOKS);
    }
}
