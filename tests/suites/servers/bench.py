"""What a recording with default settings costs a loaded server, in throughput and in its tail.

Two copies of a server share one CPU, and one of them is recorded. The clients move from one to the
other several times a second, so that a drift of the machine's speed affects both alike. In each
round the other copy is recorded. The cost is the mean of the rounds, with its 95% confidence
interval.
"""

import argparse
import concurrent.futures
import os
import pathlib
import statistics
import sys
import time

import rig

TARGET_PERCENT = 2
SLICE_SECONDS = 0.2


def load(threads, connections, request, seconds):
    """Gives the length of each request, and the time that all took."""

    def client(connection):
        lengths = []
        while (begun := time.perf_counter()) < start + seconds:
            request(connection)
            lengths.append(time.perf_counter() - begun)
        return lengths

    start = time.perf_counter()
    lengths = sum(threads.map(client, connections), [])
    return lengths, time.perf_counter() - start


def alternate(ports, request, clients, seconds):
    """Gives each server's requests in a second, and their 99th percentile."""
    connections = [[rig.connect(port) for _ in range(clients)] for port in ports]
    lengths, times = ([], []), [0, 0]
    with concurrent.futures.ThreadPoolExecutor(clients) as threads:
        for own in connections:
            load(threads, own, request, 0.5)
        for number in range(4 * round(seconds / SLICE_SECONDS / 4)):
            at = (0, 1, 1, 0)[number % 4]
            more, elapsed = load(threads, connections[at], request, SLICE_SECONDS)
            lengths[at].extend(more)
            times[at] += elapsed
    return [
        (len(own) / elapsed, sorted(own)[int(0.99 * len(own))])
        for own, elapsed in zip(lengths, times)
    ]


def measure(options, name, start, request, clients):
    own, *others = sorted(os.sched_getaffinity(0))
    os.sched_setaffinity(0, [own])
    with start() as first, start() as second:
        os.sched_setaffinity(0, others)
        rounds = []
        for number in range(options.rounds):
            plain, recorded = (first, second) if number % 2 else (second, first)
            with rig.Recording(options.profctl, recorded[0].pid, *options.record.split()) as made:
                rounds.append(alternate([plain[1], recorded[1]], request, clients, options.seconds))
            notes = [row["name"] for row in made.rows("quality")]
            assert "server_not_watched" not in notes, made.summary
    os.sched_setaffinity(0, [own, *others])
    rate, tail = (statistics.median(one[0][at] for one in rounds) for at in (0, 1))
    print(f"{name}: {rate:.0f} requests a second, and {tail * 1e3:.1f} ms at the 99th percentile")
    is_met = True
    for what, at, sign in ("throughput", 0, -100), ("99th percentile", 1, 100):
        costs = [sign * (one[1][at] / one[0][at] - 1) for one in rounds]
        # A pair of rounds cancels any difference between the two copies.
        costs = [statistics.mean(costs[at : at + 2]) for at in range(0, len(costs), 2)]
        mean, error = statistics.mean(costs), 2.6 * statistics.stdev(costs) / len(costs) ** 0.5
        is_met &= mean <= TARGET_PERCENT
        print(f"  {what}: {mean:.1f}% worse [{mean - error:.1f} to {mean + error:.1f}]", flush=True)
    return is_met


parser = argparse.ArgumentParser()
parser.add_argument("profctl")
parser.add_argument("home", type=pathlib.Path)
parser.add_argument("--rounds", type=int, default=12, help="an even number")
parser.add_argument("--seconds", type=float, default=6)
parser.add_argument("--record", default="", help="more options for `profctl record`")
parser.add_argument("--only", choices=["llama.cpp", "FastAPI"])
options = parser.parse_args()
if len(os.sched_getaffinity(0)) < 2:
    sys.exit("this needs two CPUs")
servers = [
    ("llama.cpp", lambda: rig.llama(options.home), lambda one: rig.complete(one, 8, 8), 2),
    ("FastAPI", lambda: rig.fastapi("--fixed"), lambda one: rig.ask(one, "/predict/1"), 4),
]
met = [measure(options, *server) for server in servers if options.only in (None, server[0])]
sys.exit(0 if all(met) else f"the target of {TARGET_PERCENT}% is missed")
