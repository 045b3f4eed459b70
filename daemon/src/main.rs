//! The profd daemon.

use std::path::PathBuf;
use std::process::ExitCode;

use clap::Parser;
use tracing_subscriber::EnvFilter;

/// Records machine-learning jobs for `profctl`, so that their owners need no privileges.
#[derive(Parser)]
#[command(
    name = "profd",
    version,
    after_help = "PROFD_LOG sets the log's level, such as debug."
)]
struct Options {
    /// The Unix socket to listen on
    #[arg(long, value_name = "PATH", env = "PROFD_SOCKET", default_value = profd::api::DEFAULT_SOCKET)]
    socket: PathBuf,
    /// The directory for the daemon's own files; it is made if missing
    #[arg(long, value_name = "DIR")]
    state_dir: Option<PathBuf>,
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> ExitCode {
    let options = Options::parse();
    let filter = EnvFilter::try_from_env("PROFD_LOG").unwrap_or_else(|_| "warn,profd=info".into());
    tracing_subscriber::fmt()
        .with_env_filter(filter)
        .with_writer(std::io::stderr)
        .init();
    match run(&options).await {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("profd: {error:#}");
            ExitCode::FAILURE
        }
    }
}

async fn run(options: &Options) -> anyhow::Result<()> {
    use anyhow::Context;
    use std::os::unix::fs::DirBuilderExt;
    if let Some(directory) = &options.state_dir {
        let made = std::fs::DirBuilder::new()
            .recursive(true)
            .mode(0o700)
            .create(directory);
        made.with_context(|| format!("cannot make the state directory {}", directory.display()))?;
    }
    profd::api::serve(&options.socket).await
}
