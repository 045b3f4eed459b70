//! A session's step marker: where it has been found, and which events are its firings.

use std::collections::{BTreeSet, HashSet};
use std::ops;
use std::sync::Arc;

use profd_capture::Counter;
use profd_capture::model::{Event, Range};
use profd_ebpf::{Callers, Identity};
use profd_symbols::Module;
use rustc_hash::FxHashMap;

use crate::SECOND;
use crate::collectors::Context;
use crate::members::Member;
use crate::output::{Frames, Output};
use crate::plan::Plan;
use crate::probes::MarkerFound;
use crate::processes::{Process, ProcessKey};
use crate::sources::gpu::MarkerHit;
use crate::steps::{
    Called, Firing, Jitted, Labels, Marker, OpenLabel, ProbeId, PythonMarkerWatcher, Role,
    SearchResults, StepAssigner, Task, WatchpointPool, frameworks,
};

/// Stands for the injection library among the modules in which a marker was found.
pub(super) const INJECTION_LIBRARY: u64 = u64::MAX;
const MOST_LABELS: usize = 256;
const MOST_GPU_NAMES: usize = 4096;
const MOST_UNMATCHED: usize = 2048;
/// How long nothing must have fired for `auto` before Python functions are surveyed as markers.
const BEFORE_SURVEY_NS: u64 = 2 * SECOND;

/// A marker's uprobe was hit.
pub(crate) struct Hit<'a> {
    pub tid: u32,
    pub identity: &'a Identity,
    pub time_ns: u64,
    pub id: ProbeId,
    pub label: &'a str,
    pub callers: Callers,
}

/// What a probe's hit means for the steps.
pub(super) enum Fired {
    /// The marker that the user has named.
    Marker,
    /// Something that `auto` watches, and whether it came inside an optimizer's update.
    Candidate(Firing, bool),
}

#[derive(Default)]
struct ProcessMarkers {
    labels: Labels,
    jitted: Jitted,
}

/// What is known of the marker, from which [`super::advice`] explains why it has not fired.
#[derive(Default)]
pub(super) struct Evidence {
    /// The ids of the modules in which it was found.
    pub found_in: HashSet<u64>,
    /// The modules that were searched for a symbol, kept open to suggest near matches from.
    pub unmatched: Vec<Arc<Module>>,
    /// What was wrong with a framework in which `auto` did not find what it knows.
    pub unknown_release: Option<String>,
    pub labels_seen: BTreeSet<Arc<str>>,
    /// Each domain and name that the injection library has reported, and whether the marker matches it.
    pub gpu_names: FxHashMap<(Arc<str>, Arc<str>), bool>,
    pub python: SearchResults,
    /// A `py:` marker cannot be watched.
    pub python_has_failed: bool,
}

pub(super) struct Markers {
    plan: Arc<Plan>,
    pub evidence: Evidence,
    processes: FxHashMap<ProcessKey, ProcessMarkers>,
    /// Watches a `py:` marker, or surveys for one to suggest.
    pub python: Option<PythonMarkerWatcher>,
    /// The probes are in place, but the first search for a `py:` marker is still awaited.
    pub awaits_python: bool,
    /// The processes that the session began with have all been searched.
    pub is_ready: bool,
    /// The user has been told why no boundary has come.
    pub has_explained: bool,
    /// When anything that `auto` watches last fired.
    pub last_firing_ns: u64,
}

impl Markers {
    pub fn new(plan: Arc<Plan>) -> Self {
        Self {
            plan,
            evidence: Evidence::default(),
            processes: FxHashMap::default(),
            python: None,
            awaits_python: false,
            is_ready: false,
            has_explained: false,
            last_firing_ns: 0,
        }
    }

    pub fn is_found(&self) -> bool {
        !self.evidence.found_in.is_empty()
    }

    /// Whether the member has the marker, or is a rank that may still be importing the function.
    pub fn may_fire_in(&self, member: &Member) -> bool {
        let python = (self.python.as_ref()).and_then(|watcher| watcher.has_match(member.pid()));
        (self.evidence.found_in.iter()).any(|id| member.modules.contains(id))
            || python.is_some_and(|has_match| has_match || member.lineage.rank.is_some())
    }

