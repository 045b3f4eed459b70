//! Reads a recording once, into the sums from which every analysis works. Memory grows with the
//! number of steps, threads and distinct lines, but not with the number of events.
//!
//! `first_pass` reads the events, and sorts waits, calls and GPU work on disk as `spans`. `gaps`
//! finds where each GPU was idle. `sweep` then goes through all spans in order of time, and books in
//! a `ledger` what the loop's thread, and the thread that ends each gap, were doing. A ledger's
//! entries are what the analyses read.

pub mod arrivals;
mod device;
mod family;
mod first_pass;
mod gaps;
pub mod gpu_waits;
mod group;
mod job_labels;
mod labels;
mod ledger;
mod links;
pub mod meetings;
mod no_work;
mod process;
mod scopes;
mod serving;
mod shifts;
mod spans;
mod spins;
mod streams;
mod sweep;
mod thread_states;
mod threads;

use std::collections::BTreeMap;

use itertools::Itertools;
use profd_capture::Counter;
use profd_capture::model::{Event, StepPosition};
use profd_capture::proto::Process;
use profd_frameworks::cause::{Cause, Phase};
use rustc_hash::FxHashSet;

use self::arrivals::Arrivals;
pub use self::device::Device;
use self::family::Family;
use self::first_pass::{FirstPass, Gathered};
use self::gpu_waits::GpuWaits;
pub use self::group::Group;
use self::ledger::KeptWaits;
pub use self::ledger::{Entry, Piece, Starved};
use self::links::{Links, SlowLink};
use self::meetings::Meetings;
use self::no_work::NoWork;
pub use self::process::{ByRequest, EventCounts, OUTSIDE, Period, Pooling, SteppingProcess};
use self::spans::Span;
pub use self::spans::{COMMUNICATION, COMPUTE, COPY, Collective, IDLE};
use self::spins::SpinWatcher;
use self::sweep::{Pool, Sweep, Watcher};
use self::thread_states::{ThreadState, ThreadStates};
use crate::capture::Capture;
use crate::requests::{RequestTimes, Tracker};
use crate::site::{NOWHERE, SiteId, Sites};
use crate::sorter::Sorter;
use crate::{Error, Recording};

pub struct Aggregates<'a> {
    pub sites: Sites,
    pub steppers: Vec<SteppingProcess<'a>>,
    /// For each stepping process.
    pub arrivals: Vec<Arrivals>,
    /// By the indices of two stepping processes: how long the first waited in the collectives to
    /// which the second came last.
    pub waits_for: BTreeMap<(usize, usize), f64>,
    pub meetings: Meetings,
    /// For each capture that has requests.
    pub requests: Vec<RequestTimes<'a>>,
    pub slow_link: Option<SlowLink>,
    /// By the `name` and `kind` of a collective's rows, its mean time after the last rank has come.
    pub transfers_ns: rustc_hash::FxHashMap<(u64, u64), f64>,
    /// Launchers, and captures with no steps beside ones with steps. No analysis looks at them.
    pub left_out: Vec<SteppingProcess<'a>>,
}

impl<'a> Aggregates<'a> {
    /// `also` sees every event, so that a caller needs no pass of its own.
    pub fn of(
        recording: &'a Recording,
        pooling: Pooling,
        also: &mut dyn FnMut(&Capture, StepPosition, &Event),
    ) -> Result<Self, Error> {
        let first = Self::read(recording, pooling, also, &[])?;
        let is_paced = |one: &SteppingProcess<'_>| one.has_steps && one.is_often_idle();
        // A server's long steps are those with much work, which only a first reading has shown.
        match pooling {
            Pooling::OutliersApart if first.steppers.iter().any(is_paced) => {
                Self::read(recording, pooling, &mut |_, _, _| {}, &first.steppers)
            }
            _ => Ok(first),
        }
    }

