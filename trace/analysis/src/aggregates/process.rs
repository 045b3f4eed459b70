//! A stepping process: one that counts steps, together with the workers that follow it. Its steps
//! are pooled into buckets, so that memory stays bounded. Variables call one a `stepper`. A
//! recording with no steps still has one for each rank, or one in all.

use std::cell::Cell;
use std::collections::BTreeMap;

use profd_capture::model::{BatchPhase, Collective, Range, StepPosition};
use profd_capture::proto::{Process, Step};
use rustc_hash::FxHashMap;

use super::Device;
use super::family::Family;
use super::job_labels::JobLabels;
use super::ledger::{Amount, Entry};
use super::spins::Spins;
use crate::capture::Capture;
use crate::site::SiteId;

/// The bucket of whatever is in no step that counts.
pub const OUTSIDE: usize = 0;
const MAX_ODD_BUCKETS: usize = 256;
const OFTEN_IDLE: f64 = 0.05;

/// Which steps are added up together.
#[derive(Clone, Copy)]
pub enum Pooling {
    /// The usual steps as one, and each long step by itself.
    OutliersApart,
    /// This many runs of consecutive steps, whose differences show the noise.
    Batches(usize),
    OneStep(u64),
}

/// A step or, in a recording with none, a stretch of time.
#[derive(Clone, Copy)]
pub struct Period {
    pub start_ns: u64,
    pub end_ns: u64,
    pub number: u64,
    pub bucket: usize,
    /// The part in which it had no work.
    pub idle_ns: u64,
}

impl Period {
    pub fn ns(&self) -> u64 {
        self.end_ns - self.start_ns
    }

    pub fn busy_ns(&self) -> u64 {
        self.ns().saturating_sub(self.idle_ns)
    }
}

#[derive(Clone, Copy, Default)]
pub struct Bucket {
    pub periods: u64,
    pub ns: f64,
    pub idle_ns: f64,
    pub is_odd: bool,
}

/// Counts of events, in steps or not.
#[derive(Clone, Copy, Default)]
pub struct EventCounts {
    pub samples: u64,
    pub waits: u64,
    pub gpu_records: u64,
    pub calls: u64,
}

/// For a server whose steps, if it has any, are only the times between arrivals.
#[derive(Clone)]
pub struct ByRequest {
    /// The requests that began in its periods, in all and by bucket.
    pub count: u64,
    pub by_bucket: Vec<u64>,
    /// Where their time went, unless the loop's thread serves all of them in turn.
    pub entries: Option<Vec<Entry>>,
}

pub struct SteppingProcess<'a> {
    pub capture: &'a Capture,
    /// The last of its programs that made steps or, with no steps, the one that runs the loop.
    pub process: Option<&'a Process>,
    /// The ids of its own programs, and of the processes that work for it.
    pub processes: Vec<u32>,
    /// Another process that makes steps has the same rank.
    pub shares_rank: bool,
    pub has_steps: bool,
    /// A first step that began with the process. It is left out.
    pub start_up: Option<&'a Step>,
    /// In order of time, and apart.
    pub periods: Vec<Period>,
    /// The last that was looked for. Most events fall in the same one as the event before.
    latest_period: Cell<usize>,
    pub buckets: Vec<Bucket>,
    /// Without the time in which a step had no work, if that is much.
    pub median_ns: u64,
    /// It loads batches or updates weights, so it sets its own pace and serves nobody.
    pub trains: bool,
    /// Its requests are calls of a library, as a batch job's may be, so no client sets its pace.
    pub calls_library: bool,
    pub spins: Spins,
    pub by_request: Option<ByRequest>,
    /// The thread that runs the loop, and where all of its time went.
    pub thread: Option<u32>,
    pub entries: Vec<Entry>,
    pub devices: Vec<Device>,
    /// By bucket: the CPU time of every thread, and the GPU time by launch and name.
    pub cpu: FxHashMap<(usize, SiteId), Amount>,
    pub gpu: FxHashMap<(usize, SiteId, std::sync::Arc<str>), Amount>,
    /// By the `name` of their rows: one of its collectives, and the time of all.
    pub collectives: FxHashMap<u64, (Option<std::sync::Arc<Collective>>, f64)>,
    /// For each backward node, or forward operator, the sites that are known to have made it.
    pub origins: FxHashMap<(std::sync::Arc<str>, SiteId), f64>,
    /// The CPUs that it may use, and the mean number of its threads that wanted one while there
    /// were too few.
    pub cpus: usize,
    pub contending_threads: f64,
    pub labels: JobLabels,
    pub kept: EventCounts,
    pub has_loader_workers: bool,
}

