"""What one engine can carry: recorded samples, replayed through the rings of a 256-CPU host."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
import os
import signal
import statistics
import tempfile
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import Iterator

from rig import WORKLOADS, Daemon, Rig, answer, losses, recording, run
from rings import Ring, codes_and_samples, stack_rings
from table import Row, single, spread
from training import Training, training

CPUS, PROCESSES, HERTZ = 256, 500, 499
# About half a second of such a host, in which the engine learns the names of each process's layers.
WARM_UP_ROUNDS = 12
FILLING_NS, MARGIN_NS = 700_000_000, 5_000_000


@contextlib.contextmanager
def session(rig: Rig, job: Training, cores: int) -> Iterator[tuple[Daemon, list[Ring]]]:
    """Of a daemon that is told of 256 CPUs, and may use only some real ones."""
    present = rig.scratch / "present"
    present.write_text(f"0-{CPUS - 1}\n")
    allowed = ",".join(map(str, sorted(os.sched_getaffinity(0))[:cores]))
    script = f'mount --bind {present} /sys/devices/system/cpu/present && exec "$@"'
    wrapper = ["unshare", "--mount", "sh", "-c", script, "sh", "taskset", "--cpu-list", allowed]
    with rig.daemon(wrapper=wrapper) as daemon:
        with recording(rig.record(job.pid, "--format folded", daemon)) as profctl:
            profctl.stderr.readline()
            with stack_rings(daemon.pid) as rings:
                yield daemon, rings


def recorded(rig: Rig, job: Training) -> list[bytes]:
    """The job waits for the session's start, since a Python code object is sent only once."""
    records: list[bytes] = []
    os.kill(job.pid, signal.SIGSTOP)
    with session(rig, job, CPUS) as (_, rings):
        os.kill(job.pid, signal.SIGCONT)
        for _ in range(400):
            time.sleep(0.01)
            records += (record for ring in rings for record in ring.new_records())
    return records


def busy_until(daemon: Daemon, rings: list[Ring]) -> tuple[float, float]:
    """The time, and the daemon's CPU time, from which it has had little to do for 20 ms."""
    readings, deadline = [], time.monotonic() + 60
    while time.monotonic() < deadline:
        time.sleep(0.002)
        if not any(ring.unread() for ring in rings):
            readings.append((time.monotonic(), daemon.cpu_s()))
            if len(readings) > 10 and readings[-1][1] - readings[-11][1] < 0.003:
                return readings[-11]
    raise RuntimeError("the daemon has not emptied its rings in a minute")


def sleep_until(time_ns: int) -> None:
    time.sleep(max(0, time_ns - time.monotonic_ns()) / 1e9)


@dataclass
class Replay:
    daemon: Daemon
    rings: list[Ring]
    sources: Iterator[tuple[list[bytes], int]]
    per_cpu_s: list[float] = field(default_factory=list)
    per_s: list[float] = field(default_factory=list)
    # The share of a core that it takes with no samples, for work that the clock prompts.
    upkeep: list[float] = field(default_factory=list)
    total: int = 0
    peak_mb: float = 0
    missing: int = 0

    def round(self, is_measured: bool) -> None:
        """Fills the rings with samples that are not due yet, and stops the daemon until all are.

        It then has the backlog of a host that has kept it waiting for some 40 ms.
        """
        begun_ns, idle_cpu_s = time.monotonic_ns(), self.daemon.cpu_s()
        first_ns, count = begun_ns + FILLING_NS, 0

        def next_ns() -> int:
            return first_ns + count * 10**9 // (CPUS * HERTZ)

        def add(ring: Ring, wakes: bool) -> None:
            nonlocal count
            sample, pid = next(self.sources)
            for record in sample:
                ring.write(record, next_ns(), pid, wakes)
            count += 1

        for ring in itertools.cycle(self.rings):
            if ring.unread() > 0.9 * ring.size or time.monotonic_ns() > first_ns - MARGIN_NS:
                break
            add(ring, wakes=False)
        sleep_until(first_ns - MARGIN_NS)
        with stopped(self.daemon):
            idle_s = (time.monotonic_ns() - begun_ns) / 1e9
            # Otherwise it may have read some already.
            is_measured &= idle_s < FILLING_NS / 1e9
            for ring in self.rings:
                add(ring, wakes=True)
            sleep_until(next_ns())
            start, cpu_s = time.monotonic(), self.daemon.cpu_s()
        end, end_cpu_s = busy_until(self.daemon, self.rings)
        self.total += count
        if is_measured:
            self.per_cpu_s.append(count / (end_cpu_s - cpu_s))
            self.per_s.append(count / (end - start))
            self.upkeep.append((cpu_s - idle_cpu_s) / idle_s)


