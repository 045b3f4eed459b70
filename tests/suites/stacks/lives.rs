//! Processes and files that come, go and change.

use profd_tests::{Job, Scratch, program};

use crate::{stacks_from_now, stacks_of};

/// `first` and `second`, which put different frames at the same addresses.
fn twins(scratch: &Scratch, flags: &str) {
    scratch.compile_as(
        "first",
        "plugin.c",
        &format!("-DNAME=in_first -DFRAME_SIZE=200 {flags}"),
    );
    scratch.compile_as(
        "second",
        "plugin.c",
        &format!("-DNAME=in_second -DFRAME_SIZE=900 {flags}"),
    );
}

#[test]
fn children_that_live_20_ms() {
    let scratch = Scratch::default();
    let lives = scratch.compile("lives.c", "");
    stacks_of(&scratch, &lives, "fork").assert_chain("main;fork_children;inner");
    stacks_of(&scratch, &lives, "fork_from_thread").assert_chain("fork_children;inner");

    scratch.compile("plugin.c", "-DNAME=brief -DFRAME_SIZE=8 -DMS=20");
    scratch.shell("echo 'for i in $(seq 20); do ./plugin; done' > launch");
    let stacks = stacks_of(&scratch, "sh", "launch").with("plugin");
    assert!(stacks.of("_start...main;entry;brief") >= 150, "{stacks}");
    assert!(stacks.of("[truncated]") * 20 < stacks.total(), "{stacks}");
}

#[test]
fn an_exec_of_another_program_at_the_same_addresses() {
    let scratch = Scratch::default();
    twins(&scratch, "-no-pie");
    let stacks = stacks_of(&scratch, "./first", "./second");
    stacks.with("first").assert_chain("main;entry;in_first");
    stacks.with("second").assert_chain("main;entry;in_second");
}

#[test]
fn another_library_in_the_place_of_a_closed_one() {
    let scratch = Scratch::default();
    twins(&scratch, "-shared -fPIC");
    let finished = scratch.run(
        "",
        scratch.compile("lives.c", "-ldl"),
        "libraries ./first ./second",
    );
    let pages = finished.logged("at ");
    assert_eq!(pages[0], pages[1]);
    let stacks = scratch.results().folded("cpu");
    stacks
        .only(|stack| !stack.contains("in_second"))
        .assert_chain("main;use_library;entry;in_first");
    stacks
        .only(|stack| !stack.contains("in_first"))
        .assert_chain("main;use_library;entry;in_second");
}

#[test]
fn a_main_thread_that_ends_first() {
    for case in ["main_ends_before", "main_ends_after"] {
        let scratch = Scratch::default();
        let job = Job::ready(scratch.compile("lives.c", ""), case);
        stacks_from_now(&scratch, job).assert_chain("survivor;inner");
    }
}

#[test]
fn a_program_deleted_or_replaced_on_disk() {
    for script in ["rm chains", "cp /bin/sh new && mv new chains"] {
        let scratch = Scratch::default();
        let job = Job::ready(scratch.compile("chains.c", ""), "inner");
        scratch.shell(script);
        stacks_from_now(&scratch, job).assert_chain("main;outer;middle;inner");
    }
}

#[test]
fn a_reused_pid_with_profd_inside_the_namespace() {
    let scratch = Scratch::default();
    twins(&scratch, "-no-pie");
    scratch.compile("lives.c", "");
    let profctl = program("profctl");
    scratch.shell(&format!(
        "unshare --pid --fork --mount-proc '{}' run --strict --embedded -o out -- \
         ./lives same_pid ./first ./second",
        profctl.display()
    ));
    let results = scratch.results();
    let pid_of = |name| {
        results
            .processes()
            .into_iter()
            .find(|process| process.name == name)
            .unwrap()
            .pid
    };
    assert_eq!([pid_of("first"), pid_of("second")], [30000, 30000]);
    results
        .folded("cpu")
        .with("first")
        .assert_chain("main;entry;in_first");
    results
        .folded("cpu")
        .with("second")
        .assert_chain("main;entry;in_second");
}

#[test]
fn a_container_whose_files_are_visible_only_inside() {
    let scratch = Scratch::default();
    scratch.compile("chains.c", "-static");
    scratch.shell(
        "mkdir root; echo 'mount -t tmpfs none root && cp chains root/job && exec chroot root /job inner' > contain",
    );
    let arguments = "--pid --mount --fork sh contain";
    stacks_of(&scratch, "unshare", arguments)
        .with("job")
        .assert_chain("main;outer;middle;inner");

    let mut unshare = std::process::Command::new("unshare");
    let mut job = Job::start(
        unshare
            .args(arguments.split(' '))
            .current_dir(scratch.path("")),
    );
    job.expect("ready");
    stacks_from_now(&scratch, job).assert_chain("job...main;outer;middle;inner");
    let inside = scratch
        .results()
        .processes()
        .into_iter()
        .find(|process| process.name == "job");
    assert_eq!(inside.unwrap().namespace_pid, 1);
}