impl<'a> SteppingProcess<'a> {
    /// Returns at least one, even with no steps. Also gives, for each process, the index of the one
    /// that it works for.
    pub fn all(
        capture: &'a Capture,
        family: &Family<'a>,
        pooling: Pooling,
    ) -> (Vec<Self>, FxHashMap<u32, usize>) {
        let mut by_program = BTreeMap::<u32, Vec<&Step>>::new();
        for step in capture.steps.values() {
            by_program.entry(step.process).or_default().push(step);
        }
        // An exec does not make one process two.
        let (mut steps, mut last_by_pid) = (BTreeMap::<_, Vec<_>>::new(), FxHashMap::default());
        for (id, own) in by_program.into_iter().rev() {
            let pid = capture.processes.get(&id).map(|process| process.pid);
            let last = pid.map_or(id, |pid| *last_by_pid.entry(pid).or_insert(id));
            steps.entry(last).or_default().extend(own);
        }
        if steps.is_empty() {
            let ranks = family.first_of_each_rank().into_iter();
            steps.extend(ranks.map(|id| (id, Vec::new())));
        }
        if steps.is_empty() {
            steps.insert(family.recorded().next().map_or(0, |one| one.id), Vec::new());
        }
        let steppers = (steps.iter()).map(|(&id, steps)| Self::new(capture, id, steps, pooling));
        let mut steppers = Vec::from_iter(steppers);
        let pids = steppers.iter().enumerate();
        let pids = pids.filter_map(|(index, stepper)| Some((stepper.process?.pid, index)));
        let pids = FxHashMap::from_iter(pids);
        let followers = family.recorded().filter_map(|process| {
            let stepper = family.line(process).find_map(|one| pids.get(&one.pid))?;
            Some((process.id, *stepper))
        });
        let own = steps.keys().copied().zip(0..);
        let owners = FxHashMap::from_iter(followers.chain(own));
        for id in capture.processes.keys() {
            let owner = owners.get(id).copied().unwrap_or(0);
            steppers[owner].processes.push(*id);
        }
        (steppers, owners)
    }

