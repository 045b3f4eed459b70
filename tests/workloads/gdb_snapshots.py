"""A gdb script. It stops its program at many instructions, and prints what gdb sees at each."""

import json
import os

import gdb

PT_REGS = "r15 r14 r13 r12 rbp rbx r11 r10 r9 r8 rax rcx rdx rsi rdi orig_rax rip cs eflags rsp ss"


def snapshot():
    process = gdb.selected_inferior()
    with open(f"/proc/{process.pid}/maps") as maps:
        mappings = [line.split() for line in maps]
    frame = gdb.newest_frame()
    registers = [int(frame.read_register(name)) % 2**64 for name in PT_REGS.split()]
    start = registers[19] - 128
    end = next(int(line[0].split("-")[1], 16) for line in mappings if line[-1] == "[stack]")
    addresses = []
    while frame:
        if frame.type() not in (gdb.INLINE_FRAME, gdb.TAILCALL_FRAME):
            addresses.append(frame.pc())
        frame = frame.older()
    return {
        "registers": registers,
        "stack_start": start,
        "stack": process.read_memory(start, end - start).hex(),
        "mappings": [line for line in mappings if "x" in line[1] and line[-1].startswith("/")],
        "addresses": addresses,
    }


gdb.execute("set backtrace past-main on")
gdb.execute("set disable-randomization off")
gdb.execute("set breakpoint pending on")
gdb.execute("set inferior-tty /dev/null")
gdb.execute("break " + os.environ["STOP_AT"])
gdb.execute("run")
gdb.execute("delete")
for count in range(120):
    gdb.execute(f"stepi {1 + count % 17}", to_string=True)
    print("\nsnapshot", json.dumps(snapshot()))
