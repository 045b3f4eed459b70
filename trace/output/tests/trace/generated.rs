//! Random jobs, and their captures: ranks whose loops compute, sleep, wait for threads and
//! children, exec, and feed a GPU. Each thread has code of its own, so a report shows what it was
//! charged.

use std::collections::BTreeMap;

use fastrand::Rng;
use profd_capture::model::*;
use profd_capture::proto;
use profd_capture::proto::record::Kind;

use crate::fixtures::*;

/// Every time is a multiple of this, which is also a sample's weight.
pub const TICK: u64 = 2 * MS;
const START_NS: u64 = 1000 * MS;
const TORCH: &str = "/env/site-packages/torch";

/// A capture, and what is true of its job.
#[derive(Default)]
pub struct Job {
    pub events: Vec<Event>,
    pub ranks: u64,
    pub has_steps: bool,
    pub has_gpu: bool,
    /// The whole steps of each rank, and their sum. With no steps, the length of the recording.
    pub steps: u64,
    pub total_ns: u64,
    /// By the file of its code, how long each thread lived.
    pub lives: BTreeMap<String, u64>,
    /// By label, the time of the loops at each of their lines, in whole steps.
    pub lines: BTreeMap<String, u64>,
    pub launcher: Option<u32>,
}

/// What a loop does for a while. Its function has the same name.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Act {
    Python,
    /// The same, over three lines of one function.
    Lines,
    Product,
    /// A layer of a library, and its node of the backward pass.
    Layer,
    Node,
    /// The user's Python, within a node.
    Hook,
    Optimizer,
    Garbage,
    Sleep,
    Ready,
    AwaitThread,
    AwaitChild,
    Launch,
}

#[rustfmt::skip]
const ALL: [Act; 13] = [
    Act::Python, Act::Lines, Act::Product, Act::Layer, Act::Node, Act::Hook, Act::Optimizer,
    Act::Garbage, Act::Sleep, Act::Ready, Act::AwaitThread, Act::AwaitChild, Act::Launch,
];

/// A program's thread.
#[derive(Clone, Copy)]
struct Actor {
    process: u32,
    thread: u32,
    pid: u32,
}

impl Actor {
    fn file(self) -> String {
        format!("t{}.py", self.thread)
    }

    fn at(self, function: &str, line: u32) -> Frame {
        python(function, &format!("/job/{}", self.file()), line)
    }
}

struct Writer {
    rng: Rng,
    job: Job,
    last_id: u32,
    place: StepPosition,
    /// The step is whole, or there are none.
    counts: bool,
    /// An ordinary user's capture does not say who woke a parent.
    sees_exits: bool,
}

pub fn job(seed: u64) -> Job {
    let mut rng = Rng::with_seed(seed);
    let job = Job {
        events: opening("node1", 0)[..2].to_vec(),
        ranks: [1, 1, 2, 3][rng.usize(..4)],
        has_steps: rng.u8(..3) > 0,
        has_gpu: rng.u8(..3) == 0,
        ..Job::default()
    };
    let mut writer = Writer {
        sees_exits: rng.bool(),
        rng,
        job,
        last_id: 0,
        place: StepPosition {
            cycle: 1,
            step: None,
        },
        counts: true,
    };
    writer.run();
    writer.job
}

