//! Searches processes for the Python functions that a pattern names, and sets watchpoints on them.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::thread;
use std::time::{Duration, Instant};

use profd_ebpf::{Watchpoints, monotonic_ns};
use profd_frameworks::serving::{Server, ServerFunction};
use profd_symbols::most_alike;

use super::heap::{Heap, QUICK_SEARCH_BYTES};
use super::watchpoints::{self, Armed};
use super::{Function, PythonPattern, WatchpointPool};
use crate::processes::ProcessKey;
use crate::{SECOND, lock};

const SHORTEST_REST: Duration = Duration::from_millis(10);
const RETIRED_FOR_NS: u64 = 10 * SECOND;

pub(super) const LONGEST_REST: Duration = Duration::from_secs(2);
pub(super) const BETWEEN_CHECKS: Duration = Duration::from_millis(100);

#[derive(Clone)]
pub(super) struct Watched {
    pub function: Function,
    pub calls: u64,
    /// None while it is being armed.
    pub armed: Option<Arc<Armed>>,
    pub is_asynchronous: bool,
    /// None until the ends of its calls have been wanted, and `Some(None)` if they cannot be watched.
    pub returns: Option<Option<Arc<Armed>>>,
}

/// A function of a known server.
pub(crate) type Known = (&'static Server, &'static ServerFunction);

pub(super) struct Target {
    pub heap: Arc<Heap>,
    pub watched: Vec<Watched>,
    /// Those that were watched until a recent time. The engine may not have come to their last calls yet.
    pub retired: Vec<(Watched, u64)>,
    /// By code object, what those are to a known server.
    pub known: Vec<(u64, Known)>,
    pub searches: u32,
    pub next_search: Instant,
    /// The thread removes it, because closing watchpoints can be slow.
    pub has_left: bool,
}

/// What the searches have found so far.
#[derive(Clone, Default)]
pub(crate) struct SearchResults {
    /// The marker cannot work.
    pub problem: Option<String>,
    pub has_python: bool,
    pub has_match: bool,
    /// A function that is watched is an `async def`.
    pub has_coroutine: bool,
    /// A known server's function was called so often that it is no longer watched.
    pub was_too_frequent: bool,
    /// Other values for `--step-on`: near matches, or what a survey saw being called.
    pub suggestions: Vec<String>,
}

impl SearchResults {
    pub fn has_other_suggestions(&self, earlier: &Self) -> bool {
        self.suggestions.first() != earlier.suggestions.first()
    }
}

/// What the watcher's thread works on, and shares with the engine's.
pub(super) struct Searcher {
    pub targets: Mutex<BTreeMap<ProcessKey, Target>>,
    pub results: Mutex<SearchResults>,
    pub is_cancelled: AtomicBool,
    pub pool: WatchpointPool,
    /// The one that the user has given the pattern to.
    pub option: &'static str,
    /// The calls of plain functions are requests too, as those of coroutines always are.
    pub wants_returns: AtomicBool,
}

impl Searcher {
    /// Returns whether to go on.
    pub fn rest(&self, time: Duration) -> bool {
        thread::park_timeout(time);
        !self.is_cancelled.load(Ordering::Relaxed)
    }

    pub fn heaps(&self) -> Vec<(ProcessKey, Arc<Heap>)> {
        let mut targets = lock(&self.targets);
        let gone: Vec<_> = targets
            .extract_if(.., |_, target| target.has_left)
            .collect();
        let heap = |(key, target): (&ProcessKey, &Target)| (*key, Arc::clone(&target.heap));
        let heaps = targets.iter().map(heap).collect();
        drop(targets);
        drop(gone);
        heaps
    }

    pub fn with<T>(&self, key: ProcessKey, change: impl FnOnce(&mut Target) -> T) -> Option<T> {
        lock(&self.targets).get_mut(&key).map(change)
    }

    pub fn watched(&self, key: ProcessKey) -> Vec<Watched> {
        let watched = self.with(key, |target| target.watched.clone());
        watched.unwrap_or_default()
    }

    /// Watches these functions of a process, and no others.
    pub fn arm(&self, key: ProcessKey, heap: &Heap, wanted: &[&Function]) -> std::io::Result<()> {
        // They are listed first, so that no call comes that is not known to be theirs.
        let unwanted = self.with(key, |target| {
            let mut old = std::mem::take(&mut target.watched);
            for &function in wanted {
                let kept = old
                    .iter()
                    .position(|one| one.function.code == function.code);
                target.watched.push(kept.map_or_else(
                    || Watched {
                        function: function.clone(),
                        calls: 0,
                        armed: None,
                        is_asynchronous: heap.coroutines().is_asynchronous(function.code),
                        returns: None,
                    },
                    |index| old.swap_remove(index),
                ));
            }
            let now_ns = monotonic_ns();
            (target.retired).retain(|(_, until_ns)| now_ns - until_ns < RETIRED_FOR_NS);
            let retire = |one: &Watched| Watched {
                armed: None,
                returns: None,
                ..one.clone()
            };
            (target.retired).extend(old.iter().map(|one| (retire(one), now_ns)));
            old
        });
        drop(unwanted);
        let is_asynchronous = |one: &&Function| heap.coroutines().is_asynchronous(one.code);
        lock(&self.results).has_coroutine |= wanted.iter().any(is_asynchronous);
        for (index, function) in wanted.iter().enumerate() {
            let armed = self.pool.arm(key, heap, function.code)?;
            self.with(key, |target| target.watched[index].armed = Some(armed));
        }
        Ok(())
    }