    fn read(
        recording: &'a Recording,
        pooling: Pooling,
        also: &mut dyn FnMut(&Capture, StepPosition, &Event),
        earlier: &[SteppingProcess<'a>],
    ) -> Result<Self, Error> {
        let (mut sites, mut all) = (Sites::new(&recording.user_code), Vec::new());
        let mut earlier = earlier.iter();
        let mut collectives = Sorter::default();
        let (mut meetings, mut requests) = (Meetings::default(), Vec::new());
        for capture in &recording.captures {
            let family = Family::of(capture);
            let (mut steppers, owners) = SteppingProcess::all(capture, &family, pooling);
            let with_steps = steppers.iter_mut().filter(|stepper| stepper.has_steps);
            for (stepper, earlier) in with_steps.zip(&mut earlier) {
                stepper.set_idle(earlier.periods.iter().map(|period| period.idle_ns));
                stepper.pool(pooling);
            }
            let mut first_pass = FirstPass {
                capture,
                steppers: &mut steppers,
                first_stepper: all.len(),
                owners,
                sites: &mut sites,
                collectives: &mut collectives,
                meetings: &mut meetings,
                found: Gathered::new(capture),
            };
            let mut tracker = Tracker::new(capture);
            for event in capture.events()? {
                let (place, event) = event?;
                also(capture, place, &event);
                tracker.observe(&event, first_pass.sites);
                first_pass.observe(event).map_err(Error::Temporary)?;
            }
            let found = first_pass.finish().map_err(Error::Temporary)?;
            let times = sweep_in_time_order(
                (found, tracker),
                &family,
                &mut steppers,
                all.len(),
                &mut sites,
                &mut collectives,
            )
            .map_err(Error::Temporary)?;
            requests.extend((!times.all.is_empty()).then_some(times));
            all.append(&mut steppers);
        }
        let is_aside = find_left_out(&all);
        let (mut links, mut waits_for) = (Links::default(), BTreeMap::new());
        // The index that each will have without those that are left out.
        let places = is_aside.iter().scan(0, |kept, &is_aside| {
            Some(std::mem::replace(kept, *kept + usize::from(!is_aside)))
        });
        let places = Vec::from_iter(places);
        let arrivals = collectives
            .finish()
            .and_then(|sorted| {
                arrivals::compare(sorted, &all, &is_aside, &mut meetings, &mut |rows| {
                    links.add(rows);
                    for (waiter, last, ns) in arrivals::waits(rows) {
                        *waits_for.entry((places[waiter], places[last])).or_default() += ns;
                    }
                })
            })
            .map_err(Error::Temporary)?;
        let mut slow_link = links.slowest(|stepper| all[stepper].rank());
        if let Some(link) = &mut slow_link {
            (link.steppers.iter_mut()).for_each(|stepper| *stepper = places[*stepper]);
            let shares = std::mem::take(&mut link.shares).into_iter();
            link.shares
                .extend(shares.map(|((at, kind), share)| ((places[at], kind), share)));
        }
        let mut aggregates = Self {
            sites,
            steppers: Vec::new(),
            arrivals: Vec::new(),
            waits_for,
            meetings,
            requests,
            slow_link,
            transfers_ns: links.means_ns(),
            left_out: Vec::new(),
        };
        for ((stepper, arrivals), is_aside) in all.into_iter().zip(arrivals).zip(is_aside) {
            if is_aside {
                aggregates.left_out.push(stepper);
            } else {
                aggregates.steppers.push(stepper);
                aggregates.arrivals.push(arrivals);
            }
        }
        aggregates.mark_shared_ranks();
        Ok(aggregates)
    }

    /// All the time of the loops' threads.
    pub fn of_loops(&self) -> Group<'_> {
        Group::of(self.steppers.iter().flat_map(|stepper| &stepper.entries))
    }

    fn mark_shared_ranks(&mut self) {
        let stepping = self.steppers.iter().filter(|stepper| stepper.has_steps);
        let holders = stepping.filter_map(|stepper| {
            let (capture, process) = (stepper.capture, stepper.process?);
            Some((process.rank?, &capture.header.host, process.pid))
        });
        let counts = holders.unique().counts_by(|(rank, ..)| Some(rank));
        for stepper in &mut self.steppers {
            stepper.shares_rank = counts.get(&stepper.rank()) > Some(&1);
        }
    }
}

