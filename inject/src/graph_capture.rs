//! Which streams are being captured into a graph. Work launched on those is noted, and does not run.
//!
//! A capture spreads to each stream that waits for an event recorded on one of its streams.
//!
//! A capture may have begun before we subscribed, and the driver has no call that lists captures.
//! Such a one shows when a launch makes a node of a graph. If nothing is launched it does not show,
//! so we count on there being none only once the job has done something that it does outside them.

use std::sync::Mutex;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use cudarc::cupti::sys::CUpti_CallbackData;
use rustc_hash::FxHashSet;

use crate::call_kind::CallKind;
use crate::host;
use crate::parameters::{Stream, parameter, stream_of};

/// Whether any capture is in progress. Launches read this, and take the lock only if one is.
static IS_ANY: AtomicBool = AtomicBool::new(false);
static MAY_HAVE_MISSED_ONE: AtomicBool = AtomicBool::new(false);
/// Whether there has been one since we subscribed.
static HAS_SEEN_ONE: AtomicBool = AtomicBool::new(false);
static CAPTURES: Mutex<Vec<Capture>> = Mutex::new(Vec::new());

struct Capture {
    origin: Option<Stream>,
    /// The thread that began the capture. Its calls count as captured if `origin` is unknown.
    tid: u32,
    /// Its beginning was not seen, so `origin` may be any of its streams.
    is_found_late: bool,
    /// It was found during a known capture, which its stream had probably joined unseen.
    is_part_of_known: bool,
    streams: FxHashSet<Stream>,
    events: FxHashSet<usize>,
}

impl Capture {
    fn new(origin: Option<Stream>, is_found_late: bool) -> Self {
        Self {
            origin,
            tid: host::tid(),
            is_found_late,
            is_part_of_known: false,
            streams: origin.into_iter().collect(),
            events: FxHashSet::default(),
        }
    }

    fn takes(&self, stream: Option<Stream>) -> bool {
        match stream.filter(|_| self.origin.is_some()) {
            Some(stream) => self.streams.contains(&stream),
            None => self.tid == host::tid(),
        }
    }
}

pub fn reset(is_inside_init: bool) {
    MAY_HAVE_MISSED_ONE.store(!is_inside_init, Relaxed);
    HAS_SEEN_ONE.store(false, Relaxed);
    change(Vec::clear);
}

fn change(edit: impl FnOnce(&mut Vec<Capture>)) {
    let mut captures = host::lock(&CAPTURES);
    edit(&mut captures);
    IS_ANY.store(!captures.is_empty(), Relaxed);
    HAS_SEEN_ONE.fetch_or(!captures.is_empty(), Relaxed);
}

pub fn has_seen_one() -> bool {
    HAS_SEEN_ONE.load(Relaxed)
}

pub fn is_any_open() -> bool {
    IS_ANY.load(Relaxed)
}

pub fn may_have_missed_one() -> bool {
    MAY_HAVE_MISSED_ONE.load(Relaxed)
}

/// Some launch has given work, and not a node.
pub fn work_ran() {
    MAY_HAVE_MISSED_ONE.store(false, Relaxed);
}

/// Takes note of a launch that has made a node of a graph.
///
/// # Safety
/// `data` is what CUPTI passed to the callback that is running, and names its function.
pub unsafe fn made_node(data: &CUpti_CallbackData) {
    // SAFETY: the caller vouches for the data.
    let stream = unsafe { stream_of(data) };
    change(|captures| {
        // A launch whose stream is unknown is taken to belong to a capture that is known.
        let is_its = |capture: &Capture| stream.is_none() || capture.takes(stream);
        if !captures.iter().any(is_its) {
            let is_part_of_known = captures.iter().any(|capture| !capture.is_found_late);
            captures.push(Capture {
                is_part_of_known,
                ..Capture::new(stream, true)
            });
        }
    })
}

/// Takes note of a call that is about to begin a capture, so that nothing disturbs it meanwhile.
///
/// # Safety
/// `data` is what CUPTI passed to the callback that is running, and names its function.
pub unsafe fn begin(data: &CUpti_CallbackData) {
    // SAFETY: the caller vouches for the data.
    let origin = unsafe { stream_of(data) };
    change(|captures| captures.push(Capture::new(origin, false)))
}

/// Whether the work of this call may go into a graph. If its stream is unknown, that is so during
/// any capture. A runtime call's stream then shows in the driver call that it makes.
///
/// # Safety
/// `data` is what CUPTI passed to the callback that is running, and names its function.
#[inline]
pub unsafe fn takes(data: &CUpti_CallbackData) -> bool {
    IS_ANY.load(Relaxed) && {
        // SAFETY: the caller vouches for the data.
        let stream = unsafe { stream_of(data) };
        let captures = host::lock(&CAPTURES);
        stream.is_none() || captures.iter().any(|capture| capture.takes(stream))
    }
}

/// Takes note of a call that has returned.
///
/// # Safety
/// `data` is what CUPTI passed to the callback that is running, and `call_kind` came from it.
#[inline]
pub unsafe fn follow(call_kind: CallKind, has_failed: bool, data: &CUpti_CallbackData) {
    // SAFETY: the caller vouches for the data. These are the event's places in the parameters.
    let (stream, word) = unsafe { (|| stream_of(data), |index| parameter(data, index)) };
    match call_kind {
        // A capture that has gone wrong ends with an error.
        CallKind::EndCapture => change(|captures| {
            let stream = stream();
            let is_known = |capture: &Capture| !capture.is_found_late && capture.takes(stream);
            match captures.iter().any(is_known) {
                true => captures.retain(|capture| !capture.takes(stream)),
                false => captures.retain(|capture| !capture.is_found_late),
            }
            if captures.iter().all(|capture| capture.is_found_late) {
                captures.retain(|capture| !capture.is_part_of_known);
            }
            MAY_HAVE_MISSED_ONE.store(false, Relaxed);
        }),
        CallKind::BeginCapture if has_failed => change(|captures| {
            let is_ours = |capture: &Capture| capture.tid == host::tid();
            if let Some(latest) = captures.iter().rposition(is_ours) {
                captures.remove(latest);
            }
        }),
        _ if has_failed => {}
        CallKind::Synchronize | CallKind::SynchronizeEvent => work_ran(),
        CallKind::RecordEvent if IS_ANY.load(Relaxed) => {
            if let Some(event) = word(0) {
                for capture in &mut *host::lock(&CAPTURES) {
                    match capture.takes(stream()) {
                        true => capture.events.insert(event),
                        false => capture.events.remove(&event),
                    };
                }
            }
        }
        CallKind::AwaitEvent if IS_ANY.load(Relaxed) => {
            for capture in &mut *host::lock(&CAPTURES) {
                if word(1).is_some_and(|event| capture.events.contains(&event)) {
                    capture.streams.extend(stream());
                }
            }
        }
        _ => {}
    }
}
