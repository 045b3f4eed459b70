//! The kernels of NVIDIA's libraries: cuBLAS, cuDNN, CUTLASS and CUB. Other libraries borrow their
//! words, so these rules come last.

use crate::framework::{Framework, KernelKind, Precision};

#[rustfmt::skip]
pub static FRAMEWORK: Framework = Framework {
    kernels: &[
        (KernelKind::Attention, &["*_sdpa_*"]),
        (KernelKind::Layout, &["*nchwtonhwc*", "*nhwctonchw*", "*tensortransform*", "*nhwcaddpadding*"]),
        (KernelKind::Reduction, &[
            "*cudnn::bn_*", "*cudnn::batchnorm*", "*pooling_*", "*splitkreduce*", "*reducesplitk*", "*reduce_wgrad*",
            "*cub::device*", "*cub::*::device*",
        ]),
        (KernelKind::Elementwise, &["*scalepackedtensor*", "*op_generic_tensor*", "epilogue::*", "scal_kernel"]),
        // They only prepare a convolution's indices.
        (KernelKind::Other, &["*::compute*offsetskernel"]),
        (KernelKind::Convolution, &[
            "*fprop*", "*dgrad*", "*wgrad*", "*convolve*", "*convolution*", "*conv2d*", "*winograd*", "*scudnn*",
            "*hcudnn*", "*1688cudnn*", "*884cudnn*", "*816cudnn*", "fft2d_*", "*::fft2d_*",
        ]),
        (KernelKind::Matmul, &["*gemm*", "*gemv*", "nvjet_*"]),
    ],
    precisions: &[
        (Precision::Fp8, &["*e4m3*", "*e5m2*", "nvjet*_qq*", "nvjet*_qr*", "nvjet*_rq*"]),
        (Precision::Int8, &["*i8i8*", "*_i16832gemm*", "*_i8816gemm*"]),
        (Precision::Half, &[
            "*f16*", "*fp16*", "*bfloat16*", "*half*", "*_hgemm*", "*_h884*", "*_h1688*", "*_h16816*",
            "nvjet*_ts?_*", "nvjet*_hs?_*",
        ]),
        // With no smaller type in its name, a product of floats on tensor cores is TF32.
        (Precision::Tf32, &["*tf32*", "*tfloat32*", "*tensorop_s1688*", "nvjet*_sss_*"]),
        (Precision::Fp64, &["*_dgemm*", "*f64f64*", "*_d884*"]),
        (Precision::Fp32, &["*_sgemm*", "sgemm*", "*scudnn*", "*f32f32_f32f32*", "*_engine<float*"]),
    ],
    generic_kernels: &["Kernel", "Kernel2", "device_kernel"],
    ..Framework::EMPTY
};
