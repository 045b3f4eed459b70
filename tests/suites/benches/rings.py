"""Copies the records out of a daemon's rings of stacks, and writes them as the kernel would."""

from __future__ import annotations

import contextlib
import ctypes
import itertools
import mmap
import os
import platform
import struct
from pathlib import Path
from typing import Iterator

SYS_BPF = {"x86_64": 321, "aarch64": 280}[platform.machine()]
MAP_CREATE, PROG_LOAD, PROG_TEST_RUN, MAP_GET_FD_BY_ID = 0, 5, 10, 14
ARRAY, RING, MMAPABLE, RAW_TRACEPOINT, RINGBUF_OUTPUT = 2, 27, 1 << 10, 17, 130
NO_WAKEUP, FORCE_WAKEUP = 1, 2
BUSY, DISCARDED = 1 << 31, 1 << 30
LARGEST_RECORD = 64 << 10
# `struct header` and `enum kind` in ebpf/bpf/records.h.
HEADER = struct.Struct("QIIII")
PIECE, CODE, TICK = 1, 2, 3
libc = ctypes.CDLL(None, use_errno=True)


def bpf(command: int, layout: str, *fields: int) -> int:
    attributes = ctypes.create_string_buffer(struct.pack(layout, *fields), 128)
    result = libc.syscall(SYS_BPF, command, attributes, len(attributes))
    if result < 0:
        raise RuntimeError(f"bpf({command}): {os.strerror(ctypes.get_errno())}")
    return result


def instruction(code: int, to: int = 0, source: int = 0, offset: int = 0, value: int = 0) -> bytes:
    return struct.pack("BBhi", code, to | source << 4, offset, value)


class Ring:
    def __init__(self, map_id: int, size: int, held: contextlib.ExitStack) -> None:
        def own(descriptor: int) -> int:
            held.callback(os.close, descriptor)
            return descriptor

        ring = own(bpf(MAP_GET_FD_BY_ID, "I", map_id))
        staging = own(bpf(MAP_CREATE, "5I", ARRAY, 4, LARGEST_RECORD, 1, MMAPABLE))
        page, read = mmap.PAGESIZE, mmap.PROT_READ
        self.size, self.copied = size, 0
        self.consumer = held.enter_context(mmap.mmap(ring, page, prot=read))
        self.producer = held.enter_context(mmap.mmap(ring, page + 2 * size, prot=read, offset=page))
        self.staged = held.enter_context(mmap.mmap(staging, LARGEST_RECORD))
        # bpf_ringbuf_output(ring, staged, its first argument, its second)
        code = [
            instruction(0x79, 4, 1, offset=8),
            instruction(0x79, 3, 1),
            instruction(0x25, 3, offset=5, value=LARGEST_RECORD),
            instruction(0x18, 1, 1, value=ring) + instruction(0),
            instruction(0x18, 2, 2, value=staging) + instruction(0),
            instruction(0x85, value=RINGBUF_OUTPUT),
            instruction(0xB7, 0),
            instruction(0x95),
        ]
        program, licence = (ctypes.create_string_buffer(one) for one in (b"".join(code), b"GPL"))
        addresses = map(ctypes.addressof, (program, licence))
        self.writer = own(bpf(PROG_LOAD, "IIQQ", RAW_TRACEPOINT, len(program) // 8, *addresses))

    def written(self) -> int:
        return struct.unpack_from("Q", self.producer)[0]

    def unread(self) -> int:
        return self.written() - struct.unpack_from("Q", self.consumer)[0]

    def new_records(self) -> Iterator[bytes]:
        """Those since the last call, whether the daemon has read them or not."""
        if self.written() - self.copied > self.size:
            raise RuntimeError("the ring came round before its records were copied")
        while self.copied < self.written():
            start = mmap.PAGESIZE + self.copied % self.size + 8
            (word,) = struct.unpack_from("I", self.producer, start - 8)
            if word & BUSY:
                return
            length = word & ~DISCARDED
            self.copied += 8 + (length + 7) // 8 * 8
            if not word & DISCARDED:
                yield self.producer[start : start + length]

    def write(self, record: bytes, time_ns: int, pid: int, wakes: bool = True) -> None:
        """As if the main thread of that process had sent it at that time."""
        self.staged[: len(record)] = record
        HEADER.pack_into(self.staged, 0, time_ns, *HEADER.unpack_from(record)[1:3], pid, pid)
        arguments = (ctypes.c_uint64 * 2)(len(record), FORCE_WAKEUP if wakes else NO_WAKEUP)
        bpf(PROG_TEST_RUN, "I36xI4xQ", self.writer, 16, ctypes.addressof(arguments))


@contextlib.contextmanager
def stack_rings(pid: int) -> Iterator[list[Ring]]:
    """They are the largest of the process's rings."""
    sizes = {}
    for path in Path(f"/proc/{pid}/fdinfo").iterdir():
        with contextlib.suppress(FileNotFoundError):
            fields = dict(line.partition(":")[::2] for line in path.read_text().splitlines())
            if int(fields.get("map_type", 0)) == RING:
                sizes[int(fields["map_id"])] = int(fields["max_entries"])
    with contextlib.ExitStack() as held:
        largest = max(sizes.values())
        yield [Ring(ring, size, held) for ring, size in sizes.items() if size == largest]


def codes_and_samples(records: list[bytes]) -> tuple[list[bytes], list[list[bytes]]]:
    """Each sample is the pieces of its stack, and then its tick."""

    def moment(record: bytes) -> tuple[int, int]:
        time_ns, _, _, _, tid = HEADER.unpack_from(record)
        return time_ns, tid

    def kind(record: bytes) -> int:
        return HEADER.unpack_from(record)[1]

    parts = sorted((record for record in records if kind(record) in (PIECE, TICK)), key=moment)
    stacks = (list(stack) for _, stack in itertools.groupby(parts, moment))
    samples = [stack for stack in stacks if kind(stack[-1]) == TICK]
    return [record for record in records if kind(record) == CODE], samples
