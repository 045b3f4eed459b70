//! The `summary` view: one screen of findings.

mod context;
mod text;

pub use text::{label, lines};

use super::copies::Copies;
use super::functions::Functions;
use super::gpu_time::Totals;
use super::kernels::Kernels;
use super::quality::{self, Quality};
use super::table::{Column, Table, Value, data_only};
use super::timings::Timings;
use super::user_code::{Key, UserCode};
use super::{Analysis, Scope, units};
use crate::model::{Event, FrameKind};
use crate::recording::Capture;

pub const NAME: &str = "summary";
const COLUMNS: &[Column] = &[
    data_only("kind"),
    data_only("text"),
    data_only("total_ns"),
    data_only("name"),
    data_only("percent"),
    data_only("source"),
];
const TOP: usize = 3;

/// A sentence, or one entry of a ranking.
struct Finding {
    kind: String,
    text: String,
    /// With its source, `exact` or `sampled`.
    time: Option<(u64, &'static str)>,
    /// The name that is ranked, and its percentage.
    entry: Option<(String, Value)>,
}

impl Finding {
    fn new(kind: &str, text: String) -> Self {
        let kind = kind.to_owned();
        Self {
            kind,
            text,
            time: None,
            entry: None,
        }
    }

    fn timed(self, ns: u64, source: &'static str) -> Self {
        let time = Some((ns, source));
        Self { time, ..self }
    }

    fn into_row(self) -> Vec<Value> {
        let (name, percent) = self.entry.unzip();
        vec![
            Value::Text(self.kind),
            Value::Text(self.text),
            Value::Nanos(self.time.map_or(0, |(ns, _)| ns)),
            name.map_or(Value::Null, Value::Text),
            percent.unwrap_or(Value::Null),
            self.time
                .map_or(Value::Null, |(_, source)| Value::text(source)),
        ]
    }
}

/// The largest parts of some whole.
struct Ranking {
    kind: &'static str,
    whole: &'static str,
    whole_ns: u64,
    source: &'static str,
}

impl Ranking {
    fn top<'a>(self, longest_first: impl IntoIterator<Item = (&'a str, u64)>) -> Vec<Finding> {
        let entries = longest_first
            .into_iter()
            .filter(|&(_, ns)| ns > 0)
            .take(TOP);
        let finding = |(name, ns): (&str, u64)| {
            let (time, share) = (units::duration(ns), units::percent(ns, self.whole_ns));
            let text = format!("{name}: {time}, {share} of {}", self.whole);
            Finding {
                entry: Some((name.to_owned(), Value::percent(ns, self.whole_ns))),
                ..Finding::new(self.kind, text).timed(ns, self.source)
            }
        };
        entries.map(finding).collect()
    }
}

#[derive(Default)]
pub struct Summary {
    user_code: UserCode,
    functions: Functions,
    kernels: Kernels,
    copies: Copies,
    quality: Quality,
}

impl Analysis for Summary {
    fn observe(&mut self, capture: &Capture, event: &Event) {
        self.user_code.observe(event);
        self.functions.observe(capture, event);
        self.kernels.observe(capture, event);
        self.copies.observe(capture, event);
        self.quality.observe(capture, event);
    }

    fn finish(mut self, scope: Scope<'_>) -> Table {
        let gpu_time = self.quality.gpu_time.totals();
        let findings = [
            context::opening(scope),
            self.cpu(),
            Vec::from_iter(gpu_busy(gpu_time)),
            self.gpu(),
            self.trust(scope),
            context::closing(scope),
        ];
        let rows = findings.into_iter().flatten().map(Finding::into_row);
        Table::new(NAME, COLUMNS, rows, "")
    }
}

fn gpu_busy(time: Totals) -> Option<Finding> {
    let text = format!(
        "{} of the {} from its first operation to its last: {} busy, {} computing",
        units::duration(time.busy_ns),
        units::duration(time.span_ns),
        units::percent(time.busy_ns, time.span_ns),
        units::percent(time.compute_ns, time.span_ns),
    );
    (time.span_ns > 0).then(|| Finding::new("gpu_busy", text).timed(time.busy_ns, "exact"))
}

