"""ranks.py PROFCTL

Reports on made-up traces of 1,024 ranks, of which one is late. Exits with 1 if that takes a minute
or 1 GB, or if the report does not name that rank and its gain.
"""

import gzip
import json
import subprocess
import sys
import tempfile

from import_trace import measure

RANKS, LATE, STEPS, LAYERS = 1024, 777, 3, 40
KERNELS_IN_A_LAYER = 24
KERNEL_US, LATE_KERNEL_US, TRANSFER_US = 50, 75, 200
LAYER_US = KERNELS_IN_A_LAYER * LATE_KERNEL_US + TRANSFER_US
REDUCE = "ncclDevKernel_AllReduce_Sum_bf16_RING_LL"


def events(kernel_us: int, ranks: int) -> list[dict[str, object]]:
    group = {"Collective name": "allreduce", "Process Group Name": "0", "Group size": ranks}
    found: list[dict[str, object]] = []

    def span(category: str, name: str, start: int, length: int, arguments: object) -> None:
        place = {"pid": 0, "tid": 7} if category == "kernel" else {"pid": 9, "tid": 9}
        times = {"ts": start, "dur": length}
        found.append({"ph": "X", "cat": category, "name": name, "args": arguments} | place | times)

    compute = [(f"gemm_{number}", kernel_us, {}) for number in range(KERNELS_IN_A_LAYER)]
    layer = [*compute, (REDUCE, LAYER_US - KERNELS_IN_A_LAYER * kernel_us, group)]
    now = 10**6
    for step in range(STEPS):
        span("user_annotation", f"ProfilerStep#{step}", now, LAYERS * LAYER_US + 10, {})
        call, now = now, now + 10
        for name, length, more in layer * LAYERS:
            ids = {"correlation": len(found)}
            span("cpu_op", "aten::mm", call, 7, {})
            span("cuda_runtime", "cudaLaunchKernel", call + 1, 5, ids)
            span("kernel", name, now, length, ids | {"device": 0, "stream": 7} | more)
            call, now = call + 8, now + length
        span("cuda_runtime", "cudaDeviceSynchronize", call, now - call, {"correlation": len(found)})
    return found


def write_traces(folder: str, ranks: int, late: int) -> None:
    bodies = [
        gzip.compress(f"{json.dumps(events(kernel_us, ranks))}}}".encode())
        for kernel_us in (KERNEL_US, LATE_KERNEL_US)
    ]
    for rank in range(ranks):
        facts = json.dumps({"rank": rank, "world_size": ranks})
        head = f'{{"host_name": "node{rank // 8}", "distributedInfo": {facts}, "traceEvents": '
        with open(f"{folder}/{rank}.json.gz", "wb") as file:
            file.write(gzip.compress(head.encode()) + bodies[rank == late])


def main(profctl: str, folder: str) -> bool:
    write_traces(folder, RANKS, LATE)
    report = [profctl, "report", folder, "--format", "json"]
    seconds, megabytes = measure(report, runs=1)
    first = json.loads(subprocess.run(report, check=True, capture_output=True).stdout)["rows"][0]
    gain_ns = 1000 * LAYERS * KERNELS_IN_A_LAYER * (LATE_KERNEL_US - KERNEL_US)
    print(f"{seconds:.1f} s and {megabytes:.0f} MB; the true gain is {gain_ns / 1e6} ms")
    print(first["text"])
    is_named = first["rank"] == LATE and "50% longer" in first["text"]
    is_right = is_named and abs(first["gain_ns"] / gain_ns - 1) < 0.02
    return not (is_right and seconds < 60 and megabytes < 1000)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        sys.exit(main(sys.argv[1], scratch))
