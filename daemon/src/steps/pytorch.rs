//! PyTorch's `record_function`, which runs for every label even with no profiler on.

use super::{Role, SymbolPattern};
use crate::binary::{Module, Table};

/// Optimizers wrap their `step()` in a label that starts with this.
pub(super) const OPTIMIZER_STEP: &str = "Optimizer.step#";
const ENTER: &str = "torch::autograd::profiler::record_function_enter_new";
const EXIT: &str = "torch::autograd::profiler::record_function_exit_new";

/// The addresses to probe in `module`, if it is libtorch.
pub(super) fn sites(module: &Module) -> Result<Vec<(u64, Role)>, String> {
    let enters = SymbolPattern::new(ENTER).find_in(module, &[Table::Dynamic]);
    if enters.is_empty() {
        return Ok(Vec::new());
    }
    let exits = SymbolPattern::new(EXIT).find_in(module, &[Table::Full, Table::Dynamic]);
    if exits.is_empty() {
        return Err(format!(
            "{} has been stripped of {EXIT}, so profd cannot follow PyTorch's labels; \
             use an official build, or --step-on symbol:torch::autograd::Engine::execute",
            module.path
        ));
    }
    // Exits go in first: an exit without its entry is ignored, but an entry would stay open.
    let exits = exits.into_iter().map(|address| (address, Role::LabelExit));
    Ok(exits
        .chain(enters.into_iter().map(|at| (at, Role::LabelEnter)))
        .collect())
}
