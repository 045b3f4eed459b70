//! Follows a job's events, and says what to save.
//!
//! What looks wrong is at first only a suspect. It is judged once the other ranks and the GPU have
//! had time to catch up, and the engine has been flushed.

use std::collections::{BTreeMap, BTreeSet, HashMap, VecDeque};
use std::ops::Range;
use std::sync::Arc;

use profd_analysis::Error;
use profd_analysis::history::{Excerpt, History, Pace, Unfinished};
use profd_analysis::long_steps::{self, LongStep};
use profd_analysis::units::{self, counted, duration};
use profd_capture::model::{Event, Request};
use profd_capture::proto::{Exit, Step, Trigger, record::Kind};
use profd_engine::processes::MemoryLimit;
use profd_engine::{MILLISECOND, SECOND, Wish};

use super::judge::{Judge, LEAST_EXTRA_NS, Verdict};
use super::triggers::Triggers;

/// How many usual steps are saved before an event. With more, its share would be too small for a finding.
const LEAST_BEFORE: usize = 10;
const MOST_BEFORE: usize = 100;
const USUAL_PER_EXTRA: u64 = 4;
/// What is saved before an event that is about no one step, at the least.
const BEFORE_NS: u64 = 2 * SECOND;
/// Slow steps that are fewer than this many usual ones apart are one event.
const APART: u64 = 3;
const SETTLING_NS: u64 = 300 * MILLISECOND;
const GPU_SETTLING_NS: u64 = 1200 * MILLISECOND;
const LONGEST_REST_NS: u64 = 30 * SECOND;
/// When one rank fails, its launcher ends the others.
const SAME_FAILURE_NS: u64 = 60 * SECOND;
const RECENT_REQUESTS: usize = 64;
const MOST_NAMES: usize = 4096;
/// After it has fired, memory must fall by this share of the limit before it can fire again.
const MEMORY_MARGIN: f64 = 0.05;

/// An event, and what to save for it.
pub(super) struct Firing {
    pub trigger: Trigger,
    pub span: Range<u64>,
    pub unfinished: Unfinished,
}

/// The slow steps and requests that fired nothing.
#[derive(Default)]
struct PassedOver {
    routine: u64,
    noise: u64,
    too_soon: u64,
}

pub(super) struct Watch {
    triggers: Triggers,
    pub history: History,
    judge: Judge,
    /// By pid.
    pub targets: BTreeSet<u32>,
    servers: BTreeSet<u32>,
    /// By name, the starts and lengths of the recent ones.
    requests: HashMap<Arc<str>, VecDeque<(u64, u64)>>,
    has_gpu: bool,
    has_stepped: bool,
    /// Each with the median before it.
    slow_steps: Vec<(Step, u64)>,
    /// These need no judging. Each has the time at which it began.
    sure: Vec<(u64, Firing)>,
    /// By process, the last step before the stall that was saved.
    stalled_after: BTreeMap<u32, u64>,
    next_stall_check_ns: u64,
    /// No step is owed for the time before this.
    pub paused_until_ns: u64,
    is_memory_high: bool,
    failed_ns: Option<u64>,
    /// All before this has been saved, or never will be.
    saved_until_ns: u64,
    passed_over: PassedOver,
}

impl Watch {
    pub fn new(triggers: Triggers) -> Self {
        Self {
            triggers,
            history: History::default(),
            judge: Judge::new(triggers.slow.unwrap_or(Triggers::USUAL_FACTOR)),
            targets: BTreeSet::new(),
            servers: BTreeSet::new(),
            requests: HashMap::new(),
            has_gpu: false,
            has_stepped: false,
            slow_steps: Vec::new(),
            sure: Vec::new(),
            stalled_after: BTreeMap::new(),
            next_stall_check_ns: 0,
            paused_until_ns: 0,
            is_memory_high: false,
            failed_ns: None,
            saved_until_ns: 0,
            passed_over: PassedOver::default(),
        }
    }

