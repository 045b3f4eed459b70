//! Changes that even the ranks out.

use rustc_hash::FxHashMap;

use super::graph::{Role, Task};
use super::model::Model;
use super::prediction::Scenario;

/// A rank that takes work over gets at most this many times its own.
const MOST_GROWTH: f64 = 4.0;

/// What ranks are compared by: whether it is the loop's, and a function, a wait or a kernel.
type Work<'a> = (bool, Role, &'a str);

fn work<'a>(model: &'a Model<'_>, task: &Task) -> Option<Work<'a>> {
    let (is_loop, function) = (model.is_of_loop(task), || {
        model.sites[task.label.site].function()
    });
    let (role, name) = match task.role {
        Role::Work => (task.role, &*model.names[task.name as usize]),
        Role::Ready | Role::Gil => (task.role, ""),
        Role::Run | Role::Sleep => (Role::Run, function()),
        Role::Wait if is_loop => (task.role, function()),
        _ => return None,
    };
    Some((is_loop, role, name))
}

/// By key, the time of each member.
fn totals<K: Eq + std::hash::Hash>(
    model: &Model<'_>,
    key: impl Fn(&Task) -> Option<K>,
) -> FxHashMap<K, Vec<f64>> {
    let mut totals = FxHashMap::<_, Vec<f64>>::default();
    for (task, key) in model
        .graph
        .tasks
        .iter()
        .filter_map(|task| Some((task, key(task)?)))
    {
        let all = totals
            .entry(key)
            .or_insert_with(|| vec![0.0; model.members.len()]);
        all[model.lanes[task.lane as usize].member] += task.ns();
    }
    totals
}

fn with_shares(model: &Model<'_>, kept: impl FnMut(&Task) -> f32) -> Scenario {
    let mut scenario = model.scenario(kept);
    scenario.frees_suppliers = model.cuts_a_wait_for_input(&scenario, |kept| kept < 0.9);
    scenario
}

/// The `slow` stepping processes spend no longer on each function, wait and kernel than the others
/// do at the median. None unless some of both are modelled.
pub fn as_fast_as_others(model: &Model<'_>, slow: &[usize]) -> Option<Scenario> {
    let is_slow =
        Vec::from_iter((model.members.iter()).map(|one| slow.contains(&one.window.stepper)));
    if !is_slow.contains(&true) || !is_slow.contains(&false) {
        return None;
    }
    let shares = totals(model, |task| work(model, task))
        .into_iter()
        .map(|(key, all)| {
            let all = (all.iter().zip(&model.members)).map(|(ns, one)| ns / one.window.steps);
            let others = all.clone().zip(&is_slow).filter(|one| !one.1);
            let mut others = Vec::from_iter(others.map(|one| one.0));
            others.sort_by(f64::total_cmp);
            let usual_ns = others[others.len() / 2].midpoint(others[(others.len() - 1) / 2]);
            (
                key,
                Vec::from_iter(all.map(|ns| (usual_ns / ns).min(1.0) as f32)),
            )
        });
    let shares = FxHashMap::from_iter(shares);
    let mut scenario = with_shares(model, |task| {
        let member = model.lanes[task.lane as usize].member;
        let key = work(model, task).filter(|_| is_slow[member]);
        key.map_or(1.0, |key| shares[&key][member])
    });
    release_followers(model, slow, &mut scenario);
    Some(scenario)
}

/// No record ties a pipeline's receive to its send, and a large job has ranks that are not modelled.
/// What a rank spends in such waits, beyond what the `slow` ones do, is taken for a wait for those.
pub fn release_followers(model: &Model<'_>, slow: &[usize], scenario: &mut Scenario) {
    let member_of = |task: &Task| model.lanes[task.lane as usize].member;
    let communicates = |task: &Task| matches!(task.role, Role::Transfer | Role::Collective);
    // For each member, all of its own time in communication, and the part that is unexplained.
    let mut sums = vec![(0.0, 0.0); model.members.len()];
    for task in model.graph.tasks.iter().filter(|task| communicates(task)) {
        let sum = &mut sums[member_of(task)];
        let ns = task.own_ns / model.members[member_of(task)].window.steps;
        *sum = (
            sum.0 + ns,
            sum.1 + if task.is_unexplained { ns } else { 0.0 },
        );
    }
    let of_slow = slow.iter().filter_map(|&at| model.member_of(at));
    let Some(usual_ns) = of_slow.map(|at| sums[at].0).reduce(f64::max) else {
        return;
    };
    for (task, kept) in model.graph.tasks.iter().zip(&mut scenario.kept) {
        if communicates(task) && task.is_unexplained {
            let (all_ns, unexplained_ns) = sums[member_of(task)];
            let share = 1.0 - (all_ns - usual_ns).max(0.0) / unexplained_ns.max(1.0);
            // Removing it would also end its wait for the ranks that are modelled.
            *kept = kept.min((share as f32).max(f32::EPSILON));
        }
    }
}

/// Ranks that have more or less of some work than usual in a step share the difference evenly. Also
/// gives the longest task of the work that is most uneven.
pub fn spread_evenly<'a>(model: &'a Model<'_>) -> Option<(Scenario, &'a Task)> {
    let key = |task: &Task| {
        Some((
            model.step_of(task)?,
            work(model, task).filter(|work| work.1 != Role::Ready)?,
        ))
    };
    let sums = totals(model, |task| Some(key(task)?.1));
    let mut excesses = FxHashMap::<_, f64>::default();
    let shares = totals(model, key).into_iter().map(|((step, work), all)| {
        let usual = (sums[&work].iter().zip(&model.members))
            .map(|(ns, one)| ns / (one.boundaries.len() - 1) as f64);
        let extras = Vec::from_iter(all.iter().zip(usual).map(|(ns, usual_ns)| ns - usual_ns));
        let mean_ns = extras.iter().sum::<f64>() / extras.len() as f64;
        if work.0 || work.1 == Role::Work {
            *excesses.entry(work).or_default() +=
                extras.iter().fold(mean_ns, |a, &b| a.max(b)) - mean_ns;
        }
        let share = |(ns, extra_ns): (&f64, f64)| {
            ((ns - extra_ns + mean_ns) / ns.max(1.0)).clamp(0.0, MOST_GROWTH) as f32
        };
        (
            (step, work),
            Vec::from_iter(all.iter().zip(extras).map(share)),
        )
    });
    let shares = FxHashMap::from_iter(shares);
    // A loop that polls or idles for as long as its GPU works is only a symptom.
    let weight = |(work, ns): (&Work<'_>, &f64)| if work.1 == Role::Work { 2.0 * ns } else { *ns };
    let (most, _) = excesses
        .iter()
        .max_by(|&a, &b| weight(a).total_cmp(&weight(b)))?;
    let tasks = model
        .graph
        .tasks
        .iter()
        .filter(|task| work(model, task) == Some(*most));
    let longest = tasks.max_by(|a, b| a.ns().total_cmp(&b.ns()))?;
    let scenario = with_shares(model, |task| {
        key(task).map_or(1.0, |key| {
            shares[&key][model.lanes[task.lane as usize].member]
        })
    });
    Some((scenario, longest))
}
