use std::ops::Range;

use profd_tests::{Job, Results, Scratch};

use crate::{MILLISECOND, number, row};

const STEPS: &str = "--step-on symbol:train_step --wait 1 --warmup 1 --active 3";

/// Whether a count is in a range. Some sandboxes' kernels now and then report no switch to a thread, to
/// perf either. The count up to its next reading is then missing, and profd must say so.
fn bounds(results: &Results) -> impl Fn(u64, Range<u64>) -> bool {
    let lost = results.count("counter_readings_lost");
    assert!(lost < 3, "a reading is lost in every step: {lost}");
    move |count, range| count < range.end && (count >= range.start || lost > 0)
}

#[test]
fn counters_are_given_for_each_step_and_each_call() {
    let scratch = Scratch::default();
    let program = scratch.compile("calls.cc", "");
    let options = format!("{STEPS} --trace-fn counted_* --counters page-faults,task-clock,cs");
    scratch.run(&options, program, "steps").succeeded();
    let results = scratch.results();

    let is_within = bounds(&results);
    let steps = results.rows("steps");
    assert_eq!(results.step_numbers(), [2, 3, 4]);
    for (step, pages) in steps.iter().zip([3000, 4000, 5000]) {
        let faults = number(step, "page-faults");
        assert!(is_within(faults, pages..pages + 20), "{step}");
    }
    let calls = results.rows("calls");
    for (name, column, range) in [
        ("counted_toucher", "page-faults", 12_000..12_010),
        ("counted_burner", "page-faults", 0..1),
        ("counted_burner", "task-clock", 29 * MILLISECOND..u64::MAX),
        ("counted_sleeper", "task-clock", 0..15 * MILLISECOND),
        ("counted_sleeper", "cs", 3..u64::MAX),
    ] {
        let row = row(&calls, name);
        assert!(is_within(number(row, column), range), "{column}: {row}");
    }
}

#[test]
fn a_counter_that_is_unknown_or_missing_is_named() {
    let scratch = Scratch::default();
    let program = scratch.compile("calls.cc", "");
    let mut unknown = scratch.run_command("--counters faults,cylces", &program, "steps");
    let refused = Job::run(&mut unknown).exited(2);
    refused.said("\"cylces\"").said("cycles");

    // The kernel has no such cache event for any CPU.
    let options = format!("{STEPS} --counters iTLB-stores,faults");
    let recorded = scratch.run(&options, &program, "steps").succeeded();
    recorded.said("missing: iTLB-stores");
    let results = scratch.results();
    let step = &results.rows("steps")[0];
    assert!(bounds(&results)(number(step, "faults"), 3000..3020));
    assert!(step["iTLB-stores"].is_null());
}

#[test]
fn resident_memory_is_given_for_each_step() {
    let scratch = Scratch::default();
    let program = scratch.compile("calls.cc", "");
    (scratch.run(&format!("{STEPS} --profile-memory"), program, "steps")).succeeded();
    let results = scratch.results();
    let rows = results.rows("memory");
    assert_eq!(
        Vec::from_iter(rows.iter().map(|row| number(row, "step"))),
        [2, 3, 4]
    );
    // Step n leaves 1000 (n + 1) more pages touched, and each page is counted soon after.
    let page_size: u64 = scratch.shell("getconf PAGESIZE").trim().parse().unwrap();
    let pages = |step: usize| number(&rows[step - 2], "bytes") / page_size;
    assert!((6000..16_000).contains(&pages(2)), "{rows:#?}");
    assert!(pages(4) >= 14_500 && pages(4) >= pages(3), "{rows:#?}");
    let query = "select max(value) as most from counter join counter_track on track_id = counter_track.id \
                 where name like '%esident%'";
    let [track] = results.query("trace.pftrace", [query]);
    assert_eq!(track[0]["most"].as_f64(), rows[2]["peak_bytes"].as_f64());
}
