//! Gives each piece of a step's time to one finding at most.
//!
//! An analysis only proposes a finding, with a claim on each piece of the time that it is about.
//! What a finding costs is what it is granted here, so no two findings can count the same time.

use rustc_hash::{FxHashMap, FxHashSet};

use super::blocking_time::BlockingTime;
use super::claim::{Claim, sum};
use super::finding::{Finding, Precedence};
use crate::aggregates::Piece;

/// A finding that is granted less than this share of its claims repeats others, and is dropped.
const LEAST_KEPT: f64 = 0.5;
/// A finding that loses more than this share of its claims says so in its evidence.
const NOTABLE_LOSS: f64 = 0.05;

fn precedence(finding: &Finding) -> Precedence {
    let awaited = finding.claims.iter().filter(|one| one.awaited.is_some());
    match finding.precedence {
        Precedence::Specific if sum(awaited) > sum(&finding.claims) / 2.0 => Precedence::Wait,
        precedence => precedence,
    }
}

/// Takes and returns findings with the index of their stepping process.
pub fn settle(
    blocking_times: &[BlockingTime<'_>],
    mut proposed: Vec<(usize, Finding)>,
) -> Vec<(usize, Finding)> {
    proposed.sort_by(|a, b| b.1.step_ns.total_cmp(&a.1.step_ns));
    proposed.sort_by_cached_key(|(_, finding)| precedence(finding));
    let mut all_grants = Vec::from_iter(blocking_times.iter().map(Grants::of));
    // The capture, loop thread and site of each claim that has been granted.
    let mut granted_sites = FxHashSet::default();
    let mut settled = Vec::<(usize, Finding)>::new();
    for (stepper, mut finding) in proposed {
        let (blocking, grants) = (&blocking_times[stepper], &mut all_grants[stepper]);
        let capture = std::ptr::from_ref(blocking.stepper.capture);
        // A loop that runs ahead of its GPU launches more work than its steps have time for.
        let claimed_ns = sum(&Grants::of(blocking).free_part_of(&finding.claims));
        // To wait for another stepping process's loop is to spend the same time on the same cause.
        finding.claims.retain(|claim| {
            let of_other = claim
                .awaited
                .filter(|one| Some(one.0) != blocking.stepper.thread);
            of_other.is_none_or(|(thread, site)| !granted_sites.contains(&(capture, thread, site)))
        });
        let granted = grants.free_part_of(&finding.claims);
        let granted_ns = sum(&granted);
        if granted_ns <= 0.0 || granted_ns < LEAST_KEPT * claimed_ns {
            if let Some((holder, ns)) = grants.main_holder(&finding.claims) {
                settled[holder].1.include(&finding, blocking.cost(ns));
            }
            continue;
        }
        grants.grant(&granted, settled.len());
        let threads = blocking.stepper.thread.iter();
        granted_sites.extend(
            threads.flat_map(|&id| granted.iter().map(move |one| (capture, id, one.entry.site))),
        );
        if granted_ns < (1.0 - NOTABLE_LOSS) * claimed_ns {
            let cost = blocking.cost(claimed_ns - granted_ns);
            let remark = format!("Another {cost} of it overlaps time that is counted elsewhere.");
            finding.remark(remark);
        }
        finding.step_ns = granted_ns / blocking.steps;
        finding.share = granted_ns / blocking.total_ns;
        finding.claims = granted;
        settled.push((stepper, finding));
    }
    join_by_line(blocking_times, settled)
}

/// One line that both computes and waits has one fix, and so is one finding: the largest.
fn join_by_line(
    blocking_times: &[BlockingTime<'_>],
    mut all: Vec<(usize, Finding)>,
) -> Vec<(usize, Finding)> {
    all.sort_by(|a, b| b.1.step_ns.total_cmp(&a.1.step_ns));
    let (mut joined, mut by_line) = (Vec::<(usize, Finding)>::new(), FxHashMap::default());
    for (stepper, finding) in all {
        let line = finding
            .line
            .clone()
            .filter(|line| line.number > 0 && finding.is_about_a_line());
        let first = line.map(|line| *by_line.entry((stepper, line)).or_insert(joined.len()));
        let Some((_, first)) = first.and_then(|at| joined.get_mut(at)) else {
            joined.push((stepper, finding));
            continue;
        };
        let blocking = &blocking_times[stepper];
        let cost = blocking.cost(finding.step_ns * blocking.steps);
        first.remark(format!(
            "For {cost} of this time, it {}.",
            finding.cause.wording().verb
        ));
        first.absorb(&finding);
    }
    joined
}

/// What has been granted of one stepping process's time.
struct Grants {
    /// The time, and the index of the last finding that got any.
    taken: FxHashMap<Piece, (f64, usize)>,
    /// By class. GPU operations overlap, so their lengths add up to more than the GPU's time.
    work_left_ns: [f64; 4],
}

impl Grants {
    fn of(blocking: &BlockingTime<'_>) -> Self {
        Self {
            taken: FxHashMap::default(),
            work_left_ns: blocking.device.map_or([0.0; 4], |device| device.in_steps()),
        }
    }

    /// Cuts each claim down to what is not granted yet, nor asked for earlier in `claims`.
    fn free_part_of(&self, claims: &[Claim]) -> Vec<Claim> {
        let (mut own, mut work_left_ns) = (FxHashMap::<Piece, f64>::default(), self.work_left_ns);
        let cut = claims.iter().map(|claim| {
            let taken_ns = self
                .taken
                .get(&claim.entry.piece)
                .map_or(0.0, |taken| taken.0);
            let own_ns = own.entry(claim.entry.piece).or_default();
            let mut ns = claim.ns.min(claim.piece_ns - taken_ns - *own_ns).max(0.0);
            if let Piece::Work { class, .. } = claim.entry.piece {
                ns = ns.min(work_left_ns[class]);
                work_left_ns[class] -= ns;
            }
            *own_ns += ns;
            Claim { ns, ..*claim }
        });
        cut.filter(|claim| claim.ns > 0.0).collect()
    }

    fn grant(&mut self, claims: &[Claim], finding: usize) {
        for claim in claims {
            let taken = self.taken.entry(claim.entry.piece).or_default();
            *taken = (taken.0 + claim.ns, finding);
            if let Piece::Work { class, .. } = claim.entry.piece {
                self.work_left_ns[class] -= claim.ns;
            }
        }
    }

    /// The finding that has most of what `claims` ask for, and how much.
    fn main_holder(&self, claims: &[Claim]) -> Option<(usize, f64)> {
        let mut held = FxHashMap::<usize, f64>::default();
        for claim in claims {
            if let Some(&(ns, holder)) = self.taken.get(&claim.entry.piece) {
                *held.entry(holder).or_default() += ns.min(claim.ns);
            }
        }
        held.into_iter().max_by(|a, b| a.1.total_cmp(&b.1))
    }
}
