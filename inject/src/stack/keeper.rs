//! Takes the stacks of work that is being captured into a graph.

use std::sync::{Arc, Mutex};

use rustc_hash::FxHashMap;

use super::autograd::NodeKey;
use super::forward::ForwardStacks;
use super::graph_nodes::Captured;
use super::kept::{KeptStack, Store};
use super::walker::Walker;
use crate::host;

/// Lives as long as a subscription to CUPTI. The stacks that it gives out live on.
pub struct Keeper {
    walker: Walker,
    store: Mutex<Store>,
    /// The stack that began the latest capture.
    beginning: Mutex<Option<Arc<KeptStack>>>,
    forward: ForwardStacks,
    /// The stacks whose ids `forward` has. The backward pass may be captured into a later graph.
    forward_stacks: Mutex<FxHashMap<u64, Arc<KeptStack>>>,
}

impl Keeper {
    /// Takes the dynamic loader's lock.
    pub fn new() -> Self {
        let walker = Walker::default();
        walker.prepare();
        Self {
            walker,
            store: Mutex::default(),
            beginning: Mutex::default(),
            forward: ForwardStacks::default(),
            forward_stacks: Mutex::default(),
        }
    }

    /// Takes note that the caller is beginning a capture.
    pub fn note_beginning(&self) {
        *host::lock(&self.beginning) = self.take();
    }

    /// For a node that the caller is adding to a graph.
    pub fn capture(&self) -> Captured {
        Captured {
            stack: self.take(),
            beginning: host::lock(&self.beginning).clone(),
            collective: None,
        }
    }

    #[inline(never)]
    fn take(&self) -> Option<Arc<KeptStack>> {
        self.walker.walk(c"", |walk| {
            let forward = (walk.running_node())
                .and_then(|node| self.forward.get(node))
                .and_then(|id| host::lock(&self.forward_stacks).get(&id).cloned());
            let mut store = host::lock(&self.store);
            let launch = store.keep(&walk)?;
            match forward {
                Some(forward) => store.join(forward, launch),
                None => Some(launch),
            }
        })
    }

    /// Takes note that the caller is making this node of the backward pass.
    pub fn note_forward(&self, node: NodeKey) {
        if !self.walker.may_deadlock()
            && let Some(stack) = self.take()
        {
            self.forward.set(node, stack.id);
            host::lock(&self.forward_stacks).insert(stack.id, stack);
        }
    }
}
