//! `profctl report`.

use std::path::PathBuf;

use clap::Args;
use profd_analysis::Recording;
use profd_output::report::{self, View};

use crate::client::EngineOptions;
use crate::input::{CodeArgs, as_words, open};
use crate::print::{DEFAULT_ROWS, Format, print};
use crate::terminal::usage_error;

#[derive(Args, Debug)]
pub struct ReportArgs {
    /// Captures, PyTorch traces, or directories that hold them
    #[arg(value_name = "CAPTURE", required_unless_present = "session")]
    captures: Vec<PathBuf>,
    /// A session of the daemon's, which need not have finished
    #[arg(long, value_name = "ID", conflicts_with = "captures")]
    session: Option<u64>,
    /// What to report on
    #[arg(long, value_enum, default_value_t = View::Summary)]
    view: View,
    /// Sort by this column: amounts from large to small, names and ids upwards
    #[arg(long, value_name = "COLUMN")]
    sort_by: Option<String>,
    /// Show at most N rows, or all with 0 [default: 25 in the views that can have very many]
    #[arg(long, value_name = "N")]
    row_limit: Option<usize>,
    /// Report on this step alone
    #[arg(long, value_name = "N")]
    step: Option<u64>,
    /// How to print the rows
    #[arg(long, value_enum, default_value_t = Format::Table)]
    format: Format,
    #[command(flatten)]
    code: CodeArgs,
}

pub fn run(args: ReportArgs, engine: &EngineOptions) -> anyhow::Result<()> {
    let copy = args
        .session
        .map(|id| crate::commands::fetch::copy(engine, id))
        .transpose()?;
    let recording = match &copy {
        Some(file) => Recording::open(&[file])?.with_user_code(args.code.user_code()),
        None => open(&args.captures, &args.code)?,
    };
    let mut table = report::build(&recording, args.view, args.step)?;
    table.localize(&recording, as_words(&args.captures).as_deref());
    if let Some(column) = &args.sort_by {
        let sorted = table.sort_by(column);
        sorted.map_err(|error| usage_error(&format!("--sort-by: {error}")))?;
    }
    match (args.row_limit, args.format, args.view) {
        (Some(rows @ 1..), ..) => table.limit(rows),
        (
            None,
            Format::Table,
            View::Functions
            | View::Lines
            | View::Ops
            | View::Layers
            | View::Calls
            | View::Kernels
            | View::Idle,
        ) => table.limit(DEFAULT_ROWS),
        _ => {}
    }
    print(&table, args.format)
}
