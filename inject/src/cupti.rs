//! Wraps the few functions of libcupti that we call.
//!
//! Results and kinds are plain integers, as a newer library has values that no Rust enum lists.

use std::ffi::{CStr, c_char, c_void};
use std::ptr::{null, null_mut};
use std::sync::OnceLock;

use cudarc::cupti::sys::{
    CUpti_ActivityFlag, CUpti_ActivityKind, CUpti_ActivityThreadIdType, CUpti_CallbackDomain,
    CUptiResult,
};
use profd_inject_abi::Reply;

use crate::discovery::{CuptiSearch, function};

pub const DRIVER_DOMAIN: u32 = CUpti_CallbackDomain::CUPTI_CB_DOMAIN_DRIVER_API as u32;
pub const RUNTIME_DOMAIN: u32 = CUpti_CallbackDomain::CUPTI_CB_DOMAIN_RUNTIME_API as u32;
pub const RESOURCE_DOMAIN: u32 = CUpti_CallbackDomain::CUPTI_CB_DOMAIN_RESOURCE as u32;
/// From 12.2.
pub const STATE_DOMAIN: u32 = 6;
/// In the resource domain.
pub const GRAPH_NODE_CREATED: u32 = 13;
/// In the state domain.
pub const FATAL_ERROR: u32 = 1;
/// Has records name threads as the kernel does.
pub const KERNEL_THREAD_IDS: u32 =
    CUpti_ActivityThreadIdType::CUPTI_ACTIVITY_THREAD_ID_TYPE_SYSTEM as u32;

pub type ApiCallback = unsafe extern "C" fn(*mut c_void, u32, u32, *const c_void);
pub type BufferRequested = unsafe extern "C" fn(*mut *mut u8, *mut usize, *mut usize);
pub type BufferCompleted = unsafe extern "C" fn(*mut c_void, u32, *mut u8, usize, usize);
type GetId<T> = unsafe extern "C" fn(*mut c_void, *mut T) -> u32;

/// The API version of CUDA 12.6. Before it, starting again after `cuptiFinalize` can crash.
const FIRST_SAFE_TO_FINALIZE: u32 = 24;
/// CUDA 13.0 before Update 1 can crash in a flush, and deadlock when kernels are disabled.
const HARMFUL: u32 = 130_000;
/// From 12.4 Update 1 to 12.5, some callbacks never come until a kind of activity has been enabled.
const NEED_ACTIVITY_FIRST: [u32; 2] = [22, 23];
const END_OF_BUFFER: u32 = CUptiResult::CUPTI_ERROR_MAX_LIMIT_REACHED as u32;

static FOUND: OnceLock<Cupti> = OnceLock::new();

/// A `CUpti_SubscriberHandle`.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct Subscriber(usize);

pub struct Cupti {
    /// The handle from `dlopen`.
    library: usize,
    subscribe: unsafe extern "C" fn(*mut Subscriber, ApiCallback, *mut c_void) -> u32,
    unsubscribe: unsafe extern "C" fn(Subscriber) -> u32,
    enable_domain: unsafe extern "C" fn(u32, Subscriber, u32) -> u32,
    enable_callback: Option<unsafe extern "C" fn(u32, Subscriber, u32, u32) -> u32>,
    register_callbacks: unsafe extern "C" fn(BufferRequested, BufferCompleted) -> u32,
    set_thread_id_type: unsafe extern "C" fn(u32) -> u32,
    thread_id_type: Option<unsafe extern "C" fn(*mut u32) -> u32>,
    enabled_kinds: Option<unsafe extern "C" fn(Subscriber, *mut u32, *mut u32, *mut u32) -> u32>,
    enable: unsafe extern "C" fn(u32) -> u32,
    disable: unsafe extern "C" fn(u32) -> u32,
    flush_all: unsafe extern "C" fn(u32) -> u32,
    next_record: unsafe extern "C" fn(*mut u8, usize, *mut *const u8) -> u32,
    enable_and_dump: Option<unsafe extern "C" fn(u32) -> u32>,
    enable_runtime_call: Option<unsafe extern "C" fn(u32, u8) -> u32>,
    enable_driver_call: Option<unsafe extern "C" fn(u32, u8) -> u32>,
    enable_all_sync_records: Option<unsafe extern "C" fn(u8) -> u32>,
    dropped_records: Option<unsafe extern "C" fn(*mut c_void, u32, *mut usize) -> u32>,
    callback_name: Option<unsafe extern "C" fn(u32, u32, *mut *const c_char) -> u32>,
    stream_id: Option<unsafe extern "C" fn(*mut c_void, usize, u8, *mut u32) -> u32>,
    timestamp: Option<unsafe extern "C" fn(*mut u64) -> u32>,
    version: Option<unsafe extern "C" fn(*mut u32) -> u32>,
    finalize: Option<unsafe extern "C" fn() -> u32>,
    node_id: Option<GetId<u64>>,
    graph_id: Option<GetId<u32>>,
    executable_id: Option<GetId<u32>>,
}

