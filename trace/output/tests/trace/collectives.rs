//! The `collectives` view.

use profd_output::report::{self, View};
use serde_json::json;

use crate::fixtures::MS;
use crate::kineto::Folder;
use crate::traces::{Trace, columns, open_all};

/// Two steps, each with a collective of 100 MB that takes 10 ms once the last of four ranks is there.
/// Each rank comes 5 ms after the one before.
fn rank(rank: u32, name: &str) -> Trace {
    let mut trace = Trace::of_rank(rank);
    for number in 0..2 {
        let (at, late) = (100.0 * number as f64, 5.0 * f64::from(rank));
        trace.step(number, at, 100.0);
        let kernel = trace.kernel(
            "ncclDevKernel_Generic(ncclDevComm*)",
            at,
            at + late,
            25.0 - late,
        );
        let described = json!({
            "Collective name": name, "In msg nelems": 25_000_000, "Out msg nelems": 25_000_000,
            "dtype": "Float", "Group size": 4, "Process Group Name": "7",
        });
        (kernel.as_object_mut().unwrap()).extend(described.as_object().unwrap().clone());
    }
    trace
}

#[test]
fn bandwidth_is_that_of_nccl_tests_over_the_transfer_alone() {
    for (stated, name, gigabytes) in [
        ("allreduce", "allreduce", 15.0),
        ("_allgather_base", "allgather", 7.5),
        ("reduce_scatter_tensor_coalesced", "reduce_scatter", 7.5),
        ("all_to_allv", "all_to_all", 7.5),
        ("broadcast", "broadcast", 10.0),
    ] {
        let recording = open_all(&[0, 1, 2, 3].map(|number| rank(number, stated)));
        let fields = [
            "name",
            "group",
            "ranks",
            "count",
            "bytes",
            "total_ns",
            "waited_ns",
            "bus_bytes_per_second",
            "note",
        ];
        assert_eq!(
            columns(&recording, View::Collectives, &fields),
            json!([[
                name,
                "7",
                4,
                8,
                800_000_000,
                140 * MS,
                60 * MS,
                (gigabytes * 1e9) as u64,
                null
            ]])
        );
    }
}

#[test]
fn without_all_ranks_the_wait_is_unknown() {
    let (fields, folder) = (
        [
            "waited_ns",
            "least_waited_ns",
            "bus_bytes_per_second",
            "note",
        ],
        Folder::default(),
    );
    for recording in rank(0, "allreduce").imported_and_live(&folder) {
        let found = columns(&recording, View::Collectives, &fields);
        assert_eq!(
            found,
            json!([[null, null, 6_000_000_000u64, "other_ranks_missing"]])
        );
        let text = report::build(&recording, View::Collectives, None)
            .unwrap()
            .to_text();
        assert!(text.contains("it is unknown"), "{text}");
    }
    let two = open_all(&[rank(0, "allreduce"), rank(1, "allreduce")]);
    let found = columns(&two, View::Collectives, &fields);
    assert_eq!(
        found,
        json!([[null, 10 * MS, 7_500_000_000u64, "other_ranks_missing"]])
    );
}

#[test]
fn a_kernel_that_nothing_describes_goes_by_its_name() {
    for (kernel, name) in [
        (
            "void vllm::cross_device_reduce_2stage<__nv_bfloat16, 8>(vllm::RankData*)",
            "allreduce",
        ),
        (
            "void (anonymous namespace)::multimem_all_gather_kernel<16>(char*)",
            "allgather",
        ),
        (
            "ncclDevKernel_ReduceScatter_Sum_bf16_RING_LL(ncclDevComm*)",
            "reduce_scatter",
        ),
        (
            "rccl_main_kernel(ncclDevComm*, ncclWork*)",
            "rccl_main_kernel",
        ),
    ] {
        let traces = [(0, 0.0), (1, 4.0)].map(|(rank, late)| {
            let mut trace = Trace::of_rank(rank);
            trace.head["distributedInfo"]["world_size"] = 2.into();
            trace.step(0, 0.0, 10.0);
            trace.kernel(kernel, 0.0, late, 5.0 - late);
            trace
        });
        let fields = [
            "name",
            "ranks",
            "bytes",
            "waited_ns",
            "bus_bytes_per_second",
        ];
        assert_eq!(
            columns(&open_all(&traces), View::Collectives, &fields),
            json!([[name, 2, null, 4 * MS, null]])
        );
    }
}
