//! Finds the functions of known servers by their names in `sys.modules`, which needs no search of
//! the heap. That is cheap enough to do for every Python job, again and again as it imports more.

use std::time::{Duration, Instant};

use profd_frameworks::known::servers;
use profd_frameworks::serving::{Role, Server, ServerFunction, TRAINERS};
use profd_unwind::python::Entries;
use rustc_hash::FxHashMap;

use super::Function;
use super::heap::Heap;
use super::searcher::{BETWEEN_CHECKS, Searcher};
use super::watchpoints;
use crate::lock;
use crate::processes::ProcessKey;

const MOST_DECORATORS: usize = 8;
/// A module is listed while it is still being run, so it is looked at this often after any import.
const LOOKS_AFTER_IMPORT: u32 = 20;
/// A call takes several traps. Nobody has asked for these, so they must not slow the job.
const MOST_CALLS_A_SECOND: f64 = 2000.0;
/// A web server switches threads about ten times in a request. Each switch loads the watchpoints,
/// which in a virtual machine can take 0.1 ms.
const MOST_WEB_REQUESTS_A_SECOND: f64 = 50.0;

/// What is known of one process's `sys.modules`.
#[derive(Default)]
struct Imports {
    dict: Option<u64>,
    count: usize,
    /// By the address of each key, the name if a server speaks of it.
    names: FxHashMap<u64, Option<&'static str>>,
    looks_left: u32,
    /// When its calls were last counted, and how many they were.
    counted: Option<(Instant, u64)>,
    is_given_up: bool,
}

impl Imports {
    fn is_too_frequent(&mut self, calls: u64, limit: f64) -> bool {
        let (since, before) = *self.counted.get_or_insert((Instant::now(), calls));
        let seconds = since.elapsed().as_secs_f64();
        if seconds > 1.0 {
            self.counted = Some((Instant::now(), calls));
        }
        calls.saturating_sub(before) as f64 > limit * seconds.max(0.5)
    }

    /// The modules that servers speak of. None if nothing has been imported lately.
    fn look(&mut self, heap: &Heap) -> Option<FxHashMap<&'static str, u64>> {
        self.dict = self.dict.or_else(|| heap.modules());
        let objects = heap.objects();
        // A dict's first field is its length.
        let count = objects.member(self.dict?, 0)? as usize;
        if std::mem::replace(&mut self.count, count) != count {
            self.looks_left = LOOKS_AFTER_IMPORT;
        }
        self.looks_left = self.looks_left.checked_sub(1)?;
        let entries = objects.entries(self.dict?)?;
        if self.names.len() > 2 * entries.len() {
            self.names.clear();
        }
        let named = entries.into_iter().filter_map(|(key, module)| {
            let name = self.names.entry(key).or_insert_with(|| {
                let text = objects.text(key)?;
                servers().flat_map(modules_of).find(|name| **name == *text)
            });
            Some(((*name)?, module))
        });
        Some(named.collect())
    }
}