    /// A module is being searched for the first time.
    pub fn searching(&mut self, module: &Arc<Module>) {
        if matches!(self.plan.marker, Marker::Symbol(_))
            && !self.is_found()
            && self.evidence.unmatched.len() < MOST_UNMATCHED
        {
            self.evidence.unmatched.push(Arc::clone(module));
        }
    }

    /// An error ends the session.
    pub fn found(&mut self, output: &mut Output, found: MarkerFound) -> Result<(), String> {
        let evidence = &mut self.evidence;
        if found.unknown_release.is_none() || found.best.is_some() {
            evidence.found_in.insert(found.module);
        }
        evidence.unmatched.clear();
        if let Some(problem) = found.unknown_release {
            output.note("framework_unknown", || problem.clone());
            evidence.unknown_release = Some(problem);
        }
        (found.problem).map_or(Ok(()), |problem| self.failed(output, problem))
    }

    /// The marker cannot be watched. That is an error only if the schedule counts steps.
    pub fn failed(&self, output: &mut Output, problem: String) -> Result<(), String> {
        if self.plan.schedule.counts_steps() {
            return Err(problem);
        }
        output.note("marker_not_probed", || problem);
        Ok(())
    }

    pub fn library_connected(&mut self, member: &mut Member) {
        if matches!(self.plan.marker, Marker::Gpu(_)) {
            member.modules.insert(INJECTION_LIBRARY);
            self.evidence.found_in.insert(INJECTION_LIBRARY);
        }
    }

    /// Follows a hit in a recorded member, and writes the label's range if one has closed.
    pub fn probe_hit(
        &mut self,
        context: &mut Context,
        process: &Process,
        hit: &Hit,
    ) -> Option<Fired> {
        let own = self.processes.entry(process.key).or_default();
        let firing = match hit.id.role() {
            Role::Function => return Some(Fired::Marker),
            Role::LabelEnter => {
                let name: Arc<str> = hit.label.into();
                if self.evidence.labels_seen.len() < MOST_LABELS {
                    self.evidence.labels_seen.insert(Arc::clone(&name));
                }
                own.labels.enter(
                    hit.tid,
                    OpenLabel {
                        name,
                        start_ns: hit.time_ns,
                        callers: hit.callers,
                    },
                );
                let is_marker =
                    matches!(&self.plan.marker, Marker::Label(glob) if glob.matches(hit.label));
                return is_marker.then_some(Fired::Marker);
            }
            Role::LabelExit => {
                let (label, source) = own.labels.exit(hit.tid, hit.callers.has_raised)?;
                write_range(context, process.key, &label, hit);
                Firing {
                    source: source.filter(|_| self.plan.marker.is_auto())?,
                    time_ns: hit.time_ns,
                    tid: hit.tid,
                    name: format!("label:{}", label.name).into(),
                }
            }
            Role::Framework { row, function } => frameworks::firing(
                (row, function),
                &hit.callers,
                (process, hit.tid),
                &mut own.jitted,
                hit.time_ns,
            )?,
        };
        self.last_firing_ns = hit.time_ns;
        Some(Fired::Candidate(firing, own.labels.is_in_update(hit.tid)))
    }

    /// Whether a range, kernel or graph that the injection library reports is the marker.
    pub fn is_gpu_marker(&mut self, hit: &MarkerHit) -> bool {
        let Marker::Gpu(marker) = &self.plan.marker else {
            return false;
        };
        let (known, name) = (
            &mut self.evidence.gpu_names,
            (hit.domain.clone(), hit.name.clone()),
        );
        if known.len() == MOST_GPU_NAMES {
            known.clear();
        }
        let matches = known.get(&name).copied();
        matches.or_else(|| {
            marker
                .matches(hit)
                .inspect(|&matches| _ = known.insert(name, matches))
        }) == Some(true)
    }

