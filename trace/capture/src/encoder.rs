//! Turns events into the bytes of a capture.

use prost::Message;

use crate::borrowed::{ApiCallRef, GpuOpRef};
use crate::interner::{FrameId, Interner, StackId};
use crate::model::{Event, Frame, Stack};
use crate::proto::record::Kind;
use crate::proto::{Note, Record};
use crate::table::{Cell, RowWriter, TableWriter};
use crate::{framing, rows, wire};

/// A chunk is sealed at about this size, before compression.
const FULL_BYTES: usize = 1 << 20;
/// The level of zstd for a chunk that fills before it is flushed, when CPU time matters most.
const BUSY_LEVEL: i32 = 1;
/// Most cells take one byte. At ten, the most possible, a chunk is still within the format's limit.
const CELL_BYTES: usize = 4;
const MAX_RECORD_BYTES: usize = 256 << 10;
/// Bounds how far the loss of a chunk's names can reach.
const CHUNKS_PER_DICTIONARY: u64 = 128;
/// The fields of `Chunk` that are encoded as their events come.
const FRAMES_FIELD: u32 = 6;
const NODES_FIELD: u32 = 7;
const ORDER_FIELD: u32 = 8;
const EVENTS_FIELD: u32 = 10;

/// The bytes from every call of [`flush`](Self::flush), one after the other, are the file.
#[derive(Default)]
pub struct Encoder {
    sealed: Vec<u8>,
    sequence: u64,
    /// The sequence number at which `names` started.
    dictionary: u64,
    names: Interner,
    events: Events,
    /// The latest chunk, before compression. New memory for each would cost its page faults.
    body: Vec<u8>,
    compressor: zstd::bulk::Compressor<'static>,
}

/// The events that no chunk holds yet.
#[derive(Default)]
struct Events {
    /// Each of these values is its own varint.
    order: Vec<u8>,
    records: Vec<Vec<u8>>,
    tables: [TableWriter; rows::TABLES],
    bytes: usize,
}

impl Events {
    #[inline(always)]
    fn row(&mut self, table: u32, write: impl FnOnce(&mut RowWriter<'_>)) {
        self.order.push(table as u8);
        let mut row = self.tables[table as usize - 1].next_row();
        write(&mut row);
        self.bytes += CELL_BYTES * row.cells;
    }

    fn record(&mut self, kind: &Kind) {
        let kind = Some(fit(kind.clone()));
        let record = Record { kind }.encode_to_vec();
        self.order.push(rows::RECORD as u8);
        self.bytes += record.len() + CELL_BYTES;
        self.records.push(record);
    }
}

impl Encoder {
    pub fn new() -> Self {
        Self::default()
    }

    pub fn push(&mut self, event: &Event) {
        let stack = event.stack().map(|stack| self.names.stack(stack));
        self.push_with(event, stack.unwrap_or_default());
    }

    /// Changes when the ids of frames and stacks stop holding, which only a push or a flush brings about.
    pub fn dictionary(&self) -> u64 {
        self.dictionary
    }

    pub fn frame(&mut self, frame: &Frame) -> FrameId {
        self.names.frame(frame)
    }

    /// The frames go from the root to the leaf.
    pub fn stack(&mut self, frames: &[FrameId]) -> StackId {
        self.names.stack_of(frames)
    }

    /// Writes the event with this stack in place of its own. A caller that remembers the ids of frames
    /// need not name each stack anew.
    pub fn push_with(&mut self, event: &Event, stack: StackId) {
        let (out, names, stack) = (
            &mut self.events,
            &mut self.names,
            Cell::Plain(stack.0.into()),
        );
        match event {
            Event::Sample(sample) => out.row(rows::SAMPLE, |row| rows::sample(row, sample, stack)),
            Event::Wait(wait) => out.row(rows::WAIT, |row| rows::wait(row, wait, stack)),
            Event::Range(range) => out.row(rows::RANGE, |row| rows::range(row, range, names)),
            Event::ApiCall(call) => out.row(rows::API_CALL, |row| {
                rows::api_call(row, &call.into(), names)
            }),
            Event::GpuOp(op) => out.row(rows::GPU_OP, |row| {
                rows::gpu_op(row, &op.into(), stack, names)
            }),
            Event::Synchronization(sync) => out.row(rows::SYNCHRONIZATION, |row| {
                rows::synchronization(row, sync)
            }),
            Event::Allocation(change) => {
                out.row(rows::ALLOCATION, |row| rows::allocation(row, change, stack))
            }
            Event::Call(call) => out.row(rows::CALL, |row| rows::call(row, call, stack, names)),
            Event::Reading(reading) => out.row(rows::READING, |row| rows::reading(row, reading)),
            Event::NodeMade(made) => {
                out.row(rows::NODE_MADE, |row| rows::node_made(row, made, stack))
            }
            Event::Request(request) => {
                out.row(rows::REQUEST, |row| rows::request(row, request, names))
            }
            Event::RequestPart(part) => out.row(rows::REQUEST_PART, |row| {
                rows::request_part(row, part, stack)
            }),
            Event::Record(kind) => out.record(kind),
        }
        self.seal_if_full();
    }

