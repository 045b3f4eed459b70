//! The engine's loop while there are sessions: it takes requests, and does the periodic work.
//!
//! `dispatch.rs` has the other half, which handles the source's events.

use std::collections::HashSet;

use nix::poll::{PollFd, PollFlags, poll};
use profd_ebpf::{MOST_HELD_NS, StackRings};
use rustc_hash::FxHashMap;

use super::admission::{check_is_new_job, check_source, prepare_source};
use super::discovery::{Discovery, Found};
use super::gpu_links::GpuLinks;
use super::inbox::{Control, Inbox, Mailbox, Message, Start};
use super::pace::{self, Pace};
use super::probe_quota;
use super::probing::{Arrival, Probing};
use super::readers::Readers;
use super::sampling::Sampling;
use crate::collectors::OffCpu;
use crate::plan::Scope;
use crate::probes::Report;
use crate::processes::{GroupFinder, ProcessTable, Procfs, procfs};
use crate::session::{Reason, Session};
use crate::sources::Source;
use crate::{Error, SECOND, access, metrics};

pub(super) struct EventLoop {
    pub source: Box<dyn Source>,
    pub readers: Readers,
    pub processes: ProcessTable,
    /// By pid.
    pub off_cpu: FxHashMap<u32, OffCpu>,
    pub gpu_links: GpuLinks,
    pub probing: Probing,
    pub sessions: Vec<Session>,
    pub is_shutting_down: bool,
    sampling: Sampling,
    pace: Pace,
    /// Whether a session's first searches have left freed memory in the heaps since the last upkeep.
    has_new_session: bool,
}

pub(super) fn has_ended(session: u64) -> Error {
    Error::Precondition(format!("session {session} has ended"))
}

impl EventLoop {
    pub fn new(
        (source, rings): (Box<dyn Source>, Option<StackRings>),
        procfs: Procfs,
        mailbox: Mailbox,
    ) -> std::io::Result<Self> {
        Ok(Self {
            readers: Readers::new(rings),
            processes: ProcessTable::new(procfs),
            off_cpu: FxHashMap::default(),
            gpu_links: GpuLinks::new(mailbox.clone()),
            probing: Probing::start(&*source, mailbox)?,
            source,
            sessions: Vec::new(),
            is_shutting_down: false,
            sampling: Sampling::default(),
            pace: Pace::new(),
            has_new_session: false,
        })
    }

    /// Waits for events or messages, or until periodic work may be due.
    pub fn sleep(&self, inbox: &Inbox) {
        if !self.source.has_pending() {
            // These would wake the engine at each fork and mapping on the machine.
            let urgent = (!pace::is_unhurried(&self.sessions)).then(|| self.source.descriptors());
            let all = urgent
                .into_iter()
                .flatten()
                .chain(self.readers.descriptor());
            let all = all.chain([inbox.bell()]);
            let mut all = Vec::from_iter(all.map(|fd| PollFd::new(fd, PollFlags::POLLIN)));
            // An interrupted wait is as good as a finished one.
            let _ = poll(&mut all, pace::poll_ms(&self.sessions));
        }
    }

    /// Handles all events and messages that have come, and then the work that is due.
    pub fn turn(&mut self, inbox: &Inbox) {
        // Taken first, so that the boundaries around a GPU record are known when it is handled.
        let messages = inbox.take_all();
        let (events, now_ns) = self.source.drain();
        self.dispatch_all(events, now_ns);
        for session in &mut self.sessions {
            session.look_at_coroutines(|pid| self.processes.by_pid.get(&pid), now_ns);
            session.after_events(&self.processes, now_ns);
        }
        for message in messages {
            self.handle(message, now_ns);
        }
        self.grant_wishes(now_ns);
        self.do_periodic_work(now_ns);
        self.apply_needs(now_ns);
        self.finish_sessions(now_ns);
        (self.sessions.iter_mut()).for_each(|session| session.output.send_batch());
    }

    fn handle(&mut self, message: Message, now_ns: u64) {
        match message {
            Message::Start(start, reply) => drop(reply.send(self.admit(*start))),
            Message::Control(id, control, reply) => {
                drop(reply.send(self.control(id, control, now_ns)))
            }
            Message::Ping(reply) => drop(reply.send(Ok(()))),
            Message::ShutDown => {
                self.is_shutting_down = true;
                self.fail_all(now_ns, "the daemon was stopped during the recording");
            }
            Message::Prober(Report::ProbeGap(gap)) => {
                self.read_time_held();
                if let Some(session) = self.session(gap.session) {
                    session.probe_gap(gap, now_ns);
                }
            }
            Message::Prober(Report::MarkerFound(found)) => {
                if let Some(session) = self.session(found.session) {
                    session.marker_found(found, now_ns);
                }
            }
            Message::FirstProbesPlaced(id) => self.first_probes_placed(id, now_ns),
            Message::GuardedProbesPlaced(id) => {
                (self.session(id).into_iter()).for_each(Session::got_guarded_probes)
            }
            Message::Release { pid, time_ns } => self.source.release_holds(pid, time_ns),
            Message::AllReported(id) => {
                (self.session(id).into_iter()).for_each(Session::got_last_reports)
            }
            Message::Gpu(key, event) => {
                let process = |pid| self.processes.by_pid.get(&pid);
                (self.gpu_links).deliver(key, event, process, &mut self.sessions, now_ns);
            }
        }
    }

