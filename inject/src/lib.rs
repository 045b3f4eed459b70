//! The library that profd loads into CUDA processes.
//!
//! It listens for an engine, and touches CUPTI only while one asks for tracing. Nothing here may
//! harm the host process: no panic or output reaches it, and no launch waits for the engine.
//!
//! The library has no Rust interface. CUDA loads it, and calls the functions in this file:
//!
//! ```sh
//! eval "$(profctl env)"    # sets CUDA_INJECTION64_PATH and NVTX_INJECTION64_PATH
//! python train.py &
//! profctl record --pid $! --duration 5s
//! ```
//!
//! Code runs on three kinds of thread. Our own runs `server`, which passes the engine's commands to
//! `tracer`. The job's threads run `callbacks` and `nvtx`, which report each launch with its `stack`.
//! CUPTI's thread returns `buffers`, whose records `activity` decodes. All three write to a ring in
//! shared memory, which `profd_inject_abi` defines.

mod activity;
mod arch;
mod backlog;
mod buffers;
mod call_kind;
mod callbacks;
mod clock;
mod collection;
mod cupti;
mod descriptor;
mod discovery;
mod driver;
mod events;
mod graph_capture;
mod hash;
mod host;
mod launch;
mod lifecycle;
mod loader;
mod nccl;
mod nvtx;
mod origins;
mod other_profiler;
mod parameters;
mod peer;
mod profiler_range;
mod record_writer;
mod redirect;
mod server;
mod shared;
mod stack;
mod tracer;
mod window;

use std::ffi::c_int;

use lifecycle::Library;

const SUCCESS: c_int = 1;

/// Called by the driver from inside `cuInit`, through `CUDA_INJECTION64_PATH`.
///
/// It reports success whatever happens, as the driver's reaction to anything else is undocumented.
#[unsafe(no_mangle)]
pub extern "C" fn InitializeInjection() -> c_int {
    host::catch_panics(|| {
        let Some(library) = Library::start() else {
            return;
        };
        server::await_session(library.shared);
        // CUPTI is started on this thread. On another, its start-up could wait for a lock that
        // `cuInit` holds while it waits for us.
        library.cuda_arrived(true);
    });
    SUCCESS
}

/// Called by NVTX through `NVTX_INJECTION64_PATH`, once for each module that uses it, and perhaps
/// before `cuInit`. On failure NVTX would unload the library.
///
/// # Safety
/// The argument is NVTX's own.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn InitializeInjectionNvtx2(tables: Option<nvtx::GetExportTable>) -> c_int {
    host::catch_panics(|| {
        let Some(tables) = tables else { return };
        // SAFETY: the caller vouches for the function.
        unsafe { nvtx::install_hooks(tables) };
        if let Some(library) = Library::start() {
            server::await_session(library.shared);
        }
    });
    SUCCESS
}

/// Called by NVTX after `InitializeInjectionNvtx2`, once for each extension that a module uses.
///
/// # Safety
/// The argument is NVTX's own.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn InitializeInjectionNvtxExtension(
    extension: Option<&nvtx::Extension>,
) -> c_int {
    // SAFETY: the caller vouches for the argument.
    host::catch_panics(|| extension.map(|it| unsafe { nvtx::install_extension_hooks(it) }));
    SUCCESS
}

/// Called on a new thread by `--attach`, in a process whose CUDA is running already.
#[unsafe(no_mangle)]
pub extern "C" fn profd_attach() {
    host::catch_panics(|| {
        if let Some(library) = Library::start() {
            library.cuda_arrived(false);
            nvtx::hook_later_modules();
        }
    });
}
