//! `whatif` and the gains of findings, on made-up jobs whose answers are easy to work out.

use profd_analysis::Recording;
use profd_analysis::replay::Faster;
use profd_capture::model::*;
use profd_capture::proto::{self, record::Kind};
use profd_output::report::{self, View};
use serde_json::{Value, json};

use crate::fixtures::*;
use crate::readers::rows;
use crate::traces::{Trace, open_all};

const STEPS: u64 = 20;
const ALL_REDUCE: &str = "ncclDevKernel_AllReduce_Sum_bf16_RING_LL";

fn try_whatif(recording: &Recording, changes: &str) -> Result<Value, String> {
    let changes: Vec<Faster> = changes
        .split(' ')
        .map(str::parse)
        .collect::<Result<_, _>>()?;
    let report = report::whatif(recording, &changes).map_err(|error| error.to_string())?;
    let mut text = Vec::new();
    report.write_json(&mut text).unwrap();
    Ok(serde_json::from_slice::<Value>(&text).unwrap()["rows"][0].take())
}

fn ms(row: &Value, field: &str) -> u64 {
    (row[field].as_f64().unwrap() / 1e6).round() as u64
}

/// Each change must give a step of so many milliseconds, within its bounds.
#[track_caller]
fn predicts(recording: &Recording, step_ms: u64, expected: &[(&str, u64)]) {
    for &(changes, predicted_ms) in expected {
        let row = try_whatif(recording, changes).unwrap();
        let found = [
            "step_ns",
            "replayed_step_ns",
            "predicted_step_ns",
            "gain_ns",
        ]
        .map(|field| ms(&row, field));
        assert_eq!(
            found,
            [step_ms, step_ms, predicted_ms, step_ms - predicted_ms],
            "{row}"
        );
        assert!(
            ["gain_low_ns", "gain_ns", "gain_high_ns"]
                .map(|field| row[field].as_u64())
                .is_sorted(),
            "{row}"
        );
    }
}

/// Each finding's kind, and its gain in whole milliseconds.
fn gains(recording: &Recording) -> Value {
    let rows = rows(recording, View::Summary);
    let findings = rows.iter().filter(|row| row["finding"].is_u64());
    findings
        .map(|row| json!([row["kind"], ms(row, "gain_ns")]))
        .collect()
}

fn of_kind(recording: &Recording, kind: &str) -> Value {
    let mut rows = rows(recording, View::Summary).into_iter();
    rows.find(|row| row["kind"] == kind).unwrap_or_default()
}

/// A job on the CPU. Thread 1 runs the loop, and times are in milliseconds.
struct Job(Vec<Event>);

impl Job {
    fn new() -> Self {
        Self(opening("node1", 0))
    }

    fn run(&mut self, thread: u32, frames: &[Frame], at: u64, length: u64) {
        for quarter in 4 * at..4 * (at + length) {
            let time_ns = quarter * MS / 4 + MS / 8;
            self.0.push(Event::Sample(Sample {
                weight_ns: MS / 4,
                cpu: thread,
                ..sample(thread, time_ns, frames, in_step(0))
            }));
        }
    }

    fn sleep(&mut self, thread: u32, frames: &[Frame], at: u64, length: u64, waker: Option<u32>) {
        if let Event::Wait(wait) = wait(thread, at * MS, (at + length) * MS, frames, in_step(0))
            && length > 0
        {
            self.0.push(Event::Wait(Wait { waker, ..wait }));
        }
    }

    fn finish(self, steps: u64, step_ms: u64) -> Results {
        Results::of(&[self.with_steps(steps, step_ms)])
    }

    fn with_steps(mut self, steps: u64, step_ms: u64) -> Vec<Event> {
        let steps = (0..steps).map(|at| step(at, 1, at * step_ms * MS, (at + 1) * step_ms * MS));
        self.0
            .extend(steps.chain([Event::Record(Kind::End(proto::End::default()))]));
        self.0
    }
}

fn own(function: &str) -> Frame {
    python(function, "/job/train.py", function.len() as u32)
}

fn model() -> [Frame; 3] {
    [
        own("forward"),
        native("at::_ops::mm::call"),
        native("sgemm"),
    ]
}

