//! The triggers `slow` and `stall`, for steps.

use std::collections::BTreeMap;
use std::ops::Range;

use profd_analysis::Error;
use profd_analysis::history::{Excerpt, History, Pace, Unfinished};
use profd_analysis::long_steps::{self, LongStep};
use profd_analysis::units::duration;
use profd_capture::proto::{Step, Trigger};
use profd_engine::SECOND;

use super::firing::{Firing, LEAST_BEFORE, PassedOver, title, trigger};
use super::judge::{Judge, LEAST_EXTRA_NS, Verdict, is_slow};
use super::triggers::Triggers;

/// With more usual steps, an event's share of the capture would be too small for a finding.
const MOST_BEFORE: usize = 100;
const USUAL_PER_EXTRA: u64 = 4;
/// A stall that fires nothing, as a server's with no work, is looked at again at least this often.
const LONGEST_REST_NS: u64 = 30 * SECOND;

pub(super) struct Steps {
    triggers: Triggers,
    judge: Judge,
    pub has_any: bool,
    /// Each with the median before it.
    suspects: Vec<(Step, u64)>,
    /// By process: the step that it has stalled after, and when to look at that again.
    stalls: BTreeMap<u32, (u64, u64)>,
    /// No step is owed for the time before this.
    pub paused_until_ns: u64,
}

impl Steps {
    pub fn new(triggers: Triggers) -> Self {
        Self {
            triggers,
            judge: Judge::default(),
            has_any: false,
            suspects: Vec::new(),
            stalls: BTreeMap::new(),
            paused_until_ns: 0,
        }
    }

    /// Call this before the history has the step.
    pub fn observe(&mut self, history: &History, step: Step) {
        self.has_any = true;
        self.stalls.remove(&step.process);
        let pace = history.paces.get(&step.process);
        if let Some(pace) = pace.filter(|_| step.ns() > LEAST_EXTRA_NS && !step.partial)
            && let Some(usual_ns) = pace.usual_ns()
            // A stall may be a chore, whose length is to be learnt.
            && (self.patience_ns(pace).is_some_and(|ns| step.ns() > ns)
                || (self.triggers.slow).is_some_and(|factor| is_slow(factor, step.ns(), usual_ns)))
        {
            self.suspects.push((step, usual_ns));
        }
    }

    fn patience_ns(&self, pace: &Pace) -> Option<u64> {
        self.triggers.stall?.or(pace.patience_ns())
    }

    /// When the ranks will have ended the first suspect.
    pub fn first_ended_ns(&self, history: &History) -> Option<u64> {
        Some(ended_ns(history, self.suspects.first()?))
    }

    /// The last steps of the processes that have owed a step for this share of their patience.
    fn overdue(&self, history: &History, now_ns: u64, share: f64) -> Vec<Step> {
        let is_overdue = |pace: &&Pace| {
            let last = pace.last();
            let silent_ns = now_ns.saturating_sub(last.end_ns.max(self.paused_until_ns));
            let is_resting =
                |&(number, until_ns): &(u64, u64)| number == last.number && now_ns < until_ns;
            pace.ended_ns.is_none()
                && !last.partial
                && !self.stalls.get(&last.process).is_some_and(is_resting)
                && (self.patience_ns(pace)).is_some_and(|ns| silent_ns as f64 > share * ns as f64)
        };
        let paces = history.paces.values();
        paces.filter(is_overdue).map(|pace| *pace.last()).collect()
    }

    pub fn may_stall(&self, history: &History, now_ns: u64) -> bool {
        !self.overdue(history, now_ns, 1.0).is_empty()
    }

    /// Judges the suspects that all ranks had ended by this time.
    pub fn judge_slow(
        &mut self,
        history: &mut History,
        by_ns: u64,
        passed_over: &mut PassedOver,
    ) -> Result<Vec<Firing>, Error> {
        let mut due =
            Vec::from_iter((self.suspects).extract_if(.., |one| ended_ns(history, one) <= by_ns));
        due.sort_by_key(|(step, _)| step.start_ns);
        let mut events = Vec::from_iter(due.iter().map(|&one| (one.0.start_ns..one.0.end_ns, one)));
        events.dedup_by(|(next, _), (last, _)| {
            let overlaps = next.start < last.end;
            last.end = if overlaps {
                last.end.max(next.end)
            } else {
                last.end
            };
            overlaps
        });
        let Some(((first, _), (last, _))) = events.first().zip(events.last()) else {
            return Ok(Vec::new());
        };
        // The usual steps must outnumber the slow ones, or the median would be one of those.
        let from_ns = history.start_before(first.start, LEAST_BEFORE + due.len());
        let long = find(history, from_ns..last.end, Unfinished::InNoStep)?;
        let factor = self.triggers.slow.unwrap_or(Triggers::USUAL_FACTOR);
        let is_long = |step: &LongStep, ns| is_slow(factor, ns, step.median_ns);
        let mut firings = Vec::new();
        for (span, (suspect, usual_ns)) in events {
            let is_inside = |step: &&LongStep| span.contains(&step.start_ns.midpoint(step.end_ns));
            let unexplained = LongStep::of(&suspect, usual_ns);
            let verdict = self.judge.judge(
                &Vec::from_iter(long.iter().filter(is_inside)),
                is_long,
                true,
            );
            let (step, is_first_chore) = match verdict {
                _ if self.triggers.slow.is_none() => continue,
                Verdict::Fault(step, is_first) => (step, is_first),
                // It has pushed the steps that it would be compared with out of the history.
                Verdict::Usual if history.whole_from_ns > history.start_before(span.start, 2) => {
                    (&unexplained, false)
                }
                Verdict::Usual => continue,
                Verdict::Routine => {
                    passed_over.routine += 1;
                    continue;
                }
                Verdict::Noise => {
                    passed_over.noise += 1;
                    continue;
                }
            };
            let usual = USUAL_PER_EXTRA * step.extra_ns() / step.median_ns.max(1);
            firings.push(Firing {
                trigger: describe(history, ("slow", "took"), step, is_first_chore),
                from_ns: history.start_before(
                    span.start,
                    (usual as usize).clamp(LEAST_BEFORE, MOST_BEFORE),
                ),
                span,
                unfinished: Unfinished::InNoStep,
                is_first_chore,
            });
        }
        Ok(firings)
    }

