//! Moves a session through its schedule. Only this changes the session's [`StepAssigner`].
//!
//! While a firing may yet turn out to be a boundary, the assigner goes no further than that firing.
//! Whatever would move it later waits in a queue, and the assigner calls events after it pending.

use std::sync::Arc;

use profd_capture::proto::{self, record::Kind};
use profd_frameworks::steps::MarkerKind;
use rustc_hash::FxHashMap;

use super::pending_boundaries::{LONGEST_PENDING_NS, PendingBoundaries};
use crate::MILLISECOND;
use crate::members::Members;
use crate::output::Output;
use crate::plan::Plan;
use crate::processes::ProcessKey;
use crate::sources::gpu::MarkerKind as GpuMarkerKind;
use crate::steps::{Firing, Lineage, Numbering, StepAssigner};

/// How long before a later start the collectors are started.
const LEAD_NS: u64 = 200 * MILLISECOND;

/// What moves the schedule.
enum Change {
    Boundary(Lineage),
    EndOfStep(Lineage),
    /// With whether the process's unfinished step counts as one.
    Leave(Lineage, bool),
    Pause(bool),
}

/// A process's firings of the marker so far. An exec keeps them.
#[derive(Default)]
pub(super) struct MarkerCount {
    pub firings: u64,
    /// The marker of its last boundary, and whether that closes steps.
    marker: Option<(String, bool)>,
    last_gpu_marker_ns: u64,
    profiler: ProfilerRange,
}

/// Where a process stands between `cudaProfilerStart` and `cudaProfilerStop`.
#[derive(Default, PartialEq)]
enum ProfilerRange {
    #[default]
    Closed,
    /// It waits for the collectors to start.
    Opening,
    Open,
}

pub(super) struct Steps {
    plan: Arc<Plan>,
    /// None until the clock starts, which for a launch is at the exec.
    assigner: Option<StepAssigner>,
    pub start_ns: u64,
    /// The clock starts only once the first probes are in place.
    pub awaits_probes: bool,
    pub is_paused: bool,
    /// Events from before a resumption are still to come, so it waits its turn among them.
    pub resume_ns: Option<u64>,
    pub pending: PendingBoundaries,
    /// Each with its time.
    queue: Vec<(u64, Change)>,
    counts: FxHashMap<ProcessKey, MarkerCount>,
    /// The marker that the capture names.
    declared: Option<proto::Marker>,
    /// The last moments of steps that have only just ended, or may have, for the caller to take.
    pub step_ends: Vec<(ProcessKey, u64)>,
}

impl Steps {
    pub fn new(plan: Arc<Plan>) -> Self {
        Self {
            plan,
            assigner: None,
            start_ns: 0,
            awaits_probes: false,
            is_paused: false,
            resume_ns: None,
            pending: PendingBoundaries::default(),
            queue: Vec::new(),
            counts: FxHashMap::default(),
            declared: None,
            step_ends: Vec::new(),
        }
    }

    pub fn assigner(&self) -> Option<&StepAssigner> {
        self.assigner.as_ref()
    }

    fn new_assigner(&self, start_ns: u64) -> StepAssigner {
        let numbering = match (self.plan.is_launch(), self.plan.marker.is_auto()) {
            _ if self.plan.marker.is_profiler() => Numbering::Ranges,
            (true, true) => Numbering::ProcessStart,
            (true, false) => Numbering::FirstBoundary,
            (false, _) => Numbering::MidRun,
        };
        StepAssigner::new(self.plan.schedule, numbering, start_ns)
    }

    /// Starts the clock, unless it runs. Collectors that the schedule needs at once must be running.
    pub fn start(&mut self, start_ns: u64) {
        if self.assigner.is_none() {
            let mut assigner = self.new_assigner(start_ns);
            if self.is_paused {
                assigner.set_paused(true, start_ns);
                assigner.records.clear();
            }
            (self.assigner, self.start_ns) = (Some(assigner), start_ns);
        }
    }