fn modules_of(server: &'static Server) -> impl Iterator<Item = &'static str> {
    let own = server.functions.iter().map(|one| one.module);
    own.chain(server.when.iter().chain(server.unless).copied())
}

pub(super) fn watch(searcher: &Searcher, with_requests: bool) {
    let mut all = FxHashMap::<ProcessKey, Imports>::default();
    let (mut pause, mut has_trainer) = (Duration::ZERO, false);
    while searcher.rest(pause) {
        pause = BETWEEN_CHECKS;
        let heaps = searcher.heaps();
        all.retain(|key, _| heaps.iter().any(|one| one.0 == *key));
        for (key, heap) in &heaps {
            let (imports, watched) = (all.entry(*key).or_default(), searcher.watched(*key));
            // A function can die, and a watchpoint on what takes its place would slow the job.
            if !watched.iter().all(|one| heap.holds(&one.function)) {
                imports.looks_left = LOOKS_AFTER_IMPORT;
            }
            let calls = watched.iter().map(|one| one.calls).max().unwrap_or(0);
            let limit = match watched.iter().any(|one| one.is_asynchronous) {
                true => MOST_WEB_REQUESTS_A_SECOND,
                false => MOST_CALLS_A_SECOND,
            };
            drop(watched);
            if imports.is_too_frequent(calls, limit) {
                imports.is_given_up = true;
                lock(&searcher.results).was_too_frequent = true;
                arm(searcher, (*key, heap), &FxHashMap::default(), with_requests);
            }
            if let Some(mut modules) = imports.look(heap).filter(|_| !imports.is_given_up) {
                // A trainer's helpers, such as the engine that it generates with, serve nobody either.
                has_trainer |= TRAINERS.iter().any(|name| modules.contains_key(name));
                modules.extend(has_trainer.then_some((TRAINERS[0], 0)));
                arm(searcher, (*key, heap), &modules, with_requests);
            }
            searcher.with(*key, |target| target.searches = 1);
        }
    }
}

fn arm(
    searcher: &Searcher,
    (key, heap): (ProcessKey, &Heap),
    modules: &FxHashMap<&str, u64>,
    with_requests: bool,
) {
    let has_any = |names: &[&str]| names.iter().any(|name| modules.contains_key(name));
    let is_request = |one: &ServerFunction| matches!(one.role, Role::Request(_));
    let fitting =
        servers().filter(|one| (one.when.is_empty() || has_any(one.when)) && !has_any(one.unless));
    let mut found = fitting.map(|server| {
        let wanted = server
            .functions
            .iter()
            .filter(|one| with_requests || !is_request(one));
        Vec::from_iter(wanted.filter_map(|one| {
            let (object, function) = resolve(heap, *modules.get(one.module)?, one.name)?;
            // Such a build does not show when a coroutine begins.
            let is_hidden =
                heap.layout.code_copies != 0 && heap.coroutines().can_suspend(function.code);
            (!is_hidden).then_some(((server, one), object, function))
        }))
    });
    let found = found.find(|found| !found.is_empty()).unwrap_or_default();
    let functions = Vec::from_iter(found.iter().map(|one| &one.2));
    let watched = searcher.watched(key);
    let armed = watched.iter().filter(|one| one.armed.is_some());
    let is_same = armed.map(|one| &one.function).eq(functions.iter().copied());
    drop(watched);
    if is_same {
        return;
    }
    let known = Vec::from_iter(
        found
            .iter()
            .map(|(known, _, function)| (function.code, *known)),
    );
    searcher.with(key, |target| target.known = known);
    if let Err(error) = searcher.arm(key, heap, &functions) {
        return searcher.fail(watchpoints::explain(&error, searcher.option));
    }
    for (_, object, function) in found.iter().filter(|one| is_request(one.0.1)) {
        searcher.arm_returns(key, heap, function.code, Some(*object));
    }
    lock(&searcher.results).has_match |= !found.is_empty();
}

/// The function object that a dotted name leads to, inside its decorators, and its code.
fn resolve(heap: &Heap, module: u64, name: &str) -> Option<(u64, Function)> {
    let objects = heap.objects();
    let get = |entries: Entries, name: &str| {
        let mut entries = entries.into_iter().rev();
        Some(
            entries
                .find(|&(key, _)| objects.text(key).as_deref() == Some(name))?
                .1,
        )
    };
    let attribute = |object: u64, name: &str| get(objects.attributes(object)?, name);
    let outermost = name.split('.').try_fold(module, attribute);
    let wrapped = std::iter::successors(outermost, |&one| attribute(one, "__wrapped__"));
    let object = wrapped.take(MOST_DECORATORS).last()?;
    let function = heap.function_at(objects.function(object)?.code)?;
    let is_its = name.rsplit('.').next() == Some(function.plain_name());
    is_its.then(|| {
        (
            object,
            Function {
                name: name.into(),
                ..function
            },
        )
    })
}
