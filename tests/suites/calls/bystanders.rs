//! Probes reach each process of the job, hold it for a bounded time, and touch no other process.

use std::path::PathBuf;
use std::process::Command;

use nix::sys::signal::Signal;
use profd_tests::processor::NO_LANDING_PADS;
use profd_tests::{
    Job, Scratch, eventually, has_hit_a_probe, is_probed, linux_version, may_miss_first_calls,
};

use crate::{MILLISECOND, number, row};

/// The workload with a dynamic loader of its own, so that nothing else on the machine probes either.
struct Rig {
    scratch: Scratch,
    program: PathBuf,
    loader: PathBuf,
}

impl Rig {
    fn new() -> Self {
        let scratch = Scratch::default();
        scratch.shell("cp -L $(ldd /bin/sh | grep -o '/[^ ]*ld-linux[^ ]*') ld-own.so");
        let loader = scratch.path("ld-own.so");
        let flags = format!("{NO_LANDING_PADS} -Wl,-I,{}", loader.display());
        Self {
            program: scratch.compile("obeys.c", &flags),
            loader,
            scratch,
        }
    }

    fn start(&self) -> Job {
        let mut job = Job::start(&mut Command::new(&self.program));
        job.expect("done");
        job
    }

    /// Returns `profctl`, which passes on the job's input and output, and the job's pid.
    fn run(&self, options: &str) -> (Job, u32) {
        let options = format!("--strict {options}");
        let mut job = Job::start(&mut self.scratch.run_command(&options, &self.program, ""));
        let pid = answer(&mut job);
        // Nothing names this loader before the exec, at which these kernels cannot hold the job.
        if may_miss_first_calls() {
            eventually(|| is_probed(pid, &self.loader));
        }
        (job, pid)
    }

    #[track_caller]
    fn assert_untouched(&self, pid: u32) {
        let probed = [&self.program, &self.loader].map(|file| is_probed(pid, file));
        assert_eq!((probed, has_hit_a_probe(pid)), ([false; 2], false));
    }

    /// The calls that were counted, and whether that count is said to be exact.
    fn calls(&self) -> (u64, bool) {
        let rows = self.scratch.results().rows("calls");
        let row = row(&rows, "probed");
        (number(row, "count"), row["source"] == "exact")
    }
}

fn answer(job: &mut Job) -> u32 {
    let line = job.expect("done");
    line["done".len()..].trim().parse().unwrap()
}

/// Returns the pid of the process that has obeyed.
fn order(job: &mut Job, line: &str) -> u32 {
    job.tell(line);
    answer(job)
}

#[test]
fn a_job_beside_a_recorded_one_is_not_touched() {
    let rig = Rig::new();
    for options in [
        "--trace-fn probed --trace-fn keeps_the_loader_probed",
        "--step-on symbol:probed",
    ] {
        let (mut target, mut earlier) = (rig.start(), rig.start());
        let recorder = rig.scratch.start_recording(&target, options);
        let mut later = rig.start();
        for job in [&mut target, &mut earlier, &mut later] {
            order(job, "call 100");
            order(job, "threads 20");
        }
        assert!(is_probed(target.pid(), &rig.program) && has_hit_a_probe(target.pid()));
        rig.assert_untouched(earlier.pid());
        rig.assert_untouched(later.pid());
        target.finish().succeeded();
        recorder.finish().succeeded();
        match options.contains("--trace-fn") {
            true => assert_eq!(rig.calls(), (120, true)),
            false => assert_eq!(rig.scratch.results().step_numbers().len(), 120),
        }
    }
}

#[test]
fn a_job_beside_a_launched_one_is_not_touched() {
    let rig = Rig::new();
    let (mut target, pid) = rig.run("--trace-fn probed");
    let mut other = rig.start();
    order(&mut target, "call 100");
    order(&mut other, "call 100");
    assert!(is_probed(pid, &rig.program) && is_probed(pid, &rig.loader));
    rig.assert_untouched(other.pid());
    target.finish().succeeded();
    assert_eq!(rig.calls(), (100, true));
}

