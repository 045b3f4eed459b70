//! A finding's claim on a piece of a step's time.

use crate::aggregates::{Entry, Group, Piece};
use crate::site::SiteId;

#[derive(Clone, Copy)]
pub struct Claim {
    pub(super) entry: Entry,
    /// The length of the piece, and how much of it is claimed.
    pub(super) piece_ns: f64,
    pub(super) ns: f64,
    /// For a wait, the thread that it was followed to, and where that was.
    pub(super) awaited: Option<(u32, SiteId)>,
}

impl Claim {
    pub fn new(entry: &Entry, ns: f64) -> Self {
        let awaited = entry.culprit.filter(|_| entry.is_wait);
        Self {
            entry: *entry,
            // GPU work is a mean over the GPUs, so a claim for the busiest one can exceed the
            // entry.
            piece_ns: match entry.piece {
                Piece::Watched(_) => entry.ns,
                Piece::Work { .. } => entry.ns.max(ns),
            },
            ns,
            awaited: awaited.map(|culprit| (culprit.thread, culprit.site)),
        }
    }

    /// A group that stands for only a part of its entries claims that part of each.
    pub fn all(group: &Group<'_>) -> Vec<Self> {
        let whole_ns: f64 = group.entries.iter().map(|entry| entry.ns).sum();
        let part = group.ns / whole_ns.max(f64::MIN_POSITIVE);
        let entries = group.entries.iter().filter(|entry| entry.ns > 0.0);
        entries.map(|one| Self::new(one, part * one.ns)).collect()
    }
}

pub fn sum<'a>(claims: impl IntoIterator<Item = &'a Claim>) -> f64 {
    claims.into_iter().fold(0.0, |sum, claim| sum + claim.ns)
}
