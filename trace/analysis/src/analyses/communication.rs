//! Time in collectives that no one late rank explains: a slow link, ranks that take turns at being
//! late, gradients that are reduced too often, a pipeline's bubble, and transfers that nothing hides.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use profd_capture::names;
use profd_frameworks::cause::{Cause, Phase};
use profd_frameworks::is_communication;
use profd_frameworks::known::pytorch;
use wildmatch::WildMatch;

use super::ranks::components;
use crate::aggregates::{COMMUNICATION, Group, Starved, SteppingProcess};
use crate::findings::blocking_time::{BlockingTime, MIN_GAIN};
use crate::findings::hotspot::{Hotspot, sentence};
use crate::findings::{Analysis, Finding, Precedence};
use crate::replay::{Model, Role, Scenario, Task, What, balance};
use crate::site::NOWHERE;
use crate::units;

/// Every job of several ranks communicates, and its ranks are never quite even. Up to these shares
/// of a step, that is ordinary.
const ORDINARY_ON_GPU: f64 = 0.2;
const ORDINARY_ON_CPU: f64 = 0.4;
const JITTER_ON_CPU: f64 = 0.15;
/// Leaves a collective its ranks' wait for each other, which removing it would not.
const NO_TRANSFER: f32 = f32::EPSILON;

/// The model's tasks must be labelled with these: the calls that reduce DDP's gradients.
pub fn patterns() -> Vec<What> {
    Vec::from(pytorch::GRADIENT_REDUCERS.map(|glob| What::Symbol(WildMatch::new(glob))))
}

pub struct Communication;

impl Analysis for Communication {
    fn examine_job(
        &self,
        model: &Model<'_>,
        blocking_times: &[BlockingTime<'_>],
    ) -> Vec<(usize, Finding)> {
        let [link, turns, mut rest] =
            [slow_link, in_turns, exposed].map(|find| find(model, blocking_times));
        // Other ranks wait for those on a slow link, which is the same time over again.
        rest.take_if(|rest| {
            link.as_ref()
                .is_some_and(|link| link.1.step_ns > rest.1.step_ns / 2.0)
        });
        [link, turns, rest].into_iter().flatten().collect()
    }
}

/// A finding that claims `ns` of a stepping process's communication. `headline` gets the place or
/// the kernel that has most of it.
fn claim(
    blocking: &BlockingTime<'_>,
    ns: f64,
    scenario: Scenario,
    headline: impl FnOnce(&str) -> String,
) -> Finding {
    let kernels = blocking.gpu_work(is_communication);
    let group = match blocking.device {
        Some(_) => Group::of(&kernels),
        None => on_cpu(blocking),
    };
    let hotspot = Hotspot::main(blocking, &group, Cause::Communication);
    let site = &hotspot.site;
    let kernel = costliest_collective(blocking.stepper).filter(|_| site.line.is_none());
    let (place, name) = kernel.map_or(("at", site.name()), |kernel| ("in", kernel));
    let headline = headline(&format!("{place} {name}"));
    let group = Group { ns, ..group };
    let mut finding = Finding::new(blocking, Cause::Communication, &group, site, headline);
    finding.name = name.to_owned();
    finding.is_about_all_ranks = true;
    finding.scenario = Some(Arc::new(scenario));
    (finding.evidence).extend(hotspot.evidence().filter(|_| site.line.is_some()));
    finding
}

/// The kernel's name, without its parameters.
fn costliest_collective<'a>(stepper: &'a SteppingProcess<'_>) -> Option<&'a str> {
    let mut sums = BTreeMap::<&str, f64>::new();
    for ((_, _, name), amount) in stepper
        .gpu
        .iter()
        .filter(|(key, _)| is_communication(&key.2))
    {
        *sums.entry(name).or_default() += amount.ns;
    }
    let (name, _) = sums.into_iter().max_by(|a, b| a.1.total_cmp(&b.1))?;
    Some(name.rsplit_once('(').map_or(name, |(name, _)| name))
}

fn on_cpu<'a>(blocking: &BlockingTime<'a>) -> Group<'a> {
    blocking.own(|entry, _| entry.phase == Phase::Communication)
}

