//! What real releases of CUPTI are known to do wrong, and captures that began before tracing did.

use profd_tests::now_ns;
use profd_tests::standin::{Cuda, Standin};

use crate::rig::{Job, Recording};

#[test]
fn a_release_that_harms_jobs_is_refused_unless_it_is_trusted() {
    let standin = Standin::new(Cuda::V13);
    let mut command = standin.job();
    let mut job = Job::prepared(command.env("STANDIN_API_VERSION", "130000"));
    Recording::open(job.child.id(), true).await_problem("gpu_cupti_harmful");
    job.steps(1);
    job.finish();
    let calls = standin.truth().cupti_calls;
    assert_eq!(
        Vec::from_iter(calls.iter().map(|call| &call.name)),
        ["cuptiSubscribe", "cuptiGetVersion", "cuptiUnsubscribe"]
    );

    let job = Job::prepared(command.env("PROFD_TRUST_CUPTI", "1"));
    Recording::started(&job).close();
    job.finish();
}

#[test]
fn a_cupti_that_quits_is_reported_and_left_alone_until_the_next_window() {
    let standin = Standin::new(Cuda::V13);
    let mut job = Job::prepared(&mut standin.job());
    let mut recording = Recording::started(&job);
    job.steps(1);
    recording.settle(now_ns());
    job.ask("fatal-error 8");
    recording.await_problem("gpu_cupti_quit");
    job.steps(1);
    recording.release();
    for call in ["cuptiActivityDisable", "cuptiUnsubscribe", "cuptiFinalize"] {
        assert_eq!(standin.truth().count_cupti_calls(call), 0, "{call}");
    }
    recording.set_tracing(true);
    recording.await_start();
    job.steps(1);
    recording.settle(now_ns());
    recording.assert_holds_steps(&standin, &[0, 2]);
    job.finish();
}

#[test]
fn first_records_with_early_times_move_no_others() {
    let standin = Standin::new(Cuda::V13);
    let mut job = Job::prepared(standin.job().env("STANDIN_EARLY_RECORDS", "3"));
    let mut recording = Recording::started(&job);
    job.steps(4);
    recording.settle(now_ns());
    let truth = standin.truth();
    let is_moved = |true_one: &&profd_tests::standin::TrueOperation| {
        let mut found = recording.operations.iter();
        let found = found.find(|op| op.correlation == true_one.correlation);
        found.unwrap().start_ns.abs_diff(true_one.start_ns) > 2_000
    };
    assert_eq!(truth.operations.iter().filter(is_moved).count(), 3);
    assert_eq!(recording.counts["gpu_records_skewed"], 3);
}

#[test]
fn work_that_seems_to_outlast_its_synchronisation_is_counted() {
    for (skew_ms, is_counted) in [("0", false), ("-10", true)] {
        let standin = Standin::new(Cuda::V13);
        let mut job = Job::prepared(standin.job().env("STANDIN_SKEW_MS", skew_ms));
        let mut recording = Recording::started(&job);
        for _ in 0..8 {
            job.steps(1);
            job.ask("synchronize");
        }
        recording.settle(now_ns());
        assert_eq!(
            recording.counts.contains_key("gpu_records_skewed"),
            is_counted
        );
    }
}

#[test]
fn graph_nodes_with_stale_ids_are_kept_in_each_recording_and_no_launch_seems_lost() {
    let standin = Standin::new(Cuda::V13);
    let mut job = Job::prepared(standin.job().env("STANDIN_STALE_GRAPH_IDS", "1"));
    for _ in 0..3 {
        let mut recording = Recording::started(&job);
        job.ask("graph 3");
        job.ask("synchronize");
        recording.settle(now_ns());
        assert_eq!((recording.operations.len(), recording.counts.len()), (3, 0));
        recording.close();
    }
    job.finish();
}

#[test]
fn a_large_graph_after_a_pause_keeps_every_node() {
    let standin = Standin::new(Cuda::V13);
    let mut job = Job::prepared(&mut standin.job());
    let mut recording = Recording::started(&job);
    job.ask("graph 2000");
    job.ask("synchronize");
    recording.settle(now_ns());
    assert_eq!(
        (recording.operations.len(), recording.counts.len()),
        (2000, 0)
    );
}

#[test]
fn cupti_is_not_finalized_in_a_capture_that_began_before_the_window() {
    // The steps launch into the capture on stream 7, and run work on other streams.
    for steps in [0, 2] {
        let standin = Standin::new(Cuda::V13);
        let mut job = Job::prepared(&mut standin.job());
        job.ask("begin-capture 7");
        let mut recording = Recording::started(&job);
        job.steps(steps);
        recording.settle(now_ns());
        recording.release();
        assert_eq!(standin.truth().count_cupti_calls("cuptiFinalize"), 0);
        assert_eq!(recording.problems, ["gpu_slowdown_may_remain"]);

        recording.set_tracing(true);
        recording.await_start();
        job.steps(steps);
        job.ask("end-capture 7");
        recording.release();
        // With no launch the capture was never seen, and its end is proof that none is open.
        let finalizations = standin.truth().count_cupti_calls("cuptiFinalize");
        assert_eq!(finalizations, usize::from(steps == 0));
        job.finish();
    }
}

#[test]
fn launches_into_a_capture_that_began_before_the_window_are_not_awaited() {
    for cuda in Cuda::ALL {
        let standin = Standin::new(cuda);
        let mut job = Job::prepared(&mut standin.job());
        job.ask("begin-capture 7");
        let mut recording = Recording::started(&job);
        job.steps(2);
        recording.settle(now_ns());
        assert_eq!((recording.operations.len(), recording.counts.len()), (8, 0));
    }
}
