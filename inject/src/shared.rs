//! The state that our own thread sets, and that the job's threads read in their callbacks.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicU32};
use std::sync::{Arc, PoisonError, RwLock};

use crate::stack::Keeper;
use crate::window::{MarkerWatch, Window};

static CURRENT: AtomicPtr<Shared> = AtomicPtr::new(std::ptr::null_mut());

#[derive(Default)]
pub struct Shared {
    pub window: Published<Window>,
    pub watch: Published<MarkerWatch>,
    /// Set while we are subscribed to CUPTI.
    pub keeper: Published<Keeper>,
    /// An engine has said whether to trace, or none is going to.
    pub is_instructed: AtomicBool,
    /// How often an engine has let a `cudaProfilerStart` return.
    pub proceeds: AtomicU32,
}

impl Shared {
    /// None until the library has started, and again in a forked child.
    pub fn get() -> Option<&'static Self> {
        // SAFETY: the pointer is null, or comes from a static reference.
        unsafe { CURRENT.load(Acquire).as_ref() }
    }

    pub fn make_current(&'static self) {
        CURRENT.store(std::ptr::from_ref(self).cast_mut(), Release);
    }

    /// Call this in a forked child.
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

    /// None if the value is not set, or is being changed at this instant.
    #[inline]
    pub fn get(&self) -> Option<Arc<T>> {
        if !self.is_set() {
            return None;
        }
        self.value.try_read().ok()?.clone()
    }
}
