//! Turns what a probe read of a call's tensors into their shapes. One that fails a check has none.

use profd_ebpf::{Call, MOST_ARGUMENTS, Reads, Tensor};
use profd_unwind::Memory;

use super::Function;
use super::arguments::Argument;
use crate::processes::tensors::{self, ELEMENTS, FIRST_STRIDE, INLINE_SIZES, STORAGE_OFFSET};

/// TVM's codes for a bare `DLTensor`, for its older arrays, and for its tensor objects.
const TVM_DL_TENSOR: u32 = 7;
const TVM_ARRAY: u32 = 13;
const TVM_TENSOR: u32 = 70;

/// Where one process's PyTorch keeps a tensor's sizes.
#[derive(Clone, Copy)]
pub(crate) struct TensorLayout {
    /// The address of the `TensorImpl` that stands for no tensor.
    undefined: u64,
    /// The index of the count of dimensions in [`Tensor::words`].
    dimensions: usize,
}

impl TensorLayout {
    /// Finds the layout from the undefined tensor, which has one dimension, of size 0 and stride 1, in
    /// every version.
    pub fn read(memory: &impl Memory, undefined: u64) -> Option<Self> {
        let (dimensions, _) = tensors::find(memory, undefined, |words| {
            (
                words[0],
                words[1],
                words[FIRST_STRIDE],
                words[STORAGE_OFFSET],
            ) == (1, 0, 1, 0)
        })?;
        Some(Self {
            undefined,
            dimensions,
        })
    }

    fn sizes<'a>(&self, tensor: &'a Tensor) -> Option<&'a [u64]> {
        if tensor.address == self.undefined {
            return Some(&[]);
        }
        let words = &tensor.words[self.dimensions..];
        let count = words[0] as usize;
        let sizes = match count {
            ..=INLINE_SIZES => &words[1..=count],
            _ => &tensor.sizes,
        };
        (tensor.address != 0 && sizes.len() == count && product(sizes)? == words[ELEMENTS])
            .then_some(sizes)
    }
}

fn product(sizes: &[u64]) -> Option<u64> {
    let mut sizes = sizes.iter().map(|&size| i64::try_from(size).ok());
    let product = sizes.try_fold(1i64, |product, size| product.checked_mul(size?))?;
    Some(product as u64)
}

/// The shapes of a call's arguments as the capture holds them, and how many could not be read.
pub(crate) fn shapes(
    function: &Function,
    call: &Call,
    layout: Option<TensorLayout>,
) -> (String, u64) {
    let at = |slot: u32| call.tensors.iter().find(|tensor| tensor.slot == slot);
    let sizes = |tensor| layout?.sizes(tensor);
    // One past the limit stands for all the rest.
    let elements = (0..call.value.min(MOST_ARGUMENTS as u64 + 1) as u32).map(at);
    match function.reads {
        Reads::Tensors(_) => as_json(function.arguments.iter().map(|argument| match *argument {
            Argument::Tensor { slot, is_optional } => match at(slot)? {
                tensor if is_optional && tensor.tag == 0 => Some(&[][..]),
                tensor => sizes(tensor),
            },
            Argument::Hidden => None,
            Argument::Other => Some(&[][..]),
        })),
        Reads::Gradients => as_json(elements.map(|tensor| sizes(tensor?))),
        Reads::TvmAnys => as_tvm(elements, TVM_TENSOR),
        Reads::TvmValues => as_tvm(elements, TVM_ARRAY),
        Reads::Nothing | Reads::JumpBuffer => (String::new(), 0),
    }
}

/// Such as `[[8,3],[],null]`.
fn as_json<'a>(arguments: impl Iterator<Item = Option<&'a [u64]>>) -> (String, u64) {
    let (mut text, mut unknown) = (String::with_capacity(128) + "[", 0);
    for (index, sizes) in arguments.enumerate() {
        text += if index == 0 { "" } else { "," };
        let Some(sizes) = sizes else {
            unknown += 1;
            text += "null";
            continue;
        };
        text += "[";
        for (index, &size) in sizes.iter().enumerate() {
            text += if index == 0 { "" } else { "," };
            text += itoa::Buffer::new().format(size);
        }
        text += "]";
    }
    (text + "]", unknown)
}

