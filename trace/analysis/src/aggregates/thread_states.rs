//! What every thread is doing at one instant, and who is waiting for whom.

use profd_capture::model::WaitState;
use profd_frameworks::cause::{Cause, Phase};

use super::labels::Labelled;
use super::ledger::Activity;
use super::spans::{self, NO_THREAD, STATES, Span};
use super::threads::Thread;
use crate::site::{NOWHERE, SiteId, Sites};

const MAX_CHAIN: usize = 8;
/// A gap this short lies between two launches of a thread that does nothing but launch.
const SHORT_GAP_US: u32 = 500;
/// A gap this short lies between two operations that were both in the queue already.
const BACK_TO_BACK_US: u32 = 20;
/// After a synchronisation, a gap this short is the price of the empty queue.
const GAP_AFTER_SYNC_US: u32 = 1000;
const SYNC_SLACK_NS: u64 = 20_000;

#[derive(Clone, Default)]
pub struct ThreadState {
    pub is_alive: bool,
    pub wait: Option<Span>,
    /// Outermost first.
    pub calls: Vec<Span>,
    pub labels: Vec<Span>,
    /// When it last left a synchronisation, and the last line at which it was seen in one.
    pub synced_ns: u64,
    pub sync_site: SiteId,
}

impl ThreadState {
    pub fn wait_state(&self) -> Option<WaitState> {
        self.wait.map(|wait| STATES[wait.state as usize])
    }
}

pub struct ThreadStates<'a> {
    pub sites: &'a Sites,
    pub threads: &'a [Thread],
    pub states: Vec<ThreadState>,
    pub is_imported: bool,
    /// For each stepping process, the thread that runs its loop.
    pub loop_threads: Vec<Option<u32>>,
    /// For each stepping process of an imported trace, the thread last seen in the backward pass.
    pub helpers: Vec<Option<u32>>,
}

