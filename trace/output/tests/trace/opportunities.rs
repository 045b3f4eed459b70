//! Ordinary waste, in made-up jobs whose gains are known.

use profd_analysis::Recording;
use profd_output::report::{self, Diff, View};
use serde_json::{Value, json};

use crate::fixtures::MS;
use crate::phases::{ADD, ENGINE, MODULE, PRODUCT, Part, UPDATE, job, of_kind};
use crate::traces::Trace;

const ADAM: &str = "torch/optim/adam.py:_single_tensor_adam";
const MULTIPLY: &str =
    "void at::native::vectorized_elementwise_kernel<4, at::native::MulFunctor<float> >(int)";
const HALF_PRODUCT: &str = "ampere_bf16_s16816gemm_bf16_128x128";

/// Each one's cause, and its cost and bound in whole ms.
fn found(recording: &Recording) -> Value {
    let ms = |ns: &Value| (ns.as_u64().unwrap() + MS / 2) / MS;
    let rows = of_kind(recording, "opportunity").into_iter();
    rows.map(|row| json!([row["cause"], ms(&row["step_ns"]), ms(&row["gain_high_ns"])]))
        .collect()
}

/// 80 ms of forward and backward passes, under `caller`, and then `more`.
fn on_cpu(caller: &str, more: impl Fn(u64) -> Vec<(String, u64)>) -> crate::fixtures::Results {
    job(|step| {
        let passes = [
            (format!("{MODULE} {PRODUCT}"), 30),
            (format!("{ENGINE} sgemm"), 50),
        ];
        let parts = (10..).zip(passes.into_iter().chain(more(step)));
        parts
            .map(|(line, (stack, ms))| (format!("{line}:train {caller} {stack}"), ms))
            .collect()
    })
}

fn unfused(_: u64) -> Vec<Part> {
    let operators = [
        "addcdiv_",
        "addcmul_",
        "sqrt",
        "lerp__Scalar",
        "mul__Tensor",
    ];
    Vec::from(operators.map(|name| {
        (
            format!("{UPDATE} {ADAM} at::_ops::{name}::call at::native::AVX2::loop"),
            4,
        )
    }))
}

fn fused(_: u64) -> Vec<Part> {
    vec![(
        format!("{UPDATE} torch/optim/adam.py:_fused_adam at::_ops::_fused_adamw_::call"),
        4,
    )]
}

#[test]
fn an_unfused_optimizer_is_no_finding_and_gets_the_change_that_its_job_needs() {
    for (caller, change) in [
        ("", "fused=True"),
        (
            "transformers/trainer.py:Trainer.train",
            "optim=\"adamw_torch_fused\"",
        ),
    ] {
        let results = on_cpu(caller, unfused);
        // 85% of 20 ms goes, and the margin adds a fifth.
        assert_eq!(
            found(&results.open()),
            json!([["unfused_optimizer", 20, 20]])
        );
        let row = &of_kind(&results.open(), "opportunity")[0];
        assert!(row["finding"].is_null() && row["gain_ns"].is_null());
        for field in ["change", "advice", "text"] {
            assert!(row[field].as_str().unwrap().contains(change), "{row}");
        }
        assert_eq!(of_kind(&results.open(), "no_findings").len(), 1);
        let screen = report::build(&results.open(), View::Summary, None)
            .unwrap()
            .to_text();
        assert!(
            screen.contains(change) && screen.contains("Price: "),
            "{screen}"
        );
    }
    assert_eq!(found(&on_cpu("", fused).open()), json!([]));
}

