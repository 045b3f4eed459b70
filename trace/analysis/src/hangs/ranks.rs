//! Ranks that wait in a collective, and the rank that they wait for.

use std::collections::BTreeSet;

use itertools::Itertools;
use profd_capture::proto::{self, awaited::Kind};
use profd_frameworks::cause::Phase;
use profd_frameworks::known::pytorch;

use super::graph::Graph;
use super::hang::{HANG, Hang, SURE_NS, UNDECIDED};
use super::snapshot::{Doing, Process, Snapshot, Thread, ThreadId};
use super::stalls::{self, LOOK_LONGER};
use super::wording::{self, duration, whereabouts};
use crate::units::SECOND;

/// A rank that sleeps for longer while the others wait is not just slow.
const LONGEST_PAUSE_NS: u64 = 100 * SECOND;
/// One collective that all ranks are in may take this long.
const LONGEST_COLLECTIVE_NS: u64 = 10 * SECOND;
const MOST_RANKS: u32 = 1 << 20;
const MOST_PLACES: usize = 3;
const SAME_COLLECTIVES: &str = "have every rank make the same collectives in the same order; TORCH_DISTRIBUTED_DEBUG=DETAIL checks that";

#[derive(Clone, Copy)]
struct Rank {
    number: u32,
    main: ThreadId,
    /// Its thread that has long been in a collective, or waiting for a GPU that may be in one.
    waiter: Option<ThreadId>,
}

/// Adds hangs, or says who waits for those that are known. Gives what is known if there is none.
pub fn find(graph: &Graph<'_>, hangs: &mut Vec<Hang>) -> Option<Hang> {
    let remarks = jobs(graph)
        .into_iter()
        .map(|job| examine(graph, &job, hangs));
    Vec::from_iter(remarks).into_iter().flatten().next()
}

fn jobs(graph: &Graph<'_>) -> Vec<Vec<Rank>> {
    let (snapshot, threads) = (graph.snapshot, &graph.snapshot.threads);
    let rank = |process: usize| {
        let (number, main) = (
            snapshot.own_rank(process)?,
            snapshot.processes[process].main,
        );
        let in_collective = |&id: &ThreadId| {
            threads[id].doing == Doing::Collective && threads[id].has_waited_long()
        };
        let on_gpu = || {
            graph
                .reach(main)
                .into_iter()
                .find(|&id| stalls::is_stuck_on_gpu(&threads[id]))
        };
        let waiter = stalls::chain(graph, main)
            .into_iter()
            .find(in_collective)
            .or_else(on_gpu);
        Some(Rank {
            number,
            main,
            waiter,
        })
    };
    let ranks = (0..snapshot.processes.len()).filter_map(rank);
    let ranks = Vec::from_iter(ranks.sorted_by_key(|rank| rank.number));
    if ranks.iter().map(|rank| rank.number).all_unique() {
        return vec![ranks];
    }
    // There are several jobs, and each has its own launcher.
    let by_launcher = ranks.into_iter().into_group_map_by(|rank| {
        let process = snapshot.process_of(rank.main);
        (process.host, process.record.parent_pid)
    });
    by_launcher
        .into_iter()
        .sorted_by_key(|one| one.0)
        .map(|one| one.1)
        .collect()
}

/// The ranks that wait, by where they do, with the most ranks first.
struct Waiters<'a> {
    snapshot: &'a Snapshot<'a>,
    groups: Vec<Vec<(u32, ThreadId)>>,
    /// The time for which all of them have waited.
    least_ns: u64,
}

impl<'a> Waiters<'a> {
    fn of(snapshot: &'a Snapshot<'a>, job: &[Rank]) -> Option<Self> {
        let waiters = Vec::from_iter(
            job.iter()
                .filter_map(|rank| Some((rank.number, rank.waiter?))),
        );
        let least_ns = waiters
            .iter()
            .map(|&(_, id)| snapshot.threads[id].waited_ns())
            .min()?;
        let by_place = waiters.into_iter().into_group_map_by(|&(_, id)| {
            let reading = &snapshot.threads[id].reading;
            // Hosts may have the job's code in different folders.
            (
                &reading.collective,
                Vec::from_iter(reading.path.iter().map(|line| &line.label)),
            )
        });
        let groups = by_place
            .into_values()
            .sorted_by_key(|group| (std::cmp::Reverse(group.len()), group[0].0));
        Some(Self {
            snapshot,
            groups: groups.collect(),
            least_ns,
        })
    }

