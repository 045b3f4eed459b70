"""How the cost grows when one thing is ten times as large."""

from __future__ import annotations

import json
import shutil
import tempfile
from dataclasses import dataclass, replace
from typing import Callable, Iterator

from gpu import GPU_ONLY
from ranks import write_traces
from rig import BENCHES, Command, Daemon, Rig, answer, losses, measured, run, started
from table import Row, single, spread
from training import training

SECONDS = 3
# Linear growth, with room for noise.
MOST_GROWTH = 12

SERVER = """
import sys, time
def handle(): sum(range(2000))
print(flush=True)
period, due = 1 / int(sys.argv[1]), time.monotonic()
while True:
    handle()
    due += period
    time.sleep(max(0, due - time.monotonic()))
"""


@dataclass
class Cost:
    amounts: dict[tuple[str, str], float]
    kept: int
    lost: int


def session_cost(rig: Rig, client: Callable[[Daemon], Command]) -> Cost:
    with rig.daemon() as daemon:
        daemon.forget_peak()
        before = daemon.cpu_s()
        usage = measured(client(daemon))
        amounts = {
            ("engine's CPU", "s"): daemon.cpu_s() - before,
            ("engine's peak memory", "MB"): daemon.megabytes("VmHWM"),
            ("capture size", "kB"): rig.capture_bytes() / 1000,
        }
    # Under `run`, the client's usage holds the job's.
    if "run" not in client(daemon):
        amounts["client's CPU", "s"] = usage.cpu_s
        amounts["client's peak memory", "MB"] = usage.peak_mb
    quality = rig.quality()
    return Cost(amounts, quality["samples"] + quality["gpu_records"], losses(quality))


def growth(rig: Rig, what: str, size: int, cost: Callable[[int], Cost]) -> Iterator[Row]:
    pairs = [(cost(size), cost(10 * size)) for _ in rig.rounds(3)]
    labels = (f"at {size:,}:", f"at {10 * size:,}:")
    sides = dict(zip(labels, zip(*pairs)))
    kept = {label: spread(each.kept for each in costs) for label, costs in sides.items()}
    ratio = spread((large.kept / small.kept for small, large in pairs), "times")
    yield Row(f"ten times the {what}: what is kept", ratio, kept)
    for key in pairs[0][0].amounts:
        name, unit = key
        ratio = spread((large.amounts[key] / small.amounts[key] for small, large in pairs), "times")
        beside = {
            label: spread((each.amounts[key] for each in costs), unit)
            for label, costs in sides.items()
        }
        yield Row(f"  {name}", ratio, beside, at_most=MOST_GROWTH)
    lost = single(sum(each.lost for pair in pairs for each in pair))
    yield Row("  lost or truncated", lost, at_most=0)


def load_cost(rig: Rig, *shape: object) -> Cost:
    with started([rig.compile(BENCHES / "load.c", "load", "-ldl"), *shape]) as job:
        answer(job)
        return session_cost(rig, lambda daemon: rig.record(job.pid, f"-d {SECONDS}", daemon))


def threads(rig: Rig) -> Iterator[Row]:
    return growth(rig, "threads", 100, lambda count: load_cost(rig, 1, count, 20))


def processes(rig: Rig) -> Iterator[Row]:
    return growth(rig, "processes", 50, lambda count: load_cost(rig, count, 1, 20))


def depth(rig: Rig) -> Iterator[Row]:
    return growth(rig, "stack depth", 100, lambda frames: load_cost(rig, 1, 1, frames))


def libraries(rig: Rig) -> Iterator[Row]:
    # With no build id, nothing says that the copies are one library.
    flags = "-DLIBRARY -shared -fPIC -Wl,--build-id=none"
    library = rig.compile(BENCHES / "load.c", "load.so", flags)
    copies = [shutil.copy(library, rig.scratch / f"load{index}.so") for index in range(500)]
    return growth(rig, "libraries", 50, lambda count: load_cost(rig, 1, 1, 20, *copies[:count]))


def duration(rig: Rig) -> Iterator[Row]:
    with training(rig) as job:

        def cost(seconds: int) -> Cost:
            return session_cost(rig, lambda daemon: rig.record(job.pid, f"-d {seconds}", daemon))

        yield from growth(rig, "duration", SECONDS, cost)


def launch_rate(rig: Rig) -> Iterator[Row]:
    def cost(rate: int) -> Cost:
        # A burst each second. A launch takes about 3 us.
        second = ["burst", rate, "sleep", 1000 - 3 * rate // 1000]
        job = [rig.standin / "scenes", *second * SECONDS]
        return session_cost(rig, lambda daemon: [*rig.client("run", GPU_ONLY, daemon), *job])

    return growth(rig, "launch rate", 20_000, cost)


def requests(rig: Rig) -> Iterator[Row]:
    def cost(rate: int) -> Cost:
        with started([rig.python, "-c", SERVER, rate]) as job:
            answer(job)
            options = f"-d {SECONDS} --request-on py:handle"
            whole = session_cost(rig, lambda daemon: rig.record(job.pid, options, daemon))
        table = run([rig.profctl, "report", rig.out, "--view", "requests", "--format", "json"])
        return replace(whole, kept=len(json.loads(table)["rows"]))

    return growth(rig, "requests", 200, cost)


def ranks(rig: Rig) -> Iterator[Row]:
    def cost(count: int) -> Cost:
        with tempfile.TemporaryDirectory(dir=rig.scratch) as folder:
            write_traces(folder, count, late=1)
            usage = measured([rig.profctl, "report", folder])
        amounts = {("report's CPU", "s"): usage.cpu_s, ("its peak memory", "MB"): usage.peak_mb}
        return Cost(amounts, kept=count, lost=0)

    return growth(rig, "ranks", 32, cost)
