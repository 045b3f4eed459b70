//! `symbol:` markers: none is missed, wherever the function is and however soon it is called.

use profd_tests::{Finished, Job, Scratch, in_probed_child};

use crate::{KEPT, ON_TRAIN_STEP, SCHEDULE};

/// Each kept step must begin between the job's own line for it and the next.
fn assert_numbered_as_logged(scratch: &Scratch, log: &Finished) {
    let (steps, log) = (scratch.results().steps(), log.logged("step "));
    assert_eq!(scratch.results().step_numbers(), KEPT);
    for step in steps {
        let number = step.number as usize;
        assert!(
            (log[number][1]..log[number + 1][1]).contains(&step.start_ns),
            "step {number}"
        );
    }
}

fn library_and_loader(scratch: &Scratch) -> (std::path::PathBuf, String) {
    let library = scratch.compile_as("libsteps.so", "steps.c", "-shared -fPIC -DLIBRARY");
    (
        scratch.compile("steps.c", "-DLOADER -ldl"),
        format!("14 30 {}", library.display()),
    )
}

#[test]
fn under_run_the_first_call_counts_however_the_program_is_built_or_started() {
    let options = format!("{ON_TRAIN_STEP} {SCHEDULE}");
    for flags in ["", "-static", "-no-pie", "-s -rdynamic"] {
        let scratch = Scratch::default();
        let program = scratch.compile("steps.c", flags);
        assert_numbered_as_logged(&scratch, &scratch.run(&options, &program, "14 5"));
        assert_numbered_as_logged(&scratch, &scratch.run(&options, "env", "./steps 14 5"));
    }
    let scratch = Scratch::default();
    scratch.compile("steps.c", "");
    let child = in_probed_child("", "./steps 14 5");
    scratch.shell(&format!("echo '{child}; true' > launch"));
    assert_numbered_as_logged(&scratch, &scratch.run(&options, "sh", "launch"));
}

#[test]
fn under_run_a_library_is_probed_before_its_first_call() {
    let scratch = Scratch::default();
    let (loader, arguments) = library_and_loader(&scratch);
    let log = scratch.run(&format!("{ON_TRAIN_STEP} {SCHEDULE}"), loader, &arguments);
    assert_numbered_as_logged(&scratch, &log);
}

#[test]
fn a_library_loaded_after_the_recording_starts_is_probed() {
    let scratch = Scratch::default();
    let (loader, arguments) = library_and_loader(&scratch);
    let mut job = Job::ready(loader, &arguments);
    let mut recorder = Job::start(&mut scratch.profctl(&format!(
        "record --pid {} {ON_TRAIN_STEP} {SCHEDULE}",
        job.pid()
    )));
    recorder.expect_message("Waiting up to");
    job.go();
    recorder.finish().succeeded();
    assert_numbered_as_logged(&scratch, &job.finish());
}

#[test]
fn a_cpp_function_is_named_either_way() {
    let scratch = Scratch::default();
    let program = scratch.compile("chain.cc", "");
    for name in [
        "model::Layer<int>::inner",
        "model::*::inn*",
        "_ZN5model5LayerIiE5innerEd",
    ] {
        scratch
            .run(&format!("--step-on symbol:{name} --active 2"), &program, "")
            .succeeded();
        assert_eq!(scratch.results().step_numbers(), [0, 1], "{name}");
    }
}

#[test]
fn the_count_and_the_schedule_go_on_across_an_exec() {
    let scratch = Scratch::default();
    let program = scratch.compile("steps.c", "-DTWICE");
    for (schedule, kept) in [("", Vec::from_iter(0..16)), (SCHEDULE, KEPT.into())] {
        let options = format!("{ON_TRAIN_STEP} {schedule}");
        let log = scratch.run(&options, &program, "8 5").succeeded();
        let (results, log) = (scratch.results(), log.logged("step "));
        assert_eq!(results.step_numbers(), kept);
        for step in results.steps().iter().filter(|step| !step.partial) {
            let iteration = &log[step.number as usize..];
            assert!((iteration[0][1]..iteration[1][1]).contains(&step.start_ns));
            assert!(step.end_ns > iteration[1][1]);
        }
        results.assert_samples_are_in_their_steps();
    }
}

#[test]
fn processes_that_each_fire_the_marker_count_for_themselves() {
    let scratch = Scratch::default();
    scratch.compile("steps.c", "");
    let ranks = [(0, 5), (1, 30), (2, 9)].map(|(rank, step_ms)| {
        in_probed_child(
            &format!("RANK={rank}"),
            &format!("./steps 14 {step_ms} <&3"),
        )
    });
    scratch.shell(&format!(
        "echo 'exec 3<&0; {}; wait' > launch",
        ranks.join(" & ")
    ));
    let options = format!("--strict {ON_TRAIN_STEP} {SCHEDULE} --ranks 0-1");
    let mut job = Job::start(&mut scratch.run_command(&options, "sh", "launch"));
    // profd cannot wait for a rank that has not started.
    for _ in ranks {
        job.expect("ready");
    }
    job.finish().succeeded();
    let rows = scratch.results().rows("steps");
    let of_rank = |rank| rows.iter().filter(|row| row["rank"] == rank).count();
    assert_eq!([0, 1, 2].map(of_rank), [6, 6, 0]);
    assert_eq!(scratch.results().folded("cpu").of("in_other_steps"), 0);
}
