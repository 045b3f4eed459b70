//! Turns GPU work into tasks that wait for their launch, for their stream and for events, and finds
//! the calls in which a thread waits for the GPU.

use std::collections::BTreeMap;

use itertools::Itertools;
use profd_capture::model::{SyncKind, Synchronization};
use profd_frameworks::cause::Phase;
use rustc_hash::FxHashMap;

use super::gather::{CallKey, Gathered, GpuCall, Op, Span, Thread, ThreadKey};
use super::graph::{Graph, Label, Moment, Role, Task, TaskId};
use super::threads::{Chain, Pause};
use crate::site::Sites;

/// Work that starts later than this after the last thing that it is known to wait for was held by
/// something else.
const LATENCY_NS: f64 = 100e3;
/// The usual time from the end of one operation to the start of the next, if that one is queued.
const BACK_TO_BACK_NS: f64 = 1.5e3;
/// The clocks of a GPU and of its host may be this far apart.
const SKEW_NS: f64 = 50e3;
/// The driver blocks launches once about twice as many operations are waiting.
const FULL_QUEUE: usize = 512;
/// The time of a launch that is not blocked.
const LAUNCH_NS: f64 = 10e3;
/// A wait is tied to this many streams of a process at most, the busiest first.
const MAX_STREAMS: usize = 16;

pub struct Stream<'a> {
    pub member: usize,
    device: u32,
    id: u32,
    /// In order of their starts.
    pub ops: &'a [Op],
    first_task: TaskId,
}

impl Stream<'_> {
    /// The task of an operation. The task before it is the delay until it starts.
    pub fn task(&self, at: usize) -> TaskId {
        self.first_task + 2 * at as TaskId + 1
    }

    /// The last operation that was launched before the call with this correlation.
    fn last_before(&self, correlation: u64) -> Option<TaskId> {
        let count = self.ops.partition_point(|op| op.correlation < correlation);
        Some(self.task(count.checked_sub(1)?))
    }
}

/// The GPU work of one process.
pub struct Streams<'a> {
    process: u32,
    found: &'a Gathered,
    /// The busiest first.
    pub list: Vec<Stream<'a>>,
    /// The tasks of all operations in order of their ends, with their correlations.
    by_end: Vec<(TaskId, u64)>,
}

impl<'a> Streams<'a> {
    /// The streams get the lanes from `first_lane` on, in the order of `found.streams`.
    pub fn add_all(graph: &mut Graph, found: &'a Gathered, first_lane: u32) -> Vec<Self> {
        let mut by_process = BTreeMap::<u32, Vec<Stream<'a>>>::new();
        for (lane, (&(process, device, id), (member, ops))) in (first_lane..).zip(&found.streams) {
            let first_task = graph.next_id();
            for op in ops {
                let Span {
                    start_ns,
                    end_ns,
                    label,
                } = op.span;
                let delay = graph.add(Task::new(Role::Delay, lane, label, (start_ns, start_ns)));
                let role = if op.communicates {
                    Role::Transfer
                } else {
                    Role::Work
                };
                graph.add(Task {
                    name: op.name,
                    spread: op.spread,
                    previous: Some(delay),
                    is_unexplained: op.communicates,
                    ..Task::new(role, lane, label, (start_ns, end_ns))
                });
            }
            by_process.entry(process).or_default().push(Stream {
                member: *member,
                device,
                id,
                ops,
                first_task,
            });
        }
        let streams = by_process.into_iter().map(|(process, mut list)| {
            let computes =
                |stream: &Stream<'_>| stream.ops.iter().filter(|op| !op.communicates).count();
            list.sort_by_cached_key(|stream| std::cmp::Reverse(computes(stream)));
            let mut by_end = Vec::from_iter(list.iter().flat_map(|stream| {
                (0..)
                    .zip(stream.ops)
                    .map(|(at, op)| (stream.task(at), op.correlation))
            }));
            by_end.sort_by(|a, b| graph[a.0].end_ns.total_cmp(&graph[b.0].end_ns));
            Self {
                process,
                found,
                list,
                by_end,
            }
        });
        streams.collect()
    }

