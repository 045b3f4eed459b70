//! Subscribes to CUPTI while a window or a marker needs it, and releases it afterwards.

use std::sync::Arc;
use std::time::{Duration, Instant};

use profd_inject_abi::ring::Writer;
use profd_inject_abi::{Markers, Record, Reply, Topic};

use crate::buffers::{self, LoanMark};
use crate::collection::Collection;
use crate::cupti::{
    Cupti, DRIVER_DOMAIN, FATAL_ERROR, GRAPH_NODE_CREATED, RESOURCE_DOMAIN, RUNTIME_DOMAIN,
    STATE_DOMAIN, Subscriber,
};
use crate::discovery::{CuptiSearch, loaded_cupti};
use crate::host::{self, ExitDelay};
use crate::origins::Origins;
use crate::shared::Shared;
use crate::window::{MarkerWatch, Window};
use crate::{activity, callbacks, driver, graph_capture, other_profiler};

const FLUSH_INTERVAL: Duration = Duration::from_millis(100);
/// CUPTI can be finalized only inside a CUDA call. We wait this long for one, and meanwhile stay
/// subscribed, which blocks other profilers.
const FINALIZE_LIMIT: Duration = Duration::from_millis(750);
/// If the job has made no CUDA call after this long, we make one ourselves.
const JOB_IS_IDLE: Duration = Duration::from_millis(30);
/// If calls still always overlap after this long, we finalize despite those younger than this.
const CALLS_OVERLAP: Duration = Duration::from_millis(250);
const FINALIZE_CHECK_MS: u16 = 5;
/// How long the job's own profiler is held up for work that we saw launched to run.
const LAST_WORK_LIMIT: Duration = Duration::from_millis(500);

pub struct Tracer {
    shared: &'static Shared,
    search: CuptiSearch,
    /// NVTX can load the library before there is a driver, and CUPTI can crash without one.
    has_cuda: bool,
    /// Registered again after the first subscription, so that it runs before CUPTI's own exit hook.
    exit_hook: Option<extern "C" fn()>,
    /// Calls [`Self::give_way`] from one of the job's threads.
    give_way_hook: fn(),
    state: CuptiState,
    window: Option<Arc<Window>>,
    collection: Option<Collection>,
    flushed: Instant,
    markers: Markers,
    wants_allocations: bool,
    /// An engine that was there before CUDA will trace later.
    expects_window: bool,
    has_missed_finalize: bool,
    /// Failures that came later than their requests, to be passed on to the engine.
    refusals: Vec<(Topic, Reply)>,
}

enum CuptiState {
    Free,
    Subscribed(Subscription),
    /// Waiting, since the given time, for a CUDA call in which to finalize CUPTI.
    Finalizing(Subscription, Instant),
}

struct Subscription {
    cupti: &'static Cupti,
    subscriber: Subscriber,
    origins: Origins,
    /// Each CUDA call has callbacks, and not only those that concern graphs.
    sees_all_calls: bool,
    _exit_delay: ExitDelay,
}

impl Subscription {
    fn see_all_calls(&mut self) -> Result<(), Reply> {
        if !self.sees_all_calls {
            self.cupti.enable_domain(self.subscriber, RUNTIME_DOMAIN)?;
            self.cupti.enable_domain(self.subscriber, DRIVER_DOMAIN)?;
            self.sees_all_calls = true;
        }
        Ok(())
    }
}

impl Tracer {
    pub fn new(shared: &'static Shared, exit_hook: extern "C" fn(), give_way_hook: fn()) -> Self {
        Self {
            shared,
            search: CuptiSearch::from_environment(),
            has_cuda: false,
            exit_hook: Some(exit_hook),
            give_way_hook,
            state: CuptiState::Free,
            window: None,
            collection: None,
            flushed: Instant::now(),
            markers: Markers::default(),
            wants_allocations: false,
            expects_window: false,
            has_missed_finalize: false,
            refusals: Vec::new(),
        }
    }

