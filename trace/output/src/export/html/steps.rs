//! The steps that the chart shows, and the usual ones that they are compared with.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::{Value, json};

use crate::report::table::Table;

const MAX_BARS: usize = 120;

pub const CHART: &str = r#"<p class="hint" id="chart-hint"></p>
<div id="chart" role="group" aria-label="Step times"></div>"#;

/// A step of the rank in which it was longest.
#[derive(Clone, Copy)]
struct Step {
    number: u64,
    ns: u64,
    kernel_ns: u64,
    is_partial: bool,
}

pub struct Steps {
    /// Each is the longest of a run of steps.
    bars: Vec<Step>,
    /// The two whole steps nearest to the median, so that one of them can be compared too.
    usual: Vec<Step>,
    count: usize,
}

impl Steps {
    pub fn of(table: &Table) -> Self {
        let mut longest = BTreeMap::<u64, Step>::new();
        for row in table.rows() {
            let [number, ns, kernel_ns] = ["step", "total_ns", "kernel_ns"]
                .map(|name| row.amount(name).unwrap_or(0.0) as u64);
            let is_partial = row.is("partial");
            if longest.get(&number).is_none_or(|known| known.ns < ns) {
                longest.insert(
                    number,
                    Step {
                        number,
                        ns,
                        kernel_ns,
                        is_partial,
                    },
                );
            }
        }
        let all = Vec::from_iter(longest.into_values());
        let runs = all.chunks(all.len().div_ceil(MAX_BARS).max(1));
        let bars = runs.filter_map(|run| run.iter().copied().max_by_key(|step| step.ns));
        let mut usual = Vec::from_iter(all.iter().copied().filter(|step| !step.is_partial));
        usual.sort_by_key(|step| step.ns);
        let median_ns = usual
            .get(usual.len().saturating_sub(1) / 2)
            .map_or(0, |step| step.ns);
        usual.sort_by_key(|step| step.ns.abs_diff(median_ns));
        usual.truncate(2);
        Self {
            bars: bars.collect(),
            usual,
            count: all.len(),
        }
    }

    /// Those that can be looked at by themselves.
    pub fn numbers(&self) -> BTreeSet<u64> {
        self.bars
            .iter()
            .chain(&self.usual)
            .map(|step| step.number)
            .collect()
    }

    pub fn to_json(&self) -> Value {
        let list = |steps: &[Step]| {
            Value::from_iter(steps.iter().map(|step| {
                json!({
                    "number": step.number,
                    "ns": step.ns,
                    "kernelNs": step.kernel_ns,
                    "isPartial": step.is_partial,
                })
            }))
        };
        json!({"bars": list(&self.bars), "usual": list(&self.usual), "count": self.count})
    }
}
