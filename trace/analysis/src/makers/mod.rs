//! Ties the backward pass on a CPU to the forward code that made each of its nodes.
//!
//! Autograd numbers the nodes that a thread makes. A sample of the forward pass has the next number,
//! and one of the backward pass has the running node's. Few nodes of one step are sampled as they are
//! made, but steps that make equally many nodes make them in the same order. So `learn` pools such
//! steps, and a node's place in the pool is its distance from its step's last number.

mod code;
mod learn;

use std::collections::BTreeMap;
use std::sync::Arc;

use itertools::Itertools;
use profd_capture::model::{Event, Frame, Sample, Stack, Wait};
use profd_capture::proto::Thread;
use profd_capture::stack_cache::StackCache;
use profd_frameworks::code::UserCode;
use profd_frameworks::{layers, origins};
use rustc_hash::FxHashMap;

use self::code::{Backward, Code};
pub use self::learn::Learner;
use crate::site::Sites;

/// A node that was not seen being made is in the layers that the sightings around it share, if they
/// are at most this many nodes apart.
const WIDEST_GAP: u64 = 32;
const MOST_CACHED: usize = 4096;

/// What was seen between the making of one node and that of the next.
#[derive(Default)]
struct Place {
    /// From a watchpoint.
    exact: Option<Arc<Code>>,
    /// With their numbers of samples.
    sampled: Vec<(Arc<Code>, u32)>,
    /// The node's name.
    node: Option<Arc<str>>,
}

impl Place {
    fn most_seen(&self, keep: impl Fn(&Code) -> bool) -> Option<&Arc<Code>> {
        let sampled = self.sampled.iter().filter(|one| keep(&one.0));
        (self.exact.as_ref()).or_else(|| Some(&sampled.max_by_key(|one| one.1)?.0))
    }
}

type Pool = BTreeMap<u64, Place>;

/// The nodes that one thread made in one step.
struct Run {
    /// The thread's counter after the last, and how many they are.
    end: u64,
    length: u64,
    pool: usize,
}

#[derive(Default)]
pub struct Makers {
    pools: Vec<Pool>,
    /// By thread, in order.
    runs: FxHashMap<u32, Vec<Run>>,
    /// The threads that run forward passes of their own, and do not only recompute.
    forward_threads: Vec<u32>,
}

/// Adds to each stack of the backward pass the layers and the line that made its node.
pub struct Tagger<'a> {
    makers: &'a Makers,
    threads: &'a BTreeMap<u32, Thread>,
    sites: Sites,
    backward: StackCache<Option<Backward>>,
    /// By the stack's address, the pool and the place. The value holds the stack too.
    tagged: FxHashMap<(usize, usize, u64), [Stack; 2]>,
}

impl<'a> Tagger<'a> {
    pub fn new(
        makers: &'a Makers,
        threads: &'a BTreeMap<u32, Thread>,
        user_code: &UserCode,
    ) -> Self {
        Self {
            makers,
            threads,
            sites: Sites::new(user_code),
            backward: StackCache::default(),
            tagged: FxHashMap::default(),
        }
    }

    /// Takes the numbers out of the event, so that a copy of it is not tagged again.
    pub fn tag(&mut self, event: &mut Event) {
        if let Event::Sample(Sample {
            thread,
            stack,
            autograd,
            ..
        })
        | Event::Wait(Wait {
            thread,
            stack,
            autograd,
            ..
        }) = event
            && let Some(node) = std::mem::take(autograd).node
            && let Some(tagged) = self.tagged(*thread, node, stack)
        {
            *stack = tagged;
        }
    }

    fn tagged(&mut self, thread: u32, node: u64, stack: &Stack) -> Option<Stack> {
        let backward = self.backward.get(stack, || Backward::of(stack)).clone()?;
        let runs = self.makers.runs.get(&self.maker_of(thread, &backward)?)?;
        let run = runs.get(runs.partition_point(|run| run.end <= node))?;
        let place = Some(run.end - node - 1).filter(|&place| place < run.length)?;
        let key = (stack.as_ptr().addr(), run.pool, place);
        if let Some([_, tagged]) = self.tagged.get(&key) {
            return Some(tagged.clone());
        }
        let origin = self.origin(
            &self.makers.pools[run.pool],
            place,
            backward.node.as_deref(),
        );
        let (outer, inner) = stack.split_at(backward.engine + 1);
        let tagged: Stack = outer.iter().chain(&origin).chain(inner).cloned().collect();
        if self.tagged.len() >= MOST_CACHED {
            self.tagged.clear();
        }
        self.tagged.insert(key, [stack.clone(), tagged.clone()]);
        Some(tagged)
    }

    /// For a GPU, the engine has a thread of its own, which runs the nodes of another.
    fn maker_of(&self, thread: u32, backward: &Backward) -> Option<u32> {
        let all = &self.makers.forward_threads;
        if backward.is_nested || all.contains(&thread) {
            return Some(thread);
        }
        let process = |id| self.threads.get(id).map(|one| one.process);
        let siblings = all.iter().filter(|id| process(id) == process(&thread));
        siblings.exactly_one().ok().copied()
    }

    fn origin(&mut self, pool: &Pool, at: u64, node: Option<&str>) -> Vec<Frame> {
        let layers_of = |code: &Code| {
            Vec::from_iter(
                code.frames
                    .iter()
                    .filter(|one| layers::is_layer(one))
                    .cloned(),
            )
        };
        let own = pool.get(&at).and_then(|place| {
            let node = node.or(place.node.as_deref());
            place.most_seen(|code| node.is_some_and(|node| code.makes(node)))
        });
        if let Some(code) = own {
            let line = self.sites.users_line(&code.frames);
            let is_line = |frame: &&Frame| {
                line.is_some_and(|line| (&line.file, line.number) == (&frame.file, frame.line))
            };
            let mut frames = layers_of(code);
            frames.extend(code.frames.iter().rfind(is_line).map(origins::made_by));
            return frames;
        }
        let seen =
            |(&other, place): (&u64, &Place)| Some((other, layers_of(place.most_seen(|_| true)?)));
        let later = pool
            .range(at.saturating_sub(WIDEST_GAP)..=at)
            .rev()
            .find_map(seen);
        let earlier = pool
            .range(at + 1..=at.saturating_add(WIDEST_GAP))
            .find_map(seen);
        match earlier.zip(later) {
            Some(((from, mut earlier), (to, later))) if from - to <= WIDEST_GAP => {
                earlier.truncate(
                    earlier
                        .iter()
                        .zip(&later)
                        .take_while(|(a, b)| a == b)
                        .count(),
                );
                earlier
            }
            _ => Vec::new(),
        }
    }
}
