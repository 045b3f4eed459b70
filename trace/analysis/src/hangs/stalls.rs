//! Hangs that show without comparing ranks: a process that is stopped, spins, or waits in vain.

use itertools::Itertools;
use profd_capture::proto::awaited::Kind;
use profd_capture::proto::process_state::Halt;
use profd_capture::proto::{Loop, Zombie};
use profd_frameworks::cause::Phase;

use super::graph::Graph;
use super::hang::{DEADLOCK, HANG, Hang, NOT_STUCK, STOPPED, SURE_NS, UNDECIDED};
use super::snapshot::{Doing, LONG_NS, Thread, ThreadId};
use super::wording::{self, duration, length_of_wait, thread_name, whereabouts, who};
use crate::IndexSet;
use crate::units::SECOND;

/// A wait with a timeout under this ends soon by itself.
pub const SHORT_TIMEOUT_NS: u64 = 10 * SECOND;
/// What a wait must have lasted, if nothing else speaks against it.
const SUSPECT_NS: u64 = 10 * SECOND;
/// A checkpoint or a compilation may stand still for this long.
pub const LONGEST_CHORE_NS: u64 = 600 * SECOND;
pub const LOOK_LONGER: &str = "dump again with a --duration that is longer than a step";

pub fn is_explained(hangs: &[Hang], reach: &IndexSet<ThreadId>) -> Option<usize> {
    (hangs.iter()).position(|hang| hang.threads.iter().any(|thread| reach.contains(thread)))
}

pub fn stopped(graph: &Graph<'_>) -> Vec<Hang> {
    let snapshot = graph.snapshot;
    let mains = snapshot.processes.iter().map(|process| process.main);
    let halted = mains.filter(|&main| snapshot.threads[main].doing == Doing::Halted);
    // Ranks are named before their launcher.
    let halted =
        halted.sorted_by_key(|&main| snapshot.own_rank(snapshot.threads[main].process).is_none());
    let by_halt = halted.into_group_map_by(|&main| snapshot.process_of(main).state.halt());
    let hang = |(halt, mains): (Halt, Vec<ThreadId>)| {
        let (first, process) = (mains[0], snapshot.process_of(mains[0]));
        let (cause, advice) = match halt {
            Halt::Debugger => ("debugger", "continue it in the debugger, or detach that"),
            Halt::Freezer => (
                "freezer",
                "thaw the cgroup, as `docker unpause` and `scontrol resume` do",
            ),
            Halt::Signal | Halt::None => ("signal", "send it SIGCONT, as `kill -CONT` and `fg` do"),
        };
        let mut hang = Hang::new(
            snapshot,
            (STOPPED, cause),
            first,
            format!("{}.", whereabouts(snapshot, first)),
        );
        hang.say(format!("It has not run for {}.", duration(hang.stuck_ns)));
        match halt {
            Halt::Debugger if process.state.tracer_pid > 0 => {
                hang.say(format!("Process {} traces it.", process.state.tracer_pid))
            }
            Halt::Freezer => hang.say("A freezer holds every process in the cgroup."),
            _ => {}
        }
        hang.ranks = mains
            .iter()
            .filter_map(|&main| snapshot.process_of(main).record.rank)
            .unique()
            .collect();
        if mains.len() > 1 {
            let ranks = (!hang.ranks.is_empty())
                .then(|| format!(", of {}", wording::ranks(hang.ranks.clone())));
            hang.say(format!(
                "The same holds for {} processes in all{}.",
                mains.len(),
                ranks.unwrap_or_default()
            ));
        }
        hang.threads = mains;
        hang.advise(advice)
    };
    by_halt
        .into_iter()
        .sorted_by_key(|one| one.0)
        .map(hang)
        .collect()
}

