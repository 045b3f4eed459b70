//! The HTML page, as Chromium shows it to someone who uses it.

use std::fs;

use profd_capture::model::*;
use profd_capture::proto::{self, record::Kind};
use profd_frameworks::layers::Layer;
use profd_output::export::{self, Format, Metric};
use serde_json::{Value, json};

use crate::fixtures::*;
use crate::kineto::Folder;
use crate::readers::use_page;
use crate::traces::Trace;
use crate::training_job;

const ALL_REDUCE: &str = "ncclDevKernel_AllReduce_Sum_bf16_RING_LL";

fn using<const N: usize>(captures: &[Vec<Event>], actions: &[&str]) -> [Value; N] {
    use_page(
        &Results::of(captures).export(Format::Html(Metric::Cpu), None),
        actions,
    )
}

/// A field of each frame of a pane that has the class. Every frame has the empty one.
fn frames(page: &Value, pane: usize, class: &str, field: &str) -> Value {
    let all = page["panes"][pane]["frames"].as_array().unwrap().iter();
    let has = |one: &&Value| {
        class.is_empty() || one["classes"].as_array().unwrap().contains(&class.into())
    };
    all.filter(has).map(|one| one[field].clone()).collect()
}

fn frame_named<'a>(page: &'a Value, pane: usize, name: &str) -> &'a Value {
    let mut all = page["panes"][pane]["frames"].as_array().unwrap().iter();
    all.find(|one| one["name"] == name).unwrap_or(&Value::Null)
}

/// Runs of white space count as one space.
#[track_caller]
fn says(text: &Value, expected: &str) {
    let text = Vec::from_iter(text.as_str().unwrap().split_whitespace()).join(" ");
    assert!(text.contains(expected), "no {expected:?} in {text:?}");
}

fn own(function: &str, line: u32) -> Frame {
    python(function, "/job/train.py", line)
}

/// Writes what the threads do, step by step. Times are in milliseconds.
struct Job {
    events: Vec<Event>,
    number: u64,
    start: u64,
}

impl Job {
    fn new() -> Self {
        let events = opening("node1", 0);
        Self {
            events,
            number: 0,
            start: 1000,
        }
    }

    fn at(&self, ms: u64) -> u64 {
        (self.start + ms) * MS
    }

    fn run(&mut self, thread: u32, frames: &[Frame], from: u64, to: u64) {
        for ms in (from..to).step_by(2) {
            let sample = sample(thread, self.at(ms + 1), frames, in_step(self.number));
            self.events.push(Event::Sample(Sample {
                cpu: thread,
                ..sample
            }));
        }
    }

    fn sleep(&mut self, thread: u32, frames: &[Frame], from: u64, to: u64, waker: Option<u32>) {
        if let Event::Wait(wait) = wait(
            thread,
            self.at(from),
            self.at(to),
            frames,
            in_step(self.number),
        ) {
            self.events.push(Event::Wait(Wait { waker, ..wait }));
        }
    }

    /// Launches a kernel, which starts at once.
    fn launch(&mut self, name: &str, from: u64, to: u64) {
        let (id, place) = (self.events.len() as u64, in_step(self.number));
        self.events
            .push(call(self.at(from) - 6_000, "cudaLaunchKernel", id, place));
        self.events.push(gpu(
            self.at(from),
            (to - from) * MS,
            kernel(name),
            id,
            place,
        ));
    }

    fn await_gpu(&mut self, from: u64, to: u64) {
        let (id, place) = (self.events.len() as u64, in_step(self.number));
        if let Event::ApiCall(call) = call(self.at(from), "cudaDeviceSynchronize", id, place) {
            self.events.push(Event::ApiCall(ApiCall {
                end_ns: self.at(to),
                ..call
            }));
        }
    }

    fn end_step(&mut self, ms: u64) {
        self.events
            .push(step(self.number, 1, self.at(0), self.at(ms)));
        (self.number, self.start) = (self.number + 1, self.start + ms);
    }

    fn thread(&mut self, id: u32) {
        let (process, tid, name) = (1, 399 + id, "helper".into());
        self.events.push(Event::Record(Kind::Thread(proto::Thread {
            id,
            process,
            tid,
            name,
        })));
    }

    fn finish(mut self) -> Vec<Event> {
        self.events
            .push(Event::Record(Kind::End(proto::End::default())));
        self.events
    }
}

