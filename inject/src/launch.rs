//! Tells the engine of a call that launches work or allocates, as that call begins.

use std::ffi::CStr;
use std::sync::atomic::Ordering::{Acquire, Relaxed};

use cudarc::cupti::sys::CUpti_CallbackData;
use profd_inject_abi::{Expected, MarkerKind, Record};

use crate::call_kind::CallKind;
use crate::graph_capture;
use crate::parameters::is_empty_transfer;
use crate::shared::Shared;

/// What has been reported of a thread's outermost call, and of the driver calls inside it.
#[derive(Clone, Copy, Default)]
pub struct LaunchReport {
    /// The id of the reported launch, or 0 if none has been reported.
    correlation: u32,
    is_awaited: bool,
    has_marked: bool,
}

impl LaunchReport {
    /// Whether all is already reported that an inner call with this id could add.
    pub fn covers(&self, shared: &Shared, correlation: u32) -> bool {
        correlation == self.correlation && (self.has_marked || !shared.watch.is_set())
    }

    /// # Safety
    /// `data` is what CUPTI passed to the entry callback that is running.
    #[inline]
    pub unsafe fn enter(
        &mut self,
        shared: &Shared,
        call_kind: CallKind,
        start_ns: u64,
        is_outermost: bool,
        data: &CUpti_CallbackData,
    ) {
        // SAFETY: the caller vouches for the data, and the kind came from its name.
        let runs_now = call_kind.gives_work() && !unsafe { graph_capture::takes(data) };
        if runs_now && !self.has_marked {
            // SAFETY: the caller vouches for the data.
            self.has_marked = unsafe { mark(shared, call_kind, start_ns, data) };
        }
        let correlation = data.correlationId;
        if correlation == self.correlation
            || !(call_kind.gives_work() || call_kind == CallKind::Allocation)
        {
            return;
        }
        let Some(window) = shared
            .window
            .get()
            .filter(|window| window.has_calls.load(Acquire))
        else {
            return;
        };
        if !call_kind.gives_work() && !window.has_allocations.load(Relaxed) {
            return;
        }
        // A driver call inside a runtime call usually shares its id. If not, the work may bear either.
        self.withdraw(shared);
        let expected = match call_kind {
            _ if !(is_outermost && runs_now && window.has_work.load(Acquire)) => Expected::Nothing,
            // SAFETY: the caller vouches for the data, and the kind came from its name.
            CallKind::Transfer if unsafe { is_empty_transfer(data) } => Expected::Nothing,
            CallKind::Kernel | CallKind::Transfer => Expected::Operation,
            CallKind::Graph => Expected::Graph,
            _ => Expected::Nothing,
        };
        // SAFETY: the kind came from this name, which is a constant C string.
        let call = unsafe { CStr::from_ptr(data.functionName) };
        let stack = window
            .stacks
            .take(&window.writer, start_ns, call)
            .unwrap_or(0);
        // With the ring full this is not counted here: the engine counts the work that lacks it.
        let is_written = window.writer.ring.write(&Record::Launch {
            correlation,
            start_ns,
            stack,
            expected,
        });
        if expected == Expected::Operation && call_kind == CallKind::Kernel {
            crate::nccl::launching(&window.writer, correlation);
        }
        self.correlation = correlation;
        self.is_awaited = is_written && expected != Expected::Nothing;
    }

    /// Tells the engine that the reported launch gives no work after all.
    pub fn withdraw(&mut self, shared: &Shared) {
        if std::mem::take(&mut self.is_awaited)
            && let Some(window) = shared.window.get()
        {
            // With the ring full, the engine gives up on the launch when it sees the losses.
            let _ = window.writer.ring.write(&Record::Withdrawal {
                correlation: self.correlation,
            });
        }
    }
}

/// Reports the call as a marker if the engine wants it, and returns whether it did.
///
/// # Safety
/// `data` is what CUPTI passed to the callback that is running.
unsafe fn mark(
    shared: &Shared,
    call_kind: CallKind,
    time_ns: u64,
    data: &CUpti_CallbackData,
) -> bool {
    let kind = match call_kind {
        // If the runtime does not know the name yet, the driver call inside will.
        CallKind::Kernel if !data.symbolName.is_null() => MarkerKind::Kernel,
        CallKind::Graph => MarkerKind::Graph,
        _ => return false,
    };
    let Some(watch) = shared.watch.get().filter(|watch| watch.wants(kind)) else {
        return false;
    };
    // SAFETY: in the callbacks of a kernel's launch this is a C string.
    let name = (kind == MarkerKind::Kernel).then(|| unsafe { CStr::from_ptr(data.symbolName) });
    watch.report(kind, time_ns, None, name.map(CStr::to_bytes));
    true
}
