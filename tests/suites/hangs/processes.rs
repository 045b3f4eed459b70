//! Jobs that need no ranks to be stuck, and those that only look so.

use std::process::Command;

use profd_tests::standin::{Cuda, Standin};
use profd_tests::{Scratch, pythons, workload};

use crate::rig::{Rows, each, has_frame, python_job, settled};

const JOBS: &str = "hangs.py";

/// The job, its kind and cause, the mark of its line, and words of its verdict.
type Case = (
    &'static str,
    &'static str,
    &'static str,
    &'static [&'static str],
);

/// These depend on how CPython lays out its frames, its locks and its bytecode.
#[rustfmt::skip]
const OF_THE_INTERPRETER: [Case; 8] = [
    ("lock_order", "deadlock lock_cycle", "lock_order", &["\"forward\" waits for the lock second, which thread \"backward\" holds"]),
    ("rlock_order", "deadlock lock_cycle", "lock_order", &["\"backward\" waits for the lock outer, which thread \"forward\" holds"]),
    ("acquired_order", "deadlock lock_cycle", "acquired_order", &["lock first", "lock second", "Who holds each is unknown"]),
    ("taken_twice", "deadlock lock_taken_twice", "taken_twice", &["lock first"]),
    ("inherited_lock", "hang inherited_lock", "inherited_lock", &["was forked from", "holder is unknown"]),
    ("inherited_rlock", "hang inherited_lock", "inherited_lock", &["holder is no thread of this process"]),
    ("spin", "hang spin", "spin", &["has no exit"]),
    ("gil", "hang gil", "gil", &["\"hog\"", "the main thread has wanted the GIL"]),
];

fn check(python: &str, (name, what, mark, words): Case) {
    let job = python_job(python, name);
    let rows = Rows::of_pid(job.pid());
    println!("{python} {name}: {}", rows.0[0]["text"]);
    match name {
        // A free-threaded build has no GIL to hold.
        "gil" if python.contains("t/bin/") => rows.assert_not_stuck(name, ""),
        _ => _ = rows.assert_finding(what, (JOBS, mark), words),
    }
}

#[test]
fn locks_loops_and_the_gil() {
    each(OF_THE_INTERPRETER, |case| check("python3", case));
}

/// The holder of a plain `Lock` is the hardest thing to find.
#[test]
fn a_lock_cycle_on_every_cpython() {
    for some in pythons().chunks(9) {
        each(some, |python| check(python, OF_THE_INTERPRETER[0]));
    }
}

#[test]
#[ignore = "slow: make test-hangs"]
fn everything_on_every_cpython() {
    for python in pythons() {
        each(OF_THE_INTERPRETER, |case| check(&python, case));
        each(OF_PIPES, |case| check(&python, case));
        for some in SLOW_OR_IDLE.chunks(5) {
            each(some, |&case| check_not_stuck(&python, case));
        }
    }
}

#[rustfmt::skip]
const OF_PIPES: [Case; 8] = [
    ("full_queue_of_two", "deadlock full_pipe", "full_queue_of_two", &["QueueFeederThread"]),
    ("spin_on_event", "hang spin", "spin_on_event", &["Tentative", "only tests one call"]),
    ("spin_in_thread", "hang spin", "spin", &["has no exit"]),
    ("full_pipe", "deadlock full_pipe", "full_pipe", &["waits to write to a full pipe"]),
    ("full_queue", "deadlock full_pipe", "full_queue", &["QueueFeederThread"]),
    ("killed_producer", "hang dead_producer", "killed_producer", &["killed by SIGKILL"]),
    ("failed_producer", "hang dead_producer", "failed_producer", &["waits on a queue"]),
    ("spin_on_flag", "hang spin", "spin_on_flag", &["Tentative", "changes nothing"]),
];

#[test]
fn pipes_queues_and_flags() {
    for some in OF_PIPES.chunks(4) {
        each(some, |&case| check("python3", case));
    }
}

#[test]
fn other_threads_need_not_be_still() {
    let cases: [Case; 2] = [
        (
            "lock_order_beside_work",
            "deadlock lock_cycle",
            "lock_order",
            &[],
        ),
        (
            "gil_regex",
            "hang gil",
            "gil_regex",
            &["Tentative", "\"beat\" has wanted the GIL"],
        ),
    ];
    each(cases, |case| check("python3", case));
}

/// Each job, and words of what is said in place of a finding.
const SLOW_OR_IDLE: [(&str, &str); 15] = [
    ("long_for", "runs at long_for"),
    ("long_sleep", "sleeps at long_sleep"),
    ("prompt", "at prompt"),
    ("long_while", "may or may not end"),
    ("idle_pool", "at idle_pool"),
    ("timed_spin", "runs at timed_spin"),
    ("web_server", "waits for work"),
    ("event_loop", "waits for work"),
    ("slow_holder", "runs at long_for"),
    ("sleeping_producer", "waits on a queue"),
    ("slow_producer", "runs at long_for"),
    ("slow_child", "at slow_child"),
    ("queued_server", "waits on a queue"),
    ("beside_a_spin", ""),
    // It is last, and so alone: it must be seen for most of the second.
    ("long_call", "computed in one call"),
];

fn check_not_stuck(python: &str, (name, words): (&str, &str)) {
    let job = python_job(python, name);
    Rows::of_pid(job.pid()).assert_not_stuck(&format!("{python} {name}"), words);
}

#[test]
fn slow_and_idle_jobs_are_not_hung() {
    for some in SLOW_OR_IDLE.chunks(7) {
        each(some, |&case| check_not_stuck("python3", case));
    }
}

#[test]
fn native_mutexes_and_the_parent_of_a_vfork() {
    let scratch = Scratch::default();
    let program = scratch.compile("hangs.c", "-g");
    each(["mutexes", "vfork"], |name| {
        let job = settled(Command::new(&program).arg(name));
        let rows = Rows::of_pid(job.pid());
        if name == "vfork" {
            rows.assert_finding(
                "hang uninterruptible",
                ("hangs.c", name),
                &["cannot be interrupted"],
            );
            assert_eq!(rows.thread(job.pid())["state"], "uninterruptible");
            return assert!(has_frame(rows.thread(job.pid()), "main"));
        }
        rows.assert_finding(
            "deadlock lock_cycle",
            ("hangs.c", name),
            &["waits for a mutex"],
        );
        let [main, one, other] = &Vec::from_iter(rows.threads())[..] else {
            panic!("{rows}");
        };
        let holders = [main, one, other].map(|thread| &thread["holder_tid"]);
        assert_eq!(holders, [one, other, one].map(|thread| &thread["tid"]));
    });
}

#[test]
fn an_endless_kernel_is_told_from_many_long_ones() {
    let standin = Standin::new(Cuda::V13);
    let cases = ["endless_kernel", "long_kernels"].map(|name| [(name, "spun"), (name, "slept")]);
    each(cases.concat(), |(name, how)| {
        let mut python = Command::new("python3");
        python
            .arg(workload(JOBS))
            .arg(name)
            .envs(standin.variables());
        let job = settled(python.envs((how == "spun").then_some(("STANDIN_SPINS", "1"))));
        let rows = Rows::of_pid(job.pid());
        match name {
            "long_kernels" => rows.assert_not_stuck(name, ""),
            _ => _ = rows.assert_finding("hang gpu", (JOBS, name), &["Tentative", how]),
        }
    });
}
