//! Reads what /proc and the job's memory say of each thread. Any such read can hang on a process that is
//! stuck in the kernel, so this runs on a thread that can be left behind, and reports as it goes.

use std::cell::{LazyCell, OnceCell};
use std::collections::{BTreeMap, HashMap};
use std::sync::{Arc, Mutex, mpsc};
use std::time::{Duration, Instant};

use profd_capture::proto::awaited::Kind;
use profd_capture::proto::thread_state::State;
use profd_capture::proto::{ProcessState, ThreadState, Zombie};
use profd_unwind::python::Layout;
use rustc_hash::{FxHashMap, FxHashSet};

use super::activity::Seen;
use super::peers::{self, End, Peers};
use super::python::Python;
use super::scheduler::{CpuClocks, Stat, halt};
use super::system_call::{Sleeper, Threads};
use crate::access::Caller;
use crate::lock;
use crate::processes::objects::Interpreter;
use crate::processes::{MemoryFile, Process, ProcessInfo, Procfs};

/// A process as the engine knew it at the moment of the dump.
pub(super) struct Subject {
    /// In the capture.
    pub id: u32,
    pub seen: FxHashMap<u32, Seen>,
    info: ProcessInfo,
    /// With the address of its `_PyRuntime`.
    python: Option<(Layout, u64)>,
}

impl Subject {
    pub fn new(id: u32, process: &Process, seen: FxHashMap<u32, Seen>) -> Self {
        let python = process.python();
        Self {
            id,
            seen,
            info: process.info.clone(),
            python: python.and_then(|(python, runtime)| Some((python.layout?, runtime.start))),
        }
    }
}

/// The threads lack their frames.
#[derive(Clone)]
pub(super) struct Report {
    pub process: ProcessState,
    pub threads: Vec<ThreadState>,
}

/// Each report comes with its subject's index, and replaces that one's earlier reports.
pub(super) type Reports = mpsc::Receiver<(usize, Report)>;

/// A thread's index in its report, with the pipes and sockets that it waits on.
type Ends = Vec<(usize, Vec<End>)>;

pub(super) struct Inspection {
    pub procfs: Procfs,
    pub caller: Caller,
    pub subjects: Vec<Subject>,
    pub with_locals: bool,
    /// Whether to look beyond the processes themselves, which a job that has just stepped can do without.
    pub is_thorough: bool,
    /// Nobody waits for it after this.
    pub deadline: Instant,
}

/// One process may hold the others up for this long, and be waited for that long after them.
const TURN: Duration = Duration::from_millis(300);
const LAST_CALL: Duration = Duration::from_millis(1200);
/// A thread that is stuck in the kernel cannot be ended, so each user may have only so many.
const MOST_THREADS: usize = 128;
static THREADS: Mutex<BTreeMap<u32, usize>> = Mutex::new(BTreeMap::new());

/// A place among the threads of the user with this id.
struct Place(u32);

impl Place {
    fn take(uid: u32) -> Option<Self> {
        let mut all = lock(&THREADS);
        let count = all.entry(uid).or_default();
        (*count < MOST_THREADS).then(|| {
            *count += 1;
            Self(uid)
        })
    }
}

impl Drop for Place {
    fn drop(&mut self) {
        lock(&THREADS).entry(self.0).and_modify(|count| *count -= 1);
    }
}

impl Inspection {
    pub fn start(self: Arc<Self>) -> Reports {
        let (sender, reports) = mpsc::channel();
        self.spawn(move |own| own.run(|index, report| _ = sender.send((index, report.clone()))));
        reports
    }

    fn spawn(self: &Arc<Self>, work: impl FnOnce(Arc<Self>) + Send + 'static) {
        let Some(place) = Place::take(self.caller.tenant.uid) else {
            return tracing::warn!("too many of a user's dumps are stuck to make another");
        };
        let own = Arc::clone(self);
        let run = move || {
            work(own);
            drop(place);
        };
        if let Err(error) = std::thread::Builder::new().name("dump".into()).spawn(run) {
            tracing::warn!(%error, "cannot start the thread that makes a dump");
        }
    }

    fn has_time(&self) -> bool {
        Instant::now() < self.deadline
    }

