//! An event, and what to save for it.

use std::ops::Range;

use profd_analysis::history::{History, Unfinished};
use profd_analysis::units::counted;
use profd_capture::proto::Trigger;

/// How many usual steps are saved before an event, at the least.
pub(super) const LEAST_BEFORE: usize = 10;

pub(super) struct Firing {
    pub trigger: Trigger,
    /// The time of the event itself. What is saved begins at `from_ns`.
    pub span: Range<u64>,
    pub from_ns: u64,
    pub unfinished: Unfinished,
    /// A healthy job has these, so they do not count towards `--max-triggers`.
    pub is_first_chore: bool,
}

pub(super) fn trigger(name: &str, process: u32, step: Option<u64>, text: String) -> Trigger {
    Trigger {
        name: name.into(),
        process,
        step,
        text,
        ..Trigger::default()
    }
}

/// Such as `rank 3` or `process 42`.
pub(super) fn title(history: &History, id: u32) -> String {
    let known = history.processes.get(&id);
    match known.and_then(|one| one.rank) {
        Some(rank) => format!("rank {rank}"),
        None => format!("process {}", known.map_or(0, |one| one.pid)),
    }
}

/// The slow steps and requests that fired nothing.
#[derive(Default)]
pub(super) struct PassedOver {
    pub routine: u64,
    pub noise: u64,
    pub too_soon: u64,
}

impl PassedOver {
    pub fn sentence(&self) -> Option<String> {
        let reasons = [
            (
                self.routine,
                "for an evaluation, a checkpoint or a new epoch like an earlier one",
            ),
            (self.noise, "for a moment that was not its own doing"),
            (self.too_soon, "just after an event that was saved"),
        ];
        let reasons = reasons.into_iter().filter(|(count, _)| *count > 0);
        let reasons =
            Vec::from_iter(reasons.map(|(count, why)| format!("{} {why}", counted(count, "time"))));
        (!reasons.is_empty()).then(|| {
            format!(
                "the job was slow and nothing was saved {}",
                reasons.join(", and ")
            )
        })
    }
}
