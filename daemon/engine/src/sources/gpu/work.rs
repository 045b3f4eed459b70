//! Puts CUPTI's account of work, waits and devices into the capture's terms.

use profd_capture::model::{Collective, CopyDirection, GpuWork, MemoryKind, SyncKind};
use profd_capture::proto::Device;
use profd_inject_abi::{self as abi, DeviceProperties, StallKind, Work};

use super::names::Names;

pub(super) fn describe(work: Work, names: &Names) -> GpuWork {
    match work {
        Work::Kernel {
            name,
            grid,
            block,
            registers_per_thread,
            shared_memory_bytes,
        } => GpuWork::Kernel {
            name: names.get(name),
            grid,
            block,
            registers_per_thread,
            shared_memory_bytes,
        },
        Work::Copy {
            kind,
            source,
            destination,
            bytes,
            peers,
        } => GpuWork::Copy {
            direction: direction(kind),
            source: memory_kind(source),
            destination: memory_kind(destination),
            bytes,
            peers,
        },
        Work::Memset { bytes } => GpuWork::Memset { bytes },
    }
}

pub(super) fn describe_collective(collective: abi::Collective, names: &Names) -> Collective {
    Collective {
        name: names.get(collective.name),
        group: match collective.group {
            0 => "".into(),
            hash => format!("{hash:#x}").into(),
        },
        size: collective.size,
        bytes: collective.bytes,
        ..Collective::default()
    }
}

pub(super) fn describe_device(index: u32, name: &str, properties: DeviceProperties) -> Device {
    let digits = format!("{:032x}", properties.uuid);
    let groups = [0..8, 8..12, 12..16, 16..20, 20..32].map(|group| &digits[group]);
    Device {
        process: 0,
        index,
        name: name.into(),
        uuid: match properties.uuid {
            0 => String::new(),
            _ => format!("GPU-{}", groups.join("-")),
        },
        compute_major: properties.compute_major,
        compute_minor: properties.compute_minor,
        multiprocessors: properties.multiprocessors,
        threads_per_multiprocessor: properties.threads_per_multiprocessor,
        blocks_per_multiprocessor: properties.blocks_per_multiprocessor,
        registers_per_multiprocessor: properties.registers_per_multiprocessor,
        shared_bytes_per_multiprocessor: properties.shared_bytes_per_multiprocessor,
        memory_bytes: properties.memory_bytes,
    }
}

pub(super) fn stall_kind(kind: StallKind) -> SyncKind {
    match kind {
        StallKind::LaunchQueueFull => SyncKind::LaunchQueueFull,
        StallKind::LazyLoading => SyncKind::LazyLoading,
        StallKind::Jit => SyncKind::Jit,
    }
}

/// From `CUpti_ActivityMemcpyKind`. Arrays are on the device.
fn direction(kind: u8) -> CopyDirection {
    match kind {
        1 | 3 => CopyDirection::HostToDevice,
        2 | 4 => CopyDirection::DeviceToHost,
        5..=8 => CopyDirection::DeviceToDevice,
        9 => CopyDirection::HostToHost,
        10 => CopyDirection::PeerToPeer,
        _ => CopyDirection::Unknown,
    }
}

/// From `CUpti_ActivityMemoryKind`, which has separate values for static variables.
pub(super) fn memory_kind(kind: u8) -> MemoryKind {
    match kind {
        1 => MemoryKind::Pageable,
        2 => MemoryKind::Pinned,
        3 | 6 => MemoryKind::Device,
        4 => MemoryKind::Array,
        5 | 7 => MemoryKind::Managed,
        _ => MemoryKind::Unknown,
    }
}

/// From `CUpti_ActivitySynchronizationType`.
pub(super) fn sync_kind(kind: u32) -> SyncKind {
    match kind {
        1 => SyncKind::Event,
        2 => SyncKind::StreamWaitsForEvent,
        3 => SyncKind::Stream,
        4 => SyncKind::Context,
        _ => SyncKind::Unknown,
    }
}
