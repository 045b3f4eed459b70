//! The frames that only pass a call on, and that the flame graph leaves out at first.

use profd_capture::model::{Frame, FrameKind};

/// How a process or thread gets to the interpreter.
const START_UP: [&str; 7] = [
    "_start",
    "__libc_start_main",
    "__libc_start_call_main",
    "clone",
    "clone3",
    "__clone3",
    "start_thread",
];

/// Each frame, and whether it folds. The leaf stays unless it is the interpreter's, so that time
/// keeps its place.
pub fn folding(stack: &[Frame]) -> impl Iterator<Item = (&Frame, bool)> {
    let runs_python = stack.iter().any(|frame| frame.kind == FrameKind::Python);
    let is_kept = move |at: usize, frame: &Frame| match frame.kind {
        FrameKind::Interpreter => !runs_python,
        _ if at + 1 == stack.len() => true,
        FrameKind::Native if runs_python && START_UP.contains(&&*frame.function) => false,
        _ => !profd_frameworks::dispatches(frame),
    };
    (stack.iter().enumerate()).map(move |(at, frame)| (frame, !is_kept(at, frame)))
}
