//! Jobs that start with `PROFD_AUTOSTART`.

use std::process::Command;

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use profd_tests::standin::{Cuda, Standin};
use profd_tests::{Finished, Job, eventually};

use crate::rig::{ALICE, BOB, ON_TRAIN_STEP, ROOT, Rig};

fn run(rig: &Rig, uid: u32, value: &str, script: &str) -> Finished {
    Job::run(rig.command(uid, script).env("PROFD_AUTOSTART", value))
}

fn is_held(job: &Job) -> bool {
    let status = std::fs::read_to_string(format!("/proc/{}/status", job.pid()));
    !status.unwrap().contains("TracerPid:\t0")
}

/// A program runs freely until the daemon has woken up, so this one waits for its input until then.
/// It is usually still held when that input ends.
fn run_once_noticed(rig: &Rig, command: &mut Command) -> Finished {
    let earlier = rig.sessions(ROOT).len();
    let job = Job::start(command);
    eventually(|| is_held(&job) || rig.sessions(ROOT).len() > earlier);
    job.finish()
}

#[test]
fn a_job_is_recorded_from_its_first_step_as_its_owners() {
    let rig = Rig::new("");
    // An emulator takes longer to load the kernel's programs than a job may be held.
    let earlier = rig.job(ROOT, "1 1");
    let id = rig.detach(ROOT, &earlier, ON_TRAIN_STEP) + 1;
    let value = format!("{ON_TRAIN_STEP} --wait 2 --warmup 3 --active 6\r");
    let mut command = rig.command(ALICE, "exec ./steps 14 20");
    // The kernel program reads variables in pieces, and this one comes after many.
    command.envs((0..300).map(|length| (format!("A{length}"), "x".repeat(length * 3))));
    run_once_noticed(&rig, command.env("PROFD_AUTOSTART", value)).succeeded();
    assert_eq!(rig.wait_for_end(id)["origin"], "autostart");
    assert!(rig.sessions(BOB).is_empty());
    let results = rig.fetch(ALICE, id);
    assert_eq!(results.step_numbers(), [5, 6, 7, 8, 9, 10]);
    let stacks = results.folded("cpu");
    assert!(stacks.of("in_steps_5_to_10") >= 30);
    assert_eq!(stacks.of("in_other_steps"), 0);
}

#[test]
fn a_program_that_has_been_noticed_makes_no_step_until_it_is_probed() {
    let rig = Rig::new("");
    let script = format!("PROFD_AUTOSTART='{ON_TRAIN_STEP}' exec ./steps 4 10");
    run_once_noticed(&rig, &mut rig.command(ALICE, &script)).succeeded();
    rig.wait_for_end(1);
    let results = rig.fetch(ALICE, 1);
    assert_eq!(results.step_numbers(), [0, 1, 2, 3]);
    assert!(results.count("job_held_ns") > 0);
}

#[test]
fn a_job_that_is_noticed_late_is_said_to_be() {
    let rig = Rig::new("");
    rig.daemon.job.signal(Signal::SIGSTOP);
    let script = "PROFD_AUTOSTART=1 exec sh -c 'sleep 0.1; echo ready; read line; true'";
    let mut job = Job::start(&mut rig.command(ALICE, script));
    job.expect("ready");
    rig.daemon.job.signal(Signal::SIGCONT);
    eventually(|| !rig.sessions(ALICE).is_empty());
    job.finish().succeeded();
    rig.wait_for_end(1);
    let said = rig.profctl(ALICE, "fetch 1 -o late").stderr;
    let after = said.split_once("may be missing, as it ran for ");
    let ms = after.and_then(|(_, rest)| rest.split_once(" ms")?.0.parse::<u64>().ok());
    assert!(ms >= Some(100), "{said}");
}

#[test]
fn a_daemon_that_is_stopped_lets_go_of_the_job_that_it_holds() {
    let rig = Rig::new("");
    let script = format!("PROFD_AUTOSTART='{ON_TRAIN_STEP}' exec ./steps 40 10");
    // The hold lasts until the engine has set the session up.
    let job = rig.daemon.job.while_thread_is_held("engine", || {
        let job = Job::start(&mut rig.command(ALICE, &script));
        eventually(|| is_held(&job));
        // `Job::signal` would wait for the engine's thread to stop too.
        kill(Pid::from_raw(rig.daemon.pid() as i32), Signal::SIGSTOP).unwrap();
        job
    });
    job.finish().succeeded();
    rig.wait_for_end(1);
    assert_eq!(rig.fetch(ALICE, 1).count("job_held_ns"), 1_000_000_000);
}

