//! Gives each sample and wait to the request that its thread was working for.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

use profd_capture::model::{Event, Request, RequestPart, Stack, Wait, WaitState};
use profd_capture::stack_cache::StackCache;
use profd_frameworks::cause::Cause;
use profd_frameworks::known::asgi::{HAND_OFF, POOL, POOL_QUEUE};
use rustc_hash::{FxHashMap, FxHashSet};

use super::latency::Latency;
use super::times::{Activity, Await, Hold, Profile, RequestTimes, Served, Usual};
use crate::capture::Capture;
use crate::site::Sites;

pub const MOST_PROFILES: usize = 200;
/// A request is usual up to this many times its name's median.
const USUAL: f64 = 1.5;
/// A blocking call holds an event loop from this length on, and computing does from that one.
const BLOCKING_NS: u64 = 2_000_000;
const COMPUTING_NS: u64 = 20_000_000;
/// A request that goes on this soon after a hold was waiting for its end.
const SOON_NS: u64 = 5_000_000;
/// An event loop that is busier than this may itself be what its tasks wait for.
const BUSY_LOOP: f64 = 0.8;
/// The estimated edges of a thread's spans let at most a few of them overlap.
const MOST_OVERLAPS: usize = 4;

/// A span in which a thread works for the request with this index.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Run {
    pub start_ns: u64,
    pub end_ns: u64,
    request: usize,
}

#[derive(Clone, Default)]
struct Tally {
    /// In order of time.
    runs: Vec<(u64, u64)>,
    waited_ns: u64,
    sampled_ns: u64,
    is_usual: bool,
}

pub struct Tracker<'a> {
    times: RequestTimes<'a>,
    /// By thread, in order of time.
    pub runs: BTreeMap<u32, Vec<Run>>,
    awaits: Vec<(usize, &'a RequestPart)>,
    tallies: Vec<Tally>,
    handlers: FxHashSet<&'a str>,
    paths: StackCache<usize>,
    /// By the thread of each event loop, when it was idle.
    idle: FxHashMap<u32, Vec<(u64, u64)>>,
    /// The threads that an event loop hands endpoints to.
    pool: BTreeSet<u32>,
    /// By thread and span, the samples of a coroutine that ran for long without a break.
    long_runs: FxHashMap<(u32, u64, u64), FxHashMap<Activity, u64>>,
    has_waits: bool,
}

fn overlap(a: (u64, u64), b: (u64, u64)) -> u64 {
    a.1.min(b.1).saturating_sub(a.0.max(b.0))
}

impl<'a> Tracker<'a> {
    pub fn new(capture: &'a Capture) -> Self {
        let requests = &capture.requests;
        let indices =
            FxHashMap::from_iter(requests.iter().enumerate().map(|(at, one)| (one.id, at)));
        let mut tallies = vec![Tally::default(); requests.len()];
        let (mut runs, mut awaits) = (BTreeMap::<_, Vec<_>>::new(), Vec::new());
        let mut add = |thread, request: usize, (start_ns, end_ns): (u64, u64)| {
            let own = &requests[request];
            let (start_ns, end_ns) = (start_ns.max(own.start_ns), end_ns.min(own.end_ns));
            if start_ns < end_ns {
                runs.entry(thread).or_default().push(Run {
                    start_ns,
                    end_ns,
                    request,
                });
                tallies[request].runs.push((start_ns, end_ns));
            }
        };
        for (at, one) in requests
            .iter()
            .enumerate()
            .filter(|(_, one)| !one.is_coroutine)
        {
            add(one.thread, at, (one.start_ns, one.end_ns));
        }
        for part in &capture.request_parts {
            match indices.get(&part.request) {
                Some(&at) if part.awaits.is_empty() => {
                    add(part.thread, at, (part.start_ns, part.end_ns))
                }
                Some(&at) => awaits.push((at, part)),
                None => {}
            }
        }
        runs.values_mut().for_each(|runs| runs.sort_unstable());
        tallies
            .iter_mut()
            .for_each(|tally| tally.runs.sort_unstable());
        let loops = requests.iter().filter(|one| one.is_coroutine);
        Self {
            times: choose(capture, &mut tallies),
            runs,
            awaits,
            tallies,
            handlers: requests
                .iter()
                .map(|one| plain_name(&one.function))
                .collect(),
            paths: StackCache::default(),
            idle: loops.map(|one| (one.thread, Vec::new())).collect(),
            pool: BTreeSet::new(),
            long_runs: FxHashMap::default(),
            has_waits: false,
        }
    }

