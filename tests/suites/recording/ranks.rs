//! Which process is which rank. Each job runs as in a Slurm script, where all inherit task 0.

use std::collections::{BTreeMap, BTreeSet};
use std::process::Command;

use profd_tests::{Job, Results, Scratch, cache, in_probed_child, profctl, python_workload};
use serde_json::Value;

use crate::{KEPT, ON_TRAIN_STEP, SCHEDULE};

fn job(scratch: &Scratch, how: &str) -> Command {
    let mut job = python_workload(cache("training/bin/python"), &format!("ranks.py {how}"));
    job.envs([("SLURM_PROCID", "0"), ("GLOO_SOCKET_IFNAME", "lo")])
        .current_dir(scratch.path(""));
    job
}

/// By rank, the pids of the worker and its helper.
fn workers(job: &mut Job) -> BTreeMap<u64, [u64; 2]> {
    let mut next = || {
        let line = job.expect("rank ");
        let numbers = Vec::from_iter(line.split(' ').filter_map(|word| word.parse().ok()));
        (numbers[0], [numbers[1], numbers[2]])
    };
    [next(), next()].into()
}

fn ranks_by_pid(rows: &[Value]) -> BTreeMap<u64, Option<u64>> {
    let pair = |row: &Value| (row["pid"].as_u64().unwrap(), row["rank"].as_u64());
    rows.iter().map(pair).collect()
}

fn has_note(results: &Results, kind: &str) -> bool {
    results
        .rows("summary")
        .iter()
        .any(|row| row["kind"] == kind)
}

fn assert_ranks_of_a_running_job(how: &str) {
    let scratch = Scratch::default();
    let mut job = Job::start(&mut job(&scratch, how));
    let workers = workers(&mut job);

    let ps = Job::run(&mut profctl("ps --format json")).succeeded();
    let ps: Value = serde_json::from_str(&ps.stdout).unwrap();
    let listed = ranks_by_pid(ps["rows"].as_array().unwrap());
    assert_eq!(listed[&job.pid().into()], None, "{how}: the launcher");
    for (&rank, pids) in &workers {
        assert_eq!(pids.map(|pid| listed[&pid]), [Some(rank); 2], "{how}");
    }

    let options = match how {
        "group" => "--active 8",
        _ => "--active 8 --step-on py:ranks.py:step",
    };
    scratch.record(&job, options).succeeded();
    let expected = workers.iter().map(|(&rank, pids)| (pids[0], Some(rank)));
    let results = scratch.results();
    assert_eq!(
        ranks_by_pid(&results.rows("ranks")),
        expected.collect(),
        "{how}"
    );
    assert!(!has_note(&results, "rank_shared"));

    for (rank, pids) in workers {
        let options = format!("{options} --ranks {rank}");
        scratch.record(&job, &options).succeeded();
        let processes = scratch.results().processes().into_iter();
        let latest = BTreeMap::from_iter(processes.map(|one| (one.pid, one.rank)));
        let kept = latest
            .iter()
            .filter_map(|(&pid, rank)| rank.and(Some(pid.into())));
        assert_eq!(BTreeSet::from_iter(kept), pids.into(), "{how}");
    }
}

#[test]
fn an_inner_launchers_variable_wins_over_slurms() {
    assert_ranks_of_a_running_job("mpirun");
}

#[test]
fn a_title_does_not_hide_the_rank() {
    assert_ranks_of_a_running_job("title");
}

#[test]
fn a_job_can_set_its_own_variable() {
    assert_ranks_of_a_running_job("assigned");
}

#[test]
fn a_rank_that_is_only_an_argument_of_init_process_group_is_found() {
    assert_ranks_of_a_running_job("group");
}

#[test]
fn a_rank_taken_just_before_the_first_step_is_counted_from_that_step() {
    let scratch = Scratch::default();
    let job = job(&scratch, "group 12");
    let log = scratch.run_loop(&format!("{SCHEDULE} --ranks 1"), &job);
    let (results, log) = (scratch.results(), log.logged("step 1 "));
    assert_eq!(results.step_numbers(), KEPT);
    assert!(results.rows("steps").iter().all(|row| row["rank"] == 1));
    for step in results.steps() {
        let iteration = &log[step.number as usize..];
        assert!((iteration[0][1]..iteration[1][1]).contains(&step.end_ns));
    }
}

#[test]
fn two_that_step_with_one_rank_are_reported() {
    let scratch = Scratch::default();
    scratch.compile("steps.c", "");
    let child = in_probed_child("", "./steps 4 5");
    scratch.shell(&format!(
        "echo 'export RANK=2; {child} & {child}; wait' > launch"
    ));
    let recorded = scratch.run(ON_TRAIN_STEP, "sh", "launch").succeeded();
    recorded.said("2 processes that step each have rank 2");
    assert!(has_note(&scratch.results(), "rank_shared"));
}
