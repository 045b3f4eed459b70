//! How threads, ranks and waits are named in a verdict.

use itertools::Itertools;
use profd_capture::proto::Zombie;
use profd_capture::proto::awaited::Kind;
use profd_capture::proto::process_state::Halt;

use super::snapshot::{Doing, Snapshot, ThreadId};
use crate::units;
use crate::units::SECOND;

/// Such as `0-2, 4-7`. Of many runs, only the first few are given.
pub fn numbers(numbers: impl IntoIterator<Item = u32>) -> String {
    const MOST_RUNS: usize = 12;
    let numbers = Vec::from_iter(numbers.into_iter().sorted().dedup());
    let mut runs = numbers.chunk_by(|a, b| a + 1 == *b).map(|run| match run {
        [first, .., last] => format!("{first}-{last}"),
        _ => run[0].to_string(),
    });
    let first = runs.by_ref().take(MOST_RUNS).join(", ");
    match runs.next() {
        Some(_) => format!("{first}, … ({} in all)", numbers.len()),
        None => first,
    }
}

/// Such as `rank 3` or `ranks 0-2, 4-7`.
pub fn ranks(ranks: impl IntoIterator<Item = u32>) -> String {
    let ranks = Vec::from_iter(ranks);
    let noun = if ranks.iter().all_equal() {
        "rank"
    } else {
        "ranks"
    };
    format!("{noun} {}", numbers(ranks))
}

/// A hang lasts for minutes or hours, and only a lower bound is known.
pub fn duration(ns: u64) -> String {
    match ns / SECOND {
        0 => units::duration(ns),
        1..10 => format!("{:.1} s", ns as f64 / SECOND as f64),
        seconds @ 10..120 => format!("{seconds} s"),
        seconds @ 120..7200 => format!("{} min", seconds / 60),
        seconds => format!("{} h", seconds / 3600),
    }
}

pub(super) fn capitalized(sentence: &str) -> String {
    let mut letters = sentence.chars();
    let first = letters.next().map(|first| first.to_ascii_uppercase());
    first.into_iter().chain(letters).collect()
}

/// Such as `rank 2`, `process 42` or `thread "loader" of process 43 of rank 2`.
pub(super) fn who(snapshot: &Snapshot<'_>, id: ThreadId) -> String {
    let (thread, process) = (&snapshot.threads[id], snapshot.process_of(id));
    let pid = process.record.pid;
    let owner = match (snapshot.own_rank(thread.process), process.record.rank) {
        (Some(rank), _) => format!("rank {rank}"),
        (None, Some(rank)) => format!("process {pid} of rank {rank}"),
        _ if snapshot.has_several_hosts => {
            format!("process {pid} on {}", process.capture.header.host)
        }
        _ => format!("process {pid}"),
    };
    match snapshot.is_main(id) {
        true => owner,
        false => format!("{} of {owner}", thread_name(snapshot, id)),
    }
}

pub(super) fn thread_name(snapshot: &Snapshot<'_>, id: ThreadId) -> String {
    let state = snapshot.threads[id].state;
    match state.python_name.as_str() {
        _ if snapshot.is_main(id) => "the main thread".into(),
        "" => format!("thread {}", state.tid),
        name => format!("thread \"{name}\""),
    }
}

/// Such as `rank 2 waits for a lock at step (train.py:12)`.
pub(super) fn whereabouts(snapshot: &Snapshot<'_>, id: ThreadId) -> String {
    let (who, does) = (who(snapshot, id), does(snapshot, id, true));
    format!("{who} {does} at {}", snapshot.threads[id].reading.place)
}

