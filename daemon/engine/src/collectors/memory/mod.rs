//! The job's memory: how much it has, what takes more, and what was refused.

mod background;
mod change;
mod floors;
mod leaks;
mod levels;
mod pages;
mod pools;
mod refusals;
mod search;
mod shared;
mod tensors;
mod traps;
mod turnover;

use std::sync::Arc;

use profd_capture::Counter;
use profd_capture::model::{AllocationDetails, Allocator, Autograd};
use profd_ebpf::{MemoryChange, MemoryEvent, OomKill, Pool};

use self::change::{Change, write_change};
use self::leaks::Leaks;
use self::levels::Levels;
use self::pages::Pages;
use self::refusals::Refusals;
use self::search::ROUNDS;
use self::tensors::Tensors;
pub(super) use self::traps::Means;
use super::Context;
use super::gauges::Gauges;
use crate::output::{Frames, Output};
use crate::probes::allocators::{Family, Tag};
use crate::processes::{ProcessKey, ProcessTable};
use crate::stacks::RawStack;

pub(crate) struct Memory {
    session: u64,
    levels: Levels,
    pages: Pages,
    tensors: Tensors,
    refusals: Refusals,
    pub leaks: Leaks,
}

impl Memory {
    /// With `means`, it searches for the line at which memory grows.
    pub fn new(session: u64, means: Option<Means>) -> Self {
        Self {
            session,
            levels: Levels::default(),
            pages: Pages::default(),
            tensors: Tensors::default(),
            refusals: Refusals::default(),
            leaks: Leaks::new(means),
        }
    }

    /// `stack` is called only if it may be kept.
    pub fn event(
        &mut self,
        context: &mut Context,
        (key, time_ns): (ProcessKey, u64),
        event: &MemoryEvent,
        stack: impl FnOnce() -> Arc<RawStack>,
    ) {
        let tag = Tag::of(self.session, event.tag);
        if !context.members.records(key)
            || !context.plan.collectors.memory
            || event.tag != 0 && tag.is_none()
        {
            return;
        }
        if let Some(Tag {
            family,
            is_of_search: true,
        }) = tag
        {
            return self.search_event(key, family, &event.change, stack);
        }
        if let (
            None,
            MemoryChange::Allocated { .. } | MemoryChange::Freed { .. } | MemoryChange::Hits(_),
        ) = (tag, &event.change)
        {
            return self.search_event(key, Family::Python, &event.change, stack);
        }
        let change = |address, bytes, pool: Option<Pool>| Change {
            time_ns,
            address,
            bytes,
            device: pool.map(|pool| pool.device),
            details: AllocationDetails {
                allocator: match tag.map(|tag| tag.family) {
                    Some(Family::Arrays) => Allocator::Arrays,
                    _ => Allocator::Tensors,
                },
                autograd: event
                    .stack
                    .as_ref()
                    .map_or_else(Autograd::default, |stack| Autograd {
                        next: stack.autograd.next,
                        node: stack.autograd.node,
                    }),
                is_in_backward: event.is_in_backward,
                allocated_bytes: pool.map_or(0, |pool| pool.allocated_bytes),
                reserved_bytes: pool.map_or(0, |pool| pool.reserved_bytes),
            },
        };
        match event.change {
            MemoryChange::Fault { .. } if context.assign(key, time_ns).is_none() => {}
            MemoryChange::Fault {
                address,
                faults,
                is_copy: false,
                is_in_heap,
            } => {
                self.leaks.touched(key, address);
                let allocator = if is_in_heap {
                    Allocator::HeapPages
                } else {
                    Allocator::Pages
                };
                (self.pages).touched(context, key, (allocator, address, faults), stack(), time_ns)
            }
            MemoryChange::Fault {
                address, faults, ..
            } => {
                let (address, bytes) =
                    (pages::page_of(address), faults * profd_symbols::page_size());
                let copy = pages::change(Allocator::CopiedPages, time_ns, address, bytes);
                write_change(context, key, copy, Some(Frames::Unwound(stack())));
                self.levels.copied(key, bytes);
            }
            MemoryChange::Unmapped { address } => self.pages.gone(context, key, address, time_ns),
            MemoryChange::Allocated {
                address,
                bytes,
                pool,
            } => {
                let frames = || Frames::Python(stack());
                (self.tensors).allocated(context, key, change(address, bytes, pool), frames);
                (pool.into_iter())
                    .for_each(|pool| self.leaks.observe(key, true, pool.allocated_bytes));
            }
            MemoryChange::Freed {
                address,
                bytes,
                pool,
            } => self
                .tensors
                .freed(context, key, change(address, bytes, pool)),
            _ => (self.refusals).refused(
                (context, &mut self.levels),
                (key, time_ns),
                &event.change,
                stack,
            ),
        }
    }

