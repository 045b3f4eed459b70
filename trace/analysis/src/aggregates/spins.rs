//! Threads that spin: whom a loop's spin waits for, and what thread pools burn while the loop sleeps.
//!
//! A spin has no waker. But a producer most often goes to sleep once it has delivered, so the thread
//! that does so whenever a spin ends, and seldom otherwise, is the one.

use std::collections::VecDeque;

use profd_frameworks::cause::Cause;
use rustc_hash::FxHashMap;

use super::ledger::Amount;
use super::spans::Span;
use crate::site::{SiteId, Sites};

const RECENT_SLEEPS: usize = 64;
/// A producer sleeps at this share of the spins' ends, and at least this often.
const MOST_ENDS: f64 = 0.7;
const LEAST_ENDS: u64 = 3;
/// A thread that sleeps this many times as often as that would do so by chance.
const CHANCE: u64 = 20;

#[derive(Default)]
pub struct Spins {
    /// The capture's id of the thread that ends the loop's spins, and where that waits most.
    pub producer: Option<(u32, SiteId)>,
    /// The samples of spinning pools, while the loop's thread slept.
    pub of_pools: Amount,
}

/// Follows one loop's thread.
#[derive(Clone, Default)]
struct Spinner {
    /// The site and the time of its last sample in a spin, while that may go on.
    last: Option<(SiteId, u64)>,
    ends: u64,
    /// By thread, at how many of those it went to sleep.
    votes: FxHashMap<u32, u64>,
}

pub struct SpinWatcher {
    spinners: Vec<Spinner>,
    /// The times and threads of the latest sleeps.
    recent: VecDeque<(u64, u32)>,
    sleeps: FxHashMap<(u32, SiteId), Amount>,
    of_pools: Vec<Amount>,
}

impl SpinWatcher {
    pub fn new(steppers: usize) -> Self {
        Self {
            spinners: vec![Spinner::default(); steppers],
            recent: VecDeque::new(),
            sleeps: FxHashMap::default(),
            of_pools: vec![Amount::default(); steppers],
        }
    }

    pub fn slept(&mut self, wait: &Span) {
        if self
            .spinners
            .iter()
            .all(|one| one.last.is_none() && one.ends == 0)
        {
            return;
        }
        if self.recent.len() == RECENT_SLEEPS {
            self.recent.pop_front();
        }
        self.recent.push_back((wait.start_ns, wait.thread));
        let sleeps = self.sleeps.entry((wait.thread, wait.site)).or_default();
        sleeps.add(wait.start_ns, wait.end_ns - wait.start_ns);
    }

    /// Takes a sample of a stepping process's loop.
    pub fn loop_ran(&mut self, sites: &Sites, stepper: usize, sample: &Span) {
        let (spinner, site) = (&mut self.spinners[stepper], &sites[sample.site]);
        match spinner.last {
            _ if site.cause == Cause::BusyWait => {
                spinner.last = Some((sample.site, sample.start_ns))
            }
            // The loop's test is a part of the spin.
            Some((spin, _)) if sites[spin].function() == site.function() => {}
            Some((_, last_ns)) => {
                spinner.last = None;
                spinner.ends += 1;
                let from_ns = last_ns.saturating_sub(sample.end_ns - sample.start_ns);
                let near = self.recent.iter().filter(|one| one.0 >= from_ns);
                let mut threads = Vec::from_iter(near.map(|one| one.1));
                threads.retain(|&thread| thread != sample.thread);
                threads.sort_unstable();
                threads.dedup();
                for thread in threads {
                    *spinner.votes.entry(thread).or_default() += 1;
                }
            }
            None => {}
        }
    }

    pub fn pool_spun(&mut self, stepper: usize, sample: &Span) {
        self.of_pools[stepper].add(sample.start_ns, sample.end_ns - sample.start_ns);
    }

    /// `id` gives a thread's id in the capture.
    pub fn finish(&self, stepper: usize, id: impl Fn(u32) -> u32) -> Spins {
        let spinner = &self.spinners[stepper];
        let sleeps_of = |thread| self.sleeps.iter().filter(move |(key, _)| key.0 == thread);
        let mut likely = spinner.votes.iter().filter(|&(&thread, &votes)| {
            let sleeps: u64 = sleeps_of(thread).map(|(_, one)| one.count).sum();
            votes >= LEAST_ENDS
                && votes as f64 >= MOST_ENDS * spinner.ends as f64
                && sleeps < CHANCE * votes
        });
        let only = likely.next().filter(|_| likely.next().is_none());
        let longest = only
            .and_then(|(&thread, _)| sleeps_of(thread).max_by(|a, b| a.1.ns.total_cmp(&b.1.ns)));
        Spins {
            producer: longest.map(|(&(thread, site), _)| (id(thread), site)),
            of_pools: self.of_pools[stepper],
        }
    }
}
