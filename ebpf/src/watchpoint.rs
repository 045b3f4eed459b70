//! Hardware watchpoints that report the calls and returns of a Python function, the making of autograd nodes,
//! or the filling of CPython's pools.

use std::io;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::sync::atomic::{AtomicU8, Ordering};
use std::sync::{Arc, OnceLock, mpsc};
use std::thread;
use std::time::Duration;

use crate::perf::{self, Watched};
use crate::program::Program;
use crate::{Error, arch};

/// Dropping this removes the watchpoint from its thread, and from all that have inherited it.
pub struct Watchpoint {
    _event: OwnedFd,
}

/// Opening and closing can be slow, so this handle can go to another thread.
#[derive(Clone)]
pub struct Watchpoints {
    pub(crate) python_call: Arc<Program>,
    pub(crate) python_return: Arc<Program>,
    pub(crate) node_made: Arc<Program>,
    pub(crate) pool_list: Arc<Program>,
}

impl Watchpoints {
    /// How many watchpoints a thread can have.
    pub const PER_THREAD: usize = arch::WATCHPOINTS_PER_THREAD;

    /// Loads ahead the programs for a Python function's calls and returns.
    pub fn prepare_for_calls(&self) -> Result<(), Error> {
        self.python_call
            .load()
            .and(self.python_return.load())
            .map(drop)
    }

    /// Loads all the programs, to learn whether this kernel takes them.
    pub fn prepare_for_all(&self) -> Result<(), Error> {
        self.prepare_for_calls()?;
        self.node_made.load().and(self.pool_list.load()).map(drop)
    }

    /// Watches the byte that `Coroutines::read_by_each_call` names, in a thread and in the threads and
    /// processes that it starts from now on, until they exec.
    pub fn open(&self, tid: u32, address: u64) -> io::Result<Watchpoint> {
        self.open_checked(tid, address, Watched::Shared, &self.python_call)
    }

    /// Watches, in the same threads, the reference count of an object that each call lets go as it ends.
    pub fn open_for_returns(&self, tid: u32, object: u64) -> io::Result<Watchpoint> {
        self.open_checked(tid, object, Watched::SharedWrite, &self.python_return)
    }

    /// Watches, in the same threads, the word that points to the first of a list of CPython's pools.
    /// Its events have the tag 0.
    pub fn open_for_pools(&self, tid: u32, list: u64) -> io::Result<Watchpoint> {
        self.open_checked(tid, list, Watched::SharedWrite, &self.pool_list)
    }

    /// Watches the counter that [`crate::Autograd`] names.
    pub fn open_for_nodes(&self, tid: u32, counter: u64) -> io::Result<Watchpoint> {
        self.open_checked(tid, counter, Watched::ThreadLocal, &self.node_made)
    }

    /// Fails with [`io::ErrorKind::Deadlock`] on a kernel that would stop the thread there for good.
    fn open_checked(
        &self,
        tid: u32,
        address: u64,
        watched: Watched,
        program: &Program,
    ) -> io::Result<Watchpoint> {
        static LETS_THREADS_PASS: OnceLock<bool> = OnceLock::new();
        if arch::WATCHPOINT_IS_EARLY {
            let passes = match LETS_THREADS_PASS.get() {
                Some(&passes) => passes,
                None => {
                    let passes = lets_a_thread_pass(self.python_return.descriptor()?)?;
                    *LETS_THREADS_PASS.get_or_init(|| passes)
                }
            };
            if !passes {
                let fix = "Linux 6.6, 6.5.5, 6.1.55 and 5.15.133 have the fix";
                return Err(io::Error::new(io::ErrorKind::Deadlock, fix));
            }
        }
        let event = perf::open_watchpoint(tid, address, watched, program.descriptor()?)?;
        Ok(Watchpoint { _event: event })
    }
}

/// Whether one write by a thread of our own fires a watchpoint only once.
///
/// Older kernels do not step a thread past a watchpoint that has an eBPF program, so it fires again
/// for as long as it exists. This is tried and not read from the version, because distributions
/// backport the fix.
fn lets_a_thread_pass(program: BorrowedFd) -> io::Result<bool> {
    // Aligned so that no other variable is near enough for the processor to mistake it.
    #[repr(align(128))]
    struct Alone(AtomicU8);
    let byte = &Alone(AtomicU8::new(0)).0;
    thread::scope(|scope| {
        let (send, opened) = mpsc::channel();
        let write = move || {
            let event =
                perf::open_watchpoint(0, byte.as_ptr() as u64, Watched::ThreadLocal, program);
            let _ = send.send(event);
            byte.store(1, Ordering::Relaxed);
        };
        thread::Builder::new()
            .name("watchpoint".into())
            .spawn_scoped(scope, write)?;
        // Closing this frees the thread, however this function returns.
        let event = opened.recv().map_err(io::Error::other)??;
        loop {
            let (has_passed, mut hits) = (byte.load(Ordering::Relaxed) == 1, [0; 8]);
            nix::unistd::read(&event, &mut hits)?;
            if has_passed || u64::from_ne_bytes(hits) > 1 {
                return Ok(has_passed);
            }
            thread::sleep(Duration::from_micros(200));
        }
    })
}
