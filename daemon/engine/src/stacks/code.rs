//! A process's code, as one thread that unwinds sees it.
//!
//! Modules and Python's code objects are shared by all threads. Each thread keeps its own copy of what it uses of them, so that a
//! frame takes no lock and writes to no memory that another unwinding thread reads.

use std::cell::RefCell;
use std::ops::Range;
use std::sync::{Arc, Weak};

use profd_symbols::{Module, Recent};
use profd_unwind::Memory;
use profd_unwind::native::{self, CompactRule, Rule};
use profd_unwind::python::Code;

use super::raw::{Modules, OwnModule, RawFrame};
use crate::processes::{Backing, LiveMemory, Process};

/// A module's id, and an address in its own terms.
type Place = (u64, u64);
/// What a hash table of 4,096 buckets holds.
const GENERATION: usize = 3584;
const LONGEST_KEPT_READ: usize = 8;

/// What one thread remembers from one stack to the next. It keeps no file open.
#[derive(Default)]
pub(crate) struct Unwinder {
    modules: Recent<u64, Weak<OwnModule>>,
    /// By a shared code object's address: that object, so that the address is not reused, and the copy.
    codes: Recent<usize, (Weak<Code>, Weak<Code>), GENERATION>,
    compact_rules: Recent<Place, Option<CompactRule>, GENERATION>,
    rules: Recent<Place, Option<Arc<Rule>>, GENERATION>,
    epilogue_rules: Recent<Place, Option<Arc<Rule>>, GENERATION>,
    /// By place and length: the instructions before return addresses that have no unwind data.
    reads: Recent<(Place, usize), [u8; LONGEST_KEPT_READ]>,
}

/// Lasts for one stack.
pub(super) struct ProcessCode<'a> {
    pub process: &'a Process,
    live: LiveMemory,
    unwinder: RefCell<&'a mut Unwinder>,
    /// A stack has frames in only a few of a process's mappings.
    met: RefCell<Vec<(Range<u64>, &'a Backing)>>,
    /// Those of the frames that have been made.
    pub modules: RefCell<Modules>,
}

const MOST_MET: usize = 16;

impl<'a> ProcessCode<'a> {
    pub fn new(process: &'a Process, tid: u32, unwinder: &'a mut Unwinder) -> Self {
        Self {
            process,
            live: LiveMemory(tid),
            unwinder: RefCell::new(unwinder),
            met: RefCell::new(Vec::with_capacity(MOST_MET)),
            modules: RefCell::default(),
        }
    }

    #[inline]
    fn find(&self, address: u64) -> Option<&'a Backing> {
        let met = &mut *self.met.borrow_mut();
        if let Some((_, backing)) = met.iter().rev().find(|(range, _)| range.contains(&address)) {
            return Some(backing);
        }
        let (range, backing) = self.process.image.space.mapping(address)?;
        met.truncate(MOST_MET - 1);
        met.push((range, backing));
        Some(backing)
    }

    /// The module at `address`, and that address in the module's own terms.
    #[inline]
    pub fn module_at(&self, address: u64) -> Option<(&'a Module, u64)> {
        match self.find(address)? {
            Backing::Module { module, bias } => Some((module, address.wrapping_sub(*bias))),
            _ => None,
        }
    }

    /// Whether CPython's evaluator is at `address`.
    pub fn is_evaluator(&self, address: u64) -> bool {
        self.module_at(address).is_some_and(|(module, address)| {
            let mut parts = module.python.iter().flat_map(|python| &python.evaluator);
            parts.any(|part| part.contains(&address))
        })
    }

    pub fn frame(&self, address: u64) -> RawFrame {
        match self.find(address) {
            Some(Backing::Module { module, bias }) => RawFrame::Native {
                module: (self.modules.borrow_mut()).add(module, || self.own_module(module)),
                address: address.wrapping_sub(*bias),
            },
            Some(Backing::Unreadable { path, base }) => RawFrame::Unreadable {
                path: Arc::clone(path),
                offset: address.wrapping_sub(*base),
            },
            Some(Backing::Generated) => RawFrame::Generated {
                names: Arc::clone(&self.process.perf_map),
                address,
            },
            None => RawFrame::Remark("[unknown]"),
        }
    }

    fn own_module(&self, module: &Arc<Module>) -> Arc<OwnModule> {
        let known = &mut self.unwinder.borrow_mut().modules;
        let own = known.known(module.id, Weak::upgrade).flatten();
        own.unwrap_or_else(|| {
            let own = Arc::new(OwnModule::new(module));
            known.keep(module.id, Arc::downgrade(&own));
            own
        })
    }

    pub fn own_code(&self, shared: &Arc<Code>) -> Arc<Code> {
        let (key, known) = (
            Arc::as_ptr(shared).addr(),
            &mut self.unwinder.borrow_mut().codes,
        );
        let own = known.known(key, |(_, own)| own.upgrade()).flatten();
        own.unwrap_or_else(|| {
            let own = Arc::new(Code::clone(shared));
            known.keep(key, (Arc::downgrade(shared), Arc::downgrade(&own)));
            own
        })
    }

    fn read_module(&self, (module, address): (&Module, u64), buffer: &mut [u8]) -> usize {
        let (key, reads) = (
            ((module.id, address), buffer.len()),
            &mut self.unwinder.borrow_mut().reads,
        );
        if let Some(bytes) = reads.known(key, Clone::clone) {
            buffer.copy_from_slice(&bytes[..buffer.len()]);
            return buffer.len();
        }
        let length = module.memory_with_timeout().read(address, buffer);
        if length == buffer.len() && length <= LONGEST_KEPT_READ {
            let mut bytes = [0; _];
            bytes[..length].copy_from_slice(buffer);
            reads.keep(key, bytes);
        }
        length
    }
}

impl Memory for ProcessCode<'_> {
    fn read(&self, address: u64, buffer: &mut [u8]) -> usize {
        match self.find(address) {
            Some(Backing::Module { module, bias }) => {
                self.read_module((module, address.wrapping_sub(*bias)), buffer)
            }
            // Reading it through the process would wait for the same file system.
            Some(Backing::Unreadable { .. }) => 0,
            Some(Backing::Generated) | None => self.live.read(address, buffer),
        }
    }
}

fn own_copy(rule: Option<Arc<Rule>>) -> Option<Arc<Rule>> {
    rule.map(|rule| Arc::new(Rule::clone(&rule)))
}

impl native::Code for ProcessCode<'_> {
    #[inline]
    fn is_executable(&self, address: u64) -> bool {
        self.find(address).is_some()
    }

    #[inline]
    fn rule(&self, address: u64) -> Option<Arc<Rule>> {
        let (module, address) = self.module_at(address)?;
        let rules = &mut self.unwinder.borrow_mut().rules;
        rules.get((module.id, address), || own_copy(module.rule(address)))
    }

    #[inline]
    fn compact_rule(&self, address: u64) -> Option<CompactRule> {
        let (module, address) = self.module_at(address)?;
        let rules = &mut self.unwinder.borrow_mut().compact_rules;
        rules.get((module.id, address), || {
            CompactRule::of(&*module.rule(address)?)
        })
    }

    fn epilogue_rule(&self, address: u64) -> Option<Arc<Rule>> {
        let Some((module, address)) = self.module_at(address) else {
            let trace = || native::rule_from_epilogue(self, address).map(Arc::new);
            return self.process.generated_rules.get(address, trace);
        };
        let rules = &mut self.unwinder.borrow_mut().epilogue_rules;
        rules.get((module.id, address), || {
            own_copy(module.epilogue_rule(address))
        })
    }
}
