//! What each stream of a GPU runs, and which other streams it waits for.

use profd_capture::model::GpuOp;
use rustc_hash::FxHashMap;

use super::spans::IDLE;

/// Before one operation, a stream rarely waits for more events than this.
const MOST_WAITS: usize = 16;

/// A stream that another has waited for.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct AwaitedStream {
    pub stream: u32,
    /// Its GPU, and the class of most of its work. None if it has no work on record.
    pub work: Option<(u32, usize)>,
}

/// By process and stream.
#[derive(Default)]
pub struct Streams(FxHashMap<(u32, u32), Stream>);

#[derive(Default)]
struct Stream {
    device: Option<u32>,
    ns_by_class: [u64; IDLE],
    /// The correlation of each wait for an event, and the stream on which that was recorded.
    waits: Vec<(u64, u32)>,
}

impl Streams {
    pub fn add_work(&mut self, op: &GpuOp, class: usize) {
        let stream = self.0.entry((op.process, op.stream)).or_default();
        stream.device = Some(op.device);
        stream.ns_by_class[class] =
            stream.ns_by_class[class].saturating_add(op.end_ns - op.start_ns);
    }

    pub fn add_wait(&mut self, process: u32, stream: u32, correlation: u64, awaited: u32) {
        self.0
            .entry((process, stream))
            .or_default()
            .waits
            .push((correlation, awaited));
    }

    pub fn sort(&mut self) {
        self.0
            .values_mut()
            .for_each(|stream| stream.waits.sort_unstable());
    }

    /// What a stream was told to wait for between two launches. Streams of its own GPU are left
    /// out: while that GPU is idle, they hold nothing up.
    pub fn awaited(
        &self,
        process: u32,
        stream: u32,
        after: u64,
        before: u64,
    ) -> Option<AwaitedStream> {
        let own = self.0.get(&(process, stream))?;
        let earlier = &own.waits[..own.waits.partition_point(|wait| wait.0 < before)];
        let between = earlier
            .iter()
            .rev()
            .take(MOST_WAITS)
            .take_while(|wait| wait.0 > after);
        let awaited = between.map(|&(_, stream)| {
            let work = self.0.get(&(process, stream)).and_then(|other| {
                Some((
                    other.device?,
                    (0..IDLE).max_by_key(|&class| other.ns_by_class[class])?,
                ))
            });
            AwaitedStream { stream, work }
        });
        let elsewhere = awaited.filter(|one| one.work.map(|work| work.0) != own.device);
        elsewhere.max_by_key(|one| one.work.is_some())
    }
}
