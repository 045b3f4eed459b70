//! The rows that come from the analyses.

use super::Row;
use crate::analysis::anatomy::{self, Anatomy};
use crate::analysis::study::Study;
use crate::analysis::{Diagnosis, nothing, oversubscription};
use crate::report::table::Value;
use crate::report::units;

/// The findings, and what must be read with them.
pub fn verdict(study: &Study<'_>, Diagnosis { findings, doubts }: Diagnosis) -> Vec<Row> {
    let mut rows = Vec::from_iter(
        (1..)
            .zip(&findings)
            .map(|(at, one)| Row::of_finding(at, one)),
    );
    if let Some((cause, text)) = nothing::explain(study) {
        return vec![Row::new("nothing_recorded", text).with("cause", Value::text(cause))];
    }
    if !doubts.is_empty() {
        let text = format!("Too little evidence: {}.", doubts.join("; and "));
        rows.push(Row::new("too_little_evidence", text));
    } else if findings.is_empty() {
        let text = match anatomy::of_gpu(study) {
            Some(_) => "Nothing in the job stands out as holding the GPU up.",
            None => "Nothing in the job stands out.",
        };
        rows.push(Row::new("no_findings", text.into()));
    }
    rows.extend(oversubscription::busy_machine(study).map(|busy| {
        (Row::new("busy_machine", busy.text).costing(busy.step_ns, busy.steps, false))
            .with("percent", Value::share(busy.share))
    }));
    rows
}

pub fn anatomy(study: &Study<'_>) -> Vec<Row> {
    let start_up = study.leads.iter().filter_map(|lead| lead.start_up);
    let start_up = start_up
        .map(|step| step.end_ns.saturating_sub(step.start_ns))
        .max();
    let mut rows = Vec::from_iter(start_up.map(|ns| {
        let text = format!(
            "step 0 holds the start of the process ({}), and is left out below",
            units::duration(ns)
        );
        Row::new("start_up", text).timed(ns, "exact")
    }));
    rows.extend(parts("anatomy", anatomy::of_loop(study)));
    rows.extend(parts("step_line", anatomy::by_line(study)));
    rows.extend(parts("gpu_anatomy", anatomy::of_gpu(study)));
    rows
}

fn parts(kind: &str, anatomy: Option<Anatomy<'_>>) -> Vec<Row> {
    let Some(anatomy) = anatomy.filter(|anatomy| anatomy.step_ns > 0.0) else {
        return Vec::new();
    };
    let whole = if anatomy.steps.is_some() {
        "a step"
    } else {
        "the recording"
    };
    let row = |&(name, ns): &(&str, f64)| {
        let share = units::percent(ns as u64, anatomy.step_ns as u64);
        let text = format!("{name}: {}, {share} of {whole}", units::duration(ns as u64));
        (Row::new(kind, text).costing(ns, anatomy.steps, anatomy.is_sampled))
            .entry(name, Value::share(ns / anatomy.step_ns))
    };
    anatomy.parts.iter().map(row).collect()
}
