//! The tasks that a waste describes: what they add up to, and what its change leaves of them.

use std::collections::BTreeMap;

use profd_frameworks::waste::{Left, Signs, Waste};
use rustc_hash::FxHashMap;

use super::pieces::Pieces;
use crate::replay::{Role, Scenario, Task};
use crate::site::Line;

pub struct Wasted<'a> {
    pieces: &'a Pieces<'a>,
    pub scenario: Scenario,
    /// For each task, whether it is the waste itself.
    is_waste: Vec<bool>,
}

impl<'a> Wasted<'a> {
    /// None if the job has none of it.
    pub fn of(pieces: &'a Pieces<'a>, waste: &Waste) -> Option<Self> {
        let showing = |rule: &(Signs, Left)| (pieces.showing(rule.0), rule.1);
        let mut rules = Vec::from_iter(waste.time.iter().map(showing));
        if !rules.iter().any(|(shows, _)| shows.contains(&true)) {
            return None;
        }
        rules.extend(waste.also.iter().map(showing));
        let rule_of = |piece: usize| rules.iter().position(|(shows, _)| shows[piece]);
        let of_tasks = Vec::from_iter(pieces.tasks().map(|(_, piece)| rule_of(piece?)));
        let tasks = &pieces.model.graph.tasks;

        let mut scenario = pieces.model.scenario(|_| 1.0);
        let kept = &mut scenario.kept;
        // A stream's tasks are in order, and each piece of work comes after its delay.
        let mut chain = Vec::<usize>::new();
        for (at, task) in tasks.iter().enumerate() {
            let left = of_tasks[at].map(|rule| rules[rule].1);
            let is_link = matches!(left, Some(Left::OneOfEachChain));
            let place = |task: &Task| (task.lane, task.step);
            let goes_on = (chain.last()).is_none_or(|&last| place(&tasks[last]) == place(task));
            if task.role != Role::Delay && !(is_link && goes_on) {
                fuse(&mut chain, kept);
            }
            chain.extend(is_link.then_some(at));
            kept[at] = match left {
                None | Some(Left::OneOfEachChain) => 1.0,
                Some(Left::Nothing) => 0.0,
                // No faster call makes the GPU finish sooner.
                Some(_) if task.role == Role::Sync => 1.0,
                Some(Left::Share(share)) => share,
                Some(Left::UsedMultiprocessors) => task.spread,
                Some(Left::AtPeakOf(precision)) => pieces.time_at_peak_of(precision),
            };
        }
        fuse(&mut chain, kept);
        let is_waste = (of_tasks.iter().zip(&*kept))
            .map(|(rule, &kept)| rule.is_some_and(|rule| rule < waste.time.len()) && kept < 1.0);
        let mut is_waste = Vec::from_iter(is_waste);
        for (at, task) in tasks.iter().enumerate() {
            match (task.role, task.previous.map(|id| id as usize)) {
                // These interrupt what the thread was doing, and go with it.
                (Role::Ready | Role::Gil, Some(previous)) => {
                    (kept[at], is_waste[at]) = (kept[previous], is_waste[previous])
                }
                (Role::Delay, _) if !task.is_unexplained => kept[at] = kept[at + 1],
                _ => {}
            }
        }
        Some(Self {
            pieces,
            scenario,
            is_waste,
        })
    }

    /// The share of the wasted time that shows the signs.
    pub fn share_showing(&self, signs: Signs) -> f64 {
        let shows = self.pieces.showing(signs);
        let (mut showing_ns, mut all_ns) = (0.0, 0.0);
        for ((task, piece), &is_waste) in self.pieces.tasks().zip(&self.is_waste) {
            if let Some(piece) = piece.filter(|_| is_waste) {
                showing_ns += if shows[piece] { task.ns() } else { 0.0 };
                all_ns += task.ns();
            }
        }
        showing_ns / f64::max(all_ns, 1.0)
    }

    /// The index of the model's member that wastes most, and its sum.
    pub fn worst_member(&self) -> Option<(usize, Sum)> {
        let members = 0..self.pieces.model.members.len();
        let sums = members.map(|member| (member, Sum::of(self.pieces, &self.is_waste, member)));
        sums.max_by(|a, b| a.1.ns().total_cmp(&b.1.ns()))
    }
}

