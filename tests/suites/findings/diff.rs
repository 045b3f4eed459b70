//! `profctl diff`, on real runs.

use profd_tests::{Finished, Job, Scratch, profctl};
use serde_json::Value;

use crate::{Jobs, STEADY_MALLOC, stored};

fn diff(before: &Scratch, after: &Scratch, options: &str) -> Finished {
    let mut command = profctl(&format!("diff {options}"));
    Job::run(command.arg(before.path("out")).arg(after.path("out")))
}

fn assert_unchanged(before: &Scratch, after: &Scratch) {
    let table = diff(before, after, "--fail-above 0").succeeded().stdout;
    assert!(table.contains("No change beyond noise"), "{table}");
}

#[test]
fn a_regression_is_named_and_a_second_run_is_no_change() {
    let [first, second, slow] = ["healthy_lstm", "healthy_lstm_again", "python_loop"].map(stored);
    assert_unchanged(&first, &second);
    let failed = diff(&first, &slow, "--fail-above 10 --format json").exited(1);
    let report: Value = serde_json::from_str(&failed.said("regression").stdout).unwrap();
    let largest = &report["rows"][1];
    assert_eq!(largest["name"], "count_up (faults.py)", "{report}");
    assert_eq!(largest["verdict"], "slower");
    diff(&first, &slow, "--fail-above 100000").succeeded();
    let back = diff(&slow, &first, "--fail-above 0").succeeded();
    assert!(back.stdout.contains("faster"), "{}", back.stdout);
    diff(&first, &slow, "--fail-above much").exited(2);
}

#[test]
#[ignore = "slow: make test-findings"]
fn two_runs_of_any_job_are_no_change() {
    let mut jobs = Jobs::with(&STEADY_MALLOC);
    for name in [
        "healthy_mlp",
        "healthy_convnet",
        "healthy_transformer",
        "healthy_lstm",
        "sleep",
    ] {
        assert_unchanged(&jobs.record(name), &jobs.record(name));
    }
}
