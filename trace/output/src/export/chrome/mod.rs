//! Trace Event JSON, in the vocabulary of PyTorch's Kineto.

mod external_ids;
pub mod plugin;
mod properties;
mod text;

use std::fmt;
use std::io::{self, Write};

use profd_analysis::Recording;
use profd_capture::model::{Allocation, MemoryKind};
use profd_frameworks::is_communication;
use rustc_hash::{FxHashMap, FxHashSet};

use self::external_ids::ExternalIds;
use self::plugin::{Derived, Library};
use self::text::{Arguments, Micros, Quoted};
use crate::error::Failure;
use crate::timeline::{self, Argument, Clock, Flow, Lane, Sink, Slice, Thread, Track};

const DAY_NS: u64 = 86_400_000_000_000;
/// Above every real id, and those that the timeline makes up.
const FIRST_SPARE_ID: u64 = 1 << 24;
/// The threads of derived ranges are numbered from here, above all spare ids.
const FIRST_DERIVED_ID: u64 = 1 << 30;

/// Whom the file is for.
#[derive(Clone, Copy)]
pub enum Audience<'a> {
    Any,
    /// PyTorch's TensorBoard plugin, with the ranges that it needs. The host's times are then in
    /// eighths of a microsecond: it adds `ts` and `dur` as doubles, and a rounding error would
    /// make slices that touch seem to overlap.
    Plugin(&'a [Derived]),
}

pub fn write(
    recording: &Recording,
    cycle: Option<u32>,
    audience: Audience<'_>,
    out: &mut impl Write,
) -> Result<(), Failure> {
    let clock = Clock::new(recording);
    let captures = recording.captures.iter();
    let starts = captures.map(|one| one.header.start_ns.saturating_add(clock.shift_ns(one)));
    let start_realtime_ns = clock
        .zero_realtime_ns
        .saturating_add(starts.min().unwrap_or(0));
    // A round base keeps times small enough for a double, and lets ranks exported apart agree.
    let base_ns = start_realtime_ns - start_realtime_ns % DAY_NS;
    writeln!(out, "{{\"schemaVersion\": 1, \"displayTimeUnit\": \"ms\",")?;
    properties::write_rank(recording, out)?;
    properties::write_devices(recording, out)?;
    write!(
        out,
        "\"baseTimeNanoseconds\": {base_ns},\n\"traceEvents\": ["
    )?;
    let processes = recording.processes();
    let mut sink = Chrome {
        out,
        separator: "\n",
        is_for_plugin: matches!(audience, Audience::Plugin(_)),
        derived_rows: FxHashSet::default(),
        external_ids: ExternalIds::default(),
        offset_ns: i128::from(clock.zero_realtime_ns) - i128::from(base_ns),
        rows: FxHashMap::default(),
        named_pids: FxHashSet::default(),
        real_pids: processes.map(|process| process.pid.into()).collect(),
        device_pids: FxHashMap::default(),
    };
    timeline::walk(recording, cycle, &mut sink)?;
    if let Audience::Plugin(ranges) = audience {
        for range in ranges {
            sink.derive(range)?;
        }
    }
    Ok(writeln!(out, "\n]}}")?)
}

struct Chrome<'a, W> {
    out: &'a mut W,
    separator: &'static str,
    is_for_plugin: bool,
    /// The pids that have a row of derived ranges.
    derived_rows: FxHashSet<u32>,
    external_ids: ExternalIds,
    offset_ns: i128,
    /// By lane.
    rows: FxHashMap<u64, ViewerThread>,
    named_pids: FxHashSet<u64>,
    real_pids: FxHashSet<u64>,
    /// By process and device.
    device_pids: FxHashMap<(u32, u32), u64>,
}

/// What a viewer shows as a thread.
struct ViewerThread {
    ids: Ids,
    open: Vec<OpenSlice>,
}

struct OpenSlice {
    start_ns: u64,
    slice: Slice,
    /// Slices inside it that began with it, and their ends. They are written after it, because
    /// of two slices with the same times, viewers take the first for the outer one.
    held: Vec<(u64, Slice)>,
}

