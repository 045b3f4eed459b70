//! `--step-on profiler`: the job's cudaProfilerStart and cudaProfilerStop open and close the window.

use profd_tests::standin::Cuda;

use crate::markers::assert_steps_are_true;
use crate::rig::Rig;

#[test]
fn each_range_is_a_step_and_nothing_else_is_kept() {
    for (cuda, options, steps) in [
        (Cuda::V13, "", &[0, 1, 2, 3][..]),
        (Cuda::V12, "--gpu-only", &[0, 1, 2, 3]),
        (Cuda::V13, "--wait 1 --active 2", &[1, 2]),
        (Cuda::V13, "--wait 1 --active 1 --repeat 2", &[1, 3]),
    ] {
        let rig = Rig::with(cuda);
        let finished = rig.run(&format!("--step-on profiler {options}"), "profiler 4");
        assert!(!finished.succeeded().stderr.contains("not whole"));
        let results = rig.scratch.results();
        assert_eq!(results.step_numbers(), steps, "{options}");
        assert_steps_are_true(&rig, steps);
        assert!(!rig.standin.truth().operations[0].traced);
        if options != "--gpu-only" {
            let folded = results.folded("cpu");
            assert!(folded.of("inside_range") > 0);
            assert_eq!(folded.of("outside_range"), 0);
        }
    }
}

#[test]
fn a_running_job_is_recorded_until_its_range_ends() {
    let rig = Rig::default();
    let mut job = rig.prepared("line 0 profiler 1 line 0");
    let recording = rig
        .scratch
        .start_recording(&job, "--step-on profiler --active 1");
    rig.await_cupti_call("cuptiEnableDomain", 2);
    job.go();
    recording.finish().succeeded();
    assert_steps_are_true(&rig, &[0]);
}

#[test]
fn a_job_that_never_starts_the_profiler_is_told_so() {
    let rig = Rig::default();
    let finished = rig.run("--step-on profiler", "stacks 1");
    finished.said("did not call cudaProfilerStart");
    assert!(rig.operations().is_empty());
}
