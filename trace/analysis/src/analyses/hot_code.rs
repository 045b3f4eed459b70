//! Work on the loop's own thread that is not the model's arithmetic: loops in Python, library
//! calls, stray operators and chores.

use std::collections::BTreeSet;
use std::sync::Arc;

use profd_frameworks::cause::{Cause, Phase};
use profd_frameworks::known::pytorch::makes;
use profd_frameworks::operators::is_dense;

use crate::aggregates::{Entry, Group};
use crate::findings::blocking_time::{BlockingTime, MIN_GAIN};
use crate::findings::hotspot::{NEARLY_ALL, finding_at_hotspot, sentence};
use crate::findings::{Analysis, Finding, Precedence};
use crate::site::Site;

/// The model's own work cannot simply be taken out. Up to these shares of the job's own time, it is
/// ordinary: one function of a training library, and the operators of one function of the model.
const LIBRARY_CODE: f64 = 0.12;
const OWN_OPERATORS: f64 = 0.2;
/// With its part of the backward pass.
const LIBRARY_OPERATOR: f64 = 0.55;
const OPTIMIZER: f64 = 0.75;

pub struct HotCode;

impl Analysis for HotCode {
    fn examine_process(&self, blocking: &BlockingTime<'_>, findings: &mut Vec<Finding>) {
        findings.extend(find(blocking));
    }
}

fn find(blocking: &BlockingTime<'_>) -> Vec<Finding> {
    let mut findings = chores(blocking);
    findings.extend(code(blocking));
    for operator in operators(blocking) {
        // Even a tiny operator does some arithmetic.
        let is_same = |other: &&mut Finding| {
            (other.cause, &other.function) == (Cause::SmallOperators, &operator.function)
                && operator.step_ns < 2.0 * other.step_ns
        };
        match findings.iter_mut().find(is_same) {
            Some(same) => same.absorb(&operator),
            None => findings.push(operator),
        }
    }
    if blocking.device.is_none() {
        findings.extend(optimizer(blocking));
        findings.extend(extra_forward(blocking));
    }
    findings
}

fn chores(blocking: &BlockingTime<'_>) -> Vec<Finding> {
    let is_chore =
        |cause: Cause| cause.is_chore() && (cause != Cause::Import || blocking.stepper.has_steps);
    let causes = blocking
        .own(|entry, _| is_chore(entry.cause))
        .split(|entry| entry.cause);
    let large = causes
        .into_iter()
        .filter(|(_, group)| blocking.exceeds(group, blocking.least_occasional_share()));
    large
        .map(|(cause, group)| finding_at_hotspot(blocking, cause, &group))
        .collect()
}

/// Whether the user's line calls the operator itself. In the backward pass that is a hook or a
/// function of their own, but an imported trace may just lack the frames between.
fn is_by_hand(blocking: &BlockingTime<'_>, entry: &Entry) -> bool {
    let is_unsure = entry.phase == Phase::Backward && blocking.stepper.capture.is_imported;
    blocking.sites[entry.site].is_direct && !is_unsure
}

/// Whether the user's code does this beside the training: outside the model, and with no gradient.
fn is_beside_training(blocking: &BlockingTime<'_>, group: &Group<'_>) -> bool {
    let sites = blocking.sites;
    let loop_entries = blocking.stepper.entries.iter().map(|entry| entry.site);
    let launches = blocking.stepper.gpu.keys().map(|key| key.1);
    let all = loop_entries.chain(launches).map(|site| &sites[site]);
    let nodes = BTreeSet::from_iter(all.clone().filter_map(|site| site.node.as_deref()));
    // Where nodes have their lines, the model's use of the same operator is no sign of a gradient.
    let makers = BTreeSet::from_iter(all.filter(|site| site.is_forward_line).map(Site::function));
    let by_site = group
        .split(|entry| entry.site)
        .into_iter()
        .filter(|&(site, _)| {
            let site = &sites[site];
            let has_gradient = |operator: &Arc<str>| nodes.iter().any(|node| makes(operator, node));
            let may_make_nodes = makers.is_empty() || makers.contains(site.function());
            is_outside_model(site) && !(may_make_nodes && site.operators.iter().any(has_gradient))
        });
    !nodes.is_empty() && by_site.map(|(_, part)| part.ns).sum::<f64>() > NEARLY_ALL * group.ns
}