    /// Starts the clock now, unless the plan names a later time.
    pub fn start_when_due(&mut self, output: &mut Output, now_ns: u64) {
        match self.plan.start_ns {
            Some(start_ns) if start_ns > now_ns => return,
            Some(start_ns) => output.note("started_late", || {
                format!(
                    "the recording began {} ms after the time set for it; give a longer --delay",
                    (now_ns - start_ns).div_ceil(MILLISECOND)
                )
            }),
            None => {}
        }
        self.start(now_ns);
    }

    /// Starts the clock if the time that the plan names has come.
    pub fn start_if_planned(&mut self, time_ns: u64) {
        if let Some(start_ns) = self.plan.start_ns
            && start_ns <= time_ns
            && !self.awaits_probes
        {
            self.start(start_ns);
        }
    }

    /// Whether collectors that take `lead_ns` to start should be running.
    pub fn wants_collectors(&self, now_ns: u64, lead_ns: u64) -> bool {
        if self.is_paused || self.awaits_probes || self.plan.start_ns > Some(now_ns + LEAD_NS) {
            return false;
        }
        let is_closed = |count: &MarkerCount| count.profiler == ProfilerRange::Closed;
        if self.plan.marker.is_profiler() && self.counts.values().all(is_closed) {
            return false;
        }
        let Some(assigner) = &self.assigner else {
            return self.new_assigner(now_ns).wants_collectors(now_ns, lead_ns);
        };
        let most_pending = self.pending.longest_run().max(self.queue.len());
        assigner.wants_collectors(now_ns, lead_ns)
            || assigner.may_want_collectors(most_pending, now_ns, lead_ns)
    }

    /// When `--duration` runs out.
    pub fn limit_ns(&self) -> u64 {
        match self.assigner {
            Some(_) => self.start_ns.saturating_add(self.plan.duration_ns),
            None => u64::MAX,
        }
    }

    /// Ends the phases whose time is up. Returns whether there are records to take.
    pub fn advance(&mut self, time_ns: u64) -> bool {
        self.assigner.as_mut().is_some_and(|assigner| {
            assigner.advance(time_ns);
            !assigner.records.is_empty()
        })
    }

    /// The steps and windows that have ended since the last call.
    pub fn take_records(&mut self) -> Vec<Kind> {
        let records =
            (self.assigner.as_mut()).map(|assigner| std::mem::take(&mut assigner.records));
        records.unwrap_or_default()
    }

    pub fn set_paused(&mut self, is_paused: bool, time_ns: u64) {
        self.queue.push((time_ns, Change::Pause(is_paused)));
        self.apply_queue(time_ns);
    }

    /// The marker that the user has named has fired.
    pub fn marker_fired(
        &mut self,
        members: &Members,
        output: &mut Output,
        key: ProcessKey,
        time_ns: u64,
    ) {
        let name = self.plan.marker.to_string();
        if self.count_firing(members, output, key, (&name, false), time_ns) {
            self.step_ends.push((key, time_ns.saturating_sub(1)));
        }
        self.apply_queue(time_ns);
    }

    /// The injection library has reported the marker that the user has named.
    pub fn gpu_marker_fired(
        &mut self,
        members: &Members,
        output: &mut Output,
        (key, kind): (ProcessKey, GpuMarkerKind),
        time_ns: u64,
    ) {
        let range = &mut self.counts.entry(key).or_default().profiler;
        match (kind, &range) {
            // As in CUDA, a second start changes nothing, and nor does a stop without a start.
            (
                GpuMarkerKind::ProfilerRequest | GpuMarkerKind::ProfilerStart,
                ProfilerRange::Open,
            ) => {}
            (GpuMarkerKind::ProfilerRequest, _) => *range = ProfilerRange::Opening,
            (GpuMarkerKind::ProfilerStart, _) => {
                *range = ProfilerRange::Open;
                self.marker_fired(members, output, key, time_ns);
            }
            (GpuMarkerKind::ProfilerStop, _) => {
                *range = ProfilerRange::Closed;
                if let Some(member) = members.by_key.get(&key) {
                    (self.queue).push((time_ns, Change::EndOfStep(member.lineage.clone())));
                    self.step_ends.push((key, time_ns.saturating_sub(1)));
                    self.apply_queue(time_ns);
                }
            }
            _ => self.marker_fired(members, output, key, time_ns),
        }
    }

