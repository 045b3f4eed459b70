//! The native and Python stack of the thread that is launching, and of the code that asked for it.
//!
//! Each distinct stack is sent once, and launches refer to it by an id made from its content.

pub mod autograd;
mod cache;
mod code;
mod forward;
pub mod graph_nodes;
mod keeper;
mod kept;
mod memory;
mod modules;
mod python;
mod walker;

use std::ffi::CStr;

use profd_inject_abi::Record;

use self::autograd::NodeKey;
use self::forward::ForwardStacks;
pub use self::keeper::Keeper;
pub use self::memory::Checked;
pub use self::modules::loads;
use self::walker::Walker;
use crate::record_writer::RecordWriter;
use crate::{hash, host};

/// Lives as long as a window, so that nothing of it stays in the job.
#[derive(Default)]
pub struct Stacks {
    walker: Walker,
    forward: ForwardStacks,
}

impl Stacks {
    pub fn prepare(&self) {
        self.walker.prepare();
    }

    /// Returns the id of the caller's stack, which has been sent. `call` is the CUDA function.
    #[inline(never)]
    pub fn take(&self, writer: &RecordWriter, time_ns: u64, call: &CStr) -> Option<u64> {
        self.walker.walk(call, |walk| {
            let describe = || walk.describe(time_ns, |text| writer.name(text));
            let launch = writer.define(walk.id, || describe().map(Record::Stack))?;
            let Some(forward) = walk.running_node().and_then(|node| self.forward.get(node)) else {
                return Some(launch);
            };
            let id = hash::of_pair(forward, launch);
            let record = Record::BackwardStack {
                id,
                forward,
                launch,
            };
            writer.define(id, || Some(record)).or(Some(launch))
        })
    }

    /// Takes note that the caller is making this node of the backward pass.
    pub fn note_forward(&self, writer: &RecordWriter, node: NodeKey) {
        if !self.walker.may_deadlock()
            && let Some(stack) = self.take(writer, host::wall_clock_ns(), c"")
        {
            self.forward.set(node, stack);
        }
    }
}
