//! The recent past of a recording that goes on, from which a capture of any part can be cut.
//!
//! Events are kept encoded, in a row of short captures of which the oldest are dropped.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::fs::File;
use std::io::{self, Write};
use std::ops::Range;
use std::os::fd::AsRawFd;

use nix::sys::memfd::{MFdFlags, memfd_create};
use profd_capture::model::{Event, StepPosition};
use profd_capture::proto::holdings::Role;
use profd_capture::proto::record::Kind;
use profd_capture::proto::{
    ClockAnchor, End, Exit, Header, Holdings, Process, Step, Thread, Window,
};
use profd_capture::{Counter, Encoder, Reader};
use rustc_hash::FxHashMap;

use crate::units::SECOND;
use crate::{Error, Recording};

const SEGMENT_NS: u64 = 2 * SECOND;
/// Events are kept for this long, and for as long as any kept step reaches back.
const KEPT_NS: u64 = 30 * SECOND;
const MOST_BYTES: usize = 24 << 20;
/// Each process keeps this many steps, and all that are this recent.
const KEPT_STEPS: usize = 128;
const KEPT_STEPS_NS: u64 = 12 * SECOND;
/// The usual step is the median of this many, and is not known before that many.
const RECENT_STEPS: usize = 64;
const LEAST_STEPS: usize = 5;
/// Beyond this, those that have been silent for longest are forgotten.
const MOST_THREADS: usize = 1 << 14;
const MOST_REMARKS: usize = 1000;

/// The steps of one process.
#[derive(Default)]
pub struct Pace {
    /// Oldest first, and at least one.
    pub steps: VecDeque<Step>,
    /// When the process ended.
    pub ended_ns: Option<u64>,
}

impl Pace {
    pub fn last(&self) -> &Step {
        &self.steps[self.steps.len() - 1]
    }

    /// Of the recent steps that are whole, with their number.
    pub fn median_ns(&self) -> Option<(u64, usize)> {
        let whole = self.steps.iter().rev().filter(|step| !step.partial);
        let mut lengths = Vec::from_iter(whole.take(RECENT_STEPS).map(Step::ns));
        let count = lengths.len();
        (count > 0).then(|| (*lengths.select_nth_unstable((count - 1) / 2).1, count))
    }

    /// The median, once there are enough steps to trust it.
    pub fn usual_ns(&self) -> Option<u64> {
        let (ns, count) = self.median_ns()?;
        (count >= LEAST_STEPS).then_some(ns)
    }

    /// How long it may go without a step before it is said to stall.
    pub fn patience_ns(&self) -> Option<u64> {
        let (ns, _) = self.median_ns()?;
        Some(ns.saturating_mul(5).max(2 * SECOND))
    }

    /// The start of the step that is this many before the time, or of the oldest one.
    pub fn start_before(&self, time_ns: u64, count: usize) -> u64 {
        let at = self.steps.partition_point(|step| step.end_ns <= time_ns);
        self.steps[at.saturating_sub(count).min(self.steps.len() - 1)].start_ns
    }
}

#[derive(Default)]
struct Segment {
    bytes: Vec<u8>,
    /// From the first start of its events to their last end.
    times: Option<Range<u64>>,
}

/// What becomes of the step that a process is in when an excerpt ends.
#[derive(Clone, Copy, PartialEq)]
pub enum Unfinished {
    InNoStep,
    Partial,
    /// So that it is analysed like the others.
    Whole,
}

/// A part of a history.
pub struct Excerpt<'a> {
    /// It grows to hold whole the steps that lie mostly in it.
    pub span: Range<u64>,
    pub unfinished: Unfinished,
    /// None for all.
    pub processes: Option<&'a BTreeSet<u32>>,
    pub cycle: u32,
}

