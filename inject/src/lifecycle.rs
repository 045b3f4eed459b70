//! Starts the library once in each process, and handles that process's `fork` and `exit`.
//!
//! A forked child starts afresh, since our thread is not there to release the locks that it held.

use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicU32};
use std::sync::{Mutex, TryLockError};
use std::time::{Duration, Instant};

use crate::shared::Shared;
use crate::tracer::Tracer;
use crate::{descriptor, host, loader, server};

/// How long an exit may be held up by the last flush.
const EXIT_LIMIT: Duration = Duration::from_secs(2);
/// How long the job's profiler waits for our own thread, which may in turn be waiting for a lock
/// that the job holds.
const GIVE_WAY_LIMIT: Duration = Duration::from_secs(2);
/// Our own thread looks for a reply to send at each flush.
const REPLY_LIMIT: Duration = Duration::from_millis(200);

static CURRENT: AtomicPtr<Library> = AtomicPtr::new(std::ptr::null_mut());
static PID: AtomicU32 = AtomicU32::new(0);
/// CUDA has started in this process or in one that it was forked from. A child cannot then use it.
static HAS_CUDA: AtomicBool = AtomicBool::new(false);

/// The library's state in one process.
pub struct Library {
    pub shared: &'static Shared,
    tracer: Mutex<Tracer>,
}

impl Library {
    fn get() -> Option<&'static Self> {
        // SAFETY: the pointer is null or leaked.
        unsafe { CURRENT.load(Acquire).as_ref() }
    }

    /// Starts to listen for engines, unless this process already does. None if it cannot use CUDA.
    pub fn start() -> Option<&'static Self> {
        if Self::get().is_none() && !HAS_CUDA.load(Relaxed) {
            let shared = Box::leak(Box::default());
            let tracer = Mutex::new(Tracer::new(shared, before_exit, give_way));
            let library = Box::leak(Box::new(Self { shared, tracer }));
            let none = std::ptr::null_mut();
            if CURRENT
                .compare_exchange(none, library, AcqRel, Acquire)
                .is_ok()
            {
                library.shared.make_current();
                install_hooks();
                server::start(library.shared, &library.tracer);
            }
        }
        // A thread that lost the race above can get here before the winner has set this.
        Self::get().inspect(|library| library.shared.make_current())
    }

    /// From now on CUPTI may be used.
    pub fn cuda_arrived(&self, is_inside_init: bool) {
        if !HAS_CUDA.swap(true, Relaxed) {
            host::lock(&self.tracer).cuda_arrived(is_inside_init);
        }
    }

    /// Whether an engine may not yet have been told why its request failed.
    fn owes_a_reply(&self) -> bool {
        match self.tracer.try_lock() {
            Ok(tracer) => tracer.has_refusals(),
            Err(error) => matches!(error, TryLockError::WouldBlock),
        }
    }
}

/// Runs on the job's thread, before a call with which its own profiler takes CUPTI.
fn give_way() {
    let Some(library) = Library::get() else {
        return;
    };
    let start = Instant::now();
    while host::is_using_cupti() && start.elapsed() < GIVE_WAY_LIMIT {
        if let Ok(mut tracer) = library.tracer.try_lock() {
            tracer.give_way();
            drop(tracer);
            // Until the engine knows, it takes the job's steps for ones without GPU work.
            return host::wait_until(REPLY_LIMIT, || !library.owes_a_reply());
        }
        std::thread::sleep(Duration::from_millis(1));
    }
}

fn install_hooks() {
    // A forked child has inherited its parent's hooks.
    if PID.swap(std::process::id(), Relaxed) != 0 {
        return;
    }
    // The library has its own copy of `std`, so this leaves the hook of a Rust host alone.
    std::panic::set_hook(Box::new(|_| {}));
    // SAFETY: the handlers take no lock of ours, and the library is never unloaded. The child's
    // thread-local may allocate, which glibc allows after a fork.
    unsafe {
        libc::pthread_atfork(
            Some(loader::before_fork),
            Some(loader::after_fork_in_parent),
            Some(after_fork),
        )
    };
    host::at_exit(before_exit);
}

/// CUDA is unusable in a forked child, a flush there hangs, and our thread is gone.
extern "C" fn after_fork() {
    CURRENT.store(std::ptr::null_mut(), Release);
    Shared::forget();
    host::reset_after_fork();
    loader::reset_after_fork();
    descriptor::close_all();
}

/// Leaves the flush to our own thread, so that the exit goes on even if CUPTI hangs.
extern "C" fn before_exit() {
    if std::process::id() != PID.load(Relaxed) || !host::begin_exit() {
        return;
    }
    host::catch_panics(|| {
        descriptor::interrupt_listener();
        let is_done =
            || !host::is_using_cupti() && !Library::get().is_some_and(Library::owes_a_reply);
        host::wait_until(EXIT_LIMIT, is_done);
    });
}
