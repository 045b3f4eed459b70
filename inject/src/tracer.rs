//! Takes CUPTI for a window, flushes it on a timer, and lets go of it afterwards.

use std::collections::VecDeque;
use std::ffi::CString;
use std::os::unix::ffi::OsStringExt;
use std::sync::Arc;
use std::time::{Duration, Instant};

use profd_inject_abi::ring::Writer;
use profd_inject_abi::{CUPTI_VARIABLE, Record, Reply};

use crate::activity::KINDS;
use crate::buffers::{self, Mark};
use crate::callbacks::{self, DRIVER_DOMAIN, RUNTIME_DOMAIN};
use crate::cupti::{Cupti, Subscriber};
use crate::host::{self, ExitDelay};
use crate::window::Window;

const FLUSH_INTERVAL: Duration = Duration::from_millis(100);
/// How long CUPTI's own thread gets to hand back the buffers of a forced flush.
const RETURN_LIMIT: Duration = Duration::from_millis(200);
/// How long we stay subscribed, and so in another profiler's way, for a CUDA call to finalize in.
const FINALIZE_LIMIT: Duration = Duration::from_millis(250);
const FINALIZE_CHECK_MS: u16 = 5;
const MAX_CHECKPOINTS: usize = 1024;

pub struct Tracer {
    configured_cupti: Option<CString>,
    cupti: Option<&'static Cupti>,
    has_hooked_exit: bool,
    state: State,
}

enum State {
    Idle,
    Tracing(Subscription, Tracing),
    /// Waiting since then for a CUDA call to finalize in.
    LettingGo(Subscription, Instant),
}

struct Subscription {
    cupti: &'static Cupti,
    subscriber: Subscriber,
    _exit_delay: ExitDelay,
}

struct Tracing {
    window: Arc<Window>,
    can_finalize: bool,
    enabled_kinds: Vec<u32>,
    flushed: Instant,
    /// Every call begun before this had returned by the last flush.
    returned_before_ns: u64,
    /// Times that become the watermark when the buffers lent by then are back.
    checkpoints: VecDeque<(u64, Mark)>,
}

impl Tracer {
    pub fn new() -> Self {
        // Read now, as the host may change its environment while our thread runs.
        let configured = std::env::var_os(CUPTI_VARIABLE).filter(|path| !path.is_empty());
        let configured_cupti = configured.and_then(|path| CString::new(path.into_vec()).ok());
        Self {
            configured_cupti,
            cupti: None,
            has_hooked_exit: false,
            state: State::Idle,
        }
    }

    pub fn start(&mut self, ring: Writer, from_first_call: bool) -> Result<(), Reply> {
        self.let_go();
        let exit_delay = ExitDelay::new().ok_or(Reply::Stopped)?;
        let cupti = match self.cupti {
            Some(cupti) => cupti,
            None => *self.cupti.insert(Box::leak(Box::new(Cupti::find(
                self.configured_cupti.as_deref(),
            )?))),
        };
        callbacks::reset();
        // Before anything else: if another profiler has CUPTI, any other call would disturb it.
        let subscriber = cupti.subscribe(callbacks::on_call)?;
        if !std::mem::replace(&mut self.has_hooked_exit, true) {
            host::hook_exit();
        }
        let subscription = Subscription {
            cupti,
            subscriber,
            _exit_delay: exit_delay,
        };
        let mut tracing = Tracing::new(Window::open(cupti, ring));
        let result = tracing.enable(subscriber, from_first_call);
        self.state = State::Tracing(subscription, tracing);
        result.inspect_err(|_| self.shut_down())
    }

    /// How long until [`Self::tick`] has something to do.
    pub fn patience_ms(&self) -> Option<u16> {
        match &self.state {
            State::Idle => None,
            State::Tracing(_, tracing) => Some(
                FLUSH_INTERVAL
                    .saturating_sub(tracing.flushed.elapsed())
                    .as_millis() as u16
                    + 1,
            ),
            State::LettingGo(..) => Some(FINALIZE_CHECK_MS),
        }
    }

    pub fn tick(&mut self) {
        match &self.state {
            State::Tracing(_, tracing) if tracing.flushed.elapsed() >= FLUSH_INTERVAL => {
                self.flush(false)
            }
            State::LettingGo(_, since)
                if !callbacks::is_finalize_pending() || since.elapsed() > FINALIZE_LIMIT =>
            {
                self.let_go()
            }
            _ => {}
        }
    }

    pub fn flush(&mut self, forced: bool) {
        match &mut self.state {
            State::Tracing(_, tracing) if forced => tracing.force_flush(),
            State::Tracing(_, tracing) => tracing.flush(),
            _ => {}
        }
    }

