//! Turns each thread's time into a chain of tasks, and ties its waits to the threads that ended them.

use std::collections::BTreeMap;
use std::ops::Range;

use profd_capture::model::WaitState;
use profd_frameworks::cause::{Cause, Phase};
use rustc_hash::FxHashMap;

use super::gather::{Gathered, OffCpu, Span, Thread, ThreadKey};
use super::graph::{Graph, Label, Moment, Role, Task, TaskId};
use crate::site::{NOWHERE, SiteId, Sites};

/// A thread that waits at one place for less of its time only meets contention there, as for an
/// allocator's lock. Such waits keep their length, and do not tie it to the other thread's pace.
const LEAST_DEPENDENCE: f64 = 0.02;
/// Waits at one place that are less far apart, and of which only the last is woken, are one wait
/// with a timeout.
const RETRY_NS: f64 = 1e6;
/// In a capture with waits, a sample stands for at most this many times its weight on each side.
const SAMPLE_REACH: f64 = 8.0;
/// The GIL's holder is looked for among this many threads of a process.
const MOST_HOLDERS: usize = 128;

/// A time in which a thread does not run by itself.
#[derive(Clone)]
pub struct Pause {
    pub span: Span,
    pub role: Role,
    /// The thread that ended it, and when.
    pub waker: Option<(ThreadKey, f64)>,
    /// What it waits for on the GPU.
    pub moments: Vec<Moment>,
    pub is_unexplained: bool,
}

impl Pause {
    pub fn new(role: Role, span: Span) -> Self {
        Self {
            span,
            role,
            waker: None,
            moments: Vec::new(),
            is_unexplained: false,
        }
    }
}

/// The tasks of one thread, in order. The first is the instant at which it starts.
#[derive(Clone)]
pub struct Chain(pub Range<TaskId>);

impl Chain {
    pub fn tasks<'a>(&self, graph: &'a Graph) -> &'a [Task] {
        &graph.tasks[self.0.start as usize..self.0.end as usize]
    }

    pub fn task_at(&self, graph: &Graph, time_ns: f64) -> TaskId {
        let before = (self.tasks(graph)).partition_point(|task| task.end_ns < time_ns);
        (self.0.start + before as TaskId).min(self.0.end - 1)
    }

    /// The point that the thread had reached at a time.
    pub fn position(&self, graph: &Graph, time_ns: f64) -> Moment {
        let id = self.task_at(graph, time_ns);
        let task = &graph[id];
        let inside_ns = time_ns.max(task.start_ns).min(task.end_ns);
        Moment {
            task: id,
            fraction: (inside_ns - task.start_ns) / task.ns().max(f64::MIN_POSITIVE),
            lag_ns: time_ns - inside_ns,
        }
    }

    /// The point at which it did something. In the middle of a wait it does nothing, so what
    /// happens then follows from the point at which it began to wait.
    pub fn action(&self, graph: &Graph, time_ns: f64) -> Moment {
        let position = self.position(graph, time_ns);
        let task = &graph[position.task];
        let waits = matches!(
            task.role,
            Role::Wait | Role::HandOff | Role::Sync | Role::Collective
        );
        match task.previous.filter(|_| waits && time_ns < task.end_ns) {
            Some(previous) => Moment::after(previous, time_ns - task.start_ns),
            None => position,
        }
    }
}

pub struct Threads<'a> {
    pub found: &'a Gathered,
    pub sites: &'a Sites,
    /// For each window, the thread of its loop.
    pub loops: &'a BTreeMap<usize, ThreadKey>,
}

