//! Collectives, event waits, the driver's waits and devices, from a trace and through its export.

use profd_analysis::Recording;
use profd_capture::model::{Collective, Event, EventRecord, SyncKind};
use profd_output::export::{self, Format};
use serde_json::json;

use crate::kineto::Folder;
use crate::traces::Trace;

/// The events of a trace, and those of its export.
fn both_ways(trace: &Trace) -> [(Recording, Vec<Event>); 2] {
    let (imported, folder) = (trace.open(), Folder::default());
    export::write(&imported, Format::Chrome, None, &folder.path("a.json")).unwrap();
    [imported, Recording::open(&[folder.path("a.json")]).unwrap()].map(|recording| {
        let events = recording.captures[0].events().unwrap();
        let events = events.map(|event| event.unwrap().1).collect();
        (recording, events)
    })
}

#[test]
fn a_collective_is_described_by_its_kernel_its_operator_or_its_label() {
    let mut trace = Trace::default();
    let gather = json!({
        "Collective name": "_allgather_base", "In msg nelems": 10, "Out msg nelems": 40, "Group size": 4,
        "dtype": "BFloat16", "Process Group Name": "3", "Process Group Ranks": "[0, 2, 4, 6]",
    });
    let kernel = trace.kernel("ncclKernel_SendRecv", 0.0, 1.0, 1.0);
    (kernel.as_object_mut().unwrap()).extend(gather.as_object().unwrap().clone());
    *trace.span("cpu_op", "record_param_comms", 9.8, 0.5) = gather;
    for (at, label) in [
        (10.0, "_all_gather_base"),
        (20.0, "all_reduce"),
        (30.0, "_all_gather_base"),
    ] {
        *trace.span("user_annotation", &format!("nccl:{label}"), at - 0.1, 0.2) =
            json!({"Input Dims": [[5, 2]], "Input type": ["long int"]});
        trace.kernel("ncclKernel_SendRecv", at, at + 1.0, 1.0);
    }
    trace.kernel("ncclKernel_SendRecv", 40.0, 41.0, 1.0);
    let whole = Collective {
        name: "_allgather_base".into(),
        group: "3".into(),
        ranks: "[0, 2, 4, 6]".into(),
        size: 4,
        bytes: Some(80),
        elements: [Some(10), Some(40)],
        element_type: "BFloat16".into(),
    };
    let labelled = |name: &str, bytes| {
        Some(Collective {
            name: name.into(),
            bytes,
            ..Collective::default()
        })
    };
    let expected = [
        Some(whole.clone()),
        Some(whole),
        labelled("all_reduce", Some(80)),
        labelled("_all_gather_base", None),
        None,
    ];
    for (_, events) in both_ways(&trace) {
        let collectives = events.iter().filter_map(|event| match event {
            Event::GpuOp(op) => Some(op.collective.as_deref().cloned()),
            _ => None,
        });
        assert_eq!(Vec::from_iter(collectives), expected);
    }
}

#[test]
fn waits_keep_their_kind_their_call_and_their_event() {
    let mut trace = Trace::default();
    trace.head["deviceProperties"] = json!([{"id": 0, "name": "A100", "computeMajor": 8, "numSms": 108, "totalGlobalMem": 1u64 << 36}]);
    for (correlation, stream, call) in [(5, 20, 4), (6, -1, -1)] {
        let at = f64::from(correlation);
        trace.span("cuda_runtime", "cudaStreamWaitEvent", at, 0.1)["correlation"] =
            correlation.into();
        *trace.span("cuda_sync", "Stream Wait Event", at, 0.1) = json!({
            "correlation": correlation, "stream": 7,
            "wait_on_stream": stream, "wait_on_cuda_event_record_corr_id": call,
        });
    }
    trace.span("cuda_runtime", "cudaLaunchKernel", 10.0, 9.0)["correlation"] = 7.into();
    trace.pid = 99;
    for (name, at) in [
        ("Lazy Function Loading", 11.0),
        ("Driver Compiler", 13.0),
        ("Buffer Flush", 15.0),
        ("Command Buffer Full", 30.0),
    ] {
        trace.span("overhead", name, at, 1.0);
    }
    let record = EventRecord {
        stream: 20,
        correlation: 4,
    };
    for (recording, events) in both_ways(&trace) {
        let waits = events.iter().filter_map(|event| match event {
            Event::Synchronization(sync) => Some((sync.kind, sync.correlation, sync.awaited)),
            _ => None,
        });
        let expected = [
            (SyncKind::StreamWaitsForEvent, 5, Some(record)),
            (SyncKind::StreamWaitsForEvent, 6, None),
            (SyncKind::LazyLoading, 7, None),
            (SyncKind::Jit, 7, None),
            (SyncKind::LaunchQueueFull, 0, None),
        ];
        assert_eq!(Vec::from_iter(waits), expected);
        let device = &recording.captures[0].devices[&(0, 0)];
        assert_eq!(
            (
                device.compute_major,
                device.multiprocessors,
                device.memory_bytes
            ),
            (8, 108, 1 << 36)
        );
    }
}
