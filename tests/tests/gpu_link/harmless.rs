//! The job comes first.

use std::fs;
use std::io::IoSlice;
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::fs::MetadataExt;
use std::process::Command;

use nix::sys::signal::{Signal, kill};
use nix::sys::socket::{
    self, AddressFamily, ControlMessage, MsgFlags, SockFlag, SockType, UnixAddr,
};
use nix::unistd::Pid;
use profd::gpu::{self, LinkEvent};
use profd_inject_abi::ring::Reader;
use profd_inject_abi::{self as abi, Record, Reply};
use profd_tests::standin::{Cuda, Standin};

use crate::rig::{Job, Recording, eventually, now_ns};

const CUPTI_IS_TAKEN: i32 = 39;

/// A bare connection, for what a `Link` would never do.
fn connect(job: &Job) -> OwnedFd {
    let name = abi::socket_name(
        fs::metadata("/proc/self/ns/pid").unwrap().ino(),
        job.child.id(),
    );
    let socket = socket::socket(
        AddressFamily::Unix,
        SockType::SeqPacket,
        SockFlag::SOCK_CLOEXEC,
        None,
    )
    .unwrap();
    socket::connect(
        socket.as_raw_fd(),
        &UnixAddr::new_abstract(name.as_bytes()).unwrap(),
    )
    .unwrap();
    socket
}

fn send(socket: &OwnedFd, message: &[u8], extras: &[ControlMessage]) {
    socket::sendmsg::<()>(
        socket.as_raw_fd(),
        &[IoSlice::new(message)],
        extras,
        MsgFlags::empty(),
        None,
    )
    .unwrap();
}

fn reply(socket: &OwnedFd) -> Option<Reply> {
    let mut message = [0; abi::MESSAGE_BYTES];
    socket::recv(socket.as_raw_fd(), &mut message, MsgFlags::empty()).unwrap();
    Reply::decode(&message)
}

fn start_bare(job: &Job, ring_bytes: usize) -> (OwnedFd, Reader) {
    let socket = connect(job);
    let (mut ring, descriptor) = Reader::create(ring_bytes).unwrap();
    send(
        &socket,
        &abi::Command::Start.encode(),
        &[ControlMessage::ScmRights(&[descriptor.as_raw_fd()])],
    );
    eventually("tracing starts", || {
        matches!(ring.read(), Ok(Some(Record::Started { .. })))
    });
    (socket, ring)
}

fn await_unsubscription(standin: &Standin) {
    eventually("the library unsubscribes", || {
        standin.truth().count_cupti_calls("cuptiUnsubscribe") == 1
    });
}

fn descriptors(job: &Job) -> Vec<String> {
    let entries = fs::read_dir(format!("/proc/{}/fd", job.child.id())).unwrap();
    let targets = entries.filter_map(|entry| fs::read_link(entry.unwrap().path()).ok());
    targets.map(|target| target.display().to_string()).collect()
}

#[test]
fn nothing_is_touched_without_a_session_that_traces() {
    for cuda in Cuda::ALL {
        let standin = Standin::new(cuda);
        let mut job = Job::prepared(&mut standin.job());
        assert_eq!(job.ask("nvtx"), 1);
        job.steps(1);
        let mut recording = Recording::open(job.child.id(), false);
        recording.until(|event| *event == LinkEvent::Connected);
        job.steps(1);
        recording.settle(now_ns());
        recording.close();
        job.finish();
        let truth = standin.truth();
        assert_eq!((truth.operations.len(), truth.cupti_calls.len()), (16, 0));
    }
}

#[test]
fn cuinit_waits_only_while_the_session_exists_and_not_for_ever() {
    let standin = Standin::new(Cuda::V13);
    let environment = gpu::environment(true).unwrap();
    let run = || {
        assert!(
            standin
                .job()
                .envs(environment.variables.clone())
                .arg("--steps=1")
                .output()
                .unwrap()
                .status
                .success()
        )
    };
    run();
    drop(environment.hold);
    run();
    let durations = standin.truth().init_durations_ns;
    // The limit is two seconds.
    assert_eq!(
        Vec::from_iter(durations.iter().map(|&ns| ns >= 2_000_000_000)),
        [true, false]
    );
}

