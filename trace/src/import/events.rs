//! Turns sorted rows into a capture's events.

use std::sync::Arc;

use rustc_hash::FxHashMap;

use super::cast::Cast;
use super::fields::COLLECTIVE_KEYS;
use super::rows::{self, Row, Setting};
use crate::model::{
    Allocation, Api, ApiCall, Call, CallKind, Event, GpuOp, GpuWork, MemoryKind, Range, Stack,
    SyncKind, Synchronization,
};
use crate::names;
use crate::nesting::{Nesting, python_frame};
use crate::recording::{Collectives, Message};

pub struct Events<'a> {
    cast: &'a Cast,
    texts: &'a [Arc<str>],
    settings: Vec<Setting>,
    /// Shapes and callers.
    operator_details: Vec<(Arc<str>, Stack)>,
    nesting: Nesting,
    /// By setting.
    messages: Vec<Option<Message>>,
    pub collectives: Collectives,
}

impl<'a> Events<'a> {
    pub fn new(
        cast: &'a Cast,
        texts: &'a [Arc<str>],
        settings: Vec<Setting>,
        operator_details: Vec<(u32, u32)>,
    ) -> Self {
        let mut stacks = FxHashMap::<u32, Stack>::default();
        let detail = |(shapes, callers): (u32, u32)| {
            let shapes = texts[shapes as usize].replace([' ', '\t', '\r', '\n', '"'], "");
            let callers = stacks.entry(callers).or_insert_with(|| {
                let outermost_first = texts[callers as usize].rsplit(';');
                (outermost_first
                    .filter(|frame| !frame.is_empty())
                    .map(python_frame))
                .collect()
            });
            (shapes.into(), callers.clone())
        };
        let message = |setting: &Setting| {
            let values = setting.collective?.map(|text| texts[text as usize].clone());
            let pairs = COLLECTIVE_KEYS.into_iter().zip(values);
            Some(pairs.filter(|(_, value)| !value.is_empty()).collect())
        };
        Self {
            messages: settings.iter().map(message).collect(),
            collectives: Collectives::default(),
            cast,
            texts,
            settings,
            operator_details: operator_details.into_iter().map(detail).collect(),
            nesting: Nesting::default(),
        }
    }

    pub fn convert(&mut self, row: &Row) -> Event {
        let (thread, process) = (row.thread, self.cast.process(row.thread));
        let (start_ns, end_ns) = self.cast.times(row.span);
        let place = self.cast.place(process, self.cast.times(row.anchor).0);
        let name = self.texts[row.name as usize].clone();
        let event = match row.kind {
            rows::RANGE => Event::Range(Range {
                thread,
                start_ns,
                end_ns,
                name,
                domain: Arc::default(),
                place,
            }),
            rows::PYTHON | rows::OPERATOR => {
                let (kind, (shapes, callers), sequence) = match row.kind {
                    rows::PYTHON => (CallKind::Python, Default::default(), None),
                    _ => (
                        CallKind::Operator,
                        self.operator_details[row.detail as usize].clone(),
                        row.amount.try_into().ok(),
                    ),
                };
                Event::Call(Call {
                    is_cut: false,
                    counts: Vec::new(),
                    thread,
                    start_ns,
                    end_ns,
                    kind,
                    name,
                    shapes,
                    sequence,
                    callers,
                    place,
                })
            }
            rows::RUNTIME | rows::DRIVER => Event::ApiCall(ApiCall {
                thread,
                start_ns,
                end_ns,
                api: if row.kind == rows::DRIVER {
                    Api::Driver
                } else {
                    Api::Runtime
                },
                name,
                correlation: row.correlation,
                place,
            }),
            rows::SYNC => {
                let setting = &self.settings[row.detail as usize];
                Event::Synchronization(Synchronization {
                    thread,
                    start_ns,
                    end_ns,
                    kind: sync_kind(&name),
                    context: setting.context,
                    stream: setting.stream,
                    cuda_event: setting.cuda_event,
                    correlation: row.correlation,
                    place,
                })
            }
            rows::HOST_MEMORY | rows::DEVICE_MEMORY => {
                self.nesting.advance(thread, start_ns);
                Event::Allocation(Allocation {
                    process,
                    time_ns: start_ns,
                    is_release: row.amount < 0,
                    device: row.detail,
                    memory: match row.kind {
                        rows::HOST_MEMORY => MemoryKind::Pageable,
                        _ => MemoryKind::Device,
                    },
                    address: row.span.length_ns,
                    bytes: row.amount.unsigned_abs(),
                    stack: self.nesting.stack(thread),
                    place,
                })
            }
            _ => {
                let setting = &self.settings[row.detail as usize];
                Event::GpuOp(GpuOp {
                    process,
                    device: setting.device,
                    context: setting.context,
                    stream: setting.stream.unwrap_or(0),
                    start_ns,
                    end_ns,
                    correlation: row.correlation,
                    work: work(row, name, setting),
                    graph: setting.graph,
                    launch_stack: self.nesting.stack(thread),
                    place,
                })
            }
        };
        if let Event::GpuOp(op) = &event
            && let Some(message) = &self.messages[row.detail as usize]
        {
            self.collectives.insert(op, message.clone());
        }
        self.nesting.enter(&event, None);
        event
    }
}

fn work(row: &Row, name: Arc<str>, setting: &Setting) -> GpuWork {
    let bytes = row.amount.max(0) as u64;
    match row.kind {
        rows::MEMSET => GpuWork::Memset { bytes },
        rows::COPY => {
            let (direction, source, destination) = names::parse_copy(&name);
            GpuWork::Copy {
                direction,
                source,
                destination,
                bytes,
                peers: setting.peers,
            }
        }
        _ => GpuWork::Kernel {
            name,
            grid: setting.grid,
            block: setting.block,
            registers_per_thread: setting.registers_per_thread,
            shared_memory_bytes: setting.shared_memory_bytes,
        },
    }
}

fn sync_kind(name: &str) -> SyncKind {
    match name {
        "Context Sync" => SyncKind::Context,
        "Stream Sync" => SyncKind::Stream,
        "Event Sync" => SyncKind::Event,
        "Stream Wait Event" => SyncKind::StreamWaitsForEvent,
        _ => SyncKind::Unknown,
    }
}
