//! Short ways to write events and captures.

use std::path::{Path, PathBuf};

use profd_analysis::Recording;
use profd_capture::model::*;
use profd_capture::proto::record::Kind;
use profd_capture::{Encoder, FILE_NAME, proto};
use profd_output::export::{self, Format};
use profd_output::report::View;
use tempfile::TempDir;

pub const MS: u64 = 1_000_000;
pub const FILE_HEADER: &[u8] = b"\x89PROFD\r\n\x01\0\0\0";
pub const ENVELOPE_BYTES: usize = 24;
pub const VIEWS: [View; 16] = [
    View::Summary,
    View::Steps,
    View::Functions,
    View::Lines,
    View::Ops,
    View::Layers,
    View::Compiles,
    View::Calls,
    View::Kernels,
    View::Copies,
    View::Collectives,
    View::Devices,
    View::Idle,
    View::Memory,
    View::Ranks,
    View::Quality,
];

pub fn hostile_names() -> Vec<String> {
    let names = [
        "C:\\temp\\\"x\"",
        "two\nlines\r",
        "a;b c 7",
        "</script>",
        "=cmd|'/c calc'!A1",
        "@SUM(1)",
        "\u{1b}[2J\u{9b}0m\u{202e}",
        "漢字\u{fffd}",
        "a,b\t",
    ];
    names
        .map(String::from)
        .into_iter()
        .chain(["T<".repeat(50_000)])
        .collect()
}

pub fn frame(kind: FrameKind, function: &str) -> Frame {
    Frame {
        kind,
        function: function.into(),
        file: "".into(),
        line: 0,
        module: "".into(),
        offset: 0,
        inlined: false,
    }
}

pub fn native(function: &str) -> Frame {
    Frame {
        module: "/opt/lib/libtorch_cpu.so".into(),
        ..frame(FrameKind::Native, function)
    }
}

pub fn python(function: &str, file: &str, line: u32) -> Frame {
    Frame {
        file: file.into(),
        line,
        ..frame(FrameKind::Python, function)
    }
}

pub fn in_step(number: u64) -> StepPosition {
    StepPosition {
        cycle: 1,
        step: Some(StepId { process: 1, number }),
    }
}

/// Stands for 2 ms.
pub fn sample(thread: u32, time_ns: u64, frames: &[Frame], place: StepPosition) -> Sample {
    Sample {
        thread,
        time_ns,
        weight_ns: 2 * MS,
        cpu: 1,
        stack: frames.into(),
        outcome: Outcome::Complete,
        autograd: Default::default(),
        place,
    }
}

pub fn wait(
    thread: u32,
    start_ns: u64,
    end_ns: u64,
    frames: &[Frame],
    place: StepPosition,
) -> Event {
    Event::Wait(Wait {
        thread,
        start_ns,
        end_ns,
        state: WaitState::Blocked,
        stack: frames.into(),
        outcome: Outcome::Complete,
        autograd: Default::default(),
        waker: None,
        place,
    })
}

pub fn range(start_ns: u64, end_ns: u64, name: &str, place: StepPosition) -> Event {
    Event::Range(Range {
        thread: 1,
        start_ns,
        end_ns,
        name: name.into(),
        domain: "".into(),
        place,
    })
}

pub fn call(start_ns: u64, name: &str, correlation: u64, place: StepPosition) -> Event {
    Event::ApiCall(ApiCall {
        thread: 1,
        start_ns,
        end_ns: start_ns + 5_001,
        api: Api::Runtime,
        name: name.into(),
        correlation,
        place,
    })
}

pub fn gpu(
    start_ns: u64,
    length_ns: u64,
    work: GpuWork,
    correlation: u64,
    place: StepPosition,
) -> Event {
    Event::GpuOp(GpuOp {
        process: 1,
        device: 0,
        context: 1,
        stream: 7,
        start_ns,
        end_ns: start_ns + length_ns,
        correlation,
        work,
        graph: None,
        collective: None,
        launch_stack: Stack::default(),
        place,
    })
}

pub fn kernel(name: &str) -> GpuWork {
    GpuWork::Kernel {
        name: name.into(),
        grid: [64, 2, 1],
        block: [256, 1, 1],
        registers_per_thread: 32,
        shared_memory_bytes: 1024,
    }
}

