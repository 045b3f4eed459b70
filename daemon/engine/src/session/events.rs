//! What a session does with each event of a process: it picks the part that the event is for.

use std::collections::HashSet;
use std::ops::Range;
use std::process::ExitStatus;
use std::sync::Arc;

use profd_capture::Counter;
use profd_capture::model::BatchPhase;
use profd_ebpf::{Counts, Credentials, Identity, Losses, MemoryEvent, OomKill, PythonCall};
use profd_symbols::Module;

use super::markers::Fired;
use super::serving::Candidate;
use super::steps::MarkerCount;
use super::{Hit, Reason, Session};
use crate::collectors::{Batches, CallHit, Span, Tick};
use crate::members::{Member, Members};
use crate::plan::Scope;
use crate::probes::calls::Tracer;
use crate::probes::{MarkerFound, Need, ProbeGap, Search, Usage};
use crate::processes::objects::note_optimizer;
use crate::processes::{Process, ProcessKey};
use crate::sink::Update;
use crate::sources::gpu::{GpuOptions, LinkEvent, MarkerHit};
use crate::stacks::RawStack;
use crate::steps::{Marker, Role, frameworks};

// Processes join and leave.
impl Session {
    /// `parent` is the member from which it descends. `is_root` if the user named it.
    pub fn join(
        &mut self,
        process: &Process,
        parent: Option<ProcessKey>,
        is_root: bool,
        time_ns: u64,
    ) {
        let parent = parent.and_then(|parent| self.members.by_key.get(&parent));
        let ancestors = parent.map(|parent| parent.lineage.ids.clone());
        self.add(process, &ancestors.unwrap_or_default(), is_root, time_ns);
    }

    pub fn adopt_fork(&mut self, child: &Process, parent: ProcessKey, time_ns: u64) {
        self.join(child, Some(parent), false, time_ns);
        if self.members.records(child.key) {
            self.collectors.memory.forked(parent, child.key, time_ns);
        }
    }

    fn add(&mut self, process: &Process, ancestors: &[u32], is_root: bool, time_ns: u64) {
        if self.has_ended() {
            return;
        }
        let (id, info) = (self.output.new_id(), &process.info);
        let mut member = Member::new(id, process.procfs, info, ancestors, time_ns);
        (member.is_root, member.is_recorded) = (is_root, self.wants(process));
        self.members.has_recorded_any |= member.is_recorded;
        member.update(process, &mut self.output);
        if is_root && member.is_recorded {
            member.declare(&mut self.output);
            let (pid, name) = (info.pid, info.name.clone());
            self.output.update(Update::Target { pid, name });
        }
        self.members.by_key.insert(process.key, member);
        self.image_changed(process);
    }

    /// Whether a member is to be recorded, and not only followed.
    fn wants(&self, process: &Process) -> bool {
        let (ranks, info) = (&self.plan.ranks, &process.info);
        if !ranks.is_empty() && !info.rank.is_some_and(|rank| ranks.contains(&rank)) {
            tracing::debug!(
                session = self.id,
                info.pid,
                info.rank,
                "passed over a process, as --ranks leaves it out"
            );
            return false;
        }
        self.steps.assigner().is_some() || !self.plan.awaits_exec()
    }

    pub fn rank_changed(&mut self, process: &Process) {
        let is_wanted = self.members.has(process.key) && self.wants(process);
        if let Some(member) = self.members.by_key.get_mut(&process.key) {
            member.update(process, &mut self.output);
            if !self.plan.ranks.is_empty() {
                member.is_recorded = is_wanted;
                self.members.has_recorded_any |= is_wanted;
            }
        }
    }