impl Threads<'_> {
    /// `syncs` are the threads' waits for the GPU. The threads get the lanes from `first_lane` on.
    pub fn add(
        &self,
        graph: &mut Graph,
        first_lane: u32,
        mut syncs: FxHashMap<ThreadKey, Vec<Pause>>,
    ) -> BTreeMap<ThreadKey, Chain> {
        let (mut chains, mut woken) = (BTreeMap::new(), Vec::new());
        let edges = BTreeMap::from_iter(
            (self.loops.iter()).map(|(&member, key)| (member, edges_of(&self.found.threads[key]))),
        );
        for (lane, (&key, thread)) in (first_lane..).zip(&self.found.threads) {
            let is_loop = self.loops[&thread.member] == key;
            let others = match self.found.has_waits {
                true => self.waits(thread, is_loop),
                false if is_loop => self.hand_offs(key, &edges[&thread.member]),
                false => self.turns(thread, &edges[&thread.member]),
            };
            let pauses = overlay(syncs.remove(&key).unwrap_or_default(), others, thread);
            let first = graph.next_id();
            self.add_chain(graph, lane, thread, is_loop, &pauses, &mut woken);
            chains.insert(key, Chain(first..graph.next_id()));
        }
        for (key, chain) in &chains {
            let own_loop = self.loops[&self.found.threads[key].member];
            if own_loop != *key {
                let start = chains[&own_loop].action(graph, graph[chain.0.start].start_ns);
                graph.depend(chain.0.start, start);
            }
        }
        for (id, waker, time_ns) in woken {
            link(graph, id, &chains[&waker], time_ns);
        }
        for (key, chain) in &chains {
            let siblings = chains.range((key.0, 0)..=(key.0, u32::MAX));
            let others = siblings.filter(|one| one.0 != key).map(|one| one.1);
            self.tie_to_gil_holders(graph, chain, &Vec::from_iter(others.take(MOST_HOLDERS)));
        }
        chains
    }

    /// Making the GIL's holder faster shortens the wait too. A wait that times out has no waker, so
    /// the holder is taken to be the thread that runs Python meanwhile.
    fn tie_to_gil_holders(&self, graph: &mut Graph, chain: &Chain, others: &[&Chain]) {
        for id in chain.0.clone() {
            let wait = graph[id];
            if wait.role != Role::Gil {
                continue;
            }
            let middle_ns = wait.start_ns.midpoint(wait.end_ns);
            let tasks = others
                .iter()
                .map(|one| &graph[one.task_at(graph, middle_ns)]);
            let running = tasks.filter(|task| {
                matches!(task.role, Role::Run | Role::Ready)
                    && (task.start_ns..task.end_ns).contains(&middle_ns)
            });
            let holder =
                running.min_by_key(|task| self.sites[task.label.site].cause != Cause::Python);
            let matches = holder.map_or(0, |task| task.label.matches);
            let is_waking = id + 1 < chain.0.end && graph[id + 1].role == Role::Ready;
            (id..=id + TaskId::from(is_waking)).for_each(|id| graph[id].label.matches |= matches);
        }
    }

    fn waits(&self, thread: &Thread, is_loop: bool) -> Vec<Pause> {
        let waits = joined(&thread.waits);
        let mut by_site = FxHashMap::<SiteId, f64>::default();
        for OffCpu { span, .. } in &waits {
            *by_site.entry(span.label.site).or_default() += span.end_ns - span.start_ns;
        }
        let pause = |&OffCpu { span, state, waker }: &OffCpu| {
            let site = &self.sites[span.label.site];
            let waker = waker.filter(|waker| self.found.threads.contains_key(waker));
            let is_large = by_site[&span.label.site] >= LEAST_DEPENDENCE * self.found.end_ns;
            let role = match (state, site.wait) {
                (WaitState::Runnable | WaitState::Throttled, _) => Role::Ready,
                (WaitState::Gil, _) => Role::Gil,
                (_, Cause::Communication) if is_loop => Role::Collective,
                (_, Cause::Sleep | Cause::FileIo | Cause::ThreadPool) => Role::Sleep,
                _ if !is_large => Role::Sleep,
                _ if site.hands_off && waker.is_some() => Role::HandOff,
                _ => Role::Wait,
            };
            let is_woken = matches!(role, Role::Wait | Role::HandOff);
            Pause {
                waker: (waker.filter(|_| is_woken)).map(|waker| (waker, span.end_ns)),
                is_unexplained: role == Role::Wait && waker.is_none() || role == Role::Collective,
                ..Pause::new(role, span)
            }
        };
        waits.iter().map(pause).collect()
    }

    /// With no record of waits, the loop is taken to wait wherever it makes no call while another
    /// thread runs the backward pass. `edges` are the starts and ends of its calls.
    fn hand_offs(&self, own: ThreadKey, edges: &[f64]) -> Vec<Pause> {
        let mut pauses = BTreeMap::new();
        let is_backward = |call: &Span| self.sites[call.label.site].phase == Phase::Backward;
        let siblings = self.found.threads.range((own.0, 0)..=(own.0, u32::MAX));
        for (&key, thread) in siblings.filter(|(key, _)| **key != own) {
            for call in thread.calls.iter().filter(|call| is_backward(call)) {
                let at = edges.partition_point(|&ns| ns <= call.start_ns);
                let start_ns = at.checked_sub(1).map_or(0.0, |at| edges[at]);
                let end_ns = edges.get(at).copied().unwrap_or(self.found.end_ns);
                let label = Label::default();
                let span = Span {
                    start_ns,
                    end_ns,
                    label,
                };
                let pause = pauses.entry(at).or_insert(Pause::new(Role::HandOff, span));
                let until_ns = call.end_ns.min(end_ns);
                if pause.waker.is_none_or(|(_, ns)| ns < until_ns) {
                    pause.waker = Some((key, until_ns));
                }
            }
        }
        pauses.into_values().collect()
    }

    /// With no record of waits, another thread is taken to wait for the loop wherever the loop
    /// starts or ends a call between two of its calls.
    fn turns(&self, thread: &Thread, loop_edges: &[f64]) -> Vec<Pause> {
        let (mut pauses, mut start_ns) = (Vec::new(), f64::INFINITY);
        for call in &thread.calls {
            let before = &loop_edges[..loop_edges.partition_point(|&ns| ns <= call.start_ns)];
            if let Some(&end_ns) = before.last().filter(|&&ns| ns > start_ns) {
                let label = Label::default();
                let span = Span {
                    start_ns,
                    end_ns,
                    label,
                };
                pauses.push(Pause {
                    waker: Some((self.loops[&thread.member], end_ns)),
                    ..Pause::new(Role::HandOff, span)
                });
            }
            start_ns = if start_ns.is_finite() {
                start_ns.max(call.end_ns)
            } else {
                call.end_ns
            };
        }
        pauses
    }

    fn add_chain(
        &self,
        graph: &mut Graph,
        lane: u32,
        thread: &Thread,
        is_loop: bool,
        pauses: &[Pause],
        woken: &mut Vec<(TaskId, ThreadKey, f64)>,
    ) {
        let spans = (thread.samples.iter().chain(&thread.calls))
            .chain(thread.waits.iter().map(|wait| &wait.span));
        let life = spans.fold((self.found.end_ns, 0.0f64), |life, span| {
            (life.0.min(span.start_ns), life.1.max(span.end_ns))
        });
        let (mut now_ns, last_ns) = match is_loop {
            true => (0.0, self.found.end_ns),
            false => (life.0.max(0.0), life.1.min(self.found.end_ns)),
        };
        let coats = match self.found.is_imported {
            true => innermost(&thread.calls),
            false => self.sampled(thread, pauses),
        };
        let mut previous = graph.add(Task::new(
            Role::Instant,
            lane,
            Label::default(),
            (now_ns, now_ns),
        ));
        let mut add = |graph: &mut Graph, task: Task| {
            previous = graph.add(Task {
                previous: Some(previous),
                ..task
            });
            previous
        };
        // The times that it is given never go back.
        let mut coats = coats.into_iter().peekable();
        let mut coat_at = |time_ns: f64| {
            while coats.next_if(|coat| coat.0 <= time_ns).is_some() {}
            (coats.peek().copied()).unwrap_or((f64::INFINITY, Label::default()))
        };
        for pause in pauses.iter().map(Some).chain([None]) {
            let until_ns = pause.map_or(last_ns, |pause| pause.span.start_ns.min(last_ns));
            while now_ns < until_ns {
                let (end_ns, label) = coat_at(now_ns);
                let times = (now_ns, end_ns.min(until_ns));
                // A trace of a job on the CPU shows its waits for other ranks only as calls.
                let communicates = self.sites[label.site].phase == Phase::Communication;
                let is_collective = communicates
                    && is_loop
                    && self.found.is_imported
                    && self.found.streams.is_empty();
                let role = if is_collective {
                    Role::Collective
                } else {
                    Role::Run
                };
                add(graph, Task::new(role, lane, label, times));
                now_ns = times.1;
            }
            let Some(pause) = pause.filter(|pause| pause.span.end_ns.min(last_ns) > now_ns) else {
                continue;
            };
            let times = (now_ns, pause.span.end_ns.min(last_ns));
            let label = match pause.span.label.site {
                NOWHERE if self.found.is_imported => coat_at(now_ns).1,
                _ => pause.span.label,
            };
            let task = Task {
                is_unexplained: pause.is_unexplained,
                ..Task::new(pause.role, lane, label, times)
            };
            let id = add(graph, task);
            // What a wait was cut short of is not waited for.
            let cut_ns = pause.span.end_ns - times.1;
            (pause.moments.iter()).for_each(|moment| graph.depend(id, moment.later(-cut_ns)));
            woken.extend(pause.waker.map(|(waker, ns)| (id, waker, ns.min(times.1))));
            now_ns = times.1;
        }
    }

    /// Shares the time on a CPU out among the samples: each instant goes to the nearest one that
    /// no pause separates it from or, if there is none, to the nearest in CPU time.
    fn sampled(&self, thread: &Thread, pauses: &[Pause]) -> Vec<Coat> {
        let mut runs = Vec::new();
        let mut start_ns = 0.0;
        for span in pauses.iter().map(|pause| pause.span) {
            runs.extend((start_ns < span.start_ns).then_some((start_ns, span.start_ns)));
            start_ns = span.end_ns;
        }
        runs.push((start_ns, self.found.end_ns.max(start_ns)));
        // The samples that fell in a run, each with the CPU time before it.
        let (mut samples, mut cpu_ns) = (Vec::<(f64, &Span)>::new(), 0.0);
        let index = |ns: f64| thread.samples.partition_point(|one| one.start_ns < ns);
        let runs = Vec::from_iter(runs.into_iter().map(|(start_ns, end_ns)| {
            let (first, offset_ns) = (samples.len(), cpu_ns - start_ns);
            let own = &thread.samples[index(start_ns)..index(end_ns)];
            samples.extend(own.iter().map(|one| (one.start_ns + offset_ns, one)));
            cpu_ns += end_ns - start_ns;
            (first..samples.len(), offset_ns, start_ns, end_ns)
        }));
        let reach = if self.found.has_waits {
            SAMPLE_REACH
        } else {
            1.0
        };
        let reach_ns = |sample: &Span| reach * (sample.end_ns - sample.start_ns);
        let mut coats = Vec::<Coat>::new();
        let mut paint = |end_ns: f64, label: Label| match coats.last_mut() {
            Some(last) if end_ns <= last.0 => {}
            Some(last) if last.1 == label => last.0 = end_ns,
            _ => coats.push((end_ns, label)),
        };
        for (own, offset_ns, start_ns, end_ns) in runs {
            if own.is_empty() {
                let distance =
                    |one: &(f64, &Span)| (one.0 - offset_ns - start_ns.midpoint(end_ns)).abs();
                let around = samples[own.start.saturating_sub(1)..].iter().take(2);
                let nearest = around.min_by(|a, b| distance(a).total_cmp(&distance(b)));
                let nearest = nearest.filter(|one| distance(one) <= reach_ns(one.1));
                paint(end_ns, nearest.map_or(Label::default(), |one| one.1.label));
                continue;
            }
            let own = &samples[own];
            for (at, (_, sample)) in own.iter().enumerate() {
                let next = own.get(at + 1);
                let until_ns =
                    next.map_or(end_ns, |next| sample.start_ns.midpoint(next.1.start_ns));
                let unseen_ns = sample.start_ns - reach_ns(sample);
                if unseen_ns > start_ns {
                    paint(unseen_ns, Label::default());
                }
                paint(
                    until_ns.min(sample.start_ns + reach_ns(sample)),
                    sample.label,
                );
                paint(until_ns, Label::default());
            }
        }
        coats
    }
}

