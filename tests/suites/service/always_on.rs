//! The always-on buffer, of daemons that see only a PID namespace of their own.

use std::collections::BTreeSet;
use std::process::Command;

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use profd_capture::model::Event;
use profd_tests::{Cgroup, Daemon, Finished, Job, Scratch, cache, eventually, now_ns, repository};
use serde_json::Value;

use crate::rig::{self, ALICE, BOB, HTTP, ON_TRAIN_STEP, ROOT, Rig};

const SENT: &str = "profd_otlp_pushes_total{result=\"sent\"}";
const DROPPED: &str = "profd_otlp_pushes_total{result=\"dropped\"}";

/// A shell that enters the namespace is noticed a little later, but its children then at once.
const ONCE_SEEN: &str = "until ./profctl record --last 1m --pid $$ -o seen --force; do :; done >/dev/null 2>&1; rm -r seen;";

fn enclosed(scratch: Scratch, config: &str) -> Rig {
    let daemon = Daemon::enclosed(&scratch, &format!("{HTTP}\n{config}"));
    Rig { daemon, scratch }
}

fn run(rig: &Rig, uid: u32, script: &str) -> Finished {
    Job::run(&mut rig.daemon.beside(uid, script))
}

fn busy_job(rig: &Rig, prelude: &str) -> Job {
    let script = format!("{prelude} {ONCE_SEEN} exec ./steps 100000 10");
    let mut job = Job::start(&mut rig.daemon.beside(ROOT, &script));
    job.go();
    job.let_run(10);
    job
}

fn names(rig: &Rig) -> BTreeSet<String> {
    let processes = rig.results("out").processes();
    processes.into_iter().map(|one| one.name).collect()
}

fn sample_times(rig: &Rig) -> Vec<u64> {
    let times = rig.results("out").events().filter_map(|event| match event {
        Event::Sample(sample) => Some(sample.time_ns),
        _ => None,
    });
    times.collect()
}

#[test]
fn a_look_back_shows_jobs_that_have_ended_and_only_to_their_owners() {
    let rig = enclosed(rig::scratch(), "[always_on]\ninterval = '1s'");
    rig.scratch
        .shell("cp steps alices; cp steps bobs; cp steps setuid; chmod u+s setuid");
    let pid = run(
        &rig,
        ALICE,
        &format!("{ONCE_SEEN} sh -c 'echo $$ >&2; exec ./alices 10 200'"),
    )
    .succeeded()
    .stderr;
    run(&rig, BOB, &format!("{ONCE_SEEN} ./bobs 5 100")).succeeded();
    run(&rig, ALICE, &format!("{ONCE_SEEN} ./setuid 5 100")).succeeded();
    let look = |uid, words: &str| {
        rig.scratch.shell("rm -rf out");
        run(
            &rig,
            uid,
            &format!("./profctl record -o out --last {words}"),
        )
    };

    look(ROOT, "5m").succeeded().said("reaches back only");
    assert!(
        ["alices", "bobs", "setuid"]
            .iter()
            .all(|&name| names(&rig).contains(name))
    );
    look(ALICE, "5m").succeeded();
    assert!(
        names(&rig).contains("alices")
            && !names(&rig).contains("bobs")
            && !names(&rig).contains("setuid")
    );

    look(ALICE, &format!("5m --pid {pid}")).succeeded();
    let stacks = rig.results("out").folded("cpu");
    // Two seconds of CPU time, at 19 Hz.
    assert!((20..=60).contains(&stacks.total()), "{stacks}");
    assert!(
        stacks.of("alices...main;train_step") + 2 >= stacks.total(),
        "{stacks}"
    );
    look(BOB, &format!("5m --pid {pid}"))
        .exited(3)
        .said("no sample");
    look(ALICE, &format!("100ms --pid {pid}"))
        .exited(3)
        .said("no sample");
    look(ALICE, "5m --active 3").exited(2).said("taken already");
}

