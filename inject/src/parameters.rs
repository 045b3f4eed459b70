//! Reads the arguments of a CUDA call inside its callback.
//!
//! Their places are those of CUPTI's `generated_cuda_meta.h` and `generated_cuda_runtime_api_meta.h`.

use std::ffi::CStr;

use cudarc::cupti::sys::CUpti_CallbackData;

use crate::cupti::without_variant;
use crate::host;

/// `CU_STREAM_PER_THREAD`. In a capture the handle 0 means the same, as the legacy stream cannot be captured.
const PER_THREAD: usize = 2;

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Stream {
    Handle(usize),
    OfThread(u32),
}

/// # Safety
/// The call's parameters are longer than `index` words.
pub unsafe fn parameter(data: &CUpti_CallbackData, index: usize) -> Option<usize> {
    let words = data.functionParams.cast::<usize>();
    // SAFETY: the caller vouches for the length.
    (!words.is_null()).then(|| unsafe { words.add(index).read() })
}

/// # Safety
/// `data` is what CUPTI passed to the callback that is running, and names its function.
#[cold]
pub unsafe fn stream_of(data: &CUpti_CallbackData) -> Option<Stream> {
    /// In `CUlaunchConfig` and `cudaLaunchConfig_t` alike.
    const IN_CONFIGURATION: usize = 4;
    // SAFETY: the name is a constant C string, and says which struct the parameters are.
    let handle = unsafe {
        let word = |index| parameter(data, index);
        let name = CStr::from_ptr(data.functionName).to_str().ok()?;
        // The first versions of some driver functions have other arguments.
        let is_v2 = name.contains("_v2");
        match without_variant(name) {
            "cudaStreamBeginCapture" | "cuStreamBeginCapture" => word(0),
            "cudaStreamBeginCaptureToGraph" | "cuStreamBeginCaptureToGraph" => word(0),
            "cudaStreamEndCapture" | "cuStreamEndCapture" => word(0),
            "cudaStreamWaitEvent" | "cuStreamWaitEvent" => word(0),
            "cudaEventRecord" | "cuEventRecord" => word(1),
            "cudaEventRecordWithFlags" | "cuEventRecordWithFlags" => word(1),
            "cudaGraphLaunch" | "cuGraphLaunch" => word(1),
            "cudaMemcpy3DAsync" | "cudaMemcpy3DPeerAsync" => word(1),
            "cuMemcpy2DAsync" | "cuMemcpy3DAsync" | "cuMemcpy3DPeerAsync" => word(1),
            "cudaMemsetAsync" | "cuMemcpyAsync" | "cuMemcpyHtoDAsync" => word(3),
            "cuMemsetD8Async" | "cuMemsetD16Async" | "cuMemsetD32Async" => word(3),
            "cuMemcpyDtoHAsync" | "cuMemcpyDtoDAsync" if is_v2 => word(3),
            "cuMemcpy3DBatchAsync" if is_v2 => word(3),
            "cudaMemcpyAsync" | "cuMemcpy3DBatchAsync" => word(4),
            "cudaMemcpyToSymbolAsync" | "cudaMemcpyFromSymbolAsync" => word(5),
            "cudaMemset2DAsync" | "cuMemcpyPeerAsync" => word(5),
            "cudaMemcpy2DAsync" => word(7),
            "cuMemcpyBatchAsync" => word(if is_v2 { 7 } else { 8 }),
            "cudaMemcpyPeerAsync" | "cuLaunchKernel" | "cuLaunchCooperativeKernel" => word(5),
            "cudaLaunchKernel" | "cudaLaunchCooperativeKernel" => word(6),
            "cudaLaunchKernelExC" | "cuLaunchKernelEx" => word(0)
                .filter(|&address| address != 0)
                .map(|address| (address as *const usize).add(IN_CONFIGURATION).read()),
            _ => None,
        }
    }?;
    Some(match handle {
        0 | PER_THREAD => Stream::OfThread(host::tid()),
        _ => Stream::Handle(handle),
    })
}

/// Whether this is a copy or memset of no bytes, of which CUPTI makes no record.
///
/// # Safety
/// `data` is what CUPTI passed to the callback that is running, and names its function.
pub unsafe fn is_empty_transfer(data: &CUpti_CallbackData) -> bool {
    // SAFETY: the name is a constant C string.
    let name = unsafe { CStr::from_ptr(data.functionName) };
    let name = name.to_str().unwrap_or_default();
    let length = match without_variant(name) {
        "cudaMemcpy" | "cudaMemcpyAsync" | "cudaMemset" | "cudaMemsetAsync" => 2,
        "cudaMemcpyToSymbol" | "cudaMemcpyToSymbolAsync" => 2,
        "cudaMemcpyFromSymbol" | "cudaMemcpyFromSymbolAsync" => 2,
        "cuMemcpy" | "cuMemcpyAsync" => 2,
        "cuMemsetD8Async" | "cuMemsetD16Async" | "cuMemsetD32Async" => 2,
        // The first versions of these have 32-bit arguments.
        "cuMemcpyHtoD" | "cuMemcpyHtoDAsync" | "cuMemcpyDtoH" | "cuMemcpyDtoHAsync"
        | "cuMemcpyDtoD" | "cuMemcpyDtoDAsync" | "cuMemsetD8" | "cuMemsetD16" | "cuMemsetD32"
            if name.contains("_v2") =>
        {
            2
        }
        "cudaMemcpyPeer" | "cudaMemcpyPeerAsync" | "cuMemcpyPeer" | "cuMemcpyPeerAsync" => 4,
        _ => return false,
    };
    // SAFETY: the name says which struct the parameters are, and it has a `size_t` there.
    unsafe { parameter(data, length) == Some(0) }
}
