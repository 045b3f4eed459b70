//! The buffers that CUPTI fills with activity records.
//!
//! CUPTI keeps a buffer until all the work in it has run. So once every buffer lent by some moment
//! is back, all work launched before that moment has been delivered.

use std::collections::BTreeMap;
use std::ffi::c_void;
use std::sync::Mutex;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::time::{Duration, Instant};

use crate::cupti::Cupti;
use crate::shared::Shared;
use crate::{activity, backlog, graph_capture, host};

/// A job that always has work in flight gets a buffer back only when it is full. So buffers are
/// sized to fill in about this time: small for a slow job, and large for a fast one.
const FILL_TIME: Duration = Duration::from_millis(100);
const FEWEST_BYTES: usize = 4 << 10;
const MOST_BYTES: usize = 512 << 10;
/// This many buffers are out only if they fill before their work has run.
const PILING_UP: usize = 8;
/// Other tracers all leave the number of records open, so CUPTI is best tried that way.
const NO_RECORD_LIMIT: usize = 0;
const UNUSED_AFTER: Duration = Duration::from_secs(2);

/// Held only for a few instructions, and never across a call into CUPTI.
static LOANS: Mutex<Loans> = Mutex::new(Loans {
    outstanding: BTreeMap::new(),
    outstanding_bytes: 0,
    lent: 0,
    written_off: 0,
    size: FEWEST_BYTES,
    last_lent: None,
    was_last_full: false,
});

struct Loan {
    number: u64,
    bytes: usize,
    since: Instant,
}

impl Loan {
    /// Whether the buffer is still empty, as an idle thread's is. A flush need not return such a one.
    fn is_unused(&self, buffer: usize) -> bool {
        // SAFETY: the buffer is aligned, and is freed only after its loan has ended. We set this word
        // to 0, and CUPTI may be writing it.
        let first_kind =
            unsafe { AtomicU32::from_ptr(std::ptr::with_exposed_provenance_mut(buffer)) };
        self.since.elapsed() > UNUSED_AFTER && first_kind.load(Relaxed) == 0
    }
}

struct Loans {
    /// By the buffer's address.
    outstanding: BTreeMap<usize, Loan>,
    outstanding_bytes: usize,
    lent: u64,
    /// Loans up to this number are no longer waited for.
    written_off: u64,
    size: usize,
    last_lent: Option<Instant>,
    /// Of the buffer that came back last.
    was_last_full: bool,
}

impl Loans {
    fn end(&mut self, buffer: usize, valid_bytes: usize) {
        let loan = self.outstanding.remove(&buffer);
        let bytes = loan.map_or(0, |loan| loan.bytes);
        self.outstanding_bytes -= bytes;
        self.was_last_full = valid_bytes > bytes / 4 * 3;
    }

    fn next_size(&mut self) -> usize {
        let now = Instant::now();
        // CUPTI also asks in quick succession for each thread, and after a flush.
        let are_filling = self.was_last_full || self.outstanding.len() >= PILING_UP;
        let size = match self.last_lent.replace(now).map(|last| now - last) {
            Some(gap) if gap < FILL_TIME / 2 && are_filling => self.size * 2,
            Some(gap) => self.size / gap.div_duration_f32(FILL_TIME).max(1.0) as usize,
            None => self.size,
        };
        self.size = size.next_power_of_two().clamp(FEWEST_BYTES, MOST_BYTES);
        self.size
    }
}

/// Stands for all the buffers lent so far.
#[derive(Clone, Copy)]
pub struct LoanMark(u64);

impl LoanMark {
    pub fn now() -> Self {
        Self(host::lock(&LOANS).lent)
    }

    pub fn is_returned(self) -> bool {
        let loans = host::lock(&LOANS);
        !loans.outstanding.iter().any(|(&buffer, loan)| {
            loans.written_off < loan.number && loan.number <= self.0 && !loan.is_unused(buffer)
        })
    }

    /// Stops waiting for these buffers. Use this if even a forced flush did not bring them back.
    pub fn write_off(self) {
        host::lock(&LOANS).written_off = self.0;
    }
}

fn is_forked_child() -> bool {
    Shared::get().is_none()
}

/// Lends CUPTI a buffer. Declining can crash CUPTI before 12.9, so only a lack of memory does that.
///
/// # Safety
/// All three pointers are writable.
pub unsafe extern "C" fn requested(
    buffer: *mut *mut u8,
    bytes: *mut usize,
    max_records: *mut usize,
) {
    let lend = || {
        let size = host::lock(&LOANS).next_size();
        // SAFETY: `malloc` has no preconditions. It aligns as CUPTI needs, and fails without aborting.
        let memory = unsafe { libc::malloc(size) }.cast::<u8>();
        if memory.is_null() {
            return None;
        }
        // SAFETY: the memory is ours, aligned and longer than this.
        unsafe { memory.cast::<u32>().write(0) };
        let mut loans = host::lock(&LOANS);
        loans.lent += 1;
        loans.outstanding_bytes += size;
        backlog::set_size(loans.outstanding_bytes);
        let loan = Loan {
            number: loans.lent,
            bytes: size,
            since: Instant::now(),
        };
        loans.outstanding.insert(memory.expose_provenance(), loan);
        Some((memory, size, NO_RECORD_LIMIT))
    };
    let loan = if is_forked_child() {
        None
    } else {
        host::catch_panics(lend).flatten()
    };
    // SAFETY: the caller vouches for the pointers.
    unsafe { (*buffer, *bytes, *max_records) = loan.unwrap_or((std::ptr::null_mut(), 0, 0)) };
}

/// # Safety
/// Only CUPTI may call this, with a buffer that it is done with.
pub unsafe extern "C" fn completed(
    _: *mut c_void,
    _: u32,
    buffer: *mut u8,
    _: usize,
    valid_bytes: usize,
) {
    if is_forked_child() {
        return;
    }
    host::catch_panics(|| {
        // A profiler that ran before us may have left buffers of its own with CUPTI.
        if !host::lock(&LOANS).outstanding.contains_key(&buffer.addr()) {
            return;
        }
        // SAFETY: the caller vouches for the buffer.
        if graph_capture::may_have_missed_one() && unsafe { has_work(buffer, valid_bytes) } {
            graph_capture::work_ran();
        }
        if let Some(window) = Shared::get()
            .and_then(|shared| shared.window.get())
            .filter(|_| valid_bytes > 0)
        {
            // SAFETY: the caller vouches for the buffer.
            if host::catch_panics(|| unsafe { activity::deliver(&window, buffer, valid_bytes) })
                .is_none()
            {
                window.writer.ring.count_lost(1);
            }
        }
        // The loan ends only after delivery, so that no watermark enters the ring ahead of its records.
        host::lock(&LOANS).end(buffer.addr(), valid_bytes);
        // SAFETY: the buffer is from our `malloc`, and CUPTI will not use it again.
        unsafe { libc::free(buffer.cast()) };
    });
}

/// # Safety
/// CUPTI has just handed back this buffer, with `valid_bytes` in it.
unsafe fn has_work(buffer: *mut u8, valid_bytes: usize) -> bool {
    let mut is_found = false;
    if let Some(cupti) = Cupti::found().filter(|_| valid_bytes > 0) {
        // SAFETY: the caller vouches for the buffer, and each record starts with its kind.
        unsafe {
            cupti.walk(buffer, valid_bytes, |record| {
                is_found |= activity::WORK_KINDS.contains(&record.cast::<u32>().read_unaligned())
            })
        };
    }
    is_found
}
