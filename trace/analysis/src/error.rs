use std::io;
use std::path::{Path, PathBuf};

/// Why a recording cannot be read or analysed.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("cannot read {path}: {cause}")]
    Read {
        path: PathBuf,
        cause: profd_capture::Error,
    },
    #[error("cannot import {path}: {cause}")]
    Import { path: PathBuf, cause: ImportError },
    #[error(
        "there is no {name} and no PyTorch trace (.json or .json.gz) under {0}; give a directory \
         that `profctl record` or PyTorch's profiler wrote",
        name = profd_capture::FILE_NAME
    )]
    NoCapture(PathBuf),
    #[error("cannot use a temporary file: {0}; set TMPDIR to a folder with room")]
    Temporary(io::Error),
    #[error(
        "only one of the two recordings has steps; record both with the same --step-on, or neither \
         with a marker"
    )]
    OnlyOneHasSteps,
    #[error("step {step} is not in the capture; the steps kept are: {kept}")]
    NoSuchStep { step: u64, kept: String },
    #[error("{what} matches nothing in the steps that were replayed; {hint}")]
    NoMatch { what: String, hint: &'static str },
    #[error(
        "there is no other rank to be as fast as; give the captures of all ranks, or a factor such \
         as rank:0=2"
    )]
    NoOtherRanks,
    #[error("at most {0} things can be made faster at once; join some of them with a pattern")]
    TooManyChanges(usize),
    #[error(
        "there is nothing to replay: the steps hold no samples, waits, calls or GPU work, or too \
         many at one instant; `profctl report` says what was recorded"
    )]
    NothingToReplay,
}

pub(crate) fn unreadable<E: Into<profd_capture::Error>>(path: &Path) -> impl FnOnce(E) -> Error {
    move |cause| Error::Read {
        path: path.to_owned(),
        cause: cause.into(),
    }
}

/// Why a trace cannot be imported.
#[derive(Debug, thiserror::Error)]
pub enum ImportError {
    #[error(transparent)]
    Io(#[from] io::Error),
    #[error("it is {0}, not a profd capture or a PyTorch trace")]
    NotATrace(&'static str),
    #[error(
        "it is a decompression bomb: it expands more than {times} times, or to a single value of \
         {mib} MiB; if it is a real trace, unpack it with gunzip first"
    )]
    Bomb { times: u64, mib: usize },
    #[error("its gzip data is damaged ({0}); copy the file again from where it was written")]
    Damaged(io::Error),
    #[error(
        "at line {line}, column {column}: expected {expected}, found `{found}`; correct the file \
         there, or cut it short before that place to use what comes earlier"
    )]
    Syntax {
        line: u64,
        column: u64,
        expected: &'static str,
        found: String,
    },
}
