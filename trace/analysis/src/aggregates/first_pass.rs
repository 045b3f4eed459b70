//! The one pass over a capture's events. It adds up what needs no order, and sorts the rest.

use std::collections::VecDeque;
use std::io;
use std::sync::Arc;

use profd_capture::model::{
    ApiCall, Call, CallKind, CopyDirection, Event, GpuOp, GpuWork, MemoryKind, Range, Sample,
    SyncKind, Synchronization, Wait, WaitState,
};
use profd_capture::names;
use profd_frameworks::cause::{Cause, Phase};
use profd_frameworks::known::pytorch;
use profd_frameworks::{communicates, system};
use rustc_hash::FxHashMap;

use super::gpu_waits::BlockingCall;
use super::labels::{self, Closure};
use super::meetings::{GroupCollective, Meetings};
use super::process::{OUTSIDE, SteppingProcess};
use super::scopes::Scopes;
use super::spans::{self, Collective, NO_THREAD, STATES, Span, Work};
use super::streams::Streams;
use super::threads::{Thread, Threads};
use super::{Device, arrivals};
use crate::capture::Capture;
use crate::nesting::Nesting;
use crate::recent::{REACH, Recent};
use crate::site::{NOWHERE, Site, SiteId, Sites};
use crate::sorter::Sorter;

/// An operator that takes less than this spends it on being called, not on arithmetic.
const TINY_OPERATOR_NS: u64 = 15_000;
/// A call that returns sooner after its copy has started was not waiting for the copy.
const MIN_HELD_NS: u64 = 50_000;
/// A launch of one kernel takes this long only if the driver loads or compiles code, or waits.
const SLOW_LAUNCH_NS: u64 = 20_000_000;
/// A wait for the GPU is looked at by itself if it takes this long, and a twentieth of a step.
const LONG_WAIT_NS: u64 = 1_000_000;
const MAX_UNWOKEN: usize = 64;

pub struct FirstPass<'a, 'b> {
    pub capture: &'a Capture,
    pub steppers: &'b mut [SteppingProcess<'a>],
    /// The index of `steppers[0]` in the whole recording.
    pub first_stepper: usize,
    pub owners: FxHashMap<u32, usize>,
    pub sites: &'b mut Sites,
    pub collectives: &'b mut Sorter<Collective>,
    pub meetings: &'b mut Meetings,
    pub found: Gathered,
}

#[derive(Default)]
pub struct Gathered {
    pub threads: Threads,
    pub spans: Sorter<Span>,
    pub work: Sorter<Work>,
    pub devices: Vec<Device>,
    pub streams: Streams,
    pub blocking_calls: Vec<BlockingCall>,
    pub has_waits: bool,
    device_indices: FxHashMap<(u32, u32), u32>,
    nesting: Nesting,
    scopes: Scopes,
    closure: Closure,
    /// By process and correlation: the thread and the times of the call, and whether it launches a
    /// graph.
    launches: Recent<(u32, u64), (u32, u64, u64, bool)>,
    unlaunched: VecDeque<GpuOp>,
    /// By process and autograd's number.
    forward_sites: Recent<(u32, u64), SiteId>,
}

impl Gathered {
    fn push(&mut self, kind: u32, thread: u32, times: (u64, u64), site: SiteId) -> io::Result<()> {
        self.spans.push(Span::new(kind, thread, times, site))
    }

    pub fn new(capture: &Capture) -> Self {
        Self {
            threads: Threads::new(capture),
            ..Self::default()
        }
    }
}

impl FirstPass<'_, '_> {
    pub fn observe(&mut self, event: Event) -> io::Result<()> {
        let timed_site = self.timed_site(&event);
        match event {
            Event::Sample(sample) => self.sample(&sample)?,
            Event::Wait(wait) => self.wait(&wait)?,
            Event::Range(range) => self.range(&range, timed_site)?,
            Event::Call(call) => self.call(&call, timed_site)?,
            Event::ApiCall(call) => self.api_call(&call, timed_site)?,
            Event::Synchronization(sync) => self.synchronization(&sync)?,
            Event::GpuOp(op) => self.found.unlaunched.push_back(op),
            _ => {}
        }
        // Work can come before the record of its launch, or with none.
        while let Some(op) = self.found.unlaunched.front()
            && (self.capture.is_imported
                || self.found.unlaunched.len() > REACH
                || self
                    .found
                    .launches
                    .get(&(op.process, op.correlation))
                    .is_some())
        {
            self.next_gpu_op()?;
        }
        Ok(())
    }

