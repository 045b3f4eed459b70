//! A session's capture on its way out. Events leave the engine's thread here, in batches.
//!
//! The engine never waits for the writer. If that falls too far behind, events are dropped and counted.

mod gpu_run;
mod header;
mod pending;
mod writer;

use std::collections::{BTreeMap, HashSet};
use std::ops::Range;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, mpsc};

use profd_capture::Counter;
use profd_capture::model::{Event, StepPosition};
use profd_capture::proto::record::Kind;
use profd_frameworks::command_line;

pub(crate) use self::gpu_run::{GpuRun, RunKind};
pub use self::header::header;
use self::pending::{Build, PendingEvent, PendingEvents};
pub(crate) use self::writer::{Frames, LateRecords, LateText};
use self::writer::{Item, LARGEST_BATCH, Unsymbolized};
use crate::plan::{Plan, Retention};
use crate::priority::Crew;
use crate::sink::{Finished, Progress, Sink, Update};
use crate::stacks::RawStack;
use crate::steps::{Assignment, StepAssigner};
use crate::{MILLISECOND, SECOND, metrics};

const LARGEST_BACKLOG_BYTES: usize = 128 << 20;
/// The backlog counts a batch only once it is sent.
const LARGEST_BATCH_BYTES: usize = 4 << 20;
const SPARE_BATCHES: usize = 32;
const EVENT_BYTES: usize = size_of::<Unsymbolized>();
const STACK_BYTES: usize = 4096;
const BETWEEN_PROGRESS_NS: u64 = 100 * MILLISECOND;
const BETWEEN_ANCHORS_NS: u64 = 10 * SECOND;

/// The event was dropped, because the writer is too far behind.
pub(crate) struct Backlogged;

/// What has been kept so far.
#[derive(Clone, Copy, Default)]
pub(crate) struct Totals {
    pub samples: u64,
    pub gpu_records: u64,
}

pub(crate) struct Output {
    plan: Arc<Plan>,
    sink: Arc<dyn Sink>,
    items: mpsc::Sender<Item>,
    writer: Crew,
    batch: Vec<Unsymbolized>,
    batch_bytes: usize,
    /// Batches that the writer has emptied. New ones would each cost their page faults.
    spare_batches: mpsc::Receiver<Vec<Unsymbolized>>,
    /// The bytes in the batches that the writer has not finished.
    backlog_bytes: Arc<AtomicUsize>,
    pending: PendingEvents,
    /// The bytes of pending events. These events are released all at once, so they are counted apart
    /// from the backlog, where they would crowd out newer events.
    pending_bytes: Arc<AtomicUsize>,
    pub totals: Totals,
    /// The totals that the metrics have been told of.
    metered: Totals,
    /// Increases of the capture's counters that it does not have yet.
    counts: BTreeMap<Counter, u64>,
    noted: HashSet<&'static str>,
    last_id: u32,
    last_anchor_ns: u64,
    last_progress: Option<(u64, Progress)>,
}

impl Output {
    pub fn start(
        session: u64,
        plan: Arc<Plan>,
        sink: Arc<dyn Sink>,
        now_ns: u64,
    ) -> std::io::Result<Self> {
        let (emptied, spare_batches) = mpsc::sync_channel(SPARE_BATCHES);
        let writer = Crew::default();
        let mut output = Self {
            items: writer::start(Arc::clone(&sink), &plan, emptied, writer.clone())?,
            writer,
            spare_batches,
            plan,
            sink,
            batch: Vec::new(),
            batch_bytes: 0,
            backlog_bytes: Arc::default(),
            pending: PendingEvents::default(),
            pending_bytes: Arc::default(),
            totals: Totals::default(),
            metered: Totals::default(),
            counts: BTreeMap::new(),
            noted: HashSet::new(),
            last_id: 0,
            last_anchor_ns: now_ns,
            last_progress: None,
        };
        output.update(Update::Accepted(session));
        output.write_header(now_ns);
        Ok(output)
    }

    pub fn sink(&self) -> &dyn Sink {
        &*self.sink
    }

    /// An id for a process or a thread in the capture.
    pub fn new_id(&mut self) -> u32 {
        self.last_id += 1;
        self.last_id
    }

    /// Writes the event that `build` makes, now or once its step is known.
    pub fn event(
        &mut self,
        assignment: Assignment,
        frames: Frames,
        build: impl FnOnce(StepPosition) -> Event + 'static,
    ) -> Result<(), Backlogged> {
        self.span((0..0, assignment), frames, |_, place| build(place))
    }

    /// As [`Self::event`], for one that covers the part of a span that is kept.
    pub fn span(
        &mut self,
        (span, assignment): (Range<u64>, Assignment),
        frames: Frames,
        build: impl FnOnce(Range<u64>, StepPosition) -> Event + 'static,
    ) -> Result<(), Backlogged> {
        let bytes = EVENT_BYTES + usize::from(matches!(frames, Frames::Unwound(_))) * STACK_BYTES;
        self.check_room(LARGEST_BACKLOG_BYTES)?;
        match assignment {
            Assignment::Final(place) => {
                self.push(Unsymbolized::Event(build(span, place), frames), bytes)
            }
            Assignment::Pending(position) => self.hold(PendingEvent {
                position,
                build: Build::Whole(Box::new(build), frames),
                bytes,
            })?,
        }
        Ok(())
    }

