//! A ring in shared memory that many threads write without locks, and one engine reads.
//!
//! A writer reserves words by advancing `RESERVED`, fills them, and stores the record's header
//! last. The reader stops at a header that is still zero, and zeroes what it has read. All memory
//! is accessed as atomic words at masked indices, so whatever the other side writes there can
//! spoil records, and nothing else.

use std::collections::VecDeque;
use std::fs::File;
use std::io;
use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd};
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use crate::Record;

/// Longer names must be cut, for a record's length has 16 bits.
pub const MAX_NAME_BYTES: usize = 64 << 10;

// Indices of the counters at the start of the mapping, a cache line apart.
const RESERVED: usize = 0;
const CONSUMED: usize = 8;
const LOST: usize = 16;
const COUNTER_WORDS: usize = 512;

/// Small enough that the allocator reuses its memory, and maps none for it.
const PIECE_WORDS: usize = 1 << 13;
/// A piece ends with a whole record, and nearly all are shorter than this.
const USUAL_RECORD_WORDS: usize = 32;
const LARGEST_BACKLOG_WORDS: usize = (256 << 20) / 8;

struct Mapping {
    base: *const AtomicU64,
    /// The number of words for records, a power of two.
    capacity: usize,
}

// SAFETY: the mapping is owned by this value, and only ever accessed through atomics.
unsafe impl Send for Mapping {}
// SAFETY: as for `Send`.
unsafe impl Sync for Mapping {}

impl Mapping {
    /// Maps `file`, which must be sealed against shrinking, or an access could raise `SIGBUS`.
    fn new(file: &File) -> io::Result<Self> {
        let bytes = file.metadata()?.len() as usize;
        let capacity = (bytes / 8).saturating_sub(COUNTER_WORDS);
        // SAFETY: this request takes no pointer.
        let seals = checked(unsafe { libc::fcntl(file.as_raw_fd(), libc::F_GET_SEALS) })?;
        if seals & libc::F_SEAL_SHRINK == 0 || !capacity.is_power_of_two() {
            return Err(io::Error::from_raw_os_error(libc::EINVAL));
        }
        let bytes = file_bytes(capacity);
        let access = libc::PROT_READ | libc::PROT_WRITE;
        // SAFETY: a new mapping, at an address that the kernel chooses.
        let base = unsafe {
            libc::mmap(
                std::ptr::null_mut(),
                bytes,
                access,
                libc::MAP_SHARED,
                file.as_raw_fd(),
                0,
            )
        };
        if base == libc::MAP_FAILED {
            return Err(io::Error::last_os_error());
        }
        let mapping = Self {
            base: base.cast(),
            capacity,
        };
        // SAFETY: the range is the mapping just made. A forked child would keep it alive for good.
        checked(unsafe { libc::madvise(base, bytes, libc::MADV_DONTFORK) })?;
        Ok(mapping)
    }

    #[inline]
    fn words(&self) -> &[AtomicU64] {
        // SAFETY: this many words are mapped until `drop`, and the file cannot shrink.
        unsafe { std::slice::from_raw_parts(self.base, COUNTER_WORDS + self.capacity) }
    }

    #[inline]
    fn counter(&self, index: usize) -> &AtomicU64 {
        &self.words()[index]
    }

    #[inline]
    fn at(&self, position: u64) -> &AtomicU64 {
        &self.words()[COUNTER_WORDS + (position as usize & (self.capacity - 1))]
    }

    /// The words for records that lie before a position, and those from it on.
    #[inline]
    fn split_at(&self, position: u64) -> (&[AtomicU64], &[AtomicU64]) {
        self.words()[COUNTER_WORDS..].split_at(position as usize & (self.capacity - 1))
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: the range is this value's mapping, and no borrow of it is left.
        unsafe { libc::munmap(self.base.cast_mut().cast(), file_bytes(self.capacity)) };
    }
}

fn file_bytes(capacity: usize) -> usize {
    (COUNTER_WORDS + capacity) * 8
}

fn checked(result: libc::c_int) -> io::Result<libc::c_int> {
    if result < 0 {
        Err(io::Error::last_os_error())
    } else {
        Ok(result)
    }
}

/// A header holds its own position, so that stray bytes do not pass for a record.
fn header(position: u64, kind: u8, length: u16) -> u64 {
    position << 24 | u64::from(length) << 8 | u64::from(kind)
}

pub struct Writer(Mapping);

impl Writer {
    pub fn map(descriptor: BorrowedFd) -> io::Result<Self> {
        Mapping::new(&descriptor.try_clone_to_owned()?.into()).map(Self)
    }

