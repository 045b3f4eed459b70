//! Evaluation between training steps, where it takes much of the job's time.

use profd_frameworks::cause::{Cause, Phase};

use crate::aggregates::{Entry, Group};
use crate::findings::blocking_time::BlockingTime;
use crate::findings::hotspot::sentence;
use crate::findings::{Analysis, Finding};
use crate::site::Site;
use crate::units::whole_percent;

/// Evaluation is wanted. Up to this share of the job's time, it only gets a row of the summary.
const ORDINARY: f64 = 1.0 / 3.0;

pub struct Evaluation;

impl Analysis for Evaluation {
    fn examine_process(&self, blocking: &BlockingTime<'_>, findings: &mut Vec<Finding>) {
        findings.extend(find(blocking));
    }
}

fn find(blocking: &BlockingTime<'_>) -> Option<Finding> {
    let sites = blocking.sites;
    let mut work = blocking.gpu_work(|_| true);
    work.retain(|entry| sites[entry.site].phase == Phase::Evaluation);
    let own = blocking.own(|entry, _| entry.cause == Cause::Evaluation);
    let group = Group::of(work.iter().chain(own.entries.iter().copied()));
    if !blocking.exceeds(&group, ORDINARY) {
        return None;
    }
    let line_of = |entry: &Entry| {
        let site = &sites[entry.site];
        site.entry.as_ref().or(site.line.as_ref())
    };
    let site = Site {
        line: group
            .split(line_of)
            .into_iter()
            .find_map(|(line, _)| line.cloned()),
        ..Site::default()
    };
    let place = site
        .line
        .as_ref()
        .map(|line| format!(", at {},", line.label));
    let headline = format!(
        "Evaluation{} takes much of the job's time.",
        place.unwrap_or_default()
    );
    let mut finding = Finding::new(blocking, Cause::Evaluation, &group, &site, headline);

    // Running the model is what it is for, but metrics and stalls may be most of it.
    let is_model = |site: &Site| site.is_in_model || site.cause == Cause::Operator;
    let aside = own.only(|entry| entry.samples.is_some() && !is_model(&sites[entry.site]));
    let function = aside.largest(|entry| sites[entry.site].function());
    if function.ns > group.ns / 3.0 {
        let site = blocking.main_site(&function, |entry| entry.site);
        let (share, what) = (
            whole_percent(function.ns, group.ns),
            sentence(site, site.cause),
        );
        finding.remark(format!("For {share} of it, {what}."));
    }
    let buckets = own.split(|entry| entry.bucket);
    if let [(bucket, _)] = buckets[..]
        && blocking.stepper.has_steps
        && blocking.stepper.buckets[bucket].periods == 1
    {
        finding.is_tentative = true;
        finding.remark("It ran in only one step, so record more to see its usual share.");
    }
    Some(finding)
}
