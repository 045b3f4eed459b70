//! The GPU side alone, for an engine that has no eBPF.

use std::process::Command;

use nix::sys::signal::Signal;
use profd_tests::{Daemon, Job, program};

use crate::markers::assert_steps_are_true;
use crate::rig::Rig;

pub fn without_capabilities(program: impl AsRef<std::ffi::OsStr>) -> Command {
    let mut command = Command::new("setpriv");
    command
        .args(["--bounding-set=-all", "--inh-caps=-all"])
        .arg(program);
    command
}

fn profctl(rig: &Rig, words: &str) -> Command {
    let mut command = without_capabilities(program("profctl"));
    let (verb, rest) = words.split_once(' ').unwrap();
    command
        .args([verb, "--embedded", "-o", "out"])
        .args(rest.split_whitespace());
    command
        .current_dir(rig.scratch.path(""))
        .envs(rig.standin.variables());
    command
}

#[test]
fn a_grandchilds_launches_have_their_stacks() {
    let rig = Rig::default();
    let mut command = profctl(&rig, "run -- sh -c");
    command
        .arg("\"$0\" stacks 3; true")
        .arg(rig.standin.built("scenes"));
    Job::run(&mut command)
        .succeeded()
        .said("only GPU work is recorded");
    rig.assert_callers_have_their_time();
    assert_eq!(rig.scratch.results().count("samples"), 0);
}

#[test]
fn steps_are_marked_by_nvtx() {
    let rig = Rig::default();
    let mut command = profctl(
        &rig,
        "run --strict --gpu-only --step-on nvtx:step* --warmup 1 --active 2 --",
    );
    let ran = Job::run(command.arg(rig.standin.built("scenes")).args(["nvtx", "6"])).succeeded();
    assert!(!ran.stderr.contains("sampling"), "{}", ran.stderr);
    assert_steps_are_true(&rig, &[1, 2]);
}

#[test]
fn a_running_job_is_attached_to() {
    let rig = Rig::default();
    let mut command = without_capabilities(rig.standin.built("scenes"));
    command.args("ready 0 line 0 stacks 3 ready 0 line 0".split(' '));
    let mut job = crate::rig::start(command.envs(rig.standin.variables()));
    let recording = Job::start(&mut profctl(
        &rig,
        &format!("record --attach --pid {}", job.pid()),
    ));
    rig.await_tracing(1);
    job.go();
    job.expect("ready");
    recording.end(Signal::SIGINT).succeeded();
    rig.assert_callers_have_their_time();
}

#[test]
fn a_job_with_no_gpu_work_or_a_marker_that_needs_probes_fails_with_the_cause() {
    let rig = Rig::default();
    Job::run(&mut profctl(&rig, "run --active 3 -- true"))
        .succeeded()
        .said("--step-on nvtx:GLOB");
    Job::run(&mut profctl(&rig, "run -- true"))
        .succeeded()
        .said("there was no GPU work, and recording needs root");
}

#[test]
fn a_daemon_starts_without_ebpf_and_serves_the_gpu_side() {
    let rig = Rig::default();
    let script = "mount -t tmpfs none /sys/kernel/btf; exec \"$@\"";
    let wrapper = ["unshare", "--mount", "sh", "-ec", script, "sh"];
    let config = "http = '127.0.0.1:0'\n[always_on]";
    let daemon = Daemon::from_command(
        &rig.scratch,
        &mut Daemon::under(&wrapper, &rig.scratch, config),
    );
    assert_eq!(daemon.metric("profd_ebpf_available"), 0.0);
    let doctor = Job::run(&mut daemon.profctl("doctor")).exited(1);
    assert!(
        doctor
            .stdout
            .contains("can record only GPU work: this kernel has no BTF")
    );
    Job::run(&mut daemon.profctl("record --last 1m"))
        .exited(1)
        .said("no BTF");

    let mut run = daemon.profctl("run --strict --gpu-only -o out --");
    run.arg(rig.standin.built("scenes")).args(["stacks", "3"]);
    Job::run(run.envs(rig.standin.variables())).succeeded();
    rig.assert_callers_have_their_time();
}
