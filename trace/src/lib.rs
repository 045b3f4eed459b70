//! profd's capture format, exports and reports.

pub mod capture;
mod error;
pub mod export;
pub mod model;
mod names;
mod recording;
pub mod report;
mod stack_cache;
mod timeline;

pub use error::Error;
pub use recording::Recording;

/// The messages of `proto/capture.proto`.
pub mod proto {
    include!(concat!(env!("OUT_DIR"), "/profd.capture.v1.rs"));
}
