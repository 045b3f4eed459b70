//! What a first pass learns of each thread: which one runs the loop, and which share CPUs.

use std::collections::BTreeSet;

use rustc_hash::FxHashMap;

use super::spans::Span;
use crate::recording::Capture;

#[derive(Default)]
pub struct Thread {
    /// In the capture.
    pub id: u32,
    pub process: u32,
    pub lead: usize,
    pub is_main: bool,
    /// From its first event to its last.
    pub life: Option<(u64, u64)>,
    pub steps_optimizer: bool,
    /// Samples and calls in the model, and launches, other than in the backward pass.
    pub model_events: u64,
    pub events: u64,
    pub cpu_ns: u64,
    pub times_woken: u64,
    pub runs_python: bool,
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
    indices: FxHashMap<u32, u32>,
}

impl Threads {
    pub fn index(&mut self, capture: &Capture, owners: &FxHashMap<u32, usize>, id: u32) -> u32 {
        *self.indices.entry(id).or_insert_with(|| {
            let process = capture.process_of(id);
            let tid = capture.threads.get(&id).map(|thread| thread.tid);
            self.list.push(Thread {
                id,
                process: process.map_or(u32::MAX, |process| process.id),
                lead: process
                    .and_then(|one| owners.get(&one.id).copied())
                    .unwrap_or(0),
                is_main: process.is_some_and(|process| Some(process.pid) == tid),
                allowed_cpus: process.map_or(0, |process| process.allowed_cpus as usize),
                ..Thread::default()
            });
            self.list.len() as u32 - 1
        })
    }

    /// The thread that runs the loop. With no steps, it may be in any of the lead's processes.
    pub fn driver(&self, lead: usize, process: Option<u32>) -> Option<u32> {
        let own = || {
            let threads = (0..)
                .zip(&self.list)
                .filter(move |(_, one)| one.lead == lead);
            threads.filter(move |(_, one)| {
                one.life.is_some() && process.is_none_or(|id| one.process == id)
            })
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
