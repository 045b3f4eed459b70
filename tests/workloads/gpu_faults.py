"""Jobs on the CUDA stand-in, each healthy or with one planted fault: gpu_faults.py NAME STEPS

Each step opens the NVTX range `step`. A comment `# NAME` marks the line that is to blame.
"""

import ctypes
import os
import queue
import sys
import threading
import time

driver = os.environ["STANDIN_DRIVER"]
cuda = ctypes.CDLL(driver)
ctypes.CDLL(os.environ["STANDIN_CUPTI"])
nvtx = ctypes.CDLL(os.path.join(os.path.dirname(driver), "libranges.so"))
MS = 1_000_000


def launch(name, duration_ns, stream=7):
    cuda.standin_kernel(name.encode(), stream, duration_ns, 64, 128)


def spin(duration_ns):
    end_ns = time.thread_time_ns() + duration_ns
    while time.thread_time_ns() < end_ns:
        for _ in range(3000):
            pass


def healthy():
    """The CPU's work is hidden behind the GPU's."""
    for _ in range(4):
        launch("gemm", 20 * MS)
    spin(10 * MS)


def tokenize():
    end_ns = time.thread_time_ns() + 20 * MS
    while time.thread_time_ns() < end_ns:
        sum(range(5000))  # stall


def stall():
    spin(2 * MS)
    launch("gemm", 4 * MS)
    tokenize()
    launch("gemm", 4 * MS)


def sync():
    for _ in range(10):
        launch("gemm", MS)
        cuda.standin_stream_synchronize(7)  # sync


def tiny_kernels():
    for _ in range(1500):
        cuda.standin_kernel(b"add", 7, 500, 1, 32)  # tiny


def pageable():
    cuda.standin_pageable_upload(7, 20 * MS, 100_000_000)  # upload
    launch("gemm", 20 * MS)


batches = queue.Queue(1)


def download():
    while True:
        time.sleep(0.03)  # download
        batches.put(0)


def starved():
    if threading.active_count() == 1:
        threading.Thread(target=download, daemon=True).start()
    batches.get()
    launch("gemm", 5 * MS)


def main():
    step = globals()[sys.argv[1]]
    for _ in range(int(sys.argv[2])):
        nvtx.range_push(b"step")
        step()
        nvtx.range_pop()
    cuda.standin_synchronize()


main()
