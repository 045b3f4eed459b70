//! What `--step-on` and `--request-on` mean.

use std::fmt;
use std::str::FromStr;

use profd_symbols::SymbolPattern;
use wildmatch::WildMatch;

use super::{GpuMarker, PythonPattern};

/// What separates one step from the next.
#[derive(Clone, Debug)]
pub enum Marker {
    /// Nothing: the recording has no steps, and places no probe for them.
    None,
    /// The best of what the process's frameworks show.
    Auto,
    /// The opening of a `record_function` range.
    Label(WildMatch),
    /// The call of a Python function.
    Python(PythonPattern),
    /// The entry of a native function.
    Symbol(SymbolPattern),
    /// Something that only the injection library sees.
    Gpu(GpuMarker),
}

impl Marker {
    pub fn is_auto(&self) -> bool {
        matches!(self, Self::Auto)
    }

    /// Whether the job says where each step ends, and nothing between its steps is recorded.
    pub fn is_profiler(&self) -> bool {
        matches!(self, Self::Gpu(GpuMarker::Profiler))
    }
}

impl FromStr for Marker {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        match text.split_once(':') {
            None if text == "auto" => Ok(Self::Auto),
            Some(("label", glob)) if !glob.is_empty() => Ok(Self::Label(WildMatch::new(glob))),
            Some(("py", glob)) if !glob.is_empty() && !glob.ends_with(':') => {
                Ok(Self::Python(PythonPattern::new(glob)))
            }
            Some(("symbol", glob)) if !glob.is_empty() => {
                Ok(Self::Symbol(SymbolPattern::new(glob)))
            }
            Some(("nvtx", glob)) if !glob.is_empty() => {
                Ok(Self::Gpu(GpuMarker::Range(WildMatch::new(glob))))
            }
            Some(("kernel", glob)) if !glob.is_empty() => {
                Ok(Self::Gpu(GpuMarker::Kernel(WildMatch::new(glob))))
            }
            None if text == "graph" => Ok(Self::Gpu(GpuMarker::Graph)),
            None if text == "profiler" => Ok(Self::Gpu(GpuMarker::Profiler)),
            _ => Err(format!(
                "{text:?} is not a marker that this version knows; use auto, label:GLOB, py:GLOB, symbol:GLOB, nvtx:GLOB, kernel:GLOB, graph or profiler"
            )),
        }
    }
}

impl fmt::Display for Marker {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::None => out.write_str("none"),
            Self::Auto => out.write_str("auto"),
            Self::Label(glob) => write!(out, "label:{glob}"),
            Self::Python(pattern) => write!(out, "py:{pattern}"),
            Self::Symbol(pattern) => write!(out, "symbol:{pattern}"),
            Self::Gpu(marker) => marker.fmt(out),
        }
    }
}

/// The function whose calls are requests.
#[derive(Clone, Debug)]
pub enum RequestMarker {
    Python(PythonPattern),
    Symbol(SymbolPattern),
}

impl FromStr for RequestMarker {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        match text.parse() {
            Ok(Marker::Python(pattern)) => Ok(Self::Python(pattern)),
            Ok(Marker::Symbol(pattern)) => Ok(Self::Symbol(pattern)),
            _ => Err(format!(
                "--request-on takes py:GLOB or symbol:GLOB, such as py:handle, and not {text:?}"
            )),
        }
    }
}
