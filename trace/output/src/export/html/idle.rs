//! Tells the sleep of idle threads from the waits that make a step longer.

use std::ptr;

use profd_analysis::aggregates::Aggregates;
use profd_analysis::capture::Capture;
use profd_analysis::site::Sites;
use profd_capture::model::{Frame, FrameKind};
use profd_frameworks::FrameTraits;
use profd_frameworks::cause::Cause;
use rustc_hash::{FxHashMap, FxHashSet};

use crate::export::stacks::WeightedStack;

/// A loop that waits for less of its time on one sleep of another thread only meets it by chance.
/// A library's threads pass data on, so the loop often meets them where they are otherwise idle.
const LEAST_AWAITED: f64 = 0.005;
const LEAST_AWAITED_IN_LIBRARY: f64 = 0.1;

type Thread = (*const Capture, u32);

pub struct IdleThreads<'a> {
    sites: Sites,
    loops: FxHashSet<Thread>,
    /// The places at which other threads slept while a loop waited for them.
    awaited: FxHashMap<Thread, Vec<&'a str>>,
}

impl<'a> IdleThreads<'a> {
    pub fn of(aggregates: &'a Aggregates<'_>) -> Self {
        let (mut loops, mut awaited) = (FxHashSet::default(), FxHashMap::<_, Vec<_>>::default());
        for stepper in &aggregates.steppers {
            let capture = ptr::from_ref(stepper.capture);
            loops.extend(stepper.thread.map(|thread| (capture, thread)));
            let mut places = FxHashMap::<_, f64>::default();
            for entry in stepper
                .entries
                .iter()
                .filter(|entry| entry.starved.is_none())
            {
                if let Some(culprit) = entry.culprit.filter(|one| !one.cause.is_plain_work()) {
                    let site = &aggregates.sites[culprit.site];
                    let least = match site.is_users || culprit.cause == Cause::FileIo {
                        true => LEAST_AWAITED,
                        false => LEAST_AWAITED_IN_LIBRARY,
                    };
                    *places.entry((culprit.thread, site.name())).or_default() += entry.ns / least;
                }
            }
            places.retain(|_, weighed_ns| *weighed_ns >= stepper.total_ns());
            for (thread, name) in places.into_keys() {
                awaited.entry((capture, thread)).or_default().push(name);
            }
        }
        Self {
            sites: Sites::new(aggregates.sites.user_code()),
            loops,
            awaited,
        }
    }

    /// Whether the thread runs no loop, sleeps, and holds no loop up by that.
    pub fn holds(&mut self, capture: &Capture, weighted: &WeightedStack<'_>) -> bool {
        let thread = weighted
            .thread
            .map(|thread| (ptr::from_ref(capture), thread));
        let may_sleep = weighted.is_blocked || capture.is_imported;
        let Some(thread) = thread.filter(|thread| may_sleep && !self.loops.contains(thread)) else {
            return false;
        };
        let site = self.sites.of(weighted.stack);
        let site = &self.sites[site];
        let waits = |leaf: &Frame| {
            leaf.kind == FrameKind::Python
                && FrameTraits::of(leaf, self.sites.user_code()).wait.is_some()
        };
        // A trace records no waits, so only a call's name says that it is one.
        let sleeps = weighted.is_blocked
            || matches!(site.cause, Cause::Sleep | Cause::Lock)
            || site.wait == Cause::Queue
            || weighted.stack.last().is_some_and(waits);
        sleeps
            && !self
                .awaited
                .get(&thread)
                .is_some_and(|names| names.contains(&site.name()))
    }
}