/// Such as `float32[100, 768], scalar, ?`.
fn as_tvm<'a>(arguments: impl Iterator<Item = Option<&'a Tensor>>, object: u32) -> (String, u64) {
    let shapes = arguments.map(|tensor| match tensor? {
        tensor if [TVM_DL_TENSOR, object].contains(&tensor.tag) => dl_tensor(tensor),
        _ => Some("scalar".into()),
    });
    let shapes = Vec::from_iter(shapes);
    let unknown = shapes.iter().filter(|shape| shape.is_none()).count();
    let shapes = shapes.iter().map(|shape| shape.as_deref().unwrap_or("?"));
    (Vec::from_iter(shapes).join(", "), unknown as u64)
}

/// DLPack's layout: data, device, dimensions and type, sizes, strides, offset.
fn dl_tensor(tensor: &Tensor) -> Option<String> {
    const DEVICE_TYPES: std::ops::Range<u32> = 1..64;
    let (device, described) = (tensor.words[1] as u32, tensor.words[2]);
    let [.., code, bits, lanes_low, lanes_high] = described.to_le_bytes();
    let lanes = u16::from_le_bytes([lanes_low, lanes_high]);
    let is_sound = tensor.address != 0
        && DEVICE_TYPES.contains(&device)
        && tensor.sizes.len() == described as u32 as usize
        && product(&tensor.sizes).is_some()
        && bits > 0
        && lanes > 0;
    if !is_sound {
        return None;
    }
    let mut name = match (code, bits) {
        (1, 1) | (6, _) => "bool".into(),
        (0, _) => format!("int{bits}"),
        (1, _) => format!("uint{bits}"),
        (2 | 7..=17, _) => format!("float{bits}"),
        (4, _) => format!("bfloat{bits}"),
        (5, _) => format!("complex{bits}"),
        _ => return None,
    };
    if lanes > 1 {
        name += &format!("x{lanes}");
    }
    Some(format!("{name}{:?}", tensor.sizes))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn tensor(words: &[(usize, u64)], sizes: &[u64]) -> Tensor {
        let mut tensor = Tensor {
            slot: 0,
            tag: 0,
            address: 64,
            words: [0; 17],
            sizes: sizes.into(),
        };
        words.iter().for_each(|&(at, word)| tensor.words[at] = word);
        tensor
    }

    #[test]
    fn a_tensor_whose_sizes_do_not_give_its_elements_has_no_shape() {
        let layout = TensorLayout {
            undefined: 8,
            dimensions: 2,
        };
        let matrix = |elements| tensor(&[(2, 2), (3, 8), (4, 3), (14, elements)], &[]);
        assert_eq!(layout.sizes(&matrix(24)), Some(&[8, 3][..]));
        assert_eq!(layout.sizes(&matrix(25)), None);
        assert_eq!(
            layout.sizes(&tensor(&[(2, 1), (3, !0), (14, !0)], &[])),
            None
        );
        assert_eq!(layout.sizes(&tensor(&[(2, 6), (14, 1)], &[])), None);
        assert_eq!(
            layout.sizes(&tensor(&[(2, 6), (14, 64)], &[2; 6])),
            Some(&[2; 6][..])
        );
    }

    #[test]
    fn a_dl_tensor_is_checked_too() {
        const FLOAT32_MATRIX: u64 = 0x0001_2002_0000_0002;
        let read =
            |device, sizes: &[u64]| dl_tensor(&tensor(&[(1, device), (2, FLOAT32_MATRIX)], sizes));
        assert_eq!(read(1, &[100, 768]).as_deref(), Some("float32[100, 768]"));
        assert_eq!(read(0, &[100, 768]), None);
        assert_eq!(read(1, &[]), None);
        assert_eq!(read(1, &[100, !0]), None);
    }
}