    /// Counts a call of a watched Python function, and gives it if it is the marker.
    pub fn python_marker(
        &self,
        key: ProcessKey,
        code: u64,
        time_ns: u64,
    ) -> Option<(&PythonMarkerWatcher, Called)> {
        let watcher = self.python.as_ref()?;
        let called = watcher
            .called(key, code, time_ns)
            .filter(|_| !self.plan.marker.is_auto())?;
        Some((watcher, called))
    }

    pub fn thread_ended(&mut self, key: ProcessKey, tid: u32) {
        if let Some(process) = self.processes.get_mut(&key) {
            process.labels.forget(tid);
        }
    }

    pub fn program_ended(&mut self, key: ProcessKey) {
        self.processes.remove(&key);
        if let Some(watcher) = &self.python {
            watcher.remove(key);
        }
    }

    /// Starts or ends the watcher of Python functions, as it is needed.
    pub fn update_python(&mut self, pool: &WatchpointPool, silent_ns: u64) -> Result<(), String> {
        let task = match &self.plan.marker {
            Marker::Python(pattern) if !self.evidence.python_has_failed => {
                Task::Watch(pattern.clone())
            }
            Marker::Auto if silent_ns >= BEFORE_SURVEY_NS => Task::Survey,
            _ => {
                self.python = None;
                return Ok(());
            }
        };
        if self.python.is_none() {
            let started = PythonMarkerWatcher::start(pool.clone(), task);
            self.python = Some(started.map_err(|error| format!("cannot start a thread: {error}"))?);
        }
        Ok(())
    }

    /// Takes what the watcher of Python functions has found. An error ends the session.
    pub fn poll_python(&mut self, output: &mut Output) -> Result<(), String> {
        let Some(results) = self.python.as_ref().map(PythonMarkerWatcher::results) else {
            return Ok(());
        };
        let is_survey = self.plan.marker.is_auto();
        self.has_explained &= !(is_survey && results.has_other_suggestions(&self.evidence.python));
        let problem = results.problem.clone().filter(|_| !is_survey);
        self.evidence.python = results;
        self.evidence.python_has_failed |= problem.is_some();
        problem.map_or(Ok(()), |problem| self.failed(output, problem))
    }

    /// Call this once the first probes are in place. Returns false while a search is still awaited.
    pub fn become_ready(&mut self) -> bool {
        let watcher = (self.python.as_ref()).filter(|_| !self.evidence.python_has_failed);
        self.awaits_python = watcher.is_some_and(|watcher| {
            let has_searched = watcher.has_searched();
            self.evidence.python = watcher.results();
            !has_searched || self.evidence.python.problem.is_some()
        });
        self.is_ready |= !self.awaits_python;
        !self.awaits_python
    }

    /// For how long a schedule that awaits its first boundary has seen nothing that could become one.
    pub fn silent_ns(&self, steps: Option<&StepAssigner>, start_ns: u64, now_ns: u64) -> u64 {
        let is_waiting = self.is_ready
            && self.plan.schedule.counts_steps()
            && steps.is_some_and(|steps| steps.last_boundary_ns.is_none());
        match is_waiting {
            true => now_ns.saturating_sub(start_ns.max(self.last_firing_ns)),
            false => 0,
        }
    }
}

fn write_range(context: &mut Context, key: ProcessKey, label: &OpenLabel, end: &Hit) {
    if let (Some(steps), Some(member)) = (context.steps, context.members.recorded(key))
        && let Some(kept) = steps.assign_whole(&member.lineage, label.start_ns..end.time_ns)
    {
        let thread = member.thread(context.output, end.tid, end.identity);
        let name = Arc::clone(&label.name);
        let build = move |span: ops::Range<u64>, place| {
            Event::Range(Range {
                thread,
                start_ns: span.start,
                end_ns: span.end,
                name,
                domain: Arc::default(),
                place,
            })
        };
        if context.output.span(kept, Frames::None, build).is_err() {
            context.output.count(Counter::RangesLost, 1);
        }
    }
}
