//! What is recorded.

use std::process::Command;

use profd::gpu::{self, LinkEvent};
use profd_tests::standin::{Cuda, Standin};
use profd_tests::{eventually, now_ns};

use crate::rig::{Job, Recording, assert_is_true};

#[test]
fn a_run_is_recorded_exactly_from_its_first_launch_to_its_exit() {
    for cuda in Cuda::EVERY_LAYOUT {
        let standin = Standin::new(cuda);
        let environment = gpu::environment(true).unwrap();
        let mut job = Job::spawn(
            standin
                .job()
                .envs(environment.variables)
                .args(["--steps=40", "--step-ms=0"]),
        );
        let mut recording = Recording::open(job.child.id(), true);
        job.await_script();
        job.finish();
        recording.await_closed();
        recording.assert_holds_steps(&standin, &Vec::from_iter(0..40));
        let expected: &[&str] = if matches!(cuda, Cuda::V11 | Cuda::V12) {
            &["gpu_slowdown_may_remain"]
        } else {
            &[]
        };
        assert_eq!(recording.problems, expected);
    }
}

#[test]
fn nvidias_own_walker_agrees_with_the_standins_buffers() {
    for cuda in Cuda::ALL {
        let standin = Standin::new(cuda);
        let dump = tempfile::NamedTempFile::new().unwrap();
        let mut job = Job::prepared(standin.job().env("STANDIN_DUMP", dump.path()));
        let _recording = Recording::started(&job);
        job.steps(20);
        job.ask("synchronize");
        job.finish();
        let kinds = standin.walk_with_real_cupti(dump.path());
        let count = |kind| kinds.iter().filter(|&&found| found == kind).count();
        // Copies, memsets, runtime calls, devices, kernels, peer copies and waits.
        assert_eq!(
            [1, 2, 5, 8, 10, 22, 38].map(count),
            [60, 20, 141, 2, 60, 20, 1]
        );
        // The library may ask the driver for the two devices' names.
        assert!((20..=22).contains(&count(4)));
    }
}

#[test]
fn settling_waits_for_work_that_runs_long_after_its_launch() {
    for (cuda, has_late_records) in [(Cuda::V12, false), (Cuda::V13, false), (Cuda::V13, true)] {
        let standin = Standin::new(cuda);
        let mut command = standin.job();
        command
            .env("STANDIN_LATENCY_MS", "1500")
            .envs(has_late_records.then_some(("STANDIN_LATE_RECORDS", "1")));
        let mut job = Job::prepared(&mut command);
        let mut recording = Recording::started(&job);
        job.steps(3);
        recording.settle(now_ns());
        recording.assert_holds_steps(&standin, &[0, 1, 2]);
        job.finish();
    }
}

#[test]
fn settling_waits_for_a_call_in_progress() {
    let standin = Standin::new(Cuda::V13);
    let mut job = Job::prepared(standin.job().env("STANDIN_LATENCY_MS", "2000"));
    job.steps(1);
    let mut recording = Recording::started(&job);
    job.tell("synchronize");
    let through_ns = standin.truth().operations[0].start_ns - 500_000_000;
    recording.settle(through_ns);
    let has_come = recording
        .calls
        .iter()
        .any(|call| &*call.name == "cudaDeviceSynchronize");
    assert_eq!(job.line(), "0");
    // On a very busy machine the call may not have begun in time.
    assert!(has_come || standin.truth().calls.last().unwrap().start_ns > through_ns);
}

#[test]
fn a_job_whose_gpu_is_never_idle_settles_without_loss() {
    let standin = Standin::new(Cuda::V13);
    let mut job = Job::prepared(standin.job().env("STANDIN_LATENCY_MS", "500"));
    let mut recording = Recording::started(&job);
    job.steps(4);
    let through_ns = now_ns();
    job.tell("steps 1000000");
    recording.settle(through_ns);
    recording
        .operations
        .sort_by_key(|operation| operation.correlation);
    assert!(recording.operations.len() >= 32);
    for (operation, true_one) in recording
        .operations
        .iter()
        .zip(&standin.truth().operations[..32])
    {
        assert_is_true(operation, true_one);
    }
    assert!(recording.counts.is_empty() && recording.problems.is_empty());
}

