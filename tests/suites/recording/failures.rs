//! Bad input gets one clear message and the documented status.

use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::Command;

use profd_tests::{Finished, Job, Scratch, profctl, program};

pub const NOBODY: u32 = 65534;

fn idle_job(scratch: &Scratch) -> Job {
    Job::ready(scratch.compile("steps.c", ""), "1 1")
}

/// `profctl` as an ordinary user, who may not be able to reach the build directory.
pub fn unprivileged(scratch: &Scratch, words: &str) -> Command {
    let copy: PathBuf = scratch.path("profctl");
    if !copy.exists() {
        scratch.shell(&format!("cp '{}' profctl", program("profctl").display()));
    }
    let mut command = Command::new(copy);
    command
        .args(words.split_whitespace())
        .current_dir(scratch.path(""))
        .uid(NOBODY)
        .gid(NOBODY);
    command
}

#[track_caller]
pub fn assert_one_message(finished: Finished, code: i32, text: &str) {
    let finished = finished.exited(code).said(text);
    assert_eq!(
        (finished.stderr.lines().count(), finished.stdout.as_str()),
        (1, ""),
        "{}",
        finished.stderr
    );
}

/// Runs `profctl` after a script has changed its own view of the mounts.
fn with_mounts(scratch: &Scratch, script: &str, words: &str) -> Finished {
    let script = format!(
        "{script} && exec '{}' --embedded {words}",
        program("profctl").display()
    );
    let mut unshare = Command::new("unshare");
    Job::run(
        unshare
            .args(["--mount", "sh", "-c", &script])
            .current_dir(scratch.path("")),
    )
}

#[test]
fn no_such_process() {
    let scratch = Scratch::default();
    assert_one_message(
        Job::run(&mut scratch.profctl("record --pid 4194304")),
        1,
        "no process 4194304",
    );
    assert!(!scratch.path("out").exists());
}

#[test]
fn no_privilege() {
    let scratch = Scratch::default();
    let job = idle_job(&scratch);
    let mut command = unprivileged(&scratch, &format!("record --embedded --pid {}", job.pid()));
    assert_one_message(Job::run(&mut command), 1, "needs root");
}

#[test]
fn no_btf() {
    let scratch = Scratch::default();
    let job = idle_job(&scratch);
    let words = format!("record --pid {}", job.pid());
    assert_one_message(
        with_mounts(&scratch, "mount -t tmpfs none /sys/kernel/btf", &words),
        1,
        "no BTF",
    );
}

#[test]
fn a_marker_that_matches_nothing() {
    let scratch = Scratch::default();
    let job = idle_job(&scratch);
    let recorded = scratch.record(
        &job,
        "--step-on symbol:trian_step --active 2 --step-timeout 1s",
    );
    recorded
        .exited(3)
        .said("matches no function of the target; near matches: train_step");
    assert_eq!(scratch.results().quality("end_reason"), "step_timeout");
    scratch
        .record(&job, "--active 2 --step-timeout 1s")
        .exited(3)
        .said("--step-on py:NAME or symbol:NAME");
}

#[test]
fn a_marker_that_matches_too_much() {
    let scratch = Scratch::default();
    scratch
        .record(&idle_job(&scratch), "--step-on symbol:str* --active 2")
        .exited(1)
        .said("at most 32");
}

#[test]
fn an_unwritable_or_full_directory() {
    let scratch = Scratch::default();
    let job = idle_job(&scratch);
    let words = format!("record --pid {} -o disk/out", job.pid());
    let read_only = "mkdir disk && mount -t tmpfs -o ro none disk";
    assert_one_message(
        with_mounts(&scratch, read_only, &words),
        1,
        "Read-only file system",
    );
    let full = "mount -t tmpfs -o size=4k none disk && head -c 4096 /dev/zero > disk/filler";
    assert_one_message(with_mounts(&scratch, full, &words), 1, "No space left");
}

#[test]
fn a_disk_that_fills_during_the_recording() {
    let scratch = Scratch::default();
    let mut job = Job::ready(scratch.compile("steps.c", ""), "100000 10");
    job.go();
    let words = format!("record --pid {} -o disk --frequency 9999", job.pid());
    let recorded = with_mounts(
        &scratch,
        "mkdir disk && mount -t tmpfs -o size=4k none disk",
        &words,
    );
    recorded
        .exited(1)
        .said("No space left")
        .said("what was collected is in disk/capture.profd");
    job.let_run(0);
}

#[test]
fn a_target_that_only_sleeps() {
    let scratch = Scratch::default();
    scratch
        .record(&idle_job(&scratch), "--duration 0.3")
        .exited(3)
        .said("the target slept, longest in");
    assert!(scratch.results().folded("wall").of("main") > 0);
}

#[test]
fn bad_usage() {
    for (words, text) in [
        ("record", "--pid"),
        ("record --pid 1 --all", "cannot be used with"),
        ("record --pid 1 --active 0", "would keep nothing"),
        ("record --pid 1 --active 1.5", "whole number of steps"),
        ("record --pid 1 --duration soon", "500ms"),
        ("record --pid 1 --frequency 1000000", "limit of 10000"),
        ("record --pid 1 --repeat 2", "needs --active"),
        ("record --pid 1 --step-on train_step", "symbol:GLOB"),
        (
            "record --pid 1 -o %q{PROFD_NO_SUCH_VARIABLE}",
            "PROFD_NO_SUCH_VARIABLE",
        ),
        ("run --active 2", "COMMAND"),
    ] {
        // The socket is never reached, and makes sure that nothing could be recorded.
        Job::run(profctl(words).args(["--socket", "/nonexistent"]))
            .exited(2)
            .said(text);
    }
}
