//! What a CUDA function does, as far as it matters to us.

use std::ffi::CStr;
use std::sync::atomic::AtomicU8;
use std::sync::atomic::Ordering::Relaxed;

use cudarc::cupti::sys::CUpti_CallbackData;

use crate::cupti::DRIVER_DOMAIN;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum CallKind {
    Kernel,
    Transfer,
    Graph,
    Allocation,
    BeginCapture,
    EndCapture,
    RecordEvent,
    AwaitEvent,
    SynchronizeEvent,
    DestroyEvent,
    Synchronize,
    ProfilerStart,
    ProfilerStop,
    Other,
}

/// Functions are matched by the start of their names, which also covers the variants that later releases add.
const VERBS: &[(&str, CallKind)] = &[
    ("LaunchHostFunc", CallKind::Other),
    ("Launch", CallKind::Kernel),
    ("Memcpy", CallKind::Transfer),
    ("Memset", CallKind::Transfer),
    ("GraphLaunch", CallKind::Graph),
    ("Malloc", CallKind::Allocation),
    ("Free", CallKind::Allocation),
    ("HostAlloc", CallKind::Allocation),
    ("MemAlloc", CallKind::Allocation),
    ("MemFree", CallKind::Allocation),
    ("MemHostAlloc", CallKind::Allocation),
    ("MemCreate", CallKind::Allocation),
    ("MemRelease", CallKind::Allocation),
    ("StreamBeginCapture", CallKind::BeginCapture),
    ("StreamEndCapture", CallKind::EndCapture),
    ("EventRecord", CallKind::RecordEvent),
    ("StreamWaitEvent", CallKind::AwaitEvent),
    ("EventSynchronize", CallKind::SynchronizeEvent),
    ("EventDestroy", CallKind::DestroyEvent),
    ("DeviceSynchronize", CallKind::Synchronize),
    ("CtxSynchronize", CallKind::Synchronize),
    ("StreamSynchronize", CallKind::Synchronize),
    ("ProfilerStart", CallKind::ProfilerStart),
    ("ProfilerStop", CallKind::ProfilerStop),
    ("ArrayCreate", CallKind::Allocation),
    ("", CallKind::Other),
];

/// By domain and callback id: one more than the function's row of `VERBS`, or 0.
static KNOWN: [[AtomicU8; 2048]; 2] = [const { [const { AtomicU8::new(0) }; _] }; _];

impl CallKind {
    /// # Safety
    /// `data` is what CUPTI passed to the callback that is running.
    pub unsafe fn of(domain: u32, id: u32, data: &CUpti_CallbackData) -> Self {
        if data.functionName.is_null() {
            return Self::Other;
        }
        let known = KNOWN[usize::from(domain == DRIVER_DOMAIN)].get(id as usize);
        if let Some(row) = known.and_then(|known| known.load(Relaxed).checked_sub(1)) {
            return VERBS[usize::from(row)].1;
        }
        // SAFETY: the name is a constant C string.
        let name = unsafe { CStr::from_ptr(data.functionName) }.to_bytes();
        // From CUDA 13 there is a `__cudaLaunchKernel` too.
        let name = name.strip_prefix(b"__").unwrap_or(name);
        let verb = name
            .strip_prefix(b"cuda")
            .or(name.strip_prefix(b"cu"))
            .unwrap_or_default();
        let row = VERBS
            .iter()
            .take_while(|(start, _)| !verb.starts_with(start.as_bytes()))
            .count();
        known.inspect(|known| known.store(row as u8 + 1, Relaxed));
        VERBS[row].1
    }

    pub fn gives_work(self) -> bool {
        matches!(self, Self::Kernel | Self::Transfer | Self::Graph)
    }
}
