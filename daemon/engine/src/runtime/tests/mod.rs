//! Streams of events, replayed through the whole engine. They need no privilege, and no real time.

mod machine;

use std::sync::Arc;

use profd_capture::Counter;
use profd_capture::model::{Event, GpuWork};
use profd_capture::proto::record::Kind;

use self::machine::{JOB, Machine, pick, step_of};
use crate::gpu::{LinkEvent, Operation, Records};
use crate::schedule::{Amount, Schedule};
use crate::{Control, Error, MILLISECOND, Marker, Outcome, Plan, Retention, Scope};

const WORKER: u32 = JOB + 1;
const BATCH: &str = "enumerate(DataLoader)#_Iter.__next__";
const UPDATE: &str = "Optimizer.step#SGD.step";

/// Keeps all that the job does, at 100 Hz.
fn plan(marker: &str) -> Plan {
    let mut plan = Plan::new(Scope::Pids(vec![JOB]));
    (plan.marker, plan.collectors.frequency_hz) = (marker.parse().unwrap(), 100);
    plan
}

fn scheduled(marker: &str, wait: u64, active: u64) -> Plan {
    let (wait, active) = (Amount::Steps(wait), Amount::Steps(active));
    Plan {
        schedule: Schedule {
            wait,
            active,
            ..Schedule::KEEP_ALL
        },
        ..plan(marker)
    }
}

/// Work that was launched at one time, and ran at another.
fn gpu_work(launches: &[(u64, u64)]) -> LinkEvent {
    let operation = |&(launch_ms, start_ms): &(u64, u64)| Operation {
        device: 0,
        context: 1,
        stream: 7,
        start_ns: start_ms * MILLISECOND,
        end_ns: (start_ms + 1) * MILLISECOND,
        correlation: launch_ms,
        work: GpuWork::Memset { bytes: 8 },
        launch_ns: Some(launch_ms * MILLISECOND),
        graph: None,
        collective: None,
        stack: None,
    };
    LinkEvent::Records(Arc::new(Records {
        operations: launches.iter().map(operation).collect(),
        ..Records::default()
    }))
}

#[test]
fn a_dump_has_its_second_of_watching_even_while_the_schedule_waits() {
    let mut machine = Machine::new();
    let mut plan = scheduled("symbol:step", 100, 1);
    plan.step_timeout_ns = 9000 * MILLISECOND;
    let recording = machine.record(plan).unwrap();
    machine.at(100).step(JOB).at(2000).ask_for_dumps();
    let is_sampling = [2500, 3000, 8000, 8200, 9200].map(|ms| {
        let period_ns = machine.at(ms).run().kernel.borrow().period_ns;
        period_ns.is_some()
    });
    assert_eq!(is_sampling, [true, false, false, true, false]);
    let results = machine.results(recording);
    assert_eq!(results.finished.reason, "step_timeout");
    let dumps = pick!(results.capture.records(), Kind::Dump(one) => [one.time_ns, one.watched_ns].map(|ns| ns / MILLISECOND));
    assert_eq!(dumps, [[3000, 1000], [9200, 1000]]);
}

#[test]
fn a_forked_worker_is_in_its_parents_steps() {
    let mut machine = Machine::new();
    let recording = machine.record(scheduled("symbol:step", 1, 2)).unwrap();
    machine.at(100).step(JOB).at(120).fork(JOB, WORKER);
    machine.at(150).tick(WORKER).at(200).step(JOB);
    machine.at(250).tick(WORKER).at(260).sleep(WORKER);
    machine.at(300).step(JOB).at(340).wake(WORKER);
    machine.at(350).tick(JOB).at(400).step(JOB);

    let results = machine.results(recording);
    let capture = &results.capture;
    assert_eq!(capture.steps(), [(1, 200, 300), (2, 300, 400)]);
    assert_eq!(
        capture.samples(),
        [(250, WORKER, Some(1)), (350, JOB, Some(2))]
    );
    assert_eq!(capture.waits(), [(260, 300, Some(1)), (300, 340, Some(2))]);
    let parents = capture
        .processes()
        .into_values()
        .map(|one| (one.pid, one.parent_pid));
    assert_eq!(Vec::from_iter(parents), [(JOB, 1), (WORKER, JOB)]);
    assert_eq!(
        (results.finished.outcome, results.finished.reason),
        (Outcome::Whole, "schedule_done")
    );
}

