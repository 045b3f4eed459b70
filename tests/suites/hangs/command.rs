//! What `dump` prints and stores, and that it leaves the job alone.

use std::process::Command;

use profd_capture::proto::record::Kind;
use profd_tests::{Daemon, Job, Scratch, eventually, profctl, pythons, repository, workload};
use serde_json::Value;

use crate::rig::{Rows, each, has_frame, line, python_job, settled};

#[test]
fn variables_are_shown_only_on_request() {
    let (job, scratch) = (python_job("python3", "variables"), Scratch::default());
    let pid = job.pid();
    let dump = |options| {
        Job::run(&mut profctl(&format!(
            "dump --embedded --pid {} {options}",
            pid
        )))
        .succeeded()
        .stdout
    };
    each(["", "--locals", "record"], |how| match how {
        "" => {
            let text = dump(how);
            let own = format!("> variables (hangs.py:{})", line("hangs.py", "variables"));
            assert!(text.contains(&own) && !text.contains("S3CR3T"), "{text}");
        }
        "--locals" => {
            let text = dump(how);
            assert!(
                text.contains(r#"token = "S3CR3T\u{1b}[2J""#) && !text.contains('\x1b'),
                "{text}"
            );
        }
        _ => {
            Job::run(&mut scratch.profctl(&format!("record --pid {pid} --duration 1s"))).exited(3);
            let threads = scratch
                .results()
                .records()
                .filter_map(|record| match record {
                    Kind::ThreadState(thread) => Some(thread.locals.len()),
                    _ => None,
                });
            assert_eq!(Vec::from_iter(threads), [0]);
        }
    });
}

fn check_variables(python: &str) {
    let job = python_job(python, "variables");
    let rows = Rows::dump(&format!("--pid {} --locals --duration 0.3s", job.pid()));
    let all = rows.thread(job.pid())["locals"]
        .as_array()
        .expect(python)
        .iter();
    let text = |value: &Value| value.as_str().unwrap().to_owned();
    let own = all.filter(|one| text(&one["frame"]).starts_with("variables ("));
    let mut found =
        Vec::from_iter(own.map(|one| format!("{} {}", text(&one["name"]), text(&one["value"]))));
    found.sort();
    let long = format!("text \"{}\"...", "x".repeat(80));
    #[rustfmt::skip]
    let expected = [
        "closure <function>", "is_on True", "items <list>", "nothing None", "rate 0.5",
        "steps -1180591620717411303424", &long, r#"token "S3CR3T\u{1b}[2J""#,
    ];
    assert_eq!(found, expected, "{python}");
}

#[test]
fn variables_have_their_values() {
    let all = pythons();
    each([&all[0], &all[all.len() - 1]], |python| {
        check_variables(python)
    });
}

#[test]
#[ignore = "slow: make test-hangs"]
fn variables_have_their_values_on_every_cpython() {
    pythons().iter().for_each(|python| check_variables(python));
}

#[test]
fn the_table_of_opcodes_is_what_each_cpython_says() {
    let table =
        std::fs::read_to_string(repository().join("unwind/src/python/opcodes.txt")).unwrap();
    for python in pythons() {
        let rows = Job::run(Command::new(&python).arg(workload("opcodes.py")))
            .succeeded()
            .stdout;
        assert!(
            rows.lines().count() == 2 && table.contains(&rows),
            "{python}:\n{rows}"
        );
    }
}

/// Any signal or stop would make the kernel switch to the thread.
#[test]
fn a_dump_through_the_daemon_never_wakes_the_job() {
    let scratch = Scratch::default();
    let daemon = Daemon::start(&scratch);
    let job = settled(
        Command::new("python3")
            .arg(workload("hangs.py"))
            .arg("taken_twice"),
    );
    let switches = || {
        let status = std::fs::read_to_string(format!("/proc/{}/status", job.pid())).unwrap();
        Vec::from_iter(
            status
                .lines()
                .filter(|line| line.contains("ctxt_switches"))
                .map(String::from),
        )
    };
    let call = || std::fs::read_to_string(format!("/proc/{}/syscall", job.pid())).unwrap();
    eventually(|| call().starts_with(&format!("{} ", nix::libc::SYS_futex)));
    let before = switches();
    let mut command = profctl(&format!("dump --format json --pid {} --socket", job.pid()));
    let rows = Rows::of(command.arg(&daemon.socket));
    assert_eq!(switches(), before);
    let finding = rows.assert_finding(
        "deadlock lock_taken_twice",
        ("hangs.py", "taken_twice"),
        &[],
    );
    assert_eq!(finding["confidence"], "high");

    let thread = rows.thread(job.pid());
    assert_eq!(
        (&thread["pid"], &thread["state"]),
        (&job.pid().into(), &"sleeping".into())
    );
    let frames = Vec::from_iter(
        thread["stack"]
            .as_array()
            .unwrap()
            .iter()
            .map(|frame| frame.as_str().unwrap()),
    );
    let position = |name| {
        frames
            .iter()
            .position(|frame| frame.starts_with(name))
            .unwrap()
    };
    assert!(position("<module> (hangs.py:") < position("taken_twice (hangs.py:"));
    assert!(has_frame(thread, "futex_wait"), "{thread}");
}

#[test]
#[ignore = "slow: make test-hangs"]
fn thousands_of_threads_are_one_group() {
    let job = python_job("python3", "many_threads");
    let started = std::time::Instant::now();
    let text = Job::run(&mut profctl(&format!(
        "dump --embedded --pid {}",
        job.pid()
    )))
    .succeeded()
    .stdout;
    println!("{text}\nThe dump took {:?}.", started.elapsed());
    assert!(
        text.contains("3000 threads \"wait\"") && text.contains("Event.wait"),
        "{text}"
    );
}

#[test]
fn bad_usage() {
    for (words, code, text) in [
        ("dump", 2, "--pid"),
        ("dump --pid 1 --all", 2, "cannot be used with"),
        ("dump --pid 1 --host a,a", 2, "twice"),
        ("dump --embedded --pid 5000000", 1, "5000000"),
    ] {
        Job::run(&mut profctl(words)).exited(code).said(text);
    }
}
