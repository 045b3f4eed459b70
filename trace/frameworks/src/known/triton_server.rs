//! NVIDIA's Triton Inference Server, which calls a backend's library once for each batch.

use crate::framework::{Framework, Meaning::*};
use crate::steps::{Binary, Identity, Lookup::InAnyFile, MarkerKind, StepFunction};

const EXECUTE: &str = "TRITONBACKEND_ModelInstanceExecute";

#[rustfmt::skip]
pub static FRAMEWORK: Framework = Framework {
    name: "Triton",
    libraries: &["libtritonserver"],
    native: &[(AwaitsWork, &["triton::core::RateLimiter::DequeuePayload"])],
    step_functions: &[
        StepFunction::new(InAnyFile(execute), MarkerKind::ModelCall, Identity::FirstArgument)
            .titled("symbol:TRITONBACKEND_ModelInstanceExecute"),
    ],
    serves: true,
    ..Framework::EMPTY
};

fn execute(binary: &dyn Binary) -> Vec<u64> {
    let is_backend = profd_capture::names::base_name(binary.path()).starts_with("libtriton_");
    let symbols = is_backend
        .then(|| binary.symbols(EXECUTE, true))
        .into_iter()
        .flatten();
    Vec::from_iter(
        symbols
            .filter(|one| one.is_code && one.name == EXECUTE)
            .map(|one| one.address),
    )
}
