//! One process that trains on the CPU.

use std::collections::BTreeSet;

use profd_tests::{Cgroup, Job, Scratch};

use crate::{
    Jobs, blames, check_all, findings, is_healthy, marked, record, screen, stored, stored_file,
};

/// A job, the kind of its finding, and what that must name. `#word` is the line with that comment.
type Fault = (&'static str, &'static str, &'static [&'static str]);

const FAULTS: &[Fault] = &[
    (
        "sliced_loss",
        "slow_backward",
        &["SliceBackward0", "#slices"],
    ),
    ("slow_workers", "input_bound", &["workers", "#jitter"]),
    ("garbage", "odd_step", &["collects garbage", "#collect"]),
    ("lock", "lock", &["#lock", "#holder"]),
    ("no_workers", "input_bound", &["num_workers", "#parse"]),
    ("python_loop", "python", &["count_up"]),
    ("per_element", "small_operators", &["#elements"]),
    ("slow_operator", "operator", &["aten::sort", "#sort"]),
    ("validation", "evaluation", &["#validate"]),
    ("teacher", "extra_forward", &["#teacher"]),
    ("deep_copy", "python", &["deepcopy", "#copy"]),
    ("checkpoint", "odd_step", &["checkpoint", "#save"]),
    ("recompilation", "compile", &["#recompile"]),
    ("sleep", "sleep", &["#sleep"]),
    ("gil", "gil", &["count_up"]),
    ("slow_queue", "queue", &["#produce"]),
    ("slow_pipe", "pipe", &["#pipe", "count_up"]),
    ("child_process", "child_process", &["#child"]),
    ("chatty", "logging", &["#log"]),
    ("small_reads", "file_io", &["#read"]),
    (
        "anomaly_detection",
        "anomaly_detection",
        &["set_detect_anomaly"],
    ),
    ("too_many_threads", "oversubscription", &["1 CPU"]),
];
const HEALTHY: [&str; 4] = [
    "healthy_mlp",
    "healthy_convnet",
    "healthy_transformer",
    "healthy_lstm",
];

fn check(faults: &[Fault], mut record: impl FnMut(&str) -> Scratch, line_of: fn(&str) -> String) {
    check_all(faults.iter().map(|&(name, kind, words)| {
        let words = words.iter().map(|&word| match word.strip_prefix('#') {
            Some(comment) => format!("({})", line_of(comment)),
            None => word.to_owned(),
        });
        let scratch = record(name);
        (
            name,
            blames(&scratch.results(), kind, &Vec::from_iter(words)),
        )
    }));
}

fn check_live(faults: &[Fault]) {
    let mut jobs = Jobs::new();
    check(
        faults,
        |name| jobs.record(name),
        |comment| marked("faults.py", comment),
    );
}

/// Where that comment was when the captures were stored.
fn stored_line(comment: &str) -> String {
    let lines = std::fs::read_to_string(stored_file("lines.txt")).unwrap();
    let ending = format!(" {comment}");
    let line = lines.lines().find_map(|line| line.strip_suffix(&ending));
    format!("faults.py:{}", line.expect(comment))
}

#[test]
fn in_stored_captures_each_fault_is_the_first_finding() {
    check(FAULTS, stored, stored_line);
}

#[test]
fn stored_captures_of_healthy_jobs_get_no_false_alarm() {
    check_all(HEALTHY.map(|name| (name, is_healthy(&stored(name).results()))));
}

#[test]
fn in_live_jobs_a_large_fault_is_the_first_finding() {
    check_live(&FAULTS[..2]);
}

#[test]
#[ignore = "slow: make test-findings"]
fn in_live_jobs_each_other_fault_is_the_first_finding() {
    check_live(&FAULTS[2..]);
}

#[test]
#[ignore = "slow: make test-findings"]
fn healthy_jobs_get_no_false_alarm() {
    let mut jobs = Jobs::new();
    let names = HEALTHY.into_iter().chain(["healthy_busy_worker"]);
    check_all(names.map(|name| (name, is_healthy(&jobs.record(name).results()))));
}

#[test]
#[ignore = "slow: make test-findings"]
fn each_of_three_small_causes_is_found() {
    let scratch = Scratch::default();
    let mut jobs = Jobs::new();
    let words = format!(
        "record --pid {} --wait 3 --active 100",
        jobs.start("three_causes")
    );
    Job::run(&mut scratch.profctl(&words)).succeeded();
    let results = scratch.results();
    let rows = findings(&results);
    let kinds = BTreeSet::from_iter(rows.iter().map(|row| row["kind"].as_str().unwrap()));
    assert_eq!(
        kinds,
        ["operator", "python", "sleep"].into(),
        "{}",
        screen(&results)
    );
}

#[test]
#[ignore = "slow: make test-findings"]
fn a_quota_is_told_from_a_busy_machine() {
    let cgroup = Cgroup::new("findings");
    cgroup.limit_to_a_fifth_of_a_cpu();
    let mut jobs = Jobs::new();
    let pid = jobs.start("healthy_transformer");
    std::fs::write(cgroup.path().join("cgroup.procs"), &pid).unwrap();
    let scratch = record(&pid);
    let blames_as = |kind| blames(&scratch.results(), kind, &["cgroup's CPU quota".into()]);
    // On a fast CPU a step fits in the quota, and only every other one is throttled.
    let outcome = blames_as("throttled").or_else(|_| blames_as("odd_step"));
    jobs.0.finish();
    check_all([("quota", outcome)]);
}
