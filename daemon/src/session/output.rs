//! A session's own thread: it names stacks, encodes the capture, and waits for the client.
//!
//! The engine never waits for it. If it falls too far behind, events are dropped and counted.

use std::collections::HashSet;
use std::ops::Range;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

use profd_trace::capture::Encoder;
use profd_trace::model::{Event, Place, Sample, Wait};
use profd_trace::proto::{Counter, End, Note, record::Kind};

use super::Sink;
use super::undecided::{self, Decision};
use crate::api::proto::{self, record_response::Kind as Response};
use crate::stack::RawStack;

/// What a kill of the profiler can lose.
const BETWEEN_CHUNKS: Duration = Duration::from_millis(200);
/// The always-on buffer is flushed when it is read, and larger chunks cost it less.
const BETWEEN_BACKGROUND_CHUNKS: Duration = Duration::from_secs(10);
/// Stacks come in batches. Sleeping through one spares the engine a wake-up for each stack.
const REST_OF_A_BATCH: Duration = Duration::from_millis(2);
const LARGEST_BACKLOG_BYTES: usize = 128 << 20;
const STACK_BYTES: usize = 4096;

/// A message that is slow to work out.
pub(super) type LateText = Box<dyn FnOnce() -> String + Send>;

pub(super) type Piece = (Range<u64>, Place);

enum Item {
    Events(Vec<Event>),
    /// Its stack is still to be named.
    Sample(Sample, Arc<RawStack>),
    /// The same, with the pieces into which step boundaries cut it.
    Wait(Wait, Arc<RawStack>, Vec<Piece>),
    /// Events whose stacks are still to be named.
    Late(Box<dyn FnOnce() -> Vec<Event> + Send>),
    Decision(Decision),
    Response(Response),
    Flush,
    BeginCapture,
    /// With a kind, it also goes into the capture.
    Message(Option<&'static str>, LateText),
    Finish(proto::Finished, u64, Option<LateText>),
}

pub(super) struct Output {
    items: mpsc::Sender<(Item, usize)>,
    backlog_bytes: Arc<AtomicUsize>,
    held_bytes: Arc<AtomicUsize>,
    client: Arc<dyn Sink>,
    noted: HashSet<&'static str>,
}

impl Output {
    pub fn start(client: Arc<dyn Sink>, is_background: bool) -> std::io::Result<Self> {
        let (items, queue) = mpsc::channel();
        let backlog_bytes = Arc::new(AtomicUsize::new(0));
        let held_bytes = Arc::new(AtomicUsize::new(0));
        let writer = Writer {
            decision: Decision::default(),
            held: Vec::new(),
            held_bytes: Arc::clone(&held_bytes),
            encoder: Encoder::new(),
            client: client.clone(),
            backlog_bytes: Arc::clone(&backlog_bytes),
        };
        let thread = std::thread::Builder::new().name("output".into());
        let between_chunks = match is_background {
            true => BETWEEN_BACKGROUND_CHUNKS,
            false => BETWEEN_CHUNKS,
        };
        thread.spawn(move || {
            if is_background {
                crate::binary::do_without_lines();
            }
            writer.run(&queue, between_chunks);
            crate::release_memory();
        })?;
        Ok(Self {
            items,
            backlog_bytes,
            held_bytes,
            client,
            noted: HashSet::new(),
        })
    }

    pub fn client_is_gone(&self) -> bool {
        self.client.is_gone()
    }

    pub fn failure(&self) -> Option<String> {
        self.client.failure().map(str::to_owned)
    }

    /// Delivers what it has, and then `Ready`.
    pub fn flush(&self) {
        self.send(Item::Flush, 0);
    }

    /// Delivers `Finished`. The next chunk begins with the header of a file.
    pub fn begin_capture(&self) {
        self.send(Item::BeginCapture, 0);
    }

    /// Returns whether there was room.
    pub fn sample(&self, sample: Sample, stack: &Arc<RawStack>) -> bool {
        self.offer(Item::Sample(sample, Arc::clone(stack)), STACK_BYTES)
    }

    /// Returns whether there was room. Waits can be far more numerous, so they leave half of it.
    pub fn wait(
        &self,
        wait: Wait,
        stack: &Arc<RawStack>,
        is_own_stack: bool,
        pieces: Vec<Piece>,
    ) -> bool {
        let bytes =
            size_of::<Item>() + size_of_val(&*pieces) + usize::from(is_own_stack) * STACK_BYTES;
        self.backlog_bytes.load(Ordering::Relaxed) < LARGEST_BACKLOG_BYTES / 2
            && self.send(Item::Wait(wait, Arc::clone(stack), pieces), bytes)
    }

    /// Returns whether there was room.
    pub fn events(&self, events: Vec<Event>) -> bool {
        let bytes = events.len() * size_of::<Event>();
        self.offer(Item::Events(events), bytes)
    }

    /// Returns whether there was room for the `count` events that `make` will give.
    pub fn late_events(
        &self,
        count: usize,
        make: impl FnOnce() -> Vec<Event> + Send + 'static,
    ) -> bool {
        self.offer(Item::Late(Box::new(make)), count * size_of::<Event>())
    }

    pub fn record(&self, record: Kind) {
        self.send(
            Item::Events(vec![Event::Record(record)]),
            size_of::<Event>(),
        );
    }

    pub fn count(&self, name: &str, increase: u64) {
        let name = name.to_owned();
        self.record(Kind::Counter(Counter { name, increase }));
    }