    /// The event loops and their pools. All that these threads do is for some request, though it is
    /// not always known for which.
    pub fn dedicated_threads(&self) -> BTreeSet<u32> {
        self.idle.keys().chain(&self.pool).copied().collect()
    }

    pub fn observe(&mut self, event: &Event, sites: &mut Sites) {
        match event {
            _ if self.tallies.is_empty() => {}
            Event::Sample(sample) => {
                let instant = (sample.time_ns, sample.time_ns.saturating_add(1));
                let Some(run) = self.runs_in(sample.thread, instant).next() else {
                    return;
                };
                let site = sites.of(&sample.stack);
                let activity = self.activity(sites, &sample.stack, sites[site].cause);
                let sampled_ns = &mut self.tallies[run.request].sampled_ns;
                *sampled_ns = sampled_ns.saturating_add(sample.weight_ns);
                self.charge(run.request, activity, (sample.weight_ns as f64, 1));
                if run.end_ns - run.start_ns >= COMPUTING_NS && sites[site].holds_event_loop() {
                    let samples = self
                        .long_runs
                        .entry((sample.thread, run.start_ns, run.end_ns));
                    let ns = samples.or_default().entry(activity).or_default();
                    *ns = ns.saturating_add(sample.weight_ns);
                }
            }
            Event::Wait(wait) => self.wait(wait, sites),
            _ => {}
        }
    }

    fn wait(&mut self, wait: &Wait, sites: &mut Sites) {
        self.has_waits = true;
        let (times, site) = ((wait.start_ns, wait.end_ns), sites.of(&wait.stack));
        let (awaits_work, holds_loop) = (sites[site].awaits_work, sites[site].holds_event_loop());
        let cause = match wait.state {
            WaitState::Blocked => sites[site].wait,
            WaitState::Gil => Cause::Gil,
            WaitState::Runnable => Cause::CpuWait,
            WaitState::Throttled => Cause::Throttled,
        };
        for run in Vec::from_iter(self.runs_in(wait.thread, times)) {
            let ns = overlap(times, (run.start_ns, run.end_ns));
            let waited_ns = &mut self.tallies[run.request].waited_ns;
            *waited_ns = waited_ns.saturating_add(ns);
            if !awaits_work || !self.times.all[run.request].request.is_coroutine {
                let activity = self.activity(sites, &wait.stack, cause);
                self.charge(run.request, activity, (ns as f64, 0));
            }
        }
        let is_blocked = wait.state == WaitState::Blocked;
        let is_of_pool = || wait.stack.iter().any(|frame| frame.file.ends_with(POOL));
        if awaits_work && !self.idle.is_empty() && is_of_pool() {
            self.pool.insert(wait.thread);
        }
        match self.idle.get_mut(&wait.thread) {
            Some(idle) if is_blocked && awaits_work => idle.push(times),
            Some(_) if is_blocked && holds_loop && times.1 - times.0 >= BLOCKING_NS => {
                let activity = self.activity(sites, &wait.stack, cause);
                self.add_hold(wait.thread, times, activity);
            }
            _ => {}
        }
    }

    /// The latest first.
    fn runs_in(&self, thread: u32, (start_ns, end_ns): (u64, u64)) -> impl Iterator<Item = Run> {
        let runs = self.runs.get(&thread).map_or(&[][..], Vec::as_slice);
        let begun = runs[..runs.partition_point(|run| run.start_ns < end_ns)]
            .iter()
            .rev();
        begun
            .take(MOST_OVERLAPS)
            .filter(move |run| run.end_ns > start_ns)
            .copied()
    }

    fn activity(&mut self, sites: &mut Sites, stack: &Stack, cause: Cause) -> Activity {
        let path = *self.paths.get(stack, || {
            let is_handler = |name: &str| self.handlers.contains(plain_name(name));
            let from = stack.iter().position(|frame| is_handler(&frame.function));
            self.times
                .paths
                .insert_full(sites.path(&stack[from.unwrap_or(0)..]))
                .0
        });
        Activity {
            path,
            site: sites.of(stack),
            cause,
            is_others: false,
        }
    }

