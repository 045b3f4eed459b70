//! Dumps: what each thread is doing at one moment, and what it is waiting for.
//!
//! The engine's thread only follows samples and waits (`activity`). A thread of its own then reads /proc
//! and the job's memory (`inspection`), and the session's writer waits for that and names the stacks.

mod activity;
mod inspection;
mod peers;
mod python;
mod records;
mod scheduler;
mod system_call;

use std::sync::Arc;
use std::time::{Duration, Instant};

use profd_capture::proto::Dump;
use rustc_hash::FxHashMap;

use self::activity::Activity;
use self::inspection::{Inspection, Subject};
pub(crate) use self::scheduler::halt;
use super::{Context, Span, Tick};
use crate::access::Caller;
use crate::plan::DUMP_WATCH_NS;
use crate::processes::{ProcessKey, ProcessTable};
use crate::stacks::RawStack;

const LONGEST_INSPECTION: Duration = Duration::from_secs(5);

#[derive(Default)]
pub(crate) struct Dumps {
    pub is_requested: bool,
    /// One may be requested within a second, and will then have to be written at once.
    pub is_expected: bool,
    watched_since_ns: Option<u64>,
    threads: FxHashMap<ProcessKey, FxHashMap<u32, Activity>>,
}

impl Dumps {
    pub fn wants_watching(&self) -> bool {
        self.is_requested || self.is_expected
    }

    /// Says whether samples and waits come from now on. What was seen before a gap is forgotten.
    pub fn set_watching(&mut self, is_watching: bool, now_ns: u64) {
        if is_watching {
            self.watched_since_ns.get_or_insert(now_ns);
        } else if self.watched_since_ns.take().is_some() {
            self.threads.clear();
        }
    }

    pub fn is_due(&self, has_ended: bool, now_ns: u64) -> bool {
        let is_long_enough = |since_ns| has_ended || now_ns >= since_ns + DUMP_WATCH_NS;
        self.is_requested && self.watched_since_ns.is_some_and(is_long_enough)
    }

    /// Another session may have the timers run faster, so this unwinds at most twice in `period_ns`.
    pub fn sample(
        &mut self,
        key: ProcessKey,
        tick: &Tick,
        period_ns: u64,
        unwind: impl FnOnce() -> Arc<RawStack>,
    ) {
        let known = (self.threads.get_mut(&key)).and_then(|threads| threads.get_mut(&tick.tid));
        match known.filter(|one| tick.time_ns < one.sampled_ns + period_ns / 2) {
            Some(thread) => thread.ran(tick),
            None => {
                let stack = unwind();
                (self.thread(key, tick.tid, &stack, tick.time_ns)).sample(tick, &stack);
            }
        }
    }

    pub fn wait(&mut self, key: ProcessKey, span: &Span) {
        (self.thread(key, span.tid, &span.stack, span.start_ns)).wait(span);
    }

    fn thread(
        &mut self,
        key: ProcessKey,
        tid: u32,
        stack: &Arc<RawStack>,
        time_ns: u64,
    ) -> &mut Activity {
        let thread = self.threads.entry(key).or_default().entry(tid);
        thread.or_insert_with(|| Activity::new(stack, time_ns))
    }

    /// One thread has ended, or the whole program.
    pub fn ended(&mut self, key: ProcessKey, tid: Option<u32>) {
        match (tid, self.threads.get_mut(&key)) {
            (Some(tid), Some(threads)) => _ = threads.remove(&tid),
            _ => _ = self.threads.remove(&key),
        }
    }

    /// The waits that are open must have been passed on up to `now_ns`.
    pub fn write(
        &mut self,
        context: &mut Context,
        caller: &Caller,
        processes: &ProcessTable,
        now_ns: u64,
    ) {
        self.is_requested = false;
        let mut subjects = Vec::new();
        for process in processes.by_pid.values() {
            if context.members.records(process.key)
                && !process.is_execing
                && let Some(id) = context.declare(process.key)
            {
                let threads = self.threads.get(&process.key).into_iter().flatten();
                let seen = threads.map(|(&tid, activity)| (tid, activity.seen(now_ns)));
                subjects.push(Subject::new(id, process, seen.collect()));
            }
        }
        subjects.sort_by_key(|subject| subject.id);
        let last_boundary_ns = context.steps.and_then(|steps| steps.last_boundary_ns);
        let dump = Dump {
            time_ns: now_ns,
            watched_ns: now_ns.saturating_sub(self.watched_since_ns.unwrap_or(now_ns)),
            last_boundary_ns: last_boundary_ns.unwrap_or(0),
            is_partial: false,
        };
        let inspection = Arc::new(Inspection {
            procfs: processes.procfs,
            caller: caller.clone(),
            subjects,
            deadline: Instant::now() + LONGEST_INSPECTION,
            with_locals: context.plan.collectors.locals,
            is_thorough: last_boundary_ns.is_none_or(|last_ns| last_ns + DUMP_WATCH_NS < now_ns),
        });
        let reports = Arc::clone(&inspection).start();
        (context.output).late_records(Box::new(move || records::of(dump, &inspection, &reports)));
    }
}
