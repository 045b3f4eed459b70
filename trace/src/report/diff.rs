//! The table of `profctl diff`.

use super::table::{Column, Table, Value, data_only, shown};
use super::units;
use crate::analysis::diff::{self, Change, Comparison, Kind, Verdict};
use crate::{Error, Recording};

const COLUMNS: &[Column] = &[
    shown("kind", "kind"),
    shown("name", "name"),
    shown("before_ns", "before"),
    shown("after_ns", "after"),
    shown("change_ns", "change"),
    shown("percent", "percent"),
    data_only("noise_ns"),
    shown("verdict", "verdict"),
    data_only("significant"),
    shown("source", "source"),
];

/// What changed in a step between two recordings.
pub struct Diff(Comparison);

impl Diff {
    pub fn new(before: &Recording, after: &Recording) -> Result<Self, Error> {
        diff::compare(before, after).map(Self)
    }

    fn step(&self) -> Option<&Change> {
        let step = self
            .0
            .changes
            .first()
            .filter(|change| change.kind == Kind::Step);
        step.filter(|step| step.verdict != Verdict::TooLittleEvidence)
    }

    /// By how many percent a step is slower, which is 0 if it is faster or within the noise. None
    /// with too little evidence.
    pub fn slowdown(&self) -> Option<f64> {
        let step = self.step()?;
        let percent = 100.0 * step.judged_ns / step.before_ns.max(1.0);
        Some(if step.verdict == Verdict::Slower {
            percent
        } else {
            0.0
        })
    }

    /// The percentage under which a change cannot be seen, if the step's is within it.
    pub fn blind_below(&self) -> Option<f64> {
        let step = self.step().filter(|step| step.verdict == Verdict::Noise)?;
        Some(100.0 * step.noise_ns / step.before_ns.max(1.0))
    }

    /// Why there is no `slowdown`, and what to do.
    pub fn doubt(&self) -> &str {
        (self.0.doubt.as_deref()).unwrap_or("nothing was recorded")
    }

    /// The outcome, in a sentence.
    pub fn verdict(&self) -> String {
        let Some(step) = self.step() else {
            return format!("Too little evidence: {}.", self.doubt());
        };
        let parts = self.0.changes.iter().skip(1);
        let real = parts.filter(|change| change.verdict < Verdict::Noise);
        let [amount, measured] = [step.judged_ns, step.ns()]
            .map(|ns| units::percent(ns.abs() as u64, step.before_ns as u64));
        let rest = match amount == measured {
            true => String::new(),
            false => format!(" The rest of the measured {measured} is within noise."),
        };
        let noise = units::percent(step.noise_ns as u64, step.before_ns as u64);
        let name = &step.name;
        match (step.verdict, real.count() as u64) {
            (Verdict::Slower, _) => format!("The {name} is {amount} slower.{rest}"),
            (Verdict::Faster, _) => format!("The {name} is {amount} faster.{rest}"),
            (_, 0) => format!("No change beyond noise, which is {noise} of the {name}."),
            (_, count) => format!(
                "The {name}'s time is within its noise of {noise}, but {} changed.",
                units::counted(count, "part")
            ),
        }
    }

    /// Without `noise`, it has only the step and the real changes.
    pub fn table(&self, noise: bool) -> Table {
        let is_real = |change: &Change| change.verdict < Verdict::Noise;
        let changes = self
            .0
            .changes
            .iter()
            .filter(|one| noise || one.kind == Kind::Step || is_real(one));
        let rows = changes.map(|change| {
            vec![
                Value::text(match change.kind {
                    Kind::Step => "step",
                    Kind::Function => "function",
                    Kind::Wait => "wait",
                    Kind::Operator => "operator",
                    Kind::Kernel => "kernel",
                }),
                Value::text(&change.name),
                Value::nanos(change.before_ns),
                Value::nanos(change.after_ns),
                Value::Change(change.ns().round() as i64),
                match change.before_ns >= 1.0 {
                    true => Value::share(change.ns() / change.before_ns),
                    false => Value::Null,
                },
                Value::nanos(change.noise_ns),
                Value::text(match change.verdict {
                    Verdict::Slower => "slower",
                    Verdict::Faster => "faster",
                    Verdict::Noise => "noise",
                    Verdict::TooLittleEvidence => "too_little_evidence",
                }),
                Value::Flag(is_real(change)),
                Value::text(if change.is_sampled {
                    "sampled"
                } else {
                    "exact"
                }),
            ]
        });
        Table::new("diff", COLUMNS, rows, "Nothing was recorded.")
    }
}
