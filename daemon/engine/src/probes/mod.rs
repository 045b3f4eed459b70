//! Uprobes: finding where they go in each file, and placing them in each process.

pub(crate) mod allocators;
pub(crate) mod calls;
mod holds;
mod installer;
mod prober;
mod removal;
mod request;
mod search;

pub(crate) use holds::Holds;
pub(crate) use installer::Bystander;
pub(crate) use prober::{Placement, Prober};
pub(crate) use removal::remove;
pub(crate) use request::{Guard, MarkerFound, Need, ProbeGap, Report, Usage};
pub(crate) use search::Search;
