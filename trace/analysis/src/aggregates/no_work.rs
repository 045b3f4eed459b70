//! Tells a thread that has nothing to do from one that is held up.
//!
//! The same wait can be either. A server's idle event loop costs nobody anything, but one that a
//! training step runs in order to fetch its batch is that step's time.

use profd_capture::model::WaitState;
use profd_frameworks::cause::{Cause, Phase};

use super::ledger::Activity;
use super::process::SteppingProcess;
use super::spans::Span;
use super::thread_states::ThreadStates;
use crate::site::{Site, SiteId};

/// A program may have this many samples after its event loop has ended, as it shuts down.
const SAMPLES_AT_EXIT: i64 = 100;

pub struct NoWork {
    /// Stands for the samples of a thread that has no work.
    site: SiteId,
    /// For each stepping process, by period.
    pub idle_ns: Vec<Vec<u64>>,
    /// For each stepping process, the period in which its loop has begun to poll for work.
    polls_in: Vec<Option<usize>>,
}

impl NoWork {
    pub fn new(site: SiteId, steppers: &[SteppingProcess<'_>]) -> Self {
        Self {
            site,
            idle_ns: Vec::from_iter(steppers.iter().map(|one| vec![0; one.periods.len()])),
            polls_in: vec![None; steppers.len()],
        }
    }

    /// Adds time in which a stepping process's loop had no work. It lies in one period.
    pub fn add(&mut self, (index, stepper): (usize, &SteppingProcess<'_>), start_ns: u64, ns: u64) {
        if let Some(period) = period_index(stepper, start_ns) {
            self.idle_ns[index][period] += ns;
        }
    }

    /// Gives a sample of a loop's thread the site for no work, if it is only polling for some.
    pub fn judge_sample(
        &mut self,
        now: &ThreadStates<'_>,
        steppers: &[SteppingProcess<'_>],
        sample: &mut Span,
    ) {
        let index = now.threads[sample.thread as usize].stepper;
        if now.loop_threads[index] != Some(sample.thread) {
            return;
        }
        let (stepper, site) = (&steppers[index], &now.sites[sample.site]);
        let period = period_index(stepper, sample.start_ns);
        // Once a scheduler has found nothing to run, all that it does until its next step is to poll.
        let polls_in = &mut self.polls_in[index];
        match site.cause {
            Cause::NoWork => *polls_in = period,
            _ if site.phase != Phase::Other => *polls_in = None,
            _ => {}
        }
        if spins_for_nothing(now, stepper, site) || period.is_some() && *polls_in == period {
            sample.site = self.site;
            self.add(
                (index, stepper),
                sample.start_ns,
                sample.end_ns - sample.start_ns,
            );
        }
    }
}

/// A worker that spins for its next batch is held up by the scheduler, unless that has none.
fn spins_for_nothing(now: &ThreadStates<'_>, stepper: &SteppingProcess<'_>, site: &Site) -> bool {
    let is_idle = |thread: &u32| {
        let wait = now.states[*thread as usize].wait;
        wait.is_some_and(|wait| {
            is_for_work(&now.sites[wait.site]) && now.sites[wait.site].cause != Cause::BusyWait
        })
    };
    site.cause == Cause::BusyWait
        && site.awaits_work
        && (!stepper.has_steps || now.loop_threads.iter().flatten().any(is_idle))
}

fn period_index(stepper: &SteppingProcess<'_>, time_ns: u64) -> Option<usize> {
    stepper.period_at(time_ns)?;
    Some((stepper.periods).partition_point(|one| one.end_ns <= time_ns))
}

/// What `thread` is doing, with `Cause::NoWork` if that is to sleep for lack of work.
/// `is_serving` says whether a request is under way, if the process has any.
pub fn judge(
    now: &ThreadStates<'_>,
    (stepper, is_serving): (&SteppingProcess<'_>, Option<bool>),
    thread: u32,
    activity: Activity,
) -> Activity {
    let idle_at = |site| Activity {
        thread,
        state: Some(WaitState::Blocked),
        site,
        cause: Some(Cause::NoWork),
        ..Activity::default()
    };
    let has_yielded = activity.via.is_none() && activity.state == Some(WaitState::Runnable);
    if has_yielded && spins_for_nothing(now, stepper, &now.sites[activity.site]) {
        return idle_at(activity.site);
    }
    let own = activity
        .via
        .or(activity.state.map(|state| (activity.site, state)));
    let Some((site, WaitState::Blocked)) = own.filter(|_| activity.cause.is_none()) else {
        return activity;
    };
    let (here, there) = (&now.sites[site], &now.sites[activity.site]);
    let process = |thread: u32| now.threads[thread as usize].process;
    let is_followed = activity.via.is_some() && now.states[activity.thread as usize].is_alive;
    let awaited_works = is_followed && activity.state != Some(WaitState::Blocked);
    let is_idle = if here.phase != Phase::Other
        || activity.phase != Phase::Other
        || is_serving == Some(true)
    {
        false
    } else if here.wait == Cause::NoWork {
        true
    } else if is_for_work(here) {
        // Another process that is at work is a client.
        let is_helped = awaited_works && process(activity.thread) == process(thread);
        let lead = now.threads[thread as usize].event_loop_lead;
        let is_a_detour = here.is_in_event_loop && lead.is_some_and(|lead| lead < -SAMPLES_AT_EXIT);
        !(is_helped || here.is_users && (stepper.trains || is_a_detour))
    } else if is_serving.is_some() {
        use Cause::*;
        !awaited_works
            && !here.holds_event_loop()
            // Between two calls, a batch job waits for its input.
            && (here.wait == Sleep || !stepper.calls_library)
            && matches!(
                here.wait,
                Sleep | Pipe | Lock | Queue | Blocked | ChildProcess
            )
    } else {
        // It is fed by a thread that has no work itself.
        is_followed
            && !(awaited_works || stepper.trains || stepper.has_steps)
            && is_for_work(there)
            && (here.wait == Cause::Queue || !here.is_users)
    };
    if is_idle { idle_at(site) } else { activity }
}

fn is_for_work(site: &Site) -> bool {
    use Cause::*;
    site.awaits_work && matches!(site.wait, Pipe | Lock | Queue | Blocked)
}
