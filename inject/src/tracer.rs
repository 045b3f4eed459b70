//! Holds CUPTI while a window or a marker needs it, and lets go of it afterwards.

use std::sync::Arc;
use std::time::{Duration, Instant};

use profd_inject_abi::ring::Writer;
use profd_inject_abi::{Markers, Record, Reply, Topic};

use crate::callbacks::{self, DRIVER_DOMAIN, RUNTIME_DOMAIN};
use crate::collection::Collection;
use crate::cupti::{Cupti, Subscriber};
use crate::discovery::Search;
use crate::driver;
use crate::host::{self, ExitDelay};
use crate::shared::Shared;
use crate::window::{Watch, Window};

const FLUSH_INTERVAL: Duration = Duration::from_millis(100);
/// How long we stay subscribed, and so in another profiler's way, for a CUDA call to finalize in.
const FINALIZE_LIMIT: Duration = Duration::from_millis(750);
/// If the job has made no such call by then, we make one.
const JOB_IS_IDLE: Duration = Duration::from_millis(30);
/// If none has returned alone by then, calls that began within that time no longer stand in the way.
const CALLS_OVERLAP: Duration = Duration::from_millis(250);
const FINALIZE_CHECK_MS: u16 = 5;

pub struct Tracer {
    search: Search,
    /// NVTX can load the library before there is a driver, and CUPTI can crash without one.
    has_cuda: bool,
    has_hooked_exit: bool,
    hold: Hold,
    window: Option<Arc<Window>>,
    collection: Option<Collection>,
    flushed: Instant,
    markers: Markers,
    wants_allocations: bool,
    has_missed_finalize: bool,
    /// Of what was asked before CUDA arrived.
    refusals: Vec<(Topic, Reply)>,
}

enum Hold {
    Free,
    Subscribed(Subscription),
    /// Waiting since then for a CUDA call to finalize in.
    LettingGo(Subscription, Instant),
}

struct Subscription {
    cupti: &'static Cupti,
    subscriber: Subscriber,
    _exit_delay: ExitDelay,
}

impl Tracer {
    pub fn new() -> Self {
        Self {
            search: Search::from_environment(),
            has_cuda: false,
            has_hooked_exit: false,
            hold: Hold::Free,
            window: None,
            collection: None,
            flushed: Instant::now(),
            markers: Markers::default(),
            wants_allocations: false,
            has_missed_finalize: false,
            refusals: Vec::new(),
        }
    }

    pub fn cuda_arrived(&mut self, shared: &Shared, is_inside_init: bool) {
        self.has_cuda = true;
        if let Err(refusal) = self.subscribe_for_markers() {
            self.refusals.push((Topic::Markers, refusal));
        }
        if let Err(refusal) = self.collect(shared, is_inside_init) {
            self.refusals.push((Topic::Tracing, refusal));
        }
    }

    pub fn has_refusals(&self) -> bool {
        !self.refusals.is_empty()
    }

    pub fn take_refusals(&mut self) -> Vec<(Topic, Reply)> {
        std::mem::take(&mut self.refusals)
    }

    pub fn start(&mut self, shared: &Shared, ring: Writer) -> Result<(), Reply> {
        self.window = Some(Arc::new(Window::new(ring)));
        shared.window.set(self.window.clone());
        self.collect(shared, false)
    }

    fn collect(&mut self, shared: &Shared, is_inside_init: bool) -> Result<(), Reply> {
        let Some(window) = self.window.clone().filter(|_| self.has_cuda) else {
            return Ok(());
        };
        let result = self.subscribe().and_then(|cupti| {
            let collection = self.collection.insert(Collection::new(cupti, window));
            collection.enable(is_inside_init, self.wants_allocations)
        });
        result.inspect_err(|_| self.stop(shared))
    }

    pub fn record_allocations(&mut self, on: bool) {
        self.wants_allocations = on;
        if let Some(collection) = self.collection.as_mut().filter(|_| on) {
            collection.enable_allocations();
        }
    }

    /// `ring` replaces the one in use.
    pub fn watch(
        &mut self,
        shared: &Shared,
        markers: Markers,
        ring: Option<Writer>,
    ) -> Result<(), Reply> {
        if let Some(ring) = ring {
            shared.watch.set(Some(Arc::new(Watch::new(ring))));
        }
        shared.watch.get().inspect(|watch| watch.want(markers));
        self.markers = markers;
        self.release_if_unneeded();
        self.subscribe_for_markers()
    }

    pub fn unwatch(&mut self, shared: &Shared) {
        shared.watch.set(None);
        self.markers = Markers::default();
        self.release_if_unneeded();
    }

    fn subscribe_for_markers(&mut self) -> Result<(), Reply> {
        if self.has_cuda && self.markers.need_cupti() {
            self.subscribe()?;
        }
        Ok(())
    }

