//! Starts and stops sessions, and finds the running processes that belong in them.

use std::collections::{HashMap, HashSet};
use std::os::fd::{AsFd, FromRawFd, OwnedFd};

use nix::poll::{PollFd, PollFlags, poll};
use profd_ebpf::{Watch, monotonic_ns};
use tonic::Status;

use super::inbox::{Message, Start};
use super::state::State;
use crate::api::Caller;
use crate::process::{Process, Serial, procfs};
use crate::session::{Plan, Reason, Scope, Session, cgroup_directory};

const MOST_SESSIONS: usize = 128;
const MOST_SESSIONS_EACH: usize = 32;

/// A process that the caller may record, held so that its pid cannot pass to another unseen.
pub(super) struct Target {
    pid: u32,
    handle: OwnedFd,
}

impl Target {
    fn open(pid: u32, caller: &Caller) -> Result<Self, Status> {
        let gone = || {
            Status::not_found(format!(
                "there is no process {pid}; check the id with `profctl ps`"
            ))
        };
        let own_pid = caller
            .resolve(pid)?
            .and_then(procfs::Status::of)
            .ok_or_else(gone)?
            .pid;
        // SAFETY: this call takes two numbers and returns a new descriptor or -1.
        let fd =
            nix::errno::Errno::result(unsafe { libc::syscall(libc::SYS_pidfd_open, own_pid, 0) });
        // SAFETY: nothing else owns the new descriptor.
        let handle = unsafe { OwnedFd::from_raw_fd(fd.map_err(|_| gone())? as i32) };
        let (tid, status) = procfs::live_thread(own_pid).ok_or_else(gone)?;
        if !caller.may_record(tid, status.credentials) {
            tracing::warn!(
                uid = caller.uid,
                pid = own_pid,
                "refused to record another user's process"
            );
            return Err(Status::permission_denied(format!(
                "process {pid} belongs to another user, or is protected from tracing; record it as root"
            )));
        }
        Ok(Self {
            pid: own_pid,
            handle,
        })
    }

    fn has_exited(&self) -> bool {
        poll(
            &mut [PollFd::new(self.handle.as_fd(), PollFlags::POLLIN)],
            0_u8,
        ) != Ok(0)
    }
}

/// The processes that the request names, if the caller may make it.
pub(super) fn targets(plan: &Plan, caller: &Caller) -> Result<Vec<Target>, Status> {
    match &plan.scope {
        Scope::Pids(pids) => pids.iter().map(|&pid| Target::open(pid, caller)).collect(),
        Scope::Launch { pid, .. } => Ok(vec![Target::open(*pid, caller)?]),
        _ if !caller.is_privileged() => {
            tracing::warn!(
                uid = caller.uid,
                "refused to record a cgroup or the whole machine"
            );
            Err(Status::permission_denied(
                "--all and --cgroup are for root and the profd group",
            ))
        }
        Scope::Cgroup(name) if cgroup_directory(name).is_none() => Err(Status::not_found(format!(
            "there is no cgroup {}; give a directory under /sys/fs/cgroup",
            name.display()
        ))),
        Scope::Cgroup(_) | Scope::All => Ok(Vec::new()),
    }
}

pub(super) fn no_session(id: u64) -> Status {
    Status::not_found(format!("there is no session {id} of yours"))
}

impl State {
    pub fn admit(
        &mut self,
        id: u64,
        Start {
            plan,
            caller,
            client,
        }: Start,
    ) -> Result<(), Status> {
        let own = self
            .sessions
            .iter()
            .filter(|session| session.caller.uid == caller.uid)
            .count();
        // Root has a share of its own, so that no one can lock it out.
        if own >= MOST_SESSIONS_EACH || self.sessions.len() >= MOST_SESSIONS && caller.uid != 0 {
            let message =
                format!("too many sessions are running, {own} of them yours; try again later");
            return Err(Status::resource_exhausted(message));
        }
        let targets = targets(&plan, &caller)?;
        self.collector.check(&plan)?;
        let now_ns = monotonic_ns();
        tracing::info!(session = id, uid = caller.uid, "session started");
        self.sessions
            .push(Session::new(id, plan, caller, client, now_ns)?);
        let index = self.sessions.len() - 1;
        if let Some(why) = self.collector.why_no_ebpf() {
            self.sessions[index].do_without_ebpf(why);
        }

        self.sessions[index].open_counters(|event| self.collector.open_counter(event));

        let adopted = self.adopt_targets(index, &targets, now_ns);
        if adopted.is_err() {
            self.sessions.pop();
            self.prober.release(id);
            self.sync_all(now_ns);
            return adopted;
        }
        self.admit_cgroup_members(now_ns);
        self.admit_strays(now_ns);
        self.probe_launch_programs(index, &targets);
        self.apply_needs(now_ns);
        if !self.sessions[index].plan.is_launch() {
            self.sessions[index].start(monotonic_ns());
        }
        let mailbox = self.mailbox.clone();
        self.prober
            .when_idle(move || mailbox.send(Message::Ready(id)));
        Ok(())
    }

    fn adopt_targets(
        &mut self,
        index: usize,
        targets: &[Target],
        now_ns: u64,
    ) -> Result<(), Status> {
        for target in targets {
            let adopted = self.adopt(index, target.pid, None, true, now_ns);
            if adopted?.is_none() || target.has_exited() {
                return Err(Status::not_found(format!(
                    "process {} has just exited",
                    target.pid
                )));
            }
        }
        // A child forked during a search is found by the next, and later ones by the kernel.
        let mut count = 0;
        while self.sessions[index].plan.follows_children
            && count < self.sessions[index].pids().count()
        {
            count = self.sessions[index].pids().count();
            self.adopt_descendants(index, &procfs::children(), now_ns)?;
        }
        Ok(())
    }

