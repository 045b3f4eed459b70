//! What a GPU kernel does, and the type that it computes in.

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum KernelKind {
    Matmul,
    Attention,
    Convolution,
    Elementwise,
    /// Also normalisation, softmax, pooling, scans and sorts.
    Reduction,
    /// A change of layout, such as from NCHW to NHWC.
    Layout,
    /// Also concatenation, gathers and scatters.
    Copy,
    Communication,
    Other,
}

impl KernelKind {
    pub fn name(self) -> &'static str {
        match self {
            Self::Matmul => "matmul",
            Self::Attention => "attention",
            Self::Convolution => "convolution",
            Self::Elementwise => "elementwise",
            Self::Reduction => "reduction",
            Self::Layout => "layout",
            Self::Copy => "copy",
            Self::Communication => "communication",
            Self::Other => "other",
        }
    }
}

/// The types for which a GPU has different peaks.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Precision {
    Fp64,
    Fp32,
    Tf32,
    /// FP16 or BF16.
    Half,
    Fp8,
    Int8,
}
