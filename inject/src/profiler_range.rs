//! Reports the job's `cudaProfilerStart` and `cudaProfilerStop`, for `--step-on profiler`.

use std::sync::atomic::Ordering::Acquire;
use std::time::Duration;

use profd_inject_abi::MarkerKind;

use crate::call_kind::CallKind;
use crate::host;
use crate::shared::Shared;

/// How long `cudaProfilerStart` waits for the engine to start its collectors.
const START_LIMIT: Duration = Duration::from_secs(2);

/// Call this from the exit callback of an outermost call that has succeeded.
pub fn follow(shared: &Shared, call_kind: CallKind) {
    let kind = match call_kind {
        CallKind::ProfilerStart => MarkerKind::ProfilerStart,
        CallKind::ProfilerStop => MarkerKind::ProfilerStop,
        _ => return,
    };
    let Some(watch) = shared.watch.get().filter(|watch| watch.wants(kind)) else {
        return;
    };
    let report = |kind| watch.report(kind, host::wall_clock_ns(), None, None);
    // Nothing is collected outside a range, and the job's very next launch belongs in it.
    if kind == MarkerKind::ProfilerStart {
        let answers = shared.proceeds.load(Acquire);
        report(MarkerKind::ProfilerRequest);
        host::wait_until(START_LIMIT, || {
            shared.proceeds.load(Acquire) != answers || !shared.watch.is_set()
        });
    }
    report(kind);
}