    pub fn push_api_call(&mut self, call: &ApiCallRef<'_>) {
        (self.events).row(rows::API_CALL, |row| {
            rows::api_call(row, call, &mut self.names)
        });
        self.seal_if_full();
    }

    pub fn push_gpu_op(&mut self, op: &GpuOpRef<'_>, launch_stack: Option<&Stack>) {
        let stack = launch_stack.map(|stack| self.names.stack(stack));
        let stack = Cell::Plain(stack.unwrap_or_default().0.into());
        (self.events).row(rows::GPU_OP, |row| {
            rows::gpu_op(row, op, stack, &mut self.names)
        });
        self.seal_if_full();
    }

    fn seal_if_full(&mut self) {
        if self.events.bytes + self.names.unwritten_bytes() >= FULL_BYTES {
            self.seal(BUSY_LEVEL);
        }
    }

    /// Whether a whole chunk is waiting to be flushed.
    pub fn is_full(&self) -> bool {
        !self.sealed.is_empty()
    }

    /// The next bytes of the file: none if nothing was pushed since the last call, except that
    /// the first call always gives the file's header.
    pub fn flush(&mut self) -> Vec<u8> {
        if self.sequence == 0 || !self.events.order.is_empty() {
            self.seal(zstd::DEFAULT_COMPRESSION_LEVEL);
        }
        std::mem::take(&mut self.sealed)
    }

    fn seal(&mut self, level: i32) {
        (self.compressor.set_compression_level(level)).expect("the level is valid");
        let (names, [mut frames, mut nodes]) = self.names.take_unwritten();
        let mut chunk = wire::Chunk {
            dictionary: self.dictionary,
            records: std::mem::take(&mut self.events.records),
            ..names
        };
        self.write_excess_strings(&mut chunk);
        let (events, mut body) = (&mut self.events, std::mem::take(&mut self.body));
        body.clear();
        chunk.encode(&mut body).expect("a vector grows as needed");
        frames.take_into(FRAMES_FIELD, &mut body);
        nodes.take_into(NODES_FIELD, &mut body);
        prost::encoding::bytes::encode(ORDER_FIELD, &events.order, &mut body);
        events.order.clear();
        for table in &mut events.tables {
            table.take_into(EVENTS_FIELD, &mut body);
        }
        events.bytes = 0;
        self.write(&body);
        self.body = body;
        if self.names.should_restart() || self.sequence - self.dictionary >= CHUNKS_PER_DICTIONARY {
            self.names = Interner::default();
            self.dictionary = self.sequence;
        }
    }

    /// One stack of huge names can overflow a chunk, so those go ahead in chunks of their own.
    fn write_excess_strings(&mut self, chunk: &mut wire::Chunk) {
        loop {
            let mut bytes = 0;
            let Some(fitting) = chunk.strings.iter().position(|text| {
                bytes += text.len();
                bytes > FULL_BYTES
            }) else {
                return;
            };
            let ahead = wire::Chunk {
                dictionary: chunk.dictionary,
                first_string: chunk.first_string,
                strings: chunk.strings.drain(..fitting).collect(),
                ..wire::Chunk::default()
            };
            self.write(&ahead.encode_to_vec());
            chunk.first_string += fitting as u32;
        }
    }

    fn write(&mut self, chunk: &[u8]) {
        if self.sequence == 0 {
            framing::write_file_header(&mut self.sealed);
        }
        framing::write_chunk(&mut self.sealed, &mut self.compressor, self.sequence, chunk);
        self.sequence += 1;
    }
}

/// Keeps a record within the size limit. In practice only a command line can pass it.
fn fit(mut kind: Kind) -> Kind {
    if let Kind::Process(process) = &mut kind {
        let mut bytes = 0;
        if let Some(fitting) = process.command.iter().position(|argument| {
            bytes += argument.len() + CELL_BYTES;
            bytes > MAX_RECORD_BYTES / 2
        }) {
            process.command.truncate(fitting);
            process.command.push("[arguments omitted]".into());
        }
    }
    match kind.encoded_len() {
        ..=MAX_RECORD_BYTES => kind,
        bytes => Kind::Note(Note {
            kind: "record_too_large".into(),
            text: format!("A record of {bytes} bytes was too large for the capture."),
        }),
    }
}
