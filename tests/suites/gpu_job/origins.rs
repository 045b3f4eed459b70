//! The code that asked for work which it did not launch: the forward pass, and a graph's capture.

use std::collections::BTreeMap;
use std::process::Command;

use nix::sys::signal::Signal;
use profd_analysis::site::Sites;
use profd_capture::model::{FrameKind, GpuOp};
use profd_frameworks::cause::Phase;
use profd_tests::standin::Cuda;
use profd_tests::{Finished, Job, torch_python, workload};

use crate::rig::{Rig, kernel_name};

fn torch_command(rig: &Rig, options: &str, job: &str) -> Command {
    let options = format!("--strict --gpu-only {options}");
    let mut command = rig.scratch.run_command(&options, torch_python(), "");
    command.arg(workload("origins.py")).arg(job);
    command.envs(rig.standin.variables());
    command
}

fn run_torch(rig: &Rig, job: &str) -> Finished {
    Job::run(&mut torch_command(rig, "", job)).succeeded()
}

/// The comment on a line of the workload.
fn comment(line: u32) -> String {
    let source = std::fs::read_to_string(workload("origins.py")).unwrap();
    let text = source.lines().nth(line as usize - 1).unwrap();
    text.split_once("  # ").unwrap_or_default().1.into()
}

/// The kernels of the backward pass, in order, by the comment on the line that they are charged to.
fn backward_kernels(rig: &Rig) -> BTreeMap<String, String> {
    let (mut sites, mut kernels) = (Sites::default(), BTreeMap::<_, Vec<_>>::new());
    let mut operations = rig.operations();
    operations.sort_by_key(|op| op.start_ns);
    for op in &operations {
        let site = sites.of(&op.launch_stack);
        let site = &sites[site];
        let line = site.line.as_ref().filter(|_| site.is_users);
        let line = line.map(|line| comment(line.number)).unwrap_or_default();
        if site.phase == Phase::Backward && !line.is_empty() {
            (kernels.entry(line).or_default()).push(&kernel_name(op)["run_".len()..]);
        }
    }
    let joined = kernels
        .into_iter()
        .map(|(line, names)| (line, names.join(" ")));
    joined.collect()
}

fn assert_kernels(rig: &Rig, expected: &[(&str, &str)]) {
    let expected = expected
        .iter()
        .map(|&(line, names)| (line.into(), names.into()));
    assert_eq!(backward_kernels(rig), BTreeMap::from_iter(expected));
}

const LINES: [(&str, &str); 6] = [
    ("first product", "mm mm add"),
    ("second product", "mm"),
    ("view", "select_backward"),
    ("custom backward", "ceil"),
    ("two nodes", "tanh_backward cos mul"),
    ("backward call", "ones_like"),
];

#[test]
fn backward_kernels_go_to_the_line_that_made_their_node() {
    let rig = Rig::default();
    run_torch(&rig, "lines");
    assert_kernels(&rig, &LINES);
    let folded = rig.scratch.results().folded("gpu").without_lines();
    assert_eq!(
        folded.of("lines...[backward]...Custom.backward...run_ceil"),
        1000
    );
    // The forward operator is not charged with its node's time.
    let rows = rig.scratch.results().rows("ops");
    let gpu_ns =
        |name: &str| rows.iter().find(|row| row["name"] == name).unwrap()["gpu_ns"].clone();
    assert_eq!(
        [gpu_ns("aten::matmul"), gpu_ns("MmBackward0")],
        [2000, 3000]
    );
}

#[test]
fn pytorch_may_be_imported_after_cuda_has_started() {
    let rig = Rig::default();
    run_torch(&rig, "late_import");
    assert_kernels(&rig, &LINES);
}

