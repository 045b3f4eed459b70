//! Joins operations to the calls that launched them, although either may come first, and knows
//! which launches still await their operation.

use std::collections::BTreeSet;

use rustc_hash::FxHashMap;

use super::Operation;
use super::clock::SECOND_NS;

/// How long a launch is expected to give an operation once CUPTI holds no buffer that could have
/// it. Some never do, such as a copy of no bytes.
const PATIENCE_NS: u64 = 10 * SECOND_NS;
/// How long a call is remembered behind the watermark, for the further operations of a graph.
const MEMORY_NS: u64 = 5 * SECOND_NS;
/// Bounds on memory, for when the watermark stalls or calls are very frequent.
const MAX_ORIGINS: usize = 400_000;
const MAX_PARKED: usize = 100_000;

/// What is known of the call with some correlation id.
#[derive(Clone, Copy)]
struct Origin {
    start_ns: u64,
    /// The time is that of CUPTI's record of the call, and not the library's own reading.
    has_call: bool,
    has_operation: bool,
}

#[derive(Default)]
pub(super) struct Join {
    origins: FxHashMap<u64, Origin>,
    /// The start of each launch that has had no operation yet, by correlation id.
    awaited: FxHashMap<u64, u64>,
    /// The same, in order of time.
    awaited_in_order: BTreeSet<(u64, u64)>,
    /// Operations whose call may yet come, each with a time by which that call had begun.
    parked: FxHashMap<u64, Vec<(u64, Operation)>>,
    parked_count: usize,
    lowest_correlation: Option<u64>,
    swept_at_ns: u64,
    /// When records were last lost. An earlier launch's operation may have been one of them.
    pub last_loss_ns: u64,
    /// Work may have been launched before tracing began.
    pub began_late: bool,
    pub ready: Vec<Operation>,
    /// Operations that were left out, as launched before tracing began.
    pub from_before: u64,
    /// Launches that were given up on.
    pub unanswered: u64,
}

impl Join {
    pub fn launch(&mut self, correlation: u64, start_ns: u64) {
        let origin = self.origin(correlation, start_ns);
        if !origin.has_operation && !self.parked.contains_key(&correlation) {
            self.stop_awaiting(correlation);
            self.awaited.insert(correlation, start_ns);
            self.awaited_in_order.insert((start_ns, correlation));
        }
    }

    pub fn call(&mut self, correlation: u64, start_ns: u64) {
        let parked = self.parked.remove(&correlation).unwrap_or_default();
        self.parked_count -= parked.len();
        let origin = self.origin(correlation, start_ns);
        // A driver call shares the id of the runtime call around it, which is the one that counts.
        origin.start_ns = if origin.has_call {
            origin.start_ns.min(start_ns)
        } else {
            start_ns
        };
        origin.has_call = true;
        parked
            .into_iter()
            .for_each(|(_, operation)| self.release(operation));
    }

    pub fn operation(&mut self, operation: Operation, now_ns: u64) {
        self.answer(operation.correlation);
        let origin = self.origins.get(&operation.correlation);
        if origin.is_some_and(|origin| origin.has_call) {
            return self.release(operation);
        }
        let begun_by_ns = origin.map_or(operation.start_ns.min(now_ns), |origin| origin.start_ns);
        self.parked
            .entry(operation.correlation)
            .or_default()
            .push((begun_by_ns, operation));
        self.parked_count += 1;
        if self.parked_count > MAX_PARKED {
            self.release_parked(u64::MAX);
        }
    }

    /// Notes that a launch has had an operation, be it one that cannot be delivered.
    pub fn answer(&mut self, correlation: u64) {
        self.stop_awaiting(correlation);
        if let Some(origin) = self.origins.get_mut(&correlation) {
            origin.has_operation = true;
        }
    }

    /// Takes note that every call begun before `watermark_ns` has come. Returns the time before
    /// which every launch's operation has been made ready too.
    pub fn advance(&mut self, watermark_ns: u64, now_ns: u64) -> u64 {
        self.release_parked(watermark_ns);
        let hopeless_ns = now_ns.saturating_sub(PATIENCE_NS).max(self.last_loss_ns);
        self.give_up_before(watermark_ns.min(hopeless_ns));
        if now_ns > self.swept_at_ns + SECOND_NS {
            self.swept_at_ns = now_ns;
            self.forget_before(watermark_ns.saturating_sub(MEMORY_NS));
        }
        self.awaited_in_order
            .first()
            .map_or(watermark_ns, |&(start_ns, _)| start_ns.min(watermark_ns))
    }

    pub fn give_up_before(&mut self, time_ns: u64) {
        while let Some(&(start_ns, correlation)) = self.awaited_in_order.first()
            && start_ns < time_ns
        {
            self.stop_awaiting(correlation);
            self.unanswered += 1;
        }
    }

    /// Stops waiting for the calls that would have begun before `time_ns`.
    pub fn release_parked(&mut self, time_ns: u64) {
        let is_due = |group: &[(u64, Operation)]| {
            group.iter().any(|&(begun_by_ns, _)| begun_by_ns < time_ns)
        };
        let due: Vec<_> = self
            .parked
            .extract_if(|_, group| is_due(group))
            .flat_map(|(_, group)| group)
            .collect();
        self.parked_count -= due.len();
        due.into_iter()
            .for_each(|(_, operation)| self.release(operation));
    }

