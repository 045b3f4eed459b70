//! The launch stacks that the library has sent in one window, and what it knows of graphs' nodes.

use std::num::NonZeroU32;
use std::sync::Arc;

use profd_capture::model::Collective;
use profd_inject_abi::{PythonFrame, Stack};
use profd_unwind::native::Frame;
use rustc_hash::FxHashMap;

use super::event::Operation;
use super::names::Names;
use crate::stacks::{LaunchStack, PythonLine, Walked};

/// A bound on their memory once they are symbolized, since the process decides how many there are.
const BUDGET_BYTES: usize = 512 << 20;
const FRAME_BYTES: usize = 128;
/// Each higher derivative and each nested checkpoint adds a part to a stack.
const MOST_PARTS: usize = 8;
const MOST_GRAPH_NODES: usize = 1 << 20;

/// Stands for a stack in each of the million launches that may be remembered, at no cost in reference counts.
#[derive(Clone, Copy)]
pub(super) struct Slot(NonZeroU32);

#[derive(Default)]
pub(super) struct Stacks {
    all: Vec<Arc<LaunchStack>>,
    by_id: FxHashMap<u64, Slot>,
    by_node: FxHashMap<u64, Captured>,
    /// By the addresses of the parts, which the value keeps from being reused.
    replays: FxHashMap<[usize; 3], Arc<LaunchStack>>,
    bytes: usize,
    /// Those that the engine has not been given yet.
    pub new: Vec<Arc<LaunchStack>>,
}

/// What was known of a node of a graph as it was captured.
struct Captured {
    stack: Option<Arc<LaunchStack>>,
    /// The stack that began the capture.
    beginning: Option<Arc<LaunchStack>>,
    collective: Option<Arc<Collective>>,
}

impl Stacks {
    pub fn define(&mut self, stack: &Stack, time_ns: u64, names: &Names) {
        if self.bytes > BUDGET_BYTES || self.by_id.contains_key(&stack.id) {
            return;
        }
        let line = |frame: &PythonFrame| {
            (frame.function != 0).then(|| PythonLine {
                function: names.get(frame.function),
                file: names.get(frame.file),
                line: frame.line,
                first_local: frame.first_local,
            })
        };
        let walked = Walked {
            time_ns,
            call: names.get(stack.call),
            native: stack
                .native
                .iter()
                .map(|&[address, sp]| Frame { address, sp })
                .collect(),
            is_cut: stack.native_is_cut,
            python: stack
                .python
                .iter()
                .map(|frame| (frame.anchor, line(frame)))
                .collect(),
            python_is_cut: stack.python_is_cut,
        };
        let defined = Arc::new(LaunchStack::walked(walked));
        self.new.push(defined.clone());
        self.insert(stack.id, defined);
    }

    fn insert(&mut self, id: u64, stack: Arc<LaunchStack>) {
        self.bytes += stack.frames.max(1) * FRAME_BYTES;
        self.all.push(stack);
        let slot = NonZeroU32::new(self.all.len() as u32).map(Slot);
        self.by_id.extend(slot.map(|slot| (id, slot)));
    }

    pub fn define_backward(&mut self, id: u64, forward: u64, launch: u64) {
        let is_new = self.bytes <= BUDGET_BYTES && !self.by_id.contains_key(&id);
        let Some(launch) = self.get(launch).filter(|_| is_new) else {
            return;
        };
        let fits = |forward: &Arc<LaunchStack>| forward.parts + launch.parts <= MOST_PARTS;
        let defined = match self.get(forward).filter(fits) {
            Some(forward) => Arc::new(LaunchStack::backward(forward, launch)),
            None => launch,
        };
        self.insert(id, defined);
    }

    pub fn define_node(&mut self, node: u64, stack: u64, beginning: u64) {
        // The library sends each node once, so those of a job that keeps making graphs only pile up.
        if self.by_node.len() == MOST_GRAPH_NODES {
            self.by_node.clear();
        }
        let captured = Captured {
            stack: self.get(stack),
            beginning: self.get(beginning),
            collective: None,
        };
        self.by_node.insert(node, captured);
    }

    pub fn describe_node(&mut self, node: u64, collective: Collective) {
        if let Some(captured) = self.by_node.get_mut(&node) {
            captured.collective = Some(collective.into());
        }
    }

    pub fn slot(&self, id: u64) -> Option<Slot> {
        self.by_id.get(&id).copied()
    }

    pub fn at(&self, slot: Option<Slot>) -> Option<Arc<LaunchStack>> {
        self.all.get(slot?.0.get() as usize - 1).cloned()
    }

    fn get(&self, id: u64) -> Option<Arc<LaunchStack>> {
        self.at(self.slot(id))
    }

    /// Adds to a graph's work what was known when it was captured.
    pub fn add_capture(&mut self, operation: &mut Operation) {
        let Some(captured) = (operation.graph).and_then(|graph| self.by_node.get(&graph.node))
        else {
            return;
        };
        operation.collective = captured.collective.clone();
        let (Some(capture), beginning) = (&captured.stack, &captured.beginning) else {
            return;
        };
        let replay = &operation.stack;
        let key = [replay.as_ref(), beginning.as_ref(), Some(capture)]
            .map(|part| part.map_or(0, |part| Arc::as_ptr(part).addr()));
        if let Some(known) = self.replays.get(&key) {
            operation.stack = Some(known.clone());
        } else if self.bytes <= BUDGET_BYTES {
            let spliced = Arc::new(LaunchStack::captured(
                replay.clone(),
                beginning.clone(),
                capture.clone(),
            ));
            self.bytes += spliced.frames * FRAME_BYTES;
            self.replays.insert(key, spliced.clone());
            operation.stack = Some(spliced);
        }
    }
}
