//! Finds the rows that only repeat the change of a phase, as an optimizer's operators do once it is
//! fused.

use profd_frameworks::cause::Phase;

use super::rows::{Change, Kind};

/// A row is within a phase that has this share of its change.
const NEARLY_ALL: f64 = 0.8;

pub fn fold(changes: &mut [Change]) {
    let phase_rows = changes.iter().filter(|one| one.is_real());
    let phase_rows = phase_rows.filter(|one| matches!(one.kind, Kind::Phase | Kind::GpuPhase));
    let phase_rows = Vec::from_iter(phase_rows.map(|one| (one.kind, one.name.clone(), one.ns())));
    for row in changes.iter_mut().filter(|one| one.is_real()) {
        let kind = match row.kind {
            Kind::Function | Kind::Operator => Kind::Phase,
            Kind::Kernel => Kind::GpuPhase,
            _ => continue,
        };
        let holds = |&&(phase, name): &&(Phase, &str)| {
            let whole = phase_rows.iter().find(|one| one.0 == kind && one.1 == name);
            // An operator that has most of a phase's change is the news, and so is the user's function.
            let is_detail = |whole_ns: f64| match phase {
                Phase::Optimizer => true,
                Phase::Other => false,
                _ => row.kind != Kind::Function && row.ns().abs() < whole_ns.abs() / 2.0,
            };
            row.by_phase[phase as usize] / row.ns() >= NEARLY_ALL
                && whole.is_some_and(|whole| is_detail(whole.2))
        };
        row.within = Phase::ALL.iter().find(holds).map(|&(_, name)| name);
    }
}
