//! The blocking time of a stepping process: the time that holds its steps up, and that findings can
//! claim. For a job on the CPU that is all the time of the loop's thread. For a job on a GPU it is
//! only the GPU's idle time, since whatever the CPU does behind a busy GPU costs nothing.
//! Time in which a server has no work holds nothing up, and is left out.

use profd_frameworks::cause::Cause;

use crate::aggregates::{
    Aggregates, Device, Entry, Group, IDLE, OUTSIDE, Piece, Starved, SteppingProcess,
};
use crate::requests::RequestTimes;
use crate::site::{NOWHERE, Site, SiteId, Sites};
use crate::units;

/// A finding is shown if its fix would gain this share of the job's own time.
pub const MIN_GAIN: f64 = 0.05;
/// With fewer samples there is no finding, and with under twice as many it is tentative.
pub(super) const MIN_SAMPLES: u64 = 10;
/// Less than this share of the whole step is never a finding, even if waits for a CPU leave little
/// else.
const MIN_SHARE_OF_STEP: f64 = 0.02;
const LEAST_SHARE_OF_RECORDING: f64 = 0.005;

pub struct BlockingTime<'a> {
    pub sites: &'a Sites,
    pub stepper: &'a SteppingProcess<'a>,
    /// Those of its capture.
    pub requests: Option<&'a RequestTimes<'a>>,
    /// The busiest GPU, for a job that has one at work during most of its steps.
    pub device: Option<&'a Device>,
    pub entries: Vec<&'a Entry>,
    /// The length of the steps that the entries cover, with and without the waits for a CPU. The
    /// second is the job's "own time".
    pub total_ns: f64,
    pub own_ns: f64,
    /// How many steps that time amounts to or, for a server that is judged by them, how many requests.
    pub steps: f64,
}

impl<'a> BlockingTime<'a> {
    pub fn all(aggregates: &'a Aggregates<'a>) -> Vec<Self> {
        (aggregates.steppers.iter())
            .map(|stepper| Self::of(aggregates, stepper))
            .collect()
    }

    fn of(aggregates: &'a Aggregates<'a>, stepper: &'a SteppingProcess<'a>) -> Self {
        let span_ns = |device: &Device| device.in_steps().iter().sum::<f64>();
        let busy_ns = |device: &Device| span_ns(device) - device.in_steps()[IDLE];
        let busiest = stepper
            .devices
            .iter()
            .max_by(|a, b| busy_ns(a).total_cmp(&busy_ns(b)));
        let device = busiest.filter(|device| device.is_in_use);
        let by_request = stepper.by_request.as_ref();
        let of_requests = by_request
            .and_then(|one| one.entries.as_ref())
            .filter(|_| device.is_none());
        let entries = device
            .map_or(of_requests.unwrap_or(&stepper.entries), |device| {
                &device.idle
            })
            .iter();
        let (idle, entries): (Vec<&Entry>, Vec<&Entry>) = (entries
            .filter(|entry| entry.bucket != OUTSIDE))
        .partition(|entry| entry.cause == Cause::NoWork);
        let whole_ns = device.map_or(stepper.total_ns(), span_ns).max(1.0);
        let total_ns = match of_requests {
            Some(_) => entries.iter().map(|entry| entry.ns).sum::<f64>().max(1.0),
            None => (whole_ns - Group::of(idle).ns).max(1.0),
        };
        // With no steps, start-up cannot be told from the rest by its time.
        let is_start_up = |entry: &Entry| !stepper.has_steps && entry.cause == Cause::Import;
        let apart = entries
            .iter()
            .filter(|one| one.starved.is_some() || is_start_up(one));
        Self {
            sites: &aggregates.sites,
            stepper,
            requests: (aggregates.requests.iter())
                .find(|one| std::ptr::eq(one.capture, stepper.capture)),
            device,
            total_ns,
            own_ns: (total_ns - apart.map(|entry| entry.ns).sum::<f64>()).max(1.0),
            steps: match stepper.has_steps {
                _ if let Some(by_request) = by_request => by_request.count as f64,
                true => stepper.steps() * whole_ns / stepper.total_ns().max(1.0),
                false => 1.0,
            },
            entries,
        }
    }

