//! What one process shows of its rank, taken alone.

use profd_frameworks::command_line;

/// The variables in which launchers give a rank and the world size. An inner launcher's come
/// first, since its processes also inherit those of the launchers around it.
pub(super) const VARIABLES: [(&str, &str); 6] = [
    ("RANK", "WORLD_SIZE"),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("MV2_COMM_WORLD_RANK", "MV2_COMM_WORLD_SIZE"),
    ("PMI_RANK", "PMI_SIZE"),
    ("PMIX_RANK", "PMIX_SIZE"),
    ("SLURM_PROCID", "SLURM_NTASKS"),
];

/// Programs that only start the job, apart from shells and the frameworks' own launchers.
const LAUNCHERS: &str = "srun mpirun mpiexec mpiexec.hydra hydra_pmi_proxy orted prted prterun \
    slurm_script";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Variables {
    /// The row of [`VARIABLES`].
    pub row: usize,
    pub rank: u32,
    pub world_size: Option<u32>,
    /// Some platforms put a node's number in `RANK`, for a launcher that then sets this too.
    pub has_local_rank: bool,
}

impl Variables {
    pub fn among<'a>(get: impl Fn(&str) -> Option<&'a str>) -> Option<Self> {
        let number = |name| get(name)?.trim().parse().ok();
        (0..).zip(VARIABLES).find_map(|(row, (rank, size))| {
            Some(Self {
                row,
                rank: number(rank)?,
                world_size: number(size),
                has_local_rank: get("LOCAL_RANK").is_some(),
            })
        })
    }

    /// Whether these and an ancestor's were given by one launcher, as far as they show.
    pub fn is_peer_of(self, ancestor: Self) -> bool {
        (self.row, self.world_size) == (ancestor.row, ancestor.world_size)
            && (ancestor.has_local_rank || !self.has_local_rank)
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Claim {
    /// Its rank in `torch.distributed`'s default process group.
    pub(super) group: Option<u32>,
    pub(super) variables: Option<Variables>,
}

impl Claim {
    /// A process keeps its rank when it destroys its group or clears its environment.
    pub(super) fn revised(self, newer: Self) -> Self {
        let both = [newer.variables, self.variables].into_iter().flatten();
        Self {
            group: newer.group.or(self.group),
            variables: both.min_by_key(|variables| variables.row),
        }
    }

    /// Whether it shows nothing that it did not get from a parent with that claim.
    pub(super) fn follows(self, parent: Self) -> bool {
        let is_inherited = |own: Variables| {
            (parent.variables).is_some_and(|theirs| theirs == own || theirs.row < own.row)
        };
        (self.group.is_none() || self.group == parent.group)
            && self.variables.is_none_or(is_inherited)
    }

    /// Whether an ancestor with that claim is a launcher, with ranks of another kind under it.
    pub(super) fn supersedes(self, ancestor: Self) -> bool {
        let is_inner = |theirs: Variables| {
            (self.variables).is_some_and(|own| own.row <= theirs.row && !own.is_peer_of(theirs))
        };
        ancestor.group.is_none()
            && (ancestor.variables).is_some_and(|theirs| self.group.is_some() || is_inner(theirs))
    }
}

pub(super) fn is_launcher(command: &[String]) -> bool {
    let file = |word: &'_ String| word.rsplit('/').next().unwrap_or_default().to_owned();
    let mut words = command.iter();
    let mut name = words.next().map(file).unwrap_or_default();
    if name.starts_with("python") {
        let script = words.find(|word| !word.starts_with('-'));
        name = script.map(file).unwrap_or_default();
    }
    // A login shell's name starts with a dash.
    let name = name.trim_start_matches('-');
    LAUNCHERS.split(' ').any(|one| one == name)
        || command_line::SHELLS.contains(&name)
        || command_line::is_python_launcher(name)
}
