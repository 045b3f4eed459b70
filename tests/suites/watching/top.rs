//! `profctl top`, once and in a real terminal.

use std::process::Command;

use profd_tests::{Job, Results, Scratch, eventually, profctl, program, workload};
use serde_json::Value;

use crate::{ON_STEP, job, line};

fn rows(json: &str) -> Vec<Value> {
    let mut table: Value = serde_json::from_str(json).unwrap();
    assert_eq!(table["view"], "top");
    serde_json::from_value(table["rows"].take()).unwrap()
}

#[test]
fn one_frame_has_a_row_for_each_rank() {
    let mut job = job("2 100000");
    job.go();
    let words = format!(
        "top --embedded --once --format json {ON_STEP} --pid {}",
        job.pid()
    );
    let rows = rows(&Job::run(&mut profctl(&words)).succeeded().stdout);
    assert_eq!(rows.len(), 2);
    for (rank, row) in rows.iter().enumerate() {
        assert!(
            row["rank"] == rank && row["name"] == "eventful.py" && row["state"] == "stepping",
            "{row}"
        );
        assert!(row["step_ns"].as_u64() >= Some(10_000_000), "{row}");
        assert!(row["job_resident_bytes"].as_u64() > Some(4 << 20), "{row}");
    }
}

#[test]
fn with_no_target_it_finds_the_jobs_and_leaves_out_what_makes_no_step() {
    let script = format!(
        "echo | python3 '{}' 0 100000 >/dev/null & python3 -c 'import time; time.sleep(99)' &
         until [ \"$('{profctl}' ps | grep -c python)\" -ge 2 ]; do sleep 0.1; done
         '{profctl}' top --embedded --format json {ON_STEP}",
        workload("eventful.py").display(),
        profctl = program("profctl").display(),
    );
    let mut enclosed = Command::new("unshare");
    enclosed.args(["--pid", "--fork", "--mount-proc", "sh", "-c", &script]);
    let rows = rows(&Job::run(&mut enclosed).succeeded().stdout);
    assert_eq!(
        Vec::from_iter(rows.iter().map(|row| &row["name"])),
        ["eventful.py"]
    );
}

/// A tmux server of the test's own.
struct Terminal(Scratch);

impl Terminal {
    fn tmux(&self, words: &str) -> String {
        self.0
            .shell(&format!("tmux -u -f /dev/null -S tmux.sock {words}"))
    }

    fn shows(&self, text: &str) -> String {
        let mut screen = String::new();
        eventually(|| {
            screen = self.tmux("capture-pane -p");
            screen.contains(text)
        });
        screen
    }
}

impl Drop for Terminal {
    fn drop(&mut self) {
        self.tmux("kill-server || true");
    }
}

#[test]
fn in_a_terminal_keys_open_the_lines_save_a_capture_and_quit() {
    let (terminal, mut job) = (Terminal(Scratch::default()), job("0 100000"));
    job.go();
    let top = format!(
        "{} top --embedded {ON_STEP} --pid {}",
        program("profctl").display(),
        job.pid()
    );
    terminal.tmux(&format!(
        "new-session -d -x 110 -y 20 '{top}; echo status $?; stty -a; cat' >/dev/null 2>&1"
    ));
    let screen = terminal.shows(&format!("> eventful.py (pid {} on", job.pid()));
    assert!(
        screen.contains("): stepping") && screen.contains("memory "),
        "{screen}"
    );
    terminal.shows("█");

    terminal.tmux("send-keys Enter");
    terminal.shows(&format!("%  step (eventful.py:{}) sleeps", line("usual")));
    terminal.tmux("send-keys Escape");
    terminal.shows("Goes to");
    terminal.tmux("send-keys s");
    let screen = terminal.shows("Saved in ");
    let folder = screen
        .lines()
        .find_map(|line| line.strip_prefix("Saved in "))
        .unwrap();
    assert!(Results::at(terminal.0.path(folder)).steps().len() >= 5);

    job.signal(nix::sys::signal::Signal::SIGSTOP);
    terminal.shows("): stalled");
    terminal.tmux("send-keys q");
    let screen = terminal.shows(" icanon");
    assert!(
        screen.starts_with("status 0") && !screen.contains("Goes to"),
        "{screen}"
    );
}
