//! profd's capture format, exports and reports.

pub mod capture;
pub mod model;

/// The messages of `proto/capture.proto`.
pub mod proto {
    include!(concat!(env!("OUT_DIR"), "/profd.capture.v1.rs"));
}
