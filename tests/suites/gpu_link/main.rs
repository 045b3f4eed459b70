//! The real injection library, driven through `Link` and compared with the stand-in's truth.

mod bounds;
mod channel;
mod harmless;
mod job_profiler;
mod records;
mod rig;
mod unkind_cupti;