    fn threads(&self) -> impl Iterator<Item = ThreadId> {
        self.groups.iter().flatten().map(|&(_, id)| id)
    }

    fn only_receive(&self) -> bool {
        let collective = |id: ThreadId| self.snapshot.threads[id].reading.collective.as_deref();
        self.threads()
            .all(|id| collective(id).is_some_and(pytorch::may_await_work))
    }

    fn are_only_on_gpus(&self) -> bool {
        self.threads()
            .all(|id| self.snapshot.threads[id].doing == Doing::Gpu)
    }

    /// Such as `ranks 0-2 wait in all_reduce at step (train.py:12)`.
    fn place(&self, group: &[(u32, ThreadId)]) -> String {
        let (id, ranks) = (group[0].1, wording::ranks(group.iter().map(|one| one.0)));
        let does = wording::does(self.snapshot, id, false);
        let does = if group.len() > 1 {
            does.replacen("waits", "wait", 1)
        } else {
            does
        };
        format!(
            "{ranks} {does} at {}",
            self.snapshot.threads[id].reading.place
        )
    }

    fn sentence(&self, groups: &[Vec<(u32, ThreadId)>]) -> String {
        let places = groups
            .iter()
            .take(MOST_PLACES)
            .map(|group| self.place(group))
            .join("; ");
        let more = if groups.len() > MOST_PLACES {
            "; and others elsewhere"
        } else {
            ""
        };
        format!("For at least {}, {places}{more}.", duration(self.least_ns))
    }

    fn add_to(&self, hang: &mut Hang) {
        hang.say(self.sentence(&self.groups));
        hang.threads.extend(self.threads());
    }
}

fn examine(graph: &Graph<'_>, job: &[Rank], hangs: &mut Vec<Hang>) -> Option<Hang> {
    let snapshot = graph.snapshot;
    let waiters = Waiters::of(snapshot, job)?;
    let (mut explained, mut stuck, mut slow) = (BTreeSet::new(), Vec::new(), None);
    for rank in job.iter().filter(|rank| rank.waiter.is_none()) {
        match stalls::is_explained(hangs, &graph.reach(rank.main)) {
            Some(index) => _ = explained.insert(index),
            None => match absence(graph, rank.main, &waiters) {
                Ok(hang) => stuck.push(hang),
                Err(thread) => slow = slow.or(Some(thread)),
            },
        }
    }
    if !explained.is_empty() {
        explained
            .into_iter()
            .for_each(|index| waiters.add_to(&mut hangs[index]));
        return None;
    }
    // The ranks that seem stuck may be waiting for this one too.
    if let Some(id) = slow {
        let mut remark = stalls::status(
            graph,
            id,
            format!(
                "{}, and other ranks wait for it.",
                whereabouts(snapshot, id)
            ),
        );
        waiters.add_to(&mut remark);
        return Some(remark);
    }
    if stuck.is_empty() {
        let hang =
            missing(snapshot, job, &waiters).or_else(|| all_waiting(graph, job, &waiters))?;
        if !hang.is_finding() {
            return Some(hang);
        }
        hangs.push(hang);
    }
    for mut hang in stuck {
        hang.is_tentative |= waiters.are_only_on_gpus() && waiters.least_ns < SURE_NS;
        waiters.add_to(&mut hang);
        hangs.push(hang);
    }
    None
}

