//! One reason why steps are slow.

use std::path::PathBuf;
use std::sync::Arc;

use profd_frameworks::cause::Cause;

use super::blocking_time::{BlockingTime, MIN_SAMPLES};
use super::claim::Claim;
use crate::aggregates::Group;
use crate::recording::Mark;
use crate::replay::{Gain, Scenario};
use crate::site::{Line, Site};
use crate::units;

/// Of two findings that claim the same time, the earlier kind gets it. What explains more, or
/// points closer to the cause, goes before its symptoms.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Precedence {
    Straggler,
    OddStep,
    /// A line, a chore or a stall.
    Specific,
    /// A forward or backward pass that is out of proportion.
    WholePass,
    /// Operators, kernels and communication.
    Work,
    /// A specific finding that is mostly a wait for another thread.
    Wait,
    /// What no other finding explains.
    Remainder,
}

/// A part of the mean step or, with no steps, of the whole recording.
#[derive(Clone, Copy)]
pub struct Cost {
    pub step_ns: f64,
    /// How many steps the mean is of.
    pub steps: Option<f64>,
    pub share: f64,
    pub is_sampled: bool,
}

impl Cost {
    pub fn total_ns(&self) -> f64 {
        self.step_ns * self.steps.unwrap_or(1.0)
    }
}

#[derive(Clone)]
pub struct Finding {
    /// Its name in JSON and CSV.
    pub kind: &'static str,
    pub cause: Cause,
    pub precedence: Precedence,
    /// It holds for the whole job, whichever rank it was measured on.
    pub is_about_all_ranks: bool,
    /// The place to look at, with its line and without.
    pub name: String,
    pub function: String,
    pub line: Option<Line>,
    /// The pieces of time that it is about.
    pub claims: Vec<Claim>,
    /// Its cost in each step or, with no steps, in the whole recording. Until its claims are
    /// settled, that is what it would cost if they were all granted.
    pub step_ns: f64,
    pub share: f64,
    pub steps: Option<f64>,
    /// What those are: steps, requests, or only the slow ones among them.
    pub unit: &'static str,
    /// What its fix would gain, once its claims are settled.
    pub gain: Gain,
    /// The GPU's time for a step, which is the step's real length if the loop runs ahead.
    pub gpu_step_ns: f64,
    /// The change that its fix makes, if that is not to take out the time that it claims.
    pub(crate) scenario: Option<Arc<Scenario>>,
    /// The one rank that it is about.
    pub rank: Option<u32>,
    /// The process group that it is about, and that group's ranks.
    pub group: Option<String>,
    pub ranks: Vec<u64>,
    pub headline: String,
    /// Sentences.
    pub evidence: Vec<String>,
    /// A sentence on another finding, which was dropped because this one was granted its time.
    pub includes: Option<String>,
    pub advice: &'static str,
    /// None if the cost was measured.
    pub samples: Option<u64>,
    pub is_tentative: bool,
    /// The capture that it was found in, and times there at which it shows.
    pub capture: PathBuf,
    pub examples: Vec<u64>,
}

/// How any kind of finding begins.
pub(crate) fn headline(is_tentative: bool, text: &str) -> String {
    let doubt = if is_tentative { "Tentative: " } else { "" };
    format!("{doubt}{text}")
}

impl Finding {
    /// A finding that claims all of `group`, points at `site`, and has the cause's kind and advice.
    pub fn new(
        blocking: &BlockingTime<'_>,
        cause: Cause,
        group: &Group<'_>,
        site: &Site,
        headline: String,
    ) -> Self {
        let samples = group.samples();
        let examples = group.entries.iter().map(|entry| entry.example);
        let example = examples.max_by_key(|&(start_ns, ns)| (ns, start_ns));
        let caller = site.caller.as_ref();
        Self {
            kind: cause.wording().name,
            cause,
            precedence: match cause {
                Cause::Operator
                | Cause::SmallOperators
                | Cause::SmallKernels
                | Cause::Communication => Precedence::Work,
                _ => Precedence::Specific,
            },
            is_about_all_ranks: false,
            name: site.name().to_owned(),
            function: site.function().to_owned(),
            line: site.line.clone(),
            claims: Claim::all(group),
            step_ns: group.ns / blocking.steps,
            share: group.ns / blocking.total_ns,
            steps: blocking.count(),
            unit: blocking.unit(),
            gain: Gain::default(),
            gpu_step_ns: 0.0,
            scenario: None,
            rank: None,
            group: None,
            ranks: Vec::new(),
            headline,
            evidence: Vec::from_iter(caller.map(|line| format!("Called from {}.", line.label))),
            includes: None,
            advice: cause.wording().advice,
            samples,
            is_tentative: samples.is_some_and(|samples| samples < 2 * MIN_SAMPLES),
            capture: blocking.stepper.capture.path.clone(),
            examples: Vec::from_iter(example.map(|(start_ns, _)| start_ns)),
        }
    }

