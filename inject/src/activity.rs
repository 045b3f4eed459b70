//! Copies CUPTI's activity records into the ring.
//!
//! Records grow with each release, but the fields used here have kept their places since 11.8. So
//! each is read by its offset, and no reference to a whole record is ever made.

use std::ffi::{CStr, c_char, c_void};
use std::sync::atomic::Ordering::Relaxed;

use cudarc::cupti::sys::{
    CUpti_ActivityAPI, CUpti_ActivityDevice3, CUpti_ActivityJit, CUpti_ActivityKernel8,
    CUpti_ActivityKind as Kind, CUpti_ActivityMemcpy5, CUpti_ActivityMemcpyPtoP4,
    CUpti_ActivityMemory3, CUpti_ActivityMemset4, CUpti_ActivityOverhead,
    CUpti_ActivitySynchronization,
};
use profd_inject_abi::{DeviceProperties, Record, Span, StallKind, Work};
use rustc_hash::FxHashMap;

use crate::clock::ClockMapping;
use crate::cupti::{Cupti, DRIVER_DOMAIN, RUNTIME_DOMAIN, without_variant};
use crate::host;
use crate::record_writer::RingFull;
use crate::stack::graph_nodes;
use crate::window::{Window, device_bit};

const RUNTIME: u32 = Kind::CUPTI_ACTIVITY_KIND_RUNTIME as u32;
const DRIVER: u32 = Kind::CUPTI_ACTIVITY_KIND_DRIVER as u32;
/// The plain `KERNEL` kind would run the job's kernels one at a time.
const KERNEL: u32 = Kind::CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL as u32;
const COPY: u32 = Kind::CUPTI_ACTIVITY_KIND_MEMCPY as u32;
const PEER_COPY: u32 = Kind::CUPTI_ACTIVITY_KIND_MEMCPY2 as u32;
const MEMSET: u32 = Kind::CUPTI_ACTIVITY_KIND_MEMSET as u32;
pub const SYNCHRONIZATION: u32 = Kind::CUPTI_ACTIVITY_KIND_SYNCHRONIZATION as u32;
pub const ALLOCATION: u32 = Kind::CUPTI_ACTIVITY_KIND_MEMORY2 as u32;
pub const DEVICE: u32 = Kind::CUPTI_ACTIVITY_KIND_DEVICE as u32;
pub const OVERHEAD: u32 = Kind::CUPTI_ACTIVITY_KIND_OVERHEAD as u32;
pub const JIT: u32 = Kind::CUPTI_ACTIVITY_KIND_JIT as u32;

/// The API version of CUDA 12.4, from which a record of overhead is an `Overhead`.
pub const FIRST_VERSION_WITH_STALLS: u32 = 22;

/// `CUpti_ActivityOverhead3`
#[repr(C)]
struct Overhead {
    head: CUpti_ActivityOverhead,
    correlation: u32,
    data: *mut c_void,
}

pub const CALL_KINDS: [u32; 2] = [RUNTIME, DRIVER];
/// `COPY` brings `PEER_COPY` with it.
pub const WORK_KINDS: [u32; 3] = [KERNEL, COPY, MEMSET];

/// Queries that frameworks make around every launch, and that say nothing of where time goes.
pub const FREQUENT_CALLS: [(u32, u32); 7] = [
    (RUNTIME_DOMAIN, 10), // cudaGetLastError
    (RUNTIME_DOMAIN, 11), // cudaPeekAtLastError
    (RUNTIME_DOMAIN, 17), // cudaGetDevice
    (DRIVER_DOMAIN, 5),   // cuDeviceGetName, which we call too
    (DRIVER_DOMAIN, 304), // cuCtxGetCurrent
    (DRIVER_DOMAIN, 392), // cuDevicePrimaryCtxGetState
    (DRIVER_DOMAIN, 686), // cuKernelGetAttribute
];

/// Reads one field of the record at a pointer.
macro_rules! field {
    ($record:ident . $name:ident) => {
        (&raw const (*$record).$name).read_unaligned()
    };
}

/// Reads a field whose type is an enum, to which newer releases add values.
macro_rules! code {
    ($record:ident . $name:ident) => {
        (&raw const (*$record).$name).cast::<u32>().read_unaligned()
    };
}

/// Makes a `Record::Operation` from the fields that all GPU records share by name.
macro_rules! operation {
    ($decoder:ident, $record:ident, $work:expr) => {
        Record::Operation {
            correlation: field!($record.correlationId),
            span: $decoder.span(field!($record.start), field!($record.end)),
            device: $decoder.used(field!($record.deviceId)),
            context: field!($record.contextId),
            stream: field!($record.streamId),
            graph: field!($record.graphId),
            graph_node: field!($record.graphNodeId),
            work: $work,
        }
    };
}

