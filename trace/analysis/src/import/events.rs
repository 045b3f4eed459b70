//! Turns sorted rows into a capture's events.

use std::sync::Arc;

use profd_capture::model::{
    Allocation, Api, ApiCall, Call, CallKind, Event, GpuOp, GpuWork, MemoryKind, Range, Stack,
    SyncKind, Synchronization,
};
use profd_capture::names;
use profd_frameworks::communicates;
use rustc_hash::FxHashMap;

use super::fields::COLLECTIVE_KEYS;
use super::processes::ImportedProcesses;
use super::rows::{self, CollectiveTexts, OperatorDetail, RawEvent, Setting};
use crate::IndexSet;
use crate::collectives::{Collectives, Message};
use crate::nesting::{Nesting, python_frame};

pub struct Events<'a> {
    imported: &'a ImportedProcesses,
    texts: &'a [Arc<str>],
    settings: IndexSet<Setting>,
    /// Shapes and callers.
    operator_details: Vec<(Arc<str>, Stack)>,
    nesting: Nesting,
    /// By setting, and by an operator's detail.
    messages: Vec<Option<Message>>,
    operator_messages: Vec<Option<Message>>,
    /// By thread: the message of its last operator that has one, and that operator's end.
    open_messages: FxHashMap<u32, (Message, u64)>,
    pub collectives: Collectives,
}

impl<'a> Events<'a> {
    pub fn new(
        imported: &'a ImportedProcesses,
        texts: &'a [Arc<str>],
        settings: IndexSet<Setting>,
        operator_details: IndexSet<OperatorDetail>,
    ) -> Self {
        let mut stacks = FxHashMap::<u32, Stack>::default();
        let detail = |&OperatorDetail {
                          shapes, callers, ..
                      }| {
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
        let message = |collective: Option<CollectiveTexts>| {
            let values = collective?.map(|text| texts[text as usize].clone());
            let pairs = COLLECTIVE_KEYS.into_iter().zip(values);
            Some(pairs.filter(|(_, value)| !value.is_empty()).collect())
        };
        Self {
            messages: settings.iter().map(|one| message(one.collective)).collect(),
            operator_messages: operator_details
                .iter()
                .map(|one| message(one.collective))
                .collect(),
            open_messages: FxHashMap::default(),
            collectives: Collectives::default(),
            imported,
            texts,
            settings,
            operator_details: operator_details.iter().map(detail).collect(),
            nesting: Nesting::default(),
        }
    }

    pub fn convert(&mut self, row: &RawEvent) -> Event {
        let (thread, process) = (row.thread, self.imported.process(row.thread));
        let (start_ns, end_ns) = self.imported.times(row.span);
        let place = self
            .imported
            .place(process, self.imported.times(row.anchor).0);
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
                    awaited: None,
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
                    collective: None,
                    launch_stack: self.nesting.stack(thread),
                    place,
                })
            }
        };
        self.note_collective(row, &event);
        self.nesting.enter(&event, None);
        event
    }

    /// ROCm describes a collective only on the operator around its launch.
    fn note_collective(&mut self, row: &RawEvent, event: &Event) {
        if row.kind == rows::OPERATOR
            && let Some(message) = &self.operator_messages[row.detail as usize]
        {
            let open = (message.clone(), event.times().1);
            self.open_messages.insert(row.thread, open);
        }
        let Event::GpuOp(op) = event else { return };
        let launched_ns = self.imported.times(row.anchor).0;
        let open = self.open_messages.get(&row.thread);
        let around = open.filter(|open| launched_ns < open.1 && communicates(&op.work));
        let own = self.messages[row.detail as usize].as_ref();
        if let Some(message) = own.or(around.map(|open| &open.0)) {
            self.collectives.insert(op, message.clone());
        }
    }
}

fn work(row: &RawEvent, name: Arc<str>, setting: &Setting) -> GpuWork {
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
