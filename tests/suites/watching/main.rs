//! Watching a job for long: triggers, the live view, and step times for Prometheus.

mod top;
mod triggers;

use profd_tests::{Job, python_workload, workload};

const ON_STEP: &str = "--step-on py:eventful.py:step";

/// `eventful.py`, waiting for its `go`.
fn job(words: &str) -> Job {
    let mut job = Job::start(&mut python_workload(
        "python3",
        &format!("eventful.py {words}"),
    ));
    job.expect("ready");
    job
}

/// The line of `eventful.py` that ends in this comment.
fn line(comment: &str) -> usize {
    let source = std::fs::read_to_string(workload("eventful.py")).unwrap();
    let is_its = |line: &str| line.ends_with(&format!("# {comment}"));
    1 + source.lines().position(is_its).unwrap()
}
