//! What `torch.compile` has compiled, by function.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use profd_capture::proto::Compile;

use crate::capture::Capture;

pub struct CompileTotals<'a> {
    /// The function's latest compilation that has a reason or, with none, its first.
    pub latest: &'a Compile,
    /// How often it was compiled, and how many of those Dynamo still remembered and so have a time.
    pub count: u64,
    pub timed: u64,
    /// With the compilations of its backward pass.
    pub total_ns: u64,
    pub gave_up: bool,
}

/// Whether it overlaps a span of the capture's own clock.
pub fn overlaps(capture: &Capture, compile: &Compile, span: (u64, u64)) -> bool {
    let (start_ns, end_ns) = capture.on_wall(span);
    compile.realtime_ns < end_ns
        && compile.realtime_ns.saturating_add(compile.duration_ns) > start_ns
}

/// Longest first. `is_whole` if `all` starts with the first compilation that is remembered, so that
/// those before it count too.
pub fn by_function<'a>(
    all: impl Iterator<Item = (&'a Capture, &'a Compile)>,
    is_whole: bool,
) -> Vec<CompileTotals<'a>> {
    let mut rows = BTreeMap::new();
    // By function and process: how many were seen, and how many there must have been.
    let mut counts = BTreeMap::<_, (u64, u64)>::new();
    for (capture, compile) in all {
        let key = (&compile.function, &compile.file, compile.line);
        let row = rows.entry(key).or_insert(CompileTotals {
            latest: compile,
            count: 0,
            timed: 0,
            total_ns: 0,
            gave_up: false,
        });
        row.total_ns = row.total_ns.saturating_add(compile.duration_ns);
        row.gave_up |= compile.gave_up;
        if !compile.reason.is_empty() {
            row.latest = compile;
        }
        let is_own = u64::from(!compile.is_follow_up && !compile.gave_up);
        let (seen, least) = counts
            .entry((key, std::ptr::from_ref(capture), compile.process))
            .or_default();
        *seen += is_own;
        *least = (*least).max(u64::from(is_whole) * (u64::from(compile.earlier) + is_own));
    }
    for ((key, ..), (seen, least)) in counts {
        rows.entry(key).and_modify(|row| {
            row.count += seen.max(least);
            row.timed += seen;
        });
    }
    let mut rows = Vec::from_iter(rows.into_values());
    rows.sort_by_key(|row| Reverse(row.total_ns));
    rows
}
