//! Captures in the formats of other tools.

mod chrome;
mod folded;
mod perfetto;

use std::fs::{self, File};
use std::io::{self, BufWriter, Write};
use std::path::Path;

use crate::{Error, Recording};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Format {
    Perfetto,
    Chrome,
    Folded(Metric),
}

/// What the width of a stack measures.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Metric {
    /// Samples.
    Cpu,
    /// Nanoseconds on and off the CPU.
    Wall,
    /// Nanoseconds of kernels, copies and memsets.
    Gpu,
}

/// Writes one cycle, or all of them, to `path`. The file appears whole or not at all.
pub fn write(
    recording: &Recording,
    format: Format,
    cycle: Option<u32>,
    path: &Path,
) -> Result<(), Error> {
    let written = replace(path, |file| {
        let mut out = BufWriter::with_capacity(1 << 16, file);
        match format {
            Format::Perfetto => perfetto::write(recording, cycle, &mut out)?,
            Format::Chrome => chrome::write(recording, cycle, &mut out)?,
            Format::Folded(metric) => folded::write(recording, cycle, metric, &mut out)?,
        }
        Ok(out.flush()?)
    });
    written.map_err(|failure| match failure {
        Failure::Input(error) => error,
        Failure::Output(cause) => Error::Write {
            path: path.to_owned(),
            cause,
        },
    })
}

#[derive(Debug, thiserror::Error)]
#[error(transparent)]
pub(crate) enum Failure {
    Input(#[from] Error),
    Output(#[from] io::Error),
}

fn replace(path: &Path, fill: impl FnOnce(&File) -> Result<(), Failure>) -> Result<(), Failure> {
    // A rename would put a file in the place of a pipe or a device, such as /dev/stdout.
    if fs::metadata(path).is_ok_and(|existing| !existing.is_file()) {
        return fill(&File::options().write(true).open(path)?);
    }
    // Likewise, it would replace a link instead of the file that the link names.
    let path = if path.exists() {
        &path.canonicalize()?
    } else {
        path
    };
    let create = |path: &Path| File::create_new(path);
    let temporary = tempfile::Builder::new()
        .prefix(".profd-export-")
        .make_in(path.parent().unwrap_or(path), create)?;
    fill(temporary.as_file())?;
    temporary.as_file().sync_data()?;
    temporary.persist(path).map_err(|failed| failed.error)?;
    Ok(())
}