    /// As [`Self::span`], but a pending wait is cut at the boundaries that turn out to lie in it.
    /// Waits can be far more numerous than other events, so they get only half of the backlog.
    pub fn wait(
        &mut self,
        (span, assignment): (Range<u64>, Assignment),
        stack: &Arc<RawStack>,
        is_new_stack: bool,
        build: impl Fn(Range<u64>, StepPosition) -> Event + 'static,
    ) -> Result<(), Backlogged> {
        let bytes = EVENT_BYTES + usize::from(is_new_stack) * STACK_BYTES;
        self.check_room(LARGEST_BACKLOG_BYTES / 2)?;
        let frames = Frames::Unwound(Arc::clone(stack));
        match assignment {
            Assignment::Final(place) => {
                self.push(Unsymbolized::Event(build(span, place), frames), bytes)
            }
            Assignment::Pending(position) => self.hold(PendingEvent {
                position,
                build: Build::Split(Box::new(build), frames),
                bytes,
            })?,
        }
        Ok(())
    }

    /// As [`Self::event`], for each of the run's records. `bytes` is its share of the batch that it holds.
    pub fn gpu_run(
        &mut self,
        assignment: Assignment,
        run: GpuRun,
        bytes: usize,
    ) -> Result<(), Backlogged> {
        let bytes = bytes.max(EVENT_BYTES);
        self.check_room(LARGEST_BACKLOG_BYTES)?;
        match assignment {
            Assignment::Final(place) => self.push(Unsymbolized::Gpu(run, place), bytes),
            Assignment::Pending(position) => self.hold(PendingEvent {
                position,
                build: Build::Gpu(run),
                bytes,
            })?,
        }
        Ok(())
    }

    /// Writes or drops the pending events whose steps have become known.
    pub fn release_pending(&mut self, steps: &StepAssigner) {
        let (kept, bytes) = self.pending.release(steps);
        if bytes > 0 {
            kept.iter().for_each(|event| self.tally(event));
            self.send(Item::Events(kept, bytes, Arc::clone(&self.pending_bytes)));
        }
    }

    /// Whether the pending boundaries must be decided now, to bound the memory that events take.
    pub fn has_too_much_pending(&self) -> bool {
        self.pending_bytes.load(Ordering::Relaxed) > LARGEST_BACKLOG_BYTES
    }

    /// Writes a record, which is never dropped.
    pub fn record(&mut self, mut record: Kind) {
        match &mut record {
            Kind::Process(process) => {
                process.command_is_screened |= self.plan.keeps_arguments;
                command_line::screen(process);
            }
            Kind::Thread(thread) => {
                thread.name = command_line::name_without_values(&thread.name).into();
            }
            _ => {}
        }
        self.push(
            Unsymbolized::Event(Event::Record(record), Frames::None),
            EVENT_BYTES,
        );
    }

    /// As [`Self::record`], for records that are slow to make. Nothing in them is screened.
    pub fn late_records(&mut self, records: LateRecords) {
        self.send(Item::Records(records));
    }

    /// Adds to a row of the `quality` view.
    pub fn count(&mut self, counter: Counter, increase: u64) {
        if increase > 0 {
            *self.counts.entry(counter).or_default() += increase;
        }
    }

    /// Counts events that were [`Backlogged`], and tells the user.
    pub fn count_backlogged(&mut self, counter: Counter, increase: u64) {
        self.count(counter, increase);
        self.note("client_too_slow", || {
            "events were dropped because they could not be named and written fast enough; \
             lower --frequency, make the steps longer with --step-every, or write to a faster disk"
                .into()
        });
    }

    /// Tells the user now, and the capture's readers later. Only the first of each kind is kept.
    pub fn note(&mut self, kind: &'static str, text: impl FnOnce() -> String) {
        if self.noted.insert(kind) {
            let text = text();
            self.late_note(kind, Box::new(|| text));
        }
    }

    pub fn late_note(&mut self, kind: &'static str, text: LateText) {
        self.send(Item::Message(Some(kind), text));
    }

    /// Tells the user of something that may yet turn out well, so it stays out of the capture.
    pub fn message(&mut self, text: LateText) {
        self.send(Item::Message(None, text));
    }

    pub fn update(&mut self, update: Update) {
        self.send(Item::Update(update));
    }

    /// Reports a new phase at once, and otherwise only now and then.
    pub fn progress(&mut self, progress: Progress, now_ns: u64) {
        let stage = |one: &Progress| (!one.awaits_boundary).then_some((one.phase, one.cycle));
        let is_recent = |(sent_ns, sent): &(u64, Progress)| {
            stage(sent) == stage(&progress) && now_ns < sent_ns + BETWEEN_PROGRESS_NS
        };
        if self.check_room(LARGEST_BACKLOG_BYTES).is_ok()
            && !self.last_progress.as_ref().is_some_and(is_recent)
        {
            self.last_progress = Some((now_ns, progress.clone()));
            self.write_counts();
            self.update(Update::Progress(progress));
        }
    }

