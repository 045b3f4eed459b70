//! Replays the model with and without a change, and bounds the gain.

use std::collections::BTreeMap;

use itertools::Itertools;
use profd_frameworks::cause::{Cause, Phase};

use super::graph::{Role, Task};
use super::model::{LaneKind, Member, Model};
use crate::spread::standard_error;

/// Bounds reach this many standard errors to each side, which is nine times in ten.
const STANDARD_ERRORS: f64 = 1.65;
/// What is left of a step on a CPU does not keep its speed: it finds warmer caches, a higher clock
/// and more free CPUs. If nearly all of the step goes, the rest may take this share less, or more.
const REST_FASTER: f64 = 0.3;
const REST_SLOWER: f64 = 0.1;
/// A trace that shows nothing for longer may be hiding something.
const UNSEEN_NS: f64 = 1e6;

/// How much shorter a step would be or, with no steps, the whole recording.
#[derive(Clone, Copy, Debug, Default)]
pub struct Gain {
    pub ns: f64,
    pub low_ns: f64,
    pub high_ns: f64,
}

impl Gain {
    /// All of a cost. It is as certain as the samples that it comes from, if it does.
    pub fn measured(ns: f64, samples: Option<u64>) -> Self {
        let error = samples.map_or(0.0, |count| (count.max(1) as f64).sqrt().recip());
        Self {
            ns,
            low_ns: ns * (1.0 - error),
            high_ns: ns * (1.0 + error),
        }
    }

    pub fn times(self, factor: f64) -> Self {
        Self {
            ns: self.ns * factor,
            low_ns: self.low_ns * factor,
            high_ns: self.high_ns * factor,
        }
    }
}

/// A change to the job.
pub struct Scenario {
    /// For each task, the share of its time that is left.
    pub kept: Vec<f32>,
    /// The loop no longer waits for its suppliers, so they need not keep up with it.
    pub frees_suppliers: bool,
    /// Waits for a CPU are removed, so the job's work has to fit on the CPUs that it has.
    pub needs_cpus: bool,
}

/// Each time is that of a mean step in the model.
pub struct Prediction {
    pub measured_ns: f64,
    /// With nothing changed.
    pub replayed_ns: f64,
    /// The work of the busiest stream, which is longer than a step if the loop runs ahead.
    pub gpu_ns: f64,
    pub gain: Gain,
    /// The time that the change takes out of all of the member's threads and streams.
    pub removed_ns: f64,
    /// The part of that which is the loop's.
    pub from_loop_ns: f64,
    /// The part of `replayed_ns` that rests on waits for something that was not recorded.
    pub unexplained_ns: f64,
}

/// The steps of one member in one replay.
struct Pace {
    steps_ns: Vec<f64>,
    mean_ns: f64,
}

