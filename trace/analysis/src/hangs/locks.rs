//! Threads that wait for each other's locks, and locks that nobody is left to release.

use itertools::Itertools;
use profd_capture::proto::awaited::Kind;

use super::graph::Graph;
use super::hang::{DEADLOCK, HANG, Hang};
use super::snapshot::{Doing, LONG_NS, ProcessId, ThreadId};
use super::wording::{self, does, thread_name, whereabouts, who};
use crate::IndexSet;

const MOST_NAMED: usize = 4;
const IN_ORDER: &str = "take the locks in the same order everywhere";

pub fn find(graph: &Graph<'_>) -> Vec<Hang> {
    let mut hangs = Vec::from_iter(cycles(graph).iter().map(|cycle| deadlock(graph, cycle)));
    for process in 0..graph.snapshot.processes.len() {
        let is_explained = |hang: &Hang| graph.snapshot.threads[hang.threads[0]].process == process;
        if !hangs.iter().any(is_explained) {
            hangs.extend(without_holder(graph, process));
        }
    }
    hangs
}

/// Each thread waits for one holder at most, so following those finds every cycle.
fn cycles(graph: &Graph<'_>) -> Vec<Vec<ThreadId>> {
    let threads = &graph.snapshot.threads;
    // A cycle cannot undo itself, so it need only have lasted while the threads were read.
    let holder = |id: ThreadId| {
        let is_for_good = threads[id].doing == Doing::Gil || threads[id].timeout_ns().is_none();
        graph
            .snapshot
            .holder(id)
            .filter(|_| is_for_good && threads[id].waited_ns() >= LONG_NS / 4)
    };
    let (mut is_visited, mut cycles) = (vec![false; threads.len()], Vec::new());
    for start in 0..threads.len() {
        let (mut path, mut next) = (IndexSet::default(), Some(start));
        while let Some(id) = next.filter(|&id| !std::mem::replace(&mut is_visited[id], true)) {
            path.insert(id);
            next = holder(id);
        }
        if let Some(first) = next.and_then(|id| path.get_index_of(&id)) {
            let mut cycle = Vec::from_iter(path.into_iter().skip(first));
            // A join or the GIL is seldom where the mistake is.
            let lock = cycle.iter().position(|&id| waits_for_lock(graph, id));
            cycle.rotate_left(lock.unwrap_or(0));
            cycles.push(cycle);
        }
    }
    cycles
}

fn waits_for_lock(graph: &Graph<'_>, id: ThreadId) -> bool {
    let thread = &graph.snapshot.threads[id];
    thread.doing == Doing::Asleep && matches!(thread.kind(), Kind::Mutex | Kind::PythonLock)
}

fn deadlock(graph: &Graph<'_>, cycle: &[ThreadId]) -> Hang {
    let (snapshot, first) = (graph.snapshot, cycle[0]);
    if cycle.len() == 1 {
        let headline = format!("{}, which it holds itself.", whereabouts(snapshot, first));
        let hang = Hang::new(snapshot, (DEADLOCK, "lock_taken_twice"), first, headline);
        return hang.advise("do not take it again inside, or make it reentrant, as an RLock is");
    }
    let owner = who(snapshot, snapshot.process_of(first).main);
    let headline = format!(
        "{} threads of {owner} wait for each other in a circle.",
        cycle.len()
    );
    let mut hang = Hang::new(snapshot, (DEADLOCK, "lock_cycle"), first, headline);
    for (&id, &holder) in cycle
        .iter()
        .zip(cycle.iter().cycle().skip(1))
        .take(MOST_NAMED)
    {
        let (name, holder) = (thread_name(snapshot, id), thread_name(snapshot, holder));
        let (thread, does) = (&snapshot.threads[id], does(snapshot, id, true));
        hang.say(match thread.kind() {
            Kind::Thread => format!("At {}, {name} joins {holder}.", thread.reading.place),
            _ => format!(
                "At {}, {name} {does}, which {holder} holds.",
                thread.reading.place
            ),
        });
    }
    hang.threads = cycle.into();
    hang.advise(match cycle.iter().all(|&id| waits_for_lock(graph, id)) {
        true => IN_ORDER,
        false => "let go of the lock before waiting for the GIL or for another thread",
    })
}

