//! Folded stacks, as flame graph tools read them: `process;root;...;leaf VALUE`.

use std::collections::BTreeMap;
use std::io::Write;
use std::sync::Arc;

use rustc_hash::FxHashMap;

use super::{Failure, Metric};
use crate::model::{Event, Frame};
use crate::names;
use crate::proto::Process;
use crate::recording::{Capture, Recording};
use crate::stack_cache::StackCache;

#[derive(Default)]
struct Totals(BTreeMap<String, u64>);

impl Totals {
    fn add(&mut self, process: Option<&Process>, frames: &str, value: u64) {
        let process = field(process.map_or("", |process| &process.name));
        let total = self.0.entry(format!("{process}{frames}")).or_default();
        *total = total.saturating_add(value);
    }
}

pub fn write(
    recording: &Recording,
    cycle: Option<u32>,
    metric: Metric,
    out: &mut impl Write,
) -> Result<(), Failure> {
    let mut totals = Totals::default();
    for capture in &recording.captures {
        add_capture(&mut totals, capture, cycle, metric)?;
    }
    for (stack, value) in totals.0 {
        writeln!(out, "{stack} {value}")?;
    }
    Ok(())
}

fn add_capture(
    totals: &mut Totals,
    capture: &Capture,
    cycle: Option<u32>,
    metric: Metric,
) -> Result<(), Failure> {
    let launches = match metric {
        Metric::Gpu => launches(capture)?,
        Metric::Cpu | Metric::Wall => Launches::default(),
    };
    let mut folded = StackCache::<String>::default();
    for event in capture.events()? {
        let (place, event) = event?;
        if cycle.is_some_and(|cycle| cycle != place.cycle) {
            continue;
        }
        let (thread, stack, value) = match (metric, event) {
            (Metric::Cpu, Event::Sample(sample)) => (sample.thread, sample.stack, 1),
            (Metric::Wall, Event::Sample(sample)) => {
                (sample.thread, sample.stack, sample.weight_ns)
            }
            (Metric::Wall, Event::Wait(wait)) => {
                (wait.thread, wait.stack, wait.end_ns - wait.start_ns)
            }
            (Metric::Gpu, Event::GpuOp(op)) => {
                let work = field(&names::gpu_work(&op.work));
                let frames = if op.launch_stack.is_empty() {
                    let launch = launches.get(&(op.process, op.correlation));
                    format!(";{};{work}", field(launch.map_or("", |name| name)))
                } else {
                    let launch = folded.get(&op.launch_stack, || fold(&op.launch_stack));
                    format!("{launch};{work}")
                };
                totals.add(
                    capture.processes.get(&op.process),
                    &frames,
                    op.end_ns - op.start_ns,
                );
                continue;
            }
            _ => continue,
        };
        let frames = folded.get(&stack, || fold(&stack));
        totals.add(capture.process_of(thread), frames, value);
    }
    Ok(())
}

fn fold(stack: &[Frame]) -> String {
    let names = stack.iter().map(|frame| field(&names::frame(frame)));
    names.flat_map(|name| [";".to_owned(), name]).collect()
}

/// The names of API calls, by process and correlation.
type Launches = FxHashMap<(u32, u64), Arc<str>>;

fn launches(capture: &Capture) -> Result<Launches, Failure> {
    let mut launches = Launches::default();
    for event in capture.events()? {
        if let (_, Event::ApiCall(call)) = event?
            && let Some(thread) = capture.threads.get(&call.thread)
        {
            launches.insert((thread.process, call.correlation), call.name);
        }
    }
    Ok(launches)
}

/// The format has no quoting, so a name must not hold a separator.
fn field(name: &str) -> String {
    match name {
        "" => "[unknown]".into(),
        _ => names::printable(name).replace(';', ":"),
    }
}
