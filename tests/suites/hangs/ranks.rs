//! DDP jobs on gloo, in which rank 1 misbehaves.

use std::process::Command;
use std::sync::Mutex;

use profd_tests::{Job, Results, Scratch, profctl, torch_python, workload};

use crate::rig::{Rows, each, family, settle};

const JOBS: &str = "hung_ranks.py";

/// One import of PyTorch, from which each job is forked. All of them end with it.
struct Server {
    job: Mutex<Job>,
    _scratch: Scratch,
}

impl Server {
    fn start() -> Self {
        let (scratch, mut python) = (Scratch::default(), Command::new(torch_python()));
        python
            .arg("-B")
            .arg(workload(JOBS))
            .current_dir(scratch.path(""));
        Self {
            job: Job::start(
                python
                    .env("GLOO_SOCKET_IFNAME", "lo")
                    .env("OMP_NUM_THREADS", "1"),
            )
            .into(),
            _scratch: scratch,
        }
    }

    /// Gives the pid of the job's launcher.
    fn launch(&self, name: &str, world_size: u32) -> u32 {
        let mut job = self.job.lock().unwrap_or_else(|failed| failed.into_inner());
        job.tell(&format!("{name} {world_size}"));
        let pid = job
            .expect(&format!("ready {name} "))
            .rsplit(' ')
            .next()
            .unwrap()
            .parse()
            .unwrap();
        drop(job);
        settle(pid);
        pid
    }
}

/// The job, its cause, the mark of its line, and words of its verdict.
#[rustfmt::skip]
const STUCK: [(&str, &str, &str, &[&str]); 10] = [
    ("flock", "file", "flock", &["holds that lock"]),
    ("socket", "socket", "socket", &["a socket to 127.0.0.1:", "in the data loader", "ranks 0, 2 wait in the all-reduce of gradients"]),
    ("worker", "socket", "socket", &["of rank 1 waits to read a socket"]),
    ("file", "file", "file", &["the file shard"]),
    ("skips", "collective_mismatch", "skips", &["Rank 1 waits in barrier", "ranks 0, 2 wait in all_reduce"]),
    ("other_collective", "collective_mismatch", "other_collective", &["Rank 1 waits in broadcast"]),
    ("leaves", "sleep", "leaves", &["Rank 1 sleeps"]),
    ("dies", "dead_rank", "backward", &["Rank 1 has ended", "killed by SIGKILL"]),
    ("is_reaped", "dead_rank", "backward", &["Rank 1 has ended"]),
    ("spin", "spin", "spin", &["Rank 1 spins"]),
];

/// The job, and words of what is said in place of a finding.
const SLOW: [(&str, &str); 6] = [
    ("serves", "Rank 1 waits for work"),
    ("checkpoint", "Rank 1 saves a checkpoint"),
    ("sleep", "Rank 1 sleeps"),
    ("slow_loader", "of rank 1 runs at"),
    ("matmul", "Rank 1 runs at"),
    ("healthy", ""),
];

fn end(launcher: u32) {
    for pid in family(launcher) {
        _ = nix::sys::signal::kill(
            nix::unistd::Pid::from_raw(pid as i32),
            nix::sys::signal::SIGKILL,
        );
    }
}

fn check_stuck(server: &Server) {
    each(STUCK, |(name, cause, mark, words)| {
        let launcher = server.launch(name, 3);
        let rows = Rows::of_pid(launcher);
        println!("{name}: {}", rows.0[0]["text"]);
        let finding = rows.assert_finding(&format!("hang {cause}"), (JOBS, mark), words);
        assert_eq!(finding["rank"], 1, "{name}");
        match name {
            "socket" => each(
                [
                    "text",
                    "part",
                    "--duration 1s",
                    "--wait 9 --active 2 --step-timeout 2s",
                ],
                |how| check_socket(launcher, how),
            ),
            _ => end(launcher),
        }
    });
}

fn check_socket(launcher: u32, how: &str) {
    let scratch = Scratch::default();
    match how {
        "text" => {
            let text = Job::run(&mut profctl(&format!("dump --embedded --pid {launcher}")))
                .succeeded()
                .stdout;
            let (culprit, others) = (
                text.find("\nrank 1 (pid "),
                text.find("\nranks 0, 2 (pids "),
            );
            assert!(culprit.is_some() && culprit < others, "{text}");
            assert!(text.contains("| client.recv(1)"), "{text}");
        }
        // A rank that was only left out is not said to have died.
        "part" => {
            let children = format!("/proc/{launcher}/task/{launcher}/children");
            let children = std::fs::read_to_string(children).unwrap();
            let pids = Vec::from_iter(children.split(' '));
            let rows = Rows::dump(&format!("--pid {},{}", pids[0], pids[2]));
            assert!(rows.0[0]["cause"] == "missing_ranks", "{rows}");
        }
        _ => {
            let recorded =
                Job::run(&mut scratch.profctl(&format!("record --pid {launcher} {how}")));
            assert!(!recorded.stdout.contains("overlap"), "{}", recorded.stdout);
            let rows = Rows(Results::at(scratch.path("out")).rows("summary"));
            assert_eq!(
                rows.assert_finding("hang socket", (JOBS, "socket"), &[])["rank"],
                1
            );
            assert_eq!(
                rows.0.iter().filter(|row| !row["advice"].is_null()).count(),
                1,
                "{rows}"
            );
        }
    }
}

#[test]
fn the_rank_that_the_others_wait_for_is_named_and_a_slow_one_is_not_hung() {
    let server = Server::start();
    check_stuck(&server);
    each(SLOW, |(name, words)| {
        let launcher = server.launch(name, 2);
        Rows::of_pid(launcher).assert_not_stuck(name, words);
        end(launcher);
    });
}

#[test]
#[ignore = "slow: make test-hangs"]
fn a_rank_that_compiles_is_not_hung_and_eight_ranks_are_grouped() {
    let server = Server::start();
    let launcher = server.launch("compile", 2);
    Rows::of_pid(launcher).assert_not_stuck("compile", "Rank 1 compiles");
    end(launcher);
    let launcher = server.launch("worker", 8);
    let started = std::time::Instant::now();
    let text = Job::run(&mut profctl(&format!("dump --embedded --pid {launcher}")))
        .succeeded()
        .stdout;
    println!("{text}\nThe dump took {:?}.", started.elapsed());
    assert!(text.contains("\nranks 0, 2-7 (pids "), "{text}");
}
