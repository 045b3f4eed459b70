//! NVTX, graphs, and the steps that they and kernels mark.

use std::collections::BTreeMap;

use profd_capture::model::Event;
use profd_tests::standin::Cuda;
use profd_tests::{Job, workload};

use crate::rig::{Rig, kernel_name, start};

/// Compares the count and time of each step's operations.
pub fn assert_steps_are_true(rig: &Rig, steps: &[u64]) {
    let mut expected = BTreeMap::<_, (u64, u64)>::new();
    for op in rig
        .standin
        .truth()
        .operations
        .iter()
        .filter(|op| op.step.is_some_and(|step| steps.contains(&step)))
    {
        let sums = expected.entry(op.step).or_default();
        *sums = (sums.0 + 1, sums.1 + op.end_ns - op.start_ns);
    }
    let mut found = BTreeMap::<_, (u64, u64)>::new();
    for op in rig.operations() {
        let sums = found
            .entry(op.place.step.map(|step| step.number))
            .or_default();
        *sums = (sums.0 + 1, sums.1 + op.end_ns - op.start_ns);
    }
    assert_eq!((found, expected.len()), (expected, steps.len()));
}

#[test]
fn each_marker_opens_exactly_its_own_steps() {
    for (marker, scene) in [
        ("nvtx:step*", "nvtx"),
        ("kernel:first", "kernel"),
        ("kernel:_Z5first*", "kernel"),
        ("graph", "graph"),
    ] {
        let rig = Rig::default();
        rig.run(
            &format!("--step-on {marker} --wait 8 --warmup 10 --active 3"),
            &format!("{scene} 23"),
        )
        .succeeded();
        assert_eq!(
            rig.scratch.results().step_numbers(),
            [18, 19, 20],
            "{marker}"
        );
        assert_steps_are_true(&rig, &[18, 19, 20]);
        let truth = rig.standin.truth();
        assert!(!truth.operations[0].traced);
        // Only a marker that CUPTI alone sees is a reason to see each call before the window.
        let mut calls = truth.cupti_calls.iter();
        let enabling = calls.find(|call| call.name == "cuptiEnableDomain");
        assert_eq!(
            enabling.unwrap().time_ns < truth.steps[1].start_ns,
            scene != "nvtx"
        );
    }
}

#[test]
fn repeated_windows_over_graphs_keep_every_node() {
    let rig = Rig::default();
    rig.run(
        "--step-on graph --wait 20 --warmup 10 --active 2 --repeat 2",
        "graph 66",
    )
    .succeeded();
    assert_steps_are_true(&rig, &[30, 31, 62, 63]);
    let nodes = Vec::from_iter(rig.operations().into_iter().filter(|op| op.graph.is_some()));
    assert_eq!(nodes.len(), 12);
    for op in nodes {
        let names = Vec::from_iter(op.launch_stack.iter().map(|frame| &*frame.function));
        assert!(
            (names.windows(2)).any(|pair| pair == ["replay_graph", "cudaGraphLaunch"]),
            "{names:?}"
        );
        let graph = op.graph.unwrap();
        assert_eq!(
            (graph.graph, graph.node == 2 << 32 | 2),
            (2, kernel_name(&op) == "node")
        );
    }
}

#[test]
fn each_process_counts_its_own_steps_even_if_forked_after_nvtx_began() {
    let rig = Rig::default();
    rig.run(
        "--step-on nvtx:NCCL:All* --active 2",
        "depths 1 fork 2 nvtx 20",
    )
    .succeeded();
    let mut numbers = rig.scratch.results().step_numbers();
    numbers.sort_unstable();
    assert_eq!(numbers, [0, 0, 1, 1]);
}

#[test]
fn ranges_keep_their_names_domains_and_nesting_from_before_cuinit() {
    let rig = Rig::default();
    rig.run("", "depths 3 nvtx 2").succeeded();
    let mut ranges = Vec::from_iter(rig.scratch.results().events().filter_map(
        |event| match event {
            Event::Range(range) => Some(range),
            _ => None,
        },
    ));
    ranges.sort_by_key(|range| range.start_ns);
    let names = Vec::from_iter(
        ranges
            .iter()
            .map(|range| format!("{}:{}", range.domain, range.name)),
    );
    let step = ["NCCL:AllReduce", ":déjà", ":stepped"];
    assert_eq!(
        names,
        [
            &[":level"; 3][..],
            &[":epoch", ":step 0"],
            &step,
            &[":step 1"],
            &step
        ]
        .concat()
    );
    let [epoch, step, reduce, loading, mark] = &ranges[3..8] else {
        unreachable!()
    };
    assert_eq!(mark.start_ns, mark.end_ns);
    assert!([mark, step, reduce, loading, epoch].is_sorted_by_key(|range| range.end_ns));
    assert!(reduce.end_ns - step.end_ns >= 40_000_000);
}