    pub fn finish(mut self) -> io::Result<Gathered> {
        while !self.found.unlaunched.is_empty() {
            self.next_gpu_op()?;
        }
        self.found.streams.sort();
        self.found.scopes.settle(self.sites, self.capture);
        if let Some(closure) = self.found.closure.finish() {
            self.found.spans.push(closure)?;
        }
        for (index, thread) in (0..).zip(&mut self.found.threads.list) {
            let life = thread
                .life
                .map(|life| Span::new(spans::LIFE, index, life, NOWHERE));
            for span in thread.unwoken.drain(..).chain(life) {
                self.found.spans.push(span)?;
            }
        }
        Ok(self.found)
    }

    /// In an imported trace, the calls that are open stand for a stack.
    fn timed_site(&mut self, event: &Event) -> Option<SiteId> {
        let is_call = matches!(event, Event::Range(_) | Event::Call(_) | Event::ApiCall(_));
        let thread = event
            .thread()
            .filter(|_| is_call && self.capture.is_imported)?;
        self.found.nesting.enter(event, None);
        Some(self.sites.of(&self.found.nesting.stack(thread)))
    }

    fn thread(&mut self, id: u32, (start_ns, end_ns): (u64, u64)) -> (u32, &mut Thread) {
        let index = self.found.threads.index(self.capture, &self.owners, id);
        let thread = &mut self.found.threads.list[index as usize];
        let (first_ns, last_ns) = thread.life.unwrap_or((start_ns, end_ns));
        thread.life = Some((first_ns.min(start_ns), last_ns.max(end_ns)));
        (index, thread)
    }

    /// Notes that the thread was seen at a site, and returns its index and its stepping process's.
    fn seen(&mut self, id: u32, times: (u64, u64), site: SiteId) -> (u32, usize) {
        let Site { phase, line, .. } = &self.sites[site];
        let is_model = matches!(phase, Phase::Forward | Phase::Optimizer);
        let runs_python = line.as_ref().is_some_and(|line| line.file.ends_with(".py"));
        let (trains, loads) = (
            matches!(phase, Phase::Backward | Phase::Optimizer),
            *phase == Phase::Data,
        );
        let (index, thread) = self.thread(id, times);
        thread.events += 1;
        thread.model_events += u64::from(is_model);
        thread.runs_python |= runs_python;
        let stepper = thread.stepper;
        // A server's handler may use a loader too.
        let has_clients =
            !self.capture.requests.is_empty() && !self.steppers[stepper].calls_library;
        self.steppers[stepper].trains |= trains || loads && !has_clients;
        (index, stepper)
    }

    fn note_origins(&mut self, stepper: usize, site: SiteId) {
        if self.sites[site].phase == Phase::Forward {
            for operator in &self.sites[site].operators {
                let origins = &mut self.steppers[stepper].origins;
                *origins.entry((operator.clone(), site)).or_default() += 1.0;
            }
        }
    }

    fn sample(&mut self, sample: &Sample) -> io::Result<()> {
        let (site, time_ns) = (self.sites.of(&sample.stack), sample.time_ns);
        self.found.scopes.see(self.sites, site, sample.place.step);
        let times = (time_ns, time_ns.saturating_add(sample.weight_ns));
        let (index, stepper) = self.seen(sample.thread, (time_ns, time_ns.saturating_add(1)), site);
        self.note_origins(stepper, site);
        let (stepper, thread) = (
            &mut self.steppers[stepper],
            &mut self.found.threads.list[index as usize],
        );
        let bucket = stepper.bucket_at(time_ns);
        stepper.kept.samples += 1;
        thread.sample_ns = sample.weight_ns;
        match (
            self.sites[site].is_in_event_loop,
            &mut thread.event_loop_lead,
        ) {
            (true, lead) => *lead.get_or_insert(0) += 1,
            (false, Some(lead)) => *lead -= 1,
            (false, None) => {}
        }
        if bucket != OUTSIDE {
            thread.cpu_ns = thread.cpu_ns.saturating_add(sample.weight_ns);
            thread.cpus.insert(sample.cpu);
            stepper
                .cpu
                .entry((bucket, site))
                .or_default()
                .add(time_ns, sample.weight_ns);
        }
        self.found.push(spans::SAMPLE, index, times, site)
    }

