//! Plain sums of events, which the summary and the views share.

pub mod arithmetic;
pub mod call_times;
pub mod collectives;
pub mod compiles;
pub mod functions;
pub mod gpu_time;
pub mod gpu_work;
pub mod layers;
mod models;
pub mod quality;
pub mod timings;
pub mod user_lines;
