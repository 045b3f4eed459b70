//! What a step would take if some functions, operators, kernels, layers or ranks were faster.

use itertools::Itertools;

use super::balance;
use super::graph::{Role, Task};
use super::model::Model;
use super::prediction::{Gain, Scenario};
use super::what::{Faster, What};
use crate::{Error, Recording, Selection};

/// A label has a bit for each.
const MAX_CHANGES: usize = u32::BITS as usize;
/// A loop whose GPU needs this many times as long for a step is running ahead of it.
const RUNS_AHEAD: f64 = 1.02;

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
        let steppers = &aggregates.steppers;
        let mean_ns = |at: usize| steppers[at].total_ns() / steppers[at].steps();
        let slowest = (0..steppers.len()).max_by(|&a, &b| mean_ns(a).total_cmp(&mean_ns(b)));
        let stepper_of = |change: &Faster| match change.what {
            What::Rank(rank) => steppers.iter().position(|one| one.rank() == Some(rank)),
            _ => None,
        };
        let wanted = Vec::from_iter(changes.iter().filter_map(stepper_of).chain(slowest));
        let patterns = Vec::from_iter(changes.iter().map(|change| change.what.clone()));
        let model = Model::of(&aggregates, &wanted, &patterns)?;
        if model.members.is_empty() {
            return Err(Error::NothingToReplay);
        }
        let mut scenario = model.scenario(|_| 1.0);
        for (bit, change) in changes.iter().enumerate() {
            let own = scenario_of(&model, change, 1 << bit, stepper_of(change))?;
            (scenario.kept.iter_mut().zip(own.kept)).for_each(|(all, own)| *all = all.min(own));
            scenario.frees_suppliers |= own.frees_suppliers;
        }
        let samples = sample_count(&model, &scenario);

        // The modelled steps stand for all of them.
        let predictions = model
            .predict(&scenario, samples)
            .into_iter()
            .zip(&model.members);
        let all = Vec::from_iter(predictions.map(|(one, member)| {
            let scale = mean_ns(member.window.stepper) / one.measured_ns.max(1.0);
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
        Ok(Self {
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
        })
    }
}

fn scenario_of(
    model: &Model<'_>,
    change: &Faster,
    bit: u32,
    stepper: Option<usize>,
) -> Result<Scenario, Error> {
    let is_meant =
        |task: &Task| task.label.matches & bit != 0 || Some(model.stepper_of(task)) == stepper;
    if !model.graph.tasks.iter().any(is_meant) {
        let (what, hint) = (change.what.to_string(), change.what.hint());
        return Err(Error::NoMatch { what, hint });
    }
    if let Some(stepper) = stepper.filter(|_| change.factor.is_none()) {
        return balance::as_fast_as_others(model, stepper).ok_or(Error::NoOtherRanks);
    }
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
    let mut tasks = model.graph.tasks.iter().zip(&scenario.kept);
    scenario.frees_suppliers =
        tasks.any(|(task, &kept)| kept == 0.0 && model.waits_for_input(task));
    Ok(scenario)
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
