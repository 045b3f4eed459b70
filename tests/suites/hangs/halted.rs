//! Jobs that a signal, a debugger or a freezer holds.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use nix::sys::signal::Signal;
use profd_tests::{Job, Scratch, eventually};

use crate::rig::{Rows, each, python_job, threads};

const PLACE: (&str, &str) = ("hangs.py", "spin");

fn has_state(job: &Job, state: char) -> bool {
    threads(job.pid()).all(|thread| thread.1 == state)
}

#[test]
fn a_stopped_job_is_not_said_to_sleep_and_stays_stopped() {
    let (job, scratch) = (python_job("python3", "spin"), Scratch::default());
    job.signal(Signal::SIGSTOP);
    eventually(|| has_state(&job, 'T'));
    let rows = Rows::of_pid(job.pid());
    rows.assert_finding("stopped signal", PLACE, &["SIGCONT"]);
    assert_eq!(rows.thread(job.pid())["state"], "stopped");

    let recorded = scratch
        .record(&job, "--duration 0.5s")
        .exited(3)
        .said("the target is stopped");
    assert!(!format!("{}{}", recorded.stdout, recorded.stderr).contains("slept"));
    Rows(scratch.results().rows("summary")).assert_finding("stopped signal", PLACE, &[]);
    assert!(has_state(&job, 'T'));
}

#[test]
fn a_debugger_is_named() {
    let job = python_job("python3", "spin");
    let script = "import ctypes, os, sys\npid = int(sys.argv[1])\nassert ctypes.CDLL(None).ptrace(16, pid, 0, 0) == 0\n\
                  os.waitpid(pid, 0)\nprint('ready', flush=True)\ninput()";
    let mut debugger =
        Job::start(Command::new("python3").args(["-c", script, &job.pid().to_string()]));
    debugger.expect("ready");
    let words = format!("Process {} traces it", debugger.pid());
    Rows::of_pid(job.pid()).assert_finding("stopped debugger", PLACE, &[&words]);
}

/// A cgroup of the test's own, which is thawed and removed when the test is over.
struct Freezer {
    folder: PathBuf,
    /// The file that freezes it, and the words that do and undo that.
    switch: [&'static str; 3],
}

impl Drop for Freezer {
    fn drop(&mut self) {
        _ = fs::write(self.folder.join(self.switch[0]), self.switch[2]);
        let members = fs::read_to_string(self.folder.join("cgroup.procs")).unwrap_or_default();
        _ = fs::write(self.folder.with_file_name("cgroup.procs"), members);
        _ = fs::remove_dir(&self.folder);
    }
}

#[test]
fn a_frozen_cgroup_in_each_hierarchy() {
    let unified = (
        "cgroup.controllers",
        ["cgroup.freeze", "1", "0"],
        ["cgroup.events", "frozen 1"],
    );
    let older = (
        "tasks",
        ["freezer.state", "FROZEN", "THAWED"],
        ["freezer.state", "FROZEN"],
    );
    let mounts = [("", unified), ("unified", unified), ("freezer", older)];
    let mounts = mounts.map(|(mount, how)| (Path::new("/sys/fs/cgroup").join(mount), how));
    let mounts = Vec::from_iter(
        mounts
            .into_iter()
            .filter(|(root, how)| root.join(how.0).exists()),
    );
    assert!(!mounts.is_empty());
    each(mounts, |(root, (_, switch, [file, words]))| {
        let job = python_job("python3", "spin");
        let folder = root.join(format!("profd-test-{}", job.pid()));
        fs::create_dir(&folder).unwrap();
        let freezer = Freezer { folder, switch };
        fs::write(freezer.folder.join("cgroup.procs"), job.pid().to_string()).unwrap();
        fs::write(freezer.folder.join(switch[0]), switch[1]).unwrap();
        eventually(|| {
            fs::read_to_string(freezer.folder.join(file))
                .unwrap()
                .contains(words)
        });
        let rows = Rows::dump(&format!("--cgroup {}", freezer.folder.display()));
        rows.assert_finding("stopped freezer", PLACE, &[]);
        assert_eq!(rows.thread(job.pid())["state"], "frozen");
    });
}
