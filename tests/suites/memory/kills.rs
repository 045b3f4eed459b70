//! How a job ended, and why, when it was for memory.

use std::process::Command;

use profd_tests::{Cgroup, Job, Scratch, torch_python, workload};
use serde_json::Value;

use crate::{MB, assert_near, finding, rows_of};

const LIMIT: u64 = 400 * MB;

/// Runs a shell's command, and returns `profctl`'s status.
fn run(scratch: &Scratch, options: &str, launcher: &str, script: &str) -> Option<i32> {
    let (program, arguments) = launcher.split_once(' ').unwrap();
    Job::run(scratch.run_command(options, program, arguments).arg(script)).code
}

fn hoard(how: &str) -> String {
    format!("exec python3 {} {how}", workload("hoard.py").display())
}

fn with_small_shared_memory(scratch: &Scratch, command: &str) -> Option<i32> {
    let script = format!("mount -t tmpfs -o size=16m tmpfs /dev/shm; {command}");
    run(scratch, "", "unshare --mount sh -ec", &script)
}

fn endings(scratch: &Scratch) -> Vec<[Value; 3]> {
    let rows = rows_of(&scratch.results(), "exit");
    let mut all = Vec::from_iter(
        rows.iter()
            .map(|row| ["exit_code", "signal", "cause"].map(|name| row[name].clone())),
    );
    all.sort_by_key(|one| one[0].as_u64());
    all
}

fn killed(signal: u32, cause: Option<&str>) -> [Value; 3] {
    [Value::Null, signal.into(), cause.into()]
}

fn exited(status: u32) -> [Value; 3] {
    [status.into(), Value::Null, Value::Null]
}

#[test]
fn a_kill_at_a_cgroups_limit_has_the_limit_and_the_line() {
    let (scratch, cgroup) = (Scratch::default(), Cgroup::with_memory("hoard", LIMIT));
    assert_eq!(
        run(
            &scratch,
            "--step-on py:step",
            "sh -ec",
            &(cgroup.enter() + &hoard("fast"))
        ),
        Some(137)
    );
    assert_eq!(endings(&scratch), [killed(9, Some("cgroup"))]);
    let row = finding(
        &scratch.results(),
        ("out_of_memory", "cgroup"),
        ("hoard.py", "hoards"),
    );
    assert_eq!(row["limit_bytes"], LIMIT);
    let row = finding(
        &scratch.results(),
        ("memory_growth", "malloc"),
        ("hoard.py", "hoards"),
    );
    assert_near(&row, "bytes_per_step", 4 * MB, 0.15);
}

#[test]
fn a_killed_worker_is_named_and_shared_pages_count_once() {
    let (scratch, cgroup) = (Scratch::default(), Cgroup::with_memory("worker", LIMIT));
    assert_eq!(
        run(&scratch, "", "sh -ec", &(cgroup.enter() + &hoard("worker"))),
        Some(3)
    );
    assert_eq!(endings(&scratch), [killed(9, Some("cgroup")), exited(3)]);
    finding(
        &scratch.results(),
        ("out_of_memory", "cgroup"),
        ("hoard.py", "hoards"),
    );
    let held = scratch.results().records().find_map(|record| match record {
        profd_capture::proto::record::Kind::OutOfMemory(kill) => Some(kill.holders),
        _ => None,
    });
    // Counted twice, the parent's 60 MB would take the sum past the limit.
    let held = Vec::from_iter(held.unwrap().iter().map(|holder| holder.bytes));
    assert!(
        held.len() == 2 && (LIMIT * 3 / 4..=LIMIT).contains(&held.iter().sum()),
        "{held:?}"
    );
}

#[test]
fn no_allocator_is_probed_in_a_process_that_grows_near_its_limit() {
    for (limit, is_traced) in [(LIMIT, false), (2 * LIMIT, true)] {
        let (scratch, cgroup) = (Scratch::default(), Cgroup::with_memory("brink", limit));
        let script = |how| cgroup.enter() + &hoard(how);
        let mut ballast = Job::start(Command::new("sh").args(["-ec", &script("ballast")]));
        ballast.expect("ready");
        let mut command = scratch.run_command("--step-on py:creep", "sh", "-ec");
        let said = Job::run(command.arg(script("creep"))).succeeded().stderr;
        ballast.finish().succeeded();
        assert_eq!(said.contains("so near its limit"), !is_traced, "{said}");
        let rows = rows_of(&scratch.results(), "memory_growth");
        let cause = if is_traced { "malloc" } else { "pages" };
        assert!(rows.len() == 1 && rows[0]["cause"] == cause, "{rows:?}");
    }
}

#[test]
fn a_process_at_its_limit_gets_no_probe() {
    let (scratch, cgroup) = (Scratch::default(), Cgroup::with_memory("full", 3 * MB));
    let program = scratch.compile("calls.cc", "");
    let script = format!("{} exec {} many", cgroup.enter(), program.display());
    let mut job = Job::start(Command::new("sh").args(["-ec", &script]));
    job.expect("ready");
    let words = format!("record --pid {} --trace-fn counted_leaf", job.pid());
    Job::run(&mut scratch.profctl(&words))
        .exited(1)
        .said("of its memory limit");
    job.go();
    job.finish().succeeded();
}

#[test]
fn a_kill_by_another_process_is_not_put_down_to_memory() {
    let scratch = Scratch::default();
    assert_eq!(
        run(&scratch, "", "sh -ec", "sleep 0.2; kill -9 $$"),
        Some(137)
    );
    assert_eq!(endings(&scratch), [killed(9, None)]);
    assert!(rows_of(&scratch.results(), "out_of_memory").is_empty());
}

#[test]
fn a_bus_error_in_a_full_dev_shm_is_named() {
    let scratch = Scratch::default();
    assert_eq!(
        with_small_shared_memory(&scratch, &hoard("shared")),
        Some(3)
    );
    assert_eq!(
        endings(&scratch),
        [killed(7, Some("shared_memory")), exited(3)]
    );
    let row = finding(
        &scratch.results(),
        ("out_of_memory", "shared_memory"),
        ("hoard.py", "fills"),
    );
    assert_eq!(row["limit_bytes"], 16 * MB);
}

#[test]
fn a_loaders_worker_that_finds_dev_shm_full_is_named() {
    let scratch = Scratch::default();
    let command = format!(
        "exec {} {} large_batches 3",
        torch_python().display(),
        workload("memory.py").display()
    );
    assert_eq!(with_small_shared_memory(&scratch, &command), Some(1));
    let rows = rows_of(&scratch.results(), "out_of_memory");
    assert!(
        rows.len() == 1 && rows[0]["cause"] == "shared_memory" && rows[0]["limit_bytes"] == 16 * MB,
        "{rows:?}"
    );
    assert!(
        rows[0]["text"].as_str().unwrap().contains("pt_data_worker"),
        "{rows:?}"
    );
}
