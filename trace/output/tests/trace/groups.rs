//! Collectives of several process groups, and those that are not NCCL's.

use profd_analysis::Recording;
use profd_output::report::View;
use serde_json::{Value, json};

use crate::fixtures::MS;
use crate::traces::{Trace, columns, findings, open_all};

const ALL_REDUCE: &str =
    "ncclDevKernel_AllReduce_Sum_bf16_RING_LL(ncclDevKernelArgsStorage<4096ul>)";

/// What says which ranks take part in a collective.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Witness {
    Kernel,
    /// As on ROCm.
    Operator,
    /// Only by its end, on the clock of one host.
    Host,
}

/// Four steps. Each computes, and then runs collectives: a group's ranks, and the kernel's length.
fn rank(rank: u32, witness: Witness, compute_ms: f64, collectives: &[([u32; 2], f64)]) -> Trace {
    let mut trace = Trace::of_rank(rank);
    trace.pid += rank;
    if witness == Witness::Host {
        trace.head["host_name"] = "node1".into();
    }
    let mut now = 0.0;
    for number in 0..4 {
        let start = now;
        trace.kernel("gemm", start, now, compute_ms);
        now += compute_ms;
        for (index, &(ranks, ms)) in (1..).zip(collectives) {
            let launched = start + f64::from(index);
            let (name, ranks) = (format!("{}", ranks[0] + 4 * ranks[1]), format!("{ranks:?}"));
            let describe = |arguments: &mut Value| {
                arguments["Collective name"] = "allreduce".into();
                arguments["Process Group Name"] = name.clone().into();
                arguments["Process Group Ranks"] = ranks.clone().into();
            };
            let kernel = trace.kernel(ALL_REDUCE, launched, now, ms);
            match witness {
                Witness::Kernel => describe(kernel),
                Witness::Operator => {
                    describe(trace.span("cpu_op", "record_param_comms", launched - 0.1, 0.2));
                }
                Witness::Host => {}
            }
            now += ms;
        }
        trace.step(number, start, now - start);
    }
    trace
}

/// By rank, in ms a step.
fn waits(recording: &Recording) -> Vec<u64> {
    let rows = columns(recording, View::Ranks, &["rank", "waited_ns"]);
    let mut rows: Vec<(u32, u64)> = serde_json::from_value(rows).unwrap();
    rows.sort_unstable();
    Vec::from_iter(rows.into_iter().map(|(_, ns)| ns / 4 / MS))
}

fn first(recording: &Recording, field: &str) -> Value {
    columns(recording, View::Summary, &[field])[0][0].clone()
}

#[test]
fn a_group_with_a_slow_link_makes_no_straggler_of_another_groups_rank() {
    for witness in [Witness::Kernel, Witness::Operator, Witness::Host] {
        let apart = open_all(&[
            rank(0, witness, 50.0, &[([0, 1], 5.0)]),
            rank(1, witness, 50.0, &[([0, 1], 5.0)]),
            rank(2, witness, 50.0, &[([2, 3], 45.0)]),
            rank(3, witness, 50.0, &[([2, 3], 45.0)]),
        ]);
        assert_eq!(waits(&apart), [0; 4], "{witness:?}");
        assert_eq!(findings(&apart), [("slow_link".into(), 40)], "{witness:?}");
        assert_eq!(first(&apart, "ranks"), "[2, 3]");

        let joined = open_all(&[
            rank(0, witness, 50.0, &[([0, 1], 5.0), ([0, 2], 41.0)]),
            rank(1, witness, 50.0, &[([0, 1], 5.0), ([1, 3], 41.0)]),
            rank(2, witness, 50.0, &[([2, 3], 45.0), ([0, 2], 1.0)]),
            rank(3, witness, 50.0, &[([2, 3], 45.0), ([1, 3], 1.0)]),
        ]);
        assert_eq!(waits(&joined), [40, 40, 0, 0], "{witness:?}");
        assert_eq!(findings(&joined), [("slow_link".into(), 40)], "{witness:?}");
    }
}

#[test]
fn a_straggler_is_found_in_its_own_group_and_through_others() {
    let witness = Witness::Kernel;
    let apart = [
        rank(0, witness, 50.0, &[([0, 1], 1.0)]),
        rank(1, witness, 50.0, &[([0, 1], 1.0)]),
        rank(2, witness, 50.0, &[([2, 3], 41.0)]),
        rank(3, witness, 90.0, &[([2, 3], 1.0)]),
    ];
    let joined = [
        rank(0, witness, 50.0, &[([0, 1], 1.0), ([0, 2], 41.0)]),
        rank(1, witness, 50.0, &[([0, 1], 1.0), ([1, 3], 41.0)]),
        rank(2, witness, 50.0, &[([2, 3], 41.0), ([0, 2], 1.0)]),
        rank(3, witness, 90.0, &[([2, 3], 1.0), ([1, 3], 1.0)]),
    ];
    for recording in [open_all(&apart), open_all(&joined)] {
        assert_eq!(findings(&recording), [("straggler".into(), 40)]);
        assert_eq!(first(&recording, "name"), "rank 3");
    }
}

#[test]
fn two_runs_of_a_job_are_not_matched_with_each_other() {
    let mut traces = Vec::new();
    for (run, ms) in [(0, 1.0), (1, 11.0)] {
        for number in 0..2 {
            let mut trace = rank(number, Witness::Kernel, 50.0, &[([0, 1], ms)]);
            trace.head["baseTimeNanoseconds"] = (run * 9000 * MS).into();
            for event in &mut trace.events {
                event["pid"] = (10 + 2 * run + u64::from(number)).into();
            }
            traces.push(trace);
        }
    }
    let recording = open_all(&traces);
    assert_eq!(waits(&recording), [0; 4]);
    assert_eq!(findings(&recording), []);
}

#[test]
fn the_collectives_of_other_libraries_are_communication() {
    for (name, communicates) in [
        (
            "void vllm::cross_device_reduce_1stage<__nv_bfloat16, 2>(vllm::RankData*)",
            true,
        ),
        (
            "_ZN5aiter26cross_device_reduce_2stageIDF16bLi8EEEvPNS_8RankDataE",
            true,
        ),
        (
            "void (anonymous namespace)::two_shot_all_reduce_kernel<float, 16, 2>(float**)",
            true,
        ),
        (
            "rccl_main_kernel(ncclDevComm*, channelMasks, ncclWork*)",
            true,
        ),
        ("void deep_ep::intranode::dispatch<8, 512>(int4*)", true),
        ("triton_poi_fused_all_reduce_wait_tensor_3", false),
        (
            "void block_all_reduce_sum<256>(float*, nccl::Buffer)",
            false,
        ),
    ] {
        let traces = [(0, 20.0, 41.0), (1, 60.0, 1.0)].map(|(number, compute_ms, ms)| {
            let mut trace = rank(number, Witness::Host, compute_ms, &[([0, 1], ms)]);
            for event in trace
                .events
                .iter_mut()
                .filter(|one| one["name"] == ALL_REDUCE)
            {
                event["name"] = json!(name);
            }
            trace
        });
        let expected = communicates.then(|| ("straggler".into(), 40));
        assert_eq!(
            findings(&open_all(&traces)),
            Vec::from_iter(expected),
            "{name}"
        );
    }
}
