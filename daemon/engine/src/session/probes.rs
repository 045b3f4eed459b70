//! A session's uprobes: what its processes need, and what follows when probes come late.

use std::collections::HashSet;
use std::sync::Arc;

use profd_capture::Counter;
use profd_ebpf::MOST_HELD_NS;
use profd_frameworks::known;
use profd_symbols::Module;

use super::markers::Markers;
use crate::collectors::Context;
use crate::output::Output;
use crate::plan::{Plan, Scope};
use crate::probes::calls::Tracer;
use crate::probes::{Need, ProbeGap, Search, Usage};
use crate::processes::ProcessKey;
use crate::steps::{Lineage, Marker};
use crate::{MILLISECOND, SECOND};

/// How long a session that has ended waits to hear of late probes.
const LAST_REPORTS_NS: u64 = SECOND;
/// A framework that is not called this soon after its probes came was still being imported.
const IMPORTING_NS: u64 = 100 * MILLISECOND;

/// A short job can end before the prober has said that its probes were late.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum LastReports {
    NotAskedFor,
    AwaitedUntil(u64),
    Done,
}

pub(super) struct Probes {
    session: u64,
    plan: Arc<Plan>,
    tracer: Option<Arc<Tracer>>,
    /// The programs on the command line of `run`.
    pub launch_programs: Vec<Arc<Module>>,
    /// The ids of the modules that have been searched.
    searched: HashSet<u64>,
    /// A member has a framework whose operators are probed unasked.
    has_traced_framework: bool,
    /// For how long the job has waited for probes in all.
    held_ns: u64,
    /// A framework's probes that came after it was loaded, but perhaps before it was used.
    maybe_late: Vec<ProbeGap>,
    /// How many requests for probes still count on the dynamic loader to hold their process.
    pub guarded_requests: u32,
    pub last_reports: LastReports,
}

impl Probes {
    pub fn new(session: u64, plan: Arc<Plan>, tracer: Option<Arc<Tracer>>) -> Self {
        Self {
            session,
            plan,
            tracer,
            launch_programs: Vec::new(),
            searched: HashSet::new(),
            has_traced_framework: false,
            held_ns: 0,
            maybe_late: Vec::new(),
            guarded_requests: 0,
            last_reports: LastReports::NotAskedFor,
        }
    }

    /// Whether threads should wait in the dynamic loader until new libraries have been probed. A
    /// function can be called the moment its library is loaded, and so can a compiled model.
    pub fn holds_loads(&self, markers: &Markers) -> bool {
        let (plan, is_job) = (&self.plan, !self.plan.scope.is_system_wide());
        let is_missing = !markers.is_found() && is_job;
        matches!(plan.marker, Marker::Symbol(_)) && (plan.is_launch() || is_missing)
            || self.tracer.as_ref().is_some_and(|tracer| {
                // Once a job has shown another framework, it is not held for models of TVM's.
                let may_call_at_once =
                    is_missing || self.has_traced_framework || plan.traces_functions();
                plan.is_launch() && may_call_at_once || tracer.lacks_a_function() && is_job
            })
    }

    pub fn has_any(&self, markers: &Markers) -> bool {
        self.holds_loads(markers)
            || markers.is_found()
            || (self.tracer.as_ref()).is_some_and(|tracer| tracer.has_sites())
    }

    /// Holding new processes costs every system call on the machine a little, so it is done only
    /// where a first call counts, or where a child must not meet its parent's breakpoints.
    pub fn holds_starts(&self, markers: &Markers) -> bool {
        self.has_any(markers)
            && !matches!(self.plan.scope, Scope::All)
            && (self.needs_first_calls() || !self.plan.follows_children)
    }

    /// Whether the session reports exact counts of calls.
    pub fn counts_calls(&self) -> bool {
        (self.plan.collectors.calls.as_ref()).is_some_and(|calls| {
            calls.shapes
                || calls.allocations
                || !calls.patterns.is_empty()
                || self.has_traced_framework
        })
    }

    fn needs_first_calls(&self) -> bool {
        self.plan.names_functions() || self.counts_calls()
    }

