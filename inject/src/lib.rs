//! The library that profd loads into CUDA processes.
//!
//! It listens for an engine, and touches CUPTI only while one asks for tracing. Nothing here may
//! harm the host: no panic or output reaches it, and no CUDA call waits for the engine.

mod activity;
mod buffers;
mod callbacks;
mod cupti;
mod descriptor;
mod host;
mod peer;
mod server;
mod tracer;
mod window;

use std::ffi::{c_int, c_void};
use std::sync::Once;

const SUCCESS: c_int = 1;

/// Called by the driver from inside `cuInit`, through `CUDA_INJECTION64_PATH`.
///
/// It reports success whatever happens, as the driver's reaction to anything else is undocumented.
#[unsafe(no_mangle)]
pub extern "C" fn InitializeInjection() -> c_int {
    static ONCE: Once = Once::new();
    if !host::is_forked_child() {
        host::shielded(|| ONCE.call_once(server::start));
    }
    SUCCESS
}

/// Called by NVTX through `NVTX_INJECTION64_PATH`, once for each module that uses it. With no hook
/// installed, that module's NVTX calls do nothing.
#[unsafe(no_mangle)]
pub extern "C" fn InitializeInjectionNvtx2(_get_export_table: *const c_void) -> c_int {
    SUCCESS
}
