//! GPU work in a schedule, against what the stand-in for CUDA wrote down.

use std::process::Command;

use profd_capture::model::{Event, GpuWork};
use profd_tests::standin::{Cuda, Standin, TrueWork, Truth, demangled};
use profd_tests::{Job, Results, Scratch, profctl};

use crate::{KEPT, ON_TRAIN_STEP, SCHEDULE};

/// Exactly the operations that those steps launched, each in its step, to the nanosecond and byte.
fn assert_operations_of(steps: &[u64], results: &Results, truth: &Truth) {
    let mut kept: Vec<_> = (results.events())
        .filter_map(|event| match event {
            Event::GpuOp(op) => Some(op),
            _ => None,
        })
        .map(|op| {
            let what = match op.work {
                GpuWork::Kernel {
                    name, grid, block, ..
                } => format!("{name} {grid:?} {block:?}"),
                GpuWork::Copy { bytes, .. } => format!("copy {bytes}"),
                GpuWork::Memset { bytes } => format!("memset {bytes}"),
            };
            (
                op.place.step.unwrap().number,
                op.stream,
                op.end_ns - op.start_ns,
                what,
            )
        })
        .collect();
    let mut launched: Vec<_> = (truth.operations.iter())
        .filter(|op| op.step.is_some_and(|step| steps.contains(&step)))
        .map(|op| {
            let what = match &op.work {
                TrueWork::Kernel {
                    name, grid, block, ..
                } => format!("{} {grid:?} {block:?}", demangled(name)),
                TrueWork::Copy { bytes, .. } => format!("copy {bytes}"),
                TrueWork::Memset { bytes } => format!("memset {bytes}"),
            };
            (op.step.unwrap(), op.stream, op.end_ns - op.start_ns, what)
        })
        .collect();
    kept.sort();
    launched.sort();
    assert!(launched.len() >= steps.len());
    assert_eq!(kept, launched);
    assert_eq!(results.count("gpu_records_lost"), 0);
}

fn run(standin: &Standin, schedule: &str, arguments: &str) -> Scratch {
    let scratch = Scratch::default();
    let mut command = scratch.run_command(
        &format!("--strict {ON_TRAIN_STEP} {schedule}"),
        standin.job_path(),
        arguments,
    );
    Job::run(command.envs(standin.variables())).succeeded();
    scratch
}

#[test]
fn exactly_the_active_steps_operations_are_kept() {
    for cuda in Cuda::ALL {
        for (schedule, step_ms, steps) in [
            (SCHEDULE, 40, &KEPT[..]),
            // With no warmup, tracing has only the step before in which to start.
            ("--wait 5 --warmup 0 --active 6", 150, &KEPT),
            ("--active 2", 40, &[0, 1]),
        ] {
            let standin = Standin::new(cuda);
            let scratch = run(
                &standin,
                schedule,
                &format!("--steps 14 --step-ms {step_ms}"),
            );
            assert_operations_of(steps, &scratch.results(), &standin.truth());
        }
    }
}

#[test]
fn work_of_the_last_steps_is_kept_when_the_job_exits() {
    let standin = Standin::new(Cuda::V13);
    let scratch = run(&standin, "", "--steps 3");
    assert_operations_of(&[0, 1, 2], &scratch.results(), &standin.truth());
}

#[test]
fn nothing_is_traced_early_in_a_long_wait_or_between_cycles() {
    let standin = Standin::new(Cuda::V13);
    let scratch = run(
        &standin,
        "--wait 50 --warmup 10 --active 2 --repeat 2",
        "--steps 125 --step-ms 20",
    );
    let truth = standin.truth();
    assert_operations_of(&[60, 61, 122, 123], &scratch.results(), &truth);
    let is_quiet = |step: u64| step < 45 || (95..107).contains(&step);
    let traced = truth.operations.iter().filter(|op| op.traced);
    let mut steps = Vec::from_iter(traced.filter_map(|op| op.step));
    steps.dedup();
    assert!(!steps.iter().copied().any(is_quiet), "{steps:?}");
    // Until then `run` only follows graphs, which takes no activity and no callback at a launch.
    let starts_tracing = |name: &str| ["cuptiActivityEnable", "cuptiEnableDomain"].contains(&name);
    let first = (truth.cupti_calls.iter()).find(|call| starts_tracing(&call.name));
    assert!(first.unwrap().time_ns > truth.steps[45].start_ns);
}

#[test]
fn a_job_prepared_by_env_is_recorded_later_and_shows_in_perfetto() {
    for cuda in Cuda::ALL {
        let (standin, scratch) = (Standin::new(cuda), Scratch::default());
        let exports = Job::run(&mut profctl("env")).succeeded().stdout;
        let mut shell = Command::new("sh");
        shell.arg("-c").arg(format!(
            "{exports} exec \"$0\" --steps 14 --step-ms 60 --wait-before 0"
        ));
        let mut job = Job::start(shell.arg(standin.job_path()).envs(standin.variables()));
        job.expect("waiting");
        let recorder = scratch.start_recording(&job, &format!("{ON_TRAIN_STEP} {SCHEDULE}"));
        job.go();
        let summary = recorder.finish().succeeded().stdout;
        job.finish().succeeded();

        let (results, truth) = (scratch.results(), standin.truth());
        assert_operations_of(&KEPT, &results, &truth);
        assert!(summary.contains("GPU"), "{summary}");
        let [errors, arrows] = results.query(
            "trace.pftrace",
            [
                "select name from stats where severity in ('error', 'data_loss') and value > 0",
                "select count(*) as n, min(gpu.ts - launch.ts) as soonest from flow \
             join slice launch on slice_out = launch.id join slice gpu on slice_in = gpu.id",
            ],
        );
        assert_eq!(errors, [] as [serde_json::Value; 0]);
        assert_eq!(arrows[0]["n"], results.count("gpu_records"));
        assert!(arrows[0]["soonest"].as_i64().unwrap() > 0);
    }
}

#[test]
fn a_cuda_job_without_the_library_gets_the_cpu_side_and_advice() {
    let (standin, scratch) = (Standin::new(Cuda::V13), Scratch::default());
    let mut job = Job::start(standin.job().args(["--steps", "100000"]));
    job.expect("ready");
    scratch
        .record(&job, &format!("{ON_TRAIN_STEP} {SCHEDULE}"))
        .succeeded()
        .said("profctl env");
    assert_eq!(scratch.results().count("gpu_records"), 0);
}