    /// Tells the user now, and the capture's readers later. Only the first of each kind is kept.
    pub fn note(&mut self, kind: &'static str, text: impl FnOnce() -> String) {
        if self.noted.insert(kind) {
            let text = text();
            self.late_note(kind, Box::new(|| text));
        }
    }

    pub fn late_note(&self, kind: &'static str, text: LateText) {
        self.send(Item::Message(Some(kind), text), 0);
    }

    /// Tells the user of something that may yet turn out well.
    pub fn message(&self, text: LateText) {
        self.send(Item::Message(None, text), 0);
    }

    pub fn respond(&self, response: Response) {
        self.send(Item::Response(response), 0);
    }

    /// `cause` says why the results are not whole.
    pub fn finish(self, finished: proto::Finished, time_ns: u64, cause: Option<LateText>) {
        self.send(Item::Finish(finished, time_ns, cause), 0);
    }

    /// Lets go of the events that were held for it.
    pub fn decide(&self, decision: Decision) {
        self.send(Item::Decision(decision), 0);
    }

    pub fn holds_too_much(&self) -> bool {
        self.held_bytes.load(Ordering::Relaxed) > LARGEST_BACKLOG_BYTES
    }

    pub fn is_behind(&self) -> bool {
        self.backlog_bytes.load(Ordering::Relaxed) > LARGEST_BACKLOG_BYTES
    }

    fn offer(&self, item: Item, bytes: usize) -> bool {
        !self.is_behind() && self.send(item, bytes)
    }

    fn send(&self, item: Item, bytes: usize) -> bool {
        self.backlog_bytes.fetch_add(bytes, Ordering::Relaxed);
        self.items.send((item, bytes)).is_ok()
    }
}

struct Writer {
    decision: Decision,
    /// Events whose places are still undecided.
    held: Vec<Event>,
    held_bytes: Arc<AtomicUsize>,
    encoder: Encoder,
    client: Arc<dyn Sink>,
    backlog_bytes: Arc<AtomicUsize>,
}

impl Writer {
    fn run(mut self, queue: &mpsc::Receiver<(Item, usize)>, between_chunks: Duration) {
        let mut next_chunk = Instant::now();
        loop {
            let next = queue.try_recv().or_else(|_| {
                let next = queue.recv_timeout(next_chunk.saturating_duration_since(Instant::now()));
                if matches!(next, Ok((Item::Sample(..) | Item::Wait(..), _))) {
                    std::thread::sleep(REST_OF_A_BATCH);
                }
                next
            });
            match next {
                Ok((item, bytes)) => {
                    self.handle(item);
                    self.backlog_bytes.fetch_sub(bytes, Ordering::Relaxed);
                }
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
            Item::Events(events) => events.iter().for_each(|event| self.push(event)),
            Item::Sample(sample, raw) => {
                let stack = raw.name(None);
                self.push(&Event::Sample(Sample { stack, ..sample }));
            }
            Item::Wait(wait, raw, pieces) => {
                let stack = raw.name(Some(wait.state));
                for (piece, place) in pieces {
                    self.push(&Event::Wait(Wait {
                        start_ns: piece.start,
                        end_ns: piece.end,
                        stack: Arc::clone(&stack),
                        waker: wait.waker.filter(|_| piece.end == wait.end_ns),
                        place,
                        ..wait
                    }));
                }
            }
            Item::Late(make) => make().iter().for_each(|event| self.push(event)),
            Item::Decision(decision) => {
                self.decision.extend(decision);
                self.held_bytes.store(0, Ordering::Relaxed);
                std::mem::take(&mut self.held)
                    .iter()
                    .for_each(|event| self.push(event));
            }
            Item::Response(response) => self.respond(response),
            Item::Flush => {
                self.flush();
                self.respond(Response::Ready(proto::Ready {}));
            }
            Item::BeginCapture => {
                self.flush();
                self.encoder = Encoder::new();
                self.respond(Response::Finished(proto::Finished::default()));
                crate::release_memory();
            }
            Item::Message(kind, text) => {
                let text = text();
                self.respond(Response::Message(text.clone()));
                if let Some(kind) = kind.map(str::to_owned) {
                    self.push(&Event::Record(Kind::Note(Note { kind, text })));
                }
            }
            Item::Finish(mut finished, time_ns, cause) => {
                finished.message = cause.map(|cause| cause()).unwrap_or_default();
                self.push(&Event::Record(Kind::End(End {
                    reason: finished.reason.clone(),
                    message: finished.message.clone(),
                    time_ns,
                })));
                self.flush();
                self.respond(Response::Finished(finished));
            }
        }
    }

    fn hold(&mut self, event: &Event) {
        let has_stack = matches!(event, Event::Sample(_) | Event::Wait(_));
        let bytes = size_of::<Event>() + usize::from(has_stack) * STACK_BYTES;
        self.held_bytes.fetch_add(bytes, Ordering::Relaxed);
        self.held.push(event.clone());
    }

    fn push(&mut self, event: &Event) {
        if undecided::origin(event).is_some() {
            return match self.decision.apply(event) {
                Some(kept) => kept.iter().for_each(|event| self.push(event)),
                None => self.hold(event),
            };
        }
        self.encoder.push(event);
        if self.encoder.is_full() {
            self.flush();
        }
    }

    fn flush(&mut self) {
        let bytes = self.encoder.flush();
        if !bytes.is_empty() {
            self.respond(Response::Chunk(bytes));
        }
    }

    fn respond(&self, response: Response) {
        self.client.deliver(response);
    }
}
