//! Puts Python frames in the place of the evaluator frames that run them.
//!
//! From 3.11 each entry into the evaluator leaves a struct in its own native frame, and the
//! Python chain points to it. That address places the frames exactly, with no need for symbols.
//! Before 3.11 each Python frame has an evaluator frame of its own, so they pair up in order.

use super::Chain;
use crate::native;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Woven {
    /// An index into the native frames.
    Native(usize),
    /// An index into the Python frames.
    Python(usize),
    /// Python frames are missing here.
    Gap,
}

/// All frames, from the leaf towards the root.
pub fn weave(
    native: &[native::Frame],
    python: &Chain,
    minor: u32,
    is_evaluator: impl Fn(u64) -> bool,
) -> Vec<Woven> {
    let mut woven = Vec::with_capacity(native.len() + python.frames.len());
    let mut next_native = 0;
    if minor <= 10 && is_entering(native, python, &is_evaluator) {
        woven.push(Woven::Native(0));
        next_native = 1;
    }

    let mut first = 0;
    let runs = python
        .frames
        .split_inclusive(|frame| frame.anchor != 0 || minor <= 10);
    for run in runs {
        let indices = first..first + run.len();
        first = indices.end;
        if run.iter().all(|frame| frame.code == 0) {
            continue;
        }
        let anchor = run[run.len() - 1].anchor;
        let host = (next_native..native.len()).find(|&index| match native.get(index + 1) {
            Some(caller) if anchor != 0 => (native[index].sp..caller.sp).contains(&anchor),
            _ => is_evaluator(native[index].address),
        });
        // With no host, the native walk ended before it got this far.
        woven.extend((next_native..host.unwrap_or(native.len())).map(Woven::Native));
        next_native = host.map_or(native.len(), |host| host + 1);
        let with_code = indices.filter(|&index| python.frames[index].code != 0);
        woven.extend(with_code.map(Woven::Python));
    }
    if python.broken && !python.frames.is_empty() {
        woven.push(Woven::Gap);
    }
    woven.extend((next_native..native.len()).map(Woven::Native));
    woven
}

/// Whether the leaf is an evaluator whose Python frame is not linked yet, or no longer.
fn is_entering(
    native: &[native::Frame],
    python: &Chain,
    is_evaluator: impl Fn(u64) -> bool,
) -> bool {
    let evaluators = native.iter().filter(|frame| is_evaluator(frame.address));
    evaluators.count() == python.frames.len() + 1 && is_evaluator(native[0].address)
}