    fn new(capture: &'a Capture, process: u32, steps: &[&'a Step], pooling: Pooling) -> Self {
        let from_start = (capture.marker.as_ref()).is_some_and(|one| one.counts_from_process_start);
        let is_start_up = |step: &&Step| from_start && step.number == 0;
        let chosen = |keep: &dyn Fn(&&Step) -> bool| {
            let steps = steps.iter().copied().filter(keep);
            Vec::from_iter(steps.map(|step| (step.start_ns, step.end_ns, step.number)))
        };
        let mut start_up = None;
        let mut spans = match pooling {
            Pooling::OneStep(number) => chosen(&|step| step.number == number),
            _ => {
                start_up = steps.iter().copied().find(is_start_up);
                chosen(&|step| !step.partial && !is_start_up(step))
            }
        };
        if spans.is_empty() && !matches!(pooling, Pooling::OneStep(_)) {
            (spans, start_up) = (chosen(&|_| true), None);
        }
        if steps.is_empty() {
            spans = stretches(capture, pooling);
        }
        spans.sort_unstable();
        let mut reached_ns = 0;
        let periods = spans.into_iter().map(|(start_ns, end_ns, number)| {
            let start_ns = start_ns.max(reached_ns);
            reached_ns = end_ns.max(start_ns);
            Period {
                start_ns,
                end_ns: reached_ns,
                number,
                bucket: 1,
                idle_ns: 0,
            }
        });
        let mut stepper = Self {
            capture,
            process: capture.processes.get(&process),
            processes: Vec::new(),
            shares_rank: false,
            has_steps: !steps.is_empty(),
            start_up,
            periods: periods.collect(),
            buckets: Vec::new(),
            median_ns: 0,
            trains: (capture.marker.as_ref()).is_some_and(|marker| marker.closes_step),
            calls_library: (capture.requests.first()).is_some_and(|one| is_librarys(&one.function)),
            spins: Spins::default(),
            by_request: None,
            thread: None,
            entries: Vec::new(),
            devices: Vec::new(),
            cpu: FxHashMap::default(),
            gpu: FxHashMap::default(),
            collectives: FxHashMap::default(),
            origins: FxHashMap::default(),
            latest_period: Cell::new(0),
            cpus: 0,
            contending_threads: 0.0,
            has_loader_workers: false,
            labels: JobLabels::default(),
            kept: EventCounts::default(),
        };
        stepper.pool(pooling);
        stepper
    }

    /// Puts each step in a bucket, by the time in which it is known to have had work.
    pub(super) fn pool(&mut self, pooling: Pooling) {
        let count = self.periods.len();
        self.periods.iter_mut().for_each(|period| period.bucket = 1);
        let mut order = Vec::from_iter(0..count);
        order.sort_by_key(|&at| std::cmp::Reverse(self.periods[at].busy_ns()));
        self.median_ns = order
            .get(count / 2)
            .map_or(0, |&at| self.periods[at].busy_ns());
        if let Pooling::Batches(batches) = pooling {
            for (at, period) in self.periods.iter_mut().enumerate() {
                period.bucket = 1 + at * batches.min(count) / count;
            }
        } else if self.has_steps && count >= 3 {
            let tokens = self
                .periods
                .iter()
                .filter_map(|one| Some(self.batch(one)?.1));
            let mut tokens = Vec::from_iter(tokens);
            tokens.sort_unstable();
            let usual_tokens = tokens
                .get(tokens.len() / 2)
                .map_or(0, |&tokens| tokens)
                .max(1);
            for (place, &at) in order.iter().enumerate() {
                // A large batch may take longer in proportion.
                let size = match self.batch(&self.periods[at]) {
                    Some((BatchPhase::Prefill, 0)) => u64::MAX,
                    batch => batch.map_or(1, |(_, tokens)| tokens.div_ceil(usual_tokens).max(1)),
                };
                if self.periods[at].busy_ns() / size / 3 > self.median_ns / 2 {
                    self.periods[at].bucket = 2 + place.min(MAX_ODD_BUCKETS);
                }
            }
        }
        let last = self.periods.iter().map(|period| period.bucket).max();
        self.buckets = vec![Bucket::default(); last.unwrap_or(0) + 1];
        for period in &self.periods {
            let bucket = &mut self.buckets[period.bucket];
            bucket.periods += 1;
            bucket.ns += period.ns() as f64;
            bucket.is_odd = period.bucket > 1 && !matches!(pooling, Pooling::Batches(_));
        }
    }

    /// Takes the time with no work of each period.
    pub(super) fn set_idle(&mut self, idle_ns: impl IntoIterator<Item = u64>) {
        self.buckets.iter_mut().for_each(|one| one.idle_ns = 0.0);
        for (period, idle_ns) in self.periods.iter_mut().zip(idle_ns) {
            period.idle_ns = idle_ns.min(period.ns());
            self.buckets[period.bucket].idle_ns += period.idle_ns as f64;
        }
    }

    /// The phase and the tokens of a model server's step.
    pub fn batch(&self, period: &Period) -> Option<(BatchPhase, u64)> {
        self.capture
            .batches
            .get(&(period.number, self.process?.id))
            .copied()
    }

    /// Whether a trigger fired on this step.
    pub fn was_caught(&self, period: &Period) -> bool {
        let (process, step) = (self.process.map(|one| one.id), Some(period.number));
        (self.capture.triggers.iter()).any(|one| Some(one.process) == process && one.step == step)
    }

    pub fn idle_ns(&self) -> f64 {
        self.buckets.iter().map(|bucket| bucket.idle_ns).sum()
    }

    /// Whether it waits for work for long enough that its steps are only as frequent as that comes.
    pub fn is_often_idle(&self) -> bool {
        self.idle_ns() > OFTEN_IDLE * self.total_ns()
    }

    fn periods_ended_by(&self, time_ns: u64) -> usize {
        let latest = self.periods.get(self.latest_period.get());
        if !latest.is_some_and(|one| (one.start_ns..one.end_ns).contains(&time_ns)) {
            (self.latest_period).set(self.periods.partition_point(|one| one.end_ns <= time_ns));
        }
        self.latest_period.get()
    }

    pub fn period_at(&self, time_ns: u64) -> Option<&Period> {
        self.periods
            .get(self.periods_ended_by(time_ns))
            .filter(|one| one.start_ns <= time_ns)
    }

    pub fn bucket_at(&self, time_ns: u64) -> usize {
        self.period_at(time_ns).map_or(OUTSIDE, |one| one.bucket)
    }

    /// The period of GPU work, which is that of its launch.
    pub fn period_of(&self, place: StepPosition, start_ns: u64) -> Option<&Period> {
        match self.has_steps {
            true => self.period_at(self.capture.step_at(place)?.start_ns),
            false => self.period_at(start_ns),
        }
    }

    /// Cuts a span at the edges of periods.
    pub fn pieces(
        &self,
        mut start_ns: u64,
        end_ns: u64,
    ) -> impl Iterator<Item = (Option<&Period>, u64, u64)> {
        let mut next = self.periods_ended_by(start_ns);
        std::iter::from_fn(move || {
            if start_ns >= end_ns {
                return None;
            }
            let (period, limit_ns) = match self.periods.get(next) {
                Some(period) if period.start_ns <= start_ns => {
                    next += 1;
                    (Some(period), period.end_ns)
                }
                later => (None, later.map_or(end_ns, |period| period.start_ns)),
            };
            let from_ns = std::mem::replace(&mut start_ns, limit_ns.min(end_ns));
            Some((period, from_ns, start_ns))
        })
    }

    /// Adds a label's time in the steps. One that holds several steps is no part of a step.
    pub(super) fn add_label(&mut self, range: &Range) {
        let pieces = self.pieces(range.start_ns, range.end_ns);
        let inside =
            pieces.filter_map(|(period, start_ns, end_ns)| period.map(|_| end_ns - start_ns));
        let (count, ns) = inside
            .take(3)
            .fold((0, 0), |(count, sum), ns| (count + 1, sum + ns));
        if count < 3 {
            self.labels.add(range, ns);
        }
    }

    pub fn total_ns(&self) -> f64 {
        self.buckets.iter().map(|bucket| bucket.ns).sum()
    }

    /// How many steps a mean is of. None if there are no steps.
    pub fn step_count(&self) -> Option<f64> {
        self.has_steps.then_some(self.periods.len().max(1) as f64)
    }

    /// What costs are divided by. A recording with no steps counts as one.
    pub fn steps(&self) -> f64 {
        self.step_count().unwrap_or(1.0)
    }

    pub fn mean_step_ns(&self) -> f64 {
        self.total_ns() / self.steps()
    }

    /// The index of the one whose steps are the longest.
    pub fn slowest(all: &[Self]) -> Option<usize> {
        (0..all.len()).max_by(|&a, &b| all[a].mean_step_ns().total_cmp(&all[b].mean_step_ns()))
    }

    /// Whether the collectives with this name in their rows are sends or receives.
    pub fn is_point_to_point(&self, name: u64) -> bool {
        let known = self.collectives.get(&name).and_then(|one| one.0.as_deref());
        known.is_some_and(|one| one.name.starts_with("send") || one.name.starts_with("recv"))
    }

    /// Whether it communicates mostly as a stage of a pipeline does.
    pub fn is_pipeline(&self) -> bool {
        let sign = |name: u64| {
            if self.is_point_to_point(name) {
                1.0
            } else {
                -1.0
            }
        };
        self.collectives
            .iter()
            .map(|(&name, one)| sign(name) * one.1)
            .sum::<f64>()
            > 0.0
    }

    pub fn rank(&self) -> Option<u32> {
        self.process?.rank
    }

    /// Such as `rank 3` or `pid 42`.
    pub fn title(&self) -> String {
        let pid = self.process.map_or(0, |process| process.pid);
        match self.rank() {
            Some(rank) if self.shares_rank => format!("rank {rank} (pid {pid})"),
            Some(rank) => format!("rank {rank}"),
            None => format!("pid {pid}"),
        }
    }
}

