//! The code objects of one process, by the ids that its Python frames bear.

use std::hash::BuildHasher;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Weak};

use profd_unwind::python::{Chain, Code};
use rustc_hash::{FxBuildHasher, FxHashMap};

/// A process that compiles code without end must not grow the engine without end.
const CAPACITY: usize = 100_000;

#[derive(Default)]
pub(crate) struct Codes {
    by_id: FxHashMap<u64, Arc<Code>>,
    /// A frame had an id that is not here, so the kernel should send all of them again.
    pub wants_resend: AtomicBool,
}

impl Codes {
    pub fn insert(&mut self, id: u64, code: Arc<Code>) {
        if self.by_id.len() >= CAPACITY {
            self.by_id.clear();
        }
        self.by_id.insert(id, code);
    }

    pub fn get(&self, id: u64) -> Option<&Arc<Code>> {
        let code = self.by_id.get(&id);
        if code.is_none() {
            self.wants_resend.store(true, Ordering::Relaxed);
        }
        code
    }

    pub fn has_all_of(&self, chain: &Chain) -> bool {
        (chain.frames.iter()).all(|frame| frame.code == 0 || self.by_id.contains_key(&frame.code))
    }
}

/// Ranks and workers run the same functions. One copy of each stays in the CPU's cache, while one for
/// each of hundreds of processes would not.
#[derive(Default)]
pub(crate) struct SharedCodes(FxHashMap<u64, Weak<Code>>);

impl SharedCodes {
    pub fn share(&mut self, code: Code) -> Arc<Code> {
        let known = self.0.entry(FxBuildHasher.hash_one(&code)).or_default();
        (known.upgrade().filter(|known| **known == code)).unwrap_or_else(|| {
            let code = Arc::new(code);
            *known = Arc::downgrade(&code);
            code
        })
    }

    pub fn forget_unused(&mut self) {
        self.0.retain(|_, code| code.strong_count() > 0);
    }
}
