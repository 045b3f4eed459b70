//! The chain of work that a step had to wait for. Going back from the end of the last step, each
//! task leads to the last thing that it waited for, on any thread, stream or rank.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::graph::{Role, Task, TaskId};
use super::model::{Lane, LaneKind, Model};
use crate::Error;
use crate::aggregates::SteppingProcess;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Activity {
    Cpu,
    Gpu,
    Communication,
    /// For a timer, a disk, the GIL or a CPU, or for GPU work to start.
    Waiting,
    /// A wait for something that the recording does not show.
    Unknown,
}

/// What holds the step up for a while.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Holder {
    /// A thread or a stream, such as `rank 1: training loop`.
    pub lane: Arc<str>,
    pub activity: Activity,
    /// A line, an operator or a kernel. Empty if none is known.
    pub name: Arc<str>,
    /// Such as `sleeps`.
    pub doing: &'static str,
}

pub struct CriticalPath {
    /// None in a recording with no steps.
    pub step: Option<u64>,
    /// Only the start of the step was replayed, as it has too many events.
    pub is_cut: bool,
    /// In order of time. Their nanoseconds add up to the step.
    pub pieces: Vec<(Holder, f64)>,
}

/// A point in a task, on the clock of that task's capture.
#[derive(Clone, Copy)]
struct Cursor {
    task: TaskId,
    ns: f64,
}

impl CriticalPath {
    /// The paths of the slowest rank's steps: first that of a usual step, and then of the others
    /// that are `wanted` and were replayed. If `model` lacks that rank, another is built.
    pub fn all(model: &Model<'_>, wanted: impl Fn(u64) -> bool) -> Result<Vec<Self>, Error> {
        let steppers = &model.aggregates.steppers;
        let slowest = SteppingProcess::slowest(steppers);
        let model = match slowest.filter(|&at| model.member_of(at).is_none()) {
            Some(slowest) => &Model::of(model.aggregates, &[slowest], &[])?,
            None => model,
        };
        let member = slowest.and_then(|at| model.member_of(at)).unwrap_or(0);
        let Some(window) = model.members.get(member).map(|one| &one.window) else {
            return Ok(Vec::new());
        };
        let stepper = &steppers[window.stepper];
        let periods = &stepper.periods[window.periods.clone()];
        // The outer steps tell least, as the model lacks what went before and what they held up.
        let usual = (1..periods.len().saturating_sub(1))
            .min_by_key(|&at| periods[at].ns().abs_diff(stepper.median_ns))
            .unwrap_or(0);
        let mut steps = Vec::from_iter(walk(model, member).into_iter().enumerate());
        steps.retain(|&(at, _)| at == usual || wanted(periods[at].number));
        steps.sort_by_key(|&(at, _)| at != usual);
        let mut titles = BTreeMap::new();
        let paths = steps.into_iter().map(|(at, pieces)| {
            let pieces = pieces.into_iter().map(|(id, ns)| {
                let task = &model.graph[id];
                let title = || title(model, &model.lanes[task.lane as usize]);
                let lane = titles.entry(task.lane).or_insert_with(title);
                (holder(model, task, Arc::clone(lane)), ns)
            });
            Self {
                step: stepper.has_steps.then_some(periods[at].number),
                is_cut: window.steps < 1.0,
                pieces: pieces.collect(),
            }
        });
        Ok(paths.collect())
    }
}