/// Steps of 100 ms: 40 in `pad`, 40 in `forward` and 20 in `update`. Both of those call `aten::add_`,
/// for 30 ms and for 10. Step 5 also sleeps for 200 ms. Eight more threads only sleep.
fn cpu_job() -> Vec<Event> {
    let mut job = Job::new();
    let under = |function, line, operator| {
        let call = python(
            "Module._call_impl",
            "/lib/python3/site-packages/torch/nn/module.py",
            1,
        );
        let dispatcher = native("c10::impl::wrap_kernel_functor_unboxed_::call");
        [
            own("train", line),
            call,
            own(function, 10 + line),
            native(operator),
            dispatcher,
            native("sgemm"),
        ]
    };
    let (add, mm) = ("at::_ops::add__Tensor::call", "at::_ops::mm::call");
    (2..10).for_each(|id| job.thread(id));
    for number in 0..10 {
        job.run(1, &[own("train", 1), own("pad", 11)], 0, 40);
        job.run(1, &under("forward", 2, add), 40, 70);
        job.run(1, &under("forward", 2, mm), 70, 80);
        job.run(1, &under("update", 3, add), 80, 90);
        job.run(1, &under("update", 3, mm), 90, 100);
        let length = if number == 5 { 300 } else { 100 };
        if number == 5 {
            job.sleep(
                1,
                &[own("train", 4), own("save", 14), native("clock_nanosleep")],
                100,
                300,
                None,
            );
        }
        for thread in 2..10 {
            job.sleep(
                thread,
                &[native("pool"), native("pthread_cond_wait")],
                0,
                length,
                None,
            );
        }
        job.end_step(length);
    }
    job.finish()
}

#[test]
fn it_leads_with_the_answer_and_links_only_to_what_it_has() {
    let [page, found] = using(&[cpu_job()], &["look", "click article button", "look"]);
    let answer = &page["sections"]["summary"];
    says(
        &answer["text"],
        "A step takes 100.0 ms, but 120.0 ms on average",
    );
    says(&answer["text"], "Where a mean step of 120.0 ms goes");
    assert_eq!(answer["bars"][0][0], json!(["forward: 60.00 ms", 50]));
    let finding = &page["findings"][0];
    says(&finding["text"], "Gain 40.00 ms in each step");
    says(&finding["text"], "1. pad (train.py:11) runs Python code.");
    assert_eq!(finding["isOnScreen"], true);
    assert_eq!(
        frames(&found, 0, "match", "name"),
        json!(["pad (train.py:11)"])
    );

    for link in page["links"].as_array().unwrap() {
        assert!(
            page["sections"][link.as_str().unwrap()].is_object(),
            "{link}"
        );
    }
    let has = |id: &str| page["links"].as_array().unwrap().contains(&id.into());
    assert!(
        ["summary", "steps", "flame", "path", "operators"]
            .into_iter()
            .all(has)
    );
    assert!(
        !["kernels", "copies", "ranks", "calls", "layers"]
            .into_iter()
            .any(has)
    );
    says(
        &page["sections"]["recording"]["text"],
        "Ranks There are no ranks to compare.",
    );
}

#[test]
fn a_search_is_of_names_in_any_case_and_its_share_does_not_depend_on_the_zoom() {
    #[rustfmt::skip]
    let [zoomed, reset, upper, nothing, tooltip, folded, nested] = using(&[cpu_job()], &[
        "zoom forward (train.py:12)", "search aten::add_", "look",
        "click #reset", "look",
        "search PAD (TRAIN", "look",
        "search nowhere", "look",
        "search ms (", "look",
        "search _call_impl", "look",
        "search train.py", "look",
    ]);
    assert_eq!(
        zoomed["matches"],
        "Matched: 40.0% (400.0 ms) of all, and 75.0% of the zoomed frame."
    );
    assert_eq!(reset["matches"], "Matched: 40.0% (400.0 ms).");
    assert_eq!(frames(&reset, 0, "match", "width"), json!([30, 10]));
    assert_eq!(
        frames(&reset, 0, "match", "name"),
        json!(["aten::add_", "aten::add_"])
    );
    assert_eq!(
        frames(&upper, 0, "match", "name"),
        json!(["pad (train.py:11)"])
    );
    assert_eq!(
        [&nothing["matches"], &tooltip["matches"]],
        ["No matches."; 2]
    );
    assert_eq!(folded["matches"], "No matches, except in folded frames.");
    assert_eq!(nested["matches"], "Matched: 100.0% (1.00 s).");
    assert_eq!(
        [
            &zoomed["areMatchesOnScreen"],
            &nothing["areMatchesOnScreen"]
        ],
        [true; 2]
    );
}

