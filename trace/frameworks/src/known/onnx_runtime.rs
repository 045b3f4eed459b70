//! ONNX Runtime. Its wheels have no symbols.

use crate::framework::{Framework, Meaning::*};
use crate::serving::{Role::Request, Server, function};

#[rustfmt::skip]
pub static FRAMEWORK: Framework = Framework {
    packages: "onnxruntime",
    files: &[(Computes, &["*onnxruntime*"]), (HasThreadPool, &["*onnxruntime*"])],
    servers: &[Server {
        when: &[],
        helps_trainers: true,
        functions: &[function("onnxruntime.capi.onnxruntime_inference_collection", "Session.run", Request(None))],
    }],
    ..Framework::EMPTY
};
