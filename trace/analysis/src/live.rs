//! The jobs in a history as they are just now, for a live view.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use profd_capture::model::{Event, Gauge, Level, Metric};
use profd_capture::proto::Process;
use profd_frameworks::cause::{Cause, Phase};

use crate::aggregates::{
    Aggregates, COMMUNICATION, Entry, Group, IDLE, Pooling, Starved, SteppingProcess,
};
use crate::diagnosis::Diagnosis;
use crate::findings::hotspot::sentence;
use crate::history::{Excerpt, History, Unfinished};
use crate::requests::Latency;
use crate::units::SECOND;
use crate::{Error, Recording, anatomy};

/// A job is judged by this much of its past, and by at least that many steps.
const WINDOW_NS: u64 = 8 * SECOND;
const LEAST_STEPS: usize = 5;
/// A rank is the slowest if its own work is longer than any other's by this share of a step.
const SLOWER: f64 = 0.05;
const MOST_LINES: usize = 50;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum State {
    Exited,
    Idle,
    Serving,
    Stepping,
    Stalled,
}

impl State {
    pub fn name(self) -> &'static str {
        match self {
            Self::Exited => "exited",
            Self::Idle => "idle",
            Self::Serving => "serving",
            Self::Stepping => "stepping",
            Self::Stalled => "stalled",
        }
    }
}

/// A process that steps or serves.
pub struct Worker {
    pub process: Process,
    /// The median of its recent steps or, with none, of its requests.
    pub step_ns: u64,
    pub state: State,
    pub has_steps: bool,
}

/// A process that steps or serves, or the ranks that have one parent, with their descendants.
#[derive(Default)]
pub struct Job {
    pub workers: Vec<Worker>,
    /// The ids of all its processes.
    pub processes: BTreeSet<u32>,
    pub span: Range<u64>,
    /// The shares of a step, largest first.
    pub phases: Vec<(String, f64)>,
    /// What the loop does at each line, with its share of the time.
    pub lines: Vec<(String, f64)>,
    pub cpus: f64,
    /// Pages that several processes share count for each.
    pub resident_bytes: u64,
    pub gpu_busy: Option<f64>,
    pub gpu_bytes: Option<u64>,
    pub slowest_rank: Option<u32>,
    pub finding: Option<String>,
}

impl Job {
    pub fn step_ns(&self) -> u64 {
        self.workers
            .iter()
            .map(|one| one.step_ns)
            .max()
            .unwrap_or(0)
    }

    pub fn state(&self) -> State {
        let states = self.workers.iter().map(|one| one.state);
        states.max().unwrap_or(State::Exited)
    }

    /// What its figures are of.
    pub fn excerpt(&self) -> Excerpt<'_> {
        Excerpt {
            span: self.span.clone(),
            unfinished: match self.state() {
                State::Stalled => Unfinished::Partial,
                _ => Unfinished::InNoStep,
            },
            processes: Some(&self.processes),
            cycle: 1,
        }
    }

    fn measure(&mut self, recording: &Recording) -> Result<(), Error> {
        let (mut cpu_ns, mut resident, mut gpus) = (0.0, BTreeMap::new(), BTreeMap::new());
        let mut proportional = BTreeMap::new();
        let mut see = |event: &Event| match event {
            Event::Sample(sample) => cpu_ns += sample.weight_ns as f64,
            Event::Reading(one) if one.metric == Metric::ResidentBytes => {
                // A page that several processes share counts once.
                let shared = proportional.get_mut(&one.process);
                let others = shared.map_or(0, |(own, others): &mut (u64, Option<u64>)| {
                    *others.get_or_insert(one.value.saturating_sub(*own))
                });
                resident.insert(one.process, (one.time_ns, one.value.saturating_sub(others)));
            }
            Event::Reading(one) if one.metric == Metric::Memory(Level::Proportional) => {
                proportional.insert(one.process, (one.value, None));
            }
            Event::Reading(one) if let Metric::Gpu(index, Gauge::MemoryBytes) = one.metric => {
                gpus.insert(index, one.value);
            }
            _ => {}
        };
        let aggregates =
            Aggregates::of(recording, Pooling::OutliersApart, &mut |_, _, one| see(one))?;
        self.cpus = cpu_ns / (self.span.end - self.span.start).max(1) as f64;
        // A process that has no recent reading has ended.
        let last_ns = resident.values().map(|one| one.0).max().unwrap_or(0);
        let live = resident.values().filter(|one| one.0 + SECOND > last_ns);
        self.resident_bytes = live.map(|one| one.1).sum();
        self.gpu_bytes = (!gpus.is_empty()).then(|| gpus.values().sum());

        let devices = aggregates.steppers.iter().flat_map(|one| &one.devices);
        let (idle_ns, all_ns) = devices.fold((0.0, 0.0), |(idle_ns, all_ns), device| {
            let by_class = device.in_steps();
            (
                idle_ns + by_class[IDLE],
                all_ns + by_class.iter().sum::<f64>(),
            )
        });
        self.gpu_busy = (all_ns > 0.0).then(|| 1.0 - idle_ns / all_ns);
        if let Some(whole) = anatomy::of_loop(&aggregates) {
            let shares =
                (whole.parts.into_iter()).map(|(name, ns)| (name, ns / whole.step_ns.max(1.0)));
            self.phases = shares.collect();
            self.phases.sort_by(|a, b| b.1.total_cmp(&a.1));
        }
        self.lines = lines(&aggregates);
        self.slowest_rank = slowest_rank(&aggregates.steppers);
        let findings = Diagnosis::of(&aggregates)?.findings;
        self.finding = findings.first().map(|first| first.headline());
        // A server makes no step while it has no work.
        for worker in self
            .workers
            .iter_mut()
            .filter(|one| one.state == State::Stalled)
        {
            let mut steppers = aggregates.steppers.iter();
            let own =
                steppers.find(|one| one.process.is_some_and(|own| own.id == worker.process.id));
            if own.is_some_and(|own| {
                !own.trains && (own.is_often_idle() || !own.capture.batches.is_empty())
            }) {
                worker.state = State::Idle;
            }
        }
        Ok(())
    }
}

