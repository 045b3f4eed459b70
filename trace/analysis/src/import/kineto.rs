//! What each of Kineto's events means, in the schema of 2021 and in today's.

use bytemuck::Zeroable;
use profd_capture::model::{EventRecord, GraphNode, SyncKind};
use profd_capture::names;

use super::fields::{Arguments, Fields};
use super::rows::{self, CollectiveTexts, OperatorDetail, RawEvent, Setting, Span};
use super::tables::{StepMark, Tables};
use super::values::{dimensions, integer, nanoseconds, unquoted};

/// A value, and what should have been in its place.
pub type Wrong<'a> = (&'a [u8], &'static str);

pub enum Meaning {
    RawEvent(RawEvent),
    /// It went into the tables, or only repeats what other events say.
    Nothing,
    /// A kind of event that profd has no place for.
    Unsupported,
}

pub fn interpret<'a>(event: &Fields<'a>, tables: &mut Tables) -> Result<Meaning, Wrong<'a>> {
    let name = unquoted(event.name);
    let kind = match (unquoted(event.phase), unquoted(event.category)) {
        // profd's export for TensorBoard says some things twice, in the words of the plugin.
        _ if event.args.derived == b"true" => return Ok(Meaning::Nothing),
        (b"X", b"kernel" | b"Kernel") => rows::KERNEL,
        (b"X", b"gpu_memcpy" | b"Memcpy") => rows::COPY,
        (b"X", b"gpu_memset" | b"Memset") => rows::MEMSET,
        (b"X", b"cuda_sync") => rows::SYNC,
        (b"X", b"overhead") if sync_kind(name) != SyncKind::Unknown => rows::SYNC,
        (b"X", b"cuda_runtime" | b"Runtime") => rows::RUNTIME,
        (b"X", b"cuda_driver") => rows::DRIVER,
        (b"X", b"python_function") => rows::PYTHON,
        // The older schemas file labels, such as `Optimizer.step#SGD.step`, among the operators.
        (b"X", b"cpu_op" | b"Operator") if !name.contains(&b'#') => rows::OPERATOR,
        // The GPU's copy of a label is not GPU work, and `Trace` is the span of the whole file.
        (b"X", b"gpu_user_annotation" | b"Trace") => return Ok(Meaning::Nothing),
        // profd's own estimates must not come back as measurements.
        (b"X", b"sampled_stack") => return Ok(Meaning::Unsupported),
        (b"X", _) => rows::RANGE,
        (b"i" | b"I", _) if name == b"[memory]" => match integer(event.args.device_type) {
            Some(0) => rows::HOST_MEMORY,
            _ => rows::DEVICE_MEMORY,
        },
        (b"i" | b"I", b"") | (b"s" | b"t" | b"f", _) => return Ok(Meaning::Nothing),
        (b"i" | b"I", _) => rows::RANGE,
        (b"M", _) => {
            metadata(event, tables);
            return Ok(Meaning::Nothing);
        }
        (b"", _) => return Err((event.whole, "an event with a `ph`")),
        _ => return Ok(Meaning::Unsupported),
    };
    let (span, is_unfinished) = span(event)?;
    tables.negative_lengths += u64::from(is_unfinished);
    let mut row = RawEvent {
        anchor: span,
        span,
        kind,
        thread: rows::NO_THREAD,
        ..RawEvent::zeroed()
    };
    if !(rows::KERNEL..=rows::SYNC).contains(&kind) {
        let ids = (tables.id(event.pid), tables.id(event.tid));
        row.thread = tables.threads.insert_full(ids).0 as u32;
    }
    let args = &event.args;
    match kind {
        rows::RANGE => {
            let number = name.strip_prefix(b"ProfilerStep#").and_then(integer);
            if let Some(Ok(number)) = number.map(u64::try_from) {
                tables.marks_partial_steps |= !args.partial.is_empty();
                tables.steps.push(StepMark {
                    thread: row.thread,
                    number,
                    span,
                    partial: args.partial == b"true" || is_unfinished,
                });
                return Ok(Meaning::Nothing);
            }
            row.detail = operator_detail(name, args, tables);
        }
        rows::OPERATOR => {
            row.detail = operator_detail(name, args, tables);
            row.amount = integer(args.sequence).unwrap_or(-1);
        }
        rows::RUNTIME | rows::DRIVER => row.correlation = correlation(args)?,
        rows::KERNEL..=rows::SYNC => {
            row.correlation = correlation(args)?;
            row.amount = number(args.bytes)?;
            let setting = setting(event, tables);
            row.detail = tables.settings.insert_full(setting).0 as u32;
        }
        rows::HOST_MEMORY | rows::DEVICE_MEMORY => {
            // An instant has no length, so the field is free for the address.
            row.span.length_ns = integer(args.address).unwrap_or(0) as u64;
            row.amount = number(args.bytes)?;
            row.detail = small(args.device).unwrap_or(0);
        }
        _ => {}
    }
    row.name = tables.text(event.name);
    Ok(Meaning::RawEvent(row))
}

