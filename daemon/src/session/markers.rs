//! A session's step marker: where to look for it, and what to do when it fires.

use std::collections::{BTreeSet, HashSet};
use std::sync::Arc;

use profd_ebpf::Identity;
use profd_trace::model::{Event, Range};
use profd_trace::proto::{self, record::Kind};

use super::output::LateText;
use super::{Reason, Session};
use crate::api::proto::{Ready, record_response::Kind as Response};
use crate::binary::Module;
use crate::process::{Process, Serial};
use crate::steps::{self, Marker, OpenLabel, ProbeId, Probed, Role, Search};

const MOST_SEARCHED: usize = 2048;
const MOST_LABELS: usize = 256;

#[derive(Default)]
pub(super) struct State {
    /// The modules that have been searched, by id.
    searched: HashSet<u64>,
    /// The same, kept open to suggest near matches from until the marker is found.
    unmatched: Vec<Arc<Module>>,
    /// The ids of the modules in which it was found.
    pub found_in: HashSet<u64>,
    labels_seen: BTreeSet<Arc<str>>,
    /// The modules that were there at the start have all been searched.
    pub is_ready: bool,
    is_declared: bool,
}

pub(crate) struct Hit<'a> {
    pub tid: u32,
    pub identity: &'a Identity,
    pub time_ns: u64,
    pub id: ProbeId,
    pub label: &'a str,
}

impl Session {
    /// A function can be called the moment its library is loaded. A PyTorch loop cannot.
    pub(super) fn holds_loads(&self) -> bool {
        let is_missing = self.markers.found_in.is_empty() && !self.plan.is_broad();
        matches!(self.plan.marker, Marker::Symbol(_)) && (self.plan.is_launch() || is_missing)
            || self.tracer.as_ref().is_some_and(|tracer| {
                self.plan.is_launch() || tracer.lacks_a_function() && !self.plan.is_broad()
            })
    }

    /// What to look for in a module that a member has mapped.
    pub fn search_for(&mut self, serial: Serial, module: &Arc<Module>) -> Option<Search> {
        let member = self
            .members
            .get_mut(&serial)
            .filter(|_| self.ending.is_none() && !self.plan.is_background())?;
        if member.is_recorded {
            member.modules.insert(module.id);
            return self.search(module);
        }
        self.holds_loads().then(|| Search {
            session: self.id,
            module: Arc::clone(module),
            marker: None,
            holds_loads: true,
            tracer: None,
        })
    }

    /// None if it has been searched already.
    pub fn search(&mut self, module: &Arc<Module>) -> Option<Search> {
        let state = &mut self.markers;
        state.searched.insert(module.id).then_some(())?;
        let may_need_suggestions =
            matches!(self.plan.marker, Marker::Symbol(_)) && state.found_in.is_empty();
        if may_need_suggestions && state.unmatched.len() < MOST_SEARCHED {
            state.unmatched.push(Arc::clone(module));
        }
        Some(Search {
            session: self.id,
            module: Arc::clone(module),
            marker: Some(self.plan.marker.clone()),
            holds_loads: self.holds_loads(),
            tracer: self.tracer.clone(),
        })
    }

    pub fn probed(&mut self, probed: Probed, now_ns: u64) {
        self.markers.found_in.insert(probed.module);
        self.markers.unmatched.clear();
        match probed.problem {
            Some(problem) if self.plan.schedule.counts_steps() => {
                self.end(now_ns, Reason::Error(problem))
            }
            Some(problem) => self.note("marker_not_probed", || problem),
            None => {}
        }
    }

    pub fn ready(&mut self) {
        self.markers.is_ready = true;
        self.output.respond(Response::Ready(Ready {}));
        self.tell_of_unmet_wishes();
        if self.plan.schedule.counts_steps()
            && !self.plan.is_launch()
            && !self.gpu_marker_may_be_near()
            && self.markers.found_in.is_empty()
        {
            let cause = self.why_no_boundary();
            let patience = std::time::Duration::from_nanos(self.plan.step_timeout_ns);
            self.output.message(Box::new(move || {
                format!(
                    "{}. Waiting up to {patience:?} (--step-timeout) for a library that has it",
                    cause()
                )
            }));
        }
    }

