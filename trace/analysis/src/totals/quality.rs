//! How many events of each kind were recorded, and how many stacks are whole.

use profd_capture::model::{Event, Outcome};
use profd_capture::stack_cache::StackCache;
use profd_frameworks::origins;

use super::gpu_time::GpuTime;
use crate::capture::Capture;

#[derive(Default)]
pub struct Quality {
    pub samples: u64,
    pub recovered: u64,
    pub truncated: u64,
    pub waits: u64,
    pub ranges: u64,
    pub api_calls: u64,
    pub gpu_records: u64,
    pub calls: u64,
    pub synchronizations: u64,
    pub gpu_time: GpuTime,
    /// GPU work whose stack lacks the forward line, or the line that captured it into its graph.
    pub backward_without_origin: u64,
    pub graph_work_without_origin: u64,
    /// Whether a stack lacks each of those.
    stacks: StackCache<[bool; 2]>,
}

impl Quality {
    pub fn observe(&mut self, capture: &Capture, event: &Event) {
        self.gpu_time.observe(capture, event);
        match event {
            Event::Sample(sample) => {
                self.samples += 1;
                self.recovered += u64::from(sample.outcome == Outcome::Recovered);
                self.truncated += u64::from(sample.outcome == Outcome::Truncated);
            }
            Event::Wait(_) => self.waits += 1,
            Event::Range(_) => self.ranges += 1,
            Event::ApiCall(_) => self.api_calls += 1,
            Event::GpuOp(op) => {
                let stack = &op.launch_stack;
                let [lacks_forward, lacks_capture] = *self.stacks.get(stack, || {
                    [
                        origins::lacks_forward(stack),
                        origins::until_launch(stack).len() == stack.len(),
                    ]
                });
                self.gpu_records += 1;
                self.backward_without_origin += u64::from(lacks_forward);
                self.graph_work_without_origin += u64::from(lacks_capture && op.graph.is_some());
            }
            Event::Call(_) => self.calls += 1,
            Event::Synchronization(_) => self.synchronizations += 1,
            Event::Allocation(_)
            | Event::Reading(_)
            | Event::NodeMade(_)
            | Event::Request(_)
            | Event::RequestPart(_)
            | Event::Record(_) => {}
        }
    }
}
