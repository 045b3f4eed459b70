//! Watches each member's memory for growth, and decides when to search for its cause.
//!
//! Time passes in *beats*. A beat is a step of the job or, while it makes none, a tenth of a second.

use std::collections::{BTreeMap, VecDeque};
use std::ops::Range;

use profd_capture::proto::Step;
use profd_capture::trend::Trend;

use super::floors::Floors;
use super::search::{ROUNDS, Search};
use super::traps::Means;
use crate::collectors::Context;
use crate::processes::{ProcessKey, ProcessTable};
use crate::{MILLISECOND, SECOND};

const TIMED_BEAT_NS: u64 = 100 * MILLISECOND;
const TIMED_BEATS_IN_A_STRETCH: u64 = 4;
const LEAST_STRETCH_NS: u64 = 20 * MILLISECOND;
/// Steps have stopped after this long without one, or after so many times the last one's length.
const SILENCE_NS: u64 = 2 * SECOND;
const SILENT_STEPS: u64 = 4;
/// A schedule of fewer steps is left undisturbed, and the search comes after it.
const UNDISTURBED_STEPS: u64 = 24;
const LONGEST_OVERTIME_NS: u64 = 60 * SECOND;
const MOST_AT_ONCE: usize = 2;
const MOST_SEARCHES: usize = 16;
/// For each round. Over few stretches it takes twice as much, as a heap that warms up rises too.
const LEAST_RISE_BYTES: [f64; ROUNDS.len()] = [2e6, 2e6, 6e6];
const FEW_STRETCHES: usize = 12;
/// A round that explains this share of the growth is the last.
const ENOUGH: f64 = 0.5;
/// A search that explained nothing is repeated when the process is a quarter larger, within these bounds.
const RETRY_BYTES: (f64, f64) = (100e6, 500e6);
const LEAST_BETWEEN_SEARCHES_BYTES: f64 = 8e6;
const MOST_NEW_PAGES: usize = 1024;
/// A loader's worker makes a batch only once in some steps.
const BEATS_OF_A_WORKER: u32 = 8;

#[derive(Default)]
struct Own {
    host: Floors,
    gpu: Floors,
    next_round: usize,
    /// After a search: the size at which to search again.
    retry_bytes: Option<f64>,
    search: Option<Search>,
    /// The round that found blocks to stay, and the growth at that time. If the growth pauses, they may have
    /// been filling a cache, so the round is repeated.
    to_confirm: Option<(usize, u64)>,
    /// How many old tensors and arrays were freed in its last search of those.
    old_releases: Option<usize>,
    makes_steps: bool,
    new_pages: VecDeque<u64>,
}

impl Own {
    /// In bytes a beat, if that is enough for its next round.
    fn growth(&self) -> Option<u64> {
        let on_gpu = self.gpu.trend.filter(|_| self.next_round == 0);
        let least_bytes = LEAST_RISE_BYTES.get(self.next_round)?;
        let is_enough = |trend: &Trend| {
            trend.rise()
                >= least_bytes
                    * if trend.stretches < FEW_STRETCHES {
                        2.0
                    } else {
                        1.0
                    }
        };
        let trend = self.host.trend.into_iter().chain(on_gpu).find(is_enough)?;
        Some(trend.slope as u64)
    }

    fn has_paused(&self) -> bool {
        self.host.trend.is_none() && self.gpu.trend.is_none()
    }

    /// The round that is due, of so many, and the growth that it is to explain.
    fn due(&self, rounds: usize) -> Option<(usize, u64)> {
        match self.has_paused() {
            true => self.to_confirm,
            false => Some((self.next_round, self.growth()?)).filter(|_| self.next_round < rounds),
        }
    }

    fn searched(&mut self, search: &Search, rounds: usize) {
        let (round, is_explained) = (search.round, search.explains(ENOUGH));
        let is_confirming = search.is_confirming;
        tracing::debug!(round, is_explained, is_confirming, "searched for a leak");
        if round == 0 {
            (self.old_releases, self.to_confirm) = (Some(search.old_releases), None);
        }
        // A heap's warm-up can dwarf what stays at first, so any tensors are worth a second look.
        let has_found = is_explained || round == 0 && search.explains(0.0);
        if is_confirming && (self.has_paused() || !has_found) {
            self.to_confirm = None;
        } else if has_found {
            self.to_confirm.get_or_insert((round, search.growth_bytes));
        }
        if is_confirming {
            return;
        }
        self.next_round = if is_explained {
            ROUNDS.len()
        } else {
            round + 1
        };
        // What grew at first may stop, and something else go on.
        let more_bytes = match self.host.trend.filter(|_| is_explained) {
            Some(trend) => trend.rise().max(LEAST_BETWEEN_SEARCHES_BYTES),
            None => (self.host.latest() / 4.0).clamp(RETRY_BYTES.0, RETRY_BYTES.1),
        };
        self.retry_bytes = (self.next_round >= rounds).then(|| self.host.latest() + more_bytes);
    }
}

