//! CUPTI's activity records during one window: turning them on, flushing them, turning them off.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, Release};
use std::time::{Duration, Instant};

use profd_inject_abi::{Record, Reply};

use crate::activity::{self, CALL_KINDS, FREQUENT_CALLS, WORK_KINDS};
use crate::buffers::{self, LoanMark};
use crate::clock::ClockFit;
use crate::cupti::{Cupti, KERNEL_THREAD_IDS};
use crate::window::{Window, device_bit};
use crate::{backlog, callbacks, driver, host, other_profiler};

/// How long CUPTI's own thread gets to hand back the buffers of a forced flush.
const RETURN_LIMIT: Duration = Duration::from_millis(200);
const AWAIT_PAUSE: Duration = Duration::from_millis(10);
const MAX_CHECKPOINTS: usize = 1024;

pub struct Collection {
    cupti: &'static Cupti,
    window: Arc<Window>,
    enabled_kinds: Vec<u32>,
    /// The type of thread ids that CUPTI used before.
    old_thread_ids: Option<u32>,
    clock: ClockFit,
    /// Every call begun before this had returned by the last flush.
    returned_before_ns: u64,
    /// Times that become the watermark when the buffers lent by then are back.
    checkpoints: VecDeque<(u64, LoanMark)>,
}

impl Collection {
    pub fn new(cupti: &'static Cupti, window: Arc<Window>) -> Self {
        Self {
            cupti,
            window,
            enabled_kinds: Vec::new(),
            old_thread_ids: None,
            clock: ClockFit::default(),
            returned_before_ns: host::wall_clock_ns(),
            checkpoints: VecDeque::new(),
        }
    }

    pub fn enable(&mut self, is_inside_init: bool, with_allocations: bool) -> Result<(), Reply> {
        let (cupti, window) = (self.cupti, self.window.clone());
        self.follow_clock();
        window.stacks.prepare();
        self.old_thread_ids = Some(cupti.set_thread_id_type(KERNEL_THREAD_IDS)?);
        cupti.register(buffers::requested, buffers::completed)?;
        // Calls come first, so that traced work has a traced launch.
        CALL_KINDS
            .into_iter()
            .try_for_each(|kind| self.enable_kind(kind))?;
        window.has_calls.store(true, Release);
        WORK_KINDS
            .into_iter()
            .try_for_each(|kind| self.enable_kind(kind))?;
        window.has_work.store(true, Release);
        cupti.leave_out_failed_queries();
        self.enable_optional(activity::SYNCHRONIZATION);
        self.enable_optional(activity::JIT);
        if cupti.version() >= activity::FIRST_VERSION_WITH_STALLS {
            window.has_overhead.store(true, Relaxed);
            self.enable_optional(activity::OVERHEAD);
        }
        // Devices are reported as the driver starts. After that they must be asked for.
        if !is_inside_init && cupti.enable_and_dump(activity::DEVICE) {
            self.enabled_kinds.push(activity::DEVICE);
        } else if is_inside_init {
            // The driver is asked for the names that do not come this way.
            let _ = self.enable_kind(activity::DEVICE);
        }
        if with_allocations {
            self.enable_allocations();
        }
        FREQUENT_CALLS
            .into_iter()
            .for_each(|(domain, id)| cupti.leave_out_call(domain, id));
        let started = Record::Started {
            time_ns: host::wall_clock_ns(),
            from_first_call: is_inside_init,
            can_finalize: cupti.can_finalize(),
        };
        let errno = libc::ENOSPC as u32;
        window
            .writer
            .write(&started)
            .map_err(|_| Reply::RingFailed { errno })
    }

    pub fn enable_allocations(&mut self) {
        if !self.window.has_allocations.swap(true, Relaxed) {
            self.enable_optional(activity::ALLOCATION);
        }
    }

    fn enable_kind(&mut self, kind: u32) -> Result<(), Reply> {
        self.cupti
            .enable(kind)
            .map(|()| self.enabled_kinds.push(kind))
    }