#[test]
fn the_buffer_drops_its_oldest_and_serves_beside_a_session() {
    let config = "[always_on]\nfrequency = 200\nbuffer = '4kB'\ninterval = '200ms'";
    let rig = enclosed(rig::scratch(), config);
    let mut job = busy_job(&rig, "export SLURM_JOB_ID=7;");
    job.let_run(1);
    let start_ns = now_ns();
    let record =
        format!("./profctl record --job 7 {ON_TRAIN_STEP} --wait 1 --active 30 -o session");
    run(&rig, ROOT, &record).succeeded();
    assert_eq!(
        rig.results("session").step_numbers(),
        Vec::from_iter(1..=30)
    );
    let quiet_ns = now_ns();
    eventually(|| {
        let since_ns = now_ns() - quiet_ns;
        rig.daemon.metric("profd_buffer_seconds") * 1e9 < since_ns as f64 - 5e8
    });
    assert!(rig.daemon.metric("profd_buffer_bytes") <= 4000.0);
    job.let_run(5);
    run(&rig, ROOT, "./profctl record --last 1h --job 7 -o out")
        .succeeded()
        .said("reaches back only");
    assert!(sample_times(&rig).iter().all(|&time_ns| time_ns > start_ns));
}

#[test]
fn a_reload_turns_it_on_and_off() {
    let mut rig = enclosed(rig::scratch(), "");
    let _job = Job::start(&mut rig.daemon.beside(ROOT, "exec ./steps 100000 10 </dev/null"));
    let idle = rig.daemon.kernel_objects();
    for (config, code) in [
        ("", 1),
        ("[always_on]", 0),
        ("[always_on]\nenabled = false", 1),
    ] {
        std::fs::write(rig.scratch.path("profd.toml"), config).unwrap();
        kill(Pid::from_raw(rig.daemon.pid() as i32), Signal::SIGHUP).unwrap();
        rig.daemon.job.expect_message("reloaded");
        eventually(|| {
            let looked = run(&rig, ROOT, "./profctl record --last 1m -o out --force");
            looked.code == Some(code) && looked.stderr.contains("add [always_on]") == (code == 1)
        });
    }
    eventually(|| rig.daemon.kernel_objects() == idle);
}

/// The receiver, and a daemon that pushes to it.
fn pushing(scratch: Scratch, mode: &str) -> (Job, Rig) {
    let is_secure = scratch.path("ca.pem").exists();
    let (scheme, more) = match is_secure {
        true => (
            "https",
            "ca = 'ca.pem'\ncert = 'node7.pem'\nkey = 'node7.key'\nmax_message = '2kB'",
        ),
        false => ("http", ""),
    };
    let mut python = Command::new(cache("readers/bin/python"));
    let tool = repository().join("tests/harness/tools/otlp_receiver.py");
    let mut receiver = Job::start(
        python
            .arg("-B")
            .arg(tool)
            .arg(mode)
            .args(is_secure.then(|| scratch.path(""))),
    );
    let port = receiver.expect("port").replace("port ", "");
    let config = format!(
        "kubelet_logs = 'log'\n[always_on]\nfrequency = 99\ninterval = '300ms'\n\
         [always_on.otlp]\nendpoint = '{scheme}://127.0.0.1:{port}'\nheaders = {{ x-tenant = 'ml' }}\n{more}"
    );
    (receiver, enclosed(scratch, &config))
}

