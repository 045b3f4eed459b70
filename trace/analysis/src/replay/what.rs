//! The parts of a job that can be made faster, and how they are told from a stack or a kernel's name.

use std::fmt;
use std::str::FromStr;

use profd_capture::model::{Frame, FrameKind};
use profd_frameworks::known::pytorch;
use profd_frameworks::layers::{self, Layer};
use profd_frameworks::operators;
use wildmatch::WildMatch;

#[derive(Clone, Debug)]
pub enum What {
    /// A Python function, with all that its thread does inside it.
    Python(WildMatch),
    /// An operator or a node of the backward pass, with the GPU work that it launches.
    Operator(WildMatch),
    Kernel(WildMatch),
    /// A module, forward and backward, with the GPU work that it launches.
    Layer(WildMatch),
    /// A native function, with the GPU work that it launches.
    Symbol(WildMatch),
    Rank(u32),
}

/// A part, and how many times faster it is to be. With no factor it is removed or, for a rank, made
/// as fast as the others.
#[derive(Clone, Debug)]
pub struct Faster {
    pub what: What,
    pub factor: Option<f64>,
}

impl What {
    pub(super) fn matches_stack(&self, stack: &[Frame]) -> bool {
        match self {
            Self::Python(glob) => stack.iter().any(|frame| is_function(glob, frame)),
            Self::Operator(glob) => stack.iter().any(|frame| {
                let operator =
                    operators::operator(frame).or_else(|| pytorch::implied_operator(frame));
                // An imported trace names operators of any namespace, and labels, in its frames.
                let is_named = frame.kind == FrameKind::Native && frame.module.is_empty();
                is_named && glob.matches(&frame.function)
                    || operator.is_some_and(|operator| glob.matches(&operator.name))
            }),
            Self::Layer(glob) => layers::of_stack(stack).iter().any(|layer| {
                let Layer { model, path, class } = layer;
                // A trace's name for one module, such as `Linear_0`.
                let last = path
                    .rsplit('.')
                    .next()
                    .filter(|_| !path.is_empty())
                    .unwrap_or(model);
                let call = Some(last).filter(|last| last.starts_with(&format!("{class}_")));
                let names =
                    [class, path, &format!("{model}.{path}")].map(|name| glob.matches(name));
                names.contains(&true) || call.is_some_and(|call| glob.matches(call))
            }),
            Self::Symbol(glob) => (stack.iter())
                .any(|frame| frame.kind != FrameKind::Python && glob.matches(&frame.function)),
            Self::Kernel(_) | Self::Rank(_) => false,
        }
    }

    pub(super) fn matches_kernel(&self, name: &str) -> bool {
        matches!(self, Self::Kernel(glob) if glob.matches(name))
    }

    /// Where to look up the names that there are.
    pub(super) fn hint(&self) -> &'static str {
        match self {
            Self::Python(_) => {
                "`profctl report --view functions` lists the functions, which a PyTorch trace has \
                 only if it was made with with_stack=True"
            }
            Self::Operator(_) => "`profctl report --view ops` lists the operators",
            Self::Kernel(_) => {
                "`profctl report --view kernels` lists the kernels; a pattern must match the whole \
                 name, so try a * at each end"
            }
            Self::Layer(_) => {
                "`profctl report --view layers` lists the layers, which a PyTorch trace has only if it \
                 was made with with_stack=True"
            }
            Self::Symbol(_) => "`profctl report --view functions` lists the functions",
            Self::Rank(_) => "`profctl report --view ranks` lists the ranks",
        }
    }
}

/// By its qualified name or the last part of that, either of them with `FILE:` in front or without.
fn is_function(glob: &WildMatch, frame: &Frame) -> bool {
    let short = frame.function.rsplit('.').next().unwrap_or_default();
    let in_file = |name: &str| {
        let starts = frame.file.match_indices('/').map(|(at, _)| at + 1);
        let mut endings = starts.chain([0]).map(|at| &frame.file[at..]);
        glob.pattern_chars().contains(&':')
            && endings.any(|file| glob.matches(&format!("{file}:{name}")))
    };
    frame.kind == FrameKind::Python
        && [&*frame.function, short]
            .into_iter()
            .any(|name| glob.matches(name) || in_file(name))
}

impl fmt::Display for What {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Python(glob) => write!(out, "py:{glob}"),
            Self::Operator(glob) => write!(out, "op:{glob}"),
            Self::Kernel(glob) => write!(out, "kernel:{glob}"),
            Self::Layer(glob) => write!(out, "layer:{glob}"),
            Self::Symbol(glob) => write!(out, "symbol:{glob}"),
            Self::Rank(rank) => write!(out, "rank:{rank}"),
        }
    }
}

impl fmt::Display for Faster {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "{}", self.what)?;
        self.factor
            .map_or(Ok(()), |factor| write!(out, "={factor}"))
    }
}

impl FromStr for Faster {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let (text, factor) = match text.rsplit_once('=') {
            Some((text, factor)) => {
                let factor = factor.parse().ok().filter(|&factor: &f64| factor >= 1.0);
                let wrong = "expected a factor of 1 or more after `=`, such as 2 for half the time; \
                             for a `=` in a name, write `?`";
                (text, Some(factor.ok_or(wrong)?))
            }
            None => (text, None),
        };
        let what = match text.split_once(':').filter(|(_, name)| !name.is_empty()) {
            Some(("py", name)) => What::Python(WildMatch::new(name)),
            Some(("op", name)) => What::Operator(WildMatch::new(name)),
            Some(("kernel", name)) => What::Kernel(WildMatch::new(name)),
            Some(("layer", name)) => What::Layer(WildMatch::new(name)),
            Some(("symbol", name)) => What::Symbol(WildMatch::new(name)),
            Some(("rank", rank)) => What::Rank(rank.parse().or(Err("expected a rank's number"))?),
            _ => {
                return Err(
                    "expected py:GLOB, op:GLOB, kernel:GLOB, layer:GLOB, symbol:GLOB or rank:N",
                );
            }
        };
        Ok(Self { what, factor })
    }
}
