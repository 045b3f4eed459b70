//! Follows one thread's samples and waits, to know for how long it has not got on.

use std::sync::Arc;

use profd_capture::Counter;
use profd_capture::model::WaitState;

use crate::MILLISECOND;
use crate::collectors::{Span, Tick};
use crate::stacks::RawStack;

const BUCKET_NS: u64 = 500 * MILLISECOND;
/// A thread that uses less than this part of a CPU only wakes to look around.
const LEAST_BUSY: u64 = 20;
/// A thread that has slept, or gone without sleep, for this long is taken to be in that state.
const SETTLED_NS: u64 = 200 * MILLISECOND;
const LONG_CALL_NS: u64 = 500 * MILLISECOND;

/// Time that is added up over the latest two buckets.
#[derive(Default)]
struct Lately {
    bucket: u64,
    /// In that bucket, and in the one before.
    sums_ns: [u64; 2],
}

impl Lately {
    fn add(&mut self, time_ns: u64, ns: u64) {
        let [latest_ns, earlier_ns] = self.at(time_ns);
        (self.bucket, self.sums_ns) = (time_ns / BUCKET_NS, [latest_ns + ns, earlier_ns]);
    }

    fn at(&self, time_ns: u64) -> [u64; 2] {
        match (time_ns / BUCKET_NS).saturating_sub(self.bucket) {
            0 => self.sums_ns,
            1 => [0, self.sums_ns[0]],
            _ => [0, 0],
        }
    }

    fn total_ns(&self, now_ns: u64) -> u64 {
        self.at(now_ns).iter().sum()
    }
}

pub(super) struct Activity {
    /// The latest.
    stack: Arc<RawStack>,
    is_sample: bool,
    /// When a sample last had its stack.
    pub sampled_ns: u64,
    /// When it was first seen.
    first_ns: u64,
    /// For each of its Python frames, since when every stack has had that call.
    called_ns: Vec<u64>,
    steady_since_ns: u64,
    driver_call: Option<u64>,
    /// The start of its latest sleep, and how far that is known to reach.
    sleep: (u64, u64),
    is_asleep: bool,
    gil_since_ns: Option<u64>,
    /// Its waits since then.
    gil_waits: Lately,
    /// When it last ran in a native library.
    native_ns: u64,
    cpu: Lately,
}

/// What is known of a thread at the moment of a dump.
pub(super) struct Seen {
    pub stack: Arc<RawStack>,
    /// The stack is a sample's, and not a wait's.
    pub is_sample: bool,
    pub is_running: bool,
    pub asleep_ns: u64,
    /// It has slept ever since it was first seen, and so perhaps for much longer.
    pub has_not_woken: bool,
    pub steady_ns: u64,
    pub gil_wait_ns: u64,
    /// The innermost of its Python frames that has been there for long, counting from the leaf.
    pub lasting_frame: Option<usize>,
    pub is_pure_python: bool,
}

impl Activity {
    pub fn new(stack: &Arc<RawStack>, time_ns: u64) -> Self {
        Self {
            stack: Arc::clone(stack),
            is_sample: false,
            sampled_ns: 0,
            first_ns: time_ns,
            called_ns: vec![time_ns; stack.python_calls.len()],
            steady_since_ns: time_ns,
            driver_call: stack.driver_call,
            sleep: (time_ns, time_ns),
            is_asleep: false,
            gil_since_ns: None,
            gil_waits: Lately::default(),
            native_ns: 0,
            cpu: Lately::default(),
        }
    }

    pub fn ran(&mut self, tick: &Tick) {
        self.is_asleep = false;
        self.cpu.add(tick.time_ns, tick.weight_ns);
    }

    pub fn sample(&mut self, tick: &Tick, stack: &Arc<RawStack>) {
        self.ran(tick);
        self.sampled_ns = tick.time_ns;
        // The interpreter was linking a frame, so this stack says nothing of where the thread is.
        if stack.cause == Some(Counter::StacksTruncatedPythonChain) {
            return;
        }
        if !stack.is_pure_python {
            self.native_ns = tick.time_ns;
        }
        self.is_sample = true;
        self.move_to(stack, tick.time_ns);
    }

    pub fn wait(&mut self, span: &Span) {
        let sleeps = matches!(span.state, WaitState::Blocked | WaitState::Gil);
        // A thread that is preempted often has the stacks of earlier switches, and samples know better.
        if sleeps || !span.is_estimate && !self.is_sample {
            self.is_sample = false;
            self.move_to(&span.stack, span.start_ns);
        }
        if sleeps {
            let goes_on = self.is_asleep && self.sleep.1 == span.start_ns;
            self.sleep = (
                if goes_on { self.sleep.0 } else { span.start_ns },
                span.end_ns,
            );
            let since_ns = self.gil_since_ns.unwrap_or(span.start_ns);
            self.gil_since_ns = (span.state == WaitState::Gil).then_some(since_ns);
        }
        self.is_asleep = sleeps;
        if self.gil_since_ns == Some(span.start_ns) {
            self.gil_waits = Lately::default();
        }
        if self.gil_since_ns.is_some() {
            (self.gil_waits).add(span.end_ns, span.end_ns.saturating_sub(span.start_ns));
        }
    }