fn nap() -> [Frame; 2] {
    [own("nap"), native("clock_nanosleep")]
}

/// The loop takes a batch, naps and runs the model. A worker makes each batch ahead of time.
fn with_worker(worker_ms: u64, nap_ms: u64, model_ms: u64) -> Results {
    // Filling the queue at the start takes a part of one step, which many steps make small.
    let steps = 100;
    let loader = python(
        "__next__",
        "/env/site-packages/torch/utils/data/dataloader.py",
        9,
    );
    let worker = python(
        "_worker_loop",
        "/env/site-packages/torch/utils/data/_utils/worker.py",
        9,
    );
    let get = python("Queue.get", "/env/lib/python3.12/queue.py", 9);
    let (mut job, step_ms) = (Job::new(), worker_ms.max(nap_ms + model_ms));
    for at in (0..steps).map(|number| number * step_ms) {
        let (waited, idle) = (step_ms - nap_ms - model_ms, step_ms - worker_ms);
        job.sleep(
            1,
            &[own("train"), loader.clone(), get.clone()],
            at,
            waited,
            Some(2),
        );
        job.sleep(1, &nap(), at + waited, nap_ms, None);
        job.run(1, &model(), at + waited + nap_ms, model_ms);
        job.run(2, &[worker.clone(), own("decode")], at, worker_ms);
        job.sleep(
            2,
            &[worker.clone(), get.clone()],
            at + worker_ms,
            idle,
            Some(1),
        );
    }
    job.finish(steps, step_ms)
}

#[test]
fn a_fixed_loader_gains_only_until_the_model_is_the_limit() {
    let results = with_worker(100, 0, 40);
    let expected = [
        ("py:decode=2", 50),
        ("py:decode=4", 40),
        ("py:decode", 40),
        ("op:aten::mm=2", 100),
        ("py:__next__", 40),
    ];
    predicts(&results.open(), 100, &expected);
    assert_eq!(gains(&results.open()), json!([["input_bound", 60]]));
}

#[test]
fn a_worker_behind_a_full_queue_gains_nothing_until_it_becomes_the_limit() {
    let results = with_worker(70, 60, 40);
    predicts(
        &results.open(),
        100,
        &[
            ("py:decode", 100),
            ("py:nap=2", 70),
            ("py:nap", 70),
            ("py:nap py:decode", 40),
        ],
    );
    assert_eq!(gains(&results.open()), json!([["sleep", 30]]));
}

#[test]
fn a_cost_that_hides_behind_another_is_no_finding_but_is_mentioned() {
    let results = with_worker(100, 30, 40);
    assert_eq!(gains(&results.open()), json!([["input_bound", 30]]));
    let text = of_kind(&results.open(), "concurrent")["text"].to_string();
    assert!(
        text.contains("nap (train.py:3) sleeps") && text.contains("would then set the pace"),
        "{text}"
    );
}

#[test]
fn each_of_three_causes_of_under_a_tenth_is_found_and_a_smaller_one_is_not() {
    let backward = [
        own("train"),
        python("backward", "/env/site-packages/torch/autograd/graph.py", 9),
        native("torch::autograd::generated::MmBackward0::apply"),
        native("sgemm"),
    ];
    let sort = [
        own("threshold"),
        native("at::_ops::sort::call"),
        native("sort_kernel"),
    ];
    let mut job = Job::new();
    for at in (0..STEPS).map(|number| number * 100) {
        job.run(1, &model(), at, 24);
        job.run(1, &backward, at + 24, 49);
        job.sleep(1, &nap(), at + 73, 7, None);
        job.run(1, &[own("tokenize")], at + 80, 9);
        job.run(1, &sort, at + 89, 8);
        job.run(1, &[own("tidy")], at + 97, 3);
    }
    let results = job.finish(STEPS, 100);
    assert_eq!(
        gains(&results.open()),
        json!([["python", 9], ["operator", 8], ["sleep", 7]])
    );
    predicts(
        &results.open(),
        100,
        &[
            ("py:train.py:t*ize=3", 94),
            ("op:MmBackward0=7", 58),
            ("symbol:sort_kernel", 92),
        ],
    );
}

