//! What the daemon costs: idle, always on beside a PyTorch job, and after many sessions.
//!
//! The arguments name some of `idle`, `always-on` and `sessions`. It fails if a target is missed.

use std::process::ExitCode;
use std::time::{Duration, Instant};

use profd_tests::{Daemon, Job, Scratch, program, torch_python, workload};

const SESSIONS: usize = 1000;
const AT_ONCE: usize = 10;

/// Prints the figure, and returns whether it is within its target.
fn judge(what: &str, value: f64, unit: &str, most: f64) -> bool {
    let verdict = if value <= most { "" } else { "  MISSED" };
    println!("{what:<48} {value:9.3} {unit:<2} (at most {most}){verdict}");
    value <= most
}

fn megabytes(daemon: &Daemon, field: &str) -> f64 {
    let status = std::fs::read_to_string(format!("/proc/{}/status", daemon.pid())).unwrap();
    let line = status
        .lines()
        .find_map(|line| line.strip_prefix(field))
        .unwrap();
    line.trim_end_matches("kB").trim().parse::<f64>().unwrap() * 1024.0 / 1e6
}

fn count(daemon: &Daemon, folder: &str) -> f64 {
    std::fs::read_dir(format!("/proc/{}/{folder}", daemon.pid()))
        .unwrap()
        .count() as f64
}

/// As a percentage of all of the machine's CPUs.
fn cpu_over(daemon: &Daemon, seconds: u64) -> f64 {
    let pid = nix::unistd::Pid::from_raw(daemon.pid() as i32);
    let clock = nix::time::clock_getcpuclockid(pid).unwrap();
    let used = || Duration::from(clock.now().unwrap()).as_secs_f64();
    let (before, start) = (used(), Instant::now());
    std::thread::sleep(Duration::from_secs(seconds));
    let cpus = std::thread::available_parallelism().unwrap().get() as f64;
    100.0 * (used() - before) / start.elapsed().as_secs_f64() / cpus
}

fn idle() -> bool {
    let scratch = Scratch::default();
    let daemon = Daemon::start(&scratch);
    std::thread::sleep(Duration::from_secs(1));
    println!(
        "idle: peak memory at the start, {:.0} MB",
        megabytes(&daemon, "VmHWM:")
    );
    judge("idle: CPU", cpu_over(&daemon, 20), "%", 0.001)
        & judge("idle: memory", megabytes(&daemon, "VmRSS:"), "MB", 20.0)
}

fn always_on() -> bool {
    let scratch = Scratch::default();
    let daemon = Daemon::enclosed(&scratch, "http = '127.0.0.1:0'\n[always_on]");
    let train = format!(
        "exec '{}' '{}'",
        torch_python().display(),
        workload("train.py").display()
    );
    let mut job = Job::start(&mut daemon.beside(0, &train));
    job.expect("step 3 ");
    // Symbol tables are read once, when a file is first sampled.
    println!(
        "always on: CPU in the job's first 20 s, {:.3} %",
        cpu_over(&daemon, 20)
    );
    let before = daemon.metric("profd_samples_total");
    let cpu = cpu_over(&daemon, 60);
    let (samples, buffer) = (
        daemon.metric("profd_samples_total") - before,
        daemon.metric("profd_buffer_bytes"),
    );
    let seconds = daemon.metric("profd_buffer_seconds");
    println!(
        "always on: {:.1} samples and {:.0} bytes a second",
        samples / 60.0,
        buffer / seconds
    );
    assert!(samples > 100.0);
    let memory = megabytes(&daemon, "VmRSS:") - buffer / 1e6;
    judge("always on: CPU", cpu, "%", 0.1)
        & judge("always on: memory beside the buffer", memory, "MB", 64.0)
}

fn sessions() -> bool {
    let scratch = Scratch::default();
    let daemon = Daemon::start(&scratch);
    let mut job = Job::ready(scratch.compile("steps.c", ""), "100000000 2");
    job.go();
    let record = format!(
        "'{}' record --pid {} --step-on symbol:train_step --warmup 1 --active 5",
        program("profctl").display(),
        job.pid()
    );
    let kinds = [
        // So short a session may get no sample.
        format!("({record} -o out$$ || [ $? = 3 ]) && rm -r out$$"),
        format!(
            "id=$({record} --detach) && '{0}' stop $id && '{0}' remove $id",
            program("profctl").display()
        ),
    ];
    let run = |sessions: usize| {
        for _ in 0..sessions / AT_ONCE {
            let scripts = kinds.iter().cycle().take(AT_ONCE);
            let clients =
                Vec::from_iter(scripts.map(|script| Job::start(&mut daemon.beside(0, script))));
            clients
                .into_iter()
                .for_each(|client| drop(client.finish().succeeded()));
        }
        std::thread::sleep(Duration::from_secs(3));
        [
            count(&daemon, "fd"),
            count(&daemon, "task"),
            daemon.kernel_objects() as f64,
            megabytes(&daemon, "VmRSS:"),
        ]
    };
    // The first sessions read the kernel's symbols, and touch the code for the first time.
    let (before, after) = (run(100), run(SESSIONS));
    let names = [
        ("descriptors", "", 0.0),
        ("threads", "", 0.0),
        ("BPF and perf objects", "", 0.0),
        ("memory", "MB", 1.0),
    ];
    let verdicts = names
        .into_iter()
        .enumerate()
        .map(|(index, (name, unit, most))| {
            let what = format!(
                "{SESSIONS} sessions: growth in {name}, from {:.1}",
                before[index]
            );
            judge(&what, after[index] - before[index], unit, most)
        });
    verdicts.filter(|is_met| !is_met).count() == 0
}

fn main() -> ExitCode {
    let named = Vec::from_iter(std::env::args().skip(1).filter(|word| word != "--bench"));
    let parts = [
        ("idle", idle as fn() -> bool),
        ("always-on", always_on),
        ("sessions", sessions),
    ];
    let chosen = parts
        .iter()
        .filter(|(name, _)| named.is_empty() || named.iter().any(|word| word == name));
    u8::from(chosen.filter(|(_, part)| !part()).count() > 0).into()
}