fn is_outside_model(site: &Site) -> bool {
    site.is_users
        && !site.is_in_model
        && site.inner.is_none()
        && matches!(site.phase, Phase::Forward | Phase::Other)
}

/// A loop over the elements of a tensor is part Python and part overhead of operators.
fn code(blocking: &BlockingTime<'_>) -> Vec<Finding> {
    let trains = (blocking.entries.iter()).any(|entry| entry.phase == Phase::Backward);
    let is_code = |entry: &Entry, site: &Site| match entry.cause {
        Cause::Python | Cause::Native => {
            site.line.is_some() || site.callee.is_some() && !blocking.stepper.capture.is_imported
        }
        Cause::SmallOperators => {
            is_by_hand(blocking, entry)
                || is_outside_model(site) && !blocking.stepper.capture.is_imported
        }
        // A matrix product of NumPy's, beside a framework's training.
        Cause::Operator => {
            trains
                && site.is_direct
                && site.operators.is_empty()
                && !blocking.stepper.capture.is_imported
        }
        _ => false,
    };
    let code = blocking.own(is_code);
    // A trainer's overhead is spread over many of its functions, and each is judged by itself.
    let functions = code.split(|entry| {
        let site = &blocking.sites[entry.site];
        (site.function(), site.inner_function())
    });
    let code = code.only(|entry| blocking.sites[entry.site].inner.is_none());
    let finding = |group: &Group<'_>| {
        let cause = group.main(|entry| entry.cause)?;
        let tensors = group.only(|entry| entry.cause == Cause::SmallOperators);
        let is_users = group.entries.iter().all(|entry| {
            let site = &blocking.sites[entry.site];
            site.is_users && site.inner.is_none()
        });
        let (cause, share) = match tensors.ns > group.ns / 3.0 {
            true if is_beside_training(blocking, group) => (Cause::SmallOperators, MIN_GAIN),
            true => (Cause::SmallOperators, OWN_OPERATORS),
            false if is_users => (cause, MIN_GAIN),
            false => (cause, LIBRARY_CODE),
        };
        blocking
            .exceeds(group, share)
            .then(|| finding_at_hotspot(blocking, cause, group))
    };
    let mut findings = Vec::from_iter(functions.iter().filter_map(|(_, group)| finding(group)));
    if findings.is_empty() && blocking.exceeds(&code, 3.0 * LIBRARY_CODE) {
        findings.extend(finding(&code));
    }
    findings
}

