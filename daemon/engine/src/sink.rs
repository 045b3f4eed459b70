//! What a session delivers, and to whom.

use crate::steps::schedule::Phase;

/// Takes a session's capture and its news.
pub trait Sink: Send + Sync {
    /// It is called on the session's own thread, and so may block.
    fn deliver(&self, update: Update);

    /// Whether nobody wants the rest, which ends the session. It must not block.
    fn is_gone(&self) -> bool {
        false
    }

    /// Why it can take little more, which ends the session with that error. It must not block.
    fn failure(&self) -> Option<&str> {
        None
    }

    /// What it wants of the session now. The engine asks at each turn, so it must not block.
    fn take_wish(&self) -> Option<Wish> {
        None
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Wish {
    /// All that has happened so far, with the waits that are still open, and then [`Update::Flushed`].
    Flush,
    /// The same, with pending boundaries decided, and with a dump of the threads.
    Dump,
    /// It has all that it wanted.
    End,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Update {
    /// Comes first, with the session's id.
    Accepted(u64),
    /// A process that the plan names. It comes again after an exec.
    Target {
        pid: u32,
        name: String,
    },
    /// The marker's probes are in place.
    Ready,
    /// The next bytes of the capture.
    Chunk(Vec<u8>),
    Progress(Progress),
    /// For the user.
    Message(String),
    /// All that was kept before a [`Control::Flush`](crate::Control::Flush) has been delivered.
    Flushed,
    /// With [`Retention::Ring`](crate::Retention::Ring): the chunks so far are a whole capture, and
    /// the next one begins another.
    SegmentEnded,
    /// Comes last.
    Finished(Finished),
}

#[derive(Clone, Debug, PartialEq)]
pub struct Progress {
    pub phase: Phase,
    pub cycle: u32,
    /// None before the first boundary.
    pub step: Option<u64>,
    /// How many have been kept so far.
    pub samples: u64,
    pub gpu_records: u64,
    /// The phase cannot begin before a step boundary.
    pub awaits_boundary: bool,
    pub is_paused: bool,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Finished {
    pub outcome: Outcome,
    /// The capture's `end_reason`.
    pub reason: &'static str,
    /// The cause and what to do, unless the outcome is whole.
    pub message: String,
    pub samples: u64,
    pub gpu_records: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Outcome {
    Whole,
    /// Something stopped the session before its time.
    Failed,
    /// No sample or GPU record was kept.
    Empty,
    /// The schedule counts steps, and the marker never fired.
    NoBoundary,
}
