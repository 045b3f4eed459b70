//! Joins operations to the calls that launched them, and knows which launches still await theirs.
//!
//! The library's own record of a launch always comes first. Where there is none, the operation and
//! CUPTI's record of the call may come in either order.

use profd_inject_abi::Expected;
use rustc_hash::FxHashMap;

use super::drains::Drains;
use super::earliest::Earliest;
use super::event::{Allocation, Operation, Records, Wait};
use super::graphs::Graphs;
use super::id_map::IdMap;
use super::stacks::{Slot, Stacks};
use crate::{SECOND, arch};

/// How long a launch is expected to give an operation once CUPTI holds no buffer that could have
/// it, or a graph to give one more. Some never do, such as a copy of no bytes.
const PATIENCE_NS: u64 = 10 * SECOND;
/// How long a call is remembered behind the watermark, for further operations.
const MEMORY_NS: u64 = 5 * SECOND;
/// Bounds on memory, for when the watermark stalls or calls are very frequent.
const MAX_ORIGINS: usize = 1_500_000;
const MAX_PARKED: usize = 100_000;

/// A record that needs something from its call.
enum Dependent {
    Operation(Operation),
    Wait(Wait),
    Allocation(Allocation),
}

/// What is known of the call with some correlation id.
#[derive(Default)]
struct Origin {
    start_ns: u64,
    stack: Option<Slot>,
    /// From CUPTI's record of the call. 0 until that has come.
    tid: u32,
    has_launch: bool,
    is_awaited: bool,
    is_graph: bool,
}

#[derive(Default)]
pub(super) struct Join {
    origins: IdMap<Origin>,
    /// Launches by their start. Those that have been answered leave when they reach the front.
    awaited: Earliest<(u64, u64)>,
    graphs: Graphs,
    drains: Drains,
    /// Some node of a graph has come with an id that is no launch's.
    has_stray_nodes: bool,
    /// Records whose call may yet come, each with a time by which that call had begun.
    parked: FxHashMap<u64, Vec<(u64, Dependent)>>,
    parked_count: usize,
    lowest_correlation: Option<u64>,
    swept_at_ns: u64,
    /// When records were last lost. An earlier launch's operation may have been one of them.
    pub last_loss_ns: u64,
    /// Work may have been launched before tracing began.
    pub began_late: bool,
    pub stacks: Stacks,
    pub ready: Records,
    /// Records that were left out, as their call began before tracing did.
    pub from_before: u64,
    /// Launches that were given up on.
    pub unanswered: u64,
    /// Launches of graphs that were given up on after some of their operations had come.
    pub unconfirmed: u64,
}

impl Join {
    pub fn launch(
        &mut self,
        correlation: u64,
        start_ns: u64,
        stack: Option<Slot>,
        expected: Expected,
    ) {
        let is_awaited = expected != Expected::Nothing;
        *self.origin(correlation) = Origin {
            start_ns,
            stack,
            tid: 0,
            has_launch: true,
            is_awaited,
            is_graph: expected == Expected::Graph,
        };
        if is_awaited {
            self.awaited.push((start_ns, correlation));
        }
    }

    /// Returns the time that decides the call's step.
    pub fn call(&mut self, correlation: u64, start_ns: u64, tid: u32) -> u64 {
        let origin = self.origin(correlation);
        // A driver call shares the id of the runtime call around it, which is the one that counts.
        if !origin.has_launch && (origin.tid == 0 || start_ns < origin.start_ns) {
            origin.start_ns = start_ns;
        }
        origin.tid = tid;
        let place_ns = origin.start_ns.max(start_ns);
        if self.parked_count > 0 {
            for (_, record) in self.parked.remove(&correlation).unwrap_or_default() {
                self.parked_count -= 1;
                self.release(correlation, record);
            }
        }
        place_ns
    }

    /// Brings what is known of a call into the CPU's cache.
    pub fn prefetch(&self, correlation: u64) {
        self.origins
            .get(correlation)
            .into_iter()
            .for_each(arch::prefetch);
    }

