//! Mutated schemas, payloads and communicators.

use profd_fuzz::{Target, mutate};
use profd_unwind::StackCopy;

use super::communicators::{MAGIC, size_at};
use super::schemas::{FIRST_ID, INT, SIZE, UINT64};
use super::*;

const NAMES: [&str; 4] = ["NCCL communicator ID", "Bytes", "Peer rank", "No. of ranks"];
const FUNCTIONS: [&str; 4] = ["ncclAllGather", "ncclSend", "ncclRecv", "ncclAllReduce"];

fn bytes_of(words: &[u64]) -> Vec<u8> {
    words.iter().flat_map(|word| word.to_ne_bytes()).collect()
}

/// An input is a schema's id, the kind and offset of each of its entries, and then calls of five words:
/// the function, the communicator's size, and the payload.
#[test]
fn fuzz_nccl_payloads() {
    let schema = [FIRST_ID, UINT64, 0, SIZE, 8, INT, 16, INT, 20];
    let calls = [
        [0, 4, 9, 64, 0, 0, 4, 9, 32, 0],
        [1, 1, 9, 64, 0, 2, 1, 9, 8, 0],
    ];
    let target = Target {
        name: "nccl_payloads",
        seeds: calls
            .map(|calls| bytes_of(&[&schema[..], &calls].concat()))
            .into(),
        mutate: mutate::in_place,
        rounds: 2000,
    };
    target.run(|input| {
        let Some((schema, calls)) = input.split_at_checked(8 * schema.len()) else {
            return false;
        };
        let word = |index: usize| u64::from_ne_bytes(schema.as_chunks().0[index]);
        let entries = (0..NAMES.len()).map(|index| SchemaEntry {
            name: NAMES[index].as_bytes().into(),
            flags: 0,
            kind: word(1 + 2 * index),
            offset: word(2 + 2 * index),
        });
        let (schemas, mut batch) = (Schemas::default(), None);
        schemas.define(word(0), entries);
        for call in calls.chunks(40).filter(|call| call.len() > 16) {
            let name = FUNCTIONS[usize::from(call[0]) % FUNCTIONS.len()];
            let Some(Function::Collective(operation)) = Function::named(name.as_bytes()) else {
                unreachable!()
            };
            let arguments = schemas.read(Some(Payload {
                schema: word(0),
                bytes: &call[16..],
            }));
            let size = u32::from_ne_bytes(*call[8..].first_chunk().unwrap());
            Batch::add(&mut batch, operation, &arguments, size);
        }
        batch.is_some_and(|batch| {
            let [early, alone, shared] = [None, Some(1), Some(2)].map(|it| batch.describe(it).1);
            assert!(early.bytes.is_none() || early == alone);
            // Two kernels have as much between them as one would have had.
            if let Some((each, all)) = shared.bytes.zip(alone.bytes) {
                assert_eq!(each.checked_mul(2), Some(all));
            }
            alone.bytes.is_some()
        })
    });
}

#[test]
fn fuzz_nccl_communicators() {
    const ADDRESS: u64 = 1 << 20;
    const HASH: u64 = 0x1234_5678_9abc_def0;
    let target = Target {
        name: "nccl_communicators",
        seeds: vec![bytes_of(&[MAGIC, 0, HASH, HASH, 4 << 32 | 3, MAGIC])],
        mutate: mutate::in_place,
        rounds: 1000,
    };
    target.run(|input| {
        let mut memory = StackCopy::default();
        memory.add(ADDRESS, input);
        let size = size_at(&memory, ADDRESS, HASH);
        assert!(size.is_none_or(|size| size > 0 && input.starts_with(&MAGIC.to_ne_bytes())));
        size.is_some()
    });
}
