//! PyTorch's profiler writes a trace for each cycle of its schedule. This joins those of one
//! process into one capture, so that they count as one rank.

use std::collections::BTreeMap;
use std::io;

use profd_capture::model::{ApiCall, Call, Event, Range, StepId, Synchronization};
use profd_capture::proto::record::Kind;
use profd_capture::proto::{Device, Note, Process, Thread, Window};
use rustc_hash::FxHashMap;

use crate::Error;
use crate::capture::{Capture, Spooler};
use crate::spool::Spool;

/// Keeps the order, with each joined capture in the place of its first file.
pub fn cycles(captures: Vec<Capture>, spool: &Spool) -> Result<Vec<Capture>, Error> {
    let mut files = Vec::from_iter(captures.into_iter().enumerate());
    files.sort_by_cached_key(|(_, capture)| wall_span(capture));
    let mut groups = Vec::<(usize, Vec<Capture>)>::new();
    for (place, capture) in files {
        let goes_on =
            |cycles: &[Capture]| cycles.last().is_some_and(|last| follows(last, &capture));
        match groups.iter_mut().find(|(_, cycles)| goes_on(cycles)) {
            Some((first_place, cycles)) => {
                *first_place = place.min(*first_place);
                cycles.push(capture);
            }
            None => groups.push((place, vec![capture])),
        }
    }
    groups.sort_by_key(|&(place, _)| place);
    let joined = groups
        .into_iter()
        .map(|(_, mut cycles)| match cycles.len() {
            1 => Ok(cycles.remove(0)),
            _ => concatenate(&cycles, spool),
        });
    joined.collect()
}

/// The span of a capture on the wall clock. Its steps decide if it has any, as other events can
/// reach beyond their cycle.
fn wall_span(capture: &Capture) -> Option<(u64, u64)> {
    let steps = capture.steps.values().map(|one| (one.start_ns, one.end_ns));
    let span = steps.reduce(|a, b| (a.0.min(b.0), a.1.max(b.1)));
    span.or(capture.extent).map(|span| capture.on_wall(span))
}

fn follows(earlier: &Capture, later: &Capture) -> bool {
    let worker = |capture: &Capture| {
        let main = capture.processes.values().next();
        main.filter(|_| capture.is_imported)
            .map(|process| (process.pid, process.rank))
    };
    worker(earlier).is_some()
        && worker(earlier) == worker(later)
        && earlier.host() == later.host()
        && (wall_span(earlier).zip(wall_span(later))).is_some_and(|(a, b)| a.1 <= b.0)
}

/// What one file's ids and times become.
struct Mapping {
    processes: FxHashMap<u32, u32>,
    threads: FxHashMap<u32, u32>,
    cycle: u32,
    shift_ns: u64,
    /// Added to the numbers of its steps.
    step_offset: u64,
}

fn concatenate(files: &[Capture], spool: &Spool) -> Result<Capture, Error> {
    let boots = files.iter().filter_map(|file| file.boot_realtime_ns);
    let boot_ns = boots.min().unwrap_or(0);
    let shift_ns = |file: &Capture| file.boot_realtime_ns.map_or(0, |own| own - boot_ns);
    let mut whole = Capture::imported(&files[0].path);
    whole.header = files[0].header.clone();
    whole.header.start_ns = whole.header.start_ns.saturating_add(shift_ns(&files[0]));
    whole.boot_realtime_ns = Some(boot_ns);
    whole.end = (files[0].end.clone()).filter(|_| files.iter().all(|file| file.end.is_some()));
    whole.notes = Vec::from_iter(files.iter().flat_map(|file| file.notes.clone()));
    let stated = files.iter().flat_map(|file| file.stated_occupancy.iter());
    whole.stated_occupancy =
        FxHashMap::from_iter(stated.map(|(&launch, &percent)| (launch, percent))).into();

    let mut spooler = Spooler::new(&whole, spool);
    let mut ids = Ids::default();
    let (mut calls_by_step, mut next_number, mut renumbered) = (BTreeMap::new(), 0u64, 0);
    for (cycle, file) in (1..).zip(files) {
        // A profiler that was started again counts from 0 again.
        let numbers = || file.steps.keys().map(|&(number, _)| number);
        let step_offset = numbers()
            .min()
            .map_or(0, |first| next_number.saturating_sub(first));
        next_number = numbers().max().map_or(next_number, |last| {
            last.saturating_add(step_offset).saturating_add(1)
        });
        renumbered += u64::from(step_offset > 0);
        let mut mapping = Mapping {
            processes: FxHashMap::default(),
            threads: FxHashMap::default(),
            cycle,
            shift_ns: shift_ns(file),
            step_offset,
        };
        (ids.add(file, &mut mapping, &mut spooler)).map_err(Error::Temporary)?;
        for event in file.steps_and_events(None)? {
            let mut event = event?;
            mapping.apply(&mut event);
            spooler.push(&event).map_err(Error::Temporary)?;
        }
        for (&(number, process), &calls) in &file.calls_by_step {
            let id = mapping.step(StepId { process, number });
            calls_by_step.insert((id.number, id.process), calls);
        }
    }
    let mut whole = spooler.finish().map_err(Error::Temporary)?;
    whole.calls_by_step = calls_by_step;
    whole.notes.extend((renumbered > 0).then(|| Note {
        kind: "renumbered_steps".into(),
        text: format!(
            "Traces of one process that repeat earlier step numbers, whose steps count on from \
             those: {renumbered}."
        ),
    }));
    Ok(whole)
}