impl Writer {
    fn run(&mut self) {
        let (ranks, rng) = (self.job.ranks as u32, &mut self.rng);
        let usual = Vec::from_iter((0..rng.usize(1..6)).map(|_| act(rng, 30)));
        let own = Vec::from_iter((0..ranks).map(|_| rng.bool().then(|| act(rng, 50))));
        let (odd, count) = (act(rng, 200), rng.u64(4..10));
        let (odd_at, exec_at) = (rng.u64(..2 * count), rng.u64(1..2 * count));
        let (is_cut_short, is_launched) = (rng.bool(), rng.bool());
        // As under Slurm, it has a rank of its own, in a world of launchers.
        let launcher_rank = (rng.u32(..5), ranks + 5);
        let launcher = is_launched.then(|| self.process(None, 0, Some(launcher_rank)));
        let parent = launcher.map_or(0, |launcher| launcher.pid);
        let mut loops =
            Vec::from_iter((0..ranks).map(|rank| self.process(None, parent, Some((rank, ranks)))));
        let mut now_ns = START_NS;
        for number in 0..count {
            let partial = self.job.has_steps && is_cut_short && number + 1 == count;
            self.counts = !partial;
            let mut ends_ns = Vec::new();
            for (rank, actor) in (0..).zip(&mut loops) {
                if number == exec_at {
                    *actor = self.process(Some(actor.pid), parent, Some((rank, ranks)));
                }
                self.enter(*actor, number);
                let extra = (number == odd_at && rank == 0).then_some(odd);
                let acts = usual.iter().copied().chain(own[rank as usize]).chain(extra);
                ends_ns.push(acts.fold(now_ns, |at_ns, act| self.act(*actor, act, at_ns)));
            }
            let end_ns = ends_ns.iter().max().unwrap() + TICK * u64::from(ranks > 1);
            for (&actor, &own_end_ns) in loops.iter().zip(&ends_ns) {
                self.enter(actor, number);
                if ranks > 1 {
                    self.meet(actor, own_end_ns, end_ns);
                }
                *self.job.lives.entry(actor.file()).or_default() += end_ns - now_ns;
                let step = Kind::Step(proto::Step {
                    process: actor.process,
                    number,
                    cycle: 1,
                    start_ns: now_ns,
                    end_ns,
                    partial,
                });
                (self.job.events).extend(self.job.has_steps.then_some(Event::Record(step)));
            }
            self.job.steps += u64::from(self.counts);
            self.job.total_ns += u64::from(self.counts) * (end_ns - now_ns);
            now_ns = end_ns;
        }
        self.place.step = None;
        if let Some(launcher) = launcher {
            let stack = [launcher.at("monitor", 1), native("clock_nanosleep")];
            self.wait(launcher, &stack, (START_NS, now_ns), None);
            self.job.launcher = Some(launcher.pid);
        }
        self.job.events.push(window(1, START_NS, now_ns));
        self.record(Kind::End(proto::End::default()));
    }

    fn enter(&mut self, Actor { process, .. }: Actor, number: u64) {
        self.place.step = self.job.has_steps.then_some(StepId { process, number });
    }

    fn record(&mut self, record: Kind) {
        self.job.events.push(Event::Record(record));
    }

    fn id(&mut self) -> u32 {
        self.last_id += 1;
        self.last_id
    }

    /// A new process or, with a pid, that one's next program. `rank` has its world's size.
    fn process(&mut self, pid: Option<u32>, parent_pid: u32, rank: Option<(u32, u32)>) -> Actor {
        let id = self.id();
        self.declare(proto::Process {
            id,
            pid: pid.unwrap_or(1000 + id),
            parent_pid,
            rank: rank.map(|rank| rank.0),
            world_size: rank.map(|rank| rank.1),
            allowed_cpus: 4,
            ..Default::default()
        })
    }

    fn declare(&mut self, process: proto::Process) -> Actor {
        let (id, pid, name) = (process.id, process.pid, "python".into());
        self.record(Kind::Process(Box::new(proto::Process { name, ..process })));
        self.thread(id, pid, Some(pid))
    }

    fn thread(&mut self, process: u32, pid: u32, tid: Option<u32>) -> Actor {
        let thread = self.id();
        self.record(Kind::Thread(proto::Thread {
            id: thread,
            process,
            tid: tid.unwrap_or(1000 + thread),
            name: "python".into(),
        }));
        Actor {
            process,
            thread,
            pid,
        }
    }

    fn charge(&mut self, line: &Frame, ns: u64) {
        let file = line.file.trim_start_matches("/job/");
        let label = format!("{} ({file}:{})", line.function, line.line);
        *self.job.lines.entry(label).or_default() += u64::from(self.counts) * ns;
    }

    fn compute(&mut self, actor: Actor, stack: &[Frame], (start_ns, end_ns): (u64, u64)) {
        let times = (start_ns..end_ns).step_by(TICK as usize);
        let samples = times.map(|ns| Event::Sample(sample(actor.thread, ns, stack, self.place)));
        self.job.events.extend(samples);
        let line = stack.iter().rfind(|one| one.file.starts_with("/job/"));
        self.charge(line.unwrap(), end_ns - start_ns);
    }

    fn wait(&mut self, actor: Actor, stack: &[Frame], times: (u64, u64), waker: Option<u32>) {
        let is_ready = stack.len() == 1;
        self.job.events.push(Event::Wait(Wait {
            autograd: Default::default(),
            thread: actor.thread,
            start_ns: times.0,
            end_ns: times.1,
            state: [WaitState::Blocked, WaitState::Runnable][usize::from(is_ready)],
            stack: stack.into(),
            outcome: Outcome::Complete,
            waker,
            place: self.place,
        }));
        self.charge(&stack[0], times.1 - times.0);
    }

