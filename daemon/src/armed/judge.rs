//! Tells a step that is worth saving from one that a healthy job has now and then.

use std::collections::BTreeMap;

use profd_analysis::long_steps::{Chore, LongStep};
use profd_engine::{MILLISECOND, SECOND};

/// Less extra time is within a scheduler's noise, and holds too few samples to explain it.
pub(super) const LEAST_EXTRA_NS: u64 = 20 * MILLISECOND;
/// Other programs may take the job's CPU for this long before that is news.
pub(super) const MOST_STARVED_NS: u64 = 250 * MILLISECOND;
/// A busy host can add this much without a trace in the job's own code.
const MOST_UNEXPLAINED_NS: u64 = 100 * MILLISECOND;
/// A chore explains a step if it has this share of the extra time. It is low, as samples are few.
const CHORES_SHARE: f64 = 0.3;
/// A chore is news again if it takes this many times as long, and a second more. Disks vary much.
const CHORE_FACTOR: u64 = 3;

pub(super) fn is_slow(factor: f64, ns: u64, usual_ns: u64) -> bool {
    ns >= usual_ns + LEAST_EXTRA_NS && ns as f64 > factor * usual_ns as f64
}

pub(super) enum Verdict<'a> {
    /// With the step that shows why, and whether that is the first chore of its kind.
    Fault(&'a LongStep, bool),
    Routine,
    /// A brief delay that is not the job's doing.
    Noise,
    /// Without its time with no work, or for its batch, no step is slow.
    Usual,
}

#[derive(Default)]
pub(super) struct Judge {
    /// The most extra time of a step that had each, and was no fault.
    chores: BTreeMap<Chore, u64>,
}

impl Judge {
    /// `steps` are long at the same time, as when some ranks wait for another. `is_long` says whether
    /// one still is, at the length that it is given.
    pub fn judge<'a>(
        &mut self,
        steps: &[&'a LongStep],
        is_long: impl Fn(&LongStep, u64) -> bool,
        has_ended: bool,
    ) -> Verdict<'a> {
        let long = (steps.iter().copied()).filter(|step| is_long(step, step.busy_ns));
        let Some(culprit) = long.max_by_key(|step| (!step.communicates, step.extra_ns())) else {
            return Verdict::Usual;
        };
        let starved_ns = steps.iter().map(|step| step.starved_ns).fold(0, u64::max);
        let own_ns = culprit.extra_ns().saturating_sub(starved_ns);
        let chores_ns = |step: &&LongStep| step.chores.iter().map(|one| one.1).sum::<u64>();
        let busiest = steps.iter().copied().max_by_key(chores_ns);
        if let Some(step) =
            busiest.filter(|step| chores_ns(step) as f64 > CHORES_SHARE * own_ns as f64)
        {
            let known = step.chores.iter().map(|(chore, _)| self.chores.get(chore));
            let known_ns: Option<u64> = known.sum();
            if known_ns.is_some_and(|ns| own_ns > CHORE_FACTOR * ns + SECOND) {
                return Verdict::Fault(step, false);
            }
            for (chore, _) in step.chores.iter().filter(|_| has_ended) {
                let most_ns = self.chores.entry(*chore).or_default();
                *most_ns = own_ns.max(*most_ns);
            }
            return known_ns.map_or(Verdict::Fault(step, true), |_| Verdict::Routine);
        }
        let is_explained = culprit.doing.is_some() && !culprit.communicates;
        let is_own = is_long(culprit, culprit.busy_ns.saturating_sub(starved_ns))
            && (is_explained || own_ns > MOST_UNEXPLAINED_NS);
        match is_own || starved_ns > MOST_STARVED_NS {
            true => Verdict::Fault(culprit, false),
            false => Verdict::Noise,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// It takes this many milliseconds more than the usual 10.
    fn step(process: u32, extra_ms: u64) -> LongStep {
        LongStep {
            process,
            busy_ns: (10 + extra_ms) * MILLISECOND,
            median_ns: 10 * MILLISECOND,
            doing: Some(("sleeps".into(), None)),
            ..LongStep::default()
        }
    }

    fn waiting(extra_ms: u64) -> LongStep {
        LongStep {
            communicates: true,
            ..step(1, extra_ms)
        }
    }

    fn verdict(judge: &mut Judge, steps: &[LongStep]) -> String {
        let is_long = |step: &LongStep, ns| is_slow(3.0, ns, step.median_ns);
        match judge.judge(&Vec::from_iter(steps), is_long, true) {
            Verdict::Fault(step, false) => format!("fault of {}", step.process),
            Verdict::Fault(..) => "first".into(),
            Verdict::Routine => "routine".into(),
            Verdict::Noise => "noise".into(),
            Verdict::Usual => "usual".into(),
        }
    }

    #[test]
    fn the_rank_that_the_others_wait_for_is_blamed_unless_it_lacked_a_cpu_briefly() {
        let starved = |ms| LongStep {
            starved_ns: ms * MILLISECOND,
            ..step(0, ms)
        };
        for (steps, expected) in [
            (vec![step(0, 15)], "usual"),
            (vec![waiting(52), step(0, 50)], "fault of 0"),
            (vec![waiting(50)], "noise"),
            (vec![waiting(150)], "fault of 1"),
            (vec![waiting(200), starved(200)], "noise"),
            (vec![waiting(300), starved(300)], "fault of 0"),
        ] {
            assert_eq!(verdict(&mut Judge::default(), &steps), expected);
        }
    }

    #[test]
    fn a_chore_is_news_once_and_when_it_takes_far_longer_than_a_sound_one() {
        let mut judge = Judge::default();
        for (chore, ms, expected) in [
            (Chore::Checkpoint, 500, "first"),
            (Chore::Checkpoint, 900, "routine"),
            (Chore::Evaluation, 100, "first"),
            (Chore::Checkpoint, 60_000, "fault of 0"),
            (Chore::Checkpoint, 20_000, "fault of 0"),
            (Chore::Evaluation, 120, "routine"),
        ] {
            let own = LongStep {
                chores: vec![(chore, ms * MILLISECOND)],
                ..step(0, ms)
            };
            assert_eq!(
                verdict(&mut judge, &[waiting(ms), own]),
                expected,
                "{chore:?} {ms}"
            );
        }
    }
}
