//! Finds the process's libcupti, and wraps the few functions that we call.
//!
//! Results and kinds are plain integers, as a newer library has values that no Rust enum lists.

use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::ptr::{null, null_mut};

use cudarc::cupti::sys::{CUpti_ActivityFlag, CUpti_ActivityThreadIdType, CUptiResult};
use profd_inject_abi::Reply;

pub type ApiCallback = unsafe extern "C" fn(*mut c_void, u32, u32, *const c_void);
pub type BufferRequested = unsafe extern "C" fn(*mut *mut u8, *mut usize, *mut usize);
pub type BufferCompleted = unsafe extern "C" fn(*mut c_void, u32, *mut u8, usize, usize);

/// The API version of CUDA 12.6. Before it, starting again after `cuptiFinalize` can crash.
const FIRST_SAFE_TO_FINALIZE: u32 = 24;
const END_OF_BUFFER: u32 = CUptiResult::CUPTI_ERROR_MAX_LIMIT_REACHED as u32;

/// A `CUpti_SubscriberHandle`.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct Subscriber(usize);

pub struct Cupti {
    subscribe: unsafe extern "C" fn(*mut Subscriber, ApiCallback, *mut c_void) -> u32,
    unsubscribe: unsafe extern "C" fn(Subscriber) -> u32,
    enable_domain: unsafe extern "C" fn(u32, Subscriber, u32) -> u32,
    register_callbacks: unsafe extern "C" fn(BufferRequested, BufferCompleted) -> u32,
    set_thread_id_type: unsafe extern "C" fn(u32) -> u32,
    enable: unsafe extern "C" fn(u32) -> u32,
    disable: unsafe extern "C" fn(u32) -> u32,
    flush_all: unsafe extern "C" fn(u32) -> u32,
    next_record: unsafe extern "C" fn(*mut u8, usize, *mut *const u8) -> u32,
    dropped_records: Option<unsafe extern "C" fn(*mut c_void, u32, *mut usize) -> u32>,
    callback_name: Option<unsafe extern "C" fn(u32, u32, *mut *const c_char) -> u32>,
    timestamp: Option<unsafe extern "C" fn(*mut u64) -> u32>,
    version: Option<unsafe extern "C" fn(*mut u32) -> u32>,
    finalize: Option<unsafe extern "C" fn() -> u32>,
}

impl Cupti {
    /// Makes no CUPTI call. `configured` is loaded only if the process has no libcupti.
    pub fn find(configured: Option<&CStr>) -> Result<Self, Reply> {
        Self::resolve(open(configured).ok_or(Reply::NoCupti)?).ok_or(Reply::UnusableCupti)
    }

    fn resolve(library: *mut c_void) -> Option<Self> {
        // SAFETY: each field's type is that function's signature in CUPTI's headers.
        unsafe {
            Some(Self {
                subscribe: function(library, c"cuptiSubscribe")?,
                unsubscribe: function(library, c"cuptiUnsubscribe")?,
                enable_domain: function(library, c"cuptiEnableDomain")?,
                register_callbacks: function(library, c"cuptiActivityRegisterCallbacks")?,
                set_thread_id_type: function(library, c"cuptiSetThreadIdType")?,
                enable: function(library, c"cuptiActivityEnable")?,
                disable: function(library, c"cuptiActivityDisable")?,
                flush_all: function(library, c"cuptiActivityFlushAll")?,
                next_record: function(library, c"cuptiActivityGetNextRecord")?,
                dropped_records: function(library, c"cuptiActivityGetNumDroppedRecords"),
                callback_name: function(library, c"cuptiGetCallbackName"),
                timestamp: function(library, c"cuptiGetTimestamp"),
                version: function(library, c"cuptiGetVersion"),
                finalize: function(library, c"cuptiFinalize"),
            })
        }
    }