    #[inline]
    pub fn add_operation(&mut self, mut operation: Operation, now_ns: u64) {
        let (correlation, start_ns) = (operation.correlation, operation.start_ns);
        self.drains.see(operation.context);
        self.graphs.operation_ended(&operation);
        // Nearly all are the one answer to a launch that is known.
        if let Some(origin) = (self.origins.get_mut(correlation)).filter(|one| !one.is_graph) {
            origin.is_awaited = false;
            (operation.launch_ns, operation.stack) =
                (Some(origin.start_ns), self.stacks.at(origin.stack));
            return self.ready.operations.push(operation);
        }
        self.has_stray_nodes |= operation.graph.is_some() && self.is_older(correlation);
        self.answer(correlation, Some(&operation), now_ns);
        self.add(
            correlation,
            Dependent::Operation(operation),
            start_ns,
            now_ns,
        );
    }

    pub fn add_wait(&mut self, wait: Wait, now_ns: u64) {
        let (correlation, start_ns) = (wait.correlation, wait.start_ns);
        self.drains.wait_ended(&wait, now_ns);
        self.graphs.wait_ended(&wait);
        self.add(correlation, Dependent::Wait(wait), start_ns, now_ns);
    }

    pub fn add_allocation(&mut self, correlation: u64, allocation: Allocation, now_ns: u64) {
        let time_ns = allocation.time_ns;
        self.add(
            correlation,
            Dependent::Allocation(allocation),
            time_ns,
            now_ns,
        );
    }

    /// `begun_by_ns` is a time by which its call must have begun.
    fn add(&mut self, correlation: u64, record: Dependent, begun_by_ns: u64, now_ns: u64) {
        let origin = self.origins.get(correlation);
        if origin.is_some_and(|origin| origin.tid != 0 || !matches!(record, Dependent::Wait(_))) {
            return self.release(correlation, record);
        }
        self.parked
            .entry(correlation)
            .or_default()
            .push((begun_by_ns.min(now_ns), record));
        self.parked_count += 1;
        if self.parked_count > MAX_PARKED {
            self.release_parked(u64::MAX);
        }
    }

    /// Notes that a launch has had an operation, be it one that cannot be delivered.
    pub fn answer(&mut self, correlation: u64, operation: Option<&Operation>, now_ns: u64) {
        match self.origins.get_mut(correlation) {
            Some(origin) if origin.is_graph && origin.is_awaited => {
                self.graphs.node(correlation, operation, now_ns)
            }
            Some(origin) if origin.is_graph => _ = operation.map(|late| self.graphs.outgrown(late)),
            Some(origin) => origin.is_awaited = false,
            None => {}
        }
    }

    /// Returns whether the launch was awaited.
    pub fn withdraw(&mut self, correlation: u64) -> bool {
        let origin = self.origins.get_mut(correlation);
        origin.is_some_and(|origin| std::mem::take(&mut origin.is_awaited))
    }

    /// Takes note that every call begun before `watermark_ns` has come. Returns the time before
    /// which every launch's operation has been made ready too.
    pub fn advance(&mut self, watermark_ns: u64, now_ns: u64) -> u64 {
        self.release_parked(watermark_ns);
        for correlation in self
            .graphs
            .take_whole(watermark_ns, now_ns, self.last_loss_ns != 0)
        {
            self.withdraw(correlation);
        }
        if now_ns > self.swept_at_ns + SECOND {
            self.swept_at_ns = now_ns;
            let oldest_ns = watermark_ns.saturating_sub(MEMORY_NS);
            self.origins
                .retain(|origin| origin.start_ns >= oldest_ns || origin.is_awaited);
        }
        let drained_ns = self.drains.advance(watermark_ns);
        while let Some((start_ns, correlation)) = self.awaited.peek() {
            let origin = self.origins.get(correlation);
            let heard_ns = self.graphs.heard_ns(correlation);
            if heard_ns.is_none() && origin.is_none_or(|origin| !origin.is_awaited) {
                self.awaited.pop();
                continue;
            }
            let is_hopeless = start_ns < watermark_ns
                && match heard_ns {
                    Some(heard_ns) => heard_ns + PATIENCE_NS < now_ns,
                    None => {
                        start_ns < now_ns.saturating_sub(PATIENCE_NS)
                            || start_ns < self.last_loss_ns.max(drained_ns)
                    }
                };
            if origin.is_some_and(|origin| origin.is_awaited) && !is_hopeless {
                return start_ns.min(watermark_ns);
            }
            self.stop_awaiting_first();
        }
        watermark_ns
    }