/// Both kinds of copy record start alike.
macro_rules! copy {
    ($record:ident, $peers:expr) => {
        Work::Copy {
            kind: field!($record.copyKind),
            source: field!($record.srcKind),
            destination: field!($record.dstKind),
            bytes: field!($record.bytes),
            peers: $peers,
        }
    };
}

/// # Safety
/// CUPTI has just handed back this buffer, with `valid_bytes` in it.
pub unsafe fn deliver(window: &Window, buffer: *mut u8, valid_bytes: usize) {
    let Some(cupti) = Cupti::found() else { return };
    let callback_name = |domain, callback| cupti.callback_name(domain, callback);
    let mut decoder = Decoder::new(window, &callback_name);
    let mut lost = 0;
    // SAFETY: the caller vouches for the buffer, and the walker yields whole records.
    let is_whole = unsafe {
        cupti.walk(buffer, valid_bytes, |record| {
            lost += u64::from(decoder.forward(record).is_err())
        })
    };
    window.devices_used.fetch_or(decoder.devices, Relaxed);
    // How many records follow an invalid one cannot be known.
    window.writer.ring.count_lost(lost + u64::from(!is_whole));
}

/// # Safety
/// `device` points to a whole record of a device.
unsafe fn properties(device: *const CUpti_ActivityDevice3) -> DeviceProperties {
    // SAFETY: the caller vouches for the record.
    unsafe {
        let warps = field!(device.maxWarpsPerMultiprocessor);
        DeviceProperties {
            uuid: u128::from_be_bytes(field!(device.uuid).bytes.map(|byte| byte as u8)),
            compute_major: field!(device.computeCapabilityMajor),
            compute_minor: field!(device.computeCapabilityMinor),
            multiprocessors: field!(device.numMultiprocessors),
            threads_per_multiprocessor: warps.saturating_mul(field!(device.numThreadsPerWarp)),
            blocks_per_multiprocessor: field!(device.maxBlocksPerMultiprocessor),
            registers_per_multiprocessor: field!(device.maxRegistersPerMultiprocessor),
            shared_bytes_per_multiprocessor: field!(device.maxSharedMemoryPerMultiprocessor),
            memory_bytes: field!(device.globalMemorySize),
        }
    }
}

type CallbackName = dyn Fn(u32, u32) -> Option<&'static CStr>;

/// Lives for one buffer, within which a name's address identifies it.
struct Decoder<'a> {
    callback_name: &'a CallbackName,
    window: &'a Window,
    clock_mapping: ClockMapping,
    devices: u64,
    kernel_names: FxHashMap<*const c_char, u64>,
    call_names: FxHashMap<(u32, u32), u64>,
}

impl<'a> Decoder<'a> {
    fn new(window: &'a Window, callback_name: &'a CallbackName) -> Self {
        Self {
            callback_name,
            window,
            clock_mapping: *host::lock(&window.clock_mapping),
            devices: 0,
            kernel_names: FxHashMap::default(),
            call_names: FxHashMap::default(),
        }
    }