    fn wait(&mut self, wait: &Wait) -> io::Result<()> {
        self.found.has_waits = true;
        let (site, times) = (self.sites.of(&wait.stack), (wait.start_ns, wait.end_ns));
        let is_in_event_loop = self.sites[site].is_in_event_loop;
        let (index, thread) = self.thread(wait.thread, times);
        thread.event_loop_lead = thread.event_loop_lead.or(is_in_event_loop.then_some(0));
        thread.times_woken += u64::from(wait.waker.is_some());
        let stepper = thread.stepper;
        self.steppers[stepper].kept.waits += 1;
        self.note_origins(stepper, site);
        let waker = wait.waker.map(|id| {
            let waker = self.found.threads.index(self.capture, &self.owners, id);
            if let Some((_, last_ns)) = &mut self.found.threads.list[waker as usize].life {
                *last_ns = wait.end_ns.max(*last_ns);
            }
            waker
        });
        let span = Span {
            state: STATES
                .iter()
                .position(|&state| state == wait.state)
                .unwrap_or(0) as u32,
            other: waker.unwrap_or(NO_THREAD),
            ..Span::new(spans::WAIT, index, times, site)
        };
        if matches!(wait.state, WaitState::Runnable | WaitState::Throttled) {
            return self.found.spans.push(span);
        }
        // Only the last piece of a wait has its waker, and a wait with a timeout may be many.
        let unwoken = &mut self.found.threads.list[index as usize].unwoken;
        let goes_on = |last: &Span| (last.state, last.site) == (span.state, span.site);
        if !unwoken.last().is_none_or(goes_on) || unwoken.len() == MAX_UNWOKEN {
            unwoken
                .drain(..)
                .try_for_each(|span| self.found.spans.push(span))?;
        }
        match unwoken.last_mut() {
            Some(last) if last.end_ns == span.start_ns => last.end_ns = span.end_ns,
            _ => unwoken.push(span),
        }
        if let Some(other) = waker {
            (unwoken.drain(..))
                .try_for_each(|span| self.found.spans.push(Span { other, ..span }))?;
        }
        Ok(())
    }

    fn range(&mut self, range: &Range, timed_site: Option<SiteId>) -> io::Result<()> {
        let times = (range.start_ns, range.end_ns);
        let (index, thread) = self.thread(range.thread, times);
        thread.steps_optimizer |= range.name.starts_with(pytorch::OPTIMIZER_STEP_LABEL);
        let stepper = thread.stepper;
        self.steppers[stepper].has_loader_workers |=
            range.name.contains(pytorch::ITERATOR_WITH_WORKERS);
        self.steppers[stepper].add_label(range);
        self.found.scopes.see_label(range);
        // One that holds several steps is no part of a step.
        let label = labels::span(range, index, self.capture.is_imported, self.sites).filter(|_| {
            self.steppers[stepper]
                .pieces(times.0, times.1)
                .nth(2)
                .is_none()
        });
        let call = timed_site.map(|site| Span::new(spans::CALL, index, times, site));
        let closure = timed_site.and_then(|_| self.found.closure.see_label(range, index));
        let mut spans = [label, call, closure].into_iter().flatten();
        spans.try_for_each(|span| self.found.spans.push(span))
    }

