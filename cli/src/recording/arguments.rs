//! The options that `record` and `run` share.

use clap::Args;
use profd::api::proto::RecordRequest;

use crate::export::Format;
use crate::report::usage_error;
use crate::say;

#[derive(Args)]
#[group(skip)]
pub struct Options {
    /// Where the results go; %h, %p and %q{VAR} stand for the host, the pid and a variable
    /// [default: profd-<command>-<time>]
    #[arg(short, long, value_name = "DIR")]
    pub(super) output: Option<String>,
    /// Replace the results that DIR holds
    #[arg(long)]
    pub force: bool,
    /// The exports to write beside the capture
    #[arg(
        long,
        value_name = "F",
        value_enum,
        value_delimiter = ',',
        default_value = "perfetto"
    )]
    pub(super) format: Vec<Format>,
}

impl Options {
    pub fn check(&self) -> anyhow::Result<()> {
        if let Some(pattern) = &self.output {
            super::results::expand(pattern, 0).map_err(|problem| usage_error(&problem))?;
        }
        Ok(())
    }
}

#[derive(Args)]
pub struct Arguments {
    #[command(flatten)]
    pub results: Options,
    #[command(flatten)]
    session: profd::api::Options,
}

impl Arguments {
    /// Adds these options to a request that names its target.
    pub fn request(&self, target: RecordRequest) -> anyhow::Result<RecordRequest> {
        let request = self.session.request(target);
        let request = request.map_err(|problem| usage_error(&problem))?;
        self.results.check()?;
        if request.detach && self.results.output.is_some() {
            say("a detached session writes no files, so give -o to `profctl fetch`");
        }
        Ok(request)
    }
}
