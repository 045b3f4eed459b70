//! A `profd` on a socket of the test's own.

use std::path::PathBuf;
use std::process::Command;

use crate::{Job, Scratch, profctl, program};

pub struct Daemon {
    pub job: Job,
    pub socket: PathBuf,
}

impl Daemon {
    pub fn start(scratch: &Scratch) -> Self {
        let socket = scratch.path("profd.sock");
        let mut job = Job::start(Command::new(program("profd")).arg("--socket").arg(&socket));
        job.expect_message("listening");
        Self { job, socket }
    }

    /// `profctl` as its client, in the socket's directory.
    pub fn profctl(&self, words: &str) -> Command {
        let mut command = profctl(words);
        command
            .env("PROFD_SOCKET", &self.socket)
            .current_dir(self.socket.parent().unwrap());
        command
    }
}
