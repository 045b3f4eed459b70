//! How much memory each member has, and how near it is to its limit.

use std::sync::{Arc, Mutex};
use std::time::Instant;

use profd_capture::model::{Level, Metric};
use profd_capture::proto::out_of_memory::Holder;
use rustc_hash::FxHashMap;

use super::background::Background;
use super::shared::TakenShared;
use crate::collectors::Context;
use crate::processes::procfs::Resident;
use crate::processes::sharing::{SharedMemory, Sharing};
use crate::processes::{MemoryLimits, MemoryUsage, ProcessKey, headroom};
use crate::{MILLISECOND, SECOND, lock};

const BETWEEN_READINGS_NS: u64 = 5 * MILLISECOND;
/// A reading that comes later after a step's end would give it the memory of the steps after it.
const LATEST_READING_NS: u64 = 50 * MILLISECOND;
/// A size that has not changed is written this often.
const BETWEEN_REPEATS_NS: u64 = 250 * MILLISECOND;
const BETWEEN_LIMITS_NS: u64 = SECOND;
/// Counting shared pages keeps the job from mapping memory, so it takes only this part of the time.
const COUNTING_SHARE: u64 = 400;
const LEAST_COPIED_BYTES: u64 = 2 << 20;
/// A dying process gives its memory back, so its largest size is remembered for this long.
const HIGH_NS: u64 = 2 * SECOND;
const MOST_HOLDERS: usize = 1024;

#[derive(Default)]
struct Own {
    read_ns: u64,
    step_read_ns: u64,
    /// When it was last written, and what it was.
    written: (u64, Resident),
    high: (u64, u64),
    taken_shared: TakenShared,
    aged_ns: u64,
    sharing: Option<Sharing>,
    /// Near its limit, a process keeps the count that it has, if it has one.
    is_counted: bool,
    /// What it has copied since its shared pages were counted, and whether that count is in the capture.
    copied_bytes: u64,
    is_sharing_written: bool,
    surroundings: Option<Surroundings>,
    limit_written_ns: u64,
}

#[derive(Clone, Copy)]
pub(super) struct Surroundings {
    pub usage: MemoryUsage,
    pub shared_memory: Option<SharedMemory>,
}

enum Answer {
    /// With how long the count took.
    Sharing(Vec<(ProcessKey, Sharing)>, u64),
    Surroundings(Vec<(ProcessKey, Surroundings)>),
}

#[derive(Default)]
pub(super) struct Levels {
    processes: FxHashMap<ProcessKey, Own>,
    background: Background<Answer>,
    /// By a process's list of cgroups. Finding them can take a search.
    limits: Arc<Mutex<FxHashMap<Vec<String>, MemoryLimits>>>,
    next_limits_ns: u64,
    next_count_ns: u64,
    /// A count of many processes takes seconds, and only its end says when the next may begin.
    is_counting: bool,
}

impl Levels {
    /// Reads what is due, and returns the anonymous memory of each member that it has read.
    pub fn tick(&mut self, context: &mut Context, now_ns: u64) -> Vec<(ProcessKey, u64)> {
        self.take_answers(now_ns);
        let mut keys = context.members.keys();
        keys.retain(|&key| context.members.records(key));
        let new = Vec::from_iter(
            keys.iter()
                .copied()
                .filter(|key| self.processes.get(key).is_none_or(|own| own.read_ns == 0)),
        );
        let interval_ns = BETWEEN_READINGS_NS.max(keys.len() as u64 * MILLISECOND);
        let read = keys
            .iter()
            .filter_map(|&key| Some((key, self.read(context, key, (now_ns, false), interval_ns)?)));
        let read = Vec::from_iter(read);
        if now_ns >= self.next_limits_ns {
            self.next_limits_ns = now_ns + BETWEEN_LIMITS_NS;
            self.ask_for_limits(context, &keys);
        } else {
            self.ask_for_limits(context, &new);
        }
        let shares = |own: &Own| own.sharing.is_some_and(|one| one.others_bytes > 0);
        if context.window_start().is_some()
            && !self.is_counting
            && (keys.len() > 1 || self.processes.values().any(shares))
        {
            let is_due = now_ns >= self.next_count_ns;
            if is_due {
                self.next_count_ns = now_ns + BETWEEN_REPEATS_NS;
            }
            keys.retain(|key| {
                self.processes
                    .get(key)
                    .is_some_and(|own| is_due || own.has_copied_much())
            });
            self.ask_for_sharing(context, &keys);
        }
        read
    }