/// Why a rank does not join the others. The error is its thread that is getting on, or may be.
fn absence(graph: &Graph<'_>, main: ThreadId, waiters: &Waiters<'_>) -> Result<Hang, ThreadId> {
    let awaited_ns = waiters.least_ns;
    let (threads, reach) = (&graph.snapshot.threads, graph.reach(main));
    let mut running = reach
        .iter()
        .copied()
        .filter(|&id| threads[id].doing == Doing::Running)
        .peekable();
    if let Some(&first) = running.peek() {
        let spins = running.map(|id| stalls::spin(graph, id, Some(awaited_ns)).ok_or(id));
        return Result::<Vec<_>, _>::from_iter(spins)?
            .into_iter()
            .next()
            .ok_or(first);
    }
    // What holds a lock or a pipe outside the rank is not at work, so the rank's own wait is what counts.
    let (snapshot, process) = (graph.snapshot, threads[main].process);
    let is_own = |&id: &ThreadId| snapshot.descends_from(threads[id].process, process);
    let own = reach.iter().copied().filter(is_own);
    let mut ends = Vec::from_iter(own.filter(|&id| !graph.successors(id).iter().any(is_own)));
    ends.extend(ends.is_empty().then_some(main));
    // A heartbeat's sleep is no reason for the main thread's wait.
    ends.sort_by_key(|&id| {
        (
            threads[id].kind() == Kind::Time,
            !threads[id].reading.site.is_users,
        )
    });
    let end = &threads[ends[0]];
    // A server's first rank waits for a request or at a prompt, and the others for it to pass that on.
    let may_serve = waiters.only_receive()
        && end.reading.site.phase != Phase::Data
        && !matches!(end.kind(), Kind::File | Kind::FileLock | Kind::Time);
    // A listener that has long been waiting is not what the rank lacks, if a producer may be pausing.
    let pauses =
        |&id: &ThreadId| threads[id].kind() == Kind::Time && !is_stuck(&threads[id], awaited_ns);
    if let Some(&id) = ends.iter().find(|id| pauses(id))
        && end.waited_ns() > awaited_ns.saturating_add(LONGEST_COLLECTIVE_NS)
        && awaited_ns < SURE_NS
    {
        return Err(id);
    }
    // It may be polling for a thread or a child of its own.
    let is_working = |id: &ThreadId| {
        let works = threads[*id].doing == Doing::Running || threads[*id].reading.chore().is_some();
        is_own(id) && works && (threads[*id].reading.has_python || threads[*id].process != process)
    };
    if let Some(id) = (0..threads.len())
        .find(is_working)
        .filter(|_| end.kind() == Kind::Time)
    {
        return Err(id);
    }
    if !is_stuck(end, awaited_ns) || may_serve {
        return Err(ends[0]);
    }
    let mut hang = stalls::blocked(graph, ends[0]);
    hang.is_tentative |= awaited_ns < SURE_NS && !end.sleeps_for_ever();
    Ok(hang)
}

fn is_stuck(thread: &Thread<'_>, awaited_ns: u64) -> bool {
    let Some(sleep_ns) = thread.timeout_ns().filter(|_| thread.kind() == Kind::Time) else {
        return thread.doing == Doing::Asleep && stalls::is_stuck_waiting(thread);
    };
    // It has gone round several times, and nothing but what it polls for can end the loop.
    let polls = (thread.state.python_loop).is_some_and(|one| {
        !(one.iterates || one.stores || one.may_time_out) && awaited_ns / 3 > sleep_ns
    });
    thread.reading.chore().is_none()
        && (sleep_ns > LONGEST_PAUSE_NS || thread.sleeps_for_ever() || polls)
}

