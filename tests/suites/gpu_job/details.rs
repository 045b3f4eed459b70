//! Waits, copies, allocations, devices, and records that are not as they should be.

use profd_capture::model::{Event, GpuWork, SyncKind};
use profd_capture::proto::{Device, record::Kind};
use profd_tests::Job;
use profd_tests::standin::{Cuda, Standin};
use serde_json::json;

use crate::rig::{Rig, kernel_name};

fn cells<const N: usize>(rig: &Rig, view: &str, columns: [&str; N]) -> serde_json::Value {
    let rows = rig.scratch.results().rows(view);
    json!(Vec::from_iter(
        rows.iter()
            .filter(|row| row["memory"] != "resident")
            .map(|row| Vec::from(columns.map(|column| &row[column])))
    ))
}

fn device_names(rig: &Rig) -> Vec<(u32, String)> {
    let mut names = Vec::from_iter(rig.scratch.results().records().filter_map(
        |record| match record {
            Kind::Device(device) => Some((device.index, device.name)),
            _ => None,
        },
    ));
    names.sort();
    names.dedup();
    names
}

#[test]
fn every_layout_gives_copies_waits_allocations_and_devices() {
    for cuda in Cuda::EVERY_LAYOUT {
        let rig = Rig::with(cuda);
        rig.run("--profile-memory", "details 2").succeeded();
        assert_eq!(
            cells(&rig, "copies", ["name", "count", "bytes_per_second"]),
            json!([
                ["Memcpy HtoD (Pageable -> Device)", 2, 5_000_000_000u64],
                ["Memcpy HtoD (Pinned -> Device)", 2, 20_000_000_000u64],
                ["Memcpy PtoP (Device -> Device)", 2, 40_000_000_000u64],
            ])
        );
        assert_eq!(
            cells(&rig, "kernels", ["name", "class", "count", "total_ns"]),
            json!([
                ["ncclKernel_AllGather", "communication", 2, 14002],
                ["on_second", "compute", 1, 4001],
                ["instant", "compute", 2, 0]
            ])
        );
        assert_eq!(
            cells(
                &rig,
                "memory",
                ["name", "count", "bytes", "peak_bytes", "live_bytes"]
            ),
            json!([
                ["allocate_weights", 1, 3 << 20, 3 << 20, 3 << 20],
                ["allocate_scratch", 2, 2 << 20, 1 << 20, 0]
            ])
        );
        assert_eq!(
            device_names(&rig),
            [(0, "Stand-in A".into()), (1, "Stand-in B".into())]
        );
        let operations = rig.operations();
        let second = operations
            .iter()
            .find(|op| kernel_name(op) == "on_second")
            .unwrap();
        assert_eq!((second.device, second.context, second.stream), (1, 2, 33));
        assert!(operations.iter().any(|op| matches!(
            op.work,
            GpuWork::Copy {
                peers: Some([1, 0]),
                ..
            }
        )));

        let results = rig.scratch.results();
        let tid = |id| {
            results.records().find_map(|record| match record {
                Kind::Thread(thread) if thread.id == id => Some(thread.tid),
                _ => None,
            })
        };
        let mut waits = Vec::from_iter(results.events().filter_map(|event| match event {
            Event::Synchronization(wait) => Some((
                wait.correlation,
                tid(wait.thread).unwrap(),
                wait.kind,
                wait.stream,
            )),
            Event::ApiCall(call) if &*call.name == "cudaGetDevice" => panic!("a query was kept"),
            _ => None,
        }));
        waits.sort_by_key(|wait| wait.0);
        let truth = rig.standin.truth();
        let [.., stream, all] = &truth.calls[..] else {
            unreachable!()
        };
        assert_eq!(
            waits,
            [
                (stream.correlation, stream.tid, SyncKind::Stream, Some(33)),
                (all.correlation, all.tid, SyncKind::Context, None)
            ]
        );
        assert!(stream.tid != all.tid && truth.queries.contains(&"cudaGetDevice".into()));
        // The launch that failed is not waited for.
        assert_eq!(results.count("gpu_launches_without_record"), 0);
    }
}

#[test]
fn every_layout_gives_a_devices_properties() {
    for cuda in Cuda::EVERY_LAYOUT {
        let rig = Rig::with(cuda);
        rig.run("", "details 1").succeeded();
        let records = rig.scratch.results().records();
        let second = records.filter_map(|record| match record {
            Kind::Device(device) if device.index == 1 => Some(device),
            _ => None,
        });
        let second = second.last().unwrap();
        let expected = Device {
            process: second.process,
            index: 1,
            name: "Stand-in B".into(),
            uuid: "GPU-01234567-89ab-cdef-fedc-ba9876543201".into(),
            compute_major: 9,
            compute_minor: 0,
            multiprocessors: 132,
            threads_per_multiprocessor: 2048,
            blocks_per_multiprocessor: 32,
            registers_per_multiprocessor: 65536,
            shared_bytes_per_multiprocessor: 233_472,
            memory_bytes: 80 << 30,
        };
        assert_eq!(second, expected, "{cuda:?}");
    }
}

