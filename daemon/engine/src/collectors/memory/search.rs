//! One search for what stays: it traces some of a process's allocators for a few steps, and then sees
//! what is freed in the steps after.
//!
//! Page faults cannot tell. In a heap, what stays often takes the place of something that was freed,
//! and so the fault goes to the line that next makes the heap grow.

use std::sync::Arc;

use profd_capture::model::Stack;
use profd_capture::proto::{Retained, StackFrame, record::Kind, retained::Allocator};
use profd_ebpf::MOST_SAMPLED_BLOCKS;
use profd_symbols::Detail;
use rustc_hash::{FxHashMap, FxHashSet};

use super::background::Background;
use super::traps::{Means, Traps, Unplaced};
use super::turnover::Turnover;
use crate::output::LateRecords;
use crate::probes::allocators::Family;
use crate::processes::sharing::{Page, PageMap};
use crate::processes::{Process, Procfs};
use crate::stacks::RawStack;
use crate::{MILLISECOND, SECOND};

/// The allocators that are tried in turn. All but the first can slow a step, and the last does.
pub(super) const ROUNDS: [&[Family]; 3] = [
    &[Family::Tensors, Family::Arrays, Family::Mappings],
    &[Family::Python],
    &[Family::Malloc],
];
/// About a second of a job's time.
const MOST_HITS: u64 = 1_000_000;
const MOST_BLOCKS: usize = 1 << 16;
const LEAST_CHECKED_BYTES: u64 = 128 << 10;
const MOST_CHECKED: usize = 256;
const MOST_STACKS: usize = 128;
/// How many samples what stays in a step should get.
const SAMPLES_A_STEP: u64 = 96;
const LEAST_INTERVAL_BYTES: u64 = 2048;
/// Each of CPython's pools is one sample, so this much must come.
const LEAST_BYTES_OF_POOLS: u64 = 256 << 10;
const MOST_BEATS_FOR_POOLS: u64 = 256;
/// How long allocations are traced for, in the first round and in the others.
const LEAST_NS: [u64; 2] = [200 * MILLISECOND, 30 * MILLISECOND];
const LEAST_BEATS_WATCHED: u32 = 2;
/// Where it costs little, blocks are watched for so many beats or so long, so that a queue is not taken
/// for a leak. The second pair is for a job that has been seen to drop old blocks.
const PATIENCE: [(u32, u64); 2] = [(12, SECOND), (100, 10 * SECOND)];

struct Block {
    size: u64,
    /// The part of its size that adds to the process's memory.
    bytes: u64,
    device: Option<u32>,
    stack: Arc<RawStack>,
    /// It counts as freed only once the step has ended, since a job that exits frees everything.
    is_freed: bool,
}

#[derive(Clone, Copy, Default)]
struct Span {
    start_ns: u64,
    end_ns: u64,
    beats: u32,
}

/// The eighths of each large block that are resident. One that is never touched takes no memory.
type Residence = Vec<((Family, u64), u64)>;

pub(super) struct Search {
    pub round: usize,
    /// It repeats a round that found blocks to stay, now that the growth has paused.
    pub is_confirming: bool,
    /// What the process grows by in a beat, and in how many beats it surely does all its work once.
    pub growth_bytes: u64,
    period: u32,
    pub began_ns: u64,
    traps: Traps,
    collected: Option<Span>,
    watched: Option<Span>,
    blocks: FxHashMap<(Family, u64), Block>,
    /// What was allocated between the placing of the probes and the first whole step.
    early: FxHashSet<(Family, u64)>,
    /// How many blocks from before the probes were freed after that step, as a queue drops its oldest.
    pub old_releases: usize,
    turnover: Turnover,
    /// The blocks that were freed only steps later.
    queued: Vec<((Family, u64), Block)>,
    /// The last beat added to those, so the rest of the queue is likely to follow.
    is_draining: bool,
    hits: u64,
    is_spoiled: bool,
    process: (Procfs, u32),
    /// Gives nothing if the process has gone.
    residence: Background<Option<Residence>>,
    awaits_residence: bool,
}

impl Search {
    /// `pages` have lately been added to the process.
    pub fn start(
        means: &Means,
        (process, pages): (&Process, Vec<u64>),
        (round, is_confirming): (usize, bool),
        (growth_bytes, period): (u64, u32),
        now_ns: u64,
    ) -> Self {
        let sampling_bytes = (growth_bytes / SAMPLES_A_STEP).max(LEAST_INTERVAL_BYTES);
        let (traps, period) = match ROUNDS[round] {
            [Family::Python] => {
                let beats = LEAST_BYTES_OF_POOLS
                    .div_ceil(growth_bytes.max(1))
                    .min(MOST_BEATS_FOR_POOLS);
                (
                    Traps::on_pools(means, process, pages),
                    period.max(beats as u32),
                )
            }
            families @ [Family::Malloc] => (
                Traps::on_functions(means, process, families, sampling_bytes),
                period,
            ),
            families => (Traps::on_functions(means, process, families, 1), period),
        };
        Self {
            round,
            is_confirming,
            growth_bytes,
            period,
            began_ns: now_ns,
            traps,
            collected: None,
            watched: None,
            blocks: FxHashMap::default(),
            early: FxHashSet::default(),
            old_releases: 0,
            turnover: Turnover::default(),
            queued: Vec::new(),
            is_draining: false,
            hits: 0,
            is_spoiled: false,
            process: (process.procfs, process.info.pid),
            residence: Background::default(),
            awaits_residence: false,
        }
    }

