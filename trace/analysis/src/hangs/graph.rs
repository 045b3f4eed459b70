//! Who waits for whom, and which threads nothing can ever wake.

use profd_capture::proto::awaited::Kind;
use profd_frameworks::cause::{Cause, Phase};

use super::snapshot::{Doing, ProcessId, Snapshot, ThreadId};
use crate::IndexSet;

/// Bounds the work in a job with thousands of threads that all wait for each other.
const MOST_REACHED: usize = 512;
const MOST_PASSES: usize = 64;

/// Who can end a thread's wait. Any one of them is enough.
enum Wakers {
    /// A timer, or something that the dump does not show. Or it is not waiting at all.
    Outside,
    Thread(ThreadId),
    Processes(Vec<ProcessId>),
    /// All that descend from this process.
    Family(ProcessId),
}

pub struct Graph<'a> {
    pub snapshot: &'a Snapshot<'a>,
    /// For each thread, whether all that could wake it are themselves waiting, with no timeout.
    is_starved: Vec<bool>,
}

impl<'a> Graph<'a> {
    pub fn of(snapshot: &'a Snapshot<'a>) -> Self {
        let mut graph = Self {
            snapshot,
            is_starved: Vec::new(),
        };
        graph.is_starved = graph.find_starved();
        graph
    }

    pub fn is_starved(&self, thread: ThreadId) -> bool {
        self.is_starved[thread]
    }

    /// Whether it could end the wait of another thread, if it went on.
    pub fn can_wake_others(&self, id: ThreadId) -> bool {
        let thread = &self.snapshot.threads[id];
        let is_parked = !thread.reading.has_python
            && !self.snapshot.is_main(id)
            && thread.kind() == Kind::Futex
            && thread.timeout_ns().is_none();
        thread.doing == Doing::Running
            || !(thread.reading.is_bystander || is_parked || thread.sleeps_for_ever())
    }

    /// The main threads of the processes that are ranks, and then of those that have no parent in the dump.
    pub fn leaders(&self) -> impl Iterator<Item = ThreadId> {
        let (snapshot, all) = (self.snapshot, 0..self.snapshot.processes.len());
        let ranks = all
            .clone()
            .filter(|&process| snapshot.own_rank(process).is_some());
        let roots = all.filter(|&process| snapshot.processes[process].parent.is_none());
        ranks
            .chain(roots)
            .map(|process| snapshot.processes[process].main)
    }

    pub fn reach_of_job(&self) -> IndexSet<ThreadId> {
        self.leaders()
            .flat_map(|leader| self.reach(leader))
            .collect()
    }

    /// The thread, and then those that it may be waiting for, nearest first.
    pub fn reach(&self, start: ThreadId) -> IndexSet<ThreadId> {
        let (mut reached, mut next) = (IndexSet::from_iter([start]), 0);
        while let Some(&thread) = reached
            .get_index(next)
            .filter(|_| reached.len() < MOST_REACHED)
        {
            reached.extend(self.successors(thread));
            next += 1;
        }
        reached
    }

    /// The children whose end it waits for.
    pub fn awaited_children(&self, id: ThreadId) -> Vec<ProcessId> {
        let (thread, process) = (&self.snapshot.threads[id], self.snapshot.process_of(id));
        // A wait with a timeout polls.
        let polls = thread.reading.site.cause == Cause::ChildProcess && thread.kind() == Kind::Time;
        match thread.awaited().filter(|_| thread.doing == Doing::Asleep) {
            Some(awaited) if thread.kind() == Kind::Child && !awaited.pids.is_empty() => {
                self.peers(id)
            }
            Some(_) if thread.kind() == Kind::Child || polls => process.children.clone(),
            _ => Vec::new(),
        }
    }

    pub fn peers(&self, id: ThreadId) -> Vec<ProcessId> {
        let thread = &self.snapshot.threads[id];
        let pids = thread
            .awaited()
            .into_iter()
            .flat_map(|awaited| &awaited.pids);
        pids.filter_map(|&pid| self.snapshot.with_pid(thread.process, pid))
            .collect()
    }

