//! CPU samples.

use std::sync::Arc;

use profd_capture::Counter;
use profd_capture::model::{Event, Sample, Stack};
use profd_ebpf::Identity;
use rustc_hash::FxHashMap;

use super::Context;
use crate::output::{Frames, Output};
use crate::processes::ProcessKey;
use crate::stacks::RawStack;

/// A timer found a thread on a CPU.
pub(crate) struct Tick<'a> {
    pub tid: u32,
    pub identity: &'a Identity,
    pub time_ns: u64,
    pub weight_ns: u64,
    pub cpu: u32,
    pub autograd: profd_ebpf::Autograd,
}

#[derive(Default)]
pub(crate) struct Cpu {
    /// By process and thread: the CPU time seen since its last kept sample. The timers may run faster
    /// than this session asks, for the sake of another.
    unsampled_ns: FxHashMap<ProcessKey, FxHashMap<u32, u64>>,
    /// When the timers were last started for this session.
    pub sampled_since_ns: u64,
}

impl Cpu {
    /// `unwind` is called only if the sample may be kept.
    pub fn sample(
        &mut self,
        context: &mut Context,
        key: ProcessKey,
        tick: &Tick,
        unwind: impl FnOnce() -> Arc<RawStack>,
    ) {
        let Tick { time_ns, cpu, .. } = *tick;
        let (Some(assignment), Some(member)) =
            (context.assign(key, time_ns), context.members.recorded(key))
        else {
            return;
        };
        let output = &mut *context.output;
        member.watch_affinity(time_ns, output);
        let thread = member.thread(output, tick.tid, tick.identity);

        // A random start is fair to short threads.
        let period_ns = context.plan.period_ns();
        let threads = self.unsampled_ns.entry(key).or_default();
        let unsampled_ns = threads.entry(tick.tid).or_insert(time_ns % period_ns);
        *unsampled_ns += tick.weight_ns;
        let periods = *unsampled_ns / period_ns;
        *unsampled_ns %= period_ns;
        if periods == 0 {
            return;
        }

        let stack = unwind();
        let (outcome, autograd) = (stack.outcome, stack.autograd);
        let build = move |place| {
            Event::Sample(Sample {
                thread,
                time_ns,
                weight_ns: periods * period_ns,
                cpu,
                stack: Stack::default(),
                outcome,
                autograd,
                place,
            })
        };
        if output
            .event(assignment, Frames::Unwound(stack), build)
            .is_err()
        {
            output.count(Counter::SamplesLost, 1);
            output.count_backlogged(Counter::SamplesLostToBacklog, 1);
        } else if periods > 1 {
            output.count(Counter::SamplesThinned, periods - 1);
            output.note("rate_lowered", || {
                "the engine could not keep up, so it sampled less often for a while. Those \
                     samples weigh more, so times stay right but are less precise"
                    .into()
            });
        }
    }

    /// Tells the user if the timers were not running for all of a window that began at `start_ns`.
    pub fn window_ended(&self, output: &mut Output, start_ns: u64, is_sampling: bool) {
        if !is_sampling || self.sampled_since_ns > start_ns {
            output.note("cpu_started_late", || {
                "sampling could not start before the active phase did, so the beginning of that \
                 is missing; give more --warmup"
                    .into()
            });
        }
    }

    pub fn thread_ended(&mut self, key: ProcessKey, tid: u32) {
        if let Some(threads) = self.unsampled_ns.get_mut(&key) {
            threads.remove(&tid);
        }
    }

    pub fn program_ended(&mut self, key: ProcessKey) {
        self.unsampled_ns.remove(&key);
    }
}