/// Adds what holds each main thread up, unless an earlier hang explains that.
pub fn find(graph: &Graph<'_>, hangs: &mut Vec<Hang>) {
    let snapshot = graph.snapshot;
    for process in &snapshot.processes {
        let (main, reach) = (process.main, graph.reach(process.main));
        if is_explained(hangs, &reach).is_some() {
            continue;
        }
        let awaited = chain(graph, main);
        let hang = full_pipe(graph, &awaited, &reach)
            .or_else(|| reach.iter().find_map(|&id| gil_hog(graph, id)))
            .or_else(|| awaited.iter().find_map(|&id| spin(graph, id, None)))
            .or_else(|| spin_beside(graph, main))
            .or_else(|| starved(graph, &awaited))
            .or_else(|| dead_producer(graph, *awaited.last()?, &reach));
        hangs.extend(hang);
    }
}

/// Adds the waits that only their length makes suspect.
pub fn find_long_waits(graph: &Graph<'_>, hangs: &mut Vec<Hang>) {
    let (snapshot, threads) = (graph.snapshot, &graph.snapshot.threads);
    let has_ranks = graph
        .leaders()
        .filter_map(|id| snapshot.process_of(id).record.rank)
        .unique()
        .count()
        > 1;
    for main in snapshot.processes.iter().map(|process| process.main) {
        let reach = graph.reach(main);
        // Where ranks are compared, one that waits for its GPU may be waiting for another rank.
        let is_for_ranks = has_ranks && snapshot.process_of(main).record.rank.is_some();
        if is_explained(hangs, &reach).is_some() {
            continue;
        }
        let is_loading = threads[main].reading.site.phase == Phase::Data;
        let is_active = reach.iter().any(|&id| threads[id].doing == Doing::Running);
        let is_suspect = |&id: &ThreadId| {
            let thread = &threads[id];
            // The parent of a `vfork` should wait for no more than a moment.
            let is_vfork = thread.is_uninterruptible() && thread.kind() == Kind::Child;
            let is_odd = thread.is_uninterruptible() || is_loading && is_input(thread);
            thread.doing == Doing::Asleep
                && is_stuck_waiting(thread)
                && (is_vfork || is_odd && thread.waited_ns() >= SUSPECT_NS)
        };
        let on_gpu = reach
            .iter()
            .copied()
            .find(|&id| !is_for_ranks && is_stuck_on_gpu(&threads[id]));
        let suspect = reach
            .iter()
            .copied()
            .find(is_suspect)
            .filter(|_| !is_active);
        hangs.extend(
            (on_gpu.map(|id| endless_gpu_work(graph, id))).or(suspect.map(|id| blocked(graph, id))),
        );
    }
}

/// The thread, and then each one that the one before is known to be waiting for.
pub fn chain(graph: &Graph<'_>, start: ThreadId) -> IndexSet<ThreadId> {
    let next = |id| match graph.awaited_children(id)[..] {
        [child] => Some(graph.snapshot.processes[child].main),
        _ => graph.snapshot.holder(id),
    };
    let (mut chain, mut thread) = (IndexSet::default(), Some(start));
    while let Some(id) = thread.filter(|&id| chain.insert(id)) {
        thread = next(id);
    }
    chain
}

fn is_input(thread: &Thread<'_>) -> bool {
    use Kind::*;
    matches!(
        thread.kind(),
        SocketRead | SocketWrite | Connect | File | FileLock
    ) && !thread.reading.is_idle()
}

/// It has been in one wait for long, and neither a timeout nor the kind of its work will soon end that.
pub fn is_stuck_waiting(thread: &Thread<'_>) -> bool {
    let least_ns = if thread.reading.chore().is_some() {
        LONGEST_CHORE_NS
    } else {
        LONG_NS
    };
    thread.waited_ns() >= least_ns && thread.timeout_ns().is_none_or(|ns| ns >= SHORT_TIMEOUT_NS)
}

pub fn is_stuck_on_gpu(thread: &Thread<'_>) -> bool {
    let ends_soon = thread
        .timeout_ns()
        .is_some_and(|ns| (LONG_NS..SHORT_TIMEOUT_NS).contains(&ns));
    thread.doing == Doing::Gpu
        && thread.has_waited_long()
        && !ends_soon
        && thread.reading.chore().is_none()
}

