//! A secret on a job's command line is in nothing that profd writes or prints.

use nix::sys::signal::Signal;
use profd_capture::Encoder;
use profd_capture::model::Event;
use profd_capture::proto::{Process, record::Kind};
use profd_tests::{Daemon, Job, Results, eventually};

use crate::rig::{self, ALICE};

/// Its child takes a title, as `setproctitle` gives one: in place of its arguments, and as its name.
const JOB: &str = r#"
import ctypes, os, sys
secret = sys.argv[-1].encode()
if os.fork() == 0:
    ctypes.CDLL(None).prctl(15, b"w -k" + secret)
    sum(range(10**7))
    os.execv("/usr/bin/sha256sum", [b"worker --key " + secret + b" k=" + secret, b"/dev/zero"])
print("ready", flush=True)
while True:
    pass
"#;

#[test]
fn values_are_stored_only_on_request() {
    let scratch = rig::scratch();
    std::fs::write(scratch.path("job.py"), JOB).unwrap();
    let daemon = Daemon::enclosed(&scratch, "[always_on]\nfrequency = 99");
    let shell = |script: &str| {
        let finished = Job::run(&mut daemon.beside(ALICE, script));
        format!("{}{}", finished.stdout, finished.stderr)
    };
    let start =
        "echo $$; PROFD_AUTOSTART=1 exec /usr/bin/python3 job.py --token=S3CR3T a.b=S3CR3T S3CR3T";
    let mut job = Job::start(&mut daemon.beside(ALICE, start));
    let pid = job.expect("");
    job.expect("ready");
    let has_worker = |folder: &str| {
        let processes = Results::at(scratch.path(folder)).processes();
        (processes.iter()).any(|one| one.command == ["worker", "--key", "***", "k=***", "***"])
    };
    let mut shown = String::new();
    eventually(|| {
        shown += &shell("./profctl fetch 1 -o fetched --force");
        scratch.path("fetched/capture.profd").exists() && has_worker("fetched")
    });
    shown += &shell(&format!(
        "./profctl record --pid {pid} -d 0.3 -o out --format html,chrome,folded,otlp,xspace
         ./profctl record --last 1m -o last; ./profctl sessions --format json
         ./profctl ps --format json; cat out/*"
    ));
    assert!(has_worker("out") && has_worker("last"));
    for folder in ["fetched", "out", "last"] {
        let records = Results::at(scratch.path(folder)).records();
        shown.extend(records.map(|record| format!("{record:?}")));
    }
    assert!(shown.contains("python3 job.py --token=*** a.b=*** ***"));

    let asked = [
        "ps --keep-arguments --format json",
        &format!("record --keep-arguments --pid {pid} -d 0.1 -o kept"),
    ];
    for words in asked {
        assert!(shell(&format!("./profctl {words}")).contains("--token=S3CR3T"));
    }
    let profd = nix::unistd::Pid::from_raw(daemon.pid() as i32);
    nix::sys::signal::kill(profd, Signal::SIGTERM).unwrap();
    shown += &daemon.job.finish().stderr;
    let leak = shown.lines().find(|line| line.contains("S3CR3T"));
    assert_eq!(leak, None);
}

#[test]
fn values_in_a_capture_of_the_first_release_are_not_shown() {
    let scratch = rig::scratch();
    let mut encoder = Encoder::new();
    encoder.push(&Event::Record(Kind::Process(Box::new(Process {
        command: ["python", "a.py", "--token", "S3CR3T"]
            .map(String::from)
            .into(),
        ..Process::default()
    }))));
    std::fs::write(scratch.path("capture.profd"), encoder.flush()).unwrap();
    let shown = scratch.shell("./profctl report .; ./profctl export . --format html -o p; cat p");
    assert!(shown.contains("python a.py --token ***") && !shown.contains("S3CR3T"));
}
