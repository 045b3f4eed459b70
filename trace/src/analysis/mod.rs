//! Why a step is slow. `study` reads the captures once, and each analysis is one file.

pub mod anatomy;
mod backward;
mod budget;
pub mod cause;
pub mod diff;
mod evidence;
mod finding;
mod hot_code;
pub mod idle;
pub mod nothing;
mod odd_step;
pub mod oversubscription;
pub mod ranks;
mod site;
pub mod study;
mod waits;

use self::budget::Budget;
pub use self::finding::{Finding, Mark};
use self::study::Study;

const MAX_FINDINGS: usize = 5;

pub struct Diagnosis {
    /// Largest first.
    pub findings: Vec<Finding>,
    /// Why the findings are only tentative.
    pub doubts: Vec<String>,
}

impl Diagnosis {
    pub fn of(study: &Study<'_>) -> Self {
        let budgets = Budget::all(study);
        let by_lead = budgets.iter().map(|budget| {
            let mut findings = Vec::from_iter(backward::find(budget));
            findings.extend(hot_code::find(budget));
            findings.extend(waits::find(budget));
            findings.extend(oversubscription::find(budget));
            idle::add(budget, &mut findings);
            odd_step::add(budget, &mut findings);
            findings
        });
        let mut findings = finding::merge(study, by_lead.collect());
        findings.extend(ranks::find(study, &budgets));
        findings.sort_by(|a, b| b.step_ns.total_cmp(&a.step_ns));
        findings.truncate(MAX_FINDINGS);
        let doubts = evidence::doubts(&budgets);
        for finding in &mut findings {
            finding.is_tentative |= !doubts.is_empty();
        }
        Self { findings, doubts }
    }
}
