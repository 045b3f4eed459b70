//! The directory into which a recording goes.

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use anyhow::{anyhow, bail};
use profd_trace::capture::FILE_NAME;

use super::{Options, Subject};
use crate::export::is_result_file;

pub struct Directory {
    pub path: PathBuf,
    /// The folders that were made for it, innermost first. They go again if they stay empty.
    made: Vec<PathBuf>,
}

impl Directory {
    pub fn prepare(options: &Options, subject: &Subject) -> anyhow::Result<Self> {
        let path = match &options.output {
            Some(pattern) => expand(pattern, subject.pid)
                .map_err(|problem| anyhow!(problem))?
                .into(),
            None => default_name(subject),
        };
        Self::at(path, options.force)
    }

    /// Makes sure that a capture can be written, but leaves an old one until [`Self::create`].
    pub fn at(path: PathBuf, replace: bool) -> anyhow::Result<Self> {
        let missing = path.ancestors().take_while(|folder| !folder.exists());
        let directory = Self {
            made: missing.map(PathBuf::from).collect(),
            path,
        };
        if directory.capture().exists() && !replace {
            bail!(
                "{} already holds a capture; choose another -o, or pass --force to replace it",
                directory.path.display()
            );
        }
        fs::create_dir_all(&directory.path)
            .and_then(|()| tempfile::tempfile_in(&directory.path)?.write_all(&[0]))
            .map_err(|error| unwritable(&directory.path, &error))?;
        Ok(directory)
    }

    pub fn capture(&self) -> PathBuf {
        self.path.join(FILE_NAME)
    }

    pub fn create(&self, replace: bool) -> anyhow::Result<File> {
        // Exports of the old capture would pass for the new one's.
        let cleared = match replace && self.capture().exists() {
            true => self.remove_results(),
            false => Ok(()),
        };
        let created = cleared.and_then(|()| File::create_new(self.capture()));
        created.map_err(|error| unwritable(&self.capture(), &error))
    }

    pub fn remove_results(&self) -> io::Result<()> {
        for entry in fs::read_dir(&self.path)? {
            let entry = entry?;
            if entry.file_name().to_str().is_some_and(is_result_file) {
                match entry.file_type()?.is_dir() {
                    true => fs::remove_dir_all(entry.path())?,
                    false => fs::remove_file(entry.path())?,
                }
            }
        }
        Ok(())
    }
}

impl Drop for Directory {
    fn drop(&mut self) {
        for folder in &self.made {
            let _ = fs::remove_dir(folder);
        }
    }
}

pub fn unwritable(path: &Path, error: &io::Error) -> anyhow::Error {
    let advice = match error.kind() {
        io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded => "free some space, or choose",
        _ => "choose",
    };
    anyhow!(
        "cannot write to {}: {error}; {advice} another directory with -o",
        path.display()
    )
}

fn default_name(subject: &Subject) -> PathBuf {
    let is_plain = |c: char| c.is_alphanumeric() || "._-".contains(c);
    let command = subject.name.replace(|c| !is_plain(c), "_");
    let mut name = format!(
        "profd-{command}-{}",
        chrono::Local::now().format("%Y%m%d-%H%M%S")
    );
    // Tasks of one job start in the same second, in one directory, on different hosts.
    if let (Ok(job), Ok(task)) = (std::env::var("SLURM_JOB_ID"), std::env::var("SLURM_PROCID")) {
        name = format!("{name}-job{job}-task{task}");
    }
    let numbered = (2..).map(|number| format!("{name}-{number}"));
    let mut names = std::iter::once(name.clone())
        .chain(numbered)
        .map(PathBuf::from);
    names
        .find(|path| !path.exists())
        .expect("the numbers do not end")
}

/// Replaces `%h`, `%p`, `%q{VAR}` and `%%`. Any other `%` stays as it is.
pub(super) fn expand(pattern: &str, pid: u32) -> Result<String, String> {
    let mut path = String::new();
    let mut rest = pattern;
    while let Some((before, after)) = rest.split_once('%') {
        let (value, tail) = match after.split_at_checked(1) {
            Some(("h", tail)) => (
                nix::unistd::gethostname()
                    .unwrap_or_default()
                    .to_string_lossy()
                    .into(),
                tail,
            ),
            Some(("p", tail)) => (pid.to_string(), tail),
            Some(("%", tail)) => ("%".into(), tail),
            Some(("q", tail)) => {
                let (name, tail) =
                    (tail.strip_prefix('{').and_then(|tail| tail.split_once('}')))
                        .ok_or("in -o, %q needs a variable's name in braces, as in %q{RANK}")?;
                let value = std::env::var(name)
                    .map_err(|error| format!("-o uses %q{{{name}}}: {error}"))?;
                (value, tail)
            }
            _ => ("%".into(), after),
        };
        path.extend([before, &value]);
        rest = tail;
    }
    Some(path + rest)
        .filter(|path| !path.is_empty())
        .ok_or("-o is empty; name a directory".into())
}
