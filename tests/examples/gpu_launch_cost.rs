//! What the library adds to a launch under 100 native or Python frames, on the CUDA stand-in, beside a CUPTI client
//! that asks for the same records and takes no stacks. It fails if a limit is passed.

use std::path::Path;
use std::process::Command;

use profd_tests::standin::{Cuda, Standin};
use profd_tests::{Finished, Job, Scratch, torch_python, workload};

const LAUNCHES: u64 = 500_000;
const ROUNDS: usize = 7;
const MOST_ADDED_NS: u64 = 500;
const MOST_ADDED_MB: f64 = 32.0;

#[derive(Default)]
struct Cost {
    /// The launching thread's CPU time for one launch, in each batch.
    launch_ns: Vec<u64>,
    /// In each burst.
    peak_kb: Vec<u64>,
}

impl Cost {
    fn add(&mut self, job: &Finished) {
        self.launch_ns
            .extend(job.logged("batch").iter().map(|batch| batch[1] / batch[0]));
        self.peak_kb.push(job.logged("VmHWM:")[0][0]);
    }

    /// The tenth percentile. A busy neighbour on the core adds more to a batch than profd does.
    fn typical_ns(&mut self) -> u64 {
        self.launch_ns.sort_unstable();
        self.launch_ns[self.launch_ns.len() / 10]
    }

    fn most_kb(&self) -> u64 {
        *self.peak_kb.iter().max().unwrap()
    }

    /// The median. The plain client's buffers pile up whenever CUPTI's own thread is kept off the CPU.
    fn typical_kb(&mut self) -> u64 {
        self.peak_kb.sort_unstable();
        self.peak_kb[self.peak_kb.len() / 2]
    }
}

/// Returns whether the limits are kept.
fn compare(standin: &Standin, frames: &str, program: &Path, arguments: &str) -> bool {
    let scratch = Scratch::default();
    let run = |command: &mut Command| {
        Job::run(
            command
                .envs(standin.variables())
                .env_remove("STANDIN_TRUTH"),
        )
        .succeeded()
    };
    let (mut plain, mut profd, mut missing) = (Cost::default(), Cost::default(), 0);
    for _ in 0..ROUNDS {
        let mut command = Command::new(program);
        command.env("CUDA_INJECTION64_PATH", standin.built("libplain_client.so"));
        plain.add(&run(command.args(arguments.split(' '))));

        let options = "--strict --gpu-only --format folded";
        profd.add(&run(&mut scratch.run_command(options, program, arguments)));
        let results = scratch.results();
        let folded = results.folded("gpu").without_lines();
        missing += LAUNCHES - folded.of("_start...burst...cudaLaunchKernel;tiny") / 100
            + results.count("gpu_records_lost");
    }
    let (plain_ns, profd_ns) = (plain.typical_ns(), profd.typical_ns());
    let added_ns = profd_ns.saturating_sub(plain_ns);
    let added_mb = profd.most_kb().saturating_sub(plain.typical_kb()) as f64 * 1024.0 / 1e6;
    println!("under 100 {frames} frames");
    println!(
        "  a launch: {plain_ns} ns with the plain client, {profd_ns} ns with profd: {added_ns} ns added, {:.2} times",
        profd_ns as f64 / plain_ns as f64
    );
    println!(
        "  the job's peak memory: at most {added_mb:.1} MB added; in kB, {:?} with the plain client and {:?} with profd",
        plain.peak_kb, profd.peak_kb
    );
    println!("  records lost or without their stack, in {ROUNDS} bursts of {LAUNCHES}: {missing}");
    added_ns <= MOST_ADDED_NS && added_mb <= MOST_ADDED_MB && missing == 0
}

fn main() {
    let standin = Standin::new(Cuda::V13);
    let script = workload("launch_burst.py");
    let kept = [
        compare(
            &standin,
            "native",
            &standin.built("scenes"),
            &format!("burst {LAUNCHES}"),
        ),
        compare(
            &standin,
            "Python",
            &torch_python(),
            &format!("{} {LAUNCHES}", script.display()),
        ),
    ];
    assert_eq!(kept, [true; 2], "a limit was passed");
}
