//! Layers and the lines of backward nodes, against what the job's own hooks measure.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;
use std::process::Command;

use profd_tests::{
    Finished, Job, Results, Scratch, cache, measured, profctl, time_near, torch_python, workload,
};
use serde_json::Value;

use crate::{blames, marked};

fn ns(row: &Value, field: &str) -> u64 {
    row[field].as_u64().unwrap()
}

/// By layer, its forward and backward time in these steps.
fn by_hooks(job: &Finished, steps: &[u64]) -> BTreeMap<String, [u64; 2]> {
    let mut times = BTreeMap::<String, [u64; 2]>::new();
    for line in job
        .stdout
        .lines()
        .filter_map(|line| line.strip_prefix("layer "))
    {
        let words = Vec::from_iter(line.splitn(4, ' '));
        let [step, forward_ns, backward_ns] = [0, 1, 2].map(|at| words[at].parse::<u64>().unwrap());
        if steps.contains(&step) {
            let sums = times.entry(words[3].into()).or_default();
            *sums = [sums[0] + forward_ns, sums[1] + backward_ns];
        }
    }
    times
}

fn agrees_with_hooks(python: &Path, model: &str, steps: u64) {
    measured(|| {
        let scratch = Scratch::default();
        let words = format!("{} {model} {}", workload("layers.py").display(), steps + 4);
        let job = scratch
            .run(&format!("--wait 3 --active {steps}"), python, &words)
            .succeeded();
        let results = scratch.results();
        let (truth, rows) = (
            by_hooks(&job, &results.step_numbers()),
            results.rows("layers"),
        );
        assert!(
            rows.iter()
                .all(|row| truth.contains_key(row["name"].as_str().unwrap()))
        );
        let all_ns: u64 = results
            .rows("steps")
            .iter()
            .map(|row| ns(row, "total_ns"))
            .sum();
        let large = Vec::from_iter(truth.iter().filter(|(_, [a, b])| 20 * (a + b) > all_ns));
        assert!(large.len() >= 7, "{truth:?}");
        large
            .into_iter()
            .try_for_each(|(name, [forward_ns, backward_ns])| {
                let row = rows.iter().find(|row| row["name"] == **name).expect(name);
                let error = ns(row, "total_ns") as f64 / (forward_ns + backward_ns) as f64 - 1.0;
                println!("{model} {name:?}: {:+.1}%", 100.0 * error);
                let share = ns(row, "backward_ns") as f64 / ns(row, "total_ns") as f64;
                let true_share = *backward_ns as f64 / (forward_ns + backward_ns) as f64;
                assert!((share - true_share).abs() < 0.15, "{true_share}: {row}");
                time_near(ns(row, "total_ns"), forward_ns + backward_ns, 15)
            })
    });
}

#[test]
fn each_large_layer_takes_what_hooks_measure() {
    agrees_with_hooks(&torch_python(), "small", 120);
}

#[test]
#[ignore = "slow: make test-findings"]
fn so_do_the_layers_of_gpt2_and_a_resnet() {
    for model in ["gpt2", "resnet"] {
        agrees_with_hooks(&cache("training/bin/python"), model, 30);
    }
}

#[test]
fn recomputed_shared_and_sliced_layers_stay_in_their_models() {
    let scratch = Scratch::default();
    let job = workload("models.py").display().to_string();
    scratch
        .run("--wait 3 --active 40", torch_python(), &job)
        .succeeded();
    let rows = scratch.results().rows("layers");
    let models = BTreeSet::from_iter(rows.iter().map(|row| row["model"].as_str().unwrap()));
    assert_eq!(models, ["Net", "Net#2"].into());
    let total_ns = |model: &str, name: &str| {
        let row = rows
            .iter()
            .find(|row| row["model"] == model && row["name"] == name);
        ns(row.expect(name), "total_ns")
    };
    // The model that is called first has the plain name, and it is the narrow one.
    assert!(total_ns("Net#2", "blocks.1") > total_ns("Net", "blocks.1"));
    assert!(total_ns("Net", "tail.0") > 0);
    for model in ["Net", "Net#2"] {
        let parts = [
            "blocks.0", "blocks.1", "blocks.2", "blocks.3", "tail.0", "tail.1",
        ];
        let parts_ns: u64 = parts.map(|name| total_ns(model, name)).iter().sum();
        assert!(parts_ns <= total_ns(model, ""), "{rows:?}");
    }
}

