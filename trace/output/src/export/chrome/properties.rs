//! What the file says besides its events.

use std::io::{self, Write};

use profd_analysis::Recording;
use profd_capture::proto::Device;
use rustc_hash::FxHashMap;

use super::text::Quoted;

const MAX_DEVICES: u32 = 256;

/// The format has room for one rank. HolisticTraceAnalysis needs the space after the colon.
pub fn write_rank(recording: &Recording, out: &mut impl Write) -> io::Result<()> {
    let processes = recording.processes();
    let mut ranks = processes.filter_map(|process| Some((process.rank?, process.world_size)));
    if let Some((rank, world_size)) = ranks.next()
        && ranks.all(|(other, _)| other == rank)
    {
        let size = world_size.map(|size| format!(", \"world_size\": {size}"));
        let size = size.unwrap_or_default();
        writeln!(out, "\"distributedInfo\": {{\"rank\": {rank}{size}}},")?;
    }
    Ok(())
}

/// TensorBoard's plugin finds a device by its position, so none may be left out.
pub fn write_devices(recording: &Recording, out: &mut impl Write) -> io::Result<()> {
    let devices = recording.captures.iter().flat_map(|one| &one.devices);
    let by_index: FxHashMap<_, _> = devices
        .map(|(&(_, index), device)| (index, device))
        .collect();
    let count = by_index
        .keys()
        .max()
        .map_or(0, |last| last.saturating_add(1));
    let unknown = Device::default();
    let devices = (0..count.min(MAX_DEVICES)).map(|index| {
        let device = by_index.get(&index).copied().unwrap_or(&unknown);
        let (name, properties) = (Quoted(&device.name), properties(device));
        format!(r#"{{"id": {index}, "name": {name}{properties}}}"#)
    });
    writeln!(
        out,
        r#""deviceProperties": [{}],"#,
        Vec::from_iter(devices).join(", ")
    )
}

/// Those that are known, each after a comma.
fn properties(device: &Device) -> String {
    let known = |number: u32| (number > 0).then_some(u64::from(number));
    let properties = [
        (
            "totalGlobalMem",
            Some(device.memory_bytes).filter(|&bytes| bytes > 0),
        ),
        ("computeMajor", known(device.compute_major)),
        (
            "computeMinor",
            known(device.compute_major).and(Some(device.compute_minor.into())),
        ),
        ("numSms", known(device.multiprocessors)),
        (
            "maxThreadsPerMultiprocessor",
            known(device.threads_per_multiprocessor),
        ),
        (
            "maxBlocksPerMultiprocessor",
            known(device.blocks_per_multiprocessor),
        ),
        (
            "regsPerMultiprocessor",
            known(device.registers_per_multiprocessor),
        ),
        (
            "sharedMemPerMultiprocessor",
            known(device.shared_bytes_per_multiprocessor),
        ),
    ];
    let member = |(key, value): (&str, Option<u64>)| Some(format!(r#", "{key}": {}"#, value?));
    properties.into_iter().filter_map(member).collect()
}
