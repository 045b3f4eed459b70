//! `--pod` and `--job`, against cgroups and log folders that are laid out as the real ones are.

use std::fs;
use std::path::{Path, PathBuf};

use nix::sys::signal::Signal;
use profd_tests::{Cgroup, Job};

use crate::rig::{self, ALICE, BOB, ON_TRAIN_STEP, ROOT, Rig};

/// Cgroups under one of the test's own.
struct Tree(Cgroup);

impl Tree {
    fn start(&self, rig: &Rig, path: &str, uid: u32, arguments: &str) -> Job {
        let cgroup = self.0.path().join(path);
        fs::create_dir_all(&cgroup).unwrap();
        let script = format!(
            "echo $$ >{}/cgroup.procs; exec setpriv --reuid {uid} --regid {uid} --clear-groups ./steps {arguments}",
            cgroup.display()
        );
        let mut job = Job::start(&mut rig.command(ROOT, &script));
        job.expect("ready");
        job
    }
}

impl Drop for Tree {
    fn drop(&mut self) {
        fn remove(cgroup: &Path) {
            let entries = fs::read_dir(cgroup)
                .unwrap()
                .map(|entry| entry.unwrap().path());
            let inner: Vec<PathBuf> = entries.filter(|path| path.is_dir()).collect();
            inner.iter().for_each(|path| remove(path));
            let _ = fs::remove_dir(cgroup);
        }
        remove(self.0.path());
    }
}

fn pids(rig: &Rig, folder: &str) -> Vec<u32> {
    let recorded = rig
        .results(folder)
        .processes()
        .into_iter()
        .filter(|one| !one.only_woke);
    let pids: std::collections::BTreeSet<_> = recorded.map(|one| one.pid).collect();
    pids.into_iter().collect()
}

fn sorted<const N: usize>(jobs: [&Job; N]) -> [u32; N] {
    let mut pids = jobs.map(Job::pid);
    pids.sort_unstable();
    pids
}

#[test]
fn a_pod_is_found_by_name_and_its_processes_carry_its_names() {
    let uid = |digit: u32| {
        format!(
            "{:08x}-0000-4000-8000-00000000000{digit}",
            std::process::id()
        )
    };
    let [main, side, other] = ["a", "b", "c"].map(|digit| digit.repeat(64));
    let scratch = rig::scratch();
    scratch.shell(&format!(
        "mkdir -p log/containers log/pods/ml_trainer-0_{} log/pods/dev_trainer-0_{} log/pods/ml_idle_{}
         cd log/containers; touch trainer-0_ml_py-torch-{main}.log trainer-0_ml_side-{side}.log trainer-0_dev_x-{other}.log",
        uid(1), uid(2), uid(3)
    ));
    let rig = Rig::on(scratch, "kubelet_logs = 'log'");
    let tree = Tree(Cgroup::new("pods"));
    let slice = format!(
        "kubepods.slice/kubepods-pod{}.slice",
        uid(1).replace('-', "_")
    );
    let mut first = tree.start(
        &rig,
        &format!("{slice}/cri-containerd-{main}.scope"),
        ALICE,
        "100000 10",
    );
    let mut stranger = tree.start(
        &rig,
        &format!("kubepods/pod{}/{other}", uid(2)),
        BOB,
        "100000 10",
    );
    for (name, fault) in [
        ("trainer-0", "name one of dev/trainer-0, ml/trainer-0"),
        ("ml/trainer0", "near matches: ml/trainer-0"),
        ("idle", "has no process on this host"),
    ] {
        rig.profctl(ROOT, &format!("record --pod {name}"))
            .exited(1)
            .said(fault);
    }

    let mut recorder = rig.start(
        ROOT,
        "record --pod ml/trainer-0 -o out --format pprof,otlp,chrome,perfetto",
    );
    recorder.expect_message("active");
    let mut late = tree.start(&rig, &format!("{slice}/crio-{side}.scope"), BOB, "1 1");
    first.go();
    stranger.go();
    profd_tests::eventually(|| pids(&rig, "out").len() == 2);
    first.let_run(10);
    recorder.end(Signal::SIGINT).succeeded();
    assert_eq!(pids(&rig, "out"), sorted([&first, &late]));
    late.go();
    for process in rig
        .results("out")
        .processes()
        .iter()
        .filter(|one| !one.only_woke)
    {
        let container = if process.pid == first.pid() {
            "py-torch"
        } else {
            "side"
        };
        assert_eq!(
            [
                &process.pod_namespace,
                &process.pod,
                &process.container_name,
                &process.pod_uid
            ],
            ["ml", "trainer-0", container, &uid(1)]
        );
    }
    rig.scratch.shell(
        "cd out; zcat profile.pb.gz >pprof; grep -q k8s.pod.name profile.otlp
         for file in pprof profile.otlp trace.json; do grep -q trainer-0 $file; grep -q py-torch $file; done",
    );
    let [names] = rig.results("out").query(
        "trace.pftrace",
        ["select name from process where name like 'steps%' order by name"],
    );
    assert_eq!(names[0]["name"], "steps in ml/trainer-0/py-torch");
}

