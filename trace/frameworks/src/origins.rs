//! Stacks of GPU work that also show the code which asked for it, where that is not its launch.
//!
//! Such a stack is two stacks with a synthetic frame between them, so that whatever goes by stacks
//! or by their innermost line needs to know no more:
//!
//! ```text
//! forward code;[backward];the autograd engine's launch
//! the graph's launch;[captured];the code that captured the node
//! ```

use profd_capture::model::{Frame, FrameKind, Stack};
use profd_capture::names;

use crate::code::library_path;
use crate::framework::Meaning;
use crate::known::pytorch;
use crate::{rules, system};

pub const BACKWARD: &str = "[backward]";
pub const CAPTURED: &str = "[captured]";
const MADE_BY: &str = "[made by ";

/// On a CPU, the backward pass keeps its own stack. This frame in it names the line that made the
/// running node.
pub fn made_by(line: &Frame) -> Frame {
    Frame {
        kind: FrameKind::Synthetic,
        function: format!("{MADE_BY}{}]", names::frame(line)).into(),
        ..line.clone()
    }
}

/// The Python frame for which [`made_by`] gave this one.
pub fn maker(frame: &Frame) -> Option<Frame> {
    let label =
        (frame.function.strip_prefix(MADE_BY)).filter(|_| frame.kind == FrameKind::Synthetic)?;
    Some(Frame {
        kind: FrameKind::Python,
        function: label.split_once(" (")?.0.into(),
        ..frame.clone()
    })
}

/// `forward` made the node that `launch` runs. None if `launch` is better left as it is.
pub fn splice_backward(forward: &[Frame], launch: &[Frame]) -> Option<Stack> {
    let launch = &launch[launch.iter().rposition(pytorch::runs_node).unwrap_or(0)..];
    if launch.iter().any(is_not_the_nodes) {
        return None;
    }
    let is_python = |frame: &Frame| frame.kind == FrameKind::Python;
    let is_own_program = |frame: &Frame| !frame.module.is_empty() && !system::is_installed(frame);
    let line = (forward.iter().rposition(is_python))
        .or_else(|| forward.iter().rposition(is_own_program))?;
    Some(splice(&forward[..=line], BACKWARD, launch))
}

/// `replay` launched a graph, and `capture` had put this piece of work into it. The callers that
/// `capture` shares with the `beginning` of the capture only started it, as a server's start-up does.
pub fn splice_captured(replay: &[Frame], beginning: &[Frame], capture: &[Frame]) -> Stack {
    let shared_with = |other: &[Frame]| {
        other
            .iter()
            .zip(capture)
            .take_while(|(a, b)| a == b)
            .count()
    };
    let shared = &capture[..shared_with(replay).max(shared_with(beginning))];
    // With no line, a function's frame is the same for all the calls that it makes.
    let is_unsure = shared.last().is_some_and(|frame| frame.line == 0);
    splice(
        replay,
        CAPTURED,
        &capture[shared.len() - usize::from(is_unsure)..],
    )
}

fn splice(outer: &[Frame], marker: &str, inner: &[Frame]) -> Stack {
    let marker = [Frame::named(FrameKind::Synthetic, marker.into())];
    outer.iter().chain(&marker).chain(inner).cloned().collect()
}

/// Recomputation has its own lines, and is not the work of the node that first needs its result. Nor
/// is the gathering of parameters with which FSDP precedes a node.
pub fn is_not_the_nodes(frame: &Frame) -> bool {
    match frame.kind {
        FrameKind::Python => library_path(&frame.file).is_some_and(|file| {
            rules::of_python(file, &frame.function)
                .any(|meaning| matches!(meaning, Meaning::Recomputes | Meaning::HooksNode))
        }),
        _ => false,
    }
}

pub fn is_marker(frame: &Frame, marker: &str) -> bool {
    frame.kind == FrameKind::Synthetic && &*frame.function == marker
}

/// Whether it is either marker.
pub fn is_joint(frame: &Frame) -> bool {
    is_marker(frame, BACKWARD) || is_marker(frame, CAPTURED)
}

/// The index of the first frame that belongs to the work itself, and not to the code that led to
/// it at another time.
pub fn work_start(stack: &[Frame]) -> usize {
    stack.iter().rposition(is_joint).map_or(0, |at| at + 1)
}

/// Whether it is work of the backward pass that has a forward line, and the stack does not show it.
pub fn lacks_forward(stack: &[Frame]) -> bool {
    let start = work_start(stack);
    let is_spliced = stack[..start]
        .last()
        .is_some_and(|frame| is_marker(frame, BACKWARD));
    let node = stack[start..].iter().rposition(pytorch::runs_node);
    let has_none = |frame: &Frame| {
        is_not_the_nodes(frame) || frame.function.contains(pytorch::ACCUMULATING_NODE)
    };
    !is_spliced && node.is_some_and(|at| !stack[start + at..].iter().any(has_none))
}

/// The part of a stack that ends with the CUDA call which launched the work.
pub fn until_launch(stack: &[Frame]) -> &[Frame] {
    let joint = stack.iter().position(|frame| is_marker(frame, CAPTURED));
    &stack[..joint.unwrap_or(stack.len())]
}
