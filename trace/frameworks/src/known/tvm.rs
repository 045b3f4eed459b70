//! Apache TVM, and the models that it compiles.

use crate::framework::Meaning::*;
use crate::framework::{Framework, Operator};
use crate::steps::Lookup::*;
use crate::steps::{Binary, Identity, MarkerKind, StepFunction, Symbol};

#[rustfmt::skip]
pub static FRAMEWORK: Framework = Framework {
    name: "TVM",
    libraries: &["libtvm"],
    packages: "tvm tvm_ffi",
    files: &[(Computes, &["*libtvm*"])],
    operator: |function| operator(function).map(Operator::forward),
    step_functions: &[
        StepFunction::new(Found(virtual_machine), MarkerKind::ModelCall, Identity::Function)
            .titled("a call of TVM's virtual machine"),
        StepFunction::new(Named("tvm::runtime::GraphExecutor::Run"), MarkerKind::ModelCall, Identity::None),
        StepFunction::new(Named("tvm::runtime::vm::VirtualMachine::RunLoop"), MarkerKind::ModelCall, Identity::None),
        StepFunction::new(InAnyFile(whole_models), MarkerKind::ModelCall, Identity::Function)
            .titled("a call of a TVM model"),
        StepFunction::new(InAnyFile(bare_operators), MarkerKind::Operator, Identity::Function)
            .titled("a call of a TVM operator"),
    ],
    step_libraries: &["libtvm_runtime.so", "libtvm.so"],
    is_always_traced: true,
    releases: "0.27",
    ..Framework::EMPTY
};

/// How generated functions start: in current releases, and from 0.8 on.
pub const FFI_PREFIX: &str = "__tvm_ffi_";
pub const OLD_PREFIX: &str = "tvmgen_";
/// Bytecode for a virtual machine is in the first symbol, and a graph for an executor in the second.
const EXECUTABLES: [&str; 2] = ["__tvm_ffi__library_bin", "__tvm_dev_mblob"];

/// The name of an operator that TVM has generated, in either of its calling conventions.
pub fn operator(function: &str) -> Option<&str> {
    let name = match function.strip_prefix(FFI_PREFIX) {
        Some(name) => name,
        None => function.starts_with(OLD_PREFIX).then_some(function)?,
    };
    // A leading `_` marks TVM's own plumbing, and `_compute_` the loops inside an operator.
    (!name.is_empty() && !name.starts_with('_') && !name.contains("_compute_")).then_some(name)
}

/// Official builds do not name the function that runs a model, but it is one of the few that
/// fetch its instructions. Each of those is entered at most once a call.
fn virtual_machine(binary: &dyn Binary) -> Vec<u64> {
    binary.callers_of("tvm::runtime::*vm::*Executable::GetInstruction")
}

fn generated(binary: &dyn Binary) -> Vec<Symbol> {
    let mut found = binary.symbols("tvm", true);
    // A model that is linked into a program is not exported.
    if !binary.path().contains(".so") {
        found.extend(binary.symbols("tvm", false));
    }
    found.retain(|Symbol { name, is_code, .. }| {
        let is_body = name.ends_with("_compute_") || name.contains('.');
        *is_code && !is_body && (name.starts_with(FFI_PREFIX) || name.starts_with(OLD_PREFIX))
    });
    found.sort_unstable_by(|a, b| (a.address, &a.name).cmp(&(b.address, &b.name)));
    found.dedup_by_key(|symbol| symbol.address);
    found
}

fn is_whole_model(Symbol { name, .. }: &Symbol) -> bool {
    name.contains("__vmtir__") || name.ends_with("___tvm_main__") || name.ends_with("_run_model")
}

/// A model that was compiled ahead of time is one function, which calls the operators.
fn whole_models(binary: &dyn Binary) -> Vec<u64> {
    let models = generated(binary).into_iter().filter(is_whole_model);
    models.map(|symbol| symbol.address).collect()
}

/// The operators of a library that has nothing to run them, so that its user must.
fn bare_operators(binary: &dyn Binary) -> Vec<u64> {
    let functions = generated(binary);
    let has = |name: &str, exported| !binary.symbols(name, exported).is_empty();
    // Libraries of kernels that are written by hand use the current convention too.
    let is_compiled = |symbol: &Symbol| {
        let operator = symbol.name.strip_prefix(FFI_PREFIX);
        operator.is_none_or(|operator| has(&format!("{operator}_compute_"), false))
    };
    if !functions.iter().take(4).any(is_compiled)
        || functions.iter().any(is_whole_model)
        || EXECUTABLES.iter().any(|name| has(name, true))
        || binary.path().contains("libtvm")
    {
        return Vec::new();
    }
    functions.iter().map(|symbol| symbol.address).collect()
}
