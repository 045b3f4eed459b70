"""import_trace.py PROFCTL

Measures the import and the exports on made-up PyTorch traces of 60 and 600 MB, beside Python's
json.load. Exits with 1 if a goal is missed. Needs 5 GB of disk, and 4 GB of memory for Python.
Every command runs on one thread, so on an idle machine its CPU time is its wall time.
"""

import os
import random
import statistics
import subprocess
import sys
import tempfile

RUNS = 3
LAYERS = 300
OPERATORS = ["aten::linear", "aten::addmm", "aten::gelu", "aten::layer_norm", "aten::mul"]
KERNEL = (
    "void at::native::vectorized_elementwise_kernel<4, at::native::Functor{}<float>, "
    "at::detail::Array<char*, 3> >(int, at::native::Functor<float>, at::detail::Array<char*, 3>)"
)


def event(phase, category, name, pid, tid, start, rest):
    return (
        f'  {{\n    "ph": "{phase}", "cat": "{category}", "name": "{name}", "pid": {pid}, '
        f'"tid": {tid},\n    "ts": {start:.3f}, {rest}\n  }},\n'
    )


def span(category, name, pid, tid, start, length, arguments):
    rest = f'"dur": {length:.3f},\n    "args": {{\n      {arguments}\n    }}'
    return event("X", category, name, pid, tid, start, rest)


def launches(steps):
    """Yields a step, a layer, an id and a time, the same each time it is called."""
    jitter = random.Random(1)
    for number in range(steps * LAYERS):
        yield (*divmod(number, LAYERS), number + 1, 4458676416788 + 100 * number + jitter.random())


def write_trace(path, steps):
    """In PyTorch's layout and order: all operators first, then calls, kernels and their arrows."""
    noise = random.Random(2).random
    with open(path, "w") as out:
        out.write('{\n  "schemaVersion": 1,\n  "traceEvents": [\n')
        for step, layer, number, at in launches(steps):
            if layer == 0:
                name, length = f"ProfilerStep#{step}", 100 * LAYERS - 2
                out.write(span("user_annotation", name, 9, 9, at, length, '"Ev Idx": 0'))
            for depth in range(3):
                arguments = (
                    f'"External id": {number}, "Record function id": 0, "Sequence number": {number}'
                    f', "Fwd thread id": 0, "Concrete Inputs": ["", "", "1"], "Input type": '
                    f'["float", "float", "Scalar"], "Input Dims": [[32, {layer % 24 * 64}], [768], '
                    f'[]], "Ev Idx": {3 * number + depth}'
                )
                name = OPERATORS[(layer + depth) % len(OPERATORS)]
                start, length = at + 2 + 5 * depth + noise(), 80 - 15 * depth + noise()
                out.write(span("cpu_op", name, 9, 9, start, length, arguments))
        for _, layer, number, at in launches(steps):
            ids = f'"External id": {number}, "correlation": {number}'
            arguments = (
                f'{ids}, "queued": 0, "device": 0, "context": 1, "stream": 7, "registers per '
                f'thread": 32, "shared memory": 0, "blocks per SM": 8.000000, "warps per SM": '
                f'64.000000, "grid": [{layer + 1}, 1, 1], "block": [256, 1, 1], "est. achieved '
                f'occupancy %": 63'
            )
            call, start = at + 20 + noise(), at + 30 + 5 * noise()
            name = KERNEL.format(layer % 60)
            out.write(span("kernel", name, 0, 7, start, 60 * noise(), arguments))
            out.write(event("f", "ac2g", "ac2g", 0, 7, start, f'"id": {number}, "bp": "e"'))
            out.write(span("cuda_runtime", "cudaLaunchKernel", 9, 9, call, 5 + noise(), ids))
            out.write(event("s", "ac2g", "ac2g", 9, 9, call, f'"id": {number}'))
        out.write('  {"name": "process_name", "ph": "M", "pid": 9, "args": {"name": "python"}}\n]}')


def measure(command, runs=RUNS):
    """The median CPU time in seconds, and the most MB."""
    seconds, megabytes = [], []
    for _ in range(runs):
        child = subprocess.Popen(command, stdout=subprocess.DEVNULL)
        _, status, usage = os.wait4(child.pid, 0)
        assert status == 0, command
        seconds.append(usage.ru_utime + usage.ru_stime)
        megabytes.append(usage.ru_maxrss * 1024 / 1e6)
    return statistics.median(seconds), max(megabytes)


def main(profctl, scratch):
    small, large, exported = (f"{scratch}/{name}" for name in ("small", "large", "exported"))
    write_trace(small, 97)
    write_trace(large, 970)
    size = os.path.getsize(large) / 1e6
    commands = {"import": ["report", "--view", "kernels"], "summary": ["report"]}
    for kind in ("chrome", "xspace", "pprof --metric gpu", "html", "perfetto"):
        commands[kind] = ["export", "-o", exported, "--format", *kind.split()]

    print(f"{'':20}{size / 10:14.0f} MB{size:14.0f} MB")
    results = {}
    for name, words in commands.items():
        runs = RUNS if name in ("import", "summary", "perfetto") else 1
        results[name] = [measure([profctl, *words, trace], runs) for trace in (small, large)]
        print(f"{name:20}" + "".join(f"{s:8.2f} s {mb:3.0f} MB" for s, mb in results[name]))
    load = "import json, sys, os; json.load(open(sys.argv[1])); os._exit(0)"
    python = measure([sys.executable, "-c", load, large], runs=1)
    print(f"{'json.load':37}{python[0]:8.2f} s {python[1]:3.0f} MB\n")
    perfetto_share = os.path.getsize(exported) / 1e4 / size

    # The model behind the findings grows up to a fixed size, which both of these reach.
    export_mb = []
    for steps in (485, 4850):
        write_trace(large, steps)
        export_mb.append(measure([profctl, *commands["perfetto"], large], runs=1)[1])
        print(f"perfetto, {os.path.getsize(large) / 1e6:.0f} MB: {export_mb[-1]:.0f} MB of memory")

    (tenth_s, _), (import_s, import_mb) = results["import"]
    (export_tenth_s, _), (export_s, _) = results["perfetto"]
    (summary_tenth_s, _), (summary_s, _) = results["summary"]
    goals = [
        ("import, MB/s", size / import_s, "at least", 150),
        ("import, times as fast as json.load", python[0] / import_s, "at least", 5),
        ("import, MB of memory", import_mb, "at most", 200),
        ("perfetto, % of the JSON's size", perfetto_share, "at most", 20),
        ("import, time at 10 times the events", import_s / tenth_s, "at most", 11),
        ("summary, time at 10 times the events", summary_s / summary_tenth_s, "at most", 11),
        ("perfetto, time at 10 times the events", export_s / export_tenth_s, "at most", 11),
        ("perfetto, memory at 10 times the events", export_mb[1] / export_mb[0], "at most", 1.25),
    ]
    missed = False
    for name, value, side, bound in goals:
        met = value >= bound if side == "at least" else value <= bound
        print(f"{name:42}{value:8.2f}  {side} {bound}{'' if met else '  MISSED'}")
        missed |= not met
    return missed


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        sys.exit(main(sys.argv[1], folder))