    /// Enables a kind that tracing can do without. A failure is only reported to the engine.
    fn enable_optional(&mut self, kind: u32) {
        if let Err(Reply::CuptiFailed { result }) = self.enable_kind(kind) {
            self.window
                .writer
                .send(Some(Record::Unavailable { kind, result }));
        }
    }

    pub fn flush(&mut self) {
        // CUPTI may write a call's record just after its exit callback. So a time is paired with the
        // buffers lent by the next flush, and not with those lent by the time itself.
        let checkpoint = (self.returned_before_ns, LoanMark::now());
        let now_ns = host::wall_clock_ns();
        self.returned_before_ns =
            callbacks::oldest_call_in_progress_ns().map_or(now_ns, |start_ns| start_ns.min(now_ns));
        // A failure shows as a watermark that stands still.
        if self.flush_cupti(false) && self.checkpoints.len() < MAX_CHECKPOINTS {
            self.checkpoints.push_back(checkpoint);
        }
        self.after_flush();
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

    /// Flushes until the work that has been launched so far is delivered, or the time is up.
    pub fn await_work(&mut self, limit: Duration) {
        let (start, mark) = (Instant::now(), LoanMark::now());
        while self.flush_cupti(false) && !mark.is_returned() && start.elapsed() < limit {
            std::thread::sleep(AWAIT_PAUSE);
        }
    }

    pub fn force_flush(&mut self) {
        let (time_ns, mark) = (host::wall_clock_ns(), LoanMark::now());
        if self.flush_cupti(true) {
            host::wait_until(RETURN_LIMIT, || mark.is_returned());
            self.after_flush();
            self.publish_watermark(time_ns);
        }
        mark.write_off();
    }

    fn follow_clock(&mut self) {
        if let Some(clock_mapping) = self.clock.measure(|| self.cupti.timestamp()) {
            *host::lock(&self.window.clock_mapping) = clock_mapping;
        }
    }

    fn flush_cupti(&mut self, forced: bool) -> bool {
        self.follow_clock();
        let _flushing = backlog::exclusive();
        self.cupti.flush(forced).is_ok()
    }

    fn after_flush(&self) {
        let window = &self.window;
        window.writer.ring.count_lost(self.cupti.take_dropped());
        let used = window.devices_used.load(Relaxed);
        let nameless = used & !window.devices_named.fetch_or(used, Relaxed);
        for index in (0..u64::BITS).filter(|&index| nameless & device_bit(index) != 0) {
            if let Some(name) = driver::device_name(index) {
                window.name_device(index, &name, Default::default());
            }
        }
    }

    fn publish_watermark(&self, time_ns: u64) {
        // If the ring is full, the next watermark says the same and more.
        let _ = self
            .window
            .writer
            .ring
            .write(&Record::Watermark { time_ns });
    }

    /// Leaves CUPTI's settings as the job's own profiler expects them. Call this after the last flush.
    pub fn restore_settings(self) {
        // If either fails there is nothing more to try.
        if let Some(old) = self.old_thread_ids {
            let _ = self.cupti.set_thread_id_type(old);
        }
        if let Some((requested, completed)) = other_profiler::buffer_callbacks() {
            let _ = self.cupti.register(requested, completed);
        }
    }

    /// Returns whether anything was on.
    pub fn disable(&mut self) -> bool {
        self.window.has_work.store(false, Release);
        drop(backlog::exclusive());
        let kinds = std::mem::take(&mut self.enabled_kinds);
        let (calls, others) = kinds.split_at(kinds.len().min(CALL_KINDS.len()));
        others
            .iter()
            .rev()
            .for_each(|&kind| self.cupti.disable(kind));
        self.window.has_calls.store(false, Release);
        calls
            .iter()
            .rev()
            .for_each(|&kind| self.cupti.disable(kind));
        !kinds.is_empty()
    }
}