/// The passes that need the order of time.
fn sweep_in_time_order<'a>(
    (mut found, tracker): (Gathered, Tracker<'a>),
    family: &Family<'_>,
    steppers: &mut [SteppingProcess<'_>],
    first_stepper: usize,
    sites: &mut Sites,
    collectives: &mut Sorter<Collective>,
) -> std::io::Result<RequestTimes<'a>> {
    let no_work = NoWork::new(sites.with_cause(NOWHERE, Cause::NoWork), steppers);
    let pools = found.threads.pool().into_iter().map(Pool::of).collect();
    found.threads.relate(family);
    let loop_threads = Vec::from_iter(steppers.iter().enumerate().map(|(index, stepper)| {
        match stepper.process.filter(|_| stepper.has_steps) {
            Some(process) => {
                let programs = family.programs(process.pid).iter().rev();
                let mut programs = programs.skip_while(|one| one.id != process.id);
                programs.find_map(|one| found.threads.loop_thread_in(one.id))
            }
            None => found
                .threads
                .loop_thread_of(index, stepper.rank().is_some()),
        }
    }));
    for device in &mut found.devices {
        let calls = found.blocking_calls.iter().copied();
        device.waits =
            GpuWaits::of(calls.filter(|call| Some(call.thread) == loop_threads[device.stepper]));
    }
    gaps::find(
        found.work.finish()?,
        &mut found.devices,
        steppers,
        &found.streams,
        &mut found.spans,
    )?;
    let of_devices = (found.devices.iter()).flat_map(|device| {
        [device.stepper; gaps::LEDGERS].map(|stepper| Watcher::new(stepper, false))
    });
    let mut watchers = Vec::from_iter(of_devices);
    for (index, (stepper, &loop_thread)) in steppers.iter().zip(&loop_threads).enumerate() {
        let shifts =
            loop_thread.map(|loop_thread| shifts::of(stepper, loop_thread, &found.threads, family));
        for (thread, times) in shifts.into_iter().flatten() {
            found.spans.push(Span {
                other: watchers.len() as u32,
                ..Span::new(spans::SHIFT, thread, times, NOWHERE)
            })?;
        }
        watchers.push(Watcher::new(index, loop_thread.is_some()));
    }
    let plans = (steppers.iter().enumerate().zip(&loop_threads)).map(|(stepper, &loop_thread)| {
        serving::Plan::of(stepper, loop_thread, &found.threads, &tracker)
    });
    let plans = Vec::from_iter(plans);
    for (index, plan) in plans.iter().enumerate() {
        let mut push = |kind, other: usize, thread, times| {
            let span = Span::new(kind, thread, times, NOWHERE);
            found.spans.push(Span {
                other: other as u32,
                ..span
            })
        };
        for &times in plan.busy.iter().filter(|times| times.0 < times.1) {
            push(spans::SERVING, index, spans::NO_THREAD, times)?;
        }
        for lane in &plan.lanes {
            for &(thread, times) in lane {
                push(spans::SHIFT, watchers.len(), thread, times)?;
            }
            watchers.push(Watcher::of_lane(index));
        }
    }
    let request_times = tracker.finish(sites);
    let sites = &*sites;
    let threads = &found.threads.list;
    let mut sweep = Sweep {
        watchers,
        threads: &found.threads,
        now: ThreadStates {
            sites,
            threads,
            states: vec![ThreadState::default(); threads.len()],
            is_imported: steppers[0].capture.is_imported,
            loop_threads: loop_threads.clone(),
            helpers: vec![None; steppers.len()],
        },
        no_work,
        is_serving: Vec::from_iter(
            plans
                .iter()
                .map(|plan| (!plan.busy.is_empty()).then_some(false)),
        ),
        spins: SpinWatcher::new(steppers.len()),
        steppers,
        first_stepper,
        pools,
        collectives,
    };
    sweep.run(found.spans.finish()?)?;
    let Sweep {
        watchers,
        pools,
        no_work,
        spins,
        ..
    } = sweep;
    for (index, (stepper, idle_ns)) in steppers.iter_mut().zip(no_work.idle_ns).enumerate() {
        stepper.set_idle(idle_ns);
        stepper.spins = spins.finish(index, |thread| threads[thread as usize].id);
    }

    let launch_sites = steppers
        .iter()
        .flat_map(|stepper| stepper.gpu.keys())
        .map(|key| &sites[key.1]);
    let launchers = launch_sites.flat_map(|site| site.line.iter().chain(&site.caller));
    let launchers = FxHashSet::from_iter(launchers.map(|line| line.function.clone()));
    let launches = |site: SiteId| {
        (sites[site].line.as_ref()).is_none_or(|line| launchers.contains(&line.function))
    };
    let lost = |counter| steppers[0].capture.counters.get(counter) > 0;
    let waits = match found.has_waits {
        false => KeptWaits::None,
        true if lost(Counter::WaitsLost) || lost(Counter::ContextSwitchesLost) => KeptWaits::Some,
        true => KeptWaits::All,
    };
    let mut pieces = (0..).map(Piece::Watched);
    let mut ledgers = watchers.into_iter().map(|watcher| {
        let mut entries = watcher.ledger.close(sites, waits, &launches);
        for (entry, piece) in entries.iter_mut().zip(&mut pieces) {
            entry.piece = piece;
        }
        for culprit in entries
            .iter_mut()
            .filter_map(|entry| entry.culprit.as_mut())
        {
            culprit.thread = threads
                .get(culprit.thread as usize)
                .map_or(0, |thread| thread.id);
        }
        entries
    });
    for device in found.devices {
        (steppers[device.stepper].devices).push(device.with_blame(&mut ledgers));
    }
    for ((stepper, loop_thread), entries) in steppers.iter_mut().zip(loop_threads).zip(&mut ledgers)
    {
        let Some(thread) = loop_thread.map(|index| &threads[index as usize]) else {
            continue;
        };
        let pool = pools[thread.pool];
        if !stepper.has_steps {
            let process = stepper.capture.processes.get(&thread.process);
            let is_same_rank = |one: &&Process| one.rank == stepper.rank();
            stepper.process = process.filter(is_same_rank).or(stepper.process);
        }
        (stepper.thread, stepper.entries) = (Some(thread.id), entries);
        (stepper.cpus, stepper.contending_threads) =
            (pool.cpus, pool.thread_ns / pool.full_ns.max(1.0));
    }
    let of_lanes = plans
        .iter()
        .map(|plan| Vec::from_iter(ledgers.by_ref().take(plan.lanes.len()).flatten()));
    for ((stepper, plan), mut entries) in steppers
        .iter_mut()
        .zip(&plans)
        .zip(Vec::from_iter(of_lanes))
    {
        // An event loop's idle time is no request's, but a handler's own event loop is.
        if stepper.capture.requests.iter().any(|one| one.is_coroutine) {
            entries.retain(|entry| !sites[entry.site].awaits_work);
        }
        entries.extend(plan.awaits((stepper, &request_times), &mut pieces));
        stepper.by_request = plan.by_request.clone().map(|by_request| ByRequest {
            entries: (!plan.lanes.is_empty()).then_some(entries),
            ..by_request
        });
    }
    Ok(request_times)
}

