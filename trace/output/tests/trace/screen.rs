//! What the summary's screen shows: the step, the job's labels, source lines and the next command.

use std::fs;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::Path;
use std::time::Duration;

use nix::time::ClockId;
use profd_analysis::Recording;
use profd_capture::model::{Event, Range};
use profd_capture::proto::record::Kind;
use profd_capture::proto::{Header, Process};
use profd_output::report::{self, View};
use serde_json::{Value, json};

use crate::fixtures::*;
use crate::kineto::Folder;
use crate::phases::{events, job, of_kind, training};
use crate::traces::Trace;

fn screen(recording: &Recording, step: Option<u64>) -> String {
    let mut summary = report::build(recording, View::Summary, step).unwrap();
    summary.localize(recording, Some("out"));
    summary.to_text()
}

#[test]
fn the_screen_has_the_step_its_parts_and_a_command_but_no_ranking() {
    let results = job(|_| training());
    assert_eq!(
        screen(&results.open(), None),
        "Target            python train.py (pid 400 on node1)\n\
         Step              100.0 ms, the median of steps 0 to 11; shortest 100.0 ms, longest 100.0 ms\n\
         Time goes to      forward 30.00 ms (30.0%), backward 60.00 ms (60.0%), optimizer 10.00 ms (10.0%)\n\
         Findings          Nothing in the job stands out.\n\
         Next              profctl report out --view ops  # the time of each operator\n"
    );
    assert_eq!(of_kind(&results.open(), "user_line").len(), 3);
    let one = screen(&results.open(), Some(6));
    assert!(
        one.contains("Step              100.0 ms, in the step numbered 6\n"),
        "{one}"
    );
    assert!(one.contains("--view ops --step 6"), "{one}");
    let plain = screen(&job(|_| vec![("1:main sgemm".into(), 100)]).open(), None);
    assert!(plain.contains("100.0%  main (train.py:1)"), "{plain}");
}

#[test]
fn the_jobs_labels_have_their_times_in_a_recording_and_in_a_trace() {
    // Inner ones first, as they end.
    let labels = |step: u64| {
        [
            ("decode".to_owned(), 12, 5),
            ("decode".to_owned(), 10, 30),
            ("decode".to_owned(), 50, 10),
            (format!("batch {step}"), 5, 90),
            ("Optimizer.step#SGD.step".to_owned(), 96, 2),
        ]
    };
    let (mut live, mut trace) = (events(|_| training()), Trace::default());
    let end = live.pop();
    for step in 0..12 {
        trace.step(step, 100.0 * step as f64, 100.0);
        trace.span("cpu_op", "aten::mm", 100.0 * step as f64, 1.0);
        for (name, at, ms) in labels(step) {
            let start_ns = (1000 + 100 * step + at) * MS;
            live.push(range(start_ns, start_ns + ms * MS, &name, in_step(step)));
            trace.span(
                "user_annotation",
                &name,
                (100 * step + at) as f64,
                ms as f64,
            );
        }
    }
    live.push(range(1000 * MS, 2200 * MS, "epoch", in_step(0)));
    if let Event::Range(range) = range(1001 * MS, 1099 * MS, "ncclAllReduce", in_step(0)) {
        let domain = "NCCL".into();
        live.push(Event::Range(Range { domain, ..range }));
    }
    live.extend(end);
    let results = Results::of(&[live]);
    for recording in [results.open(), trace.open()] {
        let rows = of_kind(&recording, "label");
        let times = Value::from_iter(rows.iter().map(|row| json!([row["name"], row["step_ns"]])));
        assert_eq!(times, json!([["batch *", 90 * MS], ["decode", 40 * MS]]));
        let screen = screen(&recording, None);
        let line = "Your labels       batch * 90.00 ms (90.0%), decode 40.00 ms (40.0%)\n";
        assert!(screen.contains(line), "{screen}");
    }
}