    /// Each process gets a thread, so that one whose memory cannot be read holds up no other.
    fn all_waits(
        self: &Arc<Self>,
        reports: Vec<Report>,
        send: &impl Fn(usize, &Report),
    ) -> Vec<(usize, Report, Ends)> {
        let (sender, finished) = mpsc::channel();
        let mut all = Vec::new();
        let mut take = |patience| {
            let (index, report, ends) = finished.recv_timeout(patience).ok()?;
            let subject: &Subject = &self.subjects[index];
            // It may have run a privileged program since the engine last heard of it.
            if self.caller.may_record_now(self.procfs, subject.info.pid) {
                send(index, &report);
                all.push((index, report, ends));
            }
            Some(())
        };
        for (index, mut report) in reports
            .into_iter()
            .enumerate()
            .take_while(|_| self.has_time())
        {
            let sender = sender.clone();
            self.spawn(move |own| {
                let ends = own.add_waits(&own.subjects[index], &mut report);
                _ = sender.send((index, report, ends));
            });
            take(TURN);
        }
        drop(sender);
        while take(LAST_CALL).is_some() {}
        all
    }

    fn run(self: Arc<Self>, send: impl Fn(usize, &Report)) {
        let (mut clocks, mut reports) = (CpuClocks::new(), Vec::new());
        for (index, subject) in self
            .subjects
            .iter()
            .enumerate()
            .take_while(|_| self.has_time())
        {
            reports.push(self.states(subject, &mut clocks));
            send(index, &reports[index]);
        }
        let reports = self.all_waits(reports, &send);
        if !self.is_thorough {
            return;
        }
        let members = FxHashSet::from_iter(self.subjects.iter().map(|one| one.info.pid));
        let mut peers = Peers::default();
        for (index, _, ends) in &reports {
            let pid = self.subjects[*index].info.pid;
            (ends
                .iter()
                .flat_map(|one| &one.1)
                .take_while(|_| self.has_time()))
            .for_each(|&end| peers.want(self.procfs, pid, end));
        }
        peers.search(self.procfs, &members);
        let children = self.procfs.children();
        let lock_holders = LazyCell::new(|| peers::file_lock_holders(self.procfs));
        let may_name = |pid| members.contains(&pid) || self.caller.may_record_now(self.procfs, pid);
        for (index, mut report, ends) in reports {
            let info = &self.subjects[index].info;
            for (thread, ends) in ends {
                let awaited = report.threads[thread].awaited.get_or_insert_default();
                match awaited.kind() {
                    Kind::FileLock => {
                        let holder = lock_holders.get(&info.pid).copied();
                        awaited.pids.extend(holder.filter(|&pid| may_name(pid)));
                    }
                    _ => {
                        awaited.has_other_peers = false;
                        peers.describe(&ends, awaited, may_name);
                    }
                }
            }
            self.add_relatives(info, &mut report.process, &children, &members);
            send(index, &report);
        }
    }

    /// This reads none of the process's memory, and so works even if that is locked.
    fn states(&self, subject: &Subject, clocks: &mut CpuClocks) -> Report {
        let pid = subject.info.pid;
        let mut process = ProcessState {
            process: subject.id,
            halt: halt(self.procfs, pid).into(),
            ..ProcessState::default()
        };
        let tracer = (self.procfs.status_field(pid, "TracerPid:")).and_then(|pid| pid.parse().ok());
        process.tracer_pid = tracer.unwrap_or(0);
        let thread = |tid| {
            let task = self.procfs.task(pid, tid);
            let stat = Stat::read(&task).filter(|stat| !stat.has_ended())?;
            process.is_forked |= tid == pid && stat.is_forked;
            let seen = subject.seen.get(&tid);
            let state = match stat.state {
                'T' | 't' => State::Stopped,
                _ if seen.map_or(stat.state == 'R', |seen| seen.is_running) => State::Running,
                'D' => State::Uninterruptible,
                _ => State::Sleeping,
            };
            let mut asleep_ns = seen
                .filter(|_| stat.state != 'R')
                .map_or(0, |seen| seen.asleep_ns);
            // One that has woken of late might move to another CPU between the two readings.
            if self.is_thorough && seen.is_some_and(|seen| seen.has_not_woken) && asleep_ns > 0 {
                asleep_ns = asleep_ns.max(clocks.asleep_ns(&task, stat.cpu).unwrap_or(0));
            }
            Some(ThreadState {
                tid,
                name: stat.name,
                state: state.into(),
                asleep_ns,
                steady_ns: seen.map_or(0, |seen| seen.steady_ns.max(asleep_ns)),
                gil_wait_ns: seen.map_or(0, |seen| seen.gil_wait_ns),
                ..ThreadState::default()
            })
        };
        let threads = self.procfs.tids(pid).filter_map(thread).collect();
        Report { process, threads }
    }