#[derive(Default)]
pub struct History {
    pub header: Header,
    anchor: ClockAnchor,
    pub processes: BTreeMap<u32, Process>,
    /// Each with the time of its last event.
    pub threads: FxHashMap<u32, (Thread, u64)>,
    /// By process.
    pub paces: BTreeMap<u32, Pace>,
    pub exits: BTreeMap<u32, Exit>,
    /// The processes that have had requests.
    pub servers: BTreeSet<u32>,
    /// The other records that hold for the whole recording.
    remarks: VecDeque<Kind>,
    marker: Option<Kind>,
    /// The records of the last dump.
    dump: Vec<Kind>,
    closed: VecDeque<Segment>,
    open: Segment,
    encoder: Encoder,
    /// The latest time that has been seen, and that at which the open segment began.
    latest_ns: u64,
    opened_ns: u64,
    /// Some events before this time have been dropped.
    pub whole_from_ns: u64,
}

impl History {
    pub fn push(&mut self, event: Event) {
        if event.place().is_some() {
            let (start_ns, end_ns) = event.times();
            self.latest_ns = self.latest_ns.max(start_ns);
            if let Some(thread) = event.thread().and_then(|id| self.threads.get_mut(&id)) {
                thread.1 = thread.1.max(end_ns);
            }
            if matches!(event, Event::Request(_)) {
                self.servers.extend(self.owner(&event));
            }
            return self.encode(&event, start_ns..end_ns);
        }
        let Event::Record(record) = event else {
            return;
        };
        match record {
            Kind::Header(header) => self.header = header,
            Kind::ClockAnchor(anchor) => self.anchor = anchor,
            Kind::Process(process) => _ = self.processes.insert(process.id, *process),
            Kind::Thread(thread) => _ = self.threads.insert(thread.id, (thread, self.latest_ns)),
            Kind::Marker(_) => self.marker = Some(record),
            Kind::Dump(_) => self.dump = vec![record],
            Kind::ProcessState(_) | Kind::ThreadState(_) => self.dump.push(record),
            Kind::Step(step) => self.add_step(step),
            Kind::Exit(exit) => {
                if let Some(pace) = self.paces.get_mut(&exit.process) {
                    pace.ended_ns = Some(exit.time_ns);
                }
                self.exits.insert(exit.process, exit);
            }
            // The other counters mean something only beside the totals of the whole recording.
            Kind::Counter(ref counter) => {
                if Counter::named(&counter.name).is_some_and(Counter::is_about_loss) {
                    self.encode(&Event::Record(record), self.latest_ns..self.latest_ns);
                }
            }
            // Gradients come and go, so only the rest holds for a later time.
            Kind::Holdings(mut holdings) => {
                holdings.storages.retain(|one| one.role() != Role::Gradient);
                self.remember(Kind::Holdings(holdings));
            }
            Kind::OutOfMemory(_) => {
                self.remarks.retain(|one| !matches!(one, Kind::OutOfMemory(old) if old.time_ns < self.whole_from_ns));
                self.remarks.push_back(record);
            }
            Kind::Note(_)
            | Kind::Retained(_)
            | Kind::Device(_)
            | Kind::Gpu(_)
            | Kind::PerfEvents(_)
            | Kind::Compile(_) => self.remember(record),
            Kind::Window(_) | Kind::Watermark(_) | Kind::End(_) | Kind::Trigger(_) => {}
        }
    }

    fn remember(&mut self, record: Kind) {
        if self.remarks.len() < MOST_REMARKS {
            self.remarks.push_back(record);
        }
    }

    fn add_step(&mut self, step: Step) {
        if !self.paces.contains_key(&step.process) {
            // After an exec, the new program makes the process's steps.
            let pid = |id: &u32| self.processes.get(id).map(|process| process.pid);
            self.paces.retain(|id, _| pid(id) != pid(&step.process));
        }
        let pace = self.paces.entry(step.process).or_default();
        pace.ended_ns = self.exits.get(&step.process).map(|exit| exit.time_ns);
        pace.steps.push_back(step);
        while pace.steps.len() > KEPT_STEPS && pace.steps[0].end_ns + KEPT_STEPS_NS < step.end_ns {
            pace.steps.pop_front();
        }
        self.latest_ns = self.latest_ns.max(step.end_ns);
    }