    pub fn judge_stall(
        &mut self,
        history: &mut History,
        now_ns: u64,
    ) -> Result<Option<Firing>, Error> {
        (self.stalls).retain(|id, _| history.paces.contains_key(id));
        let ends = self.overdue(history, now_ns, 1.0).into_iter();
        let Some(first) = ends.min_by_key(|last| last.end_ns) else {
            return Ok(None);
        };
        // Ranks that stall together do not do so at the same instant.
        let stalled = self.overdue(history, now_ns, 0.5);
        let from_ns = history.paces[&first.process].start_before(first.end_ns, LEAST_BEFORE);
        let steps = unfinished_steps(history, &stalled, from_ns..now_ns)?;
        let has_work = |step: &LongStep, ns| {
            let is_young = history
                .paces
                .get(&step.process)
                .is_some_and(|one| one.usual_ns().is_none());
            2 * ns > step.end_ns - step.start_ns && !(is_young && step.warms_up)
        };
        let (trigger, rest_ns) = match self.judge.judge(&Vec::from_iter(&steps), has_work, false) {
            Verdict::Fault(step, is_first) => {
                let pace = history
                    .paces
                    .get(&step.process)
                    .unwrap_or(&history.paces[&first.process]);
                let whole = LongStep {
                    busy_ns: now_ns - pace.last().end_ns.min(now_ns),
                    median_ns: pace.median_ns().map_or(0, |(ns, _)| ns),
                    ..step.clone()
                };
                (
                    Some(describe(
                        history,
                        ("stall", "has run for"),
                        &whole,
                        is_first,
                    )),
                    u64::MAX,
                )
            }
            _ => (None, ((now_ns - first.end_ns) / 2).min(LONGEST_REST_NS)),
        };
        let rests = stalled
            .iter()
            .map(|last| (last.process, (last.number, now_ns.saturating_add(rest_ns))));
        self.stalls.extend(rests);
        Ok(trigger.map(|trigger| Firing {
            trigger,
            span: first.end_ns..now_ns,
            from_ns,
            unfinished: Unfinished::Partial,
            is_first_chore: false,
        }))
    }
}

fn ended_ns(history: &History, (step, usual_ns): &(Step, u64)) -> u64 {
    step.end_ns + u64::from(history.paces.len() > 1) * (2 * usual_ns).min(LONGEST_REST_NS)
}

fn find(
    history: &mut History,
    span: Range<u64>,
    unfinished: Unfinished,
) -> Result<Vec<LongStep>, Error> {
    let excerpt = Excerpt {
        span,
        unfinished,
        processes: None,
        cycle: 1,
    };
    history.analyse(&excerpt, |recording| long_steps::find(&recording))
}

/// The steps that follow these, up to the end of the span.
fn unfinished_steps(
    history: &mut History,
    lasts: &[Step],
    span: Range<u64>,
) -> Result<Vec<LongStep>, Error> {
    let is_next = |step: &LongStep| {
        (lasts.iter()).any(|last| (last.process, last.number + 1) == (step.process, step.number))
    };
    let latest_ns = lasts
        .iter()
        .map(|last| last.end_ns)
        .fold(span.start, u64::max);
    // Some evaluations show only beside the usual steps. But beside those, a step need not look long.
    let spans = [
        span.clone(),
        latest_ns.max(span.end.saturating_sub(LONGEST_REST_NS))..span.end,
    ];
    let mut steps = Vec::new();
    for span in spans
        .into_iter()
        .skip(usize::from(span.end > latest_ns + LONGEST_REST_NS))
    {
        if steps.len() < lasts.len() {
            steps = find(history, span, Unfinished::Whole)?;
            steps.retain(is_next);
        }
    }
    Ok(steps)
}

fn describe(
    history: &History,
    (name, verb): (&str, &str),
    step: &LongStep,
    is_first_chore: bool,
) -> Trigger {
    let whose = match history.paces.len() {
        1 => String::new(),
        _ => format!(" of {}", title(history, step.process)),
    };
    let (sentence, line) = step.doing.clone().unzip();
    let text = format!(
        "Step {}{whose} {verb} {}, against a median of {}{}.{}",
        step.number,
        duration(step.busy_ns),
        duration(step.median_ns),
        sentence.map_or(String::new(), |doing| format!(": in it, {doing}")),
        if is_first_chore {
            " Only the first step that does this fires a trigger."
        } else {
            ""
        },
    );
    let place = line.flatten().map(|one| (one.file.to_string(), one.number));
    let (file, line) = place.unwrap_or_default();
    Trigger {
        file,
        line,
        ..trigger(name, step.process, Some(step.number), text)
    }
}
