//! Copies CUPTI's activity records into the ring.
//!
//! Records grow with each release, but the fields used here have kept their places since 11.8. So
//! each is read by its offset, and no reference to a whole record is ever made.

use std::collections::HashMap;
use std::ffi::{CStr, c_char};

use cudarc::cupti::sys::{
    CUpti_ActivityAPI, CUpti_ActivityKernel8, CUpti_ActivityKind as Kind, CUpti_ActivityMemcpy5,
    CUpti_ActivityMemcpyPtoP4, CUpti_ActivityMemset4,
};
use profd_inject_abi::{Record, Span, Work};

use crate::callbacks::{DRIVER_DOMAIN, RUNTIME_DOMAIN};
use crate::window::Window;

const RUNTIME: u32 = Kind::CUPTI_ACTIVITY_KIND_RUNTIME as u32;
const DRIVER: u32 = Kind::CUPTI_ACTIVITY_KIND_DRIVER as u32;
/// The plain `KERNEL` kind would run the job's kernels one at a time.
const KERNEL: u32 = Kind::CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL as u32;
const COPY: u32 = Kind::CUPTI_ACTIVITY_KIND_MEMCPY as u32;
const PEER_COPY: u32 = Kind::CUPTI_ACTIVITY_KIND_MEMCPY2 as u32;
const MEMSET: u32 = Kind::CUPTI_ACTIVITY_KIND_MEMSET as u32;

/// Calls come first, so that traced work has a traced launch. `COPY` brings `PEER_COPY` with it.
pub const KINDS: [u32; 5] = [RUNTIME, DRIVER, KERNEL, COPY, MEMSET];

/// Reads one field of the record at a pointer.
macro_rules! field {
    ($record:ident . $name:ident) => {
        (&raw const (*$record).$name).read_unaligned()
    };
}

/// Makes a `Record::Operation` from the fields that all GPU records share by name.
macro_rules! operation {
    ($decoder:ident, $record:ident, $work:expr) => {
        Record::Operation {
            correlation: field!($record.correlationId),
            span: $decoder.span(field!($record.start), field!($record.end)),
            device: field!($record.deviceId),
            context: field!($record.contextId),
            stream: field!($record.streamId),
            work: $work,
        }
    };
}

/// Both kinds of copy record start alike.
macro_rules! copy {
    ($record:ident) => {
        Work::Copy {
            kind: field!($record.copyKind),
            source: field!($record.srcKind),
            destination: field!($record.dstKind),
            bytes: field!($record.bytes),
        }
    };
}

/// # Safety
/// CUPTI has just handed back this buffer, with `valid_bytes` in it.
pub unsafe fn deliver(window: &Window, buffer: *mut u8, valid_bytes: usize) {
    let mut decoder = Decoder {
        window,
        kernel_names: HashMap::new(),
        call_names: HashMap::new(),
    };
    let mut lost = 0;
    // SAFETY: the caller vouches for the buffer, and the walker yields whole records.
    let is_whole = unsafe {
        window.cupti.walk(buffer, valid_bytes, |record| {
            lost += u64::from(decoder.forward(record).is_none())
        })
    };
    // How many records follow an invalid one cannot be known.
    window.ring.count_lost(lost + u64::from(!is_whole));
}

/// Lives for one buffer, within which a name's address identifies it.
struct Decoder<'a> {
    window: &'a Window,
    kernel_names: HashMap<*const c_char, u64>,
    call_names: HashMap<(u32, u32), u64>,
}

impl Decoder<'_> {
    /// Returns `None` if the ring had no room.
    ///
    /// # Safety
    /// `record` points to a whole activity record.
    unsafe fn forward(&mut self, record: *const u8) -> Option<()> {
        // SAFETY: a record starts with its kind, which says what struct it is.
        let decoded = unsafe {
            match record.cast::<u32>().read_unaligned() {
                kind @ (RUNTIME | DRIVER) => {
                    let call = record.cast::<CUpti_ActivityAPI>();
                    let domain = if kind == DRIVER {
                        DRIVER_DOMAIN
                    } else {
                        RUNTIME_DOMAIN
                    };
                    Record::Call {
                        correlation: field!(call.correlationId),
                        span: self.span(field!(call.start), field!(call.end)),
                        tid: field!(call.threadId),
                        is_driver: kind == DRIVER,
                        name: self.call_name(domain, field!(call.cbid))?,
                    }
                }
                KERNEL => {
                    let kernel = record.cast::<CUpti_ActivityKernel8>();
                    let grid = [
                        field!(kernel.gridX),
                        field!(kernel.gridY),
                        field!(kernel.gridZ),
                    ];
                    let block = [
                        field!(kernel.blockX),
                        field!(kernel.blockY),
                        field!(kernel.blockZ),
                    ];
                    let shared = field!(kernel.staticSharedMemory)
                        .saturating_add(field!(kernel.dynamicSharedMemory));
                    let work = Work::Kernel {
                        name: self.kernel_name(field!(kernel.name))?,
                        grid: grid.map(i32::cast_unsigned),
                        block: block.map(i32::cast_unsigned),
                        registers_per_thread: field!(kernel.registersPerThread).into(),
                        shared_memory_bytes: shared.cast_unsigned(),
                    };
                    operation!(self, kernel, work)
                }
                COPY => {
                    let copy = record.cast::<CUpti_ActivityMemcpy5>();
                    operation!(self, copy, copy!(copy))
                }
                PEER_COPY => {
                    let copy = record.cast::<CUpti_ActivityMemcpyPtoP4>();
                    operation!(self, copy, copy!(copy))
                }
                MEMSET => {
                    let memset = record.cast::<CUpti_ActivityMemset4>();
                    operation!(
                        self,
                        memset,
                        Work::Memset {
                            bytes: field!(memset.bytes)
                        }
                    )
                }
                _ => return Some(()),
            }
        };
        self.window.ring.write(&decoded).then_some(())
    }

    fn span(&self, start: u64, end: u64) -> Span {
        // Zero means that there is no time, and must stay zero.
        let shift = |time: u64| {
            if time == 0 {
                0
            } else {
                time.wrapping_add(self.window.skew_ns)
            }
        };
        Span {
            start_ns: shift(start),
            end_ns: shift(end),
        }
    }

    /// # Safety
    /// `name` is null or a C string.
    unsafe fn kernel_name(&mut self, name: *const c_char) -> Option<u64> {
        if let Some(&id) = self.kernel_names.get(&name) {
            return Some(id);
        }
        let text = if name.is_null() {
            c"[unknown]"
        } else {
            // SAFETY: the caller vouches for the string.
            unsafe { CStr::from_ptr(name) }
        };
        let id = self.window.name(text.to_bytes())?;
        self.kernel_names.insert(name, id);
        Some(id)
    }

    fn call_name(&mut self, domain: u32, callback: u32) -> Option<u64> {
        if let Some(&id) = self.call_names.get(&(domain, callback)) {
            return Some(id);
        }
        let name = self.window.cupti.callback_name(domain, callback);
        let id = match name.and_then(|name| name.to_str().ok()) {
            Some(name) => self.window.name(without_variant(name).as_bytes()),
            None => self
                .window
                .name(format!("[CUDA call {callback}]").as_bytes()),
        }?;
        self.call_names.insert((domain, callback), id);
        Some(id)
    }
}

/// Gives the name as written in source code: `cudaLaunchKernel` for `cudaLaunchKernel_ptsz_v7000`.
fn without_variant(mut name: &str) -> &str {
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
