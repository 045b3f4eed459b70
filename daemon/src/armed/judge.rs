//! Tells a step that is worth saving from one that a healthy job has now and then.

use std::collections::BTreeMap;

use profd_analysis::long_steps::{Chore, LongStep};
use profd_engine::{MILLISECOND, SECOND};

/// Less extra time is within a scheduler's noise, and holds too few samples to explain it.
pub(super) const LEAST_EXTRA_NS: u64 = 20 * MILLISECOND;
/// Other programs may take the job's CPU for this long before that is news.
const MOST_STARVED_NS: f64 = (250 * MILLISECOND) as f64;
/// A busy host can add this much without a trace in the job's own code.
const MOST_UNEXPLAINED_NS: f64 = (100 * MILLISECOND) as f64;
/// A chore explains a step if it has this share of the extra time. It is low, as samples are few.
const CHORES_SHARE: f64 = 0.3;

pub(super) enum Verdict<'a> {
    /// With the step that shows why, and whether that is the first chore of its kind.
    Fault(&'a LongStep, bool),
    Routine,
    /// A brief delay that is not the job's doing.
    Noise,
    /// Without its time with no work, or for its batch, no step is slow.
    Usual,
}

pub(super) struct Judge {
    factor: f64,
    /// The most extra time of a step that had each.
    chores: BTreeMap<Chore, f64>,
}

impl Judge {
    pub fn new(factor: f64) -> Self {
        Self {
            factor,
            chores: BTreeMap::new(),
        }
    }

    fn is_slow(&self, step: &LongStep, extra_ns: f64) -> bool {
        extra_ns >= ((self.factor - 1.0) * step.median_ns as f64).max(LEAST_EXTRA_NS as f64)
    }

    /// `steps` are long at the same time, as when some ranks wait for another.
    pub fn judge<'a>(&mut self, steps: &[&'a LongStep], has_ended: bool) -> Verdict<'a> {
        let slow = (steps.iter().copied()).filter(|step| self.is_slow(step, step.extra_ns()));
        let Some(culprit) = slow.max_by_key(|step| (!step.communicates, step.extra_ns() as u64))
        else {
            return Verdict::Usual;
        };
        let starved_ns = steps.iter().map(|step| step.starved_ns).fold(0.0, f64::max);
        let own_ns = culprit.extra_ns() - starved_ns;
        let chores_ns = |step: &LongStep| step.chores.iter().map(|one| one.1).sum::<f64>();
        let busiest = (steps.iter().copied()).max_by_key(|step| chores_ns(step) as u64);
        if let Some(step) = busiest.filter(|step| chores_ns(step) > CHORES_SHARE * own_ns.max(0.0))
        {
            let known = step.chores.iter().map(|(chore, _)| self.chores.get(chore));
            let known_ns: Option<f64> = known.sum();
            for (chore, _) in step.chores.iter().filter(|_| has_ended) {
                let most_ns = self.chores.entry(*chore).or_default();
                *most_ns = most_ns.max(own_ns);
            }
            // A disk's speed varies much.
            return match known_ns {
                Some(ns) if own_ns < self.factor * ns + SECOND as f64 => Verdict::Routine,
                _ => Verdict::Fault(step, known_ns.is_none()),
            };
        }
        let is_explained = culprit.doing.is_some() && !culprit.communicates;
        let is_own = self.is_slow(culprit, own_ns) && (is_explained || own_ns > MOST_UNEXPLAINED_NS);
        match starved_ns < MOST_STARVED_NS && !is_own {
            true => Verdict::Noise,
            false => Verdict::Fault(culprit, false),
        }
    }
}
