//! However a recording ends, its capture opens and the job runs on.

use nix::sys::signal::Signal;
use profd_tests::{Job, Scratch};

use crate::ON_TRAIN_STEP;

/// Returns once the recording's file holds some samples.
pub fn busy_job_being_recorded(
    scratch: &Scratch,
    recorder: impl FnOnce(&Job) -> Job,
) -> (Job, Job) {
    let mut job = Job::ready(scratch.compile("steps.c", ""), "100000 10");
    let mut recorder = recorder(&job);
    recorder.expect_message("active");
    job.go();
    while scratch.results().count("samples") < 50 {
        job.expect("step");
    }
    (job, recorder)
}

fn embedded(scratch: &Scratch) -> (Job, Job) {
    busy_job_being_recorded(scratch, |job| {
        Job::start(&mut scratch.profctl(&format!("record --pid {} {ON_TRAIN_STEP}", job.pid())))
    })
}

#[test]
fn ctrl_c_and_sigterm_are_ordinary_ends() {
    for signal in [Signal::SIGINT, Signal::SIGTERM] {
        let scratch = Scratch::default();
        let (mut job, recorder) = embedded(&scratch);
        recorder.end(signal).succeeded();
        assert_eq!(scratch.results().quality("end_reason"), "stopped");
        assert!(scratch.path("out/trace.pftrace").exists());
        job.let_run(0);
    }
}

#[test]
fn the_targets_death_is_an_ordinary_end() {
    let scratch = Scratch::default();
    let (job, recorder) = embedded(&scratch);
    job.end(Signal::SIGKILL);
    recorder.finish().succeeded();
    assert_eq!(scratch.results().quality("end_reason"), "target_exited");
    scratch
        .results()
        .folded("cpu")
        .assert_chain("main;train_step");
}

#[test]
fn a_killed_profiler_leaves_a_capture_that_opens() {
    let scratch = Scratch::default();
    let (mut job, recorder) = embedded(&scratch);
    recorder.end(Signal::SIGKILL);
    job.let_run(0);
    assert_eq!(scratch.results().quality("end_reason"), "broke_off");
    scratch
        .results()
        .folded("cpu")
        .assert_chain("main;train_step");
}

#[test]
fn a_job_that_stops_stepping_times_out_and_keeps_what_it_had() {
    let scratch = Scratch::default();
    let options = format!("{ON_TRAIN_STEP} --active 100000 --step-timeout 3s");
    let (job, recorder) = busy_job_being_recorded(&scratch, |job| {
        Job::start(&mut scratch.profctl(&format!("record --pid {} {options}", job.pid())))
    });
    job.signal(Signal::SIGSTOP);
    recorder
        .finish()
        .exited(1)
        .said("--step-timeout")
        .said("capture.profd");
    assert_eq!(scratch.results().quality("end_reason"), "step_timeout");
    assert!(!scratch.results().step_numbers().is_empty());
}

#[test]
fn a_target_that_ends_before_the_active_steps_is_explained() {
    let scratch = Scratch::default();
    let mut job = Job::ready(scratch.compile("steps.c", ""), "100 10");
    let recorder = scratch.start_recording(&job, &format!("{ON_TRAIN_STEP} --wait 500 --active 1"));
    job.go();
    recorder
        .finish()
        .exited(3)
        .said("the target exited in step");
}

#[test]
fn a_process_that_never_steps_times_out_although_another_steps_on() {
    let scratch = Scratch::default();
    let program = scratch.compile("steps.c", "");
    let (mut busy, silent) = (
        Job::ready(&program, "100000 10"),
        Job::ready(&program, "1 1"),
    );
    busy.go();
    let options = format!(
        "--pid {} {ON_TRAIN_STEP} --active 5 --step-timeout 2s",
        silent.pid()
    );
    scratch
        .record(&busy, &options)
        .exited(1)
        .said(&format!("from steps (pid {})", silent.pid()));
    assert_eq!(scratch.results().step_numbers(), [0, 1, 2, 3, 4]);
}
