//! One thing that is wrong with a job's memory.

use std::path::PathBuf;

use crate::capture::Capture;
use crate::site::Line;

/// The kinds, as JSON has them.
pub const OUT_OF_MEMORY: &str = "out_of_memory";
pub const MEMORY_GROWTH: &str = "memory_growth";
pub const COPY_ON_WRITE: &str = "copy_on_write";

#[derive(Clone, Default)]
pub struct MemoryFinding {
    pub kind: &'static str,
    pub cause: &'static str,
    pub line: Option<Line>,
    pub capture: PathBuf,
    /// The processes that it is about, by their ids in the capture. The first has the pid and the rank.
    pub processes: Vec<u32>,
    pub pid: u32,
    pub rank: Option<u32>,
    pub headline: String,
    /// Sentences.
    pub evidence: Vec<String>,
    pub advice: &'static str,
    pub is_tentative: bool,
    /// What was wanted or, for growth, what was added during the recording.
    pub bytes: u64,
    pub bytes_per_step: Option<u64>,
    pub bytes_per_second: Option<u64>,
    pub limit_bytes: Option<u64>,
}

impl MemoryFinding {
    pub(super) fn about(kind: &'static str, capture: &Capture, processes: Vec<u32>) -> Self {
        let first = processes.first().and_then(|id| capture.processes.get(id));
        Self {
            kind,
            capture: capture.path.clone(),
            pid: first.map_or(0, |process| process.pid),
            rank: first.and_then(|process| process.rank),
            processes,
            ..Self::default()
        }
    }

    /// Its kind, for people.
    pub fn label(&self) -> &'static str {
        match self.kind {
            OUT_OF_MEMORY => "Out of memory",
            MEMORY_GROWTH => "Memory grows",
            _ => "Copy on write",
        }
    }

    pub fn headline(&self) -> String {
        crate::findings::headline(self.is_tentative, &self.headline)
    }

    pub fn evidence(&self) -> String {
        self.evidence.join(" ")
    }

    pub fn text(&self) -> String {
        let sentences = [
            self.headline(),
            self.evidence(),
            format!("Try: {}.", self.advice),
        ];
        Vec::from_iter(sentences.into_iter().filter(|one| !one.is_empty())).join(" ")
    }
}

/// Such as ` at train (train.py:41)`.
pub(super) fn at(line: Option<&Line>) -> String {
    line.map_or(String::new(), |line| format!(" at {}", line.label))
}

/// Of findings of one kind at one line, as every rank of a job has, the largest stands for all.
pub(super) fn one_for_each_line(mut all: Vec<MemoryFinding>) -> Vec<MemoryFinding> {
    const MOST: usize = 3;
    all.sort_by_key(|one| (one.is_tentative, std::cmp::Reverse(one.bytes)));
    let mut kept = Vec::<(MemoryFinding, u64)>::new();
    for finding in all {
        // One rank's search for the line serves for the others.
        let is_same = |(one, _): &&mut (MemoryFinding, u64)| {
            one.line == finding.line && one.cause == finding.cause
                || finding.is_tentative && finding.rank.is_some() && one.rank != finding.rank
        };
        match kept.iter_mut().find(is_same) {
            Some((_, others)) => *others += 1,
            None => kept.push((finding, 0)),
        }
    }
    let noted = kept.into_iter().take(MOST).map(|(mut finding, others)| {
        finding.evidence.extend(
            (others > 0)
                .then(|| format!("It is the same in {others} more of the job's processes.")),
        );
        finding
    });
    noted.collect()
}
