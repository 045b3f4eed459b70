//! TensorFlow's XSpace, for XProf: one plane for the host's threads, and one for each GPU.

mod planes;
mod wire;

use std::collections::{BTreeMap, BTreeSet};
use std::io::{self, Write};

use profd_analysis::Recording;
use profd_analysis::spool::Spool;
use rustc_hash::FxHashMap;

use self::planes::{Line, Plane};
use self::wire::stat::Value;
use super::tally::signed;
use crate::error::Failure;
use crate::timeline::{self, Argument, Clock, Lane, Sink, Slice, Thread, Track};

const HOST: usize = 0;
/// The id that XProf knows a GPU's line of steps by. Without that line its overview has no steps.
const STEPS_LINE: i64 = 0xdead_beef_u32 as i32 as i64;

pub fn write(
    recording: &Recording,
    cycle: Option<u32>,
    out: &mut impl Write,
) -> Result<(), Failure> {
    let mut sink = Xspace {
        spool: Spool::new()?,
        first_ns: Clock::new(recording).extent().0,
        planes: vec![Plane::new(0, "/host:CPU".into())],
        gpus: FxHashMap::default(),
        gpu_numbers: BTreeSet::new(),
        rows: FxHashMap::default(),
        steps: BTreeMap::new(),
    };
    timeline::walk(recording, cycle, &mut sink)?;
    sink.add_gpu_steps()?;
    let hosts: BTreeSet<_> = recording
        .captures
        .iter()
        .map(|one| &one.header.host)
        .collect();
    Ok(planes::write(
        sink.planes,
        hosts.into_iter().cloned().collect(),
        out,
    )?)
}

struct Xspace {
    spool: Spool,
    first_ns: u64,
    planes: Vec<Plane>,
    /// By process and device, an index of `planes`.
    gpus: FxHashMap<(u32, u32), usize>,
    gpu_numbers: BTreeSet<u32>,
    /// By lane.
    rows: FxHashMap<u64, OpenLine>,
    /// By pid, each step's number, start and length, in picoseconds.
    steps: BTreeMap<u32, Vec<[i64; 3]>>,
}

struct OpenLine {
    plane: usize,
    line: usize,
    /// The slices that have begun, if their end was not known then.
    open: Vec<Option<(u64, Slice)>>,
}

impl Xspace {
    fn declare(&mut self, lane: &Lane) -> OpenLine {
        let of = |Thread { process, tid, name }: &Thread| format!("{}: {name} {tid}", process.name);
        let (plane, name) = match &lane.track {
            Track::Steps(thread) => (HOST, format!("{}: steps", thread.process.name)),
            Track::Requests(thread) => (HOST, format!("{}: requests", thread.process.name)),
            Track::Thread(thread) => (HOST, of(thread)),
            Track::Stacks(thread) => (HOST, format!("{}: stacks (sampled)", of(thread))),
            Track::Stream {
                process,
                device,
                device_name,
                stream,
            } => (
                self.gpu(process.pid, *device, device_name),
                format!("Stream #{stream}"),
            ),
        };
        let lines = &mut self.planes[plane].lines;
        lines.push(Line::new(signed(lane.id), name, self.spool.tape()));
        OpenLine {
            plane,
            line: lines.len() - 1,
            open: Vec::new(),
        }
    }

    /// Ranks may each call their GPU number 0, and then get the next free one.
    fn gpu(&mut self, pid: u32, device: u32, name: &str) -> usize {
        *self.gpus.entry((pid, device)).or_insert_with(|| {
            let mut number = device;
            while !self.gpu_numbers.insert(number) {
                number = number.wrapping_add(1);
            }
            let mut plane = Plane::new(number, format!("/device:GPU:{number}"));
            plane.stats = vec![
                plane.stat("device_vendor", Value::Text("Nvidia".into())),
                plane.stat("gpu_device_name", Value::Text(name.into())),
            ];
            self.planes.push(plane);
            self.planes.len() - 1
        })
    }

