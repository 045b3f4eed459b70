//! `profctl dump`, and the verdict that `record` shares with it, on jobs whose trouble is known.

mod command;
mod halted;
mod processes;
mod ranks;
mod rig;
