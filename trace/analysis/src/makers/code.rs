//! What a stack says of the node that it makes or runs.

use std::sync::Arc;

use profd_capture::model::{Frame, FrameKind, Stack};
use profd_frameworks::known::pytorch::{self, CUSTOM_FUNCTION, MODULE_FILE};
use profd_frameworks::{layers, operators, origins};

/// Stands for both the operator and the node of an `autograd.Function`.
const CUSTOM: &str = "[custom]";

/// A place in the forward pass.
#[derive(PartialEq, Eq, Hash)]
pub struct Code {
    /// Its Python frames and layers.
    pub frames: Stack,
    operators: Vec<Arc<str>>,
}

impl Code {
    /// Recomputation is forward code too.
    pub fn of(stack: &[Frame]) -> Self {
        let stack = &stack[stack.iter().rposition(pytorch::runs_node).unwrap_or(0)..];
        // A custom function's node is made before its `forward` is called.
        let custom =
            (stack.iter()).position(|frame| frame.function.starts_with(CUSTOM_FUNCTION[0]));
        let stack = &stack[..custom.unwrap_or(stack.len())];
        let is_kept = |frame: &&Frame| {
            layers::is_layer(frame)
                || frame.kind == FrameKind::Python && !frame.file.ends_with(MODULE_FILE)
        };
        let natives = stack
            .iter()
            .rev()
            .take_while(|frame| frame.kind != FrameKind::Python);
        let operator =
            |frame| pytorch::implied_operator(frame).or_else(|| operators::operator(frame));
        let operators = natives.filter_map(operator).map(|one| one.name);
        Self {
            frames: stack.iter().filter(is_kept).cloned().collect(),
            operators: operators.chain(custom.map(|_| CUSTOM.into())).collect(),
        }
    }

    pub fn makes(&self, node: &str) -> bool {
        (self.operators.iter())
            .any(|one| **one == *node || pytorch::makes(one, node) || pytorch::may_make(one, node))
    }
}

/// A stack in which the engine runs a node.
#[derive(Clone)]
pub struct Backward {
    /// The index of the engine's frame.
    pub engine: usize,
    /// None between nodes, as while gradients are added up.
    pub node: Option<Arc<str>>,
    /// It is a backward pass inside a node, as of a checkpoint, whose nodes that thread has just made.
    pub is_nested: bool,
}

impl Backward {
    pub fn of(stack: &[Frame]) -> Option<Self> {
        let engine = stack.iter().rposition(pytorch::runs_node)?;
        let (outer, inner) = stack.split_at(engine);
        let name = |frame: &Frame| {
            match &*frame.function == CUSTOM_FUNCTION[1] {
                true => Some(CUSTOM),
                false => pytorch::backward_node(&frame.function),
            }
            .map(Arc::from)
        };
        (!inner.iter().any(origins::is_not_the_nodes)).then(|| Self {
            engine,
            node: inner.iter().find_map(name),
            is_nested: outer.iter().any(pytorch::runs_node),
        })
    }
}