    /// A member whose key was `before` now runs another program.
    pub fn exec(
        &mut self,
        before: ProcessKey,
        process: &Process,
        credentials: Credentials,
        time_ns: u64,
    ) {
        let Some(old) = self.members.by_key.get(&before) else {
            return;
        };
        let (ids, is_root, pid) = (old.lineage.ids.clone(), old.is_root, process.info.pid);
        if self.plan.is_launch() {
            self.steps.start(time_ns);
        }
        if self.caller.may_record(process.procfs, pid, credentials) {
            self.add(process, &ids[1..], is_root, time_ns);
        } else {
            tracing::info!(
                session = self.id,
                pid,
                "dropped a process that gained privileges"
            );
            self.output.note("privileged_exec", || {
                format!("process {pid} is left out from its exec of a privileged program; record it as root")
            });
        }
        let Some((old, count)) = self.end_program(before, time_ns) else {
            return;
        };
        match self.members.by_key.get_mut(&process.key) {
            Some(new) if count.firings > 0 => {
                new.continue_from(&old);
                self.steps.continue_count(process.key, count);
                self.collectors.gpu.program_ended(before, old);
                self.steps_moved(time_ns);
            }
            _ => self.end_process(before, (old, count), time_ns),
        }
    }

    /// Call this before the member leaves.
    pub fn exited(
        &mut self,
        key: ProcessKey,
        (status, oom_kill): (ExitStatus, Option<OomKill>),
        time_ns: u64,
    ) {
        if let Some(kill) = oom_kill.filter(|_| !self.has_ended()) {
            (self.collectors.memory).killed(context!(self), key, kill, time_ns);
        }
        if let Some(member) = self.members.by_key.get(&key).filter(|_| !self.has_ended()) {
            member.write_exit(&mut self.output, status, time_ns);
        }
    }

    pub fn leave(&mut self, key: ProcessKey, time_ns: u64) {
        if let Some(ended) = self.end_program(key, time_ns) {
            self.end_process(key, ended, time_ns);
        }
    }

    /// Takes a member out of each part. None if it is no member.
    fn end_program(&mut self, key: ProcessKey, time_ns: u64) -> Option<(Member, MarkerCount)> {
        if !self.members.has(key) {
            return None;
        }
        self.collectors.program_ended(context!(self), key, time_ns);
        (self.steps).stop_firing(&self.members, &mut self.output, &[key], time_ns);
        self.markers.program_ended(key);
        self.serving.program_ended(key);
        Some((
            self.members.by_key.remove(&key)?,
            self.steps.take_count(key),
        ))
    }

    fn end_process(
        &mut self,
        key: ProcessKey,
        (member, count): (Member, MarkerCount),
        time_ns: u64,
    ) {
        self.steps.leave(member.lineage.clone(), &count, time_ns);
        let was_last_root =
            member.is_root && !self.members.by_key.values().any(|other| other.is_root);
        self.collectors.gpu.program_ended(key, member);
        self.steps_moved(time_ns);
        if was_last_root {
            self.end(time_ns, Reason::TargetExited);
        }
    }

    pub fn thread_ended(&mut self, process: &Process, tid: u32, time_ns: u64) {
        (self.collectors).thread_ended(context!(self), process.key, tid, time_ns);
        self.markers.thread_ended(process.key, tid);
        if let Some(member) = self.members.by_key.get_mut(&process.key) {
            member.thread_ended(tid, process.image.is_injected);
        }
    }

    /// Tells the user what a member's mappings show to be out of profd's reach.
    pub fn image_changed(&mut self, process: &Process) {
        let Some(member) = self.members.by_key.get_mut(&process.key) else {
            return;
        };
        member.update(process, &mut self.output);
        if !member.is_recorded {
            return;
        }
        if let Some((python, _)) = process.python()
            && python.layout.is_none()
        {
            self.output.note("python_unknown", || {
                format!(
                    "{} runs CPython {}, whose frames profd cannot read (it knows 3.8 to 3.15), so its stacks are native only",
                    member.title(),
                    python.version()
                )
            });
        }
        if let Some((path, why)) = &process.image.unopened {
            self.output.note("file_unreadable", || {
                let (cause, cure) = why.explain();
                format!("{path} could not be read, as {cause}; stacks through it lack names and frames, Python's too if it is the interpreter. {cure}")
            });
        }
        self.collectors.gpu.image_changed(process, member);
        self.collectors.gauges.image_changed(process);
        self.collectors.compiles.image_changed(process);
        self.collectors.memory.leaks.image_changed(process.key);
    }
}