#[test]
fn children_are_found_or_forked_unless_they_are_left_out() {
    for follows_children in [true, false] {
        let mut machine = Machine::new();
        machine.list(WORKER, JOB, "older");
        let recording = machine
            .record(Plan {
                follows_children,
                ..plan("symbol:step")
            })
            .unwrap();
        machine.at(10).fork(JOB, WORKER + 1).at(20);
        let all = [JOB, WORKER, WORKER + 1];
        all.iter().for_each(|&pid| _ = machine.tick(pid));
        machine.at(30).exit(JOB);

        let samples = machine.results(recording).capture.samples();
        let expected = if follows_children { &all[..] } else { &[JOB] };
        assert_eq!(Vec::from_iter(samples.iter().map(|one| one.1)), expected);
    }
}

#[test]
fn a_launch_is_recorded_from_its_exec_and_a_later_exec_keeps_the_count_of_steps() {
    let mut machine = Machine::new();
    let scope = Scope::Launch {
        pid: JOB,
        programs: Vec::new(),
        is_strict: false,
    };
    let recording = machine
        .record(Plan {
            scope,
            ..plan("symbol:step")
        })
        .unwrap();
    machine.at(10).tick(JOB).at(20).exec(JOB, "first");
    machine.at(100).step(JOB).at(150).tick(JOB);
    machine.at(160).exec(JOB, "second").at(200).step(JOB);
    machine.at(250).tick(JOB).at(300).exit(JOB);

    let capture = machine.results(recording).capture;
    assert_eq!(
        capture.samples(),
        [(150, JOB, Some(0)), (250, JOB, Some(1))]
    );
    let programs = pick!(&capture.0, Event::Sample(one) => &*capture.process_of(one.thread).name);
    assert_eq!(programs, ["first", "second"]);
    assert_eq!(capture.steps(), [(0, 100, 200), (1, 200, 300)]);
}

#[test]
fn an_exit_inside_a_window_keeps_what_there_is_of_the_last_step() {
    let mut machine = Machine::new();
    let recording = machine.record(scheduled("symbol:step", 0, 5)).unwrap();
    machine.at(100).step(JOB).at(200).step(JOB);
    machine.at(220).tick(JOB).at(240).exit(JOB);

    let results = machine.results(recording);
    let capture = &results.capture;
    assert_eq!(capture.steps(), [(0, 100, 200), (1, 200, 240)]);
    assert_eq!(
        pick!(capture.records(), Kind::Step(one) => one.partial),
        [false, true]
    );
    assert_eq!(capture.samples(), [(220, JOB, Some(1))]);
    assert_eq!(capture.notes(), ["schedule_cut_short"]);
    assert_eq!(
        (results.finished.outcome, results.finished.reason),
        (Outcome::Whole, "target_exited")
    );
}

#[test]
fn events_are_kept_by_their_own_times_however_late_the_engine_wakes() {
    let mut machine = Machine::new();
    let recording = machine
        .record(Plan {
            duration_ns: 99 * MILLISECOND,
            ..plan("auto")
        })
        .unwrap();
    machine.at(99).tick(JOB);
    machine
        .before_the_engine_wakes(101)
        .tick(JOB)
        .before_the_engine_wakes(5000);

    let results = machine.results(recording);
    assert_eq!(results.capture.samples(), [(99, JOB, None)]);
    let ends = pick!(results.capture.records(), Kind::End(end) => (&*end.reason, end.time_ns));
    assert_eq!(ends, [("duration", 100 * MILLISECOND)]);
}

#[test]
fn events_wait_for_pending_firings_that_turn_out_to_be_boundaries() {
    let mut machine = Machine::new();
    let recording = machine.record(scheduled("auto", 1, 2)).unwrap();
    // A batch is a step only if no optimizer ever follows.
    machine.at(100).label(JOB, BATCH).at(150).tick(JOB);
    machine.at(200).label(JOB, BATCH).at(250).tick(JOB);
    machine.at(260).fork(JOB, WORKER).at(270).sleep(WORKER);
    machine.at(300).label(JOB, BATCH).at(350).tick(JOB);
    machine
        .at(400)
        .label(JOB, BATCH)
        .at(450)
        .tick(JOB)
        .wake(WORKER);
    assert!(machine.at(460).exit(WORKER).run().is_running(&recording));
    machine.at(500).exit(JOB);

    let results = machine.results(recording);
    let capture = &results.capture;
    assert_eq!(capture.steps(), [(1, 200, 300), (2, 300, 400)]);
    assert_eq!(
        capture.samples(),
        [(250, JOB, Some(1)), (350, JOB, Some(2))]
    );
    assert_eq!(capture.waits(), [(270, 300, Some(1)), (300, 400, Some(2))]);
    assert_eq!(results.finished.samples, 2);
}

