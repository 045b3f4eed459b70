//! Ordinary waste: the best next moves in a job, whether or not it has a fault.
//!
//! The frameworks' files describe each [`Waste`]. `pieces` finds the tasks of the replay model that
//! fit a description, and a replay with those made shorter gives the most that its change can gain.

mod pieces;
mod wasted;

use std::path::PathBuf;

use itertools::Itertools;
use profd_frameworks::known;
use profd_frameworks::waste::Waste;

use self::pieces::Pieces;
use self::wasted::{Sum, Wasted};
use crate::diagnosis::Diagnosis;
use crate::findings::Cost;
use crate::replay::Model;
use crate::site::Line;
use crate::units;

const MAX_OPPORTUNITIES: usize = 3;
/// A change that would gain less of a step is not mentioned.
const MIN_GAIN: f64 = 0.03;
/// The scenario is a best case already, so the bound adds at most this margin of error.
const MAX_MARGIN: f64 = 1.2;
/// With fewer samples there is no opportunity, and with under twice as many it is tentative.
const MIN_SAMPLES: u64 = 10;

#[derive(Clone)]
pub struct Opportunity {
    pub waste: &'static Waste,
    /// The wasted time: that of the GPU if it has most, and otherwise that of the job's threads.
    pub cost: Cost,
    /// The user's line that has a third of it or more.
    pub line: Option<Line>,
    pub capture: PathBuf,
    pub evidence: String,
    /// None for a framework whose way to make the change is not known.
    pub change: Option<&'static str>,
    /// The most by which a step would be shorter, and its share of the step.
    pub gain_high_ns: f64,
    pub gain_share: f64,
    pub is_tentative: bool,
}

impl Opportunity {
    pub fn headline(&self) -> String {
        crate::findings::headline(self.is_tentative, self.waste.headline)
    }

    pub fn gain_sentence(&self) -> String {
        format!(
            "Gain: at most {}.",
            units::duration(self.gain_high_ns as u64)
        )
    }

    /// With the line of code.
    pub fn advice(&self) -> String {
        let code = self
            .change
            .map_or(String::new(), |code| format!(": `{code}`"));
        format!("{}{code}", self.waste.advice)
    }

    pub fn text(&self) -> String {
        let (headline, gain, advice) = (self.headline(), self.gain_sentence(), self.advice());
        format!(
            "{headline} {} {gain} Try: {advice}. Price: {}.",
            self.evidence, self.waste.price
        )
    }
}

/// The one that gains most comes first.
pub(crate) fn find(model: &Model<'_>, diagnosis: &Diagnosis) -> Vec<Opportunity> {
    let pieces = Pieces::of(model);
    let is_there = |waste: &&Waste| {
        waste.needs.iter().all(|signs| pieces.any(signs))
            && !waste.cured_by.iter().any(|signs| pieces.any(signs))
    };
    let all = known::wastes().filter(is_there);
    let all = all.filter_map(|waste| assess(&pieces, waste, diagnosis));
    all.sorted_by(|a, b| b.gain_high_ns.total_cmp(&a.gain_high_ns))
        .unique_by(|one| one.waste.cause)
        .take(MAX_OPPORTUNITIES)
        .collect()
}

fn assess(
    pieces: &Pieces<'_>,
    waste: &'static Waste,
    diagnosis: &Diagnosis,
) -> Option<Opportunity> {
    let model = pieces.model;
    let wasted = Wasted::of(pieces, waste)?;
    let (member, sum) = wasted.worst_member()?;
    let stepper = &model.aggregates.steppers[model.members[member].window.stepper];
    let step_ns = stepper.mean_step_ns().max(1.0);
    // A short wait for the GPU can leave it idle for long.
    let is_large = sum.ns() >= waste.ordinary_share.max(MIN_GAIN / 3.0) * step_ns
        || waste.ordinary_share == 0.0 && sum.syncs > 0.0;
    if !is_large || !sum.is_in_each_step || sum.samples.is_some_and(|count| count < MIN_SAMPLES) {
        return None;
    }
    let prediction = model
        .predict(&wasted.scenario, sum.samples)
        .swap_remove(member);
    let whole_ns = prediction.replayed_ns.max(1.0);
    if prediction.gain.ns < MIN_GAIN * whole_ns {
        return None;
    }
    let taken_ns = prediction.gain.ns.max(prediction.removed_ns);
    // Ranks on CPUs also lose the work of the threads that communicate, which the replay leaves.
    let is_among_cpu_ranks = model.members.len() > 1 && prediction.gpu_ns == 0.0;
    let gain_high_ns = match is_among_cpu_ranks {
        true => MAX_MARGIN * taken_ns,
        false => prediction.gain.high_ns.min(MAX_MARGIN * taken_ns),
    };
    let beside = waste.beside.iter().map(|&(name, signs)| {
        let ns = Sum::showing(pieces, signs, member).ns();
        format!("{name} take {}", units::duration(ns as u64))
    });
    let mut evidence = vec![measure(&sum, stepper.has_steps, step_ns)];
    let beside = beside.collect_vec().join(", and ");
    evidence.extend((!beside.is_empty()).then(|| format!("Beside that, {beside}.")));
    let mut findings = (1..).zip(&diagnosis.findings);
    let same = findings.find(|(_, one)| one.line.is_some() && one.line == sum.line);
    evidence.extend(same.map(|(number, _)| format!("Finding {number} is about that line too.")));
    // A library's change is no use where the job wastes the time by itself.
    let change = (known::changes(waste).find(|(when, _)| wasted.share_showing(when) >= 0.25))
        .or_else(|| known::changes(waste).find(|(when, _)| pieces.any(when)));
    Some(Opportunity {
        waste,
        cost: Cost {
            step_ns: sum.ns(),
            steps: stepper.step_count(),
            share: sum.ns() / step_ns,
            is_sampled: sum.samples.is_some(),
        },
        capture: stepper.capture.path.clone(),
        evidence: evidence.join(" "),
        change: change.map(|(_, code)| code),
        gain_high_ns,
        gain_share: gain_high_ns / whole_ns,
        is_tentative: !diagnosis.doubts.is_empty()
            || sum.samples.is_some_and(|count| count < 2 * MIN_SAMPLES),
        line: sum.line,
    })
}

/// Such as `It takes 2.00 ms a step (10%), most of all at train (train.py:3).`
fn measure(sum: &Sum, has_steps: bool, step_ns: f64) -> String {
    let amount = |ns: f64| {
        let each = if has_steps { " a step" } else { "" };
        format!(
            "{}{each} ({})",
            units::duration(ns as u64),
            units::whole_percent(ns, step_ns)
        )
    };
    let count = |count: f64, noun| units::counted(count.round().max(1.0) as u64, noun);
    let mut text = match (sum.gpu_ns > 0.0, sum.thread_ns > sum.gpu_ns / 10.0) {
        (false, _) => format!("It takes {}", amount(sum.thread_ns)),
        (true, is_on_cpu) => {
            let on_cpu = format!(
                ", and {} of the CPU's",
                units::duration(sum.thread_ns as u64)
            );
            let (time, kernels) = (amount(sum.gpu_ns), count(sum.kernels, "kernel"));
            let on_cpu = if is_on_cpu { &on_cpu } else { "" };
            format!("It takes {time} of the GPU's time, in {kernels}{on_cpu}")
        }
    };
    text.extend(
        (sum.syncs > 0.0).then(|| format!(", with {} for the GPU", count(sum.syncs, "wait"))),
    );
    text.extend(
        sum.line
            .iter()
            .map(|line| format!(", most of all at {}", line.label)),
    );
    text + "."
}
