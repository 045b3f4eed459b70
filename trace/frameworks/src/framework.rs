//! The form in which a framework is described. Each file of `known` fills one in.

use std::sync::Arc;

use crate::cause::{Cause, Phase};
use crate::glob::Patterns;
pub use crate::kernel_traits::{KernelKind, Precision};
use crate::serving::Server;
use crate::steps::{Clue, StepFunction};
use crate::waste::{Remedy, Waste};

pub struct Framework {
    /// For `profctl ps` and for messages. Only one with native libraries needs it.
    pub name: &'static str,
    /// How the names start of the native libraries that it cannot run without.
    pub libraries: &'static [&'static str],
    /// The names under which it is imported, apart by spaces. Their code is not the user's.
    pub packages: &'static str,
    /// How the paths of its Python files start, apart by spaces, for when they are outside any
    /// folder of packages, as in a build from source.
    pub source_tree: &'static str,
    /// Its programs and modules that take their own options, and then a Python script or module.
    pub launchers: &'static str,
    /// What its files say of every frame in them. A Python file goes by its path from the package's
    /// name on, and a native library by that or by its base name.
    pub files: &'static [(Meaning, Patterns)],
    /// What some functions of some Python files say. A pattern with a dot also names the class.
    pub python: &'static [(Meaning, Patterns, Patterns)],
    /// What native functions, and labels, say.
    pub native: &'static [(Meaning, Patterns)],
    /// The operator that a native function runs, if it is one of this framework's.
    pub operator: fn(&str) -> Option<Operator>,
    /// How the names, or namespaces, of its GPU kernels that communicate start.
    pub communication_kernels: &'static [&'static str],
    /// What its other kernels do, by their names in lower case, with namespaces and without
    /// arguments. The first pattern that fits counts.
    pub kernels: &'static [(KernelKind, Patterns)],
    /// The type that its kernels compute in, by their names in lower case with template arguments.
    pub precisions: &'static [(Precision, Patterns)],
    /// Its kernels whose template arguments, and not their names, say what they do.
    pub generic_kernels: Patterns,
    /// The operators whose arithmetic can be counted from their shapes.
    pub formulas: &'static [(&'static str, Formula)],
    /// What its healthy jobs commonly waste, and how its users make the changes that end any waste.
    pub wastes: &'static [Waste],
    pub remedies: &'static [Remedy],
    pub step_functions: &'static [StepFunction],
    /// How the names start of the libraries that hold those. No others are searched, as that is slow.
    pub step_libraries: &'static [&'static str],
    pub step_clues: &'static [Clue],
    /// The Python functions in which it serves. Only the first that fits a process is watched there.
    pub servers: &'static [Server],
    /// Its clients set the pace of its native steps, which stop when they do.
    pub serves: bool,
    /// Its operators are few and long, so they are counted and timed without being asked for.
    pub is_always_traced: bool,
    /// The releases that those functions are known to fit, for when none is found.
    pub releases: &'static str,
}

impl Framework {
    /// For the fields that a framework leaves out.
    pub const EMPTY: Self = Self {
        name: "",
        libraries: &[],
        packages: "",
        source_tree: "",
        launchers: "",
        files: &[],
        python: &[],
        native: &[],
        operator: |_| None,
        communication_kernels: &[],
        kernels: &[],
        precisions: &[],
        generic_kernels: &[],
        formulas: &[],
        wastes: &[],
        remedies: &[],
        step_functions: &[],
        step_libraries: &[],
        step_clues: &[],
        servers: &[],
        serves: false,
        is_always_traced: false,
        releases: "",
    };
}

/// What a frame says of its stack. Of two causes or two phases, the one that is listed first
/// counts.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Meaning {
    /// What a thread is doing while this frame is on its stack.
    Does(Cause),
    /// What a thread that sleeps under this frame is waiting for.
    Waits(Cause),
    /// A thread that sleeps here, or in a [`Meaning::Blocks`] frame under it, waits to be given work.
    AwaitsWork,
    /// A thread that only monitors the job, and so never ends a wait of the job's own threads.
    Monitors,
    /// It only blocks for its caller, as a queue or a selector does.
    Blocks,
    /// An event loop. It awaits work, and whatever else runs under it holds all its tasks up.
    RunsEventLoop,
    /// It runs what was typed at a prompt, which is free to block the event loop above it.
    RunsCell,
    /// A native library with a thread pool of its own, which spins between its tasks.
    HasThreadPool,
    In(Phase),
    /// The code of a framework that computes with tensors.
    Computes,
    /// The code of a library that builds or trains models on top of such a framework.
    Trains,
    /// A part of such a library that prepares data, and so is no part of the model.
    Preprocesses,
    /// It runs a layer or a whole model.
    CallsModule,
    /// Activation checkpointing runs a forward pass again from here.
    Recomputes,
    /// A hook that runs before some node of the backward pass, and does work that is not that node's.
    HooksNode,
    /// It is an evaluation loop, although its name does not say so.
    Evaluates,
    /// A forked child starts on its own work here. The frames above are the parent's.
    StartsProcess,
    /// The inner loop of an operator, as opposed to the overhead of calling it.
    Arithmetic,
    /// It only passes a call on, so a flame graph may fold it away.
    Dispatches,
    /// A label that the framework puts around a part of the job by itself.
    OwnLabel,
    /// A word by which the description of a waste knows the stack.
    Tags(&'static str),
}

impl Meaning {
    pub fn phase(self) -> Option<Phase> {
        match self {
            Self::In(phase) => Some(phase),
            Self::CallsModule => Some(Phase::Forward),
            _ => None,
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Operator {
    /// Such as `aten::select` or `SelectBackward0`.
    pub name: Arc<str>,
    /// It is a node of a backward pass.
    pub is_backward: bool,
}

impl Operator {
    pub fn forward(name: &str) -> Self {
        Self {
            name: name.into(),
            is_backward: false,
        }
    }

    pub fn backward(name: &str) -> Self {
        Self {
            name: name.into(),
            is_backward: true,
        }
    }
}

/// How an operator's arithmetic follows from its arguments. The numbers are their positions.
#[derive(Clone, Copy)]
pub enum Formula {
    /// The right factor follows the left.
    Product { left: usize },
    /// Input, weight, bias, stride, padding, dilation and whether it is transposed.
    Convolution,
    /// The weight is the third argument. `mask` says which gradients are wanted.
    ConvolutionBackward {
        input: usize,
        output: usize,
        mask: usize,
    },
    /// The key and the value follow the query. Each is batch, heads, length and width.
    Attention {
        query: usize,
        causal: usize,
        is_backward: bool,
    },
}
