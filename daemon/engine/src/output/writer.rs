//! A session's own thread: it symbolizes stacks, encodes the capture, and waits for the sink.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

use profd_capture::Encoder;
use profd_capture::model::{Event, StepPosition};
use profd_capture::proto::{End, Note, record::Kind};
use profd_symbols::Detail;

use super::gpu_run::GpuRun;
use crate::plan::{Plan, Retention};
use crate::priority::Crew;
use crate::sink::{Finished, Sink, Update};
use crate::stacks::{LaunchStack, RawStack, StackEncoder};

/// A batch of this many events is sent at once. It stays in the CPU's cache, and is too small for the
/// allocator to map memory for it.
pub(super) const LARGEST_BATCH: usize = 512;
/// What a kill of the profiler can lose.
const BETWEEN_CHUNKS: Duration = Duration::from_millis(200);
/// A ring is flushed when it is read, and larger chunks cost it less.
const BETWEEN_CHUNKS_OF_A_RING: Duration = Duration::from_secs(10);

/// A message that is slow to work out, which the writer therefore does.
pub(crate) type LateText = Box<dyn FnOnce() -> String + Send>;

/// Records that the writer works out, or waits for.
pub(crate) type LateRecords = Box<dyn FnOnce() -> Vec<Kind> + Send>;

/// The stack that an event will get.
#[derive(Clone)]
pub(crate) enum Frames {
    None,
    Unwound(Arc<RawStack>),
    /// Only Python frames, which take little memory.
    Python(Arc<RawStack>),
    Launch(Arc<LaunchStack>),
}

pub(super) enum Unsymbolized {
    Event(Event, Frames),
    Gpu(GpuRun, StepPosition),
}

pub(super) enum Item {
    /// With their bytes, and the total from which to take those once they are written.
    Events(Vec<Unsymbolized>, usize, Arc<AtomicUsize>),
    Records(LateRecords),
    Update(Update),
    Flush,
    EndSegment,
    /// With a kind, it also goes into the capture as a note.
    Message(Option<&'static str>, LateText),
    /// With the time of the end, and why the results are not whole.
    Finish(Finished, u64, Option<LateText>),
}

/// The thread ends when the queue is dropped.
pub(super) fn start(
    sink: Arc<dyn Sink>,
    plan: &Plan,
    emptied: mpsc::SyncSender<Vec<Unsymbolized>>,
    crew: Crew,
) -> std::io::Result<mpsc::Sender<Item>> {
    let (items, queue) = mpsc::channel();
    let writer = Writer {
        encoder: Encoder::new(),
        stacks: StackEncoder::default(),
        sink,
        emptied,
        detail: plan.collectors.detail,
    };
    let between_chunks = match plan.retention {
        Retention::Stream => BETWEEN_CHUNKS,
        Retention::Ring { .. } => BETWEEN_CHUNKS_OF_A_RING,
    };
    let thread = std::thread::Builder::new().name("output".into());
    thread.spawn(move || {
        crew.include(|| writer.run(&queue, between_chunks));
        crate::release_memory();
    })?;
    Ok(items)
}

struct Writer {
    encoder: Encoder,
    stacks: StackEncoder,
    sink: Arc<dyn Sink>,
    emptied: mpsc::SyncSender<Vec<Unsymbolized>>,
    detail: Detail,
}

impl Writer {
    fn run(mut self, queue: &mpsc::Receiver<Item>, between_chunks: Duration) {
        let mut next_chunk = Instant::now();
        loop {
            match queue.recv_timeout(next_chunk.saturating_duration_since(Instant::now())) {
                Ok(item) => self.handle(item),
                Err(mpsc::RecvTimeoutError::Timeout) => {}
                Err(mpsc::RecvTimeoutError::Disconnected) => return self.flush(),
            }
            if Instant::now() >= next_chunk {
                self.flush();
                next_chunk = Instant::now() + between_chunks;
            }
        }
    }

    fn handle(&mut self, item: Item) {
        match item {
            Item::Events(mut events, bytes, total) => {
                for event in &mut events {
                    match event {
                        Unsymbolized::Event(event, frames) => self.push_with(event, frames),
                        Unsymbolized::Gpu(run, place) => {
                            run.encode(*place, &mut self.encoder);
                            self.flush_if_full();
                        }
                    }
                }
                events.clear();
                if events.capacity() <= LARGEST_BATCH {
                    let _ = self.emptied.try_send(events);
                }
                total.fetch_sub(bytes, Ordering::Relaxed);
            }
            Item::Records(records) => {
                (records().into_iter()).for_each(|record| self.push(&Event::Record(record)));
            }
            Item::Update(update) => self.sink.deliver(update),
            Item::Flush => {
                self.flush();
                self.sink.deliver(Update::Flushed);
            }
            Item::EndSegment => {
                self.flush();
                (self.encoder, self.stacks) = Default::default();
                self.sink.deliver(Update::SegmentEnded);
                crate::release_memory();
            }
            Item::Message(kind, text) => {
                let text = text();
                self.sink.deliver(Update::Message(text.clone()));
                if let Some(kind) = kind.map(str::to_owned) {
                    self.push(&Event::Record(Kind::Note(Note { kind, text })));
                }
            }
            Item::Finish(mut finished, time_ns, cause) => {
                finished.message = cause.map(|cause| cause()).unwrap_or_default();
                self.push(&Event::Record(Kind::End(End {
                    reason: finished.reason.into(),
                    message: finished.message.clone(),
                    time_ns,
                })));
                self.flush();
                self.sink.deliver(Update::Finished(finished));
            }
        }
    }

    fn push_with(&mut self, event: &mut Event, frames: &Frames) {
        let (encoder, stacks) = (&mut self.encoder, &mut self.stacks);
        let stack = match (frames, &mut *event) {
            (Frames::Unwound(raw), Event::Wait(wait)) => stacks.of_wait(encoder, raw, wait.state),
            (Frames::Unwound(raw) | Frames::Python(raw), _) => stacks.of(encoder, raw, self.detail),
            (Frames::Launch(launch), Event::Allocation(change)) => {
                change.stack = launch.symbolize().clone();
                return self.push(event);
            }
            _ => return self.push(event),
        };
        encoder.push_with(event, stack);
        self.flush_if_full();
    }

    fn push(&mut self, event: &Event) {
        self.encoder.push(event);
        self.flush_if_full();
    }

    fn flush_if_full(&mut self) {
        if self.encoder.is_full() {
            self.flush();
        }
    }

    fn flush(&mut self) {
        self.stacks.release_stacks();
        let bytes = self.encoder.flush();
        if !bytes.is_empty() {
            self.sink.deliver(Update::Chunk(bytes));
        }
    }
}