    fn write(&mut self, lane: &Lane, start_ns: u64, end_ns: u64, slice: &Slice) -> io::Result<()> {
        let row = &self.rows[&lane.id];
        let plane = &mut self.planes[row.plane];
        let picoseconds = |ns: u64| signed(ns.saturating_mul(1000));
        let stats = stats(slice, matches!(lane.track, Track::Steps(_)));
        let event = wire::Event {
            // XProf tells copies from kernels by names such as `MemcpyHtoD`.
            metadata_id: match slice.category {
                "gpu_memcpy" => plane.event_id(&slice.name.replacen(' ', "", 1)),
                _ => plane.event_id(&slice.name),
            },
            offset_ps: Some(picoseconds(start_ns.saturating_sub(self.first_ns))),
            duration_ps: picoseconds(end_ns - start_ns),
            stats: stats
                .into_iter()
                .map(|(name, value)| plane.stat(name, value))
                .collect(),
        };
        if let (Track::Steps(thread), Some(number)) = (&lane.track, slice.step) {
            let step = [signed(number), event.offset_ps(), event.duration_ps];
            self.steps.entry(thread.process.pid).or_default().push(step);
        }
        plane.lines[row.line].push(&event)
    }

    /// With the host's times, so that XProf's step times are those of the reports.
    fn add_gpu_steps(&mut self) -> io::Result<()> {
        for (&(pid, _), &plane) in &self.gpus {
            let (plane, mut line) = (
                &mut self.planes[plane],
                Line::new(STEPS_LINE, "Steps".into(), self.spool.tape()),
            );
            let steps = self.steps.get(&pid).or(self.steps.values().next());
            for &[number, offset_ps, duration_ps] in steps.into_iter().flatten() {
                line.push(&wire::Event {
                    metadata_id: plane.event_id(&number.to_string()),
                    offset_ps: Some(offset_ps),
                    duration_ps,
                    stats: vec![
                        plane.stat("group_id", Value::Number(number)),
                        plane.stat("step_name", Value::Text(number.to_string())),
                    ],
                })?;
            }
            plane.lines.push(line);
        }
        Ok(())
    }
}

/// The slice's arguments, in XProf's vocabulary where it has one.
fn stats(slice: &Slice, is_step: bool) -> Vec<(&'static str, Value)> {
    let (mut stats, mut details) = (Vec::new(), Vec::new());
    for (name, argument) in &slice.arguments {
        match (*name, argument) {
            ("correlation", &Argument::Number(id)) => {
                stats.push(("correlation_id", Value::Number(signed(id))))
            }
            ("registers per thread", Argument::Number(count)) => {
                details.push(format!("regs:{count}"))
            }
            ("shared memory", Argument::Number(bytes)) => {
                details.push(format!("static_shared:{bytes}"))
            }
            ("bytes", Argument::Number(bytes)) => details.push(format!("num_bytes:{bytes}")),
            (_, Argument::Dimensions([x, y, z])) => details.push(format!("{name}:{x},{y},{z}")),
            (_, &Argument::Number(number)) => stats.push((name, Value::Number(signed(number)))),
            (_, &Argument::Flag(flag)) => stats.push((name, Value::Number(flag.into()))),
            (_, Argument::Text(text) | Argument::Shapes(text)) => {
                stats.push((name, Value::Text(text.to_string())))
            }
        }
    }
    let details = Value::Text(details.join(" "));
    match slice.category {
        "kernel" => stats.push(("kernel_details", details)),
        "gpu_memcpy" => stats.push(("memcpy_details", details)),
        "gpu_memset" => stats.push(("memset_details", details)),
        _ => {}
    }
    if let Some(step) = slice.step {
        stats.push(("group_id", Value::Number(signed(step))));
        if is_step {
            stats.push(("step_name", Value::Text(step.to_string())));
        }
    }
    stats
}

impl Sink for Xspace {
    const STEPS_HAVE_OWN_TRACK: bool = true;

    fn begin(&mut self, lane: &Lane, time_ns: u64, slice: Slice) -> io::Result<()> {
        if !self.rows.contains_key(&lane.id) {
            let row = self.declare(lane);
            self.rows.insert(lane.id, row);
        }
        // XProf expects a line's events in order of their starts.
        let open = match slice.end_ns {
            Some(end_ns) => self.write(lane, time_ns, end_ns, &slice).map(|()| None)?,
            None => Some((time_ns, slice)),
        };
        self.rows
            .entry(lane.id)
            .and_modify(|row| row.open.push(open));
        Ok(())
    }

    fn end(&mut self, lane: &Lane, time_ns: u64) -> io::Result<()> {
        match self.rows.get_mut(&lane.id).and_then(|row| row.open.pop()?) {
            Some((start_ns, slice)) => self.write(lane, start_ns, time_ns, &slice),
            None => Ok(()),
        }
    }
}
