//! Builds the graph of the chosen ranks and steps.

use std::collections::BTreeMap;
use std::sync::Arc;

use itertools::Itertools;
use profd_frameworks::cause::{Cause, Phase};
use profd_frameworks::known::cpython::POOL_WORKER;
use rustc_hash::FxHashMap;

use super::gather::{self, Gathered, Labeller};
use super::graph::{Graph, Label, Moment, Role, Task, TaskId};
use super::ranks::{self, Rank};
use super::streams::Streams;
use super::threads::{Chain, Threads};
use super::what::What;
use super::window::{self, Window};
use crate::aggregates::{Aggregates, Collective};
use crate::site::Sites;
use crate::{Error, IndexSet};

/// The number of events is only estimated, so a window may hold this many times too many.
const OVERSHOOT: usize = 2;
/// A window with more is cut to a quarter, up to this often.
const ATTEMPTS: u32 = 4;

#[derive(Clone, Copy, PartialEq)]
pub enum LaneKind {
    Loop,
    /// A thread that fills a queue for the loop, such as a loader's worker.
    Supplier,
    /// A thread that waits for a task in most steps, such as one of a pool.
    Helper,
    Thread,
    Stream,
}

/// A thread or a stream.
pub struct Lane {
    /// An index of the model's members.
    pub member: usize,
    pub kind: LaneKind,
    /// A pid and a tid, or a device and a stream.
    pub key: (u32, u32),
    /// The tasks that it has to get through for the modelled steps.
    pub tasks: std::ops::Range<TaskId>,
}

/// A stepping process that is modelled.
pub struct Member {
    pub window: Window,
    /// The instants at which its first step starts and each step ends.
    pub boundaries: Vec<TaskId>,
}

pub struct Model<'a> {
    pub aggregates: &'a Aggregates<'a>,
    pub graph: Graph,
    pub lanes: Vec<Lane>,
    pub members: Vec<Member>,
    /// The kernels that communicate.
    pub kernels: Vec<(Collective, TaskId)>,
    /// What the tasks' labels and names refer to.
    pub sites: Sites,
    pub names: IndexSet<Arc<str>>,
}

impl<'a> Model<'a> {
    /// `wanted` are stepping processes to include, and the tasks' labels say which of the at most
    /// 32 `patterns` they match. It has no members if there is nothing to replay.
    pub fn of(
        aggregates: &'a Aggregates<'a>,
        wanted: &[usize],
        patterns: &[What],
    ) -> Result<Self, Error> {
        Self::of_piece(aggregates, wanted, patterns, 0.0)
    }

    /// If one step has too many events, `position` says which piece of it to take, from 0 to 1.
    pub fn of_piece(
        aggregates: &'a Aggregates<'a>,
        wanted: &[usize],
        patterns: &[What],
        position: f64,
    ) -> Result<Self, Error> {
        let ranks = window::ranks(aggregates, wanted);
        for attempt in 0..ATTEMPTS {
            let budget = window::EVENTS >> (2 * attempt);
            let windows = window::choose(aggregates, &ranks, budget, position);
            if let Some(model) = Self::of_windows(aggregates, &windows, patterns)? {
                return Ok(model);
            }
        }
        Ok(Builder::default().finish(
            aggregates,
            Labeller::new(patterns, aggregates.sites.user_code()),
        ))
    }

    /// None if they hold too many events.
    fn of_windows(
        aggregates: &'a Aggregates<'a>,
        windows: &[Window],
        patterns: &[What],
    ) -> Result<Option<Self>, Error> {
        let mut windows = Vec::from_iter(windows.iter().filter(|one| {
            aggregates.steppers[one.stepper].thread.is_some()
                || !aggregates.steppers[one.stepper].devices.is_empty()
        }));
        windows.sort_by_key(|window| window.stepper);
        let members = (windows.iter().enumerate())
            .map(|(at, &one)| (at, one, &aggregates.steppers[one.stepper]));
        let members = Vec::from_iter(members);
        let mut labeller = Labeller::new(patterns, aggregates.sites.user_code());
        let (mut builder, mut room) = (Builder::default(), OVERSHOOT * window::EVENTS);
        for members in members.chunk_by(|a, b| std::ptr::eq(a.2.capture, b.2.capture)) {
            let found = gather::read(members, &mut labeller, room)?;
            let Some(left) = room.checked_sub(found.events) else {
                return Ok(None);
            };
            room = left;
            builder.add_capture(found, members, &labeller.sites);
        }
        ranks::link_kernels(&mut builder.graph, aggregates, &builder.kernels)
            .map_err(Error::Temporary)?;
        ranks::link_waits(&mut builder.graph, aggregates, &builder.ranks);
        Ok(Some(builder.finish(aggregates, labeller)))
    }