    fn session(&mut self, id: u64) -> Option<&mut Session> {
        self.sessions.iter_mut().find(|session| session.id == id)
    }

    /// Starts a session. All that can fail comes before the session exists.
    pub fn admit(&mut self, start: Start) -> Result<(), Error> {
        if self.is_shutting_down {
            return Err(Error::Unavailable("the daemon is shutting down".into()));
        }
        let Start {
            id,
            plan,
            caller,
            sink,
        } = start;
        let procfs = self.processes.procfs;
        let targets = access::targets(procfs, &plan.scope, &caller)?;
        check_is_new_job(&plan, &self.processes, &self.sessions)?;
        let finder = match &plan.scope {
            Scope::Group(group) => Some(GroupFinder::new(procfs, group).map_err(Error::NotFound)?),
            _ => None,
        };
        check_source(&*self.source, procfs, &plan)?;
        if let Some(hits_a_second) = plan.bystander_hits {
            probe_quota::check_quota(&caller.tenant, hits_a_second, self.source.now_ns())?;
        }
        prepare_source(&mut *self.source, &plan)?;
        let now_ns = self.source.now_ns();
        let mut discovery = Discovery {
            source: &mut *self.source,
            processes: &mut self.processes,
            caller: &caller,
            skips_caller: false,
            follows_children: plan.follows_children,
            members: HashSet::new(),
            found: Found::default(),
        };
        let (result, found) = (discovery.targets(&targets), discovery.found);
        let session = result.and_then(|()| {
            Ok(Session::new(
                (id, plan, caller),
                finder,
                sink,
                &mut *self.source,
                now_ns,
            )?)
        });
        // No session wants the processes that were read, so this lets them go.
        let session = session.inspect_err(|_| self.update_all_watches(now_ns))?;

        self.probing.open(&mut *self.source, &session);
        let index = self.sessions.len();
        self.sessions.push(session);
        self.add_members(index, found, now_ns);
        self.follow_cgroups(now_ns);
        self.search_for_members(now_ns);
        self.probe_launch_programs(index, targets.first().map(|target| target.pid));
        let awaits_probes = self.sessions[index].await_probes_if_counting();
        self.apply_needs(now_ns);
        let session = &mut self.sessions[index];
        if !session.plan.awaits_exec() && !awaits_probes {
            session.start_when_due(self.source.now_ns());
        }
        tracing::info!(session = id, "session started");
        metrics::SESSIONS_STARTED.add(1);
        self.review_markers(now_ns);
        self.probing.when_idle(id, Message::FirstProbesPlaced(id));
        Ok(())
    }

    /// The probes of the processes that a session began with are in place.
    fn first_probes_placed(&mut self, id: u64, now_ns: u64) {
        let Some(index) = self.sessions.iter().position(|session| session.id == id) else {
            return;
        };
        let session = &self.sessions[index];
        if let Some(since_ns) = session.plan.held_since_ns {
            let held_ns = self.source.now_ns().saturating_sub(since_ns);
            (self.source).set_time_held(session.account(), held_ns.min(MOST_HELD_NS));
            self.read_time_held();
        }
        let was_waiting = self.sessions[index].stop_awaiting_probes();
        self.apply_needs(now_ns);
        if was_waiting {
            self.sessions[index].start_when_due(self.source.now_ns());
        }
        self.sessions[index].ready();
        self.has_new_session = true;
    }

    fn probe_launch_programs(&mut self, index: usize, pid: Option<u32>) {
        let session = &mut self.sessions[index];
        if let Scope::Launch { programs, .. } = &session.plan.scope
            && let Some(process) = pid.and_then(|pid| self.processes.by_pid.get(&pid))
            && let Some(root) = &process.root
        {
            let opened = programs.iter().filter_map(|path| {
                let module = self.processes.modules.named(root, path);
                module
                    .inspect_err(|why| tracing::debug!(?path, ?why, "cannot probe a program ahead"))
                    .ok()
            });
            session.set_launch_programs(opened.collect());
            self.probing.probe_ahead(process, session);
        }
    }

