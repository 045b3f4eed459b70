//! All that the job's threads and ours share.
//!
//! A forked child starts afresh, since our thread is not there to release the locks that it held.

use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicPtr};
use std::sync::{Arc, Mutex, PoisonError, RwLock, TryLockError};

use crate::tracer::Tracer;
use crate::window::{Watch, Window};
use crate::{host, server};

static CURRENT: AtomicPtr<Shared> = AtomicPtr::new(std::ptr::null_mut());
/// In this process or one that it was forked from. A child's CUDA is then unusable.
static HAS_CUDA: AtomicBool = AtomicBool::new(false);

pub struct Shared {
    pub tracer: Mutex<Tracer>,
    pub window: Published<Window>,
    pub watch: Published<Watch>,
    /// An engine has said whether to trace, or none is going to.
    pub is_instructed: AtomicBool,
}

impl Shared {
    pub fn get() -> Option<&'static Self> {
        // SAFETY: the pointer is null or leaked.
        unsafe { CURRENT.load(Acquire).as_ref() }
    }

    /// Starts to listen, if this process does not yet.
    pub fn start() -> Option<&'static Self> {
        if Self::get().is_none() && !HAS_CUDA.load(Relaxed) {
            let shared = Box::leak(Box::new(Self {
                tracer: Mutex::new(Tracer::new()),
                window: Published::default(),
                watch: Published::default(),
                is_instructed: AtomicBool::new(false),
            }));
            let none = std::ptr::null_mut();
            if CURRENT
                .compare_exchange(none, shared, AcqRel, Acquire)
                .is_ok()
            {
                host::install_hooks();
                server::start(shared);
            }
        }
        Self::get()
    }

    /// From now on CUPTI may be used.
    pub fn cuda_arrived(&self, is_inside_init: bool) {
        if !HAS_CUDA.swap(true, Relaxed) {
            host::lock(&self.tracer).cuda_arrived(self, is_inside_init);
        }
    }

    /// Whether an engine may have yet to hear why it gets nothing.
    pub fn owes_a_reply(&self) -> bool {
        match self.tracer.try_lock() {
            Ok(tracer) => tracer.has_refusals(),
            Err(error) => matches!(error, TryLockError::WouldBlock),
        }
    }

    /// For a forked child.
    pub fn forget() {
        CURRENT.store(std::ptr::null_mut(), Release);
    }
}

/// A value that our thread sets, and that the job's threads use without ever waiting.
pub struct Published<T> {
    is_set: AtomicBool,
    value: RwLock<Option<Arc<T>>>,
}

impl<T> Default for Published<T> {
    fn default() -> Self {
        Self {
            is_set: AtomicBool::new(false),
            value: RwLock::new(None),
        }
    }
}

impl<T> Published<T> {
    pub fn set(&self, value: Option<Arc<T>>) {
        let is_set = value.is_some();
        *self.value.write().unwrap_or_else(PoisonError::into_inner) = value;
        self.is_set.store(is_set, Release);
    }

    pub fn is_set(&self) -> bool {
        self.is_set.load(Relaxed)
    }

    /// None also in the instant in which it is being set.
    #[inline]
    pub fn get(&self) -> Option<Arc<T>> {
        self.is_set().then_some(())?;
        self.value.try_read().ok()?.clone()
    }
}