/// The joined capture's ids, by pid and by process and tid.
#[derive(Default)]
struct Ids {
    processes: FxHashMap<u32, u32>,
    threads: FxHashMap<(u32, u32), u32>,
}

impl Ids {
    /// Writes the file's records.
    fn add(&mut self, file: &Capture, mapping: &mut Mapping, out: &mut Spooler) -> io::Result<()> {
        let mut write = |record| out.push(&Event::Record(record));
        for process in file.processes.values() {
            let next = self.processes.len() as u32;
            let id = *self.processes.entry(process.pid).or_insert(next);
            mapping.processes.insert(process.id, id);
            let process = process.clone();
            write(Kind::Process(Box::new(Process { id, ..process })))?;
        }
        for thread in file.threads.values() {
            let (process, next) = (mapping.process(thread.process), self.threads.len() as u32);
            let id = *self.threads.entry((process, thread.tid)).or_insert(next);
            mapping.threads.insert(thread.id, id);
            write(Kind::Thread(Thread {
                id,
                process,
                ..thread.clone()
            }))?;
        }
        for device in file.devices.values() {
            write(Kind::Device(Device {
                process: mapping.process(device.process),
                ..device.clone()
            }))?;
        }
        let (start_ns, end_ns) = file.extent.unwrap_or_default();
        write(Kind::Window(Window {
            cycle: mapping.cycle,
            start_ns: start_ns.saturating_add(mapping.shift_ns),
            end_ns: end_ns.saturating_add(mapping.shift_ns),
        }))
    }
}

impl Mapping {
    fn process(&self, id: u32) -> u32 {
        self.processes.get(&id).copied().unwrap_or(0)
    }

    fn step(&self, id: StepId) -> StepId {
        StepId {
            process: self.process(id.process),
            number: id.number.saturating_add(self.step_offset),
        }
    }

    #[rustfmt::skip]
    fn apply(&self, event: &mut Event) {
        if let Some(place) = event.place_mut() {
            (place.cycle, place.step) = (self.cycle, place.step.map(|id| self.step(id)));
        }
        let thread = |id: &mut u32| *id = self.threads.get(id).copied().unwrap_or(*id);
        let process = |id: &mut u32| *id = self.process(*id);
        let shift = |time_ns: &mut u64| *time_ns = time_ns.saturating_add(self.shift_ns);
        match event {
            Event::Range(Range { thread: id, start_ns, end_ns, .. })
            | Event::Call(Call { thread: id, start_ns, end_ns, .. })
            | Event::ApiCall(ApiCall { thread: id, start_ns, end_ns, .. })
            | Event::Synchronization(Synchronization { thread: id, start_ns, end_ns, .. }) => {
                thread(id);
                [start_ns, end_ns].into_iter().for_each(shift);
            }
            Event::GpuOp(op) => {
                process(&mut op.process);
                [&mut op.start_ns, &mut op.end_ns].into_iter().for_each(shift);
            }
            Event::Allocation(allocation) => {
                process(&mut allocation.process);
                shift(&mut allocation.time_ns);
            }
            Event::Record(Kind::Step(step)) => {
                process(&mut step.process);
                [&mut step.start_ns, &mut step.end_ns].into_iter().for_each(shift);
                step.number = step.number.saturating_add(self.step_offset);
                step.cycle = self.cycle;
            }
            // A trace has none of these.
            Event::Sample(_) | Event::Wait(_) | Event::Reading(_) | Event::NodeMade(_) | Event::Request(_) | Event::RequestPart(_) | Event::Record(_) => {}
        }
    }
}
