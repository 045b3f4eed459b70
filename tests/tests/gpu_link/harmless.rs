//! The job comes first.

use std::fs;

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use profd::gpu::{self, LinkEvent};
use profd_tests::standin::{Cuda, Standin};

use crate::rig::{Job, Recording, await_unsubscription, eventually, now_ns};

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
        eventually("CUPTI is free", || job.ask("other-profiler 1") == 0);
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
        eventually("enough windows end well", || {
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
    assert_eq!(descriptors(&job).len(), at_first);
    Recording::started(&job).close();
    job.finish();
}

#[test]
fn a_killed_job_has_flushed_by_itself() {
    let standin = Standin::new(Cuda::V13);
    let mut job = Job::prepared(&mut standin.job());
    let mut recording = Recording::started(&job);
    job.steps(1);
    while recording.operations.len() + recording.calls.len() < 16 {
        recording.until(|_| true);
    }
    kill(Pid::from_raw(job.child.id() as i32), Signal::SIGKILL).unwrap();
    recording.await_closed();
    recording.assert_holds_steps(&standin, &[0]);
}

#[test]
fn descriptors_that_the_job_has_taken_over_are_left_to_it() {
    let standin = Standin::new(Cuda::V13);
    let mut job = Job::prepared(&mut standin.job());
    let mut recording = Recording::started(&job);
    // Stopped, so that the stand-in is not writing its truth through a descriptor meanwhile.
    recording.set_tracing(false);
    await_unsubscription(&standin);
    job.ask("replace-descriptors 8");
    recording.close();
    eventually("the library's thread ends", || {
        fs::read_dir(format!("/proc/{}/task", job.child.id()))
            .unwrap()
            .count()
            == 2
    });
    assert_eq!(
        descriptors(&job)
            .iter()
            .filter(|target| *target == "/dev/null")
            .count(),
        8
    );
    job.finish();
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
        eventually("the job sleeps", || {
            fs::read_to_string(&call)
                .unwrap()
                .starts_with(&format!("{awaited} "))
        });
        recording.set_tracing(false);
        recording.link().release();
        recording.until(|event| *event == LinkEvent::Released);
        assert_eq!(
            standin.truth().count_cupti_calls("cuptiFinalize"),
            finalizations
        );
        assert_eq!(recording.problems, problems);
    }
}