    fn release(&mut self, mut operation: Operation) {
        let correlation = operation.correlation;
        self.answer(correlation);
        operation.launch_ns = self.origins.get(&correlation).map(|origin| origin.start_ns);
        // Ids count up, so this one's call came before any that was traced. Placed by its start,
        // the operation could land in a later step than the one that launched it.
        let is_older = correlation != 0
            && self
                .lowest_correlation
                .is_some_and(|lowest| correlation < lowest);
        if self.began_late && is_older {
            self.from_before += 1;
        } else {
            self.ready.push(operation);
        }
    }

    fn origin(&mut self, correlation: u64, start_ns: u64) -> &mut Origin {
        if self.origins.len() >= MAX_ORIGINS {
            self.make_room();
        }
        self.lowest_correlation = Some(
            self.lowest_correlation
                .map_or(correlation, |lowest| lowest.min(correlation)),
        );
        self.origins.entry(correlation).or_insert(Origin {
            start_ns,
            has_call: false,
            has_operation: false,
        })
    }

    fn stop_awaiting(&mut self, correlation: u64) {
        if let Some(start_ns) = self.awaited.remove(&correlation) {
            self.awaited_in_order.remove(&(start_ns, correlation));
        }
    }

    fn forget_before(&mut self, time_ns: u64) {
        self.origins.retain(|correlation, origin| {
            origin.start_ns >= time_ns || self.awaited.contains_key(correlation)
        });
    }

    /// Forgets the older half of the calls, sparing awaited launches unless they fill the table.
    fn make_room(&mut self) {
        while self.awaited.len() > MAX_ORIGINS * 3 / 4
            && let Some(&(_, oldest)) = self.awaited_in_order.first()
        {
            self.stop_awaiting(oldest);
            self.unanswered += 1;
        }
        let mut spare: Vec<_> = (self.origins.iter())
            .filter(|(correlation, _)| !self.awaited.contains_key(correlation))
            .map(|(&correlation, origin)| (origin.start_ns, correlation))
            .collect();
        let half = spare.len() / 2;
        for (_, correlation) in spare.select_nth_unstable(half).0 {
            self.origins.remove(correlation);
        }
    }
}

#[cfg(test)]
mod tests {
    use profd_trace::model::GpuWork;

    use super::*;

    fn operation(correlation: u64, start_ns: u64) -> Operation {
        let work = GpuWork::Memset { bytes: 1 };
        Operation {
            device: 0,
            context: 1,
            stream: 7,
            start_ns,
            end_ns: start_ns,
            correlation,
            work,
            launch_ns: None,
        }
    }

    fn launches(join: &mut Join) -> Vec<Option<u64>> {
        join.ready
            .drain(..)
            .map(|operation| operation.launch_ns)
            .collect()
    }

    #[test]
    fn an_operation_waits_for_its_call_until_the_watermark_rules_one_out() {
        let mut join = Join::default();
        join.operation(operation(1, 500), 1000);
        join.operation(operation(2, 600), 1000);
        join.advance(400, 1000);
        assert_eq!(launches(&mut join), []);
        join.call(1, 450);
        assert_eq!(launches(&mut join), [Some(450)]);
        join.advance(700, 1000);
        assert_eq!(launches(&mut join), [None]);
    }

    #[test]
    fn a_launch_holds_back_completeness_until_it_is_answered_or_given_up() {
        let mut join = Join::default();
        join.launch(1, 100);
        join.launch(2, 200);
        assert_eq!(join.advance(900, 1000), 100);
        join.operation(operation(1, 950), 1000);
        assert_eq!(join.advance(900, 1000), 200);
        assert_eq!(launches(&mut join), [Some(100)]);
        assert_eq!(join.advance(900, 1000 + PATIENCE_NS), 900);
        assert_eq!(join.unanswered, 1);
    }

    #[test]
    fn a_launch_is_not_waited_for_after_a_loss() {
        let mut join = Join {
            last_loss_ns: 150,
            ..Join::default()
        };
        join.launch(1, 100);
        join.launch(2, 200);
        assert_eq!(join.advance(900, 1000), 200);
        assert_eq!(join.unanswered, 1);
    }

    #[test]
    fn work_launched_before_tracing_is_left_out() {
        let mut join = Join {
            began_late: true,
            ..Join::default()
        };
        join.call(10, 100);
        join.operation(operation(9, 500), 1000);
        join.operation(operation(11, 500), 1000);
        join.advance(900, 1000);
        assert_eq!(join.ready, [operation(11, 500)]);
        assert_eq!(join.from_before, 1);
    }

    #[test]
    fn a_flood_of_calls_is_forgotten_before_an_awaited_launch() {
        let mut join = Join::default();
        join.launch(1, 5);
        (2..2 * MAX_ORIGINS as u64)
            .for_each(|correlation| join.call(correlation, 10 + correlation));
        assert!(join.origins.len() <= MAX_ORIGINS);
        join.call(1, 4);
        join.operation(operation(1, 900), 1000);
        assert_eq!(launches(&mut join), [Some(4)]);
    }
}