fn rank_numbers(blocking_times: &[BlockingTime<'_>], steppers: &[usize]) -> Vec<u64> {
    let ranks = steppers
        .iter()
        .filter_map(|&at| blocking_times[at].stepper.rank());
    Vec::from_iter(ranks.map(u64::from))
}

fn slow_link(model: &Model<'_>, blocking_times: &[BlockingTime<'_>]) -> Option<(usize, Finding)> {
    let link = model.aggregates.slow_link.as_ref()?;
    let blocking = &blocking_times[link.steppers[0]];
    let mut scenario = model.scenario(|_| 1.0);
    for (row, task) in &model.kernels {
        let share = link.shares.get(&(row.stepper as usize, row.kind));
        scenario.kept[*task as usize] = share.map_or(1.0, |&share| share as f32);
    }
    let known = (blocking.stepper.collectives.get(&link.name)).and_then(|one| one.0.as_deref());
    let group = known
        .map(|one| one.group.to_string())
        .filter(|name| !name.is_empty());
    let mut numbers = rank_numbers(blocking_times, &link.steppers);
    numbers.sort_unstable();
    let ranks = units::shorten(&names::number_ranges(numbers.iter().copied()), 40);
    let name = match &group {
        Some(group) => format!("process group {group} (ranks {ranks})"),
        None => format!("ranks {ranks}"),
    };
    let scale = blocking.steps / blocking.stepper.steps();
    let headline = |_: &str| format!("Transfers are slow in {name}, although no rank is late.");
    let mut finding = claim(
        blocking,
        scale * (link.ns - link.usual_ns),
        scenario,
        headline,
    );
    finding.remark(format!(
        "After the last rank has come they take {}, and the same transfers in other groups take {}.",
        blocking.cost(scale * link.ns),
        blocking.cost(scale * link.usual_ns),
    ));
    let others = link.shares.keys().map(|key| key.0);
    let others = Vec::from_iter(others.filter(|at| !link.steppers.contains(at)));
    let others = BTreeSet::from_iter(rank_numbers(blocking_times, &others));
    if !others.is_empty() {
        let others = units::shorten(&names::number_ranges(others), 40);
        finding.remark(format!(
            "Transfers are slow for ranks {others} too, and the gain is that of fixing all."
        ));
    }
    if known.is_none_or(|one| one.bytes.is_none()) {
        finding.is_tentative = true;
        finding.remark("No record gives their sizes, so this group may only be sending more.");
    }
    let finding = Finding {
        kind: "slow_link",
        precedence: Precedence::Straggler,
        name,
        group,
        ranks: numbers,
        advice: "test the links between those ranks (nccl-tests, NCCL_DEBUG=INFO), and check where the ranks are placed",
        ..finding
    };
    Some((link.steppers[0], finding))
}

/// Even the rank that waits least waits much, so no one rank is the late one.
fn in_turns(model: &Model<'_>, blocking_times: &[BlockingTime<'_>]) -> Option<(usize, Finding)> {
    let arrivals = &model.aggregates.arrivals;
    let share = |at: usize| arrivals[at].waited_ns / blocking_times[at].stepper.total_ns().max(1.0);
    let matched = (0..arrivals.len()).filter(|&at| arrivals[at].matched > 0);
    let index = matched.min_by(|&a, &b| share(a).total_cmp(&share(b)))?;
    let blocking = &blocking_times[index];
    // Ranks on a busy machine take turns at being last, and do nothing differently.
    let is_starved = blocking_times
        .iter()
        .any(|one| one.own_ns < 0.9 * one.total_ns);
    if is_starved
        || blocking.stepper.is_pipeline()
        || share(index) < blocking.device.map_or(JITTER_ON_CPU, |_| MIN_GAIN)
    {
        return None;
    }
    let (scenario, task) = balance::spread_evenly(model)?;
    // If evenness gains little, the waits are left for the finding about communication.
    let prediction = model
        .predict(&scenario, None)
        .swap_remove(model.member_of(index)?);
    if prediction.gain.ns < MIN_GAIN * prediction.replayed_ns {
        return None;
    }
    let site = &model.sites[task.label.site];
    let cause = match task.role {
        Role::Work => Cause::Operator,
        _ if site.phase == Phase::Data => Cause::Loader,
        Role::Run => site.cause,
        _ => site.wait,
    };
    let what = match task.role {
        Role::Work => format!(
            "the kernel {} runs for longer",
            model.names[task.name as usize]
        ),
        _ if task.label.site == NOWHERE => {
            "the loop takes longer, where nothing was recorded".into()
        }
        // That has a finding of its own.
        _ if cause.is_chore() => return None,
        _ => format!("{} for longer", sentence(site, cause)),
    };
    let headline = |_: &str| {
        format!(
            "The straggler changes: the ranks take turns at being last, and in the last one {what}."
        )
    };
    let mut finding = claim(
        blocking,
        share(index) * blocking.total_ns,
        scenario,
        headline,
    );
    let most = (arrivals.iter().max_by_key(|one| one.last))
        .filter(|one| 4 * one.last <= 3 * one.matched)?;
    finding.evidence = vec![format!(
        "No rank comes last more than {} of {} times. The gain is that of spreading each step's work evenly.",
        most.last, most.matched,
    )];
    let finding = Finding {
        kind: "straggler",
        cause,
        precedence: Precedence::Straggler,
        name: site
            .line
            .as_ref()
            .map_or("each rank in turn", |line| &line.label)
            .into(),
        function: String::new(),
        line: site.line.clone(),
        advice: "give the ranks equal work in each step (batch by length, or pack sequences), and have them pause in the same steps",
        ..finding
    };
    Some((index, finding))
}

