//! `profctl whatif`.

use std::path::PathBuf;

use clap::Args;
use profd_analysis::replay::Faster;
use profd_output::report;

use crate::input::{self, CodeArgs};
use crate::print::{Format, print};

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
    let recording = input::open(&args.captures, &args.code)?;
    print(&report::whatif(&recording, &args.faster)?, args.format)
}
