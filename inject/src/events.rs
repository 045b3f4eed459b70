//! Which stream a wait for a CUDA event depends on.
//!
//! This is read from the calls' arguments. CUPTI has records of events too, but in 12.8 and 12.9 it
//! times them on the GPU, which changes how the job runs.

use std::ffi::CStr;
use std::ptr::null_mut;
use std::sync::atomic::Ordering::Acquire;

use cudarc::cupti::sys::CUpti_CallbackData;
use profd_inject_abi::Record;

use crate::call_kind::CallKind;
use crate::cupti::Cupti;
use crate::parameters::parameter;
use crate::shared::Shared;
use crate::{graph_capture, host};

/// When a job has more events than this, those recorded so far are forgotten.
const MOST_EVENTS: usize = 1 << 16;
/// The handles up to this one name a default stream of the current context.
const LAST_DEFAULT_STREAM: usize = 2;

/// A wait is for the recording that is the latest as it begins.
///
/// # Safety
/// `data` is what CUPTI passed to the callback that is running, and `call_kind` came from it.
#[inline]
pub unsafe fn enter(shared: &Shared, call_kind: CallKind, data: &CUpti_CallbackData) {
    let index = match call_kind {
        CallKind::SynchronizeEvent => 0,
        CallKind::AwaitEvent => 1,
        _ => return,
    };
    if let Some(window) = shared.window.get()
        // SAFETY: these functions have their event there.
        && let Some(event) = unsafe { parameter(data, index) }
        && let Some((stream, recorded_by)) = host::lock(&window.events).get(&event).copied()
    {
        window.writer.send(Some(Record::Awaited {
            correlation: data.correlationId,
            stream,
            recorded_by,
        }));
    }
}

/// # Safety
/// `data` is what CUPTI passed to the callback that is running, and `call_kind` came from it.
#[inline]
pub unsafe fn leave(
    shared: &Shared,
    call_kind: CallKind,
    has_failed: bool,
    data: &CUpti_CallbackData,
) {
    if !has_failed
        && matches!(call_kind, CallKind::RecordEvent | CallKind::DestroyEvent)
        && let Some(window) = shared.window.get()
        // SAFETY: these functions have their event there.
        && let Some(event) = unsafe { parameter(data, 0) }
    {
        let is_recorded = call_kind == CallKind::RecordEvent && window.has_calls.load(Acquire);
        // SAFETY: the caller vouches for the data, and the call has succeeded.
        let stream = is_recorded
            .then(|| unsafe { recording_stream(data) })
            .flatten();
        let mut events = host::lock(&window.events);
        if events.len() >= MOST_EVENTS {
            events.clear();
        }
        match stream {
            Some(stream) => events.insert(event, (stream, data.correlationId)),
            None => events.remove(&event),
        };
    }
}

/// None if the stream is being captured into a graph, since nothing is then recorded.
///
/// # Safety
/// `data` is that of the exit from a call that has recorded an event.
unsafe fn recording_stream(data: &CUpti_CallbackData) -> Option<u32> {
    // SAFETY: the name is a constant C string. The stream is the second argument, and is valid, as
    // the call has succeeded.
    unsafe {
        let stream = parameter(data, 1).filter(|_| !graph_capture::takes(data))?;
        let is_per_thread = CStr::from_ptr(data.functionName)
            .to_str()
            .ok()?
            .contains("_ptsz");
        let is_default = stream <= LAST_DEFAULT_STREAM;
        let context = if is_default {
            data.context.cast()
        } else {
            null_mut()
        };
        Cupti::found()?.stream_id(context, stream, is_per_thread)
    }
}