    fn encode(&mut self, event: &Event, times: Range<u64>) {
        self.encoder.push(event);
        let all = self.open.times.get_or_insert(times.clone());
        *all = all.start.min(times.start)..all.end.max(times.end);
        if self.encoder.is_full() || self.latest_ns >= self.opened_ns + SEGMENT_NS {
            self.open.bytes.extend(self.encoder.flush());
            self.open.bytes.shrink_to_fit();
            self.closed.push_back(std::mem::take(&mut self.open));
            (self.encoder, self.opened_ns) = (Encoder::new(), self.latest_ns);
            self.forget();
        }
    }

    fn forget(&mut self) {
        let old_ns = self.latest_ns.saturating_sub(KEPT_NS);
        (self.paces).retain(|_, pace| pace.ended_ns.is_none_or(|ended_ns| ended_ns > old_ns));
        let old_ns = old_ns.min(self.start_before(self.latest_ns, usize::MAX));
        let mut bytes: usize = self.closed.iter().map(|one| one.bytes.len()).sum();
        while let Some(end_ns) = (self.closed.front()).and_then(|one| Some(one.times.as_ref()?.end))
            && (end_ns < old_ns || bytes > MOST_BYTES)
        {
            bytes -= self.closed.pop_front().map_or(0, |one| one.bytes.len());
            self.whole_from_ns = self.whole_from_ns.max(end_ns);
        }
        let gone = self.exits.extract_if(.., |_, exit| exit.time_ns < old_ns);
        let gone = BTreeSet::from_iter(
            gone.filter_map(|(id, _)| self.processes.get(&id))
                .map(|one| one.pid),
        );
        if !gone.is_empty() {
            // The programs that it ran before an exec go with it, unless the pid is in use again.
            let recent = self
                .threads
                .values()
                .filter(|(_, seen_ns)| *seen_ns >= old_ns);
            let active = BTreeSet::from_iter(recent.map(|(thread, _)| thread.process));
            (self.processes).retain(|id, one| !gone.contains(&one.pid) || active.contains(id));
            (self.threads).retain(|_, (thread, _)| self.processes.contains_key(&thread.process));
        }
        self.servers.retain(|id| self.processes.contains_key(id));
        if self.threads.len() > MOST_THREADS {
            let mut times = Vec::from_iter(self.threads.values().map(|one| one.1));
            let oldest_ns = old_ns.min(*times.select_nth_unstable(MOST_THREADS / 2).1);
            self.threads.retain(|_, (_, seen_ns)| *seen_ns >= oldest_ns);
        }
    }

    /// From when each process has this many steps before the time. One that stopped stepping long
    /// before the others does not count.
    pub fn start_before(&self, time_ns: u64, steps: usize) -> u64 {
        let ends = self.paces.values().map(|pace| pace.last().end_ns);
        let latest_ns = ends.fold(0, u64::max).min(time_ns);
        let is_active = |pace: &&Pace| {
            pace.last().end_ns + pace.patience_ns().unwrap_or(0) + KEPT_STEPS_NS >= latest_ns
        };
        let paces = self.paces.values().filter(is_active);
        (paces.map(|pace| pace.start_before(time_ns, steps))).fold(time_ns, u64::min)
    }

    /// The events that lie at least partly in the span, and some around it.
    pub fn events_around(&mut self, span: Range<u64>) -> impl Iterator<Item = Event> + use<> {
        self.open.bytes.extend(self.encoder.flush());
        let overlaps = |one: &&Segment| {
            (one.times.as_ref()).is_some_and(|own| own.start < span.end && span.start <= own.end)
        };
        let segments = self.closed.iter().chain([&self.open]).filter(overlaps);
        let copies = Vec::from_iter(segments.map(|one| io::Cursor::new(one.bytes.clone())));
        copies.into_iter().flat_map(Reader::new).flatten().flatten()
    }