/// What a thread runs from the end of the coat before until this time.
type Coat = (f64, Label);

/// The calls come in order of their starts, the outer one first.
fn innermost(calls: &[Span]) -> Vec<Coat> {
    let (mut coats, mut open) = (Vec::<Coat>::new(), Vec::<&Span>::new());
    let mut paint = |end_ns: f64, label: Label| {
        if coats.last().is_none_or(|last| last.0 < end_ns) {
            coats.push((end_ns, label));
        }
    };
    for call in calls.iter().map(Some).chain([None]) {
        let start_ns = call.map_or(f64::INFINITY, |call| call.start_ns);
        while let Some(ended) = open.pop_if(|last| last.end_ns <= start_ns) {
            paint(ended.end_ns, ended.label);
        }
        paint(
            start_ns,
            open.last().map_or(Label::default(), |last| last.label),
        );
        open.extend(call);
    }
    coats
}

fn edges_of(thread: &Thread) -> Vec<f64> {
    let edges = (thread.calls.iter()).flat_map(|call| [call.start_ns, call.end_ns]);
    let mut edges = Vec::from_iter(edges);
    edges.sort_by(f64::total_cmp);
    edges
}

/// Joins the pieces of waits that the end of a step or a timeout has cut up.
fn joined(waits: &[OffCpu]) -> Vec<OffCpu> {
    let mut whole = Vec::<OffCpu>::new();
    for wait in waits.iter().rev() {
        let is_piece = |later: &OffCpu| {
            let apart_ns = later.span.start_ns - wait.span.end_ns;
            (later.state, later.span.label) == (wait.state, wait.span.label)
                && wait.waker.is_none()
                && (apart_ns <= 0.0 || later.waker.is_some() && apart_ns < RETRY_NS)
        };
        // After a timeout, the thread waits for a CPU before it sleeps again.
        let ready = (whole.iter().rev().take(2)).take_while(|one| one.state == WaitState::Runnable);
        let sleeps = matches!(wait.state, WaitState::Blocked | WaitState::Gil);
        let kept = whole.len() - if sleeps { ready.count() } else { 0 };
        if whole[..kept].last().is_some_and(is_piece) {
            whole.truncate(kept);
            whole[kept - 1].span.start_ns = wait.span.start_ns;
        } else {
            whole.push(*wait);
        }
    }
    whole.reverse();
    whole
}

