//! Calls that are counted and timed: traced functions, operators and requests.

mod open_calls;

use std::ops::Range;
use std::sync::Arc;

use profd_capture::Counter;
use profd_capture::model::{self, CallKind, Event};
use profd_ebpf::Call;
use profd_symbols::near_matches;
use rustc_hash::FxHashMap;

use self::open_calls::{CallEnd, Ended, OpenCalls, Timestamp, callers_sp, place};
use super::Context;
use super::counters::Counters;
use super::requests::{Ending, Served};
use crate::lock;
use crate::output::{Frames, LateText, Output};
use crate::probes::calls::{self, Action, Purpose, TensorLayout, Tracer};
use crate::processes::{LiveMemory, Process, ProcessKey};

/// A probe of the tracer's was hit.
pub(crate) struct CallHit<'a> {
    pub process: &'a Process,
    pub tid: u32,
    pub time_ns: u64,
    pub call: &'a Call,
}

/// What is noted of a call at its entry.
enum Details {
    Shapes(Arc<str>),
    /// With whether it is inside another request, and so is none itself.
    Request(bool),
}

pub(crate) struct Calls {
    /// None if the plan has no calls.
    pub tracer: Option<Arc<Tracer>>,
    processes: FxHashMap<ProcessKey, ProcessCalls>,
    has_kept_traced_call: bool,
    /// The function of a request that has just begun, for the caller to take.
    pub arrival: Option<Arc<str>>,
}

struct ProcessCalls {
    threads: FxHashMap<u32, ThreadCalls>,
    layout: Option<TensorLayout>,
    /// When a probe first reported.
    first_ns: u64,
}

struct ThreadCalls {
    /// In the capture.
    id: u32,
    /// By purpose, since one function can serve several.
    open: [OpenCalls<Details>; 3],
}

impl ProcessCalls {
    fn layout(&mut self, tracer: &Tracer, process: &Process, tid: u32) -> Option<TensorLayout> {
        if self.layout.is_none() {
            let known = &lock(&tracer.results).undefined_tensors;
            self.layout = known.iter().find_map(|&(module, address)| {
                let address = process.image.space.address_of(module, address)?;
                TensorLayout::read(&LiveMemory(tid), address)
            });
        }
        self.layout
    }
}

impl Calls {
    pub fn new(tracer: Option<Arc<Tracer>>) -> Self {
        Self {
            tracer,
            processes: FxHashMap::default(),
            has_kept_traced_call: false,
            arrival: None,
        }
    }

    /// When a probe first reported a call of this process.
    pub fn first_ns(&self, key: ProcessKey) -> Option<u64> {
        Some(self.processes.get(&key)?.first_ns)
    }

    pub fn hit(&mut self, context: &mut Context, counters: &Counters, hit: &CallHit) {
        let CallHit {
            process,
            tid,
            time_ns,
            call,
        } = *hit;
        let Some(tracer) = &self.tracer else { return };
        let Some(site) = tracer.site(call.id) else {
            return;
        };
        // Two containers' views of one file share its probes, but only its own view counts.
        let member = context.members.recorded(process.key);
        let Some(member) = member.filter(|member| member.modules.contains(&site.module.id)) else {
            return;
        };
        let id = member.thread(context.output, tid, &call.identity);
        let counts = counters.of_thread(process.key, tid);
        let now = Timestamp { time_ns, counts };
        let state = self
            .processes
            .entry(process.key)
            .or_insert_with(|| ProcessCalls {
                threads: FxHashMap::default(),
                layout: None,
                first_ns: time_ns,
            });
        let wants_layout = !call.tensors.is_empty() && tracer.options.shapes;
        let layout = wants_layout
            .then(|| state.layout(tracer, process, tid))
            .flatten();
        let thread = state.threads.entry(tid).or_insert_with(|| ThreadCalls {
            id,
            open: Default::default(),
        });
        let open = &mut thread.open;

        let (mut ended, mut unreadable) = (Vec::new(), 0);
        for action in &site.actions {
            let mut unwind =
                |sp| (open.iter_mut()).for_each(|open| open.unwind(sp, now, &mut ended));
            match action {
                Action::Enter(function) => {
                    let details = if function.purpose == Purpose::Request {
                        let is_nested = open[Purpose::Request as usize].encloses(place(call.sp));
                        self.arrival = (!is_nested).then(|| Arc::clone(&function.name));
                        Details::Request(is_nested)
                    } else {
                        let (shapes, unknown) = calls::shapes(function, call, layout);
                        unreadable += unknown;
                        Details::Shapes(shapes.into())
                    };
                    let open = &mut open[function.purpose as usize];
                    open.enter(
                        function,
                        (place(call.sp), call.top),
                        now,
                        details,
                        &mut ended,
                    );
                }
                Action::Exit(function, exit) if exit.returns(call.flags) => {
                    open[function.purpose as usize].exit(function, place(call.sp), now, &mut ended);
                }
                Action::Exit(..) => {}
                Action::Resume => {
                    (open.iter_mut()).for_each(|open| open.resume(call.sp, now, &mut ended))
                }
                Action::Catch => unwind(callers_sp(call.sp)),
                Action::LongJump => unwind(call.value),
            }
        }

        context.output.count(Counter::ShapesUnreadable, unreadable);
        for ended in ended {
            self.write(context, (process.key, id), ended, counters.count());
        }
    }

