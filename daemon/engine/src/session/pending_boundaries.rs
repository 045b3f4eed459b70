//! Firings that may or may not be step boundaries, as `--step-on auto` can tell only from what follows.

use profd_frameworks::steps::MarkerKind;
use rustc_hash::{FxHashMap, FxHashSet};

use crate::SECOND;
use crate::members::Members;
use crate::processes::{ProcessKey, procfs};
use crate::steps::{Firing, MarkerChooser};

/// No firing stays pending for longer than this.
pub(super) const LONGEST_PENDING_NS: u64 = 60 * SECOND;
/// A process that sleeps for this long has come to the end of its loop.
const IDLE_NS: u64 = SECOND;

#[derive(Default)]
pub(super) struct PendingBoundaries {
    choosers: FxHashMap<ProcessKey, MarkerChooser>,
    /// The members that have pending firings. To tell when one is idle, each has the time at which it
    /// was last looked at, and the CPU time that it had used by then.
    open: FxHashMap<ProcessKey, (u64, Option<u64>)>,
    /// By module: the best kind of marker that is probed in it.
    pub best_by_module: FxHashMap<u64, MarkerKind>,
    /// By process: the best kind that its server has fired. No other is waited for there.
    best_of_servers: FxHashMap<ProcessKey, MarkerKind>,
    /// The members whose firings may be those of a job that has yet to train, as when it generates
    /// text first. They wait for as long as any firing does.
    pub patient: FxHashSet<ProcessKey>,
    /// Firings before this time can no longer become boundaries.
    floor_ns: u64,
    /// The firings that have turned out to be boundaries, for the caller to take.
    pub confirmed: Vec<(ProcessKey, Firing)>,
}

impl PendingBoundaries {
    pub fn is_empty(&self) -> bool {
        self.open.is_empty()
    }

    pub fn has(&self, key: ProcessKey) -> bool {
        self.open.contains_key(&key)
    }

    /// The time of the first firing that is pending, or else `u64::MAX`.
    pub fn first_ns(&self) -> u64 {
        let firsts = self
            .open_choosers()
            .filter_map(|chooser| chooser.first_pending_ns(self.floor_ns));
        firsts.min().unwrap_or(u64::MAX)
    }

    /// The most boundaries that any one process's pending firings can come to.
    pub fn longest_run(&self) -> usize {
        self.open_choosers()
            .map(MarkerChooser::longest_run)
            .max()
            .unwrap_or(0)
    }

    pub fn fire(&mut self, members: &Members, key: ProcessKey, firing: Firing, is_in_update: bool) {
        self.consult(members, key, |chooser, best| match is_in_update {
            true => chooser.fire_inside_update(&firing, best),
            false => chooser.fire(firing, best),
        });
    }

    pub fn saw_serving(&mut self, key: ProcessKey, kind: MarkerKind) {
        let best = self.best_of_servers.entry(key).or_insert(kind);
        *best = kind.max(*best);
    }

    pub fn saw_training(&mut self, key: ProcessKey) {
        self.best_of_servers.remove(&key);
        // What it generated or served before it trained was no loop of its own.
        if self.patient.contains(&key) {
            self.forget(key);
        }
    }

    /// Decides all of a member's firings, as it will fire no more.
    pub fn finish(&mut self, members: &Members, key: ProcessKey) {
        if self.has(key) {
            self.consult(members, key, MarkerChooser::finish);
        }
        self.forget(key);
    }

    /// Makes none of a member's pending firings a boundary.
    pub fn forget(&mut self, key: ProcessKey) {
        self.choosers.remove(&key);
        self.best_of_servers.remove(&key);
        self.patient.remove(&key);
        self.open.remove(&key);
    }

    /// Stops waiting for better markers. Firings that are a loop become boundaries, and the rest do not.
    pub fn decide_now(&mut self, members: &Members, now_ns: u64) {
        self.decide_where(members, now_ns, u64::MAX, |chooser, _, _, _| {
            chooser.has_loop(true)
        });
        self.floor_ns = now_ns;
    }