    fn launch(&mut self, actor: Actor, line: &Frame, name: &str, (start_ns, end_ns): (u64, u64)) {
        let (correlation, place) = (self.id().into(), self.place);
        let Event::ApiCall(launch) = call(start_ns, "cudaLaunchKernel", correlation, place) else {
            unreachable!()
        };
        let work = gpu(
            start_ns,
            end_ns - start_ns,
            kernel(name),
            correlation,
            place,
        );
        let Event::GpuOp(work) = work else {
            unreachable!()
        };
        let in_node = [line.clone(), native(NODE)];
        self.job.events.extend([
            Event::ApiCall(ApiCall {
                thread: actor.thread,
                ..launch
            }),
            Event::GpuOp(GpuOp {
                process: actor.process,
                launch_stack: in_node[..1 + usize::from(name == "scatter")].into(),
                ..work
            }),
        ]);
    }

    /// A collective, which ends for all ranks together.
    fn meet(&mut self, actor: Actor, start_ns: u64, end_ns: u64) {
        let line = actor.at("reduce", 1);
        let stack = [
            line.clone(),
            native("c10d::Work::wait"),
            native("futex_wait"),
        ];
        self.wait(actor, &stack, (start_ns, end_ns), None);
        if self.job.has_gpu {
            self.launch(actor, &line, "ncclKernel_AllReduce", (start_ns, end_ns));
        }
    }

    /// Returns its end.
    fn act(&mut self, actor: Actor, (act, ticks): (Act, u64), start_ns: u64) -> u64 {
        let times @ (_, end_ns) = (start_ns, start_ns + ticks * TICK);
        let function = format!("{act:?}").to_lowercase();
        let line = actor.at(&function, 1);
        let torch = |function, file| python(function, &format!("{TORCH}/{file}"), 9);
        let backward = torch("backward", "autograd/graph.py");
        let kernel = native("a_kernel");
        let below = match act {
            Act::Python | Act::Launch | Act::Ready | Act::Lines => vec![],
            Act::Product => vec![native("at::_ops::mm::call"), native("sgemm")],
            Act::Layer => {
                let layer = torch("_call_impl", "nn/modules/module.py");
                vec![layer, native("at::_ops::index::call"), kernel]
            }
            Act::Node => vec![backward, native(NODE), kernel],
            Act::Hook => vec![backward, native(NODE), actor.at("on_gradient", 1)],
            Act::Optimizer => {
                let step = torch("step", "optim/sgd.py");
                vec![step, native("at::_ops::add::call"), kernel]
            }
            Act::Garbage => vec![frame(FrameKind::Interpreter, "gc_collect_main")],
            Act::Sleep => vec![native("clock_nanosleep")],
            Act::AwaitThread => vec![frame(FrameKind::Kernel, "futex_wait")],
            Act::AwaitChild => vec![frame(FrameKind::Kernel, "do_wait")],
        };
        let stack = [vec![line.clone()], below].concat();
        match act {
            Act::Lines => (0..ticks).for_each(|tick| {
                let (at_ns, line) = (start_ns + tick * TICK, 1 + tick as u32 % 3);
                self.compute(actor, &[actor.at(&function, line)], (at_ns, at_ns + TICK));
            }),
            Act::Sleep | Act::Ready => self.wait(actor, &stack, times, None),
            Act::AwaitThread | Act::AwaitChild => {
                let waker = self.helper(actor, act == Act::AwaitChild, times);
                self.wait(actor, &stack, times, waker);
            }
            _ => self.compute(actor, &stack, times),
        }
        if self.job.has_gpu {
            // Some work overlaps, on other streams.
            let (name, streams) = match act {
                Act::Launch | Act::Product => ("gemm", 1),
                Act::Node => ("scatter", 3),
                _ => return end_ns,
            };
            (0..streams).for_each(|_| self.launch(actor, &line, name, times));
        }
        end_ns
    }

    /// A thread or a child that lives only so long. Returns it as a waker.
    fn helper(&mut self, parent: Actor, is_child: bool, times: (u64, u64)) -> Option<u32> {
        let helper = match is_child {
            true => self.process(None, parent.pid, None),
            false => self.thread(parent.process, parent.pid, None),
        };
        self.compute(helper, &[helper.at("help", 1)], times);
        self.job.lives.insert(helper.file(), times.1 - times.0);
        if !is_child {
            return Some(helper.thread);
        }
        let stranger = proto::Process {
            id: self.id(),
            pid: helper.pid,
            only_woke: true,
            ..Default::default()
        };
        self.sees_exits.then(|| self.declare(stranger).thread)
    }
}

const NODE: &str = "autograd::engine::evaluate_function: IndexBackward0";

/// With its length in ticks.
fn act(rng: &mut Rng, most_ticks: u64) -> (Act, u64) {
    (ALL[rng.usize(..ALL.len())], rng.u64(1..most_ticks))
}