#[test]
fn settling_gives_up_on_work_that_never_ends_and_counts_it() {
    let standin = Standin::new(Cuda::V13);
    let mut job = Job::prepared(standin.job().env("STANDIN_LATENCY_MS", "3600000"));
    let mut recording = Recording::started(&job);
    job.steps(1);
    recording.settle(now_ns());
    assert_eq!(recording.problems, ["gpu_unsettled"]);
    assert_eq!(recording.calls.len(), 8);
    assert_eq!(
        Vec::from_iter(recording.counts),
        [("gpu_records_untimed", 8)]
    );
    job.finish();
}

#[test]
fn repeated_windows_hold_their_own_steps_and_no_others() {
    for cuda in Cuda::ALL {
        let standin = Standin::new(cuda);
        let mut job = Job::prepared(&mut standin.job());
        let mut recording = Recording::open(job.child.id(), false);
        for window in 1..=3 {
            job.steps(2);
            recording.set_tracing(true);
            recording.await_start();
            job.steps(2);
            recording.settle(now_ns());
            recording.set_tracing(false);
            eventually(|| standin.truth().count_cupti_calls("cuptiUnsubscribe") == window);
        }
        recording.close();
        recording.assert_holds_steps(&standin, &[2, 3, 6, 7, 10, 11]);
        job.finish();
    }
}

#[test]
fn a_process_that_never_listens_settles_and_closes() {
    let job = Job::spawn(&mut Command::new("cat"));
    let mut recording = Recording::open(job.child.id(), true);
    recording.link().settle(7);
    assert_eq!(
        recording.until(|_| true),
        LinkEvent::Settled { through_ns: 7 }
    );
    job.finish();
    assert_eq!(recording.until(|_| true), LinkEvent::Closed);
}

#[test]
fn a_job_without_cupti_gets_one_from_the_loaders_path_or_the_variable() {
    for cuda in Cuda::EVERY_LAYOUT {
        for variable in ["LD_LIBRARY_PATH", "PROFD_CUPTI"] {
            let standin = Standin::new(cuda);
            let cupti = standin.cupti_path();
            let value = if variable == "PROFD_CUPTI" {
                &cupti
            } else {
                cupti.parent().unwrap()
            };
            let mut job = Job::prepared(standin.job().arg("--no-cupti").env(variable, value));
            let mut recording = Recording::started(&job);
            job.steps(1);
            recording.settle(now_ns());
            recording.assert_holds_steps(&standin, &[0]);
        }
    }
}

#[test]
fn a_missing_cupti_is_reported() {
    let standin = Standin::new(Cuda::V13);
    let mut job = Job::prepared(
        standin
            .job()
            .arg("--no-cupti")
            .env("PROFD_CUPTI", "/nonexistent"),
    );
    Recording::open(job.child.id(), true).await_problem("gpu_no_cupti");
    job.steps(1);
    job.finish();
}

#[test]
fn a_job_in_namespaces_of_its_own_is_reached() {
    assert!(
        nix::unistd::geteuid().is_root(),
        "making namespaces takes root"
    );
    let standin = Standin::new(Cuda::V13);
    let mut unshare = Command::new("unshare");
    unshare.args([
        "--net",
        "--pid",
        "--time",
        "--monotonic=1000",
        "--kill-child",
    ]);
    let mut job = Job::prepared(unshare.arg(standin.job_path()).envs(standin.variables()));
    let children =
        std::fs::read_to_string(format!("/proc/{0}/task/{0}/children", job.child.id())).unwrap();
    let mut recording = Recording::open(children.trim().parse().unwrap(), true);
    recording.await_start();
    let before_ns = now_ns();
    job.steps(1);
    let after_ns = now_ns();
    recording.settle(after_ns);
    assert_eq!((recording.operations.len(), recording.calls.len()), (8, 8));
    assert!(
        recording
            .calls
            .iter()
            .all(|call| call.tid == 1 && (before_ns..after_ns).contains(&call.start_ns))
    );
}

