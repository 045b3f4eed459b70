//! What the file says besides its events.

use std::io::{self, Write};

use profd_analysis::Recording;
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
    let names: FxHashMap<_, _> = devices
        .map(|(&(_, index), device)| (index, &device.name))
        .collect();
    let count = names.keys().max().map_or(0, |last| last.saturating_add(1));
    let devices = (0..count.min(MAX_DEVICES)).map(|index| {
        let name = Quoted(names.get(&index).map_or("", |name| name));
        format!(r#"{{"id": {index}, "name": {name}}}"#)
    });
    writeln!(
        out,
        r#""deviceProperties": [{}],"#,
        Vec::from_iter(devices).join(", ")
    )
}
