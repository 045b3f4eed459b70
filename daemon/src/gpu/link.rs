//! The connection to one process's injection library.

use std::sync::Arc;
use std::sync::mpsc::{self, Sender};

use nix::sys::eventfd::{EfdFlags, EventFd};

use super::LinkEvent;
use super::event::Sink;
use super::problem::Problem;
use super::worker::{Request, Worker};

/// Demangling recurses deeply.
const STACK_BYTES: usize = 16 << 20;

/// One per process, shared by sessions. No method blocks.
///
/// Dropping it stops tracing. [`LinkEvent::Closed`] follows when the library has let go of CUPTI,
/// or after two seconds if it does not answer.
pub struct Link {
    requests: Sender<Request>,
    wake: Option<Arc<EventFd>>,
}

impl Link {
    /// `pid` is in the engine's PID namespace. If the library is not listening yet, the link keeps
    /// trying until it is dropped or the process is gone. `tracing` is the first command.
    pub fn open(pid: u32, tracing: bool, sink: impl FnMut(LinkEvent) + Send + 'static) -> Link {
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
                    Worker::new(pid, tracing, inbox, woken, sink).run();
                }
            })?;
            Ok(wake)
        };
        let mut sink = Box::new(sink);
        let wake = match start() {
            Ok(wake) => hand_over.send(sink).ok().map(|()| wake),
            Err(error) => {
                sink(Problem::Unreachable(error).event(pid));
                sink(LinkEvent::Closed);
                None
            }
        };
        Link { requests, wake }
    }

    pub fn set_tracing(&self, on: bool) {
        self.request(Request::Tracing(on));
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
