//! The stacks that a metric weighs, for every format that adds stacks up.

use std::collections::VecDeque;
use std::io;
use std::sync::Arc;

use profd_analysis::capture::Capture;
use profd_analysis::memory::Memory;
use profd_analysis::memory::blocks::EARLIER;
use profd_analysis::memory::peaks::Space;
use profd_analysis::nesting::{Ended, Nesting};
use profd_analysis::recent::{REACH, Recent};
use profd_analysis::units::SECOND;
use profd_analysis::{Recording, Selection};
use profd_capture::model::{Event, Frame, FrameKind, GpuOp, Stack, StepPosition, WaitState};
use profd_capture::names;
use rustc_hash::FxHashMap;

use crate::error::Failure;

pub struct WeightedStack<'a> {
    pub metric: Metric,
    /// An index of the recording's captures.
    pub capture: usize,
    pub process: Option<u32>,
    pub thread: Option<u32>,
    pub step: Option<u64>,
    pub stack: &'a Stack,
    /// The kernel or copy, which comes after the stack.
    pub work: Option<Arc<str>>,
    /// The thread slept, and did not even want a CPU.
    pub is_blocked: bool,
    /// For memory, bytes.
    pub ns: u64,
    /// A sample that was taken at a lowered rate stands for several.
    pub count: u64,
}

/// What the width of a stack measures. Each variant's comment is its help in `profctl export`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum Metric {
    /// Samples
    Cpu,
    /// Nanoseconds running and waiting
    Wall,
    /// Nanoseconds of kernels and copies
    Gpu,
    /// Bytes that were in use at the peak
    Memory,
}

impl Metric {
    /// The value of a stack, in a format that has room for one.
    pub(super) fn value(self, count: u64, ns: u64) -> u64 {
        if self == Self::Cpu { count } else { ns }
    }
}

