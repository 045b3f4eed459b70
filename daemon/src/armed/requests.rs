//! The trigger `slow`, for requests.

use std::collections::{BTreeSet, HashMap, VecDeque};
use std::sync::Arc;

use profd_analysis::history::{History, Unfinished};
use profd_analysis::units::duration;
use profd_capture::model::{Event, Request, WaitState};

use super::firing::{Firing, LEAST_BEFORE, PassedOver, trigger};
use super::judge::{MOST_STARVED_NS, is_slow};

/// The usual request is the median of this many, and that many are saved before a slow one.
const RECENT: usize = 64;
const SAVED_BEFORE: usize = 20;
const MOST_NAMES: usize = 4096;

struct Suspect {
    request: Request,
    usual_ns: u64,
    from_ns: u64,
}

pub(super) struct Requests {
    factor: f64,
    /// By name, the starts and lengths of the recent ones.
    recent: HashMap<Arc<str>, VecDeque<(u64, u64)>>,
    suspects: Vec<Suspect>,
}

impl Requests {
    pub fn new(factor: f64) -> Self {
        Self {
            factor,
            recent: HashMap::new(),
            suspects: Vec::new(),
        }
    }

    pub fn observe(&mut self, request: &Request) {
        if self.recent.len() >= MOST_NAMES {
            self.recent.clear();
        }
        let recent = self.recent.entry(request.name.clone()).or_default();
        let (mut lengths, count) = (Vec::from_iter(recent.iter().map(|one| one.1)), recent.len());
        if count >= LEAST_BEFORE
            && let usual_ns = *lengths.select_nth_unstable(count / 2).1
            && is_slow(self.factor, request.ns(), usual_ns)
        {
            self.suspects.push(Suspect {
                request: request.clone(),
                usual_ns,
                from_ns: recent[count.saturating_sub(SAVED_BEFORE)]
                    .0
                    .min(request.start_ns),
            });
        }
        if count == RECENT {
            recent.pop_front();
        }
        recent.push_back((request.start_ns, request.ns()));
    }

    pub fn first_ended_ns(&self) -> Option<u64> {
        Some(self.suspects.first()?.request.end_ns)
    }

    /// Judges the suspects that had ended by this time.
    pub fn judge(
        &mut self,
        history: &mut History,
        by_ns: u64,
        passed_over: &mut PassedOver,
    ) -> Vec<Firing> {
        let due = Vec::from_iter((self.suspects).extract_if(.., |one| one.request.end_ns <= by_ns));
        let Some(start_ns) = due.iter().map(|one| one.request.start_ns).min() else {
            return Vec::new();
        };
        let mut threads = HashMap::<_, _>::from_iter(
            (due.iter()).map(|one| (one.request.id, BTreeSet::from([one.request.thread]))),
        );
        let mut starved = HashMap::<_, Vec<_>>::new();
        for event in history.events_around(start_ns..u64::MAX) {
            match event {
                Event::Wait(wait) if wait.state == WaitState::Runnable => {
                    (starved.entry(wait.thread).or_default()).push((wait.start_ns, wait.end_ns));
                }
                Event::RequestPart(part) => {
                    (threads.get_mut(&part.request).into_iter())
                        .for_each(|own| _ = own.insert(part.thread));
                }
                _ => {}
            }
        }
        let judge = |Suspect {
                         request,
                         usual_ns,
                         from_ns,
                     }| {
            let of_thread = |thread| {
                let waits = starved.get(thread).into_iter().flatten();
                let inside = |&(from, to): &(u64, u64)| {
                    to.min(request.end_ns)
                        .saturating_sub(from.max(request.start_ns))
                };
                waits.map(inside).sum::<u64>()
            };
            let starved_ns = threads[&request.id].iter().map(of_thread).fold(0, u64::max);
            if starved_ns < MOST_STARVED_NS
                && !is_slow(
                    self.factor,
                    request.ns().saturating_sub(starved_ns),
                    usual_ns,
                )
            {
                passed_over.noise += 1;
                return None;
            }
            let [length, usual] = [request.ns(), usual_ns].map(duration);
            let text = format!(
                "A request to {} took {length}, against a median of {usual}.",
                request.name
            );
            let process = (history.threads.get(&request.thread)).map_or(0, |(one, _)| one.process);
            Some(Firing {
                trigger: trigger("slow", process, None, text),
                span: request.start_ns..request.end_ns,
                from_ns,
                unfinished: Unfinished::InNoStep,
                is_first_chore: false,
            })
        };
        due.into_iter().filter_map(judge).collect()
    }
}