    pub fn is_letting_go(&self) -> bool {
        matches!(self.state, State::LettingGo(..))
    }

    pub fn stop(&mut self) {
        self.end_window(false);
    }

    /// Delivers all that CUPTI has and unsubscribes, without waiting to finalize.
    pub fn shut_down(&mut self) {
        self.end_window(true);
        self.let_go();
    }

    fn end_window(&mut self, is_final: bool) {
        self.state = match std::mem::replace(&mut self.state, State::Idle) {
            State::Tracing(subscription, mut tracing) => {
                tracing.disable(is_final);
                if tracing.can_finalize && !is_final {
                    callbacks::request_finalize(subscription.cupti, subscription.subscriber);
                    State::LettingGo(subscription, Instant::now())
                } else {
                    subscription.cupti.unsubscribe(subscription.subscriber);
                    State::Idle
                }
            }
            other => other,
        };
    }

    fn let_go(&mut self) {
        if let State::LettingGo(subscription, _) = &self.state {
            if callbacks::cancel_finalize() {
                subscription.cupti.unsubscribe(subscription.subscriber);
            }
            self.state = State::Idle;
        }
    }
}

impl Tracing {
    fn new(window: Arc<Window>) -> Self {
        Self {
            can_finalize: window.cupti.can_finalize(),
            window,
            enabled_kinds: Vec::new(),
            flushed: Instant::now(),
            returned_before_ns: host::wall_clock_ns(),
            checkpoints: VecDeque::new(),
        }
    }

    fn enable(&mut self, subscriber: Subscriber, from_first_call: bool) -> Result<(), Reply> {
        let cupti = self.window.cupti;
        cupti.use_kernel_thread_ids()?;
        cupti.register(buffers::requested, buffers::completed)?;
        for kind in KINDS {
            cupti.enable(kind)?;
            self.enabled_kinds.push(kind);
        }
        // Last, so that every launch that the callbacks see gives a record.
        cupti.enable_domain(subscriber, RUNTIME_DOMAIN)?;
        cupti.enable_domain(subscriber, DRIVER_DOMAIN)?;
        let started = Record::Started {
            time_ns: host::wall_clock_ns(),
            from_first_call,
            can_finalize: self.can_finalize,
        };
        self.window
            .ring
            .write(&started)
            .then_some(())
            .ok_or(Reply::RingFailed {
                errno: libc::ENOSPC as u32,
            })
    }

    fn flush(&mut self) {
        self.flushed = Instant::now();
        // CUPTI may write a call's record just after its exit callback. So a time is paired with the
        // buffers lent by the next flush, and not with those lent by the time itself.
        let checkpoint = (self.returned_before_ns, Mark::now());
        let now_ns = host::wall_clock_ns();
        self.returned_before_ns =
            callbacks::oldest_call_in_progress_ns().map_or(now_ns, |start_ns| start_ns.min(now_ns));
        // A failure shows as a watermark that stands still.
        if self.window.cupti.flush(false).is_ok() && self.checkpoints.len() < MAX_CHECKPOINTS {
            self.checkpoints.push_back(checkpoint);
        }
        self.window
            .ring
            .count_lost(self.window.cupti.take_dropped());
        let passed = self
            .checkpoints
            .iter()
            .take_while(|(_, mark)| mark.is_returned())
            .count();
        let latest = self.checkpoints.drain(..passed).next_back();
        if let Some((time_ns, _)) = latest {
            self.publish_watermark(time_ns);
        }
    }

    fn force_flush(&mut self) {
        let (time_ns, mark) = (host::wall_clock_ns(), Mark::now());
        if self.window.cupti.flush(true).is_ok() {
            host::wait_until(RETURN_LIMIT, || mark.is_returned());
            self.window
                .ring
                .count_lost(self.window.cupti.take_dropped());
            self.publish_watermark(time_ns);
        }
        mark.write_off();
    }

    fn publish_watermark(&self, time_ns: u64) {
        // If the ring is full, the next watermark says the same and more.
        let _ = self.window.ring.write(&Record::Watermark { time_ns });
    }

    fn disable(&mut self, is_final: bool) {
        if !self.enabled_kinds.is_empty() {
            self.enabled_kinds
                .drain(..)
                .rev()
                .for_each(|kind| self.window.cupti.disable(kind));
            // An engine that stops tracing has settled what it wants. Work that is still running
            // would only reach it as records without times, and be reported as a loss.
            if !is_final {
                self.flush();
                Window::close();
            }
            self.force_flush();
        }
        Window::close();
    }
}
