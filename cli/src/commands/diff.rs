//! `profctl diff`.

use std::path::PathBuf;

use anyhow::{bail, ensure};
use clap::Args;
use profd_output::report::Diff;

use crate::input::{self, CodeArgs};
use crate::print::{DEFAULT_ROWS, Format, print};
use crate::terminal::say;

#[derive(Args, Debug)]
pub struct DiffArgs {
    /// A capture, a PyTorch trace, or a directory that holds them
    before: PathBuf,
    /// The same, of the run to compare with it
    after: PathBuf,
    /// Exit with status 1 if a step, or the requests' latency, is slower by more than this, and by more than noise
    #[arg(long, value_name = "PERCENT", value_parser = percentage)]
    fail_above: Option<f64>,
    /// Show at most N rows, or all with 0 [default: in a table, up to 25 real changes]
    #[arg(long, value_name = "N")]
    row_limit: Option<usize>,
    /// How to print the rows
    #[arg(long, value_enum, default_value_t = Format::Table)]
    format: Format,
    #[command(flatten)]
    code: CodeArgs,
}

fn percentage(text: &str) -> Result<f64, &'static str> {
    let number = text.trim().trim_end_matches('%').parse::<f64>().ok();
    (number.filter(|number| number.is_finite() && *number >= 0.0))
        .ok_or("expected a percentage of 0 or more, such as 5 or 2.5%")
}

pub fn run(args: DiffArgs) -> anyhow::Result<()> {
    let diff = Diff::new(
        &input::open(&[args.before], &args.code)?,
        &input::open(&[args.after], &args.code)?,
    )?;
    let is_table = matches!(args.format, Format::Table);
    let mut table = diff.report(!is_table || args.row_limit.is_some());
    match args.row_limit {
        Some(rows @ 1..) => table.limit(rows),
        None if is_table => table.limit(DEFAULT_ROWS),
        _ => {}
    }
    print(&table.with_caption(diff.verdict()), args.format)?;
    let Some(limit) = args.fail_above else {
        return Ok(());
    };
    let Some(slowdown) = diff.slowdown() else {
        bail!(
            "--fail-above cannot judge with so little evidence: {}",
            diff.doubt()
        );
    };
    if let Some(noise) = diff.blind_below().filter(|&noise| noise > limit) {
        say(format_args!(
            "warning: changes under {noise:.1}% cannot be seen in these recordings, and the limit is {limit}%; record more steps, on a quieter machine"
        ));
    }
    ensure!(
        slowdown <= limit,
        "regression: {slowdown:.1}% slower, which is above {limit}%"
    );
    Ok(())
}
