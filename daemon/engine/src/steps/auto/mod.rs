//! Chooses, for one process, which of the things that fire in it marks its steps.
//!
//! A backward pass is a step in a loop that updates its weights by hand, but not in one that
//! accumulates gradients, and only what follows tells them apart. So a firing that is not the
//! chosen marker's stays pending, until a better one shows it to be part of a step or none comes.

mod firing;
#[cfg(test)]
mod tests;
mod updates;

use profd_frameworks::steps::MarkerKind;
use rustc_hash::FxHashMap;

pub(crate) use self::firing::{Firing, MarkerSource};
use self::firing::{
    MOST_PENDING, PATIENCE, PATIENCE_WITH_PASSES, SHORTEST_LOOP, favourite, has_lasted,
};
use self::updates::Updates;
use crate::SECOND;

const MOST_SOURCES: usize = 4096;

#[derive(Default)]
pub(crate) struct MarkerChooser {
    updates: Updates,
    chosen: Option<MarkerSource>,
    /// How often the chosen source has fired.
    steps: u64,
    /// The most that each other source has fired within one step.
    usual: FxHashMap<MarkerSource, u32>,
    in_this_step: FxHashMap<MarkerSource, u32>,
    pending: Vec<Firing>,
    longest_run: u32,
    /// The firings that have turned out to be boundaries, for the caller to take.
    pub boundaries: Vec<Firing>,
}

impl MarkerChooser {
    /// `best` is the highest kind that is being watched in the process.
    pub fn fire(&mut self, firing: Firing, best: MarkerKind) {
        if firing.source.kind == MarkerKind::Update {
            self.updates.update(firing);
            self.weigh_updates(best);
        } else {
            self.fire_inside_update(&firing, best);
            self.weigh(firing, best);
        }
    }

    /// What an optimizer's closure does is no marker, but shows that an iteration has begun.
    pub fn fire_inside_update(&mut self, firing: &Firing, best: MarkerKind) {
        self.updates.work(firing);
        self.weigh_updates(best);
    }

    /// Stops waiting for an iteration's further updates, if its first came before `time_ns`.
    pub fn conclude_updates_before(&mut self, time_ns: u64, best: MarkerKind) {
        let is_due = (self.updates.held.first()).is_some_and(|first| first.time_ns < time_ns);
        if is_due || self.updates.is_out_of_patience() {
            self.updates.conclude();
            self.weigh_updates(best);
        }
    }

    fn weigh_updates(&mut self, best: MarkerKind) {
        for firing in std::mem::take(&mut self.updates.firings) {
            self.weigh(firing, best);
        }
    }

    fn weigh(&mut self, firing: Firing, best: MarkerKind) {
        let source = firing.source;
        if self.chosen == Some(source) {
            self.end_step();
            return self.boundaries.push(firing);
        }
        // A job that trains also evaluates, and one that calls a model also loads batches for it.
        if !source.kind.closes_step() && self.chosen.is_some_and(|old| old.kind > source.kind) {
            return;
        }
        if self.in_this_step.len() == MOST_SOURCES {
            self.in_this_step.clear();
        }
        let count = self.in_this_step.entry(source).or_default();
        *count += 1;
        let usual = self.usual.get(&source).copied().unwrap_or(0);
        let Some(unusual @ 1..) = count.checked_sub(usual) else {
            return;
        };
        self.longest_run = if self.pending.is_empty() {
            1
        } else {
            self.longest_run.max(unusual)
        };
        self.pending.push(firing);
        let is_first_optimizer = source.kind == MarkerKind::Update
            && self.chosen.is_none_or(|old| old.kind < MarkerKind::Update);
        let is_unbeatable = source.kind >= best && source.kind != MarkerKind::Operator;
        if is_first_optimizer {
            self.keep_finished_loop();
            self.choose(source, best);
        } else if is_unbeatable && unusual >= 2 {
            self.choose(source, best);
        }
    }

    pub fn has_pending(&self) -> bool {
        self.last_pending_ns().is_some()
    }

    /// The time of the first firing from `floor_ns` on that may yet be a boundary.
    pub fn first_pending_ns(&self, floor_ns: u64) -> Option<u64> {
        let first = |firings: &Vec<Firing>| {
            let expired = firings.partition_point(|firing| firing.time_ns < floor_ns);
            Some(firings.get(expired)?.time_ns)
        };
        let lists = [&self.pending, &self.updates.held];
        lists.into_iter().filter_map(first).min()
    }

    pub fn last_pending_ns(&self) -> Option<u64> {
        let lasts = self.pending.last().into_iter();
        let lasts = lasts.chain(self.updates.held.last());
        lasts.map(|firing| firing.time_ns).max()
    }

