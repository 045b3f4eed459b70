//! The crate's tests, as one program so that they share their fixtures.

mod capture;
mod diffs;
mod findings;
mod fixtures;
mod folded;
mod fuzz;
mod generated;
mod golden;
mod gpu;
mod gpu_anatomy;
mod gpu_facts;
mod groups;
mod hostile;
mod import;
mod imported_jobs;
mod kineto;
mod parts;
mod phases;
mod processes;
mod readers;
mod reports;
mod sums;
mod timelines;
mod traces;
mod training_job;
mod viewers;
