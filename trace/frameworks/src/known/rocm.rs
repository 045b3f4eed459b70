//! The kernels of AMD's libraries: rocBLAS, hipBLASLt, MIOpen and rocPRIM.

use crate::framework::{Framework, KernelKind, Precision};

#[rustfmt::skip]
pub static FRAMEWORK: Framework = Framework {
    kernels: &[
        (KernelKind::Matmul, &["cijk_*", "custom_cijk_*"]),
        (KernelKind::Convolution, &["igemm_*", "miopensp3asmconv*", "naive_conv_*", "*grouped_conv*"]),
        (KernelKind::Reduction, &["miopenbatchnorm*", "*rocprim::*"]),
        (KernelKind::Layout, &["batched_transpose_*"]),
    ],
    precisions: &[(Precision::Half, &["*cijk_*_bbs_*", "*cijk_*_hhs_*"])],
    ..Framework::EMPTY
};
