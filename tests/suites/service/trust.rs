//! Each test tries something that is forbidden.

use std::io::{Read, Write};
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;

use nix::sys::signal::Signal;
use profd_capture::model::{Event, FrameKind};
use profd_tests::{Job, eventually, linux_version};

use crate::rig::{ALICE, BOB, HTTP, ON_TRAIN_STEP, ROOT, Rig};

#[test]
fn anothers_session_cannot_be_seen_or_touched() {
    let rig = Rig::new(HTTP);
    let job = rig.busy_job(ALICE);
    let id = rig.detach(ALICE, &job, "");
    let verbs = [
        "stop",
        "pause",
        "resume",
        "remove",
        "fetch",
        "report --session",
    ];
    for verb in verbs {
        let refused = rig.profctl(BOB, &format!("{verb} {id}")).exited(1);
        let absent = rig.profctl(BOB, &format!("{verb} 9")).exited(1);
        assert_eq!(refused.stderr, absent.stderr.replace('9', "1"));
        assert_eq!(refused.stdout, "");
    }
    assert!(rig.sessions(BOB).is_empty());
    let read = Job::run(&mut rig.command(BOB, "cat state/sessions/1.profd"));
    read.exited(1).said("Permission denied");
    assert_eq!(rig.wait_for_samples(id, 1)["state"], "running");
    assert_eq!(
        rig.daemon.metric("profd_refusals_total{reason=\"rights\"}"),
        6.0
    );
    rig.profctl(ROOT, &format!("stop {id}")).succeeded();

    let log = rig.daemon.job.end(Signal::SIGTERM).succeeded().stderr;
    let count = |start: String| log.lines().filter(|line| line.contains(&start)).count();
    assert_eq!(count(format!("refused uid={BOB}")), verbs.len(), "{log}");
    assert_eq!(count(format!("allowed uid={ALICE}")), 1, "{log}");
}

#[test]
fn only_a_process_that_the_caller_could_trace_is_recorded() {
    let rig = Rig::new("");
    rig.scratch.shell(&format!(
        "cp steps setgid; chown {ALICE}:{BOB} setgid; chmod g+s setgid; cp steps unreadable; chmod 111 unreadable"
    ));
    let programs = [
        (BOB, "steps"),
        (ROOT, "steps"),
        (ALICE, "setgid"),
        (ALICE, "unreadable"),
    ];
    for (uid, program) in programs {
        let mut job = Job::start(&mut rig.command(uid, &format!("exec ./{program} 1 1")));
        job.expect("ready");
        for options in ["", "--detach", "--last 1m"] {
            let words = format!("record --pid {} {options}", job.pid());
            rig.profctl(ALICE, &words)
                .exited(1)
                .said("another user, or is protected");
        }
    }
    for target in ["--all", "--cgroup /", "--pod a/b", "--all --last 1m"] {
        rig.profctl(ALICE, &format!("record {target}"))
            .exited(1)
            .said("for root");
    }
    assert!(rig.sessions(ROOT).is_empty());
    assert_eq!(rig.scratch.shell("ls state/sessions"), "last-id\n");
}

#[test]
fn the_configured_group_records_any_process_but_sees_only_its_own_sessions() {
    let rig = Rig::new("group = 'daemon'");
    let group = nix::unistd::Group::from_name("daemon").unwrap().unwrap();
    let job = rig.busy_job(BOB);
    let id = rig.detach(BOB, &job, "");
    let member = |words: String| {
        Job::run(
            rig.command(ALICE, &format!("./profctl {words}"))
                .gid(group.gid.as_raw()),
        )
    };
    member(format!("record --pid {} -d 0.5", job.pid())).succeeded();
    member(format!("fetch {id}")).exited(1).said("no session");
}

#[test]
fn a_capture_has_no_kernel_address_and_goes_only_where_its_user_may_write() {
    let rig = Rig::new("");
    rig.scratch.shell("mkdir -m 755 roots");
    let job = Job::start(&mut rig.command(ALICE, "exec cat /dev/zero >/dev/null"));
    let record = format!("record --pid {} -d 0.5 -o", job.pid());
    rig.profctl(ALICE, &format!("{record} roots"))
        .exited(1)
        .said("Permission denied");
    rig.profctl(ALICE, &format!("{record} out")).succeeded();
    let mut kernel_frames = 0;
    for event in rig.results("out").events() {
        let Event::Sample(sample) = event else {
            continue;
        };
        for frame in sample
            .stack
            .iter()
            .filter(|frame| frame.kind == FrameKind::Kernel)
        {
            assert!(
                frame.offset == 0 && !frame.function.contains("ffff"),
                "{frame:?}"
            );
            kernel_frames += 1;
        }
    }
    assert!(kernel_frames > 0);
}