#[test]
fn two_lines_of_one_function_are_two_findings() {
    let backward = [
        own("train"),
        python("backward", "/env/site-packages/torch/autograd/graph.py", 9),
        native("torch::autograd::generated::MmBackward0::apply"),
        native("sgemm"),
    ];
    let calling = |line, operator: &str| {
        [
            python("train", "/job/train.py", line),
            python(operator, "/env/site-packages/torch/functional.py", 9),
            native(&format!("at::_ops::{operator}::call")),
            native("at::native::AVX2::loop"),
        ]
    };
    let mut job = Job::new();
    for at in (0..STEPS).map(|number| number * 100) {
        job.run(1, &model(), at, 26);
        job.run(1, &backward, at + 26, 52);
        job.run(1, &calling(20, "unique"), at + 78, 12);
        job.run(1, &calling(21, "cdist"), at + 90, 10);
    }
    let found = gains(&job.finish(STEPS, 100).open());
    assert_eq!(found, json!([["operator", 12], ["operator", 10]]));
}

#[test]
fn a_long_recording_is_replayed_in_part() {
    let mut job = Job::new();
    for at in (0..1600).map(|number| number * 110) {
        job.run(1, &model(), at, 100);
        job.sleep(1, &nap(), at + 100, 10, None);
    }
    let row = try_whatif(&job.finish(1600, 110).open(), "py:nap").unwrap();
    assert_eq!(ms(&row, "gain_ns"), 10);
    assert!(
        row["text"]
            .as_str()
            .unwrap()
            .starts_with("Replayed 1496 of 1600 steps."),
        "{row}"
    );
}

#[test]
fn a_long_recording_with_no_steps_is_not_judged_by_its_start() {
    let mut job = Job::new();
    job.run(1, &[own("load_model")], 0, 40_000);
    job.run(1, &model(), 40_000, 160_000);
    job.run(1, &[own("tidy_up")], 200_000, 4_000);
    let results = job.finish(0, 0);
    for (change, seconds) in [("py:load_model", 40), ("py:tidy_up=2", 2)] {
        let row = try_whatif(&results.open(), change).unwrap();
        assert_eq!((ms(&row, "gain_ns") + 500) / 1000, seconds, "{row}");
    }
    let gain_ms = ms(&of_kind(&results.open(), "python"), "gain_ns");
    assert_eq!((gain_ms + 500) / 1000, 40);
}

#[test]
fn a_pool_that_works_ahead_becomes_the_limit() {
    let worker = python(
        "_worker",
        "/env/lib/python3.12/concurrent/futures/thread.py",
        9,
    );
    let mut job = Job::new();
    for at in (0..STEPS).map(|number| number * 100) {
        job.sleep(1, &nap(), at, 60, None);
        job.run(1, &model(), at + 60, 40);
        job.run(2, &[worker.clone(), own("load")], at, 70);
        job.sleep(2, std::slice::from_ref(&worker), at + 70, 30, Some(1));
    }
    let expected = [("py:nap", 70), ("py:nap py:load", 40)];
    predicts(&job.finish(STEPS, 100).open(), 100, &expected);
}

#[test]
fn a_wait_with_no_stack_for_a_thread_in_a_collective_is_communication() {
    let (mut job, gloo) = (Job::new(), [native("c10d::ProcessGroupGloo::runLoop")]);
    for at in (0..STEPS).map(|number| number * 100) {
        job.run(1, &model(), at, 80);
        job.sleep(1, &[], at + 80, 20, Some(2));
        job.sleep(2, &gloo, at, 100, None);
    }
    let results = job.finish(STEPS, 100);
    assert_eq!(gains(&results.open()), json!([]));
    let rows = rows(&results.open(), View::Summary);
    let phase = rows.iter().find(|row| row["name"] == "communication");
    assert_eq!(ms(phase.unwrap(), "step_ns"), 20);
}

#[test]
fn the_holder_of_the_gil_takes_its_waits_with_it() {
    let mut job = Job::new();
    for at in (0..STEPS).map(|number| number * 100) {
        job.run(1, &model(), at, 40);
        job.sleep(1, &[own("train")], at + 40, 60, None);
        if let Some(Event::Wait(wait)) = job.0.last_mut() {
            wait.state = WaitState::Gil;
        }
        job.run(2, &[own("count")], at, 100);
    }
    predicts(&job.finish(STEPS, 100).open(), 100, &[("py:count", 40)]);
}

