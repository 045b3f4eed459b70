//! Finds Python functions that would work as markers: those that stacks show and a watchpoint
//! then sees being called again and again.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::{Duration, Instant};

use rustc_hash::FxHashMap;

use super::Function;
use super::heap::{Heap, QUICK_SEARCH_BYTES};
use super::searcher::Searcher;
use crate::lock;
use crate::processes::ProcessKey;

const GLANCES: usize = 100;
const BETWEEN_GLANCES: Duration = Duration::from_millis(2);
const MOST_PROCESSES: usize = 16;
const MOST_CANDIDATES: usize = 24;
/// How far above the outermost frame that changes a loop's body is looked for.
const FRAMES_ABOVE: usize = 4;
const ENOUGH: usize = 3;
/// How long calls are counted. Each attempt that finds nothing doubles it, for slower steps.
const FIRST_COUNT: Duration = Duration::from_millis(300);
const LONGEST_COUNT: Duration = Duration::from_secs(10);
const BETWEEN_SURVEYS: Duration = Duration::from_secs(5);

/// One look at a stack: its code objects and offsets, from the root.
type Glance = Vec<(u64, i64)>;
/// A thread's process, and the stacks that it was seen with.
type Thread = (ProcessKey, Arc<Heap>, Vec<Glance>);

/// The session no longer wants the survey.
pub(super) struct Cancelled;

pub(super) fn run(searcher: &Searcher) -> Result<(), Cancelled> {
    let (mut patience, mut pause) = (FIRST_COUNT, BETWEEN_SURVEYS);
    loop {
        match busiest_thread(searcher)? {
            Some((key, heap, glances)) => {
                let all = heap.functions(QUICK_SEARCH_BYTES, &searcher.is_cancelled);
                let candidates = candidates(&glances, &all);
                if count_calls(searcher, key, &heap, &candidates, &all, patience)? {
                    // What runs in a loop while a job starts is not what will later.
                    wait(searcher, pause)?;
                    pause *= 2;
                } else if !candidates.is_empty() {
                    patience = (patience * 2).min(LONGEST_COUNT);
                }
            }
            None => wait(searcher, FIRST_COUNT)?,
        }
    }
}

fn wait(searcher: &Searcher, time: Duration) -> Result<(), Cancelled> {
    let end = Instant::now() + time;
    while searcher.rest(end.saturating_duration_since(Instant::now())) {
        if Instant::now() >= end {
            return Ok(());
        }
    }
    Err(Cancelled)
}

/// The thread whose stack changes most, unless it is still importing modules.
fn busiest_thread(searcher: &Searcher) -> Result<Option<Thread>, Cancelled> {
    let mut heaps = searcher.heaps();
    heaps.truncate(MOST_PROCESSES);
    let mut threads: FxHashMap<(usize, u64), Vec<Glance>> = FxHashMap::default();
    for _ in 0..GLANCES {
        for (index, (_, heap)) in heaps.iter().enumerate() {
            for (state, chain) in heap.stacks().into_iter().filter(|(_, chain)| !chain.broken) {
                let frames = chain.frames.iter().rev().filter(|frame| frame.code != 0);
                let glance = frames.map(|frame| (frame.code, frame.offset)).collect();
                threads.entry((index, state)).or_default().push(glance);
            }
        }
        wait(searcher, BETWEEN_GLANCES)?;
    }
    let busiest = threads.into_iter().max_by_key(|((index, _), glances)| {
        let distinct: BTreeSet<_> = glances.iter().collect();
        (distinct.len(), std::cmp::Reverse(*index))
    });
    Ok(busiest.and_then(|((index, _), glances)| {
        let (key, heap) = heaps.swap_remove(index);
        let mut latest = glances.last()?.iter();
        let is_importing = latest.any(|(code, _)| heap.is_of_importlib(*code));
        (!is_importing).then_some((key, heap, glances))
    }))
}

/// The outermost come first. The job's own functions follow, as a short one is seldom seen.
fn candidates<'a>(glances: &[Glance], all: &'a [Function]) -> Vec<&'a Function> {
    let common = |glance: &Glance| {
        glance
            .iter()
            .zip(&glances[0])
            .take_while(|(a, b)| a == b)
            .count()
    };
    let unchanging = glances.iter().map(common).min().unwrap_or(0);
    let mut seen: FxHashMap<u64, (usize, usize)> = FxHashMap::default();
    let mut recursive = BTreeSet::new();
    for glance in glances {
        let mut outer = BTreeSet::new();
        for (depth, &(code, _)) in glance.iter().enumerate() {
            if !outer.insert(code) {
                recursive.insert(code);
            }
            seen.entry(code).or_insert((depth, 0)).1 += 1;
        }
    }
    let order = |function: &Function| match seen.get(&function.code) {
        _ if function.name.ends_with('>') || recursive.contains(&function.code) => None,
        Some(&(depth, count)) if depth + FRAMES_ABOVE >= unchanging => {
            let is_rare = count * 20 < glances.len();
            Some((
                usize::from(is_rare && !function.is_own()),
                depth,
                glances.len().saturating_sub(count),
            ))
        }
        None if function.is_own() => Some((2, 0, 0)),
        _ => None,
    };
    let mut found: Vec<_> = all
        .iter()
        .filter_map(|one| Some((order(one)?, one)))
        .collect();
    found.sort_by_key(|(order, _)| *order);
    found
        .into_iter()
        .map(|(_, one)| one)
        .take(MOST_CANDIDATES)
        .collect()
}

/// Suggests the first few that are called more than once, and returns whether there were any.
fn count_calls(
    searcher: &Searcher,
    key: ProcessKey,
    heap: &Heap,
    candidates: &[&Function],
    all: &[Function],
    time: Duration,
) -> Result<bool, Cancelled> {
    let mut suggestions = Vec::new();
    for group in candidates.chunks(searcher.pool.free(key).max(1)) {
        let end = Instant::now() + time;
        let mut uncertain = group.to_vec();
        // One that has shown itself is let go at once, as it may be called very often.
        while !uncertain.is_empty()
            && Instant::now() < end
            && searcher.arm(key, heap, &uncertain).is_ok()
        {
            wait(searcher, BETWEEN_GLANCES)?;
            let called = searcher
                .watched(key)
                .into_iter()
                .filter(|one| one.calls >= 2);
            called.for_each(|one| uncertain.retain(|function| **function != one.function));
        }
        let called = group
            .iter()
            .filter(|function| !uncertain.contains(function));
        suggestions.extend(called.map(|function| function.pattern(all)));
        if !suggestions.is_empty() {
            break;
        }
    }
    searcher.arm(key, heap, &[]).map_err(|_| Cancelled)?;
    suggestions.truncate(ENOUGH);
    let has_any = !suggestions.is_empty();
    if has_any {
        lock(&searcher.results).suggestions = suggestions;
    } else {
        wait(searcher, time)?;
    }
    Ok(has_any)
}
