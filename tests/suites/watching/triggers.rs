//! `--trigger` on real jobs. The factors are high, so that a busy machine fires nothing.

use std::collections::{BTreeMap, BTreeSet};
use std::process::Command;

use nix::sys::signal::Signal;
use profd_tests::{Cgroup, Daemon, Job, Results, Scratch, eventually, python_workload, workload};
use serde_json::Value;

use crate::{ON_STEP, job, line};

fn results(scratch: &Scratch, number: u32) -> Results {
    Results::at(scratch.path(&format!("out/trigger{number}")))
}

/// The row `trigger` of each event, in order.
fn fired(scratch: &Scratch) -> Vec<Value> {
    let is_there = |number: &u32| {
        scratch
            .path(&format!("out/trigger{number}/capture.profd"))
            .exists()
    };
    let row = |number| {
        let rows = results(scratch, number).rows("summary");
        rows.into_iter()
            .find(|row| row["kind"] == "trigger")
            .unwrap()
    };
    (1..).take_while(is_there).map(row).collect()
}

fn events(scratch: &Scratch) -> Vec<String> {
    let words = |row: Value| format!("{} {}", row["name"].as_str().unwrap(), row["step"]);
    fired(scratch).into_iter().map(words).collect()
}

#[test]
fn each_slow_step_is_saved_with_its_line_and_a_chore_only_once() {
    // A capture reaches back up to 100 steps, so each has only one `fetch`.
    let scratch = Scratch::default();
    let mut job = job(
        "0 200 30:fetch 50:evaluate 70:save_checkpoint 90:evaluate 110:save_checkpoint 140:fetch 160:evaluate",
    );
    let recorder = scratch.start_recording(
        &job,
        &format!("{ON_STEP} --trigger slow:20 --max-triggers 0 --frequency 4999"),
    );
    job.go();
    job.finish().succeeded();
    let log = recorder
        .finish()
        .succeeded()
        .said("3 times for an evaluation");
    assert_eq!(
        events(&scratch),
        ["slow 30", "slow 50", "slow 70", "slow 140"]
    );
    assert_eq!(log.stdout.matches("\nTrigger           Step ").count(), 4);
    for (number, step) in [(1, 30), (4, 140)] {
        let results = results(&scratch, number);
        let steps = results.step_numbers();
        assert!(steps.len() > 10 && steps.last() == Some(&step), "{steps:?}");
        results.assert_samples_are_in_their_steps();
        let rows = results.rows("summary");
        let blaming = rows.iter().filter(|row| row["line"] == line("fetches"));
        assert_eq!(
            Vec::from_iter(blaming.map(|row| &row["kind"])),
            ["odd_step", "trigger"]
        );
    }
}

#[test]
fn a_first_chore_does_not_use_up_the_one_event() {
    let scratch = Scratch::default();
    let mut job = job("0 130 30:evaluate 70:fetch 110:fetch");
    let options = format!("{ON_STEP} --trigger slow:20 --frequency 4999");
    let recorder = scratch.start_recording(&job, &options);
    job.go();
    job.finish().succeeded();
    recorder.finish().succeeded();
    assert_eq!(events(&scratch), ["slow 30", "slow 70"]);
}

#[test]
fn all_ranks_are_saved_for_the_same_steps_and_the_job_goes_on() {
    let scratch = Scratch::default();
    let mut command = scratch.run_command(
        &format!("--strict {ON_STEP} --trigger slow:20"),
        "python3",
        "",
    );
    let mut run = Job::start(
        command
            .arg(workload("eventful.py"))
            .args(["2", "80", "50:fetch"]),
    );
    run.expect("ready");
    run.go();
    run.expect_message("wrote ");
    run.expect("done");
    run.finish().succeeded();
    let [row] = &fired(&scratch)[..] else {
        panic!("{:?}", events(&scratch));
    };
    assert_eq!(
        (&row["rank"], &row["line"]),
        (&1.into(), &line("fetches").into()),
        "{row}"
    );
    let mut long = BTreeMap::<_, BTreeSet<_>>::new();
    for step in results(&scratch, 1).steps() {
        long.entry(step.ns() > 500_000_000)
            .or_default()
            .insert(step.process);
    }
    assert!(
        long[&true].len() == 2 && long[&false] == long[&true],
        "{long:?}"
    );
}

#[test]
fn a_stall_is_saved_while_the_job_hangs() {
    let scratch = Scratch::default();
    let mut job = job("0 100 20:hang");
    let recorder = scratch.start_recording(&job, &format!("{ON_STEP} --trigger stall"));
    job.go();
    recorder.finish().succeeded();
    assert_eq!(events(&scratch), ["stall 20"]);
    assert_eq!(fired(&scratch)[0]["line"], line("hangs"));
    let dump = results(&scratch, 1).rows("dump");
    assert!(
        dump[0]["finding"] == 1 && dump[0]["line"] == line("hangs"),
        "{}",
        dump[0]
    );
}

