//! Mutated rings, as a job could write them, through all that the engine does with their records.

use std::fs::File;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::fs::FileExt;
use std::sync::mpsc;

use profd_fuzz::{Target, mutate};
use profd_inject_abi::ring::{Reader, Writer};
use profd_inject_abi::{
    Collective, DeviceProperties, Expected, MarkerKind, PythonFrame, Record, Span, Stack,
    StallKind, Work,
};

use super::LinkEvent;
use super::correlation::Correlations;
use super::markers::MarkerRing;
use super::window::{End, Window};

/// The counters come first, in a page of their own.
const RECORDS_OFFSET: u64 = 4096;
/// A word near this stands for a time near the present, so that an input means the same each time.
const NOW: u64 = 1 << 50;

fn words_of(records: &[Record]) -> Vec<u8> {
    let (_, descriptor) = Reader::create(4096).unwrap();
    let writer = Writer::map(descriptor.as_fd()).unwrap();
    assert!(records.iter().all(|record| writer.write(record)));
    let (file, mut reserved) = (File::from(descriptor), [0; 8]);
    file.read_exact_at(&mut reserved, 0).unwrap();
    let mut bytes = vec![0; 8 * usize::from_le_bytes(reserved)];
    file.read_exact_at(&mut bytes, RECORDS_OFFSET).unwrap();
    bytes
}

fn fill(ring: OwnedFd, input: &[u8]) {
    let now_ns = crate::realtime_ns();
    let words = input
        .as_chunks()
        .0
        .iter()
        .map(|&word| u64::from_le_bytes(word));
    let words = words.map(|word| match word.abs_diff(NOW) < NOW / 2 {
        true => word + now_ns - NOW,
        false => word,
    });
    let (file, bytes) = (
        File::from(ring),
        Vec::from_iter(words.flat_map(u64::to_le_bytes)),
    );
    file.write_all_at(&bytes, RECORDS_OFFSET).unwrap();
    file.write_all_at(&(bytes.len() / 8).to_le_bytes(), 0)
        .unwrap();
}

fn name(id: u64, text: &str) -> Record<'_> {
    let text = text.as_bytes().into();
    Record::Name { id, text }
}

#[rustfmt::skip]
fn every_record() -> Vec<Record<'static>> {
    let time_ns = NOW - 1_000_000;
    let span = Span { start_ns: time_ns + 10, end_ns: time_ns + 50 };
    let launch = |correlation, expected| Record::Launch { correlation, start_ns: time_ns, stack: 1, expected };
    let call = |correlation| Record::Call { correlation, span, tid: 7, is_driver: false, name: 1 };
    let operation = |correlation, graph, work| {
        Record::Operation { correlation, span, device: 0, context: 1, stream: 7, graph, graph_node: 1, work }
    };
    let kernel = Work::Kernel { name: 1, grid: [1; 3], block: [2; 3], registers_per_thread: 8, shared_memory_bytes: 0 };
    let copy = Work::Copy { kind: 1, source: 2, destination: 3, bytes: 64, peers: Some([0, 1]) };
    let python = vec![PythonFrame { anchor: 8, function: 1, file: 1, line: 3, first_local: 0 }];
    vec![
        Record::Started { time_ns, from_first_call: false, can_finalize: true },
        name(1, "_Z4fillIfEvPT_i"),
        Record::Device { index: 0, name: 1, properties: DeviceProperties { uuid: 7, ..Default::default() } },
        Record::Stack(Stack { id: 1, time_ns, call: 1, native: vec![[1, 2]], native_is_cut: false, python, python_is_cut: false }),
        Record::BackwardStack { id: 2, forward: 1, launch: 1 },
        Record::GraphNode { node: 1, stack: 2, beginning: 1 },
        Record::RangeStart { key: 1, time_ns, tid: 7, domain: 0, name: 1 },
        launch(1, Expected::Operation),
        Record::Collective { correlation: 1, collective: Collective { name: 1, group: 9, size: 2, bytes: Some(64) } },
        Record::Stall { correlation: 1, span, kind: StallKind::LazyLoading, tid: 7 },
        call(1), operation(1, 0, kernel),
        launch(2, Expected::Graph), operation(2, 1, kernel), operation(2, 1, copy),
        launch(3, Expected::Graph), operation(3, 1, Work::Memset { bytes: 8 }),
        Record::Awaited { correlation: 4, stream: 7, recorded_by: 3 },
        Record::Synchronization { correlation: 4, span, kind: 3, context: 1, stream: 7, event: 0 }, call(4),
        launch(5, Expected::Operation), Record::Withdrawal { correlation: 5 },
        Record::Allocation { correlation: 5, time_ns, is_release: false, device: 0, memory: 3, address: 64, bytes: 64 },
        Record::RangeEnd { key: 1, time_ns },
        Record::Unavailable { kind: 1, result: 2 },
        Record::Watermark { time_ns: NOW },
    ]
}

fn check(event: &LinkEvent) {
    let LinkEvent::Records(records) = event else {
        return;
    };
    let spans = (records.calls.iter().map(|one| (one.start_ns, one.end_ns)))
        .chain((records.operations.iter()).map(|one| (one.start_ns, one.end_ns)))
        .chain(records.waits.iter().map(|one| (one.start_ns, one.end_ns)))
        .chain(records.ranges.iter().map(|one| (one.start_ns, one.end_ns)));
    for (start_ns, end_ns) in spans {
        assert!(start_ns <= end_ns);
    }
}

#[test]
fn fuzz_ring() {
    let marker = Record::Marker {
        kind: MarkerKind::Kernel,
        time_ns: NOW,
        domain: 0,
        name: 1,
    };
    let target = Target {
        name: "ring",
        seeds: vec![
            words_of(&every_record()),
            words_of(&[name(1, "_Z1fv"), marker]),
        ],
        mutate: mutate::in_place,
        rounds: 2000,
    };
    target.run(|input| {
        let (mut markers, ring) = MarkerRing::new().unwrap();
        fill(ring, input);
        let (mut window, ring) = Window::new(1, Correlations::default()).unwrap();
        fill(ring, input);
        let (sender, events) = mpsc::channel();
        let mut sink = move |event| sender.send(event).unwrap();
        let is_read = window.read(&mut sink).is_ok();
        let is_sound = window.finish(End::BrokenOff, &mut sink).is_ok() && is_read;
        events.try_iter().for_each(|event| check(&event));
        markers.read().is_ok() || is_sound
    });
}