    /// A wait for probes at a call's entry is no part of that call.
    pub fn hold_ended(&mut self, (key, tid): (ProcessKey, u32), held: Range<u64>) {
        let process = self.processes.get_mut(&key);
        if let Some(thread) = process.and_then(|process| process.threads.get_mut(&tid)) {
            (thread.open.iter_mut()).for_each(|open| open.postpone(&held));
        }
    }

    /// Ends the open calls of one thread, or of all the process's.
    pub fn end_calls(
        &mut self,
        context: &mut Context,
        counters: &Counters,
        (key, tid): (ProcessKey, Option<u32>),
        time_ns: u64,
    ) {
        let Some(process) = self.processes.get_mut(&key) else {
            return;
        };
        let threads = (process.threads).extract_if(|own, _| tid.is_none_or(|tid| tid == *own));
        for (tid, mut thread) in Vec::from_iter(threads) {
            let (counts, mut ended) = (counters.of_thread(key, tid), Vec::new());
            for open in &mut thread.open {
                open.unwind(u64::MAX, Timestamp { time_ns, counts }, &mut ended);
            }
            for mut call in ended {
                call.how = CallEnd::Cut;
                self.write(context, (key, thread.id), call, counters.count());
            }
        }
    }

    pub fn program_ended(&mut self, key: ProcessKey) {
        self.processes.remove(&key);
    }

    /// Writes a call of a function or an operator, with the first `counters` of its counts.
    fn write(
        &mut self,
        context: &mut Context,
        (key, thread): (ProcessKey, u32),
        call: Ended<Details>,
        counters: usize,
    ) {
        let Ended {
            function,
            start,
            end,
            how,
            details,
        } = call;
        if let Details::Request(false) = details {
            self.has_kept_traced_call = true;
            let request = Served {
                id: context.output.new_id(),
                thread,
                start_ns: start.time_ns,
                name: Arc::clone(&function.name),
                function: Arc::clone(&function.name),
                is_coroutine: false,
            };
            let ending = match how {
                CallEnd::Unseen => Ending::Sampled,
                CallEnd::Cut => Ending::Cut,
                _ => Ending::Exact,
            };
            return request.write(context, key, end.time_ns, ending);
        }
        let (Details::Shapes(shapes), Some(assignment)) =
            (details, context.assign(key, start.time_ns))
        else {
            return;
        };
        let (name, is_traced) = (
            Arc::clone(&function.name),
            function.purpose == Purpose::Traced,
        );
        let counts = start.counts.iter().zip(end.counts).take(counters);
        let counts = counts.map(|(start, end)| end - start).collect();
        let build = move |place| {
            Event::Call(model::Call {
                thread,
                start_ns: start.time_ns,
                end_ns: end.time_ns.max(start.time_ns),
                kind: if is_traced {
                    CallKind::Function
                } else {
                    CallKind::Operator
                },
                name,
                shapes,
                types: Arc::default(),
                values: Arc::default(),
                sequence: None,
                callers: Arc::default(),
                is_cut: how != CallEnd::Returned,
                counts,
                place,
            })
        };
        let output = &mut *context.output;
        if output.event(assignment, Frames::None, build).is_err() {
            output.count_backlogged(Counter::CallsLost, 1);
        }
        self.has_kept_traced_call |= is_traced;
        output.count(
            Counter::CallsUnreturned,
            u64::from(how != CallEnd::Returned),
        );
        if how == CallEnd::Unseen {
            output.count(Counter::CallsUntimed, 1);
            output.note("calls_untimed", || {
                    format!(
                        "some calls, such as one of {}, were not seen to end, as after a tail call or \
                         in a coroutine. They are counted, but their time is too low; trace their callers",
                        function.name
                    )
                });
        }
    }