    /// The index of the member that models a stepping process.
    pub fn member_of(&self, stepper: usize) -> Option<usize> {
        self.members
            .iter()
            .position(|one| one.window.stepper == stepper)
    }

    /// The index of the stepping process that a task works for.
    pub fn stepper_of(&self, task: &Task) -> usize {
        self.members[self.lanes[task.lane as usize].member]
            .window
            .stepper
    }

    /// Counts from 1. None for a task outside the modelled steps.
    pub fn step_of(&self, task: &Task) -> Option<usize> {
        let lane = &self.lanes[task.lane as usize];
        let boundaries = &self.members[lane.member].boundaries;
        let step = match lane.kind {
            LaneKind::Stream => task.step as usize,
            _ => boundaries.partition_point(|&id| self.graph[id].end_ns <= task.start_ns),
        };
        (1..boundaries.len()).contains(&step).then_some(step)
    }

    pub fn is_of_loop(&self, task: &Task) -> bool {
        self.lanes[task.lane as usize].kind == LaneKind::Loop
    }

    /// Whether the loop waits there for a supplier.
    pub fn waits_for_input(&self, task: &Task) -> bool {
        let site = &self.sites[task.label.site];
        task.role == Role::Wait
            && self.is_of_loop(task)
            && (site.phase == Phase::Data || site.wait == Cause::Queue)
    }
}

#[derive(Default)]
struct Builder {
    graph: Graph,
    lanes: Vec<Lane>,
    members: Vec<Member>,
    ranks: Vec<Rank>,
    kernels: Vec<(Collective, TaskId)>,
}

