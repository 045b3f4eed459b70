//! JAX, and XLA under it.

use crate::cause::Cause;
use crate::framework::Meaning::*;
use crate::framework::{Framework, KernelKind, Operator};
use crate::steps::{Clue, Identity, Lookup::*, MarkerKind, StepFunction};
use crate::waste::{Remedy, Sign::Under};

#[rustfmt::skip]
pub static FRAMEWORK: Framework = Framework {
    name: "JAX",
    libraries: &["libjax_common", "xla_extension"],
    packages: "jax jaxlib flax optax orbax chex equinox haiku jaxtyping",
    source_tree: "jax/_src/",
    files: &[
        (Computes, &["jax/*", "jaxlib/*"]),
        (Tags("jax"), &["jax/*", "libjax_common*", "xla_extension*"]),
        (Does(Cause::Checkpoint), &["*orbax/checkpoint/*"]),
        (Does(Cause::Compile), &["*jax/_src/compiler.py"]),
    ],
    python: &[
        (Does(Cause::Compile), &["*jax/_src/interpreters/mlir.py"], &["lower_*"]),
        (Does(Cause::Compile), &["*jax/_src/interpreters/partial_eval.py"], &["trace_to_*"]),
    ],
    operator: |function| thunk(function).map(Operator::forward),
    kernels: &[
        (KernelKind::Matmul, &["gemm_fusion*", "triton_gemm*"]),
        (KernelKind::Reduction, &["input_reduce_*", "loop_reduce_*", "triton_softmax*"]),
        (KernelKind::Layout, &["*_transpose_fusion*", "wrapped_transpose*"]),
        (KernelKind::Copy, &["*_concatenate_fusion*", "*_gather_fusion*", "*_scatter_fusion*", "*_slice_fusion*"]),
        (KernelKind::Elementwise, &["loop_*fusion*"]),
    ],
    remedies: &[Remedy {
        when: &[Under("jax")],
        changes: &[("tf32", "jax.config.update(\"jax_default_matmul_precision\", \"tensorfloat32\")")],
    }],
    step_functions: &[
        StepFunction::new(Named("PjitFunction_tp_vectorcall"), MarkerKind::ModelCall, Identity::Jitted)
            .titled("jax.jit"),
    ],
    step_libraries: &["libjax_common", "xla_extension"],
    // JAX is tracing a function that calls others.
    step_clues: &[Clue::Nests("cache_miss", None), Clue::Nests("trace_to_jaxpr", None)],
    releases: "0.12",
    ..Framework::EMPTY
};

/// XLA compiles a JAX function to thunks, whose kinds are all that has a name.
fn thunk(function: &str) -> Option<&str> {
    let function = function.strip_prefix("xla::")?;
    if function == "cpu::SlinkyThreadPool::Impl::WorkOnTask" {
        return Some("YnnFusionThunk");
    }
    let (class, method) = function.rsplit_once("::")?;
    let name = class.split('<').next()?.rsplit("::").next()?;
    let runs = ["Execute", "ExecuteInternal", "ExecuteOnStream"].contains(&method);
    (runs && name.ends_with("Thunk")).then(|| name.trim_start_matches("Small"))
}

/// Whether JAX made the Python function to go with one that it compiles.
pub fn is_jit_helper(module: &str, function: &str) -> bool {
    module == "jax._src.pjit" || function.contains("cache_miss")
}

/// Whether the module is of a library whose compiled functions are only parts of a step.
pub fn is_own_module(module: &str) -> bool {
    matches!(
        module.split('.').next(),
        Some("jax" | "jaxlib" | "optax" | "chex")
    )
}