pub fn endless_gpu_work(graph: &Graph<'_>, id: ThreadId) -> Hang {
    let (snapshot, thread) = (graph.snapshot, &graph.snapshot.threads[id]);
    let headline = format!(
        "{}, and the GPU's work does not end.",
        whereabouts(snapshot, id)
    );
    let how = if thread.awaited().is_some() {
        "slept"
    } else {
        "spun"
    };
    Hang::new(snapshot, (HANG, "gpu"), id, headline)
        .saying(format!("It has {how} in one synchronisation for at least {}.", duration(thread.waited_ns())))
        .saying("A kernel that is only very long looks the same.")
        .tentative_if(thread.waited_ns() < SURE_NS)
        .advise("dump again with a --duration that is longer than a step; with CUDA_LAUNCH_BLOCKING=1, the line is that of the kernel's launch")
}

/// A thread that waits for something which the dump does not show.
pub fn blocked(graph: &Graph<'_>, id: ThreadId) -> Hang {
    let (snapshot, thread) = (graph.snapshot, &graph.snapshot.threads[id]);
    let (cause, advice) = match thread.kind() {
        Kind::SocketRead | Kind::SocketWrite | Kind::Connect => (
            "socket",
            "check the other end, and give the socket a timeout",
        ),
        Kind::File | Kind::FileLock => (
            "file",
            "check the file's server or its other user, and the kernel's log",
        ),
        _ if thread.is_uninterruptible() => (
            "uninterruptible",
            "look at its kernel frames, and at the kernel's log",
        ),
        Kind::Time => (
            "sleep",
            "have every rank make the same collectives, or leave the loop together",
        ),
        _ => (
            "wait",
            "find out why it waits there; every rank must make the same collectives",
        ),
    };
    let loader = if thread.reading.site.phase == Phase::Data {
        ", in the data loader"
    } else {
        ""
    };
    let mut hang = Hang::new(
        snapshot,
        (HANG, cause),
        id,
        format!("{}{loader}.", whereabouts(snapshot, id)),
    );
    hang.say(length_of_wait(snapshot, id));
    let own_pid = snapshot.process_of(id).record.pid;
    let peers = thread
        .awaited()
        .into_iter()
        .flat_map(|awaited| awaited.pids.iter().copied());
    if let Ok(pid) = peers.filter(|&pid| pid != own_pid).exactly_one() {
        hang.say(match thread.kind() {
            Kind::FileLock => format!("Process {pid} holds that lock."),
            Kind::Child => format!("The child is process {pid}."),
            _ => format!("Process {pid} has the other end."),
        });
    }
    hang.tentative_if(thread.waited_ns() < SURE_NS && !thread.sleeps_for_ever())
        .advise(advice)
}

/// A parent waits for a child to end, and the child for the parent to read.
fn full_pipe(
    graph: &Graph<'_>,
    awaited: &IndexSet<ThreadId>,
    reach: &IndexSet<ThreadId>,
) -> Option<Hang> {
    let (snapshot, threads) = (graph.snapshot, &graph.snapshot.threads);
    let is_writer = |&id: &ThreadId| {
        threads[id].doing == Doing::Asleep
            && threads[id].kind() == Kind::PipeWrite
            && threads[id].has_waited_long()
    };
    // The child that it joins first may be waiting for its turn behind the one that writes.
    let starved = awaited.iter().filter(|&&id| graph.is_starved(id));
    let children = starved.flat_map(|&id| &snapshot.process_of(id).children);
    let of_children = children.flat_map(|&child| snapshot.processes[child].threads.clone());
    let (parent, writer) = reach
        .iter()
        .copied()
        .chain(of_children)
        .filter(is_writer)
        .find_map(|writer| {
            let readers = graph.peers(writer);
            let is_parent = |&id: &ThreadId| {
                threads[id].process != threads[writer].process
                    && readers.contains(&threads[id].process)
                    && !graph.awaited_children(id).is_empty()
            };
            Some((awaited.iter().copied().rfind(is_parent)?, writer))
        })?;
    // Another of the parent's threads may be about to read, unless it has had long to do so.
    let is_proven = graph.is_starved(parent) && graph.is_starved(writer);
    let has_readers = snapshot
        .siblings(parent)
        .any(|id| graph.can_wake_others(id) && !graph.is_starved(id));
    if has_readers && threads[writer].waited_ns() < SUSPECT_NS {
        return None;
    }
    let headline = format!(
        "{}, but does not read the pipe that the child has filled.",
        whereabouts(snapshot, parent)
    );
    let mut hang = Hang::new(snapshot, (DEADLOCK, "full_pipe"), parent, headline);
    hang.say(format!("{}.", whereabouts(snapshot, writer)));
    hang.say(length_of_wait(snapshot, writer));
    hang.threads.push(writer);
    hang.stuck_ns = threads[writer].waited_ns();
    Some(hang.tentative_if(!is_proven).advise("read before waiting: call communicate() in place of wait(), and empty a queue before join()"))
}

