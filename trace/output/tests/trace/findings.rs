//! The analyses, on made-up jobs whose answers are easy to work out.

use profd_analysis::Recording;
use profd_capture::model::*;
use profd_capture::proto;
use profd_capture::proto::record::Kind;
use profd_output::export::{Format, Metric};
use profd_output::report::{Diff, View};
use serde_json::{Value, json};

use crate::fixtures::*;
use crate::kineto::{self, Folder, Schema};
use crate::readers::{query, read_with, rows, use_page};
use crate::training_job;

pub fn of_kind(recording: &Recording, kind: &str, columns: &[&str]) -> Value {
    let rows = rows(recording, View::Summary).into_iter();
    let rows = rows.filter(|row| row["kind"] == kind);
    rows.map(|row| Value::from_iter(columns.iter().map(|&name| row[name].clone())))
        .collect()
}

/// Steps of 60 ms in a matrix product, and then this long in a Python function.
pub fn cpu_job(python_ms: &[u64], function: &str) -> Vec<Event> {
    let (mut events, mut start_ms) = (opening("node1", 0), 1000);
    let model = [
        python("train", "/job/train.py", 7),
        native("at::_ops::mm::call"),
        native("sgemm"),
    ];
    let own = [model[0].clone(), python(function, "/job/train.py", 3)];
    for (number, python_ms) in (0..).zip(python_ms) {
        let end_ms = start_ms + 60 + python_ms;
        for ms in (start_ms..end_ms).step_by(2) {
            let frames: &[_] = if ms < start_ms + 60 { &model } else { &own };
            events.push(Event::Sample(sample(1, ms * MS, frames, in_step(number))));
        }
        events.push(step(number, 1, start_ms * MS, end_ms * MS));
        start_ms = end_ms;
    }
    events.push(Event::Record(Kind::End(proto::End::default())));
    events
}

/// Four steps of 100 ms: compute, then a collective that ends for all ranks at 90 ms.
pub fn rank(rank: u32, compute_ms: u64) -> String {
    let span = |cat: &str, name: &str, ms: u64, length_us: u64, id: u64| {
        json!({"ph": "X", "cat": cat, "name": name, "pid": 9, "tid": 9, "ts": 1000 * ms,
               "dur": length_us, "args": {"correlation": id}})
    };
    let events = (1..5).flat_map(|step| {
        // The hosts' clocks disagree.
        let (at, id) = (100 * step + 7777 * u64::from(rank), 2 * step);
        let (name, nccl) = (format!("ProfilerStep#{step}"), "ncclKernel_AllReduce");
        [
            span("user_annotation", &name, at, 100_000, 0),
            span("cuda_runtime", "cudaLaunchKernel", at, 5, id),
            span("kernel", "gemm", at, 1000 * compute_ms, id),
            span("cuda_runtime", "cudaLaunchKernel", at + 1, 5, id + 1),
            span(
                "kernel",
                nccl,
                at + compute_ms,
                1000 * (90 - compute_ms),
                id + 1,
            ),
        ]
    });
    json!({"distributedInfo": {"rank": rank}, "traceEvents": Value::from_iter(events)}).to_string()
}

#[test]
fn the_parts_of_a_step_add_up_to_it() {
    let results = Results::of(&[training_job::events()]);
    for kind in ["anatomy", "gpu_anatomy"] {
        let parts = of_kind(&results.open(), kind, &["step_ns"]);
        let parts = parts.as_array().unwrap().iter();
        let sum_ns: u64 = parts.map(|part| part[0].as_u64().unwrap()).sum();
        assert!(sum_ns.abs_diff(100 * MS) < 4, "{kind}: {sum_ns}");
    }
}

