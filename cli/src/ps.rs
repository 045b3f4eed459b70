//! `profctl ps`

use clap::Args;

use crate::report::{self, Format};

#[derive(Args)]
pub struct PsArgs {
    /// How to print the list
    #[arg(long, value_enum, default_value = "table")]
    format: Format,
}

pub fn run(args: &PsArgs) -> anyhow::Result<()> {
    report::print(
        &profd_trace::report::candidates(profd::survey()?),
        args.format,
    )
}
