//! What CUPTI's callbacks need during one stretch of tracing.

use std::collections::HashSet;
use std::hash::{DefaultHasher, Hasher};
use std::sync::{Arc, Mutex, PoisonError, RwLock};

use profd_inject_abi::Record;
use profd_inject_abi::ring::{MAX_NAME_BYTES, Writer};

use crate::cupti::Cupti;
use crate::host;

/// Beyond this many, names are sent again rather than remembered.
const MAX_REMEMBERED_NAMES: usize = 100_000;

static CURRENT: RwLock<Option<Arc<Window>>> = RwLock::new(None);

pub struct Window {
    pub cupti: &'static Cupti,
    pub ring: Writer,
    /// Added, wrapping, to CUPTI's times to get the wall clock. Almost always zero.
    pub skew_ns: u64,
    sent_names: Mutex<HashSet<u64>>,
}

impl Window {
    pub fn open(cupti: &'static Cupti, ring: Writer) -> Arc<Self> {
        let window = Arc::new(Self {
            cupti,
            ring,
            skew_ns: measure_skew(cupti),
            sent_names: Mutex::default(),
        });
        Self::set_current(Some(window.clone()));
        window
    }

    pub fn close() {
        Self::set_current(None);
    }

    fn set_current(window: Option<Arc<Self>>) {
        *CURRENT.write().unwrap_or_else(PoisonError::into_inner) = window;
    }

    /// Never waits: the lock is taken for writing only as a window opens or closes.
    pub fn current() -> Option<Arc<Self>> {
        CURRENT.try_read().ok()?.clone()
    }

    /// Returns the id for `text`, having sent it if need be, or `None` if the ring is full.
    pub fn name(&self, text: &[u8]) -> Option<u64> {
        let text = &text[..text.len().min(MAX_NAME_BYTES)];
        // By content, since CUPTI may reuse the address of a name after a module is unloaded.
        let mut hasher = DefaultHasher::new();
        hasher.write(text);
        let id = hasher.finish();
        let mut sent = host::lock(&self.sent_names);
        if !sent.contains(&id) {
            self.ring
                .write(&Record::Name {
                    id,
                    text: text.into(),
                })
                .then_some(())?;
            if sent.len() >= MAX_REMEMBERED_NAMES {
                sent.clear();
            }
            sent.insert(id);
        }
        Some(id)
    }
}

/// CUPTI's clock is the wall clock, except under WSL or after another profiler has replaced it.
fn measure_skew(cupti: &Cupti) -> u64 {
    const TOLERANCE_NS: u64 = 100_000;
    let attempt = |_| {
        let before = host::wall_clock_ns();
        let theirs = cupti.timestamp()?;
        let error = host::wall_clock_ns().abs_diff(before) / 2;
        Some(((before + error).wrapping_sub(theirs), error))
    };
    match (0..5).filter_map(attempt).min_by_key(|&(_, error)| error) {
        Some((skew, error)) if (skew as i64).unsigned_abs() > TOLERANCE_NS + error => skew,
        _ => 0,
    }
}
