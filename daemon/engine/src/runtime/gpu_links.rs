//! One link to each process's injection library, shared by the sessions that record it.

use std::collections::{HashMap, HashSet, VecDeque};

use super::inbox::{Mailbox, Message};
use crate::members::Members;
use crate::processes::{Process, ProcessKey};
use crate::session::Session;
use crate::sources::Source;
use crate::sources::gpu::{self, GpuOptions, Link, LinkEvent, MarkerHit, MarkerKind};

/// Stacks come within milliseconds, so few changes of the address space can lie in between.
const MOST_SNAPSHOTS: usize = 32;

struct SharedLink {
    pid: u32,
    /// None once it has closed, so that a library that misbehaved is not tried again.
    link: Option<Link>,
    /// When its process went. The link stays until the records up to then are in.
    retired_ns: Option<u64>,
    /// The job waits in `cudaProfilerStart`, and the sessions have been told.
    awaits_collectors: bool,
    /// For sessions that join later.
    problem: Option<LinkEvent>,
    /// The process as it was until each time at which it lost code.
    snapshots: VecDeque<(u64, Process)>,
}

pub(super) struct GpuLinks {
    by_process: HashMap<ProcessKey, SharedLink>,
    /// Each process is tried once, while there are sessions.
    attached: HashSet<ProcessKey>,
    /// Markers that are later than the kernel's events so far.
    early_markers: Vec<(ProcessKey, MarkerHit)>,
    mailbox: Mailbox,
}

fn options(key: ProcessKey, sessions: &[Session]) -> GpuOptions {
    let mut options = GpuOptions::default();
    sessions
        .iter()
        .for_each(|session| session.add_gpu_options(key, &mut options));
    options
}

impl GpuLinks {
    pub fn new(mailbox: Mailbox) -> Self {
        Self {
            by_process: HashMap::new(),
            attached: HashSet::new(),
            early_markers: Vec::new(),
            mailbox,
        }
    }

    pub fn open(
        &mut self,
        source: &mut dyn Source,
        process: &Process,
        sessions: &mut [Session],
        now_ns: u64,
    ) {
        let (key, pid) = (process.key, process.info.pid);
        let shared = self.by_process.entry(key).or_insert_with(|| {
            let mailbox = self.mailbox.clone();
            let sink = move |event| mailbox.send(Message::Gpu(key, event));
            SharedLink {
                pid,
                link: Some(source.open_gpu_link(pid, options(key, sessions), Box::new(sink))),
                retired_ns: None,
                awaits_collectors: false,
                problem: None,
                snapshots: VecDeque::new(),
            }
        });
        if let Some(problem) = &shared.problem {
            sessions
                .iter_mut()
                .for_each(|session| session.gpu_event(key, problem, now_ns));
        }
    }

    /// No session that traces the GPU has this process any more.
    pub fn close(&mut self, key: ProcessKey) {
        self.attached.remove(&key);
        self.by_process.remove(&key);
    }

    /// Loads the library into a process that has CUDA without it, if a session asks for that.
    pub fn attach(&mut self, process: &Process, sessions: &mut [Session]) {
        let (key, pid) = (process.key, process.info.pid);
        let mut askers = sessions
            .iter_mut()
            .filter(|session| session.wants_attach(key))
            .peekable();
        if askers.peek().is_none() || !self.attached.insert(key) {
            return;
        }
        let mailbox = self.mailbox.clone();
        let attach = move || mailbox.send(Message::Gpu(key, gpu::attach(pid)));
        if let Err(error) = std::thread::Builder::new()
            .name("attach".into())
            .spawn(attach)
        {
            askers.for_each(|session| {
                session.output.note("gpu_attach_failed", || {
                    format!("cannot attach to process {pid}: {error}")
                })
            });
        }
    }

    /// Call this before a process loses code, in which stacks that are still to come may lie.
    pub fn remember(&mut self, process: &Process, until_ns: u64) {
        if let Some(shared) = self
            .by_process
            .get_mut(&process.key)
            .filter(|_| process.image.is_injected)
        {
            if shared.snapshots.len() == MOST_SNAPSHOTS {
                shared.snapshots.pop_front();
            }
            let copy = process.snapshot(shared.pid, until_ns);
            shared.snapshots.push_back((until_ns, copy));
        }
    }