    pub fn observe(&mut self, event: Event) {
        match &event {
            Event::GpuOp(_) => self.has_gpu = true,
            Event::Request(request) if !request.is_partial => self.request(&event, request),
            Event::Record(Kind::Step(step)) if !step.partial => self.step(*step),
            Event::Record(Kind::Exit(exit)) => self.exit(*exit),
            _ => {}
        }
        self.history.push(event);
    }

    fn step(&mut self, step: Step) {
        (self.has_stepped, self.next_stall_check_ns) = (true, 0);
        let Some(pace) = self.history.paces.get(&step.process) else {
            return;
        };
        if let Some(usual_ns) = pace.usual_ns().filter(|_| step.ns() > LEAST_EXTRA_NS) {
            // A stall may be a chore, whose length is to be learnt.
            let has_stalled = self.patience_ns(pace).is_some_and(|ns| step.ns() > ns);
            if has_stalled || self.is_slow(step.ns(), usual_ns) {
                self.slow_steps.push((step, usual_ns));
            }
        }
    }

    fn is_slow(&self, ns: u64, usual_ns: u64) -> bool {
        let is_over = |factor: f64| ns as f64 > factor * usual_ns as f64;
        ns >= usual_ns + LEAST_EXTRA_NS && self.triggers.slow.is_some_and(is_over)
    }

    fn patience_ns(&self, pace: &Pace) -> Option<u64> {
        (self.triggers.stall?.or(pace.patience_ns())).filter(|_| pace.steps.len() > 1)
    }

    fn request(&mut self, event: &Event, request: &Request) {
        let process = self.history.owner(event).unwrap_or(0);
        self.servers.insert(process);
        if self.requests.len() >= MOST_NAMES {
            self.requests.clear();
        }
        let recent = self.requests.entry(request.name.clone()).or_default();
        let mut lengths = Vec::from_iter(recent.iter().map(|one| one.1));
        let first = recent.iter().rev().take(2 * LEAST_BEFORE).next_back();
        let first_ns = first.map_or(0, |one| one.0);
        if recent.len() == RECENT_REQUESTS {
            recent.pop_front();
        }
        recent.push_back((request.start_ns, request.ns()));
        let count = lengths.len();
        if count < LEAST_BEFORE {
            return;
        }
        let usual_ns = *lengths.select_nth_unstable(count / 2).1;
        if self.is_slow(request.ns(), usual_ns) {
            let text = format!(
                "A request to {} took {}, against a median of {}.",
                request.name,
                duration(request.ns()),
                duration(usual_ns)
            );
            let firing = Firing {
                trigger: trigger("slow", process, None, text),
                span: first_ns.min(request.start_ns)..request.end_ns,
                unfinished: Unfinished::InNoStep,
            };
            self.sure.push((request.start_ns, firing));
        }
    }

    fn exit(&mut self, exit: Exit) {
        let id = exit.process;
        // A job's helpers may fail as they like.
        let matters = self.servers.remove(&id)
            || self.history.paces.contains_key(&id)
            || (self.history.processes.get(&id)).is_some_and(|one| self.targets.contains(&one.pid));
        self.stalled_after.remove(&id);
        let how = match nix::sys::signal::Signal::try_from(exit.signal as i32) {
            Ok(signal) => format!("was killed by {signal}"),
            Err(_) if exit.signal > 0 => format!("was killed by signal {}", exit.signal),
            Err(_) if exit.exit_code > 0 => format!("exited with status {}", exit.exit_code),
            Err(_) => return,
        };
        let is_news = (self.failed_ns).is_none_or(|ns| exit.time_ns > ns + SAME_FAILURE_NS);
        if self.triggers.exit && matters && is_news {
            self.failed_ns = Some(exit.time_ns);
            self.suspect_now(("exit", id), &how, exit.time_ns);
        }
    }

