//! What the library adds to a launch under 100 frames, on the CUDA stand-in, beside a CUPTI client
//! that asks for the same records and takes no stacks. It fails if a limit is passed.

use profd_tests::standin::{Cuda, Standin};
use profd_tests::{Finished, Job, Scratch};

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

    /// The median. Buffers pile up in either job whenever CUPTI's own thread is kept off the CPU.
    fn typical_kb(&mut self) -> u64 {
        self.peak_kb.sort_unstable();
        self.peak_kb[self.peak_kb.len() / 2]
    }
}

fn main() {
    let (standin, scratch) = (Standin::new(Cuda::V13), Scratch::default());
    let scene = format!("burst {LAUNCHES}");
    let (mut plain, mut profd, mut missing) = (Cost::default(), Cost::default(), 0);
    for _ in 0..ROUNDS {
        let mut command = standin.scenes(&scene);
        command.env("CUDA_INJECTION64_PATH", standin.built("libplain_client.so"));
        plain.add(&Job::run(command.env_remove("STANDIN_TRUTH")).succeeded());

        let mut command = scratch.run_command(
            "--strict --gpu-only --format folded",
            standin.built("scenes"),
            &scene,
        );
        profd.add(&Job::run(&mut command).succeeded());
        let results = scratch.results();
        missing += LAUNCHES
            - results
                .folded("gpu")
                .of("main...burst;cudaLaunchKernel;tiny")
                / 100
            + results.count("gpu_records_lost");
    }
    let (plain_ns, profd_ns) = (plain.typical_ns(), profd.typical_ns());
    let (added_ns, added_mb) = (
        profd_ns.saturating_sub(plain_ns),
        profd.typical_kb().saturating_sub(plain.typical_kb()) as f64 * 1024.0 / 1e6,
    );
    println!(
        "a launch: {plain_ns} ns with the plain client, {profd_ns} ns with profd: {added_ns} ns added, {:.2} times",
        profd_ns as f64 / plain_ns as f64
    );
    println!(
        "the job's peak memory: {added_mb:.1} MB added; in kB, {:?} with the plain client and {:?} with profd",
        plain.peak_kb, profd.peak_kb
    );
    println!("records lost or without their stack, in {ROUNDS} bursts of {LAUNCHES}: {missing}");
    assert!(
        added_ns <= MOST_ADDED_NS && added_mb <= MOST_ADDED_MB && missing == 0,
        "a limit was passed"
    );
}
