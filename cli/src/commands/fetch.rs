//! `profctl fetch`, and the copy that `report --session` reads.

use std::fs::File;
use std::io::{BufReader, Seek, Write};
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Context, bail};
use clap::Args;
use profd_api::proto::{FetchResponse, Finished, SessionInfo, SessionRequest};
use profd_api::proto::{fetch_response::Kind, finished::Outcome};
use profd_capture::Reader;
use tempfile::NamedTempFile;
use tonic::Streaming;

use super::sessions::{Id, elapsed_ns};
use crate::client::recording::{self, Ending, Options, TriggerFolders};
use crate::client::{Daemon, EngineOptions};
use crate::results::TargetName;
use crate::terminal::say;

#[derive(Args)]
pub struct FetchArgs {
    #[command(flatten)]
    session: Id,
    #[command(flatten)]
    options: Options,
}

struct Download {
    daemon: Daemon,
    info: SessionInfo,
    chunks: Streaming<FetchResponse>,
}

impl Download {
    async fn begin(engine: &EngineOptions, session: u64) -> anyhow::Result<Self> {
        let mut daemon = engine.daemon("a session's id").await?;
        let answer = daemon.client.fetch(SessionRequest { session }).await;
        let mut chunks = daemon.answer(answer)?;
        let first = chunks
            .message()
            .await
            .map_err(|status| daemon.explain(&status))?;
        let Some(Kind::Session(info)) = first.and_then(|first| first.kind) else {
            bail!("{} sent no session", daemon.name());
        };
        Ok(Self {
            daemon,
            info,
            chunks,
        })
    }

    /// Returns what went wrong, or None if all of it was written.
    async fn write(&mut self, mut file: &File) -> Option<Ending> {
        loop {
            let written = match self.chunks.message().await {
                Ok(Some(FetchResponse {
                    kind: Some(Kind::Chunk(bytes)),
                })) => file.write_all(&bytes),
                Ok(Some(_)) => Ok(()),
                Ok(None) => return None,
                Err(status) => {
                    return Some(Ending::BrokeOff(self.daemon.explain(&status).to_string()));
                }
            };
            if let Err(error) = written {
                return Some(Ending::WriteFailed(error));
            }
        }
    }

    fn say_how_far(&self) {
        let (info, id) = (&self.info, self.info.id);
        if info.finished.is_none() {
            let progress = info
                .progress
                .clone()
                .map_or("it has not begun".into(), |mut now| {
                    now.paused = info.paused;
                    recording::describe(&now)
                });
            let elapsed = Duration::from_nanos(elapsed_ns(info));
            say(format_args!(
                "session {id} is still running; this is what it has so far, after {elapsed:.1?}: {progress}"
            ));
        }
    }
}

#[tokio::main(flavor = "current_thread")]
pub async fn run(args: &FetchArgs, engine: &EngineOptions) -> anyhow::Result<ExitCode> {
    args.options.check()?;
    recording::survive_file_limit();
    let mut download = Download::begin(engine, args.session.id).await?;
    let info = download.info.clone();
    let target = info.target.unwrap_or_default();
    let subject = TargetName {
        name: if target.name.is_empty() {
            info.scope
        } else {
            target.name
        },
        pid: target.pid,
    };
    let mut directory = args.options.directory(&subject)?;
    let folders = (info.armed).then(|| TriggerFolders::new(&directory, &args.options));
    let folders = folders.transpose()?;
    let mut file = match folders {
        Some(_) => tempfile::tempfile_in(&directory.path)?,
        None => directory.create_capture()?,
    };
    let fault = download.write(&file).await;
    let fault = fault.or_else(|| file.sync_data().err().map(Ending::WriteFailed));
    info.messages.iter().for_each(say);
    download.say_how_far();
    let so_far = Finished {
        outcome: Outcome::Whole.into(),
        ..Finished::default()
    };
    let ending = fault.unwrap_or(Ending::Finished(info.finished.unwrap_or(so_far)));
    if let Some(mut folders) = folders {
        file.rewind()?;
        let (events, show) = (Reader::new(BufReader::new(file))?, recording::print_summary);
        let written = folders.write(events, &mut directory, &args.options, show);
        let ending = written.map_or_else(Ending::WriteFailed, |()| ending);
        return Ok((folders.conclude(ending, &directory, &args.options, show)).into());
    }
    Ok(recording::conclude(
        &mut directory,
        ending,
        true,
        &args.options,
        recording::print_summary,
    )
    .into())
}

#[tokio::main(flavor = "current_thread")]
pub async fn copy(engine: &EngineOptions, session: u64) -> anyhow::Result<NamedTempFile> {
    const NO_ROOM: &str = "cannot write a temporary file; set TMPDIR to a folder with room";
    let mut download = Download::begin(engine, session).await?;
    if download.info.armed {
        bail!(
            "session {session} has a capture for each trigger; `profctl fetch {session}` writes them"
        );
    }
    let file = NamedTempFile::with_prefix(format!("profd-session-{session}-")).context(NO_ROOM)?;
    match download.write(file.as_file()).await {
        Some(Ending::WriteFailed(error)) => return Err(error).context(NO_ROOM),
        Some(Ending::BrokeOff(why)) => bail!("{why}"),
        _ => download.say_how_far(),
    }
    if let Some(finished) = download.info.finished.filter(|end| !end.message.is_empty()) {
        say(format_args!("session {session}: {}", finished.message));
    }
    Ok(file)
}