#[test]
fn a_slurm_job_is_recorded_by_its_owner_alone() {
    let (rig, id) = (Rig::new(""), std::process::id());
    let tree = Tree(Cgroup::new("jobs"));
    let task = |job: String, path: &str, uid| {
        tree.start(
            &rig,
            &format!("slurmstepd.scope/job_{job}/step_0/{path}"),
            uid,
            "8 20",
        )
    };
    let mut tasks =
        [0, 1].map(|number| task(id.to_string(), &format!("user/task_{number}"), ALICE));
    let _supervisor = task(id.to_string(), "slurm", ROOT);
    let _other_job = task(format!("{id}0"), "user/task_0", ALICE);
    // As where Slurm uses no cgroups.
    let mut bare = Job::start(
        rig.command(ALICE, "exec ./steps 8 20")
            .env("SLURM_JOB_ID", id.to_string()),
    );
    bare.expect("ready");

    rig.profctl(BOB, &format!("record --job {id}"))
        .exited(1)
        .said("another user");
    rig.profctl(ALICE, &format!("record --job {id}1"))
        .exited(1)
        .said("no process on this host");
    rig.profctl(ALICE, "record --job 12_3")
        .exited(2)
        .said("squeue");
    // As under `srun`, where the client is part of the job.
    let record =
        format!("exec ./profctl record --job {id} {ON_TRAIN_STEP} --wait 2 --active 2 -o out");
    let mut recorder = Job::start(
        rig.command(ALICE, &record)
            .env("SLURM_JOB_ID", id.to_string()),
    );
    recorder.expect_message("boundary");
    tasks.iter_mut().chain([&mut bare]).for_each(Job::go);
    recorder.finish().succeeded();
    assert_eq!(pids(&rig, "out"), sorted([&tasks[0], &tasks[1], &bare]));
    let mut steps = rig.results("out").step_numbers();
    steps.sort_unstable();
    assert_eq!(steps, [2, 2, 2, 3, 3, 3]);
}

/// As Slurm 26.05 lays out a heterogeneous job, whose tasks have set their titles.
#[test]
fn a_job_is_found_under_sluids_with_all_its_components() {
    let (rig, leader) = (Rig::new(""), std::process::id() + 5_000_000);
    let tree = Tree(Cgroup::new("sluids"));
    // It does what setproctitle does: it moves the variables, and blanks their first place.
    let task = "import ctypes, os, sys
for name, value in os.environb.items(): os.putenv(name, value)
start, end = map(int, open('/proc/self/stat').read().split()[47:49])
ctypes.memset(start, 0, end - start)
print('ready', os.getpid(), flush=True)
sys.stdin.read()";
    std::fs::write(rig.scratch.path("task.py"), task).unwrap();
    let step = |sluid: &str, own: u32, whole: u32| {
        let cgroup = tree
            .0
            .path()
            .join(format!("slurmstepd.scope/{sluid}/step_0"));
        fs::create_dir_all(&cgroup).unwrap();
        let script = format!(
            "echo $$ >{}/cgroup.procs; exec bash -c 'exec -a \"slurmstepd: [{own}.0]\" sh -c \"SLURM_JOB_ID={whole} \
             setpriv --reuid {ALICE} --regid {ALICE} --clear-groups /usr/bin/python3 task.py; :\"'",
            cgroup.display()
        );
        let mut job = Job::start(&mut rig.command(ROOT, &script));
        let pid: u32 = job.expect("ready")["ready ".len()..].parse().unwrap();
        (job, pid)
    };
    let steps = [
        step("sEKNKTV3WPV500", leader, leader),
        step("sEKNKTV3WPV501", leader + 1, leader),
        step("sEKNKTV3WPV502", leader + 2, leader + 2),
    ];
    let [first, second, _] = steps.each_ref().map(|(_, pid)| *pid);
    for (id, mut expected) in [
        (leader.to_string(), vec![first, second]),
        ((leader + 1).to_string(), vec![second]),
        ("sEKNKTV3WPV501".into(), vec![second]),
    ] {
        rig.profctl(ALICE, &format!("record --job {id} -d 0.3 -o out --force"));
        expected.sort_unstable();
        assert_eq!(pids(&rig, "out"), expected, "{id}");
    }
    for (job, _) in steps {
        job.finish();
    }
}