#[test]
fn recomputation_and_its_nodes_keep_the_lines_of_the_segment() {
    let rig = Rig::default();
    run_torch(&rig, "checkpoints");
    assert_kernels(
        &rig,
        &[
            ("segment first", "sin cos mul sin cos mul"),
            ("segment second", "tanh tanh_backward tanh tanh_backward"),
        ],
    );
    let folded = rig.scratch.results().folded("gpu");
    assert_eq!(
        folded.of("[backward]...run_sin") + folded.of("[backward]...run_tanh"),
        0
    );
}

#[test]
fn threads_whose_nodes_have_equal_numbers_are_told_apart() {
    let rig = Rig::default();
    run_torch(&rig, "threads");
    // The engine adds a gradient to the sum so far as part of the node that made it.
    let kernels = backward_kernels(&rig);
    let without_add = |line: &str| kernels[line].replace(" add", "");
    assert_eq!(
        [without_add("left"), without_add("right")],
        ["cos mul", "tanh_backward"]
    );
}

#[test]
fn a_forward_pass_from_before_the_recording_is_counted_and_gets_no_line() {
    let rig = Rig::default();
    let mut command = Command::new(torch_python());
    command.arg(workload("origins.py")).arg("earlier");
    command.envs(profd::gpu::environment(false).unwrap().variables);
    let mut job = crate::rig::start(command.envs(rig.standin.variables()));
    let recording = rig.scratch.start_recording(&job, "--gpu-only");
    rig.await_tracing(1);
    job.go();
    job.finish().succeeded();
    recording.finish().succeeded();
    let results = rig.scratch.results();
    let folded = results.folded("gpu");
    assert_eq!(folded.of("[backward]...run_tanh_backward"), 1000);
    assert_eq!(
        [folded.of("run_cos"), folded.of("[backward]...run_cos")],
        [1000, 0]
    );
    // Those are `cos` and `mul`, and the sum of the two gradients.
    assert_eq!(results.count("gpu_backward_without_origin"), 3);
}

#[test]
fn nodes_that_have_been_looked_at_are_still_freed() {
    let rig = Rig::default();
    assert_eq!(run_torch(&rig, "frees").logged("freed"), [[20]]);
    assert_eq!(
        rig.scratch
            .results()
            .folded("gpu")
            .of("[backward]...run_cos"),
        20_000
    );
}

#[test]
fn a_slow_node_is_reported_at_the_line_that_costs_most() {
    let rig = Rig::default();
    let mut command = torch_command(&rig, "--step-on kernel:run_sin", "picks");
    Job::run(command.env("STANDIN_LATENCY_MS", "0")).succeeded();
    let rows = rig.scratch.results().rows("summary");
    let finding = rows.iter().find(|row| row["kind"] == "slow_backward");
    let finding = finding.unwrap_or_else(|| panic!("{rows:#?}"));
    assert_eq!(
        comment(finding["line"].as_u64().unwrap() as u32),
        "many picks"
    );
}

#[test]
fn a_captured_backward_pass_has_its_forward_lines_at_each_replay() {
    let rig = Rig::default();
    run_torch(&rig, "graph");
    let five = |names: &str| [names; 5].join(" ");
    assert_kernels(
        &rig,
        &[
            ("captured first", &five("cos mul")),
            ("captured second", &five("ones_like tanh_backward")),
        ],
    );
    for op in rig.operations() {
        let lines = op
            .launch_stack
            .iter()
            .filter(|frame| frame.kind == FrameKind::Python);
        let mut lines = lines.filter(|frame| &*frame.function == "graph");
        assert_eq!(comment(lines.next().unwrap().line), "replay");
    }
    assert_eq!(
        rig.scratch.results().count("gpu_graph_work_without_origin"),
        0
    );
}

/// The functions that captured the work, for scenes that name each kernel after its caller.
fn capturers(op: &GpuOp) -> Vec<&str> {
    let names = op.launch_stack.iter().map(|frame| &*frame.function);
    names.skip_while(|&name| name != "[captured]").collect()
}

