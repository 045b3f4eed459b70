//! Occupancy, arithmetic rates and kinds of kernels.

use profd_output::report::{self, View};
use serde_json::{Value, json};

use crate::kineto::Folder;
use crate::readers::rows;
use crate::traces::{Trace, columns};

const A100: &str = "NVIDIA A100-SXM4-80GB";

fn on(name: &str, multiprocessors: u32) -> Trace {
    let mut trace = Trace::default();
    trace.head["deviceProperties"] = json!([{
        "id": 0, "name": name, "computeMajor": 8, "computeMinor": 0, "numSms": multiprocessors,
        "maxThreadsPerMultiprocessor": 2048, "regsPerMultiprocessor": 65536, "sharedMemPerMultiprocessor": 167936,
    }]);
    trace
}

/// An operator that launches these kernels, each with its length.
fn run(trace: &mut Trace, operator: &str, arguments: Value, kernels: &[(&str, f64)]) {
    let at = 100.0 * trace.events.len() as f64;
    *trace.span("cpu_op", operator, at, 9.0) = arguments;
    for (index, &(name, ms)) in (1..).zip(kernels) {
        trace.kernel(
            name,
            at + f64::from(index),
            at + 10.0 * f64::from(index),
            ms,
        );
    }
}

/// A row's GFLOP/s, and its percentage of the peak.
fn rate(rows: &[Value], name: &str) -> (Option<f64>, Option<f64>) {
    let row = rows.iter().find(|row| row["name"] == name).unwrap();
    (
        row["flops_per_second"]
            .as_f64()
            .map(|rate| (rate / 1e9).round()),
        row["percent_of_peak"].as_f64(),
    )
}

#[test]
fn occupancy_follows_from_the_launch_and_the_device() {
    // The limit is the threads, the grid, the registers, the blocks and the shared memory.
    for (blocks, threads, registers, shared, estimated, with_opt_in) in [
        (9999, 128, 16, 0, 100.0, 100.0),
        (54, 1024, 16, 0, 25.0, 25.0),
        (9999, 256, 65, 0, 38.0, 38.0),
        (9999, 32, 16, 0, 50.0, 50.0),
        (9999, 128, 16, 41_000, 19.0, 19.0),
        (9999, 512, 16, 100_000, 0.0, 25.0),
    ] {
        let (mut trace, folder) = (on(A100, 108), Folder::default());
        let kernel = trace.kernel("k", 0.0, 1.0, 1.0);
        (kernel["grid"], kernel["block"]) = (json!([blocks, 1, 1]), json!([threads, 1, 1]));
        (kernel["registers per thread"], kernel["shared memory"]) =
            (registers.into(), shared.into());
        kernel["est. achieved occupancy %"] = 77.into();
        for recording in trace.imported_and_live(&folder) {
            let found = columns(
                &recording,
                View::Kernels,
                &["occupancy", "occupancy_with_opt_in"],
            );
            assert_eq!(found, json!([[estimated, with_opt_in]]));
        }
        trace.head = json!({});
        assert_eq!(
            columns(&trace.open(), View::Kernels, &["occupancy"]),
            json!([[77.0]])
        );
    }
}

#[test]
fn a_product_is_held_against_the_peak_of_the_type_that_its_kernel_uses() {
    let tf32 = "void cutlass::Kernel<cutlass_80_tensorop_s1688gemm_128x64_16x6_tn_align4>(P)";
    for (device, multiprocessors, kernel, percent) in [
        (A100, 108, "ampere_sgemm_128x64_nn", Some(80.0)),
        (A100, 108, tf32, Some(10.0)),
        (
            A100,
            108,
            "ampere_bf16_s16816gemm_bf16_128x128_ldg8_f2f_tn",
            Some(5.0),
        ),
        (A100, 108, "some_gemm", None),
        (A100, 14, tf32, None),
        ("NVIDIA A1000", 18, tf32, None),
    ] {
        let (mut trace, folder) = (on(device, multiprocessors), Folder::default());
        trace.span("cpu_op", "aten::linear", 99.0, 11.0);
        let arguments = json!({"Input Dims": [[7800], [1000, 1000], [1000, 7800]], "Input type": ["float", "float", "float"]});
        run(
            &mut trace,
            "aten::addmm",
            arguments,
            &[("elementwise_kernel", 1.0), (kernel, 1.0)],
        );
        for recording in trace.imported_and_live(&folder) {
            let (kernels, ops) = (rows(&recording, View::Kernels), rows(&recording, View::Ops));
            assert_eq!(
                rate(&kernels, kernel),
                (Some(15_600.0), percent),
                "{kernel}"
            );
            assert_eq!(rate(&kernels, "elementwise_kernel"), (None, None));
            for operator in ["aten::addmm", "aten::linear"] {
                assert_eq!(
                    rate(&ops, operator),
                    (Some(7800.0), percent.map(|all| all / 2.0))
                );
            }
        }
    }
    let mut trace = on(A100, 108);
    let arguments = json!({"Input Dims": [[2, 500, 1000], [2, 1000, 7800]], "Input type": ["c10::Half", "c10::Half"]});
    run(&mut trace, "aten::bmm", arguments, &[("mine", 1.0)]);
    assert_eq!(
        rate(&rows(&trace.open(), View::Kernels), "mine"),
        (Some(15_600.0), Some(5.0))
    );
}