/// All the ranks that were seen are waiting, and some were not seen.
fn missing(snapshot: &Snapshot<'_>, job: &[Rank], waiters: &Waiters<'_>) -> Option<Hang> {
    let processes = || job.iter().map(|rank| snapshot.process_of(rank.main));
    let seen = BTreeSet::from_iter(job.iter().map(|rank| rank.number));
    let world = match processes()
        .filter_map(|process| process.record.world_size)
        .max()
    {
        Some(world_size) => 0..world_size.min(MOST_RANKS),
        None => 0..MOST_RANKS.min(*seen.last()?),
    };
    let absent = Vec::from_iter(world.filter(|rank| !seen.contains(rank)));
    let zombies = processes().flat_map(|process| &process.state.zombie_siblings);
    let zombie = zombies.max_by_key(|zombie| (zombie.signal, zombie.exit_code));
    let has_failed = zombie.is_some_and(|zombie| zombie.signal != 0 || zombie.exit_code != 0);
    let knows_world = processes().any(|process| process.record.world_size.is_some());
    if absent.is_empty() && (knows_world || !has_failed) {
        return None;
    }
    // Hosts have equally many ranks, so a few that are absent are not just on another host.
    let most_on_a_host = processes()
        .counts_by(|process| process.host)
        .into_values()
        .max()?;
    let has_unseen = processes().any(|process| process.state.unseen_siblings > 0);
    let has_gap = (job.iter().tuple_windows()).any(|(a, b)| {
        b.number - a.number > 1
            && snapshot.process_of(a.main).host == snapshot.process_of(b.main).host
    });
    let has_exited = |process: &proto::Process| {
        process
            .rank
            .is_some_and(|rank| absent.binary_search(&rank).is_ok())
    };
    let is_left = |one: &Process<'_>| has_exited(one.record);
    let was_recorded = processes()
        .any(|process| process.capture.processes.values().any(has_exited))
        && !snapshot.processes.iter().any(is_left);
    let is_local = absent.len() < most_on_a_host;
    // Where each rank has a shell of its own for a parent, one that was left out is nobody's sibling.
    let launchers = processes()
        .map(|process| (process.host, process.record.parent_pid))
        .unique()
        .count();
    // A worker that is still starting may not have set its rank yet.
    let may_get_rank = |sibling: &Process<'_>| {
        let main = &snapshot.threads[sibling.main];
        sibling.record.rank.is_none()
            && (main.reading.site.is_users
                || main.doing == Doing::Running
                || main.reading.chore().is_some())
    };
    let siblings = processes().filter_map(|process| process.parent).unique();
    let mut siblings = siblings.flat_map(|parent| &snapshot.processes[parent].children);
    let is_starting = siblings.any(|&one| may_get_rank(&snapshot.processes[one]));
    let sees_all = !has_unseen
        && !is_starting
        && launchers == processes().map(|process| process.host).unique().count();
    let has_launcher = processes().all(|process| process.parent.is_some());
    let is_dead =
        was_recorded || zombie.is_some() && (is_local || absent.len() == 1) || is_local && sees_all;
    let ranks = match absent.len() {
        0 => "a rank".into(),
        _ => wording::ranks(absent.iter().copied()),
    };
    let (has, is) = if absent.len() > 1 {
        ("have", "are")
    } else {
        ("has", "is")
    };
    let waiter = waiters.groups[0][0].1;
    let mut hang = if is_dead {
        let hang = Hang::new(
            snapshot,
            (HANG, "dead_rank"),
            waiter,
            format!("{ranks} {has} ended, and the others still wait."),
        );
        let death = match zombie {
            Some(zombie) => format!("Beside the other ranks, {}.", wording::death(zombie)),
            None if was_recorded => "It ended during the recording.".into(),
            None => "Its launcher has no such process now.".into(),
        };
        (hang
            .saying(death)
            .tentative_if(zombie.is_none() && !was_recorded && !(has_gap && has_launcher)))
        .advise("look in that rank's log, and in the kernel's for an out-of-memory kill")
    } else {
        let kind = if waiters.least_ns >= SURE_NS {
            HANG
        } else {
            UNDECIDED
        };
        let headline = format!("every rank in the dump waits, and {ranks} {is} not in it.");
        Hang::new(snapshot, (kind, "missing_ranks"), waiter, headline)
            .tentative_if(kind == HANG)
            .advise("dump all of the job's processes together, with --host for each of its hosts")
    };
    hang.rank = absent
        .first()
        .copied()
        .filter(|_| is_dead || absent.len() == 1);
    hang.ranks = absent;
    waiters.add_to(&mut hang);
    Some(hang)
}