/// The time that was kept, in as many pieces as there are to be batches.
fn stretches(capture: &Capture, pooling: Pooling) -> Vec<(u64, u64, u64)> {
    let Some((first_ns, last_ns)) = capture.extent else {
        return Vec::new();
    };
    let windows = capture.windows.iter();
    let mut spans = Vec::from_iter(windows.map(|one| (one.start_ns, one.end_ns)));
    if capture.end.is_none() || spans.is_empty() {
        // The last window has no record.
        let closed_ns = spans.iter().map(|span| span.1).max();
        spans.push((closed_ns.unwrap_or(first_ns), last_ns));
    }
    let parts = match pooling {
        Pooling::Batches(batches) => batches as u64,
        _ => 1,
    };
    let pieces = spans.into_iter().flat_map(|(start_ns, end_ns)| {
        let (start_ns, end_ns) = (start_ns.max(first_ns), end_ns.min(last_ns));
        let part_ns = end_ns.saturating_sub(start_ns) / parts;
        (0..parts).map(move |at| (start_ns + at * part_ns, start_ns + (at + 1) * part_ns, 0))
    });
    pieces.filter(|piece| piece.0 < piece.1).collect()
}

fn is_librarys(function: &str) -> bool {
    let libraries = profd_frameworks::known::servers().filter(|server| server.is_library());
    (libraries.flat_map(|server| server.functions)).any(|one| one.name == function)
}