#[test]
fn the_zoom_lasts_through_a_change_of_metric_or_of_folding() {
    #[rustfmt::skip]
    let [cpu, wall, whole, folded, lacking, back] = using(&[cpu_job()], &[
        "zoom update (train.py:13)", "look",
        "click [data-metric=wall]", "look",
        "click #fold", "look",
        "click #fold", "look",
        "click #reset", "zoom save (train.py:14)", "click [data-metric=cpu]", "look",
        "click [data-metric=wall]", "look",
    ]);
    for page in [&cpu, &wall, &whole, &folded] {
        assert_eq!(frame_named(page, 0, "update (train.py:13)")["width"], 100);
        assert_eq!(frame_named(page, 0, "aten::add_")["width"], 50);
    }
    assert_eq!(
        frame_named(&cpu, 0, "update (train.py:13)")["amount"],
        "200.0 ms (20.0%)"
    );
    assert_eq!(
        frame_named(&wall, 0, "update (train.py:13)")["amount"],
        "200.0 ms (16.7%)"
    );
    for plumbing in [
        "Module._call_impl (module.py:1)",
        "c10::impl::wrap_kernel_functor_unboxed_::call",
    ] {
        assert!(
            frame_named(&folded, 0, plumbing).is_null()
                && frame_named(&whole, 0, plumbing).is_object()
        );
    }
    says(
        &lacking["panes"][0]["caption"],
        "It has no save (train.py:14) there",
    );
    assert_eq!(frame_named(&back, 0, "save (train.py:14)")["width"], 100);
}

#[test]
fn a_step_is_shown_beside_a_usual_one() {
    #[rustfmt::skip]
    let [slow, usual, whole] = using(&[cpu_job()], &[
        "click #chart [title^='Step 5:']", "look",
        "click #chart [title^='Step 0:']", "look",
        "click #whole", "look",
    ]);
    assert_eq!(slow["steps"][5], "Step 5: 300.0 ms");
    says(
        &slow["panes"][0]["caption"],
        "Step 5, 300.0 ms long. 300.0 ms of wall time.",
    );
    says(
        &slow["panes"][1]["caption"],
        "A usual one: step 0, 100.0 ms long. 100.0 ms of wall time.",
    );
    let corners = [0, 1].map(|pane| &slow["panes"][pane]["corner"]);
    assert!(corners[0][1] == corners[1][1] && corners[0][0].as_i64() < corners[1][0].as_i64());
    assert_eq!(
        frame_named(&slow, 0, "save (train.py:14)")["amount"],
        "200.0 ms (66.7%), against 0 ns in the usual step"
    );
    assert_eq!(
        frames(&slow, 0, "grown", "name"),
        json!([
            "all",
            "python",
            "train (train.py:4)",
            "save (train.py:14)",
            "clock_nanosleep"
        ])
    );
    assert!(frame_named(&slow, 1, "save (train.py:14)").is_null());
    says(
        &slow["sections"]["path"]["text"],
        "200.0 ms 66.7% training loop sleeps: save (train.py:14)",
    );
    says(&usual["panes"][1]["caption"], "A usual one: step 1,");
    assert_eq!(whole["panes"].as_array().unwrap().len(), 1);
}

#[test]
fn the_keyboard_chooses_a_step_zooms_and_reveals_names() {
    #[rustfmt::skip]
    let [moved, zoomed, out, found, step] = using(&[cpu_job()], &[
        "focus #fold", "press Tab ArrowDown ArrowDown ArrowRight ArrowDown ArrowDown", "look",
        "press ArrowUp Enter", "look",
        "press Escape", "look",
        "press / m m ( Backspace Enter", "look",
        "focus #chart-hint button", "press Tab ArrowRight Enter", "look",
    ]);
    assert_eq!(
        moved["revealed"],
        "300.0 ms (30.0%) aten::add_: at::_ops::add__Tensor::call"
    );
    assert_eq!(
        frame_named(&zoomed, 0, "forward (train.py:12)")["width"],
        100
    );
    assert_eq!(frame_named(&out, 0, "forward (train.py:12)")["width"], 40);
    assert_eq!(found["revealed"], "300.0 ms (30.0%) sgemm");
    says(&step["panes"][0]["caption"], "Step 6,");
}

