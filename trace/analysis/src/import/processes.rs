//! The processes, threads and steps of an imported trace, which become a capture's records.

use std::collections::BTreeSet;
use std::sync::Arc;

use profd_capture::model::{StepId, StepPosition};
use profd_capture::proto::record::Kind;
use profd_capture::proto::{Device, Process, Step, Thread};
use rustc_hash::FxHashMap;

use super::rows::{NO_THREAD, Span};
use super::tables::{Id, Tables};

/// The process that owns whatever names none. It is the first that counts steps, or the first.
const MAIN: u32 = 0;

pub struct ImportedProcesses {
    /// Added to every time, to make the earliest one no less than 0.
    pub shift_ns: u64,
    processes: Vec<Process>,
    /// By the rows' index.
    threads: Vec<Thread>,
    /// By process, in order of time.
    steps: Vec<Vec<Step>>,
    /// Steps whose number their process had used already.
    pub repeated_steps: u64,
}

impl ImportedProcesses {
    pub fn new(tables: &mut Tables, texts: &[Arc<str>], shift_ns: u64) -> Self {
        let ids = std::mem::take(&mut tables.threads);
        tables.steps.sort_by_key(|step| step.span.start_ns);
        // PyTorch gives pid 0 to Python threads that ran no operator.
        let is_real = |pid: &Id| *pid != Id::Number(0);
        let stepping = tables.steps.iter().map(|step| ids[step.thread as usize].0);
        let main = stepping.chain(ids.iter().map(|ids| ids.0)).find(is_real);
        let main = main.unwrap_or(Id::Number(0));
        let mut imported = Self {
            shift_ns,
            processes: Vec::new(),
            threads: Vec::new(),
            steps: Vec::new(),
            repeated_steps: 0,
        };
        let label = |name: Option<&u32>, id: Id, otherwise: &str| match (name, id) {
            (Some(&text), _) | (None, Id::Text(text)) => texts[text as usize].to_string(),
            (None, Id::Number(_)) => otherwise.to_owned(),
        };
        let mut process_ids = FxHashMap::default();
        let mut process_of = |pid: Id| {
            *process_ids.entry(pid).or_insert_with(|| {
                let id = imported.processes.len() as u32;
                imported.processes.push(Process {
                    id,
                    pid: number(pid),
                    name: label(tables.process_names.get(&pid), pid, "python"),
                    rank: tables.rank,
                    world_size: tables.world_size,
                    ..Process::default()
                });
                id
            })
        };
        process_of(main);
        for (id, &(pid, tid)) in (0..).zip(&ids) {
            imported.threads.push(Thread {
                id,
                process: process_of(Some(pid).filter(is_real).unwrap_or(main)),
                tid: number(tid),
                name: label(tables.thread_names.get(&(pid, tid)), tid, "thread"),
            });
        }
        // For a synchronisation whose call is not in the trace.
        imported.threads.push(Thread {
            id: NO_THREAD,
            process: MAIN,
            tid: 0,
            name: "[unknown]".into(),
        });
        imported.steps = vec![Vec::new(); imported.processes.len()];
        let mut seen = BTreeSet::new();
        for mark in &tables.steps {
            let process = imported.process(mark.thread);
            if !seen.insert((process, mark.number)) {
                imported.repeated_steps += 1;
                continue;
            }
            let (start_ns, end_ns) = imported.times(mark.span);
            imported.steps[process as usize].push(Step {
                process,
                number: mark.number,
                cycle: 1,
                start_ns,
                end_ns,
                partial: mark.partial,
            });
        }
        imported
    }

    pub fn records(&self, tables: &Tables, texts: &[Arc<str>]) -> Vec<Kind> {
        let mut records =
            Vec::from_iter((self.processes.iter()).map(|one| Kind::Process(one.clone().into())));
        records.extend(self.threads.iter().cloned().map(Kind::Thread));
        for process in &self.processes {
            records.extend(tables.devices.iter().map(|(device, name)| {
                Kind::Device(Device {
                    process: process.id,
                    name: texts[*name as usize].to_string(),
                    ..device.clone()
                })
            }));
        }
        records.extend(self.steps.iter().flatten().copied().map(Kind::Step));
        records
    }

    pub fn process(&self, thread: u32) -> u32 {
        self.threads
            .get(thread as usize)
            .map_or(MAIN, |thread| thread.process)
    }

    pub fn times(&self, span: Span) -> (u64, u64) {
        let start_ns = self.shift_ns.saturating_add_signed(span.start_ns);
        (start_ns, start_ns.saturating_add(span.length_ns))
    }

    /// A process that counts no steps follows the main one.
    pub fn place(&self, process: u32, time_ns: u64) -> StepPosition {
        let own = &self.steps[process as usize];
        let steps = if own.is_empty() {
            &self.steps[MAIN as usize]
        } else {
            own
        };
        let begun = &steps[..steps.partition_point(|step| step.start_ns <= time_ns)];
        let step = begun.last().filter(|step| time_ns < step.end_ns);
        StepPosition {
            cycle: 1,
            step: step.map(|step| StepId {
                process: step.process,
                number: step.number,
            }),
        }
    }
}

/// Ids that are names get numbers that Linux never gives out.
fn number(id: Id) -> u32 {
    match id {
        Id::Number(number) => number as u32,
        Id::Text(text) => 1 << 31 | text,
    }
}