const SCRIPT: &str = "def slow():\n    total = sum(range(10**6))  # \u{1b}[2J\n";
const SHOWN: &str = "2 | total = sum(range(10**6))";

fn now_ns(clock: ClockId) -> u64 {
    Duration::from(clock.now().unwrap()).as_nanos() as u64
}

/// The screen of a job on this machine that has just started, and is slow at line 2 of the file.
fn blaming(file: &Path, change: fn(&mut Header, &mut Process)) -> String {
    let born_realtime_ns = now_ns(ClockId::CLOCK_REALTIME);
    let boot_ns = born_realtime_ns - now_ns(ClockId::CLOCK_MONOTONIC);
    let mut events = opening(
        nix::unistd::gethostname().unwrap().to_str().unwrap(),
        boot_ns,
    );
    if let [
        Event::Record(Kind::Header(header)),
        _,
        Event::Record(Kind::Process(process)),
        ..,
    ] = &mut events[..]
    {
        (process.python_version, process.namespace_pid) = ("3.12".into(), process.pid);
        process.born_realtime_ns = born_realtime_ns;
        change(header, process);
    }
    let frames = [python("slow", file.to_str().unwrap(), 2)];
    for number in 0..4 {
        let times = (100 * number..100 * (number + 1)).step_by(2);
        events.extend(times.map(|ms| Event::Sample(sample(1, ms * MS, &frames, in_step(number)))));
        events.push(step(number, 1, 100 * number * MS, 100 * (number + 1) * MS));
    }
    let screen = screen(&Results::of(&[events]).open(), None);
    assert!(screen.contains("runs Python code"), "{screen}");
    screen
}

#[test]
fn a_lines_text_is_shown_only_if_it_is_what_the_job_ran() {
    let folder = Folder::default();
    let script = |name: &str, text: &str, mode: u32| {
        let path = folder.write(name, text);
        fs::set_permissions(&path, fs::Permissions::from_mode(mode)).unwrap();
        path
    };
    let file = script("job.py", SCRIPT, 0o644);
    let shown = blaming(&file, |_, _| {});
    assert!(
        shown.contains(SHOWN) && !shown.contains('\u{1b}'),
        "{shown}"
    );

    let elsewhere: [fn(&mut Header, &mut Process); 5] = [
        |header, _| header.host += "2",
        |header, _| header.clock_offset_ns = 60_000_000_000,
        |_, process| process.namespace_pid = 1,
        |_, process| process.container = "f00d".into(),
        |_, process| process.born_realtime_ns = 0,
    ];
    for change in elsewhere {
        let screen = blaming(&file, change);
        assert!(
            !screen.contains("2 |") && !screen.contains("has changed"),
            "{screen}"
        );
    }
    for screen in [
        blaming(&file, |_, process| {
            process.born_realtime_ns -= 3_600_000 * MS
        }),
        blaming(
            &script("other.py", "import os\nprint()\n", 0o644),
            |_, _| {},
        ),
    ] {
        assert!(
            !screen.contains("2 |") && screen.contains(".py has changed since"),
            "{screen}"
        );
    }

    nix::unistd::mkfifo(&folder.path("pipe.py"), nix::sys::stat::Mode::all()).unwrap();
    symlink(script("notes.txt", SCRIPT, 0o644), folder.path("link.py")).unwrap();
    script("private.py", SCRIPT, 0o600);
    script(
        "large.py",
        &(SCRIPT.to_owned() + &"#".repeat(3 << 20)),
        0o644,
    );
    for name in [
        "pipe.py",
        "link.py",
        "notes.txt",
        "private.py",
        "large.py",
        "missing.py",
    ] {
        let screen = blaming(&folder.path(name), |_, _| {});
        assert!(!screen.contains("2 |"), "{screen}");
    }
    let own = blaming(&folder.path("private.py"), |_, process| {
        process.owner = Some(nix::unistd::geteuid().as_raw())
    });
    assert!(own.contains(SHOWN), "{own}");
}
