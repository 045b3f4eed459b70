//! What a first pass learns of each thread: which one runs the loop, and which share CPUs.

use std::collections::BTreeSet;

use rustc_hash::FxHashMap;

use super::family::Family;
use super::spans::Span;
use crate::capture::Capture;

#[derive(Default)]
pub struct Thread {
    /// In the capture.
    pub id: u32,
    pub process: u32,
    pub stepper: usize,
    /// Its process descends from no stepping process, so it is counted with the first one.
    pub is_stray: bool,
    pid: u32,
    /// The main thread of the program that its process ran before.
    pub earlier: Option<u32>,
    pub is_main: bool,
    /// From its first event to its last.
    pub life: Option<(u64, u64)>,
    pub steps_optimizer: bool,
    /// Samples and calls in the model, and launches, other than in the backward pass.
    pub model_events: u64,
    pub events: u64,
    pub cpu_ns: u64,
    /// The weight of its last sample.
    pub sample_ns: u64,
    pub times_woken: u64,
    pub runs_python: bool,
    /// Since it was first seen in an event loop: its samples in one, less those outside.
    pub event_loop_lead: Option<i64>,
    pub cpus: BTreeSet<u32>,
    allowed_cpus: usize,
    /// Waits whose waker may yet come with a later piece.
    pub unwoken: Vec<Span>,
    /// The index of the set of CPUs that it competes for.
    pub pool: usize,
}

#[derive(Default)]
pub struct Threads {
    pub list: Vec<Thread>,
    /// By id in the capture.
    indices: FxHashMap<u32, u32>,
    /// A process wakes its parent only after its exit, so the engine records it again, as an
    /// outside waker. This maps that second thread id to the first.
    aliases: FxHashMap<u32, u32>,
    by_process: FxHashMap<u32, Vec<u32>>,
    /// By the parent's pid: the last sign of life of each child's main thread, in order.
    children: FxHashMap<u32, Vec<(u64, u32)>>,
}

impl Threads {
    pub fn new(capture: &Capture) -> Self {
        let (mut threads, mut recorded) = (Self::default(), FxHashMap::default());
        for (&id, thread) in &capture.threads {
            let Some(process) = capture.processes.get(&thread.process) else {
                continue;
            };
            let key = (process.pid, thread.tid, &thread.name);
            if !process.only_woke {
                recorded.insert(key, id);
            } else if let Some(&own) = recorded.get(&key) {
                threads.aliases.insert(id, own);
            }
        }
        threads
    }

    pub fn index(&mut self, capture: &Capture, owners: &FxHashMap<u32, usize>, id: u32) -> u32 {
        let id = self.aliases.get(&id).copied().unwrap_or(id);
        *self.indices.entry(id).or_insert_with(|| {
            let process = capture.process_of(id);
            let tid = capture.threads.get(&id).map(|thread| thread.tid);
            let stepper = process.and_then(|one| owners.get(&one.id).copied());
            let index = self.list.len() as u32;
            let thread = Thread {
                id,
                process: process.map_or(u32::MAX, |process| process.id),
                stepper: stepper.unwrap_or(0),
                is_stray: stepper.is_none(),
                pid: process.map_or(0, |process| process.pid),
                is_main: process.is_some_and(|process| Some(process.pid) == tid),
                allowed_cpus: process.map_or(0, |process| process.allowed_cpus as usize),
                ..Thread::default()
            };
            self.by_process
                .entry(thread.process)
                .or_default()
                .push(index);
            self.list.push(thread);
            index
        })
    }

    /// Links programs to the ones before them, and children to their parents. It needs every life.
    pub fn relate(&mut self, family: &Family<'_>) {
        let mut last_mains = FxHashMap::default();
        for process in family.recorded() {
            let earlier = last_mains.get(&process.pid).copied();
            for &index in self.by_process.get(&process.id).into_iter().flatten() {
                self.list[index as usize].earlier = earlier;
            }
            if let Some(main) = self.main_of(process.id)
                && let Some((_, last_ns)) = self.list[main as usize].life
            {
                last_mains.insert(process.pid, main);
                let children = self.children.entry(process.parent_pid).or_default();
                children.push((last_ns, main));
            }
        }
        self.children
            .values_mut()
            .for_each(|all| all.sort_unstable());
    }

