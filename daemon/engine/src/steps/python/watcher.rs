//! A session's thread that finds Python functions and watches them. A search takes up to seconds.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::thread;
use std::time::Instant;

use super::heap::Heap;
use super::searcher::{Known, LONGEST_REST, SearchResults, Searcher, Target, Watched};
use super::watchpoints::key_of_returns;
use super::{Function, PythonPattern, WatchpointPool, servers, survey};
use crate::lock;
use crate::processes::{Process, ProcessKey};

pub(crate) enum Task {
    /// Watch the functions that match.
    Watch(PythonPattern),
    /// Look for functions that would make good markers.
    Survey,
    /// Watch the functions that match, and the ends of their calls.
    Requests(PythonPattern),
    /// Watch the functions of known servers. Those that are requests may be left out.
    Servers { with_requests: bool },
}

/// A watched function that has been called.
pub(crate) struct Called {
    pub function: Function,
    pub is_asynchronous: bool,
    pub known: Option<Known>,
}

/// Dropping it ends the thread, and with that the watchpoints.
pub(crate) struct PythonMarkerWatcher {
    shared: Arc<Searcher>,
    thread: thread::Thread,
}

impl PythonMarkerWatcher {
    pub fn start(pool: WatchpointPool, task: Task) -> std::io::Result<Self> {
        let is_for_steps = matches!(task, Task::Watch(_) | Task::Survey);
        let shared = Arc::new(Searcher {
            option: if is_for_steps {
                "--step-on"
            } else {
                "--request-on"
            },
            wants_returns: AtomicBool::new(!is_for_steps),
            targets: Mutex::default(),
            results: Mutex::default(),
            is_cancelled: AtomicBool::new(false),
            pool,
        });
        let own = Arc::clone(&shared);
        let thread = thread::Builder::new()
            .name("py-markers".into())
            .spawn(move || {
                match task {
                    Task::Watch(pattern) | Task::Requests(pattern) => own.watch(&pattern),
                    Task::Servers { with_requests } => servers::watch(&own, with_requests),
                    Task::Survey => _ = survey::run(&own),
                }
                let targets = std::mem::take(&mut *lock(&own.targets));
                drop(targets);
            })?;
        let thread = thread.thread().clone();
        Ok(Self { shared, thread })
    }

    /// Does nothing for a process that it has already, or that has no CPython. `is_current`
    /// says that it has not gone on to another program, whose memory the caller may not see.
    pub fn add(&self, process: &Process, is_current: impl FnOnce() -> bool) {
        let mut targets = lock(&self.shared.targets);
        if targets.contains_key(&process.key) {
            return;
        }
        match Heap::of(process) {
            Some(Ok(heap)) if is_current() => {
                let target = Target {
                    heap: Arc::new(heap),
                    watched: Vec::new(),
                    retired: Vec::new(),
                    known: Vec::new(),
                    searches: 0,
                    next_search: Instant::now(),
                    has_left: false,
                };
                targets.insert(process.key, target);
                lock(&self.shared.results).has_python = true;
                self.thread.unpark();
            }
            Some(Err(error)) if error.kind() == std::io::ErrorKind::PermissionDenied => {
                self.shared.fail(format!(
                    "{} py: cannot read the memory of process {} ({error}); record as root",
                    self.shared.option, process.info.pid
                ));
            }
            _ => {}
        }
    }

    /// Call this once `child` has been added.
    pub fn fork(&self, parent: ProcessKey, child: ProcessKey) {
        let mut targets = lock(&self.shared.targets);
        let watched =
            (targets.get(&parent)).map(|parent| (parent.watched.clone(), parent.known.clone()));
        if let Some(((watched, known), target)) = watched.zip(targets.get_mut(&child)) {
            let inherit = |one: Watched| {
                let existing = |code| self.shared.pool.existing(child, code);
                let armed = existing(one.function.code);
                let returns = existing(key_of_returns(one.function.code)).map(Some);
                armed.is_some().then_some(Watched {
                    armed,
                    returns,
                    ..one
                })
            };
            target.known = known;
            target.watched = watched.into_iter().filter_map(inherit).collect();
            if !target.watched.is_empty() {
                target.searches = 1;
                target.next_search = Instant::now() + LONGEST_REST;
            }
        }
    }

    pub fn remove(&self, key: ProcessKey) {
        if let Some(target) = lock(&self.shared.targets).get_mut(&key) {
            target.has_left = true;
        }
    }

    /// Counts a call. None if only others watch that function.
    pub fn called(&self, key: ProcessKey, code: u64, time_ns: u64) -> Option<Called> {
        let mut targets = lock(&self.shared.targets);
        let target = targets.get_mut(&key)?;
        let retired = (target.retired.iter_mut())
            .filter_map(|(one, until_ns)| (time_ns <= *until_ns).then_some(one));
        let found = (retired.chain(&mut target.watched)).find(|one| one.function.code == code)?;
        found.calls += 1;
        Some(Called {
            function: found.function.clone(),
            is_asynchronous: found.is_asynchronous,
            known: target
                .known
                .iter()
                .find(|one| one.0 == code)
                .map(|one| one.1),
        })
    }

    /// From now on, also watches for the ends of all calls.
    pub fn watch_returns(&self) {
        self.shared.wants_returns.store(true, Ordering::Relaxed);
        self.thread.unpark();
    }

    /// Whether each process has been searched at least once.
    pub fn has_searched(&self) -> bool {
        let targets = lock(&self.shared.targets);
        targets.values().all(|one| one.searches > 0 || one.has_left)
    }

    /// None for a process that has no CPython.
    pub fn has_match(&self, pid: u32) -> Option<bool> {
        let targets = lock(&self.shared.targets);
        let target = targets.values().rfind(|one| one.heap.pid == pid)?;
        Some(!target.watched.is_empty())
    }

    pub fn results(&self) -> SearchResults {
        lock(&self.shared.results).clone()
    }
}

impl Drop for PythonMarkerWatcher {
    fn drop(&mut self) {
        self.shared.is_cancelled.store(true, Ordering::Relaxed);
        self.thread.unpark();
    }
}
