//! The form in which ordinary waste is described: work that a healthy job does, and could do
//! without at a price. The files of `known` fill it in.

use crate::cause::{Cause, Phase};
use crate::glob::Patterns;
use crate::kernel_traits::{KernelKind, Precision};

pub struct Waste {
    /// What a [`Remedy`] calls it.
    pub name: &'static str,
    /// In JSON and CSV. Of the wastes with one cause, only the one that gains most is shown.
    pub cause: &'static str,
    /// The time that is wasted.
    pub time: &'static [Rule],
    /// Other time that the same change makes shorter.
    pub also: &'static [Rule],
    /// Each of these must show somewhere in the job, and none of `cured_by`.
    pub needs: &'static [Signs],
    pub cured_by: &'static [Signs],
    /// Up to this share of a step, the change is not worth its price.
    pub ordinary_share: f64,
    /// A sentence.
    pub headline: &'static str,
    /// Related time that the change leaves as it is, each with its name.
    pub beside: &'static [(&'static str, Signs)],
    pub advice: &'static str,
    pub price: &'static str,
}

impl Waste {
    /// For the fields that a waste leaves out.
    pub const EMPTY: Self = Self {
        name: "",
        cause: "",
        time: &[],
        also: &[],
        needs: &[],
        cured_by: &[],
        ordinary_share: 0.0,
        headline: "",
        beside: &[],
        advice: "",
        price: "",
    };
}

/// How a job that shows some signs makes each change.
pub struct Remedy {
    pub when: Signs,
    /// A waste's name, and a line of code.
    pub changes: &'static [(&'static str, &'static str)],
}

/// The time that shows these signs, and what is left of it at best. The first rule that fits counts.
pub type Rule = (Signs, Left);
/// One piece of time must show all of them.
pub type Signs = &'static [Sign];

/// What a piece of a thread's time, or of a GPU's, may show. GPU work has its launch's stack.
pub enum Sign {
    /// A frame of its stack has this [tag](crate::Meaning::Tags).
    Under(&'static str),
    In(&'static [Phase]),
    Does(Cause),
    Recomputes,
    /// Its outermost operator has such a name.
    Operator(Patterns),
    /// It is in a node of the backward pass with such a name.
    Node(Patterns),
    /// The innermost function of the user's, or the one above that, has such a name.
    Function(Patterns),
    /// The job's innermost label has such a name, in an imported trace.
    Label(Patterns),
    /// It is in no layer, and in no phase but the forward pass.
    OutsideModel,
    /// The job does it beside its training: outside the model, and with no gradient.
    Aside,
    /// A line of the user's calls it.
    ByHand,
    /// The job computes on a GPU.
    HasGpu,
    /// That GPU has tensor cores for this type.
    HasTensorCores(Precision),
    /// It is a thread's time.
    OnThread,
    /// It is a kernel with such a name, of one of these kinds, or that computes in this type.
    Kernel(Patterns),
    Kind(&'static [KernelKind]),
    ComputesIn(Precision),
    /// It is a kernel with a block for at most half of the GPU's multiprocessors.
    SmallGrid,
    Not(&'static Sign),
}

#[derive(Clone, Copy)]
pub enum Left {
    Nothing,
    Share(f32),
    /// Kernels in a row become one, which takes as long as they do on average.
    OneOfEachChain,
    /// The share of the multiprocessors that it uses.
    UsedMultiprocessors,
    /// The GPU's peak for float32, over its peak for this type.
    AtPeakOf(Precision),
}
