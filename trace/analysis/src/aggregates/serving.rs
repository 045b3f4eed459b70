//! Whose time a server's findings are about.
//!
//! A loop that serves one request after another is judged like any loop. Where requests overlap, no
//! one thread sets the pace, so each thread is watched while it works for a request.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BinaryHeap};

use profd_capture::model::Request;
use profd_frameworks::cause::Cause;
use rustc_hash::{FxHashMap, FxHashSet};

use super::ledger::{Entry, Piece};
use super::process::{ByRequest, SteppingProcess};
use super::shifts::Shift;
use super::threads::Threads;
use crate::requests::{RequestTimes, Tracker};

/// A step that starts this near to a request is only that request's arrival.
const SAME_CALL_NS: u64 = 100_000;

/// How one stepping process serves.
#[derive(Default)]
pub struct Plan {
    /// The spans in which any of its requests is under way, in order and apart.
    pub busy: Vec<(u64, u64)>,
    /// Set if its costs are those of a request, and not of a step.
    pub by_request: Option<ByRequest>,
    /// The threads to watch, if those are not just the loop's. A lane's shifts are apart.
    pub lanes: Vec<Vec<Shift>>,
    /// In the capture.
    threads: FxHashSet<u32>,
}

impl Plan {
    pub fn of(
        (index, stepper): (usize, &SteppingProcess<'_>),
        loop_thread: Option<u32>,
        threads: &Threads,
        tracker: &Tracker<'_>,
    ) -> Self {
        let capture = stepper.capture;
        // Costs cannot be shared out among requests of which an unknown number are missing.
        let is_partly_seen = (capture.notes.iter()).any(|note| note.kind == "server_not_watched");
        if stepper.trains || capture.requests.is_empty() || is_partly_seen {
            return Self::default();
        }
        // A model server's requests come to another process than the one that makes its steps.
        let own = (0..).zip(&threads.list).filter(|(_, one)| {
            let pid = |id| capture.pid_of(id);
            one.stepper == index
                && (!stepper.has_steps
                    || stepper
                        .process
                        .is_some_and(|own| own.pid == pid(one.process)))
        });
        let own = FxHashMap::from_iter(own.map(|(at, one)| (one.id, at)));
        let mut requests = Vec::from_iter(
            capture
                .requests
                .iter()
                .filter(|one| own.contains_key(&one.thread)),
        );
        requests.sort_by_key(|one| one.start_ns);
        let mut busy = Vec::from_iter(requests.iter().map(|one| (one.start_ns, one.end_ns)));
        busy.dedup_by(|next, last| {
            let touches = next.0 <= last.1;
            last.1 = if touches { last.1.max(next.1) } else { last.1 };
            touches
        });
        let Some(by_request) = by_request(stepper, &requests) else {
            return Self {
                busy,
                ..Self::default()
            };
        };
        let is_loops =
            |one: &&Request| !one.is_coroutine && own.get(&one.thread) == loop_thread.as_ref();
        let dedicated = tracker.dedicated_threads();
        let whole_life = |id| {
            let at = *own.get(id)?;
            Some((at, threads.list[at as usize].life?))
        };
        let mut shifts = Vec::from_iter(dedicated.iter().filter_map(whole_life));
        let is_one_loop = requests.iter().all(is_loops);
        for (id, runs) in (tracker.runs.iter()).filter(|_| !is_one_loop) {
            let Some(&at) = own.get(id).filter(|_| !dedicated.contains(id)) else {
                continue;
            };
            let nexts = runs.iter().skip(1).map(|run| run.start_ns);
            shifts.extend(
                (runs.iter().zip(nexts.chain([u64::MAX])))
                    .map(|(run, next_ns)| (at, (run.start_ns, run.end_ns.min(next_ns)))),
            );
        }
        Self {
            busy,
            by_request: Some(by_request),
            lanes: lanes(shifts),
            threads: own.into_keys().collect(),
        }
    }

    /// The time in which its coroutines are suspended, as entries.
    pub fn awaits(
        &self,
        (stepper, times): (&SteppingProcess<'_>, &RequestTimes<'_>),
        pieces: &mut impl Iterator<Item = Piece>,
    ) -> Vec<Entry> {
        let mut sums = BTreeMap::<_, f64>::new();
        for one in (times.awaits.iter()).filter(|one| self.threads.contains(&one.thread)) {
            if let Some(bucket) = bucket_of(stepper, one.request_start_ns) {
                *sums.entry((bucket, one.site)).or_default() += one.ns;
            }
        }
        let entry = |(((bucket, site), ns), piece)| Entry {
            piece,
            bucket,
            site,
            cause: Cause::Await,
            ns,
            ..Entry::default()
        };
        sums.into_iter().zip(pieces).map(entry).collect()
    }
}

fn bucket_of(stepper: &SteppingProcess<'_>, request_start_ns: u64) -> Option<usize> {
    // Its own step may start just after it.
    let period = stepper.period_at(request_start_ns.saturating_add(SAME_CALL_NS))?;
    Some(period.bucket)
}

/// None if it has no requests, or has steps of its own. `requests` are in order.
fn by_request(stepper: &SteppingProcess<'_>, requests: &[&Request]) -> Option<ByRequest> {
    let is_arrival = |start_ns: u64| {
        let next = requests.get(
            requests.partition_point(|one| one.start_ns.saturating_add(SAME_CALL_NS) < start_ns),
        );
        next.is_some_and(|one| one.start_ns <= start_ns.saturating_add(SAME_CALL_NS))
    };
    let arrivals = stepper
        .periods
        .iter()
        .filter(|one| is_arrival(one.start_ns))
        .count();
    let mut by_bucket = vec![0; stepper.buckets.len()];
    for request in requests {
        if let Some(bucket) = bucket_of(stepper, request.start_ns) {
            by_bucket[bucket] += 1;
        }
    }
    let count = by_bucket.iter().sum();
    let has_own_steps = stepper.has_steps && 2 * arrivals <= stepper.periods.len();
    (count > 0 && !has_own_steps).then_some(ByRequest {
        count,
        by_bucket,
        entries: None,
    })
}

fn lanes(mut shifts: Vec<Shift>) -> Vec<Vec<Shift>> {
    shifts.retain(|(_, (start_ns, end_ns))| start_ns < end_ns);
    shifts.sort_unstable_by_key(|&(_, times)| times);
    let (mut lanes, mut free) = (Vec::<Vec<Shift>>::new(), BinaryHeap::new());
    for shift @ (_, (start_ns, end_ns)) in shifts {
        let lane = match free.peek() {
            Some(&Reverse((since_ns, lane))) if since_ns <= start_ns => {
                free.pop();
                lane
            }
            _ => lanes.len(),
        };
        lanes.resize(lanes.len().max(lane + 1), Vec::new());
        lanes[lane].push(shift);
        free.push(Reverse((end_ns, lane)));
    }
    lanes
}
