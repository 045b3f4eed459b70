//! One file for each framework.

use profd_capture::names::base_name;

use crate::framework::Framework;

/// Declares the modules and lists them, so that a file cannot be compiled and yet be left out.
macro_rules! register {
    ($(mod $name:ident;)*) => {
        $(pub mod $name;)*

        pub static FRAMEWORKS: &[&Framework] = &[$(&$name::FRAMEWORK),*];
    };
}

// Where two rules say different things of one frame, the earlier framework's counts.
register! {
    mod cpython;
    mod pytorch;
    mod tensorflow;
    mod jax;
    mod mxnet;
    mod tvm;
    mod hugging_face;
    mod lightning;
    mod deepspeed;
    mod megatron;
    mod numpy;
    mod ipython;
    mod others;
    mod rocm;
    mod nvidia;
}

/// The frameworks that cannot run without the library at this path.
pub fn owners_of(path: &str) -> impl Iterator<Item = &'static Framework> {
    let owns = move |start: &&str| base_name(path).starts_with(start);
    (FRAMEWORKS.iter().copied()).filter(move |framework| framework.libraries.iter().any(owns))
}