    fn adopt_descendants(
        &mut self,
        index: usize,
        children: &HashMap<u32, Vec<u32>>,
        now_ns: u64,
    ) -> Result<(), Status> {
        let mut parents: Vec<u32> = self.sessions[index].pids().collect();
        let mut seen: HashSet<u32> = parents.iter().copied().collect();
        // Recording the shell that started it, an embedded engine would wake itself without end.
        seen.insert(std::process::id());
        while let Some(parent) = parents.pop() {
            let serial = self.processes.get(&parent).map(|parent| parent.serial);
            for &child in children.get(&parent).into_iter().flatten() {
                if seen.insert(child) && self.adopt(index, child, serial, false, now_ns)?.is_some()
                {
                    parents.push(child);
                }
            }
        }
        Ok(())
    }

    /// Adds a running process to a session. None if it has ended or may not be recorded.
    fn adopt(
        &mut self,
        index: usize,
        pid: u32,
        parent: Option<Serial>,
        is_root: bool,
        now_ns: u64,
    ) -> Result<Option<Serial>, Status> {
        if !self.processes.contains_key(&pid) {
            // Watch first, so that whatever happens after /proc is read comes as an event.
            let watch = Watch {
                children: true,
                ..Watch::default()
            };
            self.collector
                .watch(pid, watch)
                .map_err(|error| Status::resource_exhausted(error.to_string()))?;
            let Some(process) = Process::read(pid, &mut self.modules, monotonic_ns()) else {
                self.collector.unwatch(pid);
                return Ok(None);
            };
            self.processes.insert(pid, process);
            self.follow_python(pid);
        }
        let (session, process) = (&mut self.sessions[index], &self.processes[&pid]);
        let serial = process.serial;
        let is_allowed = procfs::live_thread(pid)
            .is_some_and(|(tid, status)| session.caller.may_record(tid, status.credentials));
        if is_allowed && !session.has(serial) {
            session.join(process, parent, is_root, now_ns);
            self.search_modules(pid);
        }
        self.sync(pid, now_ns);
        Ok(is_allowed.then_some(serial))
    }

    /// A static program has no loader in which to be held, so its probes go in beforehand.
    fn probe_launch_programs(&mut self, index: usize, targets: &[Target]) {
        let session = &mut self.sessions[index];
        let root = targets
            .first()
            .and_then(|target| self.processes.get(&target.pid)?.root.as_ref());
        if let (Scope::Launch { programs, .. }, Some(root)) = (&session.plan.scope, root) {
            let modules: Vec<_> = programs
                .iter()
                .filter_map(|path| self.modules.named(root, path))
                .collect();
            for search in modules.iter().filter_map(|module| session.search(module)) {
                self.prober.search(search);
            }
        }
    }

    pub fn admit_cgroup_members(&mut self, now_ns: u64) {
        for index in 0..self.sessions.len() {
            if let Scope::Cgroup(name) = &self.sessions[index].plan.scope {
                let pids =
                    cgroup_directory(name).map(|directory| procfs::cgroup_members(&directory));
                let pids: HashSet<u32> = pids.into_iter().flatten().collect();
                let absent = self.sessions[index]
                    .pids()
                    .filter(|pid| !pids.contains(pid));
                // One that is exiting has left the list too, but has events still to come.
                let moved: Vec<u32> = absent
                    .filter(|&pid| procfs::live_thread(pid).is_some())
                    .collect();
                for pid in moved {
                    if let Some(process) = self.processes.get(&pid) {
                        self.sessions[index].leave(process.serial, now_ns);
                        self.sync(pid, now_ns);
                    }
                }
                self.adopt_each(index, pids, now_ns);
            }
        }
    }

    /// Forks bring in nearly everything, but not a process that enters the namespace from outside.
    pub fn admit_strays(&mut self, now_ns: u64) {
        for index in 0..self.sessions.len() {
            if matches!(self.sessions[index].plan.scope, Scope::All) {
                self.adopt_each(index, procfs::pids(), now_ns);
            }
        }
    }

    fn adopt_each(&mut self, index: usize, pids: impl IntoIterator<Item = u32>, now_ns: u64) {
        for pid in pids {
            let is_in = match self.processes.get(&pid) {
                Some(process) => self.sessions[index].has(process.serial),
                // The event of its fork is on its way.
                None => self.collector.is_watched(pid) && self.forks_are_reliable(),
            };
            if !is_in && let Err(status) = self.adopt(index, pid, None, false, now_ns) {
                self.sessions[index].note("too_many_processes", || status.message().into());
            }
        }
    }

    fn forks_are_reliable(&self) -> bool {
        self.collector.losses().events == 0
    }

    pub fn stop(&mut self, id: u64, caller: &Caller, now_ns: u64) -> Result<(), Status> {
        let session = self.session(id).ok_or_else(|| no_session(id))?;
        if caller.uid != session.caller.uid && caller.uid != 0 {
            tracing::warn!(
                uid = caller.uid,
                session = id,
                "refused to stop another user's session"
            );
            return Err(no_session(id));
        }
        session.end(now_ns, Reason::Stopped);
        Ok(())
    }
}