/// Each step runs Python, launches a kernel, runs more Python, and waits for the kernel.
fn gpu_job(before: f64, kernel: f64, during: f64) -> Recording {
    let (mut trace, length) = (Trace::default(), before + kernel.max(during));
    for number in 0..STEPS {
        let at = number as f64 * length;
        trace.step(number, at, length);
        trace.span("python_function", "train.py(1): prepare", at, before);
        trace.span("python_function", "nn.Module: Linear_0", at + before, 0.03);
        trace.span("cpu_op", "aten::mm", at + before, 0.02);
        trace.kernel("gemm", at + before, at + before, kernel);
        trace.span(
            "python_function",
            "train.py(2): report",
            at + before + 0.03,
            during - 0.04,
        );
        let waited = (kernel - during).max(0.0) + 0.01;
        trace.span(
            "cuda_runtime",
            "cudaStreamSynchronize",
            at + length - waited,
            waited,
        )["correlation"] = (9000 + number).into();
    }
    // Calls are numbered in their order.
    let mut count = 0;
    for event in trace
        .events
        .iter_mut()
        .filter(|event| event["args"]["correlation"].is_u64())
    {
        count += u64::from(event["cat"] != "kernel");
        event["args"]["correlation"] = count.into();
    }
    trace.open()
}

#[test]
fn python_gains_only_where_the_gpu_waits_for_it() {
    let recording = gpu_job(20.0, 80.0, 30.0);
    let expected = [
        ("py:report", 100),
        ("py:prepare=2", 90),
        ("py:*=2", 90),
        ("kernel:gemm=2", 60),
        ("kernel:gemm", 50),
        ("kernel:g* py:report", 20),
        ("op:aten::mm=2", 60),
        ("layer:Linear=2", 60),
        ("layer:Linear_0", 50),
    ];
    predicts(&recording, 100, &expected);
    assert_eq!(gains(&recording), json!([["python", 20]]));
}

#[test]
fn a_loop_that_runs_ahead_has_the_step_of_its_gpu() {
    let mut trace = Trace::default();
    for number in 0..STEPS {
        let at = number as f64;
        trace.step(number, 10.0 * at, 10.0);
        trace.span("python_function", "train.py(1): prepare", 10.0 * at, 10.0);
        trace.kernel("gemm", 10.0 * at, 80.0 * at, 80.0);
    }
    predicts(
        &trace.open(),
        80,
        &[
            ("py:prepare", 80),
            ("kernel:gemm=2", 40),
            ("kernel:gemm", 10),
        ],
    );
}

#[test]
fn a_stream_waits_for_the_event_of_another() {
    let mut trace = Trace::default();
    for number in 0..STEPS {
        let at = 100.0 * number as f64;
        trace.step(number, at, 100.0);
        trace.kernel("first", at, at, 60.0)["stream"] = 8.into();
        trace.kernel("beside", at + 0.1, at + 0.1, 45.0);
        trace.kernel("second", at + 0.2, at + 60.0, 40.0);
        let correlation = trace.events.len() + 1;
        trace.span("cuda_runtime", "cudaDeviceSynchronize", at + 0.3, 99.7)["correlation"] =
            correlation.into();
    }
    predicts(
        &trace.open(),
        100,
        &[
            ("kernel:beside", 100),
            ("kernel:first=1.2", 90),
            ("kernel:first", 85),
        ],
    );
}

#[test]
fn what_cannot_be_answered_is_an_error_that_says_why() {
    let recording = gpu_job(20.0, 80.0, 30.0);
    for (changes, words) in [
        ("py:prepar", "py:prepar matches nothing"),
        ("py:prepare kernel:conv*", "kernel:conv* matches nothing"),
        ("layer:Conv2d", "with_stack=True"),
        ("rank:3", "--view ranks"),
        ("gemm", "expected py:GLOB"),
        ("py:", "expected py:GLOB"),
        ("kernel:gemm=0.5", "1 or more"),
        ("kernel:gemm=nan", "1 or more"),
        ("rank:x", "number"),
    ] {
        let error = try_whatif(&recording, changes).unwrap_err();
        assert!(error.contains(words), "{changes}: {error}");
    }
    let alone = open_all(&ranks(1, |_, _| 50.0, |_| 5.0));
    assert!(
        try_whatif(&alone, "rank:0")
            .unwrap_err()
            .contains("no other rank")
    );
}