    /// Has the last steps before this moment saved.
    fn suspect_now(&mut self, (name, process): (&str, u32), what: &str, time_ns: u64) {
        let last = self.history.paces.get(&process).map(Pace::last);
        let step = last.map(|last| last.number + u64::from(!last.partial));
        let during = step.map_or(String::new(), |step| format!(" in step {step}"));
        let text = format!("{} {what}{during}.", self.title(process, "Rank", "Process"));
        let start_ns = self.start_before(time_ns, LEAST_BEFORE);
        let firing = Firing {
            trigger: trigger(name, process, step, text),
            span: start_ns.min(time_ns.saturating_sub(BEFORE_NS))..time_ns,
            unfinished: Unfinished::Partial,
        };
        self.sure.push((time_ns, firing));
    }

    fn title(&self, id: u32, rank: &str, process: &str) -> String {
        let known = self.history.processes.get(&id);
        match known.and_then(|one| one.rank) {
            Some(number) => format!("{rank} {number}"),
            None => format!("{process} {}", known.map_or(0, |one| one.pid)),
        }
    }

    fn start_before(&self, time_ns: u64, steps: usize) -> u64 {
        let paces = self.history.paces.values();
        (paces.map(|pace| pace.start_before(time_ns, steps))).fold(time_ns, u64::min)
    }

    /// Looks at the memory of the targets, and of the processes that step or serve.
    pub fn check_memory(&mut self, now_ns: u64) {
        let Some(share) = self.triggers.memory else {
            return;
        };
        let history = &self.history;
        let watched = history.processes.values().filter(|one| {
            let works = history.paces.contains_key(&one.id) || self.servers.contains(&one.id);
            (works || self.targets.contains(&one.pid)) && !history.exits.contains_key(&one.id)
        });
        // Of those that share a cgroup, the last is the least likely to be a launcher.
        let by_cgroup = BTreeMap::from_iter(watched.map(|one| (&one.cgroup, one)));
        let limits =
            (by_cgroup.values()).filter_map(|one| Some((one.id, MemoryLimit::of(one.pid)?)));
        let Some((id, limit)) = limits.max_by(|a, b| a.1.share().total_cmp(&b.1.share())) else {
            return;
        };
        if limit.share() >= share && !std::mem::replace(&mut self.is_memory_high, true) {
            let what = format!(
                "has {} of its {} {} in use ({})",
                units::bytes(limit.used_bytes),
                if limit.is_of_host {
                    "host's"
                } else {
                    "cgroup's"
                },
                units::bytes(limit.limit_bytes),
                units::percent(limit.used_bytes, limit.limit_bytes),
            );
            self.suspect_now(("memory", id), &what, now_ns);
        }
        self.is_memory_high &= limit.share() > share - MEMORY_MARGIN;
    }

    /// The last steps of the processes that have owed a step for this share of their patience.
    fn overdue(&self, now_ns: u64, share: f64) -> Vec<Step> {
        let is_overdue = |pace: &&Pace| {
            let last = pace.last();
            let silent_ns = now_ns.saturating_sub(last.end_ns.max(self.paused_until_ns));
            pace.ended_ns.is_none()
                && self.stalled_after.get(&last.process) != Some(&last.number)
                && (self.patience_ns(pace)).is_some_and(|ns| silent_ns as f64 > share * ns as f64)
        };
        let paces = self.history.paces.values();
        paces.filter(is_overdue).map(|pace| *pace.last()).collect()
    }

    fn settled_ns(&self, end_ns: u64, usual_ns: u64) -> u64 {
        let others = (self.history.paces.len() > 1).then_some((2 * usual_ns).min(LONGEST_REST_NS));
        end_ns + SETTLING_NS + others.unwrap_or(0) + u64::from(self.has_gpu) * GPU_SETTLING_NS
    }

    /// What the engine must do before [`Self::decide`], if anything is due.
    pub fn wish(&self, now_ns: u64) -> Option<Wish> {
        if now_ns >= self.next_stall_check_ns && !self.overdue(now_ns, 1.0).is_empty() {
            return Some(Wish::Dump);
        }
        let step = (self.slow_steps.first()).map(|(step, ns)| self.settled_ns(step.end_ns, *ns));
        let other = (self.sure.first()).map(|(_, one)| self.settled_ns(one.span.end, 0));
        (step.into_iter().chain(other).any(|ns| ns <= now_ns)).then_some(Wish::Flush)
    }

