use std::io;
use std::path::PathBuf;

use crate::capture;

/// Why a report or an export failed.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("cannot read {path}: {cause}")]
    Read {
        path: PathBuf,
        cause: capture::Error,
    },
    #[error("cannot write {path}: {cause}")]
    Write { path: PathBuf, cause: io::Error },
    #[error(
        "there is no {name} under {0}; give a directory that `profctl record` wrote",
        name = capture::FILE_NAME
    )]
    NoCapture(PathBuf),
    #[error("step {step} is not in the capture; the steps kept are: {kept}")]
    NoSuchStep { step: u64, kept: String },
    #[error("this view has no column `{column}`; its columns are: {valid}")]
    NoSuchColumn { column: String, valid: String },
}
