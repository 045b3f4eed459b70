//! Each request against the job's own clock.

use profd_tests::{Finished, Job, Scratch, profctl, python_workload, pythons};

use crate::{Summary, native, number, serve};

/// Each logged call must have one request, which starts and ends where the job's clock allows.
/// `is_seen` says which of the ends must be exact.
fn assert_requests(scratch: &Scratch, log: &Finished, is_seen: fn(usize) -> bool, what: &str) {
    let (rows, calls) = (scratch.results().rows("requests"), log.logged("request "));
    assert_eq!(rows.len(), calls.len(), "{what}: {rows:#?}");
    for (index, call) in calls.into_iter().enumerate() {
        let is_its = |row: &&serde_json::Value| {
            let start_ns = number(row, "start_ns");
            let end_ns = start_ns + number(row, "total_ns");
            // An end that comes long after its frame has gone is not believed.
            let was_held_up = call[3] - call[2] >= 2_000_000 && row["source"] == "sampled";
            let ends_right = match is_seen(index) && !was_held_up {
                true => row["source"] == "exact" && (call[2]..=call[3]).contains(&end_ns),
                // Half the time between two looks is the error, which a busy machine can stretch.
                false => end_ns >= call[1].midpoint(call[2]),
            };
            (call[0]..=call[1]).contains(&start_ns) && ends_right
        };
        assert!(
            rows.iter().any(|row| is_its(&row)),
            "{what}: {call:?} in {rows:#?}"
        );
    }
    for row in rows {
        assert_eq!(
            number(&row, "running_ns") + number(&row, "waited_ns"),
            number(&row, "total_ns")
        );
        assert_eq!(row["partial"], false);
    }
}

fn is_free_threaded(python: &str) -> bool {
    python.ends_with("t/bin/python3")
}

#[test]
fn a_pools_requests_end_by_return_or_exception_on_every_cpython() {
    for python in pythons() {
        let scratch = Scratch::default();
        let log = scratch.record_loop(
            "--request-on py:serving.py:handle",
            &mut python_workload(&python, "serving.py pool"),
        );
        assert_requests(
            &scratch,
            &log,
            if is_free_threaded(&python) {
                |_| false
            } else {
                |_| true
            },
            &python,
        );
    }
}

#[test]
fn coroutines_overlap_and_end_before_their_tasks_do_on_every_cpython() {
    for python in pythons().iter().filter(|python| !is_free_threaded(python)) {
        let scratch = Scratch::default();
        let log = scratch.record_loop(
            "--request-on py:respond",
            &mut python_workload(python, "serving.py gathered"),
        );
        // A task keeps the traceback of those that raise, and with that their frames.
        assert_requests(&scratch, &log, |index| index % 4 != 1, python);
        let awaits = scratch.results().events().filter_map(|event| match event {
            profd_capture::model::Event::RequestPart(part) if !part.awaits.is_empty() => {
                Some(part.awaits)
            }
            _ => None,
        });
        let names = awaits
            .map(|stack| Vec::from_iter(stack.iter().map(|frame| frame.function.to_string())));
        let names = Vec::from_iter(names);
        assert!(
            !names.is_empty()
                && names
                    .iter()
                    .all(|one| one == &["respond", "fetch", "sleep"]),
            "{python}: {names:?}"
        );
    }
}

#[test]
fn a_native_functions_calls_are_requests_and_slices_of_the_timeline() {
    let scratch = Scratch::default();
    let log = scratch.record_loop(
        "--request-on symbol:handle",
        &mut native(&scratch, "libplain.so", "threads"),
    );
    assert_requests(&scratch, &log, |_| true, "native");
    for row in scratch.results().rows("requests") {
        assert!(
            number(&row, "waited_ns") >= 9_000_000 && number(&row, "running_ns") >= 1_000_000,
            "{row}"
        );
    }
    assert_eq!(Summary::of(&scratch).row("latency")["count"], 9);
    let mut export = profctl("export --format chrome -o trace.json out");
    Job::run(export.current_dir(scratch.path(""))).succeeded();
    let trace: serde_json::Value =
        serde_json::from_slice(&std::fs::read(scratch.path("trace.json")).unwrap()).unwrap();
    let slices = trace["traceEvents"].as_array().unwrap().iter();
    assert_eq!(
        slices
            .filter(|one| one["cat"] == "request" && one["name"] == "handle")
            .count(),
        9
    );
}

#[test]
fn a_handler_that_is_not_there_is_explained() {
    let scratch = Scratch::default();
    serve(&scratch, "light", "--request-on py:respnd");
    let text = Summary::of(&scratch).row("no_requests")["text"].to_string();
    assert!(
        text.contains("matches no Python function") && text.contains("py:respond"),
        "{text}"
    );
    Job::run(&mut scratch.profctl("record --pid 1 --request-on label:x"))
        .exited(2)
        .said("py:GLOB or symbol:GLOB");
}

#[test]
fn a_schedule_in_steps_ends_with_what_it_has_when_the_traffic_stops() {
    for marker in [
        "--step-on py:Handler.handle",
        "--request-on py:Handler.handle",
    ] {
        let scratch = Scratch::default();
        let mut job = Job::start(&mut python_workload("python3", "serving.py goes_quiet"));
        job.expect("ready");
        let recorder =
            scratch.start_recording(&job, &format!("{marker} --active 100 --step-timeout 4s"));
        job.go();
        recorder
            .finish()
            .succeeded()
            .said("the server made no step for 4s");
        assert_eq!(
            scratch.results().step_numbers()[..4],
            [0, 1, 2, 3],
            "{marker}"
        );
    }
}
