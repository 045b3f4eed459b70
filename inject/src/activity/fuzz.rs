//! Mutated activity records, through the ring. Only their pointers are kept sound.

use std::mem::offset_of;
use std::os::fd::AsFd;

use profd_fuzz::{Target, mutate};
use profd_inject_abi::ring::{Reader, Writer};

use super::*;

const RECORD_BYTES: usize = 512;
const KINDS: [u32; 11] = [
    RUNTIME,
    DRIVER,
    KERNEL,
    COPY,
    PEER_COPY,
    MEMSET,
    SYNCHRONIZATION,
    ALLOCATION,
    DEVICE,
    OVERHEAD,
    JIT,
];

#[test]
fn fuzz_cupti_records() {
    assert!(
        size_of::<CUpti_ActivityKernel8>().max(size_of::<CUpti_ActivityDevice3>()) < RECORD_BYTES
    );
    let seed = |kind: u32| {
        // Only a thread's wait for a full queue, and compiling, give a record of these kinds.
        let head = match kind {
            OVERHEAD => [kind, 0x6_0000, 2],
            JIT => [kind, 1, 3],
            _ => [kind, 0x0101_0101, 0x0101_0101],
        };
        [head.map(u32::to_le_bytes).as_flattened(), &[1; 243], b"\0"].concat()
    };
    let target = Target {
        name: "cupti_records",
        seeds: KINDS.map(seed).into(),
        mutate: mutate::in_place,
        rounds: 300,
    };
    target.run(|input| {
        let mut record = input.to_vec();
        record.resize(RECORD_BYTES, 0);
        let kind = u32::from_le_bytes(*record.first_chunk().unwrap());
        let name = CStr::from_bytes_until_nul(input.get(200..).unwrap_or_default());
        let name = name.map_or(0, |name| name.as_ptr().expose_provenance());
        let field = match kind {
            KERNEL => offset_of!(CUpti_ActivityKernel8, name),
            DEVICE => offset_of!(CUpti_ActivityDevice3, name),
            _ => RECORD_BYTES - 8,
        };
        if kind == OVERHEAD {
            record[offset_of!(Overhead, data)..][..8].fill(0);
        }
        record[field..][..8].copy_from_slice(&name.to_le_bytes());

        let (mut reader, descriptor) = Reader::create(4096).unwrap();
        let window = Window::new(Writer::map(descriptor.as_fd()).unwrap());
        window.has_overhead.store(true, Relaxed);
        let callback_name = |_, id: u32| (id % 2 == 1).then_some(c"cudaMemcpy_ptds_v7000");
        // SAFETY: the record is longer than any kind's, its name is null or a C string, and it owns no data.
        unsafe { Decoder::new(&window, &callback_name).forward(record.as_ptr()) }.unwrap();
        let count = std::iter::from_fn(|| reader.read().unwrap()).count();
        assert!(count <= 2 * usize::from(KINDS.contains(&kind)));
        count > 0
    });
}
