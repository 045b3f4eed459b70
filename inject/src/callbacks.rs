//! What runs on the job's own threads, on entry to and exit from each CUDA call.
//!
//! Activity records say nothing of a call until it has returned, nor of work until it has run. The
//! callbacks tell what is still to come, and are the only safe place to finalize CUPTI.

use std::cell::Cell;
use std::ffi::c_void;
use std::sync::Mutex;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64};

use cudarc::cupti::sys::{CUpti_ApiCallbackSite, CUpti_CallbackData};

use crate::call_kind::CallKind;
use crate::cupti::{
    Cupti, DRIVER_DOMAIN, FATAL_ERROR, GRAPH_NODE_CREATED, RESOURCE_DOMAIN, RUNTIME_DOMAIN,
    STATE_DOMAIN, Subscriber,
};
use crate::launch::LaunchReport;
use crate::shared::Shared;
use crate::{backlog, events, graph_capture, host, origins, other_profiler, profiler_range};

#[repr(align(64))]
struct Slot(AtomicU64);

/// The start of each call in progress, or 0. A call that finds no slot is not waited for.
static IN_PROGRESS: [Slot; 256] = [const { Slot(AtomicU64::new(0)) }; _];
/// Counts subscriptions. A call in progress when one ends never gets its exit callback.
static SUBSCRIPTION: AtomicU32 = AtomicU32::new(0);

/// The `CUptiResult` over which CUPTI has finalized itself.
static FATAL: Mutex<Option<u32>> = Mutex::new(None);