#[test]
fn a_finding_has_its_cost_its_line_and_its_place_in_viewers() {
    let results = Results::of(&[cpu_job(&[40; 6], "</b>pad")]);
    let columns = ["step_ns", "percent", "file", "line", "confidence", "source"];
    assert_eq!(
        of_kind(&results.open(), "python", &columns),
        json!([[40 * MS, 40.0, "/job/train.py", 3, "high", "sampled"]])
    );
    let headline = "</b>pad (train.py:3) runs Python code.";
    let sql = "select slice.name, track.name track from slice join track on track_id = track.id \
               where category = 'finding'";
    assert_eq!(
        query(&results.export(Format::Perfetto, None), [sql]),
        [json!([{"name": format!("1. {headline}"), "track": "Findings"}])]
    );
    let [page] = use_page(&results.export(Format::Html(Metric::Cpu), None), &["look"]);
    assert!(
        page["findings"][0]["text"]
            .as_str()
            .unwrap()
            .contains(headline)
    );
}

#[test]
fn an_odd_step_is_named_with_what_it_alone_did() {
    let results = Results::of(&[cpu_job(&[0, 0, 0, 0, 0, 200, 0, 0], "rebuild")]);
    assert_eq!(
        of_kind(&results.open(), "odd_step", &["headline", "total_ns"]),
        json!([[
            "Step 5 takes 260.0 ms, against a median of 60.00 ms: in it, rebuild (train.py:3) runs \
             Python code.",
            200 * MS
        ]])
    );
}

#[test]
fn too_little_evidence_is_said_and_leaves_no_confident_finding() {
    let mut lossy = cpu_job(&[40; 6], "pad");
    let lost = Kind::Counter(proto::Counter {
        name: "samples_lost".into(),
        increase: 100,
    });
    lossy.insert(lossy.len() - 1, Event::Record(lost));
    let mut sparse = cpu_job(&[40; 6], "pad");
    sparse.retain(|event| !matches!(event, Event::Sample(one) if one.time_ns % (20 * MS) > 0));
    for (events, doubt) in [
        (cpu_job(&[400], "pad"), "a single step"),
        (lossy, "25.0% of the samples were lost"),
        (sparse, "only 30 samples"),
    ] {
        let results = Results::of(&[events]);
        let rows = rows(&results.open(), View::Summary);
        assert!(rows.iter().all(|row| row["confidence"] != "high"));
        let said = of_kind(&results.open(), "too_little_evidence", &["text"]);
        assert!(said.to_string().contains(doubt), "{doubt}: {said}");
    }
}

#[test]
fn the_straggler_has_the_shortest_collective() {
    let folder = Folder::default();
    for (number, compute_ms) in [(0, 40), (1, 40), (2, 85)] {
        folder.write(&format!("{number}.json"), rank(number, compute_ms));
    }
    let recording = Recording::open(&[folder.path("")]).unwrap();
    let first = &rows(&recording, View::Ranks)[0];
    assert_eq!(
        json!(["rank", "total_ns", "count", "name", "extra_ns"].map(|name| &first[name])),
        json!([2, 4 * 45 * MS, 4, "gemm", 45 * MS])
    );
    assert_eq!(
        of_kind(&recording, "straggler", &["finding", "name", "step_ns"]),
        json!([[1, "rank 2", 45 * MS]])
    );
    folder.write("2.json", rank(2, 41));
    let even = Recording::open(&[folder.path("")]).unwrap();
    assert_eq!(of_kind(&even, "straggler", &["text"]), json!([]));
}

#[test]
fn the_gpus_anatomy_is_that_of_holistic_trace_analysis() {
    let folder = Folder::default();
    let stepless = kineto::trace(Schema::Today, 0).replace("ProfilerStep#", "iteration ");
    let recording = folder.import(stepless).unwrap();
    let ours = of_kind(&recording, "gpu_anatomy", &["total_ns"]);
    assert_eq!(ours, json!([[200_500], [20_000], [59_500], [1_900_000]]));
    let theirs = read_with("hta-breakdown", folder.path(""));
    // Its doubles hold such late times to a quarter of a microsecond.
    for (part, ns) in [200_500, 79_500, 1_900_000].into_iter().enumerate() {
        assert!(
            theirs[part].as_u64().unwrap().abs_diff(ns) <= 1000,
            "{theirs}"
        );
    }
}

