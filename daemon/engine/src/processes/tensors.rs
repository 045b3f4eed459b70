//! Where `c10::TensorImpl` keeps a tensor's sizes. Releases differ in what comes before them.

use profd_ebpf::Tensor;
use profd_unwind::Memory;

// Words from the count of dimensions, which the sizes follow.
pub(crate) const INLINE_SIZES: usize = 5;
pub(crate) const FIRST_STRIDE: usize = 6;
pub(crate) const STORAGE_OFFSET: usize = 11;
pub(crate) const ELEMENTS: usize = 12;

/// The first place in the tensor at which the words fit, and the words from there.
pub(crate) fn find(
    memory: &impl Memory,
    tensor: u64,
    fits: impl Fn(&[u64]) -> bool,
) -> Option<(usize, Vec<u64>)> {
    let words: [u64; 17] = memory.value(tensor.wrapping_add(Tensor::WINDOW))?;
    let at = words.windows(ELEMENTS + 1).position(fits)?;
    Some((at, words[at..].to_vec()))
}

/// The rows and columns of a tensor that has two dimensions.
pub(crate) fn matrix(memory: &impl Memory, tensor: u64) -> Option<(u64, u64)> {
    let (_, words) = find(memory, tensor, |words| {
        words[0] == 2 && words[1] > 0 && words[1].checked_mul(words[2]) == Some(words[ELEMENTS])
    })?;
    Some((words[1], words[2]))
}
