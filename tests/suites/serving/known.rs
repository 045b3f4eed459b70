//! Servers that are found with no marker, against stand-ins. `make test-servers` runs real ones.

use std::collections::BTreeMap;

use nix::sys::signal::Signal;
use profd_tests::{Job, Scratch, profctl, python_workload, torch_python};
use serde_json::Value;

use crate::{Summary, native, number};

fn fake(scratch: &Scratch, name: &str) {
    scratch.record_loop(
        "",
        &mut python_workload("python3", &format!("fake_servers.py {name}")),
    );
}

/// Every stand-in for a model server runs these batches. One that was read too late is counted, and
/// never wrong.
fn assert_batches(scratch: &Scratch, processes: usize) {
    let mut by_process = BTreeMap::<u64, Vec<Value>>::new();
    for step in scratch.results().rows("steps") {
        by_process
            .entry(number(&step, "pid"))
            .or_default()
            .push(step);
    }
    assert_eq!(by_process.len(), processes);
    let mut unread = 0;
    for steps in by_process.values() {
        assert_eq!(steps.len(), 18);
        for (at, step) in steps.iter().enumerate() {
            let (phase, tokens) = match at {
                0 => ("prefill", 16),
                1..9 => ("decode", 2),
                9 => ("mixed", 502),
                _ => ("decode", 3),
            };
            unread += u64::from(step["phase"].is_null());
            assert!(
                step["phase"].is_null() || step["phase"] == phase && step["tokens"] == tokens,
                "{step}"
            );
        }
    }
    assert_eq!(
        unread,
        scratch
            .results()
            .quality("batches_unreadable")
            .as_u64()
            .unwrap_or(0)
    );
    assert!(unread < 9 * processes as u64);
    let summary = Summary::of(scratch);
    // What profd does not know the batch of, it cannot call a prefill.
    if by_process.values().any(|steps| steps[9]["phase"].is_null()) {
        return println!("the batch of step 9 was read too late to test its finding");
    }
    let headline = summary.row("long_prefill")["headline"].to_string();
    assert!(headline.contains("step 9, with 502 tokens"), "{headline}");
    assert!(
        summary.0.iter().all(
            |row| row["kind"] != "odd_step" || !row["headline"].to_string().contains("Step 9 ")
        )
    );
}

#[test]
fn llama_cpps_steps_have_their_phase_and_tokens() {
    for marker in ["", "--step-on symbol:llama_decode"] {
        let scratch = Scratch::default();
        scratch.record_loop(marker, &mut native(&scratch, "libllama.so", "llama"));
        assert_eq!(scratch.results().marker(), "symbol:llama_decode");
        assert_batches(&scratch, 1);
    }
}

#[test]
fn a_triton_backends_calls_are_steps() {
    let scratch = Scratch::default();
    scratch.record_loop("", &mut native(&scratch, "libtriton_toy.so", "triton"));
    assert_eq!(
        scratch.results().marker(),
        "symbol:TRITONBACKEND_ModelInstanceExecute"
    );
    assert_eq!(scratch.results().step_numbers(), [0, 1, 2, 3, 4, 5]);
}

#[test]
fn vllms_engine_and_worker_both_step_and_an_idle_spin_is_no_work() {
    let scratch = Scratch::default();
    fake(&scratch, "vllm");
    assert_batches(&scratch, 2);
    let summary = Summary::of(&scratch);
    assert!(number(summary.row("no_work"), "total_ns") > 0);
    assert!(
        !summary.causes().contains(&"queue"),
        "{:?}",
        summary.causes()
    );
}

#[test]
fn sglangs_polling_is_no_work() {
    let scratch = Scratch::default();
    fake(&scratch, "sglang");
    assert_eq!(scratch.results().marker(), "py:Scheduler.run_batch");
    assert_batches(&scratch, 1);
    assert!(number(Summary::of(&scratch).row("no_work"), "total_ns") >= 400_000_000);
}

#[test]
fn fastapis_requests_are_named_by_their_endpoints_as_text() {
    let scratch = Scratch::default();
    let mut job = Job::start(&mut python_workload("python3", "fake_servers.py fastapi"));
    job.expect("ready");
    let recorder = scratch.start_recording(&job, "");
    job.go();
    // The names are read from the job's memory, so it must outlive the recording.
    job.expect("ready");
    recorder.end(Signal::SIGINT).succeeded();
    let rows = scratch.results().rows("requests");
    let names = Vec::from_iter(rows.iter().map(|row| row["name"].as_str().unwrap()));
    assert_eq!(names, ["/health (health)", "/<b>{id} (predict)"].repeat(5));
    let mut export = profctl("export --format html -o page.html out");
    Job::run(export.current_dir(scratch.path(""))).succeeded();
    let page = std::fs::read_to_string(scratch.path("page.html")).unwrap();
    assert!(page.contains("/&lt;b&gt;{id}") && !page.contains("/<b>{id}"));
}

#[test]
fn a_batch_job_that_calls_a_library_still_waits_for_its_input() {
    let scratch = Scratch::default();
    fake(&scratch, "batch_job");
    let summary = Summary::of(&scratch);
    assert_eq!(summary.row("latency")["count"], 12);
    assert_eq!(summary.causes()[0], "pipe");
}

#[test]
fn a_function_that_is_called_too_often_is_left_alone() {
    let scratch = Scratch::default();
    fake(&scratch, "tiny_model");
    let note = Summary::of(&scratch).row("server_not_watched")["text"].to_string();
    assert!(note.contains("would slow it"), "{note}");
}

#[test]
fn the_passes_of_generate_are_steps_unless_the_job_goes_on_to_train() {
    let record = |job: &str| {
        let scratch = Scratch::default();
        let mut job = python_workload(torch_python(), &format!("fake_servers.py {job}"));
        scratch.record_loop("", &mut job);
        scratch
    };
    let served = record("generate");
    let steps = served.results().rows("steps");
    let expected = [("prefill", 21), ("decode", 3), ("decode", 3)].repeat(4);
    assert_eq!(steps.len(), expected.len());
    let read = Vec::from_iter((steps.iter().zip(expected)).filter(|one| !one.0["phase"].is_null()));
    for (step, (phase, tokens)) in &read {
        assert!(
            step["phase"] == *phase && step["tokens"] == *tokens,
            "{step}"
        );
    }
    let unread = served.results().count("batches_unreadable") as usize;
    assert!(read.len() + unread == 12 && unread < 6, "{steps:?}");

    let marker = record("generate_then_train").results().marker();
    assert!(marker.contains("Optimizer.step"), "{marker}");
}
