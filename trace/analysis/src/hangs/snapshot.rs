//! The processes and threads of all of a recording's dumps, in one list each.

use std::ops::Range;
use std::rc::Rc;

use profd_capture::model::Stack;
use profd_capture::proto::awaited::Kind;
use profd_capture::proto::process_state::Halt;
use profd_capture::proto::thread_state::State;
use profd_capture::proto::{self, Awaited, ProcessState, ThreadState};
use profd_frameworks::cause::Phase;
use rustc_hash::FxHashMap;

use super::reading::Reading;
use crate::Recording;
use crate::capture::Capture;
use crate::site::Sites;
use crate::units::SECOND;

/// A wait counts once it has lasted for most of the second for which a dump watches.
pub const LONG_NS: u64 = SECOND / 10 * 7;
const MOST_ANCESTORS: usize = 64;

/// Indices into a snapshot's lists.
pub type ProcessId = usize;
pub type ThreadId = usize;

#[derive(Default)]
pub struct Snapshot<'a> {
    pub processes: Vec<Process<'a>>,
    pub threads: Vec<Thread<'a>>,
    pub has_several_hosts: bool,
    /// By the index of a capture, and a pid or a tid.
    by_pid: FxHashMap<(usize, u32), ProcessId>,
    by_tid: FxHashMap<(usize, u32), ThreadId>,
}

pub struct Process<'a> {
    pub capture: &'a Capture,
    pub record: &'a proto::Process,
    pub state: &'a ProcessState,
    pub dump: &'a proto::Dump,
    pub threads: Range<ThreadId>,
    /// Its first thread, if the main one has ended.
    pub main: ThreadId,
    pub parent: Option<ProcessId>,
    pub children: Vec<ProcessId>,
    /// The index of its capture.
    pub host: usize,
}

pub struct Thread<'a> {
    pub process: ProcessId,
    pub state: &'a ThreadState,
    pub stack: &'a Stack,
    pub reading: Rc<Reading>,
    pub doing: Doing,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Doing {
    Halted,
    Running,
    Gil,
    /// It waits for other ranks or for a GPU, either asleep or spinning.
    Collective,
    Gpu,
    Asleep,
}

impl<'a> Snapshot<'a> {
    pub fn of(recording: &'a Recording) -> Self {
        let (mut snapshot, mut sites) = (Self::default(), Sites::new(&recording.user_code));
        let mut readings = FxHashMap::<_, Rc<Reading>>::default();
        for (host, capture) in recording.captures.iter().enumerate() {
            let Some(dump) = &capture.dump else { continue };
            for (state, threads) in dump.processes.iter().filter(|one| !one.1.is_empty()) {
                let Some(record) = capture.processes.get(&state.process) else {
                    continue;
                };
                let (process, first) = (snapshot.processes.len(), snapshot.threads.len());
                for (thread, stack) in threads {
                    let reading = (readings.entry(stack.as_ptr()))
                        .or_insert_with(|| Reading::of(stack, &mut sites).into());
                    snapshot
                        .by_tid
                        .insert((host, thread.tid), snapshot.threads.len());
                    snapshot.threads.push(Thread {
                        process,
                        doing: doing(state, thread, reading),
                        state: thread,
                        stack,
                        reading: Rc::clone(reading),
                    });
                }
                snapshot.by_pid.insert((host, record.pid), process);
                snapshot.processes.push(Process {
                    capture,
                    record,
                    state,
                    dump: &dump.header,
                    threads: first..snapshot.threads.len(),
                    main: first
                        + (threads.iter())
                            .position(|one| one.0.tid == record.pid)
                            .unwrap_or(0),
                    parent: None,
                    children: Vec::new(),
                    host,
                });
            }
        }
        for child in 0..snapshot.processes.len() {
            let process = &snapshot.processes[child];
            snapshot.has_several_hosts |= process.host != snapshot.processes[0].host;
            if let Some(parent) = snapshot
                .with_pid(child, process.record.parent_pid)
                .filter(|&one| one != child)
            {
                snapshot.processes[child].parent = Some(parent);
                snapshot.processes[parent].children.push(child);
            }
        }
        snapshot
    }

    /// The process with this pid, on the host of `neighbour`.
    pub fn with_pid(&self, neighbour: ProcessId, pid: u32) -> Option<ProcessId> {
        self.by_pid
            .get(&(self.processes[neighbour].host, pid))
            .copied()
    }

    pub fn with_tid(&self, process: ProcessId, tid: u32) -> Option<ThreadId> {
        let thread = self.by_tid.get(&(self.processes[process].host, tid));
        thread
            .copied()
            .filter(|&thread| self.threads[thread].process == process)
    }

