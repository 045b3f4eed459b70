//! Turns a process's context switches and wake-ups into spans of waiting.

use std::sync::Arc;

use profd_capture::model::WaitState;
use profd_ebpf::{Identity, SwitchOut, Waker};
use rustc_hash::FxHashMap;

use crate::stacks::RawStack;

/// A wait this long gets its own stack, even if its thread switches too often to send one each time.
const LONG_WAIT_NS: u64 = 20_000_000;
const SITES_PER_THREAD: usize = 256;

#[derive(Clone)]
pub(crate) struct Span {
    pub tid: u32,
    pub identity: Identity,
    pub start_ns: u64,
    pub end_ns: u64,
    pub state: WaitState,
    pub stack: Arc<RawStack>,
    /// The stack is not this wait's own, but the last one sent from the same place.
    pub is_estimate: bool,
    pub waker: Option<Waker>,
}

#[derive(Default)]
struct Thread {
    open: Option<Span>,
    wants_snapshot: bool,
    /// Those of sleeps, and those of preemptions, which come anywhere and would crowd the others out.
    stacks_by_site: [FxHashMap<u64, Arc<RawStack>>; 2],
}

/// The waits that one process's threads are in. All sessions share it.
#[derive(Default)]
pub(crate) struct OffCpu {
    threads: FxHashMap<u32, Thread>,
    /// When watching began, until the threads already asleep then have been listed.
    unlisted_since_ns: Option<u64>,
    watched_since_ns: u64,
}

fn runnable(throttled: bool) -> WaitState {
    if throttled {
        WaitState::Throttled
    } else {
        WaitState::Runnable
    }
}

fn is_asleep(span: &Span) -> bool {
    matches!(span.state, WaitState::Blocked | WaitState::Gil)
}

impl OffCpu {
    pub fn watched_from(time_ns: u64) -> Self {
        Self {
            threads: FxHashMap::default(),
            unlisted_since_ns: Some(time_ns),
            watched_since_ns: time_ns,
        }
    }

    pub fn switch_out(
        &mut self,
        tid: u32,
        time_ns: u64,
        switch: SwitchOut,
        own: Option<Arc<RawStack>>,
    ) {
        let thread = self.threads.entry(tid).or_default();
        let is_estimate = own.is_none();
        let known = &mut thread.stacks_by_site[usize::from(switch.runnable)];
        let stack = match own {
            Some(stack) => {
                if known.len() >= SITES_PER_THREAD {
                    known.clear();
                }
                known.insert(switch.site, Arc::clone(&stack));
                stack
            }
            None => (thread.stacks_by_site.iter())
                .find_map(|known| known.get(&switch.site).cloned())
                .unwrap_or_else(RawStack::not_sampled),
        };
        thread.wants_snapshot = is_estimate && !switch.runnable;
        thread.open = Some(Span {
            tid,
            identity: switch.identity,
            start_ns: time_ns,
            end_ns: time_ns,
            state: match (switch.runnable, stack.wants_gil) {
                (true, _) => runnable(switch.throttled),
                (false, true) => WaitState::Gil,
                (false, false) => WaitState::Blocked,
            },
            stack,
            is_estimate,
            waker: None,
        });
    }

    /// Gives a stack to a thread that fell asleep before watching began, or without one.
    pub fn found_asleep(&mut self, tid: u32, switch: SwitchOut, stack: RawStack) {
        let start_ns = match self.threads.get(&tid) {
            None => self.watched_since_ns,
            Some(Thread {
                open: Some(span), ..
            }) if span.is_estimate && is_asleep(span) => span.start_ns,
            Some(_) => return,
        };
        self.switch_out(tid, start_ns, switch, Some(Arc::new(stack)));
    }

    /// Ends a sleep. The wait for a CPU that follows has the same stack.
    pub fn wake(
        &mut self,
        tid: u32,
        time_ns: u64,
        waker: Option<Waker>,
        throttled: bool,
    ) -> Option<Span> {
        let thread = self.threads.entry(tid).or_default();
        let open = thread.open.as_mut().filter(|span| is_asleep(span))?;
        thread.wants_snapshot = false;
        let sleep = Span {
            waker,
            ..cut(open, time_ns)
        };
        open.state = runnable(throttled);
        Some(sleep)
    }

    pub fn switch_in(&mut self, tid: u32, time_ns: u64) -> Option<Span> {
        let thread = self.threads.entry(tid).or_default();
        thread.wants_snapshot = false;
        let mut span = thread.open.take()?;
        span.end_ns = time_ns;
        Some(span)
    }

    /// The thread is on a CPU. Returns whether it had an open wait, which has then lost its end.
    pub fn seen_running(&mut self, tid: u32) -> bool {
        (self.threads.get_mut(&tid)).is_some_and(|thread| thread.open.take().is_some())
    }

    pub fn forget(&mut self, tid: u32) {
        self.threads.remove(&tid);
    }

    /// The open waits so far, which go on from `now_ns`. Those that began after `began_by_ns`
    /// are left whole.
    pub fn cut_open(&mut self, now_ns: u64, began_by_ns: u64) -> Vec<Span> {
        let open = self
            .threads
            .values_mut()
            .filter_map(|thread| thread.open.as_mut());
        open.filter(|span| span.start_ns <= began_by_ns)
            .map(|span| cut(span, now_ns))
            .collect()
    }

    /// Which threads to read from outside, if they are asleep. Each is asked for once.
    pub fn take_wanted_snapshots(&mut self, now_ns: u64) -> Option<Wanted> {
        if self.unlisted_since_ns.take().is_some() {
            return Some(Wanted::All);
        }
        let is_long = |span: &Span| span.start_ns + LONG_WAIT_NS < now_ns;
        let tids: Vec<u32> = (self.threads.iter_mut())
            .filter(|(_, thread)| thread.open.as_ref().is_some_and(is_long))
            .filter_map(|(tid, thread)| std::mem::take(&mut thread.wants_snapshot).then_some(*tid))
            .collect();
        (!tids.is_empty()).then_some(Wanted::These(tids))
    }
}

pub(crate) enum Wanted {
    All,
    These(Vec<u32>),
}

impl Wanted {
    pub fn includes(&self, tid: u32) -> bool {
        match self {
            Self::All => true,
            Self::These(tids) => tids.contains(&tid),
        }
    }
}

/// Returns the part of `open` before `time_ns`, and leaves the rest.
fn cut(open: &mut Span, time_ns: u64) -> Span {
    let before = Span {
        end_ns: time_ns,
        ..open.clone()
    };
    open.start_ns = open.start_ns.max(time_ns);
    before
}
