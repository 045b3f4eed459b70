//! What recording a running PyTorch job costs, and how right the results are.
//!
//! The arguments are a script and its options. It must print a line for each step that starts
//! with `step ` and ends with the monotonic clock, or with `wall` and the step's milliseconds.

use std::process::Command;
use std::time::{Duration, Instant};

use nix::sys::signal::Signal;
use profd_tests::{Job, Scratch, program, torch_python, workload};
use profd_trace::model::Event;

const RUNS: usize = 5;

fn now_ns() -> u64 {
    Duration::from(nix::time::ClockId::CLOCK_MONOTONIC.now().unwrap()).as_nanos() as u64
}

fn print_spread(what: &str, unit: &str, mut values: Vec<f64>) {
    values.sort_by(f64::total_cmp);
    let (low, middle, high) = (
        values[0],
        values[values.len() / 2],
        values[values.len() - 1],
    );
    println!("{what:<52} {middle:8.2} {unit} ({low:.2} to {high:.2})");
}

/// The length of each step, by the job's own log.
fn logged_step_ns(log: &str) -> Vec<f64> {
    let steps: Vec<_> = log
        .lines()
        .filter(|line| line.starts_with("step "))
        .collect();
    let last = |line: &&str| line.rsplit(' ').next().unwrap().parse::<f64>().unwrap();
    match steps[0].contains(" wall ") {
        true => steps.iter().map(|line| last(line) * 1e6).collect(),
        false => steps
            .windows(2)
            .map(|pair| last(&pair[1]) - last(&pair[0]))
            .collect(),
    }
}

fn main() {
    let mut script: Vec<_> = std::env::args()
        .skip(1)
        .filter(|word| word != "--bench")
        .collect();
    if script.is_empty() {
        script.push(workload("train.py").display().to_string());
    }
    let scratch = Scratch::default();
    let mut job = Job::start(Command::new(torch_python()).args(&script));
    job.expect("step 3 ");

    let (mut first_sample, mut to_exit, mut peak, mut kept) = (vec![], vec![], vec![], vec![]);
    for _ in 0..RUNS {
        let start_ns = now_ns();
        scratch.record(&job, "--duration 1").succeeded();
        let first_ns = scratch.results().events().find_map(|event| match event {
            Event::Sample(sample) => Some(sample.time_ns),
            _ => None,
        });
        first_sample.push((first_ns.unwrap() - start_ns) as f64 / 1e9);

        scratch
            .record(&job, "--wait 2 --warmup 3 --active 6")
            .succeeded();
        let (exit_ns, steps) = (now_ns(), scratch.results().steps());
        to_exit.push((exit_ns - steps[5].end_ns) as f64 / 1e9);
        kept.push(
            steps
                .iter()
                .map(|step| (step.end_ns - step.start_ns) as f64)
                .collect::<Vec<_>>(),
        );
        // The job is still running, so the children that have been waited for are all profctl.
        let usage = nix::sys::resource::getrusage(nix::sys::resource::UsageWho::RUSAGE_CHILDREN);
        peak.push(usage.unwrap().max_rss() as f64 / 1024.0);
    }
    let started = Instant::now();
    scratch.record(&job, "--duration 20").succeeded();
    let results = scratch.results();
    let size = results
        .directory
        .join("capture.profd")
        .metadata()
        .unwrap()
        .len();

    let logged = logged_step_ns(&job.end(Signal::SIGTERM).stdout);
    // The log does not say which six steps were kept, so take those that fit best.
    let worst_error = |steps: &Vec<f64>| {
        let error = |run: &[f64]| {
            run.iter()
                .zip(steps)
                .map(|(a, b)| (b / a - 1.0).abs())
                .fold(0.0, f64::max)
        };
        100.0
            * logged
                .windows(steps.len())
                .map(error)
                .fold(f64::MAX, f64::min)
    };
    println!(
        "{} on {}, median and range of {RUNS} runs",
        program("profctl").display(),
        script.join(" ")
    );
    print_spread("command to first sample", "s", first_sample);
    print_spread(
        "end of the last step to exit, results written",
        "s",
        to_exit,
    );
    print_spread("peak memory of profctl with its engine", "MiB", peak);
    print_spread(
        "worst of six steps against the job's log",
        "%",
        kept.iter().map(worst_error).collect(),
    );
    let samples = results.count("samples");
    println!(
        "in {:.0} s: {samples} samples, {} lost, {:.2}% reach the root, {:.1}% recovered, {} kB",
        started.elapsed().as_secs_f64(),
        results.count("samples_lost"),
        100.0 * results.complete_share(),
        100.0 * results.count("stacks_recovered") as f64 / samples as f64,
        size / 1000
    );
}
