//! Starts jobs, waits until they are where they will stay, and reads their dumps.

use std::collections::HashMap;
use std::ffi::OsStr;
use std::fs;
use std::process::Command;

use profd_tests::{Job, eventually, profctl, workload};
use serde_json::Value;

const FINDINGS: [&str; 3] = ["hang", "deadlock", "stopped"];

/// A job of `hangs.py`, with nothing left to do before it is stuck.
pub fn python_job(python: impl AsRef<OsStr>, name: &str) -> Job {
    settled(Command::new(python).arg(workload("hangs.py")).arg(name))
}

pub fn settled(command: &mut Command) -> Job {
    let mut job = Job::start(command);
    job.expect("ready");
    settle(job.pid());
    job
}

/// Waits until each thread under `pid` either is off its CPU, or has had time to reach its loop.
pub fn settle(pid: u32) {
    const TICKS: u64 = 5;
    let mut first_ticks = HashMap::new();
    eventually(|| {
        let mut is_settled = true;
        for (tid, state, ticks) in family(pid).into_iter().flat_map(threads) {
            is_settled &= ticks >= *first_ticks.entry(tid).or_insert(ticks) + TICKS || state != 'R';
        }
        is_settled
    });
}

/// The fields of a `stat` file, from the state on.
fn stat(folder: &std::path::Path) -> Option<Vec<String>> {
    let text = fs::read_to_string(folder.join("stat")).ok()?;
    Some(
        text.rsplit_once(") ")?
            .1
            .split(' ')
            .map(String::from)
            .collect(),
    )
}

fn numbered(folder: String) -> impl Iterator<Item = (u32, Vec<String>)> {
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    entries.filter_map(|entry| {
        Some((
            entry.file_name().to_str()?.parse().ok()?,
            stat(&entry.path())?,
        ))
    })
}

/// Each thread's id, state and CPU time.
pub fn threads(pid: u32) -> impl Iterator<Item = (u32, char, u64)> {
    numbered(format!("/proc/{pid}/task")).map(|(tid, fields)| {
        let ticks = fields[11..13]
            .iter()
            .map(|field| field.parse::<u64>().unwrap());
        (tid, fields[0].chars().next().unwrap(), ticks.sum())
    })
}

/// The process and its descendants, parents first.
pub fn family(pid: u32) -> Vec<u32> {
    let (all, mut family, mut next) = (Vec::from_iter(numbered("/proc".into())), vec![pid], 0);
    while let Some(parent) = family.get(next).map(u32::to_string) {
        family.extend(
            all.iter()
                .filter(|(_, fields)| fields[1] == parent)
                .map(|one| one.0),
        );
        next += 1;
    }
    family
}

/// The number of the line that has the comment `mark`.
pub fn line(file: &str, mark: &str) -> u64 {
    let text = fs::read_to_string(workload(file)).unwrap();
    let is_marked = |line: &str| {
        ["# ", "// "]
            .iter()
            .any(|start| format!("{line} ").contains(&format!(" {start}{mark} ")))
    };
    text.lines().position(is_marked).expect(mark) as u64 + 1
}

/// Runs the checks side by side, as each mostly waits.
pub fn each<T: Send>(cases: impl IntoIterator<Item = T>, check: impl Fn(T) + Sync) {
    std::thread::scope(|scope| {
        cases
            .into_iter()
            .for_each(|case| _ = scope.spawn(|| check(case)))
    });
}

/// The rows of a dump or of a summary.
pub struct Rows(pub Vec<Value>);

impl Rows {
    pub fn dump(options: &str) -> Self {
        Self::of(&mut profctl(&format!(
            "dump --embedded --format json {options}"
        )))
    }

    pub fn of(command: &mut Command) -> Self {
        let mut dump: Value = serde_json::from_str(&Job::run(command).succeeded().stdout).unwrap();
        assert_eq!(dump["view"], "dump");
        Self(serde_json::from_value(dump["rows"].take()).unwrap())
    }

    pub fn of_pid(pid: u32) -> Self {
        Self::dump(&format!("--pid {pid}"))
    }

    pub fn findings(&self) -> impl Iterator<Item = &Value> {
        self.0
            .iter()
            .filter(|row| FINDINGS.iter().any(|kind| row["kind"] == *kind))
    }

    pub fn threads(&self) -> impl Iterator<Item = &Value> {
        self.0.iter().filter(|row| row["kind"] == "thread")
    }

    pub fn thread(&self, tid: u32) -> &Value {
        self.threads().find(|row| row["tid"] == tid).unwrap()
    }

    /// The first row must be the only finding, and be as described. `what` is a kind and a cause.
    #[track_caller]
    pub fn assert_finding(&self, what: &str, (file, mark): (&str, &str), words: &[&str]) -> &Value {
        let first = self.assert_first(what, words);
        assert_eq!(self.findings().count(), 1, "{self}");
        assert!(
            first["file"]
                .as_str()
                .is_some_and(|path| path.ends_with(file)),
            "{mark}: {self}"
        );
        assert_eq!(first["line"], line(file, mark), "{mark}: {self}");
        first
    }

    #[track_caller]
    pub fn assert_first(&self, what: &str, words: &[&str]) -> &Value {
        let first = &self.0[0];
        let field = |name| first[name].as_str().unwrap_or_default();
        assert_eq!(
            format!("{} {}", field("kind"), field("cause")),
            what,
            "{self}"
        );
        assert!(
            words.iter().all(|words| field("text").contains(words)),
            "{words:?}: {self}"
        );
        first
    }

    #[track_caller]
    pub fn assert_not_stuck(&self, name: &str, words: &str) {
        assert_eq!(self.findings().count(), 0, "{name}: {self}");
        assert!(
            self.0[0]["text"].as_str().unwrap().contains(words),
            "{name}: {self}"
        );
    }
}

impl std::fmt::Display for Rows {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.0.iter().try_for_each(|row| {
            let fields = [
                "kind",
                "cause",
                "rank",
                "tid",
                "state",
                "line",
                "total_ns",
                "timeout_ns",
                "text",
            ];
            writeln!(
                out,
                "{}",
                fields.map(|field| row[field].to_string()).join(" ")
            )
        })
    }
}

/// Whether some frame of a thread's row starts with `name`.
pub fn has_frame(thread: &Value, name: &str) -> bool {
    let mut frames = thread["stack"].as_array().unwrap().iter();
    frames.any(|frame| frame.as_str().unwrap().starts_with(name))
}
