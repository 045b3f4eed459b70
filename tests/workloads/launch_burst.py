"""A burst of launches on the CUDA stand-in under 100 Python frames, each of another function."""

import ctypes
import os
import sys
import time

BATCH = 10_000
FRAMES = 100

cuda = ctypes.CDLL(os.environ["STANDIN_DRIVER"])
ctypes.CDLL(os.environ["STANDIN_CUPTI"])


def burst():
    kernel = cuda.standin_kernel
    for _ in range(int(sys.argv[1]) // BATCH):
        start_ns = time.thread_time_ns()
        for index in range(BATCH):
            kernel(b"tiny", index % 32, 100, 1, 1)
        print("batch", BATCH, time.thread_time_ns() - start_ns)


outermost = burst
for depth in range(FRAMES - 2):
    scope = {"inner": outermost}
    exec(compile(f"def layer{depth}():\n    inner()", f"module{depth}.py", "exec"), scope)
    outermost = scope[f"layer{depth}"]
outermost()
cuda.standin_synchronize()
with open("/proc/self/status") as status:
    print(*(line for line in status if line.startswith("VmHWM:")))
