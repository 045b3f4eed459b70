//! Servers: their requests, their time with no work, and what makes them slow.

mod findings;
mod known;
mod requests;

use std::process::Command;

use profd_tests::{Finished, Scratch, python_workload, workload};
use serde_json::Value;

fn serve(scratch: &Scratch, job: &str, options: &str) -> Finished {
    scratch.record_loop(
        options,
        &mut python_workload("python3", &format!("serving.py {job}")),
    )
}

/// `serving.c`, linked to itself as a library of this name.
fn native(scratch: &Scratch, library: &str, job: &str) -> Command {
    scratch.compile_as(library, "serving.c", "-DLIBRARY -shared -fPIC");
    let program = scratch.compile("serving.c", &scratch.path(library).to_string_lossy());
    let mut command = Command::new(program);
    command.arg(job);
    command
}

/// The line of `serving.py` that ends in this comment.
fn line(comment: &str) -> usize {
    let source = std::fs::read_to_string(workload("serving.py")).unwrap();
    1 + (source.lines())
        .position(|line| line.ends_with(&format!("# {comment}")))
        .unwrap()
}

fn number(row: &Value, field: &str) -> u64 {
    row[field]
        .as_u64()
        .unwrap_or_else(|| panic!("no {field} in {row}"))
}

struct Summary(Vec<Value>);

impl Summary {
    fn of(scratch: &Scratch) -> Self {
        Self(scratch.results().rows("summary"))
    }

    fn find(&self, kind: &str) -> Option<&Value> {
        self.0.iter().find(|row| row["kind"] == kind)
    }

    fn row(&self, kind: &str) -> &Value {
        let texts = || Vec::from_iter(self.0.iter().map(|row| &row["text"]));
        self.find(kind)
            .unwrap_or_else(|| panic!("no {kind} in {:#?}", texts()))
    }

    /// The first finding, which must be of this kind.
    fn first(&self, kind: &str) -> &Value {
        assert_eq!(self.row(kind)["finding"], 1, "{}", self.0[0]["text"]);
        self.row(kind)
    }

    fn causes(&self) -> Vec<&str> {
        let findings = self.0.iter().filter(|row| row["finding"].is_u64());
        findings.map(|row| row["cause"].as_str().unwrap()).collect()
    }
}
