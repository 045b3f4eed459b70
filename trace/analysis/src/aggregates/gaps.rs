//! Walks each GPU's work in order of time: divides the steps' time up, and finds the gaps.
//!
//! Times are moved back by the GPU's latency, to when a launch could have prevented a gap.
//!
//! A GPU runs behind its launches, so a cycle's last step leaves work over, and its first step
//! inherits work that was not recorded. The work left over therefore fills the first gaps.

use std::collections::BTreeMap;
use std::io;

use rustc_hash::FxHashMap;

use super::Device;
use super::gpu_waits::IN_GRAPHS;
use super::ledger::Entry;
use super::process::{OUTSIDE, SteppingProcess};
use super::spans::{self, IDLE, NO_THREAD, Span, Work};
use super::streams::Streams;
use crate::site::NOWHERE;
use crate::sorter::{Sorted, Sorter};

/// How much later than the quickest one a launch may start its work, and still be why it was late.
const LATENCY_SLACK_NS: u64 = 50_000;
/// A cycle's first operation that waits this long, and for a tenth of the time before it, shows
/// that earlier work had kept the GPU busy.
const QUEUED_BEHIND_NS: u64 = 1_000_000;

/// A graph takes less than this to start, or to go from one node to the next.
const GRAPH_LATENCY_NS: u64 = 200_000;

/// The kinds of gap. Each of the first three has a ledger of its own in the sweep.
const BETWEEN_OPERATIONS: u32 = 0;
/// In a step, but before the first operation of its cycle or after the last.
const AT_EDGE: u32 = 1;
/// Between two operations, but filled by the work left over.
const FILLED: u32 = 2;
pub const LEDGERS: usize = 3;
/// At an edge, with no record of what the GPU did.
const UNRECORDED: u32 = 3;

/// The time of each class of work.
type Classes = [f64; IDLE];

#[derive(Default)]
struct Cycle {
    /// From the start of its first step that counts to the end of its last.
    steps: Option<(u64, u64)>,
    /// The work that ran in those steps, and the work that they launched.
    ran: Classes,
    launched: Classes,
    /// The work of the steps before those is recorded too.
    has_earlier_work: bool,
    /// Its first operation with a launch record. The same thread would start the next step's work.
    opener: Option<Work>,
    /// How much of the work left over has filled gaps.
    filled_ns: u64,
}

/// The time that operations cover, each instant under the first class that has one running.
#[derive(Default)]
struct Coverage {
    now_ns: u64,
    /// For each class, the end of the work that has started.
    reached_ns: [u64; IDLE],
}

impl Coverage {
    fn advance(&mut self, until_ns: u64, mut spend: impl FnMut(usize, u64, u64)) {
        for (class, &reached_ns) in self.reached_ns.iter().enumerate() {
            let end_ns = reached_ns.min(until_ns);
            if self.now_ns < end_ns {
                spend(class, std::mem::replace(&mut self.now_ns, end_ns), end_ns);
            }
        }
    }

    fn add(&mut self, op: &Work) {
        self.now_ns = op.start_ns;
        let reached_ns = &mut self.reached_ns[op.class as usize];
        *reached_ns = op.end_ns.max(*reached_ns);
    }
}

