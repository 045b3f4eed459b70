//! For each collective of each process group, how long its ranks waited for the last one.

use std::sync::Arc;

use indexmap::IndexMap;
use profd_capture::model::{GpuOp, GpuWork};
use profd_frameworks::{CollectiveKind, is_communication, kernels};
use rustc_hash::FxBuildHasher;

use super::spans::Collective;

/// A collective of a process group.
#[derive(Clone, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct GroupCollective {
    /// Such as `allreduce` or, if nothing says which it is, the name of its kernel.
    pub name: Arc<str>,
    /// Each of these is empty, or 0, if it is not known.
    pub group: Arc<str>,
    pub members: Arc<str>,
    pub size: u32,
}

impl GroupCollective {
    /// None unless it is a kernel that communicates.
    pub fn of(op: &GpuOp) -> Option<Self> {
        let kernel = match &op.work {
            GpuWork::Kernel { name, .. } if is_communication(name) => name,
            _ => return None,
        };
        let stated = op.collective.as_deref().cloned().unwrap_or_default();
        // Some releases of NCCL run every collective in the kernel of `SendRecv`.
        let name = if stated.name.is_empty() {
            kernel
        } else {
            &stated.name
        };
        Some(Self {
            name: match CollectiveKind::named_in(name) {
                Some(kind) => kind.name.into(),
                None => kernels::short_name(name).map_or_else(|| name.clone(), Arc::from),
            },
            group: stated.group,
            members: stated.ranks,
            size: stated.size,
        })
    }
}

/// Sums over the kernels that were matched with those of other ranks.
#[derive(Clone, Copy, Default)]
pub struct Matched {
    pub count: u64,
    pub waited_ns: f64,
    pub transfer_ns: f64,
    /// These are of the kernels whose size is known.
    pub bytes: f64,
    pub sized_waited_ns: f64,
    pub sized_transfer_ns: f64,
}

#[derive(Clone, Copy, Default)]
pub struct Meeting {
    /// With all ranks of the group, and with only some. A rank that is not recorded may have come
    /// later still.
    pub whole: Matched,
    pub partial: Matched,
    /// The number of ranks, if it was seen to have all of the job's.
    pub job_size: Option<u32>,
}

#[derive(Default)]
pub struct Meetings(IndexMap<GroupCollective, Meeting, FxBuildHasher>);

impl Meetings {
    pub fn get(&self, collective: &GroupCollective) -> Meeting {
        self.0.get(collective).copied().unwrap_or_default()
    }

    pub(super) fn index(&mut self, collective: GroupCollective) -> u64 {
        let entry = self.0.entry(collective);
        let index = entry.index();
        entry.or_default();
        index as u64
    }

    /// Takes the kernels of one collective. `job_size` is given if all the job's ranks are recorded.
    pub(super) fn add(&mut self, ranks: &[Collective], job_size: Option<u32>) {
        let transfer_ns = ranks.iter().map(|rank| rank.ns).min().unwrap_or(0);
        for rank in ranks.iter().filter(|rank| rank.name != 0) {
            let Some((collective, meeting)) = self.0.get_index_mut(rank.meeting as usize) else {
                continue;
            };
            meeting.job_size = meeting
                .job_size
                .or(job_size.filter(|&size| size as usize == ranks.len()));
            let is_whole = match collective.size {
                0 => job_size.is_some(),
                size => ranks.len() >= size as usize,
            };
            let sums = if is_whole {
                &mut meeting.whole
            } else {
                &mut meeting.partial
            };
            let (waited_ns, transfer_ns) = ((rank.ns - transfer_ns) as f64, transfer_ns as f64);
            sums.count += 1;
            sums.waited_ns += waited_ns;
            sums.transfer_ns += transfer_ns;
            if rank.bytes > 0 {
                sums.bytes += rank.bytes as f64;
                sums.sized_waited_ns += waited_ns;
                sums.sized_transfer_ns += transfer_ns;
            }
        }
    }
}
