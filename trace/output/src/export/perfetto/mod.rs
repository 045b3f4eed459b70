//! Perfetto's protobuf trace: track events for slices, and perf samples for stacks.

mod findings;
mod interning;
mod packets;
mod wire;

use std::io::{self, Write};

use profd_analysis::recording::Mark;
use profd_analysis::units::shorten;
use profd_analysis::{IndexSet, Recording};
use profd_capture::model::{Allocation, FrameKind, Sample};
use profd_capture::names::printable;
use rustc_hash::{FxHashMap, FxHashSet};

use self::interning::Interning;
use self::packets::Packets;
use self::wire::perf_sample::CpuMode;
use self::wire::track_event::Type;
use self::wire::{Packet, TrackDescriptor, TrackEvent};
use crate::error::Failure;
use crate::timeline::{self, Argument, Flow, Lane, Process, Sink, Slice, Thread, Track};

const INTERNED_DATA_CLEARED: u32 = 1;
/// Keep the uuids of parent tracks apart from those of lanes.
const PROCESS_UUIDS: u64 = 1 << 40;
const THREAD_UUIDS: u64 = 2 << 40;
const GPU_GROUP_UUIDS: u64 = 3 << 40;
const COUNTER_UUIDS: u64 = 4 << 40;
const FINDINGS_UUID: u64 = 9 << 40;
const MAX_TITLE_WIDTH: usize = 200;
const MAX_TEXT_WIDTH: usize = 1000;

pub fn write(
    recording: &Recording,
    cycle: Option<u32>,
    marks: &[Mark],
    out: &mut impl Write,
) -> Result<(), Failure> {
    let mut sink = Perfetto {
        packets: Packets::new(out),
        counters: IndexSet::default(),
        interning: Interning::default(),
        declared: FxHashSet::default(),
        cpu_ns: FxHashMap::default(),
    };
    sink.restart_interning()?;
    for mark in marks {
        if let Some(time_ns) = findings::time_of(mark, recording, cycle) {
            sink.finding(mark, time_ns)?;
        }
    }
    timeline::walk(recording, cycle, &mut sink)?;
    Ok(sink.packets.flush()?)
}

struct Perfetto<'a, W> {
    packets: Packets<'a, W>,
    /// By pid and name.
    counters: IndexSet<(u32, String)>,
    interning: Interning,
    /// The uuids of the tracks that have a descriptor.
    declared: FxHashSet<u64>,
    /// The time sampled so far on each CPU, which the UI plots as a rate.
    cpu_ns: FxHashMap<u32, u64>,
}

impl<W: Write> Perfetto<'_, W> {
    fn write(&mut self, mut packet: Packet) -> io::Result<()> {
        packet.trusted_packet_sequence_id = Some(1);
        packet.interned_data = self.interning.take_unwritten();
        self.packets.push(&packet)?;
        if self.interning.is_full() {
            self.restart_interning()?;
        }
        Ok(())
    }

    fn restart_interning(&mut self) -> io::Result<()> {
        self.interning = Interning::default();
        self.write(Packet {
            sequence_flags: Some(INTERNED_DATA_CLEARED),
            ..Packet::default()
        })
    }

    /// Writes the track's descriptor, which `describe` fills in, unless that has been done.
    fn declare(
        &mut self,
        uuid: u64,
        describe: impl FnOnce(&mut TrackDescriptor),
    ) -> io::Result<u64> {
        if self.declared.insert(uuid) {
            let mut packet = Packet::default();
            let track = packet.track_descriptor.insert(TrackDescriptor::default());
            track.uuid = Some(uuid);
            describe(track);
            self.write(packet)?;
        }
        Ok(uuid)
    }

    fn process_track(&mut self, process: &Process) -> io::Result<u64> {
        self.declare(PROCESS_UUIDS + u64::from(process.pid), |track| {
            track.process = Some(wire::ProcessDescriptor {
                pid: Some(process.pid),
                process_name: Some(process.name.to_string()),
            });
        })
    }

    fn thread_track(&mut self, thread: &Thread) -> io::Result<u64> {
        self.process_track(&thread.process)?;
        self.declare(THREAD_UUIDS + u64::from(thread.tid), |track| {
            track.thread = Some(wire::ThreadDescriptor {
                pid: Some(thread.process.pid),
                tid: Some(thread.tid),
                thread_name: Some(thread.name.to_string()),
            });
        })
    }

    /// Stands apart from its process, where the streams would come after every thread's stacks.
    fn gpu_group(&mut self, process: &Process) -> io::Result<u64> {
        self.declare(GPU_GROUP_UUIDS + u64::from(process.pid), |track| {
            track.name = Some(format!("GPU: {} {}", process.name, process.pid));
        })
    }

    /// Perfetto shows the lanes of a track as one, because they have the same parent and name.
    /// It sorts a thread's tracks by name, so the names put the tall flame chart last.
    fn lane_track(&mut self, lane: &Lane) -> io::Result<u64> {
        if self.declared.contains(&lane.id) {
            return Ok(lane.id);
        }
        let (parent, name) = match &lane.track {
            Track::Steps(thread) => (self.thread_track(thread)?, "Profiler steps".to_owned()),
            Track::Requests(thread) => (self.thread_track(thread)?, "Requests".to_owned()),
            Track::Thread(thread) => (
                self.thread_track(thread)?,
                format!("ranges, calls: {}", thread.name),
            ),
            Track::Stacks(thread) => (
                self.thread_track(thread)?,
                format!("sampled: {}", thread.name),
            ),
            Track::Stream {
                process,
                device,
                device_name,
                stream,
            } => {
                let mut name = format!("GPU {device} stream {stream}");
                if !device_name.is_empty() {
                    name += &format!(" ({device_name})");
                }
                (self.gpu_group(process)?, name)
            }
        };
        self.declare(lane.id, |track| {
            (track.parent_uuid, track.name) = (Some(parent), Some(name))
        })
    }

    fn finding(&mut self, mark: &Mark, time_ns: u64) -> io::Result<()> {
        self.declare(FINDINGS_UUID, |track| track.name = Some("Findings".into()))?;
        let text = shorten(&printable(&mark.text), MAX_TEXT_WIDTH);
        let title = shorten(&printable(&mark.title), MAX_TITLE_WIDTH);
        let event = TrackEvent {
            r#type: Some(Type::Instant.into()),
            track_uuid: Some(FINDINGS_UUID),
            name_iid: Some(self.interning.event_name(&title)),
            category_iids: vec![self.interning.category("finding")],
            debug_annotations: vec![self.annotation("text", &Argument::Text(text.into()))],
            ..TrackEvent::default()
        };
        self.track_event(time_ns, event)
    }

    fn annotation(&mut self, name: &str, value: &Argument) -> wire::DebugAnnotation {
        let mut annotation = wire::DebugAnnotation {
            name_iid: Some(self.interning.argument_name(name)),
            ..wire::DebugAnnotation::default()
        };
        match *value {
            Argument::Number(number) => annotation.uint_value = Some(number),
            Argument::Flag(flag) => annotation.bool_value = Some(flag),
            Argument::Dimensions(sizes) => annotation.string_value = Some(format!("{sizes:?}")),
            Argument::Text(ref text) | Argument::Shapes(ref text) => {
                annotation.string_value = Some(text.to_string())
            }
        }
        annotation
    }

    fn track_event(&mut self, time_ns: u64, event: TrackEvent) -> io::Result<()> {
        self.write(Packet {
            timestamp: Some(time_ns),
            track_event: Some(event),
            ..Packet::default()
        })
    }
}