/// A thread that has kept the GIL through one native call, while the user's other threads want it.
fn gil_hog(graph: &Graph<'_>, id: ThreadId) -> Option<Hang> {
    let (snapshot, threads, thread) = (
        graph.snapshot,
        &graph.snapshot.threads,
        &graph.snapshot.threads[id],
    );
    if !thread.state.holds_gil
        || thread.state.steady_ns < LONG_NS
        || thread.reading.chore().is_some()
    {
        return None;
    }
    let is_waiter = |&other: &ThreadId| {
        threads[other].doing == Doing::Gil
            && threads[other].has_waited_long()
            && threads[other].reading.site.is_users
    };
    let waiters = Vec::from_iter(snapshot.siblings(id).filter(is_waiter));
    let &waiter = waiters.first()?;
    let is_running = thread.doing == Doing::Running;
    if !is_running && !is_stuck_waiting(thread) {
        return None;
    }
    let headline = format!(
        "{} holds the GIL in a native call at {}.",
        who(snapshot, id),
        thread.reading.place
    );
    let mut hang = Hang::new(snapshot, (HANG, "gil"), id, headline);
    hang.stuck_ns = threads[waiter].waited_ns();
    hang.say(match is_running {
        true => "The call is computing, and may yet end.".into(),
        false => format!(
            "It {}. {}",
            wording::does(snapshot, id, true),
            length_of_wait(snapshot, id)
        ),
    });
    let others = match waiters.len() - 1 {
        0 => String::new(),
        more => format!(", as do {more} more"),
    };
    let (name, place) = (
        thread_name(snapshot, waiter),
        &threads[waiter].reading.place,
    );
    hang.say(format!(
        "At {place}, {name} has wanted the GIL for at least {}{others}.",
        duration(hang.stuck_ns)
    ));
    hang.threads.extend(waiters);
    Some(
        hang.tentative_if(is_running)
            .advise("have the call release the GIL, or make it in another process"),
    )
}

/// A Python loop that cannot end, or that looks as if it will not. `awaited_ns` is how long other ranks
/// have waited for it.
pub fn spin(graph: &Graph<'_>, id: ThreadId, awaited_ns: Option<u64>) -> Option<Hang> {
    let (snapshot, thread) = (graph.snapshot, &graph.snapshot.threads[id]);
    let is_plain = |one: &Loop| one.is_pure_python && !one.iterates && !one.may_time_out;
    let found = thread.state.python_loop.filter(is_plain)?;
    if thread.doing != Doing::Running || thread.reading.chore().is_some() {
        return None;
    }
    let is_alone = || {
        let process = snapshot.process_of(id);
        let is_shared =
            thread.reading.is_worker || process.state.is_forked || !process.children.is_empty();
        !is_shared
            && snapshot
                .siblings(id)
                .all(|other| !graph.can_wake_others(other) || graph.is_starved(other))
    };
    let is_endless = !found.has_exit && found.calls == 0 && found.frame == 0;
    let is_innermost = (thread.reading.site.line.as_ref())
        .is_some_and(|line| (found.first_line..=found.last_line).contains(&line.number));
    let why = match awaited_ns {
        _ if is_endless => "has no exit, and calls nothing",
        None if !found.stores && found.calls == 0 && is_alone() => {
            "changes nothing, and no other thread can change what it tests"
        }
        None if !found.stores
            && found.calls == 1
            && found.has_exit
            && is_innermost
            && is_alone() =>
        {
            "only tests one call again and again, and no other thread of the job can change its answer"
        }
        // A loop that does more may be a training loop with one slow step.
        Some(ns) if found.calls > 2 && ns < SUSPECT_NS => return None,
        Some(_) if !found.has_exit => "has no exit",
        Some(_) if !found.stores => "assigns nothing, and reads no clock",
        Some(ns) if ns >= SUSPECT_NS => "is no `for` loop, and reads no clock",
        _ => return None,
    };
    let headline = format!(
        "{} spins in a loop at {}.",
        who(snapshot, id),
        thread.reading.place
    );
    let lines = match (found.first_line, found.last_line) {
        (first, last) if first == last => format!("line {first}"),
        (first, last) => format!("lines {first} to {last}"),
    };
    let mut hang = Hang::new(snapshot, (HANG, "spin"), id, headline)
        .saying(format!("The loop, on {lines}, {why}."));
    hang.stuck_ns = awaited_ns.unwrap_or(thread.state.steady_ns.max(LONG_NS));
    Some(
        hang.tentative_if(!is_endless).advise(
            "give the loop an exit or a timeout; `profctl dump --locals` shows its variables",
        ),
    )
}

