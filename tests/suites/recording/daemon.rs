//! Recording through `profd`.

use std::os::unix::fs::MetadataExt;
use std::os::unix::process::CommandExt;
use std::process::Command;

use nix::sys::signal::Signal;
use profd_tests::{Daemon, Job, Results, Scratch, eventually, profctl, program};

use crate::endings::busy_job_being_recorded;
use crate::failures::{NOBODY, assert_one_message, unprivileged};
use crate::{KEPT, ON_TRAIN_STEP, SCHEDULE};

#[test]
fn an_ordinary_user_records_their_own_job_and_no_other() {
    let scratch = Scratch::default();
    let daemon = Daemon::start(&scratch);
    let steps = scratch.compile("steps.c", "");
    let as_nobody =
        |words: &str| Job::run(unprivileged(&scratch, words).env("PROFD_SOCKET", &daemon.socket));

    let mut own = Job::start(
        Command::new(&steps)
            .args(["100000", "10"])
            .uid(NOBODY)
            .gid(NOBODY),
    );
    own.expect("ready");
    own.go();
    as_nobody(&format!(
        "record --pid {} {ON_TRAIN_STEP} {SCHEDULE} -o out",
        own.pid()
    ))
    .succeeded();
    assert_eq!(
        scratch.path("out/capture.profd").metadata().unwrap().uid(),
        NOBODY
    );
    assert_eq!(scratch.results().step_numbers(), KEPT);

    let roots = Job::ready(&steps, "1 1");
    assert_one_message(
        as_nobody(&format!("record --pid {}", roots.pid())),
        1,
        "another user",
    );
    assert_one_message(
        as_nobody("record --cgroup /profd-no-such-cgroup"),
        1,
        "for root",
    );
    daemon
        .job
        .end(Signal::SIGTERM)
        .succeeded()
        .said("refused to record another user's process");
}

#[test]
fn a_setuid_program_is_dropped_at_its_exec() {
    let scratch = Scratch::default();
    let daemon = Daemon::start(&scratch);
    scratch.compile("steps.c", "");
    scratch.shell("chmod u+s steps");
    let mut command = unprivileged(&scratch, "run -o out -- ./steps 5 40");
    Job::run(command.env("PROFD_SOCKET", &daemon.socket))
        .succeeded()
        .said("privileged program");
    assert_eq!(scratch.results().folded("wall").of("main"), 0);
}

#[test]
fn sessions_on_one_job_each_get_their_own_steps_and_rate() {
    let scratch = Scratch::default();
    let daemon = Daemon::start(&scratch);
    let mut job = Job::ready(scratch.compile("steps.c", ""), "100000 40");
    job.go();
    let rates = [("fast", 1000), ("slow", 200)];
    let recorders = rates.map(|(name, hz)| {
        let words = format!(
            "record --pid {} {ON_TRAIN_STEP} --wait 1 --active 20 -F {hz} -o {name}",
            job.pid()
        );
        Job::start(&mut daemon.profctl(&words))
    });
    for (recorder, (name, hz)) in recorders.into_iter().zip(rates) {
        recorder.finish().succeeded();
        let results = Results::at(scratch.path(name));
        assert_eq!(results.step_numbers(), (1..=20).collect::<Vec<_>>());
        // The steps hold 0.8 s of CPU time.
        assert!(
            (hz * 6 / 10..hz * 11 / 10).contains(&results.count("samples")),
            "{name}: {}",
            results.count("samples")
        );
    }
}

#[test]
fn a_pid_is_read_in_the_callers_namespace() {
    let scratch = Scratch::default();
    let daemon = Daemon::start(&scratch);
    scratch.compile("steps.c", "");
    scratch.shell(&format!(
        "unshare --pid --fork --mount-proc sh -c './steps 100000 10 </dev/null >/dev/null & \
         \"$0\" record --socket {} --pid $! {ON_TRAIN_STEP} {SCHEDULE} -o out' '{}'",
        daemon.socket.display(),
        program("profctl").display()
    ));
    let process = scratch.results().processes().pop().unwrap();
    assert_eq!((process.name.as_str(), process.namespace_pid), ("steps", 2));
    assert_ne!(process.pid, 2);
}

#[test]
fn a_daemon_that_ends_mid_recording_leaves_what_was_collected() {
    for (signal, reason) in [(Signal::SIGKILL, "broke_off"), (Signal::SIGTERM, "error")] {
        let scratch = Scratch::default();
        let daemon = Daemon::start(&scratch);
        let (mut job, recorder) = busy_job_being_recorded(&scratch, |job| {
            Job::start(&mut daemon.profctl(&format!(
                "record --pid {} {ON_TRAIN_STEP} -o out",
                job.pid()
            )))
        });
        daemon.job.end(signal);
        recorder
            .finish()
            .exited(1)
            .said("what was collected is in out/capture.profd");
        assert_eq!(scratch.results().quality("end_reason"), reason);
        assert!(scratch.path("out/trace.pftrace").exists());
        job.let_run(0);
    }
}

#[test]
fn a_killed_client_ends_its_session_and_the_daemon_unloads() {
    let scratch = Scratch::default();
    let mut daemon = Daemon::start(&scratch);
    let idle = daemon.kernel_objects();
    let (_job, recorder) = busy_job_being_recorded(&scratch, |job| {
        Job::start(&mut daemon.profctl(&format!(
            "record --pid {} {ON_TRAIN_STEP} -o out",
            job.pid()
        )))
    });
    recorder.end(Signal::SIGKILL);
    daemon.job.expect_message("session ended");
    eventually(|| daemon.kernel_objects() == idle);
}

#[test]
fn a_daemon_that_does_not_answer() {
    let scratch = Scratch::default();
    let job = Job::ready(scratch.compile("steps.c", ""), "1 1");
    let words = format!(
        "record --pid {} -o {}",
        job.pid(),
        scratch.path("out").display()
    );
    let absent = Job::run(
        profctl(&words)
            .arg("--socket")
            .arg(scratch.path("absent.sock")),
    );
    assert_one_message(absent, 1, "absent.sock does not answer");

    let daemon = Daemon::start(&scratch);
    daemon.job.signal(Signal::SIGSTOP);
    assert_one_message(
        Job::run(&mut daemon.profctl(&words)),
        1,
        "profd.sock does not answer",
    );
    assert!(!scratch.path("out").exists());
}

#[test]
fn a_second_daemon_leaves_the_socket_to_the_first() {
    let scratch = Scratch::default();
    let daemon = Daemon::start(&scratch);
    let second = Job::run(
        Command::new(program("profd"))
            .arg("--socket")
            .arg(&daemon.socket),
    );
    assert_one_message(second, 1, "another profd");
    Job::run(&mut daemon.profctl("run --strict -o out -- true")).succeeded();
}