#[test]
fn a_traces_layers_have_their_backward_time_and_fold_in_a_table() {
    let scratch = Scratch::default();
    let mut job = Command::new(torch_python());
    job.arg(workload("layers.py"))
        .args(["small", "3"])
        .arg(scratch.path("trace.json"));
    let truth = by_hooks(&Job::run(&mut job).succeeded(), &[0, 1, 2]);
    let rows = Results::at(scratch.path("trace.json")).rows("layers");
    assert_eq!(rows.len(), truth.len());
    // A trace's times lie around the hooks' own.
    for (theirs, ours) in [
        ("blocks.1.mlp.2", "Block_1.Sequential_1.Linear_3"),
        ("head.out", "Linear_4"),
    ] {
        let row = rows.iter().find(|row| row["name"] == ours).expect(ours);
        assert!(
            ns(row, "forward_ns") >= truth[theirs][0] && ns(row, "backward_ns") >= truth[theirs][1],
            "{row}"
        );
    }
    let own_ns: u64 = rows.iter().map(|row| ns(row, "self_ns")).sum();
    assert_eq!(
        (&rows[0]["name"], ns(&rows[0], "total_ns")),
        (&"".into(), own_ns)
    );

    let table = Job::run(profctl("report --view layers").arg(scratch.path("trace.json")))
        .succeeded()
        .stdout;
    let row = table
        .lines()
        .find(|line| line.starts_with("Block_*.Sequential_*.Linear_*"));
    assert_eq!(row.expect(&table).split_whitespace().nth(2), Some("4"));
}

#[test]
fn a_slow_node_has_the_line_that_made_it_and_not_the_one_that_was_seen_most() {
    // The PyTorch for arm64 runs on Python 3.11, where a comprehension is a function.
    let maker = if cfg!(target_arch = "aarch64") {
        "loss.<locals>.<listcomp>"
    } else {
        "loss"
    };
    for argument in ["", "checkpoint"] {
        let scratch = Scratch::default();
        let words = format!("{} {argument}", workload("picks.py").display());
        scratch
            .run("--wait 2 --active 12", torch_python(), &words)
            .succeeded();
        let (results, line) = (scratch.results(), marked("picks.py", "costly"));
        let folded = results.folded("cpu");
        let slices = folded.only(|stack| stack.contains("SliceBackward0"));
        let placed = slices.only(|stack| stack.contains(&format!("[made by {maker} ({line})]")));
        assert!(
            10 * placed.total() > 8 * slices.total(),
            "{} of {}",
            placed.total(),
            slices.total()
        );
        blames(
            &results,
            "slow_backward",
            &[format!("created by {maker} ({line})")],
        )
        .unwrap();
    }
}

#[test]
fn a_slow_backward_pass_that_cannot_be_watched_has_a_note() {
    let scratch = Scratch::default();
    let scripts = ["no_debug_registers.py", "picks.py"].map(workload);
    let words = format!("{} {}", scripts[0].display(), scripts[1].display());
    scratch
        .run("--wait 2 --active 12", torch_python(), &words)
        .succeeded();
    let rows = scratch.results().rows("summary");
    let note = rows.iter().find(|row| row["kind"] == "nodes_unwatched");
    assert!(note.unwrap().to_string().contains("os error 28"));
}

#[test]
fn a_notebooks_frames_are_named_by_cell_and_line() {
    let scratch = Scratch::default();
    let job = workload("notebook.py").display().to_string();
    scratch
        .run("", cache("training/bin/python"), &job)
        .succeeded();
    let folded = scratch.results().folded("cpu");
    let spinning = folded.only(|stack| stack.contains(";spin ("));
    let named = spinning.only(|stack| stack.contains("<module> (Cell In[3]:1);spin (Cell In[2]:"));
    assert!(spinning.total() > 0);
    assert_eq!(named.total(), spinning.total());
}
