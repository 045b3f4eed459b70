//! Follows the job's own use of CUPTI, as by torch.profiler, and makes room for it.
//!
//! CUPTI serves one client. A second subscriber is refused, and PyTorch then never tries again. A
//! client that does not subscribe replaces the first one's buffers and clock, and CUPTI tells
//! neither of them. So the calls with which a client takes CUPTI are redirected to this file.

use std::ffi::CStr;
use std::sync::OnceLock;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64, AtomicUsize};

use crate::cupti::{BufferCompleted, BufferRequested, Cupti};
use crate::host;
use crate::redirect::{Redirection, redirect};

/// How long a client that has registered its buffers or its clock may take to enable a kind.
const PREPARATION_NS: u64 = 2_000_000_000;

#[derive(Clone, Copy)]
enum Effect {
    Buffers,
    Clock,
    Enable,
    Disable,
    Finalize,
    /// CUPTI knows by itself who has subscribed, and the `_v2` functions are only for subscribers.
    Other,
}

/// Each of these functions takes at most four integers or pointers, and returns a `CUptiResult`.
type Function = unsafe extern "C" fn(usize, usize, usize, usize) -> u32;

const WATCHED: [(&CStr, Effect, Function); 10] = [
    (c"cuptiSubscribe", Effect::Other, hook::<0>),
    (c"cuptiSubscribe_v2", Effect::Other, hook::<1>),
    (
        c"cuptiActivityRegisterCallbacks",
        Effect::Buffers,
        hook::<2>,
    ),
    (
        c"cuptiActivityRegisterTimestampCallback",
        Effect::Clock,
        hook::<3>,
    ),
    (c"cuptiActivitySetAttribute", Effect::Other, hook::<4>),
    (c"cuptiSetThreadIdType", Effect::Other, hook::<5>),
    (c"cuptiActivityEnable", Effect::Enable, hook::<6>),
    (c"cuptiActivityEnableAndDump", Effect::Enable, hook::<7>),
    (c"cuptiActivityDisable", Effect::Disable, hook::<8>),
    (c"cuptiFinalize", Effect::Finalize, hook::<9>),
];

struct Hooks {
    originals: [Option<Function>; WATCHED.len()],
    give_way: fn(),
}

static HOOKS: OnceLock<Hooks> = OnceLock::new();
// Atomics only, as a forked child may make these calls too.
static HAS_APPEARED: AtomicBool = AtomicBool::new(false);
static CALLS_IN_PROGRESS: AtomicU32 = AtomicU32::new(0);
static PREPARING_SINCE_NS: AtomicU64 = AtomicU64::new(0);
static ENABLED_KINDS: [AtomicBool; 128] = [const { AtomicBool::new(false) }; _];
static BUFFER_CALLBACKS: [AtomicUsize; 2] = [const { AtomicUsize::new(0) }; _];

/// From now on, `give_way` runs on the job's thread before each call that takes CUPTI.
/// `cupti` keeps the real addresses. Only the first call of this has an effect.
pub fn watch(cupti: &Cupti, give_way: fn()) {
    if HOOKS.get().is_some() {
        return;
    }
    // SAFETY: a function ignores the argument registers that it has no use for.
    let originals = WATCHED.map(|(name, ..)| unsafe { cupti.look_up::<Function>(name) });
    let redirections =
        (WATCHED.iter().zip(originals)).filter_map(|(&(name, _, hook), original)| {
            Some(Redirection {
                name,
                from: original? as usize,
                to: hook as usize,
            })
        });
    if HOOKS
        .set(Hooks {
            originals,
            give_way,
        })
        .is_ok()
    {
        // SAFETY: each hook passes its arguments on, and neither we nor libcupti are unloaded.
        unsafe { redirect(&Vec::from_iter(redirections)) };
    }
}

/// Whether the job has used CUPTI itself, and has not finalized it since.
pub fn has_appeared() -> bool {
    HAS_APPEARED.load(SeqCst)
}

/// Whether the job is tracing, or about to.
pub fn is_active() -> bool {
    CALLS_IN_PROGRESS.load(SeqCst) > 0
        || host::wall_clock_ns().abs_diff(PREPARING_SINCE_NS.load(SeqCst)) < PREPARATION_NS
        || ENABLED_KINDS.iter().any(|kind| kind.load(SeqCst))
}

/// The functions with which the job lends CUPTI buffers, and gets them back.
pub fn buffer_callbacks() -> Option<(BufferRequested, BufferCompleted)> {
    let [requested, completed] = BUFFER_CALLBACKS.each_ref().map(|one| one.load(SeqCst));
    // SAFETY: CUPTI has accepted these addresses as such functions.
    (requested != 0 && completed != 0).then(|| unsafe {
        (
            std::mem::transmute::<usize, BufferRequested>(requested),
            std::mem::transmute::<usize, BufferCompleted>(completed),
        )
    })
}

unsafe extern "C" fn hook<const ROW: usize>(a: usize, b: usize, c: usize, d: usize) -> u32 {
    const NOT_INITIALIZED: u32 = 15;
    let Some((hooks, original)) = (HOOKS.get()).and_then(|all| Some((all, all.originals[ROW]?)))
    else {
        return NOT_INITIALIZED;
    };
    CALLS_IN_PROGRESS.fetch_add(1, SeqCst);
    HAS_APPEARED.store(true, SeqCst);
    host::catch_panics(hooks.give_way);
    // SAFETY: this is the call that the job meant to make.
    let result = unsafe { original(a, b, c, d) };
    if result == 0 {
        take_note(WATCHED[ROW].1, [a, b]);
    }
    CALLS_IN_PROGRESS.fetch_sub(1, SeqCst);
    result
}

fn take_note(effect: Effect, arguments: [usize; 2]) {
    let set_buffer_callbacks = |addresses: [usize; 2]| {
        for (callback, address) in BUFFER_CALLBACKS.iter().zip(addresses) {
            callback.store(address, SeqCst);
        }
    };
    let mut preparing_since_ns = 0;
    match effect {
        Effect::Buffers => {
            set_buffer_callbacks(arguments);
            preparing_since_ns = host::wall_clock_ns();
        }
        Effect::Clock => preparing_since_ns = host::wall_clock_ns(),
        Effect::Enable | Effect::Disable => {
            if let Some(kind) = ENABLED_KINDS.get(arguments[0] as u32 as usize) {
                kind.store(matches!(effect, Effect::Enable), SeqCst);
            }
        }
        Effect::Finalize => {
            HAS_APPEARED.store(false, SeqCst);
            set_buffer_callbacks([0; 2]);
            ENABLED_KINDS
                .iter()
                .for_each(|kind| kind.store(false, SeqCst));
        }
        Effect::Other => return,
    }
    PREPARING_SINCE_NS.store(preparing_since_ns, SeqCst);
}
