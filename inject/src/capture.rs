//! Which streams are being captured into a graph. Work launched on those is noted, and does not run.
//!
//! A capture spreads to each stream that waits for an event recorded on one of its streams.

use std::ffi::CStr;
use std::sync::Mutex;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use cudarc::cupti::sys::CUpti_CallbackData;
use rustc_hash::FxHashSet;

use crate::activity::without_variant;
use crate::effect::Effect;
use crate::host;

/// `CU_STREAM_PER_THREAD`. The handle 0 means the same in a capture, which the legacy stream has none of.
const PER_THREAD: usize = 2;

/// So that launches take no lock unless a capture is in progress.
static IS_ANY: AtomicBool = AtomicBool::new(false);
static CAPTURES: Mutex<Vec<Capture>> = Mutex::new(Vec::new());

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Stream {
    Handle(usize),
    OfThread(u32),
}

struct Capture {
    origin: Option<Stream>,
    /// It decides for calls whose stream cannot be told.
    tid: u32,
    streams: FxHashSet<Stream>,
    events: FxHashSet<usize>,
}

impl Capture {
    fn takes(&self, stream: Option<Stream>) -> bool {
        match stream.filter(|_| self.origin.is_some()) {
            Some(stream) => self.streams.contains(&stream),
            None => self.tid == host::tid(),
        }
    }
}

pub fn reset() {
    change(Vec::clear);
}

fn change(edit: impl FnOnce(&mut Vec<Capture>)) {
    let mut captures = host::lock(&CAPTURES);
    edit(&mut captures);
    IS_ANY.store(!captures.is_empty(), Relaxed);
}

/// Whether the work of this call goes into a graph.
///
/// # Safety
/// `data` is what CUPTI passed to the callback that is running, and names its function.
#[inline]
pub unsafe fn takes(data: &CUpti_CallbackData) -> bool {
    IS_ANY.load(Relaxed) && {
        // SAFETY: the caller vouches for the data.
        let stream = unsafe { stream_of(data) };
        let captures = host::lock(&CAPTURES);
        captures.iter().any(|capture| capture.takes(stream))
    }
}

/// Takes note of a call that has returned.
///
/// # Safety
/// `data` is what CUPTI passed to the callback that is running, and `effect` came from it.
#[inline]
pub unsafe fn follow(effect: Effect, has_failed: bool, data: &CUpti_CallbackData) {
    // SAFETY: the caller vouches for the data. These are the event's places in the parameters.
    let (stream, word) = unsafe { (|| stream_of(data), |index| parameter(data, index)) };
    match effect {
        // A capture that has gone wrong ends with an error.
        Effect::EndCapture => change(|captures| {
            let stream = stream();
            captures.retain(|capture| !capture.takes(stream));
        }),
        _ if has_failed => {}
        Effect::BeginCapture => change(|captures| {
            captures.push(Capture {
                origin: stream(),
                tid: host::tid(),
                streams: stream().into_iter().collect(),
                events: FxHashSet::default(),
            })
        }),
        Effect::RecordEvent if IS_ANY.load(Relaxed) => {
            if let Some(event) = word(0) {
                for capture in &mut *host::lock(&CAPTURES) {
                    match capture.takes(stream()) {
                        true => capture.events.insert(event),
                        false => capture.events.remove(&event),
                    };
                }
            }
        }
        Effect::AwaitEvent if IS_ANY.load(Relaxed) => {
            for capture in &mut *host::lock(&CAPTURES) {
                if word(1).is_some_and(|event| capture.events.contains(&event)) {
                    capture.streams.extend(stream());
                }
            }
        }
        _ => {}
    }
}

/// # Safety
/// The call's parameters are longer than `index` words.
unsafe fn parameter(data: &CUpti_CallbackData, index: usize) -> Option<usize> {
    let words = data.functionParams.cast::<usize>();
    // SAFETY: the caller vouches for the length.
    (!words.is_null()).then(|| unsafe { words.add(index).read() })
}

/// The places are those of CUPTI's `generated_cuda_meta.h` and `generated_cuda_runtime_api_meta.h`.
///
/// # Safety
/// `data` is what CUPTI passed to the callback that is running, and names its function.
#[cold]
unsafe fn stream_of(data: &CUpti_CallbackData) -> Option<Stream> {
    /// In `CUlaunchConfig` and `cudaLaunchConfig_t` alike.
    const IN_CONFIGURATION: usize = 4;
    // SAFETY: the name is a constant C string, and says which struct the parameters are.
    let handle = unsafe {
        let word = |index| parameter(data, index);
        match without_variant(CStr::from_ptr(data.functionName).to_str().ok()?) {
            "cudaStreamBeginCapture" | "cuStreamBeginCapture" => word(0),
            "cudaStreamBeginCaptureToGraph" | "cuStreamBeginCaptureToGraph" => word(0),
            "cudaStreamEndCapture" | "cuStreamEndCapture" => word(0),
            "cudaStreamWaitEvent" | "cuStreamWaitEvent" => word(0),
            "cudaEventRecord" | "cuEventRecord" => word(1),
            "cudaEventRecordWithFlags" | "cuEventRecordWithFlags" => word(1),
            "cudaGraphLaunch" | "cuGraphLaunch" => word(1),
            "cudaMemsetAsync" | "cuMemsetD8Async" | "cuMemsetD32Async" | "cuMemcpyAsync" => word(3),
            "cudaMemcpyAsync" => word(4),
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
