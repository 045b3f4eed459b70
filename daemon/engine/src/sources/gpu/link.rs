//! The connection to one process's injection library.

use std::sync::Arc;
use std::sync::mpsc::{self, Sender};

use nix::sys::eventfd::{EfdFlags, EventFd};
use profd_inject_abi::Reply;

use super::LinkEvent;
use super::event::Sink;
use super::markers::{MarkerHit, MarkerRing};
use super::problem::Problem;
use super::worker::{GpuOptions, Request, Worker};

/// Demangling recurses deeply.
const STACK_BYTES: usize = 16 << 20;

/// One per process, shared by sessions. No method blocks.
///
/// Dropping it stops tracing. [`LinkEvent::Closed`] follows when the library has let go of CUPTI,
/// or after two seconds if it does not answer.
pub struct Link {
    requests: Sender<Request>,
    wake: Option<Arc<EventFd>>,
    options: GpuOptions,
    markers: Option<MarkerRing>,
}

impl Link {
    /// `pid` is in the engine's PID namespace. If the library is not listening yet, the link keeps
    /// trying until it is dropped or the process is gone.
    pub fn open(
        pid: u32,
        options: GpuOptions,
        sink: impl FnMut(LinkEvent) + Send + 'static,
    ) -> Link {
        let (requests, inbox) = mpsc::channel();
        // The sink is handed over once the thread exists, so that a failure can still be told.
        let (hand_over, handed) = mpsc::channel::<Box<Sink>>();
        let start = || -> std::io::Result<_> {
            let wake = Arc::new(EventFd::from_flags(
                EfdFlags::EFD_CLOEXEC | EfdFlags::EFD_NONBLOCK,
            )?);
            let woken = wake.clone();
            let thread = std::thread::Builder::new()
                .name("gpu-link".into())
                .stack_size(STACK_BYTES);
            thread.spawn(move || {
                if let Ok(sink) = handed.recv() {
                    Worker::new(pid, inbox, woken, sink).run();
                }
            })?;
            Ok(wake)
        };
        let mut link = Link::sending_to(requests);
        // Before the thread runs, since a job that waits in `cuInit` goes on at the first command.
        link.set_options(options);
        let mut sink = Box::new(sink);
        link.wake = match start() {
            Ok(wake) => hand_over.send(sink).ok().map(|()| wake),
            Err(error) => {
                sink(Problem::Unreachable(error).event(pid));
                sink(LinkEvent::Closed);
                None
            }
        };
        link
    }

    fn sending_to(requests: Sender<Request>) -> Link {
        Link {
            requests,
            wake: None,
            options: GpuOptions::default(),
            markers: None,
        }
    }

    /// A link that reaches no library, whose events a replay supplies.
    #[cfg(test)]
    pub(crate) fn unconnected() -> Link {
        Link::sending_to(mpsc::channel().0)
    }

    pub fn set_options(&mut self, options: GpuOptions) {
        if std::mem::replace(&mut self.options, options) == options {
            return;
        }
        if options.markers.any() && self.markers.is_none() {
            match MarkerRing::new() {
                Ok((ring, descriptor)) => {
                    self.markers = Some(ring);
                    self.request(Request::MarkerRing(descriptor));
                }
                Err(error) => {
                    let errno = error.raw_os_error().unwrap_or(0) as u32;
                    self.request(Request::Fail(Problem::Refused(Reply::RingFailed { errno })));
                }
            }
        }
        self.request(Request::Options(options));
    }

    /// The markers that have come since the last call, and how many were lost.
    pub fn take_markers(&mut self) -> (Vec<MarkerHit>, u32) {
        let read = self.markers.as_mut().map(MarkerRing::read).transpose();
        if read.is_err() {
            self.markers = None;
            self.request(Request::Fail(Problem::Corrupt));
        }
        read.ok().flatten().unwrap_or_default()
    }

    /// Asks for [`LinkEvent::Released`] once the library has let go of what is no longer
    /// asked for. The answer, or [`LinkEvent::Closed`], comes within two seconds.
    pub fn release(&self) {
        self.request(Request::Release);
    }

    /// Lets the job's `cudaProfilerStart` return, once the options that have been set are in force.
    pub fn proceed(&self) {
        self.request(Request::Proceed);
    }

    /// Asks for [`LinkEvent::Settled`] once every call begun and every operation launched before
    /// `through_ns` has been delivered or counted as lost. Keep tracing on until then. The answer,
    /// or [`LinkEvent::Closed`], comes within 17 seconds.
    pub fn settle(&self, through_ns: u64) {
        self.request(Request::Settle(through_ns));
    }

    fn request(&self, request: Request) {
        // Either fails only after `Closed`, which answers everything.
        if let (Ok(()), Some(wake)) = (self.requests.send(request), &self.wake) {
            let _ = wake.write(1);
        }
    }
}

impl Drop for Link {
    fn drop(&mut self) {
        self.request(Request::Close);
    }
}
