//! Finds a module's path in a model, by a walk that goes only as far as it has to.

use std::time::{Duration, Instant};

use profd_frameworks::known::pytorch::CHILDREN;
use profd_unwind::python::Entries;
use rustc_hash::FxHashMap;

use super::Interpreter;

/// Bounds on memory, and on the work for one path.
const MOST_MODULES: usize = 200_000;
const DEEPEST: usize = 64;
const LONGEST_PATH: usize = 512;
/// `Module.__init__` sets its attributes before most others.
const FIRST_ATTRIBUTES: usize = 256;
/// A visit takes about 15 small reads. This many entries of a dict cost as much as one.
const ENTRIES_IN_A_VISIT: usize = 256;
const VISITS_AT_ONCE: f64 = 10_000.0;
const VISITS_A_SECOND: f64 = 5_000.0;
/// A model may gain modules. One that lacks a module is walked again after this long, or later if it
/// is large.
const FRESH: Duration = Duration::from_secs(30);
const FRESH_FOR_A_MODULE: Duration = Duration::from_millis(10);

/// The search has used up its budget, and goes on with a later stack.
pub(super) struct Unfinished;

/// How many more modules may be read. All sessions wait meanwhile, and the job decides their number.
pub(super) struct Budget {
    visits: f64,
    since: Instant,
}

impl Default for Budget {
    fn default() -> Self {
        Self {
            visits: VISITS_AT_ONCE,
            since: Instant::now(),
        }
    }
}

impl Budget {
    /// The addresses of each child's name and of the child. None if it is no module.
    pub fn children(
        &mut self,
        interpreter: &Interpreter,
        module: u64,
    ) -> Result<Option<Entries>, Unfinished> {
        let earned = VISITS_A_SECOND * self.since.elapsed().as_secs_f64();
        (self.visits, self.since) = ((self.visits + earned).min(VISITS_AT_ONCE), Instant::now());
        if self.visits < 1.0 {
            return Err(Unfinished);
        }
        let objects = interpreter.objects();
        let attributes = objects.as_ref().and_then(|all| all.attributes(module));
        let mut attributes = attributes.unwrap_or_default();
        let count = attributes.len();
        attributes.truncate(FIRST_ATTRIBUTES);
        let children = (interpreter.get(&attributes, CHILDREN)).and_then(|at| objects?.entries(at));
        let count = count + children.as_ref().map_or(0, Vec::len);
        self.visits -= (1 + count / ENTRIES_IN_A_VISIT) as f64;
        Ok(children)
    }
}

pub(super) struct Tree {
    model: u64,
    /// Each visited module's first parent, in the order of `named_modules()`.
    parents: FxHashMap<u64, u64>,
    /// Each with its parent.
    unvisited: Vec<(u64, u64)>,
    since: Instant,
}

impl Tree {
    pub fn new(model: u64) -> Self {
        Self {
            model,
            parents: FxHashMap::default(),
            unvisited: vec![(model, model)],
            since: Instant::now(),
        }
    }

    pub fn len(&self) -> usize {
        self.parents.len() + self.unvisited.len()
    }

    /// None if the model does not hold it.
    pub fn path_of(
        &mut self,
        (interpreter, budget): (&Interpreter, &mut Budget),
        module: u64,
    ) -> Result<Option<String>, Unfinished> {
        let is_stale = match self.parents.contains_key(&module) {
            true => match self.read_path((interpreter, budget), module)? {
                Some(path) => return Ok(Some(path)),
                None => true,
            },
            false => self.since.elapsed() > FRESH.max(FRESH_FOR_A_MODULE * self.len() as u32),
        };
        if is_stale {
            *self = Self::new(self.model);
        }
        while let Some(&(next, parent)) = self.unvisited.last()
            && !self.parents.contains_key(&module)
        {
            let children = match self.parents.contains_key(&next) {
                true => None,
                false => budget.children(interpreter, next)?,
            };
            self.unvisited.pop();
            self.parents.entry(next).or_insert(parent);
            let mut children = children.unwrap_or_default();
            children.truncate(MOST_MODULES.saturating_sub(self.len()));
            (self.unvisited).extend(children.iter().rev().map(|child| (child.1, next)));
        }
        self.read_path((interpreter, budget), module)
    }

    /// Asks each parent for its child's name, so that a model which has changed gives no old path.
    fn read_path(
        &self,
        (interpreter, budget): (&Interpreter, &mut Budget),
        mut module: u64,
    ) -> Result<Option<String>, Unfinished> {
        let mut names = Vec::new();
        while module != self.model {
            let Some(&parent) = self.parents.get(&module).filter(|_| names.len() < DEEPEST) else {
                return Ok(None);
            };
            let children = budget.children(interpreter, parent)?.unwrap_or_default();
            let entry = children.iter().find(|child| child.1 == module);
            let Some(name) = entry.and_then(|entry| interpreter.objects()?.text(entry.0)) else {
                return Ok(None);
            };
            names.push(name);
            module = parent;
        }
        names.reverse();
        Ok(Some(names.join(".")).filter(|path| path.len() <= LONGEST_PATH))
    }
}
