//! `--all`, inside a PID namespace of the test's own, `--cgroup` and `ps`.

use std::process::Command;

use profd_tests::standin::{Cuda, Standin};
use profd_tests::{Cgroup, Job, Scratch, profctl, program, torch_python, workload};
use serde_json::{Value, json};

/// Runs `script` in a new PID namespace, while `profctl record --all` runs there as `$PROFILER`.
fn record_all(scratch: &Scratch, options: &str, script: &str) -> String {
    let script = format!(
        "'{}' record --all --embedded -o out {options} 2>log >/dev/null & PROFILER=$!\n\
         until grep -q active log; do kill -0 $PROFILER; sleep 0.05; done\n\
         {script}\nkill $PROFILER; wait $PROFILER",
        program("profctl").display()
    );
    std::fs::write(scratch.path("inside"), script).unwrap();
    scratch.shell("unshare --pid --fork --mount-proc sh -e inside || { cat log >&2; false; }")
}

#[test]
fn all_takes_every_process_that_it_can_see_and_no_other() {
    let scratch = Scratch::default();
    scratch.compile("chains.c", "");
    let mut outside = Job::ready(scratch.compile("steps.c", ""), "100000 10");
    outside.go();
    record_all(&scratch, "--frequency 499", "./chains inner </dev/null");
    let stacks = scratch.results().folded("cpu");
    stacks
        .with("chains")
        .assert_chain("main;outer;middle;inner");
    assert_eq!(stacks.of("steps"), 0);
    assert_eq!(scratch.results().count("waits"), 0);
}

#[test]
fn five_thousand_brief_programs_leave_nothing_open() {
    let scratch = Scratch::default();
    scratch.compile("plugin.c", "-DNAME=brief -DFRAME_SIZE=8 -DMS=1");
    scratch.compile_as("last", "plugin.c", "-DNAME=last -DFRAME_SIZE=8 -DMS=1e5");
    // profd takes events in order. So once it has opened and closed `last`, it opens no earlier program.
    let script = r#"
        has_open() { ls -l /proc/$PROFILER/fd | grep -q "$1"; }
        mkdir disk; mount -t tmpfs none disk
        for round in 1 2 3 4 5; do
            tee $(seq -f "disk/$round-%g" 1000) <plugin >/dev/null; chmod +x disk/*
            for program in disk/$round-*; do $program; done
            cp last disk; disk/last & LAST=$!
            until has_open disk/last; do sleep 0.01; done
            kill $LAST; wait $LAST || true
            while has_open disk/; do sleep 0.1; done
            echo "$(ls /proc/$PROFILER/fd | wc -l) $(awk '/RssAnon/ { print $2 }' /proc/$PROFILER/status)"
        done
        umount disk || { ls -l /proc/[0-9]*/fd/* | grep disk/; false; }"#;
    let rounds = record_all(&scratch, "", script);
    let numbers = |line: &str| {
        line.split(' ')
            .map(|n| n.parse().unwrap())
            .collect::<Vec<u64>>()
    };
    let rounds: Vec<_> = rounds.lines().map(numbers).collect();
    let (second, last) = (&rounds[1], &rounds[4]);
    assert!(
        last[0] <= second[0] + 20 && last[1] <= second[1] + 8000,
        "descriptors and kB: {rounds:?}"
    );
    assert!(scratch.results().folded("cpu").of("main;entry;brief") >= 20);
}

#[test]
fn a_cgroup_is_recorded_with_its_container_whenever_a_process_joins() {
    let container = "0123456789abcdef".repeat(4);
    let (scratch, cgroup) = (
        Scratch::default(),
        Cgroup::new(&format!("{container}.scope")),
    );
    let start_inside = |words: String| {
        let mut job = Job::start(
            Command::new("sh")
                .arg("-c")
                .arg(format!("{} exec {words}", cgroup.enter())),
        );
        job.expect("ready");
        job
    };
    let mut early = start_inside(format!(
        "{} inner",
        scratch.compile("chains.c", "").display()
    ));
    let mut outside = Job::ready(scratch.compile("steps.c", ""), "100000 10");
    outside.go();
    let mut recorder =
        Job::start(&mut scratch.profctl(&format!("record --cgroup {}", cgroup.path().display())));
    recorder.expect_message("active");
    early.go();
    let late = start_inside(format!(
        "{} main_ends_after",
        scratch.compile("lives.c", "").display()
    ));
    [early, late].into_iter().for_each(|job| drop(job.finish()));
    recorder.end(nix::sys::signal::Signal::SIGINT).succeeded();

    let (results, stacks) = (scratch.results(), scratch.results().folded("cpu"));
    stacks
        .with("chains")
        .assert_chain("main;outer;middle;inner");
    stacks.with("lives").assert_chain("survivor;inner");
    assert_eq!(stacks.of("steps"), 0);
    let export = format!(
        "'{}' export out --format pprof -o profile.gz",
        program("profctl").display()
    );
    let labels = scratch.shell(&format!(
        "{export}; go tool pprof -tags -symbolize=none profile.gz"
    ));
    assert!(
        labels.contains(&format!("(  100%): {container}")),
        "{labels}"
    );
    for process in results.processes() {
        assert_eq!(process.container, container);
        assert!(process.cgroup.ends_with(".scope"));
    }
}

#[test]
fn ps_lists_python_frameworks_cuda_and_injection() {
    let standin = Standin::new(Cuda::V13);
    let start = |command: &mut Command, line: &str| {
        let mut job = Job::start(command);
        job.expect(line);
        job
    };
    let trainer = start(
        Command::new(torch_python()).arg(workload("train.py")),
        "step",
    );
    let plain = start(standin.job().args(["--wait-before", "0"]), "waiting");
    let variables = profd::gpu::environment(false).unwrap().variables;
    let prepared = start(
        standin.job().args(["--wait-before", "0"]).envs(variables),
        "waiting",
    );
    let dull = start(
        Command::new("sh").args(["-c", "echo ready; read -r _"]),
        "ready",
    );

    let listing: Value = serde_json::from_str(
        &Job::run(&mut profctl("ps --format json"))
            .succeeded()
            .stdout,
    )
    .unwrap();
    let row = |job: &Job| {
        let row = listing["rows"]
            .as_array()
            .unwrap()
            .iter()
            .find(|row| row["pid"] == job.pid());
        row.map(|row| {
            json!([
                row["python"].is_string(),
                row["framework"],
                row["cuda"],
                row["injected"]
            ])
        })
    };
    assert_eq!(row(&trainer).unwrap()[0], true);
    assert_eq!(row(&trainer).unwrap()[1], "PyTorch");
    assert_eq!(row(&plain), Some(json!([false, null, true, false])));
    assert_eq!(row(&prepared), Some(json!([false, null, true, true])));
    assert_eq!(row(&dull), None);
}