    pub fn give_up_before(&mut self, time_ns: u64) {
        while self
            .awaited
            .peek()
            .is_some_and(|(start_ns, _)| start_ns < time_ns)
        {
            self.stop_awaiting_first();
        }
    }

    fn stop_awaiting_first(&mut self) {
        if let Some((_, correlation)) = self.awaited.pop() {
            // Its nodes are kept and counted, although they cannot be tied to it.
            let has_strays = self.has_stray_nodes
                && (self.origins.get(correlation)).is_some_and(|origin| origin.is_graph);
            let was_awaited = self.withdraw(correlation) && !has_strays;
            match self.graphs.give_up(correlation) {
                Some(has_ended) => self.unconfirmed += u64::from(!has_ended),
                None => self.unanswered += u64::from(was_awaited),
            }
        }
    }

    /// Stops waiting for the calls that would have begun before `time_ns`.
    pub fn release_parked(&mut self, time_ns: u64) {
        let is_due = |_: &u64, group: &mut Vec<(u64, Dependent)>| {
            group.iter().any(|&(begun_by_ns, _)| begun_by_ns < time_ns)
        };
        for (correlation, group) in Vec::from_iter(self.parked.extract_if(is_due)) {
            self.parked_count -= group.len();
            group
                .into_iter()
                .for_each(|(_, record)| self.release(correlation, record));
        }
    }

    fn release(&mut self, correlation: u64, record: Dependent) {
        let origin = self.origins.get(correlation);
        let stack = origin.and_then(|origin| self.stacks.at(origin.stack));
        // Placed by its start, such an operation could land in a later step than its launch's.
        let is_older = self.is_older(correlation);
        match record {
            // Before 13.1 Update 1, CUPTI may give a graph's nodes wrong ids in a second window.
            Dependent::Operation(Operation { graph: None, .. }) if self.began_late && is_older => {
                self.from_before += 1
            }
            Dependent::Operation(operation) => {
                let launch_ns = origin.map(|origin| origin.start_ns);
                self.ready.operations.push(Operation {
                    launch_ns,
                    stack,
                    ..operation
                });
            }
            // A call that is not recorded, such as `cuKernelGetAttribute`, may load a kernel too.
            Dependent::Wait(wait) => match origin.map_or(0, |origin| origin.tid) {
                0 if wait.tid == 0 => self.from_before += 1,
                0 => self.ready.waits.push(wait),
                tid => self.ready.waits.push(Wait { tid, ..wait }),
            },
            Dependent::Allocation(allocation) => self.ready.allocations.push(Allocation {
                stack,
                ..allocation
            }),
        }
    }

    /// Ids count up, so a call with this one came before any that was traced.
    fn is_older(&self, correlation: u64) -> bool {
        correlation != 0 && (self.lowest_correlation).is_some_and(|lowest| correlation < lowest)
    }

    fn origin(&mut self, correlation: u64) -> &mut Origin {
        if self.origins.len().max(self.awaited.len()) >= MAX_ORIGINS {
            self.make_room();
        }
        self.lowest_correlation = Some(
            self.lowest_correlation
                .map_or(correlation, |lowest| lowest.min(correlation)),
        );
        self.origins.get_or_default(correlation)
    }

    /// Forgets the older half of the calls, sparing awaited launches unless they fill the table.
    fn make_room(&mut self) {
        while self.awaited.len() > MAX_ORIGINS * 3 / 4 {
            self.stop_awaiting_first();
        }
        let spare = self.origins.values().filter(|origin| !origin.is_awaited);
        let mut starts = Vec::from_iter(spare.map(|origin| origin.start_ns));
        let half = starts.len() / 2;
        if half > 0 {
            let middle_ns = *starts.select_nth_unstable(half).1;
            self.origins
                .retain(|origin| origin.start_ns > middle_ns || origin.is_awaited);
        }
    }
}

#[cfg(test)]
mod tests;