// The kernel's measurements go to the collectors.
impl Session {
    /// `unwind` is called only if the sample may be kept.
    pub fn sample(
        &mut self,
        key: ProcessKey,
        tick: &Tick,
        mut unwind: impl FnMut() -> Arc<RawStack>,
    ) {
        if self.needs.stacks && self.collectors.requests.follows(key, tick.tid) {
            let (stack, times) = (unwind(), (tick.time_ns, tick.time_ns));
            (self.collectors.requests).seen(
                context!(self),
                (key, tick.tid),
                (&stack, false),
                times,
            );
        }
        if self.needs.waits && self.members.records(key) {
            self.collectors
                .dumps
                .sample(key, tick, self.plan.period_ns(), &mut unwind);
        }
        (self.collectors.nodes).sample(context!(self), key, tick);
        (self.collectors.cpu).sample(context!(self), key, tick, unwind);
    }

    pub fn node_made(
        &mut self,
        who: (ProcessKey, u32, &Identity),
        node: (u64, u64),
        stack: impl FnOnce() -> RawStack,
    ) {
        (self.collectors.nodes).made(context!(self), who, node, stack);
    }

    pub fn wait(&mut self, key: ProcessKey, span: &Span, waker: Option<ProcessKey>) {
        if self.plan.collectors.waits {
            self.collectors.waits.wait(context!(self), key, span, waker);
        }
        if self.needs.waits && self.members.records(key) {
            self.collectors.dumps.wait(key, span);
        }
        let (stack, times) = (
            (&*span.stack, span.is_estimate),
            (span.start_ns, span.end_ns),
        );
        (self.collectors.requests).seen(context!(self), (key, span.tid), stack, times);
        self.serving.waited(key, span);
    }

    /// A thread is running at `time_ns`, although the kernel has not reported the end of its wait.
    pub fn wait_lost_end(&mut self, key: ProcessKey, time_ns: u64) {
        let context = context!(self);
        if context.plan.collectors.waits && context.assign(key, time_ns).is_some() {
            context.output.count(Counter::WaitsWithoutEnd, 1);
        }
    }

    pub fn call(&mut self, hit: &CallHit) {
        if !self.has_ended() {
            self.collectors.call(context!(self), hit);
        }
        if let Some(function) = self.collectors.calls.arrival.take() {
            let arrival = self.serving.arrival(&function, hit.tid, hit.time_ns, false);
            self.server_fired(hit.process.key, arrival);
        }
    }

    pub fn hold_ended(&mut self, thread: (ProcessKey, u32), held: Range<u64>) {
        self.collectors.calls.hold_ended(thread, held);
    }

    /// `stack` is called only if it may be kept.
    pub fn memory(
        &mut self,
        at: (ProcessKey, u64),
        event: &MemoryEvent,
        stack: impl FnOnce() -> Arc<RawStack>,
    ) {
        if !self.has_ended() {
            (self.collectors.memory).event(context!(self), at, event, stack);
        }
    }

    pub fn counted(&mut self, key: ProcessKey, tid: u32, time_ns: u64, counts: &Counts) {
        if self.needs.counters && self.members.has(key) {
            (self.collectors.counters).reading(context!(self), key, tid, time_ns, counts);
        }
    }

    pub fn lost_in_kernel(&mut self, losses: Losses) {
        self.collectors.lost_in_kernel(context!(self), losses);
    }
}

