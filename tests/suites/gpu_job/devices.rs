//! The GPU's clock, power and memory, from a stand-in for NVML.

use std::process::Command;

use profd_tests::{Job, workload};
use serde_json::{Value, json};

use crate::rig::Rig;

fn with_nvml<'a>(rig: &Rig, command: &'a mut Command) -> &'a mut Command {
    command
        .envs(rig.standin.variables())
        .env("LD_LIBRARY_PATH", rig.standin.built("nvml"))
        .env("STANDIN_NVML", rig.scratch.path("nvml"))
        .env("STANDIN_LATENCY_MS", "0")
}

/// `gpu_clocks.py` says what the phases are.
fn command(rig: &Rig, options: &str, phases: &str) -> Command {
    let arguments = format!("{} {phases}", workload("gpu_clocks.py").display());
    let mut command =
        (rig.scratch).run_command(&format!("--strict {options}"), "python3", &arguments);
    with_nvml(rig, &mut command);
    command
}

fn state(row: &Value) -> Value {
    let fields = ["name", "clock_mhz", "watts", "memory_bytes", "throttled_by"];
    fields.iter().map(|&field| row[field].clone()).collect()
}

#[test]
fn each_step_has_the_state_of_its_own_gpu_and_throttling_is_a_finding() {
    let rig = Rig::default();
    let options = "--step-on nvtx:step --wait 8 --warmup 8 --active 24";
    Job::run(&mut command(
        &rig,
        options,
        "28:1980:0:700:30 14:990:0x48:700:60",
    ))
    .succeeded();
    let results = rig.scratch.results();
    let rows = results.rows("devices");
    let steps = Vec::from_iter(rows.iter().map(|row| row["step"].as_u64().unwrap()));
    assert_eq!(steps, results.step_numbers());
    let used = 5_u64 << 30;
    assert_eq!(
        state(&rows[0]),
        json!(["Stand-in C", 1980, 594, used, null])
    );
    assert_eq!(
        state(&rows[23]),
        json!(["Stand-in C", 990, 297, used, "thermal"])
    );
    let summary = results.rows("summary");
    let finding = summary.iter().find(|row| row["kind"] == "gpu_throttled");
    assert_eq!(finding.unwrap()["name"], "GPU 2 (Stand-in C)");
}

#[test]
fn the_state_is_read_with_no_library_in_the_job() {
    let rig = Rig::default();
    let mut job = rig.standin.job();
    let job = crate::rig::start(job.args(["--steps", "10000"]));
    let state_file = rig.scratch.path("nvml");
    std::fs::write(state_file, format!("{} 1410 4 700", job.pid())).unwrap();
    let mut record = rig
        .scratch
        .profctl(&format!("record --pid {} --duration 1s", job.pid()));
    Job::run(with_nvml(&rig, &mut record)).succeeded();
    let rows = rig.scratch.results().rows("devices");
    assert_eq!(
        Vec::from_iter(rows.iter().map(state)),
        [json!(["Stand-in C", 1410, 423, 5_u64 << 30, "power_cap"])]
    );
}

#[test]
fn a_failure_of_nvml_is_explained_and_costs_nothing_else() {
    let rig = Rig::default();
    let mut command = rig
        .scratch
        .run_command("--strict", rig.standin.job_path(), "");
    let messages = Job::run(with_nvml(&rig, &mut command).env_remove("STANDIN_NVML"))
        .succeeded()
        .stderr;
    assert!(
        messages.contains("could not be read from NVML"),
        "{messages}"
    );
    assert!(messages.contains("driver is not loaded"), "{messages}");
    assert_eq!(rig.operations().len(), rig.standin.truth().operations.len());
}

#[test]
fn a_job_that_nvml_does_not_list_gets_only_a_gpu_on_which_it_has_run_work() {
    for (cudas_number, is_used) in [(0, true), (1, false)] {
        let rig = Rig::default();
        let mut command = command(&rig, "", "30:1980:0:700:30");
        let uuid = format!("GPU-01234567-89ab-cdef-fedc-ba987654320{cudas_number}");
        Job::run(command.env("HIDDEN", "1").env("STANDIN_NVML_UUID", uuid)).succeeded();
        let rows = rig.scratch.results().rows("devices");
        assert_eq!(rows.len(), usize::from(is_used), "{rows:?}");
    }
}
