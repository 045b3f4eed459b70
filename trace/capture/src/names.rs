//! What frames and GPU operations are called, in every export and report.

use std::sync::Arc;

use crate::model::{CopyDirection, Frame, FrameKind, GpuWork, MemoryKind, SyncKind};

pub fn base_name(path: &str) -> &str {
    path.rsplit_once('/').map_or(path, |(_, name)| name)
}

/// A place in the code: for Python, down to the line.
pub fn frame(frame: &Frame) -> String {
    match frame.kind {
        FrameKind::Python => {
            let file = base_name(&frame.file);
            format!("{} ({file}:{})", frame.function, frame.line)
        }
        _ => function(frame),
    }
}

pub fn function(frame: &Frame) -> String {
    let name = match (&*frame.function, base_name(&frame.module)) {
        ("", "") => "[unknown]".to_owned(),
        ("", module) => format!("{module}+{:#x}", frame.offset),
        (function, _) => function.to_owned(),
    };
    match frame.kind {
        FrameKind::Python => format!("{name} ({})", base_name(&frame.file)),
        FrameKind::Kernel => format!("{name}_[k]"),
        _ => name,
    }
}

/// The source file of Python code, and the binary of any other.
pub fn origin(frame: &Frame) -> &Arc<str> {
    match frame.kind {
        FrameKind::Python => &frame.file,
        _ => &frame.module,
    }
}

/// Leaves out CPython's own frames, unless there is no Python frame to stand for them.
pub fn without_interpreter(stack: &[Frame]) -> impl DoubleEndedIterator<Item = &Frame> {
    let runs_python = stack.iter().any(|frame| frame.kind == FrameKind::Python);
    stack
        .iter()
        .filter(move |frame| !(runs_python && frame.kind == FrameKind::Interpreter))
}

/// Copies and memsets are named as Kineto names them, since analysis tools match on that.
pub fn gpu_work(work: &GpuWork) -> Arc<str> {
    match *work {
        GpuWork::Kernel { ref name, .. } => name.clone(),
        GpuWork::Copy {
            direction,
            source,
            destination,
            ..
        } => {
            let direction = spelling(&DIRECTIONS, direction);
            let (source, destination) = (
                spelling(&MEMORIES, source),
                spelling(&MEMORIES, destination),
            );
            format!("Memcpy {direction} ({source} -> {destination})").into()
        }
        GpuWork::Memset { .. } => "Memset (Device)".into(),
    }
}

const DIRECTIONS: [(CopyDirection, &str); 5] = [
    (CopyDirection::HostToDevice, "HtoD"),
    (CopyDirection::DeviceToHost, "DtoH"),
    (CopyDirection::DeviceToDevice, "DtoD"),
    (CopyDirection::HostToHost, "HtoH"),
    (CopyDirection::PeerToPeer, "PtoP"),
];

const MEMORIES: [(MemoryKind, &str); 6] = [
    (MemoryKind::Pageable, "Pageable"),
    (MemoryKind::Pinned, "Pinned"),
    (MemoryKind::Device, "Device"),
    (MemoryKind::Array, "Array"),
    (MemoryKind::Managed, "Managed"),
    (MemoryKind::Host, "Host"),
];

/// The first four are Kineto's names.
const SYNCS: [(SyncKind, &str); 8] = [
    (SyncKind::Context, "Context Sync"),
    (SyncKind::Stream, "Stream Sync"),
    (SyncKind::Event, "Event Sync"),
    (SyncKind::StreamWaitsForEvent, "Stream Wait Event"),
    (SyncKind::LaunchQueueFull, "Launch Queue Full"),
    (SyncKind::LazyLoading, "Lazy Loading"),
    (SyncKind::Jit, "JIT Compilation"),
    (SyncKind::Unknown, "Unknown Sync"),
];

pub fn sync(kind: SyncKind) -> &'static str {
    spelling(&SYNCS, kind)
}

pub fn parse_sync(name: &[u8]) -> SyncKind {
    let entry = SYNCS.iter().find(|(_, known)| known.as_bytes() == name);
    entry.map_or(SyncKind::Unknown, |&(kind, _)| kind)
}

fn spelling<T: PartialEq>(table: &[(T, &'static str)], value: T) -> &'static str {
    let entry = table.iter().find(|(known, _)| *known == value);
    entry.map_or("Unknown", |(_, word)| word)
}

/// The direction, source and destination in a name such as `Memcpy HtoD (Pinned -> Device)`.
pub fn parse_copy(name: &str) -> (CopyDirection, MemoryKind, MemoryKind) {
    fn find<T: Copy>(table: &[(T, &str)], text: &str) -> Option<T> {
        let entry = table.iter().find(|(_, word)| text.contains(word));
        entry.map(|&(value, _)| value)
    }
    // Older ROCm has names such as `CopyHostToDevice`.
    if let Some((from, to)) = name
        .strip_prefix("Copy")
        .and_then(|ends| ends.split_once("To"))
        && let Some((a, b)) = from.chars().next().zip(to.chars().next())
    {
        return parse_copy(&format!("Memcpy {a}to{b} ({from} -> {to})"));
    }
    // CUDA's arrays are on the device.
    let name = name.replace("Ato", "Dto").replace("toA", "toD");
    let (before, after) = name.split_once("->").unwrap_or((&name, ""));
    (
        find(&DIRECTIONS, before).unwrap_or(CopyDirection::Unknown),
        find(&MEMORIES, before).unwrap_or(MemoryKind::Unknown),
        find(&MEMORIES, after).unwrap_or(MemoryKind::Unknown),
    )
}

/// Spells out the characters that would move a terminal's cursor, break a line or reorder text.
pub fn printable(text: &str) -> String {
    let mut out = String::with_capacity(text.len());
    for c in text.chars() {
        if c.is_control() || matches!(c, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}') {
            out.extend(c.escape_default());
        } else {
            out.push(c);
        }
    }
    out
}

/// Such as `5 to 10, 16`, from numbers in any order. Of many runs, only the outer ones are given.
pub fn number_ranges(numbers: impl IntoIterator<Item = u64>) -> String {
    const MOST_RUNS: usize = 8;
    let mut numbers: Vec<u64> = numbers.into_iter().collect();
    numbers.sort_unstable();
    numbers.dedup();
    let runs = numbers.chunk_by(|a, b| a + 1 == *b).map(|run| match run {
        [first, .., last] => format!("{first} to {last}"),
        _ => run[0].to_string(),
    });
    match &Vec::from_iter(runs)[..] {
        runs @ [first, second, .., last] if runs.len() > MOST_RUNS => {
            format!("{first}, {second}, …, {last} ({} in all)", numbers.len())
        }
        runs => runs.join(", "),
    }
}
