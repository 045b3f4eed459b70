//! The rings of stacks, switches and calls. There is one for every 16 CPUs, and each can be read on a
//! thread of its own.

use std::io;
use std::mem::ManuallyDrop;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use aya::maps::{Map, MapData, RingBuf};
use aya_obj::generated::bpf_cmd;
use aya_obj::generated::bpf_map_type::{BPF_MAP_TYPE_ARRAY_OF_MAPS, BPF_MAP_TYPE_RINGBUF};
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::epoll::{Epoll, EpollCreateFlags, EpollEvent, EpollFlags, EpollTimeout};
use profd_unwind::StackCopy;

use crate::bytes::split;
use crate::decoder::Decoder;
use crate::kernel_names::KernelNames;
use crate::records::Header;
use crate::{Event, syscall};

pub struct StackRing {
    ring: RingBuf<MapData>,
    decoder: Decoder,
    /// The time up to which its events have been handed out.
    read_ns: u64,
}

impl StackRing {
    fn oldest_ns(&mut self) -> Option<u64> {
        // Only dropping a record takes it out of the ring.
        let record = ManuallyDrop::new(self.ring.next()?);
        split::<Header>(&record).map(|(header, _)| header.time_ns)
    }

    /// Hands out the events up to the first that is later than `until_ns`. Those that follow it were
    /// not complete at that time, so they are the cause of nothing before it.
    ///
    /// `take` may give back a copy of a stack that it has finished with.
    ///
    /// Returns the time up to which it got. That is earlier if a program was preempted in the middle
    /// of a record, which holds up all that follow.
    pub fn read(&mut self, until_ns: u64, mut take: impl FnMut(Event) -> Option<StackCopy>) -> u64 {
        const SECOND: u64 = 1_000_000_000;
        const LONGEST_WRITE: Duration = Duration::from_micros(100);
        let mut stuck_since = None;
        let is_through = loop {
            if let Some(record) = self.ring.next() {
                let time_ns = split::<Header>(&record).map_or(0, |(header, _)| header.time_ns);
                if time_ns > until_ns {
                    // Only dropping a record takes it out of the ring.
                    std::mem::forget(record);
                    break true;
                }
                (self.read_ns, stuck_since) = (self.read_ns.max(time_ns), None);
                let event = self.decoder.decode(&record);
                drop(record);
                if let Some(copy) = event.and_then(&mut take) {
                    self.decoder.spare = Some(copy);
                }
                continue;
            }
            // The kernel counts a record as unread from when it is begun.
            let unread = PollFd::new(self.ring.as_fd(), PollFlags::POLLIN);
            if poll(&mut [unread], PollTimeout::ZERO) != Ok(1) {
                break true;
            } else if stuck_since.get_or_insert_with(Instant::now).elapsed() > LONGEST_WRITE {
                break false;
            }
        };
        if is_through {
            self.read_ns = until_ns;
        }
        self.decoder
            .forget_before(self.read_ns.saturating_sub(SECOND));
        self.read_ns
    }
}

pub struct StackRings {
    pub rings: Vec<StackRing>,
    /// Edge-triggered, as a busy machine's rings are never empty.
    wakeups: Epoll,
}

impl StackRings {
    /// The time of the oldest record that has not been read.
    pub fn oldest_ns(&mut self) -> Option<u64> {
        self.rings.iter_mut().filter_map(StackRing::oldest_ns).min()
    }

    /// How many of the rings have been filling up since the last call.
    pub fn take_filling(&self) -> usize {
        let mut ready = vec![EpollEvent::empty(); self.rings.len()];
        (self.wakeups.wait(&mut ready, EpollTimeout::ZERO)).unwrap_or(0)
    }
}

/// Becomes readable when a ring is filling up.
impl AsFd for StackRings {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.wakeups.0.as_fd()
    }
}

/// Rings that are being put into the array through which the programs find them.
pub(crate) struct NewRings(Vec<JoinHandle<io::Result<MapData>>>);

