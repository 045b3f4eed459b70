//! Makes one list of the findings of all stepping processes.
//!
//! Stepping processes run at the same time, so the costs of their findings can add up to more than
//! a step. A finding that no longer fits in the step must overlap the others, and is listed as
//! concurrent. So is a large cost that hides behind other work.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

use profd_capture::names;

use super::blocking_time::{BlockingTime, MIN_GAIN};
use super::finding::Finding;
use super::gains::{self, Versions};
use crate::aggregates::Aggregates;
use crate::replay::Model;
use crate::units;

pub const MAX_FINDINGS: usize = 5;
const MAX_CONCURRENT: usize = 2;
/// Each takes a few replays, so only the costliest get a gain.
const MAX_REPLAYED: usize = 12;
/// The share of a step from which a cost is mentioned, although its fix alone would gain little.
const MENTIONED_COST: f64 = 0.1;
/// From this share, such a cost can be a finding all the same.
const NOTABLE_COST: f64 = 0.2;
/// A whole step, and the error of adding its parts up.
const WHOLE: f64 = 1.0 + 1e-9;

/// Returns the findings and the concurrent ones, by their gains. A finding that several stepping
/// processes share is given once, with the cost of the worst.
pub fn merge(
    model: &Model<'_>,
    blocking_times: &[BlockingTime<'_>],
    all: Vec<(usize, Finding)>,
) -> (Vec<Finding>, Vec<Finding>) {
    let mut alike = BTreeMap::<_, Vec<Versions>>::new();
    for (stepper, mut finding) in all {
        super::context::add(&blocking_times[stepper], &mut finding);
        let key = (finding.kind, finding.cause, finding.function.clone());
        // One function can have several findings in one process, each about another line.
        let kin = alike.entry(key).or_default();
        let free = (kin.iter_mut()).filter(|versions| versions.iter().all(|one| one.0 != stepper));
        match free.min_by_key(|versions| versions[0].1.name != finding.name) {
            Some(versions) => versions.push((stepper, finding)),
            None => kin.push(vec![(stepper, finding)]),
        }
    }
    let mut alike = Vec::from_iter(alike.into_values().flatten());
    for versions in &mut alike {
        versions.sort_by_key(|(_, finding)| Reverse(finding.step_ns.round() as u64));
    }
    alike.sort_by_key(|versions| Reverse(versions[0].1.step_ns.round() as u64));
    alike.truncate(MAX_REPLAYED);
    (alike.iter_mut()).for_each(|versions| gains::assess(model, blocking_times, versions));
    alike.sort_by_key(|versions| Reverse(versions[0].1.gain.ns.round() as u64));
    let (mut findings, mut concurrent, mut room) = (Vec::new(), Vec::new(), WHOLE);
    for versions in alike {
        if findings.len() == MAX_FINDINGS {
            break;
        }
        let (blocking, worst) = (&blocking_times[versions[0].0], &versions[0].1);
        let least_ns = MIN_GAIN * blocking.own_ns / blocking.steps;
        let may_gain = worst.share >= NOTABLE_COST && worst.gain.high_ns >= 2.0 * least_ns;
        // Large costs that hide behind each other are no sign of health, so the first is shown.
        let is_only = findings.is_empty() && worst.share >= NOTABLE_COST;
        let gains = worst.gain.ns >= least_ns || may_gain || is_only;
        let fitting = (versions.iter()).position(|(_, one)| gains && one.share <= room);
        let mut finding = with_whereabouts(model.aggregates, &versions, fitting.unwrap_or(0));
        if finding.gain.ns < least_ns && finding.gain.high_ns >= 2.0 * least_ns {
            finding.is_tentative = true;
            finding
                .remark("The recording does not show whether other work would then set the pace.");
        } else if finding.gain.ns < finding.step_ns / 2.0 {
            finding.remark("Other work goes on meanwhile, and would then set the pace.");
        } else if finding.gain.ns > 1.5 * finding.step_ns && versions.len() > 1 {
            finding
                .remark("It strikes the ranks at different times, and all of them wait each time.");
        }
        if fitting.is_some() {
            room -= finding.share;
            findings.push(finding);
        } else if concurrent.len() < MAX_CONCURRENT && (gains || finding.share >= MENTIONED_COST) {
            concurrent.push(finding);
        }
    }
    (findings, concurrent)
}

/// The chosen version of a finding, with a sentence on which stepping processes have it. The worst
/// comes first.
fn with_whereabouts(
    aggregates: &Aggregates<'_>,
    versions: &[(usize, Finding)],
    chosen: usize,
) -> Finding {
    let mut finding = versions[chosen].1.clone();
    if aggregates.steppers.len() == 1 || finding.is_about_all_ranks {
        return finding;
    }
    let steppers = BTreeSet::from_iter(versions.iter().map(|version| version.0));
    finding.rank = aggregates.steppers[versions[0].0]
        .rank()
        .filter(|_| steppers.len() == 1);
    let ranks = steppers.iter().map(|&stepper| {
        let stepper = &aggregates.steppers[stepper];
        stepper
            .rank()
            .filter(|_| !stepper.shares_rank)
            .map(u64::from)
    });
    let title = |at: usize| aggregates.steppers[versions[at].0].title();
    let worst = match chosen {
        0 => title(0),
        _ => format!(
            "{}, with {}, but the cost given is that of {}",
            title(0),
            units::duration(versions[0].1.step_ns as u64),
            title(chosen),
        ),
    };
    finding.remark(match (steppers.len(), Option::<Vec<_>>::from_iter(ranks)) {
        (1, _) => format!("Only in {}.", title(0)),
        (_, Some(ranks)) => {
            format!(
                "In ranks {}; worst in {worst}.",
                names::number_ranges(ranks)
            )
        }
        (count, None) => format!("In {count} processes; worst in {worst}."),
    });
    finding
}
