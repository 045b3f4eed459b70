//! Two ranks that reduce their gradients with gloo.

use std::process::Command;

use profd_tests::{Job, Scratch, torch_python, workload};

use crate::{STEADY_MALLOC, blames, check_all, is_healthy, record};

fn record_ranks(name: &str) -> Scratch {
    let scratch = Scratch::default();
    let meeting = format!("file://{}", scratch.path("meeting").display());
    let mut ranks = ["0", "1"].map(|rank| {
        let variables = [("RANK", rank), ("MEETING", &meeting)];
        let mut python = Command::new(torch_python());
        python
            .arg("-B")
            .arg(workload("reported_faults.py"))
            .arg(name);
        python.envs(STEADY_MALLOC);
        Job::start(python.envs(variables).env("GLOO_SOCKET_IFNAME", "lo"))
    });
    ranks.iter_mut().for_each(|rank| _ = rank.expect("running"));
    record(&format!("{},{}", ranks[0].pid(), ranks[1].pid()))
}

#[test]
#[ignore = "slow: make test-findings"]
fn the_rank_with_more_work_is_the_straggler() {
    let scratch = record_ranks("straggler");
    let words = ["wait for rank 1", "count_up"].map(String::from);
    check_all([("straggler", blames(&scratch.results(), "straggler", &words))]);
    let first = &scratch.results().rows("ranks")[0];
    assert_eq!(first["rank"], 1);
    assert!(first["name"].as_str().unwrap().starts_with("count_up"));
}

#[test]
#[ignore = "slow: make test-findings"]
fn accumulation_without_no_sync_is_named() {
    let scratch = record_ranks("missing_no_sync");
    let words = ["4 times", "no_sync"].map(String::from);
    let outcome = blames(&scratch.results(), "communication", &words);
    check_all([("missing_no_sync", outcome)]);
}

#[test]
#[ignore = "slow: make test-findings"]
fn equal_ranks_get_no_false_alarm() {
    let scratch = record_ranks("healthy_ranks");
    check_all([("healthy_ranks", is_healthy(&scratch.results()))]);
}
