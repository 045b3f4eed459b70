//! The members of one trace event that the import uses, still as they are written.

use super::json::{Cursor, Stop};

/// What PyTorch says of a collective, on its kernel or on the operator that launches it. The
/// last is from profd's own exports.
pub const COLLECTIVE_KEYS: [&str; 8] = [
    "Collective name",
    "In msg nelems",
    "Out msg nelems",
    "Group size",
    "dtype",
    "Process Group Name",
    "Process Group Ranks",
    "Collective bytes",
];

/// A member that the event lacks is empty.
#[derive(Default)]
pub struct Fields<'a> {
    pub phase: &'a [u8],
    pub category: &'a [u8],
    pub name: &'a [u8],
    pub pid: &'a [u8],
    pub tid: &'a [u8],
    pub start: &'a [u8],
    pub length: &'a [u8],
    pub args: Arguments<'a>,
    /// The event, from brace to brace.
    pub whole: &'a [u8],
}

#[derive(Default)]
pub struct Arguments<'a> {
    pub name: &'a [u8],
    pub correlation: &'a [u8],
    pub device: &'a [u8],
    pub context: &'a [u8],
    pub stream: &'a [u8],
    pub grid: &'a [u8],
    pub block: &'a [u8],
    pub registers: &'a [u8],
    pub shared_memory: &'a [u8],
    pub occupancy: &'a [u8],
    pub graph: &'a [u8],
    pub graph_node: &'a [u8],
    pub bytes: &'a [u8],
    pub from_device: &'a [u8],
    pub to_device: &'a [u8],
    pub cuda_event: &'a [u8],
    pub awaited_stream: &'a [u8],
    pub awaited_call: &'a [u8],
    pub shapes: &'a [u8],
    pub types: &'a [u8],
    pub values: &'a [u8],
    pub sequence: &'a [u8],
    pub call_stack: &'a [u8],
    pub address: &'a [u8],
    pub device_type: &'a [u8],
    pub partial: &'a [u8],
    pub derived: &'a [u8],
    pub collective: [&'a [u8]; COLLECTIVE_KEYS.len()],
}

impl<'a> Fields<'a> {
    pub fn scan(&mut self, cursor: &mut Cursor<'a>) -> Result<(), Stop> {
        cursor.peek()?;
        let start = cursor.at;
        cursor.on_copy(|copy| self.scan_members(copy))?;
        self.whole = cursor.since(start);
        Ok(())
    }

    #[inline(always)]
    fn scan_members(&mut self, cursor: &mut Cursor<'a>) -> Result<(), Stop> {
        cursor.object(|cursor, key| {
            if key == b"args" && cursor.peek()? == b'{' {
                return self.args.scan(cursor);
            }
            let value = cursor.value()?;
            match key {
                b"ph" => self.phase = value,
                b"cat" => self.category = value,
                b"name" => self.name = value,
                b"pid" => self.pid = value,
                b"tid" => self.tid = value,
                b"ts" => self.start = value,
                b"dur" => self.length = value,
                _ => {}
            }
            Ok(())
        })
    }
}

impl<'a> Arguments<'a> {
    #[inline(always)]
    fn scan(&mut self, cursor: &mut Cursor<'a>) -> Result<(), Stop> {
        cursor.object(|cursor, key| {
            let value = cursor.value()?;
            match key {
                b"name" => self.name = value,
                b"correlation" => self.correlation = value,
                b"device" | b"Device Id" | b"inDevice" => self.device = value,
                b"context" | b"inContext" => self.context = value,
                b"stream" | b"sync stream" => self.stream = value,
                b"grid" => self.grid = value,
                b"block" => self.block = value,
                b"registers per thread" => self.registers = value,
                b"shared memory" => self.shared_memory = value,
                b"est. achieved occupancy %" => self.occupancy = value,
                b"graph id" => self.graph = value,
                b"graph node id" => self.graph_node = value,
                b"bytes" | b"Bytes" => self.bytes = value,
                b"fromDevice" => self.from_device = value,
                b"toDevice" => self.to_device = value,
                b"event" | b"wait_on_cuda_event_id" => self.cuda_event = value,
                b"Input Dims" | b"Input dims" => self.shapes = value,
                b"wait_on_stream" => self.awaited_stream = value,
                b"wait_on_cuda_event_record_corr_id" => self.awaited_call = value,
                b"Input type" => self.types = value,
                b"Concrete Inputs" => self.values = value,
                b"Sequence number" => self.sequence = value,
                b"Call stack" => self.call_stack = value,
                b"Addr" => self.address = value,
                b"Device Type" => self.device_type = value,
                b"partial" => self.partial = value,
                b"derived" => self.derived = value,
                _ if let Some(at) =
                    COLLECTIVE_KEYS.iter().position(|one| one.as_bytes() == key) =>
                {
                    self.collective[at] = value;
                }
                _ => {}
            }
            Ok(())
        })
    }
}
