//! Requests that are calls of a Python function.
//!
//! Watchpoints report each start, and nearly each end. Stacks do the rest: they show which coroutine
//! has its thread, and that a call is over whose end was not reported.

mod awaits;
mod served;

use std::sync::Arc;

use nix::time::ClockId;
use profd_capture::model::Outcome;
use profd_ebpf::{PythonCall, monotonic_ns};
use profd_frameworks::serving::ReadName;
use profd_unwind::python::Code;
use rustc_hash::FxHashMap;

use self::awaits::{Awaits, Inspector};
pub(crate) use self::served::{Ending, Served};
use super::Context;
use crate::output::Frames;
use crate::processes::{Process, ProcessKey};
use crate::stacks::RawStack;
use crate::steps::PythonFunction;
use crate::{MILLISECOND, lock};

/// A traceback keeps a frame, and so puts off the report of its end. One this late is not believed.
const LATEST_REPORT_NS: u64 = 3 * MILLISECOND;
/// Looking at suspended coroutines takes at most one part in this many of the engine's time.
const LOOKING_SHARE: u64 = 20;
/// The coroutines that one look does not get to stay due.
const LONGEST_LOOK_NS: u64 = 50 * MILLISECOND;
const MOST_NAMES: usize = 4096;
/// More than this many open coroutines are not requests, and must not grow the engine without end.
const MOST_OPEN: usize = 100_000;

/// A call of a plain function.
struct Call {
    request: Served,
    function: PythonFunction,
    /// When it seems to have left its thread's stack.
    left_ns: Option<u64>,
}

struct Coroutine {
    request: Served,
    function: PythonFunction,
    /// The thread that it began on.
    tid: u32,
    awaits: Awaits,
}

#[derive(Default)]
struct Thread {
    /// In the capture.
    id: u32,
    calls: Vec<Call>,
    /// The frame of the coroutine that it runs, and since when.
    running: Option<(u64, u64)>,
    /// When it was last seen.
    last_ns: u64,
    /// When it last came back from a wait.
    woke_ns: u64,
}

#[derive(Default)]
struct Open {
    threads: FxHashMap<u32, Thread>,
    /// By frame.
    coroutines: FxHashMap<u64, Coroutine>,
    names: FxHashMap<u64, Option<Arc<str>>>,
    inspector: Inspector,
}

#[derive(Default)]
pub(crate) struct Requests {
    processes: FxHashMap<ProcessKey, Open>,
    pub has_any: bool,
    /// Coroutines are requests, so the engine should wake often to look at them.
    pub has_coroutines: bool,
    next_look_ns: u64,
}

impl Requests {
    pub fn begin(
        &mut self,
        context: &mut Context,
        process: &Process,
        (tid, call, time_ns): (u32, &PythonCall, u64),
        (function, namer): (PythonFunction, Option<ReadName>),
    ) {
        let key = process.key;
        let Some(member) = context.members.recorded(key).filter(|_| !call.is_nested) else {
            return;
        };
        self.has_any = true;
        let thread = member.thread(context.output, tid, &call.identity);
        let open = self.processes.entry(key).or_default();
        let name = namer.and_then(|namer| open.name(process, namer, call.arguments[0]));
        let request = Served {
            id: context.output.new_id(),
            thread,
            start_ns: time_ns,
            name: name.unwrap_or_else(|| Arc::clone(&function.name)),
            function: Arc::clone(&function.name),
            is_coroutine: call.coroutine.is_some(),
        };
        open.threads.entry(tid).or_default().id = thread;
        let Some(frame) = call.coroutine else {
            open.end_call(
                context,
                key,
                (tid, function.code),
                (time_ns, Ending::Sampled),
            );
            let own = open.threads.entry(tid).or_default();
            own.last_ns = time_ns;
            return own.calls.push(Call {
                request,
                function,
                left_ns: None,
            });
        };
        self.has_coroutines = true;
        // The last coroutine with this frame has ended unseen.
        open.switch(context, key, tid, None, time_ns);
        open.end_coroutine(context, key, frame, (time_ns, Ending::Sampled));
        if open.coroutines.len() >= MOST_OPEN {
            return context
                .output
                .count(profd_capture::Counter::RequestsLost, 1);
        }
        let awaits = Awaits::new(time_ns);
        (open.coroutines).insert(
            frame,
            Coroutine {
                request,
                function,
                tid,
                awaits,
            },
        );
        open.threads.entry(tid).or_default().running = Some((frame, time_ns));
    }

    pub fn returned(
        &mut self,
        context: &mut Context,
        (key, tid): (ProcessKey, u32),
        (code, coroutine): (u64, Option<u64>),
        time_ns: u64,
    ) {
        let Some(open) = self.processes.get_mut(&key) else {
            return;
        };
        match coroutine.filter(|frame| open.coroutines.contains_key(frame)) {
            Some(frame) => {
                open.switch(context, key, tid, Some(frame), time_ns);
                open.switch(context, key, tid, None, time_ns);
                open.end_coroutine(context, key, frame, (time_ns, Ending::Exact));
            }
            None => open.end_call(context, key, (tid, code), (time_ns, Ending::Exact)),
        }
    }