    pub fn lost_in_kernel(&self, output: &mut Output, count: u64) {
        if count > 0 && (self.tracer.as_ref()).is_some_and(|tracer| tracer.has_sites()) {
            output.count(Counter::CallsLost, count);
            output.note("calls_lost", || {
                "calls came faster than the engine could take them, so their counts and times are \
                 not exact; trace functions that are called less often, or leave it a free CPU"
                    .into()
            });
        }
    }

    /// Passes on what the searches have run into. An error ends the session.
    pub fn check_searches(&self, output: &mut Output) -> Result<(), String> {
        let Some(tracer) = &self.tracer else {
            return Ok(());
        };
        let results = &mut *lock(&tracer.results);
        if let Some(warning) = results.warning.take() {
            output.note("not_probed", || warning);
        }
        results.failure.take().map_or(Ok(()), Err)
    }

    /// Says what a running job lacks of the functions that were asked for.
    pub fn tell_of_missing(&self, output: &mut Output) {
        for (_, text) in self.unmet(true) {
            output.message(Box::new(move || {
                format!("{}. A library that it loads later may have them", text())
            }));
        }
    }

    /// Notes what was asked for and never seen. Call this once, when nothing more will come.
    pub fn finish(&self, context: &mut Context, has_ebpf: bool) {
        let unmet = self.unmet(has_ebpf);
        if context.plan.traces_functions() && unmet.is_empty() && !self.has_kept_traced_call {
            context.output.note("function_not_called", || {
                "the functions that --trace-fn or --request-on names were not called while the recording was \
                 active; they may be inlined where they are used"
                    .into()
            });
        }
        for (kind, text) in unmet {
            context.output.late_note(kind, text);
        }
    }

    /// For each thing that was asked for and not found: a note's kind, and its text.
    fn unmet(&self, has_ebpf: bool) -> Vec<(&'static str, LateText)> {
        let mut unmet = Vec::<(_, LateText)>::new();
        let Some(tracer) = &self.tracer else {
            return unmet;
        };
        let (options, results) = (&tracer.options, lock(&tracer.results));
        if !has_ebpf {
            if options.shapes || !options.patterns.is_empty() {
                let text = "--trace-fn and --record-shapes need eBPF, so they have no effect";
                unmet.push(("not_probed", Box::new(|| text.into())));
            }
            return unmet;
        }
        let patterns = options.patterns.iter().zip(&results.matches).enumerate();
        for (index, (pattern, _)) in patterns.filter(|(_, (_, matches))| **matches == 0) {
            let (pattern, modules) = (pattern.clone(), results.modules.clone());
            let option = options.option(index);
            let text = move || {
                let advice = match &near_matches(&pattern, &modules)[..] {
                    [] => "`profctl report --view functions` shows the names that it has".into(),
                    names => format!("near matches: {}", names.join(", ")),
                };
                format!("{option} matches no function of the target; {advice}")
            };
            unmet.push(("function_not_found", Box::new(text)));
        }
        if options.shapes && !results.has_operators {
            let text = "--record-shapes found no operators to probe: it needs PyTorch 1.10 or later, or a \
                 model compiled by TVM. For other versions and frameworks, --view ops works from \
                 samples, and --trace-fn counts any function";
            unmet.push(("operators_not_found", Box::new(|| text.into())));
        }
        unmet
    }
}
