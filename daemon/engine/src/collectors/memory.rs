//! `--profile-memory` on the CPU: resident memory, and the memory of PyTorch's tensors.

use std::sync::Arc;

use profd_capture::Counter;
use profd_capture::model::{Allocation, Event, MemoryKind, Metric, Stack};
use rustc_hash::FxHashMap;

use super::Context;
use crate::MILLISECOND;
use crate::output::Frames;
use crate::processes::ProcessKey;
use crate::stacks::RawStack;

const BETWEEN_READINGS_NS: u64 = 10 * MILLISECOND;
const BETWEEN_RARE_READINGS_NS: u64 = 250 * MILLISECOND;
const MOST_LIVE: usize = 1 << 20;

/// A call of the allocator, at its entry.
pub(super) struct Request {
    pub bytes: u64,
    pub stack: RawStack,
}

#[derive(Default)]
pub(crate) struct Memory {
    /// By process and address: the sizes of the kept allocations that have not been freed.
    live: FxHashMap<ProcessKey, FxHashMap<u64, u64>>,
    last_reading_ns: u64,
}

impl Memory {
    pub(super) fn allocated(
        &mut self,
        context: &mut Context,
        key: ProcessKey,
        request: Request,
        address: u64,
        time_ns: u64,
    ) {
        let live = self.live.entry(key).or_default();
        if address == 0 || context.assign(key, time_ns).is_none() {
            return;
        }
        let stack = Some(request.stack);
        if live.len() >= MOST_LIVE {
            context.output.count(Counter::AllocationsLost, 1);
        } else if write_change(context, key, (address, request.bytes), stack, time_ns) {
            live.insert(address, request.bytes);
        }
    }

    pub(super) fn freed(
        &mut self,
        context: &mut Context,
        key: ProcessKey,
        address: u64,
        time_ns: u64,
    ) {
        if let Some(bytes) = (self.live.get_mut(&key)).and_then(|live| live.remove(&address)) {
            write_change(context, key, (address, bytes), None, time_ns);
        }
    }

    /// Call this when the probes stop reporting, after which no release would be seen.
    pub fn interrupt(&mut self) {
        self.live.clear();
    }

    pub fn program_ended(&mut self, key: ProcessKey) {
        self.live.remove(&key);
    }

    /// Reads the members' resident memory when that is due. With many, it reads each less often.
    pub fn tick(&mut self, context: &mut Context, now_ns: u64) {
        let least_ns = match &context.plan.collectors {
            options if options.memory => BETWEEN_READINGS_NS,
            options if options.resident => BETWEEN_RARE_READINGS_NS,
            _ => return,
        };
        let interval_ns = least_ns.max(context.members.by_key.len() as u64 * MILLISECOND);
        if now_ns >= self.last_reading_ns + interval_ns {
            self.last_reading_ns = now_ns;
            for key in context.members.keys() {
                Self::read_resident(context, key, now_ns);
            }
        }
    }

    pub fn step_ended(context: &mut Context, key: ProcessKey, end_ns: u64) {
        if context.plan.collectors.memory {
            Self::read_resident(context, key, end_ns);
        }
    }

    /// Reads a member's resident memory now, as what it was at `time_ns`.
    fn read_resident(context: &mut Context, key: ProcessKey, time_ns: u64) {
        if let Some(assignment) = context.assign(key, time_ns)
            && let Some(member) = context.members.recorded(key)
            && let Some(value) = member.procfs.resident_bytes(member.pid())
        {
            context.write_reading(key, (time_ns, &assignment), Metric::ResidentBytes, value);
        }
    }
}

/// Writes an allocation or, with no stack, a release. Returns whether it may be kept.
fn write_change(
    context: &mut Context,
    key: ProcessKey,
    (address, bytes): (u64, u64),
    stack: Option<RawStack>,
    time_ns: u64,
) -> bool {
    let (Some(assignment), Some(member)) =
        (context.assign(key, time_ns), context.members.recorded(key))
    else {
        return false;
    };
    let (process, is_release) = (member.id(), stack.is_none());
    let build = move |place| {
        Event::Allocation(Allocation {
            process,
            time_ns,
            is_release,
            device: 0,
            memory: MemoryKind::Pageable,
            address,
            bytes,
            stack: Stack::default(),
            place,
        })
    };
    let frames = stack.map_or(Frames::None, |stack| Frames::Python(Arc::new(stack)));
    let is_written = context.output.event(assignment, frames, build).is_ok();
    context
        .output
        .count(Counter::AllocationsLost, u64::from(!is_written));
    is_written
}
