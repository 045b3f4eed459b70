//! The kernels of NVIDIA's libraries: cuBLAS, cuDNN, CUTLASS and CUB. Other libraries borrow their
//! words, so these rules come last.

use crate::cause::Phase;
use crate::framework::{Framework, KernelKind, Precision};
use crate::waste::{Left, Sign::*, Waste};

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
    wastes: &[
        // cuDNN uses TF32 by default wherever it can, so only matrix products are left to gain.
        Waste {
            name: "tf32",
            cause: "float32",
            time: &[(&[Kind(&[KernelKind::Matmul]), ComputesIn(Precision::Fp32)], Left::AtPeakOf(Precision::Tf32))],
            needs: &[&[HasTensorCores(Precision::Tf32)]],
            headline: "Matrix products run in float32, so the GPU's tensor cores are idle.",
            advice: "allow TF32",
            price: "precision: the factors keep 10 bits of their 23",
            ..Waste::EMPTY
        },
        Waste {
            name: "float16",
            cause: "float32",
            time: &[(
                &[Kind(&[KernelKind::Matmul, KernelKind::Convolution]), ComputesIn(Precision::Fp32)],
                Left::AtPeakOf(Precision::Half),
            )],
            also: &[(&[In(&[Phase::Forward, Phase::Backward]), Kind(COMPUTE)], Left::Share(0.5))],
            needs: &[&[HasTensorCores(Precision::Half), Not(&HasTensorCores(Precision::Tf32))]],
            cured_by: &[&[Kind(&[KernelKind::Matmul, KernelKind::Convolution]), ComputesIn(Precision::Half)]],
            ordinary_share: 0.1,
            headline: "Products and convolutions run in float32, so the GPU's tensor cores are idle.",
            advice: "use mixed precision",
            price: "precision and range, so the loss must be scaled",
            ..Waste::EMPTY
        },
        // `channels_last` does nothing for one dimension, and is an error for three.
        Waste {
            name: "layout on a GPU",
            cured_by: &[&[Operator(&["aten::conv*1d", "aten::conv*3d"])]],
            ..LAYOUT
        },
        Waste {
            name: "layout in 3-D",
            needs: &[&[Operator(&["aten::conv*3d"])]],
            cured_by: &[&[Operator(&["aten::conv*2d"])]],
            ..LAYOUT
        },
        Waste {
            name: "small grids",
            cause: "small_grids",
            // Batch normalisation has a block for each channel, whatever the batch.
            time: &[(
                &[SmallGrid, Kind(COMPUTE), Not(&In(&[Phase::Optimizer])), Not(&Kernel(&["*bn_*", "*batch_norm*"]))],
                Left::UsedMultiprocessors,
            )],
            ordinary_share: 0.1,
            headline: "Kernels have too few blocks, so over half of the GPU's multiprocessors get none.",
            advice: "use larger batches; the gain is for as many samples as a step has now",
            price: "memory and, in training, a learning rate to tune again",
            ..Waste::EMPTY
        },
    ],
    ..Framework::EMPTY
};

#[rustfmt::skip]
const COMPUTE: &[KernelKind] = &[
    KernelKind::Matmul, KernelKind::Attention, KernelKind::Convolution, KernelKind::Elementwise, KernelKind::Reduction,
    KernelKind::Layout, KernelKind::Copy, KernelKind::Other,
];

const LAYOUT: Waste = Waste {
    cause: "layout_conversions",
    time: &[(&[Kernel(&["*nchwToNhwc*", "*nhwcToNchw*"])], Left::Nothing)],
    also: &[(&[Kernel(&["*cudnn::bn_*"])], Left::Share(0.5))],
    ordinary_share: 0.02,
    headline: "cuDNN converts tensors from NCHW to NHWC and back around its convolutions.",
    advice: "keep the model and its inputs in NHWC (channels_last)",
    price: "code that takes the layout for granted, as view() does, must change",
    ..Waste::EMPTY
};