    fn control(&mut self, id: u64, control: Control, now_ns: u64) -> Result<(), Error> {
        let session = self.session(id).filter(|session| !session.has_ended());
        let session = session.ok_or_else(|| has_ended(id))?;
        match control {
            Control::Stop => session.end(now_ns, Reason::Stopped),
            Control::Retire => {
                session.output.note("daemon_stopped", || {
                    "the session ended early, because the daemon was stopped".into()
                });
                session.end(now_ns, Reason::Stopped);
            }
            Control::Pause => session.pause(now_ns),
            Control::Resume if session.prepare_to_resume() => {
                self.apply_needs(now_ns);
                let resumed_ns = self.source.now_ns();
                (self.session(id).ok_or_else(|| has_ended(id))?).resume_at(resumed_ns);
            }
            Control::Resume => {}
            Control::Flush => session.output.flush(),
        }
        Ok(())
    }

    fn grant_wishes(&mut self, now_ns: u64) {
        for index in 0..self.sessions.len() {
            if self.sessions[index].take_wish(now_ns) {
                self.write_dumps(now_ns);
                self.cut_open_waits(now_ns, now_ns);
                self.sessions[index].output.flush();
            }
        }
    }

    fn fail_all(&mut self, now_ns: u64, message: &str) {
        for session in &mut self.sessions {
            session.end(now_ns, Reason::Error(message.into()));
        }
    }

    /// Has `search` look for more members of a running session, and adds them.
    fn discover(
        &mut self,
        index: usize,
        now_ns: u64,
        search: impl FnOnce(&mut Discovery, Option<&mut GroupFinder>) -> Result<(), Error>,
    ) {
        let session = &mut self.sessions[index];
        let mut discovery = Discovery {
            source: &mut *self.source,
            processes: &mut self.processes,
            caller: &session.caller,
            skips_caller: session.finder.is_some(),
            follows_children: session.plan.follows_children,
            members: session.members.pids().collect(),
            found: Found::default(),
        };
        if let Err(error) = search(&mut discovery, session.finder.as_mut()) {
            (session.output).note("too_many_processes", || error.to_string());
        }
        let found = discovery.found;
        self.add_members(index, found, now_ns);
    }

    fn add_members(&mut self, index: usize, found: Found, now_ns: u64) {
        // First, as a process's rank decides whether it is recorded.
        let reranked = self.processes.settle_ranks();
        for new in &found.members {
            let process = &self.processes.by_pid[&new.pid];
            self.sessions[index].join(process, new.parent, new.is_root, now_ns);
            (self.probing).search_modules(process, &mut self.sessions, Arrival::Found, now_ns);
        }
        found.read.iter().for_each(|&pid| self.follow_python(pid));
        let others = reranked.into_iter().filter(|pid| !found.read.contains(pid));
        self.ranks_changed(others, now_ns);
        let members = found.members.iter().map(|new| new.pid);
        members
            .chain(found.read)
            .for_each(|pid| self.update_watch(pid, now_ns));
    }

    /// No event tells when a process moves into a cgroup, or out of it.
    fn follow_cgroups(&mut self, now_ns: u64) {
        for index in 0..self.sessions.len() {
            let Scope::Cgroup(name) = &self.sessions[index].plan.scope else {
                continue;
            };
            let listed = procfs::cgroup_directory(name).map(|at| procfs::cgroup_members(&at));
            let pids: HashSet<u32> = listed.into_iter().flatten().collect();
            // One that is exiting has left the list too, but has events still to come.
            let has_moved = |pid: &u32| {
                !pids.contains(pid) && self.processes.procfs.live_thread(*pid).is_some()
            };
            for pid in Vec::from_iter(self.sessions[index].members.pids().filter(has_moved)) {
                if let Some(process) = self.processes.by_pid.get(&pid) {
                    self.sessions[index].leave(process.key, now_ns);
                    self.update_watch(pid, now_ns);
                }
            }
            self.discover(index, now_ns, |discovery, _| discovery.each(pids));
        }
    }

    /// Forks bring in nearly everything, but not a process that enters from outside.
    fn search_for_members(&mut self, now_ns: u64) {
        let procfs = self.processes.procfs;
        for index in 0..self.sessions.len() {
            if matches!(
                self.sessions[index].plan.scope,
                Scope::All | Scope::Group(_)
            ) {
                self.discover(index, now_ns, |discovery, finder| match finder {
                    Some(finder) => discovery.group(finder),
                    None => discovery.each(procfs.pids()),
                });
            }
        }
    }

