//! Where a step's time goes, on the loop's thread and on the GPU. The parts add up to the step.

use std::collections::BTreeSet;

use profd_frameworks::cause::{Cause, Phase};

use crate::aggregates::{
    Aggregates, COMMUNICATION, COMPUTE, COPY, Entry, Group, IDLE, Starved, SteppingProcess,
};
use crate::findings::blocking_time::BlockingTime;

const TOP_LINES: usize = 3;

pub struct Anatomy {
    /// This and the parts are means over the steps of all stepping processes.
    pub step_ns: f64,
    pub steps: Option<f64>,
    pub parts: Vec<(String, f64)>,
    pub is_sampled: bool,
}

impl Anatomy {
    fn of(
        steppers: &[&SteppingProcess<'_>],
        parts: Vec<(String, f64)>,
        is_sampled: bool,
    ) -> Option<Self> {
        let steps: f64 = steppers.iter().map(|stepper| stepper.steps()).sum();
        Some(Self {
            steps: (steppers.first()?.has_steps).then_some(steps / steppers.len() as f64),
            step_ns: parts.iter().map(|part| part.1).sum(),
            parts,
            is_sampled,
        })
    }
}

pub fn of_loop(aggregates: &Aggregates<'_>) -> Option<Anatomy> {
    let mut steppers = Vec::from_iter(&aggregates.steppers);
    steppers.retain(|stepper| !stepper.entries.is_empty());
    let steps: f64 = steppers.iter().map(|stepper| stepper.steps()).sum();
    let parts =
        Phase::ALL.map(|(phase, name)| (name.to_owned(), in_phase(aggregates, phase).ns / steps));
    let mut parts = Vec::from(parts);
    // Most jobs do not evaluate while they are recorded.
    parts.retain(|(name, ns)| name != "evaluation" || *ns != 0.0);
    let mut entries = steppers.iter().flat_map(|stepper| &stepper.entries);
    Anatomy::of(&steppers, parts, entries.any(|one| one.samples.is_some()))
}

/// The time of the loops' threads in a phase. A phase that a job labels is exactly what it labels.
pub fn in_phase<'a>(aggregates: &'a Aggregates<'_>, phase: Phase) -> Group<'a> {
    Group::of(aggregates.steppers.iter().flat_map(|stepper| {
        let label = |entry: &Entry| {
            let is_apart =
                entry.phase == Phase::Evaluation || aggregates.sites[entry.site].recomputes();
            (entry.label).filter(|&label| !(is_apart && label != entry.phase))
        };
        let labelled = BTreeSet::from_iter(stepper.entries.iter().filter_map(label));
        stepper
            .entries
            .iter()
            .filter(move |entry| match label(entry) {
                Some(label) => label == phase,
                None if entry.phase == Phase::Evaluation => phase == entry.phase,
                None if labelled.contains(&entry.phase) => phase == Phase::Other,
                None => entry.phase == phase,
            })
    }))
}

/// The lines at which the loop's thread spends most, running or waiting. A wait for a CPU that
/// other programs hold is not the line's doing.
pub fn by_line(aggregates: &Aggregates<'_>) -> Option<Anatomy> {
    let whole = of_loop(aggregates)?;
    let all = aggregates.of_loops();
    let placed = all.only(|entry| aggregates.sites[entry.site].line.is_some());
    let lines = placed
        .only(|entry| entry.starved != Some(Starved::OtherPrograms) && entry.cause != Cause::NoWork)
        .split(|entry| aggregates.sites[entry.site].name())
        .into_iter();
    let parts = lines
        .take(TOP_LINES)
        .map(|(name, line)| (name.to_owned(), whole.step_ns * line.ns / all.ns));
    Some(Anatomy {
        parts: parts.collect(),
        ..whole
    })
}

/// The GPU's time by class of work. With no steps, it covers the first operation to the last.
pub fn of_gpu(aggregates: &Aggregates<'_>) -> Option<Anatomy> {
    let blocking_times = BlockingTime::all(aggregates);
    let on_gpus = blocking_times.iter().filter_map(|one| {
        let mut by_class = one.device?.in_steps();
        by_class[IDLE] = (by_class[IDLE] - one.device?.graph_gaps_ns()).max(0.0);
        Some((one.stepper, by_class))
    });
    let (steppers, times): (Vec<_>, Vec<_>) = on_gpus.unzip();
    let steps: f64 = steppers.iter().map(|stepper| stepper.steps()).sum();
    let classes = [
        (COMPUTE, "compute"),
        (COPY, "copies"),
        (COMMUNICATION, "exposed communication"),
        (IDLE, "idle"),
    ];
    let mut parts = Vec::from(classes.map(|(class, name)| {
        let each = times.iter().map(|by_class| by_class[class]);
        (name.to_owned(), each.sum::<f64>() / steps)
    }));
    let unrecorded = blocking_times.iter().filter_map(|one| {
        let device = one.device?;
        let at_edges_ns = one.stepper.total_ns() - device.in_steps().iter().sum::<f64>();
        Some(
            device.graph_gaps_ns()
                + if one.stepper.has_steps {
                    at_edges_ns
                } else {
                    0.0
                },
        )
    });
    let unrecorded_ns: f64 = unrecorded.sum();
    parts
        .extend((unrecorded_ns >= steps).then_some(("not recorded".into(), unrecorded_ns / steps)));
    Anatomy::of(&steppers, parts, false)
}
