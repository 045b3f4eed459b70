//! Empties the rings of stacks, on as many threads as their load calls for.
//!
//! A stack needs the mappings of its own moment. Most processes change none in a slice of time, so
//! their stacks are unwound here, straight from the ring and in any order. The rest keep their copy of
//! the stack until the engine's thread comes to them in order of time.

use std::os::fd::{AsFd, BorrowedFd};
use std::sync::{Arc, Mutex};

use profd_ebpf::{Event, EventKind, StackRings, SwitchOut};
use profd_unwind::StackCopy;
use rustc_hash::FxHashSet;

use super::helpers::Helpers;
use crate::processes::{Codes, ProcessTable};
use crate::stacks::{self, RawStack, Unwinder};
use crate::{MILLISECOND, SECOND, lock};

/// How long the other rings' events wait for a ring that is held up.
const LONGEST_WAIT_NS: u64 = SECOND / 4;
/// In a shorter slice, a ring would have too few stacks to be worth waking a thread for.
const SHORTEST_SLICE_NS: u64 = 8 * MILLISECOND;
const MOST_SLICES: u64 = 8;

/// An event, and its stack if that has been unwound.
pub(super) type Arrived = (Event, Option<Arc<RawStack>>);

pub(super) struct Readers {
    rings: Option<StackRings>,
    /// The engine's thread's own.
    pub unwinder: Unwinder,
    /// One for each further thread that may read.
    helpers: Vec<Unwinder>,
    pool: Option<Helpers>,
    /// How many rings were filling up as this turn began.
    filling: usize,
    /// Events that may come after some in a ring that is held up.
    early: Vec<Arrived>,
}

impl Readers {
    pub fn new(rings: Option<StackRings>) -> Self {
        let cpus = std::thread::available_parallelism().map_or(1, usize::from);
        let threads = rings.as_ref().map_or(1, |all| all.rings.len().min(cpus));
        Self {
            rings,
            // Without them, the engine's thread reads all the rings.
            pool: Helpers::start(threads - 1),
            filling: 0,
            early: Vec::new(),
            unwinder: Unwinder::default(),
            helpers: Vec::from_iter((1..threads).map(|_| Unwinder::default())),
        }
    }

    /// Becomes readable when a ring is filling up.
    pub fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        self.rings.as_ref().map(AsFd::as_fd)
    }

    /// The ends of the slices in which to read this turn's events. A large backlog is read in several, so
    /// that the writers encode one while the next is unwound, and fewer stacks are in memory at once.
    pub fn begin_turn(&mut self, now_ns: u64) -> impl Iterator<Item = u64> + use<> {
        self.filling = self.rings.as_ref().map_or(0, StackRings::take_filling);
        let behind = self.rings.as_mut().filter(|_| self.filling > 1);
        slice_ends(
            behind.and_then(StackRings::oldest_ns).unwrap_or(now_ns),
            now_ns,
        )
    }

    /// Whether several threads read the rings in this turn.
    pub fn is_helped(&self) -> bool {
        self.pool.is_some() && self.filling > 1
    }

    /// Merges the rings' events up to `now_ns` with the source's `others`, in order of time.
    pub fn merge(
        &mut self,
        processes: &ProcessTable,
        others: Vec<Event>,
        now_ns: u64,
    ) -> Vec<Arrived> {
        let (events, read_ns) = self.read(&Steady::among(processes, &others), now_ns);
        let until_ns = read_ns.max(now_ns.saturating_sub(LONGEST_WAIT_NS));
        in_order(&mut self.early, events, others, until_ns)
    }

    /// Also returns the time up to which every ring has been read.
    fn read(&mut self, steady: &Steady, now_ns: u64) -> (Vec<Arrived>, u64) {
        let Some(all) = &mut self.rings else {
            return (Vec::new(), now_ns);
        };
        // If these are too few, more rings will be filling up by the next turn.
        let helpers = self.helpers.iter_mut().take(self.filling.saturating_sub(1));
        let unread = Mutex::new(all.rings.iter_mut());
        let result = Mutex::new((Vec::new(), now_ns));
        let read = |unwinder: &mut Unwinder| {
            let (mut events, mut read_ns) = (Vec::new(), now_ns);
            for ring in std::iter::from_fn(|| lock(&unread).next()) {
                read_ns = read_ns.min(ring.read(now_ns, |mut event| {
                    let (unwound, copy) = steady.unwind(unwinder, &mut event).unzip();
                    events.push((event, unwound));
                    copy
                }));
            }
            let (all, all_read_ns) = &mut *lock(&result);
            if all.len() < events.len() {
                std::mem::swap(all, &mut events);
            }
            all.append(&mut events);
            *all_read_ns = read_ns.min(*all_read_ns);
        };
        match self.pool.as_ref().filter(|_| self.filling > 1) {
            Some(pool) => pool.scope(|scope| {
                helpers.for_each(|unwinder| scope.spawn(|_| read(unwinder)));
                read(&mut self.unwinder);
            }),
            None => read(&mut self.unwinder),
        }
        std::mem::take(&mut *lock(&result))
    }
}

