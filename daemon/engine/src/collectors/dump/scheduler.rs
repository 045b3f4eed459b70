//! What the kernel says of a thread's state: whether it is stopped or dead, and when it last ran.

use std::path::Path;
use std::time::{Duration, Instant};

use nix::sched::{CpuSet, sched_getaffinity, sched_setaffinity};
use nix::unistd::Pid;
use profd_capture::proto::Zombie;
use profd_capture::proto::process_state::Halt;
use rustc_hash::FxHashMap;

use crate::processes::Procfs;
use crate::processes::procfs::read_text;

/// The flag of a task that has been forked, and has not run a program since.
const PF_FORKNOEXEC: u64 = 0x40;
/// How long may be spent on visits to CPUs, each of which may have to wait for its turn there.
const PATIENCE: Duration = Duration::from_millis(100);

/// The fields of a `stat` file that a dump needs.
pub(super) struct Stat {
    pub name: String,
    /// Its letter in `ps`.
    pub state: char,
    pub is_forked: bool,
    pub cpu: usize,
    threads: u64,
    /// As `waitpid` would give it.
    exit_status: i32,
}

impl Stat {
    pub fn read(task: &Path) -> Option<Self> {
        let text = read_text(task, "stat", 4096);
        let (name, rest) = text.split_once('(')?.1.rsplit_once(')')?;
        let fields = Vec::from_iter(rest.split_whitespace());
        // proc(5) numbers the fields from 1, and the state is its third.
        let number = |field: usize| fields.get(field - 3)?.parse::<u64>().ok();
        Some(Self {
            name: profd_frameworks::command_line::name_without_values(name).into(),
            state: fields.first()?.chars().next()?,
            is_forked: number(9)? & PF_FORKNOEXEC != 0,
            threads: number(20)?,
            cpu: number(39)? as usize,
            exit_status: number(52).unwrap_or(0) as i32,
        })
    }

    pub fn has_ended(&self) -> bool {
        matches!(self.state, 'Z' | 'X')
    }

    /// None while any thread of the process lives.
    pub fn zombie(&self, pid: u32) -> Option<Zombie> {
        let status = self.exit_status;
        (self.has_ended() && self.threads <= 1).then(|| Zombie {
            pid,
            signal: libc::WTERMSIG(status) as u32,
            exit_code: libc::WEXITSTATUS(status) as u32,
        })
    }
}

/// What keeps a process from running.
pub(crate) fn halt(procfs: Procfs, pid: u32) -> Halt {
    let tid = procfs.live_thread(pid).map_or(pid, |(tid, _)| tid);
    let task = procfs.task(pid, tid);
    match Stat::read(&task).map(|stat| stat.state) {
        Some('T') => Halt::Signal,
        Some('t') => Halt::Debugger,
        Some('S' | 'D') if is_frozen(&task) => Halt::Freezer,
        _ => Halt::None,
    }
}

/// A frozen thread has the state of one that sleeps, so only its cgroups can tell.
fn is_frozen(task: &Path) -> bool {
    let says = |mount: &str, cgroup: &str, file: &str, line: &str| {
        let folder = format!("/sys/fs/cgroup/{mount}{cgroup}");
        (read_text(folder.as_ref(), file, 4096).lines()).any(|one| one == line)
    };
    let cgroups = read_text(task, "cgroup", 64 << 10);
    let mut hierarchies =
        (cgroups.lines()).filter_map(|line| line.split_once(':')?.1.split_once(':'));
    hierarchies.any(|(controllers, cgroup)| match controllers {
        _ if cgroup.starts_with("/..") => false,
        "" => {
            (["", "unified"].iter()).any(|mount| says(mount, cgroup, "cgroup.events", "frozen 1"))
        }
        "freezer" => ["FROZEN", "FREEZING"]
            .iter()
            .any(|state| says(controllers, cgroup, "freezer.state", state)),
        _ => false,
    })
}

/// The scheduler notes when each thread last ran, by a clock that each CPU keeps for itself and that
/// stands still for interrupts and stolen time. Only a thread that runs there can read it.
pub(super) struct CpuClocks {
    /// By CPU: its clock when this thread was there.
    now_ns: FxHashMap<usize, Option<u64>>,
    spent: Duration,
}

impl CpuClocks {
    pub fn new() -> Self {
        Self {
            now_ns: FxHashMap::default(),
            spent: Duration::ZERO,
        }
    }

    /// The least time since a sleeping thread left `cpu`.
    pub fn asleep_ns(&mut self, task: &Path, cpu: usize) -> Option<u64> {
        let last_ran_ns = last_ran_ns(task)?;
        let now_ns = self.now_ns.entry(cpu).or_insert_with(|| {
            let started = Instant::now();
            let now_ns = (self.spent < PATIENCE).then(|| visit(cpu));
            self.spent += started.elapsed();
            now_ns.flatten()
        });
        (*now_ns)?.checked_sub(last_ran_ns)
    }
}

fn visit(cpu: usize) -> Option<u64> {
    let this_thread = Pid::from_raw(0);
    let (allowed, mut only) = (sched_getaffinity(this_thread).ok()?, CpuSet::new());
    // A CPU that profd is kept off may be reserved for the job.
    if !allowed.is_set(cpu).ok()? {
        return None;
    }
    only.set(cpu).ok()?;
    sched_setaffinity(this_thread, &only).ok()?;
    let now_ns = last_ran_ns("/proc/thread-self".as_ref());
    _ = sched_setaffinity(this_thread, &allowed);
    now_ns
}

/// None on a kernel that is built without this file.
fn last_ran_ns(task: &Path) -> Option<u64> {
    let text = read_text(task, "sched", 1024);
    // The thread's name comes first, and could pass for this line.
    let line = text
        .lines()
        .rfind(|line| line.starts_with("se.exec_start"))?;
    // It is in milliseconds, with six decimals.
    let ns = line.rsplit(' ').next()?.replace('.', "").parse().ok();
    ns.filter(|&ns| ns > 0)
}