fn labelled(timings: &Timings<Key>) -> impl Iterator<Item = (&str, u64)> {
    let timings = timings.longest_first().into_iter();
    timings.map(|((label, _), timing)| (&**label, timing.total_ns.0))
}

impl Summary {
    fn cpu(&self) -> Vec<Finding> {
        let cpu_ns = self.functions.all_ns();
        let text = match self.quality.samples {
            0 => "No samples were kept.".to_owned(),
            count => {
                let (time, samples) = (units::duration(cpu_ns), units::counted(count, "sample"));
                format!("about {time} over all threads, estimated from {samples}")
            }
        };
        let of_cpu = |kind| Ranking {
            kind,
            whole: "CPU time",
            whole_ns: cpu_ns,
            source: "sampled",
        };
        let waits = &self.user_code.waiting_lines;
        let of_waits = Ranking {
            kind: "user_wait",
            whole: "the waiting under your code",
            whole_ns: waits.total_ns(),
            source: "sampled",
        };
        let native = (self.functions.by_self_time().into_iter())
            .filter(|function| !matches!(function.kind, FrameKind::Python | FrameKind::Synthetic))
            .map(|function| (function.name.as_str(), function.self_ns.0));
        let mut findings = vec![Finding::new("cpu", text).timed(cpu_ns, "sampled")];
        findings.extend(of_cpu("user_line").top(labelled(&self.user_code.running_lines)));
        findings.extend(of_cpu("user_function").top(labelled(&self.user_code.running_functions)));
        findings.extend(of_cpu("native_function").top(native));
        findings.extend(of_waits.top(labelled(waits)));
        findings
    }

    fn gpu(&self) -> Vec<Finding> {
        let mut findings = Vec::new();
        let (kernels, copies) = (&self.kernels.0, &self.copies.0);
        if let count @ 1.. = kernels.total(|timing| timing.count) {
            let whole_ns = kernels.total_ns();
            let text = format!(
                "{} in {}",
                units::duration(whole_ns),
                units::counted(count, "kernel")
            );
            findings.push(Finding::new("gpu_kernels", text).timed(whole_ns, "exact"));
            let ranking = Ranking {
                kind: "kernel",
                whole: "kernel time",
                whole_ns,
                source: "exact",
            };
            let timings = kernels.longest_first().into_iter();
            findings
                .extend(ranking.top(timings.map(|(name, timing)| (&**name, timing.total_ns.0))));
        }
        if let count @ 1.. = copies.total(|timing| timing.count) {
            let text = format!(
                "{} for {} in {}, memsets included",
                units::duration(copies.total_ns()),
                units::bytes(copies.total(|timing| timing.bytes.0)),
                units::counted(count, "operation"),
            );
            findings.push(Finding::new("gpu_copies", text).timed(copies.total_ns(), "exact"));
        }
        findings
    }

    fn trust(&self, scope: Scope<'_>) -> Vec<Finding> {
        let mut findings = Vec::new();
        let Quality {
            samples,
            recovered,
            truncated,
            ..
        } = self.quality;
        if samples > 0 {
            let text = format!(
                "{} reach their thread's root; {} needed a scan past code with no unwind data",
                units::percent(samples - truncated, samples),
                units::percent(recovered, samples),
            );
            findings.push(Finding::new("stacks", text));
        }
        let losses: Vec<_> = (quality::counters(scope).into_iter())
            .filter(|&(_, count)| count > 0)
            .filter_map(|(name, count)| Some(format!("{}: {count}", name.strip_suffix("_lost")?)))
            .collect();
        if !losses.is_empty() {
            let text = format!(
                "{}; totals may be too low",
                losses.join(", ").replace('_', " ")
            );
            findings.push(Finding::new("lost", text));
        }
        findings
    }
}
