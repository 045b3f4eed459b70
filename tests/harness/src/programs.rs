//! Where the programs under test are, and how the workloads are built.

use std::ffi::OsStr;
use std::fs::Permissions;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use crate::{Finished, Job, Results};

pub fn repository() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR")).parent().unwrap()
}

pub fn workload(name: &str) -> PathBuf {
    repository().join("tests/fixtures/workloads").join(name)
}

/// Such as `faults.py:12`, for the line that ends in this comment.
pub fn marked(file: &str, comment: &str) -> String {
    let text = std::fs::read_to_string(workload(file)).unwrap();
    let line = (text.lines()).position(|line| line.ends_with(&format!("  # {comment}")));
    format!("{file}:{}", line.expect(comment) + 1)
}

fn existing(path: PathBuf) -> PathBuf {
    assert!(
        path.exists(),
        "{} is missing; `make test` makes it",
        path.display()
    );
    path
}

/// `profctl` or `profd`, from the build that this test belongs to.
pub fn program(name: &str) -> PathBuf {
    let test = std::env::current_exe().unwrap();
    existing(test.ancestors().nth(2).unwrap().join(name))
}

/// Something that a script in `tests/setup` has installed.
pub fn cache(name: &str) -> PathBuf {
    let variable = |name| std::env::var_os(name).map(PathBuf::from);
    let user_cache = variable("XDG_CACHE_HOME").or_else(|| Some(variable("HOME")?.join(".cache")));
    let root =
        variable("PROFD_TEST_CACHE").unwrap_or_else(|| user_cache.unwrap().join("profd-test"));
    existing(root.join(name))
}

pub fn torch_python() -> PathBuf {
    cache("torch/bin/python")
}

/// Every build of CPython that `tests/setup/pythons.sh` found or installed.
pub fn pythons() -> Vec<String> {
    let list = std::fs::read_to_string(cache("pythons.txt")).unwrap();
    list.lines().map(str::to_owned).collect()
}

/// `profctl` with these words, which are split at spaces.
pub fn profctl(words: &str) -> Command {
    let mut command = Command::new(program("profctl"));
    command
        .args(words.split_whitespace())
        .env_remove("PROFD_SOCKET");
    command
}

/// A test's own directory, open to other users.
pub struct Scratch(tempfile::TempDir);

impl Default for Scratch {
    fn default() -> Self {
        let directory = tempfile::Builder::new()
            .prefix("profd-test-")
            .tempdir()
            .unwrap();
        std::fs::set_permissions(directory.path(), Permissions::from_mode(0o1777)).unwrap();
        Self(directory)
    }
}

impl Drop for Scratch {
    /// A rare failure may leave no other evidence.
    fn drop(&mut self) {
        if std::thread::panicking() {
            self.0.disable_cleanup(true);
            eprintln!("The test's files are kept in {}", self.0.path().display());
        }
    }
}

impl Scratch {
    pub fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    /// Runs a shell command here. `$W` is the folder of workloads.
    pub fn shell(&self, script: &str) -> String {
        let mut shell = Command::new("sh");
        shell
            .args(["-ec", script])
            .current_dir(self.0.path())
            .env("W", workload(""));
        Job::run(&mut shell).succeeded().stdout
    }

    /// Builds a C workload as release builds are, without frame pointers.
    pub fn compile(&self, source: &str, flags: &str) -> PathBuf {
        let name = source.split('.').next().unwrap();
        self.compile_as(name, source, flags)
    }

    pub fn compile_as(&self, name: &str, source: &str, flags: &str) -> PathBuf {
        let compiler = if source.ends_with(".cc") { "c++" } else { "cc" };
        self.shell(&format!(
            "{compiler} -O2 -fomit-frame-pointer -fno-optimize-sibling-calls -Wall -Wextra -Werror \
             -pthread $CPPFLAGS -o {name} \"$W/{source}\" {flags}"
        ));
        self.path(name)
    }

    /// `profctl` with its own engine, writing to [`Self::results`].
    pub fn profctl(&self, words: &str) -> Command {
        let mut command = profctl(words);
        command
            .args(["--embedded", "-o", "out", "--force"])
            .current_dir(self.0.path());
        command
    }

    /// `profctl run OPTIONS -- PROGRAM ARGUMENTS`
    pub fn run_command(
        &self,
        options: &str,
        program: impl AsRef<OsStr>,
        arguments: &str,
    ) -> Command {
        let mut command = self.profctl(&format!("run {options}"));
        command
            .arg("--")
            .arg(program)
            .args(arguments.split_whitespace());
        command
    }

    pub fn run(&self, options: &str, program: impl AsRef<OsStr>, arguments: &str) -> Finished {
        Job::run(&mut self.run_command(&format!("--strict {options}"), program, arguments))
    }

    /// Returns once `profctl record` has begun.
    pub fn start_recording(&self, job: &Job, options: &str) -> Job {
        let mut recorder =
            Job::start(&mut self.profctl(&format!("record --pid {} {options}", job.pid())));
        recorder.expect_message("profctl: ");
        recorder
    }

    pub fn record(&self, job: &Job, options: &str) -> Finished {
        self.start_recording(job, options).finish()
    }

    pub fn results(&self) -> Results {
        Results::at(self.path("out"))
    }
}
