"""What a recording with default settings costs a loaded server, in throughput and in its tail.

The server has one CPU. The clients and profd share the others. Rounds with and without a recording
alternate, and the cost is the mean of their ratios, with its 95% confidence interval.
"""

import argparse
import concurrent.futures
import contextlib
import os
import pathlib
import statistics
import sys
import time

import rig

TARGET_PERCENT = 2


def load(port, request, clients, seconds):
    """Gives the requests in a second, and their 99th percentile."""

    def client(end):
        connection, lengths = rig.connect(port), []
        while (start := time.perf_counter()) < end:
            request(connection)
            lengths.append(time.perf_counter() - start)
        return lengths

    start = time.perf_counter()
    with concurrent.futures.ThreadPoolExecutor(clients) as threads:
        lengths = sorted(sum(threads.map(client, [start + seconds] * clients), []))
    return len(lengths) / (time.perf_counter() - start), lengths[int(0.99 * len(lengths))]


def measure(options, name, start, request, clients):
    own, *others = sorted(os.sched_getaffinity(0))
    os.sched_setaffinity(0, [own])
    with start() as (server, port):
        os.sched_setaffinity(0, others)
        load(port, request, clients, 1)
        rounds = []
        for number in range(options.rounds):
            results = {}
            for is_recorded in (number % 2 == 0, number % 2 == 1):
                recording = rig.Recording(options.profctl, server.pid, *options.record.split())
                with recording if is_recorded else contextlib.nullcontext():
                    load(port, request, clients, 0.5)
                    results[is_recorded] = load(port, request, clients, options.seconds)
            rounds.append(results)
    os.sched_setaffinity(0, [own, *others])
    rate, tail = (statistics.median(one[False][at] for one in rounds) for at in (0, 1))
    print(f"{name}: {rate:.0f} requests a second, and {tail * 1e3:.1f} ms at the 99th percentile")
    is_met = True
    for what, at, sign in ("throughput", 0, -100), ("99th percentile", 1, 100):
        costs = [sign * (one[True][at] / one[False][at] - 1) for one in rounds]
        mean, error = statistics.mean(costs), 2.2 * statistics.stdev(costs) / len(costs) ** 0.5
        is_met &= mean <= TARGET_PERCENT
        print(f"  {what}: {mean:.1f}% worse [{mean - error:.1f} to {mean + error:.1f}]", flush=True)
    return is_met


parser = argparse.ArgumentParser()
parser.add_argument("profctl")
parser.add_argument("home", type=pathlib.Path)
parser.add_argument("--rounds", type=int, default=12)
parser.add_argument("--seconds", type=float, default=3)
parser.add_argument("--record", default="", help="more options for `profctl record`")
options = parser.parse_args()
if len(os.sched_getaffinity(0)) < 2:
    sys.exit("this needs two CPUs")
met = [
    measure(
        options,
        "llama.cpp",
        lambda: rig.llama(options.home),
        lambda one: rig.complete(one, 8, 8),
        2,
    ),
    measure(
        options,
        "FastAPI",
        lambda: rig.fastapi("--fixed"),
        lambda one: rig.ask(one, "/predict/1"),
        4,
    ),
]
sys.exit(0 if all(met) else f"the target of {TARGET_PERCENT}% is missed")
