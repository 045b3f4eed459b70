//! Loading the library into a job that was started without it.

use std::process::Command;

use nix::sys::signal::Signal;
use profd::gpu::{self, LinkEvent};
use profd_capture::model::Event;
use profd_tests::Job;

use crate::rig::{Rig, start};

fn outcome(job: &Job) -> (&'static str, String) {
    match gpu::attach(job.pid()) {
        LinkEvent::Problem { kind, text } => (kind, text),
        other => panic!("{other:?}"),
    }
}

/// The job plays a scene after each line of input.
fn record_a_scene(rig: &Rig, job: &mut Job, pid: u32, windows: usize) {
    let mut recording =
        Job::start(&mut rig.scratch.profctl(&format!("record --attach --pid {pid}")));
    // Tracing can start before the recording's clock does.
    recording.expect_message("profctl: ");
    rig.await_tracing(windows);
    job.go();
    job.expect("ready");
    recording.end(Signal::SIGINT).succeeded();
}

#[test]
fn without_the_flag_the_cpu_side_is_recorded_and_both_ways_are_named() {
    let rig = Rig::default();
    let job = start(rig.standin.job().arg("--steps=100000"));
    rig.scratch
        .record(&job, "--duration 500ms")
        .succeeded()
        .said("--attach")
        .said("profctl run");
    assert!(rig.scratch.results().count("samples") > 0);
    assert!(rig.standin.truth().cupti_calls.is_empty());
}

#[test]
fn a_running_job_is_recorded_as_often_as_asked_with_nvtx_that_starts_later() {
    let rig = Rig::default();
    let mut job = start(
        &mut rig
            .standin
            .scenes("ready 0 line 0 stacks 3 ready 0 line 0 nvtx 2 ready 0 line 0"),
    );
    let pid = job.pid();
    record_a_scene(&rig, &mut job, pid, 1);
    rig.assert_callers_have_their_time();
    record_a_scene(&rig, &mut job, pid, 2);
    assert_eq!(rig.operations().len(), 10);
    let is_step = |event| matches!(event, Event::Range(range) if &*range.name == "step 1");
    assert!(rig.scratch.results().events().any(is_step));
    assert_eq!(job.finish().succeeded().stderr, "");
}

#[test]
fn a_job_in_a_container_that_cannot_see_our_files_is_attached_to() {
    let rig = Rig::default();
    let mut command = Command::new("unshare");
    command.args([
        "--mount",
        "--pid",
        "--net",
        "--ipc",
        "--mount-proc",
        "--kill-child",
        "sh",
        "-ec",
    ]);
    command.arg(
        "mount -t tmpfs none /var; exec \"$0\" filtered 0 ready 0 line 0 stacks 3 ready 0 line 0",
    );
    let mut job = start(
        command
            .arg(rig.standin.built("scenes"))
            .envs(rig.standin.variables()),
    );
    let pid = job.pid();
    record_a_scene(&rig, &mut job, pid, 1);
    rig.assert_callers_have_their_time();
    job.finish().succeeded();
}

#[test]
fn another_users_job_is_attached_to_without_overriding_file_permissions() {
    let rig = Rig::default();
    // The job's one capability lets it read its own program, wherever that was built.
    let job = start(
        Command::new("setpriv")
            .args(["--reuid=65534", "--regid=65534", "--clear-groups"])
            .args(["--inh-caps", "--ambient-caps"].map(|set| format!("{set}=+dac_read_search")))
            .arg(rig.standin.built("scenes"))
            .args(["ready", "0", "line", "0"])
            .envs(rig.standin.variables())
            .env_remove("STANDIN_TRUTH"),
    );
    Job::start(
        Command::new("setpriv")
            .arg("--bounding-set=-dac_override")
            .arg(profd_tests::program("profctl"))
            .args(["record", "--embedded", "--attach", "--duration=30s"])
            .arg(format!("--pid={}", job.pid()))
            .current_dir(rig.scratch.path("")),
    )
    .expect_message("was loaded into it");
}

#[test]
fn seccomp_that_would_kill_or_refuse_leaves_the_job_as_it_was() {
    for (action, cause) in [
        (1, "seccomp filter could kill it"),
        (2, "cannot make a file in memory"),
    ] {
        let rig = Rig::default();
        let job = start(
            &mut rig
                .standin
                .scenes(&format!("filtered {action} ready 0 line 0 stacks 1")),
        );
        let (kind, text) = outcome(&job);
        assert!(
            kind == "gpu_attach_failed" && text.contains(cause),
            "{text}"
        );
        job.finish().succeeded();
    }
}

#[test]
fn two_hundred_attaches_to_busy_jobs_crash_and_hang_none() {
    let rig = Rig::default();
    // Of each job's attaches the first loads the library. Each way of napping has its turn.
    for round in 0..40 {
        let mut command = rig.standin.scenes("ready 0 busy 3");
        command
            .env_remove("STANDIN_TRUTH")
            .env("SCENES_WAY", (round % 4).to_string());
        let job = start(command.envs((round % 8 >= 4).then_some(("SCENES_ALARMS", "1"))));
        for _ in 0..5 {
            let (kind, text) = outcome(&job);
            assert_eq!(kind, "gpu_attached", "{text}");
        }
        assert_eq!(job.finish().succeeded().stderr, "");
    }
}

#[test]
fn from_inside_a_container_its_own_filter_is_trusted_and_a_further_one_is_not() {
    for (further, message) in [("", "was loaded into it"), ("filtered 1", "might kill it")] {
        let rig = Rig::default();
        let script = format!(
            "mkfifo up; {} {further} ready 0 sleep 600000 >up & read line <up
             {} record --embedded -o out --attach --pid $!",
            rig.standin.built("scenes").display(),
            profd_tests::program("profctl").display()
        );
        let mut command = rig.standin.scenes("filtered 0 shell 0");
        Job::start(
            command
                .env("SCENES_COMMAND", script)
                .current_dir(rig.scratch.path("")),
        )
        .expect_message(message);
    }
}
