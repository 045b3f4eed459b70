//! The job's own profiler works before, inside and after a recording.

use std::process::Command;

use profd_tests::now_ns;
use profd_tests::standin::{Cuda, Standin};

use crate::rig::{Job, Recording};

/// The values of `profiler_style` in `standin.h`.
const EARLY_KINETO: u32 = 1;
const LATER_KINETO: u32 = 2;
const XLA: u32 = 3;
const KERNELS_IN_A_STEP: i32 = 3;

/// The profiler is bound before `cuInit`, as PyTorch is.
fn with_profiler(standin: &Standin, library: &str) -> Command {
    let mut command = standin.job();
    command.env("LD_PRELOAD", standin.built(library));
    command
}

/// How many whole kernels the job's profiler sees of one step.
fn profile_a_step(job: &mut Job, style: u32) -> i32 {
    assert_eq!(job.ask(&format!("job_profiler_start {style}")), 0);
    job.steps(1);
    job.ask("job_profiler_stop");
    job.ask("job_profiler_collect")
}

#[test]
fn a_profiler_that_starts_inside_a_window_works_and_what_came_before_is_kept() {
    let libraries = ["libjob_profiler.so", "libjob_profiler_lazy.so", ""];
    for cuda in Cuda::ALL {
        for style in [EARLY_KINETO, LATER_KINETO, XLA] {
            for library in libraries {
                let standin = Standin::new(cuda);
                // With no library named, the job loads it only when it starts its profiler.
                let mut job = Job::prepared(&mut match library {
                    "" => standin.job(),
                    _ => with_profiler(&standin, library),
                });
                let mut recording = Recording::started(&job);
                job.steps(1);
                assert_eq!(job.ask(&format!("job_profiler_start {style}")), 0);
                recording.await_problem("gpu_gave_way");
                job.steps(1);
                recording.release();
                job.steps(1);
                job.ask("job_profiler_stop");
                let seen = job.ask("job_profiler_collect");
                assert_eq!(seen, 2 * KERNELS_IN_A_STEP, "{cuda:?} {style} {library}");
                recording.assert_holds_steps(&standin, &[0]);
                assert_eq!(profile_a_step(&mut job, style), KERNELS_IN_A_STEP);
                job.finish();
            }
        }
    }
}

#[test]
fn a_profiler_works_after_a_window() {
    for cuda in Cuda::ALL {
        for style in [EARLY_KINETO, LATER_KINETO, XLA] {
            let standin = Standin::new(cuda);
            let mut job = Job::prepared(&mut with_profiler(&standin, "libjob_profiler.so"));
            let mut recording = Recording::started(&job);
            job.steps(1);
            recording.release();
            assert_eq!(profile_a_step(&mut job, style), KERNELS_IN_A_STEP);
            assert!(!recording.problems.contains(&"gpu_gave_way"));
            job.finish();
        }
    }
}

#[test]
fn a_profiler_that_runs_without_subscribing_is_left_alone_and_named() {
    let standin = Standin::new(Cuda::V13);
    let mut job = Job::prepared(&mut with_profiler(&standin, "libjob_profiler.so"));
    job.ask(&format!("job_profiler_start {LATER_KINETO}"));
    job.steps(1);
    let mut recording = Recording::open(job.child.id(), true);
    recording.await_problem("gpu_other_profiler");
    recording.release();
    assert_eq!(standin.truth().count_cupti_calls("cuptiSubscribe"), 0);
    job.steps(1);
    job.ask("job_profiler_stop");
    assert_eq!(job.ask("job_profiler_collect"), 2 * KERNELS_IN_A_STEP);
}

#[test]
fn the_newest_cupti_tells_of_a_profiler_whose_start_was_not_seen() {
    let standin = Standin::new(Cuda::Newest);
    // libcupti comes with the profiler, after `cuInit`.
    let mut job = Job::prepared(standin.job().arg("--no-cupti"));
    job.ask(&format!("job_profiler_start {LATER_KINETO}"));
    job.steps(1);
    let mut recording = Recording::open(job.child.id(), true);
    recording.await_problem("gpu_other_profiler");
    job.ask("job_profiler_stop");
    assert_eq!(job.ask("job_profiler_collect"), KERNELS_IN_A_STEP);
}

#[test]
fn a_window_after_a_profiler_is_true_and_leaves_its_results_whole() {
    for is_collected in [true, false] {
        let standin = Standin::new(Cuda::V13);
        let mut job = Job::prepared(&mut with_profiler(&standin, "libjob_profiler.so"));
        job.ask(&format!("job_profiler_start {LATER_KINETO}"));
        job.steps(1);
        job.ask("job_profiler_stop");
        if is_collected {
            job.ask("job_profiler_collect");
        }
        let mut recording = Recording::started(&job);
        job.steps(1);
        recording.settle(now_ns());
        recording.release();
        assert_eq!(recording.operations.len(), 8);
        assert_eq!(job.ask("job_profiler_collect"), KERNELS_IN_A_STEP);
        job.finish();
    }
}