// Markers move the steps.
impl Session {
    pub fn probe_hit(&mut self, process: &Process, hit: &Hit) {
        let (key, id) = (process.key, self.id);
        // Two containers' views of one file share its probes, but only its own view counts.
        let is_own =
            |member: &mut Member| (member.modules.iter()).any(|&module| hit.id.is_of(id, module));
        if self.has_ended() || !self.members.recorded(key).is_some_and(is_own) {
            return;
        }
        if self.plan.collectors.allocations
            && matches!(hit.id.role(), Role::LabelEnter)
            && let Some(objects) = process.objects()
        {
            note_optimizer(&mut crate::lock(objects).optimizers, hit.callers.subject);
        }
        let Some(fired) = self.markers.probe_hit(context!(self), process, hit) else {
            return;
        };
        if let Some(member) = self.members.recorded(key) {
            member.thread(&mut self.output, hit.tid, hit.identity);
        }
        let (members, output) = (&self.members, &mut self.output);
        match fired {
            Fired::Marker => self.steps.marker_fired(members, output, key, hit.time_ns),
            Fired::Candidate(firing, is_in_update) => {
                if firing.source.kind.closes_step() {
                    for helper in self.serving.saw_training(key) {
                        self.steps.dismiss(members, helper, hit.time_ns);
                    }
                    self.steps.pending.saw_training(key);
                }
                (self.steps).candidate_fired(members, output, key, firing, is_in_update)
            }
        }
        self.steps_moved(hit.time_ns);
        if let Some(batch) = hit.callers.batch {
            let batch = (BatchPhase::of(batch.tokens, batch.decoded), batch.tokens);
            Batches::write(context!(self), key, batch, hit.time_ns);
        }
        let is_servers =
            matches!(hit.id.role(), Role::Framework { row, .. } if frameworks::serves(row));
        if is_servers || hit.callers.batch.is_some() {
            self.serving.is_server = true;
        }
    }

    pub fn python_called(
        &mut self,
        process: &Process,
        hit @ (tid, call, time_ns): (u32, &PythonCall, u64),
    ) {
        let key = process.key;
        if self.has_ended() || !self.members.has(key) {
            return;
        }
        if let Some((watcher, called)) = self.markers.python_marker(key, call.code, time_ns)
            && let Some(member) = self.members.by_key.get_mut(&key)
        {
            // A free-threaded build from 3.14 reports only that a coroutine is made.
            let is_request = self.serving.is_request(watcher, (key, tid), &called)
                && (call.coroutine.is_some() || !called.is_asynchronous);
            member.thread(&mut self.output, tid, &call.identity);
            (self.steps).marker_fired(&self.members, &mut self.output, key, time_ns);
            self.steps_moved(time_ns);
            if is_request && !self.has_ended() {
                (self.collectors.requests).begin(
                    context!(self),
                    process,
                    hit,
                    (called.function, None),
                );
            }
        }
        let may_train = self.markers.is_found();
        let parts = (context!(self), &mut self.collectors);
        let candidate = self.serving.called(parts, process, hit, may_train);
        let is_unsure = candidate.as_ref().is_some_and(|one| !one.1);
        if is_unsure && may_train && self.plan.request_on.is_none() {
            self.steps.pending.patient.insert(key);
        }
        self.server_fired(key, candidate);
    }

    fn server_fired(&mut self, key: ProcessKey, candidate: Option<Candidate>) {
        let Some((firing, is_sure)) = candidate.filter(|_| !self.has_ended()) else {
            return;
        };
        let (time_ns, kind) = (firing.time_ns, firing.source.kind);
        if is_sure {
            self.steps.pending.saw_serving(key, kind);
        }
        self.markers.last_firing_ns = time_ns;
        (self.steps).candidate_fired(&self.members, &mut self.output, key, firing, false);
        self.steps_moved(time_ns);
    }

    /// `call` is the code, and the frame if it was a coroutine.
    pub fn python_returned(
        &mut self,
        thread: (ProcessKey, u32),
        call: (u64, Option<u64>),
        time_ns: u64,
    ) {
        (self.collectors.requests).returned(context!(self), thread, call, time_ns);
    }

    /// Whether it has requests that are coroutines, at which the engine should look often.
    pub fn has_coroutines(&self) -> bool {
        self.needs.stacks && self.collectors.requests.has_coroutines
    }

