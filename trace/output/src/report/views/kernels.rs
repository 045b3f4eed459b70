//! The `kernels` view: GPU time by kernel, and how well each uses the GPU.

use std::sync::Arc;

use profd_analysis::capture::Capture;
use profd_analysis::totals::arithmetic::{RateGatherer, Rates};
use profd_analysis::totals::gpu_work::GpuWorkTotals;
use profd_analysis::{Error, Selection, occupancy};
use profd_capture::model::Event;
use profd_capture::names;
use profd_frameworks::{is_communication, kernels};
use rustc_hash::FxHashMap;

use super::rates;
use crate::report::table::{Table, Value};

/// A mean of percentages, weighted by time.
#[derive(Clone, Copy, Default)]
struct Mean {
    sum: f64,
    ns: f64,
}

impl Mean {
    fn add(&mut self, percent: u32, ns: u64) {
        // A kernel that takes 0 ns has an occupancy too.
        let ns = ns.max(1) as f64;
        self.sum += f64::from(percent) * ns;
        self.ns += ns;
    }

    fn value(self) -> Value {
        if self.ns > 0.0 {
            Value::share(self.sum / self.ns / 100.0)
        } else {
            Value::Null
        }
    }
}

#[derive(Default)]
pub struct Kernels {
    occupancies: FxHashMap<Arc<str>, [Mean; 2]>,
    rates: RateGatherer,
}

impl Kernels {
    pub fn observe(&mut self, capture: &Capture, event: &Event) {
        self.rates.observe(capture, event);
        if let Event::GpuOp(op) = event
            && let Some(occupancy) = occupancy::of(capture, op)
        {
            let [estimated, with_opt_in] = self
                .occupancies
                .entry(names::gpu_work(&op.work))
                .or_default();
            estimated.add(occupancy.estimated, op.end_ns - op.start_ns);
            if let Some(percent) = occupancy.with_opt_in {
                with_opt_in.add(percent, op.end_ns - op.start_ns);
            }
        }
    }
}

pub fn table(selection: Selection<'_>) -> Result<Table, Error> {
    let (mut totals, mut found) = <(GpuWorkTotals, Kernels)>::default();
    selection.each_event_with_gpu(|capture, event| {
        totals.observe(event);
        found.observe(capture, event);
    })?;
    Ok(with_rates(&totals, found)?.0)
}

/// Also gives the rates, which the `ops` view shows too.
pub fn with_rates(totals: &GpuWorkTotals, found: Kernels) -> Result<(Table, Rates), Error> {
    let (occupancies, rates) = (found.occupancies, found.rates.finish()?);
    let occupancy = |name: &str, at: usize| {
        occupancies
            .get(name)
            .map_or(Value::Null, |means| means[at].value())
    };
    let all_ns = totals.kernels.total_ns();
    let has_room = occupancies.is_empty() && rates.kernels.is_empty();
    let table = Table::of("kernels", totals.kernels.longest_first())
        .shown("name", "kernel", |(name, _)| Value::text(name))
        .data_only("class", |(name, _)| match is_communication(name) {
            true => Value::text("communication"),
            false => Value::text("compute"),
        })
        .shown("kind", "kind", |(name, _)| {
            Value::text(kernels::kind(name).name())
        })
        .shown("count", "count", |(_, sum)| Value::Count(sum.count))
        .shown("total_ns", "total", |(_, sum)| Value::Nanos(sum.total_ns.0))
        .data_only("self_ns", |(_, sum)| Value::Nanos(sum.total_ns.0))
        .shown("percent", "percent", |(_, sum)| {
            Value::percent(sum.total_ns.0, all_ns)
        })
        .shown("mean_ns", "mean", |(_, sum)| {
            Value::Nanos(sum.total_ns.0 / sum.count)
        })
        .data_only("min_ns", |(_, sum)| Value::Nanos(sum.min_ns))
        .column("max_ns", has_room.then_some("max"), |(_, sum)| {
            Value::Nanos(sum.max_ns)
        })
        .column("source", has_room.then_some("source"), |_| {
            Value::source(false)
        })
        .data_only("occupancy", |(name, _)| occupancy(name, 0))
        .shown("occupancy_with_opt_in", "occ.", |(name, _)| {
            occupancy(name, 1)
        });
    let table = rates::add(table, |(name, _)| rates.kernels.get(*name).copied());
    let table = table.finish("No GPU kernels were recorded.");
    Ok((table, rates))
}
