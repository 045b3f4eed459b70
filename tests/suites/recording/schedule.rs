//! Which steps and which time a schedule keeps.

use nix::sys::signal::Signal;
use profd_capture::model::Event;
use profd_capture::proto::{Window, record::Kind};
use profd_tests::{Job, Results, Scratch, eventually};

use crate::{KEPT, ON_TRAIN_STEP, SCHEDULE};

fn run(options: &str, arguments: &str) -> Scratch {
    let scratch = Scratch::default();
    let program = scratch.compile("steps.c", "");
    scratch
        .run(&format!("{ON_TRAIN_STEP} {options}"), program, arguments)
        .succeeded();
    scratch
}

fn windows(results: &Results) -> Vec<Window> {
    let windows = results.records().filter_map(|record| match record {
        Kind::Window(window) => Some(window),
        _ => None,
    });
    windows.collect()
}

#[test]
fn exactly_the_active_steps_are_kept_with_or_without_warmup() {
    for schedule in [
        SCHEDULE,
        "--wait 5 --warmup 0 --active 6",
        "--skip-first 5 --active 6",
    ] {
        // On a shared CPU it is chance whom a tick finds, so the count needs many ticks.
        let scratch = run(&format!("{schedule} --frequency 2999"), "12 150");
        let results = scratch.results();
        assert_eq!(results.step_numbers(), KEPT);
        assert_eq!(results.quality("end_reason"), "schedule_done");
        let stacks = results.folded("cpu");
        assert_eq!(stacks.of("in_other_steps"), 0);
        stacks.assert_chain("main;train_step;in_steps_5_to_10");
        // The first step is sampled as wholly as the rest.
        for row in results.rows("steps") {
            assert!(
                row["sampled_cpu_ns"].as_u64().unwrap() >= 90_000_000,
                "{schedule}: {row}"
            );
        }
    }
}

#[test]
fn cycles_repeat_and_each_gets_its_own_trace() {
    let scratch = run(
        "--skip-first 1 --wait 2 --warmup 1 --active 2 --repeat 3 --skip-first-wait",
        "20 10",
    );
    let results = scratch.results();
    let kept: Vec<_> = results
        .steps()
        .iter()
        .map(|step| (step.cycle, step.number))
        .collect();
    assert_eq!(kept, [(1, 2), (1, 3), (2, 7), (2, 8), (3, 12), (3, 13)]);
    let [names] = results.query(
        "trace.cycle2.pftrace",
        ["select name from slice where name glob 'Prof*'"],
    );
    let names: Vec<_> = names
        .iter()
        .map(|row| row["name"].as_str().unwrap())
        .collect();
    assert_eq!(names, ["ProfilerStep#7", "ProfilerStep#8"]);
}

#[test]
fn repeat_0_goes_on_until_the_target_exits() {
    let scratch = run("--wait 2 --active 1 --repeat 0", "9 10");
    assert_eq!(scratch.results().step_numbers(), [2, 5, 8]);
    assert_eq!(scratch.results().quality("end_reason"), "target_exited");
}

#[test]
fn several_markers_can_make_one_step() {
    let scratch = run("--step-every 5 --wait 1 --active 1", "14 30");
    assert_eq!(scratch.results().step_numbers(), [1]);
    scratch
        .results()
        .folded("cpu")
        .assert_chain("in_steps_5_to_10");
}

#[test]
fn with_no_schedule_everything_is_kept_and_steps_are_labelled() {
    let scratch = run("", "4 20");
    assert_eq!(scratch.results().step_numbers(), [0, 1, 2, 3]);
}

#[test]
fn a_schedule_in_time_needs_no_marker() {
    let scratch = Scratch::default();
    let mut job = Job::ready(scratch.compile("steps.c", ""), "100000 10");
    job.go();
    scratch
        .record(&job, "--wait 200ms --warmup 0.1s --active 400ms --repeat 2")
        .succeeded();
    let results = scratch.results();
    let [first, second] = windows(&results)[..] else {
        panic!("two windows")
    };
    let lengths = [
        first.end_ns - first.start_ns,
        second.start_ns - first.end_ns,
        second.end_ns - second.start_ns,
    ];
    assert_eq!(lengths, [400_000_000, 300_000_000, 400_000_000]);
    for event in results.events() {
        if let Event::Sample(sample) = event {
            let window = [first, second][sample.place.cycle as usize - 1];
            assert!((window.start_ns..window.end_ns).contains(&sample.time_ns));
        }
    }
}

#[test]
fn the_duration_ends_a_schedule_early_and_says_so() {
    let scratch = Scratch::default();
    let mut job = Job::ready(scratch.compile("steps.c", ""), "100000 10");
    job.go();
    let options = format!("{ON_TRAIN_STEP} --active 100000 --duration 2");
    scratch
        .record(&job, &options)
        .succeeded()
        .said("--duration ran out");
    assert_eq!(scratch.results().quality("end_reason"), "duration");
}

#[test]
fn while_it_waits_only_the_marker_is_watched() {
    let scratch = Scratch::default();
    let mut job = Job::ready(scratch.compile("steps.c", ""), "100000 10");
    job.go();
    // Each timer, and each link to a tracepoint, is a descriptor.
    let links = |recorder: &Job| {
        let list = format!("cat /proc/{}/fdinfo/* 2>/dev/null || true", recorder.pid());
        (scratch.shell(&list).matches("link_type:\traw_tracepoint")).count()
    };
    let record_until = |schedule: &str, phase: &str| {
        let words = format!("record --pid {} {ON_TRAIN_STEP} {schedule}", job.pid());
        let mut recorder = Job::start(&mut scratch.profctl(&words));
        recorder.expect_message(phase);
        recorder
    };
    // Fork, exec, exit, kills for memory and signals, and the hold of new processes where the kernel has it.
    let always = 5 + usize::from(profd_tests::linux_version() >= (7, 3));
    let waiting = record_until("--wait 100000 --active 1", "wait, step");
    assert_eq!(links(&waiting), always);
    waiting.end(Signal::SIGINT);
    // A phase can be announced before its collectors have started.
    let active = record_until("--wait 5 --active 100000", "active, step");
    eventually(|| links(&active) == always + 2);
    active.end(Signal::SIGINT);
}
