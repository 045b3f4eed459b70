//! What the handles of domains and of registered strings point to.
//!
//! NVTX never gives a handle back, so equal texts share one, and there is a bound on them all. The
//! table takes no lock, which a `fork` could leave held.

use std::borrow::Cow;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicPtr, AtomicUsize};

use profd_inject_abi::XLA_RANGES_VARIABLE;
use profd_inject_abi::ring::MAX_NAME_BYTES;

use crate::hash;
use crate::nccl::Schemas;

const BUDGET_BYTES: usize = 8 << 20;
const BUCKETS: usize = 8 << 10;
const MOST_NCCL_COPIES: usize = 16;

pub struct Text {
    pub id: u64,
    pub bytes: Cow<'static, [u8]>,
    /// Only in the domain of a copy of NCCL.
    pub nccl: Option<Box<Schemas>>,
    next: Option<&'static Text>,
}

pub type Domain = Option<&'static Text>;

static TABLE: [AtomicPtr<Text>; BUCKETS] = [const { AtomicPtr::new(std::ptr::null_mut()) }; _];
static USED_BYTES: AtomicUsize = AtomicUsize::new(0);
static OVER_BUDGET: Text = Text {
    id: 1,
    bytes: Cow::Borrowed(b"[name lost: over 8 MiB of NVTX strings]"),
    nccl: None,
    next: None,
};

impl Text {
    fn new(id: u64, bytes: &[u8]) -> Box<Self> {
        Box::new(Self {
            id,
            bytes: bytes.to_vec().into(),
            nccl: None,
            next: None,
        })
    }
}

pub fn intern(text: &[u8]) -> &'static Text {
    let text = &text[..text.len().min(MAX_NAME_BYTES)];
    let id = hash::of_text(text);
    let bucket = &TABLE[id as usize % BUCKETS];
    loop {
        let head = bucket.load(Acquire);
        // SAFETY: a bucket is null, or points to a text that is never changed or freed.
        let first = unsafe { head.as_ref() };
        let mut texts = std::iter::successors(first, |known| known.next);
        if let Some(known) = texts.find(|known| known.id == id && known.bytes == text) {
            return known;
        }
        // NCCL registers each of its few names at that function's first call, which may come late.
        if USED_BYTES.load(Relaxed) >= BUDGET_BYTES && !crate::nccl::is_function(text) {
            return &OVER_BUDGET;
        }
        let mut new = Text::new(id, text);
        new.next = first;
        let new = Box::into_raw(new);
        match bucket.compare_exchange(head, new, Release, Relaxed) {
            Ok(_) => _ = USED_BYTES.fetch_add(size_of::<Text>() + text.len(), Relaxed),
            // SAFETY: it came from a box, and no other thread has seen it.
            Err(_) => drop(unsafe { Box::from_raw(new) }),
        }
    }
}

pub fn create_domain(name: &[u8]) -> Domain {
    static NCCL_COPIES: AtomicUsize = AtomicUsize::new(0);
    match name {
        // XLA asks once, and takes a domain to mean that Nsight is attached. It then prints each HLO
        // instruction as it compiles, and stops giving kernels' names to its own profiler.
        b"TSL" if std::env::var_os(XLA_RANGES_VARIABLE).is_none_or(|value| value != "1") => None,
        // A process may have several releases of NCCL, which give other schemas the same ids.
        b"NCCL" if NCCL_COPIES.fetch_add(1, Relaxed) < MOST_NCCL_COPIES => {
            let mut domain = Text::new(hash::of_text(name), name);
            domain.nccl = Some(Box::default());
            Some(Box::leak(domain))
        }
        _ => Some(intern(name)),
    }
}