#[test]
fn a_python_job_with_two_threads_is_recorded() {
    const PROGRAM: &str = "
import ctypes, os, threading
cuda = ctypes.CDLL(os.environ['STANDIN_DRIVER'])
ctypes.CDLL(os.environ['STANDIN_CUPTI'])
cuda.cuInit(0)
print('ready', flush=True)
input()
def launch(stream):
    for i in range(500):
        cuda.standin_kernel(b'kernel_%d' % (i % 50), stream, 1000 + i, 1, 32)
threads = [threading.Thread(target=launch, args=(stream,)) for stream in (7, 8)]
for thread in threads: thread.start()
for thread in threads: thread.join()
cuda.standin_synchronize()
";
    let standin = Standin::new(Cuda::V13);
    let mut python = Command::new("python3");
    python
        .args(["-c", PROGRAM])
        .envs(standin.variables())
        .envs(gpu::environment(false).unwrap().variables);
    let mut job = Job::spawn(&mut python);
    assert_eq!(job.line(), "ready");
    let mut recording = Recording::started(&job);
    job.tell("");
    job.finish();
    recording.await_closed();
    let mut truth = standin.truth().operations;
    truth.sort_by_key(|operation| operation.correlation);
    recording
        .operations
        .sort_by_key(|operation| operation.correlation);
    assert_eq!(recording.operations.len(), 1000);
    for (operation, true_one) in recording.operations.iter().zip(&truth) {
        assert_is_true(operation, true_one);
    }
}

#[test]
fn an_empty_buffer_that_cupti_keeps_does_not_hold_up_settling() {
    let standin = Standin::new(Cuda::V13);
    let mut job = Job::prepared(standin.job().env("STANDIN_IDLE_BUFFER", "1"));
    let mut recording = Recording::started(&job);
    job.steps(1);
    recording.settle(now_ns());
    recording.assert_holds_steps(&standin, &[0]);
    assert!(recording.problems.is_empty());
}

#[test]
fn a_transfer_of_no_bytes_is_not_waited_for() {
    let standin = Standin::new(Cuda::V13);
    let mut job = Job::prepared(&mut standin.job());
    let mut recording = Recording::started(&job);
    job.ask("transfer 0");
    job.ask("transfer 1");
    recording.settle(now_ns());
    assert_eq!((recording.calls.len(), recording.operations.len()), (6, 3));
    assert_eq!(recording.counts.get("gpu_launches_without_record"), None);
}

#[test]
fn a_query_of_a_busy_stream_is_no_synchronisation() {
    for cuda in Cuda::ALL {
        let standin = Standin::new(cuda);
        let mut job = Job::prepared(standin.job().env("STANDIN_LATENCY_MS", "3600000"));
        let mut recording = Recording::started(&job);
        job.ask("transfer 1");
        job.ask("query 7");
        job.ask("query 8");
        job.finish();
        recording.await_closed();
        assert_eq!(recording.waits, 1, "{cuda:?}");
    }
}

#[test]
fn times_are_right_whatever_clock_cupti_has() {
    // A cycle counter, as torch.profiler leaves behind; WSL's clock; and one that changes after `cuInit`.
    for (mhz, settles) in [("2100", false), ("1000", false), ("1000", true)] {
        let standin = Standin::new(Cuda::V13);
        let environment = gpu::environment(true).unwrap();
        let mut command = standin.job();
        command
            .envs(environment.variables)
            .env("STANDIN_CLOCK_MHZ", mhz)
            .envs(settles.then_some(("STANDIN_CLOCK_SETTLES", "1")));
        let mut job = Job::spawn(command.args(["--steps=20", "--step-ms=5"]));
        let mut recording = Recording::open(job.child.id(), true);
        job.await_script();
        job.finish();
        recording.await_closed();
        let truth = standin.truth().operations;
        recording.operations.sort_by_key(|kept| kept.correlation);
        assert_eq!((recording.operations.len(), truth.len()), (160, 160));
        for (kept, true_one) in recording.operations.iter().zip(truth) {
            let true_ns = true_one.end_ns - true_one.start_ns;
            let error_ns = (kept.end_ns - kept.start_ns).abs_diff(true_ns);
            assert!(error_ns <= 2 + true_ns / 1000, "{mhz} MHz: {error_ns} ns");
            assert!(
                kept.start_ns.abs_diff(true_one.start_ns) < 100_000,
                "{mhz} MHz"
            );
        }
    }
}
