//! Learns from a capture's events which code makes which node.

use std::sync::Arc;

use profd_capture::model::{Event, FrameKind, Sample, Stack, StepPosition};
use profd_capture::stack_cache::StackCache;
use rustc_hash::{FxHashMap, FxHashSet};

use super::code::{Backward, Code};
use super::{Makers, Pool, Run};

/// Bounds on memory. A step with more sightings is cut up, as is a recording with no steps.
const MOST_IN_A_STEP: usize = 20_000;
const MOST_PLACES: usize = 200_000;
const MOST_FRAMES: usize = 1 << 18;
const MOST_AT_A_PLACE: usize = 8;

#[derive(Clone)]
enum Sighting {
    Exact(Arc<Code>),
    Sampled(Arc<Code>),
    Node(Arc<str>),
}

/// One thread's part of one step.
struct Segment {
    place: StepPosition,
    /// The lowest and the highest value of its counter.
    low: u64,
    end: u64,
    /// A backward pass was seen at that highest value, so no later node can be of this step.
    has_true_end: bool,
    /// Each with the counter's value just after its node was made.
    sightings: Vec<(u64, Sighting)>,
}

#[derive(Default)]
struct Thread {
    open: Option<Segment>,
    /// The place and the end of the last step.
    last: Option<(StepPosition, u64)>,
    /// A first step, of which only the next can tell where it began.
    held: Option<Segment>,
}

#[derive(Default)]
pub struct Learner {
    threads: FxHashMap<u32, Thread>,
    stacks: StackCache<Option<Sighting>>,
    codes: FxHashSet<Arc<Code>>,
    frames: usize,
    filed: Filed,
}

impl Learner {
    pub fn observe(&mut self, event: &Event) {
        let (id, place, next, sighting) = match event {
            Event::Sample(sample) if sample.autograd.next > 0 => {
                let (next, node) = (sample.autograd.next, sample.autograd.node);
                let sighting = self
                    .read(&sample.stack)
                    .and_then(|sighting| match sighting {
                        Sighting::Node(_) => Some((node?.checked_add(1)?, sighting)),
                        _ => Some((next, sighting)),
                    });
                (sample.thread, sample.place, next, sighting)
            }
            Event::NodeMade(made) => {
                let next = made.node.saturating_add(1);
                let sighting = self.read(&made.stack).and_then(|sighting| match sighting {
                    Sighting::Sampled(code) => Some((next, Sighting::Exact(code))),
                    _ => None,
                });
                (made.thread, made.place, next, sighting)
            }
            _ => return,
        };
        let forward_threads = &mut self.filed.makers.forward_threads;
        let is_forward = |sample: &Sample| {
            sample.autograd.node.is_none()
                && sample.stack.iter().any(|one| one.kind == FrameKind::Python)
        };
        if !forward_threads.contains(&id) && matches!(event, Event::Sample(one) if is_forward(one))
        {
            forward_threads.push(id);
        }
        let thread = self.threads.entry(id).or_default();
        let is_over =
            |open: &Segment| open.place != place || open.sightings.len() >= MOST_IN_A_STEP;
        let is_backward = matches!(event, Event::Sample(one) if one.autograd.node.is_some());
        if let Some(open) = thread.open.as_mut().filter(|open| is_over(open)) {
            // A step that ends as its backward pass starts has made nodes since its last sample.
            if is_backward && !open.has_true_end {
                open.end = open.end.max(next);
            }
            self.filed.close(id, thread);
        }
        let open = thread.open.get_or_insert(Segment {
            place,
            low: next,
            end: next,
            has_true_end: false,
            sightings: Vec::new(),
        });
        open.low = open.low.min(next);
        open.has_true_end = is_backward || open.has_true_end && next <= open.end;
        open.end = open.end.max(next);
        open.sightings.extend(sighting);
    }

    fn read(&mut self, stack: &Stack) -> Option<Sighting> {
        let read = || {
            if let Some(backward) = Backward::of(stack) {
                return backward.node.map(Sighting::Node);
            }
            let code = Arc::new(Code::of(stack));
            if self.frames < MOST_FRAMES && self.codes.insert(Arc::clone(&code)) {
                self.frames += 1 + code.frames.len();
            }
            self.codes.get(&code).cloned().map(Sighting::Sampled)
        };
        self.stacks.get(stack, read).clone()
    }

    pub fn finish(mut self) -> Makers {
        for (id, mut thread) in self.threads {
            self.filed.close(id, &mut thread);
            thread
                .held
                .into_iter()
                .for_each(|held| self.filed.file(id, held, None));
        }
        self.filed.makers
    }
}

#[derive(Default)]
struct Filed {
    makers: Makers,
    /// By thread and number of nodes in a step.
    pools: FxHashMap<(u32, u64), usize>,
    places: usize,
}

impl Filed {
    fn close(&mut self, id: u32, thread: &mut Thread) {
        let Some(segment) = thread.open.take() else {
            return;
        };
        let number = |place: StepPosition| place.step.map(|step| step.number);
        let length = thread.last.and_then(|(last, end)| {
            let follows = number(last)?.checked_add(1) == number(segment.place);
            segment.end.checked_sub(end).filter(|_| follows)
        });
        thread.last = Some((segment.place, segment.end));
        if let Some(held) = thread.held.take() {
            let length = length.filter(|&length| held.end - held.low <= length);
            self.file(id, held, length);
        }
        match length {
            Some(_) => self.file(id, segment, length),
            None => thread.held = Some(segment),
        }
    }

    /// With no length, it shares its pool with no other step.
    fn file(&mut self, id: u32, segment: Segment, length: Option<u64>) {
        let (runs, end) = (self.makers.runs.entry(id).or_default(), segment.end);
        if runs.last().is_some_and(|last| last.end >= end) {
            return;
        }
        let new = self.makers.pools.len();
        let pool = length.map_or(new, |length| *self.pools.entry((id, length)).or_insert(new));
        (self.makers.pools).extend((pool == new).then(Pool::new));
        let length = length.unwrap_or((end - segment.low).saturating_add(1));
        runs.push(Run { end, length, pool });
        let pool = &mut self.makers.pools[pool];
        for (next, sighting) in segment.sightings {
            let Some(at) = end.checked_sub(next).filter(|&at| at <= length) else {
                continue;
            };
            if !pool.contains_key(&at) {
                if self.places >= MOST_PLACES {
                    continue;
                }
                self.places += 1;
            }
            let place = pool.entry(at).or_default();
            match sighting {
                Sighting::Exact(code) => place.exact = Some(code),
                Sighting::Node(name) => place.node = Some(name),
                Sighting::Sampled(code) => {
                    let known = place
                        .sampled
                        .iter()
                        .position(|one| Arc::ptr_eq(&one.0, &code));
                    match known {
                        Some(known) => {
                            place.sampled[known].1 = place.sampled[known].1.saturating_add(1)
                        }
                        None if place.sampled.len() < MOST_AT_A_PLACE => {
                            place.sampled.push((code, 1))
                        }
                        None => {}
                    }
                }
            }
        }
    }
}
