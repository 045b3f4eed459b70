//! The processes in a session. Each enters the capture, with its threads, when something of theirs does.

use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;

use nix::sched::{CpuSet, sched_getaffinity};
use nix::unistd::Pid;
use profd_capture::proto::{self, record::Kind};
use profd_ebpf::{Identity, Waker};
use rustc_hash::{FxHashMap, FxHashSet};

use crate::output::Output;
use crate::processes::{Process, ProcessInfo, ProcessKey, Procfs, pods, procfs};
use crate::steps::Lineage;

const MOST_ANCESTORS: usize = 64;
const AFFINITY_PERIOD_NS: u64 = 250_000_000;

#[derive(Default)]
pub(crate) struct Members {
    pub by_key: FxHashMap<ProcessKey, Member>,
    /// Whether any process has been recorded. `--ranks` can rule all of them out.
    pub has_recorded_any: bool,
}

impl Members {
    pub fn has(&self, key: ProcessKey) -> bool {
        self.by_key.contains_key(&key)
    }

    pub fn records(&self, key: ProcessKey) -> bool {
        self.by_key
            .get(&key)
            .is_some_and(|member| member.is_recorded)
    }

    /// None unless it is a member that is recorded.
    pub fn recorded(&mut self, key: ProcessKey) -> Option<&mut Member> {
        self.by_key
            .get_mut(&key)
            .filter(|member| member.is_recorded)
    }

    pub fn keys(&self) -> Vec<ProcessKey> {
        self.by_key.keys().copied().collect()
    }

    pub fn pids(&self) -> impl Iterator<Item = u32> {
        self.by_key.values().map(Member::pid)
    }
}

struct Thread {
    id: u32,
    /// The name that the capture has for it. None if it must be declared again.
    name: Option<String>,
}

pub(crate) struct Member {
    pub lineage: Lineage,
    /// The user named it, so the session lasts as long as it does.
    pub is_root: bool,
    /// False for a launched process before its exec, and for a rank that was not asked for.
    pub is_recorded: bool,
    /// The ids of the modules that it has mapped.
    pub modules: FxHashSet<u64>,
    /// The modules in which its calls are probed too.
    pub traced_modules: FxHashSet<u64>,
    pub procfs: Procfs,
    record: proto::Process,
    is_declared: bool,
    next_affinity_ns: u64,
    threads: FxHashMap<u32, Thread>,
    /// CUDA names threads by the ids that the process sees, and reports them after they end.
    by_inner_tid: FxHashMap<u32, u32>,
}

impl Member {
    pub fn new(
        id: u32,
        procfs: Procfs,
        info: &ProcessInfo,
        ancestors: &[u32],
        started_ns: u64,
    ) -> Self {
        let lineage = [id].into_iter().chain(ancestors.iter().copied());
        Self {
            lineage: Lineage {
                ids: lineage.take(MOST_ANCESTORS).collect(),
                program: id,
                rank: info.rank,
                started_ns,
            },
            is_root: false,
            is_recorded: true,
            modules: FxHashSet::default(),
            traced_modules: FxHashSet::default(),
            record: proto::Process {
                id,
                pid: info.pid,
                namespace_pid: info.inner_pid,
                parent_pid: info.parent,
                name: info.name.clone(),
                command: info.command.clone(),
                rank: info.rank,
                world_size: info.world_size,
                python_version: String::new(),
                cgroup: info.cgroup.clone(),
                container: procfs::container(&info.cgroup),
                owner: info.owner,
                slurm_job_ids: info.slurm_job_ids.to_vec(),
                ..proto::Process::default()
            },
            procfs,
            is_declared: false,
            next_affinity_ns: 0,
            threads: FxHashMap::default(),
            by_inner_tid: FxHashMap::default(),
        }
    }

    /// A process outside the session, of which only a waking thread is known.
    pub fn waker(id: u32, procfs: Procfs, waker: &Waker) -> Self {
        let info = ProcessInfo {
            pid: waker.pid,
            name: waker.name.clone(),
            ..ProcessInfo::default()
        };
        let mut member = Self::new(id, procfs, &info, &[], 0);
        member.record.only_woke = true;
        member
    }

    /// Takes the place in the schedule of the program that the process ran before its exec.
    pub fn continue_from(&mut self, old: &Self) {
        self.lineage.ids.clone_from(&old.lineage.ids);
        self.lineage.started_ns = old.lineage.started_ns;
    }

    pub fn id(&self) -> u32 {
        self.record.id
    }

    pub fn pid(&self) -> u32 {
        self.record.pid
    }

    /// Such as `python (pid 42)`.
    pub fn title(&self) -> String {
        format!("{} (pid {})", self.record.name, self.record.pid)
    }