fn collective(arguments: &mut Value, name: &str, group: &[u32]) {
    arguments["Collective name"] = name.into();
    arguments["Process Group Name"] = format!("g{}", group[0]).into();
    arguments["Process Group Ranks"] = format!("{group:?}").into();
    (
        arguments["Group size"],
        arguments["In msg nelems"],
        arguments["dtype"],
    ) = (group.len().into(), 1000.into(), "Float".into());
}

/// In each step each rank computes, reduces with all others, and waits for that. Their clocks differ.
fn ranks(
    count: u32,
    compute: impl Fn(u32, u64) -> f64,
    transfer: impl Fn(u32) -> f64,
) -> Vec<Trace> {
    let rank = |rank: u32| {
        let (mut trace, mut at) = (Trace::of_rank(rank), 7777.0 * f64::from(rank));
        for number in 0..12 {
            let own = compute(rank, number);
            let length = (0..count)
                .map(|rank| compute(rank, number))
                .fold(0.0, f64::max)
                + transfer(rank);
            trace.step(number, at, length);
            trace.kernel("gemm", at, at, own);
            collective(
                trace.kernel(ALL_REDUCE, at + 0.1, at + own, length - own),
                "allreduce",
                &Vec::from_iter(0..count),
            );
            let correlation = trace.events.len() + 1;
            trace.span(
                "cuda_runtime",
                "cudaDeviceSynchronize",
                at + 0.2,
                length - 0.2,
            )["correlation"] = correlation.into();
            at += length;
        }
        trace
    };
    (0..count).map(rank).collect()
}

#[test]
fn a_late_rank_gains_only_until_the_next_one_is_last() {
    for count in [4, 40] {
        let compute = |rank, _| match rank {
            2 => 90.0,
            3 => 60.0,
            _ => 40.0,
        };
        let recording = open_all(&ranks(count, compute, |_| 10.0));
        let expected = [
            ("rank:2", 70),
            ("rank:3", 100),
            ("rank:2 rank:3", 50),
            ("rank:2=1.2", 85),
            ("kernel:nccl*=2", 95),
            ("kernel:gemm=2", 55),
        ];
        predicts(&recording, 100, &expected);
        assert_eq!(gains(&recording), json!([["straggler", 30]]));
        assert_eq!(of_kind(&recording, "straggler")["rank"], 2);
    }
}

#[test]
fn the_ranks_of_a_slow_host_are_fixed_together() {
    let compute = |rank, _| if rank >= 8 { 90.0 } else { 60.0 };
    let recording = open_all(&ranks(16, compute, |_| 10.0));
    assert_eq!(gains(&recording), json!([["straggler", 30]]));
    let slow = format!("{:?}", Vec::from_iter(8..16));
    assert_eq!(of_kind(&recording, "straggler")["ranks"], slow);
    let all = Vec::from_iter((8..16).map(|rank| format!("rank:{rank}"))).join(" ");
    predicts(&recording, 100, &[("rank:8", 100), (&all, 70)]);
}

#[test]
fn a_straggler_that_changes_each_step_is_no_one_rank() {
    let compute = |rank, step| {
        if step % 4 == u64::from(rank) {
            90.0
        } else {
            50.0
        }
    };
    let recording = open_all(&ranks(4, compute, |_| 10.0));
    assert_eq!(gains(&recording), json!([["straggler", 30]]));
    let finding = of_kind(&recording, "straggler");
    assert!(
        finding["rank"].is_null() && finding["headline"].to_string().contains("take turns"),
        "{finding}"
    );
    assert!(
        finding["headline"].to_string().contains("gemm"),
        "{finding}"
    );
}

