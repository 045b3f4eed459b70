//! How near a process is to being killed for lack of memory.

use std::fs::{read_dir, read_to_string};
use std::path::{Component, Path, PathBuf};

use super::PROC;
use super::procfs::field;

/// How deep under its mount a cgroup's ancestor is looked for.
const DEEPEST: usize = 4;

/// One version of cgroups.
struct Hierarchy {
    mount: &'static str,
    limit: &'static str,
    /// The fields of `memory.stat` that only swap can free.
    used: [&'static str; 2],
    /// The file that has all that counts towards the limit.
    charged: &'static str,
    /// The fields of `memory.stat` that the kernel frees before it kills anything.
    reclaimable: &'static [&'static str],
    /// The files of the limit and the use that bound swapping.
    swap: [&'static str; 2],
}

const UNIFIED: Hierarchy = Hierarchy {
    mount: "/sys/fs/cgroup",
    limit: "memory.max",
    used: ["anon", "shmem"],
    charged: "memory.current",
    reclaimable: &["active_file", "inactive_file", "slab_reclaimable"],
    swap: ["memory.swap.max", "memory.swap.current"],
};
const OLDER: Hierarchy = Hierarchy {
    mount: "/sys/fs/cgroup/memory",
    limit: "memory.limit_in_bytes",
    used: ["total_rss", "total_shmem"],
    charged: "memory.usage_in_bytes",
    reclaimable: &["total_active_file", "total_inactive_file"],
    swap: ["memory.memsw.limit_in_bytes", "memory.memsw.usage_in_bytes"],
};

/// None for a file that is missing, or that says `max`.
fn number_in(directory: &Path, name: &str) -> Option<u64> {
    read_to_string(directory.join(name))
        .ok()?
        .trim()
        .parse()
        .ok()
}

/// How much more can be taken under a limit before the kernel kills a process.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Headroom {
    pub bytes: u64,
    pub limit_bytes: u64,
}

#[derive(Clone, Copy)]
pub struct MemoryUsage {
    /// Without the page cache, which the kernel frees before it kills anything.
    pub used_bytes: u64,
    pub limit_bytes: u64,
    /// No cgroup has a lower limit than the host's memory.
    pub is_of_host: bool,
}

impl MemoryUsage {
    pub fn share(&self) -> f64 {
        self.used_bytes as f64 / self.limit_bytes.max(1) as f64
    }

    fn of_cgroup(hierarchy: &Hierarchy, directory: &Path) -> Option<Self> {
        let limit_bytes = number_in(directory, hierarchy.limit)?;
        let statistics = read_to_string(directory.join("memory.stat")).ok()?;
        let used = hierarchy.used.iter().map(|name| field(&statistics, name));
        Some(Self {
            used_bytes: used.sum::<Option<_>>()?,
            limit_bytes,
            is_of_host: false,
        })
    }

    pub(crate) fn of_host() -> Option<Self> {
        let text = read_to_string("/proc/meminfo").ok()?;
        let [total, available] = ["MemTotal:", "MemAvailable:"].map(|name| field(&text, name));
        Some(Self {
            used_bytes: total?.saturating_sub(available?) << 10,
            limit_bytes: total? << 10,
            is_of_host: true,
        })
    }
}