    /// Watches for the ends of a function's calls. If that cannot be done, stacks will show them.
    pub fn arm_returns(&self, key: ProcessKey, heap: &Heap, code: u64, function: Option<u64>) {
        let armed = heap.released_at_return(code, function).and_then(|object| {
            (self.pool.arm_returns(key, heap, code, object))
                .inspect_err(|error| tracing::debug!(heap.pid, %error, "cannot watch returns"))
                .ok()
        });
        self.with(key, |target| {
            let own = target
                .watched
                .iter_mut()
                .find(|one| one.function.code == code);
            own.map(|one| one.returns = Some(armed))
        });
    }

    fn arm_wanted_returns(&self, key: ProcessKey, heap: &Heap) {
        let wants_all = self.wants_returns.load(Ordering::Relaxed);
        for one in self.watched(key) {
            if one.returns.is_none() && (wants_all || one.is_asynchronous) {
                self.arm_returns(key, heap, one.function.code, None);
            }
        }
    }

    pub fn fail(&self, problem: String) {
        lock(&self.results).problem.get_or_insert(problem);
    }

    pub fn watch(&self, pattern: &PythonPattern) {
        let mut pause = Duration::ZERO;
        while self.rest(pause) {
            pause = BETWEEN_CHECKS;
            let heaps = self.heaps();
            for (key, heap) in &heaps {
                self.arm_wanted_returns(*key, heap);
                let watched = self.watched(*key);
                // A function can die, and a watchpoint on what takes its place would slow the job.
                let has_died = !watched.iter().all(|one| heap.holds(&one.function));
                // Until one is called, the right one may be in a module that is still to come.
                let is_settled = watched.iter().any(|one| one.calls > 0);
                let due = self.with(*key, |target| (target.next_search, target.searches));
                let Some((due, searches)) = due.filter(|_| has_died || !is_settled) else {
                    continue;
                };
                if has_died || due <= Instant::now() {
                    let started = Instant::now();
                    self.search(*key, heap, pattern, searches);
                    // All searches together take a fifth of a CPU at most, and less as time passes.
                    let backoff =
                        (SHORTEST_REST * (1 + searches * searches / 64)).min(LONGEST_REST);
                    let rest = backoff.max(started.elapsed() * 4 * heaps.len() as u32);
                    self.with(*key, |target| {
                        target.searches = (searches + 1).min(1000);
                        target.next_search = Instant::now() + rest;
                    });
                }
                pause = SHORTEST_REST;
            }
        }
    }

    fn search(&self, key: ProcessKey, heap: &Heap, pattern: &PythonPattern, searches: u32) {
        let is_thorough = searches % 4 == 1 && !lock(&self.results).has_match;
        let limit = if is_thorough {
            u64::MAX
        } else {
            QUICK_SEARCH_BYTES
        };
        let mut all = heap.functions(limit, &self.is_cancelled);
        // What a thorough search found, a quick one may not.
        let known = self.watched(key).into_iter().map(|one| one.function);
        let known: Vec<_> = known
            .filter(|one| heap.holds(one) && all.iter().all(|other| other.code != one.code))
            .collect();
        all.extend(known);
        let is_news = self.watched(key).is_empty();

        let mut found = pattern.select(&all);
        if found.len() > Watchpoints::PER_THREAD {
            found.sort_by_key(|function| (!function.is_own(), &function.name));
            let named = found.iter().filter(|one| !one.name.ends_with('>'));
            let mut some: Vec<_> = named.take(8).map(|one| one.pattern(&all)).collect();
            some.dedup();
            return self.fail(format!(
                "py:{pattern} matches {} functions, and the processor can watch at most {}; \
                 name the one that is called once a {}, such as {}",
                found.len(),
                Watchpoints::PER_THREAD,
                if self.option == "--step-on" {
                    "step"
                } else {
                    "request"
                },
                some.join(", ")
            ));
        }
        let can_suspend = |one: &&Function| heap.coroutines().can_suspend(one.code);
        if self.option != "--step-on"
            && heap.layout.code_copies != 0
            && found.iter().any(can_suspend)
        {
            return self.fail(format!(
                "py:{pattern} is a coroutine, and a free-threaded CPython from 3.14 does not show when \
                 one begins; name a plain function that it calls"
            ));
        }
        if let Err(error) = self.arm(key, heap, &found) {
            return self.fail(watchpoints::explain(&error, self.option));
        }
        self.arm_wanted_returns(key, heap);
        if !found.is_empty() {
            lock(&self.results).has_match = true;
            // A job's workers import it at about the same time.
            let mut targets = lock(&self.targets);
            for other in targets
                .values_mut()
                .filter(|other| is_news && other.watched.is_empty())
            {
                other.next_search = Instant::now();
            }
        } else if !all.is_empty() && !lock(&self.results).has_match {
            let names = all.iter().filter(|one| !one.name.ends_with('>'));
            let names = names.map(|one| format!("py:{}", one.name));
            // The last search may be of another process, or of one that has begun to exit.
            let earlier = lock(&self.results).suggestions.clone();
            let near = most_alike(&format!("py:{}", pattern.name), names.chain(earlier));
            lock(&self.results).suggestions = near;
        }
    }
}
