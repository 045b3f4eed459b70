//! Python functions as markers, seen by hardware watchpoints with nothing put into the process.

mod heap;
mod searcher;
mod servers;
mod survey;
mod watcher;
mod watchpoints;

use std::fmt;
use std::sync::Arc;

use profd_frameworks::code::UserCode;
pub(crate) use searcher::SearchResults;
pub(crate) use watcher::{Called, PythonMarkerWatcher, Task};
pub(crate) use watchpoints::WatchpointPool;
use wildmatch::WildMatch;

/// A function's code object.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Function {
    pub code: u64,
    /// Qualified, as in `Engine.step`.
    pub name: Arc<str>,
    pub file: Arc<str>,
}

impl Function {
    pub fn plain_name(&self) -> &str {
        self.name.rsplit('.').next().unwrap_or_default()
    }

    fn file_name(&self) -> &str {
        self.file.rsplit('/').next().unwrap_or_default()
    }

    /// Whether it is the job's, rather than a library's.
    fn is_own(&self) -> bool {
        UserCode::default().holds_function(&self.file, &self.name)
    }

    /// The shortest pattern that matches it and as few others of `all` as can be.
    fn pattern(&self, all: &[Function]) -> String {
        let name = &self.name;
        let spellings = [
            name.to_string(),
            format!("{}:{name}", self.file_name()),
            format!("{}:{name}", self.file),
        ];
        let matches = |text: &String| PythonPattern::new(text).select(all).len();
        let best = spellings.into_iter().min_by_key(matches);
        format!("py:{}", best.unwrap_or_default())
    }
}

/// `[FILE:]NAME`, each a glob.
#[derive(Clone, Debug)]
pub struct PythonPattern {
    file: Option<WildMatch>,
    name: WildMatch,
}

impl PythonPattern {
    pub fn new(text: &str) -> Self {
        let (file, name) = match text.rsplit_once(':') {
            Some((file, name)) => (Some(WildMatch::new(file)), name),
            None => (None, text),
        };
        let name = WildMatch::new(name);
        Self { file, name }
    }

    /// The functions whose qualified names match or, if there are none, whose plain names do.
    fn select<'a>(&self, all: &'a [Function]) -> Vec<&'a Function> {
        let is_in_file = |function: &Function| {
            let mut tails = function
                .file
                .match_indices('/')
                .map(|(at, _)| &function.file[at + 1..]);
            (self.file.as_ref()).is_none_or(|glob| {
                glob.matches(&function.file) || tails.any(|tail| glob.matches(tail))
            })
        };
        let by = |name: fn(&Function) -> &str| -> Vec<_> {
            let named = all
                .iter()
                .filter(|function| self.name.matches(name(function)));
            named.filter(|function| is_in_file(function)).collect()
        };
        Some(by(|function| &function.name))
            .filter(|found| !found.is_empty())
            .unwrap_or_else(|| by(Function::plain_name))
    }
}

impl fmt::Display for PythonPattern {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        if let Some(file) = &self.file {
            write!(out, "{file}:")?;
        }
        self.name.fmt(out)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_qualified_name_wins_over_a_plain_one_and_a_file_narrows_either() {
        let all = [
            ("step", "/job/train.py"),
            ("SGD.step", "/torch/optim/sgd.py"),
            ("Net.forward", "/job/a/model.py"),
            ("Net.forward", "/job/b/model.py"),
        ];
        let all: Vec<_> = (0..)
            .zip(all)
            .map(|(code, (name, file))| Function {
                code,
                name: name.into(),
                file: file.into(),
            })
            .collect();
        for (text, expected) in [
            ("step", &[0][..]),
            ("*.step", &[1]),
            ("sgd.py:step", &[1]),
            ("forward", &[2, 3]),
            ("b/model.py:Net.*", &[3]),
            ("odel.py:forward", &[]),
        ] {
            let found = PythonPattern::new(text).select(&all);
            assert_eq!(
                found.iter().map(|one| one.code).collect::<Vec<_>>(),
                expected,
                "{text}"
            );
        }
        assert_eq!(all[1].pattern(&all), "py:SGD.step");
        assert_eq!(all[3].pattern(&all), "py:/job/b/model.py:Net.forward");
    }
}