/// The loop waits 60 ms for a worker, which sleeps for 50 ms and decodes for 50, and computes for 40.
fn loader_job() -> Vec<Event> {
    let mut job = Job::new();
    let library = |function, file: &str| {
        python(
            function,
            &format!("/env/site-packages/torch/utils/data/{file}"),
            9,
        )
    };
    let get = python("Queue.get", "/env/lib/python3.12/queue.py", 9);
    let worker = library("_worker_loop", "_utils/worker.py");
    job.thread(3);
    for _ in 0..8 {
        job.sleep(
            1,
            &[
                own("train", 1),
                library("__next__", "dataloader.py"),
                get.clone(),
            ],
            0,
            60,
            Some(2),
        );
        job.run(
            1,
            &[own("forward", 2), native("at::_ops::mm::call")],
            60,
            100,
        );
        job.run(2, &[worker.clone(), own("decode", 3)], 0, 10);
        job.sleep(
            2,
            &[
                worker.clone(),
                own("download", 4),
                native("clock_nanosleep"),
            ],
            10,
            60,
            None,
        );
        job.run(2, &[worker.clone(), own("decode", 3)], 60, 100);
        job.sleep(
            3,
            &[own("monitor", 5), native("clock_nanosleep")],
            0,
            100,
            None,
        );
        job.end_step(100);
    }
    job.finish()
}

#[test]
fn wall_time_leaves_out_the_sleep_that_holds_nothing_up_and_the_path_follows_the_worker() {
    let actions = [
        "click [data-metric=wall]",
        "look",
        "click #idle-threads",
        "look",
    ];
    let [busy, all] = using(&[loader_job()], &actions);
    says(
        &busy["panes"][0]["caption"],
        "1.60 s of wall time. 800.0 ms of idle threads is left out.",
    );
    assert_eq!(frame_named(&busy, 0, "download (train.py:4)")["width"], 25);
    assert_eq!(frame_named(&busy, 0, "train (train.py:1)")["width"], 30);
    assert!(frame_named(&busy, 0, "monitor (train.py:5)").is_null());
    assert_eq!(frame_named(&all, 0, "monitor (train.py:5)")["width"], 33);

    // The model runs while the worker makes the next batch, so it is not on the path.
    let path = &busy["sections"]["path"]["text"];
    says(path, "50.00 ms 50.0% worker 401 runs: decode (train.py:3)");
    says(
        path,
        "50.00 ms 50.0% worker 401 sleeps: download (train.py:4)",
    );
}

#[test]
fn in_a_trace_the_path_stays_on_a_gpu_that_the_loop_runs_ahead_of_and_a_waiting_thread_is_idle() {
    let mut trace = Trace::default();
    // The GPU needs 60 ms for a step that the loop launches in 50.
    for number in 0..5 {
        let at = 50.0 * number as f64;
        trace.step(number, at, 50.0);
        trace.span("cpu_op", "aten::mm", at, 50.0);
        trace.launch(
            ("cudaLaunchKernel", at + 1.0, 0.01),
            ("gemm", 1.0 + 1.2 * at, 45.0),
        );
        trace.launch(
            ("cudaLaunchKernel", at + 2.0, 0.01),
            ("relu", 46.0 + 1.2 * at, 15.0),
        );
    }
    trace.span("python_function", "threading.py(359): wait", 0.0, 250.0);
    trace.events.last_mut().unwrap()["tid"] = 11.into();
    let folder = Folder::default();
    let path = folder.path("page");
    export::write(&trace.open(), Format::Html(Metric::Wall), None, &path).unwrap();
    let [page] = use_page(&path, &["look"]);
    says(
        &page["panes"][0]["caption"],
        "250.0 ms of wall time. 250.0 ms of idle threads is left out.",
    );
    // Step 1 is from 50 ms to 100, of which `relu` has the first 11.
    let path = &page["sections"]["path"]["text"];
    says(
        path,
        "39.00 ms 78.0% GPU 0, stream 7 runs: gemm 11.00 ms 22.0% GPU 0, stream 7 runs: relu",
    );
}

