//! Counts the arithmetic of matrix products, convolutions and attention from their arguments. A
//! multiplication and its addition are two operations.

use profd_capture::model::Call;
use rustc_hash::FxHashMap;

use crate::arguments::{items, numbers};
use crate::framework::{Formula, Precision};
use crate::known::{FRAMEWORKS, pytorch};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Count {
    Flops(f64),
    /// A convolution's backward pass does `each` for the input's gradient, and again for the
    /// weight's, if they are wanted.
    Gradients {
        each: f64,
        wanted: Option<usize>,
    },
    /// Attention whose arguments do not say whether it is causal.
    Attention {
        whole: f64,
        causal: Option<f64>,
    },
}

/// What a convolution's backward pass works out.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Gradient {
    Input,
    Weight,
}

impl Gradient {
    /// By the name of a kernel or of an operator.
    pub fn named_in(name: &str) -> Option<Self> {
        let name = name.to_lowercase();
        let has = |kernel: &str, operator: &str| name.contains(kernel) || name.ends_with(operator);
        (has("dgrad", "_backward_input").then_some(Self::Input)).or(has(
            "wgrad",
            "_backward_weight",
        )
        .then_some(Self::Weight))
    }
}

pub fn formula(operator: &str) -> Option<Formula> {
    let mut all = FRAMEWORKS.iter().flat_map(|one| one.formulas);
    all.find(|(name, _)| *name == operator)
        .map(|&(_, formula)| formula)
}

/// The precision of the operator's factors.
pub fn precision(call: &Call) -> Option<Precision> {
    let at = match formula(&call.name)? {
        Formula::Product { left } => left,
        _ => 0,
    };
    pytorch::precision(items(&call.types).get(at)?)
}

type Shape = Vec<u64>;

struct Arguments<'a> {
    shapes: Vec<&'a str>,
    values: Vec<&'a str>,
}

impl<'a> Arguments<'a> {
    fn of(call: &'a Call) -> Self {
        Self {
            shapes: items(&call.shapes),
            values: items(&call.values),
        }
    }

    fn shape(&self, at: usize) -> Option<Shape> {
        numbers(self.shapes.get(at)?)
    }

    fn flag(&self, at: usize) -> Option<bool> {
        self.values.get(at)?.to_lowercase().parse().ok()
    }

    /// A convolution's setting for one dimension. A single number holds for all.
    fn setting(&self, at: usize, dimension: usize) -> Option<u64> {
        match &numbers(self.values.get(at)?)?[..] {
            [all] => Some(*all),
            each => each.get(dimension).copied(),
        }
    }
}

fn size(shape: &[u64]) -> f64 {
    shape.iter().map(|&length| length as f64).product()
}

/// Counts the operators of one recording.
pub struct Counter {
    /// By input and weight. A convolution's output depends on its stride, which a recording may
    /// lack. Its backward pass has that output's shape. None where two of those disagree.
    convolutions: FxHashMap<(Shape, Shape), Option<f64>>,
}

impl Counter {
    pub fn new<'a>(calls: impl IntoIterator<Item = &'a Call>) -> Self {
        let mut convolutions = FxHashMap::default();
        for call in calls {
            if let Some(Formula::ConvolutionBackward { input, output, .. }) = formula(&call.name)
                && let Some((key, flops)) = convolution_between(&Arguments::of(call), input, output)
            {
                convolutions
                    .entry(key)
                    .or_insert(Some(flops))
                    .take_if(|known| *known != flops);
            }
        }
        Self { convolutions }
    }

    pub fn count(&self, call: &Call) -> Option<Count> {
        let arguments = Arguments::of(call);
        match formula(&call.name)? {
            Formula::Product { left } => {
                product(&arguments.shape(left)?, &arguments.shape(left + 1)?).map(Count::Flops)
            }
            Formula::Convolution => {
                let key = (arguments.shape(0)?, arguments.shape(1)?);
                let stated = convolution(&arguments, &key.0, &key.1);
                stated
                    .or_else(|| *self.convolutions.get(&key)?)
                    .map(Count::Flops)
            }
            Formula::ConvolutionBackward {
                input,
                output,
                mask,
            } => {
                let flags = items(arguments.values.get(mask).unwrap_or(&""));
                let wanted = |flags: &[&str]| flags.iter().filter(|&&flag| flag == "True").count();
                Some(Count::Gradients {
                    each: convolution_between(&arguments, input, output)?.1,
                    wanted: flags.get(..2).map(wanted),
                })
            }
            Formula::Attention {
                query,
                causal,
                is_backward,
            } => attention(&arguments, query, causal, is_backward),
        }
    }
}