    /// Reads a member now, as what it was at the end of its step.
    pub fn step_ended(
        &mut self,
        context: &mut Context,
        key: ProcessKey,
        end_ns: u64,
    ) -> Option<u64> {
        let interval_ns = if context.plan.collectors.allocations {
            0
        } else {
            BETWEEN_READINGS_NS
        };
        let own = self.processes.entry(key).or_default();
        (end_ns >= own.step_read_ns + interval_ns).then(|| own.step_read_ns = end_ns)?;
        if profd_ebpf::monotonic_ns() > end_ns + LATEST_READING_NS {
            own.taken_shared.age();
            return None;
        }
        self.read(context, key, (end_ns, true), 0)
    }

    fn read(
        &mut self,
        context: &mut Context,
        key: ProcessKey,
        (time_ns, ends_step): (u64, bool),
        interval_ns: u64,
    ) -> Option<u64> {
        let member = context.members.recorded(key)?;
        let (procfs, pid) = (member.procfs, member.pid());
        let own = self.processes.entry(key).or_default();
        if !ends_step && time_ns < own.read_ns + interval_ns {
            return None;
        }
        let is_first = std::mem::replace(&mut own.read_ns, time_ns) == 0;
        let mut resident = procfs.resident(pid)?;
        if is_first && procfs.is_forked(pid) {
            // Until its pages have been counted, they are taken to be its parent's.
            own.sharing = Some(Sharing::of_new_fork(resident));
        }
        resident.anonymous_bytes += own.taken_shared.observe(resident);
        if ends_step
            || time_ns
                >= own.aged_ns
                    + if own.step_read_ns == 0 {
                        SECOND
                    } else {
                        60 * SECOND
                    }
        {
            own.taken_shared.age();
            own.aged_ns = time_ns;
        }
        if resident.anonymous_bytes >= own.high.1 || time_ns > own.high.0 + HIGH_NS {
            own.high = (time_ns, resident.anonymous_bytes);
        }
        let is_news = resident != own.written.1 || time_ns >= own.written.0 + BETWEEN_REPEATS_NS;
        if let Some(assignment) = (is_news || ends_step)
            .then(|| context.assign(key, time_ns))
            .flatten()
        {
            for (metric, value) in own.readings(resident, time_ns) {
                context.write_reading(key, (time_ns, &assignment), metric, value);
            }
        }
        Some(resident.anonymous_bytes)
    }

    fn take_answers(&mut self, now_ns: u64) {
        for answer in self.background.take_results() {
            match answer {
                Answer::Sharing(all, took_ns) => {
                    self.is_counting = false;
                    self.next_count_ns = self.next_count_ns.max(now_ns + COUNTING_SHARE * took_ns);
                    for (key, sharing) in all {
                        if let Some(own) = self.processes.get_mut(&key) {
                            (own.sharing, own.is_sharing_written) = (Some(sharing), false);
                            (own.written.0, own.is_counted) = (0, true);
                        }
                    }
                }
                Answer::Surroundings(all) => {
                    for (key, surroundings) in all {
                        (self.processes.entry(key))
                            .and_modify(|own| own.surroundings = Some(surroundings));
                    }
                }
            }
        }
    }

    fn ask_for_limits(&mut self, context: &Context, keys: &[ProcessKey]) {
        let members = keys.iter().filter_map(|key| {
            let member = context.members.by_key.get(key)?;
            let has_memory = self.processes.get(key)?.high.1 > 0;
            has_memory.then(|| (*key, member.procfs, member.pid()))
        });
        let (members, limits) = (Vec::from_iter(members), Arc::clone(&self.limits));
        if members.is_empty() {
            return;
        }
        self.background.run(move || {
            const MOST_CGROUPS: usize = 4096;
            let (limits, mut usages) = (&mut *lock(&limits), FxHashMap::default());
            if limits.len() > MOST_CGROUPS {
                limits.clear();
            }
            let all = members.into_iter().filter_map(|(key, procfs, pid)| {
                let cgroups = Some(procfs.cgroups(pid)).filter(|all| !all.is_empty())?;
                let own = limits
                    .entry(cgroups.clone())
                    .or_insert_with(|| MemoryLimits::of(pid));
                let usage = (*usages.entry(cgroups).or_insert_with(|| own.fullest()))?;
                let shared_memory = SharedMemory::of(procfs, pid);
                Some((
                    key,
                    Surroundings {
                        usage,
                        shared_memory,
                    },
                ))
            });
            Answer::Surroundings(all.collect())
        });
    }

