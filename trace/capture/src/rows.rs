//! Each kind of small event as a row of its table, and back. The order of columns is kept for good.

use std::sync::Arc;

use crate::Malformed;
use crate::borrowed::{ApiCallRef, GpuOpRef};
use crate::codes::Coded;
use crate::dictionary::Dictionary;
use crate::interner::Interner;
use crate::model::{
    Allocation, AllocationDetails, Allocator, ApiCall, Autograd, Call, Collective, Event,
    EventRecord, GpuOp, GpuWork, GraphNode, MOST_COUNTERS, MemoryKind, Metric, NodeMade, Range,
    Reading, Request, RequestPart, Sample, StepId, StepPosition, Synchronization, Wait,
};
use crate::table::Cell::{self, Delta, Plain};
use crate::table::{RowReader, RowWriter};

/// The values of `Chunk.order`.
pub const RECORD: u32 = 0;
pub const SAMPLE: u32 = 1;
pub const WAIT: u32 = 2;
pub const RANGE: u32 = 3;
pub const API_CALL: u32 = 4;
pub const GPU_OP: u32 = 5;
pub const SYNCHRONIZATION: u32 = 6;
pub const ALLOCATION: u32 = 7;
pub const CALL: u32 = 8;
pub const READING: u32 = 9;
pub const NODE_MADE: u32 = 10;
pub const REQUEST: u32 = 11;
pub const REQUEST_PART: u32 = 12;
pub const TABLES: usize = 12;

const KERNEL: u64 = 0;
const COPY: u64 = 1;
const MEMSET: u64 = 2;
/// Every kind of GPU work takes this many columns, with zeros in those that it does not use.
const WORK_COLUMNS: usize = 10;

const RESIDENT_BYTES: u64 = 0;
const PERF_EVENT: u64 = 1;
const GPU_GAUGE: u64 = 2;
const TOKENS: u64 = 3;
const MEMORY: u64 = 4;

fn optional(value: Option<u32>) -> Cell {
    Plain(value.map_or(0, |value| u64::from(value) + 1))
}

fn optional_number(value: Option<u64>) -> u64 {
    value.map_or(0, |value| value.saturating_add(1))
}

/// For a column that older captures lack, where 0 must mean no text.
fn optional_text(text: &Arc<str>, names: &mut Interner) -> u64 {
    optional_number((!text.is_empty()).then(|| names.name(text)))
}

fn decode_optional_text(cell: u64, names: &Dictionary) -> Arc<str> {
    (cell.checked_sub(1)).map_or_else(Default::default, |index| names.string(index))
}

/// The columns that every table starts with.
#[inline(always)]
fn common(owner: u32, start_ns: u64, length_ns: u64, place: StepPosition) -> [Cell; 6] {
    [
        Plain(owner.into()),
        Delta(start_ns),
        Plain(length_ns),
        Delta(place.cycle.into()),
        optional(place.step.map(|step| step.process)),
        Delta(place.step.map_or(0, |step| step.number)),
    ]
}

pub fn sample(row: &mut RowWriter<'_>, sample: &Sample, stack: Cell) {
    row.put(common(
        sample.thread,
        sample.time_ns,
        sample.weight_ns,
        sample.place,
    ))
    .put([Plain(sample.cpu.into()), stack, sample.outcome.cell()])
    .put(autograd(sample.autograd));
}

pub fn wait(row: &mut RowWriter<'_>, wait: &Wait, stack: Cell) {
    let length_ns = wait.end_ns.saturating_sub(wait.start_ns);
    row.put(common(wait.thread, wait.start_ns, length_ns, wait.place))
        .put([
            wait.state.cell(),
            stack,
            wait.outcome.cell(),
            optional(wait.waker),
        ])
        .put(autograd(wait.autograd));
}

fn autograd(Autograd { next, node }: Autograd) -> [Cell; 2] {
    [Delta(next), Delta(optional_number(node))]
}

fn decode_autograd(row: &mut RowReader<'_>) -> Autograd {
    Autograd {
        next: row.u64(),
        node: row.u64().checked_sub(1),
    }
}

pub fn node_made(row: &mut RowWriter<'_>, made: &NodeMade, stack: Cell) {
    row.put(common(made.thread, made.time_ns, 0, made.place))
        .put([Delta(made.node), stack]);
}