/// Kineto has the waits inside the driver among CUPTI's overheads, under CUPTI's names.
pub fn sync_kind(name: &[u8]) -> SyncKind {
    match name {
        b"Command Buffer Full" => SyncKind::LaunchQueueFull,
        b"Lazy Function Loading" | b"Runtime Triggered Module Loading" => SyncKind::LazyLoading,
        b"Driver Compiler" => SyncKind::Jit,
        _ => names::parse_sync(name),
    }
}

fn operator_detail(name: &[u8], args: &Arguments<'_>, tables: &mut Tables) -> u32 {
    // Values such as a learning rate differ in each call, and would fill memory. Only those that
    // decide how much arithmetic an operator does are kept.
    let has = |word: &[u8]| memchr::memmem::find(name, word).is_some();
    let keeps_values = !args.values.is_empty() && (has(b"convolution") || has(b"attention"));
    let detail = OperatorDetail {
        shapes: tables.text(args.shapes),
        types: tables.text(args.types),
        values: tables.text(if keeps_values { args.values } else { b"" }),
        callers: tables.text(args.call_stack),
        collective: collective(args, tables),
    };
    tables.operator_details.insert_full(detail).0 as u32
}

/// Also says whether its length is negative, which is how Kineto writes a call that had not ended.
fn span<'a>(event: &Fields<'a>) -> Result<(Span, bool), Wrong<'a>> {
    let time = |value: &'a [u8], when_absent| match value {
        [] => Err((event.whole, when_absent)),
        _ => nanoseconds(value).ok_or((value, "a time in microseconds")),
    };
    let start_ns = time(event.start, "an event with a `ts`")?;
    let length_ns = match unquoted(event.phase) {
        b"X" => time(event.length, "an event with a `dur`")?,
        _ => 0,
    };
    let span = Span {
        start_ns,
        length_ns: length_ns.max(0) as u64,
    };
    Ok((span, length_ns < 0))
}

/// For an argument that results depend on. It may be absent, but not wrong.
fn number(value: &[u8]) -> Result<i64, Wrong<'_>> {
    match value {
        b"" | b"null" => Ok(0),
        _ => integer(value).ok_or((value, "a number")),
    }
}

fn correlation<'a>(args: &Arguments<'a>) -> Result<u64, Wrong<'a>> {
    Ok(number(args.correlation)?.max(0) as u64)
}

/// Kineto writes "none" as -1, or as that in 32 bits.
pub fn small(value: &[u8]) -> Option<u32> {
    u32::try_from(integer(value)?)
        .ok()
        .filter(|&id| id != u32::MAX)
}

fn setting(event: &Fields<'_>, tables: &mut Tables) -> Setting {
    let args = &event.args;
    let row = unquoted(event.tid);
    let row = row.strip_prefix(b"stream ").unwrap_or(row);
    let graph = small(args.graph).filter(|&graph| graph != 0);
    Setting {
        device: small(args.device).or_else(|| small(event.pid)).unwrap_or(0),
        context: small(args.context).unwrap_or(0),
        stream: match (args.stream, unquoted(event.category)) {
            (b"", b"cuda_sync" | b"overhead") => None,
            (b"", _) => small(row),
            (stream, _) => small(stream),
        },
        grid: dimensions(args.grid),
        block: dimensions(args.block),
        registers_per_thread: small(args.registers).unwrap_or(0),
        shared_memory_bytes: small(args.shared_memory).unwrap_or(0),
        occupancy: small(args.occupancy),
        graph: graph.map(|graph| GraphNode {
            graph,
            node: integer(args.graph_node).unwrap_or(0) as u64,
        }),
        peers: (small(args.from_device).zip(small(args.to_device))).map(Into::into),
        cuda_event: small(args.cuda_event),
        awaited: small(args.awaited_stream).and_then(|stream| {
            let correlation = integer(args.awaited_call)?.try_into().ok()?;
            Some(EventRecord {
                stream,
                correlation,
            })
        }),
        collective: collective(args, tables),
    }
}

fn collective(args: &Arguments<'_>, tables: &mut Tables) -> Option<CollectiveTexts> {
    let [name, .., group, ranks, _] = args.collective;
    let is_collective = [name, group, ranks].iter().any(|value| !value.is_empty());
    is_collective.then(|| args.collective.map(|value| tables.text(value)))
}

fn metadata(event: &Fields<'_>, tables: &mut Tables) {
    let (pid, tid) = (tables.id(event.pid), tables.id(event.tid));
    let name = tables.text(event.args.name);
    match unquoted(event.name) {
        b"process_name" => _ = tables.process_names.insert(pid, name),
        b"thread_name" => _ = tables.thread_names.insert((pid, tid), name),
        _ => {}
    }
}
