//! After a recording: its exports, its summary, and what went wrong if anything did.

use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use profd::api::proto::{Finished, finished::Outcome};
use profd_trace::Recording;
use profd_trace::report::{self, View};

use super::{Directory, Options, unwritable};
use crate::{export, say};

const NOTHING_KEPT: u8 = 3;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Verdict {
    Whole,
    Failed,
    Empty,
    NoBoundary,
}

impl From<Verdict> for ExitCode {
    fn from(verdict: Verdict) -> Self {
        match verdict {
            Verdict::Whole => Self::SUCCESS,
            Verdict::Failed => Self::FAILURE,
            Verdict::Empty | Verdict::NoBoundary => NOTHING_KEPT.into(),
        }
    }
}

pub enum Ending {
    Finished(Finished),
    /// The stream ended early, for this reason.
    BrokeOff(String),
    WriteFailed(std::io::Error),
}

impl Ending {
    /// With what to tell the user, unless it is whole.
    pub(super) fn judge(self, capture: &Path) -> (Verdict, Option<String>) {
        let kept = format!("what was collected is in {}", capture.display());
        let problem = match self {
            Self::WriteFailed(error) => {
                format!("{}. Until then, {kept}", unwritable(capture, &error))
            }
            Self::BrokeOff(why) => format!("the recording broke off, as {why}; {kept}"),
            Self::Finished(finished) => match finished.outcome() {
                Outcome::Whole => return (Verdict::Whole, None),
                Outcome::Empty => return (Verdict::Empty, Some(finished.message)),
                Outcome::NoBoundary => return (Verdict::NoBoundary, Some(finished.message)),
                Outcome::Failed | Outcome::Unspecified => format!("{}; {kept}", finished.message),
            },
        };
        (Verdict::Failed, Some(problem))
    }
}

/// `show` is given the summary.
pub fn conclude(
    directory: &Directory,
    ending: Ending,
    options: &Options,
    show: impl FnOnce(&str),
) -> Verdict {
    let is_writable = !matches!(ending, Ending::WriteFailed(_));
    let (mut verdict, problem) = ending.judge(&directory.capture());
    if is_writable {
        verdict = publish(
            &[directory.capture()],
            &directory.path,
            verdict,
            options,
            show,
        );
    }
    problem.into_iter().for_each(say);
    verdict
}

/// Writes the exports into `folder`. Returns the verdict, which is worse if that fails.
pub(super) fn publish(
    captures: &[PathBuf],
    folder: &Path,
    verdict: Verdict,
    options: &Options,
    show: impl FnOnce(&str),
) -> Verdict {
    let list = |files: &[PathBuf]| {
        Vec::from_iter(files.iter().map(|path| path.display().to_string())).join(", ")
    };
    let write = || {
        let recording = Recording::open(captures)?;
        show(&report::build(&recording, View::Summary, None)?.to_text());
        export::write_into(folder, &recording, &options.format)
    };
    match write() {
        Ok(exports) => {
            say(format_args!(
                "wrote {}",
                list(&[captures, &exports].concat())
            ));
            let is_trace = |path: &PathBuf| path.extension().is_some_and(|end| end == "pftrace");
            if verdict == Verdict::Whole && exports.iter().any(is_trace) {
                say("open the .pftrace file at https://ui.perfetto.dev");
            }
            verdict
        }
        Err(error) => {
            say(format_args!(
                "{error:#}; what was collected is in {}, and `profctl export` can convert it",
                list(captures)
            ));
            Verdict::Failed
        }
    }
}

pub fn print_summary(summary: &str) {
    match std::io::stdout().write_all(summary.as_bytes()) {
        Err(error) if error.kind() != std::io::ErrorKind::BrokenPipe => {
            say(format_args!(
                "cannot print the summary: {error}; `profctl report` gives it"
            ));
        }
        _ => {}
    }
}
