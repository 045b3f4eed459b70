//! The phase and the size of each batch that a model server runs.

use profd_capture::Counter;
use profd_capture::model::{BatchPhase, Metric};
use profd_ebpf::monotonic_ns;
use profd_frameworks::serving::ReadBatch;
use rustc_hash::FxHashMap;

use super::Context;
use crate::lock;
use crate::processes::{Process, ProcessKey};

/// A batch that was read from Python's objects, a little after its step began.
struct Read {
    batch: (BatchPhase, u64),
    time_ns: u64,
    read_ns: u64,
}

#[derive(Default)]
pub(crate) struct Batches {
    unconfirmed: FxHashMap<ProcessKey, Read>,
}

impl Batches {
    pub fn write(
        context: &mut Context,
        key: ProcessKey,
        (phase, tokens): (BatchPhase, u64),
        time_ns: u64,
    ) {
        if let Some(assignment) = context.assign(key, time_ns) {
            context.write_reading(key, (time_ns, &assignment), Metric::Tokens(phase), tokens);
        }
    }

    /// A function has been called with `object`. The next batch often gets the same memory, so this
    /// one counts only if that turns out to have come after the reading.
    pub fn called(
        &mut self,
        context: &mut Context,
        process: &Process,
        (read, object): (ReadBatch, u64),
        time_ns: u64,
    ) {
        let key = process.key;
        if (self.unconfirmed.get(&key)).is_some_and(|last| last.read_ns > time_ns) {
            self.unconfirmed.remove(&key);
            context.output.count(Counter::BatchesUnreadable, 1);
        }
        self.finish(context, key);
        if context.assign(key, time_ns).is_none() {
            return;
        }
        match (process.objects()).and_then(|objects| read(&lock(objects).interpreter, object)) {
            Some(batch) => {
                let read_ns = monotonic_ns();
                self.unconfirmed.insert(
                    key,
                    Read {
                        batch,
                        time_ns,
                        read_ns,
                    },
                );
            }
            None => context.output.count(Counter::BatchesUnreadable, 1),
        }
    }

    pub fn finish(&mut self, context: &mut Context, key: ProcessKey) {
        if let Some(last) = self.unconfirmed.remove(&key) {
            Self::write(context, key, last.batch, last.time_ns);
        }
    }
}
