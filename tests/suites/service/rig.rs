//! A daemon, with root and two ordinary users as its clients.

use std::os::unix::process::CommandExt;
use std::process::Command;

use nix::sys::signal::Signal;
use profd_tests::{Daemon, Finished, Job, Results, Scratch, eventually, program, repository};
use serde_json::Value;

pub const ROOT: u32 = 0;
pub const ALICE: u32 = 61001;
pub const BOB: u32 = 61002;
pub const ON_TRAIN_STEP: &str = "--step-on symbol:train_step";
pub const HTTP: &str = "http = '127.0.0.1:0'";

pub struct Rig {
    // Dropped first, as it writes in the other.
    pub daemon: Daemon,
    pub scratch: Scratch,
}

/// With `steps`, and a `profctl` that users can reach, unlike the build directory.
pub fn scratch() -> Scratch {
    let scratch = Scratch::default();
    scratch.compile("steps.c", "");
    let profctl = program("profctl");
    scratch.shell(&format!(
        "ln '{0}' profctl || cp '{0}' profctl",
        profctl.display()
    ));
    scratch
}

/// Makes `ca.pem` with the commands of the manual, and runs `script`, which can `issue NAME SAN`.
pub fn certificates(scratch: &Scratch, script: &str) {
    let manual = std::fs::read_to_string(repository().join("docs/daemon.md")).unwrap();
    let (_, rest) = manual.split_once("```sh\nkey=").unwrap();
    let (commands, _) = rest.split_once("\nissue node1").unwrap();
    scratch.shell(&format!(
        "authority() {{\nkey={commands}\n}}\nauthority\n{script}"
    ));
}

impl Rig {
    pub fn new(config: &str) -> Self {
        Self::on(scratch(), config)
    }

    pub fn on(scratch: Scratch, config: &str) -> Self {
        let daemon = Daemon::with_config(&scratch, config);
        Self { daemon, scratch }
    }

    pub fn restart(self, signal: Signal) -> Self {
        self.daemon.job.end(signal);
        let config = std::fs::read_to_string(self.scratch.path("profd.toml")).unwrap();
        Self::on(self.scratch, &config)
    }

    /// A shell command, run here by this user.
    pub fn command(&self, uid: u32, script: &str) -> Command {
        let mut command = Command::new("sh");
        command.args(["-c", script]).uid(uid).gid(uid);
        command
            .env("PROFD_SOCKET", &self.daemon.socket)
            .current_dir(self.scratch.path(""));
        command
    }

    pub fn start(&self, uid: u32, words: &str) -> Job {
        Job::start(&mut self.command(uid, &format!("exec ./profctl {words}")))
    }

    pub fn profctl(&self, uid: u32, words: &str) -> Finished {
        self.start(uid, words).finish()
    }

    /// `steps`, waiting for its `go`.
    pub fn job(&self, uid: u32, arguments: &str) -> Job {
        let mut job = Job::start(&mut self.command(uid, &format!("exec ./steps {arguments}")));
        job.expect("ready");
        job
    }

    pub fn busy_job(&self, uid: u32) -> Job {
        let mut job = self.job(uid, "100000 10");
        job.go();
        job
    }

    pub fn detach(&self, uid: u32, job: &Job, options: &str) -> u64 {
        let words = format!("record --detach --pid {} {options}", job.pid());
        self.profctl(uid, &words)
            .succeeded()
            .stdout
            .trim_end()
            .parse()
            .unwrap()
    }

    pub fn sessions(&self, uid: u32) -> Vec<Value> {
        let json = self
            .profctl(uid, "sessions --format json")
            .succeeded()
            .stdout;
        let mut list: Value = serde_json::from_str(&json).unwrap();
        serde_json::from_value(list["rows"].take()).unwrap()
    }

    /// Returns its row once that passes the test.
    pub fn wait_for(&self, id: u64, test: impl Fn(&Value) -> bool) -> Value {
        let mut found = None;
        eventually(|| {
            found = (self.sessions(ROOT).into_iter()).find(|row| row["id"] == id && test(row));
            found.is_some()
        });
        found.unwrap()
    }

    pub fn wait_for_end(&self, id: u64) -> Value {
        self.wait_for(id, |row| !row["end_reason"].is_null())
    }

    pub fn wait_for_samples(&self, id: u64, count: u64) -> Value {
        self.wait_for(id, |row| row["samples"].as_u64() >= Some(count))
    }

    pub fn fetch(&self, uid: u32, id: u64) -> Results {
        self.profctl(uid, &format!("fetch {id} -o out{id} --force"))
            .succeeded();
        self.results(&format!("out{id}"))
    }

    pub fn results(&self, folder: &str) -> Results {
        Results::at(self.scratch.path(folder))
    }
}