fn product(left: &[u64], right: &[u64]) -> Option<f64> {
    let (inner, columns) = match *right {
        [inner] => (inner, 1),
        [.., inner, columns] => (inner, columns),
        [] => return None,
    };
    (left.last() == Some(&inner)).then(|| 2.0 * size(left) * columns as f64)
}

fn convolution(arguments: &Arguments<'_>, input: &[u64], weight: &[u64]) -> Option<f64> {
    if input.len() != weight.len() || input.len() < 3 {
        return None;
    }
    if arguments.flag(6)? {
        return Some(2.0 * size(input) * size(&weight[1..]));
    }
    let mut positions = input[0] as f64;
    for (dimension, (&length, &window)) in input[2..].iter().zip(&weight[2..]).enumerate() {
        let [stride, padding, dilation] = [3, 4, 5].map(|at| arguments.setting(at, dimension));
        let padded = length.checked_add(padding?.checked_mul(2)?)?;
        let reach = dilation?.checked_mul(window.checked_sub(1)?)?;
        positions *= (padded
            .checked_sub(reach)?
            .checked_sub(1)?
            .checked_div(stride?)?
            + 1) as f64;
    }
    Some(2.0 * positions * size(weight))
}

/// The input and the weight of a convolution whose output is known, and its operations.
fn convolution_between(
    arguments: &Arguments<'_>,
    input: usize,
    output: usize,
) -> Option<((Shape, Shape), f64)> {
    let (input, output, weight) = (
        arguments.shape(input)?,
        arguments.shape(output)?,
        arguments.shape(2)?,
    );
    // The weight's first dimension has the output's channels or, if it is transposed, the input's.
    // Where both fit, the side that a stride has made smaller is meant.
    let sides = [&output, &input]
        .into_iter()
        .filter(|side| side.get(1) == weight.first());
    let flops = 2.0 * sides.map(|side| size(side)).reduce(f64::min)? * size(&weight[1..]);
    Some(((input, weight), flops))
}

/// As FlashAttention counts: a causal mask halves the work, and the backward pass repeats the
/// product of queries and keys.
fn attention(
    arguments: &Arguments<'_>,
    query: usize,
    causal: usize,
    is_backward: bool,
) -> Option<Count> {
    let [query, key, value] =
        [0, 1, 2].map(|at| <[u64; 4]>::try_from(arguments.shape(query + at)?).ok());
    let ([batch, heads, queries, width], [_, _, keys, _], [.., value_width]) =
        (query?, key?, value?);
    let (of_width, of_value_width) = if is_backward { (3.0, 2.0) } else { (1.0, 1.0) };
    let each = of_width * width as f64 + of_value_width * value_width as f64;
    let flops = 2.0 * size(&[batch, heads, queries, keys]) * each;
    // Backends differ in which corner of an oblong mask they keep.
    let halved = (queries == keys).then_some(flops / 2.0);
    match arguments.flag(causal) {
        Some(false) => Some(Count::Flops(flops)),
        Some(true) => halved.map(Count::Flops),
        None => Some(Count::Attention {
            whole: flops,
            causal: halved,
        }),
    }
}
