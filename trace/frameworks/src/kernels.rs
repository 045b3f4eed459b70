//! What the name of a GPU kernel says: its kind, its precision, and the part that is worth reading.

use std::sync::LazyLock;

use crate::communication::is_communication;
use crate::framework::{Framework, KernelKind, Precision};
use crate::glob::{Globs, Patterns};
use crate::known::{FRAMEWORKS, pytorch};

/// The types that a short name keeps.
const TYPES: [&str; 9] = [
    "BFloat16",
    "Half",
    "__half",
    "__nv_bfloat16",
    "float",
    "double",
    "long",
    "int",
    "bool",
];
/// Words of C++ that say nothing of a kernel.
const NOISE: [&str; 11] = [
    "const", "unsigned", "signed", "char", "short", "void", "true", "false", "lambda", "operator",
    "type",
];

/// The parts of a demangled name such as `void ns::name<template>(parameters)`.
struct Name<'a> {
    /// With its namespaces.
    function: &'a str,
    /// With its brackets, or empty.
    template: &'a str,
}

impl<'a> Name<'a> {
    fn of(whole: &'a str) -> Self {
        let whole = whole.trim_end_matches(" [clone .kd]");
        let rest = &whole[..opening(whole, '(', ')').unwrap_or(whole.len())];
        let (rest, template) = rest.split_at(opening(rest, '<', '>').unwrap_or(rest.len()));
        let after_type = rest.rsplit_once("::type ").map_or(rest, |(_, name)| name);
        Self {
            function: after_type.trim_start_matches("void "),
            template,
        }
    }

    fn bare(&self) -> &'a str {
        self.function.rsplit("::").next().unwrap_or_default()
    }

    fn is_generic(&self) -> bool {
        static GENERIC: LazyLock<Vec<Globs>> = LazyLock::new(|| {
            FRAMEWORKS
                .iter()
                .map(|one| Globs::new(one.generic_kernels))
                .collect()
        });
        GENERIC.iter().any(|globs| globs.matches(self.bare()))
    }
}

/// Where the bracket opens with which the text ends.
fn opening(text: &str, open: char, close: char) -> Option<usize> {
    text.strip_suffix(close)?;
    let mut depth = 0;
    text.rfind(|c| {
        depth += i64::from(c == close) - i64::from(c == open);
        depth == 0
    })
}

struct Rules<T>(Vec<(T, Globs)>);

impl<T: Copy + 'static> Rules<T> {
    fn of(field: fn(&Framework) -> &'static [(T, Patterns)]) -> Self {
        let all = FRAMEWORKS.iter().flat_map(|framework| field(framework));
        Self(
            all.map(|&(value, patterns)| (value, Globs::new(patterns)))
                .collect(),
        )
    }

    fn find(&self, text: &str) -> Option<T> {
        let text = text.to_lowercase();
        let rule = self.0.iter().find(|(_, globs)| globs.matches(&text));
        rule.map(|&(value, _)| value)
    }
}

pub fn kind(kernel: &str) -> KernelKind {
    static KINDS: LazyLock<Rules<KernelKind>> = LazyLock::new(|| Rules::of(|one| one.kernels));
    if is_communication(kernel) {
        return KernelKind::Communication;
    }
    let name = Name::of(kernel);
    let by_template = || name.is_generic().then(|| KINDS.find(name.template))?;
    (KINDS.find(name.function).or_else(by_template)).unwrap_or(KernelKind::Other)
}

/// The type that a matrix product, a convolution or attention computes in, if its name says.
pub fn precision(kernel: &str) -> Option<Precision> {
    static PRECISIONS: LazyLock<Rules<Precision>> =
        LazyLock::new(|| Rules::of(|one| one.precisions));
    let Name { function, template } = Name::of(kernel);
    PRECISIONS.find(&[function, template].concat())
}

/// Winograd's method and FFTs convolve with fewer operations than are counted for a convolution.
pub fn saves_arithmetic(kernel: &str) -> bool {
    let function = Name::of(kernel).function.to_lowercase();
    function.contains("winograd") || function.contains("fft")
}

/// Whether a kernel of FlashAttention 2 has a causal mask. That is the second template argument
/// after its traits.
pub fn is_causal(kernel: &str) -> Option<bool> {
    let name = Name::of(kernel);
    if ![
        "flash_fwd_kernel",
        "flash_bwd_dq_dk_dv_loop_seqk_parallel_kernel",
    ]
    .contains(&name.bare())
    {
        return None;
    }
    let (_, flags) = name.template.strip_suffix('>')?.rsplit_once('>')?;
    flags.split(',').nth(2)?.trim().parse().ok()
}