    pub fn allocated(
        &mut self,
        (family, address): (Family, u64),
        (bytes, device): (u64, Option<u32>),
        stack: impl FnOnce() -> Arc<RawStack>,
    ) {
        if self.watched.is_some() {
            return self.freed(family, address, 0);
        } else if self.collected.is_none() {
            return self
                .early
                .extend((self.early.len() < MOST_BLOCKS).then_some((family, address)));
        }
        let block = Block {
            size: bytes,
            bytes,
            device,
            stack: stack(),
            is_freed: false,
        };
        self.blocks.insert((family, address), block);
        let most = if self.round == 0 {
            MOST_BLOCKS
        } else {
            MOST_SAMPLED_BLOCKS / 2
        };
        self.is_spoiled |= self.blocks.len() > most;
    }

    /// `bytes` is 0 if the size is unknown.
    pub fn freed(&mut self, family: Family, address: u64, bytes: u64) {
        let is_mapping = family == Family::Mappings;
        let family = if is_mapping { Family::Tensors } else { family };
        if self.watched.is_none() {
            let key = (family, address);
            let is_own = self.blocks.remove(&key).is_some();
            if family == Family::Malloc && bytes > 0 && !is_own && self.collected.is_some() {
                self.turnover.dropped(bytes);
            }
            let is_old = !(is_own || self.early.remove(&key) || is_mapping);
            let is_late = self.collected.is_some_and(|span| span.beats > 0);
            self.old_releases += usize::from(is_old && is_late && self.round == 0);
        } else if let Some(block) = self.blocks.get_mut(&(family, address)) {
            block.is_freed = true;
        }
    }

    pub fn was_hit(&mut self, hits: u64) {
        self.hits += hits;
    }

    /// A release may have been missed.
    pub fn spoil(&mut self) {
        self.is_spoiled = true;
    }

    pub fn beat(&mut self, time_ns: u64) {
        let fresh = Span {
            start_ns: time_ns,
            end_ns: time_ns,
            beats: 0,
        };
        let Some(span) = self.watched.as_mut().or(self.collected.as_mut()) else {
            let placed_ns = self.traps.placed_ns.get().and_then(|placed| placed.ok());
            self.collected = placed_ns.filter(|&ns| ns <= time_ns).map(|_| fresh);
            return;
        };
        (span.end_ns, span.beats) = (time_ns, span.beats + 1);
        let is_enough =
            span.beats >= self.period && span.end_ns - span.start_ns >= LEAST_NS[self.round.min(1)];
        let is_queued = self.round == 0 && span.beats > LEAST_BEATS_WATCHED;
        let freed = self.blocks.extract_if(|_, block| block.is_freed);
        let freed = freed.inspect(|(_, block)| self.turnover.carried(block.size));
        let before = self.queued.len();
        self.queued.extend(freed.filter(|_| is_queued));
        self.is_draining = self.queued.len() > before;
        if self.watched.is_none() && is_enough {
            (self.watched, self.traps.allocating) = (Some(fresh), None);
        } else if self.watched.is_some_and(|span| span.beats == 1) {
            self.ask_for_residence();
        }
        self.take_residence();
    }

    fn take_residence(&mut self) {
        for answer in self.residence.take_results() {
            self.awaits_residence = false;
            self.is_spoiled |= answer.is_none();
            for (key, eighths) in answer.into_iter().flatten().filter(|one| one.1 < 8) {
                (self.blocks.entry(key))
                    .and_modify(|block| block.bytes = block.bytes / 8 * eighths);
            }
        }
    }

    fn ask_for_residence(&mut self) {
        // A smaller one may be a sample that stands for more than its own size.
        let least_bytes = LEAST_CHECKED_BYTES.max(self.growth_bytes / SAMPLES_A_STEP);
        let large = self
            .blocks
            .iter()
            .filter(|(_, block)| block.device.is_none() && block.bytes > least_bytes);
        let large = Vec::from_iter(
            large
                .map(|(&key, block)| (key, block.bytes))
                .take(MOST_CHECKED),
        );
        let (procfs, pid) = self.process;
        if !large.is_empty() {
            self.awaits_residence = self.residence.run(move || {
                let map = PageMap::open(procfs, pid)?;
                let all = large.into_iter().map(|(key, bytes)| {
                    let pages =
                        (0..8).map(|at| map.page(key.1.checked_add(bytes / 16 * (2 * at + 1))?));
                    let present = pages.map(|page| Some(u64::from(page? != Page::Absent)));
                    Some((key, present.sum::<Option<u64>>()?))
                });
                all.collect()
            });
        }
    }

