//! `profctl export`, and the exports that `record` writes beside a capture.

use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use clap::{Args, ValueEnum};
use profd_trace::{Error, Recording, capture, export};

use crate::report::{open, usage_error};
use crate::say;

pub const DEFAULT_MAX_BYTES: u64 = 256_000_000;

#[derive(Args, Debug)]
pub struct ExportArgs {
    /// Captures, PyTorch traces, or directories that hold them; several go on one timeline
    #[arg(value_name = "CAPTURE", required = true)]
    captures: Vec<PathBuf>,
    /// The format to write
    #[arg(long, value_enum)]
    format: Format,
    /// The file to write, or the log directory for tensorboard
    #[arg(short, long, value_name = "PATH")]
    output: PathBuf,
    /// What the stacks of folded, pprof, otlp and html measure [default: cpu]
    #[arg(long, value_enum)]
    metric: Option<Metric>,
    /// Split a perfetto or chrome file that would be larger, such as 50MB or 1GiB [default: 256MB]
    #[arg(long, value_name = "SIZE", value_parser = size)]
    max_size: Option<u64>,
    /// The name in tensorboard's file names [default: the one given when recording, or the host's]
    #[arg(long, value_name = "NAME")]
    worker_name: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum Format {
    /// A timeline for ui.perfetto.dev
    Perfetto,
    /// A timeline in Trace Event JSON, as PyTorch's profiler writes it
    Chrome,
    /// Folded stacks, for flame graph tools
    Folded,
    /// A gzip profile for pprof
    Pprof,
    /// OpenTelemetry profiles
    Otlp,
    /// TensorFlow's .xplane.pb, for XProf
    Xspace,
    /// A log directory for XProf and for PyTorch's TensorBoard plugin
    Tensorboard,
    /// One page with the summary, a flame graph and tables
    Html,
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

fn size(text: &str) -> Result<u64, &'static str> {
    let bytes = parse_size::parse_size(text).ok().filter(|&bytes| bytes > 0);
    bytes.ok_or("expected a size above 0, such as 500kB, 256MB or 1GiB")
}

impl Format {
    /// `None` for the one that is a directory.
    fn with(self, metric: Option<Metric>) -> Option<export::Format> {
        let metric = match metric {
            None | Some(Metric::Cpu) => export::Metric::Cpu,
            Some(Metric::Wall) => export::Metric::Wall,
            Some(Metric::Gpu) => export::Metric::Gpu,
        };
        Some(match self {
            Self::Perfetto => export::Format::Perfetto,
            Self::Chrome => export::Format::Chrome,
            Self::Folded => export::Format::Folded(metric),
            Self::Pprof => export::Format::Pprof(metric),
            Self::Otlp => export::Format::Otlp(metric),
            Self::Xspace => export::Format::Xspace,
            Self::Html => export::Format::Html(metric),
            Self::Tensorboard => return None,
        })
    }

    fn splits(self) -> bool {
        matches!(self, Self::Perfetto | Self::Chrome)
    }

    fn has_one_metric(self) -> bool {
        matches!(self, Self::Folded | Self::Pprof | Self::Otlp)
    }

    fn file_name(self, worker: &str, cycle: Option<u32>) -> String {
        let (stem, extension) = match self {
            Self::Perfetto => ("trace", ".pftrace"),
            Self::Chrome => ("trace", ".json"),
            Self::Folded => ("stacks", ".folded"),
            Self::Pprof => ("profile", ".pb.gz"),
            Self::Otlp => ("profile", ".otlp"),
            Self::Xspace => (worker, ".xplane.pb"),
            Self::Tensorboard => ("tensorboard", ""),
            Self::Html => ("report", ".html"),
        };
        let cycle = cycle.map(|cycle| format!(".cycle{cycle}"));
        format!("{stem}{}{extension}", cycle.unwrap_or_default())
    }
}

/// One export, of one cycle or of all.
struct Job<'a> {
    format: Format,
    metric: Option<Metric>,
    max_bytes: Option<u64>,
    worker: Option<&'a str>,
    cycle: Option<u32>,
    path: &'a Path,
}

