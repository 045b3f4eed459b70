//! Builds and runs the stand-in for the CUDA driver and CUPTI in `tests/fixtures/standin`, and reads the
//! truth that it writes down.

mod truth;

use std::ffi::OsString;
use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use tempfile::TempDir;
pub use truth::{CuptiCall, TrueCall, TrueOperation, TrueStep, TrueWork, Truth};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Cuda {
    /// 11.8.
    V11,
    /// 12.4. Neither it nor 11.8 may be finalized.
    V12,
    /// 13.0.
    V13,
    /// 13.5, in which most records have grown.
    Newest,
}

impl Cuda {
    /// One that may be finalized, and one that may not.
    pub const ALL: [Self; 2] = [Self::V12, Self::V13];
    pub const EVERY_LAYOUT: [Self; 4] = [Self::V11, Self::V12, Self::V13, Self::Newest];

    /// And the version in its soname.
    fn version(self) -> (&'static str, &'static str) {
        match self {
            Self::V11 => ("11.8", "11.8"),
            Self::V12 => ("12.4", "12"),
            Self::V13 => ("13.0", "13"),
            Self::Newest => ("13.5", "13"),
        }
    }
}

/// A built stand-in, with a truth file of its own that all its processes share.
pub struct Standin {
    cuda: Cuda,
    built: PathBuf,
    scratch: TempDir,
}

impl Standin {
    /// Downloads NVIDIA's headers and compiles, if that has not been done.
    pub fn new(cuda: Cuda) -> Self {
        let sources = Path::new(env!("CARGO_MANIFEST_DIR"));
        let (version, _) = cuda.version();
        let nvidia = output_of(&mut Command::new(sources.join("setup/cupti.sh")));
        // Tests run from target/PROFILE/deps.
        let built = std::env::current_exe()
            .unwrap()
            .ancestors()
            .nth(2)
            .unwrap()
            .join(format!("standin/{version}"));
        fs::create_dir_all(&built).unwrap();
        let lock = File::open(&built).unwrap();
        lock.lock().unwrap();
        let mut make = Command::new("make");
        make.args(["-j2", "-C"])
            .arg(sources.join("fixtures/standin"))
            .env_remove("MAKEFLAGS");
        make.arg(format!("NVIDIA={}", nvidia.trim_end()));
        output_of(
            make.arg(format!("VERSION={version}"))
                .arg(format!("OUT={}", built.display())),
        );
        // Unlocked by hand, as a child that another test is forking may hold a copy.
        lock.unlock().unwrap();
        Self {
            cuda,
            built,
            scratch: tempfile::tempdir().unwrap(),
        }
    }

    /// The training loop. `tests/fixtures/standin/job.c` lists its options.
    pub fn job_path(&self) -> PathBuf {
        self.built.join("job")
    }

    /// Any of the files that `tests/fixtures/standin/Makefile` builds.
    pub fn built(&self, name: &str) -> PathBuf {
        self.built.join(name)
    }

    /// `tests/fixtures/standin/scenes.c` lists the words.
    pub fn scenes(&self, words: &str) -> Command {
        let mut command = Command::new(self.built("scenes"));
        command
            .args(words.split_whitespace())
            .envs(self.variables());
        command
    }

    pub fn job(&self) -> Command {
        let mut command = Command::new(self.job_path());
        command.envs(self.variables());
        command
    }

    /// What any command that leads to the stand-in needs. A Python job loads `STANDIN_DRIVER` and
    /// `STANDIN_CUPTI` with `ctypes.CDLL`, and calls what `tests/fixtures/standin/standin.h` declares.
    pub fn variables(&self) -> [(&'static str, OsString); 3] {
        [
            ("STANDIN_TRUTH", self.scratch.path().join("truth").into()),
            ("STANDIN_DRIVER", self.built.join("libcuda.so.1").into()),
            ("STANDIN_CUPTI", self.cupti_path().into()),
        ]
    }

    pub fn cupti_path(&self) -> PathBuf {
        self.built
            .join(format!("cupti/libcupti.so.{}", self.cuda.version().1))
    }

    /// The kind of each record that NVIDIA's own libcupti finds in a `STANDIN_DUMP` file.
    pub fn walk_with_real_cupti(&self, dump: &Path) -> Vec<u32> {
        let mut walk = Command::new(self.built.join("walk"));
        walk.stdin(File::open(dump).unwrap())
            .env_remove("LD_LIBRARY_PATH");
        output_of(&mut walk)
            .lines()
            .map(|kind| kind.parse().unwrap())
            .collect()
    }

    /// What has happened so far. Panics if the stand-in has seen a forbidden call.
    pub fn truth(&self) -> Truth {
        let text = fs::read_to_string(self.scratch.path().join("truth"))
            .expect("no job has called cuInit");
        let mut truth = Truth::default();
        for line in text
            .split_inclusive('\n')
            .filter(|line| line.ends_with('\n'))
        {
            truth.add(&serde_json::from_str(line).unwrap());
        }
        truth
    }
}

fn output_of(command: &mut Command) -> String {
    let output = command
        .stderr(Stdio::piped())
        .output()
        .unwrap_or_else(|error| panic!("{command:?}: {error}"));
    assert!(
        output.status.success(),
        "{command:?}: {}\n{}",
        output.status,
        String::from_utf8_lossy(&output.stderr)
    );
    String::from_utf8(output.stdout).unwrap()
}

/// The names of the C job's kernels, as people should see them.
pub fn demangled(name: &str) -> &str {
    match name {
        "_Z4gemmIfLi128EEvPKT_S2_PS0_i" => {
            "void gemm<float, 128>(float const*, float const*, float*, int)"
        }
        "_ZN2nn4reluEPfi" => "nn::relu(float*, int)",
        "_Z5firstIfEvPT_" => "void first<float>(float*)",
        other => other,
    }
}
