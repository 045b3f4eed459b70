//! Sorts more rows than fit in memory: sorted runs go to disk, and are merged on the way back.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::collections::binary_heap::PeekMut;
use std::io::{self, Read};
use std::vec;

use bytemuck::Pod;

use crate::packing::{pack, unpack};
use crate::spool::{Playback, Spool};

const RUN_BYTES: usize = 2 << 20;
/// A run is packed, and read back, this many rows at a time.
const BLOCK_ROWS: usize = 256;

pub trait Keyed: Pod {
    const WORDS: usize = {
        assert!(align_of::<Self>() == align_of::<u64>());
        size_of::<Self>() / size_of::<u64>()
    };
    type Key: Ord;
    fn key(&self) -> Self::Key;
}

/// Rows with equal keys stay in the order in which they came.
pub struct Sorter<T> {
    /// Unless one is given, it is made when the rows first outgrow memory.
    spool: Option<Spool>,
    rows: Vec<T>,
    runs: Vec<Run<T>>,
}

impl<T> Default for Sorter<T> {
    fn default() -> Self {
        Self {
            spool: None,
            rows: Vec::new(),
            runs: Vec::new(),
        }
    }
}

struct Run<T> {
    /// None for the last run, which stays in memory.
    blocks: Option<Playback>,
    /// In rows, and in bytes when packed.
    block_sizes: vec::IntoIter<(usize, usize)>,
    block: Vec<T>,
    /// The index in `block` of the run's least row.
    at: usize,
}

impl<T: Keyed> Run<T> {
    /// Moves on to the next row. The first call loads the first.
    fn advance(&mut self) -> io::Result<Option<&T>> {
        self.at += 1;
        if self.at >= self.block.len() {
            let Some(((rows, bytes), blocks)) = self.block_sizes.next().zip(self.blocks.as_mut())
            else {
                return Ok(None);
            };
            let mut packed = vec![0; bytes];
            blocks.read_exact(&mut packed)?;
            self.block.resize(rows, T::zeroed());
            unpack(&packed, T::WORDS, bytemuck::cast_slice_mut(&mut self.block));
            self.at = 0;
        }
        Ok(self.block.get(self.at))
    }
}

impl<T: Keyed> Sorter<T> {
    pub fn new(spool: &Spool) -> Self {
        Self {
            spool: Some(spool.clone()),
            ..Self::default()
        }
    }

    pub fn push(&mut self, row: T) -> io::Result<()> {
        self.rows.push(row);
        if size_of_val(&self.rows[..]) >= RUN_BYTES {
            self.spill()?;
        }
        Ok(())
    }

    fn spill(&mut self) -> io::Result<()> {
        self.rows.sort_by_key(T::key);
        let mut packed = Vec::new();
        let block_sizes = Vec::from_iter(self.rows.chunks(BLOCK_ROWS).map(|rows| {
            let start = packed.len();
            pack(bytemuck::cast_slice(rows), T::WORDS, &mut packed);
            (rows.len(), packed.len() - start)
        }));
        let spool = self.spool.take().map_or_else(Spool::new, Ok)?;
        let mut tape = self.spool.insert(spool).tape();
        tape.append(&packed)?;
        self.runs.push(Run {
            blocks: Some(tape.play()),
            block_sizes: block_sizes.into_iter(),
            block: Vec::new(),
            at: 0,
        });
        self.rows.clear();
        Ok(())
    }

    pub fn finish(mut self) -> io::Result<Sorted<T>> {
        let mut heads = BinaryHeap::new();
        for (index, run) in self.runs.iter_mut().enumerate() {
            heads.extend(run.advance()?.map(|row| Reverse((row.key(), index))));
        }
        self.rows.sort_by_key(T::key);
        heads.extend((self.rows.first()).map(|row| Reverse((row.key(), self.runs.len()))));
        self.runs.push(Run {
            blocks: None,
            block_sizes: Vec::new().into_iter(),
            block: self.rows,
            at: 0,
        });
        Ok(Sorted {
            runs: self.runs,
            heads,
        })
    }
}

pub struct Sorted<T: Keyed> {
    runs: Vec<Run<T>>,
    heads: BinaryHeap<Reverse<(T::Key, usize)>>,
}

impl<T: Keyed> Sorted<T> {
    pub fn peek(&self) -> Option<&T> {
        let run = &self.runs[self.heads.peek()?.0.1];
        run.block.get(run.at)
    }

    pub fn pop(&mut self) -> io::Result<Option<T>> {
        let Some(mut least) = self.heads.peek_mut() else {
            return Ok(None);
        };
        let run = &mut self.runs[least.0.1];
        let row = run.block[run.at];
        match run.advance()? {
            Some(next) => least.0.0 = next.key(),
            None => _ = PeekMut::pop(least),
        }
        Ok(Some(row))
    }
}
