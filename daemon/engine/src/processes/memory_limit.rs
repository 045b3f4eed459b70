//! How near a process is to being killed for lack of memory.

use std::fs::read_to_string;
use std::path::Path;

use super::PROC;

/// Where each version of cgroups has its files, its limit, and the memory that only swap can free.
const HIERARCHIES: [(&str, &str, [&str; 2]); 2] = [
    ("/sys/fs/cgroup", "memory.max", ["anon", "shmem"]),
    (
        "/sys/fs/cgroup/memory",
        "memory.limit_in_bytes",
        ["total_rss", "total_shmem"],
    ),
];

pub struct MemoryLimit {
    /// Without the page cache, which the kernel frees before it kills anything.
    pub used_bytes: u64,
    pub limit_bytes: u64,
    /// No cgroup has a lower limit than the host's memory.
    pub is_of_host: bool,
}

impl MemoryLimit {
    /// The fullest of the limits that the process is under.
    pub fn of(pid: u32) -> Option<Self> {
        let host = Self::of_host()?;
        let listed = read_to_string(PROC.directory(pid).join("cgroup")).ok()?;
        let limits = listed.lines().flat_map(|line| {
            let (controllers, path) = line.split_once(':')?.1.split_once(":/")?;
            let is_older = controllers.split(',').any(|one| one == "memory");
            let hierarchy = &HIERARCHIES[usize::from(is_older)];
            let enclosing = Path::new(path).ancestors();
            (is_older || controllers.is_empty())
                .then(|| enclosing.filter_map(move |cgroup| Self::of_cgroup(hierarchy, cgroup)))
        });
        let lower = (limits.flatten()).filter(|one| one.limit_bytes < host.limit_bytes);
        let fullest = lower.max_by(|a, b| a.share().total_cmp(&b.share()));
        Some(fullest.unwrap_or(host))
    }

    pub fn share(&self) -> f64 {
        self.used_bytes as f64 / self.limit_bytes.max(1) as f64
    }

    fn of_cgroup((root, limit, used): &(&str, &str, [&str; 2]), cgroup: &Path) -> Option<Self> {
        let read = |name| read_to_string(Path::new(root).join(cgroup).join(name)).ok();
        let limit_bytes = read(*limit)?.trim().parse().ok()?;
        let statistics = read("memory.stat")?;
        Some(Self {
            used_bytes: used
                .iter()
                .map(|name| field(&statistics, name))
                .sum::<Option<_>>()?,
            limit_bytes,
            is_of_host: false,
        })
    }

    fn of_host() -> Option<Self> {
        let text = read_to_string("/proc/meminfo").ok()?;
        let [total, available] = ["MemTotal:", "MemAvailable:"].map(|name| field(&text, name));
        Some(Self {
            used_bytes: total?.saturating_sub(available?) << 10,
            limit_bytes: total? << 10,
            is_of_host: true,
        })
    }
}

fn field(text: &str, name: &str) -> Option<u64> {
    let mut words = text.split_whitespace().skip_while(|word| *word != name);
    words.nth(1)?.parse().ok()
}