#[test]
fn narrow_screens_keep_line_numbers_and_what_tells_names_apart() {
    let long = |size| {
        format!(
            "void library::detail::fused_kernel<library::detail::Policy<library::Row, library::Column>, library::v{size}::Tile, float>(float*)"
        )
    };
    let mut job = Job::new();
    for _ in 0..6 {
        for (at, end) in ["query", "value"].into_iter().enumerate() {
            let (from, line) = (40 * at as u64, 1234 + at as u32);
            let function = format!("TransformerEncoderBlockWithRotaryAttention.project_{end}");
            job.run(
                1,
                &[
                    own("Trainer.run_one_epoch_of_training", line),
                    own(&function, 77),
                ],
                from,
                from + 40,
            );
            job.launch(&long(64 << at), from + 1, from + 2);
        }
        job.end_step(80);
    }
    #[rustfmt::skip]
    let [medium, narrow, dark, opened] = using(&[job.finish()], &[
        "width 640", "look", "width 375", "look", "theme dark", "look",
        "focus #kernels summary", "press Enter", "look",
    ]);
    for page in [&medium, &narrow] {
        let shown = frames(page, 0, "user", "shown");
        for (at, part) in [":1234", ":1235", "query", "value"].into_iter().enumerate() {
            says(&shown[at], part);
        }
        says(&shown[2], ":77");
        assert_eq!(
            frames(page, 0, "user", "fits"),
            json!([true, true, true, true])
        );
        says(&page["findings"][0]["text"], "(train.py:77)");
        says(
            &page["sections"]["functions"]["text"],
            "Attention.project_query (train.py)",
        );
        assert_eq!(page["scrollsSideways"], false);
    }
    let kernels = &narrow["sections"]["kernels"]["text"];
    says(kernels, "…v64::Tile");
    says(kernels, "…v128::Tile");
    assert!(!kernels.to_string().contains("library::Row"));
    says(&opened["sections"]["kernels"]["text"], "library::Row");
    assert_eq!([&narrow["isDark"], &dark["isDark"]], [false, true]);
    assert!(
        [&narrow, &dark]
            .iter()
            .all(|page| page["leastContrast"].as_f64() > Some(4.5))
    );
}

/// Each rank prepares for `slow` ms, computes for 20 on its GPU, and meets the others, of which the
/// slowest prepares for 60. The transfer takes 10 ms, and an update 10. Each host has its own clock.
fn rank(rank: u32, slow: u64) -> Vec<Event> {
    let mut job = Job::new();
    job.events = opening(&format!("node{rank}"), 0);
    job.start += 7000 * u64::from(rank);
    job.events
        .push(Event::Record(Kind::Process(Box::new(proto::Process {
            id: 1,
            pid: 400,
            rank: Some(rank),
            ..Default::default()
        }))));
    for _ in 0..4 {
        job.run(1, &[own("prepare", 1)], 0, slow);
        job.launch("gemm", slow, slow + 20);
        job.launch(ALL_REDUCE, slow + 20, 90);
        if let [.., Event::ApiCall(launch), _] = &mut job.events[..] {
            (launch.start_ns, launch.end_ns) = (
                launch.start_ns - 20 * MS + 6_000,
                launch.end_ns - 20 * MS + 2_000,
            );
        }
        job.await_gpu(slow + 1, 90);
        job.run(1, &[own("update", 2)], 90, 100);
        job.end_step(100);
    }
    job.finish()
}

#[test]
fn pictures_show_which_rank_waits_for_which_and_the_path_through_the_slow_one() {
    let [page] = using(&[rank(0, 20), rank(1, 60), rank(2, 40)], &["look"]);
    let ranks = &page["sections"]["ranks"];
    assert_eq!(
        ranks["bars"],
        json!([
            [["for rank 1: 40.00 ms", 40]],
            [],
            [["for rank 1: 20.00 ms", 20]]
        ])
    );
    says(
        &ranks["text"],
        "it waited for others, in all others waited for it, in all times it came last times the ranks met",
    );
    let path = &page["sections"]["path"]["text"];
    says(
        path,
        "60.0% rank 1: training loop runs: prepare (train.py:1)",
    );
    says(path, "20.00 ms 20.0% rank 1: GPU 0, stream 7 runs: gemm");
    says(
        path,
        &format!("10.00 ms 10.0% rank 1: GPU 0, stream 7 communicates: {ALL_REDUCE}"),
    );
    says(
        path,
        "10.00 ms 10.0% rank 1: training loop runs: update (train.py:2)",
    );
}

