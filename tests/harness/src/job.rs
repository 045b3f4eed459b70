//! A process that a test has started. It is killed, with its group, when the test is over.

use std::io::{BufRead, BufReader, Read, Write};
use std::os::unix::process::CommandExt;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::process::{Child, Command, Stdio};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};

use nix::libc;
use nix::sys::signal::{SigHandler, Signal, kill, killpg, signal};
use nix::sys::wait::{Id, WaitPidFlag, waitid, waitpid};
use nix::unistd::Pid;

use crate::time::{PATIENCE, eventually};

struct Lines {
    coming: Receiver<String>,
    seen: String,
}

impl Lines {
    fn of(pipe: impl Read + Send + 'static) -> Self {
        let (sender, coming) = mpsc::channel();
        std::thread::spawn(move || {
            let mut lines = BufReader::new(pipe).split(b'\n').map_while(Result::ok);
            lines.try_for_each(|line| sender.send(String::from_utf8_lossy(&line).into_owned()))
        });
        Self {
            coming,
            seen: String::new(),
        }
    }

    fn next(&mut self) -> Option<String> {
        let line = match self.coming.recv_timeout(PATIENCE) {
            Err(RecvTimeoutError::Timeout) => {
                panic!("a process hung after printing:\n{}", self.seen)
            }
            line => line.ok()?,
        };
        self.seen.extend([&line, "\n"]);
        Some(line)
    }

    fn find(&mut self, text: &str) -> Option<String> {
        std::iter::from_fn(|| self.next()).find(|line| line.contains(text))
    }

    fn all(&mut self) -> String {
        while self.next().is_some() {}
        self.seen.clone()
    }
}

pub struct Job {
    child: Child,
    stdout: Lines,
    stderr: Lines,
    is_reaped: bool,
}

#[derive(Debug)]
pub struct Finished {
    /// None if a signal ended it.
    pub code: Option<i32>,
    pub stdout: String,
    pub stderr: String,
}

impl Job {
    pub fn start(command: &mut Command) -> Self {
        // Tests that a script starts in the background ignore SIGINT, and so would their jobs.
        // SAFETY: no handler is installed.
        unsafe { signal(Signal::SIGINT, SigHandler::SigDfl) }.unwrap();
        command
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(Stdio::piped());
        let mut child = command
            .process_group(0)
            .spawn()
            .unwrap_or_else(|error| panic!("{command:?}: {error}"));
        Self {
            stdout: Lines::of(child.stdout.take().unwrap()),
            stderr: Lines::of(child.stderr.take().unwrap()),
            child,
            is_reaped: false,
        }
    }

    /// Starts a program, and waits until it prints `ready`.
    pub fn ready(program: impl AsRef<std::ffi::OsStr>, arguments: &str) -> Self {
        let mut job = Self::start(Command::new(program).args(arguments.split_whitespace()));
        job.expect("ready");
        job
    }

    pub fn run(command: &mut Command) -> Finished {
        Self::start(command).finish()
    }

    pub fn pid(&self) -> u32 {
        self.child.id()
    }

    /// The next line of standard output that holds `text`.
    pub fn expect(&mut self, text: &str) -> String {
        let line = self.stdout.find(text);
        line.unwrap_or_else(|| panic!("no {text:?} in:\n{}{}", self.stdout.seen, self.stderr.all()))
    }

    /// The same, of standard error.
    pub fn expect_message(&mut self, text: &str) -> String {
        let line = self.stderr.find(text);
        line.unwrap_or_else(|| panic!("no {text:?} in:\n{}", self.stderr.seen))
    }

    /// Returns once the workload `steps` has run this many whole steps after this call.
    pub fn let_run(&mut self, steps: usize) {
        let start_ns = crate::now_ns();
        let logged_ns = |line: String| line.rsplit(' ').next().unwrap().parse::<u64>().unwrap();
        while logged_ns(self.expect("step")) < start_ns {}
        (0..steps).for_each(|_| drop(self.expect("step")));
    }