    fn call(&mut self, call: &Call, timed_site: Option<SiteId>) -> io::Result<()> {
        let Some(mut site) = timed_site else {
            return Ok(());
        };
        let (times, ns) = ((call.start_ns, call.end_ns), call.end_ns - call.start_ns);
        let (index, stepper) = self.seen(call.thread, times, site);
        self.steppers[stepper].kept.calls += 1;
        self.found.scopes.see(self.sites, site, call.place.step);
        if let Some(closure) = self.found.closure.see_call(call, index, &self.sites[site]) {
            self.found.spans.push(closure)?;
        }
        let process = self.found.threads.list[index as usize].process;
        if let Some(key) = call.sequence.map(|sequence| (process, sequence)) {
            match (&self.sites[site].node, self.found.forward_sites.get(&key)) {
                (None, _) => self.found.forward_sites.insert(key, site),
                (Some(node), Some(&origin)) => {
                    let origins = &mut self.steppers[stepper].origins;
                    *origins.entry((node.clone(), origin)).or_default() += ns as f64;
                }
                (Some(_), None) => {}
            }
        }
        let is_operator =
            call.kind == CallKind::Operator && self.sites[site].cause == Cause::Operator;
        if is_operator && ns < TINY_OPERATOR_NS {
            site = self.sites.with_cause(site, Cause::SmallOperators);
        }
        self.found.push(spans::CALL, index, times, site)
    }

    fn api_call(&mut self, call: &ApiCall, timed_site: Option<SiteId>) -> io::Result<()> {
        let times = (call.start_ns, call.end_ns);
        let (index, thread) = self.thread(call.thread, times);
        let key = (thread.process, call.correlation);
        self.found.launches.insert(
            key,
            (
                index,
                call.start_ns,
                call.end_ns,
                call.name.contains("GraphLaunch"),
            ),
        );
        let is_slow_launch =
            call.end_ns - call.start_ns >= SLOW_LAUNCH_NS && call.name.contains("LaunchKernel");
        let site = match timed_site {
            Some(site) if is_slow_launch => self.sites.with_cause(site, Cause::CudaCall),
            Some(site) => site,
            None => {
                let cause =
                    system::cause_of_gpu_call(&call.name).filter(|_| !call.name.contains("Memcpy"));
                let Some(cause) = cause.or(is_slow_launch.then_some(Cause::CudaCall)) else {
                    return Ok(());
                };
                self.sites.intern(Site {
                    cause,
                    callee: Some(call.name.clone()),
                    ..Site::default()
                })
            }
        };
        if self.sites[site].cause == Cause::Sync {
            self.note_blocking(index, times, site, None);
        }
        self.found.push(spans::CALL, index, times, site)
    }

    fn note_blocking(
        &mut self,
        thread: u32,
        (start_ns, end_ns): (u64, u64),
        site: SiteId,
        copy_ns: Option<u64>,
    ) {
        let stepper = &self.steppers[self.found.threads.list[thread as usize].stepper];
        let least_ns = if stepper.has_steps {
            stepper.median_ns / 20
        } else {
            0
        };
        if let Some(period) = stepper.period_at(start_ns)
            && end_ns - start_ns >= least_ns.max(LONG_WAIT_NS)
        {
            let end_ns = end_ns.min(period.end_ns);
            self.found.blocking_calls.push(BlockingCall {
                thread,
                start_ns,
                end_ns,
                site,
                copy_ns,
            });
        }
    }

    fn synchronization(&mut self, sync: &Synchronization) -> io::Result<()> {
        let cause = match sync.kind {
            SyncKind::LaunchQueueFull => Cause::LaunchQueue,
            SyncKind::LazyLoading => Cause::LazyLoading,
            SyncKind::Jit => Cause::Jit,
            SyncKind::StreamWaitsForEvent => {
                if let Some((stream, awaited)) = sync.stream.zip(sync.awaited)
                    && let Some(process) = self.capture.process_of(sync.thread)
                {
                    self.found.streams.add_wait(
                        process.id,
                        stream,
                        sync.correlation,
                        awaited.stream,
                    );
                }
                return Ok(());
            }
            _ => return Ok(()),
        };
        let times = (sync.start_ns, sync.end_ns);
        let (index, _) = self.thread(sync.thread, times);
        // Only an imported trace has calls open here.
        let site = self.sites.of(&self.found.nesting.stack(sync.thread));
        let site = self.sites.with_cause(site, cause);
        self.found.push(spans::CALL, index, times, site)
    }

