//! Reads captures and PyTorch traces, and finds why their steps are slow.
//!
//! A [`Recording`] opens the files, and keeps only their few records in memory. From there:
//!
//! 1. [`site`] reduces each stack to a line, a phase and a cause.
//! 2. [`aggregates`] goes through the events once, and adds up what each training loop was doing,
//!    and why each GPU was idle.
//! 3. Each file of [`analyses`] reads those sums and proposes [`findings`]. [`diagnosis`] gives each
//!    piece of time to one of them, and ranks them by the gain that [`replay`] predicts.
//! 4. [`summary`] puts that together with the [`opportunities`] and the plain [`totals`]. [`diff`]
//!    compares two recordings.
//!
//! [`memory`] says what fills the job's memory, and what makes it grow.
//! [`hangs`] reads only the captures' [`dump`]s, and says whether the job is stuck.
//!
//! The results are values. Tables, timelines and file formats are the job of `profd-output`.
//!
//! ```
//! use profd_analysis::summary::Summary;
//! use profd_analysis::{Recording, Selection};
//!
//! let recording = Recording::open(&["../../tests/fixtures/captures/faults/sleep.profd"])?;
//! let summary = Summary::of(Selection::new(&recording, None)?)?;
//! assert_eq!(summary.diagnosis.findings[0].kind, "sleep");
//! # Ok::<(), profd_analysis::Error>(())
//! ```

pub mod aggregates;
pub mod analyses;
pub mod anatomy;
pub mod capture;
pub mod diagnosis;
pub mod diff;
pub mod dump;
mod error;
pub mod findings;
pub mod gpu_state;
pub mod hangs;
pub mod history;
pub mod idle_time;
mod import;
pub mod live;
pub mod long_steps;
mod makers;
pub mod memory;
pub mod nesting;
pub mod occupancy;
pub mod opportunities;
mod packing;
pub mod recent;
pub mod recording;
pub mod replay;
pub mod requests;
mod selection;
pub mod site;
pub mod sorter;
pub mod source;
pub mod spool;
mod spread;
pub mod summary;
pub mod totals;
pub mod units;

pub use error::{Error, ImportError};
pub use recording::Recording;
pub use selection::Selection;

/// Numbers distinct values from 0, in the order in which they come.
pub type IndexSet<T> = indexmap::IndexSet<T, rustc_hash::FxBuildHasher>;
