//! One daemon under churn, overlapping sessions and GPU traffic, for half an hour.

use std::path::PathBuf;
use std::process::Command;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

use nix::sys::signal::Signal;
use profd_tests::standin::{Cuda, Standin};
use profd_tests::{Daemon, Job, Results, Scratch, may_miss_first_calls, next_random, profctl};

use crate::setting;

const PAUSE: Duration = Duration::from_secs(2);
const READINGS: u32 = 120;

struct Soak {
    scratch: Scratch,
    socket: PathBuf,
    end: Instant,
    sessions: AtomicU64,
    kept: AtomicU64,
    lost: AtomicU64,
}

impl Soak {
    fn repeat(&self, mut seed: u64, session: impl Fn(u64)) {
        while Instant::now() < self.end {
            session(next_random(&mut seed));
            self.sessions.fetch_add(1, Ordering::Relaxed);
            std::thread::sleep(PAUSE);
        }
    }

    fn profctl(&self, words: &str) -> Command {
        let mut command = profctl(words);
        command
            .env("PROFD_SOCKET", &self.socket)
            .current_dir(self.scratch.path(""));
        command
    }

    fn run(&self, name: &str, options: &str, job: &Command) -> Results {
        let mut command = self.profctl(&format!("run --strict --force -o {name} {options} --"));
        command.arg(job.get_program()).args(job.get_args());
        command.envs(
            job.get_envs()
                .filter_map(|(name, value)| Some((name, value?))),
        );
        Job::run(&mut command).succeeded();
        Results::at(self.scratch.path(name))
    }

    /// The rings are shared, so a session may also count another's losses.
    #[track_caller]
    fn account(&self, truth: u64, results: &Results, what: &str) {
        let (kept, lost) = (results.count(what), results.count(&format!("{what}_lost")));
        assert!(
            (kept..=kept + lost).contains(&truth),
            "{kept} kept and {lost} lost of {truth}: {:?}",
            results.rows("quality")
        );
        self.kept.fetch_add(kept, Ordering::Relaxed);
        self.lost.fetch_add(truth - kept, Ordering::Relaxed);
    }

    fn gpu_traffic(&self, random: u64) {
        let standin = Standin::new(Cuda::V13);
        let mut job = standin.job();
        job.args([
            format!("--steps={}", 200 + random % 1000),
            "--step-ms=0".into(),
        ]);
        let results = self.run("gpu", "", &job);
        let truth = standin.truth().operations.len() as u64;
        self.account(truth, &results, "gpu_records");
    }

    fn churn(&self, random: u64) {
        const CALLS_OF_EACH: u64 = 1531;
        let programs = 2 + random % 6;
        let mut job = Command::new("sh");
        job.args([
            "-c",
            &format!("for _ in $(seq {programs}); do ./calls processes & done; wait"),
        ]);
        let results = self.run("churn", "--trace-fn counted_leaf", &job);
        let truth = programs * CALLS_OF_EACH;
        if may_miss_first_calls() && results.count("probes_placed_late") > 0 {
            assert!(results.count("calls") <= truth);
        } else {
            self.account(truth, &results, "calls");
        }
    }
}

/// The median of the second quarter of the readings, when caches are warm, and of the last.
fn early_and_late(readings: &[f64]) -> (f64, f64) {
    let median = |quarter: usize| {
        let mut part = readings[quarter * readings.len() / 4..][..readings.len() / 4].to_vec();
        part.sort_by(f64::total_cmp);
        part[part.len() / 2]
    };
    (median(1), median(3))
}

#[test]
fn memory_and_descriptors_stay_flat_and_every_record_is_kept_or_counted() {
    let length = Duration::from_secs(60 * setting("MINUTES", 30));
    let scratch = Scratch::default();
    scratch.compile("calls.cc", "");
    let daemon = Daemon::with_config(&scratch, "http = \"127.0.0.1:0\"");
    let soak = Soak {
        socket: daemon.socket.clone(),
        scratch,
        end: Instant::now() + length,
        sessions: 0.into(),
        kept: 0.into(),
        lost: 0.into(),
    };
    // One session lasts throughout, so the engine never unloads and hides a leak. Its target starts
    // new processes all the time.
    let script = "echo ready; while :; do sleep 0.05; done";
    let mut spawner = Job::start(Command::new("sh").args(["-c", script]));
    spawner.expect("ready");
    let target = spawner.pid();
    let record =
        |options: &str| soak.profctl(&format!("record --pid {} --force {options}", target));
    let lasting = Job::start(&mut record("-o lasting --format folded"));

    let (mut memory, mut descriptors) = (Vec::new(), Vec::new());
    std::thread::scope(|scope| {
        scope.spawn(|| soak.repeat(1, |random| soak.gpu_traffic(random)));
        scope.spawn(|| soak.repeat(2, |random| soak.churn(random)));
        scope.spawn(|| {
            soak.repeat(3, |random| {
                let options = format!("-o brief --duration 2s --frequency {}", 500 + random % 1500);
                Job::run(&mut record(&options)).succeeded();
            })
        });
        for _ in 0..READINGS {
            std::thread::sleep(length / READINGS);
            memory.push(daemon.metric("process_resident_memory_bytes") / 1e6);
            descriptors.push(daemon.metric("process_open_fds"));
        }
    });
    lasting.end(Signal::SIGINT).succeeded();
    let lasting = Results::at(soak.scratch.path("lasting"));
    let (memory, descriptors) = (early_and_late(&memory), early_and_late(&descriptors));
    println!(
        "{:?} sessions, {:?} records kept and {:?} lost; {} processes in the lasting one; \
         early and late: {memory:.1?} MB, {descriptors:?} descriptors",
        soak.sessions,
        soak.kept,
        soak.lost,
        lasting.processes().len(),
    );
    assert_eq!(lasting.quality("end_reason"), "stopped");
    assert!(memory.1 < 1.1 * memory.0 && descriptors.1 < descriptors.0 + 20.0);
}
