//! Whether a job is stuck, and on whom. `docs/hangs.md` has the rules.
//!
//! It reads only the captures' dumps. `graph` says who waits for whom, and which threads nothing can
//! wake. `locks`, `stalls` and `ranks` each look there for some kinds of hang.

mod graph;
mod hang;
mod locks;
mod ranks;
mod reading;
mod snapshot;
mod stalls;
pub mod wording;

use itertools::Itertools;
use rustc_hash::FxHashSet;

use self::graph::Graph;
pub use self::hang::Hang;
use self::hang::{HANG, NOT_STUCK};
use self::snapshot::ThreadId;
pub use self::snapshot::{Doing, Process, Snapshot, Thread};
use crate::capture::Capture;
use crate::units::SECOND;
use crate::{Recording, Selection, units};

/// A job counts as making steps until it has made none for this many medians, and for this long.
const MEDIANS_OF_SILENCE: u64 = 5;
const LEAST_SILENCE_NS: u64 = 2 * SECOND;
const MOST_HANGS: usize = 5;

pub struct Verdict<'a> {
    pub snapshot: Snapshot<'a>,
    /// Those that hold the job up come first.
    pub hangs: Vec<Hang>,
    /// With no hang, what is known instead.
    pub remark: Option<Hang>,
    /// Another job in the dump is running.
    has_other_work: bool,
}

impl<'a> Verdict<'a> {
    /// It is empty if no capture has a dump.
    pub fn of(recording: &'a Recording) -> Self {
        let snapshot = Snapshot::of(recording);
        let graph = Graph::of(&snapshot);
        let mut hangs = stalls::stopped(&graph);
        hangs.extend(locks::find(&graph));
        stalls::find(&graph, &mut hangs);
        let of_ranks = ranks::find(&graph, &mut hangs);
        stalls::find_long_waits(&graph, &mut hangs);

        let awaited = graph.reach_of_job();
        for hang in &mut hangs {
            hang.holds_job = hang.threads.iter().any(|thread| awaited.contains(thread));
        }
        let progress = recent_progress_ns(recording);
        if let Some(silence_ns) = progress {
            hangs.retain(|hang| !hang.is_tentative);
            hangs
                .iter_mut()
                .for_each(|hang| hang.holds_job &= hang.stuck_ns <= silence_ns);
        }
        hangs.sort_by_key(|hang| (!hang.holds_job, hang.is_tentative));
        let hangs = Vec::from_iter(merge(hangs).into_iter().take(MOST_HANGS));
        let remark = hangs.is_empty().then(|| match progress {
            Some(silence_ns) => steps(&graph, silence_ns),
            None => of_ranks.or_else(|| stalls::remark(&graph)),
        });
        let is_at_work = |leader: ThreadId| {
            let reach = graph.reach(leader);
            let runs = |&id: &ThreadId| snapshot.threads[id].doing == Doing::Running;
            snapshot.process_of(leader).children.is_empty()
                && reach.iter().any(runs)
                && stalls::is_explained(&hangs, &reach).is_none()
        };
        Self {
            has_other_work: !hangs.is_empty() && graph.leaders().any(is_at_work),
            remark: remark.flatten(),
            hangs,
            snapshot,
        }
    }

    /// Those that belong in a summary. A helper that spins or starves is no news if the job goes on, and
    /// nor is a pause at the very end. `holds_job` then says that there is nothing else to explain.
    pub fn into_findings(self) -> Vec<Hang> {
        let extents = (self.snapshot.processes.iter()).filter_map(|one| one.capture.extent);
        let recorded_ns = extents
            .map(|(start_ns, end_ns)| end_ns.saturating_sub(start_ns))
            .max();
        let judge = |mut hang: Hang| {
            let is_news = hang.holds_job || hang.kind != HANG;
            // How long a loop has spun is not known.
            let may_be_a_pause = hang.is_tentative
                && hang.cause != "spin"
                && Some(hang.stuck_ns.saturating_mul(2)) < recorded_ns;
            hang.holds_job &= !may_be_a_pause && !self.has_other_work;
            (is_news && !(may_be_a_pause && hang.stuck_ns < LEAST_SILENCE_NS)).then_some(hang)
        };
        self.hangs.into_iter().filter_map(judge).collect()
    }

    /// The threads that the verdict is about, the most important first.
    pub fn named_threads(&self) -> impl Iterator<Item = ThreadId> {
        let all = self.hangs.iter().chain(&self.remark);
        all.flat_map(|hang| hang.threads.iter().copied())
    }
}

/// How long before the dump the job last made a step or finished work on a GPU, unless that is long.
fn recent_progress_ns(recording: &Recording) -> Option<u64> {
    let silence_ns = |capture: &Capture| {
        let header = capture.dump.as_ref()?.header;
        let last_ns = header.last_boundary_ns.max(capture.last_gpu_work_ns);
        (last_ns > 0).then(|| header.time_ns.saturating_sub(last_ns))
    };
    let silence_ns = recording.captures.iter().filter_map(silence_ns).min()?;
    let median_ns = Selection {
        recording,
        step: None,
    }
    .median_step_ns()
    .unwrap_or(0);
    (silence_ns < LEAST_SILENCE_NS.max(median_ns.saturating_mul(MEDIANS_OF_SILENCE)))
        .then_some(silence_ns)
}

fn steps(graph: &Graph<'_>, silence_ns: u64) -> Option<Hang> {
    let headline = format!(
        "The job made progress {} before the dump.",
        units::duration(silence_ns)
    );
    let mut remark = Hang::new(
        graph.snapshot,
        (NOT_STUCK, "steps"),
        graph.leaders().next()?,
        headline,
    );
    (remark.line, remark.rank) = (None, None);
    Some(remark)
}

/// Makes one of the hangs that several processes have at one line.
fn merge(hangs: Vec<Hang>) -> Vec<Hang> {
    let mut merged = Vec::<(Hang, Vec<Hang>)>::new();
    for hang in hangs {
        let is_alike = |other: &Hang| (other.cause, &other.name) == (hang.cause, &hang.name);
        match merged.iter_mut().find(|(first, _)| is_alike(first)) {
            Some((_, others)) => others.push(hang),
            None => merged.push((hang, Vec::new())),
        }
    }
    let join = |(mut first, others): (Hang, Vec<Hang>)| {
        let ranks = others.iter().flat_map(|other| other.ranks.iter().copied());
        let known = FxHashSet::from_iter(first.ranks.iter().copied());
        let ranks = Vec::from_iter(ranks.filter(|rank| !known.contains(rank)).unique());
        match (others.len(), ranks.len()) {
            (0, _) => {}
            (count, 0) => first.say(format!(
                "The same holds for {}.",
                units::counted(count as u64, "more thread")
            )),
            _ => first.say(format!(
                "The same holds for {}.",
                wording::ranks(ranks.iter().copied())
            )),
        }
        first.ranks.extend(ranks);
        first
            .threads
            .extend(others.into_iter().flat_map(|other| other.threads));
        first
    };
    merged.into_iter().map(join).collect()
}
