"""Writes down what CUPTI says of some work, with no profd in between. The stand-in must do alike.

Each line is a JSON object. It has the wall clock in `ns`, and in `what` one of these:

scene     the work that follows
cupti     a call of ours, with its result
clock     CUPTI's own time
callback  a callback of a CUDA call, with the first bytes of its parameters
resource  a callback of another domain
buffer    a buffer that CUPTI has handed back; its records follow in their order
record    an activity record, as bytes
"""

import collections
import ctypes
import json
import threading
import time
from ctypes import CFUNCTYPE, POINTER, byref, c_char_p, c_size_t, c_uint32, c_uint64, c_void_p

DRIVER, RUNTIME, RESOURCE, STATE = 1, 2, 3, 6
# Calls, kernels, copies, memsets, synchronisations, allocations, overheads, events and JIT.
KINDS = [5, 4, 10, 1, 2, 38, 49, 17, 36, 52]
KERNEL, DEVICE, KERNEL_NAME_OFFSET = 10, 8, 104
# So large that only a flush delivers it. CUPTI's own thread would have to wait for the GIL.
BUFFER_BYTES = 16 << 20
PARAMETER_BYTES = 96
FIRST_SAFE_TO_FINALIZE = 24


class CallbackData(ctypes.Structure):
    _fields_ = [
        ("site", c_uint32),
        ("function", c_char_p),
        ("parameters", c_void_p),
        ("result", c_void_p),
        ("symbol", c_char_p),
        ("context", c_void_p),
        ("context_id", c_uint32),
        ("carried", c_void_p),
        ("correlation", c_uint32),
    ]


class Client:
    def __init__(self, file):
        with open("/proc/self/maps") as maps:
            paths = [line.split()[-1] for line in maps if "/libcupti" in line]
        self.cupti, self.file = ctypes.CDLL(paths[0]), file
        self.counts, self.buffers = collections.Counter(), {}
        self.subscriber, self.wants_finalize = c_void_p(), False
        self.callback = CFUNCTYPE(None, c_void_p, c_uint32, c_uint32, c_void_p)(self.on_callback)
        sizes = POINTER(c_size_t), POINTER(c_size_t)
        self.requested = CFUNCTYPE(None, POINTER(c_void_p), *sizes)(self.on_request)
        completion = CFUNCTYPE(None, c_void_p, c_uint32, c_void_p, c_size_t, c_size_t)
        self.completed = completion(self.on_completion)

    def note(self, what, **fields):
        self.counts[what] += 1
        line = {"what": what, "ns": time.time_ns(), "tid": threading.get_native_id(), **fields}
        self.file.write(json.dumps(line) + "\n")

    def call(self, name, *arguments):
        start_ns = time.time_ns()
        result = getattr(self.cupti, name)(*arguments) if hasattr(self.cupti, name) else None
        numbers = [one for one in arguments if isinstance(one, int)]
        self.note("cupti", name=name, numbers=numbers, result=result, start_ns=start_ns)

    def on_callback(self, _, domain, number, address):
        if domain not in (DRIVER, RUNTIME):
            return self.note("resource", domain=domain, id=number)
        data = CallbackData.from_address(address)
        name = data.function.decode()
        is_launch = "LaunchKernel" in name or "LaunchCooperative" in name
        has_parameters = data.parameters and not data.site
        self.note(
            "callback",
            domain=domain,
            id=number,
            site=data.site,
            name=name,
            correlation=data.correlation,
            symbol=(data.symbol or b"").decode(errors="replace") if is_launch else None,
            parameters=has_parameters and ctypes.string_at(data.parameters, PARAMETER_BYTES).hex(),
            result=data.site and data.result and c_uint32.from_address(data.result).value,
        )
        if self.wants_finalize and data.site and domain == RUNTIME:
            self.wants_finalize = False
            self.call("cuptiUnsubscribe", self.subscriber)
            self.call("cuptiFinalize")

    def on_request(self, address, size, most_records):
        buffer = (c_uint64 * (BUFFER_BYTES // 8))()
        self.buffers[ctypes.addressof(buffer)] = buffer
        address[0], size[0], most_records[0] = ctypes.addressof(buffer), BUFFER_BYTES, 0

    def on_completion(self, _context, _stream, address, _size, valid):
        self.note("buffer", valid=valid)
        record, starts = c_void_p(), []
        walk = self.cupti.cuptiActivityGetNextRecord
        while walk(c_void_p(address), c_size_t(valid), byref(record)) == 0:
            starts.append(record.value)
        for start, end in zip(starts, [*starts[1:], address + valid]):
            kind, name = c_uint32.from_address(start).value, b""
            if kind == KERNEL:
                name = c_char_p.from_address(start + KERNEL_NAME_OFFSET).value or b""
            content = ctypes.string_at(start, end - start).hex()
            self.note("record", kind=kind, name=name.decode(errors="replace"), bytes=content)
        self.buffers.pop(address, None)

    def start(self):
        self.call("cuptiSubscribe", byref(self.subscriber), self.callback, None)
        for domain in (RUNTIME, DRIVER, RESOURCE, STATE):
            self.call("cuptiEnableDomain", 1, self.subscriber, domain)
        self.call("cuptiSetThreadIdType", 1)
        self.call("cuptiActivityRegisterCallbacks", self.requested, self.completed)
        for kind in KINDS:
            self.call("cuptiActivityEnable", kind)
        self.call("cuptiActivityEnableAndDump", DEVICE)

    def play(self, name, work, gpu):
        """Flushes while the work may be running, and again once it has ended."""
        self.note("scene", name=name)
        result, ticks = work(), c_uint64()
        self.call("cuptiActivityFlushAll", 0)
        gpu.synchronize()
        self.call("cuptiActivityFlushAll", 0)
        self.call("cuptiGetTimestamp", byref(ticks))
        self.note("clock", ticks=ticks.value)
        return result

    def stop(self, gpu):
        for kind in [*KINDS, DEVICE]:
            self.call("cuptiActivityDisable", kind)
        self.call("cuptiActivityFlushAll", 1)
        version = c_uint32()
        self.call("cuptiGetVersion", byref(version))
        self.note("scene", name="detach", version=version.value)
        if version.value >= FIRST_SAFE_TO_FINALIZE:
            self.wants_finalize = True
            gpu.synchronize()
        else:
            self.call("cuptiUnsubscribe", self.subscriber)


def write(gpu, file, capture):
    """Returns how many lines of each kind it has written."""
    client, early_graph = Client(file), capture()
    client.start()
    graph = client.play("capture", capture, gpu)
    client.play("replay", graph, gpu)
    client.play("replay of a graph from before", early_graph, gpu)
    works = "launch train_step clear_nothing transfer allocate await_other_stream poll"
    for name in [*works.split(), "start_range", "stop_range"]:
        client.play(name, getattr(gpu, name), gpu)
    client.stop(gpu)

    def start_inside_capture():
        gpu.launch()
        client.start()
        client.note("scene", name="the rest of a capture that began before")
        gpu.launch()

    for start in (client.start, lambda: gpu.capture(start_inside_capture)):
        start()
        for _ in range(2):
            client.play("replay after a detach", graph, gpu)
        client.stop(gpu)
    return client.counts
