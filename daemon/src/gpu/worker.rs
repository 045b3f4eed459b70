//! The thread behind a [`Link`](super::Link): connects, commands the library, and reads its ring.

use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::sync::mpsc::{Receiver, TryRecvError};
use std::time::{Duration, Instant};

use nix::poll::{PollFd, PollFlags, poll};
use nix::sys::eventfd::EventFd;
use profd_inject_abi::{Command, Reply};

use super::LinkEvent;
use super::channel::{Channel, Received};
use super::correlation::Correlations;
use super::event::Sink;
use super::problem::Problem;
use super::window::{End, Window};

const READ_INTERVAL_MS: u16 = 10;
const LONGEST_RETRY_MS: u16 = 50;
const FLUSH_INTERVAL: Duration = Duration::from_millis(25);
/// How long `settle` waits for the GPU, before it takes whatever CUPTI has.
const SETTLE_LIMIT: Duration = Duration::from_secs(15);
/// How long the library gets for a last flush, or to let go of CUPTI.
const ANSWER_LIMIT: Duration = Duration::from_secs(2);

pub(super) enum Request {
    Tracing(bool),
    Settle(u64),
    Close,
}

struct Settling {
    through_ns: u64,
    asked: Instant,
    /// When a flush was forced for this.
    forced_at_ns: Option<u64>,
}

pub(super) struct Worker {
    pid: u32,
    inbox: Receiver<Request>,
    wake: Arc<EventFd>,
    sink: Box<Sink>,
    wants_tracing: bool,
    /// Tracing was turned off, even if it has been turned on again since.
    must_stop: bool,
    closing_since: Option<Instant>,
    window: Option<Window>,
    correlations: Correlations,
    settling: Vec<Settling>,
    /// When a flush was last asked for, and the watermark at that time.
    last_flush: (Instant, Option<u64>),
}

impl Worker {
    pub fn new(
        pid: u32,
        tracing: bool,
        inbox: Receiver<Request>,
        wake: Arc<EventFd>,
        sink: Box<Sink>,
    ) -> Self {
        Self {
            pid,
            inbox,
            wake,
            sink,
            wants_tracing: tracing,
            must_stop: false,
            closing_since: None,
            window: None,
            correlations: Correlations::default(),
            settling: Vec::new(),
            last_flush: (Instant::now(), None),
        }
    }

    pub fn run(mut self) {
        let served = self
            .connect()
            .and_then(|channel| channel.map_or(Ok(()), |channel| self.serve(&channel)));
        if let Err(problem) = served.and(self.end_window()) {
            (self.sink)(problem.event(self.pid));
        }
        (self.sink)(LinkEvent::Closed);
    }

    fn connect(&mut self) -> Result<Option<Channel>, Problem> {
        let Some(channel) = Channel::prepare(self.pid)? else {
            return Ok(None);
        };
        let mut pause_ms = 1;
        loop {
            self.take_requests();
            if self.closing_since.is_some() || channel.process_has_ended() {
                return Ok(None);
            }
            if channel.try_connect()? {
                (self.sink)(LinkEvent::Connected);
                return Ok(Some(channel));
            }
            self.answer_settled();
            self.wait(&[], Some(pause_ms));
            pause_ms = LONGEST_RETRY_MS.min(pause_ms * 2);
        }
    }

    fn serve(&mut self, channel: &Channel) -> Result<(), Problem> {
        if !self.wants_tracing {
            // The process may be waiting in `cuInit` for a first command.
            channel.send(Command::Stop, None)?;
        }
        loop {
            self.take_requests();
            match self.closing_since {
                None => self.steer(channel)?,
                Some(since) if since.elapsed() > ANSWER_LIMIT => return Ok(()),
                Some(_) => channel.finish(),
            }
            let has_more = match &mut self.window {
                Some(window) => window.read(&mut self.sink)?,
                None => false,
            };
            self.answer_settled();
            match channel.receive()? {
                Received::HungUp => return Ok(()),
                Received::Reply(reply) => self.hear(reply)?,
                Received::Nothing if has_more => {}
                Received::Nothing => {
                    let is_busy = self.window.is_some() || self.closing_since.is_some();
                    self.wait(&channel.watched(), is_busy.then_some(READ_INTERVAL_MS));
                }
            }
        }
    }