    /// The process that an event is of.
    pub fn owner(&self, event: &Event) -> Option<u32> {
        match event {
            Event::GpuOp(op) => Some(op.process),
            Event::Allocation(allocation) => Some(allocation.process),
            Event::Reading(reading) => Some(reading.process),
            _ => Some(self.threads.get(&event.thread()?)?.0.process),
        }
    }

    fn steps_of(&self, excerpt: &Excerpt<'_>) -> Vec<Step> {
        let (span, mut kept) = (&excerpt.span, Vec::new());
        let is_wanted = |id: &u32| excerpt.processes.is_none_or(|ids| ids.contains(id));
        for (_, pace) in self.paces.iter().filter(|(id, _)| is_wanted(id)) {
            let is_inside = |step: &&Step| {
                let is_under_way = (step.start_ns..step.end_ns).contains(&span.end);
                step.end_ns > self.whole_from_ns
                    && (span.contains(&step.start_ns.midpoint(step.end_ns))
                        || is_under_way && excerpt.unfinished == Unfinished::Partial)
            };
            kept.extend(pace.steps.iter().filter(is_inside).map(|&step| Step {
                start_ns: step.start_ns.max(self.whole_from_ns),
                partial: step.partial || step.start_ns < self.whole_from_ns,
                ..step
            }));
            let last = pace.last();
            let next = Step {
                number: last.number + 1,
                start_ns: last.end_ns.max(span.start).max(self.whole_from_ns),
                end_ns: span.end.min(pace.ended_ns.unwrap_or(u64::MAX)),
                partial: excerpt.unfinished == Unfinished::Partial,
                ..*last
            };
            if excerpt.unfinished != Unfinished::InNoStep && !last.partial && next.ns() > 0 {
                kept.push(next);
            }
        }
        kept
    }

    /// The records of a dump that was made as the excerpt's unfinished steps end.
    fn dump_of(&self, excerpt: &Excerpt<'_>) -> Vec<Kind> {
        let times = excerpt.span.end.saturating_sub(SECOND / 2)..excerpt.span.end + 2 * SECOND;
        let mut is_wanted = excerpt.unfinished == Unfinished::Partial
            && matches!(self.dump.first(), Some(Kind::Dump(dump)) if times.contains(&dump.time_ns));
        let records = self
            .dump
            .iter()
            .take(if is_wanted { usize::MAX } else { 0 });
        let own = records.filter(|record| {
            if let (Kind::ProcessState(state), Some(ids)) = (record, excerpt.processes) {
                is_wanted = ids.contains(&state.process);
            }
            is_wanted
        });
        own.cloned().collect()
    }

