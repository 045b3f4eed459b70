//! What is known of a capture's requests, once its events have been read.

use std::collections::BTreeMap;

use profd_capture::model::Request;
use profd_frameworks::cause::Cause;
use rustc_hash::FxHashMap;

use crate::IndexSet;
use crate::capture::Capture;
use crate::site::{Line, SiteId};

/// Something that a request spends time on.
#[derive(Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Activity {
    /// An index of [`RequestTimes::paths`].
    pub path: usize,
    pub site: SiteId,
    pub cause: Cause,
    /// It is another task's, which keeps the request from its event loop.
    pub is_others: bool,
}

/// The time of each, and the samples that it comes from.
pub type Profile = FxHashMap<Activity, (f64, u64)>;

pub struct Served<'a> {
    pub request: &'a Request,
    /// On a CPU.
    pub running_ns: u64,
    /// The part of its time suspended in which its event loop had other work.
    pub loop_busy_share: f64,
    /// Only the slowest have one.
    pub profile: Option<Profile>,
}

/// The requests of one name that are not much longer than its median.
#[derive(Default)]
pub struct Usual {
    pub median_ns: u64,
    /// How many whole requests have the name, and how many of those are usual.
    pub of_name: usize,
    pub count: usize,
    pub profile: Profile,
}

/// A stretch in which one call kept an event loop from its other tasks.
pub struct Hold {
    pub thread: u32,
    pub start_ns: u64,
    pub end_ns: u64,
    pub activity: Activity,
    /// How many requests went on just after it, and the time that they lost in all.
    pub delayed: u64,
    pub delay_ns: u64,
    /// Requests began just after it, which will have been waiting to be read.
    pub has_queue: bool,
}

pub struct RequestTimes<'a> {
    pub capture: &'a Capture,
    pub all: Vec<Served<'a>>,
    pub usual: BTreeMap<&'a str, Usual>,
    /// The lines from a request's handler on.
    pub paths: IndexSet<Vec<Line>>,
    pub holds: Vec<Hold>,
    pub awaits: Vec<Await>,
}

/// A request awaits something other than a busy event loop, or a thread that is watched itself.
pub struct Await {
    pub request_start_ns: u64,
    pub thread: u32,
    pub site: SiteId,
    pub ns: f64,
}