/// For each stepping process, whether it stands beside the job and is no part of it: it makes no
/// steps while others do or, with no steps at all, it starts ranks that train and does not train
/// itself.
fn find_left_out(steppers: &[SteppingProcess<'_>]) -> Vec<bool> {
    if steppers.iter().any(|stepper| stepper.has_steps) {
        return steppers.iter().map(|stepper| !stepper.has_steps).collect();
    }
    let trains = |stepper: &SteppingProcess<'_>| {
        stepper.kept.gpu_records > 0 || stepper.entries.iter().any(|one| one.phase != Phase::Other)
    };
    let by_capture = steppers.chunk_by(|a, b| std::ptr::eq(a.capture, b.capture));
    let launches = by_capture.flat_map(|steppers| {
        let family = Family::of(steppers[0].capture);
        let trainers = steppers.iter().filter(|stepper| trains(stepper));
        let above =
            trainers.flat_map(|stepper| stepper.process.map(|one| family.line(one).skip(1)));
        let above = FxHashSet::from_iter(above.flatten().map(|one| one.pid));
        let is_above = move |one: &Process| above.contains(&one.pid);
        (steppers.iter())
            .map(move |stepper| !trains(stepper) && stepper.process.is_some_and(&is_above))
    });
    launches.collect()
}
