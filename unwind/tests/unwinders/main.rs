//! The unwinders as pure functions, on memory recorded from programs that others wrote.
//! Nothing here needs privilege or eBPF.

mod containers;
mod fuzz;
mod native;
mod pieces;
mod python;
