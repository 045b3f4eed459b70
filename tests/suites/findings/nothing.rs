//! An empty recording says why it is empty.

use std::process::Command;

use profd_tests::standin::{Cuda, Standin};
use profd_tests::{Job, Scratch};

#[track_caller]
fn assert_explained(scratch: &Scratch, cause: &str, words: &str) {
    let rows = scratch.results().rows("summary");
    let first = &rows[0];
    assert_eq!(first["kind"], "nothing_recorded", "{rows:#?}");
    assert_eq!(first["cause"], cause, "{first}");
    assert!(first["text"].as_str().unwrap().contains(words), "{first}");
}

#[test]
fn a_sleeper_a_missing_boundary_and_an_early_end_are_told_apart() {
    let scratch = Scratch::default();
    let script = "import time\ndef nap():\n  print('ready', flush=True)\n  time.sleep(999)\nnap()";
    std::fs::write(scratch.path("nap.py"), script).unwrap();
    let mut job = Job::start(Command::new("python3").arg(scratch.path("nap.py")));
    job.expect("ready");
    scratch.record(&job, "--duration 0.3s").exited(3);
    assert_explained(&scratch, "slept", "nap (nap.py:4) sleeps");
    // A recording with no data would not replace the one before it.
    let scratch = Scratch::default();
    let options = "--step-on symbol:no_such_step --active 2 --step-timeout 0.3s";
    scratch.record(&job, options).exited(3);
    assert_explained(&scratch, "no_boundary", "no_such_step");
    let scratch = Scratch::default();
    scratch.run("--wait 1m --active 1s", "true", "");
    assert_explained(&scratch, "ended_early", "target_exited");
}

#[test]
fn a_missing_library_unstarted_cuda_and_another_profiler_are_told_apart() {
    let standin = Standin::new(Cuda::V13);
    let prepared = profd::gpu::environment(false).unwrap().variables;
    let record = |command: &mut Command, line: &str, answer: &str| {
        let mut job = Job::start(command);
        job.tell(line);
        job.expect(answer);
        let scratch = Scratch::default();
        // It ends before the first tick, which could find the library's thread awake.
        scratch.record(&job, "--duration 700ms --frequency 1");
        scratch
    };
    let scratch = record(&mut standin.scenes("ready 0 sleep 99000"), "", "ready");
    assert_explained(&scratch, "no_library", "--attach");

    let script = "import ctypes, os, time\nctypes.CDLL(os.environ['STANDIN_DRIVER'])\n\
                  print('ready', flush=True)\ntime.sleep(999)";
    let mut python = Command::new("python3");
    python.args(["-c", script]).envs(standin.variables());
    let scratch = record(python.envs(prepared.clone()), "", "ready");
    assert_explained(&scratch, "cuda_not_started", "had not started CUDA");

    let mut job = standin.job();
    job.args(["--steps=0", "--script"]).envs(prepared);
    let scratch = record(&mut job, "other-profiler 1", "0");
    assert_explained(&scratch, "other_profiler", "another profiler");
}