#[test]
fn a_rank_is_a_straggler_only_if_its_lag_stands_out_of_the_scatter() {
    let straggler = |extra: fn(u64) -> f64| {
        let compute = |rank, step| 60.0 + f64::from(rank) * extra(step);
        of_kind(&open_all(&ranks(2, compute, |_| 10.0)), "straggler")
    };
    assert!(straggler(|step| if step / 2 == 3 { 70.0 } else { 0.0 }).is_null());
    assert_eq!(
        straggler(|step| if step % 2 == 0 { 70.0 } else { 0.0 })["rank"],
        1
    );
    // One very slow step does not hide the lag in the others.
    assert_eq!(
        straggler(|step| if step == 6 { 2000.0 } else { 12.0 })["rank"],
        1
    );
}

#[test]
fn one_ranks_slow_step_does_not_hide_anothers_steady_lag() {
    let compute = |rank, step| match (rank, step) {
        (1, _) => 90.0,
        (2, 6) => 560.0,
        _ => 60.0,
    };
    let recording = open_all(&ranks(4, compute, |_| 10.0));
    assert_eq!(of_kind(&recording, "straggler")["rank"], 1);
}

#[test]
fn work_that_only_one_rank_does_makes_it_a_straggler_even_in_one_step() {
    let compute = |rank, step| match (rank, step) {
        (1, 6) => 260.0,
        // More of the usual kernel, and more than the other.
        (1, 7) => 460.0,
        _ => 60.0,
    };
    let mut traces = ranks(2, compute, |_| 10.0);
    let mut kernels = traces[1]
        .events
        .iter_mut()
        .filter(|one| one["name"] == "gemm");
    kernels.nth(6).unwrap()["name"] = "decode".into();
    let finding = of_kind(&open_all(&traces), "straggler");
    assert_eq!(finding["rank"], 1);
    assert!(
        finding["headline"].to_string().contains("decode"),
        "{finding}"
    );
}

#[test]
fn a_slow_link_is_named_by_its_group() {
    let mut traces = ranks(
        6,
        |_, _| 50.0,
        |rank| if rank / 2 == 1 { 45.0 } else { 5.0 },
    );
    for (rank, trace) in (0u32..).zip(&mut traces) {
        let kernels = trace
            .events
            .iter_mut()
            .filter(|event| event["name"] == ALL_REDUCE);
        kernels
            .for_each(|event| collective(&mut event["args"], "allreduce", &[rank & !1, rank | 1]));
    }
    let recording = open_all(&traces);
    assert_eq!(gains(&recording), json!([["slow_link", 40]]));
    let finding = of_kind(&recording, "slow_link");
    assert_eq!(
        json!([finding["group"], finding["ranks"], finding["confidence"]]),
        json!(["g2", "[2, 3]", "high"])
    );
}

#[test]
fn a_late_rank_that_is_not_recorded_is_no_slow_link() {
    let mut traces = ranks(4, |_, _| 50.0, |rank| if rank < 2 { 45.0 } else { 5.0 });
    for (rank, trace) in (0u32..).zip(&mut traces) {
        let group = [rank & !1, rank | 1, 4 + (rank & !1), 4 + (rank | 1)];
        let kernels = trace
            .events
            .iter_mut()
            .filter(|one| one["name"] == ALL_REDUCE);
        kernels.for_each(|event| collective(&mut event["args"], "allreduce", &group));
    }
    assert!(of_kind(&open_all(&traces), "slow_link").is_null());
}

#[test]
fn a_pipelines_slow_stage_is_its_straggler() {
    let stage = |rank: u32| {
        let (mut trace, own) = (Trace::of_rank(rank), if rank == 2 { 90.0 } else { 45.0 });
        for number in 0..STEPS {
            let at = 100.0 * number as f64;
            trace.step(number, at, 100.0);
            let receive = trace.kernel("ncclDevKernel_SendRecv", at, at, 100.0 - own);
            collective(receive, "recv", &[0, 1, 2, 3]);
            trace.kernel("gemm", at + 0.1, at + 100.0 - own, own);
            let correlation = trace.events.len() + 1;
            let sync = trace.span("cuda_runtime", "cudaDeviceSynchronize", at + 0.2, 99.8);
            sync["correlation"] = correlation.into();
        }
        trace
    };
    let recording = open_all(&Vec::from_iter((0..4).map(stage)));
    assert_eq!(gains(&recording), json!([["straggler", 45]]));
    assert_eq!(of_kind(&recording, "straggler")["rank"], 2);
    predicts(&recording, 100, &[("rank:2", 55), ("rank:1=2", 100)]);
}

