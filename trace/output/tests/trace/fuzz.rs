//! Mutated captures and traces, through every report and export.

use std::fs;
use std::path::Path;

use profd_analysis::Recording;
use profd_capture::model::*;
use profd_capture::proto::record::Kind;
use profd_capture::{proto, wire};
use profd_fuzz::{Rng, Target, mutate};
use profd_output::Error;
use profd_output::export::{self, Format, Metric};
use profd_output::report::{self, Diff, Report, View};
use prost::Message;
use prost::encoding::{decode_varint, encode_varint};
use serde_json::Value;

use crate::fixtures::*;
use crate::kineto::{self, Folder, Schema, gzip};
use crate::{findings, gpu, training_job};

/// Names by which the analyses know a cause.
#[rustfmt::skip]
const NAMES: [&str; 20] = [
    "", "ncclKernel_AllReduce", "cudaStreamSynchronize", "cudaMalloc", "cudaGraphLaunch", "backward",
    "clock_nanosleep", "futex_wait", "gomp_barrier_wait", "gc_collect_main", "take_gil", "read",
    "autograd::engine::evaluate_function: MmBackward0", "at::_ops::item::call", "aten::item",
    "_MultiProcessingDataLoaderIter._next_data", "/lib/site-packages/torch/utils/data/dataloader.py",
    "Optimizer.step#SGD.step", "é(1): <", "ProfilerStep#1",
];

fn print(table: &Report) {
    assert!(!(table.to_text()).contains(|c: char| c != '\n' && c.is_control()));
    table.write_csv(std::io::sink()).unwrap();
    let mut json = Vec::new();
    table.write_json(&mut json).unwrap();
    serde_json::from_slice::<Value>(&json).unwrap();
}

/// Opens the input beside a sound recording, and uses it in every way.
fn use_fully(bytes: &[u8], folder: &Folder, sound: &Path) -> Result<(), Error> {
    let path = folder.write("input", bytes);
    let recording = Recording::open(&[&path])?;
    recording.warnings();
    for view in VIEWS {
        print(&report::build(&recording, view, None).unwrap());
    }
    if let Ok(one_step) = report::build(&recording, View::Summary, Some(5)) {
        print(&one_step);
    }
    if let Ok(ranks) = Recording::open(&[&path, sound]) {
        print(&report::build(&ranks, View::Ranks, None).unwrap());
    }
    if let Ok(diff) = Diff::new(&Recording::open(&[sound]).unwrap(), &recording) {
        print(&diff.report(true));
        assert!(
            diff.slowdown().is_none_or(f64::is_finite),
            "{}",
            diff.verdict()
        );
    }

    // The metrics share their code, so each input takes one.
    let metric = [Metric::Cpu, Metric::Wall, Metric::Gpu][bytes.len() % 3];
    let with_metric = [Format::Folded, Format::Pprof, Format::Otlp, Format::Html];
    for format in with_metric.map(|format| format(metric)) {
        export::write(&recording, format, None, "/dev/null".as_ref()).unwrap();
    }
    // Each export is synchronised, which on a disk would take most of the time.
    let out = Folder(tempfile::tempdir_in("/dev/shm").unwrap());
    export::write_tensorboard(&recording, &out.path("logs"), None).unwrap();
    export::write(&recording, Format::Chrome, None, &out.path("json")).unwrap();
    let json = fs::read(out.path("json")).unwrap();
    serde_json::from_slice::<Value>(&json).unwrap();
    let (cycle, max_bytes) = (recording.cycles().pop_first(), json.len() as u64 / 4);
    match export::write_in_parts(
        &recording,
        Format::Perfetto,
        cycle,
        &out.path("p"),
        max_bytes,
    ) {
        Ok(_) | Err(Error::PartTooLarge { .. }) => Ok(()),
        Err(error) => panic!("{error}"),
    }
}

/// Steps 5 to 8, with every kind of event.
fn every_kind() -> Vec<Event> {
    let mut events = opening("node1", 0);
    let names = vec!["cycles".into()];
    events.push(Event::Record(Kind::PerfEvents(proto::PerfEvents { names })));
    let stack = [python("train", "/job/train.py", 7), native("sgemm")];
    for number in 5..9 {
        let (place, at) = (in_step(number), |ms| (100 * number + ms) * MS);
        let operator = |kind, name: &str, start, end| {
            Event::Call(Call {
                thread: 1,
                start_ns: at(start),
                end_ns: at(end),
                kind,
                name: name.into(),
                shapes: "[[8,3]]".into(),
                types: r#"["float"]"#.into(),
                values: r#"[""]"#.into(),
                sequence: Some(number),
                callers: stack[..1].into(),
                is_cut: false,
                counts: vec![900],
                place,
            })
        };
        let reading = |metric| {
            Event::Reading(Reading {
                process: 1,
                time_ns: at(1),
                metric,
                value: 1 << 20,
                place,
            })
        };
        events.extend([
            Event::Sample(sample(1, at(2), &stack, place)),
            Event::Sample(sample(2, at(4), &stack[1..], place)),
            wait(1, at(40), at(90), &stack, place),
            operator(CallKind::Operator, "aten::linear", 1, 30),
            operator(CallKind::Function, "sgemm", 2, 20),
            call(at(3), "cudaLaunchKernel", number, place),
            gpu(at(5), 9 * MS, kernel("gemm"), number, place),
            gpu(at(50), 40 * MS, kernel(NAMES[1]), 0, place),
            reading(profd_capture::model::Metric::ResidentBytes),
            reading(profd_capture::model::Metric::PerfEvent(0)),
            step(number, 1, at(0), at(100)),
        ]);
    }
    events.extend(gpu::details(in_step(5)));
    events.push(window(1, 500 * MS, 900 * MS));
    events.push(Event::Record(Kind::End(proto::End::default())));
    events
}