/// A loop with no exit in another thread, while the main one only waits.
fn spin_beside(graph: &Graph<'_>, main: ThreadId) -> Option<Hang> {
    let (snapshot, threads) = (graph.snapshot, &graph.snapshot.threads);
    let is_at_work =
        |&id: &ThreadId| threads[id].reading.site.is_users && !threads[id].has_waited_long();
    let only = snapshot
        .siblings(main)
        .filter(is_at_work)
        .exactly_one()
        .ok()?;
    let hang = spin(graph, only, None).filter(|hang| !hang.is_tentative)?;
    threads[main].has_waited_long().then_some(hang)
}

fn has_failed(zombie: &&Zombie) -> bool {
    zombie.signal != 0 || zombie.exit_code != 0
}

/// The last of `awaited` waits for something that only the job's threads can do, and all of them wait too.
fn starved(graph: &Graph<'_>, awaited: &IndexSet<ThreadId>) -> Option<Hang> {
    let snapshot = graph.snapshot;
    let (&main, &last) = (awaited.first()?, awaited.last()?);
    let (thread, process) = (&snapshot.threads[last], snapshot.process_of(last));
    // The workers of a pool that has no work are starved too, and their parent tells whether that matters.
    let is_helper = (snapshot.process_of(main).parent).is_some_and(|parent| {
        let parent = snapshot.processes[parent].main;
        graph.is_starved(parent) && graph.awaited_children(parent).len() < 2
    });
    let holds_lock = (awaited.iter())
        .any(|&id| matches!(snapshot.threads[id].kind(), Kind::Mutex | Kind::PythonLock));
    let may_idle = match thread.kind() {
        // A process outside the dump may share it.
        Kind::SharedFutex => process.state.zombie_children.is_empty(),
        Kind::Child => true,
        _ => {
            thread.reading.is_bare_wait
                || thread.reading.site.awaits_work
                || !thread.reading.has_python
        }
    };
    if !graph.is_starved(main) || is_helper || may_idle && !holds_lock {
        return None;
    }
    let (cause, lack) = match thread.reading.is_in_queue {
        true => ("dead_producer", "nobody is left at its other end"),
        false => ("starved", "nothing is left that could wake it"),
    };
    let mut hang = Hang::new(
        snapshot,
        (HANG, cause),
        last,
        format!("{}, and {lack}.", whereabouts(snapshot, last)),
    );
    let zombies = &process.state.zombie_children;
    let zombie = zombies.iter().find(has_failed).or(zombies.first());
    hang.say(match zombie {
        Some(zombie) => format!("Its child {}.", wording::death(zombie)),
        None => "Every thread that could has ended, or waits with no timeout too.".into(),
    });
    hang.say(length_of_wait(snapshot, last));
    if let Some(&waiter) = awaited.iter().rev().nth(1).filter(|_| holds_lock) {
        hang.say(format!("Because of it, {}.", whereabouts(snapshot, waiter)));
    }
    Some(
        hang.advise(
            "look in the job's log for a worker's exception or death, and wait with a timeout",
        ),
    )
}