fn fuse(chain: &mut Vec<usize>, kept: &mut [f32]) {
    let share = (chain.len() as f32).recip();
    chain.drain(..).for_each(|at| kept[at] = share);
}

/// Some tasks of one member, in a mean step.
#[derive(Default)]
pub struct Sum {
    /// Without the waits for the GPU, which are only counted.
    pub thread_ns: f64,
    pub syncs: f64,
    pub gpu_ns: f64,
    pub kernels: f64,
    /// About how many the time is known from, in all steps. None if most of it was measured.
    pub samples: Option<u64>,
    pub is_in_each_step: bool,
    /// The user's line that has a third of the time or more.
    pub line: Option<Line>,
}

impl Sum {
    pub fn showing(pieces: &Pieces<'_>, signs: Signs, member: usize) -> Self {
        let shows = pieces.showing(signs);
        let counts = pieces
            .tasks()
            .map(|(_, piece)| piece.is_some_and(|piece| shows[piece]));
        Self::of(pieces, &Vec::from_iter(counts), member)
    }

    fn of(pieces: &Pieces<'_>, counts: &[bool], member: usize) -> Self {
        let model = pieces.model;
        let window = &model.members[member].window;
        let capture = model.aggregates.steppers[window.stepper].capture;
        let is_own = |task: &Task| model.lanes[task.lane as usize].member == member;
        let tasks = model.graph.tasks.iter().zip(counts);
        let tasks = tasks.filter(|(task, counts)| **counts && is_own(task));
        let (mut sum, mut running_ns, mut asleep_ns) = (Self::default(), 0.0, 0.0);
        let (mut steps, mut by_site) = (FxHashMap::<_, f64>::default(), BTreeMap::<_, f64>::new());
        for (task, step) in tasks.filter_map(|(task, _)| Some((task, model.step_of(task)?))) {
            let (ns, one) = (task.ns() / window.steps, window.steps.recip());
            match task.role {
                Role::Sync => sum.syncs += one,
                Role::Work | Role::Transfer => {
                    (sum.gpu_ns, sum.kernels) = (sum.gpu_ns + ns, sum.kernels + one)
                }
                _ => sum.thread_ns += ns,
            }
            running_ns += if task.role == Role::Run { ns } else { 0.0 };
            asleep_ns += if matches!(task.role, Role::Sleep | Role::Wait | Role::Collective) {
                ns
            } else {
                0.0
            };
            *steps.entry(step).or_default() += task.ns();
            *by_site.entry(task.label.site).or_default() += ns;
        }
        let is_sampled = capture.has_samples && sum.gpu_ns == 0.0 && running_ns > asleep_ns;
        let samples = running_ns * window.steps * f64::from(capture.header.frequency_hz) / 1e9;
        sum.samples = (is_sampled && sum.syncs == 0.0).then_some(samples as u64);
        // What is shorter than the time between two samples is not seen in each step that has it.
        let seen = sum
            .samples
            .map_or(window.steps, |count| window.steps.min(count as f64));
        // A little in each step must not vouch for much in a few.
        let least_ns = steps.values().sum::<f64>() / window.steps.max(1.0) / 4.0;
        let count = steps.values().filter(|&&ns| ns >= least_ns).count();
        sum.is_in_each_step = count as f64 >= seen / 2.0;

        let mut by_line = BTreeMap::<&Line, f64>::new();
        for (&site, ns) in by_site
            .iter()
            .filter(|(site, _)| model.sites[**site].is_users)
        {
            if let Some(line) = &model.sites[site].line {
                *by_line.entry(line).or_default() += ns;
            }
        }
        let main = by_line.into_iter().max_by(|a, b| a.1.total_cmp(&b.1));
        let least_ns = by_site.values().sum::<f64>() / 3.0;
        sum.line = main
            .filter(|main| main.1 >= least_ns)
            .map(|main| main.0.clone());
        sum
    }

    /// The GPU and the threads work side by side, so the longer of their times counts.
    pub fn ns(&self) -> f64 {
        self.gpu_ns.max(self.thread_ns)
    }
}