#[test]
fn profiles_are_pushed_with_their_pods_and_tried_again() {
    let (uid, id) = ("0a1b2c3d-0000-4000-8000-123456789abc", "d".repeat(64));
    let cgroup = Cgroup::new(&format!("pod{uid}.{id}"));
    let scratch = rig::scratch();
    scratch.shell(&format!(
        "mkdir -p log/containers log/pods/ml_trainer_{uid}; touch log/containers/trainer_ml_torch-{id}.log"
    ));
    let (mut receiver, rig) = pushing(scratch, "flaky");
    let job = busy_job(&rig, &cgroup.enter());
    let seen: Value = serde_json::from_str(&receiver.expect("in_other_steps")).unwrap();
    for (attribute, value) in [
        ("k8s.namespace.name", "ml"),
        ("k8s.pod.name", "trainer"),
        ("k8s.pod.uid", uid),
        ("k8s.container.name", "torch"),
        ("container.id", &id),
        ("service.name", "ml/trainer"),
    ] {
        assert!(
            seen[attribute][value].as_u64() > Some(0),
            "{attribute} in {seen}"
        );
    }
    assert_eq!(seen["headers"]["x-tenant"], "ml");
    eventually(|| rig.daemon.metric(SENT) > 0.0);
    run(
        &rig,
        ROOT,
        "./profctl record --last 1m --pod ml/trainer -o out",
    )
    .succeeded();
    assert!(
        rig.results("out")
            .processes()
            .iter()
            .all(|one| one.container_name == "torch")
    );
    drop(job);
    eventually(|| {
        std::fs::read(cgroup.path().join("cgroup.procs"))
            .unwrap()
            .is_empty()
    });
}

#[test]
fn a_receiver_that_hangs_refuses_or_has_gone_stalls_nothing() {
    for (mode, logged) in [("hang", None), ("refuse", Some("no such tenant"))] {
        let (mut receiver, mut rig) = pushing(rig::scratch(), mode);
        let _job = busy_job(&rig, "");
        eventually(|| rig.daemon.metric(DROPPED) > 0.0);
        logged.map(|text| rig.daemon.job.expect_message(text));
        assert_eq!(rig.daemon.metric(SENT), 0.0);
        run(&rig, ROOT, "./profctl record --last 5s -o out").succeeded();
        receiver.go();
        eventually(|| rig.daemon.metric(SENT) > 0.0);
        if mode == "refuse" {
            let dropped = rig.daemon.metric(DROPPED);
            drop(receiver);
            eventually(|| rig.daemon.metric(DROPPED) > dropped);
            run(&rig, ROOT, "./profctl record --last 5s -o out --force").succeeded();
        }
    }
}

#[test]
fn a_receiver_gets_a_certificate_small_messages_and_the_pause_that_it_asks_for() {
    let scratch = rig::scratch();
    rig::certificates(&scratch, "issue host IP:127.0.0.1; issue node7 DNS:node7");
    let (mut receiver, rig) = pushing(scratch, "throttle");
    let _job = Job::start(&mut rig.daemon.beside(ROOT, "exec ./steps 100000 10 </dev/null"));
    let seen: Value = serde_json::from_str(&receiver.expect("paused")).unwrap();
    assert!(seen["paused"].as_f64() >= Some(1.5), "{seen}");
    assert_eq!(seen["client"], "[b'node7']");
    receiver.go();
    eventually(|| rig.daemon.metric(SENT) > 2.0);
}

#[test]
fn a_slurm_job_is_found_after_its_end_whatever_its_cgroup_is_called() {
    let rig = enclosed(rig::scratch(), "[always_on]\nfrequency = 99");
    let (top, sluid) = (Cgroup::new("slurmstepd.scope"), "sEKNKTV3WPV500");
    let cgroup = top.path().join(sluid);
    std::fs::create_dir(&cgroup).unwrap();
    rig.scratch
        .shell("cp steps inside; cp steps bare; cp steps other");
    let task = |id, name| format!("SLURM_JOB_ID={id} sh -c '{ONCE_SEEN} ./{name} 3 100'");
    let (other, bare, inside) = (task(70, "other"), task(7, "bare"), task(7, "inside"));
    let enter = format!("echo $$ >{}/cgroup.procs", cgroup.display());
    let script = format!("{other}; {bare}; {enter}; {inside}");
    run(&rig, ROOT, &script).succeeded();
    std::fs::remove_dir(cgroup).unwrap();
    for (id, expected) in [("7", &["bare", "inside"][..]), (sluid, &["inside"])] {
        let look = format!("./profctl record --last 1m --job {id} -o out --force");
        run(&rig, ROOT, &look).succeeded();
        let mut found = names(&rig);
        found.retain(|name| ["other", "bare", "inside"].contains(&&**name));
        assert_eq!(Vec::from_iter(found), expected);
    }
}
