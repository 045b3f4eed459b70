//! Steps: what marks them, which of them a schedule keeps, and in which one an event falls.

mod assigner;
mod auto;
pub(crate) mod frameworks;
mod gpu;
mod labels;
mod marker;
mod probe_id;
mod python;
pub mod schedule;

pub(crate) use assigner::{Assignment, Lineage, Numbering, PendingPosition, StepAssigner};
pub(crate) use auto::{Firing, MarkerChooser, MarkerSource};
pub(crate) use frameworks::Jitted;
pub(crate) use gpu::GpuMarker;
pub(crate) use labels::{Labels, OpenLabel};
pub use marker::{Marker, RequestMarker};
pub(crate) use probe_id::{ProbeId, Role};
pub(crate) use python::{
    Called, Function as PythonFunction, PythonMarkerWatcher, PythonPattern, SearchResults, Task,
    WatchpointPool,
};