    pub fn process_of(&self, thread: ThreadId) -> &Process<'a> {
        &self.processes[self.threads[thread].process]
    }

    pub fn is_main(&self, thread: ThreadId) -> bool {
        self.process_of(thread).main == thread
    }

    /// The other threads of its process.
    pub fn siblings(&self, thread: ThreadId) -> impl Iterator<Item = ThreadId> + use<> {
        (self.process_of(thread).threads.clone()).filter(move |&other| other != thread)
    }

    /// The one thread that has the lock or the GIL which this one wants, or that this one joins.
    pub fn holder(&self, id: ThreadId) -> Option<ThreadId> {
        let thread = &self.threads[id];
        match (thread.doing, thread.kind()) {
            // Threads take turns with the GIL all the time.
            (Doing::Gil, _) if thread.waited_ns() < LONG_NS / 4 => None,
            (Doing::Gil, _) => self
                .siblings(id)
                .find(|&other| self.threads[other].state.holds_gil),
            (Doing::Halted | Doing::Running, _) => None,
            (_, Kind::Mutex | Kind::PythonLock | Kind::Thread) => {
                self.with_tid(thread.process, thread.awaited()?.tid)
            }
            _ => None,
        }
    }

    /// Its topmost ancestor in the dump.
    pub fn root_of(&self, process: ProcessId) -> ProcessId {
        let lineage = std::iter::successors(Some(process), |&one| self.processes[one].parent);
        lineage.take(MOST_ANCESTORS).last().unwrap_or(process)
    }

    pub fn descends_from(&self, process: ProcessId, ancestor: ProcessId) -> bool {
        let lineage = std::iter::successors(Some(process), |&one| self.processes[one].parent);
        lineage.take(MOST_ANCESTORS).any(|one| one == ancestor)
    }

    /// Its rank, unless it is only a helper that has inherited that.
    pub fn own_rank(&self, process: ProcessId) -> Option<u32> {
        let process = &self.processes[process];
        let inherited = process
            .parent
            .and_then(|parent| self.processes[parent].record.rank);
        // A loader's worker can outlive its rank.
        let reading = &self.threads[process.main].reading;
        let is_orphan = reading.is_worker && reading.is_idle() && reading.site.phase == Phase::Data;
        process
            .record
            .rank
            .filter(|&rank| Some(rank) != inherited && !is_orphan)
    }
}

fn doing(process: &ProcessState, thread: &ThreadState, reading: &Reading) -> Doing {
    // A tracer such as strace stops a thread only for moments.
    let is_traced_on = process.halt() == Halt::Debugger && thread.asleep_ns < LONG_NS / 4;
    match thread.state() {
        _ if process.halt() != Halt::None && !is_traced_on => Doing::Halted,
        State::Sleeping if thread.gil_wait_ns > 0 => Doing::Gil,
        _ if reading.collective.is_some()
            && (reading.has_python || reading.site.line.is_some()) =>
        {
            Doing::Collective
        }
        _ if reading.synchronizes_with_gpu => Doing::Gpu,
        State::Running | State::Stopped => Doing::Running,
        State::Sleeping | State::Uninterruptible => Doing::Asleep,
    }
}

impl Thread<'_> {
    pub fn awaited(&self) -> Option<&Awaited> {
        self.state.awaited.as_ref()
    }

    /// The kind of its wait, as far as its stack bears that out.
    pub fn kind(&self) -> Kind {
        match self.awaited().map_or(Kind::Unknown, Awaited::kind) {
            Kind::Mutex if !self.reading.locks_mutex => Kind::Futex,
            kind => kind,
        }
    }

    pub fn timeout_ns(&self) -> Option<u64> {
        self.awaited()?.timeout_ns
    }

    pub fn is_uninterruptible(&self) -> bool {
        self.state.state() == State::Uninterruptible
    }

    /// The least time for which it has been doing what it does. 0 for one that computes.
    pub fn waited_ns(&self) -> u64 {
        let is_one_sleep =
            self.awaited().is_some() && self.timeout_ns().is_none_or(|ns| ns > LONG_NS);
        match self.doing {
            Doing::Running => 0,
            Doing::Gil => self.state.gil_wait_ns,
            Doing::Collective | Doing::Gpu if !is_one_sleep => self.state.steady_ns,
            _ => self.state.asleep_ns,
        }
    }

    pub fn has_waited_long(&self) -> bool {
        self.waited_ns() >= LONG_NS
    }

    /// It is in a loop that does nothing but sleep.
    pub fn sleeps_for_ever(&self) -> bool {
        let python_loop = self.state.python_loop.filter(|_| self.kind() == Kind::Time);
        python_loop.is_some_and(|one| !one.has_exit && one.calls == 1)
    }
}
