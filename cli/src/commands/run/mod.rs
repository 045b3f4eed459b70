//! `profctl run`

mod child;

use std::ffi::OsString;
use std::io::Write;
use std::path::Path;
use std::process::ExitCode;
use std::time::{Duration, Instant};

use clap::Args;
use profd::gpu::SessionHold;
use profd_api::proto::{Launch, RecordRequest};

use self::child::{Child, RECORDING_FAILED};
use crate::client::recording::{self, Arguments, Ending, Session, Verdict};
use crate::client::{Engine, EngineOptions, sudo};
use crate::executable;
use crate::results::TargetName;
use crate::terminal::{say, usage_error};

/// A mistyped script or option shows only after the interpreter has run for a while.
const FALSE_START: Duration = Duration::from_secs(10);

#[derive(Args)]
pub struct RunArgs {
    /// Exit with 125 if recording fails, and do not start COMMAND if it fails first
    #[arg(long)]
    strict: bool,
    #[command(flatten)]
    arguments: Arguments,
    /// The command and its arguments
    #[arg(value_name = "COMMAND", required = true, trailing_var_arg = true)]
    command: Vec<OsString>,
}

pub fn run(args: &RunArgs, mut engine: EngineOptions) -> anyhow::Result<ExitCode> {
    if !engine.hosts.is_empty() {
        return Err(usage_error("`run` starts COMMAND here, so --host is for `record`").into());
    }
    let mut request = args.arguments.request(RecordRequest {
        launch: Some(Launch::default()),
        ..RecordRequest::default()
    })?;
    let _socket_folder = sudo::offer(&mut engine, &request);
    let (variables, mut hold) = match profd::gpu::environment(true) {
        Ok(environment) => {
            environment.messages.iter().for_each(say);
            (environment.variables, environment.hold)
        }
        Err(error) => {
            say(format_args!("GPU work cannot be recorded: {error:#}"));
            if args.strict {
                return Ok(RECORDING_FAILED.into());
            }
            (Vec::new(), None)
        }
    };
    let mut child = Child::prepare(&args.command, variables)?;
    request.launch = Some(Launch {
        pid: child.pid(),
        strict: args.strict,
        // Any word may be the real program, as in `taskset -c 0 ./train`.
        programs: args
            .command
            .iter()
            .filter_map(|word| executable::find(word))
            .collect(),
    });

    let verdict = match request.detach {
        true => detach(&engine, request),
        false => record(args, &engine, request, &mut child, hold.take()),
    };
    let verdict = verdict.unwrap_or_else(|error| {
        let next = if args.strict || child.has_ended() {
            ""
        } else {
            ". The command runs unrecorded"
        };
        say(format_args!("{error:#}{next}"));
        Verdict::Failed
    });
    let is_fatal = args.strict && matches!(verdict, Verdict::Failed | Verdict::NoBoundary);
    if !is_fatal {
        child.start();
    }
    let status = child.wait();
    Ok(if is_fatal { RECORDING_FAILED } else { status }.into())
}

#[tokio::main(flavor = "current_thread")]
async fn detach(engine: &EngineOptions, request: RecordRequest) -> anyhow::Result<Verdict> {
    let id = recording::detach(&mut Engine::reach(engine, &request).await?, request).await?;
    say(format_args!(
        "session {id} is detached; `profctl fetch {id}` gets its results"
    ));
    Ok(Verdict::Whole)
}

#[tokio::main(flavor = "current_thread")]
async fn record(
    args: &RunArgs,
    engine: &EngineOptions,
    request: RecordRequest,
    child: &mut Child,
    hold: Option<SessionHold>,
) -> anyhow::Result<Verdict> {
    let program = child::shown(&args.command[0]);
    let name = Path::new(program.split(' ').next().unwrap_or_default());
    let subject = TargetName {
        name: name
            .file_name()
            .unwrap_or_default()
            .to_string_lossy()
            .into(),
        pid: child.pid(),
    };
    let mut session = Session::start(engine, &args.arguments.results, &subject, request).await?;
    session.replaces_from = Instant::now() + FALSE_START;
    session.show = |summary| drop(std::io::stderr().write_all(summary.as_bytes()));
    // The terminal is COMMAND's too, so progress is not redrawn in place.
    let ending = session
        .follow(tokio_stream::pending(), || child.start(), false)
        .await;
    drop(hold);
    if child.could_not_start() {
        session.discard();
        return Ok(Verdict::Empty);
    }
    let has_exited = matches!(&ending, Ending::Finished(end) if end.reason == "target_exited");
    let is_false_start = has_exited && Instant::now() < session.replaces_from && child.has_failed();
    Ok(session.conclude(ending, is_false_start))
}
