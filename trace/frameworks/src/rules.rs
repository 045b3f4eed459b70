//! Looks names up in the rules of all frameworks.

use std::sync::LazyLock;

use profd_capture::names::base_name;
use wildmatch::WildMatch;

use crate::framework::{Framework, Meaning};
use crate::glob::{Globs, Patterns};
use crate::known::FRAMEWORKS;

type Rules = Vec<(Meaning, Globs)>;

fn compile(field: fn(&Framework) -> &'static [(Meaning, Patterns)]) -> Rules {
    let rules = FRAMEWORKS.iter().flat_map(|framework| field(framework));
    Vec::from_iter(rules.map(|&(meaning, names)| (meaning, Globs::new(names))))
}

fn look_up(rules: &'static Rules, name: &str) -> impl Iterator<Item = Meaning> {
    let matching = rules.iter().filter(|(_, globs)| globs.matches(name));
    matching.map(|&(meaning, _)| meaning)
}

static FILES: LazyLock<Rules> = LazyLock::new(|| compile(|framework| framework.files));
static NATIVE: LazyLock<Rules> = LazyLock::new(|| compile(|framework| framework.native));

pub fn of_file(file: &str) -> impl Iterator<Item = Meaning> {
    look_up(&FILES, file)
}

/// `name` is that of a native function or of a label.
pub fn of_native(name: &str) -> impl Iterator<Item = Meaning> {
    look_up(&NATIVE, name)
}

/// Whether a rule gives the file this meaning. It is quicker than to ask for all meanings.
pub fn file_means(file: &str, meaning: Meaning) -> bool {
    (FILES.iter()).any(|rule| rule.0 == meaning && rule.1.matches(file))
}

/// The same for a native library, which goes by its base name or by its path in its package.
pub fn library_means(path: &str, meaning: Meaning) -> bool {
    let installed = ["/site-packages/", "/dist-packages/"].iter();
    let inside = installed.filter_map(|folder| Some(path.rsplit_once(folder)?.1));
    inside
        .chain([base_name(path)])
        .any(|name| file_means(name, meaning))
}

/// Whether a rule gives the native function or the label this meaning.
pub fn native_means(name: &str, meaning: Meaning) -> bool {
    (NATIVE.iter()).any(|rule| rule.0 == meaning && rule.1.matches(name))
}

/// `function` may start with its class, as in `Module.forward`.
pub fn of_python(file: &str, function: &str) -> impl Iterator<Item = Meaning> {
    static RULES: LazyLock<Vec<(Meaning, Globs, Vec<WildMatch>)>> = LazyLock::new(|| {
        let rules = FRAMEWORKS.iter().flat_map(|framework| framework.python);
        Vec::from_iter(rules.map(|&(meaning, files, functions)| {
            let functions = functions.iter().copied().map(WildMatch::new);
            (meaning, Globs::new(files), functions.collect())
        }))
    });
    let method = function.rsplit('.').next().unwrap_or_default();
    let is_named = move |glob: &WildMatch| match glob.pattern_chars().contains(&'.') {
        true => glob.matches(function),
        false => glob.matches(method),
    };
    let matching = (RULES.iter())
        .filter(move |(_, files, functions)| functions.iter().any(is_named) && files.matches(file));
    matching.map(|&(meaning, ..)| meaning)
}

/// The words of one field of all frameworks.
pub fn words(field: fn(&Framework) -> &'static str) -> impl Iterator<Item = &'static str> {
    (FRAMEWORKS.iter()).flat_map(move |framework| field(framework).split_whitespace())
}
