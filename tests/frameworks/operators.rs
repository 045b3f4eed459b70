//! `--view ops` names what each framework's symbols tell.

use std::process::Command;

use profd_tests::{Scratch, cache, python_workload};

use crate::rig::script;

/// Each of `names` must have a sampled row, and one of them the most self time.
fn assert_operators(mut job: Command, names: &[&str]) {
    let scratch = Scratch::default();
    scratch.record_loop("--frequency 1999", &mut job);
    let rows = scratch.results().rows("ops");
    let found: Vec<_> = rows
        .iter()
        .map(|row| row["name"].as_str().unwrap())
        .collect();
    assert!(names.iter().all(|name| found.contains(name)), "{found:?}");
    assert!(names.contains(&found[0]), "{found:?}");
    assert!(rows.iter().all(|row| row["source"] == "sampled"));
}

#[test]
fn tensorflow() {
    assert_operators(
        script("tensorflow", "keras_fit.py dataset 400"),
        &["FusedMatMulOp", "BaseBatchMatMulOp", "BinaryOp"],
    );
}

#[test]
fn mxnet() {
    let names = ["FullyConnected", "FullyConnectedGrad", "MultiSGDUpdate"];
    assert_operators(script("mxnet", "mxnet_train.py gluon 200"), &names);
}

#[test]
fn jax() {
    assert_operators(
        script("jax", "jax_train.py 200"),
        &["YnnFusionThunk", "KernelThunk"],
    );
}

#[test]
fn pytorch_1_8() {
    let job = python_workload(
        cache("frameworks/torch1.8/bin/python"),
        "loops.py 200 manual",
    );
    assert_operators(job, &["aten::addmm", "aten::mm", "AddmmBackward"]);
}
