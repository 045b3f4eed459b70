//! Writes records to a ring, and remembers which names and stacks it has already sent.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU32, AtomicU64};

use profd_inject_abi::Record;
use profd_inject_abi::ring::{MAX_NAME_BYTES, Writer};

use crate::hash;

const BUCKETS: usize = 16 << 10;
const WAYS: usize = 4;

#[derive(Debug)]
pub struct RingFull;

pub struct RecordWriter {
    pub ring: Writer,
    /// Differs from that of every earlier writer.
    pub serial: u32,
    /// A lock-free cache of ids, so that no launch waits. A definition that it forgets is sent again.
    sent: Box<[[AtomicU64; WAYS]]>,
}

impl RecordWriter {
    pub fn new(ring: Writer) -> Self {
        static WRITERS: AtomicU32 = AtomicU32::new(0);
        let serial = WRITERS.fetch_add(1, Relaxed);
        let sent = (0..BUCKETS).map(|_| Default::default()).collect();
        Self { ring, serial, sent }
    }

    #[inline]
    pub fn write(&self, record: &Record) -> Result<(), RingFull> {
        if self.ring.write(record) {
            Ok(())
        } else {
            Err(RingFull)
        }
    }

    /// Sends the definition of `id` unless that has been done. None if the ring is full.
    #[inline]
    pub fn define<'a>(&self, id: u64, record: impl FnOnce() -> Option<Record<'a>>) -> Option<u64> {
        let bucket = &self.sent[id as usize % BUCKETS];
        if !bucket.iter().any(|way| way.load(Acquire) == id) {
            self.write(&record()?).ok()?;
            let free = bucket.iter().find(|way| way.load(Relaxed) == 0);
            free.unwrap_or(&bucket[(id >> 32) as usize % WAYS])
                .store(id, Release);
        }
        Some(id)
    }

    /// A name's id, and the part of it that is sent. The id is a hash, since addresses can be reused.
    pub fn identify(text: &[u8]) -> (u64, &[u8]) {
        let text = &text[..text.len().min(MAX_NAME_BYTES)];
        (hash::of_text(text), text)
    }

    /// Sends a name, and returns its id.
    pub fn name(&self, text: &[u8]) -> Option<u64> {
        let (id, text) = Self::identify(text);
        self.define(id, || {
            Some(Record::Name {
                id,
                text: text.into(),
            })
        })
    }

    /// Writes the record. If it is None, or the ring is full, counts it as lost.
    pub fn send(&self, record: Option<Record>) {
        if !record.is_some_and(|record| self.ring.write(&record)) {
            self.ring.count_lost(1);
        }
    }
}
