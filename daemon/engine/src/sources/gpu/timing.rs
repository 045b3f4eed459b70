//! Checks the times of GPU operations against what the host knows, and mends a GPU clock that lags.
//!
//! Work is moved only as far as it must be: to its launch, or behind earlier work on its stream that
//! was moved. So a record with a wrong time never moves one whose time is right.

use std::collections::BTreeMap;

use profd_capture::Counter;
use profd_capture::model::SyncKind;
use rustc_hash::FxHashMap;

use super::Operation;
use super::counts::Counts;
use super::event::{Records, Wait};
use crate::SECOND;

/// The clocks of the library and of the engine agree to within this.
const TOLERANCE_NS: u64 = 2_000;
/// CUPTI only interpolates between the GPU's clock and the host's.
const INTERPOLATION_ERROR_NS: u64 = 50_000;
const MOST_WAITS: usize = 4096;
const MOST_STREAMS: usize = 1 << 16;

/// The operation of a stream that starts last so far, with the times of its record.
#[derive(Clone, Copy, Default)]
struct Latest {
    start_ns: u64,
    end_ns: u64,
    launch_ns: u64,
    shift_ns: u64,
}

#[derive(Default)]
pub(super) struct Timing {
    /// By context and stream.
    latest: FxHashMap<(u32, u32), Latest>,
    /// The ends of recent synchronisations, by context, stream if they are for one, and start.
    waits: BTreeMap<(u32, Option<u32>, u64), u64>,
}

impl Timing {
    /// Shifts the operations that seem to start before their launch. Durations stay as they are.
    pub fn check(&mut self, records: &mut Records, now_ns: u64, counts: &mut Counts) {
        self.remember(&records.waits);
        let operations = &mut records.operations;
        if self.latest.len() > MOST_STREAMS {
            self.latest.clear();
        }
        counts.add(
            Counter::GpuRecordsUnordered,
            self.count_unordered(operations),
        );
        let mut in_order = Vec::from_iter(operations.iter_mut().map(|one| (one.start_ns, one)));
        in_order.sort_unstable_by_key(|&(start_ns, _)| start_ns);
        let (mut skewed, mut late) = (0, 0);
        for (_, operation) in in_order {
            let is_ahead =
                operation.end_ns > now_ns + TOLERANCE_NS || self.outlasts_wait(operation);
            let shift_ns = self.shift_ns(operation);
            operation.start_ns = operation.start_ns.saturating_add(shift_ns);
            operation.end_ns = operation.end_ns.saturating_add(shift_ns);
            skewed += u64::from(shift_ns > 0 || is_ahead);
            late += u64::from(operation.end_ns < now_ns.saturating_sub(SECOND));
        }
        counts.add(Counter::GpuRecordsSkewed, skewed);
        counts.add(Counter::GpuRecordsLate, late);
    }

    fn remember(&mut self, waits: &[Wait]) {
        if self.waits.len() > MOST_WAITS {
            self.waits.clear();
        }
        for wait in waits {
            let stream = match (wait.kind, wait.stream) {
                (SyncKind::Context, _) => None,
                (SyncKind::Stream, Some(stream)) => Some(stream),
                _ => continue,
            };
            (self.waits).insert((wait.context, stream, wait.start_ns), wait.end_ns);
        }
    }

    /// Whether it seems to end after a synchronisation that waited for it.
    fn outlasts_wait(&self, operation: &Operation) -> bool {
        let (context, Some(launch_ns)) = (operation.context, operation.launch_ns) else {
            return false;
        };
        [None, Some(operation.stream)].into_iter().any(|stream| {
            let mut later =
                (self.waits).range((context, stream, launch_ns)..=(context, stream, u64::MAX));
            later
                .next()
                .is_some_and(|(_, end_ns)| operation.end_ns > end_ns + INTERPOLATION_ERROR_NS)
        })
    }

    fn count_unordered(&self, operations: &[Operation]) -> u64 {
        let mut starts_ns = FxHashMap::default();
        let is_unordered = |operation: &&Operation| {
            let stream = (operation.context, operation.stream);
            let before = || self.latest.get(&stream).map_or(0, |latest| latest.start_ns);
            let latest_ns = starts_ns.entry(stream).or_insert_with(before);
            *latest_ns = operation.start_ns.max(*latest_ns);
            operation.start_ns < *latest_ns
        };
        operations.iter().filter(is_unordered).count() as u64
    }

    fn shift_ns(&mut self, operation: &Operation) -> u64 {
        let launch_ns = operation.launch_ns.unwrap_or(0);
        let lead_ns = launch_ns.saturating_sub(operation.start_ns);
        let mut shift_ns = if lead_ns > TOLERANCE_NS { lead_ns } else { 0 };
        let latest = (self.latest.entry((operation.context, operation.stream))).or_default();
        if operation.start_ns >= latest.start_ns {
            // A wrong time can put a record ahead of work that was launched before it.
            if launch_ns >= latest.launch_ns {
                let gap_ns = operation.start_ns.saturating_sub(latest.end_ns);
                shift_ns = shift_ns.max(latest.shift_ns.saturating_sub(gap_ns));
            }
            *latest = Latest {
                start_ns: operation.start_ns,
                end_ns: operation.end_ns,
                launch_ns,
                shift_ns,
            };
        }
        shift_ns
    }
}
