//! What libtorch can tell of the nodes of its backward pass, from PyTorch 2.0 on.
//!
//! A node's constructor takes a number from a counter of its thread, and keeps it together with
//! the id that PyTorch gives that thread. While the engine runs a node, a thread-local points to it.

use std::ffi::{CStr, c_void};
use std::ops::Range;
use std::sync::OnceLock;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed};
use std::sync::atomic::{AtomicBool, AtomicU32};

use crate::arch;
use crate::discovery::{function, loaded_with};
use crate::loader::symbol_at;

/// `at::sequence_number::get_and_increment()`
pub const NEXT_NUMBER: &CStr = c"_ZN2at15sequence_number17get_and_incrementEv";
/// `at::RecordFunction::currentThreadId()`
const THREAD_ID: &CStr = c"_ZN2at14RecordFunction15currentThreadIdEv";
/// `torch::autograd::get_current_node()`
const CURRENT_NODE: &CStr = c"_ZN5torch8autograd16get_current_nodeEv";
/// `torch::autograd::Engine::evaluate_function(...)`
const EVALUATOR: &CStr = c"_ZN5torch8autograd6Engine17evaluate_functionERSt10shared_ptrINS0_9GraphTaskEEPNS0_4NodeERNS0_11InputBufferERKS2_INS0_10ReadyQueueEE";

/// A node that is running is held by its task and by the thread-local.
const HOLDERS: u32 = 2;

static FOUND: OnceLock<Autograd> = OnceLock::new();

#[derive(Clone, Copy)]
pub struct NodeKey {
    pub thread: u64,
    pub sequence: u64,
}

/// The first fields of `torch::autograd::Node`, after those of its base class.
#[repr(C)]
struct NodeHead {
    sequence: u64,
    topological_number: u64,
    has_parent: u8,
    thread: u64,
}

/// A `std::shared_ptr<Node>` or, in later releases, a `c10::intrusive_ptr<Node>`, which is one word.
#[repr(C)]
#[derive(Default)]
struct NodePointer {
    node: usize,
    control_block: usize,
}

impl NodePointer {
    /// # Safety
    /// The node is alive.
    unsafe fn references(&self) -> &AtomicU32 {
        let counted = match self.control_block {
            0 => self.node,
            block => block,
        };
        // SAFETY: both kinds of object have their count right after the pointer to their methods.
        unsafe { AtomicU32::from_ptr((counted + size_of::<usize>()) as _) }
    }

    /// None unless the node has one of the layouts that we know.
    ///
    /// # Safety
    /// The node is alive.
    unsafe fn key(&self) -> Option<NodeKey> {
        let words = self.node as *const usize;
        // SAFETY: a node is several hundred bytes long. The engine's threads only read these fields.
        let head = unsafe {
            let base_words = match self.control_block {
                0 => 2,
                // `enable_shared_from_this` holds the same pointer again.
                block if [1, 2].map(|at| words.add(at).read()) == [self.node, block] => 3,
                _ => return None,
            };
            words.add(base_words).cast::<NodeHead>().read()
        };
        let is_small = |number| u32::try_from(number).is_ok();
        let is_plausible =
            head.has_parent <= 1 && is_small(head.topological_number) && is_small(head.thread);
        is_plausible.then_some(NodeKey {
            thread: head.thread,
            sequence: head.sequence,
        })
    }
}

pub struct Autograd {
    pub next_number: unsafe extern "C" fn() -> u64,
    thread_id: unsafe extern "C" fn() -> u64,
    /// It returns a [`NodePointer`], in the way of C++.
    current_node: unsafe extern "C" fn(),
    /// The code of the function under which the engine runs each node.
    pub evaluator: Range<u64>,
    /// A node's count of references has been seen to be where we expect it.
    is_verified: AtomicBool,
    is_refuted: AtomicBool,
}

impl Autograd {
    #[inline]
    pub fn found() -> Option<&'static Self> {
        FOUND.get()
    }

    /// None until the job has loaded a libtorch with all these functions. Takes the loader's lock.
    pub fn find() -> Option<&'static Self> {
        let library = loaded_with("libtorch_cpu", CURRENT_NODE)?;
        // SAFETY: these are the signatures in PyTorch's headers.
        let autograd = unsafe {
            Self {
                next_number: function(library, NEXT_NUMBER)?,
                thread_id: function(library, THREAD_ID)?,
                current_node: function(library, CURRENT_NODE)?,
                evaluator: extent(function(library, EVALUATOR)?)?,
                is_verified: AtomicBool::new(false),
                is_refuted: AtomicBool::new(false),
            }
        };
        Some(FOUND.get_or_init(|| autograd))
    }

    /// The key of a node to which the calling thread gives this number.
    pub fn key(&self, sequence: u64) -> NodeKey {
        // SAFETY: the function takes nothing, and the node's constructor is about to call it too.
        let thread = unsafe { (self.thread_id)() };
        NodeKey { thread, sequence }
    }

    /// # Safety
    /// The calling thread has a frame in [`Self::evaluator`]. The node then has other holders, so
    /// one more reference changes nothing but a count.
    pub unsafe fn running_node(&self) -> Option<NodeKey> {
        if self.is_refuted.load(Relaxed) {
            return None;
        }
        let pointer = self.take_reference()?;
        // SAFETY: our reference keeps the node alive, and the engine's do after that.
        let (key, references) = unsafe { (pointer.key(), pointer.references()) };
        let count = references.load(Acquire);
        if count <= HOLDERS || !self.is_verified.load(Relaxed) && !self.verify(references, count) {
            // Leaking one node is safer than writing to a word that may be something else.
            self.is_refuted.store(true, Relaxed);
            return None;
        }
        references.fetch_sub(1, AcqRel);
        key
    }

    /// Whether one more reference raises this word by one.
    #[cold]
    fn verify(&self, references: &AtomicU32, count: u32) -> bool {
        let counts =
            self.take_reference().is_some() && references.load(Acquire) == count.wrapping_add(1);
        if counts {
            references.fetch_sub(1, AcqRel);
            self.is_verified.store(true, Relaxed);
        }
        counts
    }

    fn take_reference(&self) -> Option<NodePointer> {
        let mut pointer = NodePointer::default();
        // SAFETY: either kind of pointer fits.
        unsafe { arch::call_for_object(self.current_node, &mut pointer) };
        (pointer.node != 0).then_some(pointer)
    }
}

/// The addresses of an exported function's code.
fn extent(start: *const c_void) -> Option<Range<u64>> {
    let (_, symbol) = symbol_at(start)?;
    // SAFETY: it is an entry of the symbol table of libtorch, which stays loaded.
    let symbol = unsafe { &*symbol };
    Some(start as u64..start as u64 + symbol.st_size)
}
