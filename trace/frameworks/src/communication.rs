//! Which GPU kernels communicate. They mostly wait for other ranks, so they are no compute.

use std::sync::LazyLock;

use profd_capture::model::GpuWork;

use crate::known::FRAMEWORKS;

/// It goes by how the name, or one of its namespaces, starts. Words such as `all_reduce` are not
/// enough: a compiler names the kernels around a collective after it, and thread blocks reduce too.
pub fn is_communication(kernel: &str) -> bool {
    static PREFIXES: LazyLock<Vec<&str>> = LazyLock::new(|| {
        let all = FRAMEWORKS.iter().flat_map(|one| one.communication_kernels);
        all.copied().collect()
    });
    // Each GPU record is tested several times, and the first byte rules out nearly all prefixes.
    let is_known = |name: &str| {
        let may_match = |prefix: &&&str| prefix.as_bytes().first() == name.as_bytes().first();
        (PREFIXES.iter().filter(may_match)).any(|prefix| name.starts_with(prefix))
    };
    // ROCm leaves some names mangled, where each part follows its length.
    if kernel.starts_with("_Z") {
        return (kernel.split(|c: char| c.is_ascii_digit()).take(4)).any(is_known);
    }
    let mut rest = kernel.trim_start_matches("void ");
    while !is_known(rest) {
        // The parameters' types say nothing of what it does.
        let name = rest.strip_prefix("(anonymous namespace)").unwrap_or(rest);
        let end = name.bytes().position(|byte| b":<(".contains(&byte));
        match end.and_then(|end| name[end..].strip_prefix("::")) {
            Some(inner) => rest = inner,
            None => return false,
        }
    }
    true
}

/// Whether this is a kernel of NCCL or its like.
pub fn communicates(work: &GpuWork) -> bool {
    matches!(work, GpuWork::Kernel { name, .. } if is_communication(name))
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct CollectiveKind {
    pub name: &'static str,
    /// How names spell it, in lower case and without underscores.
    spellings: &'static [&'static str],
    /// How often all but a rank's own part of the data crosses a link. 0 if all of it does, once.
    crossings: u8,
}

/// A longer word comes before those that it holds.
#[rustfmt::skip]
const COLLECTIVES: [CollectiveKind; 12] = [
    CollectiveKind::new("allreduce", &["allreduce", "crossdevicereduce", "quickreduce"], 2),
    CollectiveKind::new("reduce_scatter", &["reducescatter"], 1),
    CollectiveKind::new("allgather", &["allgather"], 1),
    CollectiveKind::new("all_to_all", &["alltoall"], 1),
    CollectiveKind::new("broadcast", &["broadcast"], 0),
    CollectiveKind::new("reduce", &["reduce"], 0),
    CollectiveKind::new("gather", &["gather"], 1),
    CollectiveKind::new("scatter", &["scatter"], 1),
    CollectiveKind::new("sendrecv", &["sendrecv"], 0),
    CollectiveKind::new("send", &["send"], 0),
    CollectiveKind::new("recv", &["recv"], 0),
    CollectiveKind::new("barrier", &["barrier"], 0),
];

impl CollectiveKind {
    const fn new(name: &'static str, spellings: &'static [&'static str], crossings: u8) -> Self {
        Self {
            name,
            spellings,
            crossings,
        }
    }

    /// By a framework's name for it, such as `_allgather_base`, or by that of its kernel.
    pub fn named_in(name: &str) -> Option<Self> {
        let name = name.replace("(anonymous namespace)", "");
        let name = name
            .split(['<', '('])
            .next()?
            .replace('_', "")
            .to_lowercase();
        (COLLECTIVES.into_iter()).find(|kind| kind.spellings.iter().any(|word| name.contains(word)))
    }

    /// What nccl-tests multiplies bytes per second by, so that the result can be compared with a
    /// link's speed whatever the number of ranks.
    pub fn bus_factor(self, ranks: Option<u32>) -> Option<f64> {
        match self.crossings {
            0 => Some(1.0),
            crossings => ranks
                .map(f64::from)
                .map(|ranks| f64::from(crossings) * (ranks - 1.0) / ranks),
        }
    }
}
