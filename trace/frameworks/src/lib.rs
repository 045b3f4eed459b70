//! What profd knows of machine-learning frameworks, and of the libraries around them.
//!
//! Each file of [`known`] describes one framework as a [`Framework`]: its packages, what its
//! functions mean, how its operators are named, and where its steps show. The rest of this crate
//! answers questions from those descriptions, for the engine and for the analyses alike.
//!
//! ```
//! use profd_capture::model::{Frame, FrameKind};
//! use profd_frameworks::FrameTraits;
//! use profd_frameworks::cause::Phase;
//! use profd_frameworks::code::UserCode;
//!
//! let frame = Frame {
//!     file: "/env/lib/python3.12/site-packages/torch/optim/adam.py".into(),
//!     ..Frame::named(FrameKind::Python, "Adam.step".into())
//! };
//! let traits = FrameTraits::of(&frame, &UserCode::default());
//! assert_eq!(traits.phase, Some(Phase::Optimizer));
//! assert!(!traits.is_users);
//! ```

pub mod arguments;
pub mod arithmetic;
pub mod cause;
pub mod code;
pub mod command_line;
mod communication;
mod framework;
mod glob;
mod kernel_traits;
pub mod kernels;
pub mod known;
pub mod labels;
pub mod layers;
pub mod operators;
pub mod origins;
pub mod peaks;
mod rules;
pub mod serving;
pub mod steps;
pub mod system;
mod traits;
pub mod waste;

pub use communication::{CollectiveKind, communicates, is_communication};
pub use framework::{Formula, Framework, KernelKind, Meaning, Operator, Precision};
pub use glob::Globs;
pub use traits::{FrameTraits, dispatches, may_hide_spins};
