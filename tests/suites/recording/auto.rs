//! `--step-on auto` on the shapes that PyTorch loops take.

use nix::sys::signal::Signal;
use profd_tests::{Job, Scratch, assert_a_boundary_an_iteration, python_workload, torch_python};

use crate::{KEPT, SCHEDULE};

const SGD: &str = "Optimizer.step#SGD";
const BACKWARD: &str = "Engine::execute";

fn ready(arguments: &str) -> Job {
    let mut job = Job::start(&mut python_workload(
        torch_python(),
        &format!("loops.py {arguments}"),
    ));
    job.expect("ready");
    job
}

#[test]
fn each_update_or_else_each_batch_is_one_boundary() {
    let loops = [
        ("train", SGD),
        ("accumulate", SGD),
        ("validate", SGD),
        ("two_optimizers", "AdamW"),
        ("two_of_a_class", SGD),
        ("one_optimizer_thrice", SGD),
        ("two_in_a_row", "AdamW"),
        ("inside_backward", SGD),
        ("no_backward", SGD),
        ("closure", "LBFGS"),
        ("checkpointed", SGD),
        ("penalty", SGD),
        ("compiled_model", SGD),
        ("manual", BACKWARD),
        ("manual_checkpointed", BACKWARD),
        ("evaluate", "DataLoader"),
        ("compiled_optimizer", ""),
    ];
    assert_a_boundary_an_iteration(&torch_python(), &loops);
}

#[test]
fn a_schedule_keeps_the_right_steps_of_a_loop_that_is_recognised_late() {
    let scratch = Scratch::default();
    let mut job = ready("20 slow_manual");
    let recorder = scratch.start_recording(&job, &format!("{SCHEDULE} --frequency 4999"));
    job.go();
    recorder.finish().succeeded();
    let (log, results) = (job.finish(), scratch.results());
    assert_eq!(results.step_numbers(), KEPT);
    assert_eq!(results.boundaries(&log), Vec::from_iter(5..=11));
    let outside = results.assert_samples_are_in_their_steps();
    assert_eq!(outside, 0);
}

#[test]
fn under_run_an_evaluations_steps_have_the_numbers_of_its_batches() {
    let scratch = Scratch::default();
    let job = python_workload(torch_python(), "loops.py 14 evaluate");
    let log = scratch.run_loop(SCHEDULE, &job);
    assert_eq!(scratch.results().step_numbers(), KEPT);
    assert_eq!(scratch.results().boundaries(&log), Vec::from_iter(5..=11));
}

#[test]
fn a_bare_loop_gets_suggestions_that_work() {
    let scratch = Scratch::default();
    let mut job = ready("100000000 bare");
    job.go();
    let mut recorder = scratch.start_recording(&job, "--active 3");
    let advice = recorder.expect_message("these were seen firing");
    recorder.end(Signal::SIGINT).exited(3).said("--step-on py:");
    let markers = advice
        .split("--step-on ")
        .filter(|text| text.starts_with("py:"));
    for marker in markers.map(|text| text.split(' ').next().unwrap().trim_end_matches([',', '.'])) {
        scratch
            .record(&job, &format!("--step-on {marker} --wait 1 --active 200"))
            .succeeded();
        assert_eq!(scratch.results().steps().len(), 200, "{marker}");
    }
}

#[test]
fn a_release_that_profd_does_not_know_is_named() {
    let scratch = Scratch::default();
    scratch.compile_as("libmxnet.so", "steps.c", "-shared -fPIC -DLIBRARY");
    let loader = scratch.compile("steps.c", "-DLOADER -ldl");
    let run = scratch.run("--active 2", loader, "14 5 ./libmxnet.so");
    run.exited(125)
        .said("build of MXNet in which profd finds no steps (it knows 1.9); use --step-on py:");
}

#[test]
fn a_model_whose_operators_the_job_calls_itself_steps_once_a_round() {
    let scratch = Scratch::default();
    scratch.compile_as("libmodel.so", "old_tvm.c", "-shared -fPIC -DLIBRARY");
    let program = scratch.compile("old_tvm.c", "-L. -lmodel -Wl,-rpath,.");
    scratch.run("", program, "").succeeded();
    assert_eq!(scratch.results().step_numbers(), Vec::from_iter(0..20));
}