    fn search_event(
        &mut self,
        key: ProcessKey,
        family: Family,
        change: &MemoryChange,
        stack: impl FnOnce() -> Arc<RawStack>,
    ) {
        let Some(search) = self
            .leaks
            .search(key)
            .filter(|search| ROUNDS[search.round].contains(&family))
        else {
            return;
        };
        match *change {
            MemoryChange::Allocated {
                address,
                bytes,
                pool,
            } => search.allocated(
                (family, address),
                (bytes, pool.map(|pool| pool.device)),
                stack,
            ),
            MemoryChange::Freed { address, bytes, .. } => search.freed(family, address, bytes),
            MemoryChange::Hits(hits) => search.was_hit(hits),
            _ => {}
        }
    }

    /// When a probe first reported a tensor or an array of this process.
    pub fn first_ns(&self, key: ProcessKey) -> Option<u64> {
        self.tensors.first_ns.get(&key).copied()
    }

    pub fn tick(
        &mut self,
        context: &mut Context,
        (processes, gauges): (&ProcessTable, &Gauges),
        now_ns: u64,
    ) {
        if !context.plan.collectors.memory {
            return;
        }
        for (key, bytes) in self.levels.tick(context, now_ns) {
            self.leaks.observe(key, false, bytes);
            if let Some(bytes) = gauges
                .memory_bytes(key)
                .filter(|_| !context.plan.collectors.allocations)
            {
                self.leaks.observe(key, true, bytes);
            }
        }
        self.pages.tick(context, now_ns);
        self.leaks.tick(context, processes, now_ns);
        if context.plan.collectors.allocations && context.window_start().is_some() {
            for pid in Vec::from_iter(context.members.pids()) {
                (processes.by_pid.get(&pid).into_iter())
                    .for_each(|one| self.tensors.take_census(context, one, now_ns));
            }
        }
    }

    pub fn step_ended(&mut self, context: &mut Context, key: ProcessKey, end_ns: u64) {
        if context.plan.collectors.memory {
            if let Some(bytes) = self.levels.step_ended(context, key, end_ns) {
                self.leaks.observe(key, false, bytes);
            }
            self.leaks.step_ended(context, key, end_ns);
            self.tensors.step_ended(key);
        }
    }

    pub fn forked(&mut self, parent: ProcessKey, child: ProcessKey, time_ns: u64) {
        self.levels.forked(parent, child, time_ns);
    }

    /// Call this before the member leaves.
    pub fn killed(&mut self, context: &mut Context, key: ProcessKey, kill: OomKill, time_ns: u64) {
        if context.members.records(key) {
            self.pages.killed(context, key);
            refusals::write_kill(context, &mut self.levels, (key, time_ns), kill);
        }
    }

    pub fn lost_in_kernel(&mut self, output: &mut Output, count: u64, is_keeping: bool) {
        if count > 0 {
            self.leaks.lost_events();
            output.count(Counter::AllocationsLost, count * u64::from(is_keeping));
        }
    }

    /// Call this when the kernel stops reporting, after which no release would be seen.
    pub fn interrupt(&mut self, context: &mut Context) {
        self.pages.interrupt(context);
        self.tensors.interrupt();
    }

    pub fn program_ended(&mut self, context: &mut Context, key: ProcessKey, time_ns: u64) {
        self.pages.program_ended(context, key);
        self.leaks.program_ended(context, key, time_ns);
        self.tensors.program_ended(key);
        self.levels.program_ended(key);
    }
}