impl ThreadStates<'_> {
    /// `chain` gets the threads on which the answer depends.
    pub fn activity(&self, thread: u32, chain: &mut Vec<u32>) -> Activity {
        let activity = match self.is_imported {
            true => self.timed(thread, chain),
            false => self.follow(thread, chain),
        };
        let labelled = Labelled::of(&self.states[thread as usize].labels, self.sites);
        Activity {
            labelled,
            ..activity
        }
    }

    /// What the thread is doing that will end a GPU's gap by its next launch.
    pub fn activity_in(&self, gap: &Span, chain: &mut Vec<u32>) -> Activity {
        let unwatched = |cause| Activity {
            thread: NO_THREAD,
            site: gap.site,
            cause: Some(cause),
            ..Activity::default()
        };
        match gap.state {
            spans::UNLAUNCHED => {}
            _ if gap.gap_us < BACK_TO_BACK_US => return unwatched(Cause::SmallKernels),
            spans::LAUNCHING => return unwatched(Cause::SmallKernels),
            spans::BEHIND_EVENT => return unwatched(Cause::StreamWait),
            spans::IN_GRAPH => return unwatched(Cause::GraphGap),
            spans::QUEUED => return unwatched(Cause::Queued),
            _ => return unwatched(Cause::Unknown),
        }
        let mut activity = self.activity(gap.thread, chain);
        let state = &self.states[gap.thread as usize];
        let has_synced = state.synced_ns.saturating_add(SYNC_SLACK_NS) >= gap.start_ns;
        if activity.state.is_some() || activity.via.is_some() {
            return activity;
        }
        if has_synced && state.sync_site != NOWHERE && gap.gap_us < GAP_AFTER_SYNC_US {
            return Activity {
                site: state.sync_site,
                ..unwatched(Cause::Sync)
            };
        }
        activity.is_short_gap = gap.gap_us < SHORT_GAP_US;
        if self.sites[activity.site].line.is_none() && !self.is_imported
            || activity.site == NOWHERE && activity.is_short_gap
        {
            activity.site = match activity.cause {
                Some(Cause::Sync) if state.sync_site != NOWHERE => state.sync_site,
                Some(Cause::LaunchQueue | Cause::LazyLoading | Cause::Jit) => gap.site,
                Some(_) => activity.site,
                None => gap.site,
            };
        }
        activity
    }

    /// Goes from a sleeping thread to the one that will wake it, until one is not waiting on
    /// another.
    fn follow(&self, mut thread: u32, chain: &mut Vec<u32>) -> Activity {
        let mut activity = Activity::default();
        loop {
            chain.push(thread);
            let state = &self.states[thread as usize];
            let call = state.calls.last().map(|call| call.site);
            activity.thread = thread;
            activity.state = state.wait_state();
            activity.site = state.wait.map(|wait| wait.site).or(call).unwrap_or(NOWHERE);
            if activity.via.is_none() {
                activity.cause = call.map(|site| self.sites[site].cause);
                let label = state
                    .labels
                    .last()
                    .map(|label| self.sites[label.site].phase);
                activity.phase = label.unwrap_or(activity.phase);
            }
            let (Some(wait), Some(wait_state)) = (state.wait, activity.state) else {
                return activity;
            };
            let site = &self.sites[wait.site];
            let is_final = wait_state == WaitState::Blocked
                && matches!(
                    site.wait,
                    Cause::Communication | Cause::Sync | Cause::Sleep | Cause::FileIo
                );
            let Some(waker) = self.threads.get(wait.other as usize) else {
                return activity;
            };
            if is_final
                || activity.cause.is_some()
                || chain.contains(&wait.other)
                || chain.len() >= MAX_CHAIN
            {
                return activity;
            }
            let Some(next) = self.program_now(wait.other, chain) else {
                return activity;
            };
            let is_sibling = waker.process == self.threads[thread as usize].process;
            if activity.via.is_none() {
                match site.hands_off && is_sibling && wait_state == WaitState::Blocked {
                    true if site.line.is_some() => activity.phase = site.phase,
                    true => {}
                    false => activity.via = Some((wait.site, wait_state)),
                }
            }
            thread = next;
        }
    }

    /// The thread to follow a wait to. That is the waker or, if it has yet to exec, the main thread
    /// of the program that its process runs now. Threads that are not alive yet go in `chain`, as
    /// the answer changes when they start.
    fn program_now(&self, waker: u32, chain: &mut Vec<u32>) -> Option<u32> {
        let earlier = |&thread: &u32| self.threads[thread as usize].earlier;
        for thread in std::iter::successors(Some(waker), earlier).take(MAX_CHAIN) {
            let is_recorded = self.threads[thread as usize].life.is_some();
            if self.states[thread as usize].is_alive || !is_recorded {
                return Some(thread).filter(|thread| !chain.contains(thread));
            }
            chain.push(thread);
        }
        None
    }

    /// An imported trace has no waits, but the loop and the backward pass take turns.
    fn timed(&self, thread: u32, chain: &mut Vec<u32>) -> Activity {
        let stepper = self.threads[thread as usize].stepper;
        let site_of = |thread: u32| {
            self.states[thread as usize]
                .calls
                .last()
                .map(|call| call.site)
        };
        let (own, is_loop_thread) = (site_of(thread), self.loop_threads[stepper] == Some(thread));
        let other = if is_loop_thread {
            self.helpers[stepper]
        } else {
            self.loop_threads[stepper]
        };
        chain.extend([thread].into_iter().chain(other));
        // A bare label of the loop's says nothing of what another thread does between its calls.
        let others = other.and_then(site_of).filter(|&site| {
            let site = &self.sites[site];
            is_loop_thread
                || site.line.is_some()
                || site.node.is_some()
                || !site.operators.is_empty()
        });
        let site = match own {
            Some(own) if !is_loop_thread || !self.sites[own].operators.is_empty() => own,
            _ => others.or(own).unwrap_or(NOWHERE),
        };
        Activity {
            thread,
            site,
            is_timed: true,
            phase: match is_loop_thread && others == Some(site) {
                true => Phase::Backward,
                false => Phase::Other,
            },
            ..Activity::default()
        }
    }
}
