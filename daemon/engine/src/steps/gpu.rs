//! The markers that the injection library reports.

use std::fmt;

use wildmatch::WildMatch;

use crate::sources::gpu::{MarkerHit, MarkerKind, Markers};

#[derive(Clone, Debug)]
pub enum GpuMarker {
    /// The opening of an NVTX range, by its name or as `DOMAIN:NAME`.
    Range(WildMatch),
    Kernel(WildMatch),
    Graph,
    /// Each step lasts from a `cudaProfilerStart` to the next `cudaProfilerStop`.
    Profiler,
}

impl GpuMarker {
    pub fn add_to(&self, markers: &mut Markers) {
        match self {
            Self::Range(_) => markers.ranges = true,
            Self::Kernel(_) => markers.kernels = true,
            Self::Graph => markers.graphs = true,
            Self::Profiler => markers.profiler = true,
        }
    }

    /// Whether the hit is this marker. None if it is of another kind, such as a kernel for `nvtx:`.
    pub fn matches(&self, hit: &MarkerHit) -> Option<bool> {
        Some(match (self, hit.kind) {
            (Self::Range(glob), MarkerKind::Range) => {
                glob.matches(&hit.name)
                    || !hit.domain.is_empty()
                        && glob.matches(&format!("{}:{}", hit.domain, hit.name))
            }
            (Self::Kernel(glob), MarkerKind::Kernel) => {
                [&*hit.name, &*hit.symbol, plain_name(&hit.name)]
                    .into_iter()
                    .any(|name| glob.matches(name))
            }
            (Self::Graph, MarkerKind::Graph)
            | (
                Self::Profiler,
                MarkerKind::ProfilerRequest | MarkerKind::ProfilerStart | MarkerKind::ProfilerStop,
            ) => true,
            _ => return None,
        })
    }

    /// `seen` holds the names of the ranges or kernels that did come.
    pub fn why_not_seen(&self, has_library: bool, seen: Vec<String>) -> String {
        let (glob, what) = match self {
            _ if !has_library => {
                return format!(
                    "--step-on {self} needs profd's injection library, which the target has not loaded; start the job with `profctl run`, or record with --attach"
                );
            }
            Self::Graph => {
                return "the target launched no CUDA graph; name another marker with --step-on"
                    .into();
            }
            Self::Profiler => {
                return "the target did not call cudaProfilerStart while it was recorded; call torch.cuda.profiler.start() in it, or name another marker with --step-on".into();
            }
            Self::Range(glob) => (glob, "NVTX range that the target opened"),
            Self::Kernel(glob) => (glob, "kernel that the target launched outside a graph"),
        };
        let names = seen.iter().map(|name| plain_name(name).to_owned());
        match profd_symbols::most_alike(&glob.to_string(), names).join(", ") {
            near if near.is_empty() => format!("{self} matches no {what}, as there was none"),
            near => format!("{self} matches no {what}; near matches: {near}"),
        }
    }
}

/// `nn::fill` for `void nn::fill<float>(float*, int)`.
fn plain_name(name: &str) -> &str {
    const UNNAMED: &str = "(anonymous namespace)";
    let name = name.strip_prefix("void ").unwrap_or(name);
    let mut ends = name.match_indices(['<', '(']).map(|(index, _)| index);
    ends.find(|&index| !name[index..].starts_with(UNNAMED))
        .map_or(name, |end| &name[..end])
}

impl fmt::Display for GpuMarker {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Range(glob) => write!(out, "nvtx:{glob}"),
            Self::Kernel(glob) => write!(out, "kernel:{glob}"),
            Self::Graph => out.write_str("graph"),
            Self::Profiler => out.write_str("profiler"),
        }
    }
}
