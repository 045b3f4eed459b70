//! The events that profd records, and the capture file that holds them.
//!
//! An [`Encoder`] turns [events](model::Event) into bytes, and a [`Reader`] turns them back. A file
//! is a row of checksummed chunks, so any prefix of it is a capture too, and a damaged chunk loses
//! only its own events. `docs/capture-format.md` describes the bytes.
//!
//! ```
//! use profd_capture::model::Event;
//! use profd_capture::proto::{Step, record::Kind};
//! use profd_capture::{Encoder, Reader};
//!
//! let step = Event::Record(Kind::Step(Step { number: 7, ..Step::default() }));
//! let mut encoder = Encoder::new();
//! encoder.push(&step);
//! let file = encoder.flush();
//!
//! let events: Vec<Event> = Reader::new(&file[..])?.collect::<Result<_, _>>()?;
//! assert_eq!(events, [step]);
//! # Ok::<(), profd_capture::Error>(())
//! ```

mod borrowed;
mod codes;
mod column;
mod counter;
mod dictionary;
mod encoder;
mod event;
mod framing;
mod interner;
pub mod model;
pub mod names;
mod reader;
mod rows;
pub mod stack_cache;
mod stack_frame;
mod table;
pub mod trend;
pub mod zigzag;

pub use borrowed::{ApiCallRef, GpuOpRef};
pub use counter::{Counter, CounterTotals};
pub use encoder::Encoder;
pub use framing::Error;
pub use interner::{FrameId, StackId};
pub use reader::{Decoder, Reader};

/// The records of `proto/capture.proto`: processes, threads, steps, notes and the like.
pub mod proto {
    include!(concat!(env!("OUT_DIR"), "/profd.capture.v1.rs"));
}

/// The messages of `proto/chunk.proto`, for a test that makes chunks of its own.
pub mod wire {
    pub use crate::column::Column;
    include!(concat!(env!("OUT_DIR"), "/profd.chunk.v1.rs"));
}

/// The name of the capture in a directory of results.
pub const FILE_NAME: &str = "capture.profd";

/// A chunk whose checksum holds but whose contents contradict the format.
#[derive(Debug)]
struct Malformed;
