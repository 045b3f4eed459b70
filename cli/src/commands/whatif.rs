//! `profctl whatif`.

use std::path::PathBuf;

use clap::Args;
use profd_analysis::replay::Faster;
use profd_output::report;

use crate::input::{self, CodeArgs};
use crate::print::{Format, print};
use crate::terminal::usage_error;

#[derive(Args, Debug)]
pub struct WhatIfArgs {
    /// Captures, PyTorch traces, or directories that hold them
    #[arg(value_name = "CAPTURE", required = true)]
    captures: Vec<PathBuf>,
    /// What to make faster: py:GLOB, op:GLOB, kernel:GLOB, layer:GLOB, symbol:GLOB or rank:N. FACTOR
    /// 2 halves its time. With none it is removed, and a rank is made as fast as the others
    #[arg(long, value_name = "WHAT[=FACTOR]", required = true)]
    faster: Vec<Faster>,
    /// How to print the row
    #[arg(long, value_enum, default_value_t = Format::Table)]
    format: Format,
    #[command(flatten)]
    code: CodeArgs,
}

pub fn run(args: &WhatIfArgs) -> anyhow::Result<()> {
    // One `--faster` may be followed by several changes, which clap takes for captures.
    let (mut captures, mut changes) = (Vec::new(), args.faster.clone());
    for word in &args.captures {
        match word.to_str().filter(|_| !word.exists()).map(str::parse) {
            Some(Ok(change)) => changes.push(change),
            Some(Err(why)) if word.to_string_lossy().contains(':') => {
                let word = word.display();
                return Err(
                    usage_error(&format!("{word} is no capture, and no change: {why}")).into(),
                );
            }
            _ => captures.push(word.clone()),
        }
    }
    if captures.is_empty() {
        return Err(usage_error("whatif needs a capture, a trace or a directory").into());
    }
    let recording = input::open(&captures, &args.code)?;
    print(&report::whatif(&recording, &changes)?, args.format)
}
