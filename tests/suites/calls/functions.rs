use std::time::Duration;

use nix::sys::signal::Signal;
use profd_capture::model::{Event, Outcome};
use profd_tests::processor::{LANDING_PADS, NO_LANDING_PADS, TRAP_HANDLER};
use profd_tests::{Finished, Job, Scratch, linux_version, may_miss_first_calls};
use serde_json::Value;

use crate::{MILLISECOND, number, row};

fn traced(scratch: &Scratch, flags: &str, scene: &str) -> (Finished, Vec<Value>) {
    let program = scratch.compile("calls.cc", flags);
    let options = "--trace-fn counted_* --trace-fn model::scale*";
    let finished = scratch.run(options, program, scene).succeeded();
    (finished, scratch.results().rows("calls"))
}

/// The scene `processes` makes `own` calls in three threads, and then ten in each of three children.
#[track_caller]
fn assert_counts_all(recorder: Finished, leaf: &Value, own: u64) {
    let found = ["count", "threads", "unreturned"].map(|column| number(leaf, column));
    if may_miss_first_calls() && leaf["source"] != "exact" {
        recorder.said("first calls may be missing");
        assert!((own..=own + 30).contains(&found[0]), "{leaf}");
    } else {
        assert_eq!(
            (found, &leaf["source"]),
            ([own + 30, 6, 0], &"exact".into())
        );
    }
}

#[test]
fn every_call_counts_from_before_main_in_threads_and_children() {
    for flags in ["", "-static", "-O0", &format!("{LANDING_PADS} -no-pie")] {
        println!("compiled with {flags:?}");
        let (recorder, rows) = traced(&Scratch::default(), flags, "processes");
        assert_counts_all(recorder, row(&rows, "counted_leaf"), 1 + 1000 + 500);
        assert_eq!(rows.len(), 1);
    }
}

#[test]
fn a_running_job_is_traced_from_then_on() {
    let scratch = Scratch::default();
    let mut job = Job::ready(scratch.compile("calls.cc", ""), "processes");
    let recorder = scratch.start_recording(&job, "--trace-fn counted_leaf");
    job.go();
    job.finish().succeeded();
    let recorder = recorder.finish().succeeded();
    let rows = scratch.results().rows("calls");
    assert_counts_all(recorder, row(&rows, "counted_leaf"), 1500);
}

#[test]
fn a_sample_inside_a_probe_has_its_exact_stack() {
    let scratch = Scratch::default();
    // The function starts with a push of one byte, which the trap seems to have passed.
    let flags = format!("-O0 -fno-omit-frame-pointer {NO_LANDING_PADS}");
    let program = scratch.compile("calls.cc", &flags);
    let options = "--trace-fn counted_leaf --frequency 9999 --format folded";
    scratch.run(options, program, "many").succeeded();
    let (mut in_probe, mut exact) = (0, 0);
    for event in scratch.results().events() {
        let Event::Sample(sample) = event else {
            continue;
        };
        let names = Vec::from_iter(sample.stack.iter().map(|frame| &*frame.function)).join(";");
        if names.contains(&format!("counted_leaf;{TRAP_HANDLER}")) {
            let is_right = names.contains("main;leaves;counted_leaf");
            exact += u32::from(is_right && sample.outcome == Outcome::Complete);
            in_probe += 1;
        }
    }
    // The rest fell between the two writes with which the kernel emulates the push.
    assert!(
        in_probe >= 50 && exact * 100 >= in_probe * 95,
        "{exact} of {in_probe}"
    );
}

#[test]
fn times_agree_with_the_jobs_own_clock() {
    let scratch = Scratch::default();
    let (log, rows) = traced(&scratch, "", "times");
    let logged = |name: &str| log.logged(name).iter().map(|line| line[0]).sum::<u64>();
    let within = |name: &str, column: &str, least_ms: u64, most_ns: u64| {
        let found = number(row(&rows, name), column);
        let truth = least_ms * MILLISECOND..=most_ns;
        assert!(truth.contains(&found), "{name} {column} {found} {truth:?}");
    };
    within("counted_recursive", "total_ns", 20, logged("recursive"));
    within("counted_recursive", "mean_ns", 20, logged("recursive"));
    within("counted_sleeper", "elapsed_ns", 300, logged("parallel"));
    within("counted_sleeper", "total_ns", 1200, 4 * logged("parallel"));
    within("counted_tail", "total_ns", 30, logged("tail"));

    let counts = rows.iter().map(|row| {
        let name = row["name"].as_str().unwrap();
        assert_eq!(row["unreturned"], 0, "{name}");
        format!("{name} {}", row["count"])
    });
    let mut counts = Vec::from_iter(counts);
    counts.sort();
    let expected = "counted_leaf 1, counted_recursive 50, counted_sleeper 4, counted_switch 80, \
                    counted_tail 3, model::scale<double> 1, model::scale<int> 1";
    assert_eq!(counts.join(", "), expected);

    let alone = Job::ready(scratch.path("calls"), "times").finish();
    assert_eq!(log.logged("sum"), alone.logged("sum"));
    let [slices] = scratch.results().query(
        "trace.pftrace",
        [
            "select count(*) as n, max(depth) - min(depth) as deep from slice \
          where name = 'counted_recursive' and category != 'sampled_stack'",
        ],
    );
    assert_eq!(slices, [serde_json::json!({"n": 50, "deep": 49})]);
}

