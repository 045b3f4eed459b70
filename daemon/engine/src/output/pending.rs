//! Events that wait to learn whether they are kept, and in which step.

use std::ops::Range;

use profd_capture::model::{Event, StepPosition};

use super::gpu_run::GpuRun;
use super::writer::{Frames, Unsymbolized};
use crate::steps::{PendingPosition, StepAssigner};

/// Makes an event from its span and its place, so that no event exists before its step is known.
pub(super) enum Build {
    /// One event, from the first kept moment to the last.
    Whole(Box<dyn FnOnce(Range<u64>, StepPosition) -> Event>, Frames),
    /// One for each step that the span touches.
    Split(Box<dyn Fn(Range<u64>, StepPosition) -> Event>, Frames),
    Gpu(GpuRun),
}

pub(super) struct PendingEvent {
    pub position: PendingPosition,
    pub build: Build,
    /// Roughly the memory that it takes.
    pub bytes: usize,
}

#[derive(Default)]
pub(super) struct PendingEvents {
    events: Vec<PendingEvent>,
    /// The position that will be decided first, so that the list is searched only when it has been.
    earliest: Option<PendingPosition>,
}

impl PendingEvents {
    pub fn push(&mut self, event: PendingEvent) {
        if (self.earliest.as_ref())
            .is_none_or(|earliest| event.position.span.end < earliest.span.end)
        {
            self.earliest = Some(event.position.clone());
        }
        self.events.push(event);
    }

    /// Removes those whose steps are known now. Returns what is kept of them, and their bytes.
    pub fn release(&mut self, steps: &StepAssigner) -> (Vec<Unsymbolized>, usize) {
        let (mut kept, mut bytes) = (Vec::new(), 0);
        if !(self.earliest.as_ref()).is_some_and(|earliest| steps.has_decided(earliest)) {
            return (kept, bytes);
        }
        for event in (self.events).extract_if(.., |event| steps.has_decided(&event.position)) {
            bytes += event.bytes;
            let mut pieces = steps.resolve(&event.position);
            match event.build {
                Build::Split(build, frames) => kept.extend(pieces.map(|(piece, place)| {
                    Unsymbolized::Event(build(piece, place), frames.clone())
                })),
                Build::Whole(build, frames) => kept.extend(pieces.next().map(|(first, place)| {
                    let end_ns = pieces.last().map_or(first.end, |(last, _)| last.end);
                    Unsymbolized::Event(build(first.start..end_ns, place), frames)
                })),
                Build::Gpu(run) => kept.extend(
                    pieces
                        .next()
                        .map(|(_, place)| Unsymbolized::Gpu(run, place)),
                ),
            }
        }
        let positions = self.events.iter().map(|event| &event.position);
        self.earliest = positions.min_by_key(|position| position.span.end).cloned();
        (kept, bytes)
    }
}
