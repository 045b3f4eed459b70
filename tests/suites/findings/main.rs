//! The summary's findings, on real jobs with planted faults and on healthy ones.
//! Where other tests' load would change the answer, the job's stored capture stands in for it.
//! `make test-findings` also runs the tests that are ignored here.

mod compiled;
mod diff;
mod gpu;
mod layers;
mod nothing;
mod pytorch;
mod ranks;

use std::path::PathBuf;
use std::process::Command;

use profd_tests::{Job, Results, Scratch, marked, profctl, repository, torch_python, workload};
use serde_json::Value;

/// Left to itself, glibc can give one run of a job four times the page faults of another, which
/// really does make it slower.
const STEADY_MALLOC: [(&str, &str); 2] = [
    ("MALLOC_MMAP_THRESHOLD_", "33554432"),
    ("MALLOC_TRIM_THRESHOLD_", "1073741824"),
];

/// Forks the jobs of `faults.py` and `reported_faults.py`, so that PyTorch is imported once.
struct Jobs(Job);

impl Jobs {
    fn new() -> Self {
        Self::with(&[])
    }

    fn with(variables: &[(&str, &str)]) -> Self {
        let mut python = Command::new(torch_python());
        python.envs(variables.iter().copied());
        let mut server = Job::start(python.arg(workload("reported_faults.py")));
        server.expect("ready");
        Self(server)
    }

    /// Ends the job before, and returns the new one's pid.
    fn start(&mut self, name: &str) -> String {
        self.0.tell(name);
        self.0.expect("running ")["running ".len()..].to_owned()
    }

    fn record(&mut self, name: &str) -> Scratch {
        record(&self.start(name))
    }
}

fn record(pids: &str) -> Scratch {
    let scratch = Scratch::default();
    let words = format!("record --pid {pids} --wait 3 --active 24");
    Job::run(&mut scratch.profctl(&words)).succeeded();
    scratch
}

fn stored_file(name: &str) -> PathBuf {
    repository()
        .join("tests/fixtures/captures/faults")
        .join(name)
}

/// As [`Jobs::record`] gave it on a quiet machine.
fn stored(name: &str) -> Scratch {
    let scratch = Scratch::default();
    std::fs::create_dir(scratch.path("out")).unwrap();
    let capture = stored_file(&format!("{name}.profd"));
    std::fs::copy(capture, scratch.path("out/capture.profd")).unwrap();
    scratch
}

fn findings(results: &Results) -> Vec<Value> {
    let mut rows = results.rows("summary");
    rows.retain(|row| row["finding"].is_u64());
    assert!(rows.len() <= 5);
    assert!(rows.is_sorted_by(|a, b| a["gain_ns"].as_u64() >= b["gain_ns"].as_u64()));
    rows
}

fn screen(results: &Results) -> String {
    let report = Job::run(profctl("report").arg(&results.directory));
    report.succeeded().stdout
}

/// Whether the first finding has this kind and holds all of these words.
fn blames(results: &Results, kind: &str, words: &[String]) -> Result<(), String> {
    let is_right = |row: &Value| {
        let text = row["text"].as_str().unwrap();
        row["kind"] == kind && words.iter().all(|word| text.contains(word))
    };
    match findings(results).first().is_some_and(is_right) {
        true => Ok(()),
        false => Err(format!(
            "the first finding is no {kind} with {words:?}:\n{}",
            screen(results)
        )),
    }
}

fn is_healthy(results: &Results) -> Result<(), String> {
    match (results.rows("summary").iter()).any(|row| row["kind"] == "no_findings") {
        true => Ok(()),
        false => Err(format!("a false alarm:\n{}", screen(results))),
    }
}

/// Goes on after a failure, so that one run shows them all.
fn check_all<'a>(outcomes: impl IntoIterator<Item = (&'a str, Result<(), String>)>) {
    let failures = outcomes.into_iter().filter_map(|(name, outcome)| {
        println!("{name}: {}", if outcome.is_ok() { "ok" } else { "FAILED" });
        Some(format!("{name}: {}", outcome.err()?))
    });
    let failures = Vec::from_iter(failures);
    assert!(failures.is_empty(), "{}", failures.join("\n"));
}
