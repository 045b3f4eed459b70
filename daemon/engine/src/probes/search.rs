//! Finds what a session wants probed in each module, once.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use profd_ebpf::{ProbeKind, ProbeSet, Probes};
use profd_frameworks::steps::MarkerKind;
use profd_symbols::{Module, SymbolPattern, Table};

use super::calls::Tracer;
use super::request::{MarkerFound, Need, Sites, Usage};
use crate::steps::{Marker, ProbeId, Role, frameworks};

/// A pattern that matches more is surely too wide, and before Linux 6.6 each is slow to remove.
const MOST_PROBES: usize = 32;
/// The dynamic loader calls this once it has mapped libraries, before their code runs.
const LOADER_HOOK: &str = "_dl_debug_state";

/// A request to search a module, and to probe what is found in one process.
pub(crate) struct Search {
    pub session: u64,
    pub module: Arc<Module>,
    pub need: Need,
    /// None to look only for the dynamic loader.
    pub marker: Option<Marker>,
    pub holds_loads: bool,
    /// Whether this process gets the tracer's probes too.
    pub traces_calls: bool,
    pub tracer: Option<Arc<Tracer>>,
}

/// What a session's searches have found. Modules are given by their ids.
#[derive(Default)]
pub(super) struct Catalog {
    searched: HashSet<u64>,
    searched_for_loader: HashSet<u64>,
    /// In the order in which they must be placed.
    sites: HashMap<u64, Vec<Arc<Sites>>>,
    /// How many functions a `symbol:` marker has matched.
    functions: usize,
}

impl Catalog {
    /// Says whether the marker is in a module that has not been searched before.
    pub fn search(&mut self, probes: &Probes, search: &Search) -> Option<MarkerFound> {
        let module = &search.module;
        if search.holds_loads && probes.can_hold() && self.searched_for_loader.insert(module.id) {
            self.add(loader_sites(module));
        }
        let marker = search.marker.as_ref()?;
        if !self.searched.insert(module.id) {
            return None;
        }
        // Before the marker, which then fires first, so that a call is in the step that it opens.
        if let Some(tracer) = &search.tracer {
            self.add(tracer.search(probes.is_fast(), module));
        }
        let mut unknown_release = None;
        let found = match marker {
            Marker::Auto => {
                let sites = frameworks::sites(module);
                unknown_release = sites.problem;
                Ok(sites.addresses)
            }
            Marker::Label(_) => frameworks::label_sites(module),
            Marker::Symbol(pattern) => self.function_sites(pattern, module),
            Marker::None | Marker::Python(_) | Marker::Gpu(_) => return None,
        };
        if unknown_release.is_none() && found.as_ref().is_ok_and(Vec::is_empty) {
            tracing::debug!(path = &*module.path, %marker, "the marker is not in this file");
            return None;
        }
        let kind = |(_, role): &(u64, Role)| match role {
            Role::LabelExit => Some(MarkerKind::Update),
            Role::Framework { row, .. } => Some(frameworks::step_function(*row)?.kind),
            _ => None,
        };
        let best = found.iter().flatten().filter_map(kind).max();
        let sites = found.and_then(|found| marker_sites(search, &found));
        Some(MarkerFound {
            session: search.session,
            module: module.id,
            best,
            unknown_release,
            problem: sites.map(|sites| self.add(sites)).err(),
        })
    }

    pub fn add(&mut self, found: impl IntoIterator<Item = Sites>) {
        for sites in found {
            let of_module = self.sites.entry(sites.module.id).or_default();
            of_module.push(Arc::new(sites));
        }
    }

    pub fn sites(&self, module: &Module, is_wanted: impl Fn(Usage) -> bool) -> Vec<Arc<Sites>> {
        let all = self.sites.get(&module.id).into_iter().flatten();
        all.filter(|sites| is_wanted(sites.usage))
            .cloned()
            .collect()
    }

    fn function_sites(
        &mut self,
        pattern: &SymbolPattern,
        module: &Module,
    ) -> Result<Vec<(u64, Role)>, String> {
        let addresses = pattern.find_in(module, &[Table::Full, Table::Dynamic]);
        let total = addresses.len() + self.functions;
        if total > MOST_PROBES {
            return Err(format!(
                "symbol:{pattern} matches {total} functions, counting those in {}, and a marker \
                 may match at most {MOST_PROBES}; name the one that is called once a step",
                module.path
            ));
        }
        if !addresses
            .iter()
            .all(|&address| profd_unwind::can_probe(module, address))
        {
            return Err(format!(
                "symbol:{pattern} matches a function in {} that begins with an instruction that \
                 the kernel cannot probe; name its caller instead",
                module.path
            ));
        }
        self.functions = total;
        Ok(addresses
            .into_iter()
            .map(|address| (address, Role::Function))
            .collect())
    }
}

fn loader_sites(module: &Arc<Module>) -> impl Iterator<Item = Sites> {
    let hooks = SymbolPattern::new(LOADER_HOOK).find_in(module, &[Table::Dynamic]);
    hooks.into_iter().filter_map(|address| {
        Some(Sites {
            module: Arc::clone(module),
            set: ProbeSet::of_hold(module.file_offset(address)?),
            usage: Usage::Loader,
            last_address: address,
        })
    })
}

fn marker_sites(search: &Search, found: &[(u64, Role)]) -> Result<Option<Sites>, String> {
    let module = &search.module;
    let site = |&(address, role): &(u64, Role)| {
        let kind = match role {
            _ if frameworks::takes_batch(module, address) => ProbeKind::Batch,
            Role::Function => ProbeKind::Plain,
            Role::Framework { .. } => ProbeKind::Callers,
            Role::LabelExit => ProbeKind::LabelEnd,
            Role::LabelEnter => ProbeKind::Label,
        };
        let offset = module.descriptor().and(module.file_offset(address))?;
        Some((
            offset,
            kind,
            ProbeId::new(search.session, module.id, role).0,
        ))
    };
    let sites: Option<Vec<_>> = found.iter().map(site).collect();
    let sites =
        sites.ok_or_else(|| format!("the marker is in {}, where no probe can go", module.path))?;
    Ok(found.last().map(|&(last_address, _)| Sites {
        module: Arc::clone(module),
        set: ProbeSet::of_markers(&sites),
        usage: Usage::Marker,
        last_address,
    }))
}