#[derive(Default)]
pub(crate) struct Leaks {
    /// None if no search is to be made.
    means: Option<Means>,
    processes: BTreeMap<ProcessKey, Own>,
    /// The process whose steps are the beats, and the length of its last one.
    stepper: Option<(ProcessKey, u64)>,
    beats: u64,
    /// How many there were at the last look for suspects.
    seen_beats: u64,
    beat_ns: u64,
    /// The beat and the time at which the stretch began.
    stretch: (u64, u64),
    kept_steps: u64,
    searched: usize,
    /// When the job ran more slowly for a search.
    slowed: Vec<Range<u64>>,
    /// A server's requests would be held up, so its `malloc` is not traced.
    pub is_server: bool,
    overtime_since_ns: Option<u64>,
}

impl Leaks {
    pub(super) fn new(means: Option<Means>) -> Self {
        Self {
            means,
            ..Self::default()
        }
    }

    pub(super) fn observe(&mut self, key: ProcessKey, is_on_gpu: bool, bytes: u64) {
        if self.means.is_some() {
            let own = self.processes.entry(key).or_default();
            if is_on_gpu {
                &mut own.gpu
            } else {
                &mut own.host
            }
            .observe(bytes);
        }
    }

    pub(super) fn touched(&mut self, key: ProcessKey, address: u64) {
        if let Some(Own { new_pages, .. }) = self.processes.get_mut(&key) {
            new_pages.push_back(address);
            new_pages.drain(..new_pages.len().saturating_sub(MOST_NEW_PAGES));
        }
    }

    /// A process that is loading libraries is still starting.
    pub fn image_changed(&mut self, key: ProcessKey) {
        if let Some(own) = self
            .processes
            .get_mut(&key)
            .filter(|_| self.stepper.is_none())
        {
            own.host = Floors::default();
        }
    }

    pub(super) fn search(&mut self, key: ProcessKey) -> Option<&mut Search> {
        self.processes.get_mut(&key)?.search.as_mut()
    }

    pub(super) fn step_ended(&mut self, context: &mut Context, key: ProcessKey, end_ns: u64) {
        if self.means.is_none() {
            return;
        }
        self.processes.entry(key).or_default().makes_steps = true;
        if self.stepper.is_none() {
            self.change_beat(context, Some((key, 0)), end_ns);
        } else if let Some((_, step_ns)) = self.stepper.as_mut().filter(|one| one.0 == key) {
            *step_ns = end_ns.saturating_sub(self.beat_ns);
            self.kept_steps += u64::from(context.assign(key, end_ns).is_some());
            self.beat(end_ns, end_ns >= self.stretch.1 + LEAST_STRETCH_NS);
        }
    }

    fn change_beat(
        &mut self,
        context: &mut Context,
        stepper: Option<(ProcessKey, u64)>,
        time_ns: u64,
    ) {
        self.end_searches(context, time_ns, |_, _| true);
        for own in self.processes.values_mut() {
            (own.host, own.gpu, own.next_round, own.retry_bytes) = Default::default();
            (own.to_confirm, own.old_releases) = (None, None);
        }
        (self.stepper, self.beat_ns, self.stretch) = (stepper, time_ns, (self.beats, time_ns));
    }

    fn beat(&mut self, time_ns: u64, ends_stretch: bool) {
        (self.beats, self.beat_ns) = (self.beats + 1, time_ns);
        for own in self.processes.values_mut() {
            own.search
                .iter_mut()
                .for_each(|search| search.beat(time_ns));
            if ends_stretch {
                own.host.end_stretch(self.beats);
                own.gpu.end_stretch(self.beats);
                if (own.retry_bytes.take_if(|bytes| own.host.latest() >= *bytes)).is_some() {
                    own.next_round = 0;
                }
                self.stretch = (self.beats, time_ns);
            }
        }
    }