#[test]
fn a_convolutions_output_comes_from_its_stride_or_from_its_backward_pass() {
    // 2 * (100 * 20 * 50 * 50) * (10 * 3 * 3) is 0.9 GFLOP.
    let (input, weight, output) = ([100, 10, 100, 100], [20, 10, 3, 3], [100, 20, 50, 50]);
    let (mut trace, folder) = (on(A100, 108), Folder::default());
    let arguments = json!({
        "Input Dims": [input, weight], "Concrete Inputs": ["", "", "", "[2, 2]", "[1, 1]", "[1, 1]", "False"],
    });
    run(
        &mut trace,
        "aten::convolution",
        arguments.clone(),
        &[("fprop_tf32", 1.0)],
    );
    run(
        &mut trace,
        "aten::convolution",
        arguments,
        &[("scudnn_winograd", 0.01)],
    );
    let [imported, live] = trace
        .imported_and_live(&folder)
        .map(|one| rows(&one, View::Kernels));
    assert_eq!(rate(&imported, "fprop_tf32"), (Some(900.0), Some(0.58)));
    assert_eq!(rate(&imported, "scudnn_winograd"), (Some(90_000.0), None));
    assert_eq!(rate(&live, "fprop_tf32"), (None, None));

    let mut values = [""; 11];
    values[10] = "[True, True, False]";
    let arguments = json!({"Input Dims": [output, input, weight], "Concrete Inputs": values});
    run(
        &mut trace,
        "aten::convolution_backward",
        arguments.clone(),
        &[("dgrad", 2.0), ("wgrad", 3.0)],
    );
    run(
        &mut trace,
        "aten::convolution_backward",
        arguments,
        &[("gemm_nn", 1.0), ("gemm_nt", 1.0)],
    );
    for (recording, of_gemm) in trace
        .imported_and_live(&folder)
        .iter()
        .zip([Some(900.0), None])
    {
        let kernels = rows(recording, View::Kernels);
        let rates = ["fprop_tf32", "dgrad", "wgrad", "gemm_nn"].map(|name| rate(&kernels, name).0);
        assert_eq!(rates, [Some(900.0), Some(450.0), Some(300.0), of_gemm]);
    }
}

#[test]
fn a_causal_mask_halves_attention() {
    // 4 * (2 * 5 * 1000 * 1000) * 100 is 4 GFLOP.
    let shape = [2, 5, 1000, 100];
    for (flag, gigaflops) in [("False", 4000.0), ("True", 2000.0)] {
        let (mut trace, folder) = (on(A100, 108), Folder::default());
        let kernel = format!(
            "void flash_fwd_kernel<Traits<64>, false, {}, false>(P)",
            flag.to_lowercase()
        );
        let arguments = json!({"Input Dims": [shape, shape, shape], "Concrete Inputs": ["", "", "", "0.", flag]});
        run(
            &mut trace,
            "aten::_scaled_dot_product_flash_attention",
            arguments,
            &[(&kernel, 1.0)],
        );
        let mut values = [""; 12];
        values[11] = flag;
        let arguments =
            json!({"Input Dims": [shape, shape, shape, shape], "Concrete Inputs": values});
        run(
            &mut trace,
            "aten::_scaled_dot_product_flash_attention_backward",
            arguments,
            &[("fmha_bwd", 2.5)],
        );
        for (recording, backward) in trace
            .imported_and_live(&folder)
            .iter()
            .zip([Some(gigaflops), None])
        {
            let kernels = rows(recording, View::Kernels);
            assert_eq!(
                [&kernel, "fmha_bwd"].map(|name| rate(&kernels, name).0),
                [Some(gigaflops), backward]
            );
        }
    }
}

#[test]
fn the_summary_divides_kernel_time_by_kind_and_keeps_what_tells_kernels_apart() {
    let multiply = "void at::native::vectorized_elementwise_kernel<4, at::native::BinaryFunctor<float, float, float, \
        at::native::binary_internal::MulFunctor<float> >, std::array<char*, 3ul> >(int, std::array<char*, 3ul>)";
    let mut trace = Trace::default();
    run(
        &mut trace,
        "model",
        json!({}),
        &[
            (multiply, 5.0),
            ("nvjet_tst_128x256", 3.0),
            ("triton_red_fused_mm_0", 2.0),
        ],
    );
    let recording = trace.open();
    let summary = rows(&recording, View::Summary);
    let shares = |kind: &str| {
        let of_kind = summary.iter().filter(|row| row["kind"] == kind);
        Value::from_iter(of_kind.map(|row| json!([row["name"], row["percent"]])))
    };
    assert_eq!(
        shares("kernel_kind"),
        json!([["elementwise", 50.0], ["matmul", 30.0], ["reduction", 20.0]])
    );
    assert_eq!(shares("fusable_kernels"), json!([[null, 70.0]]));
    let text = report::build(&recording, View::Kernels, None)
        .unwrap()
        .to_text();
    assert!(text.contains("MulFunctor<float> in "), "{text}");
}
