//! One reason why steps are slow.

use std::collections::BTreeMap;
use std::path::PathBuf;

use super::cause::Cause;
use super::site::Line;
use super::study::Study;
use crate::names;
use crate::report::units;

#[derive(Clone)]
pub struct Finding {
    pub kind: &'static str,
    pub cause: Cause,
    /// The place to look at, with its line and without.
    pub name: String,
    pub function: String,
    pub line: Option<Line>,
    /// Its cost in each step or, with no steps, in the whole recording.
    pub step_ns: f64,
    pub share: f64,
    pub steps: Option<f64>,
    pub headline: String,
    /// Sentences.
    pub evidence: Vec<String>,
    pub advice: &'static str,
    /// None if the cost was measured.
    pub samples: Option<u64>,
    pub is_tentative: bool,
    /// Times at which it shows in this capture.
    pub capture: PathBuf,
    pub examples: Vec<u64>,
}

/// A finding's place on the timeline.
#[derive(Clone)]
pub struct Mark {
    pub capture: PathBuf,
    pub time_ns: u64,
    pub title: String,
    pub text: String,
}

impl Finding {
    /// Adds the cost of another that has the same cure.
    pub fn absorb(&mut self, other: &Self) {
        self.step_ns += other.step_ns;
        self.share += other.share;
        self.samples = self.samples.map(|own| own + other.samples.unwrap_or(0));
    }

    pub fn headline(&self) -> String {
        let doubt = if self.is_tentative { "Tentative: " } else { "" };
        format!("{doubt}{}", self.headline)
    }

    pub fn evidence(&self) -> String {
        let basis = match self.samples {
            Some(samples) => format!("From {}.", units::counted(samples, "sample")),
            None => "Measured.".to_owned(),
        };
        Vec::from_iter(self.evidence.iter().cloned().chain([basis])).join(" ")
    }

    pub fn text(&self) -> String {
        let whole = if self.steps.is_some() {
            "a step"
        } else {
            "in all"
        };
        format!(
            "{} {whole} ({:.0}%): {} {} Try: {}.",
            units::duration(self.step_ns as u64),
            100.0 * self.share,
            self.headline(),
            self.evidence(),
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

/// What several leads have in common is one finding, told by the lead that has it worst.
pub fn merge(study: &Study<'_>, by_lead: Vec<Vec<Finding>>) -> Vec<Finding> {
    let mut alike = BTreeMap::<_, Vec<(usize, Finding)>>::new();
    for (lead, findings) in by_lead.into_iter().enumerate() {
        for finding in findings {
            let key = (finding.kind, finding.cause, finding.function.clone());
            alike.entry(key).or_default().push((lead, finding));
        }
    }
    let merged = alike.into_values().filter_map(|all| {
        let mut leads = Vec::from_iter(all.iter().map(|(lead, _)| *lead));
        leads.dedup();
        let (lead, mut worst) = all
            .into_iter()
            .max_by(|a, b| a.1.step_ns.total_cmp(&b.1.step_ns))?;
        let ranks = leads
            .iter()
            .map(|&lead| study.leads[lead].rank().map(u64::from));
        let title = study.leads[lead].title();
        worst
            .evidence
            .extend(match (leads.len(), Option::<Vec<_>>::from_iter(ranks)) {
                _ if study.leads.len() == 1 => None,
                (1, _) => Some(format!("Only in {title}.")),
                (_, Some(ranks)) => Some(format!(
                    "In ranks {}; worst in {title}.",
                    names::number_ranges(ranks)
                )),
                (count, None) => Some(format!("In {count} processes; worst in {title}.")),
            });
        Some(worst)
    });
    merged.collect()
}
