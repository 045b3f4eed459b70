//! Goes through a capture in order of time, and books what the watched threads do: each stepping
//! process's loop throughout, and for each GPU the thread that is to end the present gap.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::io;

use profd_capture::model::WaitState;
use profd_frameworks::cause::{Cause, Phase};

use super::ledger::{Activity, Ledger, Starved};
use super::no_work::{self, NoWork};
use super::process::{OUTSIDE, SteppingProcess};
use super::spans::{self, Collective, NO_THREAD, STATES, Span};
use super::spins::SpinWatcher;
use super::thread_states::{ThreadState, ThreadStates};
use super::threads::Threads;
use crate::site::NOWHERE;
use crate::sorter::{Sorted, Sorter};

/// In an imported trace, a shorter time between two calls of one phase belongs to that phase.
const BRIDGE_NS: u64 = 5_000_000;

#[derive(Default)]
pub struct Watcher {
    pub ledger: Ledger,
    stepper: usize,
    /// It watches a stepping process's loop, and not a GPU.
    is_loop: bool,
    /// It watches threads while they work for requests.
    is_lane: bool,
    /// The present shift of the loop, or gap of the GPU.
    span: Option<Span>,
    activity: Option<Activity>,
    chain: Vec<u32>,
    since_ns: u64,
    crowded_before_ns: f64,
    last_phase: Phase,
    /// The step being added up, and its time in communication.
    communication: Option<Collective>,
}

impl Watcher {
    pub fn new(stepper: usize, is_loop: bool) -> Self {
        Self {
            stepper,
            is_loop,
            ..Self::default()
        }
    }

    pub fn of_lane(stepper: usize) -> Self {
        Self {
            is_lane: true,
            ..Self::new(stepper, false)
        }
    }
}

/// CPUs, and the job's threads that compete for them.
#[derive(Clone, Copy, Default)]
pub struct Pool {
    pub cpus: usize,
    running: usize,
    ready: usize,
    since_ns: u64,
    /// The time in which more threads wanted a CPU than there are. `thread_ns` weights it by their
    /// number, and `crowded_ns` by the share of the CPUs that the job itself held.
    pub full_ns: f64,
    pub thread_ns: f64,
    crowded_ns: f64,
}

impl Pool {
    pub fn of(cpus: usize) -> Self {
        Self {
            cpus,
            ..Self::default()
        }
    }

    fn advance(&mut self, now_ns: u64) -> f64 {
        let ns = (now_ns - std::mem::replace(&mut self.since_ns, now_ns)) as f64;
        if self.running + self.ready > self.cpus {
            self.full_ns += ns;
            self.thread_ns += ns * (self.running + self.ready) as f64;
            self.crowded_ns += ns * (self.running as f64 / self.cpus as f64).min(1.0);
        }
        self.crowded_ns
    }

    /// Whose fault it is that a thread is ready and does not run, if one is.
    fn starved(&self) -> Option<Starved> {
        (self.ready > 0).then_some(match self.running >= self.cpus {
            true => Starved::OwnThreads,
            false => Starved::OtherPrograms,
        })
    }

    fn count(&mut self, state: &ThreadState, change: isize) {
        let count = match state.wait_state() {
            _ if !state.is_alive => return,
            None => &mut self.running,
            Some(WaitState::Runnable) => &mut self.ready,
            Some(_) => return,
        };
        *count = count.saturating_add_signed(change);
    }
}

pub struct Sweep<'a, 'b> {
    pub now: ThreadStates<'b>,
    pub threads: &'b Threads,
    pub steppers: &'b [SteppingProcess<'a>],
    pub first_stepper: usize,
    /// Those of the GPUs come first, by the index of their ledger.
    pub watchers: Vec<Watcher>,
    pub pools: Vec<Pool>,
    pub no_work: NoWork,
    pub spins: SpinWatcher,
    /// For each stepping process that has requests, whether any is under way.
    pub is_serving: Vec<Option<bool>>,
    pub collectives: &'b mut Sorter<Collective>,
}

impl Sweep<'_, '_> {
    pub fn run(&mut self, mut spans: Sorted<Span>) -> io::Result<()> {
        // The time, the kind, and the thread or watcher.
        let mut ends = BinaryHeap::<Reverse<(u64, u32, u32)>>::new();
        for index in 0..self.watchers.len() {
            self.refresh(index, 0)?;
        }
        loop {
            let next = spans.pop()?;
            let next_ns = next.map_or(u64::MAX, |span| span.start_ns);
            while let Some(&Reverse((end_ns, kind, subject))) = ends.peek()
                && end_ns <= next_ns
            {
                ends.pop();
                self.end(end_ns, kind, subject)?;
            }
            match next {
                Some(span) if span.kind == spans::SAMPLE => self.sample(span),
                Some(span) => {
                    let subject = if matches!(span.kind, spans::GAP | spans::SHIFT | spans::SERVING)
                    {
                        span.other
                    } else {
                        span.thread
                    };
                    ends.push(Reverse((span.end_ns, span.kind, subject)));
                    self.begin(span)?;
                }
                None => break,
            }
        }
        for index in 0..self.watchers.len() {
            let watcher = &self.watchers[index];
            let last_ns = self.steppers[watcher.stepper]
                .periods
                .last()
                .map_or(0, |one| one.end_ns);
            self.book(index, last_ns.max(watcher.since_ns), Phase::Other)?;
            let last = self.watchers[index].communication.take();
            last.map_or(Ok(()), |last| self.collectives.push(last))?;
        }
        Ok(())
    }