    pub fn probe_fired(&mut self, process: &Process, hit: &Hit) -> Option<()> {
        let member = self
            .members
            .get_mut(&process.serial)
            .filter(|_| self.ending.is_none())?;
        // Two containers' views of one file share its probes, but only its own view counts.
        member
            .modules
            .iter()
            .any(|&module| hit.id.is_of(self.id, module))
            .then_some(())?;
        let name = match (hit.id.role(), &self.plan.marker) {
            (Role::LabelEnter, marker) => {
                let name: Arc<str> = hit.label.into();
                if self.markers.labels_seen.len() < MOST_LABELS {
                    self.markers.labels_seen.insert(Arc::clone(&name));
                }
                member.labels.enter(
                    hit.tid,
                    OpenLabel {
                        name,
                        start_ns: hit.time_ns,
                    },
                );
                matches!(marker, Marker::Label(glob) if glob.matches(hit.label))
                    .then(|| marker.to_string())?
            }
            (Role::LabelExit, marker) => {
                let (label, ends_step) = member.labels.exit(hit.tid)?;
                let pieces = self
                    .running
                    .as_ref()?
                    .cut
                    .pieces(&member.lineage, label.start_ns..hit.time_ns);
                if let Some(((first, place), (last, _))) = pieces.first().zip(pieces.last()) {
                    let range = Range {
                        thread: member
                            .thread(&mut self.ids, &self.output, hit.tid, hit.identity)
                            .id,
                        start_ns: first.start,
                        end_ns: last.end,
                        name: Arc::clone(&label.name),
                        domain: Arc::default(),
                        place: *place,
                    };
                    if !self.output.events(vec![Event::Range(range)]) {
                        *self.counts.entry("ranges_lost").or_default() += 1;
                    }
                }
                (ends_step && marker.closes_step()).then(|| format!("label:{}", label.name))?
            }
            (_, marker) => marker.to_string(),
        };
        member.thread(&mut self.ids, &self.output, hit.tid, hit.identity);
        self.marker_fired(process.serial, name, hit.time_ns)
    }

    pub(super) fn marker_fired(
        &mut self,
        serial: Serial,
        name: String,
        time_ns: u64,
    ) -> Option<()> {
        let member = self.members.get_mut(&serial)?;
        let closes_step = self.plan.marker.closes_step();
        let counts_from_process_start = closes_step && self.plan.is_launch();
        let earlier = member.markers_seen + u64::from(counts_from_process_start);
        member.markers_seen += 1;
        earlier.is_multiple_of(self.plan.step_every).then_some(())?;

        if !std::mem::replace(&mut self.markers.is_declared, true) {
            self.output.record(Kind::Marker(proto::Marker {
                name,
                closes_step,
                counts_from_process_start,
            }));
        }
        self.running
            .as_mut()?
            .cut
            .boundary(&member.lineage, time_ns);
        self.read_resident(serial, time_ns.saturating_sub(1));
        self.schedule_moved(time_ns);
        Some(())
    }

    /// Why the marker has not fired, and what to try.
    pub(super) fn why_no_boundary(&self) -> LateText {
        if let Marker::Gpu(marker) = &self.plan.marker {
            return self.why_no_gpu_marker(marker);
        }
        let marker = self.plan.marker.clone();
        let is_probed = !self.markers.found_in.is_empty();
        let modules = self.markers.unmatched.clone();
        let labels: Vec<String> = self
            .markers
            .labels_seen
            .iter()
            .map(|l| l.to_string())
            .collect();
        let list = |title: &str, names: Vec<String>| match names.is_empty() {
            true => String::new(),
            false => format!("; {title}: {}", names.join(", ")),
        };
        Box::new(move || match &marker {
            Marker::Symbol(_) if is_probed => {
                format!(
                    "{marker} was found, but the target did not call it; it may be inlined where it is used"
                )
            }
            Marker::Symbol(pattern) => format!(
                "{marker} matches no function of the target{}",
                list("near matches", steps::near_matches(pattern, &modules))
            ),
            _ if !is_probed => format!(
                "--step-on {marker} needs PyTorch 2.0 or later, which the target has not loaded; \
                 name a function with --step-on symbol:NAME, or give the schedule in time, such as --active 5s"
            ),
            Marker::Label(glob) => format!(
                "{marker} matches no label that the target opened{}",
                list(
                    "near matches",
                    steps::most_alike(&glob.to_string(), labels.into_iter())
                )
            ),
            Marker::Auto | Marker::Gpu(_) => format!(
                "no PyTorch optimizer took a step; name another marker with --step-on, or give the schedule in time{}",
                list(
                    "these labels were seen",
                    labels
                        .iter()
                        .take(5)
                        .map(|l| format!("label:{l}"))
                        .collect()
                )
            ),
        })
    }
}
