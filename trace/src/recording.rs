//! Captures opened for reports and exports. A first pass keeps their few records, which may come
//! after the events that they explain; the many small events are streamed again for each use.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::{fs, io};

use crate::Error;
use crate::capture::{self, Reader};
use crate::model::{Event, Place};
use crate::proto::record::Kind;
use crate::proto::{End, Header, Marker, Note, Process, Step, Thread, Window};

/// One or more captures, read together.
pub struct Recording {
    pub(crate) captures: Vec<Capture>,
}

#[derive(Default)]
pub(crate) struct Capture {
    pub path: PathBuf,
    pub header: Header,
    /// The wall clock at which the monotonic clock read 0.
    pub boot_realtime_ns: Option<u64>,
    pub processes: BTreeMap<u32, Process>,
    pub threads: BTreeMap<u32, Thread>,
    /// By process and index.
    pub devices: BTreeMap<(u32, u32), String>,
    pub marker: Option<Marker>,
    /// By number and process.
    pub steps: BTreeMap<(u64, u32), Step>,
    pub windows: Vec<Window>,
    pub counters: BTreeMap<String, u64>,
    pub notes: Vec<Note>,
    pub end: Option<End>,
    cycles: BTreeSet<u32>,
    /// Later passes stop here too, so that all agree about a file that is still growing.
    length: usize,
}

impl Recording {
    /// Each path is a capture, or a directory that stands for all the captures under it.
    pub fn open(paths: &[impl AsRef<Path>]) -> Result<Self, Error> {
        let mut files = Vec::new();
        for path in paths.iter().map(AsRef::as_ref) {
            let before = files.len();
            let metadata = path.metadata().map_err(unreadable(path))?;
            if metadata.is_dir() {
                find_captures(path, &mut files).map_err(unreadable(path))?;
            } else if metadata.is_file() {
                files.push(path.to_owned());
            } else {
                // It could not be read a second time.
                let cause = capture::Error::WrongKind("a pipe or a device");
                return Err(unreadable(path)(cause));
            }
            if files.len() == before {
                return Err(Error::NoCapture(path.to_owned()));
            }
        }
        let mut seen = BTreeSet::new();
        let mut captures = Vec::new();
        for file in files {
            if seen.insert(file.canonicalize().map_err(unreadable(&file))?) {
                captures.push(Capture::open(file)?);
            }
        }
        Ok(Self { captures })
    }

    /// The cycles in which anything was kept.
    pub fn cycles(&self) -> BTreeSet<u32> {
        let cycles = self.captures.iter().flat_map(|capture| &capture.cycles);
        cycles.copied().collect()
    }

    /// Whether `path` is one of the captures.
    pub fn is_read_from(&self, path: &Path) -> bool {
        let mut files = self.captures.iter().flat_map(|one| one.path.canonicalize());
        path.canonicalize()
            .is_ok_and(|path| files.any(|file| file == path))
    }

    /// A sentence for each capture that is damaged or has no end.
    pub fn warnings(&self) -> Vec<String> {
        let mut warnings = Vec::new();
        for capture in &self.captures {
            let path = capture.path.display();
            if let Some(count) = capture.counters.get("chunks_damaged") {
                warnings.push(format!("{path} is damaged; chunks skipped: {count}"));
            }
            if capture.end.is_none() {
                warnings.push(format!(
                    "{path} broke off or is still being recorded; using its whole chunks"
                ));
            }
        }
        warnings
    }
}

impl Capture {
    fn open(path: PathBuf) -> Result<Self, Error> {
        let reader = Reader::open(&path).map_err(unreadable(&path))?;
        let mut capture = Self {
            path,
            ..Self::default()
        };
        for event in reader {
            let event = event.map_err(unreadable(&capture.path))?;
            capture.length += 1;
            capture
                .cycles
                .extend(place(&event).map(|place| place.cycle));
            if let Event::Record(record) = event {
                capture.keep(record);
            }
        }
        Ok(capture)
    }

    fn keep(&mut self, record: Kind) {
        match record {
            Kind::Header(header) => self.header = header,
            Kind::ClockAnchor(anchor) => {
                let boot = anchor.realtime_ns.saturating_sub(anchor.monotonic_ns);
                self.boot_realtime_ns.get_or_insert(boot);
            }
            Kind::Process(process) => _ = self.processes.insert(process.id, process),
            Kind::Thread(thread) => _ = self.threads.insert(thread.id, thread),
            Kind::Device(device) => {
                self.devices
                    .insert((device.process, device.index), device.name);
            }
            Kind::Marker(marker) => self.marker = Some(marker),
            Kind::Step(step) => {
                self.cycles.insert(step.cycle);
                self.steps.insert((step.number, step.process), step);
            }
            Kind::Window(window) => self.windows.push(window),
            Kind::Counter(counter) => {
                let total = self.counters.entry(counter.name).or_default();
                *total = total.saturating_add(counter.increase);
            }
            Kind::Note(note) => self.notes.push(note),
            Kind::End(end) => self.end = Some(end),
            Kind::Watermark(_) => {}
        }
    }

    /// Streams the small events, each with its place.
    pub fn events(&self) -> Result<impl Iterator<Item = Result<(Place, Event), Error>>, Error> {
        let reader = Reader::open(&self.path).map_err(unreadable(&self.path))?;
        Ok(reader.take(self.length).filter_map(|event| match event {
            Ok(event) => Some(Ok((place(&event)?, event))),
            Err(cause) => Some(Err(unreadable(&self.path)(cause))),
        }))
    }

    pub fn step_at(&self, place: Place) -> Option<&Step> {
        let id = place.step?;
        self.steps.get(&(id.number, id.process))
    }

    /// `None` only where damage took the records.
    pub fn process_of(&self, thread: u32) -> Option<&Process> {
        self.processes.get(&self.threads.get(&thread)?.process)
    }

    pub fn end_reason(&self) -> &str {
        self.end.as_ref().map_or("broke_off", |end| &end.reason)
    }
}

fn place(event: &Event) -> Option<Place> {
    match event {
        Event::Sample(sample) => Some(sample.place),
        Event::Wait(wait) => Some(wait.place),
        Event::Range(range) => Some(range.place),
        Event::ApiCall(call) => Some(call.place),
        Event::GpuOp(op) => Some(op.place),
        Event::Synchronization(sync) => Some(sync.place),
        Event::Allocation(allocation) => Some(allocation.place),
        Event::Record(_) => None,
    }
}

fn unreadable<E: Into<capture::Error>>(path: &Path) -> impl FnOnce(E) -> Error {
    move |cause| Error::Read {
        path: path.to_owned(),
        cause: cause.into(),
    }
}

/// Does not follow links to directories, which could form a loop.
fn find_captures(directory: &Path, found: &mut Vec<PathBuf>) -> io::Result<()> {
    let mut entries = fs::read_dir(directory)?.collect::<io::Result<Vec<_>>>()?;
    entries.sort_by_key(fs::DirEntry::file_name);
    for entry in entries {
        if entry.file_type()?.is_dir() {
            find_captures(&entry.path(), found)?;
        } else if entry.file_name() == capture::FILE_NAME {
            found.push(entry.path());
        }
    }
    Ok(())
}
