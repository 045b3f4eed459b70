//! Records each job that starts with `PROFD_AUTOSTART`, under its owner's rights.
//!
//! A session takes a while to set up, so the job is held meanwhile, as a debugger would hold it.
//! Unlike a stop signal, its parent cannot see that, and it ends with the thread that holds it.

mod jobs;
mod request;

use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use nix::sys::signal::{SigEvent, SigevNotify, Signal};
use nix::sys::timer::{Expiration, Timer, TimerSetTimeFlags};
use nix::time::ClockId;
use profd_api::proto::Target;
use profd_ebpf::{Exec, Execs, MOST_HELD_NS, monotonic_ns};
use profd_engine::metrics::LOST;
use profd_engine::processes::PROC;
use profd_engine::{Caller, Peer, Tenant, lock};
use profd_inject_abi::AUTOSTART_VARIABLE;
pub(crate) use request::{is_on, request};
use tokio::runtime::Handle;
use tokio_stream::StreamExt;
use tonic::{Code, Status};

use self::jobs::Jobs;
use crate::service::{Autostarted, Service};

const LONGEST_HOLD: Duration = Duration::from_nanos(MOST_HELD_NS);
/// A program that is held within this time has done little but load.
const PROMPTLY: Duration = Duration::from_millis(5);
const EXITED: &str = "it has exited";
const MOST_THREADS: usize = 512;
/// A shell that exports the variable passes it to these too.
const OWN_PROGRAMS: [&str; 2] = ["profctl", "profd"];

struct Starter {
    service: Arc<Service>,
    runtime: Handle,
    socket: PathBuf,
    jobs: Mutex<Jobs>,
}

pub(crate) fn watch(service: &Arc<Service>, socket: &Path) -> anyhow::Result<()> {
    let mut execs = Execs::load()?;
    let starter = Arc::new(Starter {
        service: Arc::clone(service),
        runtime: Handle::current(),
        socket: std::path::absolute(socket)?,
        jobs: Mutex::default(),
    });
    let watch = move || {
        // The job is in the dynamic loader for well under a millisecond. Threads inherit this.
        set_policy(libc::SCHED_FIFO, 1);
        let mut missed = 0;
        loop {
            let (exec, own) = (execs.wait(), Arc::clone(&starter));
            let has_room = Arc::strong_count(&starter) <= MOST_THREADS;
            let thread = std::thread::Builder::new();
            let is_handled = has_room
                && thread
                    .spawn(move || {
                        own.consider(exec).unwrap_or_else(|why| {
                            tracing::debug!(pid = exec.pid, why, "did not autostart a process")
                        })
                    })
                    .is_ok();
            let before = std::mem::replace(&mut missed, execs.missed());
            let lost = missed - before + u64::from(!is_handled);
            if lost > 0 {
                LOST.with("kind", "autostarts").add(lost);
                tracing::warn!(
                    lost,
                    "programs with {AUTOSTART_VARIABLE} started too fast to be followed"
                );
            }
        }
    };
    std::thread::Builder::new()
        .name("autostart".into())
        .spawn(watch)?;
    Ok(())
}

/// Without CAP_SYS_NICE nothing changes.
fn set_policy(policy: i32, sched_priority: i32) {
    // SAFETY: the parameters outlive the call, which affects only this thread.
    unsafe { libc::sched_setscheduler(0, policy, &libc::sched_param { sched_priority }) };
}

/// Stops the process until this thread ends. A signal that comes meanwhile is delivered then.
///
/// A stopped daemon could not let go, so the timer continues it when the hold is due to end.
fn hold(pid: u32) -> nix::Result<Timer> {
    let resume = SigEvent::new(SigevNotify::SigevSignal {
        signal: Signal::SIGCONT,
        si_value: 0,
    });
    let mut timer = Timer::new(ClockId::CLOCK_MONOTONIC, resume)?;
    let expiration = Expiration::OneShot(LONGEST_HOLD.into());
    timer.set(expiration, TimerSetTimeFlags::empty())?;
    for request in [libc::PTRACE_SEIZE, libc::PTRACE_INTERRUPT] {
        // SAFETY: these requests take no address.
        nix::errno::Errno::result(unsafe { libc::ptrace(request, pid, 0_usize, 0_usize) })?;
    }
    Ok(timer)
}