    fn next_gpu_op(&mut self) -> io::Result<()> {
        let Some(op) = self.found.unlaunched.pop_front() else {
            return Ok(());
        };
        let launch = self.found.launches.get(&(op.process, op.correlation));
        let launch = launch.copied().filter(|_| op.correlation != 0);
        let mut site = self.sites.of_launch(&op.launch_stack);
        let stepper = self.owners.get(&op.process).copied().unwrap_or(0);
        self.steppers[stepper].kept.gpu_records += 1;
        let devices = &mut self.found.devices;
        let device = self.found.device_indices.entry((op.process, op.device));
        let device = *device.or_insert_with(|| {
            devices.push(Device::new(stepper, op.process));
            devices.len() as u32 - 1
        });
        let hold = holds_thread(&op, launch.map_or(0, |launch| launch.2));
        if let Some(cause) = hold {
            site = self.sites.with_cause(site, cause);
        }
        if let Some((thread, start_ns, end_ns, _)) = launch {
            let latency_ns = &mut devices[device as usize].latency_ns;
            *latency_ns = op.start_ns.saturating_sub(start_ns).min(*latency_ns);
            let counts = &mut self.found.threads.list[thread as usize];
            counts.events += 1;
            counts.model_events += u64::from(self.sites[site].phase != Phase::Backward);
            if hold.is_some() {
                self.note_blocking(
                    thread,
                    (start_ns, end_ns),
                    site,
                    Some(op.end_ns - op.start_ns),
                );
                self.found
                    .push(spans::CALL, thread, (start_ns, end_ns), site)?;
            }
        }
        let work_site = match op.graph {
            Some(_) => self.sites.of(&op.launch_stack),
            None => site,
        };
        self.note_origins(stepper, work_site);
        let (name, ns): (Arc<str>, _) = (names::gpu_work(&op.work), op.end_ns - op.start_ns);
        if let Some(&period) = self.steppers[stepper].period_of(op.place, op.start_ns) {
            if let Some(collective) = GroupCollective::of(&op) {
                let row = Collective {
                    meeting: self.meetings.index(collective),
                    ..arrivals::collective(&op, self.first_stepper + stepper, period.number)
                };
                self.collectives.push(row)?;
                let known = self.steppers[stepper].collectives.entry(row.name);
                known.or_insert_with(|| (op.collective.clone(), 0.0)).1 += ns as f64;
            }
            let amount = self.steppers[stepper]
                .gpu
                .entry((period.bucket, work_site, name));
            amount.or_default().add(op.start_ns, ns);
        }
        let class = match op.work {
            _ if communicates(&op.work) => spans::COMMUNICATION,
            GpuWork::Kernel { .. } => spans::COMPUTE,
            _ => spans::COPY,
        };
        self.found.streams.add_work(&op, class);
        let is_node = op.graph.is_some() || launch.is_some_and(|launch| launch.3);
        self.found.work.push(Work {
            start_ns: op.start_ns,
            end_ns: op.end_ns,
            launch_end_ns: launch.map_or(0, |launch| launch.2),
            device,
            class: class as u32,
            correlation: op.correlation,
            stream: op.stream,
            delay: if is_node {
                spans::IN_GRAPH
            } else {
                spans::QUEUED
            },
            thread: launch.map_or(NO_THREAD, |launch| launch.0),
            site,
            cycle: op.place.cycle.into(),
        })
    }
}

/// A copy to or from pageable memory keeps its thread inside the call.
fn holds_thread(op: &GpuOp, launch_end_ns: u64) -> Option<Cause> {
    let GpuWork::Copy {
        direction, source, ..
    } = &op.work
    else {
        return None;
    };
    match (direction, source) {
        (CopyDirection::DeviceToHost, _) => Some(Cause::Sync),
        (CopyDirection::HostToDevice, MemoryKind::Pageable) => Some(Cause::PageableCopy),
        // ROCm does not say which memory is pinned, but only from that is a copy asynchronous.
        (CopyDirection::HostToDevice, MemoryKind::Host) => {
            let is_async =
                (op.launch_stack.last()).is_some_and(|call| call.function.ends_with("Async"));
            let held_ns = launch_end_ns.saturating_sub(op.start_ns);
            let is_held = held_ns >= MIN_HELD_NS.max((op.end_ns - op.start_ns) / 2);
            (is_async && is_held).then_some(Cause::PageableCopy)
        }
        _ => None,
    }
}