/// Communication that compute does not hide, on the rank that waits least for those of its
/// component.
fn exposed(model: &Model<'_>, blocking_times: &[BlockingTime<'_>]) -> Option<(usize, Finding)> {
    let share = |&index: &usize| {
        let blocking = &blocking_times[index];
        let ns = match blocking.device {
            Some(device) => device.in_steps()[COMMUNICATION],
            None => on_cpu(blocking).ns - model.aggregates.arrivals[index].waited_ns,
        };
        (index, ns / blocking.total_ns)
    };
    let least = components(model.aggregates)
        .into_iter()
        .filter_map(|ranks| {
            let (index, share) = ranks.iter().map(share).min_by(|a, b| a.1.total_cmp(&b.1))?;
            Some((index, share, ranks))
        });
    let (index, share, ranks) = least.max_by(|a, b| a.1.total_cmp(&b.1))?;
    let (blocking, ns) = (
        &blocking_times[index],
        share * blocking_times[index].total_ns,
    );
    let (rounds, _) = rounds_of_gradients(model, 0);
    if rounds > 1 && share >= MIN_GAIN {
        return Some((index, too_many_rounds(model, blocking, ns, rounds)));
    }
    let is_starved = blocking.own_ns < 0.8 * blocking.total_ns;
    if is_starved || share < blocking.device.map_or(ORDINARY_ON_CPU, |_| ORDINARY_ON_GPU) {
        return None;
    }
    if blocking.stepper.is_pipeline() {
        return Some((index, bubble(model, blocking, ns)));
    }
    let scenario = model.scenario(|task| {
        if communicates(model, task) {
            NO_TRANSFER
        } else {
            1.0
        }
    });
    let headline =
        |place: &str| format!("Communication is not hidden by compute, most of all {place}.");
    let mut finding = claim(blocking, ns, scenario, headline);
    let numbers = names::number_ranges(rank_numbers(blocking_times, &ranks));
    if ranks.len() < blocking_times.len() && !numbers.is_empty() {
        let numbers = units::shorten(&numbers, 40);
        finding.remark(format!(
            "That is in ranks {numbers}, which share no collective with the rest."
        ));
    }
    if blocking_times.len() == 1 {
        finding
            .remark("It may be waiting for a slower rank, which a report on all ranks would show.");
    }
    Some((index, finding))
}

fn communicates(model: &Model<'_>, task: &Task) -> bool {
    matches!(task.role, Role::Transfer | Role::Collective)
        || task.role == Role::Run && model.sites[task.label.site].phase == Phase::Communication
}

fn reduces_gradients(model: &Model<'_>, task: &Task) -> bool {
    let is_all_reduce = || model.names[task.name as usize].contains("AllReduce");
    task.label.matches != 0
        && communicates(model, task)
        && (task.role != Role::Transfer || is_all_reduce())
}