    fn charge(&mut self, request: usize, activity: Activity, (ns, samples): (f64, u64)) {
        let served = &mut self.times.all[request];
        let usual = (self.times.usual.get_mut(&*served.request.name))
            .filter(|_| self.tallies[request].is_usual);
        for profile in served
            .profile
            .iter_mut()
            .chain(usual.map(|one| &mut one.profile))
        {
            let sum = profile.entry(activity).or_default();
            *sum = (sum.0 + ns, sum.1 + samples);
        }
    }

    fn add_hold(&mut self, thread: u32, (start_ns, end_ns): (u64, u64), activity: Activity) {
        let activity = Activity {
            is_others: true,
            ..activity
        };
        let (delayed, delay_ns, has_queue) = (0, 0, false);
        (self.times.holds).push(Hold {
            thread,
            start_ns,
            end_ns,
            activity,
            delayed,
            delay_ns,
            has_queue,
        });
    }

    pub fn finish(mut self, sites: &mut Sites) -> RequestTimes<'a> {
        for ((thread, start_ns, end_ns), samples) in std::mem::take(&mut self.long_runs) {
            let sampled_ns = samples.values().copied().fold(0, u64::saturating_add);
            let main = samples
                .into_iter()
                .max_by_key(|&(activity, ns)| (ns, activity));
            if let Some((activity, _)) = main.filter(|_| sampled_ns >= (end_ns - start_ns) / 2) {
                self.add_hold(thread, (start_ns, end_ns), activity);
            }
        }
        self.times
            .holds
            .sort_by_key(|hold| (hold.thread, hold.end_ns));
        let mut starts = Vec::from_iter(
            self.times
                .all
                .iter()
                .map(|one| (one.request.thread, one.request.start_ns)),
        );
        starts.sort_unstable();
        for hold in &mut self.times.holds {
            let next =
                starts.get(starts.partition_point(|&start| start < (hold.thread, hold.end_ns)));
            hold.has_queue = next.is_some_and(|&start| {
                start <= (hold.thread, hold.end_ns.saturating_add(SOON_NS / 2))
            });
        }
        let idle = FxHashMap::from_iter(
            (std::mem::take(&mut self.idle).into_iter())
                .map(|(thread, spans)| (thread, Coverage::of(spans))),
        );
        for (request, part) in std::mem::take(&mut self.awaits) {
            self.add_await(sites, request, part, idle.get(&part.thread));
        }
        for (served, tally) in self.times.all.iter_mut().zip(&self.tallies) {
            let runs_ns = tally
                .runs
                .iter()
                .map(|run| run.1 - run.0)
                .fold(0, u64::saturating_add);
            let running_ns = if self.has_waits {
                runs_ns.saturating_sub(tally.waited_ns)
            } else {
                tally.sampled_ns
            };
            served.running_ns = running_ns.min(served.request.ns());
        }
        self.times
    }

    fn add_await(
        &mut self,
        sites: &mut Sites,
        index: usize,
        part: &RequestPart,
        idle: Option<&Coverage>,
    ) {
        let request = self.times.all[index].request;
        let span = (
            part.start_ns.max(request.start_ns),
            part.end_ns.min(request.end_ns),
        );
        let runs = std::mem::take(&mut self.tallies[index].runs);
        let suspended = |span: (u64, u64)| {
            let first = runs.partition_point(|run| run.1 <= span.0);
            let inside = runs[first..].iter().take_while(|run| run.0 < span.1);
            inside.fold(span.1.saturating_sub(span.0), |ns, &run| {
                ns.saturating_sub(overlap(run, span))
            })
        };
        let (whole_ns, mut held_ns) = (suspended(span), 0_u64);
        let first = (self.times.holds)
            .partition_point(|hold| (hold.thread, hold.end_ns) <= (part.thread, span.0));
        for at in first..self.times.holds.len() {
            let hold = &mut self.times.holds[at];
            if hold.thread != part.thread || hold.start_ns >= span.1 {
                break;
            }
            let next = runs.get(runs.partition_point(|run| run.0 < hold.end_ns));
            let goes_on_ns = next.map_or(request.end_ns, |run| run.0);
            let soon_ns = SOON_NS.max((hold.end_ns - hold.start_ns) / 5);
            let ns = suspended((hold.start_ns.max(span.0), hold.end_ns.min(span.1)));
            if ns >= BLOCKING_NS && goes_on_ns <= hold.end_ns.saturating_add(soon_ns) {
                (hold.delayed, hold.delay_ns) =
                    (hold.delayed + 1, hold.delay_ns.saturating_add(ns));
                held_ns = held_ns.saturating_add(ns);
                let activity = hold.activity;
                self.charge(index, activity, (ns as f64, 0));
            }
        }
        self.tallies[index].runs = runs;
        let own_ns = whole_ns.saturating_sub(held_ns) as f64;
        if own_ns == 0.0 {
            return;
        }
        let activity = self.activity(sites, &part.awaits, Cause::Await);
        self.charge(index, activity, (own_ns, 0));
        let busy_ns = (own_ns - idle.map_or(0, |idle| idle.within(span)) as f64).max(0.0);
        self.times.all[index].loop_busy_share += busy_ns / request.ns().max(1) as f64;
        // The pool's own threads show what it runs, but not a queue for them.
        let has = |name| (part.awaits.iter()).any(|frame| frame.function.contains(name));
        let is_handed_off = has(HAND_OFF) && !has(POOL_QUEUE);
        if busy_ns < BUSY_LOOP * own_ns && !is_handed_off {
            self.times.awaits.push(Await {
                request_start_ns: request.start_ns,
                thread: part.thread,
                site: activity.site,
                ns: own_ns,
            });
        }
    }
}