#[test]
fn fusing_an_optimizer_is_one_row_of_a_diff() {
    let [before, after] = [unfused, fused].map(|update| on_cpu("", update));
    let diff = Diff::new(&before.open(), &after.open()).unwrap();
    let rows = |noise| {
        let mut json = Vec::new();
        diff.report(noise).write_json(&mut json).unwrap();
        serde_json::from_slice::<Value>(&json).unwrap()["rows"].take()
    };
    let brief = |row: &Value| {
        json!([
            row["kind"],
            row["name"],
            row["change_ns"].as_i64().unwrap() / MS as i64
        ])
    };
    let shown = Value::from_iter(rows(false).as_array().unwrap().iter().map(brief));
    assert_eq!(
        shown,
        json!([["step", "step", -16], ["phase", "optimizer", -16]])
    );
    let all = rows(true);
    let root = all
        .as_array()
        .unwrap()
        .iter()
        .find(|row| row["name"] == "aten::sqrt");
    assert_eq!(root.unwrap()["within"], "optimizer");
}

#[test]
fn metrics_count_only_if_they_run_in_each_step_and_feed_no_gradient() {
    let causes = |stack: &str, period: u64| {
        let more = |step: u64| {
            vec![(
                stack.to_owned(),
                if step.is_multiple_of(period) {
                    4 * period
                } else {
                    0
                },
            )]
        };
        let rows = of_kind(&on_cpu("", more).open(), "opportunity");
        Value::from_iter(rows.iter().map(|row| row["cause"].clone()))
    };
    let own = format!("40:compute_metrics {ADD}");
    let library = format!("{MODULE} torchmetrics/metric.py:Metric.forward {ADD}");
    for stack in [
        &*own,
        &library,
        "at::_ops::argmax::call",
        "logging/__init__.py:info",
        "tqdm/std.py:tqdm.update memcpy",
    ] {
        let stack = stack.replace("logging/", "/usr/lib/python3.12/logging/");
        assert_eq!(causes(&stack, 1), json!(["metrics"]), "{stack}");
        assert_eq!(causes(&stack, 6), json!([]), "{stack}");
    }
    for stack in [
        format!("40:log_prob {ADD}"),
        "tqdm/std.py:tqdm.__iter__ 40:batches memcpy".into(),
        format!("{MODULE} 40:forward at::_ops::argmax::call"),
    ] {
        assert_eq!(causes(&stack, 1), json!([]), "{stack}");
    }
}

#[test]
fn a_cheap_metric_in_each_step_does_not_make_rare_ones_frequent() {
    let results = on_cpu("", |step| {
        let rare = (
            format!("40:compute_metrics {ADD}"),
            if step % 6 == 0 { 60 } else { 0 },
        );
        vec![rare, ("at::_ops::item::call".into(), 1)]
    });
    assert_eq!(found(&results.open()), json!([]));
}

#[test]
fn recomputation_is_its_own_bound() {
    let again = format!("{ENGINE} torch/utils/checkpoint.py:recompute_fn {MODULE} {PRODUCT}");
    let results = on_cpu("", |_| vec![(again.clone(), 20)]);
    assert_eq!(found(&results.open()), json!([["recomputation", 20, 24]]));
}

#[test]
fn fsdps_gathers_and_scatters_are_told_apart() {
    let group = "torch/distributed/fsdp/_fully_shard/_fsdp_param_group.py:FSDPParamGroup";
    let reduce = "torch/distributed/fsdp/_fully_shard/_fsdp_collectives.py:foreach_reduce";
    let results = on_cpu("", |_| {
        vec![
            (
                format!("{MODULE} {group}.pre_forward {group}.unshard memcpy"),
                4,
            ),
            (
                format!("{ENGINE} {group}.pre_backward {group}.wait_for_unshard memcpy"),
                10,
            ),
            (format!("{ENGINE} {group}.post_backward {reduce} memcpy"), 6),
        ]
    });
    assert_eq!(found(&results.open()), json!([["fsdp_all_gather", 10, 12]]));
    let text = of_kind(&results.open(), "opportunity")[0]["text"].to_string();
    for words in [
        "forward pass take 4.00 ms",
        "reduce-scatters take 6.0",
        "reshard_after_forward=False",
    ] {
        assert!(text.contains(words), "{text}");
    }
}

