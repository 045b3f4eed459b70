//! The profd engine, its gRPC API and the daemon.

pub mod gpu;
