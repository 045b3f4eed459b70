//! Leaks of each kind, copy-on-write, and jobs that only look like either. No option is given.

use profd_capture::model::{Allocator, Event};
use profd_tests::{Results, Scratch, cache, workload};
use serde_json::Value;

use crate::{MB, assert_near, finding, rows_of, run, screen};

const STEPS: u64 = 80;

fn record(options: &str, job: &str) -> Scratch {
    let scratch = Scratch::default();
    let library = scratch.compile_as("leaky.so", "leaky.c", "-shared -fPIC");
    run(
        &scratch,
        options,
        "memory.py",
        &format!("{job} {STEPS} {}", library.display()),
    );
    scratch
}

#[track_caller]
fn growth(results: &Results, cause: &str, place: (&str, &str), bytes_a_step: u64) -> Value {
    let row = finding(results, ("memory_growth", cause), place);
    assert_near(&row, "bytes_per_step", bytes_a_step, 0.15);
    assert_eq!(row["confidence"] == "low", cause == "pages", "{row}");
    row
}

#[track_caller]
fn leaks(job: &str, cause: &str, bytes_a_step: u64) -> Value {
    growth(
        &record("", job).results(),
        cause,
        ("memory.py", job),
        bytes_a_step,
    )
}

#[test]
fn losses_that_are_kept_with_their_graphs() {
    // The hidden layer, the output, and the buffer that `mse_loss` reduces.
    let row = leaks("graphs", "tensors", 2 * MB);
    assert!(
        row["text"].as_str().unwrap().contains("; at this rate it "),
        "{row}"
    );
}

#[test]
fn outputs_in_a_list_with_a_schedule_too_short_for_the_search() {
    let results = record("--wait 10 --active 20", "outputs");
    let results = results.results();
    growth(&results, "tensors", ("memory.py", "outputs"), 4 * MB);
    assert_eq!(results.step_numbers(), Vec::from_iter(10..30));
    assert!(results.steps().iter().all(|step| !step.partial));
}

#[test]
fn a_c_library_that_leaks() {
    leaks("library", "malloc", MB);
}

/// The job also keeps forty times as much that it never touches.
#[test]
fn each_of_the_c_librarys_allocators_and_a_leak_that_follows_a_cache() {
    let scratch = Scratch::default();
    let library = scratch.compile_as("leaky.so", "leaky.c", "-shared -fPIC");
    for way in ["1", "2", "3", "4", "5", "later"] {
        let (steps, comment) = if way == "later" {
            (2 * STEPS, way)
        } else {
            (STEPS, "library")
        };
        run(
            &scratch,
            "--step-on py:step",
            "leaks.py",
            &format!("{} {steps} {way}", library.display()),
        );
        growth(&scratch.results(), "malloc", ("leaks.py", comment), MB);
    }
}

#[test]
fn batches_that_stay_in_shared_memory() {
    leaks("kept_batches", "tensors", 4 * MB);
}

#[test]
fn memory_that_no_allocator_knows_of() {
    let scratch = record("", "mappings");
    let results = scratch.results();
    growth(&results, "pages", ("memory.py", "mappings"), MB);
    // The heap has 35 times as many faults. Sampled together with those, the leak would get about six.
    let of_leak = results.events().filter(|event| {
        matches!(event, Event::Allocation(page) if page.details.allocator == Allocator::Pages
            && page.stack.iter().any(|frame| &*frame.function == "mappings"))
    });
    let samples = of_leak.count();
    assert!(samples >= 25, "{samples}");
}

#[test]
fn arrays_that_a_loaders_workers_keep() {
    let row = leaks("leaking_worker", "arrays", 256 * 8192);
    assert!(
        row["text"]
            .as_str()
            .unwrap()
            .starts_with("The memory of 2 workers"),
        "{row}"
    );
}

/// Pools have two sizes, and Debian's build has no symbols.
#[test]
fn a_cache_of_small_objects() {
    let oldest_and_newest = match cfg!(target_arch = "aarch64") {
        true => ["python3.9", "python3.14"],
        false => ["python3.8", "python3.15"],
    };
    let ours = oldest_and_newest.map(|name| cache(name).join("bin/python3"));
    for python in ours.into_iter().chain(["/usr/bin/python3".into()]) {
        let scratch = Scratch::default();
        let arguments = format!("{} {STEPS}", workload("cache.py").display());
        let printed = scratch
            .run("--step-on py:step", &python, &arguments)
            .succeeded()
            .stdout;
        let bytes = printed
            .lines()
            .find_map(|line| line.strip_prefix("bytes ")?.parse().ok());
        growth(
            &scratch.results(),
            "python_objects",
            ("cache.py", "keeps"),
            bytes.unwrap(),
        );
    }
}

#[test]
fn workers_that_index_a_list_copy_it() {
    let scratch = record("", "list_loader");
    let results = scratch.results();
    let row = finding(
        &results,
        ("copy_on_write", "reference_counts"),
        ("memory.py", "list_loader"),
    );
    // Each worker reads 10,240 of 400,000 strings, of which 16 share a page, and so copies a third of them.
    let untouched = (-(STEPS as f64) * 128.0 / 25_000.0).exp();
    assert_near(
        &row,
        "bytes",
        (2.0 * 25_000.0 * 4096.0 * (1.0 - untouched)) as u64,
        0.4,
    );
    assert_eq!(
        row["evidence"]
            .as_str()
            .unwrap()
            .matches(" in pid ")
            .count(),
        2,
        "{row}"
    );
    assert!(
        rows_of(&results, "memory_growth").is_empty(),
        "{}",
        screen(&results)
    );
}

#[test]
fn churn_a_bounded_cache_a_mapped_file_and_a_loader_of_arrays_get_no_finding() {
    for job in ["bounded", "bounded_bytes", "mapped", "array_loader"] {
        let scratch = record("", job);
        let results = scratch.results();
        assert_eq!(results.step_numbers().len() as u64, STEPS);
        for kind in ["memory_growth", "copy_on_write", "out_of_memory"] {
            assert!(
                rows_of(&results, kind).is_empty(),
                "{job}:\n{}",
                screen(&results)
            );
        }
    }
}
