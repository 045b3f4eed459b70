//! Applies each of the source's events to its process, and then passes it on to the sessions.

use std::sync::Arc;

use itertools::Itertools;
use profd_capture::Counter;
use profd_ebpf::{Credentials, Event, EventKind, Mapping, Stack};
use profd_frameworks::command_line;
use profd_unwind::python::Code;
use rustc_hash::FxHashMap;

use super::event_loop::EventLoop;
use super::probing::Arrival;
use super::readers::Arrived;
use super::sampling::{period_for, watch_for};
use crate::collectors::{CallHit, OffCpu, Span, Tick};
use crate::processes::{LiveMemory, ProcessKey, autograd};
use crate::session::Hit;
use crate::sources::gpu::MarkerHit;
use crate::stacks::{self, RawStack};
use crate::steps::{ProbeId, Role};

impl EventLoop {
    /// Also applies the markers that injection libraries have reported, each in its place in time.
    pub fn dispatch_all(&mut self, events: Vec<Event>, now_ns: u64) {
        let markers = self.gpu_links.take_markers(&mut self.sessions, now_ns);
        let (mut events, mut markers) = (
            events.into_iter().peekable(),
            markers.into_iter().peekable(),
        );
        for end_ns in self.readers.begin_turn(now_ns) {
            let is_due = |time_ns| time_ns <= end_ns || end_ns == now_ns;
            let due = events.peeking_take_while(|event| is_due(event.time_ns));
            let arrived = self.readers.merge(&self.processes, due.collect(), end_ns);
            if self.readers.is_helped() {
                // A writer that fell behind the helpers would have to drop events.
                (self.sessions.iter()).for_each(|one| one.output.hurry());
            }
            self.dispatch_slice(
                arrived,
                markers.peeking_take_while(|(_, hit)| is_due(hit.time_ns)),
            );
        }
    }

    fn dispatch_slice(
        &mut self,
        events: Vec<Arrived>,
        markers: impl Iterator<Item = (ProcessKey, MarkerHit)>,
    ) {
        let mut events = events.into_iter().peekable();
        for (key, hit) in markers {
            let is_earlier = |(event, _): &Arrived| {
                event.time_ns < hit.time_ns || matches!(event.kind, EventKind::Code { .. })
            };
            while let Some(event) = events.next_if(is_earlier) {
                self.dispatch(event);
            }
            (self.sessions.iter_mut()).for_each(|session| session.gpu_marker(key, &hit));
        }
        events.for_each(|event| self.dispatch(event));
    }

