//! The native and Python stack of the thread that is launching.
//!
//! Each distinct stack is sent once, and launches refer to it by an id made from its content.

mod cache;
mod code;
mod loader;
mod memory;
mod python;
mod x86_64;

use std::ffi::CStr;
use std::sync::atomic::AtomicUsize;
use std::sync::{Mutex, OnceLock};

use profd_inject_abi::{Record, Stack};

use self::cache::Cache;
use self::python::Python;
use crate::activity::without_variant;
use crate::outlet::Outlet;
use crate::{hash, host};

const CACHES: usize = 64;

/// Lives as long as a window, so that nothing of it stays in the job.
pub struct Stacks {
    /// A thread keeps to one, and moves on to the next only if another thread is in it.
    caches: Box<[Mutex<Cache>; CACHES]>,
    cached_bytes: AtomicUsize,
    python: OnceLock<Option<Python>>,
}

impl Default for Stacks {
    fn default() -> Self {
        Self {
            caches: Box::new(std::array::from_fn(|_| Mutex::default())),
            cached_bytes: AtomicUsize::new(0),
            python: OnceLock::new(),
        }
    }
}

impl Stacks {
    /// Does all that takes the dynamic loader's lock, for which no launch may wait.
    pub fn prepare(&self) {
        loader::prepare();
        self.python.get_or_init(Python::find);
    }

    /// Returns the id of the caller's stack, which has been sent. `call` is the CUDA function.
    #[inline(never)]
    pub fn take(&self, outlet: &Outlet, time_ns: u64, call: &CStr) -> Option<u64> {
        let first = host::tid() as usize;
        let mut caches = (first..first + CACHES).map(|index| &self.caches[index % CACHES]);
        let mut cache = caches.find_map(|cache| cache.try_lock().ok())?;

        let mut registers = [0; 8];
        x86_64::save_registers(&mut registers);
        let native = cache.walk(&registers, &self.cached_bytes)?;
        let python = self.python.get().and_then(Option::as_ref);
        let python_id = python.map_or(0, Python::identify);
        let id = hash::mix(native.id ^ hash::of_text(call.to_bytes()), python_id).max(1);
        outlet.define(id, || {
            let (python, python_is_cut) =
                python.map_or(Some(Default::default()), |python| python.describe(outlet))?;
            Some(Record::Stack(Stack {
                id,
                time_ns,
                call: outlet.name(without_variant(call.to_str().ok()?).as_bytes())?,
                native: native.frames(),
                native_is_cut: native.is_cut,
                python,
                python_is_cut,
            }))
        })
    }
}
