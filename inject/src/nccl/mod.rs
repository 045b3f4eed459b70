//! Works out which collective each of NCCL's kernels carries out.
//!
//! Each function of NCCL pushes an NVTX range, with some of its arguments as a payload. A collective
//! launches its kernel before its range ends. Between `ncclGroupStart` and `ncclGroupEnd` it is only
//! queued, and the outermost `ncclGroupEnd` launches all that is queued, mostly as one kernel.
//!
//! The calls are followed between recordings too, as one may begin inside a group.

mod batch;
mod communicators;
#[cfg(test)]
mod fuzz;
mod schemas;

use std::cell::RefCell;
use std::sync::atomic::Ordering::Acquire;

use profd_inject_abi::{Collective, Record};

use self::batch::{Batch, Operation};
use self::schemas::Arguments;
pub use self::schemas::{Payload, SchemaEntry, Schemas};
use crate::graph_capture;
use crate::record_writer::RecordWriter;
use crate::shared::Shared;
use crate::stack::graph_nodes;

/// If a group gives more kernels than this, the bytes of the later ones are not known.
const MOST_LAUNCHES: usize = 16;

enum Function {
    GroupStart,
    GroupEnd,
    Collective(Operation),
}

impl Function {
    fn named(name: &[u8]) -> Option<Self> {
        // From NCCL 2.31, each collective has a twin that also takes a configuration.
        let name = name.strip_suffix(b"Config").unwrap_or(name);
        Some(Self::Collective(match name.strip_prefix(b"nccl")? {
            b"GroupStart" => return Some(Self::GroupStart),
            b"GroupEnd" | b"GroupSimulateEnd" => return Some(Self::GroupEnd),
            b"AllReduce" => Operation::AllReduce,
            b"AllGather" => Operation::AllGather,
            b"ReduceScatter" => Operation::ReduceScatter,
            b"Broadcast" => Operation::Broadcast,
            b"Reduce" => Operation::Reduce,
            b"AlltoAll" => Operation::AllToAll,
            b"Gather" => Operation::Gather,
            b"Scatter" => Operation::Scatter,
            b"Send" => Operation::Send,
            b"Recv" => Operation::Receive,
            _ => return None,
        }))
    }
}

/// What one thread has under way in NCCL.
struct Progress {
    group_depth: u32,
    batch: Option<Batch>,
    /// Tracing was on before the batch could launch anything, so that every launch is seen.
    is_traced: bool,
    launch_count: usize,
    launches: [Launch; MOST_LAUNCHES],
}

#[derive(Clone, Copy)]
enum Launch {
    /// The correlation id of a call whose kernel runs now.
    Call(u32),
    /// The node of a graph into which the kernel has been captured.
    Node(u64),
}

thread_local! {
    static PROGRESS: RefCell<Progress> = const {
        RefCell::new(Progress {
            group_depth: 0,
            batch: None,
            is_traced: false,
            launch_count: 0,
            launches: [Launch::Call(0); _],
        })
    };
}

/// Whether this is the name of a range that `enter` needs.
pub fn is_function(name: &[u8]) -> bool {
    Function::named(name).is_some()
}

/// Call this when NCCL pushes a range.
pub fn enter(name: &[u8], arguments: Arguments) {
    let Some(function) = Function::named(name) else {
        return;
    };
    let window = Shared::get().and_then(|shared| shared.window.get());
    let is_capturing = graph_capture::is_any_open();
    PROGRESS.with_borrow_mut(|progress| {
        progress.is_traced =
            is_capturing || (window.as_ref()).is_some_and(|window| window.has_work.load(Acquire));
        match function {
            Function::GroupStart => progress.group_depth = progress.group_depth.saturating_add(1),
            Function::GroupEnd => progress.group_depth = progress.group_depth.saturating_sub(1),
            Function::Collective(operation) => {
                let group = arguments
                    .communicator
                    .filter(|_| window.is_some() || is_capturing);
                let size = group.map_or(0, |group| communicators::size(group, arguments.address));
                Batch::add(&mut progress.batch, operation, &arguments, size);
            }
        }
    });
}

/// Call this with the payload with which NCCL pops a range.
pub fn note_communicator(arguments: Arguments) {
    if let Some((group, size)) = arguments.communicator.zip(arguments.size) {
        communicators::remember(group, size);
    }
}

/// Call this when the thread launches a kernel.
#[inline]
pub fn launching(writer: &RecordWriter, correlation: u32) {
    add_launch(Some(writer), Launch::Call(correlation));
}

/// Call this when a kernel that the thread launches has become a node of a graph.
pub fn capturing(node: u64) {
    add_launch(None, Launch::Node(node));
}

#[inline]
fn add_launch(writer: Option<&RecordWriter>, launch: Launch) {
    PROGRESS.with_borrow_mut(|progress| {
        if let Some(batch) = &progress.batch
            && progress.group_depth == 0
            && progress.is_traced
        {
            if let Some(place) = progress.launches.get_mut(progress.launch_count) {
                *place = launch;
            }
            progress.launch_count += 1;
            report(writer, launch, batch, None);
        }
    });
}

/// Call this when NCCL pops a range. Only now is it known how many kernels its calls have become.
pub fn leave() {
    PROGRESS.with_borrow_mut(|progress| {
        if progress.group_depth > 0 {
            return;
        }
        let count = std::mem::take(&mut progress.launch_count);
        if let Some(batch) = progress.batch.take()
            && count > 0
            && batch.describe(Some(count)) != batch.describe(None)
            && let Some(shared) = Shared::get()
        {
            let window = shared.window.get();
            for &launch in progress.launches.iter().take(count) {
                report(
                    window.as_ref().map(|window| &window.writer),
                    launch,
                    &batch,
                    Some(count),
                );
            }
        }
    });
}

fn report(writer: Option<&RecordWriter>, launch: Launch, batch: &Batch, kernels: Option<usize>) {
    let (name, collective) = batch.describe(kernels);
    match (launch, writer) {
        (Launch::Node(node), _) => graph_nodes::describe(node, (name, collective)),
        (Launch::Call(correlation), Some(writer)) => {
            writer.send(writer.name(name.as_bytes()).map(|name| Record::Collective {
                correlation,
                collective: Collective { name, ..collective },
            }))
        }
        (Launch::Call(_), None) => {}
    }
}
