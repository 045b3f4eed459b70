//! Jobs under `torch.compile`.

use profd_tests::{Job, Scratch, torch_python, workload};
use serde_json::json;

use crate::{findings, marked, screen};

fn run(options: &str, job: &str) -> Scratch {
    let scratch = Scratch::default();
    let mut command = scratch.run_command(options, torch_python(), "");
    command
        .env("TORCHINDUCTOR_CACHE_DIR", scratch.path("cache"))
        .env("TORCHINDUCTOR_COMPILE_THREADS", "1");
    Job::run(command.arg(workload("compiles.py")).arg(job)).succeeded();
    scratch
}

#[test]
fn each_compilation_is_counted_with_its_guard_until_dynamo_gives_up() {
    let scratch = run("", "recompiling");
    let results = scratch.results();
    let [row] = &results.rows("compiles")[..] else {
        panic!("{}", screen(&results))
    };
    let place = marked("compiles.py", "scale");
    assert_eq!(
        ["name", "place", "count", "timed", "gave_up", "reason"].map(|field| row[field].clone()),
        [
            json!("scale"),
            json!(place),
            json!(8),
            json!(8),
            json!(true),
            json!("mode == '...'")
        ]
    );
    let summary = results.rows("summary");
    assert!(summary.iter().any(|row| row["kind"] == "compile_gave_up"));
    let compiling = findings(&results)
        .into_iter()
        .find(|row| row["cause"] == "compile");
    let text = compiling.unwrap_or_else(|| panic!("{}", screen(&results)))["text"].to_string();
    assert!(
        text.contains(&format!("Dynamo compiled scale ({place})")) && text.contains("mode == "),
        "{text}"
    );
}

#[test]
#[ignore = "compiles C++ for a minute: make test-findings"]
fn fused_kernels_are_operators_under_the_users_line() {
    let scratch = run("--wait 5 --active 50 --step-timeout 10m", "fused");
    let results = scratch.results();
    let rows = results.rows("ops");
    assert!(
        rows[0]["name"].as_str().unwrap().starts_with("cpp_fused_"),
        "{}",
        rows[0]
    );
    let fused = results
        .folded("cpu")
        .only(|stack| stack.contains(";cpp_fused_"));
    let line = marked("compiles.py", "call");
    assert_eq!(
        fused.only(|stack| stack.contains(&line)).total(),
        fused.total()
    );
    assert!(
        results
            .rows("functions")
            .iter()
            .all(|row| row["name"] != "kernel")
    );
}
