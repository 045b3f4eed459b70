//! Greenlets, which are Python coroutines that take turns on their thread's native stack.

use profd_unwind::native::Frame;
use profd_unwind::python::Chain;

use super::code::ProcessCode;
use super::raw::{Modules, RawFrame};
use crate::processes::Codes;

/// A greenlet's stack starts under whichever caller first switched to it, and that memory has
/// since been reused. So nothing above the start of its outermost Python frame is its caller.
/// `frames` go from the leaf to the root. Returns whether they are a greenlet's.
pub(super) fn cut_at_root(frames: &mut Vec<RawFrame>, modules: &Modules) -> bool {
    let is_python = |frame: &RawFrame| matches!(frame, RawFrame::Python { .. });
    let is_greenlet = |frame: &RawFrame| matches!(*frame, RawFrame::Native { module, .. } if modules[module].is_greenlet);
    let root = frames
        .iter()
        .rposition(is_python)
        .and_then(|outermost| Some(outermost + frames[outermost..].iter().position(is_greenlet)?));
    if let Some(root) = root {
        frames.truncate(root);
        frames.push(RawFrame::Remark("[greenlet]"));
    }
    root.is_some()
}

/// A switch replaces the native stack first and the Python frames later, so in between they belong
/// to different greenlets. If this may be such a moment, returns the native frames that are sure.
pub(super) fn sure_during_switch<'a>(
    code: &ProcessCode,
    codes: &Codes,
    native: &'a [Frame],
    python: &Chain,
) -> Option<&'a [Frame]> {
    let is_greenlet = |frame: &Frame| {
        let module = code.module_at(frame.address);
        module.is_some_and(|(module, _)| module.is_greenlet)
    };
    let is_evaluator = |frame: &Frame| code.is_evaluator(frame.address);
    let mut frames = native
        .iter()
        .take_while(|_| code.process.image.has_greenlets);
    let sure = &native[..=frames.position(is_greenlet)?];
    // A greenlet that is starting has no frame yet, or a stale pointer in its place.
    let has_python =
        (python.frames.iter()).any(|frame| frame.code != 0 && codes.get(frame.code).is_some());
    let is_settled = has_python
        && (sure.iter().any(is_evaluator) || agree(native, python, is_evaluator, is_greenlet));
    (!is_settled).then_some(sure)
}

/// Whether the Python frames point to exactly the evaluators on this greenlet's native stack.
/// Before CPython 3.11 they point to none.
fn agree(
    native: &[Frame],
    python: &Chain,
    is_evaluator: impl Fn(&Frame) -> bool,
    is_greenlet: impl Fn(&Frame) -> bool,
) -> bool {
    let mut calls = native.windows(2);
    let runs = python.frames.split_inclusive(|frame| frame.anchor != 0);
    let mut runs = runs.filter(|run| run.iter().any(|frame| frame.code != 0));
    let are_placed = runs.all(|run| {
        let host = calls.find(|call| is_evaluator(&call[0]));
        host.is_some_and(|call| (call[0].sp..call[1].sp).contains(&run[run.len() - 1].anchor))
    });
    let mut outer = calls.take_while(|call| !is_greenlet(&call[0]));
    are_placed && !python.broken && !outer.any(|call| is_evaluator(&call[0]))
}