    /// Ties the clocks together again when that is due. Returns whether a ring's next segment has
    /// begun, in which processes and threads must be declared again.
    pub fn tick(&mut self, now_ns: u64) -> bool {
        let since_anchor_ns = now_ns.saturating_sub(self.last_anchor_ns);
        match self.plan.retention {
            Retention::Ring { segment_ns } if since_anchor_ns >= segment_ns => {
                self.write_counts();
                self.send(Item::EndSegment);
                self.write_header(now_ns);
                return true;
            }
            Retention::Stream if since_anchor_ns > BETWEEN_ANCHORS_NS => {
                self.last_anchor_ns = now_ns;
                self.record(header::clock_anchor(&self.plan));
            }
            _ => {}
        }
        false
    }

    /// Delivers all that has been kept, and then [`Update::Flushed`].
    pub fn flush(&mut self) {
        self.write_counts();
        self.send(Item::Flush);
    }

    /// `cause` says why the results are not whole.
    pub fn finish(mut self, finished: Finished, time_ns: u64, cause: Option<LateText>) {
        self.write_counts();
        self.send(Item::Finish(finished, time_ns, cause));
    }

    /// Hands the events so far to the writer. Call this before the engine sleeps.
    pub fn send_batch(&mut self) {
        if !self.batch.is_empty() {
            let next = (self.spare_batches.try_recv())
                .unwrap_or_else(|_| Vec::with_capacity(self.batch.len()));
            let events = std::mem::replace(&mut self.batch, next);
            let bytes = std::mem::take(&mut self.batch_bytes);
            self.backlog_bytes.fetch_add(bytes, Ordering::Relaxed);
            let _ = (self.items).send(Item::Events(events, bytes, Arc::clone(&self.backlog_bytes)));
        }
    }

    /// Puts the writer ahead of the job, if it has a backlog, until [`Self::relax`].
    pub fn hurry(&self) {
        if self.backlog_bytes.load(Ordering::Relaxed) > 0 {
            self.writer.call();
        }
    }

    pub fn relax(&self) {
        self.writer.dismiss();
    }

    /// Sending fails only if the writer has panicked. The sink then sees the session break off.
    fn send(&mut self, item: Item) {
        self.send_batch();
        let _ = self.items.send(item);
    }

    fn check_room(&self, limit_bytes: usize) -> Result<(), Backlogged> {
        match self.backlog_bytes.load(Ordering::Relaxed) > limit_bytes {
            true => Err(Backlogged),
            false => Ok(()),
        }
    }

    fn hold(&mut self, event: PendingEvent) -> Result<(), Backlogged> {
        // Boundaries are decided at half of this, so only a writer that is stuck lets it be reached.
        if self.pending_bytes.load(Ordering::Relaxed) > 2 * LARGEST_BACKLOG_BYTES {
            return Err(Backlogged);
        }
        self.pending_bytes.fetch_add(event.bytes, Ordering::Relaxed);
        self.pending.push(event);
        Ok(())
    }

    fn push(&mut self, event: Unsymbolized, bytes: usize) {
        self.tally(&event);
        self.batch.push(event);
        self.batch_bytes += bytes;
        if self.batch.len() == LARGEST_BATCH || self.batch_bytes > LARGEST_BATCH_BYTES {
            self.send_batch();
        }
    }

    fn tally(&mut self, event: &Unsymbolized) {
        match event {
            Unsymbolized::Event(Event::Sample(_), frames) => {
                self.totals.samples += 1;
                if let Frames::Unwound(stack) = frames
                    && let Some(cause) = stack.cause
                {
                    self.count(cause, 1);
                }
            }
            Unsymbolized::Event(..) => {}
            Unsymbolized::Gpu(run, _) => {
                for op in run.operations() {
                    self.totals.gpu_records += 1;
                    match &op.stack {
                        None => self.count(Counter::GpuRecordsWithoutStack, 1),
                        Some(stack) if stack.is_cut => self.count(Counter::GpuStacksTruncated, 1),
                        Some(_) => {}
                    }
                }
            }
        }
    }

    fn write_header(&mut self, now_ns: u64) {
        self.last_anchor_ns = now_ns;
        for record in header(&self.plan, now_ns) {
            self.record(record);
        }
    }

    fn write_counts(&mut self) {
        let before = std::mem::replace(&mut self.metered, self.totals);
        metrics::SAMPLES.add(self.totals.samples - before.samples);
        metrics::GPU_RECORDS.add(self.totals.gpu_records - before.gpu_records);
        for (counter, increase) in std::mem::take(&mut self.counts) {
            if let Some(kind) = counter.lost_kind() {
                metrics::LOST.with("kind", kind).add(increase);
            }
            self.record(counter.record(increase));
        }
    }
}