/// What follows a thread's name, such as `waits to read a socket`. With `in_full`, it names the file, the
/// address or the lock.
pub fn does(snapshot: &Snapshot<'_>, id: ThreadId, in_full: bool) -> String {
    let (thread, reading) = (&snapshot.threads[id], &snapshot.threads[id].reading);
    let name = thread.awaited().map_or("", |awaited| &awaited.name);
    // The number of a pipe or a socket says nothing to a reader.
    let name = Some(name).filter(|name| in_full && !name.is_empty() && !name.ends_with(']'));
    let named =
        |plain: &str, before: &str| name.map_or(plain.into(), |name| format!("{before} {name}"));
    let words = match (thread.doing, thread.kind()) {
        (Doing::Halted, _) => match snapshot.process_of(id).state.halt() {
            Halt::Debugger => "is stopped by a debugger",
            Halt::Freezer => "is frozen by its cgroup",
            Halt::Signal | Halt::None => "is stopped by a signal",
        },
        (Doing::Gil, _) => "waits for the GIL",
        (Doing::Collective, _) => {
            return format!(
                "waits in {}",
                reading.collective.as_deref().unwrap_or_default()
            );
        }
        (Doing::Gpu, _) => "waits for the GPU",
        _ if let Some(chore) = reading.chore() => chore,
        (Doing::Running, _) => "runs",
        _ if reading.site.awaits_work => "waits for work",
        (_, Kind::Futex | Kind::SharedFutex | Kind::PipeRead | Kind::Poll)
            if reading.is_in_queue =>
        {
            "waits on a queue"
        }
        (_, Kind::Time) => "sleeps",
        (_, Kind::Signal) => "waits for a signal",
        (_, Kind::Futex) => "waits for another thread",
        (_, Kind::SharedFutex) => "waits for a lock or a semaphore that processes share",
        (_, Kind::Mutex) => "waits for a mutex",
        (_, Kind::PythonLock) => return named("waits for a lock", "waits for the lock"),
        (_, Kind::Thread) => "joins a thread",
        (_, Kind::Child) => "waits for a child process",
        (_, Kind::PipeRead) => "waits to read a pipe",
        (_, Kind::PipeWrite) => "waits to write to a full pipe",
        (_, Kind::SocketRead) => {
            return named("waits to read a socket", "waits to read a socket to");
        }
        (_, Kind::SocketWrite) => {
            return named(
                "waits to write to a socket",
                "waits to write to a socket to",
            );
        }
        (_, Kind::Connect) => return named("waits to connect", "waits to connect to"),
        (_, Kind::Accept) => "waits for a connection",
        (_, Kind::File) => return named("waits for a file", "waits for the file"),
        (_, Kind::FileLock) => return named("waits for a file's lock", "waits for the lock of"),
        (_, Kind::Terminal) => "waits for its terminal",
        (_, Kind::Poll) => "waits for any of several descriptors",
        (_, Kind::Unknown) => "waits",
    };
    words.into()
}

/// Such as `It has not run for 3.1 s, and its wait has no timeout.`
pub(super) fn length_of_wait(snapshot: &Snapshot<'_>, id: ThreadId) -> String {
    let thread = &snapshot.threads[id];
    let timeout = match thread.timeout_ns() {
        _ if thread.is_uninterruptible() => ", and its sleep cannot be interrupted".into(),
        _ if thread.sleeps_for_ever() => ", in a loop that only sleeps and has no exit".into(),
        None if matches!(
            thread.kind(),
            Kind::Unknown | Kind::SocketRead | Kind::SocketWrite | Kind::Connect
        ) =>
        {
            String::new()
        }
        None => ", and its wait has no timeout".into(),
        Some(0) => String::new(),
        Some(ns) => format!(", of at most {}", duration(ns)),
    };
    format!(
        "It has been asleep for {}{timeout}.",
        duration(thread.state.asleep_ns)
    )
}

/// Such as `process 42 was killed by SIGKILL`.
pub(super) fn death(zombie: &Zombie) -> String {
    let pid = zombie.pid;
    match nix::sys::signal::Signal::try_from(zombie.signal as i32) {
        Ok(signal) => format!("process {pid} was killed by {signal}"),
        Err(_) if zombie.signal > 0 => {
            format!("process {pid} was killed by signal {}", zombie.signal)
        }
        Err(_) => format!("process {pid} has exited with status {}", zombie.exit_code),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn runs_of_ranks_are_joined() {
        assert_eq!(ranks([7, 0, 1, 2, 4, 5, 6, 1]), "ranks 0-2, 4-7");
        assert_eq!(ranks([3, 3]), "rank 3");
        assert!(ranks((0..100).map(|rank| 2 * rank)).ends_with("22, … (100 in all)"));
    }
}
