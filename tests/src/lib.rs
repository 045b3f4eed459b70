//! End-to-end tests and benchmarks.

pub mod standin;
