//! What a session knows of a job that serves: which calls are its requests and its model's steps, and
//! whether its traffic has stopped.

use std::sync::Arc;

use profd_capture::model::{Frame, FrameKind};
use profd_ebpf::PythonCall;
use profd_frameworks::FrameTraits;
use profd_frameworks::code::UserCode;
use profd_frameworks::serving::{Role, first_pass, later_pass};
use profd_frameworks::steps::MarkerKind;
use rustc_hash::FxHashMap;

use crate::SECOND;
use crate::collectors::{Collectors, Context, Span};
use crate::members::Members;
use crate::output::Output;
use crate::plan::{DEFAULT_STEP_TIMEOUT_NS, Plan};
use crate::processes::{Process, ProcessKey, procfs};
use crate::steps::{
    Called, Firing, MarkerSource, PythonMarkerWatcher, RequestMarker, Task, WatchpointPool,
};

/// Unless `--step-timeout` is given, a server that makes no step for this long has no more traffic.
const QUIET_NS: u64 = 10 * SECOND;
/// One that spins when it has no work looks the same as in a long step, and so gets this long.
const SPINNING_NS: u64 = 60 * SECOND;
/// Only a wait this long is looked at, to see whether it is one for work.
const LONG_WAIT_NS: u64 = SECOND / 2;

/// Something that `auto` may take for a step, and whether no better marker is to be expected.
pub(super) type Candidate = (Firing, bool);

#[derive(Default)]
struct ProcessState {
    /// The first thread that fired the `py:` marker.
    marker_thread: Option<u32>,
    /// One function is called only with the batch, so its steps' own functions need not be read.
    has_batch_function: bool,
    has_served: bool,
    /// The threads whose request has yet to make its first step.
    prefilling: Vec<u32>,
}

pub(super) struct Serving {
    plan: Arc<Plan>,
    /// Watches `--request-on py:`.
    named: Option<PythonMarkerWatcher>,
    /// Watches the functions of known servers.
    known: Option<PythonMarkerWatcher>,
    has_started: bool,
    processes: FxHashMap<ProcessKey, ProcessState>,
    /// The `py:` marker is a handler, so its calls are requests too.
    marker_serves: bool,
    /// Its clients set the pace of the steps.
    pub is_server: bool,
    /// It spins when it has no work, so its CPU time does not tell that from a long step.
    spins: bool,
    /// It has run a backward pass or an update.
    trains: bool,
    /// When its CPU time was last read, and what that was.
    cpu: (u64, u64),
}

impl Serving {
    pub fn new(plan: Arc<Plan>) -> Self {
        Self {
            plan,
            named: None,
            known: None,
            has_started: false,
            processes: FxHashMap::default(),
            marker_serves: false,
            is_server: false,
            spins: false,
            trains: false,
            cpu: (0, 0),
        }
    }

    pub fn watchers(&self) -> impl Iterator<Item = &PythonMarkerWatcher> {
        self.named.iter().chain(&self.known)
    }

    pub fn start(&mut self, pool: &WatchpointPool) -> Result<(), String> {
        if std::mem::replace(&mut self.has_started, true) {
            return Ok(());
        }
        let plan = &self.plan;
        let start = |task| {
            PythonMarkerWatcher::start(pool.clone(), task)
                .map_err(|error| format!("cannot start a thread: {error}"))
        };
        if let Some(RequestMarker::Python(pattern)) = &plan.request_on {
            self.named = Some(start(Task::Requests(pattern.clone()))?);
        }
        if plan.marker.is_auto() && plan.collectors.cpu && !plan.scope.is_system_wide() {
            let with_requests = plan.request_on.is_none();
            self.known = Some(start(Task::Servers { with_requests })?);
        }
        Ok(())
    }

    /// A job that trains is watched no further for servers. Gives, once, the other processes that
    /// have served: those are its helpers, such as a loader's workers.
    pub fn saw_training(&mut self, trainer: ProcessKey) -> Vec<ProcessKey> {
        (self.trains, self.known) = (true, None);
        let all = self.processes.iter_mut();
        let served =
            all.filter_map(|(key, one)| std::mem::take(&mut one.has_served).then_some(*key));
        Vec::from_iter(served.filter(|&key| key != trainer))
    }

