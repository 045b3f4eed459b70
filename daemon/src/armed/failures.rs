//! The triggers `exit` and `memory`.

use std::collections::{BTreeMap, BTreeSet};

use profd_analysis::history::{History, Pace, Unfinished};
use profd_analysis::memory::ending;
use profd_analysis::units::{bytes, percent};
use profd_capture::proto::{Exit, Process};
use profd_engine::SECOND;
use profd_engine::processes::MemoryLimits;

use super::firing::{Firing, LEAST_BEFORE, title, trigger};
use super::triggers::Triggers;

/// What is saved before the event, at the least.
const BEFORE_NS: u64 = 2 * SECOND;
/// When one rank fails, its launcher ends the others.
const SAME_FAILURE_NS: u64 = 60 * SECOND;
/// After it has fired, memory must fall by this share of the limit before it can fire again.
const MEMORY_MARGIN: f64 = 0.05;

#[derive(Default)]
pub(super) struct Failures {
    triggers: Triggers,
    /// The pids that the user has named.
    pub targets: BTreeSet<u32>,
    /// By cgroup.
    limits: BTreeMap<String, MemoryLimits>,
    is_memory_high: bool,
    failed_ns: Option<u64>,
    pub firings: Vec<Firing>,
}

impl Failures {
    pub fn new(triggers: Triggers) -> Self {
        Self {
            triggers,
            ..Self::default()
        }
    }

    /// Whether it is the job itself. Its helpers may fail as they like.
    fn matters(&self, history: &History, process: &Process) -> bool {
        let is_python = |one: &Process| !one.python_version.is_empty();
        let is_outermost = || {
            !(history.processes.values()).any(|one| one.pid == process.parent_pid && is_python(one))
        };
        history.paces.contains_key(&process.id)
            || history.servers.contains(&process.id)
            || self.targets.contains(&process.pid)
            // A pod or a cgroup names no process, and may fail before its first step.
            || self.targets.is_empty() && is_python(process) && is_outermost()
    }

    /// Call this before the history has the exit.
    pub fn observe(&mut self, history: &History, exit: Exit) {
        if exit.signal == 0 && exit.exit_code == 0 {
            return;
        }
        let is_news = (self.failed_ns).is_none_or(|ns| exit.time_ns > ns + SAME_FAILURE_NS);
        let process = history.processes.get(&exit.process);
        if self.triggers.exit && is_news && process.is_some_and(|one| self.matters(history, one)) {
            self.failed_ns = Some(exit.time_ns);
            self.fire(
                history,
                ("exit", exit.process),
                &ending(&exit),
                exit.time_ns,
            );
        }
    }

    pub fn check_memory(&mut self, history: &History, now_ns: u64) {
        let Some(share) = self.triggers.memory else {
            return;
        };
        let live = (history.processes.values()).filter(|one| !history.exits.contains_key(&one.id));
        let watched = live.filter(|one| self.matters(history, one));
        // Of those that share a cgroup, the last is the least likely to be a launcher.
        let by_cgroup = BTreeMap::from_iter(watched.map(|one| (&one.cgroup, one)));
        (self.limits).retain(|cgroup, _| by_cgroup.contains_key(cgroup));
        let fullest = by_cgroup.into_iter().filter_map(|(cgroup, process)| {
            let limits = self.limits.entry(cgroup.clone());
            Some((
                process.id,
                limits
                    .or_insert_with(|| MemoryLimits::of(process.pid))
                    .fullest()?,
            ))
        });
        let Some((id, usage)) = fullest.max_by(|a, b| a.1.share().total_cmp(&b.1.share())) else {
            return;
        };
        if usage.share() >= share && !std::mem::replace(&mut self.is_memory_high, true) {
            let what = format!(
                "had {} of its {} {} in use ({})",
                bytes(usage.used_bytes),
                if usage.is_of_host {
                    "host's"
                } else {
                    "cgroup's"
                },
                bytes(usage.limit_bytes),
                percent(usage.used_bytes, usage.limit_bytes),
            );
            self.fire(history, ("memory", id), &what, now_ns);
        }
        self.is_memory_high &= usage.share() > share - MEMORY_MARGIN;
    }

    fn fire(&mut self, history: &History, (name, process): (&str, u32), what: &str, time_ns: u64) {
        let last = history.paces.get(&process).map(Pace::last);
        let step = last.map(|last| last.number + u64::from(!last.partial));
        let during = step.map_or(String::new(), |step| format!(" in step {step}"));
        let mut text = format!("{} {what}{during}.", title(history, process));
        text[..1].make_ascii_uppercase();
        self.firings.push(Firing {
            trigger: trigger(name, process, step, text),
            span: time_ns..time_ns,
            from_ns: (history.start_before(time_ns, LEAST_BEFORE))
                .min(time_ns.saturating_sub(BEFORE_NS)),
            unfinished: Unfinished::Partial,
            is_first_chore: false,
        });
    }
}