    fn subscribe(&mut self) -> Result<&'static Cupti, Reply> {
        if let Hold::Subscribed(subscription) = &self.hold {
            return Ok(subscription.cupti);
        }
        self.let_go();
        let exit_delay = ExitDelay::new().ok_or(Reply::Stopped)?;
        let cupti = Cupti::find(&self.search)?;
        callbacks::reset();
        // Before anything else: if another profiler has CUPTI, any other call would disturb it.
        let subscriber = cupti.subscribe(callbacks::on_call)?;
        if !std::mem::replace(&mut self.has_hooked_exit, true) {
            host::hook_exit();
        }
        let enable = |domain| cupti.enable_domain(subscriber, domain);
        enable(RUNTIME_DOMAIN)
            .and_then(|()| enable(DRIVER_DOMAIN))
            .inspect_err(|_| cupti.unsubscribe(subscriber))?;
        self.has_missed_finalize = false;
        self.hold = Hold::Subscribed(Subscription {
            cupti,
            subscriber,
            _exit_delay: exit_delay,
        });
        Ok(cupti)
    }

    /// How long until [`Self::tick`] has something to do.
    pub fn patience_ms(&self) -> Option<u16> {
        let until_flush = FLUSH_INTERVAL.saturating_sub(self.flushed.elapsed());
        // Until CUDA arrives, there may be a refusal to pass on at any time.
        let is_busy = self.window.is_some() || self.markers.need_cupti() && !self.has_cuda;
        match self.hold {
            Hold::LettingGo(..) => Some(FINALIZE_CHECK_MS),
            _ if !self.refusals.is_empty() => Some(0),
            _ => is_busy.then_some(until_flush.as_millis() as u16 + 1),
        }
    }

    pub fn tick(&mut self) {
        if self.flushed.elapsed() >= FLUSH_INTERVAL {
            self.flush(false);
        }
        if let Hold::LettingGo(_, since) = self.hold {
            if since.elapsed() > CALLS_OVERLAP {
                let recent_ns =
                    host::wall_clock_ns().saturating_sub(CALLS_OVERLAP.as_nanos() as u64);
                callbacks::allow_overlap_with_calls_from(recent_ns);
            }
            if callbacks::is_finalize_pending() && since.elapsed() > JOB_IS_IDLE {
                driver::make_harmless_call();
            }
            if !callbacks::is_finalize_pending() || since.elapsed() > FINALIZE_LIMIT {
                self.let_go();
            }
        }
    }

    pub fn flush(&mut self, forced: bool) {
        self.flushed = Instant::now();
        match (&mut self.collection, &self.window) {
            (Some(collection), _) if forced => collection.force_flush(),
            (Some(collection), _) => collection.flush(),
            // Only NVTX writes, and that does so at once. If the ring is full, the next will do.
            (None, Some(window)) => {
                _ = window.outlet.ring.write(&Record::Watermark {
                    time_ns: host::wall_clock_ns(),
                })
            }
            (None, None) => {}
        }
    }

    pub fn is_letting_go(&self) -> bool {
        matches!(self.hold, Hold::LettingGo(..))
    }

    pub fn has_missed_finalize(&self) -> bool {
        self.has_missed_finalize
    }

    pub fn stop(&mut self, shared: &Shared) {
        self.end_window(shared, false);
        self.release_if_unneeded();
    }

    /// Delivers all that CUPTI has and unsubscribes, without waiting to finalize.
    pub fn shut_down(&mut self, shared: &Shared) {
        self.end_window(shared, true);
        shared.watch.set(None);
        self.markers = Markers::default();
        self.let_go();
        if let Hold::Subscribed(subscription) = std::mem::replace(&mut self.hold, Hold::Free) {
            subscription.cupti.unsubscribe(subscription.subscriber);
        }
    }

    fn end_window(&mut self, shared: &Shared, is_final: bool) {
        if let Some(mut collection) = self.collection.take()
            && collection.disable()
        {
            // An engine that stops tracing has settled what it wants. Work that is still running
            // would only reach it as records without times, and be reported as a loss.
            if !is_final {
                collection.flush();
                shared.window.set(None);
            }
            collection.force_flush();
        }
        shared.window.set(None);
        self.window = None;
    }

    fn release_if_unneeded(&mut self) {
        if self.collection.is_some() || self.markers.need_cupti() {
            return;
        }
        self.hold = match std::mem::replace(&mut self.hold, Hold::Free) {
            Hold::Subscribed(subscription) if subscription.cupti.can_finalize() => {
                callbacks::request_finalize(subscription.cupti, subscription.subscriber);
                Hold::LettingGo(subscription, Instant::now())
            }
            Hold::Subscribed(subscription) => {
                subscription.cupti.unsubscribe(subscription.subscriber);
                Hold::Free
            }
            other => other,
        };
    }

    fn let_go(&mut self) {
        if let Hold::LettingGo(subscription, _) = &self.hold {
            self.has_missed_finalize = callbacks::cancel_finalize();
            if self.has_missed_finalize {
                subscription.cupti.unsubscribe(subscription.subscriber);
            }
            self.hold = Hold::Free;
        }
    }
}
