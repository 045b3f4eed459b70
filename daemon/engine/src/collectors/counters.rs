//! `--counters`: turns readings of each CPU's counters into each thread's and each step's counts.

use std::io;
use std::sync::Arc;

use profd_capture::Counter;
use profd_capture::model::{MOST_COUNTERS, Metric};
use profd_capture::proto::{PerfEvents, record::Kind};
use profd_ebpf::{Counts, PerfEvent};
use rustc_hash::FxHashMap;

use super::Context;
use crate::MILLISECOND;
use crate::output::Output;
use crate::processes::ProcessKey;
use crate::steps::Assignment;

const BETWEEN_READINGS_NS: u64 = 20 * MILLISECOND;

/// In the order of the session's counters.
type Values = [u64; MOST_COUNTERS];

pub(crate) struct Counters {
    open: Vec<Arc<profd_ebpf::Counter>>,
    processes: FxHashMap<ProcessKey, ProcessCounters>,
}

#[derive(Default)]
struct ProcessCounters {
    threads: FxHashMap<u32, ThreadCounters>,
    unwritten: Option<Unwritten>,
}

#[derive(Default)]
struct ThreadCounters {
    /// The CPU that it was last seen on, and that one's counters then.
    last: Option<(u32, Values)>,
    is_off_cpu: bool,
    totals: Values,
}

/// The kernel did not report that a thread got its CPU back.
#[derive(Debug, PartialEq, Eq)]
struct MissedArrival;

impl ThreadCounters {
    /// What the thread has added to its CPU's counters since its last reading. None if this reading
    /// is where a run on the CPU begins.
    fn advance(
        &mut self,
        counts: &Counts,
        values: Values,
    ) -> Result<Option<Values>, MissedArrival> {
        let before = self.last.replace((counts.cpu, values));
        let was_off_cpu = std::mem::replace(&mut self.is_off_cpu, counts.is_departure);
        let before = match before {
            _ if counts.is_arrival => return Ok(None),
            // The CPU has counted for others meanwhile.
            Some(_) if was_off_cpu => return Err(MissedArrival),
            Some((cpu, before)) if cpu == counts.cpu => before,
            _ => return Ok(None),
        };
        // A reading that was interrupted can be later than the next one.
        let values: Values = std::array::from_fn(|index| values[index].max(before[index]));
        self.last = Some((counts.cpu, values));
        Ok(Some(std::array::from_fn(|index| {
            values[index] - before[index]
        })))
    }
}

/// Counts of one step that are being added up, so that the capture gets few readings.
struct Unwritten {
    assignment: Assignment,
    first_ns: u64,
    last_ns: u64,
    sums: Values,
}

impl Counters {
    pub fn open(
        wanted: &[(String, PerfEvent)],
        mut open: impl FnMut(PerfEvent) -> io::Result<Arc<profd_ebpf::Counter>>,
        output: &mut Output,
    ) -> Self {
        let (mut counters, mut names, mut missing) = (Vec::new(), Vec::new(), Vec::new());
        for (name, event) in wanted {
            match open(*event) {
                Ok(counter) => {
                    counters.push(counter);
                    names.push(name.clone());
                }
                Err(error) => missing.push(format!("{name} ({})", why_missing(&error))),
            }
        }
        if !names.is_empty() {
            output.record(Kind::PerfEvents(PerfEvents { names }));
        }
        if !missing.is_empty() {
            output.note("counter_missing", || {
                format!(
                    "these counters are missing: {}. Software events, such as task-clock, \
                     page-faults and context-switches, need no hardware",
                    missing.join(", ")
                )
            });
        }
        Self {
            open: counters,
            processes: FxHashMap::default(),
        }
    }

    /// How many events are counted.
    pub fn count(&self) -> usize {
        self.open.len()
    }

    /// A thread's totals so far.
    pub fn of_thread(&self, key: ProcessKey, tid: u32) -> Values {
        let thread = (self.processes.get(&key)).and_then(|process| process.threads.get(&tid));
        thread.map_or_else(Values::default, |thread| thread.totals)
    }

