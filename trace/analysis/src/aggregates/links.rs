//! Compares the process groups that do the same transfers, to find one whose link is slow.
//!
//! The rank that comes last to a collective waits for nobody, so the shortest kernel is the transfer.

use std::collections::BTreeMap;

use itertools::Itertools;
use rustc_hash::{FxHashMap, FxHashSet};

use super::Collective;
use crate::IndexSet;

/// Messages whose sizes keep changing cannot be compared, and must not fill the memory.
const MAX_TRANSFERS: usize = 1 << 16;
/// A slow transfer takes this many times as long as in the other groups.
const SLOW: f64 = 1.5;

#[derive(Default)]
pub struct Links {
    /// The stepping processes of each group.
    groups: IndexSet<Vec<usize>>,
    /// By kind of transfer and group.
    transfers: BTreeMap<(u64, usize), Transfers>,
}

#[derive(Clone, Copy, Default)]
struct Transfers {
    /// That of its rows.
    name: u64,
    count: f64,
    ns: f64,
}

/// A group whose transfers take longer than the same ones do in groups of other ranks.
#[derive(Default)]
pub struct SlowLink {
    pub steppers: Vec<usize>,
    /// That of the rows of one of its slow transfers.
    pub name: u64,
    /// The time of its slow transfers in all steps, and what the other groups would need for them.
    pub ns: f64,
    pub usual_ns: f64,
    /// By stepping process and kind of transfer, the second as a share of the first. It also has
    /// the other groups that are slow, as one bad card can be in many.
    pub shares: FxHashMap<(usize, u64), f64>,
}

impl Links {
    /// Takes the rows of one collective.
    pub fn add(&mut self, ranks: &[Collective]) {
        // A rank that is not recorded may have come later still.
        let last = ranks.iter().min_by_key(|rank| rank.ns);
        let Some(last) = last.filter(|last| ranks.len() as u64 >= last.size) else {
            return;
        };
        let steppers = Vec::from_iter(ranks.iter().map(|rank| rank.stepper as usize).sorted());
        let known = self.groups.get_index_of(&steppers);
        let is_known = known.is_some_and(|group| self.transfers.contains_key(&(last.kind, group)));
        if last.name != 0 && (is_known || self.transfers.len() < MAX_TRANSFERS) {
            let group = self.groups.insert_full(steppers).0;
            let all = self.transfers.entry((last.kind, group)).or_default();
            (all.name, all.count, all.ns) = (last.name, all.count + 1.0, all.ns + last.ns as f64);
        }
    }

    /// The group that loses most time.
    pub fn slowest(&self, rank_of: impl Fn(usize) -> Option<u32>) -> Option<SlowLink> {
        let mut links = BTreeMap::<usize, SlowLink>::new();
        let mut shares = FxHashMap::default();
        let mean_ns = |one: &Transfers| one.ns / one.count;
        for (kind, alike) in &self.transfers.iter().chunk_by(|((kind, _), _)| *kind) {
            let mut alike =
                Vec::from_iter(alike.map(|(&(_, group), transfers)| (group, transfers)));
            alike.sort_by(|a, b| mean_ns(a.1).total_cmp(&mean_ns(b.1)));
            let (group, own) = alike.pop()?;
            let steppers = &self.groups[group];
            // A group that shares a rank with it has another job to do, on another kind of link.
            let ranks = FxHashSet::from_iter(steppers.iter().filter_map(|&one| rank_of(one)));
            let is_shared = |&one: &usize| {
                steppers.binary_search(&one).is_ok()
                    || rank_of(one).is_some_and(|rank| ranks.contains(&rank))
            };
            let is_apart = |other: usize| !self.groups[other].iter().any(is_shared);
            alike.retain(|&(other, _)| {
                self.groups[other].len() == steppers.len() && is_apart(other)
            });
            let usual_ns = alike
                .get(alike.len().saturating_sub(1) / 2)
                .map(|one| mean_ns(one.1));
            if let Some(usual_ns) = usual_ns.filter(|&ns| mean_ns(own) > SLOW * ns) {
                let link = links.entry(group).or_default();
                link.steppers.clone_from(steppers);
                (link.name, link.ns) = (own.name, link.ns + own.ns);
                link.usual_ns += own.count * usual_ns;
                for (group, one) in alike.into_iter().chain([(group, own)]) {
                    let slow = self.groups[group]
                        .iter()
                        .filter(|_| mean_ns(one) > SLOW * usual_ns);
                    shares.extend(slow.map(|&stepper| ((stepper, kind), usual_ns / mean_ns(one))));
                }
            }
        }
        let slowest = (links.into_values())
            .max_by(|a, b| (a.ns - a.usual_ns).total_cmp(&(b.ns - b.usual_ns)))?;
        Some(SlowLink { shares, ..slowest })
    }

    /// By the `name` and `kind` of its rows, a transfer's mean time in the slowest group that has it.
    pub fn means_ns(&self) -> FxHashMap<(u64, u64), f64> {
        let means =
            (self.transfers.iter()).map(|(key, one)| ((one.name, key.0), one.ns / one.count));
        let mut longest = FxHashMap::<_, f64>::default();
        for (key, ns) in means {
            longest
                .entry(key)
                .and_modify(|known| *known = known.max(ns))
                .or_insert(ns);
        }
        longest
    }
}