fn slice_ends(oldest_ns: u64, now_ns: u64) -> impl Iterator<Item = u64> {
    let span_ns = now_ns.saturating_sub(oldest_ns);
    let count = (span_ns / SHORTEST_SLICE_NS).clamp(1, MOST_SLICES);
    (0..count)
        .rev()
        .map(move |later| now_ns - later * (span_ns / count))
}

/// The rings have been read up to `until_ns`. What has to wait for the rest of them stays in `early`.
fn in_order(
    early: &mut Vec<Arrived>,
    mut events: Vec<Arrived>,
    mut others: Vec<Event>,
    until_ns: u64,
) -> Vec<Arrived> {
    // A process's last events would be dropped if they came after its end.
    let ends_process = |event: &Event| {
        matches!(
            event.kind,
            EventKind::Exit {
                last_thread: true,
                ..
            }
        )
    };
    let ends = others.extract_if(.., |event| ends_process(event));
    events.extend(ends.map(|event| (event, None)));
    keep_back(early, &mut events, until_ns);
    // Last, so that a reading of the counters comes before the marker that it was taken for.
    events.extend(others.into_iter().map(|event| (event, None)));
    // Another CPU can use a code object's id in a stack that began before the code was sent.
    events.sort_by_key(|(event, _)| match event.kind {
        EventKind::Code { .. } => (0, false),
        _ => (event.time_ns, ends_process(event)),
    });
    events
}

/// Leaves in `events` all that are due by `until_ns`, and in `early` the rest.
fn keep_back(early: &mut Vec<Arrived>, events: &mut Vec<Arrived>, until_ns: u64) {
    events.splice(..0, std::mem::take(early));
    early.extend(events.extract_if(.., |(event, _)| {
        event.time_ns > until_ns && !matches!(event.kind, EventKind::Code { .. })
    }));
}

/// The processes that the table shows as they are throughout a slice.
struct Steady<'a> {
    processes: &'a ProcessTable,
    changing: FxHashSet<u32>,
    no_codes: Codes,
}

impl<'a> Steady<'a> {
    fn among(processes: &'a ProcessTable, events: &[Event]) -> Self {
        let changing = events.iter().filter_map(|event| match event.kind {
            EventKind::Map(_) | EventKind::ExecBegins { .. } | EventKind::Exec(_) => {
                Some(event.pid)
            }
            // Its pid may have been another's.
            EventKind::Fork { child, .. } => Some(child),
            _ => None,
        });
        Self {
            processes,
            changing: changing.collect(),
            no_codes: Codes::default(),
        }
    }

