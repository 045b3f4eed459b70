//! `profctl export`, and the exports that `record` writes beside a capture.

use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use clap::{Args, ValueEnum};
use profd_trace::{Error, Recording, capture, export};

use crate::report::{open, usage_error};

#[derive(Args, Debug)]
pub struct ExportArgs {
    /// Captures, or directories that hold them; several go on one timeline
    #[arg(value_name = "CAPTURE", required = true)]
    captures: Vec<PathBuf>,
    /// The format to write
    #[arg(long, value_enum)]
    format: Format,
    /// The file to write
    #[arg(short, long, value_name = "PATH")]
    output: PathBuf,
    /// What folded stacks measure [default: cpu]
    #[arg(long, value_enum)]
    metric: Option<Metric>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum Format {
    /// A timeline for ui.perfetto.dev
    Perfetto,
    /// A timeline in Trace Event JSON, as PyTorch's profiler writes it
    Chrome,
    /// Folded stacks, for flame graph tools
    Folded,
}

#[derive(Clone, Copy, Debug, ValueEnum)]
enum Metric {
    /// Samples
    Cpu,
    /// Nanoseconds running and waiting
    Wall,
    /// Nanoseconds of kernels and copies
    Gpu,
}

impl Format {
    fn with(self, metric: Metric) -> export::Format {
        match self {
            Self::Perfetto => export::Format::Perfetto,
            Self::Chrome => export::Format::Chrome,
            Self::Folded => export::Format::Folded(match metric {
                Metric::Cpu => export::Metric::Cpu,
                Metric::Wall => export::Metric::Wall,
                Metric::Gpu => export::Metric::Gpu,
            }),
        }
    }

    fn is_timeline(self) -> bool {
        self != Self::Folded
    }

    fn file_name(self, cycle: Option<u32>) -> String {
        let (stem, extension) = match self {
            Self::Perfetto => ("trace", "pftrace"),
            Self::Chrome => ("trace", "json"),
            Self::Folded => ("stacks", "folded"),
        };
        match cycle {
            Some(cycle) => format!("{stem}.cycle{cycle}.{extension}"),
            None => format!("{stem}.{extension}"),
        }
    }
}

pub fn run(args: ExportArgs) -> anyhow::Result<()> {
    if args.metric.is_some() && args.format.is_timeline() {
        return Err(
            usage_error("--metric is for --format folded; a timeline holds every metric").into(),
        );
    }
    let recording = open(&args.captures)?;
    if recording.is_read_from(&args.output) {
        return Err(
            usage_error("-o names a capture that is being exported; choose another path").into(),
        );
    }
    let format = args.format.with(args.metric.unwrap_or(Metric::Cpu));
    match export::write(&recording, format, None, &args.output) {
        Err(Error::Write { cause, .. }) if cause.kind() == ErrorKind::BrokenPipe => Ok(()),
        result => Ok(result?),
    }
}

/// Writes the formats into the capture's directory, and returns the files.
pub fn write_beside(capture: &Path, formats: &[Format]) -> anyhow::Result<Vec<PathBuf>> {
    let recording = Recording::open(&[capture])?;
    let cycles = recording.cycles();
    let mut written = Vec::new();
    for &format in formats {
        let parts = if format.is_timeline() && cycles.len() > 1 {
            cycles.iter().copied().map(Some).collect()
        } else {
            vec![None]
        };
        for cycle in parts {
            let path = capture.with_file_name(format.file_name(cycle));
            if !written.contains(&path) {
                export::write(&recording, format.with(Metric::Cpu), cycle, &path)?;
                written.push(path);
            }
        }
    }
    Ok(written)
}

/// Whether a recording writes files of this name: the capture, or an export beside it.
pub fn is_result_file(name: &str) -> bool {
    let cycle = name
        .split('.')
        .find_map(|part| part.strip_prefix("cycle")?.parse().ok());
    let mut formats = Format::value_variants().iter();
    name == capture::FILE_NAME || formats.any(|format| format.file_name(cycle) == name)
}
