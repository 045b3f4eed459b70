//! Where a watched thread's time went. Waits and timed calls are exact. The time on a CPU is exact
//! as a sum, and is shared out among the samples that fell inside it.

use profd_capture::model::WaitState;
use profd_frameworks::cause::{Cause, Phase};
use profd_frameworks::is_communication;
use rustc_hash::FxHashMap;

use super::labels::Labelled;
use super::spans::{COMMUNICATION, COMPUTE, COPY, Span};
use crate::site::{NOWHERE, SiteId, Sites};

/// Chance alone does not make a time on a CPU longer than twice its samples plus this many. A
/// longer one hides waits that were lost.
const MOST_MISSED_SAMPLES: f64 = 16.0;

#[derive(Clone, Copy, Default)]
pub struct Amount {
    pub ns: f64,
    pub count: u64,
    /// The start and length of the longest instance.
    pub longest: (u64, u64),
}

impl Amount {
    pub fn add(&mut self, start_ns: u64, ns: u64) {
        self.ns += ns as f64;
        self.count += 1;
        if ns >= self.longest.1 {
            self.longest = (start_ns, ns);
        }
    }
}

/// How many of its threads' waits a capture has.
#[derive(Clone, Copy)]
pub enum KeptWaits {
    All,
    Some,
    None,
}

/// Why a thread that was ready did not run.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Starved {
    OwnThreads,
    OtherPrograms,
    Quota,
}

/// The thread at the end of a chain of waits.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Culprit {
    pub thread: u32,
    pub site: SiteId,
    pub cause: Cause,
}

/// Identifies an entry within its stepping process, so that findings can claim it.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Piece {
    /// Time of a loop, or of an idle GPU.
    Watched(usize),
    Work {
        class: usize,
        index: usize,
    },
}

impl Default for Piece {
    fn default() -> Self {
        Self::Watched(0)
    }
}

impl Piece {
    pub fn of_work(index: usize, name: &str) -> Self {
        let class = match name.split_once(' ') {
            _ if is_communication(name) => COMMUNICATION,
            Some(("Memcpy" | "Memset", _)) => COPY,
            _ => COMPUTE,
        };
        Self::Work { class, index }
    }
}

#[derive(Clone, Copy, Default)]
pub struct Entry {
    pub piece: Piece,
    pub bucket: usize,
    /// Where the watched thread was.
    pub site: SiteId,
    pub cause: Cause,
    pub phase: Phase,
    /// The phase that the job itself has labelled this time with.
    pub label: Option<Phase>,
    pub culprit: Option<Culprit>,
    /// The watched thread was asleep, and the culprit is another.
    pub is_wait: bool,
    /// Why the thread, or the culprit if there is one, was ready and did not run.
    pub starved: Option<Starved>,
    pub ns: f64,
    /// None for time that was measured.
    pub samples: Option<u64>,
    pub example: (u64, u64),
}

impl Entry {
    /// GPU work, under the site that launched it.
    pub fn of_work(site: SiteId, amount: &Amount, scale: f64) -> Self {
        Self {
            site,
            ns: amount.ns * scale,
            example: amount.longest,
            ..Self::default()
        }
    }
}

/// What a watched thread is doing at one instant.
#[derive(Clone, Copy, Default, PartialEq, Eq, Hash)]
pub struct Activity {
    /// The watched thread's own wait, if it has been followed to another thread.
    pub via: Option<(SiteId, WaitState)>,
    pub thread: u32,
    /// None on a CPU.
    pub state: Option<WaitState>,
    /// For a thread on a CPU, this is used only if no sample falls in the time.
    pub site: SiteId,
    /// `site` is that of a timed call, and not a guess.
    pub is_timed: bool,
    /// Known from CUDA's records, whatever the stack says.
    pub cause: Option<Cause>,
    /// The phase for a stack that shows none. It comes from an open label, or from the thread that
    /// handed this work over.
    pub phase: Phase,
    pub labelled: Labelled,
    pub is_short_gap: bool,
}

impl Activity {
    /// A thread that switches often has waits with no stack. The thread that it waits for may still
    /// show that it is in a collective.
    pub fn awaits_collective_unseen(&self, sites: &Sites) -> bool {
        self.via.is_some_and(|(own, state)| {
            let own = &sites[own];
            (state, own.phase) == (WaitState::Blocked, Phase::Other)
                && own.line.is_none()
                && sites[self.site].phase == Phase::Communication
        })
    }
}

#[derive(Default)]
struct Cell {
    time: Amount,
    /// The part of a wait for a CPU in which the job's own threads held the CPUs.
    crowded_ns: f64,
    samples: FxHashMap<(SiteId, Option<Starved>), Amount>,
}

#[derive(Default)]
pub struct Ledger(FxHashMap<(usize, Activity), Cell>);

impl Ledger {
    pub fn add(&mut self, bucket: usize, activity: Activity, start_ns: u64, ns: u64, crowded: f64) {
        let cell = self.0.entry((bucket, activity)).or_default();
        cell.time.add(start_ns, ns);
        cell.crowded_ns += crowded * ns as f64;
    }

