//! Loads the programs, tells them what to watch, and merges what they report.

use std::io::Read;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;

use aya::maps::{Array, HashMap, MapData, RingBuf};
use profd_unwind::python::Layout;

use crate::counters::{Counter, Counters};
use crate::cpus::{self, Cpus};
use crate::decoder::Decoder;
use crate::error::during;
use crate::kernel_names::KernelNames;
use crate::kernel_types::KernelTypes;
use crate::object::{Hook, Maps, Object, is_rejection};
use crate::probes::ProbeOwner;
use crate::program::Program;
use crate::rings::{NewRings, StackRings};
use crate::{
    Account, AutogradPlaces, Error, Event, Probes, Watchpoints, links, monotonic_ns, records,
    support,
};

pub(crate) const OBJECT: &[u8] = aya::include_bytes_aligned!(concat!(env!("OUT_DIR"), "/profd.o"));
const LIFECYCLE: [(&str, &str); 4] = [
    ("oom_kill", "mark_victim"),
    ("thread_exit", "sched_process_exit"),
    ("process_exec", "sched_process_exec"),
    ("process_fork", "sched_process_fork"),
];
const WAITING: [(&str, &str); 2] = [("context_switch", "sched_switch"), ("wake", "sched_waking")];
const COUNTING: [(&str, &str); 1] = [("count_at_switch", "sched_switch")];
const BUS_ERRORS: [(&str, &str); 1] = [("bus_error", "signal_generate")];
const EVENT_RING_BYTES: u32 = 2 << 20;
/// Each set remembers four Python code objects as having been sent.
const CODE_SETS_PER_CPU: u32 = 1 << 10;
const FEWEST_CODE_SETS: u32 = 1 << 15;

/// What to report of a process, beyond its markers, mappings, execs and exits.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Watch {
    /// Its children are watched in the same way from their first instruction.
    pub children: bool,
    pub stacks: bool,
    pub waits: bool,
    /// Its threads wait at [`crate::ProbeSet::of_hold`].
    pub loads: bool,
    /// It has probes, so its forks are reported even if its children are not watched.
    pub probes: bool,
    /// Each child waits before its first instruction and, with `loads`, so does each new program.
    pub starts: bool,
    /// The time of those waits is added to this account.
    pub account: Account,
    pub calls: bool,
    pub counters: bool,
    pub faults: bool,
}

impl Watch {
    fn bits(self) -> u32 {
        (u32::from(self.children) * records::WATCH_CHILDREN)
            | (u32::from(self.stacks) * records::WATCH_STACKS)
            | (u32::from(self.waits) * records::WATCH_WAITS)
            | (u32::from(self.loads) * records::WATCH_LOADS)
            | (u32::from(self.probes) * records::WATCH_PROBES)
            | (u32::from(self.starts) * records::WATCH_STARTS)
            | (self.account.0 << records::WATCH_ACCOUNT_SHIFT)
            | (u32::from(self.calls) * records::WATCH_CALLS)
            | (u32::from(self.counters) * records::WATCH_COUNTERS)
            | (u32::from(self.faults) * records::WATCH_FAULTS)
    }
}

/// Records that found their ring full, since the programs were loaded.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Losses {
    pub samples: u64,
    pub switches: u64,
    /// Markers, forks, execs and exits.
    pub events: u64,
    pub calls: u64,
    pub counters: u64,
    pub memory: u64,
}

/// The loaded programs and their maps. Dropping this unloads everything.
pub struct KernelPrograms {
    cpus: Cpus,
    /// Kept open for the programs that are loaded only on first use.
    _maps: Maps,
    _lifecycle: Detachable,
    sleepers: Program,
    bus_errors: Detachable,
    probes: Probes,
    watchpoints: Watchpoints,
    waiting: Detachable,
    counters: Counters,
    counting: Detachable,
    events: RingBuf<MapData>,
    targets: HashMap<MapData, u32, u32>,
    pythons: HashMap<MapData, u32, records::Python>,
    losses: Array<MapData, u64>,
    released: HashMap<MapData, u32, u64>,
    time_held: Array<MapData, u64>,
    is_probing: Array<MapData, u32>,
    starting: Detachable,
    bystander_hits: HashMap<MapData, u64, u64>,
    decoder: Decoder,
    pending: Vec<Event>,
}

/// Programs on tracepoints, which cost the whole machine while they are attached.
#[derive(Default)]
struct Detachable {
    programs: Vec<Program>,
    links: Vec<OwnedFd>,
}

impl Detachable {
    fn new(programs: Vec<Program>) -> Self {
        let links = Vec::new();
        Self { programs, links }
    }

