//! What the job's threads need while an engine traces, or watches for markers.

use std::sync::Mutex;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU8, AtomicU64};

use profd_inject_abi::ring::Writer;
use profd_inject_abi::{DeviceProperties, MarkerKind, Record};
use rustc_hash::FxHashMap;

use crate::clock::ClockMapping;
use crate::record_writer::RecordWriter;
use crate::stack::Stacks;

/// One stretch of tracing.
pub struct Window {
    pub writer: RecordWriter,
    pub stacks: Stacks,
    /// From CUPTI's clock to the wall clock. It is locked only to be copied.
    pub clock_mapping: Mutex<ClockMapping>,
    /// CUPTI records calls, and so gives them ids.
    pub has_calls: AtomicBool,
    /// CUPTI records work too, so that each launch is sure to give a record.
    pub has_work: AtomicBool,
    pub has_allocations: AtomicBool,
    /// This CUPTI's records of overhead have the fields that we need.
    pub has_overhead: AtomicBool,
    /// By the handle of a CUDA event: the stream and the id of the call that last recorded it.
    pub events: Mutex<FxHashMap<usize, (u32, u32)>>,
    /// Sets of devices, a bit each.
    pub devices_used: AtomicU64,
    pub devices_named: AtomicU64,
}

impl Window {
    pub fn new(ring: Writer) -> Self {
        Self {
            writer: RecordWriter::new(ring),
            stacks: Stacks::default(),
            clock_mapping: Mutex::default(),
            has_calls: AtomicBool::new(false),
            has_work: AtomicBool::new(false),
            has_allocations: AtomicBool::new(false),
            has_overhead: AtomicBool::new(false),
            events: Mutex::default(),
            devices_used: AtomicU64::new(0),
            devices_named: AtomicU64::new(0),
        }
    }

    pub fn name_device(&self, index: u32, name: &[u8], properties: DeviceProperties) {
        let name = self.writer.name(name);
        self.writer.send(name.map(|name| Record::Device {
            index,
            name,
            properties,
        }));
        self.devices_named.fetch_or(device_bit(index), Relaxed);
    }
}

pub fn device_bit(index: u32) -> u64 {
    1u64.checked_shl(index).unwrap_or(0)
}

/// Reports step markers. They have a ring of their own, so that a flood of records loses no step.
pub struct MarkerWatch {
    writer: RecordWriter,
    /// A bit for each `MarkerKind`.
    kinds: AtomicU8,
}

impl MarkerWatch {
    pub fn new(ring: Writer) -> Self {
        Self {
            writer: RecordWriter::new(ring),
            kinds: AtomicU8::new(0),
        }
    }

    pub fn want(&self, markers: profd_inject_abi::Markers) {
        let bit = |is_wanted: bool, kind: MarkerKind| u8::from(is_wanted) << kind as u8;
        let kinds = bit(markers.ranges, MarkerKind::Range)
            | bit(markers.kernels, MarkerKind::Kernel)
            | bit(markers.graphs, MarkerKind::Graph)
            | bit(markers.profiler, MarkerKind::ProfilerStart)
            | bit(markers.profiler, MarkerKind::ProfilerStop);
        self.kinds.store(kinds, Relaxed);
    }

    pub fn wants(&self, kind: MarkerKind) -> bool {
        self.kinds.load(Relaxed) >> kind as u8 & 1 != 0
    }

    pub fn report(
        &self,
        kind: MarkerKind,
        time_ns: u64,
        domain: Option<&[u8]>,
        name: Option<&[u8]>,
    ) {
        let id = |text: Option<&[u8]>| text.map_or(Some(0), |text| self.writer.name(text));
        let ids = id(domain).zip(id(name));
        self.writer.send(ids.map(|(domain, name)| Record::Marker {
            kind,
            time_ns,
            domain,
            name,
        }));
    }
}
