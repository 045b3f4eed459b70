//! Helpers for running safely inside the host, which is the job's process: panics, signals and exit.

use std::cell::Cell;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use nix::sys::signal::{SigSet, SigmaskHow};
use nix::time::ClockId;

static IS_EXITING: AtomicBool = AtomicBool::new(false);
static IS_USING_CUPTI: AtomicBool = AtomicBool::new(false);

thread_local! {
    static TID: Cell<u32> = const { Cell::new(0) };
}

/// Exit hooks run in reverse order, so a hook that is registered again gets ahead of later ones.
pub fn at_exit(hook: extern "C" fn()) {
    // SAFETY: the library is never unloaded.
    unsafe { libc::atexit(hook) };
}

/// Forgets what a forked child must not inherit.
pub fn reset_after_fork() {
    TID.set(0);
    IS_EXITING.store(false, SeqCst);
    IS_USING_CUPTI.store(false, SeqCst);
}

/// Returns false if the exit had already begun.
pub fn begin_exit() -> bool {
    !IS_EXITING.swap(true, SeqCst)
}

pub fn is_using_cupti() -> bool {
    IS_USING_CUPTI.load(SeqCst)
}

pub fn tid() -> u32 {
    if TID.get() == 0 {
        TID.set(nix::unistd::gettid().as_raw().cast_unsigned());
    }
    TID.get()
}

pub fn is_exiting() -> bool {
    IS_EXITING.load(SeqCst)
}

/// While this exists, an exit waits before it tears CUPTI down.
pub struct ExitDelay(());

impl ExitDelay {
    /// Returns `None` if the exit has begun.
    pub fn new() -> Option<Self> {
        IS_USING_CUPTI.store(true, SeqCst);
        Some(Self(())).filter(|_| !is_exiting())
    }
}

impl Drop for ExitDelay {
    fn drop(&mut self) {
        IS_USING_CUPTI.store(false, SeqCst);
    }
}

/// Runs `work`, stopping any panic here and leaving `errno` as the host had it.
#[inline]
pub fn catch_panics<R>(work: impl FnOnce() -> R) -> Option<R> {
    let errno = nix::errno::Errno::last_raw();
    let result = catch_unwind(AssertUnwindSafe(work)).ok();
    nix::errno::Errno::set_raw(errno);
    result
}

/// Starts a thread that never takes a signal meant for the host, not even in its first instant.
pub fn spawn(work: impl FnOnce() + Send + 'static) {
    if let Ok(host_mask) = SigSet::all().thread_swap_mask(SigmaskHow::SIG_SETMASK) {
        // If this fails `work` is dropped, which closes its sockets, and so the engine is told.
        let _ = std::thread::Builder::new()
            .name("profd-inject".into())
            .spawn(work);
        let _ = host_mask.thread_set_mask();
    }
}

pub fn wait_until(limit: Duration, is_done: impl Fn() -> bool) {
    let start = Instant::now();
    while !is_done() && start.elapsed() < limit {
        std::thread::sleep(Duration::from_millis(1));
    }
}

/// Ignores poisoning: after a panic, keeping the host running matters more than our own state.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

pub fn wall_clock_ns() -> u64 {
    let time = ClockId::CLOCK_REALTIME.now();
    time.map_or(0, |time| {
        time.tv_sec() as u64 * 1_000_000_000 + time.tv_nsec() as u64
    })
}

#[cfg(test)]
mod tests {
    use nix::errno::Errno;

    #[test]
    fn neither_a_panic_nor_its_errno_reaches_the_host() {
        Errno::EAGAIN.set();
        let result = super::catch_panics(|| {
            Errno::ENOMEM.set();
            panic!("a fault in the library");
        });
        assert_eq!((result, Errno::last()), (None, Errno::EAGAIN));
    }
}
