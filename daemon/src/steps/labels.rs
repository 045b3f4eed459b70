//! Follows one process's `record_function` ranges, and picks the optimizer that ends its steps.

use std::sync::Arc;

use rustc_hash::FxHashMap;

use super::pytorch::OPTIMIZER_STEP;

/// Ranges that are never closed must not pile up.
const DEEPEST: usize = 256;

pub(crate) struct OpenLabel {
    pub name: Arc<str>,
    pub start_ns: u64,
}

#[derive(Default)]
pub(crate) struct Labels {
    /// By thread, outermost first.
    open: FxHashMap<u32, Vec<OpenLabel>>,
    optimizer: Option<Arc<str>>,
}

impl Labels {
    pub fn enter(&mut self, tid: u32, label: OpenLabel) {
        let open = self.open.entry(tid).or_default();
        if open.len() == DEEPEST {
            open.remove(0);
        }
        open.push(label);
    }

    /// The range that has closed, and whether that ends a training step. None for a range that
    /// opened before the recording.
    pub fn exit(&mut self, tid: u32) -> Option<(OpenLabel, bool)> {
        let open = self.open.get_mut(&tid)?;
        let label = open.pop()?;
        let is_step = |label: &OpenLabel| label.name.starts_with(OPTIMIZER_STEP);
        if !is_step(&label) {
            return Some((label, false));
        }
        let Some(outer) = open.iter().find(|outer| is_step(outer)) else {
            // With several optimizers, the first one seen is the one that counts.
            let ends_step = *self
                .optimizer
                .get_or_insert_with(|| Arc::clone(&label.name))
                == label.name;
            return Some((label, ends_step));
        };
        // A recording that began inside a wrapping optimizer took the inner one for the outermost.
        if self.optimizer.as_ref() == Some(&label.name) {
            self.optimizer = Some(Arc::clone(&outer.name));
        }
        Some((label, false))
    }

    pub fn forget(&mut self, tid: u32) {
        self.open.remove(&tid);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A letter opens the step of the optimizer of that name, `-` another label, and `)` closes.
    /// Returns the optimizers that ended a step.
    fn boundaries(script: &str) -> String {
        let mut labels = Labels::default();
        let mut ends = String::new();
        for action in script.chars() {
            let name = match action {
                ')' => {
                    let closed = labels.exit(1).filter(|(_, ends_step)| *ends_step);
                    ends.extend(closed.and_then(|(label, _)| label.name.chars().last()));
                    continue;
                }
                '-' => "forward".to_owned(),
                optimizer => format!("{OPTIMIZER_STEP}{optimizer}"),
            };
            labels.enter(
                1,
                OpenLabel {
                    name: name.into(),
                    start_ns: 0,
                },
            );
        }
        ends
    }

    #[test]
    fn each_iteration_gives_one_boundary() {
        assert_eq!(boundaries("-)a-))-)a-))"), "aa");
        assert_eq!(boundaries("a)b)a)b)"), "aa");
        assert_eq!(boundaries("wa))wa))"), "ww");
        assert_eq!(boundaries("aa))aa))"), "aa");
        assert_eq!(boundaries("a))wa))wa))"), "aww");
    }
}
