//! Where a request's coroutine is suspended. No event tells, so the engine reads it from outside.

use std::ops::Range;
use std::sync::Arc;

use profd_ebpf::monotonic_ns;
use profd_frameworks::known::asgi::{HAND_OFF, HANDED_OVER};
use profd_unwind::python::{Code, Coroutines, Frame, Progress};
use rustc_hash::FxHashMap;

use super::served::Served;
use crate::collectors::Context;
use crate::output::Frames;
use crate::processes::ProcessKey;
use crate::processes::objects::Interpreter;
use crate::stacks::RawStack;
use crate::{MILLISECOND, SECOND};

/// A request is looked at again after this share of its age, which keeps its lines' shares as exact.
const LOOKS_PER_AGE: u64 = 32;
const LONGEST_REST_NS: u64 = 100 * MILLISECOND;
/// A code object's address can be reused, so what has been read is kept only for this long.
const MEMORY_NS: u64 = 10 * SECOND;
/// A pool's thread has its job in one of this many outermost frames.
const JOB_FRAMES: usize = 6;

/// The code objects and offsets of the coroutines that await each other.
type Place = Vec<(u64, i64)>;

pub(super) enum Found {
    Running,
    Finished,
    /// With the thread that works for it meanwhile, by its id in its own PID namespace.
    Suspended(Arc<RawStack>, Option<u32>),
}

/// Reads one process's coroutines.
#[derive(Default)]
pub(super) struct Inspector {
    stacks: FxHashMap<Place, Arc<RawStack>>,
    since_ns: u64,
    /// By the address of a variable's value, the thread that has it. It is read once for each look.
    jobs: Option<FxHashMap<u64, u32>>,
}

impl Inspector {
    pub fn begin(&mut self) {
        self.jobs = None;
        if monotonic_ns() > self.since_ns + MEMORY_NS {
            (self.stacks, self.since_ns) = (FxHashMap::default(), monotonic_ns());
        }
    }

    /// None if the coroutine moved on while it was being read.
    pub fn inspect(
        &mut self,
        interpreter: &Interpreter,
        (frame, code): (u64, u64),
        known: &Awaits,
    ) -> Option<Found> {
        let objects = interpreter.objects()?;
        let (memory, layout) = (objects.memory, objects.layout);
        let coroutines = Coroutines { memory, layout };
        match coroutines.progress(frame, code) {
            Progress::Running => return Some(Found::Running),
            Progress::Finished => return Some(Found::Finished),
            Progress::Suspended => {}
        }
        let frames = coroutines.awaits(frame)?;
        let place_of =
            |frames: &[Frame]| Vec::from_iter(frames.iter().map(|one| (one.code, one.offset)));
        let place = place_of(&frames);
        if coroutines.progress(frame, code) != Progress::Suspended {
            return None;
        }
        if !self.stacks.contains_key(&place) {
            // It may have gone on to another await meanwhile, and the frames be a mix of the two.
            if place_of(&coroutines.awaits(frame)?) != place {
                return None;
            }
            let read = |&(code, offset): &(u64, i64)| {
                Some((Arc::new(Code::read(memory, layout, code)?), offset))
            };
            let codes: Vec<_> = place.iter().map(read).collect::<Option<_>>()?;
            (self.stacks).insert(
                place.clone(),
                Arc::new(RawStack::of_coroutines(codes.into_iter())),
            );
        }
        let stack = Arc::clone(&self.stacks[&place]);
        let hand_off = stack
            .python_frames()
            .position(|(code, _)| code.name.ends_with(HAND_OFF));
        let helper = hand_off
            .filter(|_| !known.has_helper_at(&stack))
            .and_then(|at| {
                let jobs = self.jobs.get_or_insert_with(|| {
                    let threads = interpreter.outermost_frames(JOB_FRAMES).into_iter();
                    let frames = threads
                        .flat_map(|(tid, frames)| frames.into_iter().map(move |one| (tid, one)));
                    let locals = |(tid, frame)| {
                        coroutines
                            .locals(frame)
                            .into_iter()
                            .map(move |one| (one, tid))
                    };
                    frames.flat_map(locals).collect()
                });
                let mut own = coroutines.locals(frames[at].address).into_iter();
                own.find_map(|value| {
                    let tid = *jobs.get(&value)?;
                    (objects.class_name(value)? == HANDED_OVER).then_some(tid)
                })
            });
        Some(Found::Suspended(stack, helper))
    }
}