impl Model<'_> {
    pub fn scenario(&self, kept: impl FnMut(&Task) -> f32) -> Scenario {
        Scenario {
            kept: self.graph.tasks.iter().map(kept).collect(),
            frees_suppliers: false,
            needs_cpus: false,
        }
    }

    /// Whether the scenario cuts one of the loop's waits for a supplier. `is_cut` is given the share that is kept.
    pub fn cuts_a_wait_for_input(&self, scenario: &Scenario, is_cut: impl Fn(f32) -> bool) -> bool {
        let mut tasks = self.graph.tasks.iter().zip(&scenario.kept);
        tasks.any(|(task, &kept)| is_cut(kept) && self.waits_for_input(task))
    }

    /// What a change gains in each member. `samples` is the number that its cost rests on.
    pub fn predict(&self, scenario: &Scenario, samples: Option<u64>) -> Vec<Prediction> {
        let unchanged = self.scenario(|_| 1.0);
        let explained = self.scenario(|task| if task.is_unexplained { 0.0 } else { 1.0 });
        let [before, after, at_worst, explained] = [
            (&unchanged, false),
            (scenario, false),
            (scenario, true),
            (&explained, false),
        ]
        .map(|(scenario, is_pessimistic)| self.paces(scenario, is_pessimistic));
        let at_best = self.paces(&self.with_unseen_waits(scenario), false);
        let busy_ns = self.busy_ns(&unchanged);
        let prediction = |(at, member): (usize, &Member)| {
            let (before, after) = (&before[at], &after[at]);
            let ends = member.boundaries.iter().map(|&id| self.graph[id].end_ns);
            let (first_ns, last_ns) = ends.minmax().into_option().unwrap_or_default();
            let measured_ns = (last_ns - first_ns) / member.window.steps;
            let streams = (self.lanes.iter().zip(&busy_ns))
                .filter(|(lane, _)| (lane.member, lane.kind) == (at, LaneKind::Stream));
            let gpu_ns = streams.map(|(_, &ns)| ns).fold(0.0, f64::max);
            let tasks = self.graph.tasks.iter().zip(&scenario.kept);
            let own = tasks.filter(|(task, _)| self.lanes[task.lane as usize].member == at);
            let (mut removed_ns, mut from_loop_ns) = (0.0, 0.0);
            for (task, &kept) in own {
                let ns = task.ns() * f64::from(1.0 - kept) / member.window.steps;
                removed_ns += ns;
                from_loop_ns += if self.is_of_loop(task) { ns } else { 0.0 };
            }

            let ns = (before.mean_ns - after.mean_ns).max(0.0);
            let share = ns / before.mean_ns.max(1.0);
            let gains = before
                .steps_ns
                .iter()
                .zip(&after.steps_ns)
                .map(|(a, b)| a - b);
            let sampling_ns = samples.map_or(0.0, |count| {
                ns * ((1.0 - share) / count.max(1) as f64).sqrt()
            });
            // A cost that strikes only some steps is taken to go on striking as often.
            let struck = Vec::from_iter(gains.filter(|&gain| gain > ns / 10.0));
            let part = struck.len() as f64 / before.steps_ns.len() as f64;
            let spread_ns = (part * standard_error(struck.iter().copied()))
                .max(sampling_ns)
                .hypot(share * standard_error(after.steps_ns.iter().copied()));
            let misfit_ns = (before.mean_ns - measured_ns.max(gpu_ns)).abs();
            let error_ns = (STANDARD_ERRORS * spread_ns + misfit_ns).min(ns);
            let drift_ns = if gpu_ns > 0.0 {
                0.0
            } else {
                share * after.mean_ns
            };
            let least_ns = ns.min(before.mean_ns - at_worst[at].mean_ns);
            Prediction {
                measured_ns,
                replayed_ns: before.mean_ns,
                gpu_ns,
                gain: Gain {
                    ns,
                    low_ns: (least_ns - error_ns - REST_SLOWER * drift_ns).max(0.0),
                    high_ns: (ns.max(before.mean_ns - at_best[at].mean_ns)
                        + error_ns
                        + REST_FASTER * drift_ns)
                        .min(before.mean_ns),
                },
                removed_ns,
                from_loop_ns,
                unexplained_ns: (before.mean_ns - explained[at].mean_ns).max(0.0),
            }
        };
        self.members.iter().enumerate().map(prediction).collect()
    }

    /// Where a trace shows nothing for long, the thread may have been waiting for the GPU, and the
    /// GPU may have been running work that is missing. At best, such time shrinks as the work does.
    fn with_unseen_waits(&self, scenario: &Scenario) -> Scenario {
        let tasks = || self.graph.tasks.iter().zip(&scenario.kept);
        let work = tasks()
            .filter(|(task, _)| matches!(task.role, Role::Delay | Role::Work | Role::Transfer));
        let (kept_ns, all_ns) = work.fold((1.0, 1.0), |(kept_ns, all_ns), (task, &kept)| {
            (
                kept_ns + f64::from(kept) * task.own_ns,
                all_ns + task.own_ns,
            )
        });
        let is_unseen = |task: &Task| {
            let (site, stepper) = (&self.sites[task.label.site], self.stepper_of(task));
            let is_blank =
                site.line.is_none() && site.operators.is_empty() && site.phase != Phase::Data;
            task.own_ns > UNSEEN_NS
                && (task.role == Role::Delay
                    || task.role == Role::Run
                        && is_blank
                        && self.aggregates.steppers[stepper].capture.is_imported)
        };
        let share = (kept_ns / all_ns) as f32;
        let kept = tasks().map(|(task, &kept)| {
            if is_unseen(task) {
                kept.min(share)
            } else {
                kept
            }
        });
        Scenario {
            kept: kept.collect(),
            // Crowded threads spend CPU time on switching, which goes with the crowding.
            needs_cpus: false,
            ..*scenario
        }
    }

    /// A queue lets a supplier or a stream fall behind for a few steps, but not for good. So a step
    /// takes at least as long as each of those works for it, on any rank that it waits for.
    fn paces(&self, scenario: &Scenario, is_pessimistic: bool) -> Vec<Pace> {
        let times = self.graph.replay(&scenario.kept, is_pessimistic);
        let job_of = |member: &Member| {
            let arrivals = &self.aggregates.arrivals[member.window.stepper];
            (
                arrivals.component,
                (arrivals.matched == 0).then_some(member.window.stepper),
            )
        };
        let mut least_ns = BTreeMap::<_, f64>::new();
        let mut limit = |member: usize, ns: f64| {
            let least_ns = least_ns.entry(job_of(&self.members[member])).or_default();
            *least_ns = least_ns.max(ns);
        };
        // A loop that stops waiting for other threads may have stopped giving them work.
        let mut tasks = self.graph.tasks.iter().zip(&scenario.kept);
        let frees_helpers = tasks
            .any(|(task, &kept)| kept < 0.9 && task.role == Role::Wait && self.is_of_loop(task));
        for (lane, ns) in self.lanes.iter().zip(self.busy_ns(scenario)) {
            match lane.kind {
                LaneKind::Stream => limit(lane.member, ns),
                LaneKind::Supplier if !scenario.frees_suppliers => limit(lane.member, ns),
                LaneKind::Helper if !frees_helpers => limit(lane.member, ns),
                _ => {}
            }
        }
        if scenario.needs_cpus {
            (self.cpu_ns(scenario).into_iter().enumerate())
                .for_each(|(member, ns)| limit(member, ns));
        }
        let pace = |member: &Member| {
            let ends = member.boundaries.iter().map(|&id| times[id as usize].1);
            let steps_ns = Vec::from_iter(ends.tuple_windows().map(|(a, b)| b - a));
            let mean_ns = steps_ns.iter().sum::<f64>() / member.window.steps;
            Pace {
                steps_ns,
                mean_ns: mean_ns.max(least_ns.get(&job_of(member)).copied().unwrap_or(0.0)),
            }
        };
        self.members.iter().map(pace).collect()
    }

    /// For each lane, the time of its own work in a step.
    fn busy_ns(&self, scenario: &Scenario) -> Vec<f64> {
        let lanes = self.lanes.iter().map(|lane| {
            let works = |task: &Task| match task.role {
                Role::Run | Role::Work | Role::Transfer => true,
                Role::Sleep => matches!(
                    self.sites[task.label.site].wait,
                    Cause::Sleep | Cause::FileIo
                ),
                _ => false,
            };
            let ids = lane.tasks.clone().filter(|&id| works(&self.graph[id]));
            let ns = ids.map(|id| self.graph[id].own_ns * f64::from(scenario.kept[id as usize]));
            ns.sum::<f64>() / self.members[lane.member].window.steps
        });
        lanes.collect()
    }

    /// For each member, how long its CPUs need for a step's work, without any spinning.
    fn cpu_ns(&self, scenario: &Scenario) -> Vec<f64> {
        let mut all_ns = vec![0.0; self.members.len()];
        for (task, &kept) in self.graph.tasks.iter().zip(&scenario.kept) {
            if task.role == Role::Run && self.sites[task.label.site].cause != Cause::ThreadPool {
                let at = self.lanes[task.lane as usize].member;
                let window = &self.members[at].window;
                let cpus = self.aggregates.steppers[window.stepper].cpus.max(1) as f64;
                all_ns[at] += task.ns() * f64::from(kept) / window.steps / cpus;
            }
        }
        all_ns
    }
}