    /// The time to give a GPU marker. A thread can be held up between reading the clock and
    /// reporting it, but time must not go back.
    pub fn gpu_marker_time(&mut self, key: ProcessKey, time_ns: u64) -> u64 {
        let window_ns = self.assigner().and_then(StepAssigner::window_start);
        let last_ns = &mut self.counts.entry(key).or_default().last_gpu_marker_ns;
        *last_ns = time_ns.max(*last_ns).max(window_ns.unwrap_or(0));
        *last_ns
    }

    /// Something has happened in a member that may be its step.
    pub fn candidate_fired(
        &mut self,
        members: &Members,
        output: &mut Output,
        key: ProcessKey,
        firing: Firing,
        is_in_update: bool,
    ) {
        let (time_ns, is_update) = (firing.time_ns, firing.source.kind == MarkerKind::Update);
        self.pending.fire(members, key, firing, is_in_update);
        self.apply_confirmed(members, output, time_ns);
        // By the time that it turns out to be a boundary, it is too late to measure the step's end.
        if is_update && self.pending.has(key) {
            self.step_ends.push((key, time_ns.saturating_sub(1)));
        }
    }

    /// Decides the pending boundaries that have waited for long enough.
    pub fn review_pending(&mut self, members: &Members, output: &mut Output, now_ns: u64) {
        let Some(assigner) = &self.assigner else {
            return;
        };
        let due_ns = Some(assigner.next_deadline_ns).filter(|&due_ns| due_ns <= now_ns);
        let floor_ns = match output.has_too_much_pending() {
            true => now_ns,
            false => (due_ns.unwrap_or(0)).max(now_ns.saturating_sub(LONGEST_PENDING_NS)),
        };
        self.pending.review(members, now_ns, floor_ns);
        self.apply_confirmed(members, output, now_ns);
        // A timed phase has to end when it is due.
        if (self.assigner())
            .is_some_and(|one| one.next_deadline_ns <= now_ns && one.window_start().is_some())
        {
            self.pending.decide_now(members, now_ns);
        }
        self.pending.raise_floor(floor_ns);
        self.apply_confirmed(members, output, now_ns);
    }

    /// Decides all pending boundaries by what has been seen so far.
    pub fn decide_pending(&mut self, members: &Members, output: &mut Output, now_ns: u64) {
        self.pending.decide_now(members, now_ns);
        self.apply_confirmed(members, output, now_ns);
    }

    /// These members will fire no more.
    pub fn stop_firing(
        &mut self,
        members: &Members,
        output: &mut Output,
        keys: &[ProcessKey],
        time_ns: u64,
    ) {
        for &key in keys {
            self.pending.finish(members, key);
        }
        self.apply_confirmed(members, output, time_ns);
    }

    /// A member that served for a job which has turned out to train owes no more steps.
    pub fn dismiss(&mut self, members: &Members, key: ProcessKey, time_ns: u64) {
        self.pending.forget(key);
        let count = self.take_count(key);
        if let Some(member) = members.by_key.get(&key).filter(|_| count.marker.is_some()) {
            self.leave(member.lineage.clone(), &count, time_ns);
        }
    }

    pub fn take_count(&mut self, key: ProcessKey) -> MarkerCount {
        self.counts.remove(&key).unwrap_or_default()
    }

    /// A process's new program goes on counting where its last one stopped.
    pub fn continue_count(&mut self, key: ProcessKey, count: MarkerCount) {
        self.counts.insert(key, count);
    }

