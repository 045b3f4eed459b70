//! Sessions that are left with the daemon.

use std::os::unix::fs::MetadataExt;

use nix::sys::signal::Signal;
use profd_capture::model::Event;
use profd_tests::{Job, Scratch, eventually, in_probed_child, now_ns, profctl};

use crate::rig::{ALICE, ON_TRAIN_STEP, ROOT, Rig};

#[test]
fn a_detached_session_keeps_its_schedule_and_is_fetched_later() {
    let rig = Rig::new("");
    let mut job = rig.job(ALICE, "20 20");
    let id = rig.detach(
        ALICE,
        &job,
        &format!("{ON_TRAIN_STEP} --wait 2 --warmup 3 --active 6"),
    );
    job.go();
    let row = rig.wait_for_end(id);
    assert_eq!(
        [
            &row["state"],
            &row["end_reason"],
            &row["name"],
            &row["origin"]
        ],
        ["finished", "schedule_done", "steps", "detached"]
    );
    assert_eq!(row["pid"], job.pid());

    let results = rig.fetch(ALICE, id);
    assert_eq!(results.step_numbers(), [5, 6, 7, 8, 9, 10]);
    assert_eq!(results.count("samples"), row["samples"]);
    assert_eq!(results.folded("cpu").of("in_other_steps"), 0);
    let trace = results.directory.join("trace.pftrace");
    assert_eq!(trace.metadata().unwrap().uid(), ALICE);
    let again = rig.profctl(ALICE, &format!("fetch {id} -o out{id}"));
    again.exited(1).said("--force");
    rig.profctl(ALICE, &format!("pause {id}"))
        .exited(1)
        .said("has ended");
    rig.profctl(ALICE, &format!("remove {id}")).succeeded();
    assert_eq!(rig.scratch.shell("ls state/sessions"), "last-id\n");
}

#[test]
fn run_can_detach() {
    let rig = Rig::new("");
    let child = in_probed_child("", "./steps 5 20");
    let words = format!("run --detach {ON_TRAIN_STEP} --active 3 -- sh -c '{child}; exit 7'");
    let ran = rig
        .profctl(ALICE, &words)
        .exited(7)
        .said("session 1 is detached");
    assert!(ran.stdout.starts_with("ready\n"));
    rig.wait_for_end(1);
    assert_eq!(rig.fetch(ALICE, 1).step_numbers(), [0, 1, 2]);
}

#[test]
fn a_running_session_is_reported_on_and_says_how_far_it_has_got() {
    let rig = Rig::new("");
    let job = rig.busy_job(ALICE);
    let attached = rig.start(
        ALICE,
        &format!("record --pid {} {ON_TRAIN_STEP} -o out", job.pid()),
    );
    rig.wait_for_samples(1, 1);
    for id in [1, rig.detach(ALICE, &job, ON_TRAIN_STEP)] {
        assert_eq!(rig.wait_for_samples(id, 1)["state"], "running");
        eventually(|| {
            let report = rig.profctl(ALICE, &format!("report --session {id} --view functions"));
            let report = report.succeeded().said("is still running");
            report.stderr.contains("active, step") && report.stdout.contains("train_step")
        });
        rig.profctl(ALICE, &format!("remove {id}"))
            .exited(1)
            .said("is running");
        rig.profctl(ALICE, &format!("stop {id}")).succeeded();
    }
    attached.finish().succeeded();
    assert_eq!(rig.fetch(ALICE, 2).quality("end_reason"), "stopped");
    assert_eq!(rig.sessions(ALICE).len(), 1);
}