    /// The threads that it waits for or, where that is not recorded, those that it may be waiting for.
    pub fn successors(&self, id: ThreadId) -> Vec<ThreadId> {
        let (snapshot, thread) = (self.snapshot, &self.snapshot.threads[id]);
        let main = |process: ProcessId| snapshot.processes[process].main;
        let is_busy = |&other: &ThreadId| {
            matches!(
                snapshot.threads[other].doing,
                Doing::Running | Doing::Gpu | Doing::Halted
            )
        };
        let has_work =
            |other: &ThreadId| is_busy(other) || !snapshot.threads[*other].reading.is_idle();
        let children = self.awaited_children(id);
        match (snapshot.holder(id), thread.kind()) {
            (Some(holder), _) => vec![holder],
            _ if thread.doing != Doing::Asleep => Vec::new(),
            _ if !children.is_empty() => children.into_iter().map(main).collect(),
            (_, Kind::PipeRead | Kind::PipeWrite | Kind::Poll | Kind::FileLock) => {
                let peers = self
                    .peers(id)
                    .into_iter()
                    .filter(|&peer| peer != thread.process);
                peers.map(main).filter(has_work).collect()
            }
            // A server that is not busy is not working on the answer, so the wait for it is what counts.
            (_, Kind::SocketRead | Kind::SocketWrite) => {
                let threads = self
                    .peers(id)
                    .into_iter()
                    .flat_map(|peer| snapshot.processes[peer].threads.clone());
                threads.filter(is_busy).collect()
            }
            (_, Kind::Futex | Kind::SharedFutex | Kind::PythonLock | Kind::Mutex) => {
                let is_users = |&other: &ThreadId| {
                    snapshot.threads[other].reading.site.is_users && has_work(&other)
                };
                let siblings = snapshot
                    .siblings(id)
                    .filter(|other| is_busy(other) || is_users(other));
                // A pool's or a loader's results come through a thread of the library.
                let is_for_workers = thread.kind() == Kind::SharedFutex
                    || thread.reading.site.phase == Phase::Data
                    || thread.kind() == Kind::Futex && !thread.reading.is_bare_wait;
                let children = snapshot
                    .process_of(id)
                    .children
                    .iter()
                    .map(|&child| main(child));
                let workers =
                    children.filter(|child| is_for_workers && (is_busy(child) || is_users(child)));
                siblings.chain(workers).collect()
            }
            _ => Vec::new(),
        }
    }

    fn wakers(&self, id: ThreadId) -> Wakers {
        let (snapshot, thread) = (self.snapshot, &self.snapshot.threads[id]);
        let is_for_good = thread.doing == Doing::Asleep
            && thread.has_waited_long()
            && thread.timeout_ns().is_none();
        let Some(awaited) = thread
            .awaited()
            .filter(|awaited| is_for_good && !awaited.has_other_peers)
        else {
            return Wakers::Outside;
        };
        // What a library waits for may come from a device or from its own threads.
        let is_pythons = thread.reading.has_python && !thread.reading.is_in_library;
        let processes = match (snapshot.holder(id), thread.kind()) {
            (Some(holder), _) => return Wakers::Thread(holder),
            (_, Kind::Mutex | Kind::PythonLock) if awaited.holder_is_gone => {
                return Wakers::Processes(Vec::new());
            }
            (_, Kind::SharedFutex) if is_pythons => {
                return Wakers::Family(snapshot.root_of(thread.process));
            }
            (_, Kind::PythonLock) => vec![thread.process],
            (_, Kind::Futex) if is_pythons => vec![thread.process],
            (_, Kind::Child) => self.awaited_children(id),
            (
                _,
                Kind::PipeRead
                | Kind::PipeWrite
                | Kind::SocketRead
                | Kind::SocketWrite
                | Kind::Poll,
            ) => self.peers(id),
            _ => Vec::new(),
        };
        match processes.is_empty() || processes.len() < awaited.pids.len() {
            true => Wakers::Outside,
            false => Wakers::Processes(processes),
        }
    }

    /// Starts from the threads that can go on by themselves, and spreads to those that they can wake.
    fn find_starved(&self) -> Vec<bool> {
        let (snapshot, count) = (self.snapshot, self.snapshot.processes.len());
        let wakers = Vec::from_iter((0..snapshot.threads.len()).map(|thread| self.wakers(thread)));
        let mut is_starved = vec![true; wakers.len()];
        let (mut is_live, mut has_live_family) = (vec![false; count], vec![false; count]);
        for _ in 0..MOST_PASSES {
            let mut has_changed = false;
            for (id, wakers) in wakers.iter().enumerate() {
                let can_wake = match wakers {
                    Wakers::Outside => true,
                    Wakers::Thread(holder) => !is_starved[*holder],
                    Wakers::Processes(processes) => {
                        processes.iter().any(|&process| is_live[process])
                    }
                    Wakers::Family(root) => has_live_family[*root],
                };
                if can_wake && std::mem::take(&mut is_starved[id]) {
                    has_changed = true;
                    let process = snapshot.threads[id].process;
                    is_live[process] |= self.can_wake_others(id);
                    has_live_family[snapshot.root_of(process)] |= is_live[process];
                }
            }
            if !has_changed {
                return is_starved;
            }
        }
        vec![false; wakers.len()]
    }
}
