//! A cgroup of the test's own, in whichever hierarchy has the controller that it needs.

use std::fs;
use std::path::{Path, PathBuf};

pub struct Cgroup(PathBuf);

impl Cgroup {
    pub fn new(name: &str) -> Self {
        Self::with_controller("cpu", name)
    }

    pub fn with_memory(name: &str, limit_bytes: u64) -> Self {
        let cgroup = Self::with_controller("memory", name);
        let files = ["memory.max", "memory.limit_in_bytes"].map(|name| cgroup.0.join(name));
        let limit = files.iter().find(|file| file.exists());
        let limit = limit.expect("the memory controller is enabled");
        fs::write(limit, limit_bytes.to_string()).unwrap();
        cgroup
    }

    fn with_controller(controller: &str, name: &str) -> Self {
        let older = &Path::new("/sys/fs/cgroup").join(controller);
        let root = if older.exists() {
            older
        } else {
            Path::new("/sys/fs/cgroup")
        };
        let path = root.join(format!("profd-test-{}-{name}", std::process::id()));
        fs::create_dir(&path).unwrap();
        Self(path)
    }

    pub fn path(&self) -> &Path {
        &self.0
    }

    /// A shell command that moves the shell in.
    pub fn enter(&self) -> String {
        format!("echo $$ > {}/cgroup.procs;", self.0.display())
    }

    pub fn limit_to_a_fifth_of_a_cpu(&self) {
        let files = ["cpu.max", "cpu.cfs_quota_us"].map(|name| self.0.join(name));
        let quota = files.iter().find(|file| file.exists());
        fs::write(quota.expect("the cpu controller is enabled"), "20000").unwrap();
    }
}

impl Drop for Cgroup {
    fn drop(&mut self) {
        let _ = fs::remove_dir(&self.0);
    }
}