    fn dispatch(&mut self, (event, unwound): Arrived) {
        let Event {
            time_ns,
            pid,
            tid,
            kind,
        } = event;
        // These are about the engine's own work, and do not move the sessions' clocks.
        match kind {
            EventKind::Code { id, address, code } => return self.code(pid, tid, id, address, code),
            EventKind::MapsLost => return self.processes.maps_are_stale = true,
            EventKind::Hold { parent } => {
                return self.probing.hold_began((pid, tid), parent, time_ns);
            }
            EventKind::HoldEnds => return self.hold_ended(pid, tid, time_ns),
            EventKind::Tick { .. } if self.probing.holds.has(tid, time_ns) => {
                return self.tick_in_hold(pid);
            }
            _ => {}
        }
        (self.sessions.iter_mut()).for_each(|session| session.advance(time_ns));
        self.read_rank_before(&kind, pid, time_ns);

        // The last events of a process that has been let go may still come.
        let Some(process) = self.processes.by_pid.get_mut(&pid) else {
            return;
        };
        let (sessions, codes, key) = (&mut self.sessions, &mut self.processes.codes, process.key);
        let unwinder = &mut self.readers.unwinder;
        // What came before /proc was read is in the table already.
        let is_news = time_ns > process.known_ns;
        match kind {
            EventKind::Tick {
                identity,
                cpu,
                weight_ns,
                stack,
            } => {
                let tick = Tick {
                    tid,
                    identity: &identity,
                    time_ns,
                    weight_ns,
                    cpu,
                    autograd: stack.autograd,
                };
                self.tick(pid, &tick, &stack, unwound);
            }
            EventKind::SwitchOut(mut switch) => {
                let unwind = |stack: Box<Stack>| {
                    let target = (&*process, &*codes.entry(pid).or_default());
                    unwound.unwrap_or_else(|| stacks::unwind(unwinder, target, tid, &stack).into())
                };
                let stack = switch.stack.take().map(unwind);
                self.seen_running(pid, tid, time_ns);
                self.off_cpu(pid).switch_out(tid, time_ns, switch, stack);
            }
            EventKind::Asleep(mut switch) => {
                if let Some(stack) = switch.stack.take() {
                    let target = (&*process, &*codes.entry(pid).or_default());
                    let stack = stacks::unwind(unwinder, target, tid, &stack);
                    self.off_cpu(pid).found_asleep(tid, switch, stack);
                }
            }
            EventKind::Wake { waker, throttled } => {
                if let Some(span) = self.off_cpu(pid).wake(tid, time_ns, waker, throttled) {
                    self.wait(pid, &span);
                }
            }
            EventKind::SwitchIn => {
                if let Some(span) = self.off_cpu(pid).switch_in(tid, time_ns) {
                    self.wait(pid, &span);
                }
            }
            EventKind::Probe {
                identity,
                id,
                label,
                callers,
            } => {
                let hit = Hit {
                    tid,
                    identity: &identity,
                    time_ns,
                    id: ProbeId(id),
                    label: &label,
                    callers,
                };
                (sessions.iter_mut()).for_each(|session| session.probe_hit(process, &hit));
            }
            EventKind::PythonCall(call) => {
                (sessions.iter_mut())
                    .for_each(|session| session.python_called(process, (tid, &call, time_ns)));
            }
            EventKind::PythonReturn { code, coroutine } => {
                for session in sessions {
                    session.python_returned((key, tid), (code, coroutine), time_ns);
                }
            }
            EventKind::NodeMade {
                identity,
                node,
                python,
            } => {
                for session in sessions {
                    session.node_made((key, tid, &identity), (node, time_ns), || {
                        stacks::python_only((process, codes.entry(pid).or_default()), Some(&python))
                    });
                }
            }
            EventKind::Call(call) => {
                let hit = CallHit {
                    process,
                    tid,
                    time_ns,
                    call: &call,
                };
                (sessions.iter_mut()).for_each(|session| session.call(&hit));
            }
            EventKind::Memory(event) => {
                let (target, mut unwound) = ((&*process, &*codes.entry(pid).or_default()), None);
                let stack = event.stack.as_deref();
                for session in sessions {
                    session.memory((key, time_ns), &event, || {
                        let unwind = || Arc::new(stacks::of_memory(unwinder, target, tid, stack));
                        Arc::clone(unwound.get_or_insert_with(unwind))
                    });
                }
            }
            EventKind::NewCaller { id, return_address } => {
                (self.probing).watch_caller(process, sessions, id, return_address)
            }
            EventKind::Counters(counts) => (sessions.iter_mut())
                .for_each(|session| session.counted(key, tid, time_ns, &counts)),
            EventKind::Fork {
                child,
                child_inner_pid,
                shares_memory,
            } => self.fork(pid, child, child_inner_pid, shares_memory, time_ns),
            EventKind::ExecBegins { name } if is_news => {
                self.gpu_links.remember(process, u64::MAX);
                process.begin_exec(name);
            }
            EventKind::Map(mapping) if is_news => self.map(pid, tid, &mapping, time_ns),
            EventKind::Rename { name } if is_news => {
                process.info.name = command_line::name_without_values(&name).into();
                (sessions.iter_mut()).for_each(|session| session.image_changed(process));
            }
            EventKind::Exec(credentials) => self.exec(pid, credentials, time_ns),
            // An older exit is that of an earlier process with the same pid.
            EventKind::Exit {
                last_thread: true,
                status,
                oom_kill,
            } if time_ns > process.found_ns => {
                if let Some(status) = status {
                    (sessions.iter_mut())
                        .for_each(|session| session.exited(key, (status, oom_kill), time_ns));
                }
                self.exit(pid, time_ns)
            }
            EventKind::Exit { .. } => {
                self.probing.prober.thread_ended(pid, tid, time_ns);
                (sessions.iter_mut())
                    .for_each(|session| session.thread_ended(process, tid, time_ns));
                self.off_cpu(pid).forget(tid);
            }
            _ => {}
        }
    }

