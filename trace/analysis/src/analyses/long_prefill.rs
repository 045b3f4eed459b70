//! Long prompts that a model server reads in the same step in which other sequences await their tokens.

use profd_capture::model::BatchPhase;
use profd_capture::names::number_ranges;
use profd_frameworks::cause::Cause;

use crate::aggregates::{Aggregates, Group, Period};
use crate::findings::blocking_time::BlockingTime;
use crate::findings::{Analysis, Finding};
use crate::replay::Gain;
use crate::units::duration;

/// A prefill is long with this many tokens, if it takes this many times as long as a decoding step.
const MIN_TOKENS: u64 = 128;
const MIN_RATIO: u64 = 5;
const MIN_DECODES: usize = 5;
const MAX_LISTED: usize = 8;

pub struct LongPrefills;

impl Analysis for LongPrefills {
    fn examine_server(&self, _: &Aggregates<'_>, all: &[BlockingTime<'_>]) -> Vec<Finding> {
        // A scheduler and its workers all show the same steps.
        let findings = all.iter().filter_map(find);
        Vec::from_iter(findings.max_by(|a, b| a.step_ns.total_cmp(&b.step_ns)))
    }
}

fn find(blocking: &BlockingTime<'_>) -> Option<Finding> {
    let stepper = blocking.stepper;
    let in_phase = |phase| {
        stepper.periods.iter().filter_map(move |period| {
            let (own, tokens) = stepper.batch(period)?;
            (own == phase).then_some((period, tokens))
        })
    };
    let mut decodes =
        Vec::from_iter(in_phase(BatchPhase::Decode).map(|(period, _)| period.busy_ns()));
    decodes.sort_unstable();
    let decode_ns = *decodes
        .get(decodes.len() / 2)
        .filter(|_| decodes.len() >= MIN_DECODES)?;
    let is_long = |&(period, tokens): &(&Period, u64)| {
        tokens >= MIN_TOKENS && period.busy_ns() / MIN_RATIO >= decode_ns
    };
    let long = Vec::from_iter(in_phase(BatchPhase::Mixed).filter(is_long));
    let most_tokens = long.iter().map(|&(_, tokens)| tokens).max()?;
    let mean_ns = long.iter().map(|one| one.0.busy_ns() as f64).sum::<f64>() / long.len() as f64;
    let listed = || long.iter().take(MAX_LISTED).map(|(period, _)| period);
    let numbers = number_ranges(listed().map(|period| period.number));
    let steps = match long.len() {
        1 => format!("step {numbers}, with {most_tokens} tokens, takes"),
        ..=MAX_LISTED => format!("steps {numbers}, with up to {most_tokens} tokens, take"),
        count => format!("{count} steps, with up to {most_tokens} tokens, take"),
    };
    let headline = format!(
        "A long prefill holds up the other sequences' decoding: {steps} {}, against {} for a step that only decodes.",
        duration(mean_ns as u64),
        duration(decode_ns),
    );
    let site = blocking.main_site(
        &blocking.own(|entry, _| entry.cause.is_plain_work()),
        |entry| entry.site,
    );
    let stall_ns = mean_ns - decode_ns as f64;
    Some(Finding {
        kind: "long_prefill",
        unit: "stalled step",
        steps: Some(long.len() as f64),
        step_ns: stall_ns,
        share: stall_ns / mean_ns.max(1.0),
        // Smaller pieces shorten the stall, but only a separate prefill removes it.
        gain: Gain {
            ns: stall_ns,
            low_ns: stall_ns / 2.0,
            high_ns: stall_ns,
        },
        evidence: vec!["Each sequence that is decoding waits that long for its next token.".into()],
        examples: listed().map(|period| period.start_ns).collect(),
        advice: "read prompts in smaller pieces: --batch-size in llama.cpp, --max-num-batched-tokens in vLLM, \
            --chunked-prefill-size in SGLang",
        ..Finding::new(blocking, Cause::Operator, &Group::default(), site, headline)
    })
}
