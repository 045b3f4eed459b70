//! Why a recording has no sample, no GPU work, no timed call and no request.

use crate::aggregates::{Aggregates, Group, SteppingProcess};
use crate::site::NOWHERE;

/// The kinds of the engine's notes that explain missing GPU work, each with its cause.
const NOTES: [(&str, &str); 4] = [
    ("gpu_other_profiler", "other_profiler"),
    ("gpu_other_engine", "other_profiler"),
    ("gpu_not_injected", "no_library"),
    ("gpu_not_started", "cuda_not_started"),
];

/// A cause and a sentence, if nothing was recorded.
pub fn explain(aggregates: &Aggregates<'_>) -> Option<(&'static str, String)> {
    let is_empty = |stepper: &SteppingProcess<'_>| {
        stepper.kept.samples + stepper.kept.gpu_records + stepper.kept.calls == 0
            && stepper.capture.requests.is_empty()
    };
    let stepper = aggregates
        .steppers
        .first()
        .filter(|_| aggregates.steppers.iter().all(is_empty))?;
    let capture = stepper.capture;
    let message = capture.end.as_ref().map_or("", |end| &end.message);
    let noted = NOTES.iter().find_map(|&(kind, cause)| {
        let note = capture.notes.iter().find(|note| note.kind == kind)?;
        Some((cause, note.text.clone()))
    });
    let waits =
        Group::of(&stepper.entries).only(|entry| entry.site != NOWHERE && entry.starved.is_none());
    let longest = waits.split(|entry| (aggregates.sites[entry.site].name(), entry.cause));
    let reason = capture.end_reason();
    Some(match (noted, longest.first()) {
        _ if capture.is_imported => (
            "empty_trace",
            "The trace holds no operator and no GPU work; check the activities and the schedule given to torch.profiler.".into(),
        ),
        (Some(noted), _) => noted,
        _ if message.starts_with("no step boundary") => ("no_boundary", format!("The schedule is counted in steps, but {message}.")),
        (None, Some(((name, cause), _))) if reason != "target_exited" => (
            "slept",
            format!("The target slept throughout: {name} {}.", cause.wording().verb),
        ),
        _ if matches!(reason, "target_exited" | "stopped" | "broke_off" | "error") || capture.windows.is_empty() => (
            "ended_early",
            format!("The recording ended ({reason}) before anything was kept."),
        ),
        _ => (
            "too_little_cpu",
            "The target used too little CPU time for a sample; record for longer, or raise --frequency.".into(),
        ),
    })
}