#[test]
fn each_node_of_a_graph_has_the_stack_that_captured_it() {
    for cuda in Cuda::ALL {
        let rig = Rig::with(cuda);
        // Each graph is destroyed before the records of its work come.
        rig.run("", "captures 12").succeeded();
        let operations = rig.operations();
        assert_eq!(operations.len(), 12 * 2 * 2);
        for op in &operations {
            assert_eq!(
                capturers(op),
                ["[captured]", "capture_layers", kernel_name(op)]
            );
        }
        let folded = rig.scratch.results().folded("gpu");
        assert_eq!(
            folded.of("play_captures...cudaGraphLaunch;[captured]"),
            folded.total()
        );
    }
}

/// How many of the recorded nodes have the stack that captured them, and how many lack it.
fn nodes_with_and_without_stack(rig: &Rig) -> [u64; 2] {
    let with = rig
        .operations()
        .iter()
        .filter(|op| !capturers(op).is_empty())
        .count();
    [
        with as u64,
        rig.scratch.results().count("gpu_graph_work_without_origin"),
    ]
}

#[test]
fn run_follows_the_graphs_that_are_captured_before_the_active_steps() {
    for (setting, expected) in [("", [12, 0]), ("0", [0, 12])] {
        let rig = Rig::default();
        let options = "--strict --step-on nvtx:step* --wait 10 --warmup 10 --active 2 --repeat 2";
        let mut command = rig.run_command(options, "nvtx 46");
        Job::run(command.env("PROFD_GRAPH_STACKS", setting)).succeeded();
        assert_eq!(nodes_with_and_without_stack(&rig), expected);
    }
}

#[test]
fn a_prepared_job_keeps_the_stacks_of_its_graphs_only_if_it_is_asked_to() {
    for (setting, expected) in [("1", [2, 0]), ("", [0, 2])] {
        let rig = Rig::default();
        let mut command = rig.standin.scenes("served 2 line 0");
        command.envs(profd::gpu::environment(false).unwrap().variables);
        let mut job = crate::rig::start(command.env("PROFD_GRAPH_STACKS", setting));
        // Until a recording, other calls than those of graphs have no callbacks.
        assert_eq!(
            rig.standin.truth().count_cupti_calls("cuptiEnableDomain"),
            0
        );
        for window in 1..=2 {
            let recording = rig.scratch.start_recording(&job, "");
            rig.await_tracing(window);
            job.go();
            job.expect("replayed");
            recording.end(Signal::SIGINT).succeeded();
            assert_eq!(nodes_with_and_without_stack(&rig), expected);
            std::fs::remove_dir_all(rig.scratch.path("out")).unwrap();
        }
        job.go();
        job.finish().succeeded();
    }
}

#[test]
fn a_graph_that_has_been_updated_loses_its_lines() {
    for cuda in Cuda::ALL {
        let rig = Rig::with(cuda);
        rig.run("", "updated 0").succeeded();
        let mut operations = rig.operations();
        operations.sort_by_key(|op| op.start_ns);
        let has_lines = Vec::from_iter(operations.iter().map(|op| !capturers(op).is_empty()));
        assert_eq!(has_lines, [true, true, false, false]);
        assert_eq!(
            rig.scratch.results().count("gpu_graph_work_without_origin"),
            2
        );
    }
}

#[test]
fn each_layer_has_its_own_kernels_forward_and_backward() {
    let rig = Rig::default();
    run_torch(&rig, "layers");
    let rows = rig.scratch.results().rows("layers");
    let times = |row: &serde_json::Value| {
        let ns = ["kernel_ns", "backward_kernel_ns"].map(|field| row[field].as_u64().unwrap());
        (row["name"].as_str().unwrap().to_owned(), ns)
    };
    let expected = [("", 6), ("0", 1), ("1", 5), ("1.0", 2), ("1.1", 3)]
        .map(|(name, count)| (name.to_owned(), [4000 * count, 2000 * count]));
    assert_eq!(BTreeMap::from_iter(rows.iter().map(times)), expected.into());
}
