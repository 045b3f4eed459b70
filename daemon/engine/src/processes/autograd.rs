//! Finds where the threads of a process keep their place in PyTorch's autograd.

use profd_ebpf::AutogradPlaces;
use profd_frameworks::known::pytorch::AUTOGRAD_VARIABLES;
use profd_unwind::Memory;

use super::{LiveMemory, Process};

/// The library's symbols are still being read, or the loader has not relocated it yet.
pub(crate) struct NotYet;

/// All 0 for a process that has no PyTorch, or one without a symbol table.
pub(crate) fn places(process: &Process) -> Result<AutogradPlaces, NotYet> {
    let Some((module, bias)) = &process.image.autograd else {
        return Ok(AutogradPlaces::default());
    };
    let locals = module.thread_locals().ok_or(NotYet)?;
    let [counter, node] = AUTOGRAD_VARIABLES.map(|part| {
        // A variable's guard has the same name, with this in front.
        let is_it = |name: &str| name.contains(part) && !name.starts_with("_ZGV");
        let found = locals.variables.iter().find(|(name, _)| is_it(name));
        found.map(|&(_, offset)| offset)
    });
    let memory = LiveMemory(process.info.pid);
    let id = (locals.id_address).and_then(|address| memory.word(address.wrapping_add(*bias)));
    match (id, counter, node) {
        (Some(0), ..) => Err(NotYet),
        (Some(module), Some(counter), Some(node)) => Ok(AutogradPlaces {
            module,
            counter,
            node,
        }),
        found => {
            tracing::debug!(
                path = &*module.path,
                ?found,
                "cannot find autograd's variables"
            );
            Ok(AutogradPlaces::default())
        }
    }
}
