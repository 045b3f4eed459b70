//! The profd engine, its gRPC API and the daemon.
//!
//! Only the programs, the gRPC messages and the capture are stable. These Rust items exist for
//! `profctl` and the tests.

pub mod api;
mod binary;
mod calls;
mod engine;
pub mod gpu;
mod process;
mod schedule;
mod session;
mod stack;
mod steps;
mod survey;

use std::sync::{Mutex, MutexGuard, PoisonError};

pub use survey::survey;

/// Every mutex here guards a cache, which is as good after a panic as before.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

const MILLISECOND: u64 = 1_000_000;
const SECOND: u64 = 1000 * MILLISECOND;