#[test]
fn a_rank_that_is_not_chosen_gets_no_probes_for_calls() {
    let scratch = Scratch::default();
    let library = scratch.compile_as("steps.so", "steps.c", "-DLIBRARY -shared -fPIC");
    let script = "import ctypes, os, sys; ctypes.CDLL(sys.argv[1]); \
        print('done', os.getpid(), flush=True); sys.stdin.read()";
    let mut ranks = ["0", "1"].map(|rank| {
        let mut python = Command::new("python3");
        Job::start(python.args(["-c", script]).arg(&library).env("RANK", rank))
    });
    let [chosen, other] = ranks.each_mut().map(answer);
    let options = format!("--pid {other} --ranks 0 --trace-fn train_step");
    let recorder = scratch.start_recording(&ranks[0], &options);
    assert_eq!(
        [chosen, other].map(|pid| is_probed(pid, &library)),
        [true, false]
    );
    recorder.end(Signal::SIGINT);
}

#[test]
fn a_child_that_is_not_followed_loses_its_parents_breakpoints() {
    let rig = Rig::new();
    let (mut job, parent) = rig.run("--trace-fn probed --no-children");
    order(&mut job, "call 100");
    let child = order(&mut job, "fork");
    if linux_version() >= (7, 3) {
        rig.assert_untouched(child);
    }
    eventually(|| !is_probed(child, &rig.program) && !is_probed(child, &rig.loader));
    assert!(is_probed(parent, &rig.program));
    job.finish().succeeded();
    assert_eq!(rig.calls(), (100, true));
}

#[test]
fn a_childs_first_calls_are_counted_or_the_count_is_not_exact() {
    let rig = Rig::new();
    let (mut job, _) = rig.run("--trace-fn probed");
    order(&mut job, "call 1");
    order(&mut job, "children 6");
    let finished = job.finish().succeeded();
    if may_miss_first_calls() && rig.calls() != (121, true) {
        assert!(!rig.calls().1);
        finished.said("first calls may be missing");
    } else {
        assert_eq!(rig.calls(), (121, true));
    }
}

#[test]
fn a_process_stays_probed_without_its_main_thread() {
    let rig = Rig::new();
    for change in ["leave", "exec"] {
        let (mut job, pid) = rig.run("--trace-fn probed");
        order(&mut job, "call 5");
        order(&mut job, change);
        job.expect_message("first calls may be missing");
        // A probe that leaves an instruction takes it from each process that it no longer knows.
        order(&mut job, "children 1");
        assert_eq!(order(&mut job, "call 1000"), pid);
        job.finish().succeeded();
        assert!((1005..=1025).contains(&rig.calls().0), "{:?}", rig.calls());
    }
}

#[test]
fn a_stopped_profiler_holds_the_job_for_a_second_in_all() {
    let rig = Rig::new();
    let library = (rig.scratch).compile_as("steps.so", "steps.c", "-DLIBRARY -shared -fPIC");
    let (mut job, _) = rig.run("--trace-fn probed");
    job.signal(Signal::SIGSTOP);
    order(&mut job, &format!("load {}", library.display()));
    order(&mut job, "children 3");
    order(&mut job, "call 7");
    job.signal(Signal::SIGCONT);
    let finished = job.finish().succeeded().said("held for 1 s in all");
    // In CPU time, which other load cannot stretch. The loader is passed twenty times.
    assert!(finished.logged("loaded")[0][0] < 1100 * MILLISECOND);
    let held_ns = rig.scratch.results().count("job_held_ns");
    assert_eq!(held_ns, 1000 * MILLISECOND);
    // The children went on without their probes.
    let (count, is_exact) = rig.calls();
    assert!(count >= 7 && is_exact == (count == 67), "{count}");
}
