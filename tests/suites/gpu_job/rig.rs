//! A stand-in, and a directory for results.

use std::collections::BTreeMap;
use std::process::Command;

use profd_capture::model::{Event, GpuOp, GpuWork};
use profd_tests::standin::{Cuda, Standin, TrueWork, demangled};
use profd_tests::{Finished, Job, Scratch, eventually};

pub struct Rig {
    pub standin: Standin,
    pub scratch: Scratch,
}

impl Default for Rig {
    fn default() -> Self {
        Self::with(Cuda::V13)
    }
}

impl Rig {
    pub fn with(cuda: Cuda) -> Self {
        Self {
            standin: Standin::new(cuda),
            scratch: Scratch::default(),
        }
    }

    pub fn run_command(&self, options: &str, scenes: &str) -> Command {
        let mut command = self
            .scratch
            .run_command(options, self.standin.built("scenes"), scenes);
        command.envs(self.standin.variables());
        command
    }

    pub fn run(&self, options: &str, scenes: &str) -> Finished {
        Job::run(&mut self.run_command(&format!("--strict {options}"), scenes))
    }

    /// The arguments with which `python3` runs `program`. It has the stand-in as `cuda`, and `load`
    /// gives any other of the stand-in's libraries.
    pub fn python_arguments(&self, program: &str) -> [String; 2] {
        let built = self.standin.built("");
        let start = format!(
            "import ctypes, os
def load(name): return ctypes.CDLL(os.path.join({built:?}, name))
cuda = ctypes.CDLL(os.environ['STANDIN_CUPTI'])
"
        );
        ["-c".into(), start + program]
    }

    pub fn python_command(&self, program: &str) -> Command {
        let mut command = self.scratch.run_command("--strict", "python3", "");
        command
            .args(self.python_arguments(program))
            .envs(self.standin.variables());
        command
    }

    /// Starts `program` as after `profctl env`, and waits until it prints `ready`.
    pub fn prepared_python(&self, program: &str) -> Job {
        let mut command = Command::new("python3");
        command
            .arg("-u")
            .args(self.python_arguments(program))
            .envs(self.standin.variables());
        start(command.envs(profd::gpu::environment(false).unwrap().variables))
    }

    /// Starts these scenes after `ready`, as after `profctl env`.
    pub fn prepared(&self, scenes: &str) -> Job {
        let variables = profd::gpu::environment(false).unwrap().variables;
        start(
            self.standin
                .scenes(&format!("ready 0 {scenes}"))
                .envs(variables),
        )
    }

    pub fn operations(&self) -> Vec<GpuOp> {
        let events = self.scratch.results().events();
        Vec::from_iter(events.filter_map(|event| match event {
            Event::GpuOp(op) => Some(op),
            _ => None,
        }))
    }

    /// The time of each kernel's runs, as the stand-in wrote it down.
    pub fn true_kernel_ns(&self) -> BTreeMap<String, u64> {
        let mut sums = BTreeMap::new();
        for operation in self.standin.truth().operations {
            if let TrueWork::Kernel { name, .. } = &operation.work {
                *sums.entry(demangled(name).into()).or_default() +=
                    operation.end_ns - operation.start_ns;
            }
        }
        sums
    }

    /// For scenes that name each kernel after its caller: every caller has exactly its own time.
    pub fn assert_callers_have_their_time(&self) {
        let (folded, truth) = (self.scratch.results().folded("gpu"), self.true_kernel_ns());
        assert!(!truth.is_empty());
        for (name, &total_ns) in &truth {
            assert_eq!(
                folded.of(&format!("{name}...cudaLaunchKernel")),
                total_ns,
                "{name}:\n{}",
                folded.with(name)
            );
            assert_eq!(
                folded.of(&format!("{name}...cudaLaunchKernel;{name}")),
                total_ns,
                "{name}"
            );
        }
        assert_eq!(folded.total(), truth.values().sum::<u64>());
    }

    pub fn await_cupti_call(&self, name: &str, count: usize) {
        eventually(|| self.standin.truth().count_cupti_calls(name) >= count);
    }

    /// Waits until the library has turned on all that it records.
    pub fn await_tracing(&self, windows: usize) {
        self.await_cupti_call("cuptiActivityEnableAndDump", windows);
    }
}

pub fn start(command: &mut Command) -> Job {
    let mut job = Job::start(command);
    job.expect("ready");
    job
}

pub fn kernel_name(op: &GpuOp) -> &str {
    match &op.work {
        GpuWork::Kernel { name, .. } => name,
        _ => "",
    }
}
