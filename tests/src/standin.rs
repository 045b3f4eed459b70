//! Builds and runs the stand-in for the CUDA driver and CUPTI in `tests/standin`, and reads the
//! truth that it writes down. Times are `CLOCK_MONOTONIC`.

use std::ffi::OsString;
use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use serde_json::Value;
use tempfile::TempDir;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Cuda {
    /// 12.4, which must not be finalized.
    V12,
    /// 13.0.
    V13,
}

impl Cuda {
    pub const ALL: [Self; 2] = [Self::V12, Self::V13];

    fn version(self) -> (u32, u32) {
        match self {
            Self::V12 => (12, 4),
            Self::V13 => (13, 0),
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
        let (major, minor) = cuda.version();
        let nvidia = output_of(&mut Command::new(sources.join("setup/cupti.sh")));
        // Tests run from target/PROFILE/deps.
        let built = std::env::current_exe()
            .unwrap()
            .ancestors()
            .nth(2)
            .unwrap()
            .join(format!("standin/{major}"));
        fs::create_dir_all(&built).unwrap();
        let lock = File::open(&built).unwrap();
        lock.lock().unwrap();
        let mut make = Command::new("make");
        make.arg("-C")
            .arg(sources.join("standin"))
            .env_remove("MAKEFLAGS");
        make.arg(format!("NVIDIA={}/{major}.{minor}", nvidia.trim_end()));
        output_of(
            make.arg(format!("MAJOR={major}"))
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

    /// The training loop. `tests/standin/job.c` lists its options.
    pub fn job_path(&self) -> PathBuf {
        self.built.join("job")
    }

    pub fn job(&self) -> Command {
        let mut command = Command::new(self.job_path());
        command.envs(self.variables());
        command
    }

    /// What any command that leads to the stand-in needs. A Python job loads `STANDIN_DRIVER` and
    /// `STANDIN_CUPTI` with `ctypes.CDLL`, and calls what `tests/standin/standin.h` declares.
    pub fn variables(&self) -> [(&'static str, OsString); 3] {
        [
            ("STANDIN_TRUTH", self.scratch.path().join("truth").into()),
            ("STANDIN_DRIVER", self.built.join("libcuda.so.1").into()),
            ("STANDIN_CUPTI", self.cupti_path().into()),
        ]
    }

    pub fn cupti_path(&self) -> PathBuf {
        self.built
            .join(format!("cupti/libcupti.so.{}", self.cuda.version().0))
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
        other => other,
    }
}

/// Each list is in the order in which things were written down.
#[derive(Debug, Default)]
pub struct Truth {
    pub steps: Vec<TrueStep>,
    pub operations: Vec<TrueOperation>,
    pub calls: Vec<TrueCall>,
    pub cupti_calls: Vec<CuptiCall>,
    /// How long each process spent in `cuInit`.
    pub init_durations_ns: Vec<u64>,
}

#[derive(Clone, Debug)]
pub struct TrueStep {
    pub pid: u32,
    pub step: u64,
    pub start_ns: u64,
}

#[derive(Clone, Debug, PartialEq)]
pub enum TrueWork {
    /// The name is mangled.
    Kernel {
        name: String,
        grid: [u32; 3],
        block: [u32; 3],
    },
    /// The kind is a `CUpti_ActivityMemcpyKind`.
    Copy {
        kind: u32,
        bytes: u64,
    },
    Memset {
        bytes: u64,
    },
}

#[derive(Clone, Debug)]
pub struct TrueOperation {
    pub pid: u32,
    /// The step that launched it.
    pub step: Option<u64>,
    /// CUPTI made a record of it.
    pub traced: bool,
    pub correlation: u64,
    pub device: u32,
    pub stream: u32,
    pub launch_ns: u64,
    pub start_ns: u64,
    pub end_ns: u64,
    pub work: TrueWork,
}

#[derive(Clone, Debug)]
pub struct TrueCall {
    pub pid: u32,
    pub tid: u32,
    pub step: Option<u64>,
    pub traced: bool,
    pub correlation: u64,
    pub name: String,
    pub start_ns: u64,
    pub end_ns: u64,
}

#[derive(Clone, Debug)]
pub struct CuptiCall {
    pub pid: u32,
    pub time_ns: u64,
    pub name: String,
    /// The kind, domain or flag, for functions that take one.
    pub argument: u32,
}

impl Truth {
    fn add(&mut self, line: &Value) {
        let number = |key: &str| {
            line[key]
                .as_u64()
                .unwrap_or_else(|| panic!("no {key} in {line}"))
        };
        let small = |key: &str| number(key) as u32;
        let triple = |key: &str| [0, 1, 2].map(|axis| line[key][axis].as_u64().unwrap() as u32);
        let name = line["name"].as_str().unwrap_or_default().to_owned();
        let (pid, time_ns) = (small("pid"), number("time_ns"));
        let (step, traced) = (line["step"].as_u64(), line["traced"] == true);
        let work = match line["what"].as_str().unwrap() {
            "violation" => panic!("the stand-in saw something forbidden: {name}"),
            "init" => return self.init_durations_ns.push(time_ns - number("start_ns")),
            "step" => {
                return self.steps.push(TrueStep {
                    pid,
                    step: number("step"),
                    start_ns: time_ns,
                });
            }
            "cupti" => {
                return self.cupti_calls.push(CuptiCall {
                    pid,
                    time_ns,
                    name,
                    argument: small("argument"),
                });
            }
            "call" => {
                return self.calls.push(TrueCall {
                    pid,
                    tid: small("tid"),
                    step,
                    traced,
                    correlation: number("correlation"),
                    name,
                    start_ns: number("start_ns"),
                    end_ns: number("end_ns"),
                });
            }
            "kernel" => TrueWork::Kernel {
                name,
                grid: triple("grid"),
                block: triple("block"),
            },
            "copy" => TrueWork::Copy {
                kind: small("copy_kind"),
                bytes: number("bytes"),
            },
            "memset" => TrueWork::Memset {
                bytes: number("bytes"),
            },
            other => panic!("the stand-in wrote a line about {other}"),
        };
        self.operations.push(TrueOperation {
            pid,
            step,
            traced,
            correlation: number("correlation"),
            device: small("device"),
            stream: small("stream"),
            launch_ns: number("launch_ns"),
            start_ns: number("start_ns"),
            end_ns: number("end_ns"),
            work,
        });
    }

    pub fn count_cupti_calls(&self, name: &str) -> usize {
        self.cupti_calls
            .iter()
            .filter(|call| call.name == name)
            .count()
    }
}
