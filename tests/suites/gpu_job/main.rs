//! `profctl` on jobs that use the CUDA stand-in, compared with the stand-in's truth.

mod attach;
mod details;
mod devices;
mod graphs;
mod hardware;
mod harmless;
mod markers;
mod rig;
mod stacks;
mod without_ebpf;