    /// A search of a module for all that the session probes.
    pub fn search(&mut self, markers: &mut Markers, module: &Arc<Module>, need: Need) -> Search {
        if self.searched.insert(module.id) {
            self.has_traced_framework |=
                known::owners_of(&module.path).any(|one| one.is_always_traced);
            markers.searching(module);
        }
        Search {
            marker: Some(self.plan.marker.clone()),
            traces_calls: true,
            tracer: self.tracer.clone(),
            ..self.search_for_loader(markers, module, need)
        }
    }

    /// A search of a module for the dynamic loader alone.
    pub fn search_for_loader(&self, markers: &Markers, module: &Arc<Module>, need: Need) -> Search {
        Search {
            session: self.session,
            module: Arc::clone(module),
            need,
            marker: None,
            traces_calls: false,
            holds_loads: self.holds_loads(markers),
            tracer: None,
        }
    }

    pub fn may_be_held(&self) -> bool {
        self.held_ns < MOST_HELD_NS
    }

    /// Takes the time for which the job has been held so far.
    pub fn was_held(&mut self, output: &mut Output, held_ns: u64) {
        let more_ns = held_ns.saturating_sub(self.held_ns);
        self.held_ns += more_ns;
        output.count(Counter::JobHeldNs, more_ns);
        if more_ns > 0 && !self.may_be_held() {
            output.note("job_held", || {
                "the job was held for 1 s in all while probes were placed, which is the limit, and \
                 that time is part of its steps or its start. After that it did not wait for them"
                    .into()
            });
        }
    }

    /// Tells the user if steps or calls were missed in the gap. `has_failed` if the probes never
    /// came, and `start_ns` is when the session's clock started.
    pub fn gap(&mut self, context: &mut Context, late: ProbeGap, has_failed: bool, start_ns: u64) {
        let was_held = late.was_guarded && self.may_be_held();
        let Some(steps) = context.steps.filter(|_| !was_held || has_failed) else {
            return;
        };
        let module = &late.sites.module.path;
        match late.sites.usage {
            Usage::Marker if self.plan.names_functions() && late.gap.start >= start_ns => {
                context.output.note("probed_late", || {
                    format!(
                        "a process ran before the marker in {module} was probed in it, so its first \
                         steps may have been missed, and the later ones numbered too low"
                    )
                })
            }
            Usage::Calls { .. } => {
                // The process may have gone, so this asks whether anything was being kept.
                let anyone = Lineage { ids: [0].into(), ..Lineage::default() };
                if steps.split(&anyone, late.gap.clone()).next().is_none() { return; }
                let may_be_importing = late.need.is_load && !has_failed && !self.plan.traces_functions() && !self.has_traced_framework;
                match may_be_importing {
                    true => self.maybe_late.push(late),
                    false => note_missed_calls(context.output, &late),
                }
            }
            _ => {}
        }
    }

    /// Decides, of each framework that was probed late, whether it was in use by then.
    pub fn judge_late_frameworks(
        &mut self,
        context: &mut Context,
        first_call_ns: impl Fn(ProcessKey) -> Option<u64>,
        now_ns: u64,
    ) {
        let due_ns = |late: &ProbeGap| late.gap.end + IMPORTING_NS;
        for late in self.maybe_late.extract_if(.., |late| due_ns(late) < now_ns) {
            let member =
                (context.members.by_key.iter()).find(|(_, member)| member.pid() == late.need.pid);
            let is_soon = |first_ns| first_ns <= due_ns(&late);
            if member.is_none_or(|(&key, _)| first_call_ns(key).is_some_and(is_soon)) {
                note_missed_calls(context.output, &late);
            }
        }
    }

    /// For a session that has ended. This is true once, if the prober's last reports should be asked for.
    pub fn wants_last_reports(&mut self, now_ns: u64) -> bool {
        match self.last_reports {
            LastReports::NotAskedFor if self.needs_first_calls() => {
                self.last_reports = LastReports::AwaitedUntil(now_ns + LAST_REPORTS_NS);
                return true;
            }
            LastReports::AwaitedUntil(due_ns) if now_ns > due_ns => {
                self.last_reports = LastReports::Done
            }
            _ => {}
        }
        false
    }
}

fn note_missed_calls(output: &mut Output, late: &ProbeGap) {
    output.count(Counter::ProbesPlacedLate, late.sites.set.count() as u64);
    output.note("calls_probed_late", || {
            format!(
                "a process ran before the functions in {} were probed in it, so its first calls \
                 may be missing and counts are not exact; start the active phase later, as with --wait",
                late.sites.module.path
            )
        });
}