    /// Takes the counters of the CPU that a thread is on.
    pub fn reading(
        &mut self,
        context: &mut Context,
        key: ProcessKey,
        tid: u32,
        time_ns: u64,
        counts: &Counts,
    ) {
        // What is read at a boundary was counted in the step before.
        let assignment = context.assign(key, time_ns.saturating_sub(1));
        let own = |index: usize| (self.open.get(index)).map_or(0, |one| counts.values[one.slot]);
        let values: Values = std::array::from_fn(own);
        let process = self.processes.entry(key).or_default();
        let thread = process.threads.entry(tid).or_default();
        let added = match thread.advance(counts, values) {
            Ok(Some(added)) => added,
            Ok(None) => return,
            Err(MissedArrival) => return context.output.count(Counter::CounterReadingsLost, 1),
        };
        let add = |sums: &mut Values| (0..MOST_COUNTERS).for_each(|at| sums[at] += added[at]);
        add(&mut thread.totals);

        let is_due = |sum: &mut Unwritten| {
            Some(&sum.assignment) != assignment.as_ref()
                || time_ns > sum.first_ns + BETWEEN_READINGS_NS
        };
        write(context, key, process.unwritten.take_if(is_due));
        if let Some(assignment) = assignment {
            let unwritten = process.unwritten.get_or_insert(Unwritten {
                assignment,
                first_ns: time_ns,
                last_ns: time_ns,
                sums: Values::default(),
            });
            unwritten.last_ns = time_ns;
            add(&mut unwritten.sums);
        }
    }

    /// Call this when readings stop, as the CPUs will go on counting for others.
    pub fn interrupt(&mut self, context: &mut Context) {
        for (&key, process) in &mut self.processes {
            write(context, key, process.unwritten.take());
            (process.threads.values_mut()).for_each(|thread| thread.last = None);
        }
    }

    pub fn thread_ended(&mut self, key: ProcessKey, tid: u32) {
        if let Some(process) = self.processes.get_mut(&key) {
            process.threads.remove(&tid);
        }
    }

    pub fn program_ended(&mut self, context: &mut Context, key: ProcessKey) {
        let process = self.processes.remove(&key);
        write(context, key, process.and_then(|process| process.unwritten));
    }
}

fn write(context: &mut Context, key: ProcessKey, unwritten: Option<Unwritten>) {
    if let Some(sum) = unwritten {
        for (index, value) in (0..).zip(sum.sums).filter(|(_, value)| *value > 0) {
            let at = (sum.last_ns, &sum.assignment);
            context.write_reading(key, at, Metric::PerfEvent(index), value);
        }
    }
}

fn why_missing(error: &io::Error) -> String {
    match (error.raw_os_error(), error.kind()) {
        (Some(libc::ENOENT | libc::EOPNOTSUPP | libc::EINVAL | libc::ENODEV), _) => {
            "not supported on this machine; virtual machines often have no hardware counters".into()
        }
        (_, io::ErrorKind::ResourceBusy) => "all counters are in use".into(),
        _ => error.to_string(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_a_cpu_counts_while_a_thread_is_off_it_is_never_the_threads() {
        let mut thread = ThreadCounters::default();
        let mut read = |what: &str, value| {
            let counts = Counts {
                cpu: 0,
                is_arrival: what == "arrives",
                is_departure: what == "leaves",
                values: Default::default(),
            };
            let added = thread.advance(&counts, [value; MOST_COUNTERS]);
            added.map(|added| added.map(|added| added[0]))
        };
        assert_eq!(read("arrives", 10), Ok(None));
        assert_eq!(read("leaves", 13), Ok(Some(3)));
        assert_eq!(read("arrives", 100), Ok(None));
        assert_eq!(read("leaves", 104), Ok(Some(4)));
        assert_eq!(read("runs", 900), Err(MissedArrival));
        assert_eq!(read("runs", 905), Ok(Some(5)));
    }
}