/// Locks whose holders are gone, or are not recorded because no `with` took them.
fn without_holder(graph: &Graph<'_>, process: ProcessId) -> Option<Hang> {
    let (snapshot, threads) = (graph.snapshot, &graph.snapshot.threads);
    let process = &snapshot.processes[process];
    let is_waiter = |&id: &ThreadId| {
        waits_for_lock(graph, id)
            && graph.snapshot.holder(id).is_none()
            && threads[id].has_waited_long()
            && threads[id].timeout_ns().is_none()
    };
    let waiters = Vec::from_iter(process.threads.clone().filter(is_waiter));
    let is_gone = |&id: &ThreadId| {
        threads[id]
            .awaited()
            .is_some_and(|awaited| awaited.holder_is_gone)
    };
    let locks = waiters
        .iter()
        .copied()
        .unique_by(|&id| threads[id].awaited().map(|awaited| awaited.address));
    let locks = Vec::from_iter(locks);
    let first = (waiters.iter().copied().find(is_gone)).or(locks.first().copied())?;
    // A thread that only sleeps or joins is unlikely to be holding one of them.
    let is_aside = |id: ThreadId| {
        !graph.can_wake_others(id)
            || threads[id].doing == Doing::Asleep
                && matches!(threads[id].kind(), Kind::Time | Kind::Thread)
    };
    let are_others_aside = process
        .threads
        .clone()
        .all(|id| waiters.contains(&id) || is_aside(id));
    let mut hang = if locks.len() > 1
        && !is_gone(&first)
        && (graph.is_starved(first) || are_others_aside)
    {
        let (count, owner) = (locks.len(), who(snapshot, process.main));
        let headline = format!(
            "{count} threads of {owner} each wait for another lock, and no thread is at work to release one."
        );
        let mut hang = Hang::new(snapshot, (DEADLOCK, "lock_cycle"), first, headline);
        for &id in locks.iter().take(MOST_NAMED) {
            let (name, does) = (thread_name(snapshot, id), does(snapshot, id, true));
            hang.say(format!("At {}, {name} {does}.", threads[id].reading.place));
        }
        hang.say("Who holds each is unknown, as a Lock that no `with` has taken leaves no trace of that.");
        hang.tentative_if(!graph.is_starved(first)).advise(IN_ORDER)
    } else if graph.is_starved(first) {
        abandoned(graph, first, is_gone(&first))
    } else {
        return None;
    };
    hang.threads
        .extend(waiters.into_iter().filter(|&id| id != first));
    Some(hang)
}

fn abandoned(graph: &Graph<'_>, waiter: ThreadId, is_holder_gone: bool) -> Hang {
    let (snapshot, process) = (graph.snapshot, graph.snapshot.process_of(waiter));
    let headline = format!(
        "{}, and no thread is left to release it.",
        whereabouts(snapshot, waiter)
    );
    let holder = match is_holder_gone {
        true => "Its holder is no thread of this process.",
        false => "Its holder is unknown, but no other thread of this process can go on.",
    };
    let length = wording::length_of_wait(snapshot, waiter);
    let hang = |cause| Hang::new(snapshot, (HANG, cause), waiter, headline).saying(holder);
    match process.state.is_forked {
        true => hang("inherited_lock")
            .saying(format!(
                "The process was forked from process {}, and a fork copies a lock that is held, but not the thread that holds it.",
                process.record.parent_pid
            ))
            .advise("start workers with spawn or forkserver, or make the lock anew in the child (os.register_at_fork)"),
        false => hang("abandoned_lock").advise("release the lock on every path, as `with` does"),
    }
    .saying(length)
}