#[test]
fn a_job_that_crashes_or_fails_leaves_its_last_steps() {
    for (event, how) in [
        ("crash", "was killed by SIGSEGV"),
        ("fail", "exited with status 7"),
    ] {
        let scratch = Scratch::default();
        let mut job = job(&format!("0 100 5:helper_fails 20:{event}"));
        let recorder = scratch.start_recording(&job, &format!("{ON_STEP} --trigger exit"));
        job.go();
        recorder.finish().succeeded().said(how);
        assert_eq!(events(&scratch), ["exit 20"]);
        assert_eq!(results(&scratch, 1).step_numbers(), Vec::from_iter(0..=20));
    }
}

#[test]
fn memory_fires_near_the_limit_of_a_cgroup() {
    let (scratch, cgroup) = (
        Scratch::default(),
        Cgroup::with_memory("trigger", 200 << 20),
    );
    let script = format!(
        "{} exec python3 '{}' 0 100000 60:grow",
        cgroup.enter(),
        workload("eventful.py").display()
    );
    let mut job = Job::start(Command::new("sh").args(["-c", &script]));
    job.expect("ready");
    let recorder = scratch.start_recording(&job, &format!("{ON_STEP} --trigger memory:50"));
    job.go();
    recorder.finish().succeeded().said("of its cgroup's 2");
    let row = &fired(&scratch)[0];
    assert_eq!(row["name"], "memory");
    assert!(
        results(&scratch, 1).step_numbers().last() >= Some(&60),
        "{row}"
    );
}

#[test]
fn a_slow_request_is_saved_with_those_before_it() {
    let scratch = Scratch::default();
    let options = "--request-on py:serving.py:answer --trigger slow:20";
    scratch.record_loop(
        options,
        &mut python_workload("python3", "serving.py one_long_wait"),
    );
    assert_eq!(events(&scratch), ["slow null"]);
    let rows = results(&scratch, 1).rows("summary");
    let finding = rows
        .iter()
        .find(|row| row["kind"] == "slow_requests")
        .unwrap();
    assert!(finding["name"].to_string().contains("fetch"), "{finding}");
}

#[test]
fn with_no_event_nothing_is_written_and_earlier_events_stay() {
    let scratch = Scratch::default();
    let record = |words: &str| {
        let mut job = job(words);
        let recorder = scratch.start_recording(&job, &format!("{ON_STEP} --trigger exit"));
        job.go();
        job.finish();
        recorder.finish().succeeded()
    };
    record("0 5").said("no trigger fired");
    assert!(!scratch.path("out").exists());
    record("0 5 3:fail");
    record("0 5").said("no trigger fired");
    assert_eq!(events(&scratch), ["exit 3"]);
    let job = job("0 5");
    let mut unforced = profd_tests::profctl(&format!(
        "record --embedded -o out --trigger exit -p {}",
        job.pid()
    ));
    Job::run(unforced.current_dir(scratch.path("")))
        .exited(1)
        .said("already holds a capture");
    Job::run(&mut scratch.profctl("record -p 1 --trigger slow --active 5"))
        .exited(2)
        .said("rule out");
}

#[test]
fn an_autostarted_job_has_its_events_kept_and_its_steps_among_the_metrics() {
    let scratch = Scratch::default();
    let daemon = Daemon::with_config(&scratch, "http = '127.0.0.1:0'");
    let mut command = python_workload("python3", "eventful.py 0 90 30:fetch 60:fetch");
    let options =
        format!("{ON_STEP} --trigger slow:20 --max-triggers 0 --metrics --worker-name 'a\"b'");
    let mut job = Job::start(command.env("PROFD_AUTOSTART", options).env("WARM_UP", "1"));
    let labels = format!(
        "{{session=\"1\",name=\"a_b\",pid=\"{}\",rank=\"\"}}",
        job.pid()
    );
    let total = format!("profd_job_steps_total{labels}");
    eventually(|| daemon.get("/metrics").contains(&total));
    job.go();
    job.expect("done");
    eventually(|| daemon.metric(&total) >= 90.0);
    let seconds = daemon.metric(&format!("profd_job_step_seconds{labels}"));
    assert!((0.01..0.5).contains(&seconds), "{seconds}");
    job.end(Signal::SIGKILL);
    let sessions = || Job::run(&mut daemon.profctl("sessions --format json")).succeeded();
    eventually(|| sessions().stdout.contains("target_exited"));
    assert!(!daemon.get("/metrics").contains("profd_job_"));
    Job::run(&mut daemon.profctl("fetch 1 -o out")).succeeded();
    let lines = Vec::from_iter(fired(&scratch).into_iter().map(|row| row["line"].clone()));
    assert_eq!(lines, [line("fetches"); 2]);
}
