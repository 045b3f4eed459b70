//! What is known of each node of the job's graphs from when it was captured.
//!
//! The driver numbers graphs in order, and a node's id has its graph's number in the upper half.
//! Instantiating a graph clones its nodes, and the records of work have the ids of the clones.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;
use std::sync::{Arc, Mutex};

use profd_inject_abi::{Collective, Record};

use super::kept::KeptStack;
use crate::host;
use crate::record_writer::RecordWriter;

/// About 16 MiB. Beyond this the oldest go, as we miss what is destroyed between subscriptions.
const MOST_NODES: usize = 200_000;

static NODES: Mutex<BTreeMap<u64, Node>> = Mutex::new(BTreeMap::new());

/// What the capturing thread knew, and a replay does not.
#[derive(Clone)]
pub struct Captured {
    pub stack: Option<Arc<KeptStack>>,
    /// The stack that began the capture. The frames that the two share did not ask for this work.
    pub beginning: Option<Arc<KeptStack>>,
    /// For a kernel of NCCL: the collective's name, and the rest of it.
    pub collective: Option<Arc<(&'static str, Collective)>>,
}

impl Captured {
    /// None if the ring is full.
    fn send(&self, node: u64, writer: &RecordWriter) -> Option<()> {
        let send = |kept: &Option<Arc<KeptStack>>| match kept {
            Some(kept) => (kept.send(writer)).or_else(|| (!kept.is_valid()).then_some(0)),
            None => Some(0),
        };
        let (stack, beginning) = (send(&self.stack)?, send(&self.beginning)?);
        writer
            .write(&Record::GraphNode {
                node,
                stack,
                beginning,
            })
            .ok()?;
        if let Some(&(name, collective)) = self.collective.as_deref() {
            let name = writer.name(name.as_bytes())?;
            let collective = Collective { name, ..collective };
            writer
                .write(&Record::NodeCollective { node, collective })
                .ok()?;
        }
        Some(())
    }
}

struct Node {
    captured: Captured,
    is_clone: bool,
    /// The serial number of the last writer that was given it.
    sent_to: Option<u32>,
}

impl Node {
    fn announce(&mut self, id: u64, writer: &RecordWriter) {
        if self.sent_to != Some(writer.serial) {
            self.sent_to = self.captured.send(id, writer).map(|()| writer.serial);
        }
    }
}

pub fn of_graph(graph: u32) -> RangeInclusive<u64> {
    let first = u64::from(graph) << 32;
    first..=first | u64::from(u32::MAX)
}

pub fn created(id: u64, captured: Captured) {
    let mut nodes = host::lock(&NODES);
    // A clone is reported as created too, by the call that instantiates its graph.
    if !nodes.contains_key(&id) {
        insert(&mut nodes, id, captured, false);
    }
}

pub fn describe(id: u64, collective: (&'static str, Collective)) {
    if let Some(node) = host::lock(&NODES).get_mut(&id) {
        node.captured.collective = Some(collective.into());
    }
}

pub fn cloned(id: u64, original: u64) {
    let mut nodes = host::lock(&NODES);
    match nodes.get(&original).map(|node| node.captured.clone()) {
        Some(captured) => insert(&mut nodes, id, captured, true),
        None => _ = nodes.remove(&id),
    }
}

fn insert(nodes: &mut BTreeMap<u64, Node>, id: u64, captured: Captured, is_clone: bool) {
    if nodes.len() >= MOST_NODES {
        nodes.pop_first();
    }
    let node = Node {
        captured,
        is_clone,
        sent_to: None,
    };
    nodes.insert(id, node);
}

/// Tells the engine what is known of the node, once in each window. Call this before its work is sent.
pub fn announce(id: u64, writer: &RecordWriter) {
    if let Some(node) = host::lock(&NODES).get_mut(&id) {
        node.announce(id, writer);
    }
}

/// `writer` is that of the open window, which may yet get records of these nodes' work.
pub fn destroyed(ids: RangeInclusive<u64>, writer: Option<&RecordWriter>) {
    for (id, mut node) in host::lock(&NODES).extract_if(ids, |_, _| true) {
        if let Some(writer) = writer.filter(|_| node.is_clone) {
            node.announce(id, writer);
        }
    }
}

/// These nodes now do what other code has asked for.
pub fn updated(ids: RangeInclusive<u64>, writer: Option<&RecordWriter>) {
    for (id, node) in host::lock(&NODES).extract_if(ids, |_, _| true) {
        if let Some(writer) = writer.filter(|writer| node.sent_to == Some(writer.serial)) {
            writer.send(Some(Record::GraphNode {
                node: id,
                stack: 0,
                beginning: 0,
            }));
        }
    }
}