    fn move_to(&mut self, stack: &Arc<RawStack>, time_ns: u64) {
        if Arc::ptr_eq(&self.stack, stack) {
            return;
        }
        let (mut kept, mut is_steady) = (0, true);
        for (old, new) in self.stack.python_calls.iter().zip(&stack.python_calls) {
            kept += usize::from(old.function == new.function);
            is_steady = old == new;
            if !is_steady {
                break;
            }
        }
        let depth = stack.python_calls.len();
        is_steady &= depth == self.called_ns.len();
        if !is_steady {
            (self.gil_since_ns, self.driver_call) = (None, None);
        }
        // Under one line of Python, a library may leave the driver to sleep between two calls.
        is_steady &= match (self.driver_call, stack.driver_call) {
            (Some(old), Some(new)) => old == new,
            _ => depth > 0,
        };
        if !is_steady {
            self.steady_since_ns = time_ns;
        }
        self.driver_call = stack.driver_call.or(self.driver_call.filter(|_| is_steady));
        self.called_ns.truncate(kept);
        self.called_ns.resize(depth, time_ns);
        self.stack = Arc::clone(stack);
    }

    pub fn seen(&self, now_ns: u64) -> Seen {
        let since = |time_ns: u64| now_ns.saturating_sub(time_ns);
        let is_asleep = self.is_asleep && self.sleep.1 >= now_ns;
        let asleep_ns = if is_asleep { since(self.sleep.0) } else { 0 };
        let lately_ns = BUCKET_NS + now_ns % BUCKET_NS;
        // On a busy machine, a thread that never sleeps may yet get little CPU time. But one that has
        // woken and not run since may be only about to look around.
        let has_run = self.sampled_ns > self.sleep.1 || self.sleep.0 == self.sleep.1;
        let is_busy = self.cpu.total_ns(now_ns) * LEAST_BUSY > lately_ns
            || has_run && since(self.sleep.1) >= SETTLED_NS && self.gil_since_ns.is_none();
        // One that wants the GIL wakes every 5 ms. Ticks can keep pace with that, but its waits are exact.
        let only_wants_gil = self.gil_since_ns.map(since).is_some_and(|wanted_ns| {
            let span_ns = wanted_ns.min(lately_ns);
            let ran_ns = span_ns.saturating_sub(self.gil_waits.total_ns(now_ns));
            span_ns >= SETTLED_NS && ran_ns * LEAST_BUSY < span_ns
        });
        let is_running = is_busy && asleep_ns < SETTLED_NS && !only_wants_gil;
        let mut calls = self.called_ns.iter().rev();
        Seen {
            stack: Arc::clone(&self.stack),
            is_sample: self.is_sample,
            is_running,
            asleep_ns,
            has_not_woken: is_asleep && self.sleep.0 == self.first_ns,
            steady_ns: since(self.steady_since_ns),
            gil_wait_ns: self.gil_since_ns.filter(|_| !is_running).map_or(0, since),
            lasting_frame: calls.position(|&called_ns| since(called_ns) >= LONG_CALL_NS),
            is_pure_python: since(self.native_ns) >= LONG_CALL_NS,
        }
    }
}

#[cfg(test)]
mod tests {
    use profd_ebpf::Identity;

    use super::*;
    use crate::SECOND;

    /// A thread runs for the start of every 5 ms and then wants the GIL. Every tick finds it. It runs for
    /// one length during a minute, for the other during a second, and then without a wait for `then_ns`.
    fn is_running(runs_ns: [u64; 2], then_ns: u64) -> bool {
        const PERIOD_NS: u64 = 5 * MILLISECOND;
        let stack = RawStack::not_sampled();
        let identity = Identity {
            inner_tid: 1,
            name: String::new(),
        };
        let mut thread = Activity::new(&stack, 0);
        for time_ns in (0..61 * SECOND).step_by(PERIOD_NS as usize) {
            let tick = Tick {
                tid: 1,
                identity: &identity,
                time_ns,
                weight_ns: PERIOD_NS,
                cpu: 0,
                autograd: Default::default(),
            };
            thread.sample(&tick, &stack);
            thread.wait(&Span {
                tid: 1,
                identity: identity.clone(),
                start_ns: time_ns + runs_ns[usize::from(time_ns >= 60 * SECOND)],
                end_ns: time_ns + PERIOD_NS,
                state: WaitState::Gil,
                stack: Arc::clone(&stack),
                is_estimate: false,
                waker: None,
            });
        }
        thread.seen(61 * SECOND + then_ns).is_running
    }

    #[test]
    fn ticks_that_keep_pace_with_a_wait_for_the_gil_do_not_make_it_work() {
        let (look, share) = (50_000, 2 * MILLISECOND);
        for before in [look, share] {
            assert!(!is_running([before, look], 0));
            assert!(is_running([before, share], 0));
            assert!(is_running([before, look], 50 * MILLISECOND));
        }
    }
}
