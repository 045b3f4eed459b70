//! What a stack shows of a thread that waits for work, or that spins.

use profd_capture::model::FrameKind;
use profd_frameworks::cause::{Cause, Phase};
use profd_frameworks::system::is_c_library;

use super::Frames;

/// Whether the innermost frame that awaits work has called nothing but a way to block.
pub fn awaits_work(stack: &Frames<'_>) -> bool {
    let Some(at) = stack.iter().rposition(|(_, traits)| traits.awaits_work) else {
        return false;
    };
    // Python blocks in extension modules, of which there are too many to know.
    let is_python = stack[at].0.kind == FrameKind::Python;
    (stack[at + 1..].iter()).all(|(frame, traits)| match frame.kind {
        FrameKind::Python => traits.only_blocks || traits.is_glue,
        FrameKind::Native => is_python || traits.only_blocks || frame.inlined,
        _ => true,
    })
}

pub fn is_in_event_loop(stack: &Frames<'_>) -> bool {
    let mut runners = stack.iter().map(|(_, traits)| traits);
    let innermost = runners.rfind(|traits| traits.runs_event_loop || traits.runs_cell);
    innermost.is_some_and(|traits| traits.runs_event_loop)
}

/// The cause of a thread that runs only to wait. Other libraries' spins keep their callers' causes,
/// as that of a collective or of a call into CUDA does.
pub fn spin(stack: &Frames<'_>) -> Option<Cause> {
    let known = stack.iter().filter_map(|(_, traits)| traits.cause);
    let mut known = known.filter(|cause| matches!(cause, Cause::BusyWait | Cause::NoWork));
    known.next().or_else(|| {
        let at = stack.iter().position(|(_, traits)| traits.spins);
        let at = at.filter(|_| super::phase::of(stack) != Phase::Communication)?;
        let (frame, traits) = stack[..at].iter().rfind(|(frame, _)| match frame.kind {
            FrameKind::Native => !is_c_library(frame),
            kind => kind == FrameKind::Python,
        })?;
        match frame.kind {
            FrameKind::Native if traits.has_thread_pool => Some(Cause::ThreadPool),
            FrameKind::Native => traits.is_users.then_some(Cause::BusyWait),
            _ => Some(Cause::BusyWait),
        }
    })
}
