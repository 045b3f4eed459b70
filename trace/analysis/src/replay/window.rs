//! Chooses the ranks and the run of steps to replay, so that the model's size is bounded.

use std::ops::Range;

use itertools::Itertools;

use crate::aggregates::{Aggregates, Period, SteppingProcess};

/// About as many events are modelled, in all.
pub const EVENTS: usize = 600_000;
const MAX_RANKS: usize = 16;

/// The part of one stepping process's time that is modelled.
#[derive(Clone)]
pub struct Window {
    /// An index of the aggregates' stepping processes.
    pub stepper: usize,
    pub periods: Range<usize>,
    /// The start of the first step, and the end of each.
    pub boundaries: Vec<u64>,
    /// Less than one if a single step has too many events.
    pub steps: f64,
    /// Into how many pieces such a step is cut, of which this is one. Otherwise 1.
    pub pieces: usize,
}

/// The ranks to model: all if they are few. Otherwise those that are `wanted`, those that wait
/// least and so set the pace, and a spread of the others. A whole step of fewer ranks says more than
/// the start of one in many.
pub fn ranks(aggregates: &Aggregates<'_>, wanted: &[usize]) -> Vec<usize> {
    let steppers = &aggregates.steppers;
    let waited_ns = |at: usize| aggregates.arrivals[at].waited_ns / steppers[at].steps();
    let mut all = Vec::from_iter((0..steppers.len()).filter(|&at| steppers[at].total_ns() > 0.0));
    all.sort_by(|&a, &b| waited_ns(a).total_cmp(&waited_ns(b)));
    let wanted = Vec::from_iter(wanted.iter().filter(|at| all.contains(at)).unique());
    let in_a_step = |&at: &usize| events(&steppers[at]) / steppers[at].periods.len().max(1);
    let fitting = EVENTS / all.iter().map(in_a_step).max().unwrap_or(0).max(1);
    let count = fitting.min(MAX_RANKS).max(wanted.len() + 2);
    let spread = (all.iter().rev()).step_by(all.len().div_ceil(count / 2).max(1));
    let chosen = wanted.into_iter().chain(all.iter().interleave(spread));
    Vec::from_iter(chosen.copied().unique().take(count))
}

fn events(stepper: &SteppingProcess<'_>) -> usize {
    let kept = stepper.kept;
    // Most GPU work comes with a launch.
    (kept.samples + kept.waits + kept.calls + 2 * kept.gpu_records) as usize
}

/// Windows with about `budget` events in all. Ranks get the same steps as the first of them. If a
/// step has to be cut, `position` says where in it the piece lies, from 0 to 1.
pub fn choose(
    aggregates: &Aggregates<'_>,
    ranks: &[usize],
    budget: usize,
    position: f64,
) -> Vec<Window> {
    let all: usize = (ranks.iter().map(|&at| events(&aggregates.steppers[at]))).sum();
    let share = (budget as f64 / all.max(1) as f64).min(1.0);
    let mut numbers = None::<(u64, usize)>;
    let window = |&index: &usize| {
        let stepper = &aggregates.steppers[index];
        let same = numbers.and_then(|(first, count)| {
            let at = (stepper.periods.iter()).position(|one| one.number == first)?;
            let run = stepper.periods[at..].chunk_by(follows).next()?;
            Some(at..at + count.min(run.len()))
        });
        let periods = same.unwrap_or_else(|| most_typical(stepper, share));
        let run = &stepper.periods[periods.clone()];
        numbers.get_or_insert((run[0].number, run.len()));
        let ends = run.iter().map(|period| period.end_ns);
        let mut boundaries = Vec::from_iter([run[0].start_ns].into_iter().chain(ends));
        let (mut steps, mut pieces) = (run.len() as f64, 1);
        if let [start_ns, end_ns] = &mut boundaries[..] {
            pieces = (share * stepper.periods.len() as f64).recip().ceil() as usize;
            let piece_ns = run[0].ns().div_ceil(pieces as u64);
            *start_ns += (position * (run[0].ns() - piece_ns) as f64) as u64;
            *end_ns = *start_ns + piece_ns;
            steps = match stepper.has_steps {
                true => (pieces as f64).recip(),
                false => piece_ns as f64 / stepper.total_ns(),
            };
        }
        Window {
            stepper: index,
            periods,
            boundaries,
            steps,
            pieces,
        }
    };
    let windows = ranks.iter().map(window);
    Vec::from_iter(windows.filter(|window| window.steps > 0.0))
}

/// Whether nothing was left out between two steps.
fn follows(earlier: &Period, later: &Period) -> bool {
    later.number.checked_sub(1) == Some(earlier.number)
        && later.start_ns - earlier.end_ns <= earlier.ns()
}

/// Of the longest unbroken runs with at most this share of the steps, the one whose mean step is
/// nearest to that of all steps. That run has about its share of any long steps.
fn most_typical(stepper: &SteppingProcess<'_>, share: f64) -> Range<usize> {
    let periods = &stepper.periods;
    let runs = || periods.chunk_by(follows).map(<[_]>::len);
    let longest = runs().max().unwrap_or(1);
    let count = ((share * periods.len() as f64) as usize).clamp(1, longest);
    let usual_ns = count as f64 * stepper.total_ns() / periods.len() as f64;
    let mut end = 0;
    let starts = runs().flat_map(|length| {
        end += length;
        end - length..(end + 1).saturating_sub(count)
    });
    let distance = |&at: &usize| {
        let ns = (periods[at + count - 1].end_ns - periods[at].start_ns) as f64;
        match stepper.has_steps {
            true => (ns - usual_ns).abs(),
            false => -ns,
        }
    };
    let start = starts.min_by(|a, b| distance(a).total_cmp(&distance(b)));
    start.map_or(0..1, |start| start..start + count)
}