impl Cupti {
    /// Finds and loads libcupti, without calling any of its functions.
    pub fn find(search: &CuptiSearch) -> Result<&'static Self, Reply> {
        if let Some(cupti) = Self::found() {
            return Ok(cupti);
        }
        let mut cupti =
            Self::resolve(search.open().ok_or(Reply::NoCupti)?).ok_or(Reply::UnusableCupti)?;
        cupti.finalize = cupti.finalize.filter(|_| search.may_finalize);
        Ok(FOUND.get_or_init(|| cupti))
    }

    pub fn found() -> Option<&'static Self> {
        FOUND.get()
    }

    fn resolve(library: *mut c_void) -> Option<Self> {
        // SAFETY: each field's type is that function's signature in CUPTI's headers.
        unsafe {
            Some(Self {
                library: library.expose_provenance(),
                subscribe: function(library, c"cuptiSubscribe")?,
                unsubscribe: function(library, c"cuptiUnsubscribe")?,
                enable_domain: function(library, c"cuptiEnableDomain")?,
                enable_callback: function(library, c"cuptiEnableCallback"),
                register_callbacks: function(library, c"cuptiActivityRegisterCallbacks")?,
                set_thread_id_type: function(library, c"cuptiSetThreadIdType")?,
                thread_id_type: function(library, c"cuptiGetThreadIdType"),
                enabled_kinds: function(library, c"cuptiActivityGetEnabledKinds"),
                enable: function(library, c"cuptiActivityEnable")?,
                disable: function(library, c"cuptiActivityDisable")?,
                flush_all: function(library, c"cuptiActivityFlushAll")?,
                next_record: function(library, c"cuptiActivityGetNextRecord")?,
                enable_and_dump: function(library, c"cuptiActivityEnableAndDump"),
                enable_runtime_call: function(library, c"cuptiActivityEnableRuntimeApi"),
                enable_driver_call: function(library, c"cuptiActivityEnableDriverApi"),
                enable_all_sync_records: function(library, c"cuptiActivityEnableAllSyncRecords"),
                dropped_records: function(library, c"cuptiActivityGetNumDroppedRecords"),
                callback_name: function(library, c"cuptiGetCallbackName"),
                stream_id: function(library, c"cuptiGetStreamIdEx"),
                timestamp: function(library, c"cuptiGetTimestamp"),
                version: function(library, c"cuptiGetVersion"),
                finalize: function(library, c"cuptiFinalize"),
                node_id: function(library, c"cuptiGetGraphNodeId"),
                graph_id: function(library, c"cuptiGetGraphId"),
                executable_id: function(library, c"cuptiGetGraphExecId"),
            })
        }
    }

    /// # Safety
    /// `F` is the type of a pointer to the function called `name`.
    pub unsafe fn look_up<F>(&self, name: &CStr) -> Option<F> {
        // SAFETY: the caller vouches for the type.
        unsafe { function(std::ptr::with_exposed_provenance_mut(self.library), name) }
    }

    pub fn subscribe(&self, callback: ApiCallback) -> Result<Subscriber, Reply> {
        const TAKEN: u32 = CUptiResult::CUPTI_ERROR_MULTIPLE_SUBSCRIBERS_NOT_SUPPORTED as u32;
        // Older releases give this error when another profiler has subscribed.
        const TAKEN_IN_OLD_RELEASES: u32 = CUptiResult::CUPTI_ERROR_MAX_LIMIT_REACHED as u32;
        let mut subscriber = Subscriber(0);
        // SAFETY: the handle is writable, and the callback takes no user data.
        match unsafe { (self.subscribe)(&mut subscriber, callback, null_mut()) } {
            TAKEN | TAKEN_IN_OLD_RELEASES => Err(Reply::OtherProfiler),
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

    /// For a callback that tracing can do without, and that an old release may lack.
    pub fn enable_callback(&self, subscriber: Subscriber, domain: u32, id: u32) {
        if let Some(enable) = self.enable_callback {
            // SAFETY: CUPTI made the handle.
            unsafe { enable(1, subscriber, domain, id) };
        }
    }

    /// Whether any client has kernels recorded. Releases that cannot tell say no.
    pub fn is_tracing_kernels(&self) -> bool {
        let mut kinds = [0; 256];
        // The header does not say whether the size is in bytes or in kinds. Either fits.
        let (mut size, mut count) = (kinds.len() as u32, 0);
        // SAFETY: all three are writable, and a null subscriber stands for all clients.
        let result = (self.enabled_kinds)
            .map(|get| unsafe { get(Subscriber(0), kinds.as_mut_ptr(), &mut size, &mut count) });
        let kernel = CUpti_ActivityKind::CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL as u32;
        result == Some(0)
            && kinds
                .iter()
                .take(count as usize)
                .any(|&kind| kind == kernel)
    }

    /// # Safety
    /// The handle is null, or a live `CUgraphNode`.
    pub unsafe fn node_id(&self, node: *mut c_void) -> Option<u64> {
        // SAFETY: the caller vouches for the handle.
        unsafe { id_of(self.node_id?, node) }
    }

    /// # Safety
    /// The handle is null, or a live `CUgraph`.
    pub unsafe fn graph_id(&self, graph: *mut c_void) -> Option<u32> {
        // SAFETY: the caller vouches for the handle.
        unsafe { id_of(self.graph_id?, graph) }
    }

    /// # Safety
    /// The handle is null, or a live `CUgraphExec`.
    pub unsafe fn executable_id(&self, executable: *mut c_void) -> Option<u32> {
        // SAFETY: the caller vouches for the handle.
        unsafe { id_of(self.executable_id?, executable) }
    }

    pub fn register(
        &self,
        requested: BufferRequested,
        completed: BufferCompleted,
    ) -> Result<(), Reply> {
        // SAFETY: the library, and with it these functions, is never unloaded.
        check(unsafe { (self.register_callbacks)(requested, completed) })
    }

    /// Returns the type that was in use.
    pub fn set_thread_id_type(&self, new: u32) -> Result<u32, Reply> {
        let mut old = CUpti_ActivityThreadIdType::CUPTI_ACTIVITY_THREAD_ID_TYPE_DEFAULT as u32;
        // SAFETY: the type is writable, and the second call takes no pointer.
        unsafe {
            self.thread_id_type.map(|get| get(&mut old));
            check((self.set_thread_id_type)(new)).map(|()| old)
        }
    }

    pub fn enable(&self, kind: u32) -> Result<(), Reply> {
        // SAFETY: this call takes no pointer.
        check(unsafe { (self.enable)(kind) })
    }

    /// Also asks for records of what exists already. Returns whether the kind is on.
    pub fn enable_and_dump(&self, kind: u32) -> bool {
        // SAFETY: this call takes no pointer.
        self.enable_and_dump
            .is_some_and(|enable| unsafe { enable(kind) } == 0)
    }

    /// Spares CUPTI the records of one function, in releases that can.
    pub fn leave_out_call(&self, domain: u32, id: u32) {
        let switch = if domain == DRIVER_DOMAIN {
            self.enable_driver_call
        } else {
            self.enable_runtime_call
        };
        if let Some(switch) = switch {
            // SAFETY: this call takes no pointer. If it fails, we drop the records ourselves.
            unsafe { switch(id, 0) };
        }
    }

    /// From 12.9, asking whether an event or stream is ready counts as a synchronisation even if it
    /// is not ready. Earlier releases leave those out by themselves.
    pub fn leave_out_failed_queries(&self) {
        if let Some(switch) = self.enable_all_sync_records {
            // SAFETY: this call takes no pointer.
            unsafe { switch(0) };
        }
    }

    pub fn disable(&self, kind: u32) {
        // SAFETY: this call takes no pointer. If it fails there is nothing more to try.
        unsafe { (self.disable)(kind) };
    }

    /// May run the completion callback, so hold no lock that it takes.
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

    /// The id by which activity records know a stream.
    ///
    /// # Safety
    /// The stream is valid, and the context is null or valid.
    pub unsafe fn stream_id(
        &self,
        context: *mut c_void,
        stream: usize,
        is_per_thread: bool,
    ) -> Option<u32> {
        let mut id = 0;
        // SAFETY: the caller vouches for the handles, and the id is writable.
        check(unsafe { self.stream_id?(context, stream, is_per_thread.into(), &mut id) }).ok()?;
        Some(id)
    }

    /// The API version, or 0 if CUPTI does not say.
    pub fn version(&self) -> u32 {
        let mut version = 0;
        // SAFETY: the version is writable.
        let result = self.version.map(|get| unsafe { get(&mut version) });
        if result == Some(0) { version } else { 0 }
    }

    pub fn check_release(&self) -> Result<(), Reply> {
        match self.version() {
            version @ HARMFUL => Err(Reply::HarmfulCupti { version }),
            _ => Ok(()),
        }
    }

    pub fn needs_activity_first(&self) -> bool {
        NEED_ACTIVITY_FIRST.contains(&self.version())
    }

    pub fn can_finalize(&self) -> bool {
        self.version() >= FIRST_SAFE_TO_FINALIZE && self.finalize.is_some()
    }

    /// # Safety
    /// The caller is the exit callback of a CUDA call, and no thread of ours is calling a CUPTI function.
    pub unsafe fn finalize(&self) {
        if let Some(finalize) = self.finalize {
            // SAFETY: the caller vouches for the place.
            unsafe { finalize() };
        }
    }
}

/// Gives the name as written in source code: `cudaLaunchKernel` for `cudaLaunchKernel_ptsz_v7000`.
pub fn without_variant(mut name: &str) -> &str {
    let is_version = |part: &str| {
        part.strip_prefix('v')
            .is_some_and(|number| number.parse::<u32>().is_ok())
    };
    while let Some((stem, suffix)) = name.rsplit_once('_')
        && (is_version(suffix) || matches!(suffix, "ptsz" | "ptds"))
    {
        name = stem;
    }
    name
}

/// # Safety
/// The handle is null, or a live one of the type that `get` takes.
unsafe fn id_of<T: Default>(get: GetId<T>, handle: *mut c_void) -> Option<T> {
    let mut id = T::default();
    // SAFETY: the caller vouches for the handle, and the id is writable.
    (!handle.is_null() && unsafe { get(handle, &mut id) } == 0).then_some(id)
}

fn check(result: u32) -> Result<(), Reply> {
    if result == 0 {
        Ok(())
    } else {
        Err(Reply::CuptiFailed { result })
    }
}
