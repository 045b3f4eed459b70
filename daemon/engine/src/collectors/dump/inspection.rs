//! Reads what /proc and the job's memory say of each thread. Any such read can hang on a process that is
//! stuck in the kernel, so this runs on a thread that can be left behind, and reports as it goes.

use std::cell::OnceCell;
use std::collections::HashMap;
use std::sync::{Arc, mpsc};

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
}

impl Inspection {
    pub fn start(self: Arc<Self>) -> Reports {
        let (sender, reports) = mpsc::channel();
        let run = move || self.run(|index, report| _ = sender.send((index, report.clone())));
        if let Err(error) = std::thread::Builder::new().name("dump".into()).spawn(run) {
            tracing::warn!(%error, "cannot start the thread that makes a dump");
        }
        reports
    }

    fn run(&self, send: impl Fn(usize, &Report)) {
        let (mut clocks, mut reports) = (CpuClocks::new(), Vec::new());
        for (index, subject) in self.subjects.iter().enumerate() {
            let report = self.states(subject, &mut clocks);
            send(index, &report);
            reports.push((index, report, Ends::new()));
        }
        reports.retain_mut(|(index, report, ends)| {
            let subject = &self.subjects[*index];
            *ends = self.add_waits(subject, report);
            // It may have run a privileged program since the engine last heard of it.
            let is_allowed = self.caller.may_record_now(self.procfs, subject.info.pid);
            if is_allowed {
                send(*index, report);
            }
            is_allowed
        });
        if !self.is_thorough {
            return;
        }
        let members = FxHashSet::from_iter(self.subjects.iter().map(|one| one.info.pid));
        let mut peers = Peers::default();
        for (index, _, ends) in &reports {
            let pid = self.subjects[*index].info.pid;
            (ends.iter().flat_map(|one| &one.1)).for_each(|&end| peers.want(self.procfs, pid, end));
        }
        peers.search(self.procfs, &members);
        let children = self.procfs.children();
        let may_name = |pid| members.contains(&pid) || self.caller.may_record_now(self.procfs, pid);
        for (index, mut report, ends) in reports {
            let info = &self.subjects[index].info;
            for (thread, ends) in ends {
                let awaited = report.threads[thread].awaited.get_or_insert_default();
                match awaited.kind() {
                    Kind::FileLock => {
                        let holder = peers::file_lock_holder(self.procfs, info.pid);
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

    /// Nothing that this reads needs a lock that the process could hold.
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
            .and_then(|&tid| MemoryFile::open(procfs, tid).ok())
        else {
            return Ends::new();
        };
        let threads = InnerIds {
            procfs,
            subject,
            tids,
            by_inner_id: OnceCell::new(),
        };
        let mut all_ends = Ends::new();
        for (index, thread) in report.threads.iter_mut().enumerate() {
            let sleeper = Sleeper {
                task: &procfs.task(info.pid, thread.tid),
                memory: &memory,
                threads: &threads,
                asleep_ns: thread.asleep_ns,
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
        if let Some((layout, runtime)) = subject.python {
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