    /// Decides the firings that have been pending for long enough, and all updates before `floor_ns`.
    pub fn review(&mut self, members: &Members, now_ns: u64, floor_ns: u64) {
        let oldest_ns = now_ns.saturating_sub(LONGEST_PENDING_NS);
        self.decide_where(
            members,
            now_ns,
            floor_ns,
            |chooser, best, is_idle, is_patient| {
                let is_old =
                    (chooser.first_pending_ns(0)).is_some_and(|first_ns| first_ns < oldest_ns);
                let is_full = chooser.is_full();
                (is_full || !is_patient) && chooser.is_out_of_patience(best)
                    || (is_idle || is_old) && chooser.has_loop(is_idle)
            },
        );
    }

    /// Gives up the firings before this time.
    pub fn raise_floor(&mut self, floor_ns: u64) {
        self.floor_ns = self.floor_ns.max(floor_ns);
    }

    fn open_choosers(&self) -> impl Iterator<Item = &MarkerChooser> {
        self.open.keys().filter_map(|key| self.choosers.get(key))
    }

    /// `is_time` is given the best marker that the member could have, and whether it is idle and patient.
    fn decide_where(
        &mut self,
        members: &Members,
        now_ns: u64,
        floor_ns: u64,
        is_time: impl Fn(&MarkerChooser, MarkerKind, bool, bool) -> bool,
    ) {
        for key in Vec::from_iter(self.open.keys().copied()) {
            let is_idle = self.is_idle(members, key, now_ns);
            let is_patient = self.patient.contains(&key);
            self.consult(members, key, |chooser, best| {
                chooser.conclude_updates_before(if is_idle { u64::MAX } else { floor_ns }, best);
                if is_time(chooser, best, is_idle, is_patient) {
                    chooser.decide(best);
                }
            });
        }
    }

    fn is_idle(&mut self, members: &Members, key: ProcessKey, now_ns: u64) -> bool {
        let seen = (self.open.get_mut(&key)).filter(|(then_ns, _)| now_ns > then_ns + IDLE_NS);
        let (Some(seen), Some(member)) = (seen, members.by_key.get(&key)) else {
            return false;
        };
        let cpu_ns = procfs::cpu_time_ns(member.pid());
        let (then_ns, cpu_then_ns) = std::mem::replace(seen, (now_ns, cpu_ns));
        let last_ns = (self.choosers.get(&key)).and_then(MarkerChooser::last_pending_ns);
        last_ns.is_some_and(|last_ns| last_ns + IDLE_NS < then_ns)
            && (cpu_ns.zip(cpu_then_ns))
                .is_some_and(|(now, then)| now.saturating_sub(then) < IDLE_NS / 50)
    }

    /// Changes a member's chooser, and takes the boundaries that come of it.
    fn consult(
        &mut self,
        members: &Members,
        key: ProcessKey,
        change: impl FnOnce(&mut MarkerChooser, MarkerKind),
    ) {
        let Some(member) = members.by_key.get(&key) else {
            return;
        };
        let kinds = self.best_by_module.iter();
        let own = kinds.filter(|(module, _)| member.modules.contains(module));
        // A probe can fire before its placing is reported.
        let best = (self.best_of_servers.get(&key).copied()).or(own.map(|(_, kind)| *kind).max());
        let chooser = self.choosers.entry(key).or_default();
        change(chooser, best.unwrap_or(MarkerKind::Update));
        if chooser.has_pending() {
            self.open.entry(key).or_default();
        } else {
            self.open.remove(&key);
        }
        let boundaries = chooser.boundaries.drain(..);
        let recent = boundaries.filter(|firing| firing.time_ns >= self.floor_ns);
        self.confirmed.extend(recent.map(|firing| (key, firing)));
    }
}
