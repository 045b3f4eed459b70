//! `profctl export`, `report` and `open`, as users run them.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::os::unix::process::CommandExt;
use std::process::Command;

use nix::sys::signal::Signal;
use profd_tests::{Finished, Job, Results, Scratch, profctl, repository, torch_python, workload};
use serde_json::{Value, json};

/// Four steps of 50 kernels, in `trace.json`.
fn with_trace() -> Scratch {
    let scratch = Scratch::default();
    let span = |cat: &str, name: &str, ts: u32, dur: u32| json!({"ph": "X", "cat": cat, "name": name, "pid": 9, "tid": 9, "ts": ts, "dur": dur});
    let steps = (0..4).map(|n| {
        span(
            "user_annotation",
            &format!("ProfilerStep#{n}"),
            n * 500,
            500,
        )
    });
    let kernels = (0..200).map(|n| span("kernel", "gemm", n * 10, 5));
    let trace = Value::from_iter(steps.chain(kernels));
    std::fs::write(scratch.path("trace.json"), trace.to_string()).unwrap();
    scratch
}

fn command(scratch: &Scratch, words: &str) -> Command {
    let mut command = profctl(words);
    command.current_dir(scratch.path(""));
    command
}

fn run(scratch: &Scratch, words: &str) -> Finished {
    Job::run(&mut command(scratch, words))
}

#[test]
fn a_trace_of_the_installed_pytorch_is_imported() {
    let scratch = Scratch::default();
    let mut python = Command::new(torch_python());
    python
        .arg(workload("profiled.py"))
        .arg(scratch.path("a.json.gz"));
    let counted = Job::run(&mut python).succeeded().logged("addmm ")[0][0];
    assert_eq!(counted, 6);
    let results = Results::at(scratch.path(""));
    assert_eq!(results.step_numbers(), [2, 3, 4]);
    let wall = results.folded("wall").without_lines();
    assert!(wall.of("<module>;forward...aten::linear;aten::addmm") > 0);
    let exported = run(&scratch, "export a.json.gz --format perfetto -o out").succeeded();
    assert_eq!(exported.stderr, "");
    let [operators, memory] = results.query(
        "out",
        [
            "select count(*) n from slice where name = 'aten::addmm' \
             and extract_arg(arg_set_id, 'debug.Input Dims') like '[[_],[4,8],%'",
            "select name from counter_track",
        ],
    );
    assert_eq!(operators, [json!({"n": counted})]);
    assert_eq!(
        memory,
        [json!({"name": "Host bytes allocated since the start"})]
    );
}

#[test]
fn flags_say_which_packages_are_the_users() {
    let scratch = Scratch::default();
    let span = |cat: &str, name: &str| json!({"ph": "X", "cat": cat, "name": name, "pid": 9, "tid": 9, "ts": 0, "dur": 500});
    let calls = [
        "train.py(1): main",
        "acme/loop.py(2): fit",
        "timm/mlp.py(3): forward",
    ];
    let calls = (0..).zip(calls).map(|(depth, name)| {
        let mut call = span("python_function", name);
        (call["ts"], call["dur"]) = (json!(depth), json!(500 - 2 * depth));
        call
    });
    let trace = Value::from_iter(
        [span("user_annotation", "ProfilerStep#1")]
            .into_iter()
            .chain(calls),
    );
    std::fs::write(scratch.path("trace.json"), trace.to_string()).unwrap();
    for (flags, line) in [
        ("", "fit (loop.py:2)"),
        ("--user-code timm", "forward (mlp.py:3)"),
        ("--library-code other,acme", "main (train.py:1)"),
    ] {
        let report = run(&scratch, &format!("report trace.json --format csv {flags}"))
            .succeeded()
            .stdout;
        let first = report.lines().find(|line| line.starts_with("step_line,"));
        assert!(
            first.is_some_and(|first| first.contains(line)),
            "{flags}: {report}"
        );
    }
    run(&scratch, "report trace.json --user-code a..b")
        .exited(2)
        .said("as it is imported");
}

#[test]
fn whatif_takes_its_changes_in_any_order_and_refuses_what_matches_nothing() {
    let scratch = Scratch::default();
    let span = |name: &str, at: u64, length: u64| json!({"ph": "X", "cat": "cpu_op", "name": name, "pid": 9, "tid": 9, "ts": at, "dur": length});
    let events = [span("aten::mm", 0, 600), span("aten::sort", 600, 400)];
    std::fs::write(
        scratch.path("t.json"),
        json!({"traceEvents": events}).to_string(),
    )
    .unwrap();
    for words in [
        "t.json --faster op:aten::mm=2 --faster op:*sort",
        "--faster op:aten::mm=2 op:*sort t.json",
    ] {
        let text = run(&scratch, &format!("whatif --format json {words}"))
            .succeeded()
            .stdout;
        let row = &serde_json::from_str::<Value>(&text).unwrap()["rows"][0];
        let times = json!([row["step_ns"], row["predicted_step_ns"], row["gain_ns"]]);
        assert_eq!(times, json!([1_000_000, 300_000, 700_000]), "{text}");
    }
    let whatif = |words| run(&scratch, &format!("whatif t.json --faster {words}"));
    whatif("op:conv").exited(1).said("op:conv matches nothing");
    whatif("conv").exited(2).said("py:GLOB");
}

