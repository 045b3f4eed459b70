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
    let policy = libc::SCHED_OTHER | libc::SCHED_RESET_ON_FORK;
    // SAFETY: `parameters` outlives the call.
    unsafe { libc::sched_setscheduler(tid.as_raw(), policy, &parameters) };
    (HIGHEST..0).find(|&niceness| set_niceness(tid, niceness));
}

fn set_niceness(tid: Pid, niceness: i32) -> bool {
    // SAFETY: the call takes no address.
    unsafe { libc::setpriority(libc::PRIO_PROCESS, tid.as_raw() as _, niceness) == 0 }
}

fn own_niceness() -> i32 {
    // SAFETY: the call takes no address.
    unsafe { libc::getpriority(libc::PRIO_PROCESS, 0) }
}

/// Threads that must keep pace with the engine's own under a heavy load.
#[derive(Clone, Default)]
pub(crate) struct Crew(Arc<Mutex<Vec<Thread>>>);

struct Thread {
    tid: Pid,
    usual_niceness: i32,
    /// `None` until the thread is called, and after it is dismissed.
    avoided_cpu: Option<usize>,
}

/// Lets a thread run on each of the calling thread's CPUs, except `avoided`.
fn keep_off(tid: Pid, avoided: Option<usize>) {
    let set = || {
        let mut cpus = sched_getaffinity(Pid::from_raw(0))?;
        avoided.map_or(Ok(()), |cpu| cpus.unset(cpu))?;
        sched_setaffinity(tid, &cpus)
    };
    if let Err(error) = set() {
        tracing::debug!(%error, "cannot choose a thread's CPUs");
    }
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
            usual_niceness: own_niceness(),
            avoided_cpu: None,
        });
        let _member = Member(self);
        work();
    }

    /// Raises their priority, and keeps them off this thread's CPU. In a virtual machine, the scheduler
    /// often wakes a thread on its waker's CPU and leaves it there, although another is idle.
    pub fn call(&self) {
        let own = sched_getcpu().unwrap_or_default();
        for thread in &mut *lock(&self.0) {
            if thread.avoided_cpu.is_none() {
                raise(thread.tid);
            }
            if thread.avoided_cpu.replace(own) != Some(own) {
                keep_off(thread.tid, Some(own));
            }
        }
    }

    /// Undoes [`Self::call`], so that the threads' other work does not displace the job's.
    pub fn dismiss(&self) {
        for thread in &mut *lock(&self.0) {
            if thread.avoided_cpu.take().is_some() {
                set_niceness(thread.tid, thread.usual_niceness);
                keep_off(thread.tid, None);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Barrier;

    use nix::sched::CpuSet;

    use super::*;

    /// The number of CPUs that this thread may use, and its niceness.
    fn standing() -> (usize, i32) {
        let allowed = sched_getaffinity(Pid::from_raw(0)).unwrap();
        let is_allowed = |&cpu: &usize| allowed.is_set(cpu).unwrap();
        let cpus = (0..CpuSet::count()).filter(is_allowed).count();
        (cpus, own_niceness())
    }

    #[test]
    fn a_thread_is_ahead_only_while_it_is_called_and_is_forgotten_when_it_ends() {
        let raised = std::thread::spawn(|| {
            raise(gettid());
            own_niceness()
        });
        let (crew, turn, mut seen) = (Crew::default(), Barrier::new(2), Vec::new());
        std::thread::scope(|scope| {
            scope.spawn(|| {
                crew.include(|| {
                    for _ in 0..2 {
                        turn.wait();
                        turn.wait();
                        seen.push(standing());
                    }
                })
            });
            for change in [Crew::call, Crew::dismiss] {
                turn.wait();
                change(&crew);
                turn.wait();
            }
        });
        let called = ((standing().0 - 1).max(1), raised.join().unwrap());
        assert_eq!(seen, [called, standing()]);
        assert!(lock(&crew.0).is_empty());
    }
}
