//! The `devices` view: the clock, power and memory of each GPU in each step.

use itertools::Itertools;
use profd_analysis::gpu_state::Throttle;
use profd_analysis::{Error, Selection};

use crate::report::table::{Table, Value};

pub fn table(selection: Selection<'_>) -> Result<Table, Error> {
    let mut rows = Vec::new();
    for capture in selection.captures() {
        for (&(process, index, step), state) in &capture.gpu_states {
            // The time after the last boundary may have a number, and yet be no step. With no boundary,
            // that is all of the recording.
            let step = step.filter(|_| capture.steps.keys().any(|key| key.1 == process));
            let is_known = step.is_none_or(|number| capture.steps.contains_key(&(number, process)));
            if is_known && selection.step.is_none_or(|wanted| step == Some(wanted)) {
                rows.push((capture, capture.processes.get(&process), index, step, state));
            }
        }
    }
    rows.sort_by_key(|&(_, process, index, step, _)| (step, process.map(|one| one.rank), index));
    let rounded =
        |mean: Option<f64>| mean.map_or(Value::Null, |mean| Value::Count(mean.round() as u64));
    Ok(Table::of("devices", rows)
        .shown("step", "step", |&(.., step, _)| Value::some_id(step))
        .shown("host", "host", |(capture, ..)| Value::text(&capture.header.host))
        .shown("pid", "pid", |(_, process, ..)| Value::some_id(process.map(|one| one.pid)))
        .shown("rank", "rank", |(_, process, ..)| Value::some_id(process.and_then(|one| one.rank)))
        .shown("index", "GPU", |&(_, _, index, ..)| Value::Id(index.into()))
        .shown("name", "name", |(capture, _, index, ..)| {
            Value::some_text(capture.gpus.get(index).map(|gpu| &gpu.name))
        })
        .shown("clock_mhz", "MHz", |(.., state)| rounded(state.clock_mhz.get()))
        .shown("watts", "watts", |(.., state)| {
            rounded(state.milliwatts.get().map(|milliwatts| milliwatts / 1000.0))
        })
        .shown("memory_bytes", "memory", |(.., state)| {
            state.memory_bytes.map_or(Value::Null, Value::Bytes)
        })
        .shown("throttled_by", "throttled by", |(.., state)| {
            let reasons = state.throttles().map(Throttle::name).join(", ");
            Value::some_text(Some(reasons).filter(|reasons| !reasons.is_empty()))
        })
        .data_only("source", |_| Value::source(true))
        .finish(
            "No GPU's clocks were recorded. profd reads them from NVML, for a job that is using a GPU; \
             imported traces do not have them.",
        ))
}
