//! The stacks that made the latest nodes of the backward pass.

use std::sync::OnceLock;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Release};

use super::autograd::NodeKey;
use crate::hash;

/// A forward pass with more nodes than this loses the lines of its first ones.
const SLOTS: u64 = 1 << 17;

/// No thread waits for another here. A slot holds a stack's id, and that id mixed with the node's
/// key, so that a reader can tell a slot that is another node's or is being written.
#[derive(Default)]
pub struct ForwardStacks(OnceLock<Box<[[AtomicU64; 2]]>>);

impl ForwardStacks {
    pub fn set(&self, node: NodeKey, stack: u64) {
        let slots = (self.0).get_or_init(|| (0..SLOTS).map(|_| Default::default()).collect());
        let [id, check] = &slots[index(node)];
        id.store(stack, Release);
        check.store(checksum(node, stack), Release);
    }

    #[inline]
    pub fn get(&self, node: NodeKey) -> Option<u64> {
        let [id, check] = &self.0.get()?[index(node)];
        let stack = id.load(Acquire);
        (stack != 0 && check.load(Acquire) == checksum(node, stack)).then_some(stack)
    }
}

/// Each thread counts from 0, so their runs of slots start far apart.
fn index(node: NodeKey) -> usize {
    let start = node.thread.wrapping_mul(hash::SPREAD) >> (u64::BITS - SLOTS.ilog2());
    (start.wrapping_add(node.sequence) % SLOTS) as usize
}

fn checksum(node: NodeKey, stack: u64) -> u64 {
    hash::of_pair(hash::of_pair(node.thread, node.sequence), stack)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_node_never_gets_the_stack_of_another() {
        let (stacks, node) = (ForwardStacks::default(), |thread, sequence| NodeKey {
            thread,
            sequence,
        });
        assert_eq!(stacks.get(node(1, 0)), None);
        stacks.set(node(1, 0), 10);
        stacks.set(node(2, 0), 20);
        assert_eq!(
            [1, 2, 3].map(|thread| stacks.get(node(thread, 0))),
            [Some(10), Some(20), None]
        );
        stacks.set(node(1, SLOTS), 30);
        assert_eq!(
            [0, SLOTS].map(|sequence| stacks.get(node(1, sequence))),
            [None, Some(30)]
        );
    }
}
