//! Random mixes of hostile names, in every place a name can be, through every export and report.

use std::fs;

use fastrand::Rng;
use profd_analysis::Recording;
use profd_capture::model::{Event, Frame};
use profd_capture::proto::record::Kind;
use profd_capture::proto::{Device, Header, Process, Thread};
use profd_output::export::{self, Format, Metric};
use profd_output::report::{self, View};
use serde_json::{Value, json};

use crate::fixtures::*;
use crate::kineto::Folder;
use crate::readers::{pprof, query, read_with, rows, use_page};

const PER_SOURCE: u64 = 30;
const KERNELS: u64 = 2 * PER_SOURCE;

/// Each hostile name once, then mixes of them.
fn names(seed: u64) -> impl FnMut() -> String {
    let mut pieces = hostile_names();
    let more = [
        "</template><script>alert(1)</script>",
        "<img src=x onerror=alert(1)>",
        "]]>&amp;",
        "# ",
        " 7",
        "\\",
        "\0",
        "../",
    ];
    pieces.extend(more.map(String::from));
    let (mut rng, mut unused) = (Rng::with_seed(seed), pieces.clone());
    pieces.retain(|piece| piece.len() < 100);
    move || {
        let mut mix = || {
            (0..rng.usize(1..4))
                .map(|_| &*pieces[rng.usize(..pieces.len())])
                .collect()
        };
        unused.pop().unwrap_or_else(&mut mix)
    }
}