/// How many backward passes reduce their gradients in a member's median step, and the indices of the
/// tasks that do so before the last such pass of their step.
fn rounds_of_gradients(model: &Model<'_>, member: usize) -> (usize, Vec<usize>) {
    let own = (model.graph.tasks.iter().enumerate())
        .filter(|(_, task)| model.lanes[task.lane as usize].member == member);
    let is_on_gpu = own.clone().any(|(_, task)| task.role == Role::Transfer);
    let mut tasks = Vec::from_iter(own.filter(|(_, task)| match is_on_gpu {
        true => matches!(task.role, Role::Work | Role::Transfer),
        false => model.is_of_loop(task),
    }));
    tasks.sort_by(|a, b| a.1.start_ns.total_cmp(&b.1.start_ns));
    let (mut counts, mut rounds) = (Vec::new(), 0);
    let (mut early, mut latest) = (Vec::new(), Vec::new());
    let (mut has_forward, mut is_new) = (false, false);
    for (id, task) in tasks {
        let site = &model.sites[task.label.site];
        if reduces_gradients(model, task) {
            if std::mem::take(&mut is_new) {
                rounds += 1;
                early.append(&mut latest);
            }
            latest.push(id);
        } else if site.phase == Phase::Optimizer && rounds > 0 {
            counts.push(std::mem::take(&mut rounds));
            latest.clear();
        } else if is_on_gpu {
            // Work between two buckets, such as a copy, can pass for a forward pass.
            is_new |= site.node.is_some() && std::mem::take(&mut has_forward);
            has_forward |= site.phase == Phase::Forward;
        } else {
            is_new |= site.phase == Phase::Forward && site.is_in_model;
        }
    }
    counts.sort_unstable();
    // A short update may have no sample, which joins two steps. No update at all says nothing.
    let steps = model
        .members
        .get(member)
        .map_or(0.0, |one| one.window.steps);
    let most = (counts.iter().sum::<usize>() + rounds) as f64 / steps.max(1.0);
    let median = counts.get(counts.len() / 2);
    (
        median.map_or(0, |&count| count.min(most.round() as usize)),
        early,
    )
}

fn too_many_rounds(
    model: &Model<'_>,
    blocking: &BlockingTime<'_>,
    ns: f64,
    rounds: usize,
) -> Finding {
    let kept = 1.0 / rounds as f64;
    // On a CPU, the threads that do the transfers also keep the loop from running.
    let [own_ns, others_ns] =
        [Starved::OwnThreads, Starved::OtherPrograms].map(|by| blocking.starved(by).ns);
    let crowded = own_ns / (own_ns + others_ns).max(1.0);
    let mut scenario = model.scenario(|task| match task.role {
        Role::Transfer => 1.0,
        _ if reduces_gradients(model, task) => kept as f32,
        Role::Ready if task.label.matches != 0 => kept as f32,
        Role::Ready if blocking.device.is_none() => (1.0 - crowded * (1.0 - kept)) as f32,
        _ => 1.0,
    });
    // On a GPU the rounds can be told apart, and the last stays as long as it is.
    let members = (0..model.members.len()).filter(|_| blocking.device.is_some());
    (members.flat_map(|member| rounds_of_gradients(model, member).1))
        .for_each(|id| scenario.kept[id] = 0.0);
    let headline = |place: &str| {
        format!(
            "Gradients are reduced {rounds} times in each step, {place}, where once is enough: no_sync is missing."
        )
    };
    Finding {
        advice: "run each micro-batch but the last under model.no_sync(), or under accelerator.accumulate(model)",
        ..claim(blocking, (1.0 - kept) * ns, scenario, headline)
    }
}

fn bubble(model: &Model<'_>, blocking: &BlockingTime<'_>, ns: f64) -> Finding {
    let mut scenario = model.scenario(|_| 1.0);
    for (row, task) in &model.kernels {
        if model.aggregates.steppers[row.stepper as usize].is_point_to_point(row.name) {
            scenario.kept[*task as usize] = 0.0;
        }
    }
    let headline = |place: &str| {
        format!("The pipeline has a bubble: even its busiest stage waits for the others, {place}.")
    };
    Finding {
        kind: "pipeline_bubble",
        advice: "use more micro-batches, fewer stages, or an interleaved or zero-bubble schedule",
        ..claim(blocking, ns, scenario, headline)
    }
}