#[test]
fn a_wait_for_a_callers_probe_is_no_part_of_the_call() {
    let scratch = Scratch::default();
    let mut job = Job::ready(scratch.compile("calls.cc", ""), "tail");
    let recorder = scratch.start_recording(&job, "--trace-fn counted_tail");
    recorder.signal(Signal::SIGSTOP);
    job.go();
    std::thread::sleep(Duration::from_millis(400));
    recorder.signal(Signal::SIGCONT);
    let with_wait_ns = job.finish().succeeded().logged("tail")[0][0];
    recorder.finish().succeeded();
    let (rows, held_ns) = (
        scratch.results().rows("calls"),
        scratch.results().count("job_held_ns"),
    );
    let call_ns = number(row(&rows, "counted_tail"), "total_ns");
    assert!(
        held_ns > 100 * MILLISECOND
            && (10 * MILLISECOND..=with_wait_ns - held_ns).contains(&call_ns),
        "{call_ns} ns of {with_wait_ns}, of which {held_ns} were held"
    );
}

#[test]
fn a_held_thread_that_loses_its_cpu_keeps_no_other_waiting() {
    let scratch = Scratch::default();
    scratch.compile("calls.cc", "");
    let script = "for _ in 1 2 3 4 5 6 7; do ./calls processes & done; wait";
    std::fs::write(scratch.path("many.sh"), script).unwrap();
    (scratch.run(
        "--trace-fn counted_leaf",
        "taskset",
        "--cpu-list 0 sh many.sh",
    ))
    .succeeded();
    let (mut by_turns, mut with_map_locked) = (0, 0);
    for event in scratch.results().events() {
        if let Event::Wait(wait) = event {
            let has = |name| wait.stack.iter().any(|frame| &*frame.function == name);
            by_turns += u32::from(has("task_work_run"));
            with_map_locked += u32::from(has("bpf_copy_from_user_task"));
        }
    }
    // An older kernel has no other way to let a held thread yield.
    let has_turns = linux_version() >= (6, 18);
    assert!(
        if has_turns {
            by_turns > 0 && with_map_locked == 0
        } else {
            by_turns + with_map_locked > 0
        },
        "{by_turns} {with_map_locked}"
    );
}

#[test]
fn exceptions_and_long_jumps_harm_neither_the_job_nor_the_count() {
    for flags in ["", "-static"] {
        let (log, rows) = traced(&Scratch::default(), flags, "exceptions");
        assert_eq!(log.logged("escaped"), [[5, 5]]);
        for name in ["counted_thrower", "counted_passer", "counted_jumper"] {
            let row = row(&rows, name);
            let counts = [number(row, "count"), number(row, "unreturned")];
            assert_eq!(counts, [10, 5], "{row} {flags}");
            // The job sleeps for 250 ms after they were left.
            assert!(number(row, "total_ns") < 200 * MILLISECOND, "{row} {flags}");
        }
    }
}

#[test]
fn awkward_functions_are_counted_rightly_or_explained() {
    let scratch = Scratch::default();
    let program = scratch.compile("calls.cc", "");
    let options = "--trace-fn awkward_* --trace-fn counted_tail --step-on symbol:awkward_avx";
    let log = scratch.run(options, program, "awkward").succeeded();
    assert_eq!(log.logged("awkward"), [[10, 1023]]);
    log.said("counted_tail, were not seen to end");
    assert_eq!(scratch.results().step_numbers().len(), 10);
    let rows = scratch.results().rows("calls");
    for (name, source) in [
        ("awkward_locked", "exact"),
        ("awkward_avx", "exact"),
        ("counted_tail", "sampled"),
    ] {
        let row = row(&rows, name);
        assert_eq!(
            (number(row, "count"), &row["source"]),
            (10, &source.into()),
            "{name}"
        );
    }
    let is_version = |row: &&Value| {
        let name = row["name"].as_str().unwrap();
        name.starts_with("awkward_chosen") && !name.contains("resolver")
    };
    let versions = Vec::from_iter(
        rows.iter()
            .filter(is_version)
            .map(|row| number(row, "count")),
    );
    assert_eq!(versions, [10]);
}

#[test]
fn a_library_that_is_loaded_later_is_traced_from_its_first_call() {
    let scratch = Scratch::default();
    let library = scratch.compile_as("steps.so", "steps.c", "-DLIBRARY -shared -fPIC");
    let loader = scratch.compile("steps.c", "-DLOADER");
    let arguments = format!("12 2 {}", library.display());
    (scratch.run("--trace-fn in_*", loader, &arguments)).succeeded();
    let rows = scratch.results().rows("calls");
    assert_eq!(row(&rows, "in_steps_5_to_10")["count"], 6);
    assert_eq!(row(&rows, "in_other_steps")["count"], 6);
}

#[test]
fn a_pattern_that_matches_nothing_or_too_much_says_what_to_use() {
    let scratch = Scratch::default();
    let program = scratch.compile("calls.cc", "");
    let run = |options: &str| scratch.run(options, &program, "processes");
    run("--trace-fn counted_leef")
        .said("matches no function")
        .said("counted_leaf");
    run("--trace-fn counted_tail").said("were not called");
    run("--trace-fn *").exited(125).said("narrower pattern");
    run("--record-shapes").said("found no operators");
}
