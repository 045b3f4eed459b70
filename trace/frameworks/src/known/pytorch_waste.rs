//! The ordinary waste of PyTorch's jobs, and the changes that end it.

use crate::cause::{Cause, Phase};
use crate::framework::{Framework, KernelKind, Meaning::Tags};
use crate::glob::Patterns;
use crate::waste::{Left, Remedy, Rule, Sign, Sign::*, Signs, Waste};

#[rustfmt::skip]
pub static FRAMEWORK: Framework = Framework {
    files: &[
        (Tags("metrics"), &[
            "torchmetrics/*", "torcheval/*", "torchrec/metrics/*", "ignite/metrics/*", "sklearn/metrics/*",
        ]),
    ],
    python: &[
        // A bar's `__iter__` is also above the code that makes its items.
        (Tags("metrics"), &["tqdm/*"], &["update", "refresh", "display", "set_postfix*", "set_description*", "write"]),
        (Tags("adam"), &["torch/optim/adam*.py"], &["_single_tensor_adam", "_multi_tensor_adam", "_*_tensor_adamw"]),
        (Tags("sgd"), &["torch/optim/sgd.py"], &["_single_tensor_sgd", "_multi_tensor_sgd"]),
        (Tags("fsdp"), &["*/_fsdp_param_group.py"], &["pre_forward", "pre_backward", "post_backward"]),
        (Tags("fsdp gather"), &["*/_fsdp_param_group.py"], &["unshard", "wait_for_unshard"]),
        (Tags("fsdp backward"), &["*/_fsdp_param_group.py"], &["pre_backward", "post_backward", "_backward_prefetch"]),
        (Tags("fsdp backward"), &["*/_fsdp_state.py"], &["_pre_backward"]),
        (Tags("fsdp reduce"), &["*/_fsdp_collectives.py"], &["foreach_reduce"]),
        // The first FSDP, `FullyShardedDataParallel`.
        (Tags("fsdp1"), &["*/fsdp/_runtime_utils.py"], &["_unshard", "_reduce_grad"]),
        (Tags("fsdp gather"), &["*/fsdp/_runtime_utils.py"], &["_unshard"]),
        (Tags("fsdp backward"), &["*/fsdp/_runtime_utils.py"], &["_pre_backward_hook", "_post_backward_hook"]),
        (Tags("fsdp reduce"), &["*/fsdp/_runtime_utils.py"], &["_reduce_grad"]),
    ],
    // A trace with no stacks has only these labels.
    native: &[
        (Tags("adam"), &["Optimizer.step#Adam.step", "Optimizer.step#AdamW.step"]),
        (Tags("sgd"), &["Optimizer.step#SGD.step"]),
        (Tags("reorder"), &["ideep::tensor::reorder_to"]),
        (Tags("from onednn"), &["at::native::mkldnn_to_dense"]),
        (Tags("fsdp"), &["FSDP::*"]),
        (Tags("fsdp gather"), &["FSDP::all_gather*"]),
        (Tags("fsdp backward"), &["FSDP::pre_backward*", "FSDP::backward_prefetch*"]),
        (Tags("fsdp reduce"), &["FSDP::post_backward_reduce*"]),
        (Tags("fsdp1"), &["FullyShardedDataParallel.*"]),
        (Tags("fsdp gather"), &["FullyShardedDataParallel._pre_*", "FullyShardedDataParallel._post_backward_prefetch"]),
        (Tags("fsdp backward"), &["FullyShardedDataParallel._*_backward_*"]),
        (Tags("fsdp reduce"), &["FullyShardedDataParallel._post_backward_hook"]),
    ],
    wastes: &[
        Waste {
            name: "recomputation",
            cause: "recomputation",
            time: &[(&[Recomputes], Left::Nothing)],
            headline: "Activation checkpointing repeats forward work in the backward pass.",
            advice: "checkpoint fewer layers, or none",
            price: "memory for those layers' activations",
            ..Waste::EMPTY
        },
        Waste {
            name: "adam",
            cause: "unfused_optimizer",
            // The fused update passes over a parameter's arrays 7 times in place of 20, and allocates nothing.
            time: &[
                (&[Under("adam"), Not(&IN_PASSES), UPDATES, OnThread, Not(&Does(Cause::Operator))], Left::Nothing),
                (&[Under("adam"), Not(&IN_PASSES), UPDATES, OnThread, HasGpu], Left::Nothing),
                (&[Under("adam"), Not(&IN_PASSES), UPDATES], Left::Share(0.15)),
            ],
            needs: &[&[Under("adam"), Operator(&["aten::*addcdiv_", "aten::*addcmul_"])]],
            cured_by: &[&[Operator(&["aten::_fused_adam*"])]],
            headline: "The optimizer is not fused, so it passes over each parameter many times.",
            advice: "fuse it",
            price: "slightly different rounding; it takes only dense, floating-point parameters",
            ..Waste::EMPTY
        },
        Waste {
            name: "sgd",
            cause: "unfused_optimizer",
            // It passes over them 5 times in place of 8, or of 11 with weight decay.
            time: &[
                (&[Under("sgd"), Not(&IN_PASSES), UPDATES, OnThread, Not(&Does(Cause::Operator))], Left::Nothing),
                (&[Under("sgd"), Not(&IN_PASSES), UPDATES, OnThread, HasGpu], Left::Nothing),
                (&[Under("sgd"), Not(&IN_PASSES), UPDATES], Left::Share(0.3)),
            ],
            // With no momentum it is a single pass already.
            needs: &[&[Under("sgd"), Operator(&["aten::mul_", "aten::_foreach_mul_"])]],
            cured_by: &[&[Operator(&["aten::_fused_sgd*"])]],
            headline: "The optimizer is not fused, so it passes over each parameter several times.",
            advice: "fuse it",
            price: "slightly different rounding; it takes only dense, floating-point parameters",
            ..Waste::EMPTY
        },
        Waste {
            name: "metrics",
            cause: "metrics",
            time: &[
                (&[Does(Cause::Logging)], Left::Nothing),
                (&[Under("metrics"), OutsideModel], Left::Nothing),
                (&[Label(METRIC_LABELS), OutsideModel], Left::Nothing),
                (&[Function(METRIC_FUNCTIONS), OutsideModel], Left::Nothing),
                (&[Operator(STATISTICS), ByHand, Aside], Left::Nothing),
            ],
            needs: &[&[In(&[Phase::Backward])]],
            headline: "Metrics or logging run in every step.",
            advice: "if that only reports, do it every so many steps",
            price: "coarser curves",
            ..Waste::EMPTY
        },
        Waste {
            name: "layout on a CPU",
            cause: "layout_conversions",
            time: &[(&[Under("reorder"), Operator(&["aten::conv*"]), Not(&HasGpu)], Left::Nothing)],
            // These work on many channels at once only in that layout.
            also: &[
                (&[Operator(&["aten::*_pool2d*"])], Left::Share(0.1)),
                (&[Operator(&["aten::*batch_norm*"])], Left::Share(0.4)),
            ],
            // Weights are converted in either layout, but results only in this one.
            needs: &[&[Under("from onednn"), In(&[Phase::Forward]), Operator(&["aten::conv2d"])]],
            ordinary_share: 0.03,
            headline: "Each convolution converts its tensors to another layout and back.",
            advice: "keep the model and its inputs in channels_last",
            price: "code that calls view() on activations needs reshape()",
            ..Waste::EMPTY
        },
        Waste {
            name: "chains on a GPU",
            cause: "fusable_kernels",
            time: &[(&[IN_PASSES, Kernel(&["*at::native::*"]), Kind(MOVES_MEMORY)], Left::OneOfEachChain)],
            also: &[(&[IN_PASSES, OnThread, Operator(ELEMENTWISE)], Left::Nothing), PYTHON_IN_MODEL],
            cured_by: COMPILED,
            ordinary_share: 0.1,
            headline: "Element-wise kernels run in chains, and each reads and writes whole tensors.",
            advice: "compile the model, which fuses them",
            price: "time to compile, at the start and for each new shape",
            ..Waste::EMPTY
        },
        Waste {
            name: "chains on a CPU",
            cause: "fusable_kernels",
            time: &[
                (&[In(&[Phase::Forward]), Not(&HasGpu), Not(&Aside), Operator(ELEMENTWISE)], Left::Share(0.1)),
                (&[Node(ELEMENTWISE_NODES), Not(&HasGpu)], Left::Share(0.1)),
            ],
            // The sums of gradients, which alone are no sign of a chain.
            also: &[(&[In(&[Phase::Backward]), Operator(ELEMENTWISE)], Left::Share(0.1)), PYTHON_IN_MODEL],
            cured_by: COMPILED,
            ordinary_share: 0.25,
            headline: "Element-wise operators run one by one, and each reads and writes whole tensors.",
            advice: "compile the model, which fuses them",
            price: "time to compile, at the start and for each new shape",
            ..Waste::EMPTY
        },
        Waste {
            name: "fsdp gathers",
            cause: "fsdp_all_gather",
            time: &[(&[Under("fsdp gather"), Under("fsdp backward")], Left::Nothing)],
            headline: "FSDP gathers the parameters a second time, for the backward pass.",
            beside: &[
                ("its all-gathers for the forward pass", &[Under("fsdp gather"), Not(&Under("fsdp backward"))]),
                ("its reduce-scatters", &[Under("fsdp reduce"), Not(&Under("fsdp gather"))]),
            ],
            advice: "keep them after the forward pass",
            price: "memory for all parameters on each rank",
            ..Waste::EMPTY
        },
        Waste {
            name: "fsdp scatters",
            cause: "fsdp_reduce_scatter",
            time: &[(&[Under("fsdp reduce"), Not(&Under("fsdp gather"))], Left::Share(0.5))],
            // Only a kernel's name gives the type away.
            needs: &[&[Under("fsdp reduce"), Kernel(&["*ReduceScatter*_f32*", "*ReduceScatter*_float*"])]],
            headline: "FSDP reduce-scatters the gradients in float32.",
            beside: &[("its all-gathers", &[Under("fsdp gather")])],
            advice: "reduce them in bfloat16",
            price: "precision of the gradients' sum, the more so with many ranks",
            ..Waste::EMPTY
        },
    ],
    remedies: &[
        Remedy {
            when: &[Operator(&["aten::*"])],
            changes: &[
                ("recomputation", "x = block(x)  # in place of checkpoint(block, x)"),
                ("adam", "torch.optim.AdamW(params, ..., fused=True)  # or Adam"),
                ("sgd", "torch.optim.SGD(params, ..., fused=True)"),
                ("metrics", "if step % 50 == 0: ..."),
                ("tf32", "torch.set_float32_matmul_precision(\"high\")"),
                ("float16", "with torch.autocast(\"cuda\", torch.float16): ...  # and a GradScaler"),
                ("layout on a CPU", "model.to(memory_format=torch.channels_last)"),
                ("layout on a GPU", "model.to(memory_format=torch.channels_last)"),
                ("layout in 3-D", "model.to(memory_format=torch.channels_last_3d)"),
                ("chains on a CPU", "model = torch.compile(model)"),
                ("chains on a GPU", "model = torch.compile(model)"),
                ("small grids", "DataLoader(dataset, batch_size=4 * batch_size)"),
            ],
        },
        Remedy {
            when: &[Under("fsdp")],
            changes: &[
                ("fsdp gathers", "fully_shard(layer, ..., reshard_after_forward=False)"),
                ("fsdp scatters", "MixedPrecisionPolicy(..., reduce_dtype=torch.bfloat16)"),
            ],
        },
        Remedy {
            when: &[Under("fsdp1")],
            changes: &[
                ("fsdp gathers", "FSDP(model, ..., sharding_strategy=ShardingStrategy.SHARD_GRAD_OP)"),
                ("fsdp scatters", "MixedPrecision(..., reduce_dtype=torch.bfloat16)"),
            ],
        },
    ],
    ..Framework::EMPTY
};