fn lines(aggregates: &Aggregates<'_>) -> Vec<(String, f64)> {
    let entries = aggregates.steppers.iter().flat_map(|stepper| {
        let of_requests = (stepper.by_request.as_ref()).and_then(|one| one.entries.as_ref());
        of_requests.unwrap_or(&stepper.entries)
    });
    let all = Group::of(entries).only(|entry| entry.cause != Cause::NoWork);
    let by_line = all.split(|entry| aggregates.sites[entry.site].name());
    let described = by_line
        .into_iter()
        .take(MOST_LINES)
        .filter_map(|(_, line)| {
            let (site, cause) = line.main(|entry| (entry.site, entry.cause))?;
            Some((
                sentence(&aggregates.sites[site], cause),
                line.ns / all.ns.max(1.0),
            ))
        });
    described.collect()
}

/// Ranks that wait for each other have steps of one length, so their own work is compared.
fn slowest_rank(steppers: &[SteppingProcess<'_>]) -> Option<u32> {
    let own = |stepper: &SteppingProcess<'_>| {
        let step_ns = stepper.mean_step_ns();
        let waits = |entry: &Entry| {
            entry.phase == Phase::Communication
                || entry.cause == Cause::Communication
                || entry.starved == Some(Starved::OtherPrograms)
        };
        let own_ns = match stepper.devices.first() {
            Some(device) => {
                device.in_steps().iter().sum::<f64>() - device.in_steps()[COMMUNICATION]
            }
            None => Group::of(&stepper.entries).only(|entry| !waits(entry)).ns,
        };
        Some((own_ns / stepper.steps(), step_ns, stepper.rank()?))
    };
    let mut ranks = Vec::from_iter(steppers.iter().filter_map(own));
    ranks.sort_by(|a, b| b.0.total_cmp(&a.0));
    match ranks[..] {
        [(own_ns, step_ns, rank), (next_ns, ..), ..] if own_ns > next_ns + SLOWER * step_ns => {
            Some(rank)
        }
        _ => None,
    }
}

/// `whole_ns` is the time by which the history has all waits, and `now_ns` that by which it has all steps.
pub fn jobs(history: &mut History, whole_ns: u64, now_ns: u64) -> Result<Vec<Job>, Error> {
    let mut jobs = BTreeMap::<_, Job>::new();
    for worker in workers(history, now_ns) {
        let process = &worker.process;
        let key = process
            .rank
            .map_or((process.pid, false), |_| (process.parent_pid, true));
        jobs.entry(key).or_default().workers.push(worker);
    }
    for job in jobs.values_mut() {
        job.workers
            .sort_by_key(|one| (one.process.rank, one.process.pid));
        let mut pids = BTreeSet::from_iter(job.workers.iter().map(|one| one.process.pid));
        // A parent is declared before its children, or else when it first runs.
        for _ in 0..2 {
            for process in history.processes.values().filter(|one| !one.only_woke) {
                if pids.contains(&process.pid) || pids.contains(&process.parent_pid) {
                    pids.insert(process.pid);
                    job.processes.insert(process.id);
                }
            }
        }
        let paces = (job.workers.iter()).filter_map(|one| history.paces.get(&one.process.id));
        let starts = paces.map(|pace| pace.start_before(whole_ns, LEAST_STEPS));
        let start_ns = starts.fold(whole_ns.saturating_sub(WINDOW_NS), u64::min);
        let start_ns = start_ns
            .max(history.header.start_ns)
            .max(history.whole_from_ns);
        job.span = start_ns..whole_ns.max(start_ns);
        let processes = job.processes.clone();
        let excerpt = Excerpt {
            processes: Some(&processes),
            ..job.excerpt()
        };
        history.analyse(&excerpt, |recording| job.measure(&recording))?;
    }
    Ok(jobs.into_values().collect())
}

fn workers(history: &mut History, now_ns: u64) -> Vec<Worker> {
    let mut requests = BTreeMap::<_, Vec<_>>::new();
    let span = 0..if history.servers.is_empty() {
        0
    } else {
        now_ns
    };
    for event in history.events_around(span) {
        if let (Some(id), Event::Request(request)) = (history.owner(&event), event) {
            requests.entry(id).or_default().push(request);
        }
    }
    let worker = |process: &Process| {
        let (step_ns, state, has_steps) = match history.paces.get(&process.id) {
            Some(pace) => {
                let is_late = now_ns > pace.last().end_ns + pace.patience_ns()?;
                let state = if is_late {
                    State::Stalled
                } else {
                    State::Stepping
                };
                (pace.median_ns()?.0, state, true)
            }
            None => {
                let own = requests.get(&process.id)?;
                let last_ns = own.iter().map(|one| one.end_ns).max()?;
                let recent = own
                    .iter()
                    .filter(|one| !one.is_partial && one.end_ns + WINDOW_NS > last_ns);
                let is_idle = now_ns > last_ns + 2 * SECOND;
                let state = if is_idle { State::Idle } else { State::Serving };
                (Latency::of(recent)?.quantile_ns(0.5), state, false)
            }
        };
        Some(Worker {
            process: process.clone(),
            step_ns,
            state: (history.exits.get(&process.id)).map_or(state, |_| State::Exited),
            has_steps,
        })
    };
    history.processes.values().filter_map(worker).collect()
}
