use profd_tests::{Job, Results, Scratch};

use crate::{MILLISECOND, number, row};

const STEPS: &str = "--step-on symbol:train_step --wait 1 --warmup 1 --active 3";

/// Some sandboxes' kernels now and then report no switch to a thread, to perf either. The count up to its
/// next reading is then missing, from one step and one call at most, and profd must say so.
fn lost_readings(results: &Results) -> u64 {
    let lost = results.count("counter_readings_lost");
    assert!(lost < 3, "a reading is lost in every step: {lost}");
    lost
}

/// Step n touches 1000 (n + 1) pages.
fn assert_faults_of_steps(results: &Results, column: &str) {
    assert_eq!(results.step_numbers(), [2, 3, 4]);
    let (steps, mut short) = (results.rows("steps"), 0);
    for (step, pages) in steps.iter().zip([3000, 4000, 5000]) {
        assert!(number(step, column) < pages + 20, "{step}");
        short += u64::from(number(step, column) < pages);
    }
    assert!(short <= lost_readings(results), "{steps:#?}");
}

#[test]
fn counters_are_given_for_each_step_and_each_call() {
    let scratch = Scratch::default();
    let program = scratch.compile("calls.cc", "");
    let options = format!("{STEPS} --trace-fn counted_* --counters page-faults,task-clock,cs");
    scratch.run(&options, program, "steps").succeeded();
    let results = scratch.results();

    assert_faults_of_steps(&results, "page-faults");
    let (calls, lost) = (results.rows("calls"), lost_readings(&results));
    let (faults, burnt_ns) = (12_000 - 5000 * lost, (29 - 10 * lost) * MILLISECOND);
    for (name, column, range) in [
        ("counted_toucher", "page-faults", faults..12_010),
        ("counted_burner", "page-faults", 0..1),
        ("counted_burner", "task-clock", burnt_ns + 1..u64::MAX),
        ("counted_sleeper", "task-clock", 0..15 * MILLISECOND),
        ("counted_sleeper", "cs", 3 - lost..u64::MAX),
    ] {
        let row = row(&calls, name);
        assert!(range.contains(&number(row, column)), "{column}: {row}");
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
    assert_faults_of_steps(&results, "faults");
    assert!(results.rows("steps")[0]["iTLB-stores"].is_null());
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
