//! Takes the calling thread's stack.

use std::ffi::CStr;
use std::sync::atomic::AtomicUsize;
use std::sync::{Mutex, OnceLock};

use profd_inject_abi::Stack;

use super::autograd::{Autograd, NodeKey};
use super::cache::{Cache, NativeStack};
use super::modules;
use super::python::Python;
use crate::cupti::without_variant;
use crate::{arch, hash, host};

const CACHES: usize = 64;

pub struct Walker {
    /// A thread always starts at the same cache, and tries the next only if that one is locked.
    caches: Box<[Mutex<Cache>; CACHES]>,
    cached_bytes: AtomicUsize,
    python: OnceLock<Option<Python>>,
}

impl Default for Walker {
    fn default() -> Self {
        Self {
            caches: Box::new(std::array::from_fn(|_| Mutex::default())),
            cached_bytes: AtomicUsize::new(0),
            python: OnceLock::new(),
        }
    }
}

impl Walker {
    /// Does in advance all that needs the dynamic loader's lock, because no launch may wait for it.
    pub fn prepare(&self) {
        modules::prepare();
        self.python.get_or_init(Python::find);
    }

    /// Whether a walk would wait for the loader's lock while it holds the GIL. A thread with that
    /// lock may be waiting for the GIL, as threadpoolctl's does.
    pub fn may_deadlock(&self) -> bool {
        let python = self.python.get().and_then(Option::as_ref);
        modules::needs_loaders_lock() && python.is_some_and(Python::holds_gil)
    }

    /// `call` is the CUDA function, or empty.
    #[inline(always)]
    pub fn walk<R>(&self, call: &CStr, then: impl FnOnce(Walk) -> Option<R>) -> Option<R> {
        let first = host::tid() as usize;
        let mut caches = (first..first + CACHES).map(|index| &self.caches[index % CACHES]);
        let mut cache = caches.find_map(|cache| cache.try_lock().ok())?;

        let mut registers = [0; _];
        arch::save_registers(&mut registers);
        let native = cache.walk(&registers, &self.cached_bytes)?;
        let python = self.python.get().and_then(Option::as_ref);
        let python_id = python.map_or(0, Python::identify);
        then(Walk {
            id: hash::mix(native.id ^ hash::of_text(call.to_bytes()), python_id).max(1),
            native,
            python,
            call,
        })
    }
}

/// The stack that the calling thread has now.
pub struct Walk<'a> {
    pub id: u64,
    native: &'a NativeStack,
    python: Option<&'a Python>,
    call: &'a CStr,
}

impl Walk<'_> {
    /// `name` gives a text its id. None if it has failed to.
    #[cold]
    pub fn describe(
        &self,
        time_ns: u64,
        mut name: impl FnMut(&[u8]) -> Option<u64>,
    ) -> Option<Stack> {
        let (python, python_is_cut) = match self.python {
            Some(python) => python.describe(&mut name)?,
            None => Default::default(),
        };
        Some(Stack {
            id: self.id,
            time_ns,
            call: name(without_variant(self.call.to_str().ok()?).as_bytes())?,
            native: self.native.frames(),
            native_is_cut: self.native.is_cut,
            python,
            python_is_cut,
        })
    }

    /// The node of PyTorch's backward pass that the thread is running.
    #[inline]
    pub fn running_node(&self) -> Option<NodeKey> {
        let autograd = Autograd::found()?;
        if !self.native.is_under(&autograd.evaluator) {
            return None;
        }
        // SAFETY: this thread has a frame in the evaluator.
        unsafe { autograd.running_node() }
    }
}
