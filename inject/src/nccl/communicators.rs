//! How many ranks each communicator has.
//!
//! NCCL mostly says so as it makes one. It does not for one that is split off, shrunk or made inside
//! a group, and PyTorch splits off each subgroup if it is given a `device_id`. The size is then read
//! from NCCL's own `struct ncclComm`. That struct begins and ends with a magic number, and in every
//! release from 2.25 to 2.30 it has the hash, the rank and the size in a row.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{BufRead, BufReader};
use std::ops::Range;
use std::sync::Mutex;

use profd_unwind::Memory;

use crate::stack::Checked;
use crate::{arch, host};

pub(super) const MAGIC: u64 = 0x0280_0280_0280_0280;
const MOST_COMMUNICATORS: usize = 4096;
const MOST_RANKS: u32 = 1 << 24;
/// The hash lies 1.2 MB into the struct of release 2.30.
const LARGEST_STRUCT: u64 = 8 << 20;
const CHUNK_BYTES: usize = 64 << 10;
/// How far the frame of NCCL's function may reach beyond its payload.
const FRAME_BYTES: u64 = 1 << 10;
const LARGEST_STACK_SPAN: u64 = 32 << 10;

/// By hash. A size of 0 has been searched for in vain.
static SIZES: Mutex<BTreeMap<u64, u32>> = Mutex::new(BTreeMap::new());

pub fn remember(hash: u64, size: u32) {
    let mut sizes = host::lock(&SIZES);
    if sizes.len() >= MOST_COMMUNICATORS {
        sizes.clear();
    }
    sizes.insert(hash, size);
}

/// Returns 0 if it cannot be found. Call this inside the push of a range whose payload has this hash.
pub fn size(hash: u64, payload_address: u64) -> u32 {
    let known = host::lock(&SIZES).get(&hash).copied();
    known.unwrap_or_else(|| {
        let size = search(hash, payload_address).unwrap_or(0);
        remember(hash, size);
        size
    })
}

/// NCCL's function needs its communicator again after the push. So the pointer is in a register that
/// calls preserve, or on the stack between here and the end of that function's frame.
#[cold]
#[inline(never)]
fn search(hash: u64, payload_address: u64) -> Option<u32> {
    let mut registers = [0; _];
    arch::save_registers(&mut registers);
    let (sp, memory) = (registers[arch::SP], Checked::default());
    let span = (payload_address.checked_sub(sp)).filter(|&span| span < LARGEST_STACK_SPAN)?;
    let mut stack = vec![0; (span + FRAME_BYTES) as usize];
    let length = memory.read(sp, &mut stack);
    let heaps = heaps()?;
    let mut pointers = Vec::from_iter(registers.into_iter().chain(words(&stack[..length])));
    pointers.retain(|pointer| pointer % 8 == 0 && heaps.iter().any(|heap| heap.contains(pointer)));
    pointers.sort_unstable();
    pointers.dedup();
    (pointers.into_iter()).find_map(|pointer| size_at(&memory, pointer, hash))
}

/// The memory that `malloc` can give. To read any other could touch a device.
fn heaps() -> Option<Vec<Range<u64>>> {
    let heap = |line: Vec<u8>| {
        let mut fields = str::from_utf8(&line).ok()?.split_ascii_whitespace();
        let (start, end) = fields.next()?.split_once('-')?;
        let (permissions, inode) = (fields.next()?, fields.nth(2)?);
        let [start, end] = [start, end].map(|address| u64::from_str_radix(address, 16).ok());
        (permissions == "rw-p" && inode == "0").then_some(start?..end?)
    };
    let lines = BufReader::new(File::open("/proc/self/maps").ok()?).split(b'\n');
    Some(lines.map_while(Result::ok).filter_map(heap).collect())
}

fn words(bytes: &[u8]) -> impl Iterator<Item = u64> {
    (bytes.as_chunks().0.iter()).map(|&word| u64::from_ne_bytes(word))
}

/// The size of the communicator at `address`, if there is one and it has this hash.
pub(super) fn size_at(memory: &impl Memory, address: u64, hash: u64) -> Option<u32> {
    let mut first = [0; 8];
    if memory.read(address, &mut first) < first.len() || first != MAGIC.to_ne_bytes() {
        return None;
    }
    let (mut chunk, mut is_after_hash) = (vec![0; CHUNK_BYTES], false);
    for offset in (8..LARGEST_STRUCT).step_by(CHUNK_BYTES) {
        let length = memory.read(address.checked_add(offset)?, &mut chunk);
        for word in words(&chunk[..length]) {
            match word {
                MAGIC => return None,
                // In a communicator that was split off, the field before the hash repeats it.
                _ if word == hash => is_after_hash = true,
                _ if is_after_hash => {
                    let (rank, size) = (word as u32, (word >> 32) as u32);
                    return (rank < size && size <= MOST_RANKS).then_some(size);
                }
                _ => {}
            }
        }
        if length < CHUNK_BYTES {
            break;
        }
    }
    None
}