pub fn request(row: &mut RowWriter<'_>, request: &Request, names: &mut Interner) {
    row.put(common(
        request.thread,
        request.start_ns,
        request.ns(),
        request.place,
    ))
    .put([
        Delta(request.id.into()),
        Plain(names.name(&request.name)),
        Plain(names.name(&request.function)),
        Plain(request.is_partial.into()),
        Plain(request.is_end_sampled.into()),
        Plain(request.is_coroutine.into()),
    ]);
}

pub fn request_part(row: &mut RowWriter<'_>, part: &RequestPart, stack: Cell) {
    let length_ns = part.end_ns.saturating_sub(part.start_ns);
    row.put(common(part.thread, part.start_ns, length_ns, part.place))
        .put([Delta(part.request.into()), stack]);
}

pub fn range(row: &mut RowWriter<'_>, range: &Range, names: &mut Interner) {
    let length_ns = range.end_ns.saturating_sub(range.start_ns);
    row.put(common(range.thread, range.start_ns, length_ns, range.place))
        .put([
            Plain(names.name(&range.name)),
            Plain(optional_text(&range.domain, names)),
        ]);
}

pub fn api_call(row: &mut RowWriter<'_>, call: &ApiCallRef<'_>, names: &mut Interner) {
    let length_ns = call.end_ns.saturating_sub(call.start_ns);
    row.put(common(call.thread, call.start_ns, length_ns, call.place))
        .put([
            call.api.cell(),
            Plain(names.name(call.name)),
            Delta(call.correlation),
        ]);
}

pub fn gpu_op(row: &mut RowWriter<'_>, op: &GpuOpRef<'_>, stack: Cell, names: &mut Interner) {
    let mut work = [Plain(0); WORK_COLUMNS];
    match op.work {
        GpuWork::Kernel {
            name,
            grid,
            block,
            registers_per_thread,
            shared_memory_bytes,
        } => {
            work[..2].copy_from_slice(&[Plain(KERNEL), Plain(names.name(name))]);
            let resources = [registers_per_thread, shared_memory_bytes];
            let values = grid.iter().chain(block).chain(resources);
            for (cell, &value) in work[2..].iter_mut().zip(values) {
                *cell = Plain(value.into());
            }
        }
        GpuWork::Copy {
            direction,
            source,
            destination,
            bytes,
            peers,
        } => work[..7].copy_from_slice(&[
            Plain(COPY),
            Plain(*bytes),
            direction.cell(),
            source.cell(),
            destination.cell(),
            optional(peers.map(|[from, _]| from)),
            optional(peers.map(|[_, to]| to)),
        ]),
        GpuWork::Memset { bytes } => work[..2].copy_from_slice(&[Plain(MEMSET), Plain(*bytes)]),
    }
    let length_ns = op.end_ns.saturating_sub(op.start_ns);
    row.put(common(op.process, op.start_ns, length_ns, op.place))
        .put([op.device, op.context, op.stream].map(|id| Plain(id.into())))
        .put([Delta(op.correlation)])
        .put(work)
        .put([
            stack,
            Plain(op.graph.map_or(0, |at| at.graph.into())),
            Delta(op.graph.map_or(0, |at| at.node)),
        ])
        .put(op.collective.map_or([Plain(0); 8], |collective| {
            [
                names.name(&collective.name) + 1,
                names.name(&collective.group),
                names.name(&collective.ranks),
                collective.size.into(),
                optional_number(collective.bytes),
                optional_number(collective.elements[0]),
                optional_number(collective.elements[1]),
                optional_text(&collective.element_type, names),
            ]
            .map(Plain)
        }));
}

pub fn synchronization(row: &mut RowWriter<'_>, sync: &Synchronization) {
    let length_ns = sync.end_ns.saturating_sub(sync.start_ns);
    row.put(common(sync.thread, sync.start_ns, length_ns, sync.place))
        .put([
            sync.kind.cell(),
            Plain(sync.context.into()),
            optional(sync.stream),
            optional(sync.cuda_event),
            Delta(sync.correlation),
            optional(sync.awaited.map(|record| record.stream)),
            Delta(sync.awaited.map_or(0, |record| record.correlation)),
        ]);
}

pub fn allocation(row: &mut RowWriter<'_>, change: &Allocation, stack: Cell) {
    row.put(common(change.process, change.time_ns, 0, change.place))
        .put([
            Plain(change.is_release.into()),
            Plain(change.device.into()),
            change.memory.cell(),
            Delta(change.address),
            Plain(change.bytes),
            stack,
            change.details.allocator.cell(),
            Plain(change.details.is_in_backward.into()),
            Delta(change.details.allocated_bytes),
            Delta(change.details.reserved_bytes),
        ])
        .put(autograd(change.details.autograd));
}