    fn set_serving(&mut self, stepper: usize, is_serving: bool, now_ns: u64) -> io::Result<()> {
        self.is_serving[stepper] = Some(is_serving);
        for index in 0..self.watchers.len() {
            if self.watchers[index].stepper == stepper && !self.watchers[index].is_lane {
                self.refresh(index, now_ns)?;
            }
        }
        Ok(())
    }

    fn begin(&mut self, mut span: Span) -> io::Result<()> {
        if span.kind == spans::SERVING {
            return self.set_serving(span.other as usize, true, span.start_ns);
        }
        if matches!(span.kind, spans::GAP | spans::SHIFT) {
            self.watchers[span.other as usize].span = Some(span);
            return self.refresh(span.other as usize, span.start_ns);
        }
        let site = &self.now.sites[span.site];
        let is_asleep =
            span.kind == spans::WAIT && STATES[span.state as usize] == WaitState::Blocked;
        if is_asleep {
            self.spins.slept(&span);
        }
        if is_asleep && site.wait == Cause::ChildProcess && span.other == NO_THREAD {
            span.other = self.threads.awaited_child(&span).unwrap_or(NO_THREAD);
        }
        let is_sync = site.cause == Cause::Sync;
        let stepper = self.now.threads[span.thread as usize].stepper;
        let is_helper =
            site.phase == Phase::Backward && self.now.loop_threads[stepper] != Some(span.thread);
        if self.now.is_imported && is_helper && self.now.helpers[stepper] != Some(span.thread) {
            self.now.helpers[stepper] = Some(span.thread);
            self.watchers
                .iter_mut()
                .for_each(|watcher| watcher.chain.push(span.thread));
        }
        let is_placed = site.line.is_some() || !site.operators.is_empty();
        self.change(span.thread, span.start_ns, |state| {
            if is_sync && (is_placed || state.sync_site == NOWHERE) {
                state.sync_site = span.site;
            }
            if is_sync && span.kind == spans::CALL {
                state.synced_ns = span.end_ns;
            }
            match span.kind {
                spans::LIFE => state.is_alive = true,
                spans::LABEL => state.labels.push(span),
                spans::CALL => state.calls.push(span),
                _ => state.wait = Some(span),
            }
        })
    }

    fn end(&mut self, now_ns: u64, kind: u32, subject: u32) -> io::Result<()> {
        if kind == spans::SERVING {
            return self.set_serving(subject as usize, false, now_ns);
        }
        let is_over = |span: &mut Span| span.end_ns <= now_ns;
        if matches!(kind, spans::GAP | spans::SHIFT) {
            self.watchers[subject as usize].span.take_if(is_over);
            return self.refresh(subject as usize, now_ns);
        }
        self.change(subject, now_ns, |state| match kind {
            spans::LIFE => state.is_alive = false,
            spans::LABEL => while state.labels.pop_if(is_over).is_some() {},
            spans::CALL => while state.calls.pop_if(is_over).is_some() {},
            _ => _ = state.wait.take_if(is_over),
        })
    }

    fn change(
        &mut self,
        thread: u32,
        now_ns: u64,
        change: impl FnOnce(&mut ThreadState),
    ) -> io::Result<()> {
        let state = &mut self.now.states[thread as usize];
        let pool = &mut self.pools[self.now.threads[thread as usize].pool];
        pool.advance(now_ns);
        pool.count(state, -1);
        change(state);
        pool.count(state, 1);
        for index in 0..self.watchers.len() {
            if self.watchers[index].chain.contains(&thread) {
                self.refresh(index, now_ns)?;
            }
        }
        Ok(())
    }

    fn sample(&mut self, mut sample: Span) {
        self.note_spin(&sample);
        (self.no_work).judge_sample(&self.now, self.steppers, &mut sample);
        let sample = &sample;
        if self.now.sites[sample.site].cause == Cause::Sync {
            self.now.states[sample.thread as usize].sync_site = sample.site;
        }
        // Spinning for a thread that has no CPU is a wait for a CPU.
        let starved = self.pools[self.now.threads[sample.thread as usize].pool].starved();
        let starved = starved.filter(|_| self.now.sites[sample.site].cause == Cause::ThreadPool);
        for watcher in &mut self.watchers {
            if let Some(activity) = watcher.activity
                && (activity.thread, activity.state) == (sample.thread, None)
            {
                let bucket = self.steppers[watcher.stepper].bucket_at(sample.start_ns);
                watcher.ledger.sample(bucket, activity, sample, starved);
            }
        }
    }