#[test]
fn pending_firings_before_an_optimizers_update_are_part_of_its_step() {
    let mut machine = Machine::new();
    let recording = machine.record(plan("auto")).unwrap();
    for start in [100, 200, 300] {
        machine
            .at(start + 10)
            .label(JOB, BATCH)
            .at(start + 20)
            .tick(JOB);
        machine
            .at(start + 30)
            .label(JOB, BATCH)
            .at(start + 100)
            .label(JOB, UPDATE);
    }
    machine.at(410).control(&recording, Control::Stop);

    let capture = machine.results(recording).capture;
    assert_eq!(capture.steps(), [(0, 200, 300), (1, 300, 400)]);
    assert_eq!(
        capture.samples(),
        [(120, JOB, None), (220, JOB, Some(0)), (320, JOB, Some(1))]
    );
    assert_eq!(
        pick!(capture.records(), Kind::Marker(one) => one.closes_step),
        [true]
    );
}

#[test]
fn a_marker_that_stops_firing_ends_the_session_at_its_timeout() {
    let mut machine = Machine::new();
    let recording = machine
        .record(Plan {
            step_timeout_ns: 1000 * MILLISECOND,
            ..scheduled("symbol:step", 0, 5)
        })
        .unwrap();
    machine.at(100).step(JOB).at(150).tick(JOB);
    assert!(machine.at(1100).run().is_running(&recording));
    let finished = machine.at(1101).results(recording).finished;
    assert_eq!(
        (finished.outcome, finished.reason),
        (Outcome::Failed, "step_timeout")
    );
}

#[test]
fn late_gpu_records_fall_in_the_step_that_launched_them_and_are_waited_for() {
    let mut machine = Machine::new();
    let recording = machine.record(scheduled("symbol:step", 1, 2)).unwrap();
    machine.at(10).map(JOB, 0x5000, "/lib/libprofd_inject.so");
    for ms in [100, 200, 300, 400] {
        machine.at(ms).step(JOB);
    }
    machine.at(600).exit(JOB).at(900);
    machine.gpu(
        JOB,
        gpu_work(&[(190, 210), (290, 310), (390, 580), (410, 590)]),
    );
    assert!(machine.is_running(&recording));
    machine.gpu(
        JOB,
        LinkEvent::Settled {
            through_ns: 600 * MILLISECOND,
        },
    );

    let results = machine.results(recording);
    let work = pick!(&results.capture.0, Event::GpuOp(one) => (one.start_ns / MILLISECOND, step_of(one.place)));
    assert_eq!(work, [(310, Some(1)), (580, Some(2))]);
    assert_eq!(
        pick!(results.capture.records(), Kind::Watermark(one) => one.time_ns),
        [600 * MILLISECOND]
    );
    assert_eq!(
        (results.finished.outcome, results.finished.gpu_records),
        (Outcome::Whole, 2)
    );
}

#[test]
fn gpu_records_wait_for_pending_boundaries_too() {
    let mut machine = Machine::new();
    let recording = machine.record(scheduled("auto", 1, 1)).unwrap();
    machine.at(10).map(JOB, 0x5000, "/lib/libprofd_inject.so");
    for ms in [100, 200, 300] {
        machine.at(ms).label(JOB, BATCH);
    }
    machine
        .at(400)
        .gpu(JOB, gpu_work(&[(150, 250), (250, 350), (350, 360)]));
    machine.control(&recording, Control::Stop);
    machine.gpu(
        JOB,
        LinkEvent::Settled {
            through_ns: 300 * MILLISECOND,
        },
    );
    // Another profiler could not start before the library has let go of CUPTI.
    assert!(machine.is_running(&recording));

    let results = machine.gpu(JOB, LinkEvent::Released).results(recording);
    let work = pick!(&results.capture.0, Event::GpuOp(one) => (one.start_ns / MILLISECOND, step_of(one.place)));
    assert_eq!(
        (work, results.finished.gpu_records),
        (vec![(350, Some(1))], 1)
    );
}

#[test]
fn lost_samples_are_counted_and_lower_the_rate_but_not_the_time() {
    let mut machine = Machine::new();
    let recording = machine.record(plan("auto")).unwrap();
    for ms in [100, 200] {
        machine.at(ms).kernel.borrow_mut().losses.samples += 3;
    }
    machine.at(300).tick(JOB).at(400).exit(JOB);

    let capture = machine.results(recording).capture;
    assert_eq!(capture.count(Counter::SamplesLost), 6);
    assert_eq!(capture.count(Counter::SamplesLostToFullRing), 6);
    assert_eq!(
        pick!(&capture.0, Event::Sample(one) => one.weight_ns),
        [20 * MILLISECOND]
    );
    assert_eq!(capture.notes(), ["samples_lost", "rate_lowered"]);
}

