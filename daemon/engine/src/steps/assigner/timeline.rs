//! The spans of time in which events are kept, for events that come late or last long.

use std::collections::VecDeque;
use std::ops::Range;

use profd_capture::model::StepPosition;

/// Either reaches further back than any record comes late.
const KEPT_NS: u64 = 600 * crate::SECOND;
const CAPACITY: usize = 100_000;

#[derive(Default)]
pub(super) struct Timeline {
    /// In order. The last may reach to the end of time.
    spans: VecDeque<(Range<u64>, StepPosition)>,
}

impl Timeline {
    /// From `time_ns` on, events have this place or, with none, are dropped.
    pub fn set(&mut self, time_ns: u64, place: Option<StepPosition>) {
        if let Some((span, _)) = self.spans.back_mut() {
            span.end = span.end.min(time_ns);
        }
        if let Some(place) = place {
            let is_old = |(span, _): &(Range<u64>, _)| span.end.saturating_add(KEPT_NS) < time_ns;
            while self.spans.len() == CAPACITY || self.spans.front().is_some_and(is_old) {
                self.spans.pop_front();
            }
            self.spans.push_back((time_ns..u64::MAX, place));
        }
    }

    /// The start and place of the span that has not ended.
    pub fn open(&self) -> Option<(u64, StepPosition)> {
        let (span, place) = self.spans.back()?;
        (span.end == u64::MAX).then_some((span.start, *place))
    }

    /// The parts of `range` that are kept.
    pub fn pieces(&self, range: Range<u64>) -> impl Iterator<Item = (Range<u64>, StepPosition)> {
        let first = self
            .spans
            .partition_point(|(span, _)| span.end <= range.start);
        (self.spans.range(first..))
            .take_while(move |(span, _)| span.start < range.end)
            .map(move |(span, place)| {
                (span.start.max(range.start)..span.end.min(range.end), *place)
            })
            .filter(|(piece, _)| !piece.is_empty())
    }
}