    fn take_requests(&mut self) {
        // Fails only if nothing woke us.
        let _ = self.wake.read();
        while self.closing_since.is_none() {
            match self.inbox.try_recv() {
                Ok(Request::Tracing(on)) => {
                    self.wants_tracing = on;
                    self.must_stop |= !on;
                }
                Ok(Request::Settle(through_ns)) => {
                    self.settling.push(Settling {
                        through_ns,
                        asked: Instant::now(),
                        forced_at_ns: None,
                    });
                }
                Ok(Request::Close) | Err(TryRecvError::Disconnected) => {
                    self.closing_since = Some(Instant::now())
                }
                Err(TryRecvError::Empty) => break,
            }
        }
    }

    /// Sends the commands that bring the library to what has been asked of the link.
    fn steer(&mut self, channel: &Channel) -> Result<(), Problem> {
        let must_stop = std::mem::take(&mut self.must_stop);
        let Some(window) = &mut self.window else {
            if self.wants_tracing {
                let (window, ring) = Window::new(self.pid, self.correlations).map_err(|error| {
                    Problem::Refused(Reply::RingFailed {
                        errno: error.raw_os_error().unwrap_or(0) as u32,
                    })
                })?;
                self.window = Some(window);
                self.last_flush.1 = None;
                channel.send(Command::Start, Some(ring.as_fd()))?;
            }
            return Ok(());
        };
        if must_stop && !std::mem::replace(&mut window.is_stopping, true) {
            channel.send(Command::Stop, None)?;
        }
        for settling in &mut self.settling {
            if settling.forced_at_ns.is_none() && settling.asked.elapsed() > SETTLE_LIMIT {
                settling.forced_at_ns = Some(super::clock::now_ns());
                channel.send(Command::ForceFlush, None)?;
            }
        }
        // Only while the watermark moves, so that commands never pile up for a stopped process.
        let (flushed, watermark_then) = self.last_flush;
        if self
            .settling
            .iter()
            .any(|settling| settling.through_ns > window.watermark_ns)
            && flushed.elapsed() > FLUSH_INTERVAL
            && watermark_then != Some(window.watermark_ns)
        {
            self.last_flush = (Instant::now(), Some(window.watermark_ns));
            channel.send(Command::Flush, None)?;
        }
        Ok(())
    }

    fn answer_settled(&mut self) {
        for settling in std::mem::take(&mut self.settling) {
            if let Some(window) = &mut self.window {
                let is_forced = settling
                    .forced_at_ns
                    .is_some_and(|time_ns| window.watermark_ns >= time_ns);
                if is_forced || settling.asked.elapsed() > SETTLE_LIMIT + ANSWER_LIMIT {
                    window.give_up_before(settling.through_ns, &mut self.sink);
                    (self.sink)(
                        Problem::Unsettled {
                            waited_seconds: SETTLE_LIMIT.as_secs(),
                        }
                        .event(self.pid),
                    );
                } else if window.complete_ns < settling.through_ns {
                    self.settling.push(settling);
                    continue;
                }
            }
            (self.sink)(LinkEvent::Settled {
                through_ns: settling.through_ns,
            });
        }
    }

    fn hear(&mut self, reply: Reply) -> Result<(), Problem> {
        if matches!(
            reply,
            Reply::Incompatible { .. } | Reply::Denied | Reply::Panicked
        ) {
            return Err(Problem::Refused(reply));
        }
        let window = self.window.as_ref().ok_or(Problem::Corrupt)?;
        // The library refused, or the process is exiting: do not ask again unless told to.
        self.wants_tracing &= window.is_stopping;
        self.end_window()?;
        if reply != Reply::Stopped {
            (self.sink)(Problem::Refused(reply).event(self.pid));
        }
        Ok(())
    }

    fn end_window(&mut self) -> Result<(), Problem> {
        if let Some(window) = self.window.take() {
            let end = if window.is_stopping || self.closing_since.is_some() {
                End::Asked
            } else {
                End::Unasked
            };
            self.correlations = window.finish(end, &mut self.sink)?;
        }
        Ok(())
    }

    fn wait(&self, descriptors: &[BorrowedFd], timeout_ms: Option<u16>) {
        let descriptors = descriptors.iter().copied().chain([self.wake.as_fd()]);
        let mut watched: Vec<_> = descriptors
            .map(|descriptor| PollFd::new(descriptor, PollFlags::POLLIN))
            .collect();
        // An interruption only makes the caller look again early.
        let _ = poll(&mut watched, timeout_ms);
    }
}
