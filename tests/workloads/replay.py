"""Launches the GPU work of a Kineto trace on the CUDA stand-in, step by step: replay.py TRACE

Each step opens with the NVTX range `step`. Work goes to the step that launched it in the trace.
"""

import bisect
import ctypes
import gzip
import json
import os
import sys

COPY_KINDS = {"HtoD": 1, "DtoH": 2, "DtoD": 8, "PtoP": 10}


def read_steps(path):
    """Each step's operations, as (category, event), in the order of their launches."""
    with (gzip.open if path.endswith(".gz") else open)(path, "rb") as file:
        events = [event for event in json.load(file)["traceEvents"] if event.get("ph") == "X"]
    starts, launches, work = set(), {}, []
    for event in events:
        category = event.get("cat", "").lower()
        if event["name"].startswith("ProfilerStep#") and not category.startswith("gpu_"):
            starts.add(event["ts"])
        elif category in ("runtime", "cuda_runtime", "cuda_driver"):
            launches[event["args"]["correlation"]] = event["ts"]
        elif category.replace("gpu_", "") in ("kernel", "memcpy", "memset"):
            work.append((category.replace("gpu_", ""), event))

    def launch_time(item):
        return launches.get(item[1]["args"].get("correlation"), item[1]["ts"])

    starts = sorted(starts)
    steps = [[] for _ in starts] or [[]]
    for item in sorted(work, key=launch_time):
        steps[max(bisect.bisect_right(starts, launch_time(item)) - 1, 0)].append(item)
    return steps


def launch(cuda, category, event):
    arguments = event["args"]
    stream, duration_ns = arguments["stream"], round(event["dur"] * 1000)
    if category == "kernel":
        grid, block = arguments["grid"][0], arguments["block"][0]
        cuda.standin_kernel(event["name"].encode(), stream, duration_ns, grid, block)
    elif category == "memcpy":
        kind = COPY_KINDS[event["name"].split()[1]]
        cuda.standin_copy(kind, stream, duration_ns, arguments["bytes"])
    else:
        cuda.standin_memset(stream, duration_ns, arguments["bytes"])


def main():
    driver = os.environ["STANDIN_DRIVER"]
    cuda = ctypes.CDLL(driver)
    ctypes.CDLL(os.environ["STANDIN_CUPTI"])
    nvtx = ctypes.CDLL(os.path.join(os.path.dirname(driver), "libranges.so"))
    for step in read_steps(sys.argv[1]):
        nvtx.range_push(b"step")
        for category, event in step:
            launch(cuda, category, event)
        nvtx.range_pop()
        kernels = [event["dur"] for category, event in step if category == "kernel"]
        print("step", len(kernels), sum(round(duration * 1000) for duration in kernels))
    cuda.standin_synchronize()


main()