/// For each of the member's steps, the tasks on its path in order, each with its time on the path.
///
/// One walk covers all steps. So it stays with a stream or a loader's worker that runs behind or
/// ahead of the loop for as long as that sets the pace.
fn walk(model: &Model<'_>, member: usize) -> Vec<Vec<(TaskId, f64)>> {
    let (graph, last_awaited) = (&model.graph, model.graph.last_awaited());
    let member_of = |id: TaskId| model.lanes[graph[id].lane as usize].member;
    let (mut steps, mut reached) = (Vec::new(), None);
    for ends in model.members[member].boundaries.windows(2).rev() {
        let mut cursor = reached.unwrap_or(Cursor {
            task: ends[1],
            ns: graph[ends[1]].end_ns,
        });
        let (mut left_ns, mut pieces) = (graph[ends[1]].end_ns - graph[ends[0]].end_ns, Vec::new());
        reached = loop {
            let awaited = last_awaited(cursor.task);
            // Between two ranks, a lag is the difference of their clocks. Otherwise it is a latency.
            let (ready_ns, offset_ns) = match awaited {
                Some(one) if member_of(one.task) != member_of(cursor.task) => {
                    (graph.recorded_ns(one), one.lag_ns)
                }
                Some(one) => (graph.recorded_ns(one) - one.lag_ns.max(0.0), 0.0),
                None => (graph[cursor.task].start_ns, 0.0),
            };
            let own_ns = (cursor.ns - ready_ns).max(0.0).min(left_ns);
            pieces.extend((own_ns > 0.0).then_some((cursor.task, own_ns)));
            (cursor.ns, left_ns) = (cursor.ns - own_ns, left_ns - own_ns);
            match awaited {
                _ if left_ns <= 0.0 => break Some(cursor),
                Some(one) => (cursor.task, cursor.ns) = (one.task, cursor.ns - offset_ns),
                None => {
                    pieces.push((ends[0], left_ns));
                    break None;
                }
            }
        };
        pieces.reverse();
        steps.push(pieces);
    }
    steps.reverse();
    steps
}

fn holder(model: &Model<'_>, task: &Task, lane: Arc<str>) -> Holder {
    const UNSEEN: &str = "does something that was not recorded";
    const UNRECORDED: &str = "waits for something that was not recorded";
    let site = &model.sites[task.label.site];
    let line = site.line.as_ref().map(|line| &line.label);
    let name = match task.role {
        Role::Work | Role::Transfer => Some(&model.names[task.name as usize]),
        Role::Delay | Role::Instant | Role::Ready => None,
        _ => [
            line,
            site.node.as_ref(),
            site.callee.as_ref(),
            site.label.as_ref(),
        ]
        .into_iter()
        .flatten()
        .next(),
    };
    let (activity, doing) = match task.role {
        Role::Run if name.is_none() => (Activity::Unknown, UNSEEN),
        Role::Run => (Activity::Cpu, "runs"),
        Role::Work => (Activity::Gpu, "runs"),
        Role::Transfer | Role::Collective if task.is_unexplained => (
            Activity::Communication,
            "communicates, or waits for a rank that was not matched",
        ),
        Role::Transfer | Role::Collective => (Activity::Communication, "communicates"),
        Role::Instant => (Activity::Unknown, UNRECORDED),
        _ if task.is_unexplained && task.role == Role::Delay => (Activity::Unknown, UNRECORDED),
        Role::Delay => (Activity::Waiting, "is between kernels"),
        Role::Ready => (Activity::Waiting, "waits for a CPU"),
        Role::Gil => (Activity::Waiting, "waits for the GIL"),
        Role::Sync => (Activity::Waiting, "is in a call that waits for the GPU"),
        Role::HandOff => (Activity::Unknown, UNSEEN),
        Role::Sleep | Role::Wait => (Activity::Waiting, site.wait.wording().verb),
    };
    Holder {
        lane,
        activity,
        name: name.cloned().unwrap_or_default(),
        doing,
    }
}

fn title(model: &Model<'_>, lane: &Lane) -> Arc<str> {
    let steppers = &model.aggregates.steppers;
    let stepper = &steppers[model.members[lane.member].window.stepper];
    let (capture, (first, second)) = (stepper.capture, lane.key);
    let what = match lane.kind {
        LaneKind::Loop if stepper.has_steps => "training loop".into(),
        LaneKind::Stream => format!("GPU {first}, stream {second}"),
        LaneKind::Supplier => format!("worker {second}"),
        LaneKind::Loop | LaneKind::Helper | LaneKind::Thread => {
            let mut threads = capture.threads.values();
            let thread = threads.rfind(|one| (capture.pid_of(one.process), one.tid) == lane.key);
            match thread.map_or("", |one| &one.name) {
                "" => format!("thread {second}"),
                name if name.starts_with("thread ") => name.into(),
                name => format!("thread {second} ({name})"),
            }
        }
    };
    match steppers.len() {
        1 => what.into(),
        _ => format!("{}: {what}", stepper.title()).into(),
    }
}