/// A queue's consumer whose child has died, where something else may yet fill the queue.
fn dead_producer(graph: &Graph<'_>, id: ThreadId, reach: &IndexSet<ThreadId>) -> Option<Hang> {
    let (snapshot, thread) = (graph.snapshot, &graph.snapshot.threads[id]);
    let zombie = snapshot
        .process_of(id)
        .state
        .zombie_children
        .iter()
        .find(has_failed)?;
    let is_waiting = thread.doing == Doing::Asleep
        && thread.reading.is_in_queue
        && thread.state.steady_ns >= LONG_NS;
    // Only a queue between processes is read through a pipe.
    let is_shared = matches!(thread.kind(), Kind::PipeRead | Kind::Poll);
    let is_quiet = reach
        .iter()
        .all(|&other| other == id || graph.is_starved(other));
    (is_waiting && is_shared && is_quiet).then(|| {
        let headline = format!("{}, and its child {}.", whereabouts(snapshot, id), wording::death(zombie));
        Hang::new(snapshot, (HANG, "dead_producer"), id, headline)
            .saying("No other process that could fill the queue is at work.")
            .tentative_if(true)
            .advise("look in the job's log and the kernel's for why the child died, and check on it while waiting")
    })
}

/// What is known of a job in which nothing was found.
pub fn remark(graph: &Graph<'_>) -> Option<Hang> {
    let (snapshot, threads) = (graph.snapshot, &graph.snapshot.threads);
    let is_users = |&id: &ThreadId| threads[id].reading.site.is_users;
    let is_running = |&id: &ThreadId| threads[id].doing == Doing::Running;
    let awaited = graph.reach_of_job();
    let ends = Vec::from_iter(
        graph
            .leaders()
            .filter_map(|leader| chain(graph, leader).pop()),
    );
    let id = (awaited.iter().copied().find(is_running))
        .or_else(|| (0..threads.len()).filter(is_running).find(is_users))
        .or_else(|| ends.iter().copied().find(is_users))
        .or(ends.first().copied())?;
    Some(status(graph, id, format!("{}.", whereabouts(snapshot, id))))
}

/// Whether a thread is known to get on, or only not known to be stuck.
pub fn status(graph: &Graph<'_>, id: ThreadId, headline: String) -> Hang {
    let (snapshot, thread) = (graph.snapshot, &graph.snapshot.threads[id]);
    let row = |kind| Hang::new(snapshot, kind, id, headline);
    let open_loop = (thread.state.python_loop)
        .filter(|one| one.is_pure_python && !one.iterates && !one.may_time_out);
    let is_idle = thread.reading.site.awaits_work
        || matches!(thread.kind(), Kind::Accept | Kind::Terminal | Kind::Signal);
    match thread.doing {
        _ if thread.reading.chore().is_some() => row((NOT_STUCK, "chore")),
        Doing::Running if open_loop.is_some() => row((UNDECIDED, "loop"))
            .saying("It has not left a `while` loop there, which may or may not end.")
            .advise("dump twice with --locals, and compare the loop's variables"),
        Doing::Running if thread.state.steady_ns >= LONG_NS => row((UNDECIDED, "long_call"))
            .saying(format!(
                "It has computed in one call for at least {}.",
                duration(thread.state.steady_ns)
            ))
            .advise(LOOK_LONGER),
        Doing::Running => row((NOT_STUCK, "running")),
        _ if is_idle => row((NOT_STUCK, "idle")),
        Doing::Asleep if thread.kind() == Kind::Time => {
            row((NOT_STUCK, "sleep")).saying(length_of_wait(snapshot, id))
        }
        _ if !thread.has_waited_long() => row((NOT_STUCK, "short_waits")).saying(format!(
            "That began only {} before.",
            duration(thread.waited_ns())
        )),
        Doing::Asleep => row((UNDECIDED, "wait"))
            .saying(length_of_wait(snapshot, id))
            .saying("It may be idle, or wait for something slow."),
        _ => row((UNDECIDED, "wait"))
            .saying(format!(
                "It has done so for at least {}.",
                duration(thread.waited_ns())
            ))
            .advise(LOOK_LONGER),
    }
}