    pub fn is_over(&self) -> bool {
        self.is_spoiled
            || self.hits > MOST_HITS
            || self.traps.placed_ns.get().is_some_and(Result::is_err)
            || self.has_watched_enough() && !self.awaits_residence
    }

    /// Whether it was given up, since its probes could have got the process killed.
    pub fn was_near_limit(&self) -> bool {
        self.traps.placed_ns.get() == Some(&Err(Unplaced::NearLimit))
    }

    fn has_watched_enough(&self) -> bool {
        self.collected
            .zip(self.watched)
            .is_some_and(|(collected, watched)| {
                let has_queue = self.is_draining || self.queued.len() < self.old_releases;
                let (beats, ns) = PATIENCE[usize::from(has_queue)];
                let is_patient = watched.beats >= beats || watched.end_ns - watched.start_ns >= ns;
                watched.beats >= collected.beats.max(LEAST_BEATS_WATCHED)
                    && (self.round > 0 || is_patient)
                    || watched.beats > 0 && self.blocks.is_empty()
            })
    }

    /// Whether the job has been running more slowly for it.
    pub fn is_costly(&self) -> bool {
        self.round > 0 && self.hits > 0
    }

    /// Takes off the blocks that only replace older ones. `usual_releases` is how many old blocks the
    /// process freed in its last search, if it has had one.
    pub fn conclude(&mut self, usual_releases: Option<usize>) {
        self.take_residence();
        // Its large blocks may take no memory at all.
        self.is_spoiled |= self.awaits_residence;
        let sizes = self.blocks.values().map(|block| block.size).collect();
        let new_share = std::mem::take(&mut self.turnover).new_share(sizes);
        for block in self.blocks.values_mut() {
            block.bytes = (block.bytes as f64 * new_share(block.size)) as u64;
        }
        // If old blocks went about as fast as these came, they may be in a queue, whose end was not seen.
        let unexplained = self.old_releases.saturating_sub(self.queued.len());
        let is_open = 2 * unexplained > self.blocks.len() && !self.has_watched_enough();
        let is_new = usual_releases.is_some_and(|usual| 2 * usual < self.old_releases);
        // While it still collects, those releases may be the job's exit.
        if is_open && is_new && self.watched.is_some() {
            // That is new, so what the last search saw stay was a queue that has since filled.
            self.queued.extend(self.blocks.drain());
        } else {
            self.is_spoiled |= is_open || self.watched.is_none_or(|span| span.beats == 0);
        }
    }

    /// The span of the allocations, if a whole step has passed since, and nothing was lost.
    fn usable(&self) -> Option<Span> {
        self.collected.filter(|_| !self.is_spoiled)
    }

    /// Whether what stays is at least this share of the growth.
    pub fn explains(&self, share: f64) -> bool {
        let bytes: u64 = self.blocks.values().map(|block| block.bytes).sum();
        let growth = |span: Span| self.growth_bytes as f64 * f64::from(span.beats);
        (self.usable()).is_some_and(|span| bytes > 0 && bytes as f64 >= share * growth(span))
    }

    /// `has_steps` if the beats were steps.
    pub fn into_records(self, process: u32, has_steps: bool, detail: Detail) -> LateRecords {
        let span = self.usable();
        // A stack with no bytes tells a report that its blocks pass through a queue.
        let queued = self
            .queued
            .into_iter()
            .map(|(key, block)| (key, Block { bytes: 0, ..block }));
        let blocks = self.blocks.into_iter().chain(queued);
        let family = ROUNDS[self.round][0];
        Box::new(move || {
            let Some(span) = span else {
                return Vec::new();
            };
            let mut sums = FxHashMap::<(Family, Option<u32>, Stack), u64>::default();
            for ((family, _), block) in blocks {
                *sums
                    .entry((family, block.device, block.stack.symbolize(detail)))
                    .or_default() += block.bytes;
            }
            let mut sums = Vec::from_iter(sums);
            // That nothing stayed is a result too.
            sums.extend(
                sums.is_empty()
                    .then(|| ((family, None, Stack::default()), 0)),
            );
            sums.sort_by_key(|(_, bytes)| std::cmp::Reverse(*bytes));
            let records =
                sums.into_iter()
                    .take(MOST_STACKS)
                    .map(|((family, device, stack), bytes)| {
                        let allocator = match family {
                            Family::Tensors | Family::Mappings => Allocator::Tensors,
                            Family::Arrays => Allocator::Arrays,
                            Family::Malloc => Allocator::Malloc,
                            Family::Python => Allocator::Python,
                            Family::Refusals => Allocator::Unknown,
                        };
                        Kind::Retained(Retained {
                            process,
                            allocator: allocator.into(),
                            device,
                            start_ns: span.start_ns,
                            end_ns: span.end_ns,
                            steps: if has_steps { span.beats } else { 0 },
                            bytes,
                            frames: StackFrame::of_stack(&stack),
                        })
                    });
            records.collect()
        })
    }
}
