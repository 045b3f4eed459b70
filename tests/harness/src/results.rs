//! A recording's results, read as users read them.

use std::path::PathBuf;
use std::process::Command;

use profd_capture::model::Event;
use profd_capture::proto::{Process, Step, record::Kind};
use profd_capture::{FILE_NAME, Reader};
use serde_json::Value;

use crate::{Job, profctl, repository};

pub struct Results {
    pub directory: PathBuf,
}

impl Results {
    pub fn at(directory: PathBuf) -> Self {
        Self { directory }
    }

    pub fn rows(&self, view: &str) -> Vec<Value> {
        let mut report = profctl(&format!("report --format json --view {view}"));
        let json = Job::run(report.arg(&self.directory)).succeeded().stdout;
        let mut report: Value = serde_json::from_str(&json).unwrap();
        serde_json::from_value(report["rows"].take()).unwrap()
    }

    /// A row of the `quality` view, or null.
    pub fn quality(&self, name: &str) -> Value {
        let row = self
            .rows("quality")
            .into_iter()
            .find(|row| row["name"] == name);
        row.map_or(Value::Null, |mut row| row["value"].take())
    }

    pub fn count(&self, name: &str) -> u64 {
        self.quality(name).as_u64().unwrap_or(0)
    }

    /// The share of samples that reached their thread's root.
    pub fn complete_share(&self) -> f64 {
        self.count("stacks_complete") as f64 / self.count("samples") as f64
    }

    pub fn step_numbers(&self) -> Vec<u64> {
        self.rows("steps")
            .iter()
            .map(|row| row["step"].as_u64().unwrap())
            .collect()
    }

    pub fn events(&self) -> impl Iterator<Item = Event> + use<> {
        Reader::open(self.directory.join(FILE_NAME))
            .unwrap()
            .map(Result::unwrap)
    }

    pub fn records(&self) -> impl Iterator<Item = Kind> + use<> {
        self.events().filter_map(|event| match event {
            Event::Record(record) => Some(record),
            _ => None,
        })
    }

    pub fn steps(&self) -> Vec<Step> {
        let steps = self.records().filter_map(|record| match record {
            Kind::Step(step) => Some(step),
            _ => None,
        });
        steps.collect()
    }

    pub fn processes(&self) -> Vec<Process> {
        let processes = self.records().filter_map(|record| match record {
            Kind::Process(process) => Some(*process),
            _ => None,
        });
        processes.collect()
    }

    pub fn folded(&self, metric: &str) -> Folded {
        let path = self.directory.join(format!("{metric}.txt"));
        let mut export = profctl(&format!("export --format folded --metric {metric} -o"));
        Job::run(export.arg(&path).arg(&self.directory)).succeeded();
        let text = std::fs::read_to_string(path).unwrap();
        let lines = text.lines().map(|line| line.rsplit_once(' ').unwrap());
        Folded(
            lines
                .map(|(stack, value)| (format!(";{stack};"), value.parse().unwrap()))
                .collect(),
        )
    }

    /// Asks Perfetto's own trace processor. Each query gives its rows.
    pub fn query<const N: usize>(&self, trace: &str, queries: [&str; N]) -> [Vec<Value>; N] {
        let mut tool = Command::new(repository().join("tests/harness/tools/perfetto-query"));
        let answers = Job::run(tool.arg(self.directory.join(trace)).args(queries)).succeeded();
        let mut answers = answers.stdout.lines();
        queries.map(|_| serde_json::from_str(answers.next().unwrap()).unwrap())
    }
}

/// Stacks and their values. Each stack starts and ends with `;`.
pub struct Folded(Vec<(String, u64)>);

/// In a chain, `;` joins a caller to its direct callee, and `...` allows frames between two.
fn holds(mut stack: &str, chain: &str) -> bool {
    chain.split("...").all(|part| {
        let found = stack.find(&format!(";{part};"));
        found
            .inspect(|at| stack = &stack[at + part.len() + 1..])
            .is_some()
    })
}

impl Folded {
    pub fn total(&self) -> u64 {
        self.0.iter().map(|(_, value)| value).sum()
    }

    pub fn of(&self, chain: &str) -> u64 {
        self.only(|stack| holds(stack, chain)).total()
    }

    pub fn only(&self, keep: impl Fn(&str) -> bool) -> Self {
        Self(
            self.0
                .iter()
                .filter(|(stack, _)| keep(stack))
                .cloned()
                .collect(),
        )
    }

    pub fn with(&self, chain: &str) -> Self {
        self.only(|stack| holds(stack, chain))
    }

    /// With each Python frame cut down to its function's name.
    pub fn without_lines(&self) -> Self {
        let plain = |stack: &str| {
            let frames = stack
                .split(';')
                .map(|frame| frame.split(" (").next().unwrap());
            frames.collect::<Vec<_>>().join(";")
        };
        Self(
            self.0
                .iter()
                .map(|(stack, value)| (plain(stack), *value))
                .collect(),
        )
    }

    /// At least 95% of at least 50 must hold the chain, and reach their root.
    #[track_caller]
    pub fn assert_chain(&self, chain: &str) {
        let is_right = |stack: &str| holds(stack, chain) && !holds(stack, "[truncated]");
        let (right, total) = (self.only(is_right).total(), self.total());
        let others = self.only(|stack| !is_right(stack));
        assert!(
            total >= 50 && right * 100 >= total * 95,
            "{right} of {total} hold {chain}; others:\n{others}"
        );
    }
}

/// The heaviest stacks.
impl std::fmt::Display for Folded {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let mut stacks: Vec<_> = self.0.iter().collect();
        stacks.sort_by_key(|(_, value)| std::cmp::Reverse(value));
        stacks
            .iter()
            .take(6)
            .try_for_each(|(stack, value)| writeln!(out, "{value} {stack:.3000}"))
    }
}