#[test]
fn a_pipelines_bubble_is_neither_a_straggler_nor_a_slow_link() {
    let stage = |rank: u32| {
        let mut trace = Trace::of_rank(rank);
        // The first stage works, waits for the second, and works again.
        let plan = [
            [
                ("gemm", 20.0),
                ("send", 1.0),
                ("recv", 59.0),
                ("gemm", 20.0),
            ],
            [("recv", 21.0), ("gemm", 58.0), ("send", 1.0), ("", 20.0)],
        ];
        for number in 0..6 {
            let (start, mut at) = (100.0 * number as f64, 100.0 * number as f64);
            trace.step(number, start, 100.0);
            for (index, (name, length)) in (0..).zip(plan[rank as usize]) {
                let launched = start + 0.02 * f64::from(index);
                match name {
                    "" => {}
                    "gemm" => _ = trace.kernel(name, launched, at, length),
                    _ => collective(
                        trace.kernel("ncclDevKernel_SendRecv", launched, at, length),
                        name,
                        &[rank, 2, 3, 4],
                    ),
                }
                at += length;
            }
        }
        trace
    };
    let recording = open_all(&[stage(0), stage(1)]);
    let kinds = gains(&recording);
    assert_eq!(kinds[0][0], "pipeline_bubble", "{kinds}");
    assert!(
        !["straggler", "slow_link"]
            .iter()
            .any(|kind| kinds.to_string().contains(kind)),
        "{kinds}"
    );
}

#[test]
fn a_recording_of_some_ranks_says_so_and_promises_less() {
    let mut traces = ranks(4, |_, _| 50.0, |_| 50.0);
    (traces.iter_mut()).for_each(|trace| trace.head["distributedInfo"]["world_size"] = 4.into());
    assert!(of_kind(&open_all(&traces), "ranks_missing").is_null());
    let alone = open_all(&traces[..1]);
    assert!(
        of_kind(&alone, "ranks_missing")["text"]
            .to_string()
            .contains("1 of the job's 4 ranks")
    );
    let least = |recording| {
        ms(
            &try_whatif(recording, "kernel:gemm=2").unwrap(),
            "gain_low_ns",
        )
    };
    assert_eq!([least(&open_all(&traces)), least(&alone)], [25, 0]);
}

/// Four micro-batches of 10 ms and an update. The last `rounds` of them reduce for 15 ms.
fn accumulating(rounds: u64) -> Results {
    let torch =
        |function, file: &str| python(function, &format!("/env/site-packages/torch/{file}"), 9);
    let forward = [
        &[own("train"), torch("_call_impl", "nn/modules/module.py")],
        &model()[1..],
    ]
    .concat();
    let backward = [
        own("train"),
        torch("backward", "autograd/graph.py"),
        native("sgemm"),
    ];
    let reduce = [
        &backward[..2],
        &[native("c10d::Reducer::finalize_backward")],
    ]
    .concat();
    let (mut job, mut at) = (Job::new(), 0);
    for part in (0..4).cycle().take(4 * STEPS as usize) {
        job.run(1, &forward, at, 4);
        job.run(1, &backward, at + 4, 6);
        let waited = if part >= 4 - rounds { 15 } else { 0 };
        job.sleep(1, &reduce, at + 10, waited, None);
        let update = if part == 3 { 5 } else { 0 };
        job.run(
            1,
            &[
                own("train"),
                torch("step", "optim/sgd.py"),
                native("add_kernel"),
            ],
            at + 10 + waited,
            update,
        );
        at += 10 + waited + update;
    }
    job.finish(STEPS, at / STEPS)
}

#[test]
fn gradients_that_each_micro_batch_reduces_want_no_sync() {
    let results = accumulating(4);
    assert_eq!(gains(&results.open()), json!([["communication", 45]]));
    let text = of_kind(&results.open(), "communication")["text"].to_string();
    assert!(
        text.contains("4 times") && text.contains("no_sync"),
        "{text}"
    );
    assert_eq!(gains(&accumulating(1).open()), json!([]));
}