    fn do_periodic_work(&mut self, now_ns: u64) {
        for session in &mut self.sessions {
            if session.wants_last_reports(now_ns) {
                (self.probing).when_idle(session.id, Message::AllReported(session.id));
            }
        }
        let due = self.pace.due(&self.sessions, now_ns);
        if due.checks || self.sessions.iter().any(Session::is_over) {
            self.report_losses(now_ns);
            self.read_what_events_missed(now_ns);
            (self.processes.ranks).review(&self.processes.by_pid, now_ns);
            self.settle_ranks(now_ns);
            self.review_markers(now_ns);
            self.follow_cgroups(now_ns);
            (self.probing).enforce_quotas(&mut *self.source, &mut self.sessions, now_ns);
            self.read_time_held();
        }
        if due.search {
            self.search_for_members(now_ns);
        }
        if due.upkeep {
            if std::mem::take(&mut self.has_new_session) {
                crate::release_memory();
            }
            self.sessions.iter().for_each(|one| one.output.relax());
            // So that a hung job's capture shows its waits even if the profiler is killed.
            self.cut_open_waits(now_ns, now_ns.saturating_sub(SECOND / 2));
            for pid in self.processes.forget_stale() {
                self.read_mappings(pid, now_ns);
            }
            if let Err(error) = self.source.refresh_cpus() {
                self.fail_all(now_ns, &error.to_string());
            }
        }
    }

    /// Does what the sessions' markers need that no event prompts.
    fn review_markers(&mut self, now_ns: u64) {
        for session in &mut self.sessions {
            if session.review_markers(self.probing.watchpoints.as_ref(), now_ns) {
                for (&pid, process) in &self.processes.by_pid {
                    session.watch_python_in(process, None, || self.source.has_python(pid));
                }
            }
            session.heed_markers(now_ns);
        }
    }

    fn read_time_held(&mut self) {
        for session in &mut self.sessions {
            session.was_held(self.source.time_held_ns(session.account()));
        }
    }

    fn report_losses(&mut self, now_ns: u64) {
        let (new, has_new_rate) = self.sampling.take_losses(&*self.source, now_ns);
        (self.sessions.iter_mut()).for_each(|session| session.lost_in_kernel(new));
        if has_new_rate {
            self.update_all_watches(now_ns);
        }
        if new.events > 0 {
            // An exit ends the watch in the kernel, even if its event is lost.
            let mut exited = self.processes.pids();
            exited.retain(|&pid| !self.source.is_watched(pid));
            exited.into_iter().for_each(|pid| self.exit(pid, now_ns));
        }
    }

    /// Starts and stops collection as each session's schedule asks.
    fn apply_needs(&mut self, now_ns: u64) {
        // First, as a session that has ended is about to lose sight of its waits.
        self.write_dumps(now_ns);
        let (mut has_changed, mut newly_sampled) = (false, Vec::new());
        for (index, session) in self.sessions.iter_mut().enumerate() {
            self.gpu_links.settle_for(session);
            let (before, needs) = (session.update_needs(now_ns), session.needs);
            has_changed |= needs != before;
            if before.probes != needs.probes {
                self.source.set_probing(session.account(), needs.probes);
            }
            newly_sampled.extend((needs.stacks && !before.stacks).then_some(index));
        }
        if has_changed {
            self.cut_open_waits(now_ns, now_ns);
            self.update_all_watches(now_ns);
        }
        for index in newly_sampled {
            self.sessions[index].sampling_started(self.source.now_ns());
        }
        self.gpu_links.update_tracing(&mut self.sessions);
        self.gpu_links.let_proceed();
    }

    fn write_dumps(&mut self, now_ns: u64) {
        for index in 0..self.sessions.len() {
            if self.sessions[index].is_dump_due(now_ns) {
                self.cut_open_waits(now_ns, now_ns);
                self.sessions[index].write_dump(&self.processes, now_ns);
            }
        }
    }

    fn update_all_watches(&mut self, now_ns: u64) {
        for pid in self.processes.pids() {
            self.update_watch(pid, now_ns);
        }
        self.gpu_links.update_tracing(&mut self.sessions);
        if let Err(error) = self.sampling.apply(&mut *self.source, &self.sessions) {
            self.fail_all(now_ns, &error.to_string());
        }
        self.read_sleepers(now_ns);
    }

    fn finish_sessions(&mut self, now_ns: u64) {
        if self.sessions.iter().any(Session::is_over) {
            self.report_losses(now_ns);
            self.cut_open_waits(now_ns, now_ns);
            for session in self.sessions.extract_if(.., |session| session.is_over()) {
                self.probing.prober.release(session.id);
                session.finish();
            }
            self.update_all_watches(now_ns);
        }
    }
}
