//! Matches each collective with that of the other ranks, to find how long each waited for the last.
//!
//! A collective ends for all of its ranks together, so the one that came last has the shortest
//! kernel. That needs no common clock. In a job with no such kernels, each step's time in
//! communication counts as one collective.

use std::hash::BuildHasher;
use std::io;

use itertools::Itertools;
use profd_capture::model::GpuOp;
use profd_capture::names;
use profd_frameworks::is_communication;
use rustc_hash::{FxBuildHasher, FxHashMap};

use super::meetings::Meetings;
use super::{Collective, SteppingProcess};
use crate::sorter::Sorted;

/// On one clock, the kernels of one collective end closer together than this.
const END_SLACK_NS: u64 = 1_000_000;

#[derive(Clone, Default)]
pub struct Arrivals {
    /// The collectives that were matched with other ranks', and those to which it came last.
    pub matched: u64,
    pub last: u64,
    pub unmatched: u64,
    /// The rank's time in those collectives, the part of it spent waiting for the last rank, and
    /// the others' mean wait for this one.
    pub ns: f64,
    pub waited_ns: f64,
    pub awaited_ns: f64,
    /// The number of each step that has such a collective, and this rank's wait in it, in order.
    pub step_waits_ns: Vec<(u64, f64)>,
    /// Its start in the collective for which the others waited longest, and that wait.
    pub worst: (u64, u64),
    /// A number that is equal for all ranks that can hold each other up, through any chain of
    /// collectives.
    pub component: usize,
}

/// No record names the peer of a transfer between two ranks of a larger group.
pub fn has_unknown_peer(name: &str, group_size: u32) -> bool {
    (name.starts_with("send") || name.starts_with("recv")) && group_size != 2
}

/// The row of a kernel that communicates.
pub fn collective(op: &GpuOp, stepper: usize, step: u64) -> Collective {
    let known = op.collective.as_deref();
    let group = known.map_or(("", ""), |one| (&*one.group, &*one.ranks));
    let is_alone = known.is_some_and(|one| has_unknown_peer(&one.name, one.size));
    let alone = is_alone.then_some(stepper);
    Collective {
        step,
        name: FxBuildHasher.hash_one((names::gpu_work(&op.work), group, alone)) | 1,
        kind: FxBuildHasher.hash_one((names::gpu_work(&op.work), known.and_then(|one| one.bytes))),
        stepper: stepper as u64,
        order: op.correlation,
        start_ns: op.start_ns,
        ns: op.end_ns - op.start_ns,
        meeting: 0,
        bytes: known.and_then(|one| one.bytes).unwrap_or(0),
        size: known.map_or(0, |one| one.size.into()),
    }
}

