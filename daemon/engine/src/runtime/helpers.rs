//! The threads that unwind beside the engine's own.

use std::sync::{Arc, Mutex};

use nix::sched::{sched_getaffinity, sched_getcpu, sched_setaffinity};
use nix::unistd::{Pid, gettid};
use rayon_core::{Scope, ThreadPool, ThreadPoolBuilder};

use super::priority::raise_priority;
use crate::lock;

pub(super) struct Helpers {
    /// A new thread would have to wait its turn behind the job's before it could raise its priority.
    pool: ThreadPool,
    /// Those that have started.
    threads: Arc<Mutex<Vec<Thread>>>,
}

struct Thread {
    tid: Pid,
    avoided_cpu: Option<usize>,
}

impl Helpers {
    pub fn start(count: usize) -> Option<Self> {
        let threads = Arc::new(Mutex::new(Vec::new()));
        let started = Arc::clone(&threads);
        let pool = ThreadPoolBuilder::new()
            .num_threads(count)
            .thread_name(|_| "unwinder".into())
            .start_handler(move |_| {
                raise_priority();
                lock(&started).push(Thread {
                    tid: gettid(),
                    avoided_cpu: None,
                });
            });
        let pool = (count > 0).then(|| pool.build().ok())??;
        Some(Self { pool, threads })
    }

    /// Runs `work` on this thread, and returns when all that it has spawned is done too.
    pub fn scope<'a>(&self, work: impl FnOnce(&Scope<'a>)) {
        if let Err(error) = self.keep_off_this_cpu() {
            tracing::debug!(%error, "cannot keep the unwinders off the engine's CPU");
        }
        self.pool.in_place_scope(work);
    }

    /// In a virtual machine, the scheduler often wakes a thread on its waker's CPU and leaves it there,
    /// although another is idle.
    fn keep_off_this_cpu(&self) -> nix::Result<()> {
        let own = sched_getcpu()?;
        for Thread { tid, avoided_cpu } in &mut *lock(&self.threads) {
            if avoided_cpu.replace(own) != Some(own) {
                let mut others = sched_getaffinity(Pid::from_raw(0))?;
                others.unset(own)?;
                sched_setaffinity(*tid, &others)?;
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use nix::sched::CpuSet;

    use super::*;

    #[test]
    fn a_helper_may_use_every_cpu_but_one() {
        let count = || {
            let allowed = sched_getaffinity(Pid::from_raw(0)).unwrap();
            let is_allowed = |&cpu: &usize| allowed.is_set(cpu).unwrap();
            (0..CpuSet::count()).filter(is_allowed).count()
        };
        let (helpers, mut counted) = (Helpers::start(1).unwrap(), 0);
        // Only after the first turn is it sure to have started.
        for _ in 0..2 {
            helpers.scope(|scope| scope.spawn(|_| counted = count()));
        }
        assert_eq!(counted, (count() - 1).max(1));
    }
}
