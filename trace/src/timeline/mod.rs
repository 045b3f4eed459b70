//! Lays captures out as tracks of properly nested slices, for any timeline format to write.

mod clock;
mod flame;
mod lanes;
mod slice;
mod tracks;
mod walk;

use std::io;

pub use clock::Clock;
pub use slice::{Argument, Flow, Slice};
pub use tracks::{Lane, Process, Thread, Track};
pub use walk::walk;

use crate::model::Sample;

/// A timeline format. Within a lane, calls come in order of time and every slice is ended.
pub trait Sink {
    /// Otherwise steps go on the main thread's track, around its ranges.
    const STEPS_HAVE_OWN_TRACK: bool;

    fn begin(&mut self, lane: &Lane, time_ns: u64, slice: Slice) -> io::Result<()>;
    /// Ends the lane's innermost open slice.
    fn end(&mut self, lane: &Lane, time_ns: u64) -> io::Result<()>;
    fn sample(&mut self, thread: &Thread, time_ns: u64, sample: &Sample) -> io::Result<()>;
}
