//! An armed session, which keeps only what surrounds the events that `--trigger` names.
//!
//! The engine records everything, as for any session. This sink takes that into a short history, and
//! passes on a section of it for each event.

mod failures;
mod firing;
mod judge;
mod requests;
mod steps;
mod triggers;
mod watch;

use std::sync::{Arc, Mutex, OnceLock};

use profd_analysis::history::Excerpt;
use profd_api::proto::RecordRequest;
use profd_capture::model::Event;
use profd_capture::proto::{End, Note, Trigger, record::Kind};
use profd_capture::{Decoder, Encoder};
use profd_ebpf::monotonic_ns;
use profd_engine::{Finished, Outcome, SECOND, Sink, Update, Wish, lock};

use self::firing::Firing;
pub(crate) use self::triggers::Triggers;
use self::watch::Watch;
use crate::step_times::StepTimes;

/// One session saves no more than this, however many events it is to wait for.
const MOST_EVENTS: u32 = 1000;
const MOST_BYTES: usize = 1 << 30;
/// Judging takes some milliseconds, and so is done at most this often.
const BETWEEN_WISHES_NS: u64 = SECOND;
const HINT_AFTER_NS: u64 = 30 * SECOND;
const NO_STEPS: &str = "no step has been seen, and so none can be slow or late; name the job's \
    marker with --step-on, or try `profctl dump` if it hangs already";

/// The sink for the engine. Unless the request is armed, it is the one that is given.
pub(crate) fn wrap(request: &RecordRequest, sink: Arc<dyn Sink>) -> Arc<dyn Sink> {
    let Ok(Some(triggers)) = Triggers::of(request) else {
        return sink;
    };
    let state = State {
        sink: Arc::clone(&sink),
        decoder: Decoder::default(),
        watch: Watch::new(triggers),
        step_times: request.metrics.then(StepTimes::default),
        has_triggers: !request.triggers.is_empty(),
        most_events: request.max_triggers,
        asked: None,
        asked_ns: 0,
        hint_ns: Some(monotonic_ns() + HINT_AFTER_NS),
        encoder: Encoder::new(),
        saved: Saved::default(),
    };
    Arc::new(Armed {
        sink,
        state: Mutex::new(state),
        wish: Mutex::default(),
        failure: OnceLock::new(),
    })
}

struct Armed {
    sink: Arc<dyn Sink>,
    /// Only the session's own thread takes this, so the engine's never waits for an analysis.
    state: Mutex<State>,
    wish: Mutex<Option<Wish>>,
    failure: OnceLock<String>,
}

impl Sink for Armed {
    fn deliver(&self, update: Update) {
        let wish = lock(&self.state).take(update);
        match wish {
            Ok(None) => {}
            Ok(wish) => *lock(&self.wish) = wish,
            Err(error) => {
                _ = self
                    .failure
                    .set(format!("cannot watch the job's steps: {error:#}"))
            }
        }
    }

    fn is_gone(&self) -> bool {
        self.sink.is_gone()
    }

    fn failure(&self) -> Option<&str> {
        (self.failure.get().map(String::as_str)).or_else(|| self.sink.failure())
    }

    fn take_wish(&self) -> Option<Wish> {
        lock(&self.wish).take()
    }
}

#[derive(Default)]
struct Saved {
    events: u32,
    first_chores: u32,
    bytes: usize,
    samples: u64,
    gpu_records: u64,
}

struct State {
    sink: Arc<dyn Sink>,
    decoder: Decoder,
    watch: Watch,
    step_times: Option<StepTimes>,
    has_triggers: bool,
    /// 0 for no limit.
    most_events: u32,
    /// The wish that the engine has yet to grant, and when the last one was made.
    asked: Option<Wish>,
    asked_ns: u64,
    hint_ns: Option<u64>,
    encoder: Encoder,
    saved: Saved,
}

impl State {
    fn take(&mut self, update: Update) -> anyhow::Result<Option<Wish>> {
        let mut wish = None;
        match &update {
            Update::Accepted(id) => self.step_times.iter_mut().for_each(|one| one.session = *id),
            Update::Target { pid, .. } => _ = self.watch.failures.targets.insert(*pid),
            Update::Progress(progress) => wish = self.tick(progress.is_paused),
            _ => {}
        }
        match update {
            Update::Chunk(bytes) => self.observe(bytes)?,
            Update::Flushed => {
                if let Some(asked) = self.asked.take() {
                    self.save_due(Some(asked), self.asked_ns)?;
                    profd_engine::release_memory();
                    wish = self.is_done().then_some(Wish::End);
                }
            }
            Update::Finished(finished) => self.finish(finished),
            other => self.sink.deliver(other),
        }
        Ok(wish)
    }

    fn observe(&mut self, chunks: Vec<u8>) -> anyhow::Result<()> {
        for event in self.decoder.decode(chunks)? {
            let event = event?;
            // With no event, what is passed on is still a capture.
            if let Event::Record(Kind::Header(_)) = event {
                self.encoder.push(&event);
            }
            self.watch.observe(event);
        }
        self.flush();
        if let Some(step_times) = &self.step_times {
            step_times.update(&self.watch.history);
        }
        Ok(())
    }

