//! The crate's tests, as one program so that they share their fixtures.

mod capture;
mod fixtures;
mod folded;
mod gpu;
mod reports;
mod timelines;
mod training_job;