#[test]
fn clients_that_stall_flood_or_send_too_much_affect_only_themselves() {
    let rig = Rig::new(&format!(
        "{HTTP}\n[limits]\nfrequency = 5000\nsessions_per_user = 2"
    ));
    let mut job = rig.busy_job(ALICE);
    let mut stalled = rig.start(
        ALICE,
        &format!("record --pid {} -F 5000 -o stalled", job.pid()),
    );
    stalled.expect_message("active");
    stalled.signal(Signal::SIGSTOP);

    let flood = "import socket, sys
held = [socket.socket(socket.AF_UNIX) for _ in range(200)]
for one in held: one.connect('profd.sock')
print('flooded', flush=True); sys.stdin.read()";
    let mut flooder = Job::start(
        rig.command(BOB, "exec /usr/bin/python3 -c \"$0\"")
            .arg(flood),
    );
    flooder.expect("flooded");
    let refused = "profd_refusals_total{reason=\"connections\"} 166\n";
    eventually(|| rig.daemon.get("/metrics").contains(refused));
    rig.profctl(BOB, "sessions").exited(1);

    let mut garbled = UnixStream::connect(&rig.daemon.socket).unwrap();
    let _ = garbled.write_all(&[0xff; 4096]);
    let _ = garbled.read_to_end(&mut Vec::new());
    let oversized = format!("record --pid {} --ranks 0-500000", job.pid());
    rig.profctl(ALICE, &oversized).exited(1).said("too large");

    let words = format!(
        "record --pid {} {ON_TRAIN_STEP} --wait 1 --active 6 -o out",
        job.pid()
    );
    rig.profctl(ALICE, &words).succeeded();
    assert_eq!(rig.results("out").step_numbers(), [1, 2, 3, 4, 5, 6]);
    job.let_run(1);

    flooder.finish().succeeded();
    stalled.end(Signal::SIGKILL);
    eventually(|| rig.sessions(ROOT).is_empty());
    rig.profctl(BOB, "sessions").succeeded();
}

#[test]
fn a_users_probes_cannot_slow_the_others_without_bound() {
    const HITS: &str = "profd_bystander_hits_total";
    let rig = Rig::new(&format!("{HTTP}\n[limits]\nbystander_hits = 10"));
    // Or the probe in the dynamic loader would count all that starts on this machine.
    rig.scratch.compile("steps.c", "-static");
    let run = |uid, steps: u32| {
        drop(Job::run(&mut rig.command(uid, &format!("./steps {steps} 0"))).succeeded())
    };
    let (alices, bobs) = (rig.job(ALICE, "1 1"), rig.job(BOB, "1 1"));
    let id = rig.detach(ALICE, &alices, ON_TRAIN_STEP);
    run(ALICE, 500);
    run(BOB, 1);
    if linux_version() >= (6, 10) {
        // The probes are in their targets alone, so there is nothing to count.
        run(BOB, 5000);
        rig.profctl(ALICE, &format!("stop {id}")).succeeded();
        assert_ne!(rig.wait_for_end(id)["state"], "failed");
        return assert_eq!(rig.daemon.metric(HITS), 0.0);
    }
    eventually(|| rig.daemon.metric(HITS) >= 1.0);
    assert_eq!(rig.daemon.metric(HITS), 1.0);
    assert_eq!(rig.wait_for(id, |_| true)["state"], "running");

    run(BOB, 5000);
    let row = rig.wait_for_end(id);
    assert!(
        row["message"]
            .as_str()
            .unwrap()
            .contains("`bystander_hits` of 10"),
        "{row}"
    );
    rig.profctl(ALICE, &format!("record --pid {}", alices.pid()))
        .exited(1)
        .said("slowed processes that are not recorded");

    // Root is bound too, and its own other processes are bystanders.
    let id = rig.detach(ROOT, &alices, ON_TRAIN_STEP);
    run(ROOT, 5000);
    assert_eq!(rig.wait_for_end(id)["state"], "failed");

    let id = rig.detach(BOB, &bobs, "--trace-fn train_step");
    run(ALICE, 5000);
    assert_eq!(rig.wait_for_end(id)["state"], "failed");
}
