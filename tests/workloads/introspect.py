"""Prints what CPython itself says of its code objects and of this thread's frames, and waits."""

import argparse
import ctypes
import dis
import json
import sys
import threading
import types


def codes(code):
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from codes(constant)


def describe(code):
    lines = [(offset, line) for offset, line in dis.findlinestarts(code) if line]
    return {"address": id(code), "name": getattr(code, "co_qualname", code.co_name), "lines": lines}


def frames():
    frame = sys._getframe(1)
    while frame:
        yield id(frame.f_code)
        frame = frame.f_back


def leaf(_):
    with open(argparse.__file__, encoding="utf-8") as source:
        module = compile(source.read(), "argparse.py", "exec")
    facts = {
        "minor": sys.version_info[1],
        "runtime": ctypes.addressof(ctypes.c_char.in_dll(ctypes.pythonapi, "_PyRuntime")),
        "thread": threading.get_ident(),
        "function": id(leaf),
        "codes": [describe(code) for code in codes(module)],
        "frames": list(frames()),
    }
    print("facts", json.dumps(facts), flush=True), sys.stdin.buffer.raw.read(1)


def generator():
    yield sorted([1], key=leaf)


next(generator())