    pub fn cuda_arrived(&mut self, is_inside_init: bool) {
        self.has_cuda = true;
        // Already now, so that a later recording knows whether the job's profiler is running.
        if loaded_cupti().is_some() {
            let _ = self.find_cupti();
        }
        if let Err(refusal) = self.subscribe_for_markers(is_inside_init) {
            self.refusals.push((Topic::Markers, refusal));
        }
        if let Err(refusal) = self.collect(is_inside_init) {
            self.refusals.push((Topic::Tracing, refusal));
        }
        self.subscribe_for_graphs(is_inside_init);
    }

    /// Has the graphs followed that the job captures before the first window. Returns false if it
    /// is too late for that.
    pub fn expect_window(&mut self) -> bool {
        self.expects_window |= !self.has_cuda;
        !self.has_cuda
    }

    pub fn stop_expecting_window(&mut self) {
        self.expects_window = false;
        self.release_if_unneeded();
    }

    fn follows_graphs(&self) -> bool {
        self.search.follows_graphs.unwrap_or(self.expects_window) && !other_profiler::has_appeared()
    }

    fn subscribe_for_graphs(&mut self, is_inside_init: bool) {
        if self.follows_graphs() {
            // A window meets the same failure, and reports it.
            let _ = self.subscribe(is_inside_init);
        }
    }

    pub fn has_refusals(&self) -> bool {
        !self.refusals.is_empty()
    }

    pub fn take_refusals(&mut self) -> Vec<(Topic, Reply)> {
        std::mem::take(&mut self.refusals)
    }

    pub fn start(&mut self, ring: Writer) -> Result<(), Reply> {
        self.window = Some(Arc::new(Window::new(ring)));
        self.shared.window.set(self.window.clone());
        self.collect(false)
    }

    fn collect(&mut self, is_inside_init: bool) -> Result<(), Reply> {
        let Some(window) = self.window.clone().filter(|_| self.has_cuda) else {
            return Ok(());
        };
        let result = self.subscribe_for_calls(is_inside_init).and_then(|cupti| {
            let collection = self.collection.insert(Collection::new(cupti, window));
            collection.enable(is_inside_init, self.wants_allocations)
        });
        result.inspect_err(|_| self.stop())
    }

    pub fn record_allocations(&mut self, on: bool) {
        self.wants_allocations = on;
        if let Some(collection) = self.collection.as_mut().filter(|_| on) {
            collection.enable_allocations();
        }
    }

    /// Starts to report these markers. If `ring` is given, it replaces the ring in use.
    pub fn watch(&mut self, markers: Markers, ring: Option<Writer>) -> Result<(), Reply> {
        if let Some(ring) = ring {
            self.shared
                .watch
                .set(Some(Arc::new(MarkerWatch::new(ring))));
        }
        self.shared.watch.get().inspect(|watch| watch.want(markers));
        self.markers = markers;
        self.release_if_unneeded();
        self.subscribe_for_markers(false)
    }

    pub fn unwatch(&mut self) {
        self.shared.watch.set(None);
        self.markers = Markers::default();
        self.release_if_unneeded();
    }

    fn subscribe_for_markers(&mut self, is_inside_init: bool) -> Result<(), Reply> {
        if self.has_cuda && self.markers.need_cupti() {
            self.subscribe_for_calls(is_inside_init)?;
        }
        Ok(())
    }

