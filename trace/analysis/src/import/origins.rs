//! Finds the forward code of the backward pass's GPU work, by autograd's sequence numbers.
//!
//! An operator bears the number that its thread's next node will get, whether it makes one or not.
//! So a node was made by the last operator that bears its number.

use profd_capture::model::{CallKind, Event, Stack};
use profd_frameworks::known::pytorch;
use profd_frameworks::origins::splice_backward;
use rustc_hash::FxHashMap;

use crate::nesting::Nesting;
use crate::recent::Recent;

const MAX_HELD_FRAMES: usize = 1 << 17;

#[derive(Default)]
pub struct Origins {
    /// Until the trace has shown some Python, there is no line to find.
    has_python: bool,
    /// By process and sequence number: the thread and its stack. Each thread counts by itself, so
    /// a number that two have used has no stack.
    makers: Recent<(u32, u64), (u32, Option<Stack>)>,
    /// By thread, outermost first.
    running: FxHashMap<u32, Vec<Node>>,
    /// By the addresses of the two parts, which the value keeps from being reused.
    spliced: FxHashMap<[usize; 2], [Stack; 3]>,
    held_frames: usize,
}

struct Node {
    end_ns: u64,
    sequence: Option<u64>,
    forward: Option<Stack>,
}

impl Origins {
    /// Call this once `nesting` has entered the event.
    pub fn observe(&mut self, event: &Event, process: u32, nesting: &mut Nesting) {
        let Event::Call(call) = event else { return };
        self.has_python |= call.kind == CallKind::Python || !call.callers.is_empty();
        if !self.has_python || call.kind != CallKind::Operator {
            return;
        }
        let running = self.running.entry(call.thread).or_default();
        while running
            .pop_if(|node| node.end_ns <= call.start_ns)
            .is_some()
        {}
        let key = call.sequence.map(|sequence| (process, sequence));
        let maker = key.and_then(|key| self.makers.get(&key));
        // The engine's call of a node and the node itself are two events with one number.
        if key.is_some()
            && running
                .last()
                .is_some_and(|node| node.sequence == call.sequence)
        {
            return;
        }
        if pytorch::is_node_event(&call.name) {
            running.push(Node {
                end_ns: call.end_ns,
                sequence: call.sequence,
                forward: maker.and_then(|(_, stack)| stack.clone()),
            });
        } else if let Some(key) = key {
            let is_only =
                maker.is_none_or(|(thread, stack)| *thread == call.thread && stack.is_some());
            let stack = is_only.then(|| nesting.stack(call.thread));
            self.makers.insert(key, (call.thread, stack));
        }
    }

    /// The stack for work that the thread launched at this time, with `launch` as its own stack.
    pub fn stack(&mut self, thread: u32, time_ns: u64, launch: Stack) -> Stack {
        let mut running = self.running.get(&thread).into_iter().flatten();
        let node = running.rfind(|node| time_ns < node.end_ns);
        let Some(forward) = node.and_then(|node| node.forward.as_ref()) else {
            return launch;
        };
        if self.held_frames > MAX_HELD_FRAMES {
            self.spliced.clear();
            self.held_frames = 0;
        }
        let key = [forward, &launch].map(|stack| stack.as_ptr().addr());
        let [spliced, ..] = self.spliced.entry(key).or_insert_with(|| {
            self.held_frames += forward.len() + launch.len();
            let spliced = splice_backward(forward, &launch).unwrap_or_else(|| launch.clone());
            [spliced, forward.clone(), launch]
        });
        spliced.clone()
    }
}