    /// Never waits. Returns false, having written nothing, if the ring is full.
    #[must_use]
    #[inline]
    pub fn write(&self, record: &Record) -> bool {
        record.encode(|kind, first, second| {
            let Ok(length) = u16::try_from(first.len() + second.len()) else {
                return false;
            };
            let ring = &self.0;
            // Acquiring here orders the load of `CONSUMED` after that of the position.
            let reservation = ring
                .counter(RESERVED)
                .fetch_update(Relaxed, Acquire, |start| {
                    let end = start.wrapping_add(1 + u64::from(length));
                    // Negative if the reader has passed a stale `start`, which the exchange then refuses.
                    let used = end.wrapping_sub(ring.counter(CONSUMED).load(Acquire)) as i64;
                    (used <= ring.capacity as i64).then_some(end)
                });
            let Ok(start) = reservation else {
                return false;
            };
            for (offset, &word) in (1..).zip(first.iter().chain(second)) {
                ring.at(start.wrapping_add(offset)).store(word, Relaxed);
            }
            ring.at(start).store(header(start, kind, length), Release);
            true
        })
    }

    pub fn count_lost(&self, records: u64) {
        self.0.counter(LOST).fetch_add(records, Relaxed);
    }
}

/// The ring holds something that no [`Writer`] wrote.
#[derive(Debug, PartialEq, Eq)]
pub struct Corrupt;

pub struct Reader {
    ring: Mapping,
    position: u64,
    lost: u64,
    /// Whole records that have left the ring. Copying is much faster than handling them, so this
    /// is where a burst waits.
    backlog: VecDeque<Vec<u64>>,
    /// How much of the first piece of the backlog has been handed out.
    taken_words: usize,
    backlog_words: usize,
    is_corrupt: bool,
}

impl Reader {
    /// Makes a ring with `bytes` for records, a power of two, and the descriptor for its writer.
    pub fn create(bytes: usize) -> io::Result<(Self, OwnedFd)> {
        let flags = libc::MFD_CLOEXEC | libc::MFD_ALLOW_SEALING;
        // SAFETY: the name is a C string.
        let descriptor = checked(unsafe { libc::memfd_create(c"profd-ring".as_ptr(), flags) })?;
        // SAFETY: the descriptor is new, and has no other owner.
        let file = unsafe { File::from_raw_fd(descriptor) };
        file.set_len(file_bytes(bytes / 8) as u64)?;
        let seals = libc::F_SEAL_SHRINK | libc::F_SEAL_GROW | libc::F_SEAL_SEAL;
        // SAFETY: this request takes no pointer.
        checked(unsafe { libc::fcntl(descriptor, libc::F_ADD_SEALS, seals) })?;
        let reader = Self {
            ring: Mapping::new(&file)?,
            position: 0,
            lost: 0,
            backlog: VecDeque::new(),
            taken_words: 0,
            backlog_words: 0,
            is_corrupt: false,
        };
        Ok((reader, file.into()))
    }

    /// Makes room in the ring, by moving at most one ring's worth of records to the backlog.
    pub fn fetch(&mut self) {
        let limit = self.position + self.ring.capacity as u64;
        while self.position < limit && self.backlog_words < LARGEST_BACKLOG_WORDS {
            let reserved = self.ring.counter(RESERVED).load(Relaxed);
            let waiting = reserved.wrapping_sub(self.position) as usize;
            let mut piece = Vec::with_capacity(waiting.min(PIECE_WORDS + USUAL_RECORD_WORDS));
            while piece.len() < PIECE_WORDS && self.fetch_record(&mut piece) {}
            if piece.is_empty() {
                return;
            }
            self.ring.counter(CONSUMED).store(self.position, Release);
            self.backlog_words += piece.len();
            self.backlog.push_back(piece);
        }
    }

    fn fetch_record(&mut self, piece: &mut Vec<u64>) -> bool {
        let ring = &self.ring;
        let word = ring.at(self.position).load(Acquire);
        if word == 0 {
            let reserved = ring.counter(RESERVED).load(Relaxed);
            self.is_corrupt |= reserved.wrapping_sub(self.position) > ring.capacity as u64;
            return false;
        }
        let (kind, length) = (word as u8, (word >> 8) as u16);
        self.is_corrupt |=
            word != header(self.position, kind, length) || usize::from(length) >= ring.capacity;
        if self.is_corrupt {
            return false;
        }
        let take = |word: &AtomicU64| {
            let value = word.load(Relaxed);
            word.store(0, Relaxed);
            value
        };
        // The header is not read again, as the writer could have changed it.
        piece.push(word);
        ring.at(self.position).store(0, Relaxed);
        let (wrapped, rest) = ring.split_at(self.position + 1);
        let unwrapped = rest.len().min(length.into());
        piece.extend(rest[..unwrapped].iter().map(take));
        piece.extend(wrapped[..usize::from(length) - unwrapped].iter().map(take));
        self.position += 1 + u64::from(length);
        true
    }