#[test]
fn allocations_are_off_unless_asked_for_and_the_driver_names_devices_that_cupti_does_not() {
    const ALLOCATIONS: u32 = 49;
    let rig = Rig::default();
    Job::run(
        rig.run_command("--strict", "details 1")
            .env("STANDIN_NO_DEVICES", "1"),
    )
    .succeeded();
    let calls = rig.standin.truth().cupti_calls;
    assert!(
        !calls
            .iter()
            .any(|call| call.name == "cuptiActivityEnable" && call.argument == ALLOCATIONS)
    );
    assert_eq!(
        device_names(&rig),
        [(0, "Stand-in A".into()), (1, "Stand-in B".into())]
    );
}

#[test]
fn a_gpu_clock_that_lags_is_mended_and_counted() {
    let rig = Rig::default();
    Job::run(
        rig.run_command("--strict", "stacks 2")
            .env("STANDIN_SKEW_MS", "5000"),
    )
    .succeeded();
    rig.assert_callers_have_their_time();
    let (truth, operations) = (rig.standin.truth().operations, rig.operations());
    for op in &operations {
        let true_one = truth
            .iter()
            .find(|true_one| true_one.correlation == op.correlation)
            .unwrap();
        assert!(op.start_ns + 4000 > true_one.launch_ns);
    }
    assert_eq!(
        rig.scratch.results().count("gpu_records_skewed"),
        operations.len() as u64
    );
}

#[test]
fn dropped_untimed_and_unordered_records_are_counted() {
    let rig = Rig::default();
    Job::run(
        rig.run_command("--strict", "stacks 2")
            .env("STANDIN_DROP_EVERY", "10"),
    )
    .succeeded();
    let (results, launched) = (
        rig.scratch.results(),
        rig.standin.truth().operations.len() as u64,
    );
    assert_eq!(
        (
            results.count("gpu_records_lost"),
            results.count("gpu_records")
        ),
        (launched / 10, launched - launched / 10)
    );
    assert!(results.count("gpu_records_unordered") > 0);

    // The job exits with its work still to run.
    let mut command = rig.scratch.run_command("", "python3", "-c");
    command
        .arg("import ctypes, os; ctypes.CDLL(os.environ['STANDIN_CUPTI']).standin_memset(7, 1, 1)");
    Job::run(
        command
            .envs(rig.standin.variables())
            .env("STANDIN_LATENCY_MS", "3600000"),
    )
    .succeeded();
    assert_eq!(results.count("gpu_records_untimed"), 1);
}

#[test]
fn records_that_cupti_holds_back_are_kept_and_counted_as_late() {
    let rig = Rig::default();
    let mut command = rig.scratch.run_command("--strict", "python3", "-c");
    // The long kernel holds back the buffer that it shares with some of the short ones.
    command.arg(
        "import ctypes, os; cuda = ctypes.CDLL(os.environ['STANDIN_CUPTI'])
for i in range(13): cuda.standin_kernel(b'k', i, 2_000_000_000 if i in (5, 6, 7) else 1, 1, 1)
cuda.standin_synchronize()",
    );
    Job::run(command.envs(rig.standin.variables())).succeeded();
    let results = rig.scratch.results();
    assert_eq!(results.count("gpu_records"), 13);
    assert!(results.count("gpu_records_late") > 0);
}

#[test]
fn cupti_is_found_beside_the_runtime_and_in_the_toolkit() {
    for (directory, variable, value) in [
        (
            "nvidia/cuda_cupti/lib",
            "LD_PRELOAD",
            "nvidia/cuda_runtime/lib/libcudart.so.13",
        ),
        ("cuda/extras/CUPTI/lib64", "CUDA_HOME", "cuda"),
    ] {
        let rig = Rig::default();
        rig.scratch.shell(&format!(
            "mkdir -p {directory} nvidia/cuda_runtime/lib cuda/lib64; ln -s {} {directory}
             cc -shared -xc /dev/null -o nvidia/cuda_runtime/lib/libcudart.so.13",
            rig.standin.cupti_path().display()
        ));
        let mut command =
            rig.scratch
                .run_command("--strict", rig.standin.job_path(), "--steps=1 --no-cupti");
        Job::run(command.env(variable, rig.scratch.path(value))).succeeded();
        assert_eq!(rig.operations().len(), 8);
    }
}