    fn tick(&mut self, is_paused: bool) -> Option<Wish> {
        let now_ns = monotonic_ns();
        if is_paused {
            self.watch.steps.paused_until_ns = now_ns;
        }
        if self.hint_ns.take_if(|at| *at <= now_ns).is_some() && self.watch.lacks_steps() {
            self.sink.deliver(Update::Message(NO_STEPS.into()));
        }
        self.watch
            .failures
            .check_memory(&self.watch.history, now_ns);
        if self.asked.is_some() || self.is_done() || now_ns < self.asked_ns + BETWEEN_WISHES_NS {
            return None;
        }
        (self.asked, self.asked_ns) = (Some(self.watch.wish(now_ns)?), now_ns);
        self.asked
    }

    fn is_full(&self) -> bool {
        self.saved.events >= MOST_EVENTS || self.saved.bytes >= MOST_BYTES
    }

    fn is_done(&self) -> bool {
        self.is_full()
            || (1..=self.saved.events - self.saved.first_chores).contains(&self.most_events)
    }

    fn save_due(&mut self, wish: Option<Wish>, now_ns: u64) -> anyhow::Result<()> {
        for firing in self.watch.decide(wish, now_ns)? {
            if !self.is_done() {
                self.save(firing);
            }
        }
        Ok(())
    }

    fn save(&mut self, firing: Firing) {
        self.saved.events += 1;
        self.saved.first_chores += u32::from(firing.is_first_chore);
        let number = self.saved.events;
        let text = format!(
            "trigger {number} ({}): {}",
            firing.trigger.name, firing.trigger.text
        );
        self.sink.deliver(Update::Message(text));
        let trigger = Trigger {
            number,
            ..firing.trigger
        };
        self.record(Kind::Trigger(Box::new(trigger)));
        let excerpt = Excerpt {
            span: firing.from_ns..firing.span.end,
            unfinished: firing.unfinished,
            processes: None,
            cycle: number,
        };
        let (encoder, saved, sink) = (&mut self.encoder, &mut self.saved, &self.sink);
        let span = self.watch.history.cut(&excerpt, &mut |event| {
            saved.samples += u64::from(matches!(event, Event::Sample(_)));
            saved.gpu_records += u64::from(matches!(event, Event::GpuOp(_)));
            encoder.push(&event);
            if encoder.is_full() {
                send(encoder, saved, &**sink);
            }
        });
        if self.watch.history.whole_from_ns > excerpt.span.start {
            self.record(Kind::Note(Note {
                kind: "history_short".into(),
                text: "the steps before this capture's had left the memory that an armed session \
                       may use; to reach further back, lower --frequency"
                    .into(),
            }));
        }
        self.end("trigger", String::new(), span.end);
    }

    fn record(&mut self, record: Kind) {
        self.encoder.push(&Event::Record(record));
    }

    fn end(&mut self, reason: &str, message: String, time_ns: u64) {
        let reason = reason.into();
        self.record(Kind::End(End {
            reason,
            message,
            time_ns,
        }));
        self.flush();
    }

    fn flush(&mut self) {
        send(&mut self.encoder, &mut self.saved, &*self.sink);
    }

    fn finish(&mut self, mut finished: Finished) {
        let now_ns = monotonic_ns();
        match self.save_due(None, now_ns) {
            Err(error) => {
                finished.outcome = Outcome::Failed;
                finished.message = format!("cannot judge the job's last steps: {error:#}");
            }
            Ok(()) if finished.outcome == Outcome::Failed => {}
            Ok(()) if finished.reason == "step_timeout" => finished.outcome = Outcome::Failed,
            Ok(()) => {
                let why = std::mem::take(&mut finished.message);
                if std::mem::replace(&mut finished.outcome, Outcome::Whole) == Outcome::NoBoundary {
                    self.sink.deliver(Update::Message(why));
                }
            }
        }
        let remarks = [
            (self.has_triggers && self.saved.events == 0)
                .then(|| "no trigger fired, so nothing was saved".into()),
            (self.saved.events == 0 && self.watch.lacks_steps()).then(|| NO_STEPS.into()),
            self.watch.passed_over.sentence(),
            (finished.reason == "triggers_done" && !self.is_full())
                .then(|| "the job is watched no further; --max-triggers 0 would go on".into()),
            self.is_full()
                .then(|| format!("an armed session ends at {MOST_EVENTS} events or 1 GiB")),
        ];
        (remarks.into_iter().flatten()).for_each(|text| self.sink.deliver(Update::Message(text)));
        self.end(finished.reason, finished.message.clone(), now_ns);
        self.step_times = None;
        self.sink.deliver(Update::Finished(Finished {
            samples: self.saved.samples,
            gpu_records: self.saved.gpu_records,
            ..finished
        }));
    }
}

fn send(encoder: &mut Encoder, saved: &mut Saved, sink: &dyn Sink) {
    let bytes = encoder.flush();
    if !bytes.is_empty() {
        saved.bytes += bytes.len();
        sink.deliver(Update::Chunk(bytes));
    }
}