    pub fn look_at_coroutines<'a>(
        &mut self,
        process: impl Fn(u32) -> Option<&'a Process>,
        now_ns: u64,
    ) {
        (self.collectors.requests).look(context!(self), process, now_ns);
    }

    pub fn gpu_marker(&mut self, key: ProcessKey, hit: &MarkerHit) {
        if !self.markers.is_gpu_marker(hit) {
            return;
        }
        self.advance(hit.time_ns);
        if !self.has_ended()
            && self.steps.assigner().is_some()
            && let Some(member) = self.members.recorded(key)
        {
            member.declare(&mut self.output);
            let time_ns = self.steps.gpu_marker_time(key, hit.time_ns);
            let fired = (key, hit.kind);
            (self.steps).gpu_marker_fired(&self.members, &mut self.output, fired, time_ns);
            self.steps_moved(time_ns);
        }
    }

    pub fn lost_gpu_markers(&mut self, key: ProcessKey, count: u32) {
        if count > 0 && self.members.records(key) && matches!(self.plan.marker, Marker::Gpu(_)) {
            self.output.count(Counter::GpuMarkersLost, count.into());
            self.output.note("gpu_markers_lost", || {
                "markers came faster than they could be read, so steps may be misnumbered; prefer \
                 --step-on nvtx:NAME"
                    .into()
            });
        }
    }

    /// Has Python functions looked for in a member. `parent` has just forked it, with its watchpoints.
    pub fn watch_python_in(
        &self,
        process: &Process,
        parent: Option<ProcessKey>,
        is_current: impl Fn() -> bool,
    ) {
        for watcher in self.markers.python.iter().chain(self.serving.watchers()) {
            if self.members.records(process.key) && !process.is_execing {
                watcher.add(process, &is_current);
            }
            if let Some(parent) = parent {
                watcher.fork(parent, process.key);
            }
        }
    }
}

// The prober is asked for probes, and reports on them.
impl Session {
    /// What to look for in a module that a member has mapped. With `may_use` false, or in a member
    /// that is not recorded, that is only the dynamic loader.
    pub fn search_for(
        &mut self,
        key: ProcessKey,
        module: &Arc<Module>,
        mut need: Need,
        may_use: bool,
    ) -> Option<Search> {
        let is_probing = !self.has_ended() && self.plan.places_probes();
        let member = self.members.by_key.get_mut(&key).filter(|_| is_probing)?;
        let traces_calls = member.is_recorded;
        // A process may take one of the chosen ranks as late as its first step, so it gets markers.
        if traces_calls || !self.plan.ranks.is_empty() && member.may_change_rank() {
            let is_new = member.modules.insert(module.id);
            if !(is_new | (traces_calls && member.traced_modules.insert(module.id))) {
                need.since_ns = None;
            }
            if may_use {
                let search = self.probes.search(&mut self.markers, module, need);
                return Some(Search {
                    traces_calls,
                    ..search
                });
            }
        }
        let is_needed = self.probes.holds_loads(&self.markers);
        is_needed.then(|| self.probes.search_for_loader(&self.markers, module, need))
    }

    pub fn await_guarded_probes(&mut self) {
        self.probes.guarded_requests += 1;
    }

    pub fn got_guarded_probes(&mut self) {
        self.probes.guarded_requests -= 1;
    }

    pub fn set_launch_programs(&mut self, programs: Vec<Arc<Module>>) {
        self.probes.launch_programs = programs;
    }

    /// Searches of the programs on the command line of `run`, for a member that may exec one of them.
    pub fn search_ahead(&mut self, process: &Process) -> Vec<Search> {
        if !self.members.has(process.key) || self.has_ended() {
            return Vec::new();
        }
        let (programs, need) = (
            self.probes.launch_programs.clone(),
            Need::ahead(process.info.pid),
        );
        let search = |module| self.probes.search(&mut self.markers, module, need);
        programs.iter().map(search).collect()
    }

    /// The session's tracer, if the probe with this id is one of its own in a recorded process.
    pub fn tracer_of(&self, key: ProcessKey, id: u64) -> Option<&Arc<Tracer>> {
        let is_own = |tracer: &&Arc<Tracer>| {
            !self.has_ended() && self.members.records(key) && tracer.site(id).is_some()
        };
        self.collectors.calls.tracer.as_ref().filter(is_own)
    }

