//! What `record` and `run` share: start a session, write its capture, and tell the user.

mod arguments;
mod engine;
mod progress;
mod results;

use std::fs::File;
use std::io::Write;
use std::pin::pin;
use std::time::{Duration, Instant};

pub use engine::Choice;
pub use arguments::Options;
use profd::api::proto::{Finished, RecordRequest, finished::Outcome, record_response::Kind};
use tokio_stream::{Stream, StreamExt};

use self::engine::{Engine, Responses};
use self::progress::ProgressLine;
use self::results::Directory;
use crate::{export, report, say};

/// Signals closer together than this are one request, sent to both the process and its group.
const SAME_INTERRUPTION: Duration = Duration::from_secs(1);

/// What is being recorded, for naming the results.
pub struct Subject {
    pub name: String,
    pub pid: u32,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Verdict {
    Whole,
    Failed,
    Empty,
    NoBoundary,
}

pub enum Ending {
    Finished(Finished),
    /// The stream ended early, for this reason.
    BrokeOff(String),
    WriteFailed(std::io::Error),
}

pub struct Session {
    // Dropped before the engine, which waits for its sessions to end.
    responses: Responses,
    engine: Engine,
    capture: File,
    directory: Directory,
}

pub async fn start(
    choice: &Choice,
    options: &Options,
    subject: &Subject,
    request: RecordRequest,
) -> anyhow::Result<Session> {
    // A write past `ulimit -f` should fail like any other, and not kill the process.
    let _ = tokio::signal::unix::signal(tokio::signal::unix::SignalKind::from_raw(libc::SIGXFSZ));
    let directory = Directory::prepare(options, subject);
    let mut engine = Engine::reach(choice).await?;
    // Of two faults, a target that cannot be recorded is the one to hear about.
    let responses = engine.record(request).await?;
    let directory = directory?;
    let capture = directory.create(options.force)?;
    Ok(Session {
        responses,
        engine,
        capture,
        directory,
    })
}

impl Session {
    /// Writes the capture until the session ends. An interruption asks it to, and a second one
    /// stops waiting for that.
    pub async fn follow(
        &mut self,
        interruptions: impl Stream<Item = ()>,
        mut on_ready: impl FnMut(),
        may_redraw: bool,
    ) -> Ending {
        let mut interruptions = pin!(interruptions);
        let mut progress = ProgressLine::new(may_redraw);
        let (mut id, mut stopped) = (None, None::<Instant>);
        let ending = loop {
            let response = tokio::select! {
                response = self.responses.next() => response,
                _ = interruptions.next(), if id.is_some() => {
                    match stopped {
                        None => self.engine.stop(id.unwrap_or_default()).await,
                        Some(time) if time.elapsed() < SAME_INTERRUPTION => {}
                        Some(_) => break Ending::BrokeOff("it was interrupted a second time".into()),
                    }
                    stopped.get_or_insert_with(Instant::now);
                    continue;
                }
            };
            let Some(Ok(response)) = response else {
                break Ending::BrokeOff(format!("{} stopped answering", self.engine.name()));
            };
            match response.kind {
                Some(Kind::Accepted(session)) => id = Some(session),
                Some(Kind::Ready(_)) => on_ready(),
                Some(Kind::Chunk(bytes)) => {
                    if let Err(error) = self.capture.write_all(&bytes) {
                        break Ending::WriteFailed(error);
                    }
                }
                Some(Kind::Progress(now)) => progress.show(&now),
                Some(Kind::Message(text)) => {
                    progress.clear();
                    say(text);
                }
                Some(Kind::Finished(finished)) => match self.capture.sync_data() {
                    Ok(()) => break Ending::Finished(finished),
                    Err(error) => break Ending::WriteFailed(error),
                },
                // From a newer daemon.
                None => {}
            }
        };
        progress.clear();
        self.responses = Box::pin(tokio_stream::empty());
        ending
    }

    /// Writes the exports, gives `show` the summary, and says what went wrong if anything did.
    pub fn conclude(self, ending: Ending, options: &Options, show: impl FnOnce(&str)) -> Verdict {
        let capture = self.directory.capture();
        let kept = format!("what was collected is in {}", capture.display());
        let (verdict, problem) = match ending {
            Ending::WriteFailed(error) => {
                say(format_args!(
                    "{}. Until then, {kept}",
                    results::unwritable(&capture, &error)
                ));
                return Verdict::Failed;
            }
            Ending::BrokeOff(why) => (
                Verdict::Failed,
                Some(format!("the recording broke off, as {why}; {kept}")),
            ),
            Ending::Finished(finished) => match finished.outcome() {
                Outcome::Whole => (Verdict::Whole, None),
                Outcome::Empty => (Verdict::Empty, Some(finished.message)),
                Outcome::NoBoundary => (Verdict::NoBoundary, Some(finished.message)),
                Outcome::Failed | Outcome::Unspecified => (
                    Verdict::Failed,
                    Some(format!("{}; {kept}", finished.message)),
                ),
            },
        };
        let written = report::summary(&capture).and_then(|summary| {
            show(&summary);
            export::write_beside(&capture, &options.format)
        });
        match &written {
            Ok(exports) => {
                let files = [&capture]
                    .into_iter()
                    .chain(exports)
                    .map(|path| path.display().to_string());
                say(format_args!(
                    "wrote {}",
                    files.collect::<Vec<_>>().join(", ")
                ));
                let is_trace = |path: &std::path::PathBuf| {
                    path.extension().is_some_and(|end| end == "pftrace")
                };
                if verdict == Verdict::Whole && exports.iter().any(is_trace) {
                    say("open the .pftrace file at https://ui.perfetto.dev");
                }
            }
            Err(error) => say(format_args!(
                "{error:#}; {kept}, and `profctl export` can convert it"
            )),
        }
        problem.into_iter().for_each(say);
        if written.is_ok() {
            verdict
        } else {
            Verdict::Failed
        }
    }

    /// Leaves no results, when there was nothing to record.
    pub fn discard(self) {
        let _ = std::fs::remove_file(self.directory.capture());
    }
}
