//! Keeps the engine, and the threads that work beside it, ahead of the job.

use std::sync::{Arc, Mutex};

use nix::sched::{sched_getaffinity, sched_getcpu, sched_setaffinity};
use nix::unistd::{Pid, gettid};

use crate::lock;

/// Among a job's thousand runnable threads, one of the usual priority would get too little of a CPU to
/// empty the rings. This takes the highest that is allowed, for that thread alone: the threads that it
/// starts keep the usual one.
pub(crate) fn raise(tid: Pid) {
    const HIGHEST: i32 = -20;
    let parameters = libc::sched_param { sched_priority: 0 };
    let (tid, policy) = (tid.as_raw(), libc::SCHED_OTHER | libc::SCHED_RESET_ON_FORK);
    // SAFETY: `parameters` outlives the call.
    unsafe { libc::sched_setscheduler(tid, policy, &parameters) };
    // SAFETY: the call takes no address.
    let is_allowed =
        |&niceness: &i32| unsafe { libc::setpriority(libc::PRIO_PROCESS, tid as _, niceness) == 0 };
    (HIGHEST..0).find(is_allowed);
}

/// Threads that must keep pace with the engine's own under a heavy load.
#[derive(Clone, Default)]
pub(crate) struct Crew(Arc<Mutex<Vec<Thread>>>);

struct Thread {
    tid: Pid,
    avoided_cpu: Option<usize>,
}

/// Takes its thread out of the crew, before another process can get that thread's id.
struct Member<'a>(&'a Crew);

impl Drop for Member<'_> {
    fn drop(&mut self) {
        let own = gettid();
        lock(&self.0.0).retain(|thread| thread.tid != own);
    }
}

impl Crew {
    /// The calling thread is in the crew for as long as `work` runs.
    pub fn include(&self, work: impl FnOnce()) {
        lock(&self.0).push(Thread {
            tid: gettid(),
            avoided_cpu: None,
        });
        let _member = Member(self);
        work();
    }

    /// Raises their priority, and keeps them off this thread's CPU. In a virtual machine, the scheduler
    /// often wakes a thread on its waker's CPU and leaves it there, although another is idle.
    pub fn call(&self) {
        let keep_off = |own| {
            for Thread { tid, avoided_cpu } in &mut *lock(&self.0) {
                if avoided_cpu.is_none() {
                    raise(*tid);
                }
                if avoided_cpu.replace(own) != Some(own) {
                    let mut others = sched_getaffinity(Pid::from_raw(0))?;
                    others.unset(own)?;
                    sched_setaffinity(*tid, &others)?;
                }
            }
            Ok(())
        };
        if let Err(error) = sched_getcpu().and_then(keep_off) {
            tracing::debug!(%error, "cannot keep threads off the engine's CPU");
        }
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Barrier;

    use nix::sched::CpuSet;

    use super::*;

    #[test]
    fn a_thread_may_use_every_cpu_but_one_and_is_forgotten_when_it_ends() {
        let count = || {
            let allowed = sched_getaffinity(Pid::from_raw(0)).unwrap();
            let is_allowed = |&cpu: &usize| allowed.is_set(cpu).unwrap();
            (0..CpuSet::count()).filter(is_allowed).count()
        };
        let (crew, turn, mut counted) = (Crew::default(), Barrier::new(2), 0);
        std::thread::scope(|scope| {
            scope.spawn(|| {
                crew.include(|| {
                    turn.wait();
                    turn.wait();
                    counted = count();
                })
            });
            turn.wait();
            crew.call();
            turn.wait();
        });
        assert_eq!(counted, (count() - 1).max(1));
        assert!(lock(&crew.0).is_empty());
    }
}
