//! The job's own labels, with their times in a mean step.

use std::collections::{BTreeMap, BTreeSet};

use itertools::Itertools;

use crate::aggregates::Aggregates;
use crate::findings::Cost;

const MAX_LABELS: usize = 50;

pub struct LabelTime {
    pub name: String,
    pub cost: Cost,
    /// How often it is entered in a step.
    pub count: f64,
    /// The most threads of one stepping process that its time is added over.
    pub threads: usize,
}

pub(super) fn times(aggregates: &Aggregates<'_>) -> Vec<LabelTime> {
    let steppers = &aggregates.steppers;
    // By name: the time, the count, and the threads of each stepping process.
    let mut sums = BTreeMap::<String, (f64, u64, BTreeSet<(usize, u32)>)>::new();
    for (index, stepper) in steppers.iter().enumerate() {
        // Names such as `batch 17`, each used once, are one label with a counter.
        let once = stepper.labels.iter().filter(|(.., sum)| sum.count == 1);
        let alike = once.counts_by(|(name, ..)| without_numbers(name));
        for (name, thread, sum) in stepper.labels.iter() {
            let pattern = without_numbers(name);
            let is_counter = stepper.steps() > 1.0 && sum.count == 1 && alike[&pattern] > 1;
            let all = sums.entry(if is_counter { pattern } else { name.into() });
            let (ns, count, threads) = all.or_default();
            (*ns, *count) = (*ns + sum.ns, *count + sum.count);
            threads.insert((index, thread));
        }
    }
    let steps: f64 = steppers.iter().map(|one| one.steps()).sum();
    let total_ns: f64 = steppers.iter().map(|one| one.total_ns()).sum();
    let has_steps = steppers.iter().any(|one| one.has_steps);
    let times = sums.into_iter().map(|(name, (ns, count, threads))| {
        let threads = threads
            .iter()
            .map(|&(stepper, _)| stepper)
            .dedup_with_count();
        LabelTime {
            name,
            cost: Cost {
                step_ns: ns / steps,
                steps: has_steps.then_some(steps / steppers.len() as f64),
                share: ns / total_ns.max(1.0),
                is_sampled: false,
            },
            count: count as f64 / steps,
            threads: threads.map(|(count, _)| count).max().unwrap_or(0),
        }
    });
    let times = times.sorted_by(|a, b| b.cost.step_ns.total_cmp(&a.cost.step_ns));
    times.take(MAX_LABELS).collect()
}

/// `batch *` for `batch 17`.
fn without_numbers(name: &str) -> String {
    let marked = name
        .chars()
        .map(|c| if c.is_ascii_digit() { '*' } else { c });
    marked.dedup_by(|&a, &b| a == '*' && b == '*').collect()
}
