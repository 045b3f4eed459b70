//! The table of `profctl diff`.

use super::table::{Column, Table, Value, data_only, shown};
use super::units;
use crate::analysis::diff::{self, Change, Kind, Verdict};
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
pub struct Diff(Vec<Change>);

impl Diff {
    pub fn new(before: &Recording, after: &Recording) -> Result<Self, Error> {
        diff::compare(before, after).map(Self)
    }

    fn step(&self) -> Option<&Change> {
        let step = self.0.first().filter(|change| change.kind == Kind::Step);
        step.filter(|step| step.verdict != Verdict::TooLittleEvidence)
    }

    /// By how many percent a step is slower, which is 0 if it is faster or within the noise. None
    /// with too little evidence.
    pub fn slowdown(&self) -> Option<f64> {
        let step = self.step()?;
        let percent = 100.0 * step.ns() / step.before_ns.max(1.0);
        Some(if step.verdict == Verdict::Slower {
            percent
        } else {
            0.0
        })
    }

    /// The outcome, in a sentence.
    pub fn verdict(&self) -> String {
        let Some(step) = self.step() else {
            return "Too little evidence: each recording needs three steps to tell a change from noise.".into();
        };
        let real = self
            .0
            .iter()
            .skip(1)
            .filter(|change| change.verdict < Verdict::Noise);
        let amount = units::percent(step.ns().abs() as u64, step.before_ns as u64);
        let noise = units::percent(step.noise_ns as u64, step.before_ns as u64);
        let name = &step.name;
        match (step.verdict, real.count() as u64) {
            (Verdict::Slower, _) => format!("The {name} is {amount} slower."),
            (Verdict::Faster, _) => format!("The {name} is {amount} faster."),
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
