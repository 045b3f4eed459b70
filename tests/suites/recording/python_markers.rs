//! `py:` markers, on a job shaped like an LLM server.

use std::collections::BTreeMap;

use profd_tests::{Finished, Job, Scratch, eventually, python_workload, pythons};

use crate::{KEPT, SCHEDULE};

fn serve(scratch: &Scratch, python: &str, arguments: &str, options: &str) -> Finished {
    scratch.record_loop(
        options,
        &mut python_workload(python, &format!("server.py {arguments}")),
    )
}

/// For each worker, which of its calls of `Engine.step` each kept step began in.
fn calls_that_opened_steps(scratch: &Scratch, log: &Finished) -> Vec<Vec<u64>> {
    let (processes, calls) = (scratch.results().processes(), log.logged("call "));
    let mut found: BTreeMap<u32, Vec<u64>> = BTreeMap::new();
    for step in scratch.results().steps() {
        let pid = processes
            .iter()
            .find(|one| one.id == step.process)
            .unwrap()
            .pid;
        let mut own = calls.iter().filter(|call| call[0] == u64::from(pid));
        let call = own.position(|call| (call[1]..call[2]).contains(&step.start_ns));
        found.entry(pid).or_default().push(call.unwrap() as u64);
    }
    found.into_values().collect()
}

#[test]
fn each_call_is_one_boundary_on_every_cpython() {
    for python in pythons() {
        let scratch = Scratch::default();
        let log = serve(&scratch, &python, "spawn 1 5", "--step-on py:Engine.step");
        assert_eq!(
            calls_that_opened_steps(&scratch, &log),
            [Vec::from_iter(0..15)],
            "{python}"
        );
    }
}

#[test]
fn calls_count_even_if_the_function_has_died_before_the_engine_comes_to_them() {
    let scratch = Scratch::default();
    let mut job = Job::start(&mut python_workload("python3", "server.py spawn 1 5"));
    job.expect("ready");
    let recorder = scratch.start_recording(&job, "--step-on py:Engine.step");
    let list = format!("ls -l /proc/{}/fd || true", recorder.pid());
    let perf_events = || scratch.shell(&list).matches("perf_event").count();
    let log = recorder.while_thread_is_held("engine", || {
        let while_watched = perf_events();
        job.go();
        let log = job.finish().succeeded();
        eventually(|| perf_events() < while_watched);
        log
    });
    recorder.finish().succeeded();
    assert_eq!(
        calls_that_opened_steps(&scratch, &log),
        [Vec::from_iter(0..15)]
    );
}

#[test]
fn each_worker_follows_the_schedule_whether_spawned_or_forked() {
    for start in ["spawn", "fork"] {
        let scratch = Scratch::default();
        let options = format!("--step-on py:server.py:*.st?p {SCHEDULE}");
        let log = serve(&scratch, "python3", &format!("{start} 2 5"), &options);
        assert_eq!(
            calls_that_opened_steps(&scratch, &log),
            [KEPT, KEPT],
            "{start}"
        );
        scratch.results().assert_samples_are_in_their_steps();
    }
}

#[test]
fn step_every_groups_calls_and_a_generator_counts_once() {
    for (marker, stride) in [
        ("launch_graph --step-every 4", 1),
        ("Engine.step --step-every 3", 3),
    ] {
        let scratch = Scratch::default();
        let log = serve(
            &scratch,
            "python3",
            "spawn 1 4",
            &format!("--step-on py:{marker}"),
        );
        assert_eq!(
            calls_that_opened_steps(&scratch, &log),
            [Vec::from_iter((0..12).step_by(stride))]
        );
    }
    let scratch = Scratch::default();
    serve(&scratch, "python3", "spawn 1 4", "--step-on py:tokens");
    assert_eq!(scratch.results().step_numbers(), [0, 1, 2, 3]);
}

#[test]
fn under_run_the_function_is_found_in_workers_that_start_later() {
    let scratch = Scratch::default();
    let job = python_workload("python3", "server.py spawn 2 150");
    let log = scratch.run_loop(&format!("--step-on py:Engine.step {SCHEDULE}"), &job);
    let workers = calls_that_opened_steps(&scratch, &log);
    assert_eq!(workers.len(), 2);
    for calls in workers {
        assert_eq!(calls, Vec::from_iter(calls[0]..calls[0] + 6));
    }
}

#[test]
fn two_recordings_of_one_daemon_share_a_function_and_each_sees_a_call_once() {
    let scratch = Scratch::default();
    let daemon = profd_tests::Daemon::start(&scratch);
    let mut job = Job::start(&mut python_workload("python3", "server.py spawn 1 4"));
    job.expect("ready");
    let recorders = ["a", "b"].map(|name| {
        let mut command = daemon.profctl(&format!(
            "record --pid {} --step-on py:Engine.step -o",
            job.pid()
        ));
        let mut recorder = Job::start(command.arg(scratch.path(name)));
        recorder.expect_message("profctl: ");
        (name, recorder)
    });
    job.go();
    for (name, recorder) in recorders {
        recorder.finish().succeeded();
        assert_eq!(
            profd_tests::Results::at(scratch.path(name)).steps().len(),
            12
        );
    }
}

#[test]
fn a_pattern_that_matches_nothing_or_too_much_says_what_to_use() {
    let scratch = Scratch::default();
    let mut job = Job::start(&mut python_workload("python3", "server.py fork 1 1"));
    job.expect("ready");
    for (marker, status, advice) in [
        ("Engin.setp", 3, "near matches: py:Engine.step"),
        (
            "*",
            1,
            "can watch at most 4; name the one that is called once a step, such as py:",
        ),
        ("server.py:main", 3, "has not called it since"),
    ] {
        let options = format!("--step-on py:{marker} --active 2 --step-timeout 1s");
        scratch.record(&job, &options).exited(status).said(advice);
    }
}