    /// Passes on what the watchers have run into. An error ends the session.
    pub fn poll(&self, output: &mut Output) -> Result<(), String> {
        let problem = |watcher: &Option<PythonMarkerWatcher>| watcher.as_ref()?.results().problem;
        // A job that may not be read shows no server, so only a server's own failure is news.
        if let Some(problem) = problem(&self.known).filter(|one| one.contains("needs a")) {
            output.note("server_not_watched", || {
                format!(
                    "the job has a known server, whose requests and steps are missing: {problem}"
                )
            });
        }
        if (self.known.as_ref()).is_some_and(|watcher| watcher.results().was_too_frequent) {
            output.note("server_not_watched", || {
                "the server gets so many calls that watching them would slow it, so later requests \
                 are missing; to watch them anyway, give --request-on py:HANDLER"
                    .into()
            });
        }
        problem(&self.named).map_or(Ok(()), Err)
    }

    pub fn has_searched(&self) -> bool {
        self.watchers().all(PythonMarkerWatcher::has_searched)
    }

    pub fn has_coroutine(&self) -> bool {
        self.watchers()
            .any(|watcher| watcher.results().has_coroutine)
    }

    pub fn has_match(&self) -> bool {
        self.watchers().any(|watcher| watcher.results().has_match)
    }

    /// Whether a call of the `py:` marker is a request too. It is if the function is a coroutine, or if
    /// several threads call it, as the time between two calls is then only that between two arrivals.
    pub fn is_request(
        &mut self,
        watcher: &PythonMarkerWatcher,
        (key, tid): (ProcessKey, u32),
        called: &Called,
    ) -> bool {
        if self.plan.request_on.is_some() {
            return false;
        }
        let first = *self
            .processes
            .entry(key)
            .or_default()
            .marker_thread
            .get_or_insert(tid);
        if !self.marker_serves && (called.is_asynchronous || first != tid) {
            (self.marker_serves, self.is_server) = (true, true);
            watcher.watch_returns();
        }
        self.marker_serves
    }

    /// Follows the call of a function that one of its own watchers may have. A job that has a
    /// framework's marker `may_train`, and then its requests may be no more than health checks.
    pub fn called(
        &mut self,
        (context, collectors): (&mut Context, &mut Collectors),
        process: &Process,
        hit @ (tid, call, time_ns): (u32, &PythonCall, u64),
        may_train: bool,
    ) -> Option<Candidate> {
        let key = process.key;
        let [named, known] = [&self.named, &self.known]
            .map(|watcher| watcher.as_ref()?.called(key, call.code, time_ns));
        let (mut arrival, mut step) = (None, None);
        if let Some(Called { function, .. }) = named {
            arrival = self.arrival(&function.name, tid, time_ns, false);
            collectors
                .requests
                .begin(context, process, hit, (function, None));
        }
        if let Some(Called {
            function,
            known: Some((server, own)),
            ..
        }) = known
        {
            let state = self.processes.entry(key).or_default();
            state.has_served = true;
            let mut read = |read| {
                (collectors.batches).called(context, process, (read, call.arguments[1]), time_ns)
            };
            let kind = match own.role {
                Role::Request(namer) => {
                    if !server.has_steps() {
                        let is_sure = !server.is_library() && !may_train;
                        arrival = self.arrival(&function.name, tid, time_ns, is_sure);
                    } else if !state.prefilling.contains(&tid) {
                        state.prefilling.push(tid);
                    }
                    (collectors.requests).begin(context, process, hit, (function.clone(), namer));
                    None
                }
                Role::Batch(batch) => {
                    state.has_batch_function = true;
                    read(batch);
                    None
                }
                Role::Step(kind, batch) => {
                    if let Some(batch) = batch.filter(|_| !state.has_batch_function) {
                        read(batch);
                    }
                    Some(kind)
                }
                Role::Pass => {
                    let is_first = state.prefilling.extract_if(.., |one| *one == tid).count() > 0;
                    // Only a request that was seen to begin shows which pass is its first.
                    if self.named.is_none() && collectors.requests.follows(key, tid) {
                        read(if is_first { first_pass } else { later_pass });
                    }
                    // A loop over a loader's batches keeps those as its steps.
                    Some(MarkerKind::Operator)
                }
            };
            if let Some(kind) = kind {
                let identity = function.code;
                let firing = Firing {
                    source: MarkerSource { kind, identity },
                    time_ns,
                    tid,
                    name: format!("py:{}", function.name).into(),
                };
                step = Some((firing, !server.is_library()));
                self.is_server = true;
                self.spins |= !server.is_library();
            }
        }
        step.or(arrival.filter(|_| !call.is_nested))
    }