/// A capture and a PyTorch trace, whose names also hold invalid UTF-8. Returns the kernels' names.
fn recording(folder: &Folder) -> (Recording, Vec<String>) {
    let (mut name, mut kernel_name) = (names(1), names(2));
    let mut events = opening("", 0);
    let mut kernels = Vec::new();
    let mut trace = b"[".to_vec();
    for number in 1..=PER_SOURCE {
        let (time_ns, place) = (number * 10 * MS, in_step(number));
        let binary = Frame {
            module: name().into(),
            ..native(&name())
        };
        kernels.push(kernel_name());
        events.extend([
            Event::Sample(sample(
                1,
                time_ns,
                &[python(&name(), &name(), 1), binary],
                place,
            )),
            range(time_ns, time_ns + MS, &name(), place),
            call(time_ns, &name(), number, place),
            gpu(
                time_ns + MS,
                MS,
                kernel(kernels.last().unwrap()),
                number,
                place,
            ),
            step(number, 1, time_ns, time_ns + 10 * MS),
        ]);
        let (text, ts) = (json!(kernels.last()).to_string(), number * 10_000);
        kernels.push(format!("\u{fffd}{}", kernels.last().unwrap()));
        for (cat, ts, dur) in [
            ("cpu_op", ts, 9),
            ("cuda_runtime", ts + 1, 5),
            ("kernel", ts + 9, 1000),
        ] {
            let fields =
                format!(r#"{{"ph":"X","cat":"{cat}","pid":9,"tid":9,"ts":{ts},"dur":{dur},"#);
            let args = format!(r#""args":{{"correlation":{number},"Input Dims":{text}}},"name":""#);
            trace.extend(
                [
                    fields.as_bytes(),
                    args.as_bytes(),
                    b"\xff",
                    &text.as_bytes()[1..],
                    b"},",
                ]
                .concat(),
            );
        }
    }
    trace.extend(br#"{"ph":"X","name":"ProfilerStep#1","pid":9,"tid":9,"ts":0,"dur":400000}]"#);
    let (id, process) = (1, 1);
    let records = [
        Kind::Header(Header {
            host: name(),
            worker_name: "../\n".into(),
            ..Header::default()
        }),
        Kind::Process(Box::new(Process {
            id,
            pid: 400,
            name: name(),
            command: vec![name()],
            ..Process::default()
        })),
        Kind::Thread(Thread {
            id,
            process,
            tid: 400,
            name: name(),
        }),
        Kind::Device(Device {
            process,
            index: 0,
            name: name(),
            ..Device::default()
        }),
    ];
    events.extend(records.map(Event::Record));
    let paths = [
        folder.write("<b>&\"", encode(&events)),
        folder.write("trace", trace),
    ];
    let recording = Recording::open(&paths).unwrap();
    assert!(recording.warnings().concat().contains("invalid UTF-8"));
    kernels.sort();
    (recording, kernels)
}

fn names_in(rows: &[Value]) -> Vec<String> {
    let mut names = Vec::from_iter(
        rows.iter()
            .map(|row| row["name"].as_str().unwrap().to_owned()),
    );
    names.sort();
    names
}

#[test]
fn every_export_still_opens_and_adds_up_in_viewers() {
    let folder = Folder::default();
    let (recording, mut kernels) = recording(&folder);
    let write = |format| {
        export::write(&recording, format, None, &folder.path("out")).unwrap();
        folder.path("out")
    };
    for format in [Format::Perfetto, Format::Chrome] {
        let sql = "select count(*) n, sum(dur) ns from slice where category = 'kernel'";
        assert_eq!(
            query(&write(format), [sql])[0],
            json!([{"n": KERNELS, "ns": KERNELS * MS}])
        );
    }
    let chrome: Value = serde_json::from_slice(&fs::read(write(Format::Chrome)).unwrap()).unwrap();
    let mut events = chrome["traceEvents"].as_array().unwrap().clone();
    events.retain(|event| event["cat"] == "kernel");
    assert!(names_in(&events) == kernels);

    for (metric, depth, total) in [
        (Metric::Cpu, 3..=3, PER_SOURCE),
        (Metric::Gpu, 3..=4, KERNELS * MS),
    ] {
        let text = fs::read_to_string(write(Format::Folded(metric))).unwrap();
        assert!(
            text.lines()
                .all(|line| depth.contains(&line.split(';').count()))
        );
        let values = text
            .lines()
            .map(|line| line.rsplit(' ').next().unwrap().parse::<u64>().unwrap());
        assert_eq!(values.sum::<u64>(), total);
        assert!(pprof(&write(Format::Pprof(metric)), "-top -unit=ms").contains("of 60ms total"));
    }
    kernels.dedup();
    let otlp = read_with("otlp", write(Format::Otlp(Metric::Gpu)));
    let leaves = otlp["leaf"].as_object().unwrap();
    assert!(leaves.len() == kernels.len() && kernels.iter().all(|name| leaves.contains_key(name)));

    let actions = [
        "look",
        "click [data-metric=gpu]",
        "search </script>",
        "look",
    ];
    let pages: [_; 2] = use_page(&write(Format::Html(Metric::Cpu)), &actions);
    for (page, total_ns) in pages.iter().zip([PER_SOURCE * 2 * MS, KERNELS * MS]) {
        let total = format!("{} (100.0%)", profd_analysis::units::duration(total_ns));
        assert_eq!(page["panes"][0]["frames"][0]["amount"], total);
    }
    let mut frames = pages[1]["panes"][0]["frames"].as_array().unwrap().iter();
    assert!(
        frames.any(|one| one["name"] == "</script>" && one["classes"] == json!(["gpu", "match"]))
    );

    let logs = folder.path("logs");
    let files = export::write_tensorboard(&recording, &logs, None).unwrap();
    assert!(
        files
            .iter()
            .all(|file| file.canonicalize().unwrap().starts_with(&logs))
    );
    let hosts = read_with("xprof", &logs);
    assert_eq!(
        [&hosts[0]["kernels"], &hosts[1]["kernels"]],
        [PER_SOURCE; 2]
    );
    let workers = read_with("tensorboard", &logs);
    let counts = workers
        .as_object()
        .unwrap()
        .values()
        .map(|worker| &worker["kernels"]);
    assert_eq!(Vec::from_iter(counts), [PER_SOURCE; 2]);
}

#[test]
fn every_report_stays_text() {
    let folder = Folder::default();
    let (recording, mut kernels) = recording(&folder);
    for view in VIEWS {
        let table = report::build(&recording, view, None).unwrap();
        let text = table.to_text();
        assert!(
            !text.contains(|c: char| c != '\n' && c.is_control() || c == '\u{202e}'),
            "{view:?}"
        );
        assert!(
            text.lines().all(|line| line.chars().count() <= 100),
            "{text}"
        );
        let mut csv = Vec::new();
        table.write_csv(&mut csv).unwrap();
        let records = Vec::from_iter(
            csv::Reader::from_reader(&csv[..])
                .into_records()
                .map(Result::unwrap),
        );
        assert_eq!(records.len(), rows(&recording, view).len());
        let is_inert = |cell: &str| {
            !cell.starts_with(['=', '@', '+', '-']) && !cell.contains(char::is_control)
        };
        assert!(records.iter().flatten().all(is_inert), "{view:?}");
    }
    kernels.dedup();
    assert!(names_in(&rows(&recording, View::Kernels)) == kernels);
}