    fn ask_for_sharing(&mut self, context: &Context, keys: &[ProcessKey]) {
        let members = keys.iter().filter_map(|key| {
            let own = self.processes.get_mut(key)?;
            own.copied_bytes = 0;
            let member = context.members.by_key.get(key)?;
            Some((*key, member.procfs, member.pid(), own.is_counted))
        });
        let members = Vec::from_iter(members);
        if !members.is_empty() {
            self.is_counting = self.background.run(move || {
                let start = Instant::now();
                let all = (members.into_iter())
                    .filter(|&(_, _, pid, is_counted)| !is_counted || headroom::is_ample(pid))
                    .filter_map(|(key, procfs, pid, _)| Some((key, Sharing::of(procfs, pid)?)));
                Answer::Sharing(all.collect(), start.elapsed().as_nanos() as u64)
            });
        }
    }

    /// A child can be refused memory before its own surroundings have been read.
    pub fn forked(&mut self, parent: ProcessKey, child: ProcessKey, now_ns: u64) {
        if let Some(inherited) = self.surroundings(parent, now_ns) {
            (self.processes.entry(child).or_default().surroundings).get_or_insert(inherited);
        }
    }

    pub fn copied(&mut self, key: ProcessKey, bytes: u64) {
        (self.processes.entry(key)).and_modify(|own| own.copied_bytes += bytes);
    }

    pub fn surroundings(&mut self, key: ProcessKey, now_ns: u64) -> Option<Surroundings> {
        self.take_answers(now_ns);
        self.processes.get(&key)?.surroundings
    }

    /// What the members have lately held, largest first. With a cgroup's limit, only those under it.
    pub fn holders(&self, context: &mut Context, limit_bytes: Option<u64>) -> Vec<Holder> {
        let is_under = |own: &Own| {
            let own_limit = own.surroundings.map(|one| one.usage.limit_bytes);
            limit_bytes
                .zip(own_limit)
                .is_none_or(|(limit, own)| limit == own)
        };
        let holders =
            (self.processes.iter().filter(|(_, own)| is_under(own))).filter_map(|(&key, own)| {
                Some(Holder {
                    process: context.declare(key)?,
                    bytes: (own.high.1)
                        .saturating_sub(own.sharing.map_or(0, |one| one.others_bytes)),
                })
            });
        let mut holders = Vec::from_iter(holders);
        holders.sort_by_key(|holder| (std::cmp::Reverse(holder.bytes), holder.process));
        holders.truncate(MOST_HOLDERS);
        holders
    }

    pub fn program_ended(&mut self, key: ProcessKey) {
        if self
            .processes
            .remove(&key)
            .is_some_and(|own| own.sharing.is_some())
        {
            // Its share has passed to the others.
            self.next_count_ns = self.next_count_ns.min(profd_ebpf::monotonic_ns() + SECOND);
        }
    }
}

impl Own {
    /// Counts of this kind come ever more seldom, and keep its private memory right to a tenth.
    fn has_copied_much(&self) -> bool {
        let private_bytes = self.sharing.map_or(0, |one| one.private_bytes);
        self.copied_bytes >= LEAST_COPIED_BYTES.max(private_bytes / 10)
    }

    /// What to write now.
    fn readings(&mut self, resident: Resident, time_ns: u64) -> Vec<(Metric, u64)> {
        let mut levels = Vec::new();
        // An armed session keeps only its last seconds, so these are repeated.
        let repeats = time_ns >= self.limit_written_ns + BETWEEN_LIMITS_NS;
        if let Some(sharing) = self.sharing.filter(|_| repeats || !self.is_sharing_written) {
            self.is_sharing_written = true;
            levels.extend([
                (Level::OthersShare, sharing.others_bytes),
                (Level::Proportional, sharing.proportional_bytes),
                (Level::Private, sharing.private_bytes),
            ]);
        }
        if let Some(Surroundings { usage, .. }) = self.surroundings.filter(|_| repeats) {
            self.limit_written_ns = time_ns;
            let limit = if usage.is_of_host {
                Level::HostLimit
            } else {
                Level::CgroupLimit
            };
            let headroom_bytes = usage.limit_bytes.saturating_sub(usage.used_bytes);
            levels.extend([
                (limit, usage.limit_bytes),
                (Level::Headroom, headroom_bytes),
            ]);
        }
        levels.push((Level::Anonymous, resident.anonymous_bytes));
        self.written = (time_ns, resident);
        let levels = levels
            .into_iter()
            .map(|(level, bytes)| (Metric::Memory(level), bytes));
        levels
            .chain([(Metric::ResidentBytes, resident.bytes)])
            .collect()
    }
}
