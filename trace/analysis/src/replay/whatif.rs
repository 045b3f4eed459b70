//! What a step would take if some functions, operators, kernels, layers or ranks were faster.

use itertools::Itertools;

use super::balance;
use super::graph::{Role, Task};
use super::model::Model;
use super::prediction::{Gain, Scenario};
use super::what::{Faster, What};
use crate::aggregates::{Aggregates, SteppingProcess};
use crate::{Error, Recording, Selection};

/// A label has a bit for each.
const MAX_CHANGES: usize = u32::BITS as usize;
/// A loop whose GPU needs this many times as long for a step is running ahead of it.
const RUNS_AHEAD: f64 = 1.02;

/// A step with too many events for one model is replayed in pieces, up to this many.
const MAX_PIECES: usize = 16;

/// Times are those of the slowest rank's mean step or, with no steps, of the whole recording.
pub struct WhatIf {
    pub has_steps: bool,
    pub step_ns: f64,
    /// The loop runs ahead of the GPU, and `step_ns` is the GPU's time for a step.
    pub runs_ahead: bool,
    /// The replay with nothing changed, and with the changes.
    pub replayed_ns: f64,
    pub predicted_ns: f64,
    pub gain: Gain,
    /// The time that the changes take out, on the rank where that is most, hidden or not.
    pub removed_ns: f64,
    /// The part of the step that rests on waits for something that was not recorded.
    pub unexplained_ns: f64,
    pub is_sampled: bool,
    /// How many were replayed, and how many there are.
    pub steps: (f64, f64),
    pub ranks: (usize, usize),
}

impl WhatIf {
    pub fn of(recording: &Recording, changes: &[Faster]) -> Result<Self, Error> {
        if changes.len() > MAX_CHANGES {
            return Err(Error::TooManyChanges(MAX_CHANGES));
        }
        let aggregates = Selection::new(recording, None)?.aggregates(&mut |_, _| {})?;
        let mut matched = vec![false; changes.len()];
        let (first, pieces) = Self::of_piece(&aggregates, changes, 0.0, &mut matched)?;
        let (mut all, count) = (vec![first], pieces.min(MAX_PIECES));
        for at in 1..count {
            let position = at as f64 / (count - 1) as f64;
            all.push(Self::of_piece(&aggregates, changes, position, &mut matched)?.0);
        }
        if let Some((change, _)) = changes.iter().zip(matched).find(|one| !one.1) {
            let (what, hint) = (change.what.to_string(), change.what.hint());
            return Err(Error::NoMatch { what, hint });
        }
        Ok(Self::mean(&all, 1.0 - count as f64 / pieces as f64))
    }

    /// Each piece stands for the whole. The share that is `unseen` may differ as much as they do.
    fn mean(all: &[Self], unseen: f64) -> Self {
        let sum = |amount: fn(&Self) -> f64| all.iter().map(amount).sum::<f64>();
        let mean = |amount| sum(amount) / all.len() as f64;
        let gains = all.iter().map(|one| one.gain.ns);
        let (least_ns, most_ns) = gains.minmax().into_option().unwrap_or_default();
        let ns = mean(|one| one.gain.ns);
        Self {
            step_ns: mean(|one| one.step_ns),
            runs_ahead: all.iter().all(|one| one.runs_ahead),
            replayed_ns: mean(|one| one.replayed_ns),
            predicted_ns: mean(|one| one.predicted_ns),
            gain: Gain {
                ns,
                low_ns: (mean(|one| one.gain.low_ns) - unseen * (ns - least_ns)).max(0.0),
                high_ns: mean(|one| one.gain.high_ns) + unseen * (most_ns - ns),
            },
            removed_ns: mean(|one| one.removed_ns),
            unexplained_ns: mean(|one| one.unexplained_ns),
            is_sampled: all.iter().any(|one| one.is_sampled),
            steps: (sum(|one| one.steps.0), all[0].steps.1),
            ..all[0]
        }
    }