impl Job<'_> {
    fn write(&self, recording: &Recording) -> Result<Vec<PathBuf>, Error> {
        let Some(format) = self.format.with(self.metric) else {
            return export::write_tensorboard(recording, self.path, self.worker);
        };
        if !self.format.splits() {
            export::write(recording, format, self.cycle, self.path)?;
            return Ok(vec![self.path.to_owned()]);
        }
        let max_bytes = self.max_bytes.unwrap_or(DEFAULT_MAX_BYTES);
        let files = export::write_in_parts(recording, format, self.cycle, self.path, max_bytes)?;
        if let [first, .., last] = &files[..] {
            let [whole, first, last] = [self.path, first, last].map(Path::display);
            say(format_args!(
                "{whole} would be larger than --max-size ({max_bytes} bytes), so it was split into \
                 {} parts that each open alone: {first} to {last}",
                files.len()
            ));
        }
        Ok(files)
    }
}

pub fn run(args: ExportArgs) -> anyhow::Result<()> {
    let format = args.format;
    if args.metric.is_some() && !format.has_one_metric() && format != Format::Html {
        let message = "--metric is for folded, pprof, otlp and html; a timeline holds every metric";
        return Err(usage_error(message).into());
    }
    if args.max_size.is_some() && !format.splits() {
        return Err(
            usage_error("--max-size is for perfetto and chrome, which can be split").into(),
        );
    }
    let recording = open(&args.captures)?;
    if recording.is_read_from(&args.output) {
        return Err(
            usage_error("-o names a capture that is being exported; choose another path").into(),
        );
    }
    let counts_samples = format.has_one_metric() && matches!(args.metric, None | Some(Metric::Cpu));
    if counts_samples && !recording.has_samples() {
        say("warning: there are no CPU samples, so the profile is empty; try --metric wall or gpu");
    }
    let job = Job {
        format,
        metric: args.metric,
        max_bytes: args.max_size,
        worker: args.worker_name.as_deref(),
        cycle: None,
        path: &args.output,
    };
    match job.write(&recording) {
        Err(Error::Write { cause, .. }) if cause.kind() == ErrorKind::BrokenPipe => Ok(()),
        result => Ok(result.map(drop)?),
    }
}

/// Writes the formats under their usual names, and returns the files.
pub fn write_into(
    folder: &Path,
    recording: &Recording,
    formats: &[Format],
) -> anyhow::Result<Vec<PathBuf>> {
    let (cycles, worker) = (recording.cycles(), export::worker_name(recording, None));
    let mut written = Vec::new();
    for (index, &format) in formats.iter().enumerate() {
        let cycles = match format {
            _ if formats[..index].contains(&format) => Vec::new(),
            Format::Perfetto | Format::Chrome | Format::Xspace if cycles.len() > 1 => {
                cycles.iter().copied().map(Some).collect()
            }
            _ => vec![None],
        };
        for cycle in cycles {
            let job = Job {
                format,
                metric: None,
                max_bytes: None,
                worker: None,
                cycle,
                path: &folder.join(format.file_name(&worker, cycle)),
            };
            written.extend(job.write(recording)?);
        }
    }
    Ok(written)
}

/// Whether a recording writes files of this name: the capture, or an export beside it.
pub fn is_result_file(name: &str) -> bool {
    let is_numbered = |part: &&str| {
        let number = part.strip_prefix("cycle").or(part.strip_prefix("part"));
        number.is_some_and(|number| number.parse::<u32>().is_ok())
    };
    let plain = Vec::from_iter(name.split('.').filter(|part| !is_numbered(part))).join(".");
    let worker = plain.strip_suffix(".xplane.pb").unwrap_or_default();
    let mut formats = Format::value_variants().iter();
    name == capture::FILE_NAME || formats.any(|format| format.file_name(worker, None) == plain)
}