    pub fn launch_of(&self, op: &Op) -> Option<&'a GpuCall> {
        let call = self.found.gpu_calls.get(&(self.process, op.correlation));
        call.filter(|_| op.correlation != 0)
    }

    fn all_keys(&self) -> std::ops::RangeInclusive<CallKey> {
        (self.process, 1)..=(self.process, u64::MAX)
    }

    fn ended_by(&self, graph: &Graph, time_ns: f64) -> &[(TaskId, u64)] {
        &self.by_end[..self
            .by_end
            .partition_point(|one| graph[one.0].end_ns <= time_ns)]
    }

    /// Of the operations that were launched by then, the one that ended last before a time.
    fn last_ended(&self, graph: &Graph, time_ns: f64, correlation: u64) -> Option<TaskId> {
        let mut latest = self.ended_by(graph, time_ns).iter().rev().take(MAX_STREAMS);
        latest.find(|one| one.1 < correlation).map(|one| one.0)
    }

    /// The work that completes the event for which a synchronisation waits.
    fn awaited(&self, sync: &Synchronization) -> Option<TaskId> {
        let event = sync.awaited?;
        let stream = self
            .list
            .iter()
            .take(MAX_STREAMS)
            .find(|one| one.id == event.stream)?;
        stream.last_before(event.correlation)
    }

    /// Adds the calls that waited for the GPU to their threads' pauses.
    pub fn find_syncs(&self, graph: &Graph, pauses: &mut FxHashMap<ThreadKey, Vec<Pause>>) {
        let mut launched = Vec::from_iter(self.by_end.iter().map(|&(task, id)| (id, task)));
        launched.sort_unstable();
        for (&key, call) in self.found.gpu_calls.range(self.all_keys()) {
            let (mut span, correlation) = (call.span, key.1);
            let record = self.found.syncs.get(&key);
            let kind = record.map(|record| record.kind);
            let earlier = launched.partition_point(|one| one.0 < correlation);
            let own = launched.get(earlier).filter(|one| one.0 == correlation);
            let own = own.map(|one| &graph[one.1]).zip(own.map(|one| one.1));
            let mut moments = Vec::new();
            let mut wait_for = |id: TaskId| {
                moments.push(Moment::after(id, (span.end_ns - graph[id].end_ns).min(0.0)));
            };
            let has_ended = |&id: &TaskId| graph[id].end_ns <= span.end_ns + SKEW_NS;
            let backlog = earlier.saturating_sub(self.ended_by(graph, span.end_ns).len());
            if let Some(id) = record
                .filter(|_| kind == Some(SyncKind::Event))
                .and_then(|one| self.awaited(one))
            {
                wait_for(id);
            } else if call.is_sync && call.is_for_event {
                let id = self.last_ended(graph, span.end_ns, correlation);
                id.filter(|&id| graph[id].end_ns > span.start_ns)
                    .into_iter()
                    .for_each(wait_for);
            } else if call.is_sync {
                let named = record
                    .filter(|_| kind == Some(SyncKind::Stream))
                    .and_then(|one| one.stream);
                let streams = self.list.iter().take(MAX_STREAMS);
                let streams = streams.filter(|stream| named.is_none_or(|id| id == stream.id));
                let last =
                    streams.filter_map(|stream| stream.last_before(correlation.saturating_add(1)));
                last.filter(|id| named.is_some() || has_ended(id))
                    .for_each(wait_for);
            } else if let Some((_, id)) = own.filter(|(op, _)| {
                op.start_ns < span.end_ns
                    && span.end_ns - span.start_ns > LAUNCH_NS
                    && self.is_copy(op)
            }) {
                // A copy from pageable memory can return a little before its last piece is over.
                wait_for(id);
            } else if kind == Some(SyncKind::LaunchQueueFull)
                || own.is_some() && backlog >= FULL_QUEUE
            {
                let id = self.last_ended(graph, span.end_ns, correlation);
                let blocked_ns = span.end_ns - span.start_ns - LAUNCH_NS;
                let Some(id) = id.filter(|_| blocked_ns > 0.0) else {
                    continue;
                };
                span.start_ns += LAUNCH_NS;
                moments.push(Moment::after(id, 0.0));
            }
            if !moments.is_empty() {
                pauses.entry(call.thread).or_default().push(Pause {
                    moments,
                    ..Pause::new(Role::Sync, span)
                });
            }
        }
    }

    /// A trace can lack the loop's waits for the GPU. If it shows none, the loop is taken to wait in a
    /// long time with no call, if all of its work comes to an end near the end of that time.
    pub fn infer_syncs(
        &self,
        graph: &Graph,
        own_loop: &Thread,
        boundaries: &[f64],
        pauses: &mut Vec<Pause>,
    ) {
        let has_syncs = || self.found.gpu_calls.values().any(|call| call.is_sync);
        if !own_loop.samples.is_empty() || self.found.has_waits || !pauses.is_empty() || has_syncs()
        {
            return;
        }
        let launches = self.list.iter().flat_map(|stream| {
            (0..)
                .zip(stream.ops)
                .filter_map(|(at, op)| Some((self.launch_of(op)?.span.start_ns, stream.task(at))))
        });
        let mut launches = launches.sorted_by(|a, b| a.0.total_cmp(&b.0)).peekable();
        let calls = own_loop
            .calls
            .iter()
            .map(|call| (call.start_ns, call.end_ns));
        let spans = calls.merge_by(boundaries.iter().map(|&ns| (ns, ns)), |a, b| a.0 <= b.0);
        let step_ns = self.found.end_ns / (boundaries.len() - 1) as f64;
        let (mut start_ns, mut last) = (0.0f64, None::<TaskId>);
        for (end_ns, next_ns) in spans {
            while let Some((_, id)) = launches.next_if(|launch| launch.0 < start_ns) {
                last = last
                    .filter(|&last| graph[last].end_ns > graph[id].end_ns)
                    .or(Some(id));
            }
            let (ns, label) = (end_ns - start_ns, Label::default());
            let is_awaited =
                |&id: &TaskId| (-SKEW_NS..ns / 4.0).contains(&(end_ns - graph[id].end_ns));
            if let Some(id) = last.filter(is_awaited).filter(|_| ns > step_ns / 10.0) {
                pauses.push(Pause {
                    moments: vec![Moment::after(id, (end_ns - graph[id].end_ns).min(0.0))],
                    is_unexplained: true,
                    ..Pause::new(
                        Role::Sync,
                        Span {
                            start_ns,
                            end_ns,
                            label,
                        },
                    )
                });
            }
            start_ns = start_ns.max(next_ns);
        }
    }

    fn is_copy(&self, task: &Task) -> bool {
        self.found.copies.contains(&task.name)
    }

    /// Ties each operation to what it waited for. `boundaries` are those of the steps.
    pub fn link(
        &self,
        graph: &mut Graph,
        chains: &BTreeMap<ThreadKey, Chain>,
        own_loop: &Chain,
        sites: &Sites,
        boundaries: &[f64],
    ) {
        let ops = self.list.iter().flat_map(|stream| stream.ops);
        let latencies =
            ops.filter_map(|op| Some(op.span.start_ns - self.launch_of(op)?.span.end_ns));
        let latency_ns = latencies.fold(f64::INFINITY, f64::min).max(0.0);
        let first_call = self.found.gpu_calls.range(self.all_keys()).next();
        let mut events = self.event_waits();
        for (index, stream) in self.list.iter().enumerate() {
            let mut last_stage = None;
            for (at, op) in stream.ops.iter().enumerate() {
                let (id, start_ns) = (stream.task(at), op.span.start_ns);
                let mut earlier = Vec::from_iter(at.checked_sub(1).map(|at| stream.task(at)));
                earlier.extend(events.remove(&id).into_iter().flatten());
                let launch = self.launch_of(op);
                let step =
                    launch.map(|call| boundaries.partition_point(|&ns| ns <= call.span.start_ns));
                let stage = Some((step, sites[op.span.label.site].phase == Phase::Optimizer));
                let opens_stage = std::mem::replace(&mut last_stage, stage) != stage;
                let implied = self.implied(stream, op, index == 0 && opens_stage);
                earlier.extend(implied.filter(|&id| graph[id].end_ns <= start_ns));
                let mut moments = Vec::from_iter(
                    earlier
                        .into_iter()
                        .map(|id| Moment::after(id, BACK_TO_BACK_NS)),
                );
                if let Some(GpuCall { thread, span, .. }) = launch {
                    let at_ns = start_ns.max(span.start_ns).min(span.end_ns);
                    moments.push(
                        launched(graph, &chains[thread], span.start_ns, at_ns).later(latency_ns),
                    );
                } else if first_call.is_none_or(|(key, _)| op.correlation > key.1) && start_ns > 0.0
                {
                    // The record of its launch is missing, so it is taken to have been just in time.
                    let is_late =
                        |moment: &Moment| graph.recorded_ns(*moment) + LATENCY_NS < start_ns;
                    moments.extend(
                        moments
                            .iter()
                            .all(is_late)
                            .then(|| own_loop.action(graph, start_ns)),
                    );
                }
                self.hold(graph, id - 1, op, moments);
            }
        }
    }

    /// By operation, the work that a recorded wait for an event holds it back for.
    fn event_waits(&self) -> FxHashMap<TaskId, Vec<TaskId>> {
        let mut waits = FxHashMap::<TaskId, Vec<TaskId>>::default();
        let syncs = self
            .found
            .syncs
            .range(self.all_keys())
            .map(|(_, sync)| sync);
        for sync in syncs.filter(|sync| sync.kind == SyncKind::StreamWaitsForEvent) {
            let stream = self
                .list
                .iter()
                .take(MAX_STREAMS)
                .find(|one| Some(one.id) == sync.stream);
            if let Some((stream, awaited)) = stream.zip(self.awaited(sync)) {
                let next = stream
                    .ops
                    .partition_point(|op| op.correlation < sync.correlation);
                if next < stream.ops.len() {
                    waits.entry(stream.task(next)).or_default().push(awaited);
                }
            }
        }
        waits
    }

    /// The waits that every framework has, but that many traces do not show: a collective waits for
    /// the compute before it, and the optimizer and the next step wait for the collectives.
    fn implied(
        &self,
        own: &Stream<'_>,
        op: &Op,
        opens_stage: bool,
    ) -> impl Iterator<Item = TaskId> {
        let wanted = match (op.communicates, opens_stage) {
            (true, _) => 1,
            (_, true) => MAX_STREAMS,
            _ => 0,
        };
        let streams = self
            .list
            .iter()
            .take(MAX_STREAMS)
            .filter(move |one| one.device == own.device);
        let streams = streams.take(wanted).filter(move |one| one.id != own.id);
        streams.filter_map(move |stream| {
            let last = stream.last_before(op.correlation)?;
            let before = &stream.ops[(last - stream.first_task) as usize / 2];
            (op.communicates || before.communicates).then_some(last)
        })
    }

    /// Makes an operation's delay wait for the moments. The last of them gets the latency that was
    /// recorded, unless that is too long to be one.
    fn hold(&self, graph: &mut Graph, delay: TaskId, op: &Op, mut moments: Vec<Moment>) {
        let start_ns = op.span.start_ns;
        let slack_ns = |graph: &Graph, moment: &Moment| start_ns - graph.recorded_ns(*moment);
        if moments
            .iter()
            .all(|moment| slack_ns(graph, moment) > LATENCY_NS)
        {
            // Work that starts just as work of another stream ends was waiting for its event.
            let last = self.last_ended(graph, start_ns, op.correlation.saturating_add(1));
            let last = last
                .filter(|&id| id != delay + 1)
                .map(|id| Moment::after(id, 0.0));
            moments.extend(last.filter(|moment| slack_ns(graph, moment) <= LATENCY_NS));
        }
        let slacks = moments
            .iter()
            .map(|moment| slack_ns(graph, moment).max(0.0));
        let Some(least_ns) = slacks.reduce(f64::min) else {
            return;
        };
        if least_ns > LATENCY_NS {
            let task = &mut graph[delay];
            (task.start_ns, task.own_ns, task.is_unexplained) =
                (start_ns - least_ns, least_ns, true);
        }
        for moment in moments {
            let slack_ns = slack_ns(graph, &moment);
            let is_latency = slack_ns <= least_ns && least_ns <= LATENCY_NS;
            graph.depend(delay, moment.later(if is_latency { slack_ns } else { 0.0 }));
        }
    }
}

/// The point at which a call that began at `start_ns` had launched its work, by `at_ns`. A call that
/// waits does so only after the launch.
fn launched(graph: &Graph, chain: &Chain, start_ns: f64, at_ns: f64) -> Moment {
    let task = &graph[chain.task_at(graph, at_ns)];
    match task.role == Role::Sync && task.end_ns > start_ns {
        true => chain.action(graph, task.start_ns),
        false => chain.action(graph, at_ns),
    }
}