    /// Marks the changes that match something, and also gives the number of pieces.
    fn of_piece(
        aggregates: &Aggregates<'_>,
        changes: &[Faster],
        position: f64,
        matched: &mut [bool],
    ) -> Result<(Self, usize), Error> {
        let steppers = &aggregates.steppers;
        let slowest = SteppingProcess::slowest(steppers);
        let stepper_of = |change: &Faster| match change.what {
            What::Rank(rank) => steppers.iter().position(|one| one.rank() == Some(rank)),
            _ => None,
        };
        let wanted = Vec::from_iter(changes.iter().filter_map(stepper_of).chain(slowest));
        let patterns = Vec::from_iter(changes.iter().map(|change| change.what.clone()));
        let model = Model::of_piece(aggregates, &wanted, &patterns, position)?;
        if model.members.is_empty() {
            return Err(Error::NothingToReplay);
        }
        let to_even_out = changes.iter().filter(|change| change.factor.is_none());
        let slow = Vec::from_iter(to_even_out.filter_map(stepper_of));
        let mut scenario = match slow.is_empty() {
            true => model.scenario(|_| 1.0),
            false => balance::as_fast_as_others(&model, &slow).ok_or(Error::NoOtherRanks)?,
        };
        for (bit, change) in changes.iter().enumerate() {
            let stepper = stepper_of(change);
            let is_meant = |task: &Task| {
                task.label.matches & 1 << bit != 0 || Some(model.stepper_of(task)) == stepper
            };
            matched[bit] |= model.graph.tasks.iter().any(is_meant);
            if stepper.is_none() || change.factor.is_some() {
                let own = scenario_of(&model, change, is_meant, stepper);
                let all = scenario.kept.iter_mut().zip(own.kept);
                all.for_each(|(all, own)| *all = all.min(own));
                scenario.frees_suppliers |= own.frees_suppliers;
            }
        }
        let samples = sample_count(&model, &scenario);

        // The modelled steps stand for all of them.
        let predictions = model
            .predict(&scenario, samples)
            .into_iter()
            .zip(&model.members);
        let all = Vec::from_iter(predictions.map(|(one, member)| {
            let scale = steppers[member.window.stepper].mean_step_ns() / one.measured_ns.max(1.0);
            (one, scale, member)
        }));
        let most = |amount: &dyn Fn(&super::prediction::Prediction) -> f64| {
            all.iter()
                .map(|(one, scale, _)| scale * amount(one))
                .fold(0.0, f64::max)
        };
        let replayed_ns = most(&|one| one.replayed_ns);
        let gain_of =
            |amount: fn(Gain) -> f64| replayed_ns - most(&|one| one.replayed_ns - amount(one.gain));
        let gain = Gain {
            ns: gain_of(|gain| gain.ns),
            low_ns: gain_of(|gain| gain.low_ns),
            high_ns: gain_of(|gain| gain.high_ns),
        };
        let (measured_ns, gpu_ns) = (most(&|one| one.measured_ns), most(&|one| one.gpu_ns));
        let runs_ahead = gpu_ns > RUNS_AHEAD * measured_ns;
        let window = &all[0].2.window;
        let answer = Self {
            has_steps: steppers[window.stepper].has_steps,
            step_ns: if runs_ahead { gpu_ns } else { measured_ns },
            runs_ahead,
            replayed_ns,
            predicted_ns: replayed_ns - gain.ns,
            gain,
            removed_ns: most(&|one| one.removed_ns),
            unexplained_ns: most(&|one| one.unexplained_ns),
            is_sampled: samples.is_some(),
            steps: (window.steps, steppers[window.stepper].steps()),
            ranks: (model.members.len(), steppers.len()),
        };
        Ok((answer, window.pieces))
    }
}

fn scenario_of(
    model: &Model<'_>,
    change: &Faster,
    is_meant: impl Fn(&Task) -> bool,
    stepper: Option<usize>,
) -> Scenario {
    let share = change.factor.map_or(0.0, |factor| factor.recip() as f32);
    let mut scenario = model.scenario(|task| match task.role {
        _ if !is_meant(task) => 1.0,
        Role::Delay | Role::HandOff => 1.0,
        // A rank does not set the speed of its links, and its other threads end its waits.
        Role::Transfer | Role::Collective | Role::Wait if stepper.is_some() => 1.0,
        // A call that is gone waits for nothing, but no faster call makes the GPU finish sooner.
        Role::Sync if share > 0.0 => 1.0,
        _ => share,
    });
    scenario.frees_suppliers = model.cuts_a_wait_for_input(&scenario, |kept| kept == 0.0);
    balance::release_followers(model, stepper.as_slice(), &mut scenario);
    scenario
}

/// About how many samples the changed time is known from. None if most of it was measured.
fn sample_count(model: &Model<'_>, scenario: &Scenario) -> Option<u64> {
    let changed = (model.graph.tasks.iter().zip(&scenario.kept)).filter(|(_, kept)| **kept < 1.0);
    let by_rate = changed.map(|(task, _)| {
        let capture = model.aggregates.steppers[model.stepper_of(task)].capture;
        let is_sampled = task.role == Role::Run && capture.has_samples;
        (is_sampled.then_some(capture.header.frequency_hz), task.ns())
    });
    let by_rate = by_rate.into_grouping_map().sum();
    let (rate_hz, ns) = by_rate.into_iter().max_by(|a, b| a.1.total_cmp(&b.1))?;
    Some((ns * f64::from(rate_hz?) / 1e9) as u64)
}