/// Gives the arrivals of each stepping process. Those that `is_aside` marks take no part. `also`
/// sees the rows of each collective that several ranks share.
pub fn compare(
    mut rows: Sorted<Collective>,
    steppers: &[SteppingProcess<'_>],
    is_aside: &[bool],
    meetings: &mut Meetings,
    also: &mut dyn FnMut(&[Collective]),
) -> io::Result<Vec<Arrivals>> {
    let mut matcher = Matcher::new(steppers, meetings);
    let has_kernels = (steppers.iter().flat_map(|stepper| stepper.gpu.keys()))
        .any(|key| is_communication(&key.2));
    let runs = runs(steppers);
    let mut alike = Vec::new();
    let rank_count = is_aside.iter().filter(|&&is_aside| !is_aside).count();
    while let Some(row) = rows.pop()?.filter(|_| rank_count > 1) {
        alike.extend((!is_aside[row.stepper as usize]).then_some(row));
        let next = rows.peek();
        if next.is_some_and(|next| (next.step, next.name) == (row.step, row.name)) {
            continue;
        }
        if has_kernels == (row.name != 0) && alike.iter().any(|row| row.ns > 0) {
            let run = |row: &Collective| runs[row.stepper as usize];
            alike.sort_by_key(run);
            for rows in alike.chunk_by(|a, b| run(a) == run(b)) {
                matcher.match_in_order(rows, also);
            }
        }
        alike.clear();
    }
    Ok(matcher.finish())
}

/// Of one collective: each stepping process that waited, the one that came last, and the wait.
pub fn waits(ranks: &[Collective]) -> impl Iterator<Item = (usize, usize, f64)> {
    let last = ranks.iter().min_by_key(|rank| rank.ns);
    ranks.iter().filter_map(move |rank| {
        let last = last.filter(|last| last.ns < rank.ns)?;
        let ns = (rank.ns - last.ns) as f64;
        Some((rank.stepper as usize, last.stepper as usize, ns))
    })
}

/// For each stepping process, how many of its rank had ended before it began. Each run of a job
/// counts its steps anew.
fn runs(steppers: &[SteppingProcess<'_>]) -> Vec<usize> {
    let span = |stepper: &SteppingProcess<'_>| {
        let span = (
            stepper.periods.first()?.start_ns,
            stepper.periods.last()?.end_ns,
        );
        Some((stepper.rank()?, stepper.capture.on_wall(span)))
    };
    let spans = steppers.iter().filter_map(span);
    let ends = spans.map(|(rank, span)| (rank, span.1)).into_group_map();
    let earlier = |(rank, (start_ns, _))| ends[&rank].iter().filter(|&&ns| ns <= start_ns).count();
    let run = |stepper| span(stepper).map_or(0, earlier);
    steppers.iter().map(run).collect()
}

struct Matcher<'a, 'b> {
    steppers: &'b [SteppingProcess<'a>],
    /// Until `finish`, each `component` is the index of a parent in a union-find forest.
    arrivals: Vec<Arrivals>,
    /// For each stepping process, the first one that has the same clock.
    clocks: Vec<usize>,
    meetings: &'b mut Meetings,
    /// The number of the job's ranks, if all of them are recorded.
    job_size: Option<u32>,
}