    /// Takes a Python code object, or reads it if the kernel could not.
    fn code(&mut self, pid: u32, tid: u32, id: u64, address: u64, code: Option<Code>) {
        let code = code.or_else(|| {
            let (python, _) = self.processes.by_pid.get(&pid)?.python()?;
            let code = Code::read(&LiveMemory(tid), python.layout.as_ref()?, address);
            // After an exec, that was another program's memory, which the caller may not see.
            code.filter(|_| self.source.has_python(pid))
        });
        match code.map(|code| self.processes.shared_codes.share(code)) {
            Some(code) => (self.processes.codes.entry(pid).or_default()).insert(id, code),
            None => tracing::debug!(pid, address, "cannot read a Python code object"),
        }
    }

    /// Sessions share the work of unwinding, which is done only if one of them may keep the sample.
    fn tick(&mut self, pid: u32, tick: &Tick, stack: &Stack, mut unwound: Option<Arc<RawStack>>) {
        self.seen_running(pid, tick.tid, tick.time_ns);
        let process = &self.processes.by_pid[&pid];
        let target = (process, &*self.processes.codes.entry(pid).or_default());
        let unwinder = &mut self.readers.unwinder;
        for session in &mut self.sessions {
            session.sample(process.key, tick, || {
                let unwind = || Arc::new(stacks::unwind(unwinder, target, tick.tid, stack));
                Arc::clone(unwound.get_or_insert_with(unwind))
            });
        }
    }

    fn hold_ended(&mut self, pid: u32, tid: u32, time_ns: u64) {
        let start_ns = self.probing.holds.end(tid);
        if let Some((start_ns, process)) = start_ns.zip(self.processes.by_pid.get(&pid)) {
            for session in &mut self.sessions {
                session.hold_ended((process.key, tid), start_ns..time_ns);
            }
        }
    }

    fn tick_in_hold(&mut self, pid: u32) {
        let key = self.processes.by_pid.get(&pid).map(|process| process.key);
        for session in &mut self.sessions {
            if key.is_some_and(|key| session.members.records(key)) {
                session.output.count(Counter::SamplesInProbeHolds, 1);
            }
        }
    }

    fn seen_running(&mut self, pid: u32, tid: u32, time_ns: u64) {
        if self.off_cpu(pid).seen_running(tid) {
            let key = self.processes.by_pid[&pid].key;
            (self.sessions.iter_mut()).for_each(|session| session.wait_lost_end(key, time_ns));
        }
    }

    fn off_cpu(&mut self, pid: u32) -> &mut OffCpu {
        self.off_cpu.entry(pid).or_default()
    }

    fn wait(&mut self, pid: u32, span: &Span) {
        let by_pid = &self.processes.by_pid;
        let waker = (span.waker.as_ref()).and_then(|waker| Some(by_pid.get(&waker.pid)?.key));
        (self.sessions.iter_mut()).for_each(|session| session.wait(by_pid[&pid].key, span, waker));
    }

    /// Passes on the waits so far that began by `began_by_ns`, and have not ended.
    pub fn cut_open_waits(&mut self, now_ns: u64, began_by_ns: u64) {
        let open = (self.off_cpu.iter_mut())
            .map(|(&pid, waits)| (pid, waits.cut_open(now_ns, began_by_ns)));
        for (pid, spans) in Vec::from_iter(open) {
            spans.iter().for_each(|span| self.wait(pid, span));
        }
    }

    fn fork(&mut self, parent: u32, pid: u32, inner_pid: u32, shares_memory: bool, time_ns: u64) {
        // The search of /proc may have found it first. If not, its pid's last exit was lost.
        if (self.processes.by_pid.get(&pid)).is_some_and(|known| known.found_ns < time_ns) {
            self.exit(pid, time_ns);
        }
        let Some(parent_key) = self.processes.by_pid.get(&parent).map(|one| one.key) else {
            return;
        };
        self.processes.fork(parent, pid, inner_pid, time_ns);
        let child = &self.processes.by_pid[&pid];
        if let Some(watchpoints) = &self.probing.watchpoints {
            watchpoints.fork(parent_key, child.key, time_ns);
        }
        for session in &mut self.sessions {
            let members = &session.members;
            if session.plan.adopts_forks() && members.has(parent_key) && !members.has(child.key) {
                session.adopt_fork(child, parent_key, time_ns);
                session.watch_python_in(child, Some(parent_key), || self.source.has_python(pid));
            }
        }
        // The kernel copied the parent's settings, which may have changed before this was read.
        if child.python().is_some() && !self.source.has_python(pid) {
            self.follow_python(pid);
        }
        let child = &self.processes.by_pid[&pid];
        if !shares_memory {
            (self.probing).sweep_child((parent, parent_key), child, &self.sessions, time_ns);
        }
        self.probe_and_sync(pid, Arrival::Fork { shares_memory }, time_ns);
    }