/// What has been seen of one coroutine.
pub(super) struct Awaits {
    /// Where it awaits, and since when.
    place: Option<Arc<RawStack>>,
    since_ns: u64,
    /// The capture's id of the thread that works for it there, and since when.
    helper: Option<(u32, u64)>,
    /// When it was last found unfinished, and when it last had its own thread.
    alive_ns: u64,
    last_run: Range<u64>,
    pub finished_by_ns: Option<u64>,
    /// When its thread was at work, if it woke from a wait since the coroutine was last seen.
    woken_ns: Option<u64>,
}

impl Awaits {
    pub fn new(start_ns: u64) -> Self {
        Self {
            place: None,
            since_ns: start_ns,
            helper: None,
            alive_ns: start_ns,
            last_run: start_ns..start_ns,
            finished_by_ns: None,
            woken_ns: None,
        }
    }

    pub fn is_due(&self, start_ns: u64, now_ns: u64) -> bool {
        let rest_ns = (now_ns.saturating_sub(start_ns) / LOOKS_PER_AGE).min(LONGEST_REST_NS);
        self.finished_by_ns.is_none() && now_ns >= self.alive_ns + rest_ns
    }

    fn is_at(&self, stack: &RawStack) -> bool {
        (self.place.as_deref()).is_some_and(|own| std::ptr::eq(own, stack))
    }

    fn has_helper_at(&self, stack: &RawStack) -> bool {
        self.helper.is_some() && self.is_at(stack) && self.last_run.end <= self.alive_ns
    }

    pub fn ran(&mut self, span: Range<u64>) {
        self.last_run = span;
    }

    /// When it changed what it does, given that it has by now.
    fn change_ns(&self, now_ns: u64) -> u64 {
        match self.last_run.end > self.alive_ns {
            true => self.last_run.end.min(now_ns),
            false => self.alive_ns.min(now_ns).midpoint(now_ns),
        }
    }

    pub fn likely_end_ns(&self, by_ns: u64) -> u64 {
        if let Some(woken_ns) = self.woken_ns {
            return woken_ns.min(by_ns);
        }
        self.change_ns(
            self.finished_by_ns
                .map_or(by_ns, |own_ns| own_ns.min(by_ns)),
        )
    }

    /// `woke` has the time at which its thread last woke, and one at which that was at work since.
    pub fn update(
        &mut self,
        context: &mut Context,
        key: ProcessKey,
        request: &Served,
        (found, woke): (Option<Found>, Option<(u64, u64)>),
    ) {
        let now_ns = monotonic_ns();
        match found {
            None => return,
            Some(Found::Finished) => {
                let seen_ns = self.alive_ns.max(self.last_run.end);
                self.woken_ns = woke.filter(|woke| woke.0 > seen_ns).map(|woke| woke.1);
                return self.finished_by_ns = Some(now_ns);
            }
            Some(Found::Running) => {}
            Some(Found::Suspended(stack, helper)) => {
                let change_ns = self.change_ns(now_ns);
                if self.place.is_some()
                    && (!self.is_at(&stack) || helper.is_some() && self.helper.is_some())
                {
                    self.close(context, key, request, change_ns);
                }
                self.place = Some(stack);
                if let Some((tid, member)) = helper.zip(context.members.recorded(key)) {
                    self.helper = Some((member.inner_thread(context.output, tid), change_ns));
                }
            }
        }
        self.alive_ns = now_ns;
    }

    /// Writes the present await, which ends at this time.
    pub fn close(&mut self, context: &mut Context, key: ProcessKey, request: &Served, end_ns: u64) {
        let since_ns = std::mem::replace(&mut self.since_ns, end_ns);
        if let Some(stack) = self.place.take() {
            request.write_part(
                context,
                key,
                request.thread,
                since_ns..end_ns,
                Frames::Python(stack),
            );
        }
        if let Some((thread, since_ns)) = self.helper.take() {
            // The helper was done before the coroutine went on.
            let resumed_ns = Some(self.last_run.start).filter(|&ns| ns > since_ns);
            let end_ns = resumed_ns.map_or(end_ns, |ns| ns.min(end_ns));
            request.write_part(context, key, thread, since_ns..end_ns, Frames::None);
        }
    }
}