/// The waits for the GPU, and the parts of the other pauses that lie outside them, in order and
/// apart. A wait for the GPU takes the stack of a sample or a sleep inside it.
fn overlay(mut syncs: Vec<Pause>, others: Vec<Pause>, thread: &Thread) -> Vec<Pause> {
    syncs.sort_by(|a, b| a.span.start_ns.total_cmp(&b.span.start_ns));
    syncs.dedup_by(|later, earlier| later.span.start_ns < earlier.span.end_ns);
    for Pause { span, .. } in syncs.iter_mut() {
        let sample = (thread.samples).get(
            thread
                .samples
                .partition_point(|one| one.start_ns < span.start_ns),
        );
        let wait = (thread.waits).get(
            thread
                .waits
                .partition_point(|one| one.span.start_ns < span.start_ns),
        );
        let mut seen = sample.into_iter().chain(wait.map(|wait| &wait.span));
        span.label =
            (seen.find(|one| one.start_ns < span.end_ns)).map_or(span.label, |one| one.label);
    }
    let (mut all, mut reached_ns) = (Vec::new(), f64::NEG_INFINITY);
    for mut pause in others {
        let next = syncs.partition_point(|sync| sync.span.end_ns <= pause.span.start_ns);
        let mut after = syncs[next..].iter().map(|sync| sync.span).peekable();
        let covering = after.next_if(|sync| sync.start_ns <= pause.span.start_ns);
        let start_ns = covering.map_or(pause.span.start_ns, |sync| sync.end_ns);
        pause.span.start_ns = start_ns.max(reached_ns);
        pause.span.end_ns = (after.next()).map_or(pause.span.end_ns, |sync| {
            sync.start_ns.min(pause.span.end_ns)
        });
        if pause.span.start_ns < pause.span.end_ns {
            reached_ns = pause.span.end_ns;
            all.push(pause);
        }
    }
    all.append(&mut syncs);
    all.sort_by(|a, b| a.span.start_ns.total_cmp(&b.span.start_ns));
    all
}

/// Ties a wait to the thread that ended it.
fn link(graph: &mut Graph, id: TaskId, waker: &Chain, time_ns: f64) {
    let wait = graph[id];
    // A new process wakes its parent before it is first seen, and says nothing of why it took so long.
    if time_ns < graph[waker.0.start].start_ns {
        return;
    }
    graph.depend(id, waker.action(graph, time_ns));
    if wait.role == Role::HandOff && wait.label.matches != 0 {
        // Work that is handed off is done inside the calls of the thread that waits for it.
        for helper in waker.task_at(graph, wait.start_ns)..=waker.task_at(graph, time_ns) {
            if graph[helper].end_ns > wait.start_ns {
                graph[helper].label.matches |= wait.label.matches;
            }
        }
    }
}
