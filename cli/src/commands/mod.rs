//! The subcommands: each one's options, and what it does with them.

pub mod diff;
pub mod doctor;
pub mod dump;
pub mod env;
pub mod export;
pub mod fetch;
pub mod manuals;
pub mod open;
pub mod ps;
pub mod record;
pub mod report;
pub mod run;
pub mod sessions;
pub mod top;
pub mod whatif;