fn operators(blocking: &BlockingTime<'_>) -> Vec<Finding> {
    let is_forward = |entry: &Entry, site: &Site| {
        let is_stray = |operator: &str| blocking.device.is_some() || !is_dense(operator);
        entry.cause == Cause::Operator
            && entry.phase != Phase::Optimizer
            && (entry.phase != Phase::Backward || is_by_hand(blocking, entry))
            && site.operators.iter().all(|operator| is_stray(operator))
            && !site.operators.is_empty()
    };
    let lines = blocking.own(is_forward).split(|entry| {
        let site = &blocking.sites[entry.site];
        // What a function calls itself counts together, and each operator of a library apart.
        (
            (
                site.function(),
                site.inner_function().filter(|_| !site.is_in_model),
            ),
            site.callee.as_ref().filter(|_| !site.is_direct),
        )
    });
    let finding = |((_, inner), library): ((_, Option<_>), Option<&Arc<str>>), group: Group<'_>| {
        if blocking.exceeds(&group, MIN_GAIN) && is_beside_training(blocking, &group) {
            return Some(finding_at_hotspot(blocking, Cause::Operator, &group));
        }
        // What a trainer computes outside the model is no layer.
        let Some(operator) = library.filter(|_| inner.is_none()) else {
            // A hand-written layer has many operators of its own, and none of them stands out.
            let in_model = group.only(|entry| blocking.sites[entry.site].entry.is_some());
            let judged = match in_model.ns < group.ns / 2.0 {
                true => &group,
                false => &group.largest(|entry| &blocking.sites[entry.site].callee),
            };
            let is_large = blocking.exceeds(judged, OWN_OPERATORS);
            return is_large.then(|| finding_at_hotspot(blocking, Cause::Operator, &group));
        };
        let backward =
            blocking.own(|_, site| site.node.as_ref().is_some_and(|node| makes(operator, node)));
        let both = Group::of(group.entries.iter().chain(&backward.entries).copied());
        if !blocking.exceeds(&group, LIBRARY_CODE) || !blocking.exceeds(&both, LIBRARY_OPERATOR) {
            return None;
        }
        let mut finding = finding_at_hotspot(blocking, Cause::Operator, &group);
        if backward.ns > 0.0 {
            finding.absorb(&finding_at_hotspot(blocking, Cause::Operator, &backward));
            let cost = blocking.cost(backward.ns);
            finding.remark(format!("Of this, {cost} is in the backward pass."));
        }
        Some(finding)
    };
    let lines = lines.into_iter();
    lines
        .filter_map(|(key, group)| finding(key, group))
        .collect()
}

fn optimizer(blocking: &BlockingTime<'_>) -> Option<Finding> {
    let is_library = |entry: &Entry, site: &Site| {
        entry.cause == Cause::Operator || entry.cause == Cause::SmallOperators && !site.is_direct
    };
    let group =
        blocking.own(|entry, site| entry.phase == Phase::Optimizer && is_library(entry, site));
    if !blocking.exceeds(&group, OPTIMIZER) {
        return None;
    }
    let site = blocking.main_site(&group, |entry| entry.site);
    let headline = format!(
        "The optimizer, called by {}, takes most of the step.",
        site.name()
    );
    Some(Finding {
        kind: "slow_optimizer",
        advice: "use fused=True or foreach=True, fewer and larger parameters, sparse gradients, or larger batches",
        ..Finding::new(blocking, Cause::Operator, &group, site, headline)
    })
}

/// Training takes about twice as long backward as forward. Much more forward work has no gradient.
fn extra_forward(blocking: &BlockingTime<'_>) -> Option<Finding> {
    let is_model = |entry: &Entry, site: &Site| {
        let is_layer = !site.is_direct && site.entry.is_some();
        match entry.cause {
            Cause::Operator => is_layer || site.operators.iter().any(|one| is_dense(one)),
            cause => cause == Cause::SmallOperators && is_layer,
        }
    };
    let forward = blocking.own(|entry, site| {
        matches!(entry.phase, Phase::Forward | Phase::Other) && is_model(entry, site)
    });
    let backward = blocking.own(|entry, _| entry.phase == Phase::Backward);
    let entry_of = |site: &Site| site.entry.clone().or_else(|| site.line.clone());
    let group = forward.largest(|entry| entry_of(&blocking.sites[entry.site]));
    let is_large = backward.ns > 0.0 && group.ns > 2.0 * backward.ns;
    if !is_large || !blocking.exceeds(&group, 0.4) {
        return None;
    }
    let inner = blocking.main_site(&group, |entry| entry.site);
    let site = Site {
        line: Some(entry_of(inner)?),
        ..Site::default()
    };
    let headline = format!(
        "{} computes {:.0} times as long as the whole backward pass, so most of that work has no gradient.",
        site.name(),
        group.ns / backward.ns,
    );
    Some(Finding {
        kind: "extra_forward",
        precedence: Precedence::WholePass,
        evidence: vec![format!(
            "Most of all, {}.",
            sentence(inner, Cause::Operator)
        )],
        advice: "evaluate less often, or cache the outputs of frozen layers",
        ..Finding::new(blocking, Cause::Operator, &group, &site, headline)
    })
}
