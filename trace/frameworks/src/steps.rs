//! How a framework says where its steps show, for `--step-on auto`.

/// What kind of thing fired. A later kind makes a better marker.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum MarkerKind {
    /// One of the operators of a compiled model.
    Operator,
    Batch,
    ModelCall,
    Backward,
    Update,
}

impl MarkerKind {
    pub fn closes_step(self) -> bool {
        self >= Self::Backward
    }
}

/// A native function that runs once in a step, or in a part of one.
pub struct StepFunction {
    pub lookup: Lookup,
    pub kind: MarkerKind,
    pub identity: Identity,
    /// What the capture calls the marker. If it is empty, the function's name is used.
    pub title: &'static str,
    /// Its second argument is a `llama_batch`.
    pub takes_batch: bool,
}

impl StepFunction {
    pub const fn new(lookup: Lookup, kind: MarkerKind, identity: Identity) -> Self {
        Self {
            lookup,
            kind,
            identity,
            title: "",
            takes_batch: false,
        }
    }

    pub const fn with_batch(self) -> Self {
        Self {
            takes_batch: true,
            ..self
        }
    }

    pub const fn titled(self, title: &'static str) -> Self {
        Self { title, ..self }
    }
}

pub enum Lookup {
    /// The name of a function that one of the framework's `step_libraries` exports.
    Exported(&'static str),
    /// The name of a function there that may be only in the full symbol table.
    Named(&'static str),
    /// Gives the addresses of the functions in one of the `step_libraries`.
    Found(fn(&dyn Binary) -> Vec<u64>),
    /// Gives them in any file, as a compiled model may have any name.
    InAnyFile(fn(&dyn Binary) -> Vec<u64>),
}

/// What tells apart the models, or loops, that call one [`StepFunction`].
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Identity {
    /// Nothing: all calls count as the same one.
    None,
    /// The chain of Python lines that made the call.
    Site,
    FirstArgument,
    /// The first argument, which is a function that JAX has compiled.
    Jitted,
    /// Which of the addresses that the lookup found was called.
    Function,
}

/// A program or library, as the engine shows it to a [`Lookup`].
pub trait Binary {
    fn path(&self) -> &str;
    /// The symbols whose names hold `text`: the exported ones, or else those of the full table.
    fn symbols(&self, text: &str, exported: bool) -> Vec<Symbol>;
    /// The addresses of the functions that call an exported one whose name matches `glob`.
    fn callers_of(&self, glob: &str) -> Vec<u64>;
}

pub struct Symbol {
    pub name: String,
    pub address: u64,
    pub is_code: bool,
}

/// A name that the kernel programs look for when a marker fires. They compare only its first eight
/// bytes.
pub enum Clue {
    /// How a label starts whose Python callers tell one loop from another.
    Label(&'static str),
    /// A Python function near such a label, whose first argument is the object that opens it.
    Wrapper(&'static str),
    /// A Python function under which a marker is only a part of something larger. If a second is
    /// named, that holds only while the first calls it.
    Nests(&'static str, Option<&'static str>),
}
