//! The thread behind a [`Link`](super::Link): connects, commands the library, and reads its ring.

mod connection;

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::sync::mpsc::{Receiver, TryRecvError};
use std::time::{Duration, Instant};

use nix::poll::{PollFd, PollFlags, poll};
use nix::sys::eventfd::EventFd;
use profd_inject_abi::{Command, Markers, Reply, Topic};

use super::LinkEvent;
use super::channel::{Channel, Received};
use super::correlation::Correlations;
use super::event::Sink;
use super::problem::Problem;
use super::window::{End, Window};

const READ_INTERVAL_MS: u16 = 10;
const FLUSH_INTERVAL: Duration = Duration::from_millis(25);
/// How long `settle` waits for the GPU, before it takes whatever CUPTI has.
const SETTLE_LIMIT: Duration = Duration::from_secs(15);
/// How long the library gets for a last flush, or to let go of CUPTI.
const ANSWER_LIMIT: Duration = Duration::from_secs(2);

/// What sessions want of a library.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct GpuOptions {
    pub tracing: bool,
    pub allocations: bool,
    pub markers: Markers,
}

pub(super) enum Request {
    Options(GpuOptions),
    MarkerRing(OwnedFd),
    Release,
    Proceed,
    /// Ends the link, for a problem that the engine's own thread has met.
    Fail(Problem),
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
    options: GpuOptions,
    /// Unlike the option, this turns false when the library refuses.
    wants_tracing: bool,
    /// Whether to record allocations and which markers to report, as the library was last told.
    told: (Option<bool>, Markers),
    marker_ring: Option<OwnedFd>,
    /// When a release was asked for, and whether the library has been told.
    releasing: Option<(Instant, bool)>,
    /// The job waits in `cudaProfilerStart` until the library has been told all that was asked before.
    owes_proceed: bool,
    failure: Option<Problem>,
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
    pub fn new(pid: u32, inbox: Receiver<Request>, wake: Arc<EventFd>, sink: Box<Sink>) -> Self {
        Self {
            pid,
            inbox,
            wake,
            sink,
            options: GpuOptions::default(),
            wants_tracing: false,
            told: Default::default(),
            marker_ring: None,
            releasing: None,
            owes_proceed: false,
            failure: None,
            must_stop: false,
            closing_since: None,
            window: None,
            correlations: Correlations::default(),
            settling: Vec::new(),
            last_flush: (Instant::now(), None),
        }
    }

    fn serve(&mut self, channel: &Channel) -> Result<(), Problem> {
        self.tell_wishes(channel)?;
        if !self.wants_tracing {
            // The process may be waiting in `cuInit` for a first command.
            channel.send(Command::Stop, None)?;
        }
        loop {
            self.take_requests();
            self.failure.take().map_or(Ok(()), Err)?;
            match self.closing_since {
                None => {
                    self.tell_wishes(channel)?;
                    self.steer(channel)?;
                    self.let_proceed(channel)?;
                    self.await_release(channel)?;
                }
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
                Received::Reply(reply, topic) => self.hear(reply, topic)?,
                Received::Nothing if has_more => {}
                Received::Nothing => {
                    let is_busy = self.window.is_some()
                        || self.closing_since.is_some()
                        || self.releasing.is_some();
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
                Ok(Request::Options(options)) => {
                    if std::mem::replace(&mut self.options, options).tracing != options.tracing {
                        self.wants_tracing = options.tracing;
                        self.must_stop |= !options.tracing;
                    }
                }
                Ok(Request::MarkerRing(ring)) => self.marker_ring = Some(ring),
                Ok(Request::Release) => self.releasing = Some((Instant::now(), false)),
                Ok(Request::Proceed) => self.owes_proceed = true,
                Ok(Request::Fail(problem)) => self.failure = Some(problem),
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

    fn tell_wishes(&mut self, channel: &Channel) -> Result<(), Problem> {
        let GpuOptions {
            allocations,
            markers,
            ..
        } = self.options;
        let (told_allocations, told_markers) =
            std::mem::replace(&mut self.told, (Some(allocations), markers));
        if told_allocations != Some(allocations) {
            channel.send(Command::Allocations(allocations), None)?;
        }
        if told_markers != markers {
            let ring = self.marker_ring.as_ref().filter(|_| !told_markers.any());
            channel.send(Command::Watch(markers), ring.map(AsFd::as_fd))?;
        }
        Ok(())
    }

    fn let_proceed(&mut self, channel: &Channel) -> Result<(), Problem> {
        let is_between_windows = self.window.as_ref().is_some_and(|one| one.is_stopping);
        if !is_between_windows && std::mem::take(&mut self.owes_proceed) {
            channel.send(Command::Proceed, None)?;
        }
        Ok(())
    }

    fn await_release(&mut self, channel: &Channel) -> Result<(), Problem> {
        match &mut self.releasing {
            Some((_, is_told @ false)) => {
                *is_told = true;
                channel.send(Command::Release, None)?;
            }
            Some((since, _)) if since.elapsed() > ANSWER_LIMIT => self.answer_release(),
            _ => {}
        }
        Ok(())
    }

    fn answer_release(&mut self) {
        if self.releasing.take().is_some() {
            (self.sink)(LinkEvent::Released);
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
                settling.forced_at_ns = Some(profd_ebpf::monotonic_ns());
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
                window.cut_ranges(settling.through_ns, &mut self.sink);
            }
            (self.sink)(LinkEvent::Settled {
                through_ns: settling.through_ns,
            });
        }
    }

    fn hear(&mut self, reply: Reply, topic: Topic) -> Result<(), Problem> {
        match (reply, topic) {
            (Reply::Incompatible { .. } | Reply::Denied | Reply::Panicked, _) => {
                return Err(Problem::Refused(reply));
            }
            (Reply::Released { is_still_attached }, _) => {
                if is_still_attached {
                    (self.sink)(Problem::NotFinalized.event(self.pid));
                }
                self.answer_release();
            }
            (Reply::Stopped, Topic::Markers) => {}
            (_, Topic::Markers) => (self.sink)(Problem::Refused(reply).event(self.pid)),
            (_, Topic::Tracing) => self.window_ended(reply)?,
        }
        Ok(())
    }

    fn window_ended(&mut self, reply: Reply) -> Result<(), Problem> {
        let window = self.window.as_ref().ok_or(Problem::Corrupt)?;
        // The library refused, or the process is exiting: do not ask again unless told to.
        self.wants_tracing &= window.is_stopping;
        self.end_window(End::Unasked)?;
        if reply != Reply::Stopped {
            (self.sink)(Problem::Refused(reply).event(self.pid));
        }
        Ok(())
    }

    fn end_window(&mut self, unless_asked: End) -> Result<(), Problem> {
        if let Some(window) = self.window.take() {
            let end = if window.is_stopping || self.closing_since.is_some() {
                End::Asked
            } else {
                unless_asked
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