#[test]
fn another_profiler_can_subscribe_after_a_window() {
    for cuda in Cuda::ALL {
        let standin = Standin::new(cuda);
        let mut job = Job::prepared(&mut standin.job());
        let mut recording = Recording::started(&job);
        job.steps(1);
        assert_eq!(job.ask("other-profiler 1"), CUPTI_IS_TAKEN);
        recording.close();
        await_unsubscription(&standin);
        eventually("CUPTI is free", || job.ask("other-profiler 1") == 0);
        job.steps(1);
        let maps = fs::read_to_string(format!("/proc/{}/maps", job.child.id())).unwrap();
        assert!(!maps.contains("profd-ring"));
        job.finish();
        assert!(
            standin
                .truth()
                .operations
                .iter()
                .all(|operation| operation.traced == (operation.step == Some(0)))
        );
    }
}

#[test]
fn cupti_is_finalized_where_that_is_safe_and_works_again_afterwards() {
    for (cuda, finalizations) in [(Cuda::V12, 0), (Cuda::V13, 2)] {
        let standin = Standin::new(cuda);
        let mut job = Job::prepared(&mut standin.job());
        job.tell("steps 1000000");
        let mut windows = 0;
        // Finalizing needs a CUDA call soon after the window, which a starved job may not make.
        eventually("enough windows end well", || {
            let mut recording = Recording::started(&job);
            recording.until(|event| matches!(event, LinkEvent::Records { operations, .. } if !operations.is_empty()));
            recording.close();
            windows += 1;
            windows >= 3 && standin.truth().count_cupti_calls("cuptiFinalize") >= finalizations
        });
    }
}

#[test]
fn another_profiler_is_left_alone_and_named() {
    for cuda in Cuda::ALL {
        let standin = Standin::new(cuda);
        let mut job = Job::prepared(&mut standin.job());
        assert_eq!(job.ask("other-profiler 1"), 0);
        let mut recording = Recording::open(job.child.id(), true);
        recording.await_problem("gpu_other_profiler");
        job.steps(1);
        recording.settle(now_ns());
        assert_eq!(standin.truth().cupti_calls.len(), 1);

        assert_eq!(job.ask("other-profiler 0"), 0);
        recording.link().set_tracing(true);
        recording.await_start();
        job.steps(1);
        recording.settle(now_ns());
        recording.assert_holds_steps(&standin, &[1]);
    }
}

#[test]
fn a_second_engine_is_turned_away_while_the_first_goes_on() {
    let standin = Standin::new(Cuda::V13);
    let mut job = Job::prepared(&mut standin.job());
    let mut first = Recording::started(&job);
    let mut second = Recording::open(job.child.id(), true);
    second.await_problem("gpu_other_engine");
    second.link().set_tracing(false);
    second.close();
    job.steps(1);
    first.settle(now_ns());
    first.assert_holds_steps(&standin, &[0]);
}

#[test]
fn tracing_stops_when_the_engine_is_killed_and_a_later_one_can_record() {
    for cuda in Cuda::ALL {
        let standin = Standin::new(cuda);
        let mut job = Job::prepared(&mut standin.job());
        let (socket, _ring) = start_bare(&job, 1 << 20);
        let mut engine = Command::new("sleep")
            .arg("600")
            .stdin(socket)
            .spawn()
            .unwrap();
        job.steps(1);
        engine.kill().unwrap();
        engine.wait().unwrap();
        await_unsubscription(&standin);
        job.steps(1);
        assert!(!standin.truth().operations.last().unwrap().traced);

        let mut recording = Recording::started(&job);
        job.steps(1);
        recording.settle(now_ns());
        recording.assert_holds_steps(&standin, &[2]);
        job.finish();
    }
}

#[test]
fn a_full_ring_drops_and_counts() {
    let standin = Standin::new(Cuda::V13);
    let mut job = Job::prepared(&mut standin.job());
    let (_socket, mut ring) = start_bare(&job, 4096);
    job.steps(100);
    job.finish();
    let records = std::iter::from_fn(|| ring.read().unwrap());
    let kept = records
        .filter(|record| matches!(record, Record::Call { .. } | Record::Operation { .. }))
        .count();
    assert!(kept < 100);
    assert_eq!(kept + ring.newly_lost().unwrap() as usize, 1600);
}