    fn map(&mut self, pid: u32, tid: u32, mapping: &Mapping, time_ns: u64) {
        let Some(process) = self.processes.by_pid.get_mut(&pid) else {
            return;
        };
        if (process.image.space.module_at(mapping.addresses.start)).is_some() {
            self.gpu_links.remember(process, time_ns);
        }
        let module = process.map(&mut self.processes.modules, tid, mapping);
        // Whether the new program may be looked at is not known until its exec ends.
        if process.is_execing {
            return;
        }
        (self.sessions.iter_mut()).for_each(|session| session.image_changed(process));
        if let Some(module) = &module {
            (self.probing).search_module(process, &mut self.sessions, module, time_ns);
            let is_autograd =
                (process.image.autograd.as_ref()).is_some_and(|one| one.0.id == module.id);
            if module.python.is_some() || is_autograd {
                self.follow_python(pid);
            }
        }
        self.update_watch(pid, time_ns);
    }

    fn exec(&mut self, pid: u32, credentials: Credentials, time_ns: u64) {
        let before = self.processes.by_pid[&pid].key;
        self.gpu_links.retire(before, &mut self.sessions, time_ns);
        self.processes.exec(pid, credentials, time_ns);
        // No session has the new program yet, and each learns its rank when it joins.
        let reranked = self.processes.settle_ranks().into_iter();
        self.ranks_changed(reranked.filter(|&other| other != pid), time_ns);
        let Some(process) = self.processes.by_pid.get(&pid) else {
            return;
        };
        for session in &mut self.sessions {
            session.exec(before, process, credentials, time_ns);
        }
        self.follow_python(pid);
        self.probe_and_sync(pid, Arrival::Exec, time_ns);
    }

    /// The process has exited, or no session wants it any more.
    pub fn exit(&mut self, pid: u32, time_ns: u64) {
        let Some(process) = self.processes.remove(pid) else {
            return;
        };
        self.off_cpu.remove(&pid);
        self.gpu_links.remember(&process, u64::MAX);
        self.gpu_links
            .retire(process.key, &mut self.sessions, time_ns);
        (self.sessions.iter_mut()).for_each(|session| session.leave(process.key, time_ns));
        self.probing.prober.forget(None, pid);
        // Unless the pid is another's already, clear what was set for it after it had gone.
        if !self.source.is_watched(pid) {
            self.source.clear_python(pid);
        }
    }

    fn probe_and_sync(&mut self, pid: u32, arrival: Arrival, time_ns: u64) {
        (self.probing).search_modules(
            &self.processes.by_pid[&pid],
            &mut self.sessions,
            arrival,
            time_ns,
        );
        self.update_watch(pid, time_ns);
    }

    /// Watches a process as its sessions need, or lets it go if it is in none.
    pub fn update_watch(&mut self, pid: u32, now_ns: u64) {
        let Some(process) = self.processes.by_pid.get_mut(&pid) else {
            return;
        };
        let (key, sessions) = (process.key, &mut self.sessions);
        self.probing.remove_foreign(process, sessions);
        let Some(watch) = watch_for(key, sessions, self.probing.can_hold_starts) else {
            self.source.unwatch(pid);
            return self.exit(pid, now_ns);
        };
        process.period_ns = period_for(key, sessions);
        let before = process.watch.replace(watch);
        if before != Some(watch) {
            self.source.change_watch(pid, watch);
        }
        match (before.is_some_and(|before| before.waits), watch.waits) {
            (false, true) => _ = self.off_cpu.insert(pid, OffCpu::watched_from(now_ns)),
            (true, false) => _ = self.off_cpu.remove(&pid),
            _ => {}
        }
        if !(sessions.iter()).any(|session| session.members.has(key) && session.plan.collectors.gpu)
        {
            self.gpu_links.close(key);
        } else if process.image.is_injected {
            (self.gpu_links).open(&mut *self.source, process, sessions, now_ns);
        } else if process.image.has_cuda {
            self.gpu_links.attach(process, sessions);
        }
    }

