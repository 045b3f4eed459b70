//! Opens the captures that a command reads, with the options that say whose lines it names.

use std::path::PathBuf;

use clap::Args;
use profd_analysis::Recording;
use profd_frameworks::code::{Package, UserCode};

#[derive(Args, Clone, Debug)]
pub struct CodeArgs {
    /// Count these Python packages or folders as your own code, even if they are known libraries
    #[arg(long, value_name = "PACKAGE", value_delimiter = ',')]
    user_code: Vec<Package>,
    /// Count these as libraries, so that their time goes to your lines that call them
    #[arg(long, value_name = "PACKAGE", value_delimiter = ',')]
    library_code: Vec<Package>,
}

impl CodeArgs {
    pub fn user_code(&self) -> UserCode {
        UserCode {
            packages: self.user_code.clone(),
            libraries: self.library_code.clone(),
        }
    }
}

/// Opens captures, and says on standard error which of them are not whole.
pub fn open(captures: &[PathBuf], code: &CodeArgs) -> anyhow::Result<Recording> {
    let recording = Recording::open(captures)?.with_user_code(code.user_code());
    for warning in recording.warnings() {
        eprintln!("profctl: warning: {warning}");
    }
    Ok(recording)
}

/// The paths as words of a shell command. None if they are too many to read.
pub fn as_words(paths: &[PathBuf]) -> Option<String> {
    const MOST_PATHS: usize = 4;
    let words = Option::<Vec<_>>::from_iter(paths.iter().map(|path| path.to_str()))?;
    let is_fit = (1..=MOST_PATHS).contains(&words.len());
    shlex::try_join(words).ok().filter(|_| is_fit)
}