    fn set_attached(&mut self, is_wanted: bool) -> Result<(), Error> {
        if !is_wanted {
            self.links.clear();
        } else if self.links.is_empty() {
            let attach = |program: &Program| {
                links::attach_to_tracepoint(program.load()?)
                    .map_err(during("attach to a tracepoint"))
            };
            self.links = self.programs.iter().map(attach).collect::<Result<_, _>>()?;
        }
        Ok(())
    }
}

impl KernelPrograms {
    /// Loads the programs that every recording needs, or that test for a feature. The rest are loaded on first use.
    pub fn load() -> Result<(Self, StackRings), Error> {
        support::check()?;
        let types = KernelTypes::read()?;
        let cpus = cpus::present().map_err(during("count the CPUs"))?;
        let code_sets = (cpus * CODE_SETS_PER_CPU)
            .next_power_of_two()
            .max(FEWEST_CODE_SETS);
        let possible_cpus =
            aya::util::nr_cpus().map_err(|(_, error)| during("count the CPUs")(error))?;
        let sizes = [
            ("samples", possible_cpus as u32),
            ("probe_samples", possible_cpus as u32),
            ("codes_sent", code_sets),
            ("events", EVENT_RING_BYTES),
        ];
        let (rings, array) = NewRings::create(cpus).map_err(during("create the eBPF maps"))?;
        let mut maps = Maps::default();
        maps.insert("stack_rings", array);
        maps.sizes = vec![("ring_count", rings.count()), ("code_sets", code_sets)];
        let object = Object::link(OBJECT, &types, &mut maps, &sizes);
        let mut object = object.map_err(during("create the eBPF maps"))?;
        let work_scheduler = object.link_work_scheduler(&types);
        let object = Arc::new(object);

        let failed = during("load the eBPF programs");
        let program = |name, hook| Program::new(&object, name, hook);
        let on_event = |name| program(name, Hook::PerfEvent);
        let for_tracepoints = |programs: &[(&'static str, &str)]| {
            let all = programs.iter().map(|&(name, tracepoint)| {
                Ok(program(
                    name,
                    Hook::Tracepoint(types.tracepoint(tracepoint)?),
                ))
            });
            let all: std::io::Result<_> = all.collect();
            all.map(Detachable::new).map_err(&failed)
        };
        let tasks = types.iterator("task").map_err(&failed)?;
        let namer = object.load("name_kernel_address", Hook::Nothing);
        // Only the newest kernels take this program. Elsewhere, late probes are reported as such.
        let starting = (work_scheduler
            .and_then(|()| types.tracepoint("sys_exit"))
            .ok())
        .map(|id| program("hold_start", Hook::SleepingTracepoint(id)))
        .filter(|program| program.descriptor().is_ok());
        let mut lifecycle = for_tracepoints(&LIFECYCLE)?;
        lifecycle.set_attached(true)?;
        let kernel_names = KernelNames::new(namer.map_err(&failed)?, maps.take("kernel_name")?);
        let programs = Self {
            _lifecycle: lifecycle,
            starting: Detachable::new(Vec::from_iter(starting)),
            waiting: for_tracepoints(&WAITING)?,
            counting: for_tracepoints(&COUNTING)?,
            bus_errors: for_tracepoints(&BUS_ERRORS).unwrap_or_default(),
            sleepers: program("list_sleepers", Hook::Iterator(tasks)),
            watchpoints: Watchpoints {
                python_call: on_event("watchpoint").into(),
                python_return: on_event("python_return").into(),
                node_made: on_event("node_made").into(),
                pool_list: on_event("pool_list").into(),
            },
            probes: Probes::load(&mut maps, &types)?,
            cpus: Cpus::open(on_event("tick"), on_event("page_fault"))?,
            counters: Counters::new(&maps)?,
            events: maps.take("events")?,
            targets: maps.take("targets")?,
            pythons: maps.take("pythons")?,
            losses: maps.take("losses")?,
            released: maps.take("released")?,
            time_held: maps.take("time_held")?,
            is_probing: maps.take("is_probing")?,
            bystander_hits: maps.take("bystander_hits")?,
            decoder: Decoder::new(kernel_names.clone()),
            pending: Vec::new(),
            _maps: maps,
        };
        let rings = rings.open(&kernel_names);
        Ok((programs, rings.map_err(during("open an eBPF map"))?))
    }

    /// Loads ahead the programs for processes that will be watched in these ways, so that no
    /// collector starts late. From the first call for [`Watch::faults`] on, each SIGBUS is looked at.
    pub fn prepare(&mut self, ways: Watch) -> Result<(), Error> {
        if ways.faults {
            // A kernel before 5.17 cannot look up a mapping, so there a SIGBUS goes unexplained.
            (self.bus_errors.programs).retain(|program| {
                !program
                    .descriptor()
                    .is_err_and(|error| is_rejection(&error))
            });
            self.bus_errors.set_attached(true)?;
        }
        let cpus = &self.cpus;
        let waiting = self.waiting.programs.iter().chain([&self.sleepers]);
        (ways.stacks.then_some(&cpus.tick).into_iter())
            .chain((ways.stacks && ways.faults).then_some(&cpus.page_fault))
            .chain(waiting.filter(|_| ways.waits))
            .chain(self.counting.programs.iter().filter(|_| ways.counters))
            .try_for_each(|program| program.load().map(drop))
    }

    /// Loads the programs of all collectors, to learn whether this kernel takes them.
    pub fn load_for_all_collectors() -> Result<Self, Error> {
        let (mut programs, _) = Self::load()?;
        programs.prepare(Watch {
            stacks: true,
            waits: true,
            counters: true,
            faults: true,
            ..Watch::default()
        })?;
        Ok(programs)
    }

    pub fn probes(&self) -> Probes {
        self.probes.clone()
    }

    pub fn watchpoints(&self) -> Watchpoints {
        self.watchpoints.clone()
    }

    /// Starts to watch a process. Its exit ends the watch.
    pub fn watch(&mut self, pid: u32, watch: Watch) -> Result<(), Error> {
        let added = self.targets.insert(pid, watch.bits(), 0);
        added.map_err(during("watch another process"))
    }

    /// Does nothing if the process has exited.
    pub fn change_watch(&mut self, pid: u32, watch: Watch) {
        const ONLY_IF_PRESENT: u64 = 2;
        let _ = self.targets.insert(pid, watch.bits(), ONLY_IF_PRESENT);
    }

    pub fn is_watched(&self, pid: u32) -> bool {
        self.targets.get(&pid, 0).is_ok()
    }

    pub fn unwatch(&mut self, pid: u32) {
        let _ = self.targets.remove(&pid);
        self.clear_python(pid);
    }

    /// Makes stacks include the frames of the CPython whose `_PyRuntime` is at `runtime`. Its code
    /// objects are reported afresh. Children inherit this, and an exec clears it.
    pub fn set_python(
        &mut self,
        pid: u32,
        runtime: u64,
        layout: Layout,
        autograd: AutogradPlaces,
    ) -> Result<(), Error> {
        let AutogradPlaces {
            module,
            counter,
            node,
        } = autograd;
        let python = records::Python {
            runtime,
            generation: monotonic_ns().wrapping_mul(0x9e37_79b9_7f4a_7c15),
            layout,
            autograd: records::AutogradPlaces {
                module,
                counter,
                node,
            },
        };
        let added = self.pythons.insert(pid, python, 0);
        added.map_err(during("follow another Python process"))
    }

    pub fn has_python(&self, pid: u32) -> bool {
        self.pythons.get(&pid, 0).is_ok()
    }

    pub fn clear_python(&mut self, pid: u32) {
        let _ = self.pythons.remove(&pid);
    }

    /// Sets the sampling period. None stops the timers.
    pub fn sample_every(&mut self, period_ns: Option<u64>) -> Result<(), Error> {
        self.cpus.set_period(period_ns)
    }

    /// Starts or stops the sampling of page faults, which [`Watch::faults`] needs.
    pub fn follow_faults(&mut self, follow: bool) -> Result<(), Error> {
        self.cpus.follow_faults(follow)
    }

    /// Attaches or detaches the programs that report context switches and wake-ups.
    pub fn follow_waits(&mut self, follow: bool) -> Result<(), Error> {
        self.waiting.set_attached(follow)
    }

    /// Attaches or detaches the program that reads the counters at each context switch.
    pub fn follow_counters(&mut self, follow: bool) -> Result<(), Error> {
        self.counting.set_attached(follow)
    }

    /// Fails with `ResourceBusy` if no slot, or none of the processor's counters, is free.
    pub fn open_counter(&mut self, event: crate::PerfEvent) -> std::io::Result<Arc<Counter>> {
        self.counters.open(event)
    }

    /// Queues an `Asleep` event for each sleeping thread whose waits are watched, if `complete`
    /// accepts it. Its stack has only registers, so `complete` should read the rest at once.
    pub fn list_sleepers(&mut self, complete: impl FnMut(&mut Event) -> bool) -> Result<(), Error> {
        const ACTION: &str = "list sleeping threads";
        let mut file = links::open_iterator(self.sleepers.load()?).map_err(during(ACTION))?;
        let mut bytes = Vec::new();
        // The iterator pauses with EAGAIN after a million tasks that gave no output.
        while let Err(error) = file.read_to_end(&mut bytes) {
            if error.kind() != std::io::ErrorKind::WouldBlock {
                return Err(during(ACTION)(error));
            }
        }
        let records = bytes.chunks_exact(size_of::<records::Stack>());
        let mut events: Vec<_> = records.filter_map(|r| self.decoder.decode(r)).collect();
        events.retain_mut(complete);
        self.pending.append(&mut events);
        Ok(())
    }

    /// Whether a forked child, and a new program, can be held before its first instruction.
    pub fn holds_starts(&self) -> bool {
        !self.starting.programs.is_empty()
    }

    /// Attaches or detaches the program at the end of every system call, which [`Watch::starts`] needs.
    pub fn follow_starts(&mut self, follow: bool) -> Result<(), Error> {
        self.starting.set_attached(follow)
    }

    /// Releases the process's threads whose `Hold` events are no later than `through_ns`.
    pub fn release_holds(&mut self, pid: u32, through_ns: u64) {
        let earlier_ns = self.released.get(&pid, 0).unwrap_or(0);
        let _ = self.released.insert(pid, through_ns.max(earlier_ns), 0);
    }

    /// Sets how much of [`crate::MOST_HELD_NS`] the account has used.
    pub fn set_time_held(&mut self, account: Account, held_ns: u64) {
        let _ = self.time_held.set(account.0, held_ns, 0);
    }

    /// How long the account's threads have been held. Holds that overlap count once.
    pub fn time_held_ns(&self, account: Account) -> u64 {
        self.time_held.get(&account.0, 0).unwrap_or(0)
    }

    /// A [`ProbeOwner`] with this account is charged only while its targets have [`Watch::probes`].
    pub fn set_probing(&mut self, account: Account, is_probing: bool) {
        let _ = self.is_probing.set(account.0, u32::from(is_probing), 0);
    }

    /// The hits of each owner's probes in bystanders, since the last call.
    pub fn take_bystander_hits(&mut self) -> Vec<(ProbeOwner, u64)> {
        let bystander_hits = Vec::from_iter(self.bystander_hits.iter().flatten());
        let take = |(cookie, hits)| {
            let _ = self.bystander_hits.remove(&cookie);
            (ProbeOwner::from_cookie(cookie), hits)
        };
        bystander_hits.into_iter().map(take).collect()
    }

    pub fn losses(&self) -> Losses {
        let count = |kind| self.losses.get(&kind, 0).unwrap_or(0);
        Losses {
            samples: count(records::LOST_SAMPLES),
            switches: count(records::LOST_SWITCHES),
            events: count(records::LOST_EVENTS),
            calls: count(records::LOST_CALLS),
            counters: count(records::LOST_COUNTERS),
            memory: count(records::LOST_MEMORY),
        }
    }

    /// Call this now and then, to notice CPUs that come online.
    pub fn refresh_cpus(&mut self) -> Result<(), Error> {
        self.cpus.refresh(&mut self.pending)
    }

    /// These become readable when [`Self::drain`] has something.
    pub fn descriptors(&self) -> impl Iterator<Item = BorrowedFd<'_>> {
        std::iter::once(self.events.as_fd()).chain(self.cpus.logs())
    }

    /// Whether the last [`Self::drain`] kept back events that were too recent.
    pub fn has_pending(&self) -> bool {
        !self.pending.is_empty()
    }

    /// Returns the events up to the present in order of time, and the time up to which they go. Read
    /// the [`StackRings`] up to the same time next.
    ///
    /// The clock is read before the rings. Whatever led to an event before that moment was
    /// therefore already in its own ring, so no event is returned ahead of its cause.
    pub fn drain(&mut self) -> (Vec<Event>, u64) {
        let now = monotonic_ns();
        // At most one ringful can be older than `now`, so a busy writer cannot keep us here.
        let mut budget = EVENT_RING_BYTES as usize;
        while budget > 0
            && let Some(record) = self.events.next()
        {
            budget = budget.saturating_sub(record.len());
            self.pending.extend(self.decoder.decode(&record));
        }
        self.cpus.drain(&mut self.pending);
        self.pending.sort_by_key(|event| event.time_ns);
        let due = self.pending.partition_point(|event| event.time_ns <= now);
        (self.pending.drain(..due).collect(), now)
    }
}