#[test]
fn a_pause_keeps_nothing_and_no_step_that_it_touches() {
    let rig = Rig::new("");
    let mut job = rig.busy_job(ROOT);
    let id = rig.detach(ROOT, &job, ON_TRAIN_STEP);
    job.let_run(10);
    rig.profctl(ROOT, &format!("pause {id}")).succeeded();
    let paused_ns = now_ns();
    assert_eq!(rig.sessions(ROOT)[0]["state"], "paused");
    job.let_run(20);
    let pause = paused_ns..now_ns();
    rig.profctl(ROOT, &format!("resume {id}")).succeeded();
    job.let_run(10);
    rig.profctl(ROOT, &format!("stop {id}")).succeeded();

    let results = rig.fetch(ROOT, id);
    let spans = results.events().filter_map(|event| match event {
        Event::Sample(sample) => Some((sample.time_ns, sample.time_ns)),
        Event::Wait(wait) => Some((wait.start_ns, wait.end_ns)),
        _ => None,
    });
    let (before, after): (Vec<_>, Vec<_>) = spans.partition(|&(_, end_ns)| end_ns <= pause.start);
    assert!(before.len() >= 30 && after.len() >= 30);
    assert!(after.iter().all(|&(start_ns, _)| start_ns >= pause.end));
    let steps = results.steps();
    let gaps: Vec<_> = (steps
        .windows(2)
        .filter(|two| two[0].number + 1 != two[1].number))
    .collect();
    let [[last, first]] = gaps[..] else {
        panic!("{gaps:?}")
    };
    assert!(last.end_ns <= pause.start && first.start_ns >= pause.end);
    assert!(first.number - last.number > 20);
    let notes = results.rows("summary");
    assert!(notes.iter().all(|note| note["kind"] != "cpu_started_late"));
}

#[test]
fn a_delay_keeps_nothing_before_it_is_over() {
    let rig = Rig::new("");
    let job = rig.busy_job(ROOT);
    let asked_ns = now_ns();
    rig.profctl(
        ROOT,
        &format!("record --pid {} --delay 2s -d 0.5 -o out", job.pid()),
    )
    .succeeded();
    let first_ns = rig.results("out").events().find_map(|event| match event {
        Event::Sample(sample) => Some(sample.time_ns),
        _ => None,
    });
    assert!(first_ns > Some(asked_ns + 2_000_000_000));
}

#[test]
fn sessions_outlive_the_daemon_however_it_ends() {
    let mut rig = Rig::new("");
    let mut job = rig.busy_job(ALICE);
    for (signal, id, reason, code) in [
        (Signal::SIGTERM, 1, "stopped", 0),
        (Signal::SIGKILL, 2, "broke_off", 1),
    ] {
        assert_eq!(rig.detach(ALICE, &job, ON_TRAIN_STEP), id);
        eventually(|| rig.fetch(ALICE, id).count("samples") >= 50);
        rig = rig.restart(signal);
        assert_eq!(rig.sessions(ALICE).last().unwrap()["end_reason"], reason);
        rig.profctl(ALICE, &format!("fetch {id} -o out --force"))
            .exited(code)
            .said("the daemon");
        assert_eq!(rig.results("out").quality("end_reason"), reason);
        rig.results("out")
            .folded("cpu")
            .assert_chain("main;train_step");
        job.let_run(1);
    }
}

#[test]
fn sixteen_sessions_at_once_each_get_whole_results() {
    let rig = Rig::new("");
    let mut jobs = [ROOT, ROOT, ALICE, ALICE].map(|uid| (uid, rig.job(uid, "14 30")));
    let mut recorders: Vec<_> = (0..16)
        .map(|index| {
            let (uid, job) = &jobs[index % 4];
            let schedule = format!("{ON_TRAIN_STEP} --wait {} --warmup 1 --active 6", index / 4);
            rig.start(
                *uid,
                &format!("record --pid {} {schedule} -o out{index}", job.pid()),
            )
        })
        .collect();
    recorders
        .iter_mut()
        .for_each(|one| drop(one.expect_message("boundary")));
    assert_eq!(rig.sessions(ROOT).len(), 16);
    jobs.iter_mut().for_each(|(_, job)| job.go());
    for (index, recorder) in recorders.into_iter().enumerate() {
        recorder.finish().succeeded();
        let (results, first) = (rig.results(&format!("out{index}")), index as u64 / 4 + 1);
        assert_eq!(results.step_numbers(), Vec::from_iter(first..first + 6));
        // Six steps of 30 ms, at 499 Hz.
        assert!(
            (55..125).contains(&results.count("samples")),
            "{}",
            results.count("samples")
        );
        assert_eq!(results.count("samples_lost"), 0);
    }
}

#[test]
fn an_embedded_engine_cannot_keep_a_session() {
    let scratch = Scratch::default();
    for words in [
        "record --pid 1 --detach",
        "record --last 5m",
        "sessions",
        "stop 1",
    ] {
        let mut command = profctl(&format!("{words} --embedded"));
        Job::run(command.current_dir(scratch.path("")))
            .exited(2)
            .said("needs a daemon");
    }
}
