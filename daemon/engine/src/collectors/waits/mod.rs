//! Off-CPU time: each wait, cut at step boundaries, with the thread that ended it.

mod off_cpu;

use std::sync::Arc;

use profd_capture::Counter;
use profd_capture::model::{Event, Stack, Wait};
use profd_ebpf::Waker;
use rustc_hash::FxHashMap;

pub(crate) use self::off_cpu::{OffCpu, Span};
use super::Context;
use crate::members::Member;
use crate::processes::{ProcessKey, Procfs};
use crate::stacks::RawStack;

const MOST_WAKERS: usize = 1024;

pub(crate) struct Waits {
    /// Processes outside the session whose threads woke one of its own, by pid. None for an ordinary
    /// caller, who may not see other users' processes.
    wakers: Option<FxHashMap<u32, Member>>,
    /// The stack of the longest wait, to say where a target was if it never ran.
    pub longest: Option<Arc<RawStack>>,
    /// Whether that wait is a main thread's, which counts for more, and its length.
    longest_score: (bool, u64),
}

impl Waits {
    pub fn new(sees_all_processes: bool) -> Self {
        Self {
            wakers: sees_all_processes.then(FxHashMap::default),
            longest: None,
            longest_score: (false, 0),
        }
    }

    /// `waker_key` is the process of `span.waker`, if any session watches it.
    pub fn wait(
        &mut self,
        context: &mut Context,
        key: ProcessKey,
        span: &Span,
        waker_key: Option<ProcessKey>,
    ) {
        let (Some(steps), Some(member)) = (context.steps, context.members.recorded(key)) else {
            return;
        };
        let pieces = Vec::from_iter(steps.split(&member.lineage, span.start_ns..span.end_ns));
        let Some((last, _)) = pieces.last() else {
            return;
        };
        let (thread, procfs) = (
            member.thread(context.output, span.tid, &span.identity),
            member.procfs,
        );
        let score = (span.tid == member.pid(), span.end_ns - span.start_ns);
        if self.longest_score < score {
            (self.longest, self.longest_score) = (Some(Arc::clone(&span.stack)), score);
        }

        let woken = span.waker.as_ref().filter(|_| last.end == span.end_ns);
        let waker = woken.and_then(|waker| self.waker(context, procfs, waker, waker_key));
        let (state, outcome, end_ns) = (span.state, span.stack.outcome, span.end_ns);
        let autograd = span.stack.autograd;
        let build = move |piece: std::ops::Range<u64>, place| {
            Event::Wait(Wait {
                thread,
                start_ns: piece.start,
                end_ns: piece.end,
                state,
                stack: Stack::default(),
                outcome,
                waker: waker.filter(|_| piece.end == end_ns),
                autograd,
                place,
            })
        };
        let output = &mut *context.output;
        for (index, piece) in pieces.into_iter().enumerate() {
            match output.wait(piece, &span.stack, index == 0 && !span.is_estimate, build) {
                Ok(()) => output.count(Counter::WaitsStackEstimated, span.is_estimate.into()),
                Err(_) => output.count_backlogged(Counter::WaitsLost, 1),
            }
        }
    }

    /// The waking thread's id in the capture, if the capture may name it.
    fn waker(
        &mut self,
        context: &mut Context,
        procfs: Procfs,
        waker: &Waker,
        key: Option<ProcessKey>,
    ) -> Option<u32> {
        let member = match key.and_then(|key| context.members.by_key.get_mut(&key)) {
            Some(member) => member,
            None => {
                let has_room = |known: &&mut FxHashMap<_, _>| {
                    known.len() < MOST_WAKERS || known.contains_key(&waker.pid)
                };
                let entry = self.wakers.as_mut().filter(has_room)?.entry(waker.pid);
                entry.or_insert_with(|| Member::waker(context.output.new_id(), procfs, waker))
            }
        };
        Some(member.named_thread(context.output, waker.tid, &waker.name))
    }
}