    pub fn leave(&mut self, process: Lineage, count: &MarkerCount, time_ns: u64) {
        // A marker that opens steps has nothing to end the last one but the exit.
        let keeps_last_step = matches!(count.marker, Some((_, false)));
        (self.queue).push((time_ns, Change::Leave(process, keeps_last_step)));
        self.apply_queue(time_ns);
    }

    /// Keeps nothing from now on.
    pub fn finish(&mut self, time_ns: u64) {
        if let Some(assigner) = &mut self.assigner {
            assigner.finish(time_ns);
        }
    }

    fn apply_confirmed(&mut self, members: &Members, output: &mut Output, now_ns: u64) {
        for (key, firing) in std::mem::take(&mut self.pending.confirmed) {
            let marker = (&*firing.name, firing.source.kind.closes_step());
            if self.count_firing(members, output, key, marker, firing.time_ns)
                && firing.time_ns == now_ns
            {
                self.step_ends.push((key, now_ns.saturating_sub(1)));
            }
        }
        self.apply_queue(now_ns);
    }

    /// Counts a firing of the marker. Queues a boundary and returns true, unless it is inside a step.
    fn count_firing(
        &mut self,
        members: &Members,
        output: &mut Output,
        key: ProcessKey,
        (name, closes_step): (&str, bool),
        time_ns: u64,
    ) -> bool {
        let Some(member) = members.by_key.get(&key) else {
            return false;
        };
        let count = self.counts.entry(key).or_default();
        let counts_from_process_start = self.plan.marker.is_auto() && self.plan.is_launch();
        let earlier = count.firings + u64::from(counts_from_process_start && closes_step);
        count.firings += 1;
        // Step 0 is under way already, so the marker that opens it is no boundary.
        let is_needless = counts_from_process_start && earlier == 0;
        if is_needless || !earlier.is_multiple_of(self.plan.step_every) {
            return false;
        }
        if count.marker.as_ref().is_none_or(|(old, _)| old != name) {
            if let Some((old, _)) = count.marker.replace((name.to_owned(), closes_step)) {
                output.note("marker_changed", || {
                    format!(
                        "the steps were marked by {old} at first, and then by {name}; \
                         to count only one loop, name its marker with --step-on"
                    )
                });
            }
            let marker = proto::Marker {
                name: name.to_owned(),
                closes_step,
                counts_from_process_start,
            };
            if self.declared.replace(marker.clone()).as_ref() != Some(&marker) {
                output.record(Kind::Marker(marker));
            }
        }
        (self.queue).push((time_ns, Change::Boundary(member.lineage.clone())));
        true
    }

    /// Moves the assigner up to the first firing that is pending.
    fn apply_queue(&mut self, now_ns: u64) {
        let until_ns = self.pending.first_ns();
        self.queue.sort_by_key(|(time_ns, _)| *time_ns);
        let due = (self.queue).partition_point(|(time_ns, _)| *time_ns <= until_ns);
        let changes = self.queue.drain(..due);
        let Some(assigner) = &mut self.assigner else {
            return;
        };
        let from_ns = std::mem::replace(&mut assigner.pending_from_ns, until_ns);
        for (time_ns, change) in changes {
            assigner.advance(time_ns);
            match change {
                Change::Boundary(process) => assigner.boundary(&process, time_ns),
                Change::EndOfStep(process) => assigner.end_step(process.ids[0], time_ns),
                Change::Pause(is_paused) => assigner.set_paused(is_paused, time_ns),
                Change::Leave(process, keeps_last_step) => {
                    let last_step = assigner.leave(process.ids[0], time_ns);
                    (assigner.records)
                        .extend(last_step.filter(|_| keeps_last_step).map(Kind::Step));
                }
            }
        }
        if from_ns != until_ns {
            assigner.advance(now_ns);
        }
    }
}