/// Before CPython 3.11, a frame has only this part of its function's name.
fn plain_name(function: &str) -> &str {
    function.rsplit('.').next().unwrap_or_default()
}

/// Decides which requests are usual, and which get a profile of their own.
fn choose<'a>(capture: &'a Capture, tallies: &mut [Tally]) -> RequestTimes<'a> {
    let requests = &capture.requests;
    let by_name = Latency::by_name(requests.iter().filter(|one| !one.is_partial)).into_iter();
    let mut usual = BTreeMap::from_iter(by_name.map(|(name, latency)| {
        (
            name,
            Usual {
                median_ns: latency.quantile_ns(0.5),
                of_name: latency.count(),
                ..Usual::default()
            },
        )
    }));
    for (request, tally) in requests
        .iter()
        .zip(tallies)
        .filter(|(one, _)| !one.is_partial)
    {
        if let Some(usual) = usual.get_mut(&*request.name) {
            tally.is_usual = request.ns() as f64 <= USUAL * usual.median_ns as f64;
            usual.count += usize::from(tally.is_usual);
        }
    }
    let served = |request| Served {
        request,
        running_ns: 0,
        loop_busy_share: 0.0,
        profile: None,
    };
    let mut all = Vec::from_iter(requests.iter().map(served));
    let excess_ns = |one: &Request| {
        one.ns()
            .saturating_sub(usual.get(&*one.name).map_or(0, |usual| usual.median_ns))
    };
    let mut slowest = Vec::from_iter(all.iter_mut().filter(|one| !one.request.is_partial));
    slowest.sort_by_cached_key(|one| Reverse((excess_ns(one.request), one.request.ns())));
    for one in slowest.into_iter().take(MOST_PROFILES) {
        one.profile = Some(Profile::default());
    }
    RequestTimes {
        capture,
        all,
        usual,
        paths: Default::default(),
        holds: Vec::new(),
        awaits: Vec::new(),
    }
}

/// Spans that are apart, each with the length of all before it.
struct Coverage(Vec<(u64, u64, u64)>);

impl Coverage {
    fn of(mut spans: Vec<(u64, u64)>) -> Self {
        spans.sort_unstable();
        let sums = spans.into_iter().scan(0_u64, |sum, (start_ns, end_ns)| {
            let before_ns = std::mem::replace(sum, sum.saturating_add(end_ns - start_ns));
            Some((start_ns, end_ns, before_ns))
        });
        Self(sums.collect())
    }

    fn within(&self, (start_ns, end_ns): (u64, u64)) -> u64 {
        let until = |time_ns: u64| {
            let last = self.0[..self.0.partition_point(|span| span.0 < time_ns)].last();
            last.map_or(0, |&(from_ns, to_ns, before_ns)| {
                before_ns.saturating_add(to_ns.min(time_ns) - from_ns)
            })
        };
        until(end_ns).saturating_sub(until(start_ns))
    }
}