    /// The next record that has been fetched.
    #[inline(always)]
    pub fn take(&mut self) -> Result<Option<Record<'static>>, Corrupt> {
        let Some(piece) = self.backlog.front() else {
            return if self.is_corrupt {
                Err(Corrupt)
            } else {
                Ok(None)
            };
        };
        let word = piece[self.taken_words];
        let end = self.taken_words + 1 + usize::from((word >> 8) as u16);
        let record = Record::decode(word as u8, &piece[self.taken_words + 1..end]);
        self.taken_words = if end < piece.len() { end } else { 0 };
        if self.taken_words == 0 {
            self.backlog_words -= piece.len();
            self.backlog.pop_front();
        }
        record.map(Some).ok_or(Corrupt)
    }

    /// The ids in the calls and operations among the next `records`, without taking them.
    #[inline]
    pub fn correlations_ahead(&self, records: usize) -> impl Iterator<Item = u32> {
        let mut rest = (self.backlog.front()).map_or(&[][..], |piece| &piece[self.taken_words..]);
        let next = std::iter::from_fn(move || {
            let &word = rest.split_off_first()?;
            Some((
                word as u8,
                rest.split_off(..usize::from((word >> 8) as u16))?,
            ))
        });
        (next.take(records)).filter_map(|(kind, words)| Record::correlation_in(kind, words))
    }

    pub fn read(&mut self) -> Result<Option<Record<'static>>, Corrupt> {
        self.fetch();
        self.take()
    }

    /// How many records the writers have counted as lost since the last call.
    pub fn newly_lost(&mut self) -> Result<u32, Corrupt> {
        let lost = self.ring.counter(LOST).load(Relaxed);
        let increase = lost.wrapping_sub(std::mem::replace(&mut self.lost, lost));
        increase.try_into().map_err(|_| Corrupt)
    }
}

#[cfg(test)]
mod tests {
    use std::os::fd::AsFd;

    use super::*;

    fn small_ring() -> (Reader, Writer, File) {
        let (reader, descriptor) = Reader::create(4096).unwrap();
        (
            reader,
            Writer::map(descriptor.as_fd()).unwrap(),
            descriptor.into(),
        )
    }

    #[test]
    fn a_full_ring_refuses_records_until_it_is_read() {
        let (mut reader, writer, _) = small_ring();
        let name = Record::Name {
            id: 7,
            text: vec![b'x'; 1001].into(),
        };
        assert_eq!((0..10).filter(|_| writer.write(&name)).count(), 3);
        assert_eq!(reader.read(), Ok(Some(name.clone())));
        assert!(writer.write(&name));
        for _ in 0..3 {
            assert_eq!(reader.read(), Ok(Some(name.clone())));
        }
        assert_eq!(reader.read(), Ok(None));
    }

    #[test]
    fn each_threads_records_arrive_once_and_in_order() {
        let (mut reader, writer, _) = small_ring();
        let mut next = [0; 4];
        std::thread::scope(|scope| {
            for key in 0..4 {
                let writer = &writer;
                scope.spawn(move || {
                    for time_ns in 0..5000 {
                        while !writer.write(&Record::RangeEnd { key, time_ns }) {
                            std::thread::yield_now();
                        }
                    }
                });
            }
            while next != [5000; 4] {
                match reader.read().unwrap() {
                    Some(Record::RangeEnd { key, time_ns }) => {
                        assert_eq!(time_ns, next[key as usize]);
                        next[key as usize] += 1;
                    }
                    Some(other) => panic!("nobody wrote {other:?}"),
                    None => std::thread::yield_now(),
                }
            }
        });
    }

    #[test]
    fn the_writer_can_neither_shrink_the_ring_nor_pass_off_garbage() {
        let (mut reader, writer, file) = small_ring();
        assert!(file.set_len(0).is_err());
        writer.0.at(0).store(0x0123_4567_89ab_0102, Relaxed);
        assert_eq!(reader.read(), Err(Corrupt));
    }
}
