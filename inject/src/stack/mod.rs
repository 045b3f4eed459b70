//! The native and Python stack of the thread that is launching.
//!
//! Each distinct stack is sent once, and launches refer to it by an id made from its content.

mod cache;
mod code;
mod memory;
mod modules;
mod python;

use std::ffi::CStr;
use std::sync::atomic::AtomicUsize;
use std::sync::{Mutex, OnceLock};

use profd_inject_abi::{Record, Stack};

use self::cache::Cache;
pub use self::memory::Checked;
use self::python::Python;
use crate::cupti::without_variant;
use crate::record_writer::RecordWriter;
use crate::{arch, hash, host};

const CACHES: usize = 64;

/// Lives as long as a window, so that nothing of it stays in the job.
pub struct Stacks {
    /// A thread always starts at the same cache, and tries the next only if that one is locked.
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
    /// Does in advance all that needs the dynamic loader's lock, because no launch may wait for it.
    pub fn prepare(&self) {
        modules::prepare();
        self.python.get_or_init(Python::find);
    }

    /// Returns the id of the caller's stack, which has been sent. `call` is the CUDA function.
    #[inline(never)]
    pub fn take(&self, writer: &RecordWriter, time_ns: u64, call: &CStr) -> Option<u64> {
        let first = host::tid() as usize;
        let mut caches = (first..first + CACHES).map(|index| &self.caches[index % CACHES]);
        let mut cache = caches.find_map(|cache| cache.try_lock().ok())?;

        let mut registers = [0; _];
        arch::save_registers(&mut registers);
        let native = cache.walk(&registers, &self.cached_bytes)?;
        let python = self.python.get().and_then(Option::as_ref);
        let python_id = python.map_or(0, Python::identify);
        let id = hash::mix(native.id ^ hash::of_text(call.to_bytes()), python_id).max(1);
        writer.define(id, || {
            let (python, python_is_cut) =
                python.map_or(Some(Default::default()), |python| python.describe(writer))?;
            Some(Record::Stack(Stack {
                id,
                time_ns,
                call: writer.name(without_variant(call.to_str().ok()?).as_bytes())?,
                native: native.frames(),
                native_is_cut: native.is_cut,
                python,
                python_is_cut,
            }))
        })
    }
}