#[test]
fn a_diff_tells_a_change_from_noise_and_from_too_few_steps() {
    let slowdown = |before: &[u64], after: &[u64]| {
        let [before, after] = [before, after].map(|ms| Results::of(&[cpu_job(ms, "pad")]));
        Diff::new(&before.open(), &after.open()).unwrap().slowdown()
    };
    assert_eq!(slowdown(&[20; 8], &[40; 8]), Some(25.0));
    assert_eq!(slowdown(&[40; 8], &[20; 8]), Some(0.0));
    let wandering = [10, 50, 0, 40, 20, 60, 0, 30];
    assert_eq!(slowdown(&[20; 8], &wandering), Some(0.0));
    assert_eq!(slowdown(&[20; 2], &[80; 2]), None);
}

/// Eight equal steps. Each part is a stack that runs for so many ms, or sleeps if it ends so.
fn steady_job(parts: &[(&[Frame], u64)]) -> Vec<Event> {
    let (mut events, mut now_ms) = (opening("node1", 0), 1000);
    for number in 0..8 {
        let (start_ms, place) = (now_ms, in_step(number));
        for &(frames, ms) in parts {
            if &*frames[frames.len() - 1].function == "clock_nanosleep" {
                events.push(wait(1, now_ms * MS, (now_ms + ms) * MS, frames, place));
            } else {
                let times = (now_ms..now_ms + ms).step_by(2);
                events.extend(times.map(|ms| Event::Sample(sample(1, ms * MS, frames, place))));
            }
            now_ms += ms;
        }
        events.push(step(number, 1, start_ms * MS, now_ms * MS));
    }
    events.push(Event::Record(Kind::End(proto::End::default())));
    events
}

pub fn work_and_sleep(work_ms: u64, sleep_ms: u64) -> Vec<Event> {
    let nap = [python("nap", "/job/train.py", 5), native("clock_nanosleep")];
    let work = [python("work", "/job/train.py", 3)];
    steady_job(&[(&work, work_ms), (&nap, sleep_ms)])
}

fn diff(before: Vec<Event>, after: Vec<Event>) -> Diff {
    let [before, after] = [before, after].map(|events| Results::of(&[events]));
    Diff::new(&before.open(), &after.open()).unwrap()
}

#[test]
fn a_diff_cannot_judge_recordings_with_no_steps_that_were_cut_off() {
    let stepless = |ms| {
        let mut events = work_and_sleep(ms, 2);
        events.retain(|event| !matches!(event, Event::Record(Kind::Step(_))));
        events
    };
    let diff = diff(stepless(20), stepless(200));
    assert_eq!(diff.slowdown(), None);
    assert!(diff.verdict().contains("--step-on"), "{}", diff.verdict());
}

#[test]
fn a_diff_sees_small_changes_of_sleeps_and_of_steady_work() {
    let longer_sleep = diff(work_and_sleep(2, 98), work_and_sleep(2, 104));
    assert_eq!(longer_sleep.slowdown(), Some(6.0));
    let more_work = diff(work_and_sleep(198, 2), work_and_sleep(228, 2));
    assert_eq!(more_work.slowdown(), Some(15.0));
    assert_eq!(more_work.blind_below(), None);
    let drifted = diff(work_and_sleep(198, 2), work_and_sleep(210, 2));
    assert_eq!(drifted.slowdown(), Some(0.0));
    assert_eq!(drifted.blind_below().map(f64::round), Some(10.0));
}

#[test]
fn a_diff_counts_only_the_explained_part_of_a_change_within_noise() {
    let partly = diff(work_and_sleep(198, 2), work_and_sleep(206, 12));
    assert_eq!(partly.slowdown(), Some(5.0));
    assert!(partly.verdict().starts_with("The step is 5.0% slower."));
    let capped = diff(work_and_sleep(198, 2), work_and_sleep(194, 12));
    assert_eq!(capped.slowdown(), Some(3.0));
}

