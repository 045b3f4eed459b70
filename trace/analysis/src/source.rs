//! The text of a line that a capture names, if this machine still has the file that the job ran.
//!
//! A capture holds no source, and may come from anywhere. So a path in it is only a claim, and
//! whatever cannot be checked gives no text.

use std::fs::{self, OpenOptions};
use std::io::Read;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::Path;
use std::sync::mpsc;
use std::time::Duration;

use nix::fcntl::OFlag;
use nix::time::ClockId;
use profd_capture::proto::Process;

use crate::capture::Capture;
use crate::site::Line;

const MAX_FILE_BYTES: u64 = 2 << 20;
/// A file system that takes longer is given up on.
const PATIENCE: Duration = Duration::from_secs(2);
/// A process's birth is rounded down to this.
const TICK_NS: i128 = 10_000_000;
/// Two machines with one name are told apart by when they booted.
const BOOT_ERROR_NS: i128 = 2_000_000_000;

#[derive(Clone, Debug, PartialEq)]
pub enum Source {
    /// Without its indentation.
    Text(String),
    /// The file is newer than the job, or no longer has the function there.
    Changed,
}

/// The job's processes that could have loaded a file.
struct Readers {
    first_born_ns: u64,
    owners: Vec<u32>,
}

/// One for each line. Only lines in Python files have any: a program may be older than its source.
pub fn of(lines: &[(&Capture, &Line)]) -> Vec<Option<Source>> {
    let wanted = lines
        .iter()
        .map(|&(capture, line)| (readers(capture), line.clone()));
    let (wanted, (sender, receiver)) = (Vec::from_iter(wanted), mpsc::channel());
    // Any call on a path can hang, so they are made in a thread that can be left behind.
    _ = std::thread::Builder::new().spawn(move || {
        let mut sources = (wanted.iter()).map(|(readers, line)| read(readers.as_ref()?, line));
        sources.try_for_each(|source| sender.send(source))
    });
    let mut sources = Vec::from_iter(std::iter::from_fn(|| receiver.recv_timeout(PATIENCE).ok()));
    sources.resize(lines.len(), None);
    sources
}

/// None unless the job ran on this machine since it booted, and outside any container.
fn readers(capture: &Capture) -> Option<Readers> {
    let now_ns = |clock: ClockId| Some(Duration::from(clock.now().ok()?).as_nanos() as i128);
    let boot_ns = now_ns(ClockId::CLOCK_REALTIME)? - now_ns(ClockId::CLOCK_MONOTONIC)?;
    let stated_ns =
        i128::from(capture.boot_realtime_ns?) - i128::from(capture.header.clock_offset_ns);
    let is_here = !capture.is_imported
        && (boot_ns - stated_ns).abs() < BOOT_ERROR_NS
        && nix::unistd::gethostname().ok()? == *capture.header.host;
    let pythons = || (capture.processes.values()).filter(|one| !one.python_version.is_empty());
    let shares_root = |one: &Process| one.container.is_empty() && one.namespace_pid == one.pid;
    let births = pythons().map(|one| one.born_realtime_ns);
    let readers = Readers {
        first_born_ns: births.filter(|&ns| ns > 0).min()?,
        owners: pythons().filter_map(|one| one.owner).collect(),
    };
    (is_here && pythons().all(shares_root)).then_some(readers)
}

fn read(readers: &Readers, line: &Line) -> Option<Source> {
    let is_python = |path: &Path| path.is_absolute() && path.extension() == Some("py".as_ref());
    let named = Some(Path::new(&*line.file)).filter(|path| is_python(path))?;
    let path = named.canonicalize().ok()?;
    // To open a device can be an act in itself.
    if !is_python(&path) || !fs::metadata(&path).ok()?.is_file() {
        return None;
    }
    let flags = OFlag::O_NONBLOCK | OFlag::O_NOCTTY | OFlag::O_NOFOLLOW;
    let file = OpenOptions::new()
        .read(true)
        .custom_flags(flags.bits())
        .open(&path)
        .ok()?;
    let mut bytes = Vec::new();
    (&file).take(MAX_FILE_BYTES).read_to_end(&mut bytes).ok()?;
    let facts = file.metadata().ok()?;
    // A job can give its code any file's name, and root may be the one who reports.
    let is_open = |folder| fs::metadata(folder).is_ok_and(|facts| facts.mode() & 0o001 != 0);
    let is_public = || facts.mode() & 0o004 != 0 && path.ancestors().skip(1).all(is_open);
    let is_open_to_job = readers.owners.contains(&facts.uid()) || is_public();
    if !facts.is_file() || facts.len() > MAX_FILE_BYTES || !is_open_to_job {
        return None;
    }
    // Unlike the time of writing, this cannot be set back, as `cp -p` and `rsync` do.
    let changed_ns = i128::from(facts.ctime()) * 1_000_000_000 + i128::from(facts.ctime_nsec());
    if changed_ns > i128::from(readers.first_born_ns) + TICK_NS {
        return Some(Source::Changed);
    }
    let text = String::from_utf8_lossy(&bytes);
    let lines = Vec::from_iter(text.lines().take(line.number as usize));
    let own = lines.get((line.number as usize).checked_sub(1)?);
    Some(
        match own.filter(|_| defines(&lines, line.bare_function())) {
            Some(own) => Source::Text(own.trim().into()),
            None => Source::Changed,
        },
    )
}

/// A folder that was swapped for an older one leaves no trace in its files' times, but this may tell.
fn defines(lines: &[&str], function: &str) -> bool {
    let mentions = |line: &&str| {
        line.split(|c: char| c != '_' && !c.is_alphanumeric())
            .any(|word| word == function)
    };
    function.starts_with('<') || lines.iter().any(mentions)
}