/// The name without namespaces and parameters. That of a generic kernel starts with what it does,
/// as in `MulFunctor<float> in elementwise_kernel`. None for a text that is no C++ signature.
pub fn short_name(kernel: &str) -> Option<String> {
    let name = Name::of(kernel);
    let bare = name.bare();
    let is_word = |c: char| c.is_ascii_alphanumeric() || c == '_';
    if !kernel.ends_with([')', ']']) || bare.is_empty() || !bare.chars().all(is_word) {
        return None;
    }
    let template = name.template.replace("(anonymous namespace)", "");
    // The last part of each qualified name.
    let words = template.split(|c| !is_word(c) && c != ':');
    let words = words.filter_map(|word| word.rsplit(':').next().filter(|word| !word.is_empty()));
    let mut words = Vec::from_iter(words.filter(|word| !NOISE.contains(word)));
    words.dedup_by(|word, last| word == last && TYPES.contains(word));
    let is_telling = |word: &&&str| {
        !word.starts_with(|c: char| c.is_ascii_digit())
            && !TYPES.contains(word)
            && !pytorch::KERNEL_PLUMBING.matches(word)
    };
    // A kernel that only moves bytes has no type of element, and any type in its name is an index's.
    let is_typed = !words.contains(&"OpaqueType");
    let element = words.iter().find(|word| is_typed && TYPES.contains(word));
    Some(
        match words.iter().find(is_telling).filter(|_| name.is_generic()) {
            Some(what) => match element {
                Some(element) => format!("{what}<{element}> in {bare}"),
                None => format!("{what} in {bare}"),
            },
            None if words.is_empty() => bare.into(),
            None => format!("{bare}<{}>", words.join(", ")),
        },
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    const MUL: &str = "void at::native::elementwise_kernel<128, 4, at::native::gpu_kernel_impl_nocast<\
        at::native::BinaryFunctor<c10::BFloat16, c10::BFloat16, at::native::binary_internal::MulFunctor<float> > >\
        (at::TensorIteratorBase&)::{lambda(int)#1}>(int, at::native::Functor<float>)";
    const FLASH: &str = "void pytorch_flash::flash_fwd_kernel<pytorch_flash::Traits<64, false, cutlass::bfloat16_t>, \
        false, true, false>(pytorch_flash::Flash_fwd_params)";

    #[test]
    #[rustfmt::skip]
    fn kernels_have_their_kind_and_precision() {
        use {KernelKind::*, Precision::*};
        for (name, expected, computes_in) in [
            (FLASH, Attention, Some(Half)),
            ("cudnn_generated_fort_native_sdpa_sm90_flash_fprop_wgmma_f16_knob_7", Attention, Some(Half)),
            ("ampere_sgemm_128x64_nn", Matmul, Some(Fp32)),
            ("void cutlass::Kernel<cutlass_80_tensorop_s1688gemm_128x64_16x6_tn_align4>(P)", Matmul, Some(Tf32)),
            ("void cutlass::Kernel2<cutlass_75_tensorop_s1688gemm_f16_64x64_tn_align8>(P)", Matmul, Some(Half)),
            ("sm90_xmma_gemm_bf16bf16_bf16f32_f32_tn_n_tilesize128x128x64", Matmul, Some(Half)),
            ("nvjet_qqtst_128x256_128x6_2x2_h_bz_TNT", Matmul, Some(Fp8)),
            ("Cijk_Alik_Bljk_BBS_BH_MT256x256x64", Matmul, Some(Half)),
            ("std::enable_if<!(false), void>::type internal::gemvx::kernel<int, float>(P<float>)", Matmul, None),
            ("sm80_xmma_fprop_implicit_gemm_tf32f32_tf32f32_f32_nhwckrsc_nhwc", Convolution, Some(Tf32)),
            ("void implicit_convolve_sgemm<float, 1024>(int)", Convolution, Some(Fp32)),
            ("triton_poi_fused_convolution_addmm_relu_3", Elementwise, None),
            ("void at::native::reduce_kernel<512, 1, at::native::ReduceOp<float> >(R)", Reduction, None),
            ("void cudnn::ops::nchwToNhwcKernel<float>(cudnnConvolutionStruct)", Layout, None),
            ("void at::native::(anonymous namespace)::CatArrayBatchedCopy<int, 4>(int*)", Copy, None),
            ("ncclDevKernel_AllReduce_Sum_f32_RING_LL(ncclDevComm*)", Communication, None),
            ("void mine<GemmLike>(half*)", Other, None),
            ("void fbgemm_gpu::_offsets_range_cuda_kernel<long>(long)", Other, None),
            (")>", Other, None),
        ] {
            assert_eq!((kind(name), precision(name)), (expected, computes_in), "{name}");
        }
        assert_eq!(kind(MUL), Elementwise);
        assert_eq!([is_causal(FLASH), is_causal(MUL)], [Some(true), None]);
    }

    #[test]
    #[rustfmt::skip]
    fn a_short_name_starts_with_what_tells_the_kernel_apart() {
        for (name, short) in [
            (MUL, Some("MulFunctor<BFloat16> in elementwise_kernel")),
            ("void cutlass::Kernel<cutlass_80_gemm>(cutlass_80_gemm::Params)", Some("cutlass_80_gemm in Kernel")),
            ("void cudnn::detail::dgrad_engine<float, 512>(int, float const*)", Some("dgrad_engine<float, 512>")),
            ("ncclKernel_AllReduce(ncclDevComm*, ncclWork*)", Some("ncclKernel_AllReduce")),
            ("void cutlass::device_kernel<flash::enable_sm90_or_later<flash::FlashAttnBwdSm90<4> > >(P)",
             Some("FlashAttnBwdSm90 in device_kernel")),
            ("forward (model.py:3)", None),
            ("at::_ops::addmm::call", None),
        ] {
            assert_eq!(short_name(name).as_deref(), short);
        }
    }
}