impl<'a, 'b> Matcher<'a, 'b> {
    fn new(steppers: &'b [SteppingProcess<'a>], meetings: &'b mut Meetings) -> Self {
        let mut firsts = FxHashMap::default();
        let clocks = steppers.iter().enumerate().map(|(index, stepper)| {
            let host = stepper.capture.host();
            let key = (host, host.is_none().then_some(&stepper.capture.path));
            *firsts.entry(key).or_insert(index)
        });
        let arrivals = (0..steppers.len()).map(|component| Arrivals {
            component,
            ..Arrivals::default()
        });
        let ranks = steppers
            .iter()
            .filter_map(|stepper| stepper.rank())
            .unique()
            .count();
        let job_size = steppers
            .iter()
            .find_map(|stepper| stepper.process?.world_size);
        Self {
            meetings,
            job_size: job_size.filter(|&size| size as usize == ranks),
            steppers,
            arrivals: arrivals.collect(),
            clocks: clocks.collect(),
        }
    }

    /// The rows have one step, name and group, and are in order of their stepping process and their
    /// launch.
    fn match_in_order(&mut self, rows: &[Collective], also: &mut dyn FnMut(&[Collective])) {
        let mut ranks = Vec::from_iter(rows.chunk_by(|a, b| a.stepper == b.stepper));
        self.cut_to_common_time(&mut ranks);
        if ranks.iter().any(|rank| rank.len() != ranks[0].len()) {
            (ranks.concat().chunks(1)).for_each(|alone| self.meet(alone));
            return;
        }
        for at in 0..ranks[0].len() {
            let rows = Vec::from_iter(ranks.iter().map(|rank| rank[at]));
            for together in self.ending_together(rows) {
                self.meet(&together);
                if together.len() > 1 {
                    also(&together);
                }
            }
        }
    }

    /// With no steps, each rank's rows start and stop where its recording does. On one clock, their
    /// ends show which of them all ranks have.
    fn cut_to_common_time(&mut self, ranks: &mut [&[Collective]]) {
        let firsts = || ranks.iter().map(|rank| &rank[0]);
        let has_steps = firsts().any(|row| self.steppers[row.stepper as usize].has_steps);
        if has_steps || !firsts().map(|row| self.end(row).0).all_equal() {
            return;
        }
        let start_ns = firsts().map(|row| self.end(row).1).max().unwrap_or(0);
        let nearest = |rank: &&[Collective]| {
            let distances = rank.iter().map(|row| self.end(row).1.abs_diff(start_ns));
            distances.position_min().unwrap_or(0)
        };
        let starts = Vec::from_iter(ranks.iter().map(nearest));
        let lengths = ranks.iter().zip(&starts).map(|(rank, at)| rank.len() - at);
        let count = lengths.min().unwrap_or(0);
        for (rank, at) in ranks.iter_mut().zip(starts) {
            self.arrivals[rank[0].stepper as usize].unmatched += (rank.len() - count) as u64;
            *rank = &rank[at..at + count];
        }
    }

    /// A row's clock, and its end on that.
    fn end(&self, row: &Collective) -> (usize, u64) {
        let (stepper, end_ns) = (row.stepper as usize, row.start_ns.saturating_add(row.ns));
        let (_, end_ns) = self.steppers[stepper].capture.on_wall((0, end_ns));
        (self.clocks[stepper], end_ns)
    }

    /// Where no record names the groups, kernels of one host that end apart are of different ones.
    fn ending_together(&self, rows: Vec<Collective>) -> Vec<Vec<Collective>> {
        let end = |row: &Collective| self.end(row);
        let are_apart = |a: &Collective, b: &Collective| {
            let ((clock, a_ns), (other_clock, b_ns)) = (end(a), end(b));
            let limit_ns = END_SLACK_NS.max(a.ns.abs_diff(b.ns) / 2);
            a.name != 0 && clock == other_clock && a_ns.abs_diff(b_ns) > limit_ns
        };
        let by_end = Vec::from_iter(rows.iter().copied().sorted_by_key(end));
        if !by_end.windows(2).any(|pair| are_apart(&pair[0], &pair[1])) {
            return vec![rows];
        }
        let groups = by_end.chunk_by(|a, b| end(a).0 == end(b).0 && !are_apart(a, b));
        groups.map(<[_]>::to_vec).collect()
    }

    fn meet(&mut self, ranks: &[Collective]) {
        let Some(last) = ranks.iter().min_by_key(|rank| rank.ns) else {
            return;
        };
        if ranks.len() == 1 {
            self.arrivals[last.stepper as usize].unmatched += 1;
            return;
        }
        self.meetings.add(ranks, self.job_size);
        let mut others_ns = 0.0;
        for rank in ranks {
            self.unite(rank.stepper as usize, last.stepper as usize);
            let own = &mut self.arrivals[rank.stepper as usize];
            let waited_ns = (rank.ns - last.ns) as f64;
            own.matched += 1;
            own.ns += rank.ns as f64;
            own.waited_ns += waited_ns;
            match own.step_waits_ns.last_mut() {
                Some((step, ns)) if *step == rank.step => *ns += waited_ns,
                _ => own.step_waits_ns.push((rank.step, waited_ns)),
            }
            others_ns += waited_ns / (ranks.len() - 1) as f64;
        }
        let own = &mut self.arrivals[last.stepper as usize];
        own.last += 1;
        own.awaited_ns += others_ns;
        if others_ns as u64 > own.worst.1 {
            own.worst = (last.start_ns, others_ns as u64);
        }
    }

    fn root(&mut self, mut stepper: usize) -> usize {
        while self.arrivals[stepper].component != stepper {
            let grandparent = self.arrivals[self.arrivals[stepper].component].component;
            self.arrivals[stepper].component = grandparent;
            stepper = grandparent;
        }
        stepper
    }

    fn unite(&mut self, a: usize, b: usize) {
        let (a, b) = (self.root(a), self.root(b));
        self.arrivals[a.max(b)].component = a.min(b);
    }

    fn finish(mut self) -> Vec<Arrivals> {
        // Ranks whose peers are not all known may be each other's.
        let is_open = |one: &Arrivals| one.unmatched > 0 || one.matched == 0;
        let open =
            Vec::from_iter((0..self.steppers.len()).filter(|&at| is_open(&self.arrivals[at])));
        for pair in open.windows(2) {
            self.unite(pair[0], pair[1]);
        }
        for stepper in 0..self.steppers.len() {
            self.arrivals[stepper].component = self.root(stepper);
        }
        self.arrivals
    }
}
