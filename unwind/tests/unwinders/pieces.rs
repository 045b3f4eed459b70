//! Just the memory that some code reads, as bytes for a fuzzer to change.

use std::cell::RefCell;
use std::collections::BTreeSet;

use profd_unwind::{Memory, StackCopy};

const BLOCK: u64 = 32;

/// Notes the blocks that are read.
pub struct Watched<'a, M> {
    memory: &'a M,
    blocks: RefCell<BTreeSet<u64>>,
}

impl<M: Memory> Memory for Watched<'_, M> {
    fn read(&self, address: u64, buffer: &mut [u8]) -> usize {
        let length = self.memory.read(address, buffer);
        if length > 0 {
            let blocks = address / BLOCK..(address + length as u64).div_ceil(BLOCK);
            self.blocks.borrow_mut().extend(blocks);
        }
        length
    }
}

pub fn piece(address: u64, bytes: &[u8]) -> Vec<u8> {
    let head = [address, bytes.len() as u64].map(u64::to_le_bytes);
    [head.as_flattened(), bytes].concat()
}

/// The pieces of `memory` that `work` reads.
pub fn read_by<M: Memory>(memory: &M, work: impl FnOnce(&Watched<M>)) -> Vec<u8> {
    let blocks = RefCell::default();
    let watched = Watched { memory, blocks };
    work(&watched);
    let blocks = Vec::from_iter(watched.blocks.into_inner());
    let runs = blocks.chunk_by(|block, next| block + 1 == *next);
    runs.flat_map(|run| {
        let mut bytes = vec![0; run.len() * BLOCK as usize];
        memory.read(run[0] * BLOCK, &mut bytes);
        piece(run[0] * BLOCK, &bytes)
    })
    .collect()
}

/// Takes words off the front. Those that are missing are 0.
pub fn words<const N: usize>(input: &mut &[u8]) -> [u64; N] {
    [(); N].map(|()| {
        let word = input.split_off(..8).and_then(<[u8]>::first_chunk);
        word.map_or(0, |word| u64::from_le_bytes(*word))
    })
}

/// Takes up to `count` pieces off the front.
pub fn take(input: &mut &[u8], count: usize) -> StackCopy {
    let mut memory = StackCopy::default();
    for _ in 0..count {
        let [address, length] = words(input);
        match input.split_off(..input.len().min(length as usize)) {
            Some([]) | None => break,
            Some(bytes) => memory.add(address, bytes),
        }
    }
    memory
}