#[test]
fn a_diff_cannot_judge_a_recording_that_lost_much() {
    let mut lossy = work_and_sleep(50, 2);
    let lost = Kind::Counter(proto::Counter {
        name: "samples_lost".into(),
        increase: 200,
    });
    lossy.insert(lossy.len() - 1, Event::Record(lost));
    let diff = diff(work_and_sleep(20, 2), lossy);
    assert_eq!(diff.slowdown(), None);
    assert!(
        diff.doubt()
            .contains("second recording, 50.0% of the samples")
    );
}

#[test]
fn interpolation_is_a_stray_operator_and_no_forward_pass() {
    let preview = [
        python("preview", "/job/train.py", 8),
        python(
            "interpolate",
            "/env/site-packages/torch/nn/functional.py",
            9,
        ),
        native("at::_ops::upsample_bilinear2d::call"),
        native("upsample_kernel"),
    ];
    let backward = [
        python("train", "/job/train.py", 7),
        python("backward", "/env/site-packages/torch/autograd/graph.py", 9),
        native("sgemm"),
    ];
    let results = Results::of(&[steady_job(&[(&preview, 80), (&backward, 10)])]);
    let lines = |kind| of_kind(&results.open(), kind, &["line"]);
    assert_eq!(lines("extra_forward"), json!([]));
    assert_eq!(lines("operator"), json!([[8]]));
}

#[test]
fn arithmetic_on_numpys_scalars_is_a_loop_in_python() {
    for (leaf, kind) in [
        ("ufunc_generic_fastcall", "python"),
        ("DOUBLE_divide", "native"),
    ] {
        let numpy = |function| Frame {
            module: "/env/site-packages/numpy/_core/_multiarray_umath.so".into(),
            ..native(function)
        };
        let line = python("normalize", "/job/train.py", 3);
        let stack = [line, numpy("gentype_true_divide"), numpy(leaf)];
        let results = Results::of(&[steady_job(&[(&stack, 40)])]);
        assert_eq!(of_kind(&results.open(), kind, &["line"]), json!([[3]]));
    }
}

#[test]
fn a_label_of_the_loop_does_not_explain_another_threads_gap() {
    let span = |cat: &str, name: &str, tid: u64, ms: u64, length_ms: u64, id: u64| {
        json!({"ph": "X", "cat": cat, "name": name, "pid": 9, "tid": tid, "ts": 1000 * ms,
               "dur": 1000 * length_ms, "args": {"correlation": id}})
    };
    let events = [
        span("user_annotation", "ProfilerStep#1", 9, 100, 100, 0),
        span("user_annotation", "## backward ##", 9, 101, 98, 0),
        span("user_annotation", "Optimizer.step#SGD.step", 9, 199, 1, 0),
        span("cuda_runtime", "cudaLaunchKernel", 10, 102, 1, 1),
        span("kernel", "gemm", 7, 103, 7, 1),
        span("cuda_runtime", "cudaLaunchKernel", 10, 190, 1, 2),
        span("kernel", "gemm", 7, 191, 7, 2),
    ];
    let folder = Folder::default();
    let recording = folder.import(json!({"traceEvents": events}).to_string());
    let rows = rows(&recording.unwrap(), View::Idle);
    assert_eq!(rows[0]["cause"], "unknown", "{rows:?}");
    assert_eq!(rows[0]["total_ns"], 81 * MS);
}

#[test]
fn exposed_communication_with_no_line_names_its_kernel() {
    let folder = Folder::default();
    let recording = folder.import(rank(0, 40)).unwrap();
    let names = of_kind(&recording, "communication", &["name"]);
    assert_eq!(names, json!([["ncclKernel_AllReduce"]]));
}

#[test]
fn a_negative_duration_is_counted() {
    let text = kineto::trace(Schema::Today, 0).replace(r#""dur": 30"#, r#""dur": -1"#);
    let warnings = Folder::default().import(text).unwrap().warnings();
    assert!(warnings[0].contains("negative `dur`") && warnings[0].ends_with(": 2."));
}
