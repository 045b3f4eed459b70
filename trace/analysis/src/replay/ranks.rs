//! Ties the ranks together: a collective ends some time after the last of its ranks has come to it.

use std::io;

use itertools::Itertools;
use rustc_hash::FxHashMap;

use super::graph::{Graph, Moment, Role, TaskId};
use super::threads::Chain;
use crate::aggregates::{Aggregates, Collective, arrivals};
use crate::sorter::Sorter;

/// A kernel that takes up to this many times the mean transfer has waited for no other rank.
const USUAL_TRANSFER: f64 = 1.5;

/// One modelled rank. Each capture has a clock of its own.
pub struct Rank {
    pub stepper: usize,
    pub capture: usize,
    pub own_loop: Chain,
    /// The number and the end of each step.
    pub step_ends: Vec<(u64, f64)>,
}

/// Matches the kernels of each collective. Each is left with the time of the shortest, which came
/// last and so did not wait. That needs no common clock. A rank that is not modelled may have come
/// later still, and that wait stays unexplained.
pub fn link_kernels(
    graph: &mut Graph,
    aggregates: &Aggregates<'_>,
    kernels: &[(Collective, TaskId)],
) -> io::Result<()> {
    let key = |one: &Collective| (one.stepper, one.name, one.order, one.start_ns);
    let tasks = FxHashMap::from_iter(kernels.iter().map(|(one, task)| (key(one), *task)));
    let mut rows = Sorter::default();
    kernels.iter().try_for_each(|kernel| rows.push(kernel.0))?;
    let steppers = &aggregates.steppers;
    let is_whole_job = kernels.iter().map(|one| one.0.stepper).unique().count() == steppers.len();
    let mut meet = |ranks: &[Collective]| {
        let ids = Vec::from_iter(ranks.iter().map(|one| tasks[&key(one)]));
        let shortest = ranks.iter().min_by_key(|one| one.ns).unwrap_or(&ranks[0]);
        let usual_ns = aggregates.transfers_ns.get(&(shortest.name, shortest.kind));
        let has_last = match shortest.size {
            0 => is_whole_job,
            size => ranks.len() as u64 >= size,
        } || usual_ns.is_some_and(|ns| (shortest.ns as f64) < USUAL_TRANSFER * ns);
        for (&own, &other) in ids.iter().cartesian_product(&ids).filter(|(a, b)| a != b) {
            // They end together, which gives the difference of their clocks.
            let offset_ns = graph[own].end_ns - graph[other].end_ns;
            graph.depend(own, Moment::after(other - 1, offset_ns));
            graph[own].is_unexplained = !has_last;
        }
    };
    arrivals::compare(
        rows.finish()?,
        steppers,
        &vec![false; steppers.len()],
        &mut Default::default(),
        &mut meet,
    )?;
    Ok(())
}

/// Collectives on the CPU have no records to match. A loop's wait in one is tied to the point that
/// each other rank had reached when it ended or, for a rank that waited too, to the start of its wait.
pub fn link_waits(graph: &mut Graph, aggregates: &Aggregates<'_>, ranks: &[Rank]) {
    for (own, other) in ranks.iter().cartesian_product(ranks) {
        let [own_job, other_job] =
            [own, other].map(|rank| aggregates.arrivals[rank.stepper].component);
        let offset_ns =
            offset_ns(own, other).filter(|_| own.stepper != other.stepper && own_job == other_job);
        let Some(offset_ns) = offset_ns else {
            continue;
        };
        let is_collective = |graph: &Graph, id: TaskId| graph[id].role == Role::Collective;
        let others = Vec::from_iter(
            other
                .own_loop
                .0
                .clone()
                .filter(|&id| is_collective(graph, id)),
        );
        for id in own.own_loop.0.clone() {
            if !is_collective(graph, id) || others.is_empty() {
                continue;
            }
            let (start_ns, end_ns) = (graph[id].start_ns - offset_ns, graph[id].end_ns - offset_ns);
            let begun = &others[..others.partition_point(|&one| graph[one].start_ns < end_ns)];
            let meeting = begun.last().filter(|&&one| graph[one].end_ns > start_ns);
            let at_ns = meeting.map_or(end_ns, |&one| graph[one].start_ns);
            graph.depend(id, other.own_loop.action(graph, at_ns).later(offset_ns));
            graph[id].is_unexplained = false;
        }
    }
}

/// What to add to a time of `other` to get one of `own`. Ranks end their steps at about one time.
fn offset_ns(own: &Rank, other: &Rank) -> Option<f64> {
    if own.capture == other.capture {
        return Some(0.0);
    }
    let others = FxHashMap::from_iter(other.step_ends.iter().copied());
    let offsets = (own.step_ends.iter()).filter_map(|(number, ns)| Some(ns - others.get(number)?));
    let offsets = Vec::from_iter(offsets.sorted_by(f64::total_cmp));
    let upper = offsets.get(offsets.len() / 2)?;
    Some(upper.midpoint(offsets[(offsets.len() - 1) / 2]))
}