pub fn upload(bytes: u64) -> GpuWork {
    GpuWork::Copy {
        direction: CopyDirection::HostToDevice,
        source: MemoryKind::Pinned,
        destination: MemoryKind::Device,
        bytes,
        peers: None,
    }
}

pub fn step(number: u64, cycle: u32, start_ns: u64, end_ns: u64) -> Event {
    Event::Record(Kind::Step(proto::Step {
        process: 1,
        number,
        cycle,
        start_ns,
        end_ns,
        partial: false,
    }))
}

pub fn window(cycle: u32, start_ns: u64, end_ns: u64) -> Event {
    Event::Record(Kind::Window(proto::Window {
        cycle,
        start_ns,
        end_ns,
    }))
}

/// Process 1, with pid 400, and its threads 1 and 2.
pub fn opening(host: &str, boot_realtime_ns: u64) -> Vec<Event> {
    let thread = |id, name: &str| {
        Kind::Thread(proto::Thread {
            id,
            process: 1,
            tid: 399 + id,
            name: name.into(),
        })
    };
    let records = [
        Kind::Header(proto::Header {
            host: host.into(),
            frequency_hz: 500,
            ..Default::default()
        }),
        Kind::ClockAnchor(proto::ClockAnchor {
            monotonic_ns: 50,
            realtime_ns: boot_realtime_ns + 50,
        }),
        Kind::Process(Box::new(proto::Process {
            id: 1,
            pid: 400,
            name: "python".into(),
            command: vec!["/usr/bin/python".into(), "train.py".into()],
            rank: Some(3),
            ..Default::default()
        })),
        thread(1, "python"),
        thread(2, "pt_autograd_0"),
    ];
    records.map(Event::Record).into()
}

/// Each name as a frame, a range, a call, a kernel and a note.
pub fn hostile_capture() -> Vec<Event> {
    let mut events = opening("node\u{1b}[1m", 0);
    for (number, name) in (1..).zip(hostile_names()) {
        let (time_ns, place) = (number * 10 * MS, in_step(number));
        events.extend([
            Event::Sample(sample(1, time_ns, &[native(&name)], place)),
            range(time_ns, time_ns + MS, &name, place),
            call(time_ns, &name, number, place),
            gpu(time_ns + MS, MS, kernel(&name), number, place),
            Event::Record(Kind::Note(proto::Note {
                kind: "odd".into(),
                text: name,
            })),
        ]);
    }
    events
}

pub fn encode(events: &[Event]) -> Vec<u8> {
    let mut encoder = Encoder::new();
    events.iter().for_each(|event| encoder.push(event));
    encoder.flush()
}

/// A file of one chunk, framed as docs/capture-format.md says.
pub fn file_with(payload: &[u8]) -> Vec<u8> {
    let body = zstd::encode_all(payload, 1).unwrap();
    let (length, checksum) = (body.len() as u32, crc32fast::hash(&body));
    let envelope = [
        &b"\xf5CHK"[..],
        &[0; 8],
        &length.to_le_bytes(),
        &checksum.to_le_bytes(),
    ]
    .concat();
    [
        FILE_HEADER,
        &envelope,
        &crc32fast::hash(&envelope).to_le_bytes(),
        &body,
    ]
    .concat()
}

/// A directory with one capture in each of its subdirectories.
pub struct Results(TempDir);

impl Results {
    pub fn of(captures: &[Vec<Event>]) -> Self {
        let directory = TempDir::new().unwrap();
        for (index, events) in captures.iter().enumerate() {
            let host = directory.path().join(format!("host{index}"));
            std::fs::create_dir(&host).unwrap();
            std::fs::write(host.join(FILE_NAME), encode(events)).unwrap();
        }
        Self(directory)
    }

    pub fn path(&self) -> &Path {
        self.0.path()
    }

    pub fn open(&self) -> Recording {
        Recording::open(&[self.path()]).unwrap()
    }

    pub fn export(&self, format: Format, cycle: Option<u32>) -> PathBuf {
        let path = self.path().join("exported");
        export::write(&self.open(), format, cycle, &path).unwrap();
        path
    }
}