    /// Unwinds a stack that a session will want, if that can be done now, and takes its copy out.
    fn unwind(
        &self,
        unwinder: &mut Unwinder,
        event: &mut Event,
    ) -> Option<(Arc<RawStack>, StackCopy)> {
        let (stack, weight_ns) = match &mut event.kind {
            EventKind::Tick {
                stack, weight_ns, ..
            } => (stack, Some(*weight_ns)),
            EventKind::SwitchOut(SwitchOut {
                stack: Some(stack), ..
            }) => (stack, None),
            _ => return None,
        };
        let process = self.processes.by_pid.get(&event.pid)?;
        let codes = (self.processes.codes.get(&event.pid)).unwrap_or(&self.no_codes);
        // While the timers run faster for another process, most of this one's ticks are passed over.
        let is_thinned = |weight_ns| {
            process
                .period_ns
                .is_none_or(|wanted| wanted >= 2 * weight_ns)
        };
        if self.changing.contains(&event.pid)
            || weight_ns.is_some_and(is_thinned)
            || !codes.has_all_of(&stack.python)
        {
            return None;
        }
        let unwound = stacks::unwind(unwinder, (process, codes), event.tid, stack);
        let whole = std::mem::take(&mut **stack);
        stack.autograd = whole.autograd;
        Some((Arc::new(unwound), whole.copy))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_long_backlog_is_sliced_and_the_last_slice_ends_now() {
        let ends_ms = |oldest_ms: u64| {
            let ends = slice_ends(oldest_ms * MILLISECOND, 1000 * MILLISECOND);
            Vec::from_iter(ends.map(|end_ns| end_ns / MILLISECOND))
        };
        assert_eq!([1001, 1000, 985].map(ends_ms), [[1000]; 3]);
        assert_eq!(ends_ms(970), [980, 990, 1000]);
        assert_eq!(ends_ms(200), [300, 400, 500, 600, 700, 800, 900, 1000]);
    }

    #[test]
    fn a_process_ends_only_after_its_events_in_a_ring_that_was_held_up() {
        let event = |time_ns, kind| Event {
            time_ns,
            pid: 1,
            tid: 1,
            kind,
        };
        let exit = || EventKind::Exit {
            last_thread: true,
            status: None,
            oom_kill: None,
        };
        let mut early = Vec::new();
        let mut turn = |in_ring: &[u64], others, until_ns| {
            let in_ring = in_ring
                .iter()
                .map(|&time_ns| (event(time_ns, EventKind::SwitchIn), None));
            let all = in_order(&mut early, in_ring.collect(), others, until_ns);
            let is_exit = |event: &Event| matches!(event.kind, EventKind::Exit { .. });
            Vec::from_iter(all.iter().map(|(event, _)| (event.time_ns, is_exit(event))))
        };
        let others = vec![event(4, EventKind::HoldEnds), event(9, exit())];
        assert_eq!(turn(&[1], others, 1), [(1, false), (4, false)]);
        assert_eq!(
            turn(&[5, 9], Vec::new(), 20),
            [(5, false), (9, false), (9, true)]
        );
        assert_eq!(
            turn(&[21], vec![event(22, exit())], 30),
            [(21, false), (22, true)]
        );
    }

    #[test]
    fn events_wait_for_a_ring_that_is_held_up_and_none_is_dropped() {
        let mut early = Vec::new();
        let mut turn = |times: &[u64], until_ns| {
            let event = |&time_ns| Event {
                time_ns,
                pid: 1,
                tid: 1,
                kind: EventKind::HoldEnds,
            };
            let mut events = Vec::from_iter(times.iter().map(|time| (event(time), None)));
            keep_back(&mut early, &mut events, until_ns);
            Vec::from_iter(events.iter().map(|(event, _)| event.time_ns))
        };
        assert_eq!(turn(&[1, 5, 2, 7], 2), [1, 2]);
        assert_eq!(turn(&[9], 2), [0; 0]);
        assert_eq!(turn(&[3, 11], 20), [5, 7, 9, 3, 11]);
        assert_eq!(turn(&[], 30), [0; 0]);
    }
}