pub fn call(row: &mut RowWriter<'_>, call: &Call, stack: Cell, names: &mut Interner) {
    let length_ns = call.end_ns.saturating_sub(call.start_ns);
    let counts: [Cell; MOST_COUNTERS] =
        std::array::from_fn(|index| Plain(call.counts.get(index).copied().unwrap_or(0)));
    row.put(common(call.thread, call.start_ns, length_ns, call.place))
        .put([
            call.kind.cell(),
            Plain(names.name(&call.name)),
            Plain(names.name(&call.shapes)),
            Plain(optional_number(call.sequence)),
            stack,
            Plain(call.is_cut.into()),
            Plain(call.counts.len() as u64),
        ])
        .put(counts)
        .put([&call.types, &call.values].map(|text| Plain(optional_text(text, names))));
}

pub fn reading(row: &mut RowWriter<'_>, reading: &Reading) {
    let (metric, index, gauge) = match reading.metric {
        Metric::ResidentBytes => (RESIDENT_BYTES, 0, Plain(0)),
        Metric::PerfEvent(index) => (PERF_EVENT, index.into(), Plain(0)),
        Metric::Gpu(index, gauge) => (GPU_GAUGE, index.into(), gauge.cell()),
        Metric::Tokens(phase) => (TOKENS, 0, phase.cell()),
        Metric::Memory(level) => (MEMORY, 0, level.cell()),
    };
    row.put(common(reading.process, reading.time_ns, 0, reading.place))
        .put([Plain(metric), Plain(index), Plain(reading.value), gauge]);
}

