//! Finds the functions of known servers by their names in `sys.modules`, which needs no search of
//! the heap. That is cheap enough to do for every Python job, again and again as it imports more.

use std::time::{Duration, Instant};

use profd_frameworks::known::servers;
use profd_frameworks::serving::{Server, TRAINERS};
use profd_unwind::python::{Entries, Objects};
use rustc_hash::FxHashMap;

use super::Function;
use super::heap::Heap;
use super::searcher::{BETWEEN_CHECKS, Known, Searcher};
use super::watchpoints;
use crate::lock;
use crate::processes::{ProcessKey, Unchanging};

const MOST_DECORATORS: usize = 8;
/// A module is listed while it is still being run, so it is looked at this often after any import.
const LOOKS_AFTER_IMPORT: u32 = 20;
/// A call takes three traps, each of 15 µs in a virtual machine. Nobody has asked for these.
const MOST_CALLS_A_SECOND: f64 = 1000.0;
/// A shorter burst does not count.
const COUNTED_SECONDS: f64 = 2.0;

/// What is known of one process's `sys.modules`.
#[derive(Default)]
struct Imports {
    dict: Option<u64>,
    count: usize,
    /// By the address of each key, the name if a server speaks of it.
    names: FxHashMap<u64, Option<&'static str>>,
    /// The modules that servers speak of, as they were last listed.
    modules: FxHashMap<&'static str, u64>,
    looks_left: u32,
    /// When its calls were last counted, and how many they were.
    counted: Option<(Instant, u64)>,
    is_given_up: bool,
}

impl Imports {
    fn is_too_frequent(&mut self, calls: u64) -> bool {
        let (since, before) = *self.counted.get_or_insert((Instant::now(), calls));
        let seconds = since.elapsed().as_secs_f64();
        if seconds > COUNTED_SECONDS {
            self.counted = Some((Instant::now(), calls));
        }
        calls.saturating_sub(before) as f64 > MOST_CALLS_A_SECOND * seconds.max(COUNTED_SECONDS)
    }

    /// The modules that servers speak of. None if nothing has been imported lately.
    fn look(&mut self, heap: &Heap) -> Option<&FxHashMap<&'static str, u64>> {
        self.dict = self.dict.or_else(|| heap.modules());
        let objects = heap.objects();
        // A dict's first field is its length.
        let count = objects.member(self.dict?, 0)? as usize;
        if std::mem::replace(&mut self.count, count) != count {
            self.looks_left = LOOKS_AFTER_IMPORT;
        }
        self.looks_left = self.looks_left.checked_sub(1)?;
        // A listing has thousands of entries. While their number stays, they seldom change.
        let looks = LOOKS_AFTER_IMPORT - self.looks_left;
        if !looks.is_power_of_two() && self.looks_left > 0 {
            return Some(&self.modules);
        }
        let entries = objects.entries(self.dict?)?;
        if self.names.len() > 2 * entries.len() {
            self.names.clear();
        }
        let strings = Objects {
            memory: &Unchanging::new(objects.memory),
            layout: objects.layout,
        };
        let named = entries.into_iter().filter_map(|(key, module)| {
            let name = self.names.entry(key).or_insert_with(|| {
                let text = strings.text(key)?;
                servers().flat_map(modules_of).find(|name| **name == *text)
            });
            Some(((*name)?, module))
        });
        self.modules = named.collect();
        Some(&self.modules)
    }
}

fn modules_of(server: &'static Server) -> impl Iterator<Item = &'static str> {
    let own = server.functions.iter().map(|one| one.module);
    own.chain(server.when.iter().chain(TRAINERS).copied())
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
            drop(watched);
            if imports.is_too_frequent(calls) {
                imports.is_given_up = true;
                lock(&searcher.results).was_too_frequent = true;
                arm(searcher, (*key, heap), &[]);
            }
            if !imports.is_given_up
                && let Some(modules) = imports.look(heap)
            {
                // A trainer's helpers, such as the engine that it generates with, serve nobody either.
                has_trainer |= TRAINERS.iter().any(|name| modules.contains_key(name));
                let found = find(heap, modules, has_trainer, with_requests);
                arm(searcher, (*key, heap), &found);
            }
            searcher.with(*key, |target| target.searches = 1);
        }
    }
}

/// What a function is to its server, its object, and its code.
type Found = (Known, u64, Function);

/// The functions of the first server that fits the modules.
fn find(
    heap: &Heap,
    modules: &FxHashMap<&str, u64>,
    has_trainer: bool,
    with_requests: bool,
) -> Vec<Found> {
    let fitting = servers().filter(|one| {
        let is_running = one.when.iter().any(|name| modules.contains_key(name));
        (one.when.is_empty() || is_running) && !(one.helps_trainers && has_trainer)
    });
    let mut found = fitting.map(|server| {
        let wanted = server
            .functions
            .iter()
            .filter(|one| with_requests || !one.is_request());
        Vec::from_iter(wanted.filter_map(|one| {
            let (object, function) = resolve(heap, *modules.get(one.module)?, one.name)?;
            // Such a build does not show when a coroutine begins.
            let is_hidden =
                heap.layout.code_copies != 0 && heap.coroutines().can_suspend(function.code);
            (!is_hidden).then_some(((server, one), object, function))
        }))
    });
    found.find(|found| !found.is_empty()).unwrap_or_default()
}

fn arm(searcher: &Searcher, (key, heap): (ProcessKey, &Heap), found: &[Found]) {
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
    for (_, object, function) in found.iter().filter(|one| one.0.1.is_request()) {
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
