//! Which frames are a framework's operators, and what the framework calls them.

use profd_capture::model::{Frame, FrameKind};

use crate::framework::Operator;
use crate::glob::Globs;
use crate::known::{FRAMEWORKS, mxnet, pytorch};
use crate::origins;

/// The operator that a frame runs.
pub fn operator(frame: &Frame) -> Option<Operator> {
    if frame.kind != FrameKind::Native {
        return None;
    }
    (FRAMEWORKS.iter()).find_map(|framework| (framework.operator)(&frame.function))
}

/// The operators of a stack, outermost first. One that calls an overload of itself counts once.
pub fn of_stack(stack: &[Frame]) -> Vec<Operator> {
    let stack = &stack[origins::work_start(stack)..];
    if let Some(name) = mxnet::operator_of_stack(stack) {
        return vec![Operator::forward(name)];
    }
    let mut operators = Vec::from_iter(pytorch::without_wrappers(stack).filter_map(operator));
    operators.dedup();
    operators
}

/// Whether it is a matrix product or its kin, in which a healthy model spends its time.
pub fn is_dense(operator: &str) -> bool {
    #[rustfmt::skip]
    static DENSE: Globs = Globs::new(&[
        "*mm", "*mm_", "*mmbackward*", "*matmul*", "*linear*", "*conv*", "*attention*", "*lstm*",
        "*gru*", "*rnn*", "*einsum*", "*transformer*", "*tensordot*",
    ]);
    // Such as `upsample_bilinear2d`.
    static LOOKALIKES: Globs = Globs::new(&["*upsample*", "*convert*"]);
    let operator = operator.to_lowercase();
    DENSE.matches(&operator) && !LOOKALIKES.matches(&operator)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn operators_get_their_frameworks_names() {
        for (function, expected) in [
            ("at::_ops::addmm::call", "aten::addmm"),
            ("at::_ops::add__Tensor::call", "aten::add_"),
            ("at::_ops::select_int::call", "aten::select"),
            ("at::_ops::sum_dim_IntList::call", "aten::sum"),
            ("at::_ops::_to_copy::call", "aten::_to_copy"),
            ("at::_ops::max_pool2d::call", "aten::max_pool2d"),
            ("at::_ops::take_along_dim_out::call", "aten::take_along_dim"),
            ("at::_ops::random__from::call", "aten::random_"),
            ("at::_ops::__and___Tensor::call", "aten::__and__"),
            ("at::_ops::addmm::redispatch", ""),
            ("at::native::addmm", ""),
            ("at::addmm", "aten::addmm"),
            ("at::getStepCallbacksUnlessEmpty", ""),
            ("aten::mm", "aten::mm"),
            (
                "torch::autograd::generated::SelectBackward0::apply",
                "SelectBackward0",
            ),
            ("SelectBackward0", "SelectBackward0"),
            ("torch::autograd::Engine::execute", ""),
            ("__tvm_ffi_matmul", "matmul"),
            ("tvmgen_default_fused_add", "tvmgen_default_fused_add"),
            ("tvmgen_default_fused_add_compute_", ""),
            ("tensorflow::ReluOp<a::B, float>::Compute", "ReluOp"),
            ("tensorflow::ThreadPoolDevice::Compute", ""),
            ("xla::cpu::DotThunk::Execute", "DotThunk"),
            (
                "xla::cpu::SmallKernelThunk<(long)2, (long)1>::Execute",
                "KernelThunk",
            ),
            ("xla::cpu::ThunkExecutor::Execute", ""),
            ("at::Tensor::is_leaf", ""),
        ] {
            let found = operator(&Frame::named(FrameKind::Native, function.into()));
            assert_eq!(found.as_ref().map_or("", |one| &one.name), expected);
            let is_backward = found.is_some_and(|one| one.is_backward);
            assert_eq!(is_backward, expected == "SelectBackward0");
        }
    }
}
