//! Names the PyTorch modules that stacks show, as `named_modules()` would.

use std::sync::Arc;
use std::time::{Duration, Instant};

use profd_capture::model::Frame;
use profd_frameworks::known::pytorch::CHILDREN;
use profd_frameworks::layers::Layer;
use rustc_hash::FxHashMap;

use super::Interpreter;

/// A job can change its model, or make a new one at the same address.
const MEMORY: Duration = Duration::from_secs(30);
/// How many modules are read for one frame. The next frame goes on from there.
const VISITS_AT_ONCE: usize = 2000;
/// Bounds on memory.
const MOST_MODULES: usize = 200_000;
const MOST_MODELS: usize = 1000;
const LONGEST_PATH: usize = 512;

#[derive(Clone)]
pub(crate) struct Named {
    /// The address of its model.
    pub model: u64,
    pub frame: Arc<Frame>,
    /// Set for a module with no parent and no children. Such a one is often made for a single call,
    /// and another then takes its place, so its class is checked each time.
    lone_class: Option<String>,
}

/// The search has not got to the module yet.
struct Unfinished;

/// A walk through a model, which goes only as far as it has to.
struct Walk {
    paths: FxHashMap<u64, String>,
    unvisited: Vec<(u64, String)>,
}

impl Walk {
    fn path_of(
        &mut self,
        interpreter: &Interpreter,
        module: u64,
    ) -> Result<Option<&str>, Unfinished> {
        let mut visits = 0;
        while !self.paths.contains_key(&module) && self.paths.len() < MOST_MODULES {
            visits += 1;
            if visits > VISITS_AT_ONCE {
                return Err(Unfinished);
            }
            let Some((next, path)) = self.unvisited.pop() else {
                break;
            };
            if self.paths.contains_key(&next) || path.len() > LONGEST_PATH {
                continue;
            }
            let dot = if path.is_empty() { "" } else { "." };
            let children = children(interpreter, next)
                .unwrap_or_default()
                .into_iter()
                .rev();
            let room = MOST_MODULES.saturating_sub(self.unvisited.len());
            (self.unvisited).extend(
                children
                    .take(room)
                    .map(|(name, at)| (at, format!("{path}{dot}{name}"))),
            );
            self.paths.insert(next, path);
        }
        Ok(self.paths.get(&module).map(String::as_str))
    }
}

fn children(interpreter: &Interpreter, module: u64) -> Option<Vec<(Arc<str>, u64)>> {
    let objects = interpreter.objects()?;
    let entries = objects.entries(interpreter.attribute(module, CHILDREN)?)?;
    (entries.into_iter())
        .map(|(name, child)| Some((objects.text(name)?, child)))
        .collect()
}

fn class_of(interpreter: &Interpreter, module: u64) -> Option<String> {
    let objects = interpreter.objects()?;
    let name = objects
        .class_name(module)
        .filter(|_| objects.is_alive(module))?;
    name.rsplit('.').next().map(String::from)
}

#[derive(Default)]
pub(crate) struct Layers {
    /// By the model of the layer around it, or 0, and the module.
    named: FxHashMap<(u64, u64), Option<Named>>,
    walks: FxHashMap<u64, Walk>,
    since: Option<Instant>,
    /// Each model's address and class, in the order in which they were seen.
    models: Vec<(u64, String)>,
}

impl Layers {
    /// Call this before each stack.
    pub fn forget_old(&mut self) {
        let is_full = self.named.len() > MOST_MODULES || self.walks.len() > MOST_MODELS;
        if is_full || self.since.is_some_and(|since| since.elapsed() > MEMORY) {
            (self.named, self.walks, self.since) = Default::default();
        }
    }

    /// `outer` is the model of the layer that calls it. `holders` are the callers' first variables,
    /// outermost first: a model's own methods can call its layers without calling the model.
    pub fn name(
        &mut self,
        interpreter: &Interpreter,
        module: u64,
        outer: Option<u64>,
        holders: impl Iterator<Item = u64>,
    ) -> Option<Named> {
        let key = (outer.unwrap_or(0), module);
        if let Some(known) = self.named.get_mut(&key) {
            let has_gone = |one: &mut Named| {
                one.lone_class.is_some() && one.lone_class != class_of(interpreter, module)
            };
            known.take_if(has_gone);
            return known.clone();
        }
        self.since.get_or_insert_with(Instant::now);
        let found = self
            .find(interpreter, module, outer.into_iter().chain(holders))
            .ok()?;
        self.named.insert(key, found.clone());
        found
    }

    fn find(
        &mut self,
        interpreter: &Interpreter,
        module: u64,
        models: impl Iterator<Item = u64>,
    ) -> Result<Option<Named>, Unfinished> {
        let Some(class) = class_of(interpreter, module) else {
            return Ok(None);
        };
        let has_children = |at| children(interpreter, at).is_some_and(|all| !all.is_empty());
        for model in models.chain([module]) {
            if !self.walks.contains_key(&model) && !has_children(model) {
                continue;
            }
            let walk = self.walks.entry(model).or_insert_with(|| Walk {
                paths: FxHashMap::default(),
                unvisited: vec![(model, String::new())],
            });
            if let Some(path) = walk.path_of(interpreter, module)?.map(String::from) {
                let named = class_of(interpreter, model).map(|of_model| {
                    let layer = Layer {
                        model: self.label(model, of_model),
                        path,
                        class,
                    };
                    Named {
                        model,
                        frame: Arc::new(layer.frame()),
                        lone_class: None,
                    }
                });
                return Ok(named);
            }
        }
        let layer = Layer {
            model: class.clone(),
            path: String::new(),
            class,
        };
        Ok(Some(Named {
            model: module,
            frame: Arc::new(layer.frame()),
            lone_class: Some(layer.class),
        }))
    }

    fn label(&mut self, model: u64, class: String) -> String {
        let kin = || self.models.iter().filter(|one| one.1 == class);
        let (known, count) = (kin().position(|one| one.0 == model), kin().count());
        if known.is_none() && self.models.len() < MOST_MODELS {
            self.models.push((model, class.clone()));
        }
        match known.unwrap_or(count) {
            0 => class,
            earlier => format!("{class}#{}", earlier + 1),
        }
    }
}