impl NewRings {
    /// Also returns that array.
    pub(crate) fn create(cpus: u32) -> io::Result<(Self, MapData)> {
        let (count, bytes) = count_and_bytes(cpus);
        let definition =
            || aya_obj::Map::new_from_params(BPF_MAP_TYPE_RINGBUF as u32, 0, 0, bytes, 0);
        let rings = (0..count).map(|_| MapData::create(definition(), "stacks", None));
        let rings = rings
            .collect::<Result<Vec<_>, _>>()
            .map_err(io::Error::other)?;
        let array = array_of(&rings)?;
        // The kernel waits for a grace period after each entry, so they are set while the programs load.
        let insert = |(index, ring): (u32, MapData)| {
            let array = array.try_clone()?;
            std::thread::Builder::new().spawn(move || {
                let descriptor = ring.fd().as_fd().as_raw_fd().to_ne_bytes();
                // SAFETY: the values of an array of maps are descriptors.
                unsafe { syscall::set_entry(array.as_fd(), index, Some(&descriptor)) }?;
                Ok(ring)
            })
        };
        let inserting = (0..).zip(rings).map(insert).collect::<io::Result<_>>()?;
        Ok((
            Self(inserting),
            MapData::from_fd(array).map_err(io::Error::other)?,
        ))
    }

    pub(crate) fn count(&self) -> u32 {
        self.0.len() as u32
    }

    pub(crate) fn open(self, kernel_names: &KernelNames) -> io::Result<StackRings> {
        let wakeups = Epoll::new(EpollCreateFlags::EPOLL_CLOEXEC)?;
        let open = |inserting: JoinHandle<io::Result<MapData>>| {
            let map = inserting.join().map_err(|_| io::ErrorKind::Other)??;
            let ring = RingBuf::try_from(Map::RingBuf(map)).map_err(io::Error::other)?;
            wakeups.add(
                &ring,
                EpollEvent::new(EpollFlags::EPOLLIN | EpollFlags::EPOLLET, 0),
            )?;
            let decoder = Decoder::new(kernel_names.clone());
            Ok(StackRing {
                ring,
                decoder,
                read_ns: 0,
            })
        };
        let rings = self.0.into_iter().map(open).collect::<io::Result<_>>()?;
        Ok(StackRings { rings, wakeups })
    }
}

fn array_of(rings: &[MapData]) -> io::Result<OwnedFd> {
    let mut attributes = syscall::empty_attributes();
    // SAFETY: every variant of the union is plain integers.
    let fields = unsafe { &mut attributes.__bindgen_anon_1 };
    fields.map_type = BPF_MAP_TYPE_ARRAY_OF_MAPS as u32;
    (fields.key_size, fields.value_size) = (u32::BITS / 8, u32::BITS / 8);
    fields.max_entries = rings.len() as u32;
    fields.inner_map_fd = rings[0].fd().as_fd().as_raw_fd() as u32;
    // SAFETY: the attributes hold no address, and the command returns a descriptor.
    unsafe { syscall::create_descriptor(bpf_cmd::BPF_MAP_CREATE, &mut attributes) }
}

/// A PyTorch job sends about 12 MB a second from each busy CPU. A large host has less room for each,
/// but more threads to read the rings.
fn count_and_bytes(cpus: u32) -> (u32, u32) {
    const CPUS_PER_RING: u32 = 16;
    const MOST_RINGS: u32 = 32;
    let count = cpus.div_ceil(CPUS_PER_RING).clamp(1, MOST_RINGS);
    let total_mib = (2 * cpus).next_power_of_two().min(64);
    (count, (total_mib / count.next_power_of_two()).max(8) << 20)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn rings_grow_with_the_machine_up_to_a_limit() {
        let mib = |(count, bytes): (u32, u32)| (count, bytes >> 20);
        assert_eq!(
            [1, 2, 12, 17, 72, 256, 1024].map(count_and_bytes).map(mib),
            [(1, 8), (1, 8), (1, 32), (2, 32), (5, 8), (16, 8), (32, 8)]
        );
    }
}
