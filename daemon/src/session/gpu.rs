//! A session's GPU records, which come late and belong to the step that launched them.

use std::collections::HashMap;

use profd_trace::model::{ApiCall, Event, GpuOp};
use profd_trace::proto::{Watermark, record::Kind};

use super::Session;
use super::member::Member;
use crate::gpu::{Call, LinkEvent, Operation};
use crate::process::Serial;

#[derive(Default)]
pub(super) struct State {
    pub records: u64,
    /// The end of a window whose records have not been asked for yet.
    unrequested_ns: Option<u64>,
    /// By process: the time up to which its records are still awaited.
    awaited: HashMap<Serial, u64>,
    /// Processes that have gone, but whose records are awaited.
    departed: HashMap<Serial, Member>,
    /// When each process's library answered.
    connected_ns: HashMap<Serial, u64>,
    /// Processes that use CUDA without the library. It is mapped after CUDA, so these can recover.
    uninjected: HashMap<Serial, String>,
}

impl State {
    pub fn window_ended(&mut self, time_ns: u64) {
        self.unrequested_ns = Some(time_ns);
    }

    pub fn is_settled(&self) -> bool {
        self.unrequested_ns.is_none() && self.awaited.is_empty()
    }

    pub fn keep_until_settled(&mut self, serial: Serial, member: Member) {
        self.connected_ns.remove(&serial);
        if self.awaited.contains_key(&serial) {
            self.departed.insert(serial, member);
        }
    }

    pub fn set_uninjected(&mut self, serial: Serial, title: Option<String>) {
        const REMEMBERED: usize = 1024;
        match title {
            Some(title) if self.uninjected.len() < REMEMBERED => {
                self.uninjected.insert(serial, title)
            }
            _ => self.uninjected.remove(&serial),
        };
    }
}

impl Session {
    /// The time up to which the links of this session's processes must now be settled.
    pub fn take_gpu_request(&mut self) -> Option<u64> {
        self.gpu.unrequested_ns.take()
    }

    pub fn await_gpu(&mut self, serial: Serial, through_ns: u64) {
        let awaited_ns = self.gpu.awaited.entry(serial).or_default();
        *awaited_ns = through_ns.max(*awaited_ns);
    }

    pub fn awaits_gpu(&self, serial: Serial) -> bool {
        self.gpu.awaited.contains_key(&serial)
    }

    pub fn gpu_event(&mut self, serial: Serial, event: &LinkEvent, now_ns: u64) {
        if !self.records(serial) && !self.awaits_gpu(serial) {
            return;
        }
        match event {
            LinkEvent::Connected => {
                self.gpu.connected_ns.insert(serial, now_ns);
            }
            LinkEvent::Started { time_ns } => {
                // A process that starts CUDA inside a window has had no work to miss.
                let window_ns = self.running.as_ref().and_then(|r| r.cut.window_start());
                let connected_ns = self.gpu.connected_ns.get(&serial).copied();
                let late_ns = window_ns.map_or(0, |window_ns| time_ns.saturating_sub(window_ns));
                let had_started = !self.plan.is_launch() || connected_ns < window_ns;
                if late_ns > 0 && had_started && self.plan.schedule.counts_steps() {
                    self.note("gpu_started_late", || {
                        format!(
                            "GPU tracing began {:.1} ms after the first active step did, so that \
                             step is not whole; give more --warmup",
                            late_ns as f64 / 1e6
                        )
                    });
                }
            }
            LinkEvent::Records { calls, operations } => {
                self.keep_gpu(serial, calls, operations);
            }
            LinkEvent::Count { counter, increase } => self.count(counter, *increase),
            LinkEvent::Problem { kind, text } => self.note(kind, || text.clone()),
            LinkEvent::Settled { through_ns } => self.settled(serial, *through_ns),
            LinkEvent::Closed => self.settled(serial, u64::MAX),
        }
    }

    fn keep_gpu(&mut self, serial: Serial, calls: &[Call], operations: &[Operation]) -> Option<()> {
        let member = self
            .members
            .get_mut(&serial)
            .or(self.gpu.departed.get_mut(&serial))?;
        let cut = &self.running.as_ref()?.cut;
        let mut events = Vec::new();
        for operation in operations {
            let time_ns = operation.launch_ns.unwrap_or(operation.start_ns);
            events.extend(cut.place(&member.lineage, time_ns).map(|place| {
                Event::GpuOp(GpuOp {
                    process: member.id(),
                    device: operation.device,
                    context: operation.context,
                    stream: operation.stream,
                    start_ns: operation.start_ns,
                    end_ns: operation.end_ns,
                    correlation: operation.correlation,
                    work: operation.work.clone(),
                    graph: None,
                    launch_stack: Default::default(),
                    place,
                })
            }));
        }
        let kept = events.len() as u64;
        for call in calls {
            events.extend(cut.place(&member.lineage, call.start_ns).map(|place| {
                Event::ApiCall(ApiCall {
                    thread: member.inner_thread(&mut self.ids, &self.output, call.tid),
                    start_ns: call.start_ns,
                    end_ns: call.end_ns,
                    api: call.api,
                    name: call.name.clone(),
                    correlation: call.correlation,
                    place,
                })
            }));
        }
        events.first()?;
        member.declare(&self.output);
        if self.output.events(events) {
            self.gpu.records += kept;
        } else {
            self.lost_to_backlog("gpu_records_lost", kept);
        }
        Some(())
    }

    fn settled(&mut self, serial: Serial, through_ns: u64) {
        let Some(&time_ns) = self
            .gpu
            .awaited
            .get(&serial)
            .filter(|&&at| at <= through_ns)
        else {
            return;
        };
        self.gpu.awaited.remove(&serial);
        let mut departed = self.gpu.departed.remove(&serial);
        if let Some(member) = self.members.get_mut(&serial).or(departed.as_mut()) {
            member.declare(&self.output);
            let process = member.id();
            self.output
                .record(Kind::Watermark(Watermark { process, time_ns }));
        }
    }

    pub(super) fn note_uninjected(&mut self) {
        let title = self.gpu.uninjected.values().min().cloned();
        if let Some(title) = title.filter(|_| self.gpu.records == 0) {
            self.note("gpu_not_injected", || {
                format!(
                    "{title} has CUDA loaded but not profd's injection library, so no GPU work was recorded; \
                     start the job with `profctl run`, or after `eval \"$(profctl env)\"`"
                )
            });
        }
    }
}
