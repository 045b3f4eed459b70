//! The views that are tables, one in each file.

pub mod calls;
pub mod copies;
pub mod devices;
pub mod functions;
pub mod idle;
pub mod kernels;
pub mod memory;
pub mod ops;
mod perf_events;
pub mod quality;
pub mod ranks;
pub mod steps;
