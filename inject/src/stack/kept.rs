//! Stacks that stay in the job, as their work may run in windows that have not begun yet.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Weak};

use profd_inject_abi::{Record, Stack};
use rustc_hash::FxHashMap;

use super::modules::Loaded;
use super::walker::Walk;
use crate::record_writer::RecordWriter;
use crate::{hash, host};

/// The memory that all kept stacks and their names may use.
const BUDGET_BYTES: usize = 16 << 20;
const OVERHEAD_BYTES: usize = 128;

static BYTES: AtomicUsize = AtomicUsize::new(0);

/// A part of the budget, for as long as this exists.
struct Charge(usize);

impl Charge {
    fn new(bytes: usize) -> Self {
        BYTES.fetch_add(OVERHEAD_BYTES + bytes, Relaxed);
        Self(OVERHEAD_BYTES + bytes)
    }
}

impl Drop for Charge {
    fn drop(&mut self) {
        BYTES.fetch_sub(self.0, Relaxed);
    }
}

struct Name {
    text: Box<[u8]>,
    _charge: Charge,
}

pub struct KeptStack {
    pub id: u64,
    content: Content,
    _charge: Charge,
}

enum Content {
    Walked {
        stack: Stack,
        names: Vec<Arc<Name>>,
        modules: Loaded,
    },
    Backward {
        forward: Arc<KeptStack>,
        launch: Arc<KeptStack>,
    },
}

impl KeptStack {
    /// Whether its addresses still mean what they did.
    pub fn is_valid(&self) -> bool {
        match &self.content {
            Content::Walked { modules, .. } => modules.are_still_loaded(),
            Content::Backward { forward, launch } => forward.is_valid() && launch.is_valid(),
        }
    }

    /// Sends it unless that has been done, and returns its id. None if the ring is full, or if it is
    /// no longer valid.
    pub fn send(&self, writer: &RecordWriter) -> Option<u64> {
        writer.define(self.id, || match &self.content {
            Content::Walked { modules, .. } if !modules.are_still_loaded() => None,
            Content::Walked { stack, names, .. } => {
                (names.iter()).try_for_each(|name| writer.name(&name.text).map(drop))?;
                Some(Record::Stack(Stack {
                    time_ns: host::wall_clock_ns(),
                    ..stack.clone()
                }))
            }
            Content::Backward { forward, launch } => Some(Record::BackwardStack {
                id: self.id,
                forward: forward.send(writer)?,
                launch: launch.send(writer)?,
            }),
        })
    }
}

/// Makes equal stacks and names share their memory.
#[derive(Default)]
pub struct Store {
    stacks: Interner<KeptStack>,
    names: Interner<Name>,
}

impl Store {
    /// None if the budget is used up.
    pub fn keep(&mut self, walk: &Walk) -> Option<Arc<KeptStack>> {
        self.stacks.intern(walk.id, || {
            let mut names = Vec::new();
            let stack = walk.describe(0, |text| {
                let (id, text) = RecordWriter::identify(text);
                names.push(self.names.intern(id, || {
                    Some(Name {
                        text: text.into(),
                        _charge: Charge::new(text.len()),
                    })
                })?);
                Some(id)
            })?;
            let bytes = size_of_val(&*stack.native) + size_of_val(&*stack.python);
            Some(KeptStack {
                id: walk.id,
                _charge: Charge::new(bytes + size_of_val(&*names)),
                content: Content::Walked {
                    modules: Loaded::at(stack.native.iter().map(|&[address, _]| address)),
                    stack,
                    names,
                },
            })
        })
    }

    pub fn join(
        &mut self,
        forward: Arc<KeptStack>,
        launch: Arc<KeptStack>,
    ) -> Option<Arc<KeptStack>> {
        let id = hash::of_pair(forward.id, launch.id);
        self.stacks.intern(id, || {
            Some(KeptStack {
                id,
                content: Content::Backward { forward, launch },
                _charge: Charge::new(0),
            })
        })
    }
}

/// Finds values by their ids, without keeping them alive.
struct Interner<T>(FxHashMap<u64, Weak<T>>);

impl<T> Default for Interner<T> {
    fn default() -> Self {
        Self(FxHashMap::default())
    }
}

impl<T> Interner<T> {
    fn intern(&mut self, id: u64, make: impl FnOnce() -> Option<T>) -> Option<Arc<T>> {
        if let Some(known) = self.0.get(&id).and_then(Weak::upgrade) {
            return Some(known);
        }
        if BYTES.load(Relaxed) > BUDGET_BYTES {
            return None;
        }
        if self.0.len() == self.0.capacity() {
            self.0.retain(|_, value| value.strong_count() > 0);
            self.0.reserve(self.0.len());
        }
        let value = Arc::new(make()?);
        self.0.insert(id, Arc::downgrade(&value));
        Some(value)
    }
}