#[derive(Clone, Copy)]
struct Ids {
    pid: u64,
    tid: u64,
}

impl<W: Write> Chrome<'_, W> {
    fn event(&mut self, ids: Ids, fields: fmt::Arguments<'_>) -> io::Result<()> {
        let separator = std::mem::replace(&mut self.separator, ",\n");
        let Ids { pid, tid } = ids;
        write!(
            self.out,
            "{separator}{{{fields},\"pid\":{pid},\"tid\":{tid}}}"
        )
    }

    fn name(&mut self, ids: Ids, what: &str, name: &str) -> io::Result<()> {
        let name = Quoted(name);
        self.event(
            ids,
            format_args!(r#""ph":"M","name":"{what}_name","ts":0,"args":{{"name":{name}}}"#),
        )
    }

    fn slice(&mut self, ids: Ids, start_ns: u64, end_ns: u64, slice: &Slice) -> io::Result<()> {
        let grain_ns = match (self.is_for_plugin, slice.category) {
            (false, _) | (_, "kernel" | "gpu_memcpy" | "gpu_memset") => 1,
            (true, _) => 125,
        };
        let [start_ns, end_ns] = [start_ns, end_ns]
            .map(|ns| (i128::from(ns) + self.offset_ns).div_euclid(grain_ns) * grain_ns);
        let (ts, dur) = (Micros(start_ns), Micros(end_ns - start_ns));
        let cat = match self.is_for_plugin && plugin::is_loader(&slice.name) {
            true => "cpu_op",
            false => slice.category,
        };
        let (name, args) = (Quoted(&slice.name), Arguments(slice));
        self.event(
            ids,
            format_args!(
                r#""ph":"X","cat":"{cat}","name":{name},"ts":{ts},"dur":{dur},"args":{{{args}}}"#
            ),
        )?;
        let (phase, id) = match slice.flow {
            Some(Flow::From(id)) => (r#""s""#, id),
            Some(Flow::To(id)) => (r#""f","bp":"e""#, id),
            None => return Ok(()),
        };
        self.event(
            ids,
            format_args!(r#""ph":{phase},"cat":"ac2g","name":"ac2g","id":{id},"ts":{ts}"#),
        )
    }

    /// Returns the range's `External id`.
    fn derive(&mut self, range: &Derived) -> io::Result<u64> {
        let ids = Ids {
            pid: range.pid.into(),
            tid: FIRST_DERIVED_ID + u64::from(range.pid),
        };
        if self.derived_rows.insert(range.pid) {
            self.name(ids, "thread", "loading and communication (derived)")?;
        }
        let mut slice = Slice::derived(&range.name);
        let id = self.external_ids.add_new(&mut slice);
        self.slice(ids, range.start_ns, range.end_ns, &slice)?;
        Ok(id)
    }

    /// Gives a kernel that communicates a collective at its launch, unless it has one.
    fn add_collective(&mut self, pid: u32, time_ns: u64, kernel: &mut Slice) -> io::Result<()> {
        let launch = self.external_ids.launch_of(kernel);
        if launch.is_some_and(|launch| launch.is_in_collective) {
            return Ok(());
        }
        let time_ns = launch.map_or(time_ns, |launch| launch.time_ns);
        let texts = kernel
            .arguments
            .iter()
            .filter_map(|argument| match argument {
                ("Collective name", Argument::Text(name)) => Some(&**name),
                _ => None,
            });
        let id = self.derive(&Derived {
            pid,
            name: Library::Nccl.range(plugin::collective(texts.chain([&*kernel.name]))),
            start_ns: time_ns,
            end_ns: time_ns,
        })?;
        ExternalIds::replace(kernel, id);
        Ok(())
    }

    fn declare(&mut self, lane: &Lane) -> io::Result<Ids> {
        let spare = FIRST_SPARE_ID + lane.id;
        let (pid, process_name, tid, row_name) = match &lane.track {
            Track::Steps(thread)
            | Track::Requests(thread)
            | Track::Thread(thread)
            | Track::Stacks(thread) => {
                let Thread { process, tid, name } = thread;
                let (tid, row_name) = match lane.track {
                    Track::Requests(_) => (spare, "requests".into()),
                    Track::Stacks(_) => (spare, format!("{name} {tid}: stacks (sampled)")),
                    _ => ((*tid).into(), name.to_string()),
                };
                (process.pid.into(), process.name.to_string(), tid, row_name)
            }
            Track::Stream {
                process,
                device,
                device_name,
                stream,
            } => {
                // Kineto's pid for a device is its index, which only one process can have here.
                let index = u64::from(*device);
                let taken = self.real_pids.contains(&index) || self.named_pids.contains(&index);
                let pid = self.device_pids.entry((process.pid, *device));
                let pid = *pid.or_insert(if taken { spare } else { index });
                let name = format!("{}: GPU {device} {device_name}", process.name);
                (pid, name, (*stream).into(), format!("stream {stream}"))
            }
        };
        let tid = if lane.is_first { tid } else { spare };
        let ids = Ids { pid, tid };
        if self.named_pids.insert(pid) {
            self.name(ids, "process", process_name.trim_end())?;
        }
        self.name(ids, "thread", &row_name)?;
        Ok(ids)
    }
}

impl<W: Write> Sink for Chrome<'_, W> {
    const STEPS_HAVE_OWN_TRACK: bool = false;

    fn begin(&mut self, lane: &Lane, time_ns: u64, mut slice: Slice) -> io::Result<()> {
        let around = self.rows.get(&lane.id).and_then(|row| row.open.last());
        (self.external_ids).add_to(&mut slice, time_ns, around.map(|open| &open.slice));
        if let Track::Stream { process, .. } = &lane.track
            && self.is_for_plugin
            && is_communication(&slice.name)
        {
            self.add_collective(process.pid, time_ns, &mut slice)?;
        }
        let open = OpenSlice {
            start_ns: time_ns,
            slice,
            held: Vec::new(),
        };
        if let Some(row) = self.rows.get_mut(&lane.id) {
            row.open.push(open);
        } else {
            let (ids, open) = (self.declare(lane)?, vec![open]);
            self.rows.insert(lane.id, ViewerThread { ids, open });
        }
        Ok(())
    }

    fn end(&mut self, lane: &Lane, time_ns: u64) -> io::Result<()> {
        let row = self.rows.get_mut(&lane.id);
        let ended = row.and_then(|row| Some((row.open.pop()?, row)));
        let (ended, row) = ended.expect("the timeline ends only slices that it began");
        let mut slices = std::iter::once((time_ns, ended.slice)).chain(ended.held);
        if let Some(outer) = row.open.last_mut()
            && outer.start_ns == ended.start_ns
        {
            outer.held.extend(slices);
            return Ok(());
        }
        let ids = row.ids;
        slices.try_for_each(|(end_ns, slice)| self.slice(ids, ended.start_ns, end_ns, &slice))
    }

    fn allocation(
        &mut self,
        thread: &Thread,
        time_ns: u64,
        change: &Allocation,
        held: i64,
    ) -> io::Result<()> {
        let ids = Ids {
            pid: thread.process.pid.into(),
            tid: thread.tid.into(),
        };
        let ts = Micros(i128::from(time_ns) + self.offset_ns);
        let (kind, device) = match change.memory {
            MemoryKind::Pageable | MemoryKind::Pinned => (0, -1),
            _ => (1, i64::from(change.device)),
        };
        let bytes = i128::from(change.bytes) * if change.is_release { -1 } else { 1 };
        let args = format_args!(
            r#""Device Type":{kind},"Device Id":{device},"Addr":{},"Bytes":{bytes},"Total Allocated":{held}"#,
            change.address
        );
        self.event(
            ids,
            format_args!(
                r#""ph":"i","s":"t","cat":"cpu_instant_event","name":"[memory]","ts":{ts},"args":{{{args}}}"#
            ),
        )
    }
}