#[test]
fn layers_are_a_tree_of_bars_in_which_repeated_blocks_are_one() {
    let layer = |path: &str, class: &str| {
        let [model, path, class] = ["Net", path, class].map(String::from);
        Layer { model, path, class }.frame()
    };
    let (net, head) = (layer("", "Net"), layer("head", "<b>Head"));
    let mut job = Job::new();
    for _ in 0..5 {
        for at in 0..2 {
            let (block, mlp) = (
                layer(&format!("h.{at}"), "Block"),
                layer(&format!("h.{at}.mlp"), "MLP"),
            );
            job.run(1, &[net.clone(), block.clone()], 20 * at, 20 * at + 10);
            job.run(1, &[net.clone(), block, mlp], 20 * at + 10, 20 * at + 20);
        }
        job.run(1, &[net.clone(), head.clone()], 40, 60);
        let node = native("torch::autograd::Engine::evaluate_function");
        job.run(1, &[node, net.clone(), head.clone()], 60, 100);
        job.end_step(100);
    }
    let [page] = using(&[job.finish()], &["look"]);
    let layers = &page["sections"]["layers"];
    assert_eq!(
        layers["bars"],
        json!([
            [["forward: 300.0 ms", 60], ["backward: 200.0 ms", 40]],
            [["forward: 200.0 ms", 40]],
            [["forward: 100.0 ms", 20]],
            [["forward: 100.0 ms", 20], ["backward: 200.0 ms", 40]],
        ])
    );
    for row in [
        "h.* Block ×2",
        "h.*.mlp MLP ×2",
        "head <b>Head",
        "300.0 ms (60.0%)",
    ] {
        says(&layers["text"], row);
    }
    assert_eq!(
        frame_named(&page, 0, "Net.h.1.mlp (MLP)")["classes"],
        json!(["layer"])
    );
}

#[test]
fn each_metric_has_the_reports_total_and_tables_sort() {
    #[rustfmt::skip]
    let [cpu, wall, gpu, sorted] = using(&[training_job::events()], &[
        "look", "click [data-metric=wall]", "look",
        "click [data-metric=gpu]", "search gemm", "click #kernels th.number", "look",
        "click #kernels th.number", "look",
    ]);
    assert_eq!(cpu["steps"][5], "Step 10: 100.0 ms, kernels 60.00 ms");
    assert_eq!(
        [&cpu, &wall, &gpu].map(|page| &frame_named(page, 0, "all")["amount"]),
        [
            "480.0 ms (100.0%)",
            "840.0 ms (100.0%)",
            "366.0 ms (100.0%)"
        ]
    );
    assert_eq!(
        frames(&gpu, 0, "match", "name"),
        json!(["gemm_backward", "gemm<float, 128>"])
    );
    let first = |page: &Value| page["sections"]["kernels"]["table"]["rows"][0][0].clone();
    assert_eq!([first(&gpu), first(&sorted)], ["gemm_backward", "adamw"]);
}

#[test]
fn a_long_recording_of_many_ranks_makes_a_small_page_that_loses_no_time() {
    let captures = (0..40).map(|rank: u32| {
        let mut job = Job::new();
        job.events = self::rank(rank, 20)[..6].to_vec();
        for number in 0..500 {
            // Every sample has a stack of its own.
            for ms in [0, 2, 4] {
                let name = format!("a_long_name_that_only_this_sample_has_{rank}_{number}_{ms}");
                job.run(
                    1,
                    &[own("train", 1), native(&name), native("leaf")],
                    ms,
                    ms + 2,
                );
            }
            job.launch(ALL_REDUCE, 6 + u64::from(rank == 17), 9);
            job.end_step(if number == 333 { 50 } else { 10 });
        }
        job.finish()
    });
    let results = Results::of(&Vec::from_iter(captures));
    let path = results.export(Format::Html(Metric::Cpu), None);
    let bytes = fs::metadata(&path).unwrap().len();
    assert!(bytes < 3_000_000, "{bytes}");
    let [whole, step] = use_page(
        &path,
        &["search leaf", "look", "click #chart-hint button", "look"],
    );
    assert_eq!(
        frame_named(&whole, 0, "train (train.py:1)")["amount"],
        "120.0 s (100.0%)"
    );
    says(&whole["matches"], "Matched: at least");
    assert_eq!(whole["steps"].as_array().unwrap().len(), 100);
    says(
        &step["panes"][0]["caption"],
        "Step 333, 50.00 ms long. 240.0 ms of wall time.",
    );
    let bars = &whole["sections"]["ranks"]["bars"];
    assert_eq!(
        (bars.as_array().unwrap().len(), &bars[0][0][0]),
        (20, &json!("for rank 17: 1.00 ms"))
    );
}
