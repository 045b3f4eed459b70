//! Native code without frame pointers.

use profd_tests::{Scratch, measured, time_near};

use crate::stacks_of;

fn assert_case(case: &str, chain: &str) {
    let scratch = Scratch::default();
    let stacks = stacks_of(&scratch, scratch.compile("chains.c", ""), case);
    stacks.assert_chain(&format!("_start...main;outer;middle;{chain}"));
}

#[test]
fn however_it_is_linked() {
    for flags in [
        "-pie",
        "-no-pie",
        "-static",
        "-static-pie",
        "-static -Wl,--no-eh-frame-hdr",
        "-s -rdynamic",
        "-Wl,-z,noseparate-code",
    ] {
        let scratch = Scratch::default();
        let stacks = stacks_of(&scratch, scratch.compile("chains.c", flags), "inner");
        stacks.assert_chain("_start...main;outer;middle;inner");
    }
}

#[test]
fn five_hundred_frames_deep() {
    assert_case("deep", &format!("deep;{}inner", "recurse;".repeat(500)));
}

#[test]
fn a_large_frame_of_untouched_pages() {
    assert_case("large_frame", "large_frame;inner");
}

#[test]
fn a_realigned_frame() {
    assert_case("realigned", "realigned;inner");
}

#[test]
fn the_vdso() {
    assert_case("vdso", "vdso");
}

#[test]
fn a_signal_handler_on_either_stack() {
    assert_case("signalled", "signalled...handler;inner");
    assert_case("alternate_stack", "alternate_stack...handler;inner");
}

#[test]
fn a_call_that_never_returns() {
    assert_case("no_return", "no_return;finish;inner");
}

#[test]
fn a_coroutines_stack_has_a_root_of_its_own() {
    let scratch = Scratch::default();
    let stacks = stacks_of(&scratch, scratch.compile("chains.c", ""), "coroutine");
    stacks.assert_chain("coroutine_body;inner");
    assert_eq!(stacks.of("main...coroutine_body"), 0);
}

#[test]
fn cpp() {
    let scratch = Scratch::default();
    let stacks = stacks_of(&scratch, scratch.compile("chain.cc", ""), "");
    stacks.assert_chain("main;model::outer;model::Layer<int>::middle...model::Layer<int>::inner");
}

#[test]
fn rust_in_either_mangling() {
    for (mangling, inner) in [
        ("legacy", "chain::Model<T>::inner"),
        ("v0", "<chain::Model<u8>>::inner"),
    ] {
        let scratch = Scratch::default();
        // The default differs between compilers, and only a nightly one can be asked for `legacy`.
        let rustc = "RUSTC_BOOTSTRAP=1 rustc -O -Z unstable-options -C symbol-mangling-version";
        scratch.shell(&format!("{rustc}={mangling} \"$W/chain.rs\""));
        stacks_of(&scratch, "./chain", "")
            .assert_chain(&format!("_start...chain::main;chain::outer;{inner}"));
    }
}

#[test]
fn go_stripped_or_not() {
    for flags in ["", "-ldflags='-s -w'", "-buildmode=pie"] {
        let scratch = Scratch::default();
        scratch.shell(&format!("go build {flags} -o chain \"$W/chain.go\""));
        let chain = format!("main.outer;{}main.inner", "main.middle;".repeat(500));
        for ending in ["loop", "vdso", "c"] {
            scratch
                .run("--frequency 249", "./chain", ending)
                .succeeded();
            let stacks = scratch.results().folded("cpu");
            if ending == "c" && cfg!(target_arch = "aarch64") {
                // There, Go gives C code no frame pointer that leads back to the goroutine.
                assert!(stacks.of("spin") >= 50);
                assert_eq!(
                    stacks.of("[truncated];runtime.asmcgocall;spin"),
                    stacks.of("spin")
                );
            } else {
                stacks.assert_chain(&chain);
            }
        }
    }
}

#[test]
fn code_without_unwind_data_never_gets_a_stale_caller() {
    for (case, leaf) in [
        ("assembly", "assembly"),
        ("aligning", "aligning"),
        ("wrong_data", "wrong_data"),
        ("endless", "endless"),
        ("generated", "[generated code]"),
    ] {
        let scratch = Scratch::default();
        scratch.run("", scratch.compile("no_unwind_data.c", ""), case);
        let (results, stacks) = (scratch.results(), scratch.results().folded("cpu"));
        stacks.assert_chain(&format!("_start...main;outer;{leaf}"));
        assert_eq!(stacks.of(&format!("stale...{leaf}")), 0, "{case}");
        assert!(
            results.count("stacks_recovered") * 10 > results.count("samples") * 9,
            "{case}"
        );
    }
}

#[test]
fn a_75_25_split_is_reported_within_3_points() {
    measured(|| {
        let scratch = Scratch::default();
        let stacks = stacks_of(&scratch, scratch.compile("chains.c", ""), "split");
        let time_ns = |function| stacks.of(function) * 1_000_000_000 / 499;
        assert!(time_ns("split") > 0);
        // Three points are 4% of 75.
        time_near(time_ns("three_quarters"), time_ns("split") * 3 / 4, 4)
    });
}

#[test]
fn a_stack_too_large_to_copy_is_counted_and_marked_in_every_export() {
    let scratch = Scratch::default();
    let program = scratch.compile("chains.c", "");
    scratch
        .run(
            "--format perfetto,chrome,folded --frequency 99",
            program,
            "too_deep",
        )
        .succeeded();
    let results = scratch.results();
    let deep = results.folded("cpu").with("recurse;inner");
    assert!(deep.total() > 0);
    assert_eq!(deep.of("chains;[truncated];recurse"), deep.total());
    assert!(results.count("stacks_truncated_stack_not_copied") >= deep.total());
    assert_eq!(
        results.count("stacks_complete") + results.count("stacks_truncated"),
        results.count("samples")
    );
    for trace in ["trace.pftrace", "trace.json"] {
        let [marks] = results.query(trace, ["select name from slice where name = '[truncated]'"]);
        assert!(!marks.is_empty(), "{trace}");
    }
}