#[test]
fn the_newest_cupti_that_the_driver_supports_is_chosen_unless_the_runtime_is_older() {
    for (driver, runtime, chosen) in [
        ("580.65.06", "", "libcupti.so.13"),
        ("550.54.15", "", "libcupti.so.12"),
        ("580.65.06", "libcudart.so.12", "libcupti.so.12"),
        ("470.82.01", "", ""),
    ] {
        let (rig, older) = (Rig::default(), Standin::new(Cuda::V12));
        rig.scratch.shell(&format!(
            "cp {} {} {} .; cp {} libcuda.so.{driver}; ln -s libcuda.so.{driver} libcuda.so.1
             cc -shared -xc /dev/null -o libcudart.so.12",
            rig.standin.job_path().display(),
            rig.standin.cupti_path().display(),
            older.cupti_path().display(),
            rig.standin.built("libcuda.so.1").display(),
        ));
        let mut command = rig.scratch.run_command("", "env", "");
        command.arg(format!(
            "LD_LIBRARY_PATH={}",
            rig.scratch.path("").display()
        ));
        command.args([&format!("LD_PRELOAD={runtime}"), "LD_DEBUG=libs"]);
        let finished = Job::run(command.args(["./job", "--steps=1", "--no-cupti"])).succeeded();
        let started = finished
            .stderr
            .lines()
            .filter(|line| line.contains("calling init"));
        let names = started.filter_map(|line| Some(&line[line.find("libcupti")?..]));
        assert_eq!(String::from_iter(names), chosen, "{driver}");
        assert_eq!(
            rig.operations().len(),
            if chosen.is_empty() { 0 } else { 8 }
        );
        assert_eq!(
            finished.stderr.contains("PROFD_CUPTI"),
            chosen.is_empty(),
            "{}",
            finished.stderr
        );
    }
}

#[test]
fn the_cupti_of_the_jobs_python_packages_goes_before_the_systems() {
    const PACKAGES: &str = "env/lib/python3.12/site-packages";
    let (preload, path) = (
        format!("LD_PRELOAD={PACKAGES}/cupy.so"),
        format!("PYTHONPATH=none:{PACKAGES}"),
    );
    for (program, setting, directory) in [
        ("env/bin/python", "A=", "nvidia/cu13/lib"),
        ("env/bin/python", "A=", "../.."),
        ("elsewhere/bin/python", &preload, "nvidia/cuda_cupti/lib"),
        ("elsewhere/bin/python", &path, "nvidia/cu13/lib"),
        (
            "elsewhere/bin/python",
            "PYTHONUSERBASE=env",
            "nvidia/cu13/lib",
        ),
    ] {
        let rig = Rig::default();
        rig.scratch.shell(&format!(
            "mkdir -p {PACKAGES}/{directory} env/bin elsewhere/bin elsewhere/lib/python3.12 system
             ln -s {} {program}
             cp {cupti} {PACKAGES}/{directory}; cp {cupti} system
             cc -shared -xc /dev/null -o {PACKAGES}/cupy.so",
            rig.standin.job_path().display(),
            cupti = rig.standin.cupti_path().display()
        ));
        let mut command = rig.scratch.run_command("", "env", "LD_DEBUG=libs");
        command.args(["LD_LIBRARY_PATH=system", setting]);
        let finished = Job::run(command.args([program, "--steps=1", "--no-cupti"])).succeeded();
        let lines = finished.stderr.lines();
        let started = Vec::from_iter(
            lines.filter(|line| line.contains("calling init") && line.contains("libcupti")),
        );
        let expected = format!("{PACKAGES}/{directory}/libcupti.so.13");
        assert!(
            matches!(started[..], [only] if only.ends_with(&expected)),
            "{started:?}"
        );
        assert_eq!(rig.operations().len(), 8);
    }
}

#[test]
fn of_two_series_of_cupti_the_one_that_pytorch_was_built_for_is_loaded() {
    for (version, chosen) in [("12.8", "libcupti.so.12"), ("13.0", "libcupti.so.13")] {
        let rig = Rig::default();
        rig.scratch.shell(&format!(
            "mkdir -p p/torch p/nvidia/cu13/lib; echo \"cuda: Optional[str] = '{version}'\" >p/torch/version.py
             for series in 12 13; do cp {} p/nvidia/cu13/lib/libcupti.so.$series; done",
            rig.standin.cupti_path().display()
        ));
        let mut command = rig
            .scratch
            .run_command("", "env", "LD_DEBUG=libs PYTHONPATH=p");
        command.arg(rig.standin.job_path());
        let stderr = Job::run(command.args(["--steps=1", "--no-cupti"]))
            .succeeded()
            .stderr;
        let started = stderr.lines().filter(|line| line.contains("calling init"));
        let names = started.filter_map(|line| Some(&line[line.find("libcupti")?..]));
        assert_eq!(String::from_iter(names), chosen);
    }
}