/// A job that compiles already needs other advice for what it has left out.
const COMPILED: &[Signs] = &[
    &[Kernel(&["triton_poi_*", "triton_red_*", "triton_per_*"])],
    &[Operator(&["cpp_fused*"])],
];
const IN_PASSES: Sign = In(&[Phase::Forward, Phase::Backward]);
/// Compiling also does away with the Python between the operators.
const PYTHON_IN_MODEL: Rule = (
    &[In(&[Phase::Forward]), OnThread, Does(Cause::Python)],
    Left::Nothing,
);
/// An optimizer's label also spans its closure, whose matrix products are no part of the update.
#[rustfmt::skip]
const UPDATES: Sign = Not(&Operator(&[
    "aten::_fused_*", "aten::*mm", "aten::linear", "aten::matmul", "aten::*conv*", "aten::*attention*", "aten::*norm*",
    "aten::*_backward*", "aten::*loss*", "aten::embedding*",
]));
const MOVES_MEMORY: &[KernelKind] = &[
    KernelKind::Elementwise,
    KernelKind::Reduction,
    KernelKind::Copy,
];

#[rustfmt::skip]
const ELEMENTWISE: Patterns = &[
    "aten::add", "aten::add_", "aten::sub", "aten::rsub", "aten::mul", "aten::mul_", "aten::div", "aten::div_",
    "aten::neg", "aten::abs", "aten::pow", "aten::square", "aten::sqrt", "aten::rsqrt", "aten::reciprocal", "aten::exp",
    "aten::log", "aten::log1p", "aten::erf", "aten::sin", "aten::cos", "aten::tanh*", "aten::sigmoid*", "aten::gelu*",
    "aten::silu*", "aten::relu*", "aten::softplus*", "aten::threshold_backward", "aten::clamp*", "aten::where",
    "aten::masked_fill*", "aten::mean", "aten::sum", "aten::var", "aten::cat",
];
#[rustfmt::skip]
const ELEMENTWISE_NODES: Patterns = &[
    "AddBackward*", "SubBackward*", "MulBackward*", "DivBackward*", "NegBackward*", "AbsBackward*", "PowBackward*",
    "SqrtBackward*", "RsqrtBackward*", "ExpBackward*", "LogBackward*", "ErfBackward*", "SinBackward*", "CosBackward*",
    "TanhBackward*", "SigmoidBackward*", "GeluBackward*", "SiluBackward*", "ReluBackward*", "SoftplusBackward*",
    "ClampBackward*", "WhereBackward*", "MaskedFillBackward*", "MeanBackward*", "VarBackward*",
];
/// What training code reads off its tensors, and does not feed to the model.
#[rustfmt::skip]
const STATISTICS: Patterns = &[
    "aten::item", "aten::argmax", "aten::topk", "aten::norm", "aten::linalg_*norm", "aten::histc",
    "aten::histogram", "aten::quantile",
];
#[rustfmt::skip]
const METRIC_FUNCTIONS: Patterns = &[
    "metrics", "compute_metric*", "calculate_metric*", "get_metric*", "update_metric*", "log_metric*", "accuracy",
    "*_accuracy", "log_stats", "log_step", "log_gradients", "log_histograms",
];
#[rustfmt::skip]
const METRIC_LABELS: Patterns = &[
    "metric*", "*metrics*", "*Metric*:update*", "*Metric*:compute*", "logging", "## logging ##",
];
