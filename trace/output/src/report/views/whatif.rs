//! What `profctl whatif` prints: one row, and what must be read with it.

use itertools::Itertools;
use profd_analysis::replay::Faster;
use profd_analysis::replay::whatif::WhatIf;
use profd_analysis::units;

use crate::report::table::{Table, Value};
use crate::report::terminal::WIDTH;

/// Less than this share of a step is not worth a sentence.
const NOTABLE: f64 = 0.05;

pub fn table(answer: &WhatIf, changes: &[Faster]) -> Table {
    let whole = if answer.has_steps {
        "step"
    } else {
        "recording"
    };
    Table::of("whatif", [answer])
        .data_only("name", |_| Value::Text(changes.iter().join(" ")))
        .shown("step_ns", whole, |one| Value::nanos(one.step_ns))
        .shown("predicted_step_ns", "predicted", |one| {
            Value::nanos(one.predicted_ns)
        })
        .shown("gain_ns", "gain", |one| Value::nanos(one.gain.ns))
        .shown("percent", "share", |one| {
            Value::share(one.gain.ns / one.step_ns.max(1.0))
        })
        .shown("gain_low_ns", "at least", |one| {
            Value::nanos(one.gain.low_ns)
        })
        .shown("gain_high_ns", "at most", |one| {
            Value::nanos(one.gain.high_ns)
        })
        .data_only("removed_ns", |one| Value::nanos(one.removed_ns))
        .data_only("replayed_step_ns", |one| Value::nanos(one.replayed_ns))
        .data_only("unexplained_ns", |one| Value::nanos(one.unexplained_ns))
        .data_only("source", |one| Value::source(one.is_sampled))
        .data_only("text", |one| Value::Text(remarks(one)))
        .finish("")
}

pub fn caption(answer: &WhatIf) -> String {
    textwrap::fill(&remarks(answer), WIDTH)
}

fn remarks(answer: &WhatIf) -> String {
    let time = |ns: f64| units::duration(ns as u64);
    let (steps, all_steps) = answer.steps;
    let mut text = match (answer.has_steps, steps < 0.999) {
        (true, false) => format!(
            "Replayed {steps:.0} of {}",
            units::counted(all_steps as u64, "step")
        ),
        (true, true) => format!("Replayed {} of one step", units::whole_percent(steps, 1.0)),
        (false, _) => format!(
            "Replayed {} of a recording with no steps",
            units::whole_percent(steps, 1.0)
        ),
    };
    if let (ranks, all_ranks @ 2..) = answer.ranks {
        text += &format!(", in {ranks} of {all_ranks} processes");
    }
    text += ".";
    if answer.runs_ahead {
        text += " The loop runs ahead of the GPU, so a step here is the GPU's time for one.";
    }
    if answer.removed_ns - answer.gain.ns > NOTABLE * answer.step_ns {
        text += &format!(
            " The change takes out {}, but {} of that is hidden behind other work.",
            time(answer.removed_ns),
            time(answer.removed_ns - answer.gain.ns),
        );
    }
    if answer.unexplained_ns > NOTABLE * answer.step_ns {
        text += &format!(
            " The job waits {} for what was not recorded, such as other ranks, and those waits may grow.",
            time(answer.unexplained_ns),
        );
    }
    text
}
