//! What only a job's Python objects know: the names of its layers, cells and fused kernels, and why
//! it compiled. They are read while the job runs, and nothing is read until a stack calls for it.

mod cells;
mod compilations;
mod interpreter;
mod kernels;
mod layers;
mod tree;

pub(crate) use self::cells::Cells;
pub(crate) use self::compilations::Compilations;
pub(crate) use self::interpreter::Interpreter;
pub(crate) use self::kernels::Kernels;
pub(crate) use self::layers::{Callers, Layers};

pub(crate) struct LiveObjects {
    pub interpreter: Interpreter,
    pub layers: Layers,
    pub cells: Cells,
    pub kernels: Kernels,
    /// A stack has passed through `torch.compile`'s code.
    pub uses_dynamo: bool,
}

impl LiveObjects {
    pub fn new(interpreter: Interpreter) -> Self {
        Self {
            interpreter,
            layers: Layers::default(),
            cells: Cells::default(),
            kernels: Kernels::default(),
            uses_dynamo: false,
        }
    }
}