    /// Judges the suspects, now that the history has all that happened by this time. With no wish,
    /// the session has ended.
    pub fn decide(&mut self, wish: Option<Wish>, now_ns: u64) -> Result<Vec<Firing>, Error> {
        let through_ns = wish.map_or(u64::MAX, |_| now_ns);
        let is_settled = |(step, ns): &(Step, u64)| self.settled_ns(step.end_ns, *ns) <= through_ns;
        let (due, later) = self.slow_steps.iter().copied().partition(is_settled);
        self.slow_steps = later;
        let is_settled = |one: &(u64, Firing)| self.settled_ns(one.1.span.end, 0) <= through_ns;
        let count = self.sure.iter().take_while(|one| is_settled(one)).count();
        let mut found = Vec::from_iter(self.sure.drain(..count));
        found.extend(self.judge_steps(due)?);
        if wish == Some(Wish::Dump) {
            found.extend(self.judge_stall(now_ns)?);
        }
        found.sort_by_key(|(began_ns, _)| *began_ns);
        let mut firings = Vec::<Firing>::new();
        for (began_ns, mut firing) in found {
            let paces = self.history.paces.values().filter_map(Pace::usual_ns);
            let apart_ns = APART * paces.max().unwrap_or(LEAST_EXTRA_NS);
            if firing.trigger.name != "slow" || began_ns >= self.saved_until_ns + apart_ns {
                firing.span.start = firing.span.start.max(self.saved_until_ns);
                firing.span.end = firing.span.end.max(firing.span.start);
                self.saved_until_ns = firing.span.end;
                firings.push(firing);
            } else if let Some(last) = firings.last_mut() {
                last.span.end = last.span.end.max(firing.span.end);
                self.saved_until_ns = last.span.end;
            } else {
                self.passed_over.too_soon += u64::from(began_ns >= self.saved_until_ns);
            }
        }
        Ok(firings)
    }

    fn long_steps(
        &mut self,
        span: Range<u64>,
        unfinished: Unfinished,
    ) -> Result<Vec<LongStep>, Error> {
        let excerpt = Excerpt {
            span,
            unfinished,
            processes: None,
            cycle: 1,
        };
        (self.history).analyse(&excerpt, |recording| long_steps::find(&recording))
    }

    fn judge_steps(&mut self, mut due: Vec<(Step, u64)>) -> Result<Vec<(u64, Firing)>, Error> {
        due.sort_by_key(|(step, _)| step.start_ns);
        let mut spans = Vec::from_iter(due.iter().map(|(step, _)| step.start_ns..step.end_ns));
        spans.dedup_by(|next, last| {
            let overlaps = next.start < last.end;
            last.end = if overlaps {
                last.end.max(next.end)
            } else {
                last.end
            };
            overlaps
        });
        let Some((first, last)) = spans.first().zip(spans.last()) else {
            return Ok(Vec::new());
        };
        // The usual steps must outnumber the slow ones, or the median would be one of those.
        let start_ns = self.start_before(first.start, LEAST_BEFORE + due.len());
        let long = self.long_steps(start_ns..last.end, Unfinished::InNoStep)?;
        let mut found = Vec::new();
        for span in spans {
            let is_inside = |step: &&LongStep| span.contains(&step.start_ns.midpoint(step.end_ns));
            match self
                .judge
                .judge(&Vec::from_iter(long.iter().filter(is_inside)), true)
            {
                _ if self.triggers.slow.is_none() => {}
                Verdict::Fault(step, is_first) => {
                    let usual = USUAL_PER_EXTRA * step.extra_ns() as u64 / step.median_ns.max(1);
                    let before = (usual as usize).clamp(LEAST_BEFORE, MOST_BEFORE);
                    let firing = Firing {
                        trigger: self.describe(("slow", "took"), step, is_first),
                        span: self.start_before(span.start, before)..span.end,
                        unfinished: Unfinished::InNoStep,
                    };
                    found.push((span.start, firing));
                }
                Verdict::Routine => self.passed_over.routine += 1,
                Verdict::Noise => self.passed_over.noise += 1,
                Verdict::Usual => {}
            }
        }
        Ok(found)
    }

