"""What an armed session catches, and what it costs."""

from __future__ import annotations

import json
import time
from typing import Any, Iterator

from rig import WORKLOADS, Rig, answer, run, started
from slowdown import switched
from table import Row, single
from training import training

SCRIPT = WORKLOADS / "long_training.py"
ALL = "--trigger slow,stall,memory,exit --max-triggers 0"
STEPS, SLOW_EVERY = 10_000, 2_000


def fired(rig: Rig, *job: object) -> list[dict[str, Any]]:
    """The row `trigger` of each event."""
    run([*rig.client("run", f"--strict {ALL}"), "--", rig.python, *job], input="\n")
    rows = []
    for folder in rig.out.glob("trigger*"):
        summary = json.loads(run([rig.profctl, "report", folder, "--format", "json"]))
        rows += [row for row in summary["rows"] if row["kind"] == "trigger"]
    return sorted(rows, key=lambda row: row["step"])


def catches(rig: Rig) -> Iterator[Row]:
    lines = SCRIPT.read_text().splitlines()
    slow_line = 1 + next(at for at, line in enumerate(lines) if line.endswith("# slow"))
    two_ranks = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    for name, launcher in ("one process", []), ("two ranks", two_ranks):
        rows = fired(rig, *launcher, SCRIPT, STEPS, SLOW_EVERY)
        caught = [row for row in rows if row["line"] == slow_line]
        caught = [row for row in caught if row["step"] % SLOW_EVERY == 1234]
        others = [row for row in rows if row not in caught]
        missed = single(STEPS // SLOW_EVERY - len(caught))
        yield Row(f"{name}: slow steps missed, of {STEPS // SLOW_EVERY}", missed, at_most=0)
        yield Row("  other events, with the first of each chore", single(len(others)), at_most=3)
        for row in others:
            print(f"    {row['text']}")


def cost(rig: Rig) -> Iterator[Row]:
    with training(rig) as job:
        yield Row("slowdown of a step, while armed", switched(rig, job, ALL), at_most=1)


def memory(rig: Rig) -> Iterator[Row]:
    """EFFORT=12 makes it an hour."""
    with rig.daemon() as daemon, started([rig.python, SCRIPT, 10**9]) as job:
        answer(job)
        run(rig.record(job.pid, f"--detach {ALL}", daemon))
        print(file=job.stdin)
        sizes = []
        for _ in range(5):
            time.sleep(60 * rig.effort)
            sizes.append(daemon.megabytes("VmRSS"))
        peak = single(daemon.megabytes("VmHWM"), "MB")
    beside = {f"after {number}/5": single(size, "MB") for number, size in enumerate(sizes, 1)}
    yield Row("the daemon's peak memory, while armed", peak, beside, at_most=128)
    yield Row("  its growth after the first fifth", single(sizes[-1] - sizes[0], "MB"), at_most=5)