    /// Whether this thread's stacks say anything of requests.
    pub fn follows(&self, key: ProcessKey, tid: u32) -> bool {
        (self.processes.get(&key)).is_some_and(|open| open.threads.contains_key(&tid))
    }

    /// Whether any is known to be under way.
    pub fn has_open(&self) -> bool {
        self.processes.values().any(|open| {
            let mut calls = open.threads.values().flat_map(|thread| &thread.calls);
            !open.coroutines.is_empty() || calls.any(|call| call.left_ns.is_none())
        })
    }

    /// The thread had this stack from one time to the other. An estimate has its code, but not its frames.
    pub fn seen(
        &mut self,
        context: &mut Context,
        (key, tid): (ProcessKey, u32),
        (stack, is_estimate): (&RawStack, bool),
        (start_ns, end_ns): (u64, u64),
    ) {
        let Some(open) = self.processes.get_mut(&key) else {
            return;
        };
        let Some(thread) = open.threads.get_mut(&tid) else {
            return;
        };
        let runs = |function: &PythonFunction| {
            stack.python_frames().any(|(code, _)| is_of(code, function))
        };
        let is_whole = stack.outcome != Outcome::Truncated;
        for call in &mut thread.calls {
            match runs(&call.function) {
                true => call.left_ns = None,
                false if is_whole => {
                    _ = call
                        .left_ns
                        .get_or_insert(thread.last_ns.midpoint(start_ns))
                }
                false => {}
            }
        }
        let current = thread.running.map(|(frame, _)| frame);
        let running = match is_estimate {
            true => current.filter(|frame| {
                open.coroutines
                    .get(frame)
                    .is_some_and(|one| runs(&one.function))
            }),
            false => stack.python_frames().find_map(|(code, frame)| {
                is_of(code, &open.coroutines.get(&frame)?.function).then_some(frame)
            }),
        };
        open.switch(
            context,
            key,
            tid,
            running.or(current.filter(|_| !is_whole)),
            start_ns,
        );
        let thread = open.threads.entry(tid).or_default();
        thread.last_ns = end_ns;
        if end_ns > start_ns {
            thread.woke_ns = end_ns;
        }
    }

    /// Looks at where the suspended coroutines await. All events up to `now_ns` have been seen.
    pub fn look<'a>(
        &mut self,
        context: &mut Context,
        process: impl Fn(u32) -> Option<&'a Process>,
        now_ns: u64,
    ) {
        if !self.has_coroutines || now_ns < self.next_look_ns {
            return;
        }
        let (began_ns, cpu_before_ns) = (monotonic_ns(), own_cpu_ns());
        for (&key, open) in
            (self.processes.iter_mut()).filter(|(_, open)| !open.coroutines.is_empty())
        {
            let pid = context.members.by_key.get(&key).map(|member| member.pid());
            let Some(objects) = pid
                .and_then(&process)
                .filter(|one| one.key == key)
                .and_then(Process::objects)
            else {
                continue;
            };
            let interpreter = &lock(objects).interpreter;
            open.inspector.begin();
            let mut finished = Vec::new();
            for (&frame, one) in &mut open.coroutines {
                // Its end may be among the events that are still to come.
                if one
                    .awaits
                    .finished_by_ns
                    .is_some_and(|by_ns| by_ns <= now_ns)
                {
                    finished.push(frame);
                } else if one.awaits.is_due(one.request.start_ns, began_ns)
                    && monotonic_ns() < began_ns + LONGEST_LOOK_NS
                {
                    let found = open.inspector.inspect(
                        interpreter,
                        (frame, one.function.code),
                        &one.awaits,
                    );
                    let thread = open.threads.get(&one.tid);
                    let active_ns = thread.map_or(0, |one| one.woke_ns.midpoint(one.last_ns));
                    let woke = thread.map(|one| (one.woke_ns, active_ns));
                    one.awaits.update(context, key, &one.request, (found, woke));
                }
            }
            for frame in finished {
                open.end_coroutine(context, key, frame, (now_ns, Ending::Sampled));
            }
        }
        self.next_look_ns =
            began_ns + (LOOKING_SHARE * (own_cpu_ns() - cpu_before_ns)).max(MILLISECOND);
    }

    pub fn thread_ended(&mut self, context: &mut Context, key: ProcessKey, tid: u32, time_ns: u64) {
        if let Some(open) = self
            .processes
            .get_mut(&key)
            .filter(|open| open.threads.contains_key(&tid))
        {
            open.end_thread(context, key, tid, (time_ns, Ending::Sampled));
        }
    }

    /// Nothing more will be seen of the process's open requests.
    pub fn cut(&mut self, context: &mut Context, key: ProcessKey, time_ns: u64) {
        let Some(mut open) = self.processes.remove(&key) else {
            return;
        };
        for tid in Vec::from_iter(open.threads.keys().copied()) {
            open.end_thread(context, key, tid, (time_ns, Ending::Cut));
        }
        for frame in Vec::from_iter(open.coroutines.keys().copied()) {
            open.end_coroutine(context, key, frame, (time_ns, Ending::Cut));
        }
    }
}