/// Every rank waits, so those that wait elsewhere than the rest are suspect.
fn all_waiting(graph: &Graph<'_>, job: &[Rank], waiters: &Waiters<'_>) -> Option<Hang> {
    let (snapshot, threads, groups) = (graph.snapshot, &graph.snapshot.threads, &waiters.groups);
    let has_collective = !waiters.are_only_on_gpus();
    if job.len() == 1 && !has_collective {
        return None;
    }
    let is_sending =
        |id: ThreadId| threads[id].doing == Doing::Running && !threads[id].reading.has_python;
    let transfers = has_collective
        && waiters
            .threads()
            .any(|id| snapshot.siblings(id).any(is_sending));
    let (first, all_ranks) = (
        groups[0][0].1,
        Vec::from_iter(job.iter().map(|rank| rank.number)),
    );
    if groups.len() == 1 || transfers {
        let mut hang = match has_collective {
            false => stalls::endless_gpu_work(graph, first),
            true => {
                let is_stuck = !transfers && waiters.least_ns >= LONGEST_COLLECTIVE_NS;
                let kind = if is_stuck { HANG } else { UNDECIDED };
                let headline = match transfers {
                    true => "every rank is in a collective, and data seems to be moving.",
                    false => "every rank waits in the same collective, and none is at work on it.",
                };
                let hang = Hang::new(snapshot, (kind, "collective"), first, headline.into());
                hang.tentative_if(is_stuck && waiters.least_ns < SURE_NS)
                    .advise(match is_stuck {
                        true => {
                            "check the network, and compare the ranks' step counters with --locals"
                        }
                        false => LOOK_LONGER,
                    })
            }
        };
        (hang.rank, hang.ranks) = (None, all_ranks);
        waiters.add_to(&mut hang);
        return Some(hang);
    }
    let has_majority = groups[0].len() > groups[1].len();
    let on_gpu = groups
        .iter()
        .positions(|group| threads[group[0].1].doing == Doing::Gpu);
    if let Some(at) = on_gpu
        .exactly_one()
        .ok()
        .filter(|&at| at > 0 || !has_majority)
    {
        let mut hang = stalls::endless_gpu_work(graph, groups[at][0].1);
        waiters.add_to(&mut hang);
        return Some(hang);
    }
    // Of equally many, those that are past their loop are the likelier to have left it too soon.
    let is_leaving = |group: &Vec<(u32, ThreadId)>| {
        (threads[group[0].1].reading.collective.as_deref()).is_some_and(pytorch::ends_job)
    };
    let leaving = groups.iter().positions(is_leaving).exactly_one().ok();
    let odd = leaving
        .filter(|_| !has_majority)
        .unwrap_or(groups.len() - 1);
    let (rank, culprit) = groups[odd][0];
    let is_named = has_majority || leaving.is_some();
    let others = Vec::from_iter(
        (0..groups.len())
            .filter(|&at| at != odd)
            .map(|at| groups[at].clone()),
    );
    let headline = match is_named {
        true => format!(
            "{}, where the other ranks are not.",
            waiters.place(&groups[odd])
        ),
        false => format!(
            "the ranks wait in different places: {}.",
            waiters.place(&groups[odd])
        ),
    };
    let mut hang = Hang::new(snapshot, (HANG, "collective_mismatch"), culprit, headline)
        .saying(waiters.sentence(&others));
    hang.say(match is_named {
        true if threads[culprit].doing == Doing::Gpu => {
            "It has made other collectives than they have, or one of its kernels does not end."
        }
        true if !has_majority => {
            "It may have left its loop early, but no place has most of the ranks, so the others may be the ones that are wrong."
        }
        true => "It has skipped a collective, made another one, or left its loop early.",
        false => "No place has most of the ranks, so which of them is wrong is unknown.",
    });
    hang.rank = is_named.then_some(rank);
    hang.ranks = if is_named {
        groups[odd].iter().map(|one| one.0).collect()
    } else {
        all_ranks
    };
    hang.stuck_ns = waiters.least_ns;
    hang.threads.extend(waiters.threads());
    // Ranks that wait for their GPUs at different lines may only have long kernels.
    let has_gpu = waiters.threads().any(|id| threads[id].doing == Doing::Gpu);
    Some(
        hang.tentative_if(
            has_gpu && waiters.least_ns < SURE_NS
                || is_named && !(has_majority && groups.len() == 2),
        )
        .advise(SAME_COLLECTIVES),
    )
}
