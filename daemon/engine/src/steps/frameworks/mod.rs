//! Finds the native functions that show the frameworks' steps, and reads their calls.

mod jax;
mod pytorch;

use profd_ebpf::Callers;
use profd_frameworks::Framework;
use profd_frameworks::known::FRAMEWORKS;
use profd_frameworks::steps::{Binary, Identity, Lookup, StepFunction, Symbol};
use profd_symbols::{Module, SymbolPattern, Table};

pub(crate) use self::jax::Jitted;
pub(crate) use self::pytorch::label_sites;
use super::{Firing, MarkerSource, Role};
use crate::processes::{LiveMemory, Process};

/// The most addresses of one step function in one file. Probing more of a model's operators would
/// slow it.
const MOST_FUNCTIONS: u8 = 32;

fn step_functions() -> impl Iterator<Item = (&'static Framework, &'static StepFunction)> {
    (FRAMEWORKS.iter()).flat_map(|&owner| owner.step_functions.iter().map(move |one| (owner, one)))
}

/// The one that a probe's `Role::Framework` names.
pub(crate) fn step_function(row: u8) -> Option<&'static StepFunction> {
    step_functions().nth(row.into()).map(|(_, one)| one)
}

/// Whether the step function is a server's.
pub(crate) fn serves(row: u8) -> bool {
    (step_functions().nth(row.into())).is_some_and(|(framework, _)| framework.serves)
}

/// Whether the function at this address is one whose batch a probe can read.
pub(crate) fn takes_batch(module: &Module, address: u64) -> bool {
    step_functions().any(|(framework, function)| match function.lookup {
        Lookup::Exported(name) if function.takes_batch && holds_steps(framework, module) => {
            (SymbolPattern::new(name).find_in(module, &[Table::Dynamic])).contains(&address)
        }
        _ => false,
    })
}

fn holds_steps(framework: &Framework, module: &Module) -> bool {
    let file = module.path.rsplit('/').next().unwrap_or_default();
    (framework.step_libraries.iter()).any(|name| file.starts_with(name))
}

/// What a call of a step function stands for. None if it is part of another's work.
pub(crate) fn firing(
    (row, function): (u8, u8),
    callers: &Callers,
    (process, tid): (&Process, u32),
    jitted: &mut Jitted,
    time_ns: u64,
) -> Option<Firing> {
    let called = step_function(row).filter(|_| !callers.is_nested)?;
    let identity = match called.identity {
        Identity::None => 0,
        Identity::Site => callers.site,
        Identity::FirstArgument | Identity::Jitted => callers.argument,
        Identity::Function => function.into(),
    };
    let layout = process.python().and_then(|(python, _)| python.layout);
    let name = match (called.identity, layout, &called.lookup) {
        (Identity::Jitted, Some(layout), _) => jitted.name(&LiveMemory(tid), &layout, identity)?,
        (.., Lookup::Exported(name) | Lookup::Named(name)) if called.title.is_empty() => {
            format!("symbol:{name}").into()
        }
        _ => called.title.into(),
    };
    let kind = called.kind;
    Some(Firing {
        source: MarkerSource { kind, identity },
        time_ns,
        tid,
        name,
    })
}

struct Searched<'a>(&'a Module);

impl Binary for Searched<'_> {
    fn path(&self) -> &str {
        &self.0.path
    }

    fn symbols(&self, text: &str, exported: bool) -> Vec<Symbol> {
        let table = if exported {
            Table::Dynamic
        } else {
            Table::Full
        };
        let found = self.0.search(table, text).into_iter();
        Vec::from_iter(found.map(|(symbol, name)| Symbol {
            name,
            address: symbol.address,
            is_code: symbol.is_code,
        }))
    }

    fn callers_of(&self, glob: &str) -> Vec<u64> {
        let callees = SymbolPattern::new(glob).find_in(self.0, &[Table::Dynamic]);
        Vec::from_iter(callees.iter().flat_map(|&callee| self.0.callers_of(callee)))
    }
}

/// What `--step-on auto` can watch in a module.
#[derive(Default)]
pub(crate) struct Sites {
    pub addresses: Vec<(u64, Role)>,
    /// It is a framework's, but lacks what profd looks for there.
    pub problem: Option<String>,
}

pub(crate) fn sites(module: &Module) -> Sites {
    let owns = |framework: &Framework| holds_steps(framework, module);
    let named = |name, table| SymbolPattern::new(name).find_in(module, &[table]);
    let mut sites = Sites::default();
    match label_sites(module) {
        Ok(addresses) => sites.addresses = addresses,
        Err(problem) => sites.problem = Some(problem),
    }
    for (row, (framework, function)) in (0..).zip(step_functions()) {
        let found = match function.lookup {
            Lookup::InAnyFile(find) => find(&Searched(module)),
            _ if !owns(framework) => continue,
            Lookup::Found(find) => find(&Searched(module)),
            Lookup::Exported(name) => named(name, Table::Dynamic),
            Lookup::Named(name) => Some(named(name, Table::Dynamic))
                .filter(|found| !found.is_empty())
                .unwrap_or_else(|| named(name, Table::Full)),
        };
        let roles = (0..MOST_FUNCTIONS).map(|function| Role::Framework { row, function });
        sites.addresses.extend(found.into_iter().zip(roles));
    }
    let owner = FRAMEWORKS.iter().find(|framework| owns(framework));
    if let Some(Framework { name, releases, .. }) = owner.filter(|_| sites.addresses.is_empty()) {
        sites.problem = Some(format!(
            "{} is of a release or build of {name} in which profd finds no steps (it knows {releases}); \
             use --step-on py:NAME or symbol:NAME",
            module.path
        ));
    }
    sites
}
