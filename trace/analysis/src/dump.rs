//! A capture's dump: what every thread was doing at one moment.

use std::sync::Arc;

use profd_capture::model::{Frame, Stack};
use profd_capture::proto::{self, ProcessState, ThreadState};
use rustc_hash::{FxHashMap, FxHashSet};

#[derive(Clone, Default)]
pub struct Dump {
    pub header: proto::Dump,
    /// Each thread's frames have been moved into its stack.
    pub processes: Vec<(ProcessState, Vec<(ThreadState, Stack)>)>,
    /// A job's ranks have the same few names and stacks, which are kept once.
    names: FxHashSet<Arc<str>>,
    stacks: FxHashSet<Stack>,
    /// Those of the last process.
    stacks_by_tid: FxHashMap<u32, Stack>,
}

fn shared<T: Clone + Eq + std::hash::Hash>(known: &mut FxHashSet<T>, value: T) -> T {
    let value = known.get(&value).cloned().unwrap_or(value);
    known.insert(value.clone());
    value
}

impl Dump {
    pub(crate) fn new(header: proto::Dump) -> Self {
        Self {
            header,
            ..Self::default()
        }
    }

    pub(crate) fn add_process(&mut self, process: ProcessState) {
        self.processes.push((process, Vec::new()));
        self.stacks_by_tid.clear();
    }

    pub(crate) fn add_thread(&mut self, mut thread: ThreadState) {
        let frames = std::mem::take(&mut thread.frames);
        let frames = frames.iter().map(Frame::from).map(|frame| Frame {
            function: shared(&mut self.names, frame.function),
            file: shared(&mut self.names, frame.file),
            module: shared(&mut self.names, frame.module),
            ..frame
        });
        let stack = match thread.same_frames_as {
            0 => shared(&mut self.stacks, frames.collect()),
            tid => self.stacks_by_tid.get(&tid).cloned().unwrap_or_default(),
        };
        self.stacks_by_tid.insert(thread.tid, Arc::clone(&stack));
        if let Some((_, threads)) = self.processes.last_mut() {
            threads.push((thread, stack));
        }
    }
}
