//! Notices programs that start with `PROFD_AUTOSTART`, at the cost of one tracepoint.

use std::os::fd::AsFd;

use aya::Ebpf;
use aya::maps::{Array, MapData, RingBuf};
use aya::programs::BtfTracePoint;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};

use crate::collector::{loader_and_types, program, take_map};
use crate::error::during;
use crate::{Error, support};

const OBJECT: &[u8] = aya::include_bytes_aligned!(concat!(env!("OUT_DIR"), "/execs.o"));
const RING_BYTES: u32 = 64 << 10;

/// Dropping it unloads everything.
pub struct Execs {
    _programs: Ebpf,
    ring: RingBuf<MapData>,
    missed: Array<MapData, u64>,
}

impl Execs {
    pub fn load() -> Result<Self, Error> {
        support::check()?;
        let (mut loader, btf) = loader_and_types()?;
        let pid_namespace = support::pid_namespace()?;
        let mut programs = loader
            .btf(Some(&btf))
            .override_global("pid_namespace", &pid_namespace, true)
            .map_max_entries("execs", RING_BYTES)
            .load(OBJECT)
            .map_err(during("create the eBPF maps"))?;
        let failed = during("watch for PROFD_AUTOSTART");
        let watcher: &mut BtfTracePoint = program(&mut programs, "autostart");
        watcher.load("sched_process_exec", &btf).map_err(&failed)?;
        watcher.attach().map_err(&failed)?;
        Ok(Self {
            ring: take_map(&mut programs, "execs")?,
            missed: take_map(&mut programs, "missed")?,
            _programs: programs,
        })
    }

    /// The next process that may have the variable: its pid, and the real user and group that ran it.
    pub fn wait(&mut self) -> [u32; 3] {
        loop {
            if let Some(record) = self.ring.next() {
                return bytemuck::pod_read_unaligned(&record);
            }
            let ring = PollFd::new(self.ring.as_fd(), PollFlags::POLLIN);
            let _ = poll(&mut [ring], PollTimeout::NONE);
        }
    }

    /// How many found the ring full.
    pub fn missed(&self) -> u64 {
        self.missed.get(&0, 0).unwrap_or(0)
    }
}
