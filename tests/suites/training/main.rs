//! The README's first command on real training stacks, against each job's own log.
//! `make test-stacks` also runs the tests that are ignored here.

mod journal;

use std::process::Command;
use std::sync::{Mutex, PoisonError};

use nix::sys::signal::Signal;
use profd_capture::proto::Process;
use profd_tests::{Job, Results, Scratch, profctl, repository};

use crate::journal::Journal;

const PHASE_TOLERANCE: f64 = 0.1;

/// The jobs take every CPU of a small machine.
static ONE_AT_A_TIME: Mutex<()> = Mutex::new(());

#[derive(Clone, Copy)]
struct Stack {
    /// As `launch.sh` knows it.
    name: &'static str,
    ranks: usize,
    /// The phases whose timers also hold collectives, which profd calls communication.
    communicates_in: &'static [&'static str],
}

fn alone(name: &'static str) -> Stack {
    Stack {
        name,
        ranks: 1,
        communicates_in: &[],
    }
}

fn distributed(name: &'static str, communicates_in: &'static [&'static str]) -> Stack {
    Stack {
        name,
        ranks: 2,
        communicates_in,
    }
}

fn record(stack: Stack, scratch: &Scratch) -> Journal {
    let _turn = ONE_AT_A_TIME.lock().unwrap_or_else(PoisonError::into_inner);
    let mut launch = Command::new(repository().join("tests/suites/training/launch.sh"));
    let mut job = Launched(Some(Job::start(
        launch.arg(stack.name).env("TMPDIR", scratch.path("")),
    )));
    let running = job.0.as_mut().unwrap();
    (0..stack.ranks).for_each(|_| _ = running.expect("ready "));
    let options = "--wait 2 --warmup 3 --active 6";
    scratch.record(running, options).succeeded();
    // So that the log has the end of the last step that was kept.
    let recorded_ns = profd_tests::now_ns();
    for _ in 0..2 * stack.ranks {
        while journal::last_number(&running.expect("step ")) < recorded_ns {}
    }
    Journal::new(job.0.take().unwrap().end_group(Signal::SIGTERM))
}

/// torchrun puts its workers in groups of their own, so it must be the one to end them.
struct Launched(Option<Job>);

impl Drop for Launched {
    fn drop(&mut self) {
        self.0.take().map(|job| job.end_group(Signal::SIGTERM));
    }
}

fn off_by(found: f64, truth: f64) -> f64 {
    found / truth - 1.0
}

/// Each process that the job says is a rank has that rank and steps 5 to 10, and no launcher has a rank.
fn check_ranks(results: &Results, journal: &Journal, stack: Stack) {
    let rows = results.rows("steps");
    assert_eq!(rows.len(), 6 * stack.ranks);
    for (pid, rank) in journal.ranks() {
        let own = rows.iter().filter(|row| row["pid"] == pid);
        let found = own.map(|row| (row["step"].as_u64().unwrap(), row["rank"].as_u64()));
        assert_eq!(
            Vec::from_iter(found),
            Vec::from_iter((5..=10).map(|step| (step, rank)))
        );
    }
    let processes = results.processes();
    for process in processes.iter().filter(|one| one.rank.is_some()) {
        // The helpers that a rank starts have its rank.
        let parent = |one: &&Process| processes.iter().find(|other| other.pid == one.parent_pid);
        let mut lineage = std::iter::successors(Some(process), parent);
        let rank = lineage.find_map(|one| journal.ranks().get(&one.pid.into()).copied());
        assert_eq!(rank, Some(process.rank.map(u64::from)), "{process:?}");
    }
}

/// Returns each kept step's pid and span.
fn check_steps(results: &Results, journal: &Journal) -> Vec<(u64, u64, u64)> {
    let (processes, mut spans) = (results.processes(), Vec::new());
    let mut numbers = std::collections::BTreeSet::new();
    for step in results.steps() {
        let process = processes.iter().find(|one| one.id == step.process).unwrap();
        let pid = process.pid.into();
        let [first, last] = [step.start_ns, step.end_ns].map(|at| journal.step_ending_at(pid, at));
        assert_eq!(last, first + 1, "{step:?} is not one of the job's steps");
        numbers.insert((step.number, last));
        spans.push((pid, step.start_ns, step.end_ns));
    }
    assert_eq!(
        numbers.len(),
        6,
        "the ranks kept different iterations: {numbers:?}"
    );
    spans
}

fn check_phases(
    results: &Results,
    journal: &Journal,
    stack: Stack,
    spans: &[(u64, u64, u64)],
    problems: &mut Vec<String>,
) {
    let rows = results.rows("summary");
    let found = |phase: &str| {
        let row = (rows.iter()).find(|row| row["kind"] == "anatomy" && row["name"] == phase);
        row.map_or(0.0, |row| row["step_ns"].as_f64().unwrap())
    };
    let timers = |phase: &str| {
        journal
            .time_in(phase, spans)
            .map(|ns| ns / spans.len() as f64)
    };
    let timed = |phase: &str| timers(phase)[0];
    let mut compare = |name: &str, found: f64, least: f64, most: f64| {
        let figures = format!(
            "{name}: {:.1} ms, and by the job's timers {:.1} to {:.1} ms",
            found / 1e6,
            least / 1e6,
            most / 1e6,
        );
        println!("  {figures}");
        let is_close =
            off_by(found, least) >= -PHASE_TOLERANCE && off_by(found, most) <= PHASE_TOLERANCE;
        problems.extend((!is_close).then_some(figures));
    };
    for phase in ["forward", "backward", "optimizer", "evaluation"] {
        let [wall_ns, cpu_ns] = timers(phase);
        match stack.communicates_in.contains(&phase) {
            _ if phase == "evaluation" && stack.name != "hf_trainer" => {
                assert_eq!(found(phase), 0.0)
            }
            // Collectives run on Gloo's threads, so what this one computes belongs to the phase.
            true => compare(
                &format!("{phase} less its collectives"),
                found(phase),
                cpu_ns,
                wall_ns,
            ),
            false => compare(phase, found(phase), wall_ns, wall_ns),
        }
    }
    if !stack.communicates_in.is_empty() {
        let phases = || stack.communicates_in.iter().copied();
        let together = phases().chain(["communication"]).map(found).sum();
        let name = format!("{} and communication", stack.communicates_in.join(", "));
        let wall_ns = phases().map(timed).sum();
        compare(&name, together, wall_ns, wall_ns);
    }
}

/// The jobs are healthy, but a checkpoint takes as long as the disk makes it.
fn check_findings(
    results: &Results,
    journal: &Journal,
    spans: &[(u64, u64, u64)],
    problems: &mut Vec<String>,
) {
    let saving_ns = journal.time_in("checkpoint", spans)[0];
    let whole_ns: u64 = spans
        .iter()
        .map(|(_, start_ns, end_ns)| end_ns - start_ns)
        .sum();
    let mut findings = results.rows("summary");
    let says_none = findings.iter().any(|row| row["kind"] == "no_findings");
    findings.retain(|row| row["finding"].is_u64());
    if findings.is_empty() && !says_none {
        problems.push("the summary does not say that there is no finding".into());
    }
    for row in &findings {
        let ns = row["step_ns"].as_f64().unwrap() * spans.len() as f64;
        if row["cause"] != "checkpoint" || off_by(ns, saving_ns).abs() > PHASE_TOLERANCE {
            problems.push(format!(
                "a false finding; checkpoints took {saving_ns} ns: {row}"
            ));
        }
    }
    if findings.is_empty() && saving_ns > 0.1 * whole_ns as f64 {
        problems.push(format!("checkpoints of {saving_ns} ns have no finding"));
    }
}

fn check(stack: Stack) {
    let scratch = Scratch::default();
    let journal = record(stack, &scratch);
    let (results, mut problems) = (scratch.results(), Vec::new());
    println!("{}:", stack.name);
    check_ranks(&results, &journal, stack);
    let spans = check_steps(&results, &journal);
    check_phases(&results, &journal, stack, &spans, &mut problems);
    check_findings(&results, &journal, &spans, &mut problems);
    let summary = Job::run(profctl("report").arg(&results.directory)).stdout;
    assert!(problems.is_empty(), "{}\n{summary}", problems.join("\n"));
}

#[test]
fn lightning() {
    check(alone("lightning_fit"));
}

#[test]
fn deepspeed_zero_2() {
    check(distributed("zero2", &["backward", "optimizer"]));
}

#[test]
#[ignore = "slow: make test-stacks"]
fn deepspeed_zero_1() {
    check(distributed("zero1", &["backward", "optimizer"]));
}

#[test]
#[ignore = "slow: make test-stacks"]
fn deepspeed_zero_3() {
    check(distributed("zero3", &["forward", "backward", "optimizer"]));
}

#[test]
#[ignore = "slow: make test-stacks"]
fn hugging_face_trainer() {
    check(alone("hf_trainer"));
}

#[test]
#[ignore = "slow: make test-stacks"]
fn accelerate() {
    check(distributed("accelerate_loop", &["backward"]));
}

#[test]
#[ignore = "slow: make test-stacks"]
fn fsdp2() {
    check(distributed("fsdp2", &["forward", "backward"]));
}

#[test]
#[ignore = "slow: make test-stacks"]
fn torch_compile() {
    check(alone("compiled"));
}

#[test]
#[ignore = "slow: make test-stacks"]
fn ddp_by_torchrun() {
    check(distributed("ddp", &["backward"]));
}

#[test]
#[ignore = "slow: make test-stacks"]
fn ddp_by_spawn() {
    check(distributed("ddp_spawn", &["backward"]));
}