/// Changes one number of a record, whose kind is a message inside it.
fn mutate_record(record: &mut Vec<u8>, rng: &mut Rng) -> Option<()> {
    let mut fields = record.as_slice();
    let [kind, _length] = [(); 2].map(|()| decode_varint(&mut fields).ok());
    let mut fields = fields.to_vec();
    // A field that is given again replaces the first.
    encode_varint(rng.u64(1..9) << 3, &mut fields);
    encode_varint(mutate::number(600 * MS, rng), &mut fields);
    record.clear();
    encode_varint(kind?, record);
    encode_varint(fields.len() as u64, record);
    record.extend(fields);
    Some(())
}

/// Bytes changed at random would mostly spoil a length, and never make a large number.
fn mutate_chunk(input: &mut Vec<u8>, other: &[u8], rng: &mut Rng) {
    fn pick<'a, T>(items: &'a mut [T], rng: &mut Rng) -> Option<&'a mut T> {
        items.get_mut(rng.usize(..items.len().max(1)))
    }
    let change = |chunk: &mut wire::Chunk, rng: &mut Rng| {
        match rng.u8(..10) {
            0 => *pick(&mut chunk.strings, rng)? = rng.choice(NAMES)?.into(),
            1 => *pick(&mut chunk.order, rng)? = 99,
            2..=3 => loop {
                let mut record = pick(&mut chunk.records, rng)?.clone();
                mutate_record(&mut record, rng)?;
                if proto::Record::decode(&*record).is_ok() || rng.u8(..16) == 0 {
                    chunk.records.push(record);
                    break chunk.order.push(0);
                }
            },
            _ => {
                let tables = chunk.events.iter_mut().chain(&mut chunk.frames);
                let tables = tables.chain(&mut chunk.nodes);
                let mut tables = Vec::from_iter(tables.filter(|one| !one.columns.is_empty()));
                let columns = &mut pick(&mut tables, rng)?.columns;
                // The first columns of every table are the owner and the times.
                let choices = columns.len().min(if rng.bool() { 3 } else { usize::MAX });
                let values = &mut pick(&mut columns[..choices], rng)?.values;
                let value = mutate::number(*pick(values, rng)? as u64, rng) as i64;
                match rng.u8(..4) {
                    0 => values.fill(value),
                    _ => *pick(values, rng)? = value,
                }
            }
        }
        Some(())
    };
    match wire::Chunk::decode(input.as_slice()) {
        Ok(mut chunk) if rng.u8(..16) > 0 => {
            change(&mut chunk, rng);
            *input = chunk.encode_to_vec();
        }
        _ => mutate::bytes(input, other, rng),
    }
}

/// The input is a chunk before its compression and checksums.
#[test]
fn fuzz_capture() {
    let job = training_job::events();
    let is_early = |event: &Event| !matches!(event, Event::GpuOp(op) if op.correlation % 10 > 0);
    let seeds = [
        every_kind(),
        job.into_iter().filter(is_early).take(200).collect(),
        findings::cpu_job(&[0, 0, 0, 0, 0, 90, 0], "rebuild"),
        findings::work_and_sleep(10, 30),
    ];
    let folder = Folder::default();
    let sound = folder.write("sound", encode(&every_kind()));
    let payload = |events: Vec<Event>| {
        zstd::decode_all(&encode(&events)[FILE_HEADER.len() + ENVELOPE_BYTES..]).unwrap()
    };
    let target = Target {
        name: "capture",
        seeds: seeds.map(payload).into(),
        mutate: mutate_chunk,
        rounds: 100,
    };
    target.run(|payload| {
        let has_events = wire::Chunk::decode(payload).is_ok();
        use_fully(&file_with(payload), &folder, &sound).is_ok() && has_events
    });
}

/// The input is a whole file, of which the reader must give what is left.
#[test]
fn fuzz_framing() {
    let mut encoder = profd_capture::Encoder::new();
    let chunks = every_kind().into_iter().take(12).flat_map(|event| {
        encoder.push(&event);
        encoder.flush()
    });
    let target = Target {
        name: "framing",
        seeds: vec![chunks.collect()],
        mutate: mutate::bytes,
        rounds: 2000,
    };
    target.run(|file| {
        let events = profd_capture::Reader::new(file).into_iter().flatten();
        events.map(Result::unwrap).count() > 0
    });
}

#[test]
fn fuzz_import() {
    let folder = Folder::default();
    let sound = folder.write("sound", findings::rank(0, 40));
    let seeds = [
        kineto::trace(Schema::Of2021, 0),
        kineto::trace(Schema::Today, 0),
        findings::rank(1, 85).replace("},", "},\n"),
        include_str!("rare_events.json").into(),
    ];
    let target = Target {
        name: "import",
        seeds: seeds.map(String::into_bytes).into(),
        mutate: mutate::text,
        rounds: 150,
    };
    target.run(|text| {
        let file = if text.len() % 4 == 0 {
            &gzip(text)
        } else {
            text
        };
        use_fully(file, &folder, &sound).is_ok()
    });
}
