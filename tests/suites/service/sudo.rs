//! The offer of sudo, on a terminal. The real sudo runs, under rules that only this test sees.

use std::os::unix::fs::MetadataExt;
use std::process::Command;

use profd_tests::{Finished, Job, Scratch, eventually, in_probed_child};

use crate::rig::{self, ON_TRAIN_STEP};

const NOBODY: u32 = 65534;

fn on_a_terminal(scratch: &Scratch, rule: &str, answer: &str, words: &str) -> Finished {
    let script = format!(
        "echo '{rule}' >sudoers; chmod 440 sudoers; mount --bind sudoers /etc/sudoers
         {{ echo {answer}; cat; }} | setpriv --reuid {NOBODY} --regid {NOBODY} --clear-groups \
         env SHELL=/bin/sh script -qec './profctl --embedded {words}; echo status $?' /dev/null"
    );
    let mut command = Command::new("unshare");
    command
        .args(["--mount", "sh", "-ec", &script])
        .current_dir(scratch.path(""));
    let mut terminal = Job::start(command.env("TMPDIR", scratch.path("")));
    terminal.expect("Start the engine alone through sudo?");
    terminal.expect("status ");
    terminal.finish()
}

#[test]
fn only_the_engine_runs_as_root_and_only_if_the_user_agrees() {
    let scratch = rig::scratch();
    let allowed = "nobody ALL=(root) NOPASSWD: ALL";
    let child = in_probed_child("", "./steps 5 20 </dev/null");
    let words =
        format!("run --strict {ON_TRAIN_STEP} --active 3 -o out -- sh -c \"id -u; {child}\"");
    let refusals = [
        (allowed, "n", "Run this with sudo"),
        (
            "Defaults !authenticate, !mail_no_user, !syslog",
            "y",
            "sudo did not start",
        ),
    ];
    for (rule, answer, message) in refusals {
        let shown = on_a_terminal(&scratch, rule, answer, &words).stdout;
        assert!(
            shown.contains(message) && shown.contains("status 125"),
            "{shown}"
        );
    }

    let shown = on_a_terminal(&scratch, allowed, "y", &words).stdout;
    assert!(
        shown.contains("65534\r\n") && shown.contains("status 0"),
        "{shown}"
    );
    assert_eq!(scratch.results().step_numbers(), [0, 1, 2]);
    assert_eq!(
        scratch.path("out/capture.profd").metadata().unwrap().uid(),
        NOBODY
    );
    let is_engine = |process: std::fs::DirEntry| {
        process
            .path()
            .join("exe")
            .read_link()
            .is_ok_and(|path| path == scratch.path("profctl"))
    };
    eventually(|| !std::fs::read_dir("/proc").unwrap().flatten().any(is_engine));
    assert_eq!(scratch.shell("find . -name 'profd-*'"), "");
}