/// A trace of four micro-batches on a GPU and an update. The last `rounds` of them reduce.
fn accumulating_on_gpu(rounds: usize) -> Recording {
    const NODE: &str = "autograd::engine::evaluate_function: ";
    let (mut trace, mut at) = (Trace::of_rank(0), 0.0);
    for number in 0..STEPS {
        let (start, mut launched) = (at, at);
        let mut run = |callers: &[(&str, &str)], sequence: u64, kernel: &str, length: f64| {
            for (depth, (category, name)) in (0..).zip(callers) {
                let inset = 0.001 * f64::from(depth);
                let arguments = trace.span(category, name, launched + inset, 0.03 - 2.0 * inset);
                arguments["Sequence number"] = (100 * number + sequence).into();
            }
            trace.kernel(kernel, launched + 0.01, at + 0.01, length);
            (launched, at) = (launched + 0.03, at + length);
        };
        for part in 0..4 {
            let layer = |name| [("python_function", name), ("cpu_op", "aten::mm")];
            run(&layer("nn.Module: Linear_0"), 2 * part, "gemm", 1.0);
            run(&layer("nn.Module: Head_0"), 2 * part + 1, "gemm", 2.0);
            let node = [
                ("cpu_op", &*format!("{NODE}MmBackward0")),
                ("cpu_op", "MmBackward0"),
            ];
            run(&node, 2 * part + 1, "gemm", 5.0);
            run(&node, 2 * part, "gemm", 2.0);
            if part as usize >= 4 - rounds {
                run(
                    &[("cpu_op", &format!("{NODE}torch::autograd::AccumulateGrad"))],
                    99,
                    ALL_REDUCE,
                    2.5,
                );
                // DDP copies one bucket's gradients while the next is reduced.
                run(&[("cpu_op", "aten::copy_")], 97, "copy", 0.01);
                let hook = format!("{NODE}torch::autograd::AccumulateGrad");
                run(&[("cpu_op", &hook)], 99, ALL_REDUCE, 2.5);
            }
        }
        run(
            &[("user_annotation", "Optimizer.step#SGD.step")],
            98,
            "update",
            5.0,
        );
        let correlation = trace.events.len() + 1;
        trace.span(
            "cuda_runtime",
            "cudaDeviceSynchronize",
            launched,
            at + 0.01 - launched,
        )["correlation"] = correlation.into();
        at += 0.01;
        trace.step(number, start, at - start);
    }
    trace.open()
}

#[test]
fn a_trace_of_a_gpu_shows_a_missing_no_sync_too() {
    let recording = accumulating_on_gpu(4);
    assert_eq!(gains(&recording), json!([["communication", 15]]));
    assert!(
        of_kind(&recording, "communication")["advice"]
            .to_string()
            .contains("no_sync()")
    );
    assert_eq!(gains(&accumulating_on_gpu(1)), json!([]));
}

#[test]
fn a_layer_has_the_backward_work_of_its_own_operators() {
    let expected = [
        ("layer:Head", 22),
        ("layer:Linear", 38),
        ("op:aten::mm", 38),
        ("op:MmBackward0=2", 36),
    ];
    predicts(&accumulating_on_gpu(1), 50, &expected);
}

#[test]
fn garbage_collection_that_strikes_the_ranks_in_turn_gains_more_than_it_costs() {
    let rank = |rank: u64| {
        let mut job = Job::new();
        for event in &mut job.0 {
            if let Event::Record(Kind::Process(process)) = event {
                (process.rank, process.pid) = (Some(rank as u32), 400 + rank as u32);
            }
        }
        let reduce = [own("train"), native("c10d::wait")];
        for number in 0..STEPS {
            let (at, paused) = (100 * number, if number % 4 == rank { 16 } else { 0 });
            job.run(1, &model(), at, 80);
            job.run(
                1,
                &[
                    own("train"),
                    Frame {
                        kind: FrameKind::Interpreter,
                        ..native("gc_collect_main")
                    },
                ],
                at + 80,
                paused,
            );
            job.sleep(1, &reduce, at + 80 + paused, 20 - paused, None);
        }
        job.with_steps(STEPS, 100)
    };
    let results = Results::of(&Vec::from_iter((0..4).map(rank)));
    assert_eq!(gains(&results.open()), json!([["gc", 16]]));
    assert_eq!(ms(&of_kind(&results.open(), "gc"), "step_ns"), 4);
}