    fn find_cupti(&self) -> Result<&'static Cupti, Reply> {
        Cupti::find(&self.search).inspect(|cupti| other_profiler::watch(cupti, self.give_way_hook))
    }

    fn subscribe_for_calls(&mut self, is_inside_init: bool) -> Result<&'static Cupti, Reply> {
        let cupti = self.subscribe(is_inside_init)?;
        if let CuptiState::Subscribed(subscription) = &mut self.state {
            (subscription.see_all_calls()).inspect_err(|_| self.unsubscribe())?;
        }
        Ok(cupti)
    }

    fn subscribe(&mut self, is_inside_init: bool) -> Result<&'static Cupti, Reply> {
        if let CuptiState::Subscribed(subscription) = &self.state {
            return Ok(subscription.cupti);
        }
        self.finish_release();
        let exit_delay = ExitDelay::new().ok_or(Reply::Stopped)?;
        let cupti = self.find_cupti()?;
        // After `exit_delay` exists, so that a profiler which starts just now waits for us instead.
        if other_profiler::is_active() {
            return Err(Reply::OtherProfiler);
        }
        callbacks::reset(is_inside_init);
        // Before anything else: if another profiler has CUPTI, any other call would disturb it.
        let subscriber = cupti.subscribe(callbacks::on_call)?;
        if let Some(hook) = self.exit_hook.take() {
            host::at_exit(hook);
        }
        self.enable_callbacks(cupti, subscriber)
            .inspect_err(|_| cupti.unsubscribe(subscriber))?;
        self.has_missed_finalize = false;
        self.state = CuptiState::Subscribed(Subscription {
            cupti,
            subscriber,
            origins: Origins::follow(self.shared, cupti, subscriber),
            sees_all_calls: false,
            _exit_delay: exit_delay,
        });
        Ok(cupti)
    }

    fn enable_callbacks(&self, cupti: &Cupti, subscriber: Subscriber) -> Result<(), Reply> {
        if !self.search.trusts_any_release {
            cupti.check_release()?;
        }
        // Its start was not seen if it came before `--attach`.
        if cupti.is_tracing_kernels() {
            return Err(Reply::OtherProfiler);
        }
        // Buffers that the job's profiler has left would be filled with our records, and lost to both.
        if other_profiler::buffer_callbacks().is_some() {
            cupti.flush(true)?;
        }
        if cupti.needs_activity_first() {
            let [kernels, ..] = activity::WORK_KINDS;
            cupti.register(buffers::requested, buffers::completed)?;
            cupti.enable(kernels)?;
            cupti.disable(kernels);
        }
        cupti.enable_callback(subscriber, STATE_DOMAIN, FATAL_ERROR);
        cupti.enable_callback(subscriber, RESOURCE_DOMAIN, GRAPH_NODE_CREATED);
        Ok(())
    }

    /// Delivers what there is, and leaves CUPTI to the job's own profiler.
    pub fn give_way(&mut self) {
        self.notice_fatal_error();
        if let Some(collection) = &mut self.collection {
            collection.await_work(LAST_WORK_LIMIT);
        }
        self.refuse_all(Reply::GaveWay);
        self.unsubscribe();
        self.has_missed_finalize = false;
    }

    /// Call this before any use of CUPTI.
    pub fn notice_loss_of_cupti(&mut self) {
        self.notice_fatal_error();
        // The job's thread has not been able to wait for us.
        if matches!(self.state, CuptiState::Subscribed(_)) && other_profiler::is_active() {
            self.give_way();
        }
    }

    /// CUPTI has finalized itself then. Its subscriber is void, and any call would start it again.
    fn notice_fatal_error(&mut self) {
        if let Some(result) = callbacks::take_fatal_error() {
            self.collection = None;
            self.refuse_all(Reply::CuptiQuit { result });
            LoanMark::now().write_off();
            callbacks::cancel_finalize();
            self.state = CuptiState::Free;
        }
    }

    /// Ends the window, and tells the engine why all that needs CUPTI has stopped.
    fn refuse_all(&mut self, reason: Reply) {
        if !matches!(self.state, CuptiState::Subscribed(_)) {
            return;
        }
        if self.window.is_some() {
            self.end_window(true);
            self.refusals.push((Topic::Tracing, reason));
        }
        if self.markers.need_cupti() {
            self.refusals.push((Topic::Markers, reason));
        }
    }

    /// How long until [`Self::tick`] has something to do.
    pub fn next_tick_ms(&self) -> Option<u16> {
        let until_flush = FLUSH_INTERVAL.saturating_sub(self.flushed.elapsed());
        // Until CUDA arrives, there may be a refusal to pass on at any time.
        let is_busy = self.window.is_some() || self.markers.need_cupti() && !self.has_cuda;
        match self.state {
            CuptiState::Finalizing(..) => Some(FINALIZE_CHECK_MS),
            _ if !self.refusals.is_empty() => Some(0),
            _ => is_busy.then_some(until_flush.as_millis() as u16 + 1),
        }
    }

    pub fn tick(&mut self) {
        if let CuptiState::Subscribed(subscription) = &mut self.state {
            subscription.origins.look_for_autograd();
        }
        if self.flushed.elapsed() >= FLUSH_INTERVAL {
            self.flush(false);
        }
        if let CuptiState::Finalizing(_, since) = self.state {
            if since.elapsed() > CALLS_OVERLAP {
                let recent_ns =
                    host::wall_clock_ns().saturating_sub(CALLS_OVERLAP.as_nanos() as u64);
                callbacks::allow_overlap_with_calls_from(recent_ns);
            }
            // Nothing keeps the job from beginning its next capture while our thread finalizes.
            if callbacks::is_finalize_pending()
                && since.elapsed() > JOB_IS_IDLE
                && !graph_capture::has_seen_one()
            {
                driver::make_harmless_call();
            }
            if !callbacks::is_finalize_pending() || since.elapsed() > FINALIZE_LIMIT {
                self.finish_release();
            }
        }
    }

    pub fn flush(&mut self, forced: bool) {
        self.flushed = Instant::now();
        match (&mut self.collection, &self.window) {
            (Some(collection), _) if forced => collection.force_flush(),
            (Some(collection), _) => collection.flush(),
            // Without CUPTI only NVTX writes, and never late. A lost watermark is made up by the next.
            (None, Some(window)) => {
                _ = window.writer.ring.write(&Record::Watermark {
                    time_ns: host::wall_clock_ns(),
                })
            }
            (None, None) => {}
        }
    }

    pub fn is_finalizing(&self) -> bool {
        matches!(self.state, CuptiState::Finalizing(..))
    }

    pub fn has_missed_finalize(&self) -> bool {
        self.has_missed_finalize
    }

    pub fn stop(&mut self) {
        self.end_window(false);
        self.release_if_unneeded();
    }

    /// Delivers all that CUPTI has and unsubscribes, without waiting to finalize.
    pub fn shut_down(&mut self) {
        self.end_window(true);
        self.shared.watch.set(None);
        self.markers = Markers::default();
        self.unsubscribe();
    }

    fn unsubscribe(&mut self) {
        self.finish_release();
        if let CuptiState::Subscribed(subscription) =
            std::mem::replace(&mut self.state, CuptiState::Free)
        {
            subscription.cupti.unsubscribe(subscription.subscriber);
        }
    }

    fn end_window(&mut self, is_final: bool) {
        if let Some(mut collection) = self.collection.take() {
            if collection.disable() {
                // An engine stops tracing only once it has the work that it wants. Work that is still
                // running would reach it as records without times, and be reported as a loss.
                if !is_final {
                    collection.flush();
                    self.shared.window.set(None);
                }
                collection.force_flush();
            }
            collection.restore_settings();
        }
        self.shared.window.set(None);
        self.window = None;
    }

    fn release_if_unneeded(&mut self) {
        if self.collection.is_some() || self.markers.need_cupti() {
            return;
        }
        if self.follows_graphs() {
            // A new subscription has only the callbacks of graphs, and no call left half seen.
            if matches!(&self.state, CuptiState::Subscribed(it) if it.sees_all_calls) {
                self.unsubscribe();
                self.subscribe_for_graphs(false);
            }
            return;
        }
        self.state = match std::mem::replace(&mut self.state, CuptiState::Free) {
            // The results of the job's own profiler point to names that finalizing would free.
            CuptiState::Subscribed(mut subscription)
                if subscription.cupti.can_finalize() && !other_profiler::has_appeared() =>
            {
                // If this fails, no call comes to finalize in, and the engine is told so.
                let _ = subscription.see_all_calls();
                callbacks::request_finalize(subscription.cupti, subscription.subscriber);
                CuptiState::Finalizing(subscription, Instant::now())
            }
            CuptiState::Subscribed(subscription) => {
                subscription.cupti.unsubscribe(subscription.subscriber);
                CuptiState::Free
            }
            other => other,
        };
    }

    fn finish_release(&mut self) {
        if let CuptiState::Finalizing(subscription, _) = &self.state {
            self.has_missed_finalize = callbacks::cancel_finalize();
            if self.has_missed_finalize {
                subscription.cupti.unsubscribe(subscription.subscriber);
            }
            self.state = CuptiState::Free;
        }
    }
}