    fn add_waits(&self, subject: &Subject, report: &mut Report) -> Ends {
        let (procfs, info) = (self.procfs, &subject.info);
        let tids = Vec::from_iter(report.threads.iter().map(|thread| thread.tid));
        let Some(memory) = tids
            .first()
            .and_then(|&tid| MemoryFile::of_thread(procfs, info.pid, tid).ok())
            .filter(|_| self.caller.may_record_now(procfs, info.pid))
        else {
            return Ends::new();
        };
        let threads = InnerIds {
            procfs,
            subject,
            tids,
            by_inner_id: OnceCell::new(),
        };
        let (mut all_ends, patient_until) = (Ends::new(), Instant::now() + TURN / 3);
        for (index, thread) in report
            .threads
            .iter_mut()
            .enumerate()
            .take_while(|_| self.has_time())
        {
            let sleeper = Sleeper {
                task: &procfs.task(info.pid, thread.tid),
                memory: &memory,
                threads: &threads,
                asleep_ns: thread.asleep_ns,
                patient_until,
            };
            let is_asleep = matches!(thread.state(), State::Sleeping | State::Uninterruptible);
            let Some(mut wait) = is_asleep.then(|| sleeper.wait()).flatten() else {
                continue;
            };
            let awaited = &mut wait.awaited;
            if let Some(inner_pid) = awaited.pids.pop() {
                let mut children = self.subjects.iter().map(|one| &one.info);
                let child =
                    children.find(|one| one.parent == info.pid && one.inner_pid == inner_pid);
                awaited.pids.extend(child.map(|child| child.pid));
                awaited.has_other_peers = child.is_none();
            }
            if awaited.kind() == Kind::FileLock || !wait.ends.is_empty() && !awaited.has_other_peers
            {
                // This holds until the other ends have been found.
                awaited.has_other_peers = true;
                all_ends.push((index, wait.ends));
            }
            thread.awaited = Some(wait.awaited);
        }
        if let Some((layout, runtime)) = subject.python.filter(|_| self.has_time()) {
            let interpreter = Interpreter::new((procfs, info.pid, info.owner), layout, runtime);
            if let Some(python) = Python::new(&interpreter, &subject.seen) {
                python.complete(runtime, &mut report.threads, self.with_locals);
            }
        }
        all_ends
    }

    fn add_relatives(
        &self,
        info: &ProcessInfo,
        state: &mut ProcessState,
        children: &HashMap<u32, Vec<u32>>,
        members: &FxHashSet<u32>,
    ) {
        const MOST_RELATIVES: usize = 256;
        let outside = |parent: u32| {
            let pids = children.get(&parent).into_iter().flatten().copied();
            let pids = pids
                .filter(|pid| !members.contains(pid))
                .take(MOST_RELATIVES);
            pids.filter_map(|pid| Some((pid, Stat::read(&self.procfs.task(pid, pid))?)))
        };
        let zombie = |(pid, stat): (u32, Stat)| -> Option<Zombie> {
            let zombie = stat.zombie(pid)?;
            let credentials = self.procfs.status(pid)?.credentials;
            self.caller
                .may_record(self.procfs, pid, credentials)
                .then_some(zombie)
        };
        state.zombie_children = outside(info.pid).filter_map(zombie).collect();
        if info.rank.is_some() {
            let alike = || outside(info.parent).filter(|(_, stat)| stat.name == info.name);
            state.zombie_siblings = alike().filter_map(zombie).collect();
            state.unseen_siblings = alike()
                .filter(|(pid, stat)| stat.zombie(*pid).is_none())
                .count() as u32;
        }
    }
}

struct InnerIds<'a> {
    procfs: Procfs,
    subject: &'a Subject,
    tids: Vec<u32>,
    by_inner_id: OnceCell<FxHashMap<u32, u32>>,
}

impl Threads for InnerIds<'_> {
    fn with_inner_id(&self, inner_tid: u32) -> Option<(u32, u64)> {
        let info = &self.subject.info;
        let inner_id = |&tid: &u32| match info.inner_pid == info.pid {
            true => Some((tid, tid)),
            false => Some((self.procfs.status(tid)?.inner_id(), tid)),
        };
        let by_inner_id =
            (self.by_inner_id).get_or_init(|| self.tids.iter().filter_map(inner_id).collect());
        let tid = *by_inner_id.get(&inner_tid)?;
        let seen = self.subject.seen.get(&tid);
        Some((tid, seen.map_or(0, |seen| seen.stack.thread_pointer)))
    }
}