    /// Gives `emit` a whole capture, but for its `End`. Returns the span that it covers.
    pub fn cut(&mut self, excerpt: &Excerpt<'_>, emit: &mut dyn FnMut(Event)) -> Range<u64> {
        let (steps, cycle) = (self.steps_of(excerpt), excerpt.cycle);
        let asked = excerpt
            .span
            .start
            .max(self.whole_from_ns.max(self.header.start_ns))
            ..excerpt.span.end;
        let span = (steps.iter()).fold(asked, |all, step| {
            all.start.min(step.start_ns)..all.end.max(step.end_ns)
        });
        let events = self.events_around(span.clone());
        let numbers = BTreeSet::from_iter(steps.iter().map(|step| (step.process, step.number)));
        // None if the event is in no step that has ended, and so is kept by its time.
        let is_in_kept_step = |place: StepPosition| {
            let id = place.step?;
            let has_ended = id.number <= self.paces.get(&id.process)?.last().number;
            has_ended.then(|| numbers.contains(&(id.process, id.number)))
        };
        let is_wanted = |id: u32| excerpt.processes.is_none_or(|ids| ids.contains(&id));
        let header = Header {
            start_ns: span.start,
            ..self.header.clone()
        };
        let mut record = |kind| emit(Event::Record(kind));
        record(Kind::Header(header));
        record(Kind::ClockAnchor(self.anchor));
        // Those that had ended before it are of no use.
        let is_there = |id: u32| (self.exits.get(&id)).is_none_or(|one| one.time_ns >= span.start);
        for process in self.processes.values() {
            if is_wanted(process.id) && is_there(process.id) || process.only_woke {
                record(Kind::Process(Box::new(process.clone())));
            }
        }
        let threads = BTreeMap::from_iter(self.threads.iter());
        for (thread, seen_ns) in threads.into_values() {
            let only_woke = (self.processes.get(&thread.process)).is_some_and(|one| one.only_woke);
            if is_wanted(thread.process) && *seen_ns >= span.start || only_woke {
                record(Kind::Thread(thread.clone()));
            }
        }
        for remark in self.marker.iter().chain(&self.remarks).cloned() {
            match remark {
                Kind::OutOfMemory(one) if !is_wanted(one.process) || one.time_ns < span.start => {}
                Kind::Holdings(holdings) => record(Kind::Holdings(Holdings { cycle, ..holdings })),
                _ => record(remark),
            }
        }
        for mut event in events {
            let is_kept = match event.place() {
                Some(place) => {
                    self.owner(&event).is_some_and(is_wanted)
                        && clip(&mut event, &span, is_in_kept_step(place))
                }
                None => true,
            };
            if is_kept {
                (event.place_mut().into_iter()).for_each(|place| place.cycle = cycle);
                emit(event);
            }
        }
        let exits = self.exits.values().filter(|exit| is_wanted(exit.process));
        let exits = exits.filter(|exit| (span.start..=span.end).contains(&exit.time_ns));
        let window = Window {
            cycle,
            start_ns: span.start,
            end_ns: span.end,
        };
        let steps = steps
            .into_iter()
            .map(|step| Kind::Step(Step { cycle, ..step }));
        let last = (steps.chain(exits.copied().map(Kind::Exit))).chain(self.dump_of(excerpt));
        (last.chain([Kind::Window(window)]).map(Event::Record)).for_each(emit);
        span
    }

    /// The bytes of a capture of the excerpt.
    pub fn capture(&mut self, excerpt: &Excerpt<'_>) -> Vec<u8> {
        let mut encoder = Encoder::new();
        let span = self.cut(excerpt, &mut |event| encoder.push(&event));
        encoder.push(&Event::Record(Kind::End(End {
            reason: "duration".into(),
            time_ns: span.end,
            ..End::default()
        })));
        encoder.flush()
    }

    /// Lends the excerpt as a recording. It is held in memory, as a daemon may have no disk.
    pub fn analyse<T>(
        &mut self,
        excerpt: &Excerpt<'_>,
        read: impl FnOnce(Recording) -> Result<T, Error>,
    ) -> Result<T, Error> {
        let made = memfd_create("profd", MFdFlags::MFD_CLOEXEC).map_err(io::Error::from);
        let mut file = File::from(made.map_err(Error::Temporary)?);
        (file.write_all(&self.capture(excerpt))).map_err(Error::Temporary)?;
        let path = format!("/proc/self/fd/{}", file.as_raw_fd());
        read(Recording::of_capture(path.as_ref())?)
    }
}

/// Cuts an event down to the span, and says whether any of it is kept.
fn clip(event: &mut Event, span: &Range<u64>, is_in_kept_step: Option<bool>) -> bool {
    let (start_ns, end_ns) = event.times();
    let inside = (start_ns.max(span.start), end_ns.min(span.end));
    match (event, is_in_kept_step) {
        (Event::Request(request), _) => {
            request.is_partial |= inside != (start_ns, end_ns);
            (request.start_ns, request.end_ns) = inside;
        }
        (Event::RequestPart(part), _) => (part.start_ns, part.end_ns) = inside,
        (_, Some(is_kept)) => return is_kept,
        (Event::Wait(wait), None) => (wait.start_ns, wait.end_ns) = inside,
        (_, None) => return span.contains(&start_ns),
    }
    inside.0 < inside.1
}