/// Of this thread. Time in which it had no CPU must not put off the next look.
fn own_cpu_ns() -> u64 {
    let time = ClockId::CLOCK_THREAD_CPUTIME_ID.now();
    time.map_or(0, |time| std::time::Duration::from(time).as_nanos() as u64)
}

/// Before CPython 3.11, a code object has only its plain name.
fn is_of(code: &Code, function: &PythonFunction) -> bool {
    code.file == function.file
        && (code.name == function.name || code.minor <= 10 && *code.name == *function.plain_name())
}

impl Open {
    fn name(&mut self, process: &Process, namer: ReadName, object: u64) -> Option<Arc<str>> {
        if self.names.len() >= MOST_NAMES {
            self.names.clear();
        }
        let read = || Some(namer(&lock(process.objects()?).interpreter, object)?.into());
        self.names.entry(object).or_insert_with(read).clone()
    }

    /// At this time the thread runs that coroutine, or none. Any change came halfway since it was last seen.
    fn switch(
        &mut self,
        context: &mut Context,
        key: ProcessKey,
        tid: u32,
        frame: Option<u64>,
        time_ns: u64,
    ) {
        let Some(thread) = self.threads.get_mut(&tid) else {
            return;
        };
        let change_ns = std::mem::replace(&mut thread.last_ns, time_ns).midpoint(time_ns);
        if thread.running.map(|(own, _)| own) == frame {
            return;
        }
        let before = std::mem::replace(&mut thread.running, frame.map(|frame| (frame, change_ns)));
        if let Some((frame, since_ns)) = before
            && let Some(one) = self.coroutines.get_mut(&frame)
        {
            (one.request).write_part(context, key, thread.id, since_ns..change_ns, Frames::None);
            one.awaits.ran(since_ns..change_ns);
        }
    }

    /// `time_ns` is when it ended if that is exact, and otherwise a time by which it had.
    fn end_call(
        &mut self,
        context: &mut Context,
        key: ProcessKey,
        (tid, code): (u32, u64),
        (time_ns, ending): (u64, Ending),
    ) {
        let Some(thread) = self.threads.get_mut(&tid) else {
            return;
        };
        for call in thread
            .calls
            .extract_if(.., |call| call.function.code == code)
        {
            let (end_ns, ending) = match (call.left_ns, ending) {
                (Some(left_ns), Ending::Exact) if time_ns < left_ns + LATEST_REPORT_NS => {
                    (time_ns, ending)
                }
                (Some(left_ns), _) => (left_ns, Ending::Sampled),
                (None, Ending::Sampled) => (thread.last_ns.midpoint(time_ns), ending),
                (None, _) => (time_ns, ending),
            };
            call.request.write(context, key, end_ns, ending);
        }
    }

    fn end_coroutine(
        &mut self,
        context: &mut Context,
        key: ProcessKey,
        frame: u64,
        (time_ns, ending): (u64, Ending),
    ) {
        let Some(mut one) = self.coroutines.remove(&frame) else {
            return;
        };
        let (end_ns, ending) = match (ending, one.awaits.finished_by_ns) {
            (Ending::Exact, by_ns)
                if by_ns.is_none_or(|by_ns| time_ns < by_ns + LATEST_REPORT_NS) =>
            {
                (time_ns, ending)
            }
            (Ending::Cut, None) => (time_ns, ending),
            _ => (one.awaits.likely_end_ns(time_ns), Ending::Sampled),
        };
        for thread in self.threads.values_mut() {
            if let Some((_, since_ns)) = thread.running.take_if(|(own, _)| *own == frame) {
                (one.request).write_part(context, key, thread.id, since_ns..end_ns, Frames::None);
            }
        }
        one.awaits.close(context, key, &one.request, end_ns);
        one.request.write(context, key, end_ns, ending);
    }

    fn end_thread(&mut self, context: &mut Context, key: ProcessKey, tid: u32, end: (u64, Ending)) {
        let calls = self
            .threads
            .get(&tid)
            .into_iter()
            .flat_map(|thread| &thread.calls);
        for code in Vec::from_iter(calls.map(|call| call.function.code)) {
            self.end_call(context, key, (tid, code), end);
        }
        self.switch(context, key, tid, None, end.0);
        self.threads.remove(&tid);
    }
}