    pub fn marker_found(&mut self, found: MarkerFound, now_ns: u64) {
        let best = found.best.map(|kind| (found.module, kind));
        self.steps.pending.best_by_module.extend(best);
        let usable = self.markers.found(&mut self.output, found);
        self.end_on_error(usable, now_ns);
    }

    pub fn probe_gap(&mut self, mut gap: ProbeGap, now_ns: u64) {
        let problem = gap.problem.take();
        let has_failed = problem.is_some();
        let usable = problem.map_or(Ok(()), |problem| match gap.sites.usage {
            Usage::Marker => self.markers.failed(&mut self.output, problem),
            Usage::Calls { is_asked_for: true } => Err(problem),
            _ => {
                self.output.note("not_probed", || problem);
                Ok(())
            }
        });
        self.end_on_error(usable, now_ns);
        (self.probes).gap(context!(self), gap, has_failed, self.steps.start_ns);
    }

    /// Whether its job may still be made to wait for probes.
    pub fn may_be_held(&self) -> bool {
        self.probes.may_be_held()
    }

    /// Takes the time for which its job has been held so far.
    pub fn was_held(&mut self, held_ns: u64) {
        self.probes.was_held(&mut self.output, held_ns);
    }
}

// The injection libraries are told what to trace, and their records go to the GPU collector.
impl Session {
    /// Adds what it wants of this process's library.
    pub fn add_gpu_options(&self, key: ProcessKey, options: &mut GpuOptions) {
        let records = self.members.records(key);
        options.tracing |= self.needs.gpu && records || self.collectors.gpu.awaits(key);
        if records && !self.has_ended() {
            options.allocations |= self.plan.collectors.allocations;
            if let Marker::Gpu(marker) = &self.plan.marker {
                marker.add_to(&mut options.markers);
            }
        }
    }

    /// Whether the library should be loaded into this process, which has CUDA and lacks it.
    pub fn wants_attach(&self, key: ProcessKey) -> bool {
        self.plan.collectors.attach
            && !self.plan.is_launch()
            && !self.has_ended()
            && self.members.records(key)
    }

    pub fn gpu_event(&mut self, key: ProcessKey, event: &LinkEvent, now_ns: u64) {
        if let (LinkEvent::Connected, Some(member)) = (event, self.members.recorded(key)) {
            self.markers.library_connected(member);
        }
        self.collectors.gauges.link_event(key, event);
        self.collectors
            .gpu
            .event(context!(self), key, event, now_ns);
        if event.is_loss_of_cupti() && self.members.records(key) && self.depends_on_cupti() {
            self.output.note("ended_early", || {
                "the recording ends where GPU tracing did, as later steps would seem to leave the GPU idle".into()
            });
            self.end(now_ns, Reason::GpuTracingLost);
        }
    }

    /// Whether going on without the GPU's records or markers would mislead, or lead nowhere.
    fn depends_on_cupti(&self) -> bool {
        let mut markers = GpuOptions::default().markers;
        if let Marker::Gpu(marker) = &self.plan.marker {
            marker.add_to(&mut markers);
        }
        let needs_it = self.output.totals.gpu_records > 0 || markers.need_cupti();
        needs_it && !self.has_ended() && !matches!(self.plan.scope, Scope::All)
    }

    /// The end of a window, if the links of its processes have yet to be asked for the records up to it.
    pub fn take_gpu_request(&mut self) -> Option<u64> {
        self.collectors.gpu.unrequested_ns.take()
    }

    pub fn await_gpu(&mut self, key: ProcessKey, through_ns: u64) {
        if self.plan.collectors.gpu {
            self.collectors.gpu.await_records(key, through_ns);
        }
    }

    /// Once it has ended and has all records, awaits the libraries that `release` asks to let go.
    pub fn release_gpu(&mut self, release: impl FnOnce(&Members) -> HashSet<ProcessKey>) {
        if self.has_ended() {
            self.collectors.gpu.release(|| release(&self.members));
        }
    }
}
