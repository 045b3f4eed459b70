//! Gives each model one name in all processes, whichever of its calls each of them showed first.

use std::collections::BTreeMap;

use profd_capture::model::{FrameKind, Stack};
use profd_frameworks::layers::{Layer, is_layer};
use rustc_hash::FxHashMap;

/// The lines of the Python frames that lead to a call.
type Lines = Vec<u32>;

#[derive(Default)]
pub(super) struct Models {
    /// By process, each model with the earliest place in the code that calls it.
    calls: FxHashMap<u32, BTreeMap<String, Lines>>,
    /// By process and the last part of its path, each layer of an imported trace.
    parts: FxHashMap<(u32, String), Layer>,
}

impl Models {
    /// `first` is the outermost layer of a stack of the forward pass.
    pub fn see_call(&mut self, process: u32, first: &Layer, stack: &Stack) {
        let callers = stack.iter().take_while(|frame| !is_layer(frame));
        let lines = (callers.filter(|one| one.kind == FrameKind::Python)).map(|one| one.line);
        let calls = self.calls.entry(process).or_default();
        let earliest = calls.get(&first.model);
        if earliest.is_none_or(|known| lines.clone().lt(known.iter().copied())) {
            calls.insert(first.model.clone(), lines.collect());
        }
    }

    pub fn see(&mut self, process: u32, chain: &[Layer]) {
        for layer in chain {
            let last = layer.path.rsplit('.').next().unwrap_or_default();
            let number = (last.strip_prefix(&layer.class)).and_then(|rest| rest.strip_prefix('_'));
            if number.is_some_and(|number| number.parse::<u32>().is_ok()) {
                let known = self.parts.entry((process, last.into()));
                let known = known.or_insert_with(|| layer.clone());
                if layer.path.len() > known.path.len() {
                    known.clone_from(layer);
                }
            }
        }
    }

    pub fn rename(&self, process: u32, layer: &Layer) -> Layer {
        // In a trace, a block that the backward pass runs again is called by no other module.
        if let Some(part) = self.parts.get(&(process, layer.model.clone())) {
            let path = [&*part.path, &layer.path].join(".");
            return Layer {
                model: part.model.clone(),
                path: path.trim_end_matches('.').into(),
                class: layer.class.clone(),
            };
        }
        let class = |model: &'_ str| model.split('#').next().unwrap_or_default().to_owned();
        let (own_class, calls) = (class(&layer.model), self.calls.get(&process));
        let kin = (calls.into_iter().flatten()).filter(|(model, _)| class(model) == own_class);
        // The same names are given out again, in the order of the calls.
        let mut kin = Vec::from_iter(kin);
        let names = Vec::from_iter(kin.iter().map(|one| one.0));
        kin.sort_by_key(|one| one.1);
        let place = kin.iter().position(|one| *one.0 == layer.model);
        Layer {
            model: place.map_or(&layer.model, |at| names[at]).clone(),
            ..layer.clone()
        }
    }
}
