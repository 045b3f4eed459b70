//! The job comes first.

use std::fs;

use nix::sys::signal::Signal;
use profd::gpu::{self, LinkEvent};
use profd_tests::standin::{Cuda, Standin};
use profd_tests::{eventually, now_ns};

use crate::rig::{Job, Recording, await_unsubscription};

const CUPTI_IS_TAKEN: i32 = 39;

fn descriptors(job: &Job) -> Vec<String> {
    let entries = fs::read_dir(format!("/proc/{}/fd", job.child.id())).unwrap();
    let targets = entries.filter_map(|entry| fs::read_link(entry.unwrap().path()).ok());
    targets.map(|target| target.display().to_string()).collect()
}

#[test]
fn nothing_is_touched_without_a_session_that_traces() {
    for cuda in Cuda::ALL {
        let standin = Standin::new(cuda);
        let mut job = Job::prepared(&mut standin.job());
        assert_eq!(job.ask("nvtx"), 1);
        job.steps(1);
        let mut recording = Recording::open(job.child.id(), false);
        recording.until(|event| *event == LinkEvent::Connected);
        job.steps(1);
        recording.settle(now_ns());
        recording.close();
        job.finish();
        let truth = standin.truth();
        assert_eq!((truth.operations.len(), truth.cupti_calls.len()), (16, 0));
    }
}

#[test]
fn cuinit_waits_only_while_the_session_exists_and_not_for_ever() {
    let standin = Standin::new(Cuda::V13);
    let environment = gpu::environment(true).unwrap();
    let run = || {
        assert!(
            standin
                .job()
                .envs(environment.variables.clone())
                .arg("--steps=1")
                .output()
                .unwrap()
                .status
                .success()
        )
    };
    run();
    drop(environment.hold);
    run();
    let durations = standin.truth().init_durations_ns;
    // The limit is two seconds.
    assert_eq!(
        Vec::from_iter(durations.iter().map(|&ns| ns >= 2_000_000_000)),
        [true, false]
    );
}

#[test]
fn another_profiler_can_subscribe_after_a_window() {
    for cuda in Cuda::ALL {
        let standin = Standin::new(cuda);
        let mut job = Job::prepared(&mut standin.job());
        let mut recording = Recording::started(&job);
        job.steps(1);
        assert_eq!(job.ask("other-profiler 1"), CUPTI_IS_TAKEN);
        recording.close();
        await_unsubscription(&standin);
        eventually(|| job.ask("other-profiler 1") == 0);
        job.steps(1);
        let maps = fs::read_to_string(format!("/proc/{}/maps", job.child.id())).unwrap();
        assert!(!maps.contains("profd-ring"));
        job.finish();
        assert!(
            standin
                .truth()
                .operations
                .iter()
                .all(|operation| operation.traced == (operation.step == Some(0)))
        );
    }
}

#[test]
fn cupti_is_finalized_where_that_is_safe_and_works_again_afterwards() {
    for (cuda, finalizations) in [(Cuda::V12, 0), (Cuda::V13, 2)] {
        let standin = Standin::new(cuda);
        let mut job = Job::prepared(&mut standin.job());
        job.tell("steps 1000000");
        let mut windows = 0;
        // Finalizing needs a CUDA call soon after the window, which a starved job may not make.
        eventually(|| {
            let mut recording = Recording::started(&job);
            recording.until(|event| matches!(event, LinkEvent::Records(records) if !records.operations.is_empty()));
            recording.close();
            windows += 1;
            windows >= 3 && standin.truth().count_cupti_calls("cuptiFinalize") >= finalizations
        });
    }
}

#[test]
fn another_profiler_is_left_alone_and_named() {
    for cuda in Cuda::ALL {
        let standin = Standin::new(cuda);
        let mut job = Job::prepared(&mut standin.job());
        assert_eq!(job.ask("other-profiler 1"), 0);
        let mut recording = Recording::open(job.child.id(), true);
        recording.await_problem("gpu_other_profiler");
        job.steps(1);
        recording.settle(now_ns());
        assert_eq!(standin.truth().cupti_calls.len(), 1);

        assert_eq!(job.ask("other-profiler 0"), 0);
        recording.set_tracing(false);
        recording.set_tracing(true);
        recording.await_start();
        job.steps(1);
        recording.settle(now_ns());
        recording.assert_holds_steps(&standin, &[1]);
    }
}

#[test]
fn fork_signals_and_exit_leave_the_job_and_the_recording_whole() {
    for cuda in Cuda::ALL {
        let standin = Standin::new(cuda);
        let mut job = Job::prepared(&mut standin.job());
        let mut recording = Recording::started(&job);
        job.steps(1);
        assert_eq!(job.ask("fork"), 0);
        assert_eq!(job.ask("signal"), Signal::SIGUSR1 as i32);
        job.steps(1);
        job.ask("synchronize");
        job.finish();
        recording.await_closed();
        recording.assert_holds_steps(&standin, &[0, 1]);
    }
}

#[test]
fn exec_closes_the_link_and_leaves_no_descriptor() {
    let standin = Standin::new(Cuda::V13);
    let mut job = Job::prepared(&mut standin.job());
    let at_first = descriptors(&job).len();
    let mut recording = Recording::started(&job);
    job.steps(1);
    job.tell("exec");
    job.await_script();
    recording.await_closed();
    assert!(recording.problems.is_empty());
    assert_eq!(descriptors(&job).len(), at_first);
    Recording::started(&job).close();
    job.finish();
}

