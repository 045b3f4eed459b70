"""Measures profd beside its peers, and fails if it misses a target. `make bench` runs this."""

from __future__ import annotations

import argparse
import os
import platform
import sys
import tempfile
import time
from pathlib import Path

import capacity
import gpu
import kineto
import memory
import recording
import sample_cost
import scaling
import service
import slowdown
import triggers
from rig import Rig
from table import HEADING

DEFAULT = {
    "attach": recording.attach,
    "sample": sample_cost.sample,
    "slowdown": slowdown.slowdown,
    "latency": recording.latency,
    "launch": gpu.launch,
    "records": gpu.records,
    "always-on": service.always_on,
    "capacity": capacity.capacity,
    "burst": capacity.burst,
    "operators": slowdown.operators,
    "kineto": kineto.kineto,
}
ROWS = {
    **DEFAULT,
    "accuracy": recording.accuracy,
    "memory": memory.default,
    "allocations": memory.allocations,
    "idle": service.idle,
    "sessions": service.sessions,
    "catches": triggers.catches,
    "armed-cost": triggers.cost,
    "armed-memory": triggers.memory,
    "threads": scaling.threads,
    "processes": scaling.processes,
    "libraries": scaling.libraries,
    "depth": scaling.depth,
    "launch-rate": scaling.launch_rate,
    "duration": scaling.duration,
    "requests": scaling.requests,
    "ranks": scaling.ranks,
}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("--programs", "--py-spy", "--python", "--nvidia"):
        parser.add_argument(name, required=True, type=lambda path: Path(path).absolute())
    parser.add_argument("--job", required=True)
    parser.add_argument("--effort", type=float, default=1)
    parser.add_argument("rows", nargs="*", default=list(DEFAULT))
    options = vars(parser.parse_args())
    names = options.pop("rows")
    for name in set(names) - set(ROWS):
        parser.error(f"there is no row {name}; choose from {', '.join(ROWS)}")

    print(f"{options['job']} on {os.cpu_count()} CPUs, Linux {platform.release()}")
    print("Medians, with (the range) or [a 95% interval]. A ? says that this holds the target.")
    print(f"\n{HEADING}", flush=True)
    missed, failed, start = 0, [], time.monotonic()
    with tempfile.TemporaryDirectory(prefix="profd-bench-") as scratch:
        rig = Rig(**options, scratch=Path(scratch))
        for name in names:
            try:
                for row in ROWS[name](rig):
                    print(row, flush=True)
                    missed += not row.is_met()
            except RuntimeError as error:
                print(f"{name} FAILED: {error}", flush=True)
                failed.append(name)
    print(f"\n{missed} missed and {len(failed)} failed, in {time.monotonic() - start:.0f} s")
    return 1 if missed or failed else 0


if __name__ == "__main__":
    sys.exit(main())
