//! NVTX ranges, through hooks of our own: NVTX asks for them only once, long before any session.

mod hooks;
mod strings;

use std::cell::Cell;
use std::ffi::{CStr, c_char, c_int};
use std::sync::atomic::Ordering::{Relaxed, Release};
use std::sync::atomic::{AtomicPtr, AtomicU64};

pub use hooks::{Extension, GetExportTable, install_extension_hooks, install_hooks};
use profd_inject_abi::{MarkerKind, Record, SONAME};

use self::strings::Domain;
use crate::shared::Shared;
use crate::{hash, host};

/// How many domains may have ranges pushed on one thread at once.
const OPEN_DOMAINS: usize = 16;
/// NVTX's answer to a pop with nothing pushed.
const UNBALANCED: c_int = -1;

thread_local! {
    /// Domains' ids and depths. They are counted even between sessions, as pushes return them.
    static DEPTHS: [Cell<(u64, c_int)>; OPEN_DOMAINS] = const { [const { Cell::new((0, 0)) }; _] };
}

static LAST_RANGE: AtomicU64 = AtomicU64::new(0);

/// Returns the lesser of the depths before and after, and the key of the range at that depth.
fn change_depth(domain: Domain, change: c_int) -> Option<(c_int, u64)> {
    let id = domain.map_or(0, |domain| domain.id);
    DEPTHS.with(|depths| {
        let open = depths
            .iter()
            .find(|slot| slot.get().0 == id && slot.get().1 > 0);
        let slot = open.or_else(|| depths.iter().find(|slot| change > 0 && slot.get().1 == 0))?;
        let before = slot.get().1;
        let after = before.checked_add(change)?;
        slot.set((id, after));
        let level = before.min(after);
        Some((
            level,
            hash::mix(id, u64::from(host::tid()) << 32 | level as u64),
        ))
    })
}

fn push<T: AsRef<[u8]>>(domain: Domain, name: impl FnOnce() -> T) -> c_int {
    change_depth(domain, 1).map_or(UNBALANCED, |(level, key)| {
        open(key, domain, name, false);
        level
    })
}

/// Counts a range that is not recorded, as its name is inside a payload.
fn push_unnamed(domain: Domain) -> c_int {
    change_depth(domain, 1).map_or(UNBALANCED, |(level, _)| level)
}

fn pop(domain: Domain) -> c_int {
    change_depth(domain, -1).map_or(UNBALANCED, |(level, key)| {
        end(key);
        level
    })
}

/// Opens a range that any thread may end. A mark is one that ends at once.
fn start<T: AsRef<[u8]>>(domain: Domain, name: impl FnOnce() -> T, is_mark: bool) -> u64 {
    let key = LAST_RANGE.fetch_add(1, Relaxed) + 1;
    open(key, domain, name, is_mark);
    key
}

fn open<T: AsRef<[u8]>>(key: u64, domain: Domain, name: impl FnOnce() -> T, is_mark: bool) {
    let Some(shared) = Shared::get() else { return };
    let watch = shared
        .watch
        .get()
        .filter(|watch| !is_mark && watch.wants(MarkerKind::Range));
    let window = shared.window.get();
    if watch.is_none() && window.is_none() {
        return;
    }
    host::catch_panics(|| {
        let (time_ns, name) = (host::wall_clock_ns(), name());
        let domain = domain.map(|domain| &*domain.bytes);
        if let Some(watch) = watch {
            watch.report(MarkerKind::Range, time_ns, domain, Some(name.as_ref()));
        }
        if let Some(writer) = window.as_ref().map(|window| &window.writer) {
            let domain = domain.map_or(Some(0), |domain| writer.name(domain));
            let (ids, tid) = (domain.zip(writer.name(name.as_ref())), host::tid());
            writer.send(ids.map(|(domain, name)| Record::RangeStart {
                key,
                time_ns,
                tid,
                domain,
                name,
            }));
            if is_mark {
                writer.send(Some(Record::RangeEnd { key, time_ns }));
            }
        }
    });
}

fn end(key: u64) {
    if let Some(window) = Shared::get().and_then(|shared| shared.window.get()) {
        let time_ns = host::wall_clock_ns();
        host::catch_panics(|| window.writer.send(Some(Record::RangeEnd { key, time_ns })));
    }
}

/// After an attach, sets NVTX's variable, so that modules that have not used NVTX yet will find us.
///
/// `setenv` could free the array under another thread's `getenv`, so this leaves the old one be.
pub fn hook_later_modules() {
    const VARIABLE: &CStr = c"NVTX_INJECTION64_PATH";
    unsafe extern "C" {
        safe static environ: AtomicPtr<*const c_char>;
    }
    let old = environ.load(Relaxed);
    // SAFETY: the name is a C string. One race remains, here and below: before glibc 2.41 a `setenv`
    // by the job at this instant can free the array, and glibc does not share its lock.
    if old.is_null() || !unsafe { libc::getenv(VARIABLE.as_ptr()) }.is_null() {
        return;
    }
    // SAFETY: the array ends in a null pointer.
    let entries = (0..)
        .map(|index| unsafe { *old.add(index) })
        .take_while(|entry| !entry.is_null());
    // The loader knows a loaded library by its soname. In a child that execs, this finds nothing.
    let entry = [VARIABLE.to_bytes(), b"=", SONAME.to_bytes_with_nul()]
        .concat()
        .leak();
    let new = Vec::from_iter(entries.chain([entry.as_ptr().cast(), std::ptr::null()])).leak();
    // If the job has replaced the array meanwhile, its array stands.
    let _ = environ.compare_exchange(old, new.as_mut_ptr(), Release, Relaxed);
}