#[test]
fn descriptors_that_the_job_has_taken_over_are_left_to_it() {
    let standin = Standin::new(Cuda::V13);
    let mut job = Job::prepared(&mut standin.job());
    let mut recording = Recording::started(&job);
    // Closed, so that the stand-in is not writing its truth through a descriptor meanwhile.
    recording.close();
    let pipes = |job: &Job| {
        descriptors(job)
            .iter()
            .filter(|name| name.starts_with("pipe:"))
            .count()
    };
    assert_eq!(job.ask("replace-descriptors 8"), 0);
    let mut recording = Recording::started(&job);
    job.steps(1);
    recording.settle(now_ns());
    recording.assert_holds_steps(&standin, &[0]);
    // The standard streams are pipes too.
    assert_eq!(pipes(&job), 3 + 8);
    job.finish();
}

#[test]
fn a_job_that_closes_the_librarys_sockets_is_reported_and_recorded_again() {
    for cuda in Cuda::ALL {
        let standin = Standin::new(cuda);
        let mut job = Job::prepared(&mut standin.job());
        let mut recording = Recording::started(&job);
        for _ in 0..2 {
            job.steps(1);
            recording.settle(now_ns());
            job.ask("close-sockets");
            recording.await_problem("gpu_interrupted");
            recording.await_start();
        }
        job.steps(1);
        recording.settle(now_ns());
        let kept = Vec::from_iter(recording.operations.iter().filter(|op| op.stack.is_some()));
        assert_eq!((kept.len(), recording.counts.len()), (24, 0));
        job.finish();
        recording.await_closed();
        recording
            .problems
            .retain(|&kind| kind != "gpu_slowdown_may_remain");
        assert_eq!(recording.problems, ["gpu_interrupted"; 2]);
    }
}

#[test]
fn a_job_whose_calls_always_overlap_is_finalized() {
    let standin = Standin::new(Cuda::V13);
    let mut command = standin.scenes("overlapping 8 ready 0 line 0");
    let mut job = Job::spawn(command.envs(gpu::environment(false).unwrap().variables));
    assert_eq!(job.line(), "ready");
    let mut recording = Recording::started(&job);
    // Until every thread is in a call that the library has seen begin.
    while recording.operations.len() < 32 {
        recording.until(|_| true);
    }
    recording.release();
    assert_eq!(standin.truth().count_cupti_calls("cuptiFinalize"), 1);
    assert!(recording.problems.is_empty());
}

#[test]
fn an_idle_job_is_finalized_and_one_that_is_stuck_in_a_call_is_reported() {
    for (command, finalizations, problems) in [
        ("steps 0", 1, &[][..]),
        ("synchronize", 0, &["gpu_slowdown_may_remain"]),
    ] {
        let standin = Standin::new(Cuda::V13);
        let mut job = Job::prepared(standin.job().env("STANDIN_LATENCY_MS", "3600000"));
        let mut recording = Recording::started(&job);
        job.steps(1);
        job.tell(command);
        let call = format!("/proc/{}/syscall", job.child.id());
        let awaited = if finalizations == 0 {
            nix::libc::SYS_clock_nanosleep
        } else {
            nix::libc::SYS_read
        };
        eventually(|| {
            fs::read_to_string(&call)
                .unwrap()
                .starts_with(&format!("{awaited} "))
        });
        recording.release();
        assert_eq!(
            standin.truth().count_cupti_calls("cuptiFinalize"),
            finalizations
        );
        assert_eq!(recording.problems, problems);
    }
}

#[test]
fn cupti_is_not_finalized_while_a_graph_is_being_captured() {
    let standin = Standin::new(Cuda::V13);
    let mut job = Job::prepared(&mut standin.job());
    let mut recording = Recording::started(&job);
    job.ask("begin-capture 7");
    recording.release();
    assert_eq!(standin.truth().count_cupti_calls("cuptiFinalize"), 0);
    assert_eq!(recording.problems, ["gpu_slowdown_may_remain"]);

    job.ask("end-capture 7");
    recording.set_tracing(true);
    recording.await_start();
    job.ask("begin-capture 7");
    job.ask("end-capture 7");
    recording.release();
    // A job that has just captured a graph may begin the next at any time.
    assert_eq!(standin.truth().count_cupti_calls("cuptiFinalize"), 0);

    recording.set_tracing(true);
    recording.await_start();
    job.steps(1);
    recording.release();
    assert_eq!(standin.truth().count_cupti_calls("cuptiFinalize"), 1);
    job.finish();
}

#[test]
fn a_job_can_ask_that_cupti_is_never_finalized() {
    for (value, finalizations) in [("1", 0), ("0", 1)] {
        let standin = Standin::new(Cuda::V13);
        let mut job = Job::prepared(standin.job().env("PROFD_KEEP_CUPTI", value));
        let mut recording = Recording::started(&job);
        job.steps(1);
        recording.release();
        let truth = standin.truth();
        assert_eq!(truth.count_cupti_calls("cuptiUnsubscribe"), 1);
        assert_eq!(truth.count_cupti_calls("cuptiFinalize"), finalizations);
        job.finish();
    }
}
