//! The job comes first, and its user hears what happened.

use std::os::unix::process::CommandExt;
use std::process::Command;

use nix::sys::signal::Signal;
use profd_tests::standin::Cuda;
use profd_tests::{Daemon, Job, eventually, program};

use crate::rig::{Rig, start};

fn scripted(rig: &Rig, script: &str) -> Job {
    let mut shell = Command::new("sh");
    shell
        .arg("-c")
        .arg(format!(
            "({script}) | \"$0\" --steps=0 --step-ms=20 --script"
        ))
        .arg(rig.standin.job_path());
    start(
        shell
            .envs(rig.standin.variables())
            .envs(profd::gpu::environment(false).unwrap().variables),
    )
}

#[test]
fn another_profiler_goes_on_and_is_named_while_the_cpu_side_is_recorded() {
    let rig = Rig::default();
    let mut job = scripted(&rig, "echo other-profiler 1; echo steps 100000");
    job.expect("0");
    rig.scratch
        .record(&job, "--duration 1s")
        .succeeded()
        .said("another profiler");
    assert!(rig.scratch.results().count("samples") > 0);
    assert_eq!(rig.standin.truth().cupti_calls.len(), 1);
    let steps = rig.standin.truth().steps.len();
    eventually(|| rig.standin.truth().steps.len() > steps);
}

#[test]
fn a_recording_ends_where_the_jobs_own_profiler_takes_over_unless_it_has_no_gpu_work() {
    let rig = Rig::default();
    let finished = rig.run("", "stacks 2 job-profiler 1 sleep 1000");
    finished.succeeded().said("started a profiler of its own");
    rig.assert_callers_have_their_time();
    assert_eq!(
        rig.scratch.results().quality("end_reason"),
        "gpu_tracing_lost"
    );

    let rig = Rig::default();
    let finished = rig.run("", "ready 0 job-profiler 2 profiler 3");
    finished.succeeded().said("started a profiler of its own");
    assert_eq!(rig.scratch.results().quality("end_reason"), "target_exited");
    assert!(rig.scratch.results().folded("cpu").of("outside_range") > 0);
}

#[test]
fn cupti_is_free_by_the_time_that_profctl_returns() {
    for (cuda, finalizations) in [(Cuda::V12, 0), (Cuda::V13, 1)] {
        let rig = Rig::with(cuda);
        let job = scripted(&rig, "echo steps 100000");
        let daemon = Daemon::start(&rig.scratch);
        let recording =
            Job::start(&mut daemon.profctl(&format!("record -o out --pid {}", job.pid())));
        rig.await_cupti_call("cuptiActivityGetNextRecord", 3);
        let finished = recording.end(Signal::SIGINT).succeeded();
        let truth = rig.standin.truth();
        assert_eq!(truth.count_cupti_calls("cuptiUnsubscribe"), 1);
        assert_eq!(truth.count_cupti_calls("cuptiFinalize"), finalizations);
        assert_eq!(
            finished.stderr.contains("may stay slower"),
            finalizations == 0
        );
    }
}

#[test]
fn a_killed_daemon_leaves_the_job_running_and_a_new_one_records_it() {
    let rig = Rig::default();
    let job = scripted(&rig, "echo steps 100000");
    for (windows, is_killed) in [(1, true), (2, false)] {
        let daemon = Daemon::start(&rig.scratch);
        let _ = std::fs::remove_dir_all(rig.scratch.path("out"));
        let recording =
            Job::start(&mut daemon.profctl(&format!("record -o out --pid {}", job.pid())));
        eventually(|| {
            rig.scratch
                .path("out/capture.profd")
                .metadata()
                .is_ok_and(|file| file.len() > 99)
                && !rig.operations().is_empty()
        });
        if is_killed {
            daemon.job.signal(Signal::SIGKILL);
            recording.finish().exited(1).said("broke off");
        } else {
            recording.end(Signal::SIGINT).succeeded();
        }
        rig.await_cupti_call("cuptiUnsubscribe", windows);
        assert!(rig.scratch.results().count("gpu_records") > 0);
        eventually(|| !rig.standin.truth().operations.last().unwrap().traced);
    }
}

#[test]
fn what_was_flushed_survives_an_exit_without_hooks() {
    let rig = Rig::default();
    let mut run = Job::start(&mut rig.run_command("--strict", "stacks 2 ready 0 line 0 _exit 7"));
    run.expect("ready");
    // Flushes come every 100 ms. The second to begin from now on shows that the first is over.
    let flushes = rig
        .standin
        .truth()
        .count_cupti_calls("cuptiActivityFlushAll");
    rig.await_cupti_call("cuptiActivityFlushAll", flushes + 2);
    run.finish().exited(7);
    rig.assert_callers_have_their_time();
}

#[test]
fn garbage_from_one_process_leaves_the_others_recording_whole() {
    let rig = Rig::default();
    let mut command = rig.scratch.run_command("--strict", "sh", "-c");
    command.arg("(echo scribble; echo steps 20) | \"$0\" --steps=0 --script; \"$0\" --steps=3");
    Job::run(
        command
            .arg(rig.standin.job_path())
            .envs(rig.standin.variables()),
    )
    .succeeded()
    .said("makes no sense");
    assert_eq!(rig.operations().len(), 24);
    assert!(rig.scratch.results().count("samples") > 0);
}

#[test]
fn an_ordinary_users_library_avoids_a_directory_that_is_mounted_noexec() {
    const USER: u32 = 54329;
    let rig = Rig::default();
    rig.scratch.shell(&format!(
        "cp {} .; mkdir cache home; chown {USER} home",
        program("profctl").display()
    ));
    let mut command = Command::new("unshare");
    command.args(["--mount", "sh", "-ec"]).arg(format!(
        "mount -t tmpfs -o noexec,uid={USER},mode=755 none cache
         export HOME=$PWD/home XDG_CACHE_HOME=$PWD/cache
         exec setpriv --reuid {USER} --regid {USER} --clear-groups ./profctl env"
    ));
    let exports = Job::run(command.current_dir(rig.scratch.path("")))
        .succeeded()
        .stdout;
    let library = exports.lines().next().unwrap().split_once('=').unwrap().1;
    assert!(
        library.contains("/home/.cache/profd/libprofd_inject-"),
        "{library}"
    );
    let loaded = Job::run(
        Command::new("cat")
            .arg("/proc/self/maps")
            .env("LD_PRELOAD", library)
            .uid(USER),
    );
    assert!(loaded.stdout.contains(library));
}