    /// Has the kernel walk the process's Python frames, if it has a CPython that profd knows.
    pub fn follow_python(&mut self, pid: u32) {
        let process = &self.processes.by_pid[&pid];
        let mut places = || {
            autograd::places(process).unwrap_or_else(|autograd::NotYet| {
                self.processes.awaiting_autograd.insert(pid);
                Default::default()
            })
        };
        if let Some((python, runtime)) = process.python()
            && let Some(layout) = python.layout
            && let Err(error) = self.source.set_python(pid, runtime.start, layout, places())
        {
            for session in (self.sessions.iter_mut()).filter(|one| one.members.has(process.key)) {
                (session.output).note("too_many_processes", || error.to_string());
            }
        }
    }

    /// A process must have its rank by its first step.
    fn read_rank_before(&mut self, event: &EventKind, pid: u32, time_ns: u64) {
        let is_label = match event {
            EventKind::Probe { id, .. } => {
                matches!(ProbeId(*id).role(), Role::LabelEnter | Role::LabelExit)
            }
            EventKind::PythonCall(_) => false,
            _ => return,
        };
        if let Some(process) = self.processes.by_pid.get(&pid) {
            self.processes.ranks.marker_fired(process, is_label);
            self.settle_ranks(time_ns);
        }
    }

    pub fn settle_ranks(&mut self, now_ns: u64) {
        let changed = self.processes.settle_ranks();
        self.ranks_changed(changed, now_ns);
    }

    /// With `--ranks`, a new rank can start or end the recording of a process.
    pub fn ranks_changed(&mut self, pids: impl IntoIterator<Item = u32>, now_ns: u64) {
        for pid in pids {
            if let Some(process) = (self.processes.by_pid.get(&pid)).filter(|one| !one.is_execing) {
                (self.sessions.iter_mut()).for_each(|session| session.rank_changed(process));
                self.probe_and_sync(pid, Arrival::Found, now_ns);
            }
        }
    }

    pub fn read_what_events_missed(&mut self, now_ns: u64) {
        self.read_sleepers(now_ns);
        for pid in self.processes.take_outdated_pythons() {
            if self.source.has_python(pid) {
                self.follow_python(pid);
            }
        }
        if std::mem::take(&mut self.processes.maps_are_stale) {
            for pid in self.processes.pids() {
                self.read_mappings(pid, now_ns);
            }
        }
    }

    /// Reads from outside the stacks that no context switch has supplied.
    pub fn read_sleepers(&mut self, now_ns: u64) {
        let wanted: FxHashMap<_, _> = (self.off_cpu.iter_mut())
            .filter_map(|(&pid, waits)| Some((pid, waits.take_wanted_snapshots(now_ns)?)))
            .collect();
        if wanted.is_empty() {
            return;
        }
        let mut sleepers = FxHashMap::<u32, stacks::Sleepers>::default();
        let listed = self.source.list_sleepers(&mut |event| {
            let is_wanted =
                (wanted.get(&event.pid)).is_some_and(|wanted| wanted.includes(event.tid));
            if is_wanted
                && let EventKind::Asleep(switch) = &mut event.kind
                && let Some(stack) = &mut switch.stack
            {
                let codes = self.processes.codes.entry(event.pid).or_default();
                let known = (codes, sleepers.entry(event.pid).or_default());
                stacks::read_sleeping(&self.processes.by_pid[&event.pid], known, event.tid, stack);
            }
            is_wanted
        });
        if let Err(error) = listed {
            for session in &mut self.sessions {
                session.output.note("sleepers_not_listed", || {
                    format!("{error}; threads that never woke are missing")
                });
            }
        }
    }

    pub fn read_mappings(&mut self, pid: u32, now_ns: u64) {
        let Some(process) = (self.processes.by_pid.get_mut(&pid)).filter(|one| !one.is_execing)
        else {
            return;
        };
        process.read_mappings(&mut self.processes.modules, self.source.now_ns());
        (self.sessions.iter_mut()).for_each(|session| session.image_changed(process));
        self.follow_python(pid);
        self.probe_and_sync(pid, Arrival::Found, now_ns);
    }
}