    pub fn sample(
        &mut self,
        bucket: usize,
        activity: Activity,
        sample: &Span,
        starved: Option<Starved>,
    ) {
        let cell = self.0.entry((bucket, activity)).or_default();
        let amount = cell.samples.entry((sample.site, starved)).or_default();
        amount.add(sample.start_ns, sample.end_ns - sample.start_ns);
    }

    /// Turns the sums into entries. Where waits were lost, only samples say how long a thread ran.
    pub fn close(
        self,
        sites: &Sites,
        waits: KeptWaits,
        launches: &dyn Fn(SiteId) -> bool,
    ) -> Vec<Entry> {
        let mut entries = Vec::new();
        for ((bucket, activity), cell) in self.0 {
            let mut push = |site, ns: f64, samples, starved, example| {
                let entry = Entry {
                    bucket,
                    ns,
                    samples,
                    starved,
                    example,
                    ..describe(sites, activity, site, samples, launches)
                };
                entries.extend((ns > 0.0).then_some(entry));
            };
            let Amount { ns, longest, .. } = cell.time;
            match activity.state {
                // A spin gives its CPU away, so on a busy machine it mostly waits for one.
                Some(WaitState::Runnable)
                    if activity.via.is_none() && sites[activity.site].cause == Cause::BusyWait =>
                {
                    push(activity.site, ns, None, None, longest);
                }
                Some(WaitState::Runnable) => {
                    let own_ns = cell.crowded_ns.min(ns);
                    for (by, ns) in [
                        (Starved::OwnThreads, own_ns),
                        (Starved::OtherPrograms, ns - own_ns),
                    ] {
                        push(activity.site, ns, None, Some(by), longest);
                    }
                }
                Some(WaitState::Throttled) => {
                    push(activity.site, ns, None, Some(Starved::Quota), longest);
                }
                Some(_) => push(activity.site, ns, None, None, longest),
                None if cell.samples.is_empty() => {
                    let is_known =
                        activity.is_timed || activity.cause.is_some() || activity.is_short_gap;
                    push(activity.site, ns, (!is_known).then_some(0), None, longest);
                }
                None => {
                    let sampled_ns: f64 = cell.samples.values().map(|one| one.ns).sum();
                    let count: u64 = cell.samples.values().map(|one| one.count).sum();
                    let most_ns = sampled_ns * (2.0 + MOST_MISSED_SAMPLES / count as f64);
                    let running_ns = match waits {
                        KeptWaits::All => ns,
                        KeptWaits::Some if ns <= most_ns => ns,
                        _ => ns.min(sampled_ns),
                    };
                    for (&(site, starved), sampled) in &cell.samples {
                        let part_ns = running_ns * sampled.ns / sampled_ns.max(1.0);
                        push(site, part_ns, Some(sampled.count), starved, sampled.longest);
                    }
                    push(NOWHERE, ns - running_ns, Some(0), None, longest);
                }
            }
        }
        entries
    }
}

fn describe(
    sites: &Sites,
    activity: Activity,
    site: SiteId,
    samples: Option<u64>,
    launches: &dyn Fn(SiteId) -> bool,
) -> Entry {
    let cause_at = |site: SiteId, state| match state {
        None if samples == Some(0) => Cause::Unknown,
        None => sites[site].cause,
        Some(WaitState::Blocked) if site == NOWHERE => Cause::Blocked,
        Some(WaitState::Blocked) => sites[site].wait,
        Some(WaitState::Gil) => Cause::Gil,
        Some(WaitState::Runnable) if sites[site].cause == Cause::BusyWait => Cause::BusyWait,
        Some(WaitState::Runnable) => Cause::CpuWait,
        Some(WaitState::Throttled) => Cause::Throttled,
    };
    let (own_site, own_state) = activity
        .via
        .map_or((site, activity.state), |(site, state)| (site, Some(state)));
    let phase = match (sites[own_site].phase, samples) {
        (Phase::Other, _) | (_, Some(0)) => activity.phase,
        (Phase::Forward, _) if activity.phase != Phase::Other => activity.phase,
        (phase, _) => phase,
    };
    let (phase, cause) = match activity.awaits_collective_unseen(sites) {
        true => (Phase::Communication, Cause::Communication),
        false => (
            activity.labelled.correct(phase),
            cause_at(own_site, own_state),
        ),
    };
    let is_launching = activity.is_short_gap
        && cause.is_plain_work()
        && (cause != Cause::Python && cause != Cause::Native || launches(own_site));
    let cause = match (cause, activity.cause) {
        (Cause::CpuWait | Cause::Throttled | Cause::Gil | Cause::Gc, None) => cause,
        (Cause::CpuWait | Cause::Throttled, _) => cause,
        _ if phase == Phase::Data => Cause::Loader,
        _ if phase == Phase::Evaluation => Cause::Evaluation,
        (_, Some(known)) => known,
        _ if is_launching => Cause::SmallKernels,
        _ if phase == Phase::Communication && cause.is_plain_work() => Cause::Communication,
        _ => cause,
    };
    Entry {
        site: own_site,
        cause,
        phase,
        label: activity.labelled.phase,
        culprit: (activity.via.is_some() || cause == Cause::Loader).then(|| Culprit {
            thread: activity.thread,
            site,
            cause: cause_at(site, activity.state),
        }),
        is_wait: activity.via.is_some(),
        samples,
        ..Entry::default()
    }
}
