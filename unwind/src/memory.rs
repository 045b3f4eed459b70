//! Bytes at addresses: a copy of a stack, a file's segments or a live process.

use std::ops::Range;

use bytemuck::Pod;

pub trait Memory {
    /// Fills the start of `buffer` and returns how many bytes could be read.
    fn read(&self, address: u64, buffer: &mut [u8]) -> usize;

    fn value<T: Pod>(&self, address: u64) -> Option<T>
    where
        Self: Sized,
    {
        let mut value = T::zeroed();
        let read = self.read(address, bytemuck::bytes_of_mut(&mut value));
        (read == size_of::<T>()).then_some(value)
    }

    fn word(&self, address: u64) -> Option<u64>
    where
        Self: Sized,
    {
        self.value(address)
    }

    /// Exactly `length` bytes. The caller bounds `length`.
    fn bytes(&self, address: u64, length: usize) -> Option<Vec<u8>> {
        let mut bytes = vec![0; length];
        (self.read(address, &mut bytes) == length).then_some(bytes)
    }
}

/// The parts of a thread's stacks that could be read. Untouched pages leave holes.
#[derive(Clone, Debug, Default)]
pub struct StackCopy {
    /// Each piece's address, and where it is in `bytes`.
    pieces: Vec<(u64, Range<usize>)>,
    bytes: Vec<u8>,
}

impl StackCopy {
    pub fn add(&mut self, address: u64, bytes: &[u8]) {
        // Most stacks fit in this, so the vector seldom has to grow.
        const USUAL_BYTES: usize = 32 << 10;
        let start = self.bytes.len();
        self.bytes.reserve(USUAL_BYTES.saturating_sub(start));
        self.bytes.extend_from_slice(bytes);
        match self.pieces.last_mut() {
            Some((base, range)) if base.wrapping_add(range.len() as u64) == address => {
                range.end = self.bytes.len();
            }
            _ => self.pieces.push((address, start..self.bytes.len())),
        }
    }

    /// Empties it, and keeps its room.
    pub fn clear(&mut self) {
        self.pieces.clear();
        self.bytes.clear();
    }

    /// The address ranges held, in the order they were added.
    pub fn ranges(&self) -> impl Iterator<Item = Range<u64>> {
        self.pieces
            .iter()
            .map(|(base, range)| *base..base.saturating_add(range.len() as u64))
    }
}

impl Memory for StackCopy {
    /// A walk reads hundreds of words, and a copy of any length would be a call for each.
    #[inline]
    fn word(&self, address: u64) -> Option<u64> {
        let (base, range) = (self.pieces.iter())
            .find(|(base, range)| address.wrapping_sub(*base) < range.len() as u64)?;
        let held = &self.bytes[range.start + address.wrapping_sub(*base) as usize..range.end];
        held.first_chunk().copied().map(u64::from_ne_bytes)
    }

    fn read(&self, address: u64, buffer: &mut [u8]) -> usize {
        for (base, range) in &self.pieces {
            let offset = address.wrapping_sub(*base);
            if offset < range.len() as u64 {
                let held = &self.bytes[range.start + offset as usize..range.end];
                let length = held.len().min(buffer.len());
                buffer[..length].copy_from_slice(&held[..length]);
                return length;
            }
        }
        0
    }
}