    /// A schedule in steps counts a server's requests if it has no better marker.
    pub fn arrival(
        &mut self,
        function: &str,
        tid: u32,
        time_ns: u64,
        is_sure: bool,
    ) -> Option<Candidate> {
        self.is_server = true;
        let kind = if is_sure {
            MarkerKind::ModelCall
        } else {
            MarkerKind::Operator
        };
        let is_native = matches!(self.plan.request_on, Some(RequestMarker::Symbol(_)));
        (self.plan.marker.is_auto() && self.plan.schedule.counts_steps()).then(|| {
            let name = format!("{}:{function}", if is_native { "symbol" } else { "py" }).into();
            let source = MarkerSource {
                kind,
                identity: u64::MAX,
            };
            (
                Firing {
                    source,
                    time_ns,
                    tid,
                    name,
                },
                is_sure,
            )
        })
    }

    /// A job whose marker's thread is seen to wait for work is a server too.
    pub fn waited(&mut self, key: ProcessKey, span: &Span) {
        let is_markers =
            || (self.processes.get(&key)).is_some_and(|one| one.marker_thread == Some(span.tid));
        if self.is_server || span.end_ns - span.start_ns < LONG_WAIT_NS || !is_markers() {
            return;
        }
        let mut frames = span.stack.python_frames().rev().map(|(code, _)| {
            let frame = Frame {
                file: code.file.clone(),
                ..Frame::named(FrameKind::Python, code.name.clone())
            };
            FrameTraits::of(&frame, &UserCode::default())
        });
        self.is_server = frames
            .find(|one| !one.only_blocks)
            .is_some_and(|one| one.awaits_work);
    }

    /// How long a server has made no step, if that says that it will make no more.
    pub fn quiet_ns(&mut self, members: &Members, last_step_ns: u64, now_ns: u64) -> Option<u64> {
        let is_default = self.plan.step_timeout_ns == DEFAULT_STEP_TIMEOUT_NS;
        let patience_ns = if is_default {
            QUIET_NS
        } else {
            self.plan.step_timeout_ns
        };
        if !self.is_server || self.trains || now_ns < last_step_ns + patience_ns {
            return None;
        }
        let has_spun_long = self.spins && now_ns >= last_step_ns + SPINNING_NS;
        if !has_spun_long && is_default {
            if now_ns < self.cpu.0 + SECOND {
                return None;
            }
            let times = members
                .by_key
                .values()
                .filter_map(|one| procfs::cpu_time_ns(one.pid()));
            let (then_ns, used_ns) = std::mem::replace(&mut self.cpu, (now_ns, times.sum()));
            if then_ns < last_step_ns
                || self.cpu.1.saturating_sub(used_ns) > (now_ns - then_ns) / 10
            {
                return None;
            }
        }
        Some(patience_ns)
    }

    /// Tells the user why `--request-on py:` gave no request.
    pub fn explain_none(&self, output: &mut Output) {
        let (Some(watcher), Some(RequestMarker::Python(pattern))) =
            (&self.named, &self.plan.request_on)
        else {
            return;
        };
        let results = watcher.results();
        let cause = match (
            results.has_python,
            results.has_match,
            &results.suggestions[..],
        ) {
            (false, ..) => {
                "needs CPython 3.8 to 3.15, which the target has not run; use symbol:NAME".into()
            }
            (_, true, _) => {
                "was found, but not called; send the server requests while it is recorded".into()
            }
            (_, _, []) => "matches no Python function of the target".into(),
            (_, _, near) => format!(
                "matches no Python function of the target; near matches: {}",
                near.join(", ")
            ),
        };
        output.note("no_requests", || {
            format!("--request-on py:{pattern} {cause}")
        });
    }

    pub fn program_ended(&mut self, key: ProcessKey) {
        self.processes.remove(&key);
        self.watchers().for_each(|watcher| watcher.remove(key));
    }
}