impl Builder {
    fn add_capture(&mut self, mut found: Gathered, members: &[gather::Member<'_>], sites: &Sites) {
        let loops = BTreeMap::from_iter(members.iter().map(|&(member, _, stepper)| {
            let key = stepper
                .thread
                .and_then(|id| gather::thread_key(stepper.capture, id));
            let is_own = |key: &_| {
                found
                    .threads
                    .get(key)
                    .is_none_or(|one| one.member == member)
            };
            let key = key.filter(is_own).unwrap_or((u32::MAX, member as u32));
            found.threads.entry(key).or_default().member = member;
            (member, key)
        }));
        found.put_in_order();
        let found = &found;
        let first_stream = self.lanes.len() + found.threads.len();
        let processes = Streams::add_all(&mut self.graph, found, first_stream as u32);
        let mut syncs = FxHashMap::default();
        (processes.iter()).for_each(|streams| streams.find_syncs(&self.graph, &mut syncs));
        let boundaries = |window: &Window| {
            Vec::from_iter(window.boundaries.iter().map(|&ns| found.relative(ns)))
        };
        for streams in &processes {
            let (member, window, _) = members[streams.list[0].member - members[0].0];
            let (key, times) = (loops[&member], boundaries(window));
            streams.infer_syncs(
                &self.graph,
                &found.threads[&key],
                &times,
                syncs.entry(key).or_default(),
            );
        }
        let threads = Threads {
            found,
            sites,
            loops: &loops,
        };
        let chains = threads.add(&mut self.graph, self.lanes.len() as u32, syncs);
        for ((key, thread), chain) in found.threads.iter().zip(chains.values()) {
            let window = members[thread.member - members[0].0].1;
            let kind = match loops[&thread.member] == *key {
                true => LaneKind::Loop,
                false if supplies(chain.tasks(&self.graph), sites) => LaneKind::Supplier,
                false if helps(chain.tasks(&self.graph), sites, window) => LaneKind::Helper,
                false => LaneKind::Thread,
            };
            let (member, tasks) = (thread.member, chain.0.clone());
            self.lanes.push(Lane {
                member,
                kind,
                key: *key,
                tasks,
            });
        }
        self.lanes
            .extend(found.streams.iter().map(|(key, &(member, _))| Lane {
                member,
                kind: LaneKind::Stream,
                key: (key.1, key.2),
                tasks: 0..0,
            }));
        for &(member, window, stepper) in members {
            let own_loop = &chains[&loops[&member]];
            let times = boundaries(window);
            let boundaries = self.add_boundaries(own_loop, &times);
            for streams in processes.iter().filter(|one| one.list[0].member == member) {
                streams.link(&mut self.graph, &chains, own_loop, sites, &times);
                self.add_streams(streams, &boundaries);
            }
            let numbers = stepper.periods[window.periods.clone()]
                .iter()
                .map(|one| one.number);
            self.ranks.push(Rank {
                stepper: window.stepper,
                capture: members[0].0,
                own_loop: own_loop.clone(),
                step_ends: numbers.zip(times[1..].iter().copied()).collect(),
            });
            let window = window.clone();
            self.members.push(Member { window, boundaries });
        }
    }

    fn add_boundaries(&mut self, own_loop: &Chain, times: &[f64]) -> Vec<TaskId> {
        let lane = self.graph[own_loop.0.start].lane;
        let boundary = |&ns: &f64| {
            let id = self
                .graph
                .add(Task::new(Role::Instant, lane, Label::default(), (ns, ns)));
            self.graph.depend(id, own_loop.position(&self.graph, ns));
            id
        };
        times.iter().map(boundary).collect()
    }

    /// A step is not over until the GPU is no further behind than it was in the recording.
    /// Otherwise a faster loop would seem to gain by running ahead.
    fn add_streams(&mut self, streams: &Streams<'_>, boundaries: &[TaskId]) {
        for stream in &streams.list {
            let launches = stream.ops.iter().enumerate().filter_map(|(at, op)| {
                let start_ns = streams.launch_of(op)?.span.start_ns;
                let step = boundaries.partition_point(|&id| self.graph[id].end_ns <= start_ns);
                (1..boundaries.len())
                    .contains(&step)
                    .then_some((step, stream.task(at)))
            });
            let launches = Vec::from_iter(launches);
            (launches.iter()).for_each(|&(step, id)| self.graph[id].step = step as u32);
            for (&(step, id), next) in launches
                .iter()
                .zip(launches.iter().skip(1).map(Some).chain([None]))
            {
                if next.is_none_or(|next| next.0 != step) {
                    let behind_ns = self.graph[id].end_ns - self.graph[boundaries[step]].end_ns;
                    self.graph
                        .depend(boundaries[step], Moment::after(id, -behind_ns.max(0.0)));
                }
            }
            if let Some((first, last)) = launches.iter().map(|one| one.1).minmax().into_option() {
                self.lanes[self.graph[first].lane as usize].tasks = first..last + 1;
            }
            let ops = stream.ops.iter().enumerate();
            (self.kernels)
                .extend(ops.filter_map(|(at, op)| Some((op.collective?, stream.task(at)))));
        }
    }

    fn finish<'a>(mut self, aggregates: &'a Aggregates<'a>, labeller: Labeller<'_>) -> Model<'a> {
        self.graph.finish();
        Model {
            aggregates,
            graph: self.graph,
            lanes: self.lanes,
            members: self.members,
            kernels: self.kernels,
            sites: labeller.sites,
            names: labeller.names,
        }
    }
}

/// Whether a thread loads data, or sleeps until there is room in a queue.
fn supplies(tasks: &[Task], sites: &Sites) -> bool {
    tasks.iter().any(|task| {
        let site = &sites[task.label.site];
        let puts = site
            .callee
            .as_deref()
            .is_some_and(|name| name.contains("put ("));
        site.phase == Phase::Data || task.role == Role::Wait && site.wait == Cause::Queue && puts
    })
}

fn helps(tasks: &[Task], sites: &Sites, window: &Window) -> bool {
    let is_idle = |task: &&Task| {
        let site = &sites[task.label.site];
        task.role == Role::Wait
            && !task.is_unexplained
            && (site.wait == Cause::Queue || !site.is_users && site.tags.contains(POOL_WORKER))
    };
    window.steps > 1.0 && 2.0 * tasks.iter().filter(is_idle).count() as f64 >= window.steps
}
