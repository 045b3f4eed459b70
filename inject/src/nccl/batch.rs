//! The calls that NCCL launches together, added up.

use profd_inject_abi::Collective;

use super::schemas::Arguments;
use crate::hash;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Operation {
    AllReduce,
    AllGather,
    ReduceScatter,
    Broadcast,
    Reduce,
    AllToAll,
    Gather,
    Scatter,
    Send,
    Receive,
}

impl Operation {
    /// As in PyTorch's traces.
    fn name(self) -> &'static str {
        match self {
            Self::AllReduce => "allreduce",
            Self::AllGather => "allgather",
            Self::ReduceScatter => "reduce_scatter",
            Self::Broadcast => "broadcast",
            Self::Reduce => "reduce",
            Self::AllToAll => "all_to_all",
            Self::Gather => "gather",
            Self::Scatter => "scatter",
            Self::Send => "send",
            Self::Receive => "recv",
        }
    }

    /// Whether NCCL gives the bytes of one rank's part, and not those of the whole.
    fn is_in_parts(self) -> bool {
        use Operation::*;
        matches!(
            self,
            AllGather | ReduceScatter | AllToAll | Gather | Scatter
        )
    }

    fn is_point_to_point(self) -> bool {
        matches!(self, Self::Send | Self::Receive)
    }
}

/// The calls that receive from a peer, or all the others.
#[derive(Clone, Copy)]
struct Side {
    calls: u64,
    bytes: Option<u64>,
    /// The sum of the peers' hashes, which is the same in any order.
    peers: u64,
}

/// Each `Option` is `None` once two calls differ in it.
pub struct Batch {
    operation: Option<Operation>,
    group: Option<u64>,
    bytes_of_each: Option<u64>,
    size: u32,
    is_point_to_point: bool,
    sides: [Side; 2],
}

fn peer_hash(peer: u32) -> u64 {
    hash::mix(0, peer.into())
}

impl Batch {
    /// `size` is that of the call's communicator, or 0.
    pub fn add(batch: &mut Option<Self>, operation: Operation, call: &Arguments, size: u32) {
        // NCCL gives these no part in the batch's kernel.
        if !operation.is_point_to_point() && (call.bytes == Some(0) || size == 1) {
            return;
        }
        // Before NCCL 2.25 no call says its communicator.
        let group = Some(call.communicator.unwrap_or(0));
        let batch = batch.get_or_insert(Self {
            operation: Some(operation),
            group,
            bytes_of_each: call.bytes,
            size,
            is_point_to_point: true,
            sides: [Side {
                calls: 0,
                bytes: Some(0),
                peers: 0,
            }; 2],
        });
        batch.operation.take_if(|common| *common != operation);
        batch.group.take_if(|common| Some(*common) != group);
        batch
            .bytes_of_each
            .take_if(|common| Some(*common) != call.bytes);
        batch.size = batch.size.max(size);
        batch.is_point_to_point &= operation.is_point_to_point();
        let side = &mut batch.sides[usize::from(operation == Operation::Receive)];
        side.calls += 1;
        side.bytes = (side.bytes.zip(call.bytes)).and_then(|(sum, more)| sum.checked_add(more));
        side.peers = side.peers.wrapping_add(call.peer.map_or(0, peer_hash));
    }

    /// The name and the rest of what holds for each of the batch's kernels. `kernels` is their number,
    /// if that is known yet.
    pub fn describe(&self, kernels: Option<usize>) -> (&'static str, Collective) {
        let [sent, received] = self.sides;
        let calls = sent.calls + received.calls;
        let size = self.group.map_or(0, |_| self.size);
        let is_alone = kernels == Some(1) && self.group.is_some();
        let name = match self.operation {
            Some(operation) => operation.name(),
            None if !self.is_point_to_point => "",
            // This is how PyTorch makes an all-to-all.
            None if is_alone && self.reaches_each_rank() => Operation::AllToAll.name(),
            None => "sendrecv",
        };
        // NCCL does not say which calls go into which of several kernels.
        let bytes = if name.is_empty() {
            None
        } else if is_alone || calls == 1 && kernels.is_none() {
            (sent.bytes.zip(received.bytes)).map(|(sent, received)| sent.max(received))
        } else {
            let has_one_each = self.operation.is_some() && kernels == Some(calls as usize);
            self.bytes_of_each.filter(|_| has_one_each)
        };
        let parts = match self.operation.is_some_and(Operation::is_in_parts) {
            true => size,
            false => 1,
        };
        let collective = Collective {
            name: 0,
            group: self.group.unwrap_or(0),
            size,
            bytes: (bytes.filter(|_| parts > 0)).and_then(|bytes| bytes.checked_mul(parts.into())),
        };
        (name, collective)
    }

    /// Whether there is one send to each rank, and one receive from each.
    fn reaches_each_rank(&self) -> bool {
        let all = || (0..self.size).map(peer_hash).fold(0, u64::wrapping_add);
        (self.sides.iter()).all(|side| side.calls == self.size.into() && side.peers == all())
    }
}
