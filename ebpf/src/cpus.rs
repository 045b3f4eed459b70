//! Keeps each online CPU's perf events open, as CPUs come and go.

use std::collections::BTreeMap;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use crate::error::during;
use crate::perf::{self, Log};
use crate::program::Program;
use crate::{Error, Event, EventKind};

/// How many the machine has, online or not. A virtual machine often claims that far more are possible.
pub(crate) fn present() -> std::io::Result<u32> {
    let list = std::fs::read_to_string("/sys/devices/system/cpu/present")?;
    let last = list.trim().rsplit([',', '-']).next().unwrap_or_default();
    Ok(last.parse::<u32>().map_err(std::io::Error::other)? + 1)
}

struct Cpu {
    log: Log,
    timer: Option<OwnedFd>,
    faults: Option<OwnedFd>,
}

pub(crate) struct Cpus {
    cpus: BTreeMap<u32, Cpu>,
    pub tick: Program,
    period_ns: Option<u64>,
    pub page_fault: Program,
    follows_faults: bool,
}

impl Cpus {
    pub(crate) fn open(tick: Program, page_fault: Program) -> Result<Self, Error> {
        let mut cpus = Self {
            cpus: BTreeMap::new(),
            tick,
            period_ns: None,
            page_fault,
            follows_faults: false,
        };
        cpus.open_missing()?;
        Ok(cpus)
    }

    /// Sets the sampling period. None stops the timers.
    pub(crate) fn set_period(&mut self, period_ns: Option<u64>) -> Result<(), Error> {
        if self.period_ns == period_ns {
            return Ok(());
        }
        self.period_ns = period_ns;
        self.cpus.values_mut().for_each(|cpu| cpu.timer = None);
        self.open_missing().map(drop)
    }

    pub(crate) fn follow_faults(&mut self, follow: bool) -> Result<(), Error> {
        if std::mem::replace(&mut self.follows_faults, follow) == follow {
            return Ok(());
        }
        self.cpus.values_mut().for_each(|cpu| cpu.faults = None);
        self.open_missing().map(drop)
    }

    /// Replaces the events of CPUs that have been offline.
    pub(crate) fn refresh(&mut self, events: &mut Vec<Event>) -> Result<(), Error> {
        self.drain(events);
        self.cpus.retain(|_, cpu| cpu.log.is_running());
        if self.open_missing()? {
            events.push(Event {
                time_ns: crate::monotonic_ns(),
                pid: 0,
                tid: 0,
                kind: EventKind::MapsLost,
            });
        }
        Ok(())
    }

    pub(crate) fn drain(&mut self, events: &mut Vec<Event>) {
        self.cpus.values_mut().for_each(|cpu| cpu.log.drain(events));
    }

    pub(crate) fn logs(&self) -> impl Iterator<Item = BorrowedFd<'_>> {
        self.cpus.values().map(|cpu| cpu.log.as_fd())
    }

    /// Returns whether any CPU is new.
    fn open_missing(&mut self) -> Result<bool, Error> {
        let online = aya::util::online_cpus().map_err(|(_, e)| during("list the CPUs")(e))?;
        let known = self.cpus.len();
        for number in online {
            match self.complete(number) {
                // The CPU has just gone offline.
                Err(error) if error.raw_os_error() == Some(libc::ENODEV) => {}
                Err(error) if error.kind() == std::io::ErrorKind::OutOfMemory => {
                    return Err(Error::LockedMemory(error));
                }
                result => result.map_err(during("open a perf event"))?,
            }
        }
        Ok(self.cpus.len() > known)
    }

    fn complete(&mut self, number: u32) -> std::io::Result<()> {
        let mut cpu = match self.cpus.remove(&number) {
            Some(cpu) => cpu,
            None => Cpu {
                log: Log::map(perf::open_log(number)?)
                    .map_err(|error| std::io::Error::new(std::io::ErrorKind::OutOfMemory, error))?,
                timer: None,
                faults: None,
            },
        };
        if let (None, Some(period_ns)) = (&cpu.timer, self.period_ns) {
            cpu.timer = Some(perf::open_timer(
                number,
                period_ns,
                self.tick.descriptor()?,
            )?);
        }
        if cpu.faults.is_none() && self.follows_faults {
            cpu.faults = Some(perf::open_faults(number, self.page_fault.descriptor()?)?);
        }
        self.cpus.insert(number, cpu);
        Ok(())
    }
}
