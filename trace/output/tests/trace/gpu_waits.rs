//! What launched work waits for, and what the loop waits for.

use profd_analysis::Recording;
use profd_output::report::View;
use serde_json::json;

use crate::kineto::Folder;
use crate::readers::rows;
use crate::traces::{Trace, findings};

/// Four steps of 100 ms. Each starts with a kernel of 30 ms, and `rest` is given the step's start.
fn job(rest: impl Fn(&mut Trace, f64)) -> Trace {
    let mut trace = Trace::default();
    for number in 0..4 {
        let at = 100.0 * number as f64;
        trace.step(number, at, 100.0);
        trace.kernel("gemm", at, at, 30.0);
        rest(&mut trace, at);
    }
    trace
}

/// The text of the summary's rows of one kind.
fn said(recording: &Recording, kind: &str) -> String {
    let rows = rows(recording, View::Summary);
    let of_kind = rows.iter().filter(|row| row["kind"] == kind);
    of_kind.map(|row| row["text"].as_str().unwrap()).collect()
}

#[test]
fn work_that_waits_for_an_event_names_the_stream_and_its_work() {
    for (device, kind, words) in [
        (
            1,
            "stream_wait",
            "an event of stream 20, which runs collectives on GPU 1",
        ),
        // That stream had finished, so its event is not what the work waits for.
        (0, "queued", "not in this recording"),
    ] {
        let trace = job(|trace, at| {
            let other = trace.kernel(
                "ncclKernel_AllReduce",
                at + 0.5,
                at + 0.5,
                20.0 + 39.5 * f64::from(device),
            );
            (other["device"], other["stream"]) = (device.into(), 20.into());
            let correlation = trace.events.len() + 1;
            trace.span("cuda_runtime", "cudaStreamWaitEvent", at + 1.0, 0.01)["correlation"] =
                correlation.into();
            *trace.span("cuda_sync", "Stream Wait Event", at + 1.0, 0.01) = json!({
                "correlation": correlation, "stream": 7, "wait_on_stream": 20, "wait_on_cuda_event_record_corr_id": 1,
            });
            trace.kernel("gemm", at + 2.0, at + 60.0, 40.0);
        });
        for recording in trace.imported_and_live(&Folder::default()) {
            assert_eq!(findings(&recording), [(kind.into(), 30)]);
            let text = said(&recording, kind);
            assert!(text.contains(words), "{text}");
        }
    }
}

#[test]
fn a_launch_that_loads_or_compiles_is_named() {
    for (overhead, kind) in [
        ("Lazy Function Loading", "lazy_loading"),
        ("Driver Compiler", "jit"),
        ("Command Buffer Full", "launch_queue"),
        ("", "cuda_call"),
    ] {
        let trace = job(|trace, at| {
            trace.launch(
                ("cudaLaunchKernel", at + 1.0, 0.01),
                ("gemm", at + 1.0, 1.0),
            );
            trace.launch(
                ("cudaLaunchKernel", at + 2.0, 68.0),
                ("gemm", at + 70.0, 30.0),
            );
            if !overhead.is_empty() {
                trace.span("overhead", overhead, at + 2.1, 67.8);
            }
        });
        for recording in trace.imported_and_live(&Folder::default()) {
            assert_eq!(findings(&recording), [(kind.into(), 40)]);
            let is_said = said(&recording, "gpu_wait")
                .contains("67.80 ms a step (68%) for room in the queue");
            assert_eq!(is_said, kind == "launch_queue");
        }
    }
}

#[test]
fn a_copy_behind_a_graph_with_missing_nodes_is_told_as_it_is() {
    let trace = job(|trace, at| {
        trace.launch(
            ("cudaGraphLaunch", at + 1.0, 0.01),
            ("last_node", at + 80.0, 10.0),
        );
        trace.span("cpu_op", "aten::item", at + 9.9, 80.4);
        let copy = ("Memcpy DtoH (Device -> Pageable)", at + 90.0, 0.002);
        trace.launch(("cudaMemcpyAsync", at + 10.0, 80.002), copy);
        trace.kernel("gemm", at + 90.01, at + 90.01, 9.99);
    });
    for recording in trace.imported_and_live(&Folder::default()) {
        assert_eq!(findings(&recording), []);
        assert_eq!(
            said(&recording, "gpu_wait"),
            "The loop blocks for 80.00 ms a step (80%) in one copy to the host, at aten::item. The copying \
             itself takes 2.00 us, and first waits for the work launched before it. Meanwhile the GPU is in \
             CUDA graphs that show no work (62%) and computes (37%)."
        );
        assert!(said(&recording, "graph_gap").starts_with("For 50.00 ms a step (50%)"));
        assert!(said(&recording, "gpu_anatomy").contains("not recorded: 50.00 ms"));
    }
}