#[test]
fn those_that_inherit_the_variable_start_no_sessions() {
    let rig = Rig::new("");
    let family =
        "read -r _; ./steps 2 20; sh -c './steps 2 20; true'; env ./steps 2 20; exec ./steps 2 20";
    run_once_noticed(&rig, rig.command(ALICE, family).env("PROFD_AUTOSTART", "1")).succeeded();
    rig.wait_for_end(1);
    let processes = rig.fetch(ALICE, 1).processes();
    let programs = processes.iter().filter(|one| one.name == "steps");
    assert_eq!(
        std::collections::HashSet::<u32>::from_iter(programs.map(|one| one.pid)).len(),
        4
    );

    // Nor when its session is over, or in a shell that exports it to profctl.
    let late = "until ./profctl sessions | grep -q '^ *2 .*finished'; do :; done; ./steps 1 1; exec ./steps 1 1";
    run(&rig, ALICE, "--duration 0.2", late).succeeded();
    let exported = "export PROFD_AUTOSTART=1; ./profctl sessions; ./steps 1 50; true";
    run_once_noticed(&rig, &mut rig.command(ALICE, exported)).succeeded();
    assert_eq!(rig.wait_for_end(3)["name"], "steps");
    assert_eq!(rig.sessions(ROOT).len(), 3);
}

#[test]
fn a_bad_value_is_listed_and_the_job_runs() {
    let rig = Rig::new("");
    for (id, value, fault) in [
        (1, "--duration soon", "give a time"),
        (2, "--all", "'--all'"),
    ] {
        let mut command = rig.command(ALICE, "./steps 2 50; true");
        let ran = run_once_noticed(&rig, command.env("PROFD_AUTOSTART", value));
        assert!(ran.succeeded().stdout.contains("done"));
        assert_eq!(rig.wait_for_end(id)["state"], "failed");
        rig.profctl(ALICE, "sessions").succeeded().said(fault);
        rig.profctl(ALICE, &format!("fetch {id}"))
            .exited(1)
            .said(fault);
        let script = format!("PROFD_AUTOSTART='{value}' ./profctl doctor");
        let doctor = Job::run(&mut rig.command(ALICE, &script)).exited(1);
        assert!(doctor.stdout.contains(fault), "{}", doctor.stdout);
    }
    assert_eq!(rig.sessions(ROOT).len(), 2);
}

#[test]
fn a_setuid_program_is_not_recorded_for_its_user() {
    let rig = Rig::new("");
    rig.scratch.shell("chmod u+s steps");
    run_once_noticed(
        &rig,
        &mut rig.command(ALICE, "PROFD_AUTOSTART=1 ./steps 2 50"),
    )
    .succeeded();
    eventually(|| {
        rig.sessions(ALICE)
            .iter()
            .any(|row| row["state"] == "failed")
    });
    let rows = rig.sessions(ALICE);
    assert_eq!((rows.len(), &rows[0]["bytes"]), (1, &0.into()));
    assert!(
        rows[0]["message"]
            .as_str()
            .unwrap()
            .contains("protected from tracing")
    );
}

#[test]
fn a_setuid_program_that_becomes_root_starts_no_session_of_roots() {
    let rig = Rig::new("");

    // With the daemon stopped, the program is wholly root's by the time that it is looked at.
    rig.daemon.job.signal(nix::sys::signal::SIGSTOP);
    let source = "int main() { setresuid(0, 0, 0); write(1, \"ready\\n\", 6); pause(); }";
    std::fs::write(rig.scratch.path("become.c"), source).unwrap();
    rig.scratch
        .shell("cc -D_GNU_SOURCE -include unistd.h -o become become.c && chmod u+s become");
    let mut job = Job::start(&mut rig.command(ALICE, "PROFD_AUTOSTART=1 ./become"));
    job.expect("ready");
    rig.daemon.job.signal(nix::sys::signal::SIGCONT);
    eventually(|| {
        rig.sessions(ALICE)
            .iter()
            .any(|row| row["state"] == "failed")
    });
    assert_eq!(rig.sessions(ROOT).len(), 1);
}

#[test]
fn a_job_is_left_alone_if_it_names_another_daemon_or_this_one_declines() {
    let (rig, other) = (Rig::new(""), Rig::new("autostart = false"));
    run(&other, ALICE, "1", "exec ./steps 2 50").succeeded();
    run(&rig, ALICE, "0", "exec ./steps 2 50").succeeded();
    assert!(rig.sessions(ROOT).is_empty() && other.sessions(ROOT).is_empty());
    assert_eq!(other.daemon.kernel_objects(), 0);
}

#[test]
fn a_prepared_cuda_job_has_every_operation_recorded() {
    let (rig, standin) = (Rig::new(""), Standin::new(Cuda::V13));
    let script = format!(
        "eval \"$(./profctl env)\"; PROFD_AUTOSTART=1 '{}' --steps 4",
        standin.job_path().display()
    );
    Job::run(rig.command(ROOT, &script).envs(standin.variables())).succeeded();
    let launched = standin.truth().operations.len();
    assert!(launched > 0);
    assert_eq!(rig.wait_for_end(1)["gpu_records"], launched);
}
