//! Notices programs that start with `PROFD_AUTOSTART`, at the cost of one tracepoint.

use std::os::fd::{AsFd, OwnedFd};

use aya::maps::{Array, MapData, RingBuf};
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};

use crate::error::during;
use crate::kernel_types::KernelTypes;
use crate::object::{Hook, Maps, Object};
use crate::{Error, links, support};

const OBJECT: &[u8] = aya::include_bytes_aligned!(concat!(env!("OUT_DIR"), "/execs.o"));
const RING_BYTES: u32 = 64 << 10;

/// The start of a program, and the real user and group that ran it.
#[derive(Clone, Copy)]
pub struct Exec {
    pub time_ns: u64,
    pub pid: u32,
    pub uid: u32,
    pub gid: u32,
}

/// Dropping it unloads everything.
pub struct Execs {
    _link: OwnedFd,
    ring: RingBuf<MapData>,
    missed: Array<MapData, u64>,
}

impl Execs {
    pub fn load() -> Result<Self, Error> {
        support::check()?;
        let (types, mut maps) = (KernelTypes::read()?, Maps::default());
        let object = Object::link(OBJECT, &types, &mut maps, &[("execs", RING_BYTES)]);
        let object = object.map_err(during("create the eBPF maps"))?;
        let link = (types.tracepoint("sched_process_exec"))
            .and_then(|id| object.load("autostart", Hook::Tracepoint(id)))
            .and_then(|program| links::attach_to_tracepoint(program.as_fd()));
        Ok(Self {
            _link: link.map_err(during("watch for PROFD_AUTOSTART"))?,
            ring: maps.take("execs")?,
            missed: maps.take("missed")?,
        })
    }

    /// The next process that may have the variable.
    pub fn wait(&mut self) -> Exec {
        loop {
            if let Some(record) = self.ring.next() {
                let [time_ns, ids @ ..] = bytemuck::pod_read_unaligned::<[u64; 4]>(&record);
                let [pid, uid, gid] = ids.map(|id| id as u32);
                return Exec {
                    time_ns,
                    pid,
                    uid,
                    gid,
                };
            }
            let ring = PollFd::new(self.ring.as_fd(), PollFlags::POLLIN);
            let _ = poll(&mut [ring], PollTimeout::NONE);
        }
    }

    /// How many execs were missed because the ring was full.
    pub fn missed(&self) -> u64 {
        self.missed.get(&0, 0).unwrap_or(0)
    }
}