/// Four steps on a GPU with 100 multiprocessors. Each launches these kernels, with their lengths and
/// blocks, from inside `label`. It then updates for `update_ms` on the CPU, and waits for the GPU.
fn on_gpu(
    gpu: (&str, u32),
    label: &str,
    kernels: &[(&str, f64, u32)],
    update_ms: f64,
) -> Recording {
    let mut trace = Trace::default();
    trace.head["deviceProperties"] =
        json!([{"id": 0, "name": gpu.0, "computeMajor": gpu.1, "numSms": 100}]);
    let gpu_ms: f64 = kernels.iter().map(|kernel| kernel.1).sum();
    let step_ms = 0.1 + gpu_ms.max(update_ms + 0.2);
    for number in 0..4 {
        let start = number as f64 * step_ms;
        trace.step(number, start, step_ms);
        trace.span("user_annotation", label, start, 0.15);
        trace.span("cpu_op", "aten::linear", start + 0.001, 0.14);
        let mut at = start + 0.05;
        for (index, &(name, ms, blocks)) in (1..).zip(kernels) {
            trace.kernel(name, start + 0.02 * f64::from(index), at, ms)["grid"] =
                json!([blocks, 1, 1]);
            at += ms;
        }
        trace.span(
            "user_annotation",
            "Optimizer.step#Adam.step",
            start + 0.16,
            update_ms + 0.02,
        );
        trace.span("cpu_op", "aten::addcdiv_", start + 0.17, update_ms);
        let waited_ms = step_ms - update_ms - 0.21;
        let correlation = trace.events.len() + 1;
        trace.span(
            "cuda_runtime",
            "cudaDeviceSynchronize",
            start + update_ms + 0.2,
            waited_ms,
        )["correlation"] = correlation.into();
    }
    trace.open()
}

#[test]
#[rustfmt::skip]
fn each_waste_of_a_gpu_has_its_bound_and_goes_with_its_change() {
    let (a100, v100, p100) = (("NVIDIA A100", 8), ("Tesla V100-SXM2", 7), ("Tesla P100", 6));
    let (product, float) = ((HALF_PRODUCT, 60.0, 999), ("ampere_sgemm_128x64_nn", 40.0, 999));
    let (small, link) = ((HALF_PRODUCT, 40.0, 25), (MULTIPLY, 10.0, 999));
    let layout = ("void cudnn::ops::nchwToNhwcKernel<float>(P)", 10.0, 999);
    let scatter = |name| (name, 40.0, 16);
    for (gpu, label, kernels, expected) in [
        (a100, "net", vec![product], json!([])),
        (a100, "net", vec![product, float], json!([["float32", 40, 35]])),
        (v100, "net", vec![float], json!([["float32", 40, 35]])),
        (p100, "net", vec![float], json!([])),
        (a100, "net", vec![product, layout], json!([["layout_conversions", 10, 10]])),
        (a100, "net", vec![product, link, link, link, link], json!([["fusable_kernels", 40, 30]])),
        (a100, "net", vec![link, product, link], json!([])),
        (a100, "net", vec![product, small], json!([["small_grids", 40, 30]])),
        (a100, "FSDP::post_backward_reduce", vec![scatter("ncclDevKernel_ReduceScatter_Sum_f32_RING_LL")],
            json!([["fsdp_reduce_scatter", 40, 20]])),
        (a100, "FSDP::post_backward_reduce", vec![scatter("ncclDevKernel_ReduceScatter_Sum_bf16_RING_LL")], json!([])),
        (a100, "net", vec![float, layout, small, link, link, link],
            json!([["float32", 40, 35], ["small_grids", 40, 30], ["fusable_kernels", 30, 20]])),
    ] {
        assert_eq!(found(&on_gpu(gpu, label, &kernels, 0.01)), expected, "{kernels:?}");
    }
}

#[test]
fn what_hides_behind_a_gpu_gains_nothing() {
    let with = |gpu_ms| {
        found(&on_gpu(
            ("NVIDIA A100", 8),
            "net",
            &[(HALF_PRODUCT, gpu_ms, 999)],
            50.0,
        ))
    };
    assert_eq!(with(60.0), json!([]));
    assert_eq!(with(40.0), json!([["unfused_optimizer", 50, 10]]));
}