/// Shows `see` the stacks of all of `metrics`, from one pass over the events.
pub fn visit(
    recording: &Recording,
    cycle: Option<u32>,
    metrics: &[Metric],
    mut see: impl FnMut(WeightedStack<'_>) -> io::Result<()>,
) -> Result<(), Failure> {
    if metrics.contains(&Metric::Memory) {
        let memory = Memory::of(Selection::new(recording, None)?, 0)?;
        visit_peaks(&memory, recording, &mut see)?;
    }
    for (index, capture) in recording.captures.iter().enumerate() {
        let has_cpu = metrics.contains(&Metric::Cpu) && capture.has_samples;
        let has_wall = metrics.contains(&Metric::Wall);
        let has_gpu = metrics.contains(&Metric::Gpu) && capture.has_gpu_work;
        if !(has_cpu || has_wall || has_gpu) {
            continue;
        }
        let mut visitor = Visitor {
            index,
            capture,
            see: &mut see,
        };
        let (mut nesting, mut ended) = (Nesting::default(), Vec::new());
        let mut launches = Launches::default();
        for event in capture.events()? {
            let (place, event) = event?;
            if cycle.is_some_and(|cycle| cycle != place.cycle) {
                continue;
            }
            match &event {
                Event::Sample(sample) => {
                    let hz = u64::from(capture.header.frequency_hz);
                    let periods = sample.weight_ns.saturating_mul(hz);
                    let count = (periods.saturating_add(SECOND / 2) / SECOND).max(1);
                    for metric in [Metric::Cpu, Metric::Wall] {
                        if metrics.contains(&metric) {
                            let weight = (metric, count, sample.weight_ns);
                            visitor.thread(sample.thread, place, &sample.stack, weight, false)?;
                        }
                    }
                }
                Event::Wait(wait) if has_wall => {
                    let weight = (Metric::Wall, 1, wait.end_ns - wait.start_ns);
                    let is_blocked = wait.state == WaitState::Blocked;
                    visitor.thread(wait.thread, place, &wait.stack, weight, is_blocked)?;
                }
                _ if has_wall && capture.is_imported => {
                    nesting.enter(&event, Some(&mut ended));
                    visitor.calls(&mut ended)?;
                }
                _ => {}
            }
            if has_gpu && let Some(op) = launches.observe(capture, event) {
                visitor.gpu(&op, &launches)?;
            }
        }
        nesting.finish(&mut ended);
        visitor.calls(&mut ended)?;
        (launches.waiting.iter()).try_for_each(|op| visitor.gpu(op, &launches))?;
    }
    Ok(())
}

/// Each stack begins with the kind of memory and, for tensors, what holds them.
pub fn visit_peaks(
    memory: &Memory<'_>,
    recording: &Recording,
    mut see: impl FnMut(WeightedStack<'_>) -> io::Result<()>,
) -> io::Result<()> {
    let (origins, remark) = (&memory.origins, |name: &str| {
        Frame::named(FrameKind::Synthetic, format!("[{name}]").into())
    });
    for peak in memory.best_peaks() {
        for part in &peak.parts {
            let origin = &origins.all[part.origin];
            let mut frames = vec![remark(&peak.space.name())];
            frames.extend(
                matches!(peak.space, Space::Tensors(_)).then(|| remark(origin.holder.name())),
            );
            match origins.stack_of(part.origin) {
                Some(stack) => frames.extend_from_slice(stack),
                None => {
                    let names = [EARLIER]
                        .into_iter()
                        .chain(origin.layer.split_terminator('.'));
                    frames
                        .extend(names.map(|name| Frame::named(FrameKind::Synthetic, name.into())));
                }
            }
            see(WeightedStack {
                metric: Metric::Memory,
                capture: recording.captures.element_offset(peak.capture).unwrap_or(0),
                process: Some(origins.heap_of(part.origin).process),
                thread: None,
                step: None,
                stack: &frames.into(),
                work: None,
                is_blocked: false,
                ns: part.bytes,
                count: part.count,
            })?;
        }
    }
    Ok(())
}

struct Visitor<'a, F> {
    index: usize,
    capture: &'a Capture,
    see: &'a mut F,
}

impl<F: FnMut(WeightedStack<'_>) -> io::Result<()>> Visitor<'_, F> {
    fn thread(
        &mut self,
        thread: u32,
        place: StepPosition,
        stack: &Stack,
        (metric, count, ns): (Metric, u64, u64),
        is_blocked: bool,
    ) -> io::Result<()> {
        (self.see)(WeightedStack {
            metric,
            capture: self.index,
            process: self.capture.process_of(thread).map(|process| process.id),
            thread: Some(thread),
            step: self.capture.step_at(place).map(|step| step.number),
            stack,
            work: None,
            is_blocked,
            ns,
            count,
        })
    }

    fn calls(&mut self, ended: &mut Vec<Ended>) -> io::Result<()> {
        (ended.drain(..)).try_for_each(|call| {
            self.thread(
                call.thread,
                call.place,
                &call.stack,
                (Metric::Wall, 1, call.self_ns),
                false,
            )
        })
    }

    fn gpu(&mut self, op: &GpuOp, launches: &Launches) -> io::Result<()> {
        let launch = launches.find(op);
        (self.see)(WeightedStack {
            metric: Metric::Gpu,
            capture: self.index,
            process: Some(op.process),
            thread: launch.map(|(thread, _)| *thread),
            step: self.capture.step_at(op.place).map(|step| step.number),
            stack: match op.launch_stack.is_empty() {
                true => launch.map_or(&launches.unknown.0, |(_, call)| call),
                false => &op.launch_stack,
            },
            work: Some(names::gpu_work(&op.work)),
            is_blocked: false,
            ns: op.end_ns - op.start_ns,
            count: 1,
        })
    }
}

/// Joins GPU work to the recent API calls, in bounded memory.
#[derive(Default)]
struct Launches {
    /// By process and correlation: the thread, and a stack of the call alone.
    calls: Recent<(u32, u64), (u32, Stack)>,
    stacks: FxHashMap<Arc<str>, Stack>,
    unknown: UnknownLaunch,
    /// Work that came before its launch's record.
    waiting: VecDeque<GpuOp>,
}

struct UnknownLaunch(Stack);

impl Default for UnknownLaunch {
    fn default() -> Self {
        Self([Frame::named(FrameKind::Synthetic, "[unknown]".into())].into())
    }
}

impl Launches {
    /// Returns work whose launch is known, or will not come.
    fn observe(&mut self, capture: &Capture, event: Event) -> Option<GpuOp> {
        let process = capture.owner(&event)?;
        match event {
            Event::ApiCall(call) => {
                let stack = (self.stacks.entry(call.name)).or_insert_with_key(|name| {
                    [Frame::named(FrameKind::Native, name.clone())].into()
                });
                self.calls
                    .insert((process, call.correlation), (call.thread, stack.clone()));
            }
            Event::GpuOp(op) if self.find(&op).is_some() => return Some(op),
            Event::GpuOp(op) => self.waiting.push_back(op),
            _ => {}
        }
        let is_due = self.waiting.len() > REACH || self.find(self.waiting.front()?).is_some();
        self.waiting.pop_front_if(|_| is_due)
    }

    fn find(&self, op: &GpuOp) -> Option<&(u32, Stack)> {
        self.calls.get(&(op.process, op.correlation))
    }
}
