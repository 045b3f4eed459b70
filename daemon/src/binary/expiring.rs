//! Ends a parser that runs too long, by turning its input into zeros under it.
//!
//! The C++ demangler backtracks, so a malformed name of 200 bytes would take it years and all
//! memory. It has no way to be stopped, but on zeros each of its rules fails at once.

use std::cell::{Cell, RefCell};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicU8, Ordering, compiler_fence};
use std::time::Duration;

use nix::sys::signal::{
    SaFlags, SigAction, SigEvent, SigHandler, SigSet, SigevNotify, Signal, sigaction,
};
use nix::sys::timer::{Expiration, Timer, TimerSetTimeFlags};
use nix::time::ClockId;

const SIGNAL: Signal = Signal::SIGVTALRM;

thread_local! {
    static TIMER: RefCell<nix::Result<Timer>> = RefCell::new(thread_timer());
    /// What this thread is parsing. The handler takes it.
    static INPUT: Cell<Option<*const [AtomicU8]>> = const { Cell::new(None) };
}

extern "C" fn expire(_: i32) {
    if let Some(input) = INPUT.take() {
        // SAFETY: `parse_within` withdraws the pointer before it frees the bytes.
        for byte in unsafe { &*input } {
            byte.store(0, Ordering::Relaxed);
        }
    }
}

fn thread_timer() -> nix::Result<Timer> {
    let action = SigAction::new(
        SigHandler::Handler(expire),
        SaFlags::SA_RESTART,
        SigSet::empty(),
    );
    // SAFETY: the handler only stores to memory of its own thread.
    unsafe { sigaction(SIGNAL, &action) }?;
    SigSet::from(SIGNAL).thread_unblock()?;
    let to_this_thread = SigevNotify::SigevThreadId {
        signal: SIGNAL,
        thread_id: nix::unistd::gettid().as_raw(),
        si_value: 0,
    };
    Timer::new(
        ClockId::CLOCK_THREAD_CPUTIME_ID,
        SigEvent::new(to_this_thread),
    )
}

/// Zero stops it. Where the kernel refuses a timer, names are still worth having.
fn set_timer(time: Duration) {
    compiler_fence(Ordering::SeqCst);
    TIMER.with_borrow_mut(|timer| {
        if let Ok(timer) = timer {
            let _ = timer.set(Expiration::OneShot(time.into()), TimerSetTimeFlags::empty());
        }
    });
    compiler_fence(Ordering::SeqCst);
}

/// None if `parse` took more CPU time than `limit`, or panicked.
pub(super) fn parse_within<T>(
    limit: Duration,
    input: &[u8],
    parse: impl FnOnce(&[u8]) -> T,
) -> Option<T> {
    let copy: Box<[AtomicU8]> = input.iter().map(|&byte| byte.into()).collect();
    INPUT.set(Some(&raw const *copy));
    set_timer(limit);
    // SAFETY: the layouts agree. As with a mapped file, the bytes can change while they are borrowed.
    // The parser checks each index against a length that does not, and its result is then dropped.
    let bytes = unsafe { std::slice::from_raw_parts(copy.as_ptr().cast(), copy.len()) };
    let parsed = catch_unwind(AssertUnwindSafe(|| parse(bytes)));
    set_timer(Duration::ZERO);
    INPUT.take().and(parsed.ok())
}
