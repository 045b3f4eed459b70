//! What the analyses have in common: what a finding is, the time that it can claim, and the words
//! for it.

mod analysis;
pub(crate) mod blocking_time;
pub(crate) mod claim;
mod context;
pub(crate) mod culprits;
pub(crate) mod doubts;
mod finding;
pub(crate) mod gains;
pub(crate) mod hotspot;
pub(crate) mod merge;
pub(crate) mod settle;

pub(crate) use self::finding::headline;
pub(crate) use analysis::Analysis;
pub use finding::{Cost, Finding, Precedence};
