//! What an event wait depends on, and the times for which the driver holds a call up.

use profd_capture::model::{Event, EventRecord, SyncKind, Synchronization};
use profd_tests::Job;
use profd_tests::standin::Cuda;

use crate::rig::Rig;

fn waits_of(rig: &Rig, program: &str) -> Vec<Synchronization> {
    Job::run(&mut rig.python_command(program)).succeeded();
    let mut waits = Vec::from_iter(rig.scratch.results().events().filter_map(
        |event| match event {
            Event::Synchronization(wait) => Some(wait),
            _ => None,
        },
    ));
    waits.sort_by_key(|wait| wait.correlation);
    waits
}

#[test]
fn an_event_wait_names_the_latest_recording_of_its_event() {
    for cuda in Cuda::EVERY_LAYOUT {
        let rig = Rig::with(cuda);
        let waits = waits_of(
            &rig,
            "
cuda.standin_record_event(1, 7); cuda.standin_record_event(2, 13); cuda.standin_await_event(21, 1)
cuda.standin_record_event(1, 14); cuda.standin_await_event(22, 1); cuda.standin_event_synchronize(2)
cuda.standin_await_event(23, 3)
cuda.standin_destroy_event(2); cuda.standin_await_event(24, 2)
cuda.standin_begin_stream_capture(7)
cuda.standin_record_event(1, 7); cuda.standin_await_event(13, 1)
cuda.standin_end_stream_capture(7)
cuda.standin_stream_synchronize(7)",
        );
        let calls = rig.standin.truth().calls;
        let recordings = Vec::from_iter(calls.iter().filter(|call| call.name == "cudaEventRecord"));
        let record = |index: usize, stream| {
            let correlation = recordings[index].correlation;
            Some(EventRecord {
                stream,
                correlation,
            })
        };
        assert_eq!(
            Vec::from_iter(
                waits
                    .iter()
                    .map(|wait| (wait.kind, wait.stream, wait.awaited))
            ),
            [
                (SyncKind::StreamWaitsForEvent, Some(21), record(0, 7)),
                (SyncKind::StreamWaitsForEvent, Some(22), record(2, 14)),
                (SyncKind::Event, None, record(1, 13)),
                (SyncKind::StreamWaitsForEvent, Some(23), None),
                (SyncKind::StreamWaitsForEvent, Some(24), None),
                (SyncKind::Stream, Some(7), None),
            ],
            "{cuda:?}"
        );
    }
}

#[test]
fn a_full_queue_lazy_loading_and_compiling_are_waits_of_their_call() {
    for cuda in Cuda::EVERY_LAYOUT {
        let rig = Rig::with(cuda);
        let waits = waits_of(
            &rig,
            "
for index, cause in enumerate((b'jit', b'queue', b'function', b'module', b'cupti')):
    cuda.standin_stall(cause, 100_001 + index); cuda.standin_kernel(cause, 7, 1000, 1, 1)
cuda.standin_synchronize()
# This call has no record of its own.
cuda.standin_stall(b'function', 100_009); cuda.standin_get_device()",
        );
        let launches = rig.standin.truth().operations;
        let (synchronizations, stalls): (Vec<_>, Vec<_>) = waits
            .iter()
            .partition(|wait| wait.kind == SyncKind::Context);
        let expected = [
            (SyncKind::Jit, 100_001, Some(0)),
            (SyncKind::LaunchQueueFull, 100_002, Some(1)),
            (SyncKind::LazyLoading, 100_003, Some(2)),
            (SyncKind::LazyLoading, 100_004, Some(3)),
            (SyncKind::LazyLoading, 100_009, None),
        ];
        let found = Vec::from_iter(stalls.iter().map(|stall| {
            assert_eq!(stall.thread, synchronizations[0].thread);
            let launch = (launches.iter()).position(|it| it.correlation == stall.correlation);
            (stall.kind, stall.end_ns - stall.start_ns, launch)
        }));
        let known = if cuda == Cuda::V11 { 1 } else { expected.len() };
        assert_eq!(found, expected[..known], "{cuda:?}");
        assert_eq!(rig.scratch.results().count("gpu_records_before_tracing"), 0);
    }
}
