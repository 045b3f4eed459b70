//! One file for each framework.

use profd_capture::names::base_name;

use crate::framework::Framework;
use crate::serving::Server;
use crate::waste::{Signs, Waste};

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
    mod pytorch_waste;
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
    mod asgi;
    mod llama_cpp;
    mod onnx_runtime;
    mod vllm;
    mod sglang;
    mod triton_server;
    mod others;
    mod rocm;
    mod nvidia;
}

/// The frameworks that cannot run without the library at this path.
pub fn owners_of(path: &str) -> impl Iterator<Item = &'static Framework> {
    let owns = move |start: &&str| base_name(path).starts_with(start);
    (FRAMEWORKS.iter().copied()).filter(move |framework| framework.libraries.iter().any(owns))
}

/// In the order in which they are tried.
pub fn servers() -> impl Iterator<Item = &'static Server> {
    let all = || FRAMEWORKS.iter().flat_map(|framework| framework.servers);
    (all().filter(|one| !one.is_library())).chain(all().filter(|one| one.is_library()))
}

pub fn wastes() -> impl Iterator<Item = &'static Waste> {
    FRAMEWORKS.iter().flat_map(|framework| framework.wastes)
}

/// The lines of code that end a waste, each with the signs of a job to which it applies. A library's
/// come before those of the framework that it builds on.
pub fn changes(waste: &Waste) -> impl Iterator<Item = (Signs, &'static str)> {
    let remedies = FRAMEWORKS.iter().flat_map(|framework| framework.remedies);
    remedies.rev().filter_map(|remedy| {
        let &(_, code) = remedy.changes.iter().find(|one| one.0 == waste.name)?;
        Some((remedy.when, code))
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Meaning;
    use crate::waste::Sign;

    #[test]
    fn remedies_name_wastes_and_signs_name_tags() {
        let remedies = || FRAMEWORKS.iter().flat_map(|one| one.remedies);
        for (name, _) in remedies().flat_map(|remedy| remedy.changes) {
            assert_eq!(wastes().filter(|one| one.name == *name).count(), 1);
        }
        let meanings = Vec::from_iter(FRAMEWORKS.iter().flat_map(|one| {
            let named = one.files.iter().chain(one.native).map(|rule| rule.0);
            named.chain(one.python.iter().map(|rule| rule.0))
        }));
        for waste in wastes() {
            assert!(changes(waste).next().is_some(), "{}", waste.name);
            let rules = waste.time.iter().chain(waste.also).map(|rule| &rule.0);
            let signs = (rules.chain(waste.needs).chain(waste.cured_by))
                .chain(waste.beside.iter().map(|one| &one.1))
                .chain(remedies().map(|remedy| &remedy.when));
            for sign in signs.copied().flatten() {
                if let Sign::Under(tag) | Sign::Not(Sign::Under(tag)) = sign {
                    assert!(meanings.contains(&Meaning::Tags(tag)), "{tag}");
                }
            }
        }
    }
}