/// Fills in the devices' parts, and adds a span to `blamed` for each gap. That span's `other` is
/// the index of its ledger, counted over all devices.
pub fn find(
    mut work: Sorted<Work>,
    devices: &mut [Device],
    steppers: &[SteppingProcess<'_>],
    streams: &Streams,
    blamed: &mut Sorter<Span>,
) -> io::Result<()> {
    while let Some(index) = work.peek().map(|op| op.device) {
        let device = &mut devices[index as usize];
        let stepper = &steppers[device.stepper];
        if device.latency_ns == u64::MAX {
            device.latency_ns = 0;
        }
        device.parts = vec![[0.0; 4]; stepper.buckets.len()];
        let mut walk = Walk {
            index,
            cycles: cycles(stepper),
            gaps: Sorter::default(),
            streams,
            last_on_stream: FxHashMap::default(),
            device,
            stepper,
        };
        walk.book_work(&mut work)?;
        walk.book_gaps(blamed)?;
    }
    Ok(())
}

fn cycles(stepper: &SteppingProcess<'_>) -> BTreeMap<u64, Cycle> {
    let mut cycles = BTreeMap::<u64, Cycle>::new();
    for step in stepper.capture.steps.values().filter(|_| stepper.has_steps) {
        let period = stepper.period_at(step.end_ns.saturating_sub(1));
        let Some(period) = period.filter(|period| period.end_ns == step.end_ns) else {
            continue;
        };
        let steps = &mut cycles.entry(step.cycle.into()).or_default().steps;
        let (start_ns, end_ns) = steps.unwrap_or((period.start_ns, period.end_ns));
        *steps = Some((start_ns.min(period.start_ns), end_ns.max(period.end_ns)));
    }
    cycles
}

/// The state of the walk through one GPU's work.
struct Walk<'a, 'b> {
    index: u32,
    device: &'b mut Device,
    stepper: &'b SteppingProcess<'a>,
    cycles: BTreeMap<u64, Cycle>,
    /// Each is the operation that ends the gap, with the gap's times and its kind as the class.
    gaps: Sorter<Work>,
    streams: &'b Streams,
    last_on_stream: FxHashMap<u32, Work>,
}

impl Walk<'_, '_> {
    fn book_work(&mut self, work: &mut Sorted<Work>) -> io::Result<()> {
        let (stepper, latency_ns) = (self.stepper, self.device.latency_ns);
        let (mut all, mut launched) = (Coverage::default(), Coverage::default());
        let (mut first_ns, mut last_cycle) = (u64::MAX, None);
        loop {
            let next = work.peek().filter(|op| op.device == self.index);
            let next = next.map(|op| Work {
                start_ns: op.start_ns.saturating_sub(latency_ns),
                end_ns: op.end_ns.saturating_sub(latency_ns),
                ..*op
            });
            let until_ns = next.map_or(u64::MAX, |op| op.start_ns);
            if let Some(cycle) = last_cycle.and_then(|cycle| self.cycles.get_mut(&cycle)) {
                all.advance(until_ns, |class, start_ns, end_ns| {
                    cycle.ran[class] += self.device.spend(stepper, class, start_ns, end_ns);
                });
                launched.advance(until_ns, |class, start_ns, end_ns| {
                    cycle.launched[class] += (end_ns - start_ns) as f64;
                });
            }
            match next {
                _ if all.now_ns >= until_ns => {}
                Some(op) if last_cycle == Some(op.cycle) => {
                    let delay = self.explain_delay(&op, all.now_ns);
                    self.gaps.push(Work {
                        start_ns: all.now_ns,
                        end_ns: until_ns,
                        class: BETWEEN_OPERATIONS,
                        delay,
                        ..op
                    })?
                }
                _ => self.find_edges(all.now_ns, last_cycle, next)?,
            }
            let Some(op) = next else { break };
            work.pop()?;
            (first_ns, last_cycle) = (first_ns.min(op.start_ns), Some(op.cycle));
            all.add(&op);
            self.last_on_stream.insert(op.stream, op);
            let cycle = self.cycles.entry(op.cycle).or_default();
            if let Some((start_ns, _)) = cycle.steps.filter(|_| op.thread != NO_THREAD) {
                cycle.opener.get_or_insert(op);
                cycle.has_earlier_work |= op.launch_end_ns < start_ns;
                if stepper.bucket_at(op.launch_end_ns) != OUTSIDE {
                    launched.add(&op);
                }
            }
        }
        let periods = stepper.pieces(first_ns, all.now_ns).filter_map(|one| one.0);
        let used_ns: f64 = periods.map(|period| period.ns() as f64).sum();
        let least_share = if stepper.has_steps { 1.0 / 3.0 } else { 0.0 };
        self.device.is_in_use = used_ns > least_share * stepper.total_ns();
        Ok(())
    }

    /// The kind of gap for the time in which the GPU was idle although `op` had been launched.
    fn explain_delay(&mut self, op: &Work, idle_since_ns: u64) -> u32 {
        let delay_ns = op
            .start_ns
            .saturating_sub(idle_since_ns.max(op.launch_end_ns));
        let last = self.last_on_stream.get(&op.stream);
        let after = last.map_or(0, |last| last.correlation);
        if let Some(awaited) =
            self.streams
                .awaited(self.device.process, op.stream, after, op.correlation)
        {
            let total_ns = self.device.awaited.entry(awaited).or_default();
            *total_ns = total_ns.saturating_add(delay_ns);
            return spans::BEHIND_EVENT;
        }
        // A graph's last nodes may be the ones that are missing.
        let mut neighbours = last.into_iter().chain([op]);
        match neighbours.any(|one| one.delay == spans::IN_GRAPH) {
            true if op.start_ns - idle_since_ns >= GRAPH_LATENCY_NS => spans::IN_GRAPH,
            true => spans::LAUNCHING,
            false => spans::QUEUED,
        }
    }

    /// For the time from the last operation of one cycle to the first of another.
    fn find_edges(
        &mut self,
        since_ns: u64,
        last_cycle: Option<u64>,
        next: Option<Work>,
    ) -> io::Result<()> {
        let capture = self.stepper.capture;
        let until_ns = next.map_or(u64::MAX, |op| op.start_ns);
        let is_passed = |number: u64| next.is_none_or(|op| number <= op.cycle);
        let later = self.cycles.range(last_cycle.unwrap_or(0)..);
        for (&number, cycle) in later.take_while(|&(&number, _)| is_passed(number)) {
            let (start_ns, end_ns) = cycle.steps.unwrap_or_default();
            let (start_ns, end_ns) = (start_ns.max(since_ns), end_ns.min(until_ns));
            if start_ns >= end_ns {
                continue;
            }
            let (op, is_recorded) = match next.filter(|op| op.cycle == number) {
                // PyTorch's traces hold the work of earlier steps too.
                Some(op) if capture.is_imported || op.thread == NO_THREAD => (Some(op), true),
                Some(op) => {
                    let queued_ns = until_ns.saturating_sub(op.launch_end_ns);
                    let limit_ns = QUEUED_BEHIND_NS.max((end_ns - start_ns) / 10);
                    (Some(op), queued_ns < limit_ns)
                }
                None => {
                    let launch_end_ns = end_ns;
                    let op = cycle.opener.map(|op| Work {
                        launch_end_ns,
                        ..op
                    });
                    // GPU records come late, so a capture that broke off lacks the last ones.
                    (op, next.is_some() || capture.end.is_some())
                }
            };
            self.gaps.push(Work {
                start_ns,
                end_ns,
                launch_end_ns: op.map_or(0, |op| op.launch_end_ns),
                device: self.index,
                class: if is_recorded { AT_EDGE } else { UNRECORDED },
                thread: op.map_or(NO_THREAD, |op| op.thread),
                site: op.map_or(NOWHERE, |op| op.site),
                cycle: number,
                correlation: 0,
                stream: 0,
                delay: op.map_or(spans::QUEUED, |op| op.delay),
            })?;
        }
        Ok(())
    }

    fn book_gaps(mut self, blamed: &mut Sorter<Span>) -> io::Result<()> {
        let mut gaps = std::mem::take(&mut self.gaps).finish()?;
        while let Some(gap) = gaps.pop()? {
            let idle_since_ns = self.fill(&gap);
            if gap.class == UNRECORDED {
                continue;
            }
            self.device
                .spend(self.stepper, IDLE, idle_since_ns, gap.end_ns);
            for part in blame(&gap, gap.class, idle_since_ns, gap.end_ns) {
                if part.state == spans::IN_GRAPH {
                    self.device
                        .waits
                        .spend(IN_GRAPHS, part.start_ns, part.end_ns);
                }
                blamed.push(part)?;
            }
            if gap.class == BETWEEN_OPERATIONS {
                let mut parts = blame(&gap, FILLED, gap.start_ns, idle_since_ns);
                parts.try_for_each(|part| blamed.push(part))?;
            }
        }
        Ok(())
    }

    /// Fills the gap's start with the work that its cycle left over, and returns where that ends.
    fn fill(&mut self, gap: &Work) -> u64 {
        let cycle = self.cycles.entry(gap.cycle).or_default();
        let differences: Classes = std::array::from_fn(|at| cycle.launched[at] - cycle.ran[at]);
        let left_over_ns = match cycle.has_earlier_work {
            true => 0,
            false => differences.iter().sum::<f64>() as u64,
        };
        let excesses = differences.map(|ns| ns.max(0.0));
        let mut reached_ns = gap.start_ns;
        for (period, start_ns, end_ns) in self.stepper.pieces(gap.start_ns, gap.end_ns) {
            let ns = (end_ns - start_ns).min(left_over_ns - cycle.filled_ns);
            let Some(period) = period.filter(|_| ns > 0) else {
                continue;
            };
            let share = ns as f64 / excesses.iter().sum::<f64>();
            for (part, excess_ns) in self.device.parts[period.bucket].iter_mut().zip(excesses) {
                *part += share * excess_ns;
            }
            cycle.filled_ns += ns;
            reached_ns = start_ns + ns;
        }
        reached_ns
    }
}

impl Device {
    /// Returns the part of that time which is in steps.
    fn spend(
        &mut self,
        stepper: &SteppingProcess<'_>,
        class: usize,
        start_ns: u64,
        end_ns: u64,
    ) -> f64 {
        self.waits.spend(class, start_ns, end_ns);
        let mut in_steps_ns = 0.0;
        for (period, from_ns, to_ns) in stepper.pieces(start_ns, end_ns) {
            let ns = (to_ns - from_ns) as f64;
            self.parts[period.map_or(OUTSIDE, |one| one.bucket)][class] += ns;
            in_steps_ns += period.map_or(0.0, |_| ns);
        }
        in_steps_ns
    }

    /// Takes this GPU's ledgers, which are the next in `ledgers`.
    pub(super) fn with_blame(self, ledgers: &mut impl Iterator<Item = Vec<Entry>>) -> Self {
        let [between, at_edges, filled] =
            [(); LEDGERS].map(|()| ledgers.next().unwrap_or_default());
        Self {
            gaps: [&between[..], &filled].concat(),
            idle: [between, at_edges].concat(),
            ..self
        }
    }
}

/// Spans for the part of a gap between two times. The launching thread is to blame only until its
/// launch returns.
fn blame(gap: &Work, ledger: u32, from_ns: u64, to_ns: u64) -> impl Iterator<Item = Span> {
    let launched_ns = match gap.launch_end_ns {
        ns if ns <= gap.start_ns => gap.start_ns,
        ns if ns.saturating_add(LATENCY_SLACK_NS) >= gap.end_ns => gap.end_ns,
        ns => ns,
    };
    let rest = if gap.thread == NO_THREAD {
        spans::UNEXPLAINED
    } else {
        gap.delay
    };
    let parts = [
        (spans::UNLAUNCHED, from_ns, launched_ns.min(to_ns)),
        (rest, launched_ns.max(from_ns), to_ns),
    ];
    let parts = parts
        .into_iter()
        .filter(|(_, from_ns, to_ns)| from_ns < to_ns);
    let gap_us = (gap.end_ns - gap.start_ns) / 1000;
    parts.map(move |(state, from_ns, to_ns)| Span {
        state,
        other: gap.device * LEDGERS as u32 + ledger,
        gap_us: gap_us.try_into().unwrap_or(u32::MAX),
        ..Span::new(spans::GAP, gap.thread, (from_ns, to_ns), gap.site)
    })
}