#[test]
fn nvtx_answers_as_promised_with_no_session() {
    let rig = Rig::default();
    rig.prepared("depths 5 nvtx 1").finish().succeeded();
    assert!(rig.standin.truth().cupti_calls.is_empty());
}

#[test]
fn a_marker_that_never_comes_is_explained() {
    let rig = Rig::default();
    rig.run("--step-on kernel:frist --active 1", "kernel 2")
        .exited(125)
        .said("near matches: first");
    rig.run("--step-on nvtx:epcoh --active 1", "nvtx 2")
        .exited(125)
        .said("near matches: epoch");
    rig.run("--step-on graph --active 1", "details 1")
        .exited(125)
        .said("launched no CUDA graph");
    rig.scratch
        .run("--step-on graph --active 1", "true", "")
        .exited(125)
        .said("--attach");
}

#[test]
fn a_trace_is_replayed_step_by_step() {
    let rig = Rig::with(Cuda::V12);
    let kernel = |id, ts, dur| {
        format!(
            r#"{{"ph":"X","cat":"cuda_runtime","name":"l","ts":{ts},"args":{{"correlation":{id}}}}},
           {{"ph":"X","cat":"kernel","name":"k{id}","ts":900,"dur":{dur},"args":{{"correlation":{id},"stream":7,"grid":[1],"block":[1]}}}}"#
        )
    };
    let step = |ts| format!(r#"{{"ph":"X","name":"ProfilerStep#{ts}","ts":{ts}}}"#);
    let events = [
        step(0),
        step(100),
        kernel(1, 10, 3),
        kernel(2, 20, 4),
        kernel(3, 110, 50),
    ];
    std::fs::write(
        rig.scratch.path("trace.json"),
        format!(r#"{{"traceEvents":[{}]}}"#, events.join(",")),
    )
    .unwrap();
    let mut command = rig
        .scratch
        .run_command("--strict --step-on nvtx:step", "python3", "");
    Job::run(
        command
            .arg(workload("replay.py"))
            .arg("trace.json")
            .envs(rig.standin.variables()),
    )
    .succeeded();
    let steps = rig.scratch.results().rows("steps");
    assert_eq!(
        Vec::from_iter(steps.iter().map(|row| row["kernel_ns"].clone())),
        [7000, 50_000]
    );
}

#[test]
fn nvtx_that_goes_to_another_library_is_reported_by_a_later_recording() {
    let rig = Rig::default();
    let mut command = rig.standin.scenes("ready 0 line 0 details 1 line 0");
    command.envs(profd::gpu::environment(false).unwrap().variables);
    let mut job = start(command.env("NVTX_INJECTION64_PATH", rig.standin.cupti_path()));
    let recording = rig.scratch.start_recording(&job, "");
    rig.await_tracing(1);
    job.go();
    job.finish().succeeded();
    let finished = recording.finish().succeeded();
    finished
        .said("NVTX ranges are not recorded")
        .said("libcupti.so.13");
    assert_eq!(rig.operations().len(), 6);
}

#[test]
fn a_trigger_saves_the_gpus_work_of_the_last_steps() {
    let rig = Rig::default();
    let script = format!(
        "'{}' nvtx 23; exit 3",
        rig.standin.built("scenes").display()
    );
    let options = "--strict --step-on nvtx:step* --trigger exit";
    let mut command = rig.scratch.run_command(options, "sh", "-c");
    Job::run(command.arg(script).envs(rig.standin.variables())).exited(3);
    rig.scratch.shell("mv out/trigger1/capture.profd out");
    let steps = rig.scratch.results().step_numbers();
    assert!(steps.len() >= 10 && steps.last() == Some(&22), "{steps:?}");
    assert_steps_are_true(&rig, &steps);
}