    fn judge_stall(&mut self, now_ns: u64) -> Result<Option<(u64, Firing)>, Error> {
        let overdue = self.overdue(now_ns, 1.0);
        let Some(first) = overdue.into_iter().min_by_key(|last| last.end_ns) else {
            return Ok(None);
        };
        let silent_ns = now_ns - first.end_ns;
        self.next_stall_check_ns = now_ns + (silent_ns / 2).min(LONGEST_REST_NS);
        let span = self.start_before(first.end_ns, LEAST_BEFORE)..now_ns;
        let long = self.long_steps(span.clone(), Unfinished::Whole)?;
        let unfinished = Vec::from_iter(long.iter().filter(|step| step.end_ns >= now_ns));
        let is_young = self.history.paces[&first.process].usual_ns().is_none();
        let trigger = match self.judge.judge(&unfinished, false) {
            Verdict::Fault(step, is_first) => {
                self.describe(("stall", "has run for"), step, is_first)
            }
            // It has too few steps to compare this one with.
            Verdict::Usual if is_young => {
                let (who, time) = (
                    self.title(first.process, "Rank", "Process"),
                    duration(silent_ns),
                );
                let text = format!("{who} has made no step for {time}.");
                trigger("stall", first.process, Some(first.number + 1), text)
            }
            _ => return Ok(None),
        };
        let stalled = self.overdue(now_ns, 0.5).into_iter();
        (self.stalled_after).extend(stalled.map(|last| (last.process, last.number)));
        let firing = Firing {
            trigger,
            span,
            unfinished: Unfinished::Partial,
        };
        Ok(Some((first.end_ns, firing)))
    }

    fn describe(
        &self,
        (name, verb): (&str, &str),
        step: &LongStep,
        is_first_chore: bool,
    ) -> Trigger {
        let whose = match self.history.paces.len() {
            1 => String::new(),
            _ => format!(" of {}", self.title(step.process, "rank", "process")),
        };
        let (sentence, line) = step.doing.clone().unzip();
        let text = format!(
            "Step {}{whose} {verb} {}, against a median of {}{}.{}",
            step.number,
            duration(step.busy_ns),
            duration(step.median_ns),
            sentence.map_or(String::new(), |doing| format!(": in it, {doing}")),
            if is_first_chore {
                " Later steps like it will fire nothing."
            } else {
                ""
            },
        );
        let (file, line) = line
            .flatten()
            .map(|one| (one.file.to_string(), one.number))
            .unwrap_or_default();
        Trigger {
            file,
            line,
            ..trigger(name, step.process, Some(step.number), text)
        }
    }

    /// Whether `slow` or `stall` has had nothing to go by.
    pub fn lacks_steps(&self) -> bool {
        !self.has_stepped
            && (self.triggers.stall.is_some()
                || self.triggers.slow.is_some() && self.requests.is_empty())
    }

    /// How often the job was slow and nothing was saved, for each reason.
    pub fn passed_over(&self) -> Vec<String> {
        let all = &self.passed_over;
        let reasons = [
            (
                all.routine,
                "for an evaluation or a checkpoint like an earlier one",
            ),
            (all.noise, "for a moment that was not its own doing"),
            (all.too_soon, "just after one that was saved"),
        ];
        let reasons = reasons.into_iter().filter(|(count, _)| *count > 0);
        Vec::from_iter(reasons.map(|(count, why)| format!("{} {why}", counted(count, "time"))))
    }
}

fn trigger(name: &str, process: u32, step: Option<u64>, text: String) -> Trigger {
    Trigger {
        name: name.into(),
        process,
        step,
        text,
        ..Trigger::default()
    }
}
