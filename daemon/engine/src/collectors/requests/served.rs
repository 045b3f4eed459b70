//! Writes a request, and its parts.

use std::ops::Range;
use std::sync::Arc;

use profd_capture::Counter;
use profd_capture::model::{Event, Request, RequestPart, Stack, StepPosition};

use crate::collectors::Context;
use crate::output::Frames;
use crate::processes::ProcessKey;

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Ending {
    Exact,
    Sampled,
    /// It was still under way.
    Cut,
}

/// What is known of a request from its start.
pub(crate) struct Served {
    pub id: u32,
    /// In the capture.
    pub thread: u32,
    pub start_ns: u64,
    pub name: Arc<str>,
    pub function: Arc<str>,
    pub is_coroutine: bool,
}

impl Served {
    pub fn write(self, context: &mut Context, key: ProcessKey, end_ns: u64, ending: Ending) {
        let whole = self.start_ns..end_ns.max(self.start_ns + 1);
        let asked = whole.clone();
        let is_kept = write(context, key, whole, Frames::None, move |kept, place| {
            Event::Request(Request {
                thread: self.thread,
                start_ns: kept.start,
                end_ns: kept.end,
                id: self.id,
                name: self.name,
                function: self.function,
                is_partial: ending == Ending::Cut || kept != asked,
                is_end_sampled: ending == Ending::Sampled,
                is_coroutine: self.is_coroutine,
                place,
            })
        });
        let is_sampled = is_kept && ending == Ending::Sampled;
        (context.output).count(Counter::RequestEndsSampled, is_sampled.into());
    }

    /// With no frames, `thread` works for the request in the span.
    pub fn write_part(
        &self,
        context: &mut Context,
        key: ProcessKey,
        thread: u32,
        span: Range<u64>,
        awaits: Frames,
    ) {
        let request = self.id;
        write(context, key, span, awaits, move |kept, place| {
            Event::RequestPart(RequestPart {
                thread,
                start_ns: kept.start,
                end_ns: kept.end,
                request,
                awaits: Stack::default(),
                place,
            })
        });
    }
}

/// Returns whether any of the span may be kept.
fn write(
    context: &mut Context,
    key: ProcessKey,
    span: Range<u64>,
    frames: Frames,
    build: impl FnOnce(Range<u64>, StepPosition) -> Event + 'static,
) -> bool {
    let known = context
        .steps
        .zip(context.members.recorded(key))
        .filter(|_| !span.is_empty());
    let Some(kept) = known.and_then(|(steps, member)| steps.assign_whole(&member.lineage, span))
    else {
        return false;
    };
    if context.output.span(kept, frames, build).is_err() {
        context.output.count_backlogged(Counter::RequestsLost, 1);
    }
    true
}
