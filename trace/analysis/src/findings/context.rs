//! Adds to a finding what its line alone does not say: the layer, and why something was compiled.

use std::collections::BTreeMap;

use profd_capture::names::base_name;
use profd_frameworks::cause::Cause;

use super::blocking_time::BlockingTime;
use super::claim;
use super::finding::Finding;
use crate::totals::compiles::{by_function, overlaps};
use crate::units;

/// A layer is named if it has this share of a finding's time.
const MOST: f64 = 0.8;

pub fn add(blocking: &BlockingTime<'_>, finding: &mut Finding) {
    let sentences = [layer(blocking, finding), compilation(blocking, finding)];
    finding.evidence.extend(sentences.into_iter().flatten());
}

/// The innermost one that has most of the time.
fn layer(blocking: &BlockingTime<'_>, finding: &Finding) -> Option<String> {
    let mut sums = BTreeMap::<&str, f64>::new();
    for claim in &finding.claims {
        let Some(path) = &blocking.sites[claim.entry.site].layer else {
            continue;
        };
        for end in path
            .match_indices('.')
            .map(|(end, _)| end)
            .chain([path.len()])
        {
            *sums.entry(&path[..end]).or_default() += claim.ns;
        }
    }
    let least_ns = MOST * claim::sum(&finding.claims);
    let (path, _) = sums.into_iter().rfind(|&(_, ns)| ns >= least_ns)?;
    // A path of only numbers names nothing.
    (path.contains(char::is_alphabetic))
        .then(|| format!("It is in the layer {}.", units::shorten(path, 80)))
}

fn compilation(blocking: &BlockingTime<'_>, finding: &Finding) -> Option<String> {
    let (stepper, capture) = (blocking.stepper, blocking.stepper.capture);
    let span = (
        stepper.periods.first()?.start_ns,
        stepper.periods.last()?.end_ns,
    );
    let own = capture.compiles.iter().filter(|one| {
        finding.cause == Cause::Compile
            && stepper.processes.contains(&one.process)
            && overlaps(capture, one, span)
    });
    let rows = by_function(own.map(|one| (capture, one)), false);
    let row = rows.iter().find(|row| !row.latest.function.is_empty())?;
    let (compile, times) = (row.latest, units::counted(row.count, "time"));
    let reason = match compile.reason.is_empty() {
        true => String::new(),
        false => format!(", the last because this guard failed: {}", compile.reason),
    };
    let ending = if row.gave_up {
        " It then gave up, and runs it eagerly for new inputs."
    } else {
        ""
    };
    Some(format!(
        "Dynamo compiled {} ({}:{}) {times} in {}{reason}.{ending}",
        compile.function,
        base_name(&compile.file),
        compile.line,
        units::duration(row.total_ns),
    ))
}