    /// Whether its clients set its pace. To make its work shorter then shortens no step, but each
    /// client's wait.
    pub fn serves(&self) -> bool {
        self.stepper.is_often_idle() && !self.stepper.trains || self.stepper.by_request.is_some()
    }

    /// What its costs are those of.
    pub fn unit(&self) -> &'static str {
        (self.stepper.by_request.as_ref()).map_or("step", |_| "request")
    }

    /// How many of those a mean is of. None if it has neither steps nor requests.
    pub fn count(&self) -> Option<f64> {
        let requests = self.stepper.by_request.as_ref().map(|one| one.count as f64);
        requests.or(self.stepper.step_count())
    }

    /// The entries that `keep` accepts, without the waits for a CPU.
    pub fn own(&self, keep: impl Fn(&Entry, &Site) -> bool) -> Group<'a> {
        let entries = self
            .entries
            .iter()
            .copied()
            .filter(|one| one.starved.is_none());
        Group::of(entries.filter(|entry| keep(entry, &self.sites[entry.site])))
    }

    /// The GPU work whose name `keep` accepts, as a mean over the GPUs, scaled to `total_ns`.
    pub fn gpu_work(&self, keep: impl Fn(&str) -> bool) -> Vec<Entry> {
        let scale = self.steps / self.stepper.steps() / self.stepper.devices.len().max(1) as f64;
        let work = (self.stepper.gpu.iter().enumerate())
            .filter(|(_, (key, _))| self.device.is_some() && keep(&key.2));
        work.map(|(index, (key, amount))| Entry {
            piece: Piece::of_work(index, &key.2),
            ..Entry::of_work(key.1, amount, scale)
        })
        .collect()
    }

    pub fn starved(&self, by: Starved) -> Group<'a> {
        Group::of((self.entries.iter().copied()).filter(|entry| entry.starved == Some(by)))
    }

    /// Whether the group takes at least this share of the job's own time, less the sampling error.
    pub fn exceeds(&self, group: &Group<'_>, share: f64) -> bool {
        let sure_ns = match group.samples() {
            Some(..MIN_SAMPLES) => 0.0,
            Some(samples) => group.ns * (1.0 - 1.0 / (samples as f64).sqrt()),
            None => group.ns,
        };
        // The little that an idle server does is all of its own time, and yet of no interest.
        sure_ns >= LEAST_SHARE_OF_RECORDING * self.stepper.idle_ns()
            && sure_ns >= (share * self.own_ns).max(MIN_SHARE_OF_STEP * self.total_ns)
    }

    /// The share of the job's own time from which an occasional cost is worth a replay. If it strikes
    /// the ranks in turn, it gains more than it costs any one of them.
    pub fn least_occasional_share(&self) -> f64 {
        self.stepper.rank().map_or(MIN_GAIN, |_| MIN_SHARE_OF_STEP)
    }

    /// The functions that each exceed the share or, if only their sum does, that sum.
    pub fn by_function(&self, group: Group<'a>, share: f64) -> Vec<Group<'a>> {
        let parts = group.split(|entry| self.sites[entry.site].function());
        let parts = parts.into_iter().map(|(_, part)| part);
        let mut large = Vec::from_iter(parts.filter(|part| self.exceeds(part, share)));
        if large.is_empty() && self.exceeds(&group, share) {
            large.push(group);
        }
        large
    }

    /// The site that stands for a group: the costliest line of its costliest function.
    pub fn main_site(&self, group: &Group<'_>, site: impl Fn(&Entry) -> SiteId) -> &'a Site {
        let sites = self.sites;
        let function = group.largest(|entry| sites[site(entry)].function());
        let line = function.largest(|entry| sites[site(entry)].name());
        let callee = line.largest(|entry| &sites[site(entry)].callee);
        &sites[callee.main(&site).unwrap_or(NOWHERE)]
    }

    /// Such as `12.00 ms a step`.
    pub fn cost(&self, ns: f64) -> String {
        let each = self
            .count()
            .map_or(String::new(), |_| format!(" a {}", self.unit()));
        format!("{}{each}", units::duration((ns / self.steps) as u64))
    }

    /// Opens a sentence that says what the loop's thread does.
    pub fn lead_in(&self) -> &'static str {
        if self.device.is_some() {
            "The GPU idles while "
        } else {
            ""
        }
    }
}
