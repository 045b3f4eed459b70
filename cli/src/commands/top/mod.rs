//! `profctl top`

mod feeds;
mod screen;
mod text;

use std::io::{IsTerminal, stdout};
use std::time::{Duration, Instant};

use clap::Args;
use profd_api::proto::RecordRequest;
use profd_output::report::table::{Table, Value};
use tokio::task::LocalSet;

use self::feeds::{Feeds, Frame};
use crate::client::{EngineOptions, sudo};
use crate::print::{Format, print};
use crate::target::TargetArgs;
use crate::terminal::{say, usage_error};

/// `--once` watches for this long, or for up to that long if no process has made a few steps yet.
const SHORTEST_LOOK: Duration = Duration::from_secs(3);
const LONGEST_LOOK: Duration = Duration::from_secs(10);

#[derive(Args)]
pub struct TopArgs {
    #[command(flatten)]
    target: TargetArgs,
    /// Watch for a few seconds, print one frame and exit
    #[arg(long)]
    once: bool,
    /// How to print that frame; json and csv imply --once
    #[arg(long, value_enum, default_value = "table")]
    format: Format,
    /// What marks a step, as for `record`
    #[arg(long, value_name = "MARKER", default_value = "auto")]
    step_on: String,
    /// A call of this function is a request, as for `record`
    #[arg(long, value_name = "MARKER")]
    request_on: Option<String>,
}

pub fn run(args: &TopArgs, mut engine: EngineOptions) -> anyhow::Result<()> {
    let has_target = args.target.request() != RecordRequest::default();
    if !has_target && !engine.hosts.is_empty() {
        let problem =
            "only this host's jobs can be found, so with --host name a target, such as --job";
        return Err(usage_error(problem).into());
    }
    let request = RecordRequest {
        live: true,
        step_on: args.step_on.clone(),
        request_on: args.request_on.clone().unwrap_or_default(),
        ..args.target.request()
    };
    let checked = RecordRequest {
        all: request.all || !has_target,
        ..request.clone()
    };
    profd::plan(checked).map_err(|problem| usage_error(&problem))?;
    let _socket_folder = sudo::offer(&mut engine, &request);
    watch(args, &engine, request, has_target)
}

#[tokio::main(flavor = "current_thread")]
async fn watch(
    args: &TopArgs,
    engine: &EngineOptions,
    request: RecordRequest,
    has_target: bool,
) -> anyhow::Result<()> {
    let is_live = !args.once && matches!(args.format, Format::Table) && stdout().is_terminal();
    let work = async {
        let mut feeds = Feeds::start(engine, request, has_target).await?;
        match is_live {
            true => screen::show(&mut feeds).await,
            false => once(&mut feeds, args.format).await,
        }
    };
    LocalSet::new().run_until(work).await
}

async fn once(feeds: &mut Feeds, format: Format) -> anyhow::Result<()> {
    let began = Instant::now();
    while !feeds.have_ended() && began.elapsed() < LONGEST_LOOK {
        if began.elapsed() > SHORTEST_LOOK && feeds.have_enough() {
            break;
        }
        let _ = tokio::time::timeout(Duration::from_millis(100), feeds.receive()).await;
    }
    feeds.stop().await;
    while !feeds.have_ended() {
        feeds.receive().await;
    }
    let frame = feeds.frame()?;
    if matches!(format, Format::Table) {
        let lines = text::jobs(&frame, None)
            .into_iter()
            .chain(text::remarks(&frame));
        crate::client::recording::print_summary(&String::from_iter(lines.map(|line| line + "\n")));
        return Ok(());
    }
    frame.problems.iter().for_each(say);
    print(&table(&frame).into(), format)
}

fn table(frame: &Frame) -> Table {
    let workers =
        (frame.jobs.iter()).flat_map(|one| one.job.workers.iter().map(move |worker| (one, worker)));
    Table::of("top", workers)
        .data_only("pid", |(_, one)| Value::Id(one.process.pid.into()))
        .data_only("name", |(_, one)| {
            Value::text(&feeds::job_name(&one.process))
        })
        .data_only("rank", |(_, one)| Value::some_id(one.process.rank))
        .data_only("step_ns", |(_, one)| Value::Nanos(one.step_ns))
        .data_only("state", |(_, one)| Value::text(one.state.name()))
        .data_only("source", |_| Value::source(false))
        .data_only("per", |(_, one)| {
            Value::text(if one.has_steps { "step" } else { "request" })
        })
        .data_only("host", |(shown, _)| Value::text(&shown.host))
        .data_only("job_cpu_percent", |(shown, _)| Value::share(shown.job.cpus))
        .data_only("job_gpu_percent", |(shown, _)| {
            shown.job.gpu_busy.map_or(Value::Null, Value::share)
        })
        .data_only("job_resident_bytes", |(shown, _)| {
            Value::Bytes(shown.job.resident_bytes)
        })
        .data_only("slowest_rank", |(shown, _)| {
            Value::some_id(shown.job.slowest_rank)
        })
        .data_only("finding", |(shown, _)| {
            Value::some_text(shown.job.finding.as_ref())
        })
        .finish("")
}