impl<W: Write> Sink for Perfetto<'_, W> {
    const STEPS_HAVE_OWN_TRACK: bool = true;

    fn begin(&mut self, lane: &Lane, time_ns: u64, slice: Slice) -> io::Result<()> {
        let track_uuid = Some(self.lane_track(lane)?);
        let arguments = slice.arguments.iter();
        let event = TrackEvent {
            r#type: Some(Type::SliceBegin.into()),
            track_uuid,
            name_iid: Some(self.interning.event_name(&slice.name)),
            category_iids: vec![self.interning.category(slice.category)],
            debug_annotations: arguments
                .map(|(name, value)| self.annotation(name, value))
                .collect(),
            // Not terminated, because one launch of a graph leads to many kernels.
            flow_ids: Vec::from_iter(slice.flow.map(|(Flow::From(id) | Flow::To(id))| id)),
            double_counter_value: None,
        };
        self.track_event(time_ns, event)
    }

    fn end(&mut self, lane: &Lane, time_ns: u64) -> io::Result<()> {
        let event = TrackEvent {
            r#type: Some(Type::SliceEnd.into()),
            track_uuid: Some(lane.id),
            ..TrackEvent::default()
        };
        self.track_event(time_ns, event)
    }

    fn counter(
        &mut self,
        process: &Process,
        name: &str,
        time_ns: u64,
        value: f64,
    ) -> io::Result<()> {
        let uuid = COUNTER_UUIDS + self.counters.insert_full((process.pid, name.into())).0 as u64;
        let parent = match name.starts_with("GPU") {
            true => self.gpu_group(process)?,
            false => self.process_track(process)?,
        };
        self.declare(uuid, |track| {
            (track.parent_uuid, track.name) = (Some(parent), Some(name.into()));
            track.counter = Some(wire::CounterDescriptor {});
        })?;
        let event = TrackEvent {
            r#type: Some(Type::Counter.into()),
            track_uuid: Some(uuid),
            double_counter_value: Some(value),
            ..TrackEvent::default()
        };
        self.track_event(time_ns, event)
    }

    fn allocation(
        &mut self,
        thread: &Thread,
        time_ns: u64,
        change: &Allocation,
        held: i64,
    ) -> io::Result<()> {
        self.counter(
            &thread.process,
            &timeline::memory_name(change),
            time_ns,
            held as f64,
        )
    }

    fn sample(&mut self, thread: &Thread, time_ns: u64, sample: &Sample) -> io::Result<()> {
        self.thread_track(thread)?;
        let mode = match sample.stack.last().map(|leaf| leaf.kind) {
            Some(FrameKind::Kernel) => CpuMode::Kernel,
            _ => CpuMode::User,
        };
        let cpu_ns = self.cpu_ns.entry(sample.cpu).or_default();
        *cpu_ns = cpu_ns.saturating_add(sample.weight_ns);
        let perf_sample = Some(wire::PerfSample {
            timebase_count: Some(*cpu_ns),
            cpu: Some(sample.cpu),
            pid: Some(thread.process.pid),
            tid: Some(thread.tid),
            callstack_iid: Some(self.interning.callstack(&sample.stack)),
            cpu_mode: Some(mode.into()),
        });
        self.write(Packet {
            timestamp: Some(time_ns),
            perf_sample,
            ..Packet::default()
        })
    }
}
