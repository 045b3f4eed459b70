//! The `ops` view: a framework's operators, measured where they were probed and else from stacks.

use std::cmp::Reverse;
use std::num::Saturating;
use std::sync::Arc;

use itertools::Itertools;
use profd_analysis::site::{RECOMPUTATION, Sites};
use profd_analysis::totals::arithmetic::{self, Rates};
use profd_analysis::totals::call_times::{CallTimes, call_times};
use profd_analysis::{Error, Selection};
use profd_capture::model::{CallKind, Event, GpuWork, Stack};
use profd_capture::stack_cache::StackCache;
use profd_frameworks::known::pytorch;
use profd_frameworks::operators;
use rustc_hash::FxHashMap;

use super::rates;
use crate::report::table::{Table, Value};

/// A row's `count` is its samples. Unlike a measured one, it has no `threads`.
#[derive(Default)]
struct FromStacks {
    rows: FxHashMap<Arc<str>, CallTimes>,
    /// A stack's operators, each once, and the innermost last.
    stacks: StackCache<Vec<Arc<str>>>,
    sites: Sites,
}

impl FromStacks {
    fn observe(&mut self, event: &Event) {
        match event {
            Event::Sample(sample) => self.add(&sample.stack, None, |row, is_innermost| {
                row.count += 1;
                row.total_ns += sample.weight_ns;
                row.self_ns += if is_innermost { sample.weight_ns } else { 0 };
            }),
            Event::GpuOp(op) => {
                // Inductor launches a fused kernel from no operator, so it stands for itself.
                let fused = match &op.work {
                    GpuWork::Kernel { name, .. } if pytorch::is_fused_kernel(name) => Some(name),
                    _ => None,
                };
                self.add(&op.launch_stack, fused, |row, is_innermost| {
                    let ns = op.end_ns - op.start_ns;
                    row.gpu_ns += ns;
                    row.self_gpu_ns += if is_innermost { ns } else { 0 };
                })
            }
            _ => {}
        }
    }

    fn add(
        &mut self,
        stack: &Stack,
        fused: Option<&Arc<str>>,
        mut charge: impl FnMut(&mut CallTimes, bool),
    ) {
        let names = self.stacks.get(stack, || {
            // The node that happens to need an activation first has not spent this time.
            let site = self.sites.of(stack);
            if self.sites[site].recomputes() {
                return vec![RECOMPUTATION.into()];
            }
            let names = operators::of_stack(stack).into_iter().map(|one| one.name);
            let mut names = Vec::from_iter(names.rev().unique());
            names.reverse();
            names
        });
        let fused = fused.filter(|name| !names.contains(name));
        let count = names.len() + fused.iter().len();
        for (index, name) in names.iter().chain(fused).enumerate() {
            let row = self.rows.entry(name.clone()).or_insert_with(|| CallTimes {
                name: name.clone(),
                ..CallTimes::default()
            });
            charge(row, index + 1 == count);
        }
    }
}

pub fn table(selection: Selection<'_>) -> Result<Table, Error> {
    of(selection, || arithmetic::rates(selection))
}

pub fn of(
    selection: Selection<'_>,
    rates: impl FnOnce() -> Result<Rates, Error>,
) -> Result<Table, Error> {
    let mut sampled = FromStacks::default();
    let measured = call_times(selection, CallKind::Operator, |event| {
        sampled.observe(event)
    })?;
    // Samples of a framework whose operators were probed would count their time twice.
    let has_torch = measured
        .iter()
        .any(|row| pytorch::is_own_operator(&row.name));
    sampled
        .rows
        .retain(|name, _| !(has_torch && pytorch::is_own_operator(name)));
    if has_torch && let Some(row) = sampled.rows.get_mut(RECOMPUTATION) {
        (row.self_ns, row.self_gpu_ns) = Default::default();
    }
    for row in &measured {
        sampled.rows.remove(&row.name);
    }

    let rates = match measured
        .iter()
        .any(|row| row.gpu_ns.0 > 0 && !row.shapes.is_empty())
    {
        true => rates()?,
        false => Rates::default(),
    };
    // In a terminal, the rates take the place of columns that say less.
    let has_room = rates.operators.is_empty();
    let has_measured = !measured.is_empty();
    let mut rows = Vec::from_iter(measured.into_iter().chain(sampled.rows.into_values()));
    rows.sort_by_cached_key(|row| {
        let times = Reverse((row.self_gpu_ns + row.self_ns, row.total_ns));
        (times, row.name.clone(), row.shapes.clone())
    });
    let all_ns = rows
        .iter()
        .fold(Saturating(0), |sum, row| sum + row.self_ns);
    let percent = |ns: Saturating<u64>| Value::percent(ns.0, all_ns.0);
    let losses = selection.counters();
    let is_measured = |row: &CallTimes| row.threads > 0;
    let is_exact = |row: &CallTimes| is_measured(row) && row.is_exact(&losses);
    let mean = |row: &CallTimes, ns: Saturating<u64>| match is_measured(row) {
        true => Value::Nanos(ns.0 / row.count),
        false => Value::Null,
    };
    let device = rows
        .iter()
        .any(|row| row.gpu_ns.0 > 0 && has_room)
        .then_some("device");
    let source = (has_room || !rows.iter().all(is_exact)).then_some("source");
    let count = if has_measured { "count" } else { "samples" };
    let when_empty = "No operator of PyTorch, TVM, TensorFlow, JAX or MXNet was seen. \
                      Try --view functions.";
    let table = Table::of("ops", rows)
        .shown("name", "operator", |row| Value::text(&row.name))
        .column("device", device, |row| {
            Value::text(if row.gpu_ns.0 > 0 { "cuda" } else { "cpu" })
        })
        .shown("self_ns", "self", |row| Value::Nanos(row.self_ns.0))
        .column("self_percent", has_room.then_some("self%"), |row| {
            percent(row.self_ns)
        })
        .shown("total_ns", "total", |row| Value::Nanos(row.total_ns.0))
        .data_only("percent", |row| percent(row.total_ns))
        .data_only("mean_ns", |row| mean(row, row.lengths_ns))
        .unless_zero("self_gpu_ns", "self GPU", |row| {
            Value::Nanos(row.self_gpu_ns.0)
        })
        .unless_zero("gpu_ns", "GPU", |row| Value::Nanos(row.gpu_ns.0))
        .data_only("mean_gpu_ns", |row| mean(row, row.gpu_ns))
        .shown("count", count, |row| Value::Count(row.count))
        .column("source", source, |row| Value::source(!is_exact(row)));
    let table = rates::add(table, |row| {
        rates
            .operators
            .get(&(row.name.clone(), row.shapes.clone()))
            .copied()
    });
    Ok(table
        .shown("shapes", "shapes", |row| shapes(&row.shapes))
        .finish(when_empty))
}

/// Spaced as Python prints them.
fn shapes(shapes: &str) -> Value {
    match shapes {
        "" => Value::Null,
        _ => Value::Shapes(shapes.replace(", ", ",").replace(',', ", ")),
    }
}