/// `None` for a kind of event that only a newer profd knows.
pub fn decode(
    table: u32,
    mut row: RowReader<'_>,
    names: &mut Dictionary,
) -> Result<Option<Event>, Malformed> {
    let (owner, start_ns, length_ns) = (row.u32(), row.u64(), row.u64());
    let end_ns = start_ns.saturating_add(length_ns);
    let (cycle, stepper, number) = (row.u32(), row.optional_u32(), row.u64());
    let step = stepper.map(|process| StepId { process, number });
    let place = StepPosition { cycle, step };
    Ok(match table {
        SAMPLE => Some(Event::Sample(Sample {
            thread: owner,
            time_ns: start_ns,
            weight_ns: length_ns,
            cpu: row.u32(),
            stack: names.stack(row.u64())?,
            outcome: Coded::from_code(row.u64()),
            autograd: decode_autograd(&mut row),
            place,
        })),
        NODE_MADE => Some(Event::NodeMade(NodeMade {
            thread: owner,
            time_ns: start_ns,
            node: row.u64(),
            stack: names.stack(row.u64())?,
            place,
        })),
        REQUEST => Some(Event::Request(Request {
            thread: owner,
            start_ns,
            end_ns,
            id: row.u32(),
            name: names.string(row.u64()),
            function: names.string(row.u64()),
            is_partial: row.u64() != 0,
            is_end_sampled: row.u64() != 0,
            is_coroutine: row.u64() != 0,
            place,
        })),
        REQUEST_PART => Some(Event::RequestPart(RequestPart {
            thread: owner,
            start_ns,
            end_ns,
            request: row.u32(),
            awaits: names.stack(row.u64())?,
            place,
        })),
        WAIT => Some(Event::Wait(Wait {
            thread: owner,
            start_ns,
            end_ns,
            state: Coded::from_code(row.u64()),
            stack: names.stack(row.u64())?,
            outcome: Coded::from_code(row.u64()),
            waker: row.optional_u32(),
            autograd: decode_autograd(&mut row),
            place,
        })),
        RANGE => Some(Event::Range(Range {
            thread: owner,
            start_ns,
            end_ns,
            name: names.string(row.u64()),
            domain: decode_optional_text(row.u64(), names),
            place,
        })),
        API_CALL => Some(Event::ApiCall(ApiCall {
            thread: owner,
            start_ns,
            end_ns,
            api: Coded::from_code(row.u64()),
            name: names.string(row.u64()),
            correlation: row.u64(),
            place,
        })),
        GPU_OP => {
            let (device, context, stream) = (row.u32(), row.u32(), row.u32());
            let correlation = row.u64();
            let work = std::array::from_fn(|_| row.u64());
            let launch_stack = names.stack(row.u64())?;
            let (graph, node) = (row.u32(), row.u64());
            let collective = row.u64().checked_sub(1).map(|name| {
                Arc::new(Collective {
                    name: names.string(name),
                    group: names.string(row.u64()),
                    ranks: names.string(row.u64()),
                    size: row.u32(),
                    bytes: row.u64().checked_sub(1),
                    elements: [(); 2].map(|()| row.u64().checked_sub(1)),
                    element_type: decode_optional_text(row.u64(), names),
                })
            });
            decode_work(work, names).map(|work| {
                Event::GpuOp(GpuOp {
                    process: owner,
                    device,
                    context,
                    stream,
                    start_ns,
                    end_ns,
                    correlation,
                    work,
                    graph: (graph != 0).then_some(GraphNode { graph, node }),
                    collective,
                    launch_stack,
                    place,
                })
            })
        }
        SYNCHRONIZATION => Some(Event::Synchronization(Synchronization {
            thread: owner,
            start_ns,
            end_ns,
            kind: Coded::from_code(row.u64()),
            context: row.u32(),
            stream: row.optional_u32(),
            cuda_event: row.optional_u32(),
            correlation: row.u64(),
            awaited: row.optional_u32().map(|stream| EventRecord {
                stream,
                correlation: row.u64(),
            }),
            place,
        })),
        CALL => Some(Event::Call(Call {
            thread: owner,
            start_ns,
            end_ns,
            kind: Coded::from_code(row.u64()),
            name: names.string(row.u64()),
            shapes: names.string(row.u64()),
            sequence: row.u64().checked_sub(1),
            callers: names.stack(row.u64())?,
            is_cut: row.u64() != 0,
            counts: {
                let used = row.u64().min(MOST_COUNTERS as u64) as usize;
                [(); MOST_COUNTERS].map(|()| row.u64())[..used].to_vec()
            },
            types: decode_optional_text(row.u64(), names),
            values: decode_optional_text(row.u64(), names),
            place,
        })),
        READING => {
            let (metric, index, value) = (row.u64(), row.u32(), row.u64());
            let metric = match metric {
                RESIDENT_BYTES => Metric::ResidentBytes,
                PERF_EVENT => Metric::PerfEvent(index),
                GPU_GAUGE => Metric::Gpu(index, Coded::from_code(row.u64())),
                TOKENS => Metric::Tokens(Coded::from_code(row.u64())),
                MEMORY => Metric::Memory(Coded::from_code(row.u64())),
                _ => return Ok(None),
            };
            Some(Event::Reading(Reading {
                process: owner,
                time_ns: start_ns,
                metric,
                value,
                place,
            }))
        }
        ALLOCATION => {
            let (is_release, device) = (row.u64() != 0, row.u32());
            let memory = Coded::from_code(row.u64());
            Some(Event::Allocation(Allocation {
                process: owner,
                time_ns: start_ns,
                is_release,
                device,
                memory,
                address: row.u64(),
                bytes: row.u64(),
                stack: names.stack(row.u64())?,
                details: AllocationDetails {
                    allocator: match (Coded::from_code(row.u64()), memory) {
                        // CUDA hands out no such memory, so the capture lacks the column.
                        (Allocator::Cuda, MemoryKind::Pageable) => Allocator::Tensors,
                        (allocator, _) => allocator,
                    },
                    is_in_backward: row.u64() != 0,
                    allocated_bytes: row.u64(),
                    reserved_bytes: row.u64(),
                    autograd: decode_autograd(&mut row),
                },
                place,
            }))
        }
        _ => None,
    })
}

fn decode_work(cells: [u64; WORK_COLUMNS], names: &Dictionary) -> Option<GpuWork> {
    match cells {
        [KERNEL, name, gx, gy, gz, bx, by, bz, registers, shared] => Some(GpuWork::Kernel {
            name: names.string(name),
            grid: [gx, gy, gz].map(|size| size as u32),
            block: [bx, by, bz].map(|size| size as u32),
            registers_per_thread: registers as u32,
            shared_memory_bytes: shared as u32,
        }),
        [COPY, bytes, direction, source, destination, from, to, ..] => Some(GpuWork::Copy {
            bytes,
            direction: Coded::from_code(direction),
            source: Coded::from_code(source),
            destination: Coded::from_code(destination),
            peers: (from != 0 && to != 0).then(|| [from, to].map(|device| (device - 1) as u32)),
        }),
        [MEMSET, bytes, ..] => Some(GpuWork::Memset { bytes }),
        _ => None,
    }
}