@contextlib.contextmanager
def stopped(daemon: Daemon) -> Iterator[None]:
    os.kill(daemon.pid, signal.SIGSTOP)
    try:
        yield
    finally:
        os.kill(daemon.pid, signal.SIGCONT)


@contextlib.contextmanager
def replay(
    rig: Rig, job: Training, pids: list[int], records: list[bytes], cores: int
) -> Iterator[Replay]:
    rig = dataclasses.replace(rig, scratch=Path(tempfile.mkdtemp(dir=rig.scratch)))
    codes, samples = codes_and_samples(records)
    with session(rig, job, cores) as (daemon, rings):
        for pid, ring in zip(pids, itertools.cycle(rings)):
            for code in codes:
                ring.write(code, time.monotonic_ns(), pid)
        own = Replay(daemon, rings, zip(itertools.cycle(samples), itertools.cycle(pids)))
        yield own
        own.peak_mb = daemon.megabytes("RssAnon")
    quality = rig.quality()
    own.missing = abs(own.total - quality["samples"]) + losses(quality)


def capacity(rig: Rig) -> Iterator[Row]:
    with training(rig) as job:
        records = recorded(rig, job)
        pids = [int(pid) for pid in answer(job.process, f"fork {PROCESSES}").split()]
        os.kill(job.pid, signal.SIGSTOP)
        with replay(rig, job, pids, records, 1) as one, replay(rig, job, pids, records, 2) as two:
            # They take turns, as a machine's speed can drift by more than a second core gains.
            for number in range(WARM_UP_ROUNDS + len(rig.rounds(30))):
                for own, other in ((one, two), (two, one)):
                    with stopped(other.daemon):
                        own.round(number >= WARM_UP_ROUNDS)
    what = f"PyTorch samples a core, {PROCESSES} processes"
    yield Row(what, spread(one.per_cpu_s, "/s"), at_least=50_000)
    alone, both = spread(one.per_s, "/s"), spread(two.per_s, "/s")
    ratio = spread((b / a for a, b in zip(one.per_s, two.per_s)), "times")
    yield Row("  on two cores", ratio, {"one": alone, "two": both}, at_least=1.8)
    bound = spread((2 * b / a for a, b in zip(one.per_cpu_s, two.per_cpu_s)), "times")
    yield Row("  if neither core were ever idle", bound)
    upkeep = statistics.mean(two.upkeep)
    cores = spread((CPUS * HERTZ / rate + upkeep for rate in two.per_cpu_s), "cores")
    yield Row(f"  CPU for a second of {CPUS} cores at {HERTZ} Hz", cores, at_most=3)
    yield Row("  memory beside the rings", single(max(one.peak_mb, two.peak_mb), "MB"))
    yield Row("  missing or truncated", single(one.missing + two.missing), at_most=0)


def burst(rig: Rig) -> Iterator[Row]:
    program, lost = rig.compile(WORKLOADS / "crowd.c", "crowd"), 0
    for _ in rig.rounds(10):
        run([*rig.client("run", "--format folded --"), program])
        kinds = ("samples_lost", "samples_thinned", "context_switches_lost")
        lost += sum(count for kind, count in rig.quality().items() if kind in kinds)
    yield Row("lost when 1,000 threads wake together", single(lost), at_most=0)
