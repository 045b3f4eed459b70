//! The `devices` view, and when a throttled GPU is a finding.

use profd_capture::model::{Event, Gauge, Metric, Reading};
use profd_capture::proto::{End, Gpu, record::Kind};
use profd_output::report::View;
use serde_json::json;

use crate::fixtures::*;
use crate::readers::rows;
use crate::traces::{columns, findings};

const POWER_CAP: u64 = 0x4;
const THERMAL: u64 = 0x20;

/// The clock in MHz, NVML's reasons, and the milliseconds of the step and of its kernel.
type Step = (u64, u64, u64, u64);
const FREE: Step = (2000, 0, 100, 100);

fn job(limit_watts: u32, steps: &[Step]) -> Results {
    let mut events = opening("node1", 0);
    events.push(Event::Record(Kind::Gpu(Gpu {
        index: 5,
        name: "H100".into(),
        max_clock_mhz: 2000,
        power_limit_milliwatts: 1000 * limit_watts,
        default_power_limit_milliwatts: 700_000,
        ..Gpu::default()
    })));
    let mut at = 1000 * MS;
    for (number, &(mhz, reasons, step_ms, kernel_ms)) in (0..).zip(steps) {
        let place = in_step(number);
        let gauges = [
            (Gauge::ClockMhz, mhz - 10),
            (Gauge::ClockMhz, mhz + 10),
            (Gauge::ClockReasons, reasons),
            (Gauge::ClockReasons, 1),
            (Gauge::MemoryBytes, 9),
            (Gauge::MemoryBytes, 7),
        ];
        events.extend(gauges.map(|(gauge, value)| {
            Event::Reading(Reading {
                process: 1,
                time_ns: at,
                metric: Metric::Gpu(5, gauge),
                value,
                place,
            })
        }));
        events.extend([
            call(at, "cudaLaunchKernel", number + 1, place),
            gpu(at, kernel_ms * MS, kernel("gemm"), number + 1, place),
            step(number, 1, at, at + step_ms * MS),
        ]);
        at += step_ms * MS;
    }
    events.push(Event::Record(Kind::End(End::default())));
    Results::of(&[events])
}

/// The milliseconds of a mean step that are put down to throttling.
fn cost_ms(limit_watts: u32, steps: &[Step]) -> Option<u64> {
    let all = findings(&job(limit_watts, steps).open()).into_iter();
    all.filter(|(kind, _)| kind == "gpu_throttled")
        .map(|(_, ms)| ms)
        .next()
}

fn half_held(held: Step) -> Vec<Step> {
    [[FREE; 4], [held; 4]].concat()
}

#[test]
fn a_step_has_the_mean_clock_the_most_memory_and_every_reason() {
    let results = job(700, &[FREE, (1000, POWER_CAP | 0x48, 100, 100)]);
    let fields = [
        "step",
        "name",
        "clock_mhz",
        "watts",
        "memory_bytes",
        "throttled_by",
    ];
    assert_eq!(
        columns(&results.open(), View::Devices, &fields),
        json!([
            [0, "H100", 2000, null, 9, null],
            [1, "H100", 1000, null, 9, "thermal, power_cap"]
        ])
    );
}

#[test]
fn throttling_costs_what_the_steps_lost_and_no_more_than_the_clock_explains() {
    assert_eq!(
        cost_ms(700, &half_held((1000, THERMAL, 140, 140))),
        Some(20)
    );
    // The kernel of 150 ms would take 120 ms at the full clock.
    let larger_batches = half_held((1600, THERMAL, 150, 150));
    assert!(cost_ms(700, &larger_batches).is_some_and(|ms| (13..=15).contains(&ms)));
    let summary = rows(
        &job(700, &half_held((1000, THERMAL, 140, 140))).open(),
        View::Summary,
    );
    let finding = summary
        .iter()
        .find(|row| row["kind"] == "gpu_throttled")
        .unwrap()
        .to_string();
    let headline =
        "GPU 5 (H100) runs at 1000 MHz and not 2000 in steps 4 to 7, because it is too hot.";
    assert!(
        finding.contains(headline) && !finding.contains("Tentative"),
        "{finding}"
    );
}

#[test]
fn throttling_that_slows_no_step_is_no_finding() {
    assert_eq!(cost_ms(700, &half_held((1000, THERMAL, 100, 100))), None);
    assert_eq!(cost_ms(700, &[(1000, THERMAL, 100, 6); 4]), None);
}

#[test]
fn a_power_cap_is_a_finding_only_below_the_default_limit() {
    let steps = [(1500, POWER_CAP, 100, 100); 4];
    assert_eq!(cost_ms(700, &steps), None);
    assert_eq!(cost_ms(400, &steps), Some(25));
    let summary = json!(rows(&job(400, &steps).open(), View::Summary)).to_string();
    assert!(summary.contains("Tentative: GPU 5"), "{summary}");
    assert!(summary.contains("lowered from 700 W to 400 W"), "{summary}");
}
