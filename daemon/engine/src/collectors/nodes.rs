//! The lines that make the nodes of a slow backward pass.
//!
//! Samples show which line made a node only if its operator takes time. A slice takes a microsecond,
//! and its node can take milliseconds. So where the backward pass is slow, a hardware watchpoint on
//! the thread's counter reports each node for one whole pass.

use std::io;
use std::sync::{Arc, OnceLock, mpsc};
use std::thread::{self, JoinHandle};

use profd_capture::model::{Event, NodeMade, Stack};
use profd_ebpf::{Identity, Watchpoints};
use rustc_hash::FxHashMap;

use super::{Context, Tick};
use crate::MILLISECOND;
use crate::output::Frames;
use crate::processes::ProcessKey;
use crate::stacks::RawStack;

/// An ordinary backward pass takes about twice as long as its forward pass.
const SLOW_RATIO: f64 = 2.5;
const LEAST_BACKWARD_NS: u64 = 20 * MILLISECOND;
/// A hit costs the thread some microseconds, which must be a small part of its time for a node.
const LEAST_NS_FOR_A_NODE: u64 = 50_000;
/// The pass during which the watch begins may be missed in part.
const PASSES: u32 = 2;
const MOST_HITS: u32 = 8192;
const MOST_WATCHES: usize = 64;

#[derive(Default)]
struct Thread {
    first_next: Option<u64>,
    /// The node that it was last seen to run, and its counter then.
    last_backward: Option<(u64, u64)>,
    forward_ns: u64,
    backward_ns: u64,
    was_watched: bool,
    watch: Option<Watch>,
}

/// Dropping it removes the watchpoint.
struct Watch {
    _keep: mpsc::Sender<()>,
    passes: u32,
    hits: u32,
}

pub(crate) struct Nodes {
    /// None if the session is to watch no thread.
    watchpoints: Option<Watchpoints>,
    threads: FxHashMap<(ProcessKey, u32), Thread>,
    /// Opening and closing a watchpoint can be slow, so each has a thread that holds it.
    holders: Vec<JoinHandle<()>>,
    /// The first error that kept a living thread from being watched.
    refusal: Arc<OnceLock<io::Error>>,
}

impl Nodes {
    pub fn new(watchpoints: Option<Watchpoints>) -> Self {
        Self {
            watchpoints,
            threads: FxHashMap::default(),
            holders: Vec::new(),
            refusal: Arc::default(),
        }
    }

    pub fn sample(&mut self, context: &mut Context, key: ProcessKey, tick: &Tick) {
        let (state, tid) = (tick.autograd, tick.tid);
        let Some(watchpoints) = self.watchpoints.as_ref().filter(|_| state.next > 0) else {
            return;
        };
        let thread = self.threads.entry((key, tid)).or_default();
        let made = state
            .next
            .saturating_sub(*thread.first_next.get_or_insert(state.next));
        let Some(node) = state.node else {
            if thread
                .last_backward
                .is_none_or(|(_, next)| state.next > next)
            {
                thread.forward_ns += tick.weight_ns;
            }
            return;
        };
        thread.backward_ns += tick.weight_ns;
        // A new pass runs nodes that did not exist during the last one.
        let before = thread.last_backward.replace((node, state.next));
        let is_new_pass = before.is_some_and(|(_, next)| node >= next);
        thread.watch.take_if(|watch| {
            // Opening the watchpoint can take several steps.
            watch.passes += u32::from(is_new_pass && watch.hits > 0);
            watch.passes >= PASSES
        });
        let is_slow = thread.backward_ns >= LEAST_BACKWARD_NS
            && thread.backward_ns as f64 >= SLOW_RATIO * thread.forward_ns as f64
            && (thread.backward_ns + thread.forward_ns) / made.max(1) >= LEAST_NS_FOR_A_NODE;
        if is_slow
            && made > 0
            && !thread.was_watched
            && self.holders.len() < MOST_WATCHES
            && context.window_start().is_some()
            && context.assign(key, tick.time_ns).is_some()
        {
            let (watchpoints, (keep, kept)) = (watchpoints.clone(), mpsc::channel());
            let refusal = Arc::clone(&self.refusal);
            let hold = move || match watchpoints.open_for_nodes(tid, state.counter) {
                Ok(_watchpoint) => _ = kept.recv(),
                Err(error) if error.raw_os_error() == Some(libc::ESRCH) => {}
                Err(error) => _ = refusal.set(error),
            };
            (self.holders).extend(thread::Builder::new().name("nodes".into()).spawn(hold));
            thread.was_watched = true;
            thread.watch = Some(Watch {
                _keep: keep,
                passes: 0,
                hits: 0,
            });
        }
    }

    pub fn made(
        &mut self,
        context: &mut Context,
        (key, tid, identity): (ProcessKey, u32, &Identity),
        (node, time_ns): (u64, u64),
        stack: impl FnOnce() -> RawStack,
    ) {
        let Some(thread) = self
            .threads
            .get_mut(&(key, tid))
            .filter(|one| one.was_watched)
        else {
            return;
        };
        thread.watch.take_if(|watch| {
            watch.hits += 1;
            watch.hits >= MOST_HITS
        });
        let (Some(assignment), Some(member)) =
            (context.assign(key, time_ns), context.members.recorded(key))
        else {
            return;
        };
        let thread = member.thread(context.output, tid, identity);
        let build = move |place| {
            Event::NodeMade(NodeMade {
                thread,
                time_ns,
                node,
                stack: Stack::default(),
                place,
            })
        };
        // A node that is dropped here is left to the samples.
        let _ = context
            .output
            .event(assignment, Frames::Python(Arc::new(stack())), build);
    }

    pub fn tick(&mut self, context: &mut Context) {
        if let Some(error) = self.refusal.get() {
            context.output.note("nodes_unwatched", || {
                format!(
                    "the backward pass is slow, but the kernel refused the hardware watchpoint that \
                     finds the lines of its nodes ({error}), so some have no line; end any debugger \
                     or other recording of the job, or raise --frequency"
                )
            });
        }
        // Outside a window no samples come, and so nothing else would end a watch.
        if context.window_start().is_none() {
            self.threads
                .values_mut()
                .for_each(|thread| thread.watch = None);
        }
    }

    pub fn ended(&mut self, key: ProcessKey, tid: Option<u32>) {
        (self.threads).retain(|&(of, own), _| of != key || tid.is_some_and(|tid| tid != own));
    }
}

impl Drop for Nodes {
    fn drop(&mut self) {
        self.threads.clear();
        self.holders.drain(..).for_each(|holder| _ = holder.join());
    }
}