#[test]
fn a_wait_whose_end_is_not_reported_is_counted() {
    let mut machine = Machine::new();
    let recording = machine.record(plan("auto")).unwrap();
    machine.at(10).sleep(JOB).at(20).tick(JOB);
    machine.at(30).sleep(JOB).at(40).sleep(JOB).at(50).wake(JOB);
    machine.at(60).tick(JOB).exit(JOB);

    let capture = machine.results(recording).capture;
    assert_eq!(capture.waits(), [(40, 50, None)]);
    assert_eq!(capture.count(Counter::WaitsWithoutEnd), 2);
}

#[test]
fn a_lost_exit_still_ends_the_session() {
    let mut machine = Machine::new();
    let recording = machine.record(plan("auto")).unwrap();
    machine.at(10).tick(JOB).at(100);
    machine.kernel.borrow_mut().watches.remove(&JOB);
    machine.kernel.borrow_mut().losses.events += 1;

    let results = machine.results(recording);
    assert_eq!(results.finished.reason, "target_exited");
    assert_eq!(results.capture.count(Counter::MarkersOrForksLost), 1);
    assert_eq!(results.capture.notes(), ["markers_lost"]);
}

#[test]
fn two_sessions_share_the_timers_and_keep_their_own_rates_and_steps() {
    let mut machine = Machine::new();
    let mut slow = plan("symbol:step");
    slow.collectors.frequency_hz = 25;
    let slow = machine.record(slow).unwrap();
    machine.at(100).step(JOB).at(110);
    let fast = machine.record(scheduled("symbol:step", 0, 1)).unwrap();
    assert_eq!(machine.kernel.borrow().period_ns, Some(10 * MILLISECOND));
    machine.at(200).step(JOB);
    for ms in (210..290).step_by(10) {
        machine.at(ms).tick(JOB);
    }
    machine.at(300).step(JOB);

    let fast = machine.results(fast).capture;
    assert_eq!(
        (fast.steps(), fast.samples().len()),
        (vec![(0, 200, 300)], 8)
    );
    assert_eq!(machine.kernel.borrow().period_ns, Some(40 * MILLISECOND));

    machine
        .at(350)
        .tick(JOB)
        .at(400)
        .control(&slow, Control::Stop);
    let slow = machine.results(slow).capture;
    assert_eq!(slow.steps(), [(0, 100, 200), (1, 200, 300)]);
    assert_eq!(
        slow.samples(),
        [
            (230, JOB, Some(1)),
            (270, JOB, Some(1)),
            (350, JOB, Some(2))
        ]
    );
    let kernel = machine.kernel.borrow();
    assert_eq!((kernel.period_ns, kernel.watches.len()), (None, 0));
}

#[test]
fn a_pause_leaves_out_each_step_that_it_touches() {
    let mut machine = Machine::new();
    let recording = machine.record(plan("symbol:step")).unwrap();
    machine
        .at(100)
        .step(JOB)
        .at(150)
        .tick(JOB)
        .at(200)
        .step(JOB);
    machine.at(250).control(&recording, Control::Pause);
    machine.at(260).tick(JOB).at(300).step(JOB);
    machine.at(350).control(&recording, Control::Resume);
    machine
        .at(400)
        .step(JOB)
        .at(450)
        .tick(JOB)
        .at(500)
        .step(JOB);
    machine.at(510).control(&recording, Control::Stop);

    let capture = machine.results(recording).capture;
    assert_eq!(capture.steps(), [(0, 100, 200), (3, 400, 500)]);
    assert_eq!(
        capture.samples(),
        [(150, JOB, Some(0)), (450, JOB, Some(3))]
    );
}

#[test]
fn each_segment_of_a_ring_is_a_capture_by_itself() {
    let mut machine = Machine::new();
    let retention = Retention::Ring {
        segment_ns: 100 * MILLISECOND,
    };
    let recording = machine
        .record(Plan {
            retention,
            marker: Marker::None,
            ..Plan::new(Scope::All)
        })
        .unwrap();
    machine.at(50).tick(JOB).at(110).at(150).tick(JOB);
    machine.at(160).control(&recording, Control::Stop);

    let results = machine.results(recording);
    assert_eq!(results.earlier.len(), 1);
    assert_eq!(results.earlier[0].samples(), [(50, JOB, None)]);
    assert_eq!(results.capture.samples(), [(150, JOB, None)]);
}

#[test]
fn a_refused_request_leaves_nothing_watched() {
    let mut machine = Machine::new();
    let refusal = machine.record(Plan::new(Scope::Pids(vec![JOB, WORKER])));
    assert!(matches!(refusal, Err(Error::NotFound(_))));
    assert!(machine.kernel.borrow().watches.is_empty());
}
