//! What this machine offers a recording, with the cure for what it lacks.

use std::ffi::CStr;
use std::fs;

use profd_ebpf::{KernelPrograms, support};
use profd_inject_abi::AUTOSTART_VARIABLE;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Level {
    Ok,
    /// Some kinds of recording will not work.
    Note,
    Fault,
}

pub struct Finding {
    pub name: &'static str,
    pub level: Level,
    pub text: String,
}

impl Finding {
    pub fn new(name: &'static str, level: Level, text: impl Into<String>) -> Self {
        let text = text.into();
        Self { name, level, text }
    }

    fn of(name: &'static str, result: Result<String, impl ToString>, if_not: Level) -> Self {
        match result {
            Ok(text) => Self::new(name, Level::Ok, text),
            Err(problem) => Self::new(name, if_not, problem.to_string()),
        }
    }
}

pub fn has_capabilities() -> bool {
    support::check_capabilities().is_ok()
}

pub fn examine(has_daemon: bool, daemon_autostarts: bool) -> Vec<Finding> {
    // A daemon speaks for itself, whatever this process can see or do.
    let grave = if has_daemon {
        Level::Note
    } else {
        Level::Fault
    };
    let kernel = support::check_kernel().map(|release| format!("Linux {release}"));
    let privileges = match support::check_capabilities() {
        Ok(()) => Ok("this process may load the eBPF programs".into()),
        Err(_) if has_daemon => Ok("none are needed with the daemon".into()),
        Err(error) => Err(error),
    };
    let mut findings = vec![
        Finding::of("kernel", kernel, grave),
        Finding::of("BTF", support::check_btf().map(String::from), grave),
        Finding::of("privileges", privileges, grave),
        Finding::of("perf_event_paranoid", paranoia(has_daemon), grave),
    ];
    if has_capabilities() && findings.iter().all(|found| found.level == Level::Ok) {
        let loaded = KernelPrograms::load_for_all_collectors().and_then(|programs| {
            programs.watchpoints().prepare_for_all()?;
            Ok(features(&programs))
        });
        findings.push(Finding::of("eBPF", loaded, grave));
    }
    findings.extend([
        Finding::of("driver", driver(), Level::Note),
        Finding::of("libcupti", cupti(), Level::Note),
        Finding::of("injection", injection(), Level::Note),
    ]);
    let value = std::env::var(AUTOSTART_VARIABLE).ok();
    if let Some(value) = value.filter(|value| crate::autostart::is_on(value)) {
        let checked = crate::autostart::request(&value, 0).and_then(|_| match daemon_autostarts {
            true => Ok("it is valid".into()),
            false => Err("it is set, but needs a daemon that has `autostart` on".into()),
        });
        findings.push(Finding::of(AUTOSTART_VARIABLE, checked, Level::Fault));
    }
    findings
}

/// What the kernel was found to offer beyond what every recording needs.
fn features(programs: &KernelPrograms) -> String {
    let probes = programs.probes();
    let features = [
        (probes.can_hold(), "waiting for probes at a library's load"),
        (probes.is_fast(), "thousands of probes"),
        (probes.can_single_out(), "probes for one process"),
        (
            programs.holds_starts(),
            "waiting for probes at a process's start",
        ),
    ];
    let lacking = features.iter().filter(|(has, _)| !has);
    match &Vec::from_iter(lacking.map(|(_, name)| *name))[..] {
        [] => "the programs load, with every feature".into(),
        names => format!("the programs load, without {}", names.join(", ")),
    }
}

/// Levels above 2 are Debian's and Ubuntu's own.
fn paranoia(has_daemon: bool) -> Result<String, String> {
    let text = fs::read_to_string("/proc/sys/kernel/perf_event_paranoid").map_err(|error| {
        format!("cannot read it ({error}); use a kernel built with CONFIG_PERF_EVENTS=y")
    })?;
    match text.trim().parse().unwrap_or(0) {
        level @ 3.. if !has_daemon && !support::is_administrator() => Err(format!(
            "it is {level}, at which sampling needs CAP_SYS_ADMIN; record as root, or run `sudo sysctl kernel.perf_event_paranoid=2`"
        )),
        level => Ok(format!("it is {level}, which does not hinder the engine")),
    }
}

/// Whether the dynamic loader would find it for a job that is started from here.
fn loads(library: &CStr) -> bool {
    // SAFETY: the name is a C string. Loading runs the library's constructors, which are trusted as
    // any job trusts them. The handle is never closed.
    !unsafe { libc::dlopen(library.as_ptr(), libc::RTLD_LAZY) }.is_null()
}

fn driver() -> Result<String, &'static str> {
    let module = fs::read_to_string("/proc/driver/nvidia/version").ok();
    match (loads(c"libcuda.so.1"), module) {
        (true, module) => Ok(module
            .and_then(|text| text.lines().next().map(str::to_owned))
            .unwrap_or("libcuda.so.1 loads".into())),
        (false, Some(_)) => Err(
            "NVIDIA's kernel module is there, but libcuda.so.1 is not; install it or, in a container, start that with the NVIDIA runtime",
        ),
        (false, None) => Err(
            "there is no NVIDIA driver, so only the CPU side can be recorded; install one if this host has a GPU",
        ),
    }
}

fn cupti() -> Result<String, &'static str> {
    let mut names = [c"libcupti.so.13", c"libcupti.so.12", c"libcupti.so.11.8"].into_iter();
    let found = names.find(|name| loads(name));
    found.map(|name| format!("{} loads", name.to_string_lossy())).ok_or(
        "none is on the library path. PyTorch brings its own; for other CUDA jobs, add the toolkit's extras/CUPTI/lib64 to LD_LIBRARY_PATH",
    )
}

fn injection() -> Result<String, String> {
    let environment =
        profd_engine::gpu::environment(false).map_err(|error| format!("{error:#}"))?;
    match &environment.variables[..] {
        [(_, path), ..] if environment.messages.is_empty() => Ok(path.to_string_lossy().into()),
        _ => Err(environment.messages.join(". ")),
    }
}
