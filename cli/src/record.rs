//! `profctl record`

use std::io::Write;
use std::process::ExitCode;

use clap::{ArgGroup, Args};
use profd::api::proto::RecordRequest;
use tokio::signal::unix::{SignalKind, signal};
use tokio_stream::StreamExt;
use tokio_stream::wrappers::SignalStream;

use crate::recording::{self, Choice, Options, Subject, Verdict};

const NOTHING_KEPT: u8 = 3;

#[derive(Args)]
#[command(group = ArgGroup::new("target").required(true))]
pub struct RecordArgs {
    /// The processes to record
    #[arg(short, long, group = "target", num_args = 1.., value_delimiter = ',')]
    pid: Vec<u32>,
    /// Record all processes in this cgroup and under it
    #[arg(long, group = "target", value_name = "PATH")]
    cgroup: Option<String>,
    /// Record the whole machine
    #[arg(long, group = "target")]
    all: bool,
    #[command(flatten)]
    options: Options,
}

impl RecordArgs {
    fn subject(&self) -> Subject {
        let pid = self.pid.first().copied();
        let name = match pid {
            Some(pid) => std::fs::read(format!("/proc/{pid}/comm")).unwrap_or_default(),
            None if self.all => "all".into(),
            None => "cgroup".into(),
        };
        Subject {
            name: String::from_utf8_lossy(&name).trim_end().to_owned(),
            pid: pid.unwrap_or_else(std::process::id),
        }
    }
}

#[tokio::main(flavor = "current_thread")]
pub async fn run(args: &RecordArgs, engine: &Choice) -> anyhow::Result<ExitCode> {
    let request = args.options.request(RecordRequest {
        pids: args.pid.clone(),
        cgroup: args.cgroup.clone().unwrap_or_default(),
        all: args.all,
        ..RecordRequest::default()
    })?;
    let stream = |kind| signal(kind).map(SignalStream::new);
    let interruptions = stream(SignalKind::interrupt())?
        .merge(stream(SignalKind::terminate())?)
        .merge(stream(SignalKind::hangup())?);

    let mut session = recording::start(engine, &args.options, &args.subject(), request).await?;
    let ending = session.follow(interruptions, || {}, true).await;
    let verdict = session.conclude(ending, &args.options, |summary| {
        match std::io::stdout().write_all(summary.as_bytes()) {
            Err(error) if error.kind() != std::io::ErrorKind::BrokenPipe => {
                crate::say(format_args!(
                    "cannot print the summary: {error}; `profctl report` gives it"
                ));
            }
            _ => {}
        }
    });
    Ok(match verdict {
        Verdict::Whole => ExitCode::SUCCESS,
        Verdict::Failed => ExitCode::FAILURE,
        Verdict::Empty | Verdict::NoBoundary => NOTHING_KEPT.into(),
    })
}
