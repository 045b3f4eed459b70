//! One reason why a job makes no progress.

use std::path::PathBuf;

use super::snapshot::{Snapshot, ThreadId};
use super::wording;
use crate::site::Line;
use crate::units::SECOND;

/// The kinds of finding, as JSON has them.
pub const HANG: &str = "hang";
pub const DEADLOCK: &str = "deadlock";
pub const STOPPED: &str = "stopped";
/// The kinds of row that stand in for a finding.
pub const NOT_STUCK: &str = "no_findings";
pub const UNDECIDED: &str = "undecided";

/// A wait that could yet end is no longer in doubt after this long.
pub const SURE_NS: u64 = 60 * SECOND;

#[derive(Clone)]
pub struct Hang {
    pub kind: &'static str,
    pub cause: &'static str,
    /// The culprit's place, line and rank, and the capture that has it.
    pub name: String,
    pub line: Option<Line>,
    pub rank: Option<u32>,
    pub capture: PathBuf,
    /// The ranks of all culprits.
    pub ranks: Vec<u32>,
    /// The threads that it explains, the culprit first.
    pub threads: Vec<ThreadId>,
    pub advice: &'static str,
    /// The least time for which it has lasted.
    pub stuck_ns: u64,
    /// What was seen fits a job that is only very slow, too.
    pub is_tentative: bool,
    /// A rank or a process that the user named cannot go on because of it.
    pub holds_job: bool,
    headline: String,
    evidence: Vec<String>,
}

impl Hang {
    pub(super) fn new(
        snapshot: &Snapshot<'_>,
        (kind, cause): (&'static str, &'static str),
        culprit: ThreadId,
        headline: String,
    ) -> Self {
        let (thread, process) = (&snapshot.threads[culprit], snapshot.process_of(culprit));
        Self {
            kind,
            cause,
            name: thread.reading.place.clone(),
            line: thread.reading.site.line.clone(),
            rank: process.record.rank,
            capture: process.capture.path.clone(),
            ranks: Vec::from_iter(process.record.rank),
            threads: vec![culprit],
            advice: "",
            stuck_ns: thread.waited_ns(),
            is_tentative: false,
            holds_job: false,
            headline: wording::capitalized(&headline),
            evidence: Vec::new(),
        }
    }

    pub(super) fn advise(self, advice: &'static str) -> Self {
        Self { advice, ..self }
    }

    pub(super) fn tentative_if(self, is_tentative: bool) -> Self {
        Self {
            is_tentative,
            ..self
        }
    }

    /// Adds a sentence to the evidence.
    pub(super) fn say(&mut self, sentence: impl AsRef<str>) {
        self.evidence.push(wording::capitalized(sentence.as_ref()));
    }

    pub(super) fn saying(mut self, sentence: impl AsRef<str>) -> Self {
        self.say(sentence);
        self
    }

    pub fn is_finding(&self) -> bool {
        !matches!(self.kind, NOT_STUCK | UNDECIDED)
    }

    /// Its kind, for people.
    pub fn label(&self) -> &'static str {
        match self.kind {
            HANG => "Hang",
            DEADLOCK => "Deadlock",
            STOPPED => "Stopped",
            NOT_STUCK => "Not stuck",
            _ => "Cannot tell",
        }
    }

    pub fn headline(&self) -> String {
        crate::findings::headline(self.is_tentative, &self.headline)
    }

    pub fn sentences(&self) -> &[String] {
        &self.evidence
    }

    pub fn evidence(&self) -> String {
        self.evidence.join(" ")
    }

    pub fn text(&self) -> String {
        let advice = (!self.advice.is_empty()).then(|| format!("Try: {}.", self.advice));
        let sentences = [self.headline()]
            .into_iter()
            .chain(self.evidence.clone())
            .chain(advice);
        Vec::from_iter(sentences).join(" ")
    }
}
