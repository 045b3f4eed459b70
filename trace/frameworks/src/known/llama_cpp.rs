//! llama.cpp and its server.

use crate::framework::{Framework, Meaning::*};
use crate::steps::{Identity, Lookup::Exported, MarkerKind, StepFunction};

#[rustfmt::skip]
pub static FRAMEWORK: Framework = Framework {
    name: "llama.cpp",
    libraries: &["libllama.so"],
    packages: "llama_cpp",
    files: &[
        (Computes, &["libggml*", "libllama.so*"]),
        (HasThreadPool, &["libggml*"]),
    ],
    native: &[(AwaitsWork, &["server_queue::start_loop"])],
    step_functions: &[StepFunction::new(Exported("llama_decode"), MarkerKind::ModelCall, Identity::FirstArgument).with_batch()],
    step_libraries: &["libllama.so"],
    serves: true,
    releases: "b9222",
    ..Framework::EMPTY
};