    /// Writes the record to the ring, unless it is of a kind that we do not need.
    ///
    /// # Safety
    /// `record` points to a whole activity record, which has not been forwarded before.
    unsafe fn forward(&mut self, record: *const u8) -> Result<(), RingFull> {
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
                    if FREQUENT_CALLS.contains(&(domain, field!(call.cbid))) {
                        return Ok(());
                    }
                    Record::Call {
                        correlation: field!(call.correlationId),
                        span: self.span(field!(call.start), field!(call.end)),
                        tid: field!(call.threadId),
                        is_driver: kind == DRIVER,
                        name: self.call_name(domain, field!(call.cbid)).ok_or(RingFull)?,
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
                        name: self.kernel_name(field!(kernel.name)).ok_or(RingFull)?,
                        grid: grid.map(i32::cast_unsigned),
                        block: block.map(i32::cast_unsigned),
                        registers_per_thread: field!(kernel.registersPerThread).into(),
                        shared_memory_bytes: shared.cast_unsigned(),
                    };
                    operation!(self, kernel, work)
                }
                COPY => {
                    let copy = record.cast::<CUpti_ActivityMemcpy5>();
                    operation!(self, copy, copy!(copy, None))
                }
                PEER_COPY => {
                    let copy = record.cast::<CUpti_ActivityMemcpyPtoP4>();
                    let peers = [field!(copy.srcDeviceId), field!(copy.dstDeviceId)];
                    operation!(self, copy, copy!(copy, Some(peers)))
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
                SYNCHRONIZATION => {
                    let wait = record.cast::<CUpti_ActivitySynchronization>();
                    Record::Synchronization {
                        correlation: field!(wait.correlationId),
                        span: self.span(field!(wait.start), field!(wait.end)),
                        kind: code!(wait.type_),
                        context: field!(wait.contextId),
                        stream: field!(wait.streamId),
                        event: field!(wait.cudaEventId),
                    }
                }
                ALLOCATION => {
                    const RELEASE: u32 = 2;
                    let memory = record.cast::<CUpti_ActivityMemory3>();
                    Record::Allocation {
                        correlation: field!(memory.correlationId),
                        time_ns: self.clock_mapping.wall_ns(field!(memory.timestamp)),
                        is_release: code!(memory.memoryOperationType) == RELEASE,
                        device: field!(memory.deviceId),
                        memory: code!(memory.memoryKind) as u8,
                        address: field!(memory.address),
                        bytes: field!(memory.bytes),
                    }
                }
                DEVICE => {
                    let device = record.cast::<CUpti_ActivityDevice3>();
                    // A device that CUDA_VISIBLE_DEVICES hides may bear the index of another.
                    if field!(device.isCudaVisible) != 0 && !field!(device.name).is_null() {
                        let name = CStr::from_ptr(field!(device.name));
                        self.window.name_device(
                            field!(device.id),
                            name.to_bytes(),
                            properties(device),
                        );
                    }
                    return Ok(());
                }
                OVERHEAD if self.window.has_overhead.load(Relaxed) => {
                    const OF_THREAD: u32 = 2;
                    let whole = record.cast::<Overhead>();
                    let overhead = &raw const (*whole).head;
                    // CUPTI's own costs are left out, and so is compiling, which `JIT` gives.
                    let kind = match code!(overhead.overheadKind) {
                        0x4_0000 | 0x5_0000 => StallKind::LazyLoading,
                        0x6_0000 => StallKind::LaunchQueueFull,
                        _ => return Ok(()),
                    };
                    if kind == StallKind::LaunchQueueFull {
                        // CUPTI takes this from `malloc` for each record, and leaves it to us.
                        libc::free(field!(whole.data));
                    }
                    let is_of_thread = code!(overhead.objectKind) == OF_THREAD;
                    Record::Stall {
                        correlation: field!(whole.correlation),
                        span: self.span(field!(overhead.start), field!(overhead.end)),
                        kind,
                        tid: if is_of_thread {
                            field!(overhead.objectId).pt.threadId
                        } else {
                            0
                        },
                    }
                }
                JIT => {
                    const COMPILE: u32 = 3;
                    let jit = record.cast::<CUpti_ActivityJit>();
                    if code!(jit.jitOperationType) != COMPILE {
                        return Ok(());
                    }
                    Record::Stall {
                        correlation: field!(jit.correlationId),
                        span: self.span(field!(jit.start), field!(jit.end)),
                        kind: StallKind::Jit,
                        tid: 0,
                    }
                }
                _ => return Ok(()),
            }
        };
        if let Record::Operation {
            graph: 1..,
            graph_node,
            ..
        } = decoded
        {
            graph_nodes::announce(graph_node, &self.window.writer);
        }
        self.window.writer.write(&decoded)
    }

    fn used(&mut self, device: u32) -> u32 {
        self.devices |= device_bit(device);
        device
    }

    fn span(&self, start: u64, end: u64) -> Span {
        Span {
            start_ns: self.clock_mapping.wall_ns(start),
            end_ns: self.clock_mapping.wall_ns(end),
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
        let id = self.window.writer.name(text.to_bytes())?;
        self.kernel_names.insert(name, id);
        Some(id)
    }

    fn call_name(&mut self, domain: u32, callback: u32) -> Option<u64> {
        if let Some(&id) = self.call_names.get(&(domain, callback)) {
            return Some(id);
        }
        let name = (self.callback_name)(domain, callback);
        let id = match name.and_then(|name| name.to_str().ok()) {
            Some(name) => self.window.writer.name(without_variant(name).as_bytes()),
            None => self
                .window
                .writer
                .name(format!("[CUDA call {callback}]").as_bytes()),
        }?;
        self.call_names.insert((domain, callback), id);
        Some(id)
    }
}

#[cfg(test)]
mod fuzz;
