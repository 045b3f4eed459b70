//! Follows a job's events, and says what to save.
//!
//! What looks wrong is at first only a suspect. It is judged once the other ranks and the GPU have
//! had time to catch up, and the engine has been flushed.

use profd_analysis::Error;
use profd_analysis::history::{History, Pace};
use profd_capture::model::Event;
use profd_capture::proto::record::Kind;
use profd_engine::{MILLISECOND, Wish};

use super::failures::Failures;
use super::firing::{Firing, PassedOver};
use super::judge::LEAST_EXTRA_NS;
use super::requests::Requests;
use super::steps::Steps;
use super::triggers::Triggers;

/// Slow steps that are fewer than this many usual ones apart are one event.
const APART: u64 = 3;
const SETTLING_NS: u64 = 300 * MILLISECOND;
const GPU_SETTLING_NS: u64 = 1500 * MILLISECOND;

pub(super) struct Watch {
    triggers: Triggers,
    pub history: History,
    pub steps: Steps,
    requests: Option<Requests>,
    pub failures: Failures,
    settling_ns: u64,
    /// The end of the last event that fired.
    fired_ns: u64,
    pub passed_over: PassedOver,
}

impl Watch {
    pub fn new(triggers: Triggers) -> Self {
        Self {
            triggers,
            history: History::default(),
            steps: Steps::new(triggers),
            requests: triggers.slow.map(Requests::new),
            failures: Failures::new(triggers),
            settling_ns: SETTLING_NS,
            fired_ns: 0,
            passed_over: PassedOver::default(),
        }
    }

    pub fn observe(&mut self, event: Event) {
        match &event {
            Event::GpuOp(_) => self.settling_ns = GPU_SETTLING_NS,
            Event::Request(request) if !request.is_partial => {
                self.requests
                    .iter_mut()
                    .for_each(|all| all.observe(request));
            }
            Event::Record(Kind::Step(step)) => self.steps.observe(&self.history, *step),
            Event::Record(Kind::Exit(exit)) => self.failures.observe(&self.history, *exit),
            _ => {}
        }
        self.history.push(event);
    }

    /// What the engine must do before [`Self::decide`], if anything is due.
    pub fn wish(&self, now_ns: u64) -> Option<Wish> {
        if self.steps.may_stall(&self.history, now_ns) {
            return Some(Wish::Dump);
        }
        let ends = [
            self.steps.first_ended_ns(&self.history),
            self.requests.as_ref().and_then(Requests::first_ended_ns),
            self.failures.firings.first().map(|one| one.span.end),
        ];
        (ends.into_iter().flatten().min()? + self.settling_ns <= now_ns).then_some(Wish::Flush)
    }

    /// Judges the suspects, now that the history has all that happened by this time. With no wish,
    /// the session has ended.
    pub fn decide(&mut self, wish: Option<Wish>, now_ns: u64) -> Result<Vec<Firing>, Error> {
        let by_ns = wish.map_or(u64::MAX, |_| now_ns.saturating_sub(self.settling_ns));
        let (history, passed_over) = (&mut self.history, &mut self.passed_over);
        let mut found = self.steps.judge_slow(history, by_ns, passed_over)?;
        found.extend((self.failures.firings).extract_if(.., |one| one.span.end <= by_ns));
        if let Some(requests) = &mut self.requests {
            found.extend(requests.judge(history, by_ns, passed_over));
        }
        if wish == Some(Wish::Dump) {
            found.extend(self.steps.judge_stall(history, now_ns)?);
        }
        found.sort_by_key(|one| one.span.start);
        let usual_ns = history.paces.values().filter_map(Pace::usual_ns).min();
        let apart_ns = APART * usual_ns.unwrap_or(LEAST_EXTRA_NS);
        let mut firings = Vec::<Firing>::new();
        for firing in found {
            let (Firing { trigger, span, .. }, after_ns) = (&firing, self.fired_ns + apart_ns);
            // Requests overlap, so a long one can begin before a short one that has fired.
            let is_apart = span.start >= after_ns
                || trigger.step.is_none() && span.end > after_ns + (span.end - span.start) / 2;
            let end_ns = span.end;
            match firings.last_mut() {
                _ if trigger.name != "slow" || is_apart => firings.push(firing),
                Some(last) => {
                    last.span.end = last.span.end.max(end_ns);
                    last.is_first_chore &= firing.is_first_chore;
                }
                None => {
                    passed_over.too_soon += u64::from(span.start >= self.fired_ns);
                    continue;
                }
            }
            self.fired_ns = self.fired_ns.max(end_ns);
        }
        Ok(firings)
    }

    /// Whether `slow` or `stall` has had nothing to go by.
    pub fn lacks_steps(&self) -> bool {
        let lacks_requests = self.triggers.slow.is_some() && self.history.servers.is_empty();
        !self.steps.has_any && (self.triggers.stall.is_some() || lacks_requests)
    }
}