    /// The markers up to `now_ns`, in order.
    pub fn take_markers(
        &mut self,
        sessions: &mut [Session],
        now_ns: u64,
    ) -> Vec<(ProcessKey, MarkerHit)> {
        for (&key, shared) in &mut self.by_process {
            let (hits, lost) = shared
                .link
                .as_mut()
                .map(Link::take_markers)
                .unwrap_or_default();
            self.early_markers
                .extend(hits.into_iter().map(|hit| (key, hit)));
            sessions
                .iter_mut()
                .for_each(|session| session.lost_gpu_markers(key, lost));
        }
        self.early_markers.sort_by_key(|(_, hit)| hit.time_ns);
        let due = self
            .early_markers
            .partition_point(|(_, hit)| hit.time_ns <= now_ns);
        for (key, hit) in &self.early_markers[..due] {
            if let Some(shared) = self.by_process.get_mut(key) {
                shared.awaits_collectors |= hit.kind == MarkerKind::ProfilerRequest;
            }
        }
        self.early_markers.drain(..due).collect()
    }

    /// Asks for the rest of the records of a window that has ended.
    pub fn settle_for(&self, session: &mut Session) {
        let Some(through_ns) = session.take_gpu_request() else {
            return;
        };
        for (&key, shared) in &self.by_process {
            if let Some(link) = shared
                .link
                .as_ref()
                .filter(|_| session.members.records(key))
            {
                link.settle(through_ns);
                session.await_gpu(key, through_ns);
            }
        }
    }

    pub fn update_tracing(&mut self, sessions: &mut [Session]) {
        for (&key, shared) in &mut self.by_process {
            if let Some(link) = &mut shared.link {
                link.set_options(options(key, sessions));
            }
        }
        // So that another profiler can start as soon as `profctl` has returned.
        let release = |members: &Members| {
            let links = self
                .by_process
                .iter()
                .filter_map(|(&key, shared)| Some((key, shared.link.as_ref()?)));
            let own = links.filter(|&(key, _)| members.records(key));
            own.inspect(|(_, link)| link.release())
                .map(|(key, _)| key)
                .collect()
        };
        sessions
            .iter_mut()
            .for_each(|session| session.release_gpu(release));
    }

    /// Lets the jobs go on that wait in `cudaProfilerStart`. Call this once the collectors run.
    pub fn let_proceed(&mut self) {
        for shared in self.by_process.values_mut() {
            if std::mem::take(&mut shared.awaits_collectors) {
                shared.link.iter().for_each(Link::proceed);
            }
        }
    }

    /// The process has gone. Call this before it leaves its sessions.
    pub fn retire(&mut self, key: ProcessKey, sessions: &mut [Session], time_ns: u64) {
        self.attached.remove(&key);
        let Some(shared) = self.by_process.get_mut(&key) else {
            return;
        };
        let mut recording = sessions
            .iter_mut()
            .filter(|session| session.members.records(key))
            .peekable();
        let Some(link) = shared.link.as_ref().filter(|_| recording.peek().is_some()) else {
            self.by_process.remove(&key);
            return;
        };
        shared.retired_ns = Some(time_ns);
        link.settle(time_ns);
        recording.for_each(|session| session.await_gpu(key, time_ns));
    }

    /// `process` finds a running process by its pid.
    pub fn deliver<'a>(
        &mut self,
        key: ProcessKey,
        event: LinkEvent,
        process: impl FnOnce(u32) -> Option<&'a Process>,
        sessions: &mut [Session],
        now_ns: u64,
    ) {
        sessions
            .iter_mut()
            .for_each(|session| session.gpu_event(key, &event, now_ns));
        let Some(shared) = self.by_process.get_mut(&key) else {
            return;
        };
        let settled_ns = match event {
            LinkEvent::Settled { through_ns } => through_ns,
            LinkEvent::Closed => {
                shared.link = None;
                u64::MAX
            }
            // These are about one moment, and nothing to a session that joins later.
            LinkEvent::Problem {
                kind: "gpu_interrupted" | "gpu_graph_unconfirmed" | "gpu_unsettled",
                ..
            } => return,
            _ if event.is_loss_of_cupti() => return,
            LinkEvent::Problem { .. } => return shared.problem = Some(event),
            LinkEvent::Stacks(stacks) => {
                let present = process(shared.pid).filter(|process| process.key == key);
                let process_at = |time_ns| {
                    let past = (shared.snapshots.iter()).find(|(until_ns, _)| time_ns < *until_ns);
                    past.map(|(_, process)| process).or(present)
                };
                stacks.iter().for_each(|stack| stack.resolve(process_at));
                return;
            }
            _ => return,
        };
        if shared
            .retired_ns
            .is_some_and(|retired_ns| retired_ns <= settled_ns)
        {
            self.by_process.remove(&key);
        }
    }
}