#[test]
fn fork_signals_and_exit_leave_the_job_and_the_recording_whole() {
    for cuda in Cuda::ALL {
        let standin = Standin::new(cuda);
        let mut job = Job::prepared(&mut standin.job());
        let mut recording = Recording::started(&job);
        job.steps(1);
        assert_eq!(job.ask("fork"), 0);
        assert_eq!(job.ask("signal"), Signal::SIGUSR1 as i32);
        job.steps(1);
        job.ask("synchronize");
        job.finish();
        recording.await_closed();
        recording.assert_holds_steps(&standin, &[0, 1]);
    }
}

#[test]
fn exec_closes_the_link_and_leaves_no_descriptor() {
    let standin = Standin::new(Cuda::V13);
    let mut job = Job::prepared(&mut standin.job());
    let at_first = descriptors(&job).len();
    let mut recording = Recording::started(&job);
    job.steps(1);
    job.tell("exec");
    job.await_script();
    recording.await_closed();
    assert_eq!(descriptors(&job).len(), at_first);
    Recording::started(&job).close();
    job.finish();
}

#[test]
fn a_killed_job_has_flushed_by_itself() {
    let standin = Standin::new(Cuda::V13);
    let mut job = Job::prepared(&mut standin.job());
    let mut recording = Recording::started(&job);
    job.steps(1);
    while recording.operations.len() + recording.calls.len() < 16 {
        recording.until(|_| true);
    }
    kill(Pid::from_raw(job.child.id() as i32), Signal::SIGKILL).unwrap();
    recording.await_closed();
    recording.assert_holds_steps(&standin, &[0]);
}

#[test]
fn descriptors_that_the_job_has_taken_over_are_left_to_it() {
    let standin = Standin::new(Cuda::V13);
    let mut job = Job::prepared(&mut standin.job());
    let mut recording = Recording::started(&job);
    // Stopped, so that the stand-in is not writing its truth through a descriptor meanwhile.
    recording.link().set_tracing(false);
    await_unsubscription(&standin);
    job.ask("replace-descriptors 8");
    recording.close();
    eventually("the library's thread ends", || {
        fs::read_dir(format!("/proc/{}/task", job.child.id()))
            .unwrap()
            .count()
            == 2
    });
    assert_eq!(
        descriptors(&job)
            .iter()
            .filter(|target| *target == "/dev/null")
            .count(),
        8
    );
    job.finish();
}

#[test]
fn garbage_in_the_ring_ends_the_recording_and_nothing_else() {
    for cuda in Cuda::ALL {
        let standin = Standin::new(cuda);
        let mut job = Job::prepared(&mut standin.job());
        let mut recording = Recording::started(&job);
        assert_eq!(job.ask("scribble"), 0);
        job.steps(1);
        recording.await_problem("gpu_corrupt");
        recording.await_closed();
        await_unsubscription(&standin);
        job.steps(1);
        job.finish();
    }
}

#[test]
fn garbage_strangers_and_idle_connections_do_not_keep_an_engine_out() {
    assert!(
        nix::unistd::geteuid().is_root(),
        "speaking as another user takes root"
    );
    let standin = Standin::new(Cuda::V13);
    let job = Job::prepared(&mut standin.job());
    let socket = connect(&job);
    send(&socket, b"not a command", &[]);
    assert_eq!(
        reply(&socket),
        Some(Reply::Incompatible {
            version: abi::VERSION
        })
    );

    let socket = connect(&job);
    let stranger = nix::libc::ucred {
        pid: std::process::id() as i32,
        uid: 54321,
        gid: 54321,
    }
    .into();
    send(
        &socket,
        &abi::Command::Start.encode(),
        &[ControlMessage::ScmCredentials(&stranger)],
    );
    assert_eq!(reply(&socket), Some(Reply::Denied));
    assert_eq!(standin.truth().cupti_calls.len(), 0);

    let _idle: Vec<_> = (0..40).map(|_| connect(&job)).collect();
    Recording::started(&job).close();
    job.finish();
}