    /// At most how many boundaries the pending firings of any one source can come to.
    pub fn longest_run(&self) -> usize {
        self.pending.len().min(self.longest_run as usize) + self.updates.held.len()
    }

    /// Whether the pending firings of one source are many enough to be a loop. A loader may fetch
    /// several batches at once before a slow step, so a short burst of those is not yet one.
    pub fn has_loop(&self, is_idle: bool) -> bool {
        self.likeliest().is_some_and(|(source, count, span_ns)| {
            count >= SHORTEST_LOOP
                && (is_idle || span_ns > SECOND || source.kind != MarkerKind::Batch)
        })
    }

    /// The favourite of the pending firings, how many are its, and the time that those span.
    fn likeliest(&self) -> Option<(MarkerSource, usize, u64)> {
        if self.updates.owes_firing() {
            return None;
        }
        let (source, count) = favourite(&self.pending, |_| true)?;
        let mut own = self.pending.iter().filter(|one| one.source == source);
        let (first, last) = (own.next()?, own.next_back()?);
        Some((source, count, last.time_ns - first.time_ns))
    }

    pub fn is_full(&self) -> bool {
        self.pending.len() >= MOST_PENDING
    }

    /// Whether the pending firings have gone on for too long to be part of one step.
    pub fn is_out_of_patience(&self, best: MarkerKind) -> bool {
        if self.is_full() {
            return true;
        }
        let Some((source, count, span_ns)) = self.likeliest() else {
            return false;
        };
        let patience = match source.kind {
            kind if kind >= best => 0,
            MarkerKind::Backward => PATIENCE_WITH_PASSES,
            _ => PATIENCE,
        };
        has_lasted(count, span_ns, patience)
    }

    /// Assumes that no better marker will come, and leaves nothing pending.
    pub fn decide(&mut self, best: MarkerKind) {
        while let Some((source, _)) = favourite(&self.pending, |_| true) {
            self.choose(source, best);
        }
        self.pending.clear();
    }

    /// Decides all that is pending, as nothing more will fire. A job may have had only one step.
    pub fn finish(&mut self, best: MarkerKind) {
        self.conclude_updates_before(u64::MAX, best);
        self.updates = Updates::default();
        let only = self.pending.iter().max_by_key(|one| one.source.kind);
        let only = only.cloned().filter(|_| self.chosen.is_none());
        self.decide(best);
        if self.chosen.is_none() {
            self.boundaries.extend(only);
        }
    }

    fn end_step(&mut self) {
        self.keep_finished_loop();
        self.pending.clear();
        self.steps += 1;
        if self.usual.len() >= MOST_SOURCES {
            self.usual.clear();
        }
        for (source, count) in self.in_this_step.drain() {
            let usual = self.usual.entry(source).or_default();
            *usual = count.max(*usual);
        }
    }

    /// A second loop may run backward passes from another line without firing the chosen marker. If
    /// they stopped before those of the step that is ending, this makes them boundaries too.
    fn keep_finished_loop(&mut self) {
        let mut passes = self.in_this_step.keys();
        let has_several = passes
            .by_ref()
            .filter(|s| s.kind == MarkerKind::Backward)
            .count()
            > 1;
        let is_pass = |one: &&Firing| one.source.kind == MarkerKind::Backward;
        let last = self.pending.iter().rfind(is_pass).map(|one| one.source);
        let has_usual = self
            .in_this_step
            .keys()
            .any(|source| source.kind == MarkerKind::Backward && self.usual.contains_key(source));
        let usual = &self.usual;
        let is_apart = |source: MarkerSource| {
            source.kind == MarkerKind::Backward
                && !usual.contains_key(&source)
                && (has_usual || Some(source) != last)
        };
        if self.steps >= 2 && has_several {
            let found = loop_among(&self.pending, is_apart);
            self.in_this_step
                .retain(|source, _| found.first().is_none_or(|one| one.source != *source));
            self.boundaries.extend(found);
        }
    }

    fn choose(&mut self, source: MarkerSource, best: MarkerKind) {
        let mut before = std::mem::take(&mut self.pending);
        let first = before.iter().position(|one| one.source == source);
        let after = before.split_off(first.unwrap_or(0));
        let earlier = loop_among(&before, |other| other.kind >= source.kind);
        self.boundaries.extend(earlier);
        (self.chosen, self.steps) = (Some(source), 0);
        self.usual.clear();
        self.in_this_step.clear();
        for firing in after {
            self.weigh(firing, best);
        }
    }
}

fn loop_among(firings: &[Firing], admits: impl Fn(MarkerSource) -> bool) -> Vec<Firing> {
    let found = favourite(firings, admits).filter(|(_, count)| *count >= SHORTEST_LOOP);
    let is_in = |one: &&Firing| found.is_some_and(|(source, _)| source == one.source);
    firings.iter().filter(is_in).cloned().collect()
}
