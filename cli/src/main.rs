//! `profctl`: records machine-learning jobs, and reads what was recorded.

mod env;
mod export;
mod open;
mod ps;
mod record;
mod recording;
mod report;
mod run;

use std::io::Write;
use std::path::PathBuf;
use std::process::ExitCode;

use clap::{Parser, Subcommand};
use tracing_subscriber::EnvFilter;

/// Finds out why a machine-learning job's step is slow, without changing or restarting the job.
#[derive(Parser)]
#[command(name = "profctl", version)]
struct Cli {
    #[command(subcommand)]
    command: Command,
    /// Use the daemon at this socket [default: $PROFD_SOCKET, or /run/profd/profd.sock if it is there]
    #[arg(long, global = true, value_name = "PATH", conflicts_with = "embedded")]
    socket: Option<PathBuf>,
    /// Run the engine in this process, which needs root
    #[arg(long, global = true)]
    embedded: bool,
}

#[derive(Subcommand)]
enum Command {
    /// Record processes that are running
    Record(record::RecordArgs),
    /// Start a command with GPU tracing in place, and record it
    Run(run::RunArgs),
    /// Print the variables that prepare a job for later GPU recording
    Env,
    /// List the processes that are worth recording
    Ps(ps::PsArgs),
    /// Print a table from captures
    Report(report::ReportArgs),
    /// Convert captures for a viewer
    Export(export::ExportArgs),
    /// Show captures in the browser, and hand their timeline to Perfetto
    Open(open::OpenArgs),
}

fn main() -> ExitCode {
    let cli = Cli::parse();
    let filter = EnvFilter::try_from_env("PROFD_LOG").unwrap_or_else(|_| "error".into());
    tracing_subscriber::fmt()
        .with_env_filter(filter)
        .with_writer(std::io::stderr)
        .init();

    let engine = recording::Choice::new(cli.socket, cli.embedded);
    let done = |()| ExitCode::SUCCESS;
    let result = match cli.command {
        Command::Record(args) => record::run(&args, &engine),
        Command::Run(args) => run::run(&args, &engine),
        Command::Env => env::run().map(done),
        Command::Ps(args) => ps::run(&args).map(done),
        Command::Report(args) => report::run(args).map(done),
        Command::Export(args) => export::run(args).map(done),
        Command::Open(args) => open::run(args).map(done),
    };
    result.unwrap_or_else(|error| match error.downcast::<clap::Error>() {
        Ok(usage) => usage.exit(),
        Err(error) => {
            say(format_args!("{error:#}"));
            ExitCode::FAILURE
        }
    })
}

/// Tells the user. Messages can hold a target's names, which must not drive the terminal.
fn say(message: impl std::fmt::Display) {
    let mut line = String::from("profctl: ");
    for character in message.to_string().chars() {
        match character {
            '\n' => line.push_str("\n  "),
            control if control.is_control() => line.extend(control.escape_default()),
            plain => line.push(plain),
        }
    }
    // A terminal that has hung up must not keep the results from being written.
    let _ = std::io::stderr().write_all(format!("{line}\n").as_bytes());
}
