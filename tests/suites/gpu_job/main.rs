//! `profctl` on jobs that use the CUDA stand-in, compared with the stand-in's truth.

mod attach;
mod collectives;
mod details;
mod devices;
mod graphs;
mod hardware;
mod harmless;
mod markers;
mod nvtx;
mod origins;
mod profiler_ranges;
mod rig;
mod stacks;
mod waits;
mod without_ebpf;
