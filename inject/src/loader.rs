//! Asks the dynamic loader for a symbol, and goes through its list of modules.
//!
//! glibc holds a lock meanwhile, and a child that is forked just then hangs in its first `dlopen`.
//! So a fork and a pass through the list wait for each other, though never for long.

use std::ffi::{c_char, c_int, c_void};
use std::mem::MaybeUninit;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};

use crate::host;

const LONGEST_WAIT: Duration = Duration::from_secs(1);

static PASSES: AtomicU32 = AtomicU32::new(0);
static FORKS: AtomicU32 = AtomicU32::new(0);

/// The name of the exported symbol at an address, and its entry in its module's symbol table.
pub fn symbol_at(address: *const c_void) -> Option<(*const c_char, *const libc::Elf64_Sym)> {
    const RTLD_DL_SYMENT: c_int = 1;
    let (mut info, mut symbol) = (MaybeUninit::<libc::Dl_info>::zeroed(), std::ptr::null_mut());
    // SAFETY: both results are writable, and zeroes are a valid `Dl_info`.
    let name = unsafe {
        libc::dladdr1(address, info.as_mut_ptr(), &mut symbol, RTLD_DL_SYMENT);
        info.assume_init().dli_sname
    };
    (!name.is_null() && !symbol.is_null()).then_some((name, symbol.cast_const().cast()))
}

/// The first answer that `visit` gives for a loaded module.
pub fn find_module<R>(mut visit: impl FnMut(&libc::dl_phdr_info) -> Option<R>) -> Option<R> {
    type Visit<'a> = &'a mut dyn FnMut(&libc::dl_phdr_info) -> bool;
    unsafe extern "C" fn call(
        module: *mut libc::dl_phdr_info,
        _: usize,
        visit: *mut c_void,
    ) -> c_int {
        // SAFETY: the loader passes a valid entry, and `visit` is the closure below.
        unsafe { (*visit.cast::<Visit>())(&*module).into() }
    }
    let mut answer = None;
    let mut stop_at_answer: Visit = &mut |module| {
        answer = visit(module);
        answer.is_some()
    };
    begin_pass();
    // SAFETY: the closure is used only during this call.
    unsafe { libc::dl_iterate_phdr(Some(call), (&raw mut stop_at_answer).cast()) };
    PASSES.fetch_sub(1, SeqCst);
    answer
}

fn begin_pass() {
    let mut since = None;
    PASSES.fetch_add(1, SeqCst);
    while FORKS.load(SeqCst) > 0 && since.get_or_insert_with(Instant::now).elapsed() < LONGEST_WAIT
    {
        PASSES.fetch_sub(1, SeqCst);
        std::thread::sleep(Duration::from_micros(200));
        PASSES.fetch_add(1, SeqCst);
    }
}

pub extern "C" fn before_fork() {
    FORKS.fetch_add(1, SeqCst);
    host::wait_until(LONGEST_WAIT, || PASSES.load(SeqCst) == 0);
}

pub extern "C" fn after_fork_in_parent() {
    FORKS.fetch_sub(1, SeqCst);
}

pub fn reset_after_fork() {
    FORKS.store(0, SeqCst);
    PASSES.store(0, SeqCst);
}

#[cfg(test)]
mod tests {
    use std::sync::Barrier;
    use std::sync::atomic::AtomicBool;

    use super::*;

    #[test]
    fn a_fork_waits_for_a_pass_that_has_begun() {
        let (begun, is_over) = (Barrier::new(2), AtomicBool::new(false));
        std::thread::scope(|scope| {
            scope.spawn(|| {
                find_module(|_| {
                    begun.wait();
                    while FORKS.load(SeqCst) == 0 {
                        std::thread::yield_now();
                    }
                    is_over.store(true, SeqCst);
                    Some(())
                })
            });
            begun.wait();
            before_fork();
            assert!(is_over.load(SeqCst));
            after_fork_in_parent();
        });
    }
}