    pub fn cost(&self) -> Cost {
        Cost {
            step_ns: self.step_ns,
            steps: self.steps,
            share: self.share,
            is_sampled: self.samples.is_some(),
        }
    }

    /// Whether its fix is to change what a line does, rather than what happens to strike there.
    pub fn is_about_a_line(&self) -> bool {
        use Cause::*;
        self.kind == self.cause.wording().name
            && matches!(
                self.cause,
                Python
                    | Native
                    | Operator
                    | SmallOperators
                    | Checkpoint
                    | Logging
                    | FileIo
                    | Sleep
                    | Lock
                    | Queue
                    | Pipe
                    | ChildProcess
            )
    }

    /// Such as `Gain: 12 ms (10 ms to 13 ms), so a step goes from 30 ms to 18 ms.`
    pub fn gain_sentence(&self) -> String {
        let whole_ns = (self.step_ns / self.share.max(f64::MIN_POSITIVE)).max(self.gpu_step_ns);
        let Gain {
            ns,
            low_ns,
            high_ns,
        } = self.gain;
        let [gain, low, high, before, after] = [ns, low_ns, high_ns, whole_ns, whole_ns - ns]
            .map(|ns| units::duration(ns.round() as u64));
        if high_ns < whole_ns / 1000.0 {
            return "Gain: none by itself.".into();
        }
        let whole = (self.steps).map_or("the time".into(), |_| format!("a {}", self.unit));
        format!("Gain: {gain} ({low} to {high}), so {whole} goes from {before} to {after}.")
    }

    /// Adds a sentence to the evidence.
    pub fn remark(&mut self, sentence: impl Into<String>) {
        self.evidence.push(sentence.into());
    }

    /// Adds the cost of another finding that has the same remedy.
    pub fn absorb(&mut self, other: &Self) {
        self.claims.extend(&other.claims);
        self.step_ns += other.step_ns;
        self.share += other.share;
        self.samples = self.samples.map(|own| own + other.samples.unwrap_or(0));
    }

    /// Mentions a finding that lost its time to this one, if it is the first to say something new.
    pub fn include(&mut self, other: &Self, cost: String) {
        if other.function != self.function || other.precedence == Precedence::OddStep {
            (self.includes).get_or_insert_with(|| format!("Of this, {cost}: {}", other.headline));
        }
    }

    pub fn headline(&self) -> String {
        headline(self.is_tentative, &self.headline)
    }

    pub fn evidence(&self) -> String {
        let basis = match self.samples {
            Some(samples) => format!("From {}.", units::counted(samples, "sample")),
            None => "Measured.".to_owned(),
        };
        let sentences = self.evidence.iter().chain(&self.includes).cloned();
        Vec::from_iter(sentences.chain([basis])).join(" ")
    }

    pub fn text(&self) -> String {
        let whole = (self.steps).map_or("in all".into(), |_| format!("a {}", self.unit));
        format!(
            "{} {whole} ({:.0}%): {} {} {} Try: {}.",
            units::duration(self.step_ns as u64),
            100.0 * self.share,
            self.headline(),
            self.evidence(),
            self.gain_sentence(),
            self.advice,
        )
    }

    pub fn marks(&self, number: usize) -> Vec<Mark> {
        let mark = |&time_ns: &u64| Mark {
            capture: self.capture.clone(),
            time_ns,
            title: format!("{number}. {}", self.headline()),
            text: self.text(),
        };
        self.examples.iter().map(mark).collect()
    }
}
