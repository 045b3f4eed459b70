//! Ties a costly node of the backward pass to the forward line that created it.

use std::collections::BTreeMap;

use profd_frameworks::cause::{Cause, Phase};
use profd_frameworks::is_communication;
use profd_frameworks::known::pytorch::{PICKING_NODES, makes, may_make, writes_slice};
use profd_frameworks::operators::is_dense;

use crate::aggregates::{Entry, Group};
use crate::findings::blocking_time::BlockingTime;
use crate::findings::{Analysis, Finding, Precedence};
use crate::site::{NOWHERE, Site};

/// Many nodes cost several times as much as a cheap operator. Up to this share, that is ordinary.
const ORDINARY: f64 = 0.15;
const MAX_ORIGINS: usize = 3;
/// A node normally costs up to about twice its forward operator, and a dense one is most of a step.
const MIN_RATIO: f64 = 5.0;
const MIN_DENSE_RATIO: f64 = 10.0;

pub struct SlowBackward;

impl Analysis for SlowBackward {
    fn examine_process(&self, blocking: &BlockingTime<'_>, findings: &mut Vec<Finding>) {
        findings.extend(find(blocking));
    }
}

fn find(blocking: &BlockingTime<'_>) -> Option<Finding> {
    let work = blocking.gpu_work(|name| !is_communication(name));
    let sites = blocking.sites;
    let on_cpu =
        blocking.own(|entry, _| entry.cause.is_plain_work() || entry.cause == Cause::SmallKernels);
    let work = Group::of(work.iter().chain(on_cpu.entries));
    let work = work.only(|entry| !sites[entry.site].recomputes());
    let phase = |phase| work.only(|entry| sites[entry.site].phase == phase);
    let (forward, backward) = (phase(Phase::Forward), phase(Phase::Backward));
    // A forward pass can be too short to have a sample.
    let one_sample_ns = backward
        .samples()
        .map_or(0.0, |count| backward.ns / count.max(1) as f64);
    let forward_ns = forward.ns.max(one_sample_ns);
    let nodes = backward.split(|entry| sites[entry.site].node.as_deref());
    let (node, own) = nodes.iter().find_map(|(node, own)| {
        let node = (*node)?;
        let is_maker = |entry: &Entry| {
            sites[entry.site]
                .operators
                .iter()
                .any(|one| makes(one, node))
        };
        let ratio = if is_dense(node) {
            MIN_DENSE_RATIO
        } else {
            MIN_RATIO
        };
        // Some nodes are not named after their operator, so the whole pass must be slow as well.
        let is_slow = own.ns > ratio * forward.only(is_maker).ns && backward.ns > 3.0 * forward_ns;
        (is_slow && forward_ns > 0.0 && blocking.exceeds(own, ORDINARY)).then_some((node, own))
    })?;
    let picks = PICKING_NODES.matches(node);
    // The engine adds up and frees those gradients outside any node.
    let cost = backward.only(|entry| match sites[entry.site].node.as_deref() {
        Some(other) => other == node,
        None => picks,
    });
    let known = own.only(|entry| sites[entry.site].is_forward_line);
    let known = known.split(|entry| sites[entry.site].name());
    let known = known.iter().filter_map(|(_, group)| group.entries.first());
    let known = Vec::from_iter(known.take(MAX_ORIGINS).map(|entry| &sites[entry.site]));
    let (origins, also) = match known.is_empty() {
        true => (origins(blocking, node), ("may also come", " or ")),
        false => (known, ("also comes", " and ")),
    };
    let origin = origins.first().copied().unwrap_or(&sites[NOWHERE]);
    let headline = match origin.line {
        Some(_) => format!(
            "{node}, created by {}, makes the backward pass slow.",
            origin.name()
        ),
        None => {
            format!("{node} makes the backward pass slow; no stack shows the line that creates it.")
        }
    };
    let mut finding = Finding::new(blocking, Cause::Operator, &cost, origin, headline);
    finding.evidence = vec![format!(
        "Backward takes {:.0} times as long as forward. The node itself takes {}.",
        backward.ns / forward_ns,
        blocking.cost(own.ns),
    )];
    let others = Vec::from_iter(origins.iter().skip(1).map(|site| site.name()));
    if !others.is_empty() {
        let (verb, others) = (also.0, others.join(also.1));
        finding.remark(format!("It {verb} from {others}."));
    }
    finding.advice = match picks {
        true => {
            "each pick makes a gradient of the whole tensor; pick all at once with gather, one index tensor or unbind"
        }
        false if writes_slice(node) => {
            "each write to a slice copies the whole gradient; collect the pieces and call torch.stack once"
        }
        false => "rewrite that operation, or detach what needs no gradient",
    };
    if origin.line.is_none() {
        finding.name = node.to_owned();
    }
    (finding.kind, finding.precedence) = ("slow_backward", Precedence::WholePass);
    Some(finding)
}

/// For a node whose stacks do not show its line, the likeliest first: those that a trace's numbers
/// give or, without them, those at which its operator was seen most.
fn origins<'a>(blocking: &BlockingTime<'a>, node: &str) -> Vec<&'a Site> {
    let tests: [fn(&str, &str) -> bool; 3] = [|name, node| name == node, makes, may_make];
    let mut lines = BTreeMap::<&str, (f64, &Site)>::new();
    for is_meant in tests {
        for ((name, site), weight) in &blocking.stepper.origins {
            let site = &blocking.sites[*site];
            if site.line.is_some() && is_meant(name, node) {
                lines.entry(site.name()).or_insert((0.0, site)).0 += weight;
            }
        }
        if !lines.is_empty() {
            break;
        }
    }
    let mut lines = Vec::from_iter(lines.into_values());
    lines.sort_by(|a, b| b.0.total_cmp(&a.0));
    let lines = lines.into_iter().take(MAX_ORIGINS);
    lines.map(|(_, site)| site).collect()
}