    fn note_spin(&mut self, sample: &Span) {
        let stepper = self.now.threads[sample.thread as usize].stepper;
        let Some(loop_thread) = self.now.loop_threads[stepper] else {
            return;
        };
        let wait = self.now.states[loop_thread as usize].wait;
        let is_asleep = wait.is_some_and(|wait| {
            let site = &self.now.sites[wait.site];
            STATES[wait.state as usize] == WaitState::Blocked
                && site.wait != Cause::ThreadPool
                && !site.hands_off
        });
        if sample.thread == loop_thread {
            self.spins.loop_ran(self.now.sites, stepper, sample);
        } else if is_asleep
            && self.now.sites[sample.site].cause == Cause::ThreadPool
            && self.steppers[stepper].period_at(sample.start_ns).is_some()
        {
            self.spins.pool_spun(stepper, sample);
        }
    }

    fn refresh(&mut self, index: usize, now_ns: u64) -> io::Result<()> {
        let watcher = &mut self.watchers[index];
        watcher.chain.clear();
        let activity = match (watcher.is_loop, &watcher.span) {
            (true, Some(shift)) => Some(self.now.activity(shift.thread, &mut watcher.chain)),
            // No thread of the loop is alive.
            (true, None) => Some(Activity {
                thread: NO_THREAD,
                cause: Some(Cause::Unknown),
                ..Activity::default()
            }),
            (false, Some(shift)) if watcher.is_lane => {
                Some(self.now.activity(shift.thread, &mut watcher.chain))
            }
            (false, Some(gap)) => Some(self.now.activity_in(gap, &mut watcher.chain)),
            (false, None) => None,
        };
        let watched = watcher.span.map(|span| span.thread);
        let activity = match (activity, watched.filter(|&thread| thread != NO_THREAD)) {
            (Some(activity), Some(thread)) => {
                let stepper = &self.steppers[watcher.stepper];
                let is_serving = self.is_serving[watcher.stepper];
                Some(no_work::judge(
                    &self.now,
                    (stepper, is_serving),
                    thread,
                    activity,
                ))
            }
            _ => activity,
        };
        if activity != watcher.activity {
            let site = activity.map_or(NOWHERE, |activity| activity.site);
            self.book(index, now_ns, self.now.sites[site].phase)?;
            let crowded_before_ns = self.crowded_ns(activity, now_ns);
            let watcher = &mut self.watchers[index];
            (watcher.activity, watcher.crowded_before_ns) = (activity, crowded_before_ns);
        }
        Ok(())
    }

    fn crowded_ns(&mut self, activity: Option<Activity>, now_ns: u64) -> f64 {
        let ready = activity.filter(|activity| activity.state == Some(WaitState::Runnable));
        ready.map_or(0.0, |activity| {
            self.pools[self.now.threads[activity.thread as usize].pool].advance(now_ns)
        })
    }

    fn book(&mut self, index: usize, now_ns: u64, next_phase: Phase) -> io::Result<()> {
        let crowded_ns = self.crowded_ns(self.watchers[index].activity, now_ns);
        let watcher = &mut self.watchers[index];
        let since_ns = std::mem::replace(&mut watcher.since_ns, now_ns);
        let Some(mut activity) = watcher.activity.filter(|_| since_ns < now_ns) else {
            return Ok(());
        };
        let crowded = (crowded_ns - watcher.crowded_before_ns) / (now_ns - since_ns) as f64;
        let own_site = &self.now.sites[activity.via.map_or(activity.site, |via| via.0)];
        let last_phase = std::mem::replace(&mut watcher.last_phase, own_site.phase);
        let is_bridge = last_phase == next_phase && now_ns - since_ns < BRIDGE_NS;
        if self.now.is_imported && own_site.phase == Phase::Other && is_bridge {
            activity.phase = last_phase;
        }
        let stepper = &self.steppers[watcher.stepper];
        for (period, start_ns, end_ns) in stepper.pieces(since_ns, now_ns) {
            let (bucket, ns) = (period.map_or(OUTSIDE, |one| one.bucket), end_ns - start_ns);
            if !watcher.is_loop || period.is_some() {
                watcher.ledger.add(bucket, activity, start_ns, ns, crowded);
            }
            let Some(period) = period.filter(|_| watcher.is_loop) else {
                continue;
            };
            if activity.cause == Some(Cause::NoWork) {
                self.no_work.add((watcher.stepper, stepper), start_ns, ns);
            }
            if let Some(last) = watcher
                .communication
                .take_if(|last| last.step != period.number)
            {
                self.collectives.push(last)?;
            }
            let step = watcher.communication.get_or_insert(Collective {
                step: period.number,
                name: 0,
                kind: 0,
                stepper: (self.first_stepper + watcher.stepper) as u64,
                order: 0,
                start_ns: period.start_ns,
                ns: 0,
                meeting: 0,
                bytes: 0,
                size: 0,
            });
            let communicates = own_site.phase == Phase::Communication
                || activity.awaits_collective_unseen(self.now.sites);
            step.ns += ns * u64::from(communicates);
        }
        Ok(())
    }
}