impl Starter {
    /// Records the process if it begins a job. An error says why it does not.
    fn consider(self: &Arc<Self>, exec: Exec) -> Result<(), &'static str> {
        let Exec { pid, uid, gid, .. } = exec;
        let environment = PROC.environment(pid);
        let value = environment.get(AUTOSTART_VARIABLE);
        let value = (value.filter(|value| is_on(value))).ok_or("the variable is not on")?;
        let (status, name) = (PROC.status(pid).ok_or(EXITED)?, PROC.name(pid));
        if OWN_PROGRAMS.contains(&name.as_str()) {
            return Err("it is one of profd's own programs");
        }
        if (environment.get("PROFD_SOCKET")).is_some_and(|named| !self.is_meant(pid, named)) {
            return Err("it names another daemon's socket");
        }
        if jobs::parent_has(status.parent, value) {
            return Err("it has inherited the variable from its parent");
        }
        if uid == 0 && status.credentials.uids[0] != 0 {
            return Err("root ran it, but it has since become a user's, with that user's options");
        }
        let lineage: Vec<_> = PROC.lineage(pid).collect();
        if lineage.is_empty() {
            return Err(EXITED);
        }
        if !lock(&self.jobs).begin(&lineage, value) {
            return Err("its job has begun already");
        }

        let (since_ns, deadline) = (monotonic_ns(), tokio::time::Instant::now() + LONGEST_HOLD);
        let timer = hold(pid);
        let held_since_ns = timer.is_ok().then_some(since_ns);
        let ran = Duration::from_nanos(monotonic_ns().saturating_sub(exec.time_ns));
        let why_late = match &timer {
            Err(error) => Some(format!("it could not be held with ptrace ({error})")),
            Ok(_) => (ran > PROMPTLY).then(|| {
                format!(
                    "it ran for {} ms before the daemon noticed it",
                    ran.as_millis()
                )
            }),
        };
        set_policy(libc::SCHED_OTHER, 0);
        let peer = Peer::new(uid, gid, pid).ok_or(EXITED)?;
        let tenant = peer.tenant.clone();
        (self.service.throttle(&tenant)).map_err(|_| "its user has made too many requests")?;
        lock(&self.jobs).forget_ended();

        let group = &self.service.config().group;
        let caller = Caller::new(peer, group);
        let origin = format!("{AUTOSTART_VARIABLE} of {}", caller.origin);
        let caller = caller.through_daemon(origin);
        // It goes on in the runtime, since this thread must end by the deadline.
        let (starter, value) = (Arc::clone(self), value.to_owned());
        self.runtime.block_on(async {
            let task = tokio::spawn(async move {
                let started = starter
                    .start(caller, Autostarted { pid, held_since_ns }, &value, why_late)
                    .await;
                starter.conclude(started, tenant, Target { pid, name }, deadline);
            });
            let _ = tokio::time::timeout_at(deadline, task).await;
        });
        Ok(())
    }

    fn conclude(
        &self,
        started: Result<(), Status>,
        tenant: Tenant,
        target: Target,
        deadline: tokio::time::Instant,
    ) {
        let (uid, pid) = (tenant.uid, target.pid);
        match started {
            Ok(()) if tokio::time::Instant::now() < deadline => {}
            Err(status) if status.code() == Code::AlreadyExists => {}
            Err(status) => {
                let why = status.message();
                tracing::warn!(
                    uid,
                    pid,
                    why,
                    "a job with {AUTOSTART_VARIABLE} runs unrecorded"
                );
                self.service.list_failure(tenant, target, why);
            }
            Ok(()) => {
                let why = format!("its session took over {LONGEST_HOLD:?} to set up");
                self.service.tell_autostarted(pid, &started_late(&why));
            }
        }
    }

    /// Returns once the session's probes are in place.
    async fn start(
        &self,
        caller: Caller,
        job: Autostarted,
        value: &str,
        why_late: Option<String>,
    ) -> Result<(), Status> {
        let pid = job.pid;
        let request = request(value, pid).map_err(Status::invalid_argument)?;
        let mut responses = self.service.record(caller, request, Some(job)).await?;
        if let Some(why) = why_late {
            self.service.tell_autostarted(pid, &started_late(&why));
        }
        while responses.next().await.is_some() {}
        Ok(())
    }

    /// A job that names another daemon's socket is left to that one.
    fn is_meant(&self, pid: u32, named: &str) -> bool {
        let file = |path: &Path| path.metadata().map(|file| (file.dev(), file.ino())).ok();
        let in_its_view = match named.strip_prefix('/') {
            Some(rest) => PROC.directory(pid).join("root").join(rest),
            None => PROC.directory(pid).join("cwd").join(named),
        };
        named.is_empty()
            || Path::new(named) == self.socket
            || file(&in_its_view).is_some_and(|its| Some(its) == file(&self.socket))
    }
}

fn started_late(why: &str) -> String {
    format!("the job's first moments, and any steps in them, may be missing, as {why}")
}
