//! What runs on the job's own threads, on entry to and exit from each CUDA call.
//!
//! Activity records say nothing of a call until it has returned, nor of work until it has run. The
//! callbacks tell what is still to come, and are the only safe place to finalize CUPTI.

use std::cell::Cell;
use std::ffi::{CStr, c_void};
use std::sync::Mutex;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64};

use cudarc::cupti::sys::{CUpti_ApiCallbackSite, CUpti_CallbackData, CUpti_CallbackDomain};
use profd_inject_abi::Record;

use crate::cupti::{Cupti, Subscriber};
use crate::host;
use crate::window::Window;

pub const DRIVER_DOMAIN: u32 = CUpti_CallbackDomain::CUPTI_CB_DOMAIN_DRIVER_API as u32;
pub const RUNTIME_DOMAIN: u32 = CUpti_CallbackDomain::CUPTI_CB_DOMAIN_RUNTIME_API as u32;

#[repr(align(64))]
struct Slot(AtomicU64);

/// The start of each call in progress, or 0. A call that finds no slot is not waited for.
static IN_PROGRESS: [Slot; 256] = [const { Slot(AtomicU64::new(0)) }; _];
static THREADS_SEEN: AtomicU32 = AtomicU32::new(0);
/// Counts subscriptions. A call in progress when one ends never gets its exit callback.
static SUBSCRIPTION: AtomicU32 = AtomicU32::new(0);
/// Graph captures in progress. Launches during one are noted in the graph, and do not run.
static CAPTURES: AtomicU32 = AtomicU32::new(0);

static WANTS_FINALIZE: AtomicBool = AtomicBool::new(false);
/// Held during finalization, so that whoever takes the request back knows that it is over.
static TO_FINALIZE: Mutex<Option<(&'static Cupti, Subscriber)>> = Mutex::new(None);

/// A thread's outermost call. A runtime call makes driver calls, which have callbacks too.
#[derive(Clone, Copy)]
struct Outermost {
    subscription: u32,
    callback: (u32, u32),
    start_ns: u64,
    slot: Option<&'static Slot>,
}

impl Outermost {
    fn end(self) {
        OUTERMOST.set(None);
        if let Some(slot) = self.slot {
            // After a reset the slot may be another call's.
            let _ = slot.0.compare_exchange(self.start_ns, 0, Release, Relaxed);
        }
    }
}

thread_local! {
    static OUTERMOST: Cell<Option<Outermost>> = const { Cell::new(None) };
    static FIRST_SLOT: usize = THREADS_SEEN.fetch_add(1, Relaxed) as usize;
}

/// Call before subscribing.
pub fn reset() {
    SUBSCRIPTION.fetch_add(1, Relaxed);
    CAPTURES.store(0, Relaxed);
    IN_PROGRESS.iter().for_each(|slot| slot.0.store(0, Relaxed));
}

pub fn oldest_call_in_progress_ns() -> Option<u64> {
    IN_PROGRESS
        .iter()
        .map(|slot| slot.0.load(Acquire))
        .filter(|&start_ns| start_ns != 0)
        .min()
}

/// Has the next CUDA call that returns alone unsubscribe and finalize.
pub fn request_finalize(cupti: &'static Cupti, subscriber: Subscriber) {
    *host::lock(&TO_FINALIZE) = Some((cupti, subscriber));
    WANTS_FINALIZE.store(true, Relaxed);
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
    if !matches!(domain, DRIVER_DOMAIN | RUNTIME_DOMAIN) || host::is_forked_child() {
        return;
    }
    host::shielded(|| {
        // SAFETY: in these domains CUPTI passes this struct, whose layout has never changed.
        let data = unsafe { &*data.cast::<CUpti_CallbackData>() };
        let subscription = SUBSCRIPTION.load(Relaxed);
        if let Some(stale) = OUTERMOST
            .get()
            .filter(|call| call.subscription != subscription)
        {
            stale.end();
        }
        match (
            data.callbackSite == CUpti_ApiCallbackSite::CUPTI_API_ENTER,
            OUTERMOST.get(),
        ) {
            (true, None) => enter(subscription, (domain, id)),
            // SAFETY: this is an exit callback, with CUPTI's own data.
            (false, Some(call)) if call.callback == (domain, id) => unsafe { exit(call, data) },
            _ => {}
        }
    });
}

fn enter(subscription: u32, callback: (u32, u32)) {
    let start_ns = host::wall_clock_ns();
    let first = FIRST_SLOT.with(|first| *first);
    let mut slots = (first..first + 8).map(|index| &IN_PROGRESS[index % IN_PROGRESS.len()]);
    let slot = slots.find(|slot| {
        slot.0
            .compare_exchange(0, start_ns, Release, Relaxed)
            .is_ok()
    });
    OUTERMOST.set(Some(Outermost {
        subscription,
        callback,
        start_ns,
        slot,
    }));
}

/// # Safety
/// `data` is what CUPTI passed to the exit callback that is running.
unsafe fn exit(call: Outermost, data: &CUpti_CallbackData) {
    // SAFETY: at the exit this points to a `CUresult` or a `cudaError_t`, both 0 for success.
    let has_failed = unsafe { data.functionReturnValue.cast::<u32>().as_ref() }
        .is_some_and(|&result| result != 0);
    // SAFETY: the name is a constant C string.
    let name = (!data.functionName.is_null()).then(|| unsafe { CStr::from_ptr(data.functionName) });
    match name.map_or(Effect::Other, |name| effect(name.to_bytes())) {
        Effect::Launch if !has_failed && CAPTURES.load(Relaxed) == 0 => {
            if let Some(window) = Window::current() {
                // With the ring full this is not missed: the call and its work are counted apart.
                let _ = window.ring.write(&Record::Launch {
                    correlation: data.correlationId,
                    start_ns: call.start_ns,
                });
            }
        }
        Effect::BeginCapture if !has_failed => _ = CAPTURES.fetch_add(1, Relaxed),
        Effect::EndCapture => {
            _ = CAPTURES.fetch_update(Relaxed, Relaxed, |count| count.checked_sub(1))
        }
        _ => {}
    }
    call.end();
    // Finalizing has been known to crash when it races another thread's call.
    if is_finalize_pending()
        && oldest_call_in_progress_ns().is_none()
        && let Ok(mut request) = TO_FINALIZE.try_lock()
        && let Some((cupti, subscriber)) = request.take()
    {
        cupti.unsubscribe(subscriber);
        // SAFETY: this is an exit callback, and our thread keeps out of CUPTI until it has taken
        // the request back.
        unsafe { cupti.finalize() };
        WANTS_FINALIZE.store(false, Relaxed);
    }
}

enum Effect {
    Launch,
    BeginCapture,
    EndCapture,
    Other,
}

/// Goes by name, which also covers the variants that later releases add.
fn effect(function: &[u8]) -> Effect {
    let verb = function
        .strip_prefix(b"cuda")
        .or(function.strip_prefix(b"cu"))
        .unwrap_or_default();
    let is = |prefix: &str| verb.starts_with(prefix.as_bytes());
    if (is("Launch") && !is("LaunchHostFunc")) || is("Memcpy") || is("Memset") || is("GraphLaunch")
    {
        Effect::Launch
    } else if is("StreamBeginCapture") {
        Effect::BeginCapture
    } else if is("StreamEndCapture") {
        Effect::EndCapture
    } else {
        Effect::Other
    }
}
