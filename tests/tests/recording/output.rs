//! Where the results go.

use profd_tests::{Job, Scratch, profctl};

#[test]
fn a_capture_is_replaced_only_with_force_and_takes_its_exports_with_it() {
    let scratch = Scratch::default();
    let mut job = Job::ready(scratch.compile("steps.c", ""), "100000 10");
    job.go();
    let record = |options: &str| {
        let words = format!(
            "record --embedded --pid {} --duration 1 -o out {options}",
            job.pid()
        );
        Job::run(profctl(&words).current_dir(scratch.path("")))
    };
    record("--format chrome,folded").succeeded();
    scratch.shell("echo mine > out/notes.txt");
    let before = scratch.shell("cksum out/*");
    record("").exited(1).said("--force");
    assert_eq!(scratch.shell("cksum out/*"), before);
    record("--force").succeeded();
    assert_eq!(
        scratch.shell("ls -A out"),
        "capture.profd\nnotes.txt\ntrace.pftrace\n"
    );
}

#[test]
fn the_directory_is_named_by_pattern_or_after_the_command() {
    let scratch = Scratch::default();
    let run = |options: &str| {
        let mut command = profctl(&format!("run --embedded {options} -- sh -c"));
        Job::run(
            command
                .arg("echo $$")
                .env("TRIAL", "seven")
                .current_dir(scratch.path("")),
        )
        .succeeded()
    };
    let pid = run("-o %q{TRIAL}/%h-%p-100%%").stdout;
    let host = nix::unistd::gethostname().unwrap();
    assert!(
        scratch
            .path(&format!(
                "seven/{}-{}-100%/capture.profd",
                host.display(),
                pid.trim()
            ))
            .exists()
    );
    run("");
    run("");
    assert_eq!(
        scratch.shell("ls profd-sh-2*/capture.profd | wc -l").trim(),
        "2"
    );
}
