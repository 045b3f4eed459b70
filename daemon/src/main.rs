//! The profd daemon.

use std::process::ExitCode;

use clap::Parser;
use profd::daemon::{self, Options};
use tracing_subscriber::EnvFilter;

#[tokio::main(flavor = "current_thread")]
async fn main() -> ExitCode {
    let options = Options::parse();
    let filter = EnvFilter::try_from_env("PROFD_LOG").unwrap_or_else(|_| "warn,profd=info".into());
    tracing_subscriber::fmt()
        .with_env_filter(filter)
        .with_writer(std::io::stderr)
        .init();
    match daemon::run(&options).await {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("profd: {error:#}");
            ExitCode::FAILURE
        }
    }
}
