//! Makes calls to a file system on another thread, which a dead NFS or FUSE server may keep for ever.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, OnceLock, mpsc};
use std::time::{Duration, Instant};

use crate::lock;

const LONGEST_WAIT_FOR_CPU: Duration = Duration::from_secs(3);
const BETWEEN_LOOKS: Duration = Duration::from_millis(20);

/// A thread that runs what it is sent, and ends when this is dropped.
struct Helper {
    calls: mpsc::Sender<Box<dyn FnOnce() + Send>>,
    /// Its folder under /proc, once it has begun to run.
    task: Arc<OnceLock<PathBuf>>,
}

impl Helper {
    fn start() -> io::Result<Self> {
        let (calls, queue) = mpsc::channel::<Box<dyn FnOnce() + Send>>();
        let task = Arc::<OnceLock<_>>::default();
        let own = Arc::clone(&task);
        let thread = std::thread::Builder::new().name("files".into());
        thread.spawn(move || {
            own.get_or_init(|| std::fs::read_link("/proc/thread-self").unwrap_or_default());
            queue.into_iter().for_each(|call| call())
        })?;
        Ok(Self { calls, task })
    }

    /// Whether it has a CPU or waits for one, and so is not waiting for a file system.
    fn is_runnable(&self) -> bool {
        self.task.get().is_none_or(|task| {
            let stat = std::fs::read_to_string(Path::new("/proc").join(task).join("stat"));
            stat.is_ok_and(|stat| stat.contains(") R "))
        })
    }
}

thread_local! {
    /// Kept between calls, because starting a thread for each read would be slow.
    static IDLE_HELPER: Cell<Option<Helper>> = const { Cell::new(None) };
}

/// Devices with a call that has not come back, and when it was made.
static STALLED: Mutex<BTreeMap<u64, Instant>> = Mutex::new(BTreeMap::new());

/// Gives `TimedOut` once calls to `device` have gone unanswered for `patience`. A call that is only
/// short of a CPU gets longer.
pub(crate) fn unless_stalled<T: Send + 'static>(
    device: u64,
    patience: Duration,
    call: impl FnOnce() -> io::Result<T> + Send + 'static,
) -> io::Result<T> {
    let started = Instant::now();
    let since = lock(&STALLED).get(&device).copied().unwrap_or(started);
    let patience = patience.checked_sub(since.elapsed());
    let patience = patience.ok_or(io::ErrorKind::TimedOut)?;
    let helper = IDLE_HELPER.take().map_or_else(Helper::start, Ok)?;
    let (sender, receiver) = mpsc::sync_channel(1);
    // A helper is kept only if it has answered, so it is there to receive this.
    let _ = helper.calls.send(Box::new(move || {
        let result = call();
        let mut stalled = lock(&STALLED);
        stalled.remove(&device);
        let unwanted = sender.send(result);
        // Closing a file that came too late can stall as well.
        drop(stalled);
        drop(unwanted);
    }));
    let mut answer = receiver.recv_timeout(patience);
    while answer.is_err() && started.elapsed() < LONGEST_WAIT_FOR_CPU && helper.is_runnable() {
        answer = receiver.recv_timeout(BETWEEN_LOOKS);
    }
    let result = answer.or_else(|_| {
        let mut stalled = lock(&STALLED);
        receiver.try_recv().map_err(|_| {
            stalled.entry(device).or_insert(started);
            io::ErrorKind::TimedOut
        })
    })?;
    IDLE_HELPER.set(Some(helper));
    result
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_call_that_needs_only_a_cpu_has_not_stalled() {
        let busy = || {
            let start = Instant::now();
            while start.elapsed() < Duration::from_millis(100) {}
            Ok(7)
        };
        let (device, patience) = (u64::MAX - 2, Duration::from_millis(30));
        assert_eq!(unless_stalled(device, patience, busy).unwrap(), 7);
    }

    #[test]
    fn a_helper_serves_until_it_stalls_and_then_only_its_device_is_shunned() {
        let (dead, healthy) = (u64::MAX, u64::MAX - 1);
        let helper_of =
            |device, patience| unless_stalled(device, patience, || Ok(std::thread::current().id()));
        let (long, short) = (Duration::from_secs(60), Duration::from_millis(1));
        let first = helper_of(healthy, long).unwrap();
        assert_eq!(helper_of(healthy, long).unwrap(), first);

        let (_never, held) = mpsc::channel::<()>();
        let stalled = unless_stalled(dead, short, move || Ok(held.recv()));
        assert_eq!(stalled.unwrap_err().kind(), io::ErrorKind::TimedOut);
        assert_eq!(
            helper_of(dead, short).unwrap_err().kind(),
            io::ErrorKind::TimedOut
        );

        assert_ne!(helper_of(healthy, long).unwrap(), first);
    }
}