    /// Takes note of what has been learned of the process since it joined.
    pub fn update(&mut self, process: &Process, output: &mut Output) {
        let version = process.python().map(|(python, _)| python.version());
        let version = version.unwrap_or_default();
        let (record, info) = (&mut self.record, &process.info);
        if version != record.python_version
            || info.name != record.name
            || (info.rank, info.world_size) != (record.rank, record.world_size)
        {
            record.python_version = version;
            record.name.clone_from(&info.name);
            (record.rank, record.world_size) = (info.rank, info.world_size);
            self.lineage.rank = info.rank;
            if self.is_declared {
                output.record(Kind::Process(Box::new(record.clone())));
            }
        }
    }

    /// A Python program can take its rank at any time before its first step.
    pub fn may_change_rank(&self) -> bool {
        !self.record.python_version.is_empty()
    }

    /// A job may pin itself at any time, and no event tells.
    pub fn watch_affinity(&mut self, time_ns: u64, output: &mut Output) {
        if time_ns < self.next_affinity_ns {
            return;
        }
        self.next_affinity_ns = time_ns + AFFINITY_PERIOD_NS;
        let Ok(set) = sched_getaffinity(Pid::from_raw(self.pid() as i32)) else {
            return;
        };
        let allowed = (0..CpuSet::count()).filter(|&cpu| set.is_set(cpu) == Ok(true));
        let allowed = allowed.count() as u32;
        if std::mem::replace(&mut self.record.allowed_cpus, allowed) != allowed && self.is_declared
        {
            output.record(Kind::Process(Box::new(self.record.clone())));
        }
    }

    pub fn declare(&mut self, output: &mut Output) {
        if !std::mem::replace(&mut self.is_declared, true) {
            self.name_pod();
            self.record.born_realtime_ns = self.procfs.born_realtime_ns(self.pid()).unwrap_or(0);
            output.record(Kind::Process(Box::new(self.record.clone())));
        }
    }

    /// A process that the capture does not have needs no end in it.
    pub fn write_exit(&self, output: &mut Output, status: ExitStatus, time_ns: u64) {
        if self.is_declared {
            output.record(Kind::Exit(proto::Exit {
                process: self.id(),
                time_ns,
                signal: status.signal().unwrap_or(0) as u32,
                exit_code: status.code().unwrap_or(0) as u32,
            }));
        }
    }

    /// Has the process and its threads declared again when they are next needed, as in a new segment.
    pub fn undeclare(&mut self) {
        self.is_declared = false;
        self.threads
            .values_mut()
            .for_each(|thread| thread.name = None);
    }

    /// This is left until the process is declared, as the kubelet names a container's log only once
    /// it runs.
    fn name_pod(&mut self) {
        let record = &mut self.record;
        if record.container_name.is_empty()
            && let Some(uid) = pods::uid_in(&record.cgroup)
        {
            if let Some(pod) = pods::with_uid(&uid) {
                (record.pod, record.pod_namespace) = (pod.name, pod.namespace);
                record.container_name = pods::container_name(&record.container).unwrap_or_default();
            }
            record.pod_uid = uid;
        }
    }

    /// The id in the capture of a thread, which this declares if it is new or has a new name.
    pub fn thread(&mut self, output: &mut Output, tid: u32, identity: &Identity) -> u32 {
        let id = self.named_thread(output, tid, &identity.name);
        self.by_inner_tid.insert(identity.inner_tid, id);
        id
    }

    pub fn named_thread(&mut self, output: &mut Output, tid: u32, name: &str) -> u32 {
        let is_news = self
            .threads
            .get(&tid)
            .is_none_or(|thread| thread.name.as_deref() != Some(name));

        self.declare(output);
        let thread = self.threads.entry(tid).or_insert_with(|| Thread {
            id: output.new_id(),
            name: None,
        });
        if is_news {
            thread.name = Some(name.to_owned());
            output.record(Kind::Thread(proto::Thread {
                id: thread.id,
                process: self.record.id,
                tid,
                name: name.to_owned(),
            }));
        }
        thread.id
    }

    /// The id in the capture of the thread that the process calls `inner_tid`.
    pub fn inner_thread(&mut self, output: &mut Output, inner_tid: u32) -> u32 {
        if let Some(id) = self.by_inner_tid.get(&inner_tid) {
            return *id;
        }
        let is_it = |tid: &u32| {
            self.procfs
                .status(*tid)
                .is_some_and(|s| s.inner_id() == inner_tid)
        };
        let found = self.procfs.tids(self.pid()).find(is_it);
        let (tid, name) = match found {
            Some(tid) => (tid, self.procfs.name(tid)),
            None => (inner_tid, self.record.name.clone()),
        };
        let id = self.named_thread(output, tid, &name);
        self.by_inner_tid.insert(inner_tid, id);
        id
    }

    /// In a process that uses a GPU, the thread keeps its id. Its last calls into CUDA come later, and
    /// a sample of its exit may come before them.
    pub fn thread_ended(&mut self, tid: u32, uses_gpu: bool) {
        if !uses_gpu && let Some(thread) = self.threads.remove(&tid) {
            self.by_inner_tid.retain(|_, id| *id != thread.id);
        }
    }
}
