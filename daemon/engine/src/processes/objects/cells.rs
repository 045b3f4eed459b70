//! Names a notebook's cells by their numbers, in place of their files.

use std::sync::Arc;
use std::time::{Duration, Instant};

use profd_frameworks::known::ipython::{self, CELL_NUMBERS, SHELL_GETTER};
use rustc_hash::FxHashMap;

use super::Interpreter;

/// A cell that is run again keeps its file, and gets a new number.
const MEMORY: Duration = Duration::from_secs(1);
const MOST_CELLS: usize = 10_000;

#[derive(Default)]
pub(crate) struct Cells(FxHashMap<Arc<str>, (Option<Arc<str>>, Instant)>);

impl Cells {
    /// None for any other file.
    pub fn name(&mut self, interpreter: &Interpreter, file: &Arc<str>) -> Option<Arc<str>> {
        if !ipython::is_cell(file) {
            return None;
        }
        let known = self.0.get(file);
        if let Some((name, _)) = known.filter(|(_, at)| at.elapsed() < MEMORY) {
            return name.clone();
        }
        let name = number(interpreter, file).map(|number| ipython::cell_name(number).into());
        let name = name.or_else(|| known?.0.clone());
        if self.0.len() >= MOST_CELLS {
            self.0.clear();
        }
        self.0.insert(file.clone(), (name.clone(), Instant::now()));
        name
    }
}

fn number(interpreter: &Interpreter, file: &str) -> Option<u64> {
    /// A bound method has its function, and then its object.
    const METHOD_SELF: u32 = 8;
    let objects = interpreter.objects()?;
    let main = interpreter.get(&interpreter.modules()?, "__main__")?;
    let shell = objects.member(interpreter.attribute(main, SHELL_GETTER)?, METHOD_SELF)?;
    let numbers =
        (CELL_NUMBERS.iter()).try_fold(shell, |at, name| interpreter.attribute(at, name))?;
    Some(objects.number(interpreter.get(&objects.entries(numbers)?, file)?)? as u64)
}