#[test]
fn export_says_what_it_did_and_what_is_wrong() {
    let scratch = with_trace();
    let export = |words| run(&scratch, &format!("export trace.json --format {words}"));
    let split = export("chrome -o t.json --max-size 30kB").succeeded();
    split.said("2 parts that each open alone: t.part1.json to t.part2.json");
    export("chrome -o t.json --max-size big")
        .exited(2)
        .said("256MB");
    export("pprof -o p --max-size 1MB")
        .exited(2)
        .said("perfetto and chrome");
    export("pprof -o p")
        .succeeded()
        .said("--metric wall or gpu");
    export("tensorboard -o logs --worker-name w1").succeeded();
    scratch.shell("ls logs/w1.*.pt.trace.json logs/plugins/profile/*/w1.xplane.pb");
    scratch.shell("head -c 5000 trace.json >cut; sed 's/}/]/3' trace.json >broken");
    run(&scratch, "report cut")
        .succeeded()
        .said("cut is cut short");
    run(&scratch, "report broken")
        .exited(1)
        .said("line 1, column ");
}

#[test]
fn a_recording_gets_every_format_beside_it() {
    let scratch = Scratch::default();
    let formats = "perfetto,chrome,folded,pprof,otlp,xspace,tensorboard,html";
    let busy = scratch.path("busy.sh");
    std::fs::write(&busy, "i=0; while [ $i -lt 100000 ]; do i=$((i + 1)); done").unwrap();
    let options = format!("--format {formats} --worker-name w1");
    scratch.run(&options, "sh", "busy.sh").succeeded();
    assert_eq!(
        scratch.shell("cd out; ls tensorboard/w1.*.pt.trace.json >/dev/null; echo *"),
        "capture.profd profile.otlp profile.pb.gz report.html stacks.folded tensorboard trace.json \
         trace.pftrace w1.xplane.pb\n"
    );
    scratch.run("--format pprof", "sh", "busy.sh").succeeded();
    assert_eq!(
        scratch.shell("cd out; echo *"),
        "capture.profd profile.pb.gz\n"
    );
}

#[test]
fn open_serves_the_page_to_its_user_and_hands_the_trace_to_perfetto() {
    let scratch = with_trace();
    let words = "open trace.json --no-browser --perfetto-url http://localhost/";
    let mut server = Job::start(&mut command(&scratch, words));
    let url = server.expect("http://127.0.0.1:").trim().to_owned();
    let address = url.trim_start_matches("http://").trim_end_matches('/');
    let port = address.rsplit(':').next().unwrap();
    server.expect(&format!("ssh -L {port}:127.0.0.1:{port} "));

    let mut browser = Command::new(repository().join("tests/harness/tools/use-page"));
    let seen = Job::run(browser.args([&url, "perfetto"]))
        .succeeded()
        .stdout;
    let seen: Value = serde_json::from_str(&seen).unwrap();
    assert_eq!(
        (&seen["problems"], &seen["perfetto_kernels"]),
        (&json!([]), &json!(200))
    );

    for (path, host, status) in [
        ("/../trace.json", address, "404"),
        ("/", "other.example", "403"),
    ] {
        let (mut connection, mut answer) = (TcpStream::connect(address).unwrap(), String::new());
        write!(connection, "GET {path} HTTP/1.0\r\nHost: {host}\r\n\r\n").unwrap();
        connection.read_to_string(&mut answer).unwrap();
        assert_eq!(answer.split(' ').nth(1), Some(status));
    }
    let script = format!(
        "exec 3<>/dev/tcp/127.0.0.1/{port}; printf 'GET / HTTP/1.0\\r\\n\\r\\n' >&3; cat <&3"
    );
    let mut stranger = Command::new("/bin/bash");
    let answer = Job::run(stranger.args(["-c", &script]).uid(65534))
        .succeeded()
        .stdout;
    assert!(answer.contains("Only the user who ran"), "{answer}");

    run(&scratch, &format!("open trace.json --port {port}"))
        .exited(1)
        .said("--port");
    server.end(Signal::SIGINT);
}