    pub fn subscribe(&self, callback: ApiCallback) -> Result<Subscriber, Reply> {
        const TAKEN: u32 = CUptiResult::CUPTI_ERROR_MULTIPLE_SUBSCRIBERS_NOT_SUPPORTED as u32;
        // How older releases say the same.
        const TAKEN_OF_OLD: u32 = CUptiResult::CUPTI_ERROR_MAX_LIMIT_REACHED as u32;
        let mut subscriber = Subscriber(0);
        // SAFETY: the handle is writable, and the callback takes no user data.
        match unsafe { (self.subscribe)(&mut subscriber, callback, null_mut()) } {
            TAKEN | TAKEN_OF_OLD => Err(Reply::OtherProfiler),
            result => check(result).map(|()| subscriber),
        }
    }

    pub fn unsubscribe(&self, subscriber: Subscriber) {
        // SAFETY: CUPTI made the handle. If it fails there is nothing more to try.
        unsafe { (self.unsubscribe)(subscriber) };
    }

    pub fn enable_domain(&self, subscriber: Subscriber, domain: u32) -> Result<(), Reply> {
        // SAFETY: CUPTI made the handle.
        check(unsafe { (self.enable_domain)(1, subscriber, domain) })
    }

    pub fn register(
        &self,
        requested: BufferRequested,
        completed: BufferCompleted,
    ) -> Result<(), Reply> {
        // SAFETY: the library, and with it these functions, is never unloaded.
        check(unsafe { (self.register_callbacks)(requested, completed) })
    }

    pub fn use_kernel_thread_ids(&self) -> Result<(), Reply> {
        let system = CUpti_ActivityThreadIdType::CUPTI_ACTIVITY_THREAD_ID_TYPE_SYSTEM as u32;
        // SAFETY: this call takes no pointer.
        check(unsafe { (self.set_thread_id_type)(system) })
    }

    pub fn enable(&self, kind: u32) -> Result<(), Reply> {
        // SAFETY: this call takes no pointer.
        check(unsafe { (self.enable)(kind) })
    }

    pub fn disable(&self, kind: u32) {
        // SAFETY: this call takes no pointer. If it fails there is nothing more to try.
        unsafe { (self.disable)(kind) };
    }

    /// May run the completion callback, so hold no lock.
    pub fn flush(&self, forced: bool) -> Result<(), Reply> {
        let flag = CUpti_ActivityFlag::CUPTI_ACTIVITY_FLAG_FLUSH_FORCED as u32;
        // SAFETY: this call takes no pointer.
        check(unsafe { (self.flush_all)(if forced { flag } else { 0 }) })
    }

    /// Calls `visit` on each record. Returns false if an invalid record hid the rest.
    ///
    /// # Safety
    /// CUPTI has just handed back this buffer, with `valid_bytes` in it.
    pub unsafe fn walk(
        &self,
        buffer: *mut u8,
        valid_bytes: usize,
        mut visit: impl FnMut(*const u8),
    ) -> bool {
        let mut record = null();
        loop {
            // SAFETY: the caller vouches for the buffer, and `record` is null or CUPTI's last answer.
            match unsafe { (self.next_record)(buffer, valid_bytes, &mut record) } {
                0 => visit(record),
                result => return result == END_OF_BUFFER,
            }
        }
    }

    /// How many records CUPTI has dropped since the last call.
    pub fn take_dropped(&self) -> u64 {
        let mut dropped = 0;
        // SAFETY: the count is writable, and a null context names the global queue.
        let result = self
            .dropped_records
            .map(|get| unsafe { get(null_mut(), 0, &mut dropped) });
        if result == Some(0) { dropped as u64 } else { 0 }
    }

    pub fn callback_name(&self, domain: u32, id: u32) -> Option<&CStr> {
        let mut name = null();
        // SAFETY: the pointer is writable.
        check(unsafe { self.callback_name?(domain, id, &mut name) }).ok()?;
        // SAFETY: these names are constants of a library that stays loaded.
        (!name.is_null()).then(|| unsafe { CStr::from_ptr(name) })
    }