/// The cgroups that a process is in or under.
pub struct MemoryLimits(Vec<(&'static Hierarchy, PathBuf)>);

impl MemoryLimits {
    pub fn of(pid: u32) -> Self {
        let listed = read_to_string(PROC.directory(pid).join("cgroup")).unwrap_or_default();
        let own = listed.lines().filter_map(|line| {
            let (controllers, path) = line.split_once(':')?.1.split_once(':')?;
            let hierarchy = match controllers {
                "" => &UNIFIED,
                _ => controllers
                    .split(',')
                    .any(|one| one == "memory")
                    .then_some(&OLDER)?,
            };
            let directory = locate(hierarchy.mount.as_ref(), path.as_ref(), pid)?;
            let enclosing = directory
                .ancestors()
                .take_while(|at| at.starts_with(hierarchy.mount));
            Some(Vec::from_iter(
                enclosing.map(|at| (hierarchy, at.to_owned())),
            ))
        });
        Self(own.flatten().collect())
    }

    pub fn fullest(&self) -> Option<MemoryUsage> {
        let host = MemoryUsage::of_host()?;
        let all =
            (self.0.iter()).filter_map(|(hierarchy, at)| MemoryUsage::of_cgroup(hierarchy, at));
        let lower = all.filter(|one| one.limit_bytes < host.limit_bytes);
        Some((lower.max_by(|a, b| a.share().total_cmp(&b.share()))).unwrap_or(host))
    }

    /// Under the limit that leaves the least.
    pub(crate) fn headroom(&self) -> Option<Headroom> {
        self.headroom_on(&read_to_string("/proc/meminfo").ok()?)
    }

    fn headroom_on(&self, meminfo: &str) -> Option<Headroom> {
        let of_host = |name| Some(field(meminfo, name)? << 10);
        let free_swap = of_host("SwapFree:").unwrap_or(0);
        let host = Headroom {
            bytes: of_host("MemAvailable:")? + free_swap,
            limit_bytes: of_host("MemTotal:")?,
        };
        let cgroups = self.0.iter().filter_map(|(hierarchy, at)| {
            let limit_bytes =
                number_in(at, hierarchy.limit).filter(|&own| own < host.limit_bytes)?;
            let statistics = read_to_string(at.join("memory.stat")).ok()?;
            let reclaimable =
                (hierarchy.reclaimable.iter()).filter_map(|name| field(&statistics, name));
            let held = number_in(at, hierarchy.charged)?.saturating_sub(reclaimable.sum());
            let swap = match hierarchy.swap.map(|name| number_in(at, name)) {
                [Some(limit), Some(used)] => free_swap.min(limit.saturating_sub(used)),
                _ => free_swap,
            };
            Some(Headroom {
                bytes: limit_bytes.saturating_sub(held) + swap,
                limit_bytes,
            })
        });
        cgroups.chain([host]).min_by_key(|one| one.bytes)
    }
}

/// Inside a cgroup namespace, a path is relative to a root that need not be the mount's.
fn locate(mount: &Path, path: &Path, pid: u32) -> Option<PathBuf> {
    let known = path
        .components()
        .filter(|part| matches!(part, Component::Normal(_)));
    let (known, pid) = (PathBuf::from_iter(known), pid.to_string());
    let has_it = |at: &PathBuf| {
        read_to_string(at.join("cgroup.procs")).is_ok_and(|pids| pids.lines().any(|one| one == pid))
    };
    let deeper = |level: &Vec<PathBuf>| {
        let entries = level.iter().flat_map(read_dir).flatten().flatten();
        let folders = entries.filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_dir()));
        Some(Vec::from_iter(folders.map(|entry| entry.path())))
    };
    let levels = std::iter::successors(Some(vec![mount.to_owned()]), deeper);
    (levels
        .take(DEEPEST + 1)
        .flatten()
        .map(|root| root.join(&known)))
    .find(has_it)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn headroom_counts_the_page_cache_and_swap_as_free_and_page_tables_as_taken() {
        let (inner, outer) = (tempfile::tempdir().unwrap(), tempfile::tempdir().unwrap());
        let write = |at: &Path, name, text: &str| std::fs::write(at.join(name), text).unwrap();
        write(inner.path(), "memory.max", "max\n");
        write(outer.path(), "memory.max", "10000\n");
        write(outer.path(), "memory.current", "9990\n");
        let statistics = "anon 7000\npagetables 1990\ninactive_file 600\nactive_file 300\nslab_reclaimable 100\n";
        write(outer.path(), "memory.stat", statistics);
        let limits = MemoryLimits(
            [&inner, &outer]
                .map(|at| (&UNIFIED, at.path().into()))
                .into(),
        );
        let on_host = |available_kb: u32, swap_kb: u32| {
            let meminfo = format!(
                "MemTotal: 100 kB\nMemAvailable: {available_kb} kB\nSwapFree: {swap_kb} kB\n"
            );
            let room = limits.headroom_on(&meminfo).unwrap();
            (room.bytes, room.limit_bytes)
        };
        assert_eq!(on_host(50, 0), (1010, 10_000));
        assert_eq!(on_host(0, 0), (0, 102_400));
        assert_eq!(on_host(50, 2), (1010 + 2048, 10_000));
        write(outer.path(), "memory.swap.max", "500\n");
        write(outer.path(), "memory.swap.current", "480\n");
        assert_eq!(on_host(50, 2), (1010 + 20, 10_000));
    }

    #[test]
    fn a_cgroup_is_found_from_another_namespace() {
        let mount = tempfile::tempdir().unwrap();
        for (cgroup, pids) in [
            ("kubepods/besteffort/pod1/a", "7\n"),
            ("kubepods/burstable/pod1/a", "5\n42\n"),
        ] {
            std::fs::create_dir_all(mount.path().join(cgroup)).unwrap();
            std::fs::write(mount.path().join(cgroup).join("cgroup.procs"), pids).unwrap();
        }
        for path in ["/kubepods/burstable/pod1/a", "/../../pod1/a", "/"] {
            let found = locate(mount.path(), path.as_ref(), 42);
            assert_eq!(
                found,
                Some(mount.path().join("kubepods/burstable/pod1/a")),
                "{path}"
            );
        }
    }
}