    pub(super) fn tick(&mut self, context: &mut Context, processes: &ProcessTable, now_ns: u64) {
        let (Some(means), Some(steps)) = (self.means.clone(), context.steps) else {
            return;
        };
        let silent_ns = now_ns.saturating_sub(self.beat_ns);
        let has_beaten = std::mem::replace(&mut self.seen_beats, self.beats) != self.beats;
        match self.stepper {
            // After one step, nothing says how long the next should take.
            Some((_, step_ns @ 1..)) if silent_ns > SILENCE_NS.max(SILENT_STEPS * step_ns) => {
                self.change_beat(context, None, now_ns)
            }
            None if silent_ns >= TIMED_BEAT_NS => self.beat(
                now_ns,
                self.beats + 1 >= self.stretch.0 + TIMED_BEATS_IN_A_STRETCH,
            ),
            _ => {}
        }
        self.end_searches(context, now_ns, |_, search| search.is_over());
        let schedule = &context.plan.schedule;
        let is_short =
            schedule.counts_steps() && schedule.has_end() && self.kept_steps < UNDISTURBED_STEPS;
        if !has_beaten || is_short && !steps.is_done() {
            return;
        }
        let running = self
            .processes
            .values()
            .filter(|own| own.search.is_some())
            .count();
        let suspects = Vec::from_iter(self.suspects().take(MOST_AT_ONCE.saturating_sub(running)));
        for (key, (round, growth_bytes)) in suspects {
            let pid = context.members.by_key.get(&key).map(|member| member.pid());
            let process = pid.and_then(|pid| processes.by_pid.get(&pid));
            if let (Some(process), Some(own)) = (process, self.processes.get_mut(&key)) {
                let period = match (self.stepper, own.makes_steps) {
                    (None, _) => TIMED_BEATS_IN_A_STRETCH as u32,
                    (_, false) => BEATS_OF_A_WORKER,
                    (_, true) => 1 + 2 * u32::from(round == 0),
                };
                let is_confirming = own.has_paused();
                own.search = Some(Search::start(
                    &means,
                    (process, own.new_pages.clone().into()),
                    (round, is_confirming),
                    (growth_bytes, period),
                    now_ns,
                ));
                self.searched += usize::from(round == 0 || is_confirming);
            }
        }
    }

    fn rounds(&self) -> usize {
        ROUNDS.len() - usize::from(self.is_server)
    }

    /// Those for which a round of the search is due.
    fn suspects(&self) -> impl Iterator<Item = (ProcessKey, (usize, u64))> {
        let idle = (self.processes.iter()).filter(|(_, own)| own.search.is_none());
        idle.filter_map(|(&key, own)| {
            let due = own.due(self.rounds())?;
            let goes_on = due.0 > 0 && !own.has_paused();
            (goes_on || self.searched < MOST_SEARCHES).then_some((key, due))
        })
    }

    fn end_searches(
        &mut self,
        context: &mut Context,
        time_ns: u64,
        ends: impl Fn(ProcessKey, &Search) -> bool,
    ) {
        let rounds = self.rounds();
        for (&key, own) in &mut self.processes {
            let Some(mut search) = own.search.take_if(|search| ends(key, search)) else {
                continue;
            };
            search.conclude(own.old_releases);
            own.searched(&search, rounds);
            let process = context.declare(key).unwrap_or(0);
            if search.was_near_limit() {
                context.output.note("allocator_not_traced", || {
                    "memory rose, but the process was so near its limit that tracing an allocator could \
                     have got it killed. To find the line for certain, record earlier or raise the limit"
                        .into()
                });
            }
            if search.is_costly() {
                self.slowed.push(search.began_ns..time_ns);
                if context.window_start().is_some() {
                    context.output.note("allocator_traced", || {
                        "memory rose for a while, so an allocator was traced briefly to look for a leak. \
                         That slows a job, so those steps count as partial"
                            .into()
                    });
                }
            }
            let records = search.into_records(
                process,
                self.stepper.is_some(),
                context.plan.collectors.detail,
            );
            context.output.late_records(records);
        }
    }

    /// Whether a search made this step longer. One rank that is slow holds up the others.
    pub fn has_slowed(&self, step: &Step) -> bool {
        let searches = self
            .processes
            .values()
            .filter_map(|own| own.search.as_ref());
        let going_on = searches
            .filter(|search| search.is_costly())
            .map(|search| search.began_ns..u64::MAX);
        (going_on.chain(self.slowed.iter().cloned()))
            .any(|span| span.start < step.end_ns && step.start_ns < span.end)
    }

    /// For a session whose schedule is over: whether it should go on for a search.
    pub fn needs_overtime(&mut self, context: &mut Context, now_ns: u64) -> bool {
        let is_busy = self.processes.values().any(|own| own.search.is_some())
            || self.suspects().next().is_some();
        if is_busy && self.overtime_since_ns.is_none() {
            self.overtime_since_ns = Some(now_ns);
            let text = "memory is growing; watching a few more steps to find the line";
            context.output.message(Box::new(|| text.into()));
        }
        is_busy
            && self
                .overtime_since_ns
                .is_some_and(|since_ns| now_ns < since_ns + LONGEST_OVERTIME_NS)
    }

    pub(super) fn lost_events(&mut self) {
        (self.processes.values_mut().flat_map(|own| &mut own.search)).for_each(Search::spoil);
    }

    pub(super) fn program_ended(&mut self, context: &mut Context, key: ProcessKey, time_ns: u64) {
        self.end_searches(context, time_ns, |own, _| own == key);
        self.processes.remove(&key);
        if self.stepper.is_some_and(|one| one.0 == key) {
            self.change_beat(context, None, time_ns);
        }
    }

    /// No search begins after this.
    pub fn finish(&mut self, context: &mut Context, time_ns: u64) {
        self.end_searches(context, time_ns, |_, _| true);
        self.means = None;
    }
}
