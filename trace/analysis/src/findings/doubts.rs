//! When a recording holds too little to be sure of anything.

use profd_capture::Counter;

use super::blocking_time::BlockingTime;
use crate::aggregates::{EventCounts, Group};
use crate::units;

const MIN_SAMPLES: u64 = 50;
const MIN_RECORDING_NS: f64 = 100e6;
/// A server that works for less than this share of its idle time has little to explain.
const MOSTLY_IDLE: f64 = 0.02;
/// The share of a kind of record that may be lost.
const MAX_LOSS: f64 = 0.05;

pub fn doubts(blocking_times: &[BlockingTime<'_>]) -> Vec<String> {
    let mut doubts = Vec::new();
    let most = |amount: &dyn Fn(&BlockingTime<'_>) -> f64| {
        blocking_times.iter().map(amount).fold(0.0, f64::max)
    };
    let has_steps = blocking_times
        .iter()
        .any(|blocking| blocking.stepper.has_steps);
    if has_steps && most(&|blocking| blocking.stepper.steps()) < 2.0 {
        doubts.push("a single step cannot show what is usual; record more steps".into());
    }
    let longest_ns = most(&|blocking| blocking.stepper.total_ns());
    if !has_steps && longest_ns < MIN_RECORDING_NS {
        let length = units::duration(longest_ns as u64);
        doubts.push(format!("only {length} was recorded; record for longer"));
    }
    doubts.extend(few_samples(blocking_times));
    doubts.extend(losses(blocking_times));
    doubts
}

/// A warning that there are too few samples, if much of the time is estimated from them.
fn few_samples(blocking_times: &[BlockingTime<'_>]) -> Option<String> {
    let entries = blocking_times
        .iter()
        .flat_map(|blocking| blocking.entries.iter().copied());
    // A wait for a thread that was never sampled would not be explained by more samples.
    let sampled = entries.filter(|one| one.samples.is_some_and(|count| count > 0 || !one.is_wait));
    let sampled = Group::of(sampled);
    let count = sampled.sample_count();
    let own_ns: f64 = blocking_times.iter().map(|blocking| blocking.own_ns).sum();
    let advice = match blocking_times
        .iter()
        .any(|blocking| blocking.stepper.capture.has_samples)
    {
        true => "record for longer, or raise --frequency",
        false => "record for longer, with CPU samples",
    };
    let samples = units::counted(count, "sample");
    let own_ns = own_ns.max(
        MOSTLY_IDLE
            * blocking_times
                .iter()
                .map(|one| one.stepper.idle_ns())
                .sum::<f64>(),
    );
    (count < MIN_SAMPLES && sampled.ns > own_ns / 4.0)
        .then(|| format!("only {samples} fell in the time that needs explaining; {advice}"))
}

pub fn losses(blocking_times: &[BlockingTime<'_>]) -> Vec<String> {
    let mut captures = Vec::from_iter(blocking_times.iter().map(|one| one.stepper.capture));
    captures.dedup_by_key(|capture| std::ptr::from_ref(*capture));
    let lost = |counters: &[Counter]| {
        let counts = captures
            .iter()
            .flat_map(|one| counters.iter().map(|&counter| one.counters.get(counter)));
        counts.fold(0, u64::saturating_add)
    };
    let mut doubts = Vec::new();
    let mut check = |kind: &str, lost: u64, count: fn(EventCounts) -> u64| {
        let kept: u64 = blocking_times
            .iter()
            .map(|one| count(one.stepper.kept))
            .sum();
        if lost as f64 > MAX_LOSS * kept as f64 {
            let share = units::percent(lost, kept.saturating_add(lost));
            doubts.push(format!("{share} of the {kind} were lost"));
        }
    };
    check("samples", lost(&[Counter::SamplesLost]), |one| one.samples);
    let waits = lost(&[Counter::WaitsLost, Counter::ContextSwitchesLost]);
    check("waits", waits, |one| one.waits);
    let gpu_records = lost(&[Counter::GpuRecordsLost]);
    check("GPU records", gpu_records, |one| one.gpu_records);
    doubts.extend((lost(&[Counter::ChunksDamaged]) > 0).then(|| "the capture is damaged".into()));
    doubts
}