    /// The child that ended last during a wait for children. An ordinary user's capture has no
    /// waker for such a wait.
    pub fn awaited_child(&self, wait: &Span) -> Option<u32> {
        let children = self.children.get(&self.list[wait.thread as usize].pid)?;
        let ended = &children[..children.partition_point(|child| child.0 <= wait.end_ns)];
        let &(last_ns, child) = ended.last()?;
        (last_ns > wait.start_ns).then_some(child)
    }

    fn of_process(&self, process: u32) -> impl Iterator<Item = u32> + Clone {
        self.by_process.get(&process).into_iter().flatten().copied()
    }

    pub fn main_of(&self, process: u32) -> Option<u32> {
        (self.of_process(process)).find(|&index| self.list[index as usize].is_main)
    }

    /// The thread that runs the loop in one program.
    pub fn loop_thread_in(&self, process: u32) -> Option<u32> {
        self.loop_thread_among(self.of_process(process))
    }

    /// The thread that runs the loop of a stepping process with no steps, which may be in any of
    /// its processes. A rank's loop is never in a process that descends from no rank, such as the
    /// launcher.
    pub fn loop_thread_of(&self, stepper: usize, is_rank: bool) -> Option<u32> {
        let own = (0..).zip(&self.list);
        let own = own.filter(|(_, one)| one.stepper == stepper && !(is_rank && one.is_stray));
        self.loop_thread_among(own.map(|(index, _)| index))
    }

    fn loop_thread_among(&self, indices: impl Iterator<Item = u32> + Clone) -> Option<u32> {
        let own = || {
            let threads = indices.clone().map(|at| (at, &self.list[at as usize]));
            threads.filter(|(_, one)| one.life.is_some())
        };
        let most_ns = own().map(|(_, one)| one.cpu_ns).max()?;
        let best = own().max_by_key(|(_, one)| {
            // A main thread that only waits for the end of the job is not its loop.
            let is_active = one.cpu_ns >= most_ns / 10 || one.times_woken >= 5;
            let is_loop = one.is_main && is_active;
            let is_first = std::cmp::Reverse((is_loop && one.runs_python).then_some(one.process));
            let model_events = if one.model_events * 50 > one.events {
                one.model_events
            } else {
                0
            };
            let kind = (is_loop && one.runs_python, is_loop);
            (
                one.steps_optimizer,
                model_events,
                kind,
                is_first,
                one.cpu_ns,
                one.events,
            )
        });
        best.map(|(index, _)| index)
    }

    /// Puts processes that were seen on a common CPU in one pool, and gives each pool's size.
    pub fn pool(&mut self) -> Vec<usize> {
        let mut by_process = FxHashMap::<u32, BTreeSet<u32>>::default();
        for thread in &self.list {
            by_process
                .entry(thread.process)
                .or_default()
                .extend(&thread.cpus);
        }
        let mut pools: Vec<BTreeSet<u32>> = Vec::new();
        for cpus in by_process.values().filter(|cpus| !cpus.is_empty()) {
            let shared = pools.extract_if(.., |pool| !pool.is_disjoint(cpus));
            let merged = shared.flatten().chain(cpus.iter().copied()).collect();
            pools.push(merged);
        }
        // Threads that were never sampled crowd no one.
        let mut sizes = Vec::from_iter(pools.iter().map(BTreeSet::len).chain([usize::MAX]));
        for thread in &mut self.list {
            let cpu = by_process[&thread.process].first();
            let pool = pools
                .iter()
                .position(|pool| cpu.is_some_and(|cpu| pool.contains(cpu)));
            thread.pool = pool.unwrap_or(pools.len());
            // Other programs can keep a job off CPUs that it may use.
            sizes[thread.pool] = thread.allowed_cpus.max(sizes[thread.pool]);
        }
        sizes
    }
}
