//! What uprobes leave in a process.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::path::Path;

/// Whether a process's code differs from the file that it comes from, as it does under a uprobe.
/// False if the process has ended.
pub fn is_probed(pid: u32, file: &Path) -> bool {
    let differs = || {
        let maps = fs::read_to_string(format!("/proc/{pid}/maps")).ok()?;
        let is_code =
            |line: &&str| line.contains(" r-xp ") && line.ends_with(file.to_str().unwrap());
        let words = Vec::from_iter(maps.lines().find(is_code)?.split([' ', '-']));
        let [start, end, offset] = [0, 1, 4].map(|at| u64::from_str_radix(words[at], 16).unwrap());
        let read = |path: &Path, at| {
            let mut bytes = vec![0; (end - start) as usize];
            File::open(path).ok()?.read_exact_at(&mut bytes, at).ok()?;
            Some(bytes)
        };
        Some(read(format!("/proc/{pid}/mem").as_ref(), start)? != read(file, offset).unwrap())
    };
    differs() == Some(true)
}

/// The kernel maps a page for good at the first hit of a probe that it has to single-step.
pub fn has_hit_a_probe(tid: u32) -> bool {
    let maps = fs::read_to_string(format!("/proc/{tid}/maps")).unwrap();
    maps.contains("[uprobes]")
}

/// These kernels give each new process its own probes, and cannot hold it meanwhile.
pub fn may_miss_first_calls() -> bool {
    ((6, 6)..(7, 3)).contains(&linux_version())
}

/// A shell command that runs a program in a child, which is probed from that program's first call.
/// Where the kernel cannot hold the child, it leaves the engine time to probe its dynamic loader.
pub fn in_probed_child(variables: &str, program: &str) -> String {
    let pause = if may_miss_first_calls() {
        "sleep 0.5;"
    } else {
        ""
    };
    format!("({pause} {variables} exec {program})")
}

/// The kernel's major and minor version.
pub fn linux_version() -> (u32, u32) {
    let release = fs::read_to_string("/proc/sys/kernel/osrelease").unwrap();
    let mut numbers = release.split(|c: char| !c.is_ascii_digit());
    let mut next = || numbers.next().unwrap().parse().unwrap();
    (next(), next())
}