    /// Gives it the line on standard input that it waits for.
    pub fn go(&mut self) {
        self.tell("");
    }

    pub fn tell(&mut self, line: &str) {
        writeln!(self.child.stdin.as_mut().unwrap(), "{line}").unwrap();
    }

    /// Threads go on for a moment after `SIGSTOP` is sent, so this waits until all have stopped.
    pub fn signal(&self, signal: Signal) {
        let pid = Pid::from_raw(self.pid() as i32);
        kill(pid, signal).unwrap();
        if signal == Signal::SIGSTOP {
            let flags = WaitPidFlag::WSTOPPED | WaitPidFlag::WEXITED | WaitPidFlag::WNOWAIT;
            waitid(Id::Pid(pid), flags).unwrap();
        }
    }

    /// Stops the thread with this name for as long as `meanwhile` runs. The others go on.
    pub fn while_thread_is_held<T>(&self, name: &str, meanwhile: impl FnOnce() -> T) -> T {
        let is_it = |thread: &std::fs::DirEntry| {
            std::fs::read_to_string(thread.path().join("comm")).is_ok_and(|its| its.trim() == name)
        };
        let threads = || std::fs::read_dir(format!("/proc/{}/task", self.pid())).unwrap();
        let find = || threads().flatten().find(is_it);
        // A thread gets its name only when it first runs.
        eventually(|| find().is_some());
        let thread = find().unwrap().file_name();
        let tid: i32 = thread.to_str().unwrap().parse().unwrap();
        // SAFETY: none of the requests below takes an address.
        let ask = |request| assert_eq!(unsafe { libc::ptrace(request, tid, 0_usize, 0_usize) }, 0);
        ask(libc::PTRACE_SEIZE);
        ask(libc::PTRACE_INTERRUPT);
        waitpid(Pid::from_raw(tid), Some(WaitPidFlag::__WALL)).unwrap();
        // While a thread is traced, its process cannot be waited for.
        let result = catch_unwind(AssertUnwindSafe(meanwhile));
        ask(libc::PTRACE_DETACH);
        result.unwrap_or_else(|panic| resume_unwind(panic))
    }

    /// Closes its standard input, and waits for its end.
    pub fn finish(mut self) -> Finished {
        self.child.stdin = None;
        let (stdout, stderr) = (self.stdout.all(), self.stderr.all());
        let code = self.child.wait().unwrap().code();
        self.is_reaped = true;
        Finished {
            code,
            stdout,
            stderr,
        }
    }

    pub fn end(self, signal: Signal) -> Finished {
        self.signal(signal);
        self.finish()
    }

    /// The same, with the signal sent to its whole process group.
    pub fn end_group(self, signal: Signal) -> Finished {
        killpg(Pid::from_raw(self.pid() as i32), signal).unwrap();
        self.finish()
    }
}

impl Drop for Job {
    fn drop(&mut self) {
        if !self.is_reaped {
            let _ = killpg(Pid::from_raw(self.pid() as i32), Signal::SIGKILL);
            let _ = self.child.wait();
        }
    }
}

impl Finished {
    #[track_caller]
    pub fn exited(self, code: i32) -> Self {
        assert_eq!(self.code, Some(code), "{}{}", self.stdout, self.stderr);
        self
    }

    #[track_caller]
    pub fn succeeded(self) -> Self {
        self.exited(0)
    }

    #[track_caller]
    pub fn said(self, text: &str) -> Self {
        assert!(
            self.stderr.contains(text),
            "no {text:?} in:\n{}",
            self.stderr
        );
        self
    }

    /// The numbers on each line of standard output that starts with `word`.
    pub fn logged(&self, word: &str) -> Vec<Vec<u64>> {
        let lines = self
            .stdout
            .lines()
            .filter_map(|line| line.strip_prefix(word));
        lines
            .map(|line| {
                line.split_whitespace()
                    .filter_map(|n| n.parse().ok())
                    .collect()
            })
            .collect()
    }
}