static WANTS_FINALIZE: AtomicBool = AtomicBool::new(false);
/// Calls begun from this time on may be in progress during finalization.
static MAY_OVERLAP_FROM_NS: AtomicU64 = AtomicU64::new(u64::MAX);
/// Held during finalization, so that whoever takes the request back knows that it is over.
static TO_FINALIZE: Mutex<Option<(&'static Cupti, Subscriber)>> = Mutex::new(None);

/// A thread's outermost call. A runtime call makes driver calls, which have callbacks too.
#[derive(Clone, Copy)]
struct Outermost {
    subscription: u32,
    callback: (u32, u32),
    start_ns: u64,
    slot: Option<&'static Slot>,
    reported: LaunchReport,
    has_made_node: bool,
}

impl Outermost {
    fn begin(subscription: u32, callback: (u32, u32)) -> Self {
        let start_ns = host::wall_clock_ns();
        let first = host::tid() as usize;
        let mut slots = (first..first + 8).map(|index| &IN_PROGRESS[index % IN_PROGRESS.len()]);
        let slot = slots.find(|slot| {
            slot.0
                .compare_exchange(0, start_ns, Release, Relaxed)
                .is_ok()
        });
        Self {
            subscription,
            callback,
            start_ns,
            slot,
            reported: LaunchReport::default(),
            has_made_node: false,
        }
    }

    fn end(self) {
        // After a reset the slot may be another call's.
        if let Some(slot) = self
            .slot
            .filter(|slot| slot.0.load(Relaxed) == self.start_ns)
        {
            slot.0.store(0, Release);
        }
    }
}

thread_local! {
    static OUTERMOST: Cell<Option<Outermost>> = const { Cell::new(None) };
}

/// Call before subscribing.
pub fn reset(is_inside_init: bool) {
    SUBSCRIPTION.fetch_add(1, Relaxed);
    take_fatal_error();
    graph_capture::reset(is_inside_init);
    IN_PROGRESS.iter().for_each(|slot| slot.0.store(0, Relaxed));
}

pub fn take_fatal_error() -> Option<u32> {
    host::lock(&FATAL).take()
}

pub fn oldest_call_in_progress_ns() -> Option<u64> {
    IN_PROGRESS
        .iter()
        .map(|slot| slot.0.load(Acquire))
        .filter(|&start_ns| start_ns != 0)
        .min()
}

/// Asks the next CUDA call that returns while no other is in progress to unsubscribe and finalize.
pub fn request_finalize(cupti: &'static Cupti, subscriber: Subscriber) {
    *host::lock(&TO_FINALIZE) = Some((cupti, subscriber));
    MAY_OVERLAP_FROM_NS.store(u64::MAX, Relaxed);
    WANTS_FINALIZE.store(true, Relaxed);
}

/// Lets finalization overlap with calls that began at `time_ns` or later, for a job whose calls
/// always overlap. An older call still prevents it: that call may be waiting for GPU work that
/// never ends, and finalization would then wait for that work too.
pub fn allow_overlap_with_calls_from(time_ns: u64) {
    MAY_OVERLAP_FROM_NS.store(time_ns, Relaxed);
}

pub fn is_finalize_pending() -> bool {
    WANTS_FINALIZE.load(Relaxed)
}

/// Takes the request back. Returns false if it has been carried out.
pub fn cancel_finalize() -> bool {
    WANTS_FINALIZE.store(false, Relaxed);
    host::lock(&TO_FINALIZE).take().is_some()
}

/// # Safety
/// Only CUPTI may call this.
pub unsafe extern "C" fn on_call(_: *mut c_void, domain: u32, id: u32, data: *const c_void) {
    let Some(shared) = Shared::get() else { return };
    // SAFETY: these are CUPTI's own arguments.
    unsafe { origins::on_callback(domain, id, data) };
    match (domain, id) {
        // SAFETY: in these domains CUPTI passes this struct, whose layout has never changed.
        (DRIVER_DOMAIN | RUNTIME_DOMAIN, _) => unsafe {
            on_api_call(shared, domain, id, &*data.cast())
        },
        (RESOURCE_DOMAIN, GRAPH_NODE_CREATED) => {
            OUTERMOST.set(OUTERMOST.get().map(|call| Outermost {
                has_made_node: true,
                ..call
            }))
        }
        (STATE_DOMAIN, FATAL_ERROR) => {
            // SAFETY: this is null or a `CUpti_StateData`, which starts with the result.
            *host::lock(&FATAL) =
                Some(unsafe { data.cast::<u32>().as_ref() }.map_or(0, |&result| result));
            // So that the job's threads do not flush, which would start CUPTI again.
            if let Some(window) = shared.window.get() {
                window.has_work.store(false, Release);
            }
        }
        _ => {}
    }
}

/// # Safety
/// `data` is what CUPTI passed to the callback that is running.
#[inline]
unsafe fn on_api_call(shared: &Shared, domain: u32, id: u32, data: &CUpti_CallbackData) {
    let is_entry = data.callbackSite == CUpti_ApiCallbackSite::CUPTI_API_ENTER;
    let subscription = SUBSCRIPTION.load(Relaxed);
    OUTERMOST.with(|outermost| {
        let current = outermost
            .get()
            .filter(|call| call.subscription == subscription);
        // SAFETY: this is a callback, with CUPTI's own data.
        let call_kind = || unsafe { CallKind::of(domain, id, data) };
        match current {
            Some(mut call) if !is_entry && call.callback == (domain, id) => {
                _ = host::catch_panics(|| {
                    // SAFETY: at the exit this is null or points to the result, which has at least four
                    // bytes. For the calls that we follow, 0 means success.
                    let result = unsafe { data.functionReturnValue.cast::<u32>().as_ref() };
                    let has_failed = result.is_some_and(|&result| result != 0);
                    let call_kind = call_kind();
                    let is_captured = call.has_made_node
                        && matches!(call_kind, CallKind::Kernel | CallKind::Transfer);
                    if has_failed || is_captured {
                        call.reported.withdraw(shared);
                    }
                    // SAFETY: this is CUPTI's own data, and the kind came from it.
                    unsafe {
                        if is_captured {
                            graph_capture::made_node(data);
                        }
                        graph_capture::follow(call_kind, has_failed, data);
                        events::leave(shared, call_kind, has_failed, data);
                    }
                    outermost.set(None);
                    call.end();
                    if !has_failed {
                        profiler_range::follow(shared, call_kind);
                    }
                    backlog::flush_if_too_long(shared);
                    finalize_if_wanted();
                })
            }
            Some(call) if call.reported.covers(shared, data.correlationId) => {}
            _ if is_entry => {
                _ = host::catch_panics(|| {
                    let mut call =
                        current.unwrap_or_else(|| Outermost::begin(subscription, (domain, id)));
                    let (call_kind, is_outermost) = (call_kind(), current.is_none());
                    // SAFETY: this is CUPTI's own data, and the kind came from it.
                    unsafe {
                        if is_outermost && call_kind == CallKind::BeginCapture {
                            graph_capture::begin(data);
                        }
                        if is_outermost {
                            events::enter(shared, call_kind, data);
                        }
                        call.reported
                            .enter(shared, call_kind, call.start_ns, is_outermost, data)
                    };
                    outermost.set(Some(call));
                })
            }
            _ => {}
        }
    });
}

/// Call this only from the exit callback of an outermost call.
fn finalize_if_wanted() {
    // Finalizing may wait for the GPU, and that would invalidate a capture.
    if is_finalize_pending()
        && !graph_capture::is_any_open()
        && !graph_capture::may_have_missed_one()
        && !other_profiler::has_appeared()
        && oldest_call_in_progress_ns()
            .is_none_or(|start_ns| start_ns >= MAY_OVERLAP_FROM_NS.load(Relaxed))
        && let Ok(mut request) = TO_FINALIZE.try_lock()
        && let Some((cupti, subscriber)) = request.take()
    {
        cupti.unsubscribe(subscriber);
        // SAFETY: this is an exit callback, and our thread calls no CUPTI function until it has
        // taken the request back.
        unsafe { cupti.finalize() };
        WANTS_FINALIZE.store(false, Relaxed);
    }
}