    pub fn timestamp(&self) -> Option<u64> {
        let mut time = 0;
        // SAFETY: the time is writable.
        check(unsafe { self.timestamp?(&mut time) })
            .ok()
            .map(|()| time)
    }

    pub fn can_finalize(&self) -> bool {
        let mut version = 0;
        // SAFETY: the version is writable.
        let result = self.version.map(|get| unsafe { get(&mut version) });
        result == Some(0) && version >= FIRST_SAFE_TO_FINALIZE && self.finalize.is_some()
    }

    /// # Safety
    /// The caller is the exit callback of a CUDA call, and no thread of ours is inside CUPTI.
    pub unsafe fn finalize(&self) {
        if let Some(finalize) = self.finalize {
            // SAFETY: the caller vouches for the place.
            unsafe { finalize() };
        }
    }
}

fn check(result: u32) -> Result<(), Reply> {
    if result == 0 {
        Ok(())
    } else {
        Err(Reply::CuptiFailed { result })
    }
}

/// # Safety
/// `F` is the type of a pointer to the function called `name`.
unsafe fn function<F>(library: *mut c_void, name: &CStr) -> Option<F> {
    // SAFETY: the handle is from `dlopen`, or is `RTLD_DEFAULT`.
    let address = unsafe { libc::dlsym(library, name.as_ptr()) };
    // SAFETY: the caller vouches for the type.
    (!address.is_null()).then(|| unsafe { std::mem::transmute_copy(&address) })
}

/// Two CUPTIs in one process would not see each other's subscriber, so one that is there wins.
fn open(configured: Option<&CStr>) -> Option<*mut c_void> {
    let load = |name: &CStr, flags| {
        // SAFETY: the name is a C string, and the handle is never closed.
        let library = unsafe { libc::dlopen(name.as_ptr(), libc::RTLD_LAZY | flags) };
        (!library.is_null()).then_some(library)
    };
    let loaded = loaded_libraries();
    let named = |prefix: &'static str| {
        loaded.iter().filter(move |path| {
            let file_name = path.to_bytes().rsplit(|&byte| byte == b'/').next();
            file_name.is_some_and(|name| name.starts_with(prefix.as_bytes()))
        })
    };
    let has_cupti = |&library: &_| {
        // SAFETY: the function is not called.
        unsafe { function::<ApiCallback>(library, c"cuptiActivityEnable") }.is_some()
    };
    // Wheels rename their libraries, as in `libcupti-1a2b3c4d.so.12`, and some link CUPTI in.
    let mapped = named("libcupti").filter_map(|path| load(path, libc::RTLD_NOLOAD));
    if let Some(library) = mapped.chain([libc::RTLD_DEFAULT]).find(has_cupti) {
        return Some(library);
    }
    if let Some(path) = configured {
        return load(path, 0);
    }
    // The driver is known to suit the runtime that the job uses, so that version goes first.
    let mut sonames = [
        ("libcudart.so.13", c"libcupti.so.13"),
        ("libcudart.so.12", c"libcupti.so.12"),
        ("libcudart.so.11", c"libcupti.so.11.8"),
    ];
    sonames.sort_by_key(|&(runtime, _)| named(runtime).next().is_none());
    sonames.into_iter().find_map(|(_, soname)| load(soname, 0))
}

fn loaded_libraries() -> Vec<CString> {
    unsafe extern "C" fn note(
        library: *mut libc::dl_phdr_info,
        _: usize,
        paths: *mut c_void,
    ) -> c_int {
        // SAFETY: the loader passes a valid entry, and `paths` is the vector below.
        let (path, paths) = unsafe { ((*library).dlpi_name, &mut *paths.cast::<Vec<CString>>()) };
        if !path.is_null() {
            // SAFETY: the loader's names are C strings.
            paths.push(unsafe { CStr::from_ptr(path) }.to_owned());
        }
        0
    }
    let mut paths = Vec::<CString>::new();
    // SAFETY: the callback is used only during this call, while `paths` is alive.
    unsafe { libc::dl_iterate_phdr(Some(note), (&raw mut paths).cast()) };
    paths
}
