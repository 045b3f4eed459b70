//! A `profd` on a socket of the test's own.

use std::io::Write;
use std::net::TcpStream;
use std::path::PathBuf;
use std::process::Command;

use crate::{Job, Scratch, profctl, program};

pub struct Daemon {
    pub job: Job,
    pub socket: PathBuf,
    /// Of `listen` and then of `http`, as far as it has them.
    pub addresses: Vec<String>,
}

impl Daemon {
    pub fn start(scratch: &Scratch) -> Self {
        Self::with_config(scratch, "")
    }

    pub fn with_config(scratch: &Scratch, config: &str) -> Self {
        Self::from_command(scratch, &mut Self::command(scratch, config))
    }

    /// It reads `profd.toml`, and keeps its state in `state`.
    pub fn command(scratch: &Scratch, config: &str) -> Command {
        std::fs::write(scratch.path("profd.toml"), config).unwrap();
        let mut command = Command::new(program("profd"));
        command
            .args(["--config", "profd.toml", "--state-dir", "state", "--socket"])
            .arg(scratch.path("profd.sock"))
            .current_dir(scratch.path(""));
        command
    }

    /// The same, as the last words of `wrapper`.
    pub fn under(wrapper: &[&str], scratch: &Scratch, config: &str) -> Command {
        let daemon = Self::command(scratch, config);
        let mut command = Command::new(wrapper[0]);
        command.args(&wrapper[1..]).arg(daemon.get_program());
        command
            .args(daemon.get_args())
            .current_dir(scratch.path(""));
        command
    }

    /// In a PID namespace of its own, which is then all of the machine that it can see.
    pub fn enclosed(scratch: &Scratch, config: &str) -> Self {
        let wrapper = ["unshare", "--pid", "--fork", "--mount-proc"];
        Self::from_command(scratch, &mut Self::under(&wrapper, scratch, config))
    }

    /// Its own, and not that of a wrapper.
    pub fn pid(&self) -> u32 {
        let outer = self.job.pid();
        let read = |name| std::fs::read_to_string(format!("/proc/{outer}/task/{outer}/{name}"));
        match read("comm").unwrap().trim() {
            "profd" => outer,
            _ => read("children").unwrap().trim().parse().unwrap(),
        }
    }

    /// A shell command of this user's, in its namespaces and its directory.
    pub fn beside(&self, uid: u32, script: &str) -> Command {
        let (pid, uid) = (self.pid().to_string(), uid.to_string());
        let mut command = Command::new("nsenter");
        command.args(["--target", &pid, "--pid", "--mount", "--net", "--wd"]);
        command.args(["--setuid", &uid, "--setgid", &uid, "sh", "-c", script]);
        command.env("PROFD_SOCKET", &self.socket);
        command
    }

    pub fn from_command(scratch: &Scratch, command: &mut Command) -> Self {
        let mut job = Job::start(command);
        let mut addresses = Vec::new();
        loop {
            let line = job.expect_message("");
            addresses.extend(line.split_once("address=").map(|(_, at)| at.to_owned()));
            if line.contains("listening") {
                let socket = scratch.path("profd.sock");
                return Self {
                    job,
                    socket,
                    addresses,
                };
            }
        }
    }

    /// What `/metrics` says of this name and label.
    pub fn metric(&self, name: &str) -> f64 {
        let page = self.get("/metrics");
        let value = page
            .lines()
            .find_map(|line| line.strip_prefix(name)?.strip_prefix(' '));
        value
            .unwrap_or_else(|| panic!("no {name} in {page}"))
            .parse()
            .unwrap()
    }

    /// The whole answer over HTTP.
    pub fn get(&self, path: &str) -> String {
        let mut stream = TcpStream::connect(self.addresses.last().unwrap()).unwrap();
        write!(stream, "GET {path} HTTP/1.1\r\nHost: profd\r\n\r\n").unwrap();
        std::io::read_to_string(stream).unwrap()
    }

    /// Its descriptors for BPF objects and perf events.
    pub fn kernel_objects(&self) -> usize {
        let descriptors = std::fs::read_dir(format!("/proc/{}/fd", self.pid())).unwrap();
        let links = descriptors.filter_map(|entry| entry.ok()?.path().read_link().ok());
        let names = links.map(|link| link.to_string_lossy().into_owned());
        names
            .filter(|name| {
                ["bpf", "btf", "perf_event"]
                    .iter()
                    .any(|kind| name.starts_with("anon_inode:") && name.contains(kind))
            })
            .count()
    }

    /// `profctl` as its client, in the socket's directory.
    pub fn profctl(&self, words: &str) -> Command {
        let mut command = profctl(words);
        command
            .env("PROFD_SOCKET", &self.socket)
            .current_dir(self.socket.parent().unwrap());
        command
    }
}
