"""operators.py PROFCTL SCRIPT: what an operator table costs, beside torch.profiler.

SCRIPT is a training loop that takes --steps. It runs in this process, and each optimizer step
hands control to the benchmark, which switches profilers on and off in turn. So all are measured
in one run, interleaved.
"""

import runpy
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from os import getpid

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

ROUNDS = 5
STEPS = 20
profctl, script = sys.argv[1:]
step_seconds = defaultdict(list)
table_seconds = defaultdict(list)


def timed_steps(name):
    for _ in range(3):
        yield
    times = []
    for _ in range(STEPS):
        start = time.perf_counter()
        yield
        times.append(time.perf_counter() - start)
    step_seconds[name].append(statistics.median(times))


def with_profd(name, options):
    with tempfile.TemporaryDirectory() as out:
        command = [profctl, "record", "--embedded", "--pid", str(getpid()), "-o", out, *options]
        recorder = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE)
        recorder.stderr.readline()
        yield from timed_steps(name)
        start = time.perf_counter()
        recorder.send_signal(signal.SIGINT)
        messages = recorder.communicate()[1].decode()
        assert recorder.returncode == 0 and "faster than" not in messages, messages
        table = subprocess.check_output([profctl, "report", "--view", "ops", out], text=True)
        table_seconds[name].append(time.perf_counter() - start)
        assert "aten::" in table, table


def with_torch(name, shapes, stacks):
    with torch.profiler.profile(with_stack=stacks, record_shapes=shapes) as profiler:
        yield from timed_steps(name)
        start = time.perf_counter()
    profiler.key_averages(group_by_input_shape=shapes).table(sort_by="self_cpu_time_total")
    table_seconds[name].append(time.perf_counter() - start)


def spread(values, unit):
    return f"{statistics.median(values):7.2f} {unit} ({min(values):.2f} to {max(values):.2f})"


def benchmark():
    profilers = {
        "profd": lambda name: with_profd(name, []),
        "torch, stacks": lambda name: with_torch(name, shapes=False, stacks=True),
        "profd, shapes": lambda name: with_profd(name, ["--record-shapes"]),
        "torch, stacks and shapes": lambda name: with_torch(name, shapes=True, stacks=True),
        "torch, shapes alone": lambda name: with_torch(name, shapes=True, stacks=False),
    }
    for _ in range(ROUNDS):
        for name, profile in profilers.items():
            yield from timed_steps(f"before {name}")
            yield from profile(name)
    print(f"median and range of {ROUNDS} rounds of {STEPS} steps", file=sys.stderr)
    for name in profilers:
        pairs = zip(step_seconds[name], step_seconds[f"before {name}"])
        slowdown = spread([100 * (during / before - 1) for during, before in pairs], "%")
        table = spread(table_seconds[name], "s")
        print(f"{name:24} slower by {slowdown:30} table after {table}", file=sys.stderr)
    sys.exit()


steps = benchmark()
register_optimizer_step_post_hook(lambda *_: next(steps))
sys.argv = [script, "--steps", "1000000"]
runpy.run_path(script, run_name="__main__")
